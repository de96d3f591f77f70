//! Admits one agent for each node. Two agents under one name would each run every job that the node is given.

use std::time::Duration;

use berth_net::api::agents::Inspect;
use berth_net::{RpcError, lock};
use berth_sched::agent::Identity;
use berth_sched::graph::VertexId;
use berth_sched::ledger::{Command, Ledger, MemberChange, NodeChange};
use berth_sched::version::Version;
use tokio::time::Instant;
use uuid::Uuid;

use crate::{Actors, Context};

/// How long a node's present agent has to answer before a new agent may take its place.
const PROBE_TIMEOUT: Duration = Duration::from_millis(700);

/// An agent that waits to be admitted asks more often than this, so one that has been silent for longer has
/// gone.
const STILL_WAITING: Duration = Duration::from_secs(5);

/// Refuses any agent process but the one that the ledger has admitted for the node. Under format version 1
/// the ledger does not tell agents apart, so all pass.
pub(crate) fn check_admitted(ledger: &Ledger, id: VertexId, process: Uuid) -> Result<(), RpcError> {
    let admitted = ledger.nodes().get(&id).and_then(|node| node.agent);
    if ledger.version() >= Version(2) && admitted.is_none_or(|agent| agent.process != process) {
        return Err(RpcError::NotAdmitted("this agent has yet to be admitted".into()));
    }
    Ok(())
}

impl Actors {
    /// On the leader: the nodes for which a second agent is waiting to be admitted. `berth audit` reports
    /// them.
    pub fn nodes_with_rivals(&self) -> Vec<String> {
        let mut second_agents = lock(&self.0.second_agents);
        second_agents.retain(|_, asked| asked.elapsed() < STILL_WAITING);
        second_agents.keys().cloned().collect()
    }
}

impl Context {
    /// Makes an agent its node's one agent, unless the present one still answers or may still have jobs
    /// running. Returns a log index at which the agent is admitted. Call it only on a leader that has caught
    /// up.
    pub(crate) async fn admit(&self, name: String, identity: Identity) -> Result<u64, RpcError> {
        let id = self.replica.read(|ledger| ledger.node_id(&name))?;
        let known = |ledger: &Ledger| check_admitted(ledger, id, identity.process).map(|()| ledger.index());
        if let Ok(index) = self.replica.read(known) {
            return Ok(index);
        }
        if let Some(address) = self.answering_agent(id, &name, identity).await {
            let event = format!("refused a second agent for {name}, whose agent at {address} answers");
            self.replica.propose(None, Command::Members(MemberChange::Record(event))).await?;
            return Err(RpcError::Refused(format!(
                "{name} has an agent already, at {address}; stop that one, or join this host under its own name"
            )));
        }
        let wait = |why: String| {
            lock(&self.second_agents).insert(name.clone(), Instant::now());
            RpcError::NotAdmitted(why)
        };
        self.replica
            .read(|ledger| ledger.check_admission(id, identity))
            .map_err(|why| wait(why.to_string()))?;
        match self.replica.propose_at(None, Command::Nodes(NodeChange::Admit(name.clone(), identity))).await {
            Ok((index, _)) => {
                lock(&self.second_agents).remove(&name);
                Ok(index)
            }
            // The ledger's own check failed: the node was given a job after the check above.
            Err(RpcError::Refused(why)) => Err(wait(why)),
            Err(error) => Err(error),
        }
    }

    /// The address of the node's present agent, if that agent answers and is not the new one.
    async fn answering_agent(&self, id: VertexId, name: &str, new: Identity) -> Option<String> {
        let (old, address) = self.replica.read(|ledger| {
            let node = ledger.nodes().get(&id)?;
            Some((node.agent, node.address.clone()?))
        })?;
        // On the same data directory and boot, the new agent holds the directory's lock, so the old agent is
        // dead.
        if old.is_some_and(|old| old.disk == new.disk && old.boot == new.boot) {
            return None;
        }
        let call = Inspect { node: name.to_owned() };
        let seen = self.replica.agent(&address).call(&call, PROBE_TIMEOUT).await.ok()?;
        (seen.process != Some(new.process)).then_some(address)
    }
}
