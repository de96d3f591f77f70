//! Answers the calls that an agent receives from servers, clients and other agents.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use berth_net::api::agents::{AskWitness, Inspect, ShowWitness, WakeAgent};
use berth_net::api::joining::ShowIssuer;
use berth_net::api::permissions::check_member;
use berth_net::api::steps::{JoinBarrier, ReadOutput, StepCall};
use berth_net::{Call, EncodedReply, Incoming, RpcError};
use berth_sched::agent::Inspection;

use super::{AgentContext, spool};

impl AgentContext {
    /// Checks that the caller is still a member of the cluster, and routes the call by its method.
    pub(super) async fn answer(self: Arc<Self>, incoming: Incoming) -> EncodedReply {
        if let Err(error) = check_member(&self.revocations.borrow(), incoming.identity()) {
            return incoming.refuse(error);
        }
        let caller = incoming.user();
        match incoming.method() {
            AskWitness::METHOD => incoming.answer(async |call| self.leases.ask(&call)).await,
            ShowWitness::METHOD => incoming.answer(async |call| self.leases.show(&call)).await,
            _ if !self.has_started.load(Ordering::Relaxed) => {
                incoming.refuse(RpcError::unavailable("its agent is starting"))
            }
            ShowIssuer::METHOD => incoming.answer(async |ShowIssuer(())| Ok(self.endpoint.issuer())).await,
            ReadOutput::METHOD => incoming.answer(async |call| self.kept_output.read(&call, caller)).await,
            StepCall::METHOD => incoming.answer(|call| self.supervisors.step(call, caller)).await,
            JoinBarrier::METHOD => incoming.answer(|call| self.barriers.join(call)).await,
            Inspect::METHOD => incoming.answer(async |call| self.inspect(&call)).await,
            WakeAgent::METHOD => {
                let wake = async |call: WakeAgent| {
                    self.link.wake(call);
                    Ok(())
                };
                incoming.answer(wake).await
            }
            _ => incoming.unknown(),
        }
    }

    /// Lists this node's attempts and the SSD shares on its rack's storage, for comparison with the ledger.
    fn inspect(&self, Inspect { node }: &Inspect) -> Result<Inspection, RpcError> {
        if *node != self.name {
            return Err(RpcError::unavailable(format!("the agent of {} is at its address", self.name)));
        }
        let shares = match &self.config.ssd_dir {
            Some(dir) => Some(spool::attempts_in(dir).map_err(RpcError::unavailable)?),
            None => None,
        };
        Ok(Inspection {
            attempts: self.attempts.borrow().clone(),
            ssd_shares: shares,
            process: Some(self.identity.process),
        })
    }
}
