//! The calls that agents make. An agent stays with one server, which deals with the leader for it.

use std::time::Duration;

use berth_net::Role::Server as ServerRole;
use berth_net::api::{Hello, Tell, Watch, Watched, Welcome};
use berth_net::{Call, Fault, Incoming, Responded, call};
use berth_sched::agent::Report;
use berth_sched::ledger::{Command, Ledger};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::bells::Topic;
use crate::envelope::Envelope;
use crate::{Actors, Context, lock};

pub(crate) const SHORTEST_HOLD: Duration = Duration::from_millis(200);
const LONGEST_HOLD: Duration = Duration::from_secs(10);
const ELECTION: Duration = Duration::from_millis(500);
const FORWARD_TIMEOUT: Duration = Duration::from_secs(4);

/// An agent's report or, without one, its hello. The reply is the leader's log index.
#[derive(Serialize, Deserialize)]
struct Forward {
    node: String,
    report: Option<Report>,
}

call!(Forward, "forward" -> u64, by ServerRole(_));

impl Actors {
    /// Answers a call from an agent, or from another server's actors or Raft.
    pub async fn answer(&self, incoming: Incoming) -> Responded {
        match incoming.method() {
            Envelope::METHOD => incoming.answer(|envelope| self.0.deliver(envelope)).await,
            Watch::METHOD => incoming.answer(|call| self.watch(call)).await,
            Tell::METHOD => incoming.answer(|call| self.tell(call)).await,
            Hello::METHOD => incoming.answer(|call| self.hello(call)).await,
            Forward::METHOD => incoming.answer(|call| self.forwarded(call)).await,
            _ => self.0.replica.answer(incoming).await,
        }
    }

    async fn hello(&self, Hello { node }: Hello) -> Result<Welcome, Fault> {
        let floor = self.forward(Forward { node, report: None }).await?;
        Ok(Welcome { floor, hold: self.0.hold(self.0.replica.read(|ledger| ledger.nodes().len())) })
    }

    async fn tell(&self, Tell { node, report }: Tell) -> Result<(), Fault> {
        self.forward(Forward { node, report: Some(report) }).await.map(drop)
    }

    async fn forward(&self, call: Forward) -> Result<u64, Fault> {
        let mut known = self.0.leader.subscribe();
        // Held through an election, the call goes on the moment that there is a leader, and causes no retries.
        let leader = async { *known.wait_for(Option::is_some).await.ok()? };
        let leader = timeout(ELECTION, leader).await.ok().flatten().ok_or(Fault::NotLeader)?;
        if leader == self.0.replica.id() {
            return self.forwarded(call).await;
        }
        let peer = self.0.replica.peer(leader)?;
        tokio::select! {
            reply = peer.call(&call, FORWARD_TIMEOUT) => reply,
            _ = known.wait_for(|known| *known != Some(leader)) => Err(Fault::NotLeader),
        }
    }

    async fn forwarded(&self, Forward { node, report }: Forward) -> Result<u64, Fault> {
        match report {
            Some(report) => self
                .0
                .replica
                .propose_at(None, Command::Report { node, report })
                .await
                .map(|(index, _)| index),
            None => {
                self.0.replica.catch_up().await?;
                Ok(self.0.replica.read(|ledger| ledger.node_id(&node).map(|_| ledger.index()))?)
            }
        }
    }

    async fn watch(&self, watch: Watch) -> Result<Watched, Fault> {
        let hold = watch.hold.min(LONGEST_HOLD);
        self.0.replica.reach(watch.floor, SHORTEST_HOLD).await?;
        let (id, nodes) =
            self.0.replica.read(|ledger| ledger.node_id(&watch.node).map(|id| (id, ledger.nodes().len())))?;
        // New orders are worth passing on even by a server that is cut off.
        let changed = |ledger: &Ledger| {
            !watch.current || ledger.nodes().get(&id).is_some_and(|node| node.version() > watch.floor)
        };
        lock(&self.0.heartbeats)
            .heard(id)
            .or_else(|fault| if self.0.replica.read(changed) { Ok(()) } else { Err(fault) })?;
        let changed = self.0.bells.wait(Topic::Node(id), hold, || self.0.replica.read(changed)).await;
        let orders =
            if changed { self.0.replica.read(|ledger| ledger.orders(id, &watch.known)) } else { None };
        Ok(Watched { orders, hold: self.0.hold(nodes) })
    }
}

impl Context {
    /// For about a thousand heartbeats a second in all, and several from each node in every grace period.
    pub(crate) fn hold(&self, nodes: usize) -> Duration {
        Duration::from_millis(nodes as u64)
            .clamp(SHORTEST_HOLD, LONGEST_HOLD)
            .min(self.config.nodes.grace / 4)
    }
}
