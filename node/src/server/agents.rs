//! The calls that agents make. An agent stays with one server, which deals with the leader for it.

use std::time::Duration;

use berth_net::Role::Server as ServerRole;
use berth_net::api::{Hello, Tell, Watch, Watched};
use berth_net::{Fault, call};
use berth_sched::agent::Report;
use berth_sched::ledger::{Command, Ledger};
use serde::{Deserialize, Serialize};

use super::Server;
use super::bells::Topic;

const SHORTEST_HOLD: Duration = Duration::from_millis(200);
const LONGEST_HOLD: Duration = Duration::from_secs(10);
const FORWARD_TIMEOUT: Duration = Duration::from_secs(4);

/// An agent's report or, without one, its hello. The reply is the leader's log index.
#[derive(Serialize, Deserialize)]
pub(super) struct Forward {
    node: String,
    report: Option<Report>,
}

call!(Forward, "forward" -> u64, by ServerRole(_));

impl Server {
    pub(super) async fn hello(&self, Hello { node }: Hello) -> Result<u64, Fault> {
        self.forward(Forward { node, report: None }).await
    }

    pub(super) async fn tell(&self, Tell { node, report }: Tell) -> Result<(), Fault> {
        self.forward(Forward { node, report: Some(report) }).await.map(drop)
    }

    async fn forward(&self, call: Forward) -> Result<u64, Fault> {
        let leader = self.replica.standing().leader.ok_or(Fault::NotLeader)?;
        if leader == self.replica.id() {
            return self.forwarded(call).await;
        }
        let peer = self.replica.peer(leader)?;
        tokio::select! {
            reply = peer.call(&call, FORWARD_TIMEOUT) => reply,
            _ = self.replica.wait_for(|own| own.leader != Some(leader)) => Err(Fault::NotLeader),
        }
    }

    pub(super) async fn forwarded(&self, Forward { node, report }: Forward) -> Result<u64, Fault> {
        match report {
            Some(report) => {
                self.replica.propose_at(None, Command::Report { node, report }).await.map(|(index, _)| index)
            }
            None => self.read(|ledger| ledger.node_id(&node).map(|_| ledger.index())).await,
        }
    }

    pub(super) async fn watch(&self, watch: Watch) -> Result<Watched, Fault> {
        let hold = watch.hold.min(LONGEST_HOLD);
        self.replica.reach(watch.floor, SHORTEST_HOLD).await?;
        let (id, nodes) =
            self.replica.read(|ledger| ledger.node_id(&watch.node).map(|id| (id, ledger.nodes().len())))?;
        // New orders are worth passing on even by a server that is cut off.
        let changed = |ledger: &Ledger| {
            !watch.current || ledger.nodes().get(&id).is_some_and(|node| node.version() > watch.floor)
        };
        self.actors
            .heard(id)
            .or_else(|fault| if self.replica.read(changed) { Ok(()) } else { Err(fault) })?;
        let changed = self.bells.wait(Topic::Node(id), hold, || self.replica.read(changed)).await;
        let orders = if changed { self.replica.read(|ledger| ledger.orders(id, &watch.known)) } else { None };
        // About a thousand heartbeats a second in all, and several in every grace period.
        let hold = Duration::from_millis(nodes as u64)
            .clamp(SHORTEST_HOLD, LONGEST_HOLD)
            .min(self.config.nodes.grace / 4);
        Ok(Watched { orders, hold })
    }
}
