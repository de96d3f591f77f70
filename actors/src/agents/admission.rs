//! One agent for each node. Two would each run every job that the node is given.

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

/// How long a node's agent has to answer before another may take its place.
const PROBE_TIMEOUT: Duration = Duration::from_millis(700);

/// An agent that waits to be admitted asks more often than this.
const STILL_WAITING: Duration = Duration::from_secs(5);

/// Refuses any agent but the node's own. Format version 1 does not tell agents apart.
pub(crate) fn check_admitted(ledger: &Ledger, id: VertexId, process: Uuid) -> Result<(), RpcError> {
    let admitted = ledger.nodes().get(&id).and_then(|node| node.agent);
    if ledger.version() >= Version(2) && admitted.is_none_or(|agent| agent.process != process) {
        return Err(RpcError::NotAdmitted("this agent has yet to be admitted".into()));
    }
    Ok(())
}

impl Actors {
    /// On the leader: the nodes for which a second agent is waiting.
    pub fn nodes_with_rivals(&self) -> Vec<String> {
        let mut rivals = lock(&self.0.rivals);
        rivals.retain(|_, asked| asked.elapsed() < STILL_WAITING);
        rivals.keys().cloned().collect()
    }
}

impl Context {
    /// On a leader that has caught up. Returns a log index as of which the agent is its node's.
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
            lock(&self.rivals).insert(name.clone(), Instant::now());
            RpcError::NotAdmitted(why)
        };
        self.replica
            .read(|ledger| ledger.check_admission(id, identity))
            .map_err(|why| wait(why.to_string()))?;
        match self.replica.propose_at(None, Command::Nodes(NodeChange::Admit(name.clone(), identity))).await {
            Ok((index, _)) => {
                lock(&self.rivals).remove(&name);
                Ok(index)
            }
            // The node has been given a job meanwhile.
            Err(RpcError::Refused(why)) => Err(wait(why)),
            Err(error) => Err(error),
        }
    }

    /// The address of the node's present agent, if that is another and answers.
    async fn answering_agent(&self, id: VertexId, name: &str, new: Identity) -> Option<String> {
        let (old, address) = self.replica.read(|ledger| {
            let node = ledger.nodes().get(&id)?;
            Some((node.agent, node.address.clone()?))
        })?;
        // The new one has the lock on the old one's directory.
        if old.is_some_and(|old| old.disk == new.disk && old.boot == new.boot) {
            return None;
        }
        let call = Inspect { node: name.to_owned() };
        let seen = self.replica.agent(&address).call(&call, PROBE_TIMEOUT).await.ok()?;
        (seen.process != Some(new.process)).then_some(address)
    }
}
