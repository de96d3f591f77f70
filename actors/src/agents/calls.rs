//! The calls that agents make. An agent stays with one server, which deals with the leader for it.

use std::time::Duration;

use berth_net::api::agents::{Hello, SendReport, Watch, Watched, Welcome};
use berth_net::api::cluster::Upgrade;
use berth_net::{Call, EncodedReply, Incoming, RpcError, lock};
use berth_sched::agent::Identity;
use berth_sched::ledger::Ledger;
use berth_sched::version::Version;

use super::admission::check_admitted;
use super::heartbeats::Heartbeat;
use super::{AgentMessage, Forward};
use crate::runtime::Topic;
use crate::runtime::envelope::Envelope;
use crate::{Actors, Context};

pub(crate) const SHORTEST_HOLD: Duration = Duration::from_millis(200);
const LONGEST_HOLD: Duration = Duration::from_secs(10);

impl Actors {
    /// Answers a call from an agent, or from another server's actors or Raft, or one that operates the group.
    pub async fn answer(&self, incoming: Incoming) -> EncodedReply {
        let version = incoming.version();
        // An older agent could not carry out its orders. Older clients, and agents that only relay, can go on.
        if [Hello::METHOD, Watch::METHOD, SendReport::METHOD].contains(&incoming.method())
            && let Err(error) = self.0.replica.check_release("agent", version)
        {
            return incoming.refuse(error);
        }
        match incoming.method() {
            Envelope::METHOD => incoming.answer(|envelope| self.0.deliver(envelope)).await,
            Watch::METHOD => incoming.answer(|call| self.watch(call, version)).await,
            SendReport::METHOD => incoming.answer(|call| self.send_report(call)).await,
            Hello::METHOD => incoming.answer(|call| self.hello(call)).await,
            Forward::METHOD => incoming.answer(|call| self.0.forwarded(call)).await,
            Upgrade::METHOD => incoming.answer(|_: Upgrade| self.0.upgrade()).await,
            _ => self.0.replica.answer(incoming).await,
        }
    }

    async fn hello(&self, Hello { node, identity }: Hello) -> Result<Welcome, RpcError> {
        let min_index = self.0.forward(AgentMessage { node, report: None, identity }).await?;
        let poll_timeout = self.0.poll_timeout(self.0.replica.read(|ledger| ledger.nodes().len()));
        Ok(Welcome { min_index, poll_timeout, version: self.0.replica.version() })
    }

    async fn send_report(&self, SendReport { node, report }: SendReport) -> Result<(), RpcError> {
        self.0
            .forward(AgentMessage { node, report: Some(report), identity: Identity::default() })
            .await
            .map(drop)
    }

    async fn watch(&self, watch: Watch, version: Version) -> Result<Watched, RpcError> {
        let poll_timeout = watch.poll_timeout.min(LONGEST_HOLD);
        self.0.replica.reach(watch.min_index, SHORTEST_HOLD).await?;
        let (id, nodes) = self.0.replica.read(|ledger| {
            let id = ledger.node_id(&watch.node)?;
            check_admitted(ledger, id, watch.process).map(|()| (id, ledger.nodes().len()))
        })?;
        let index = if watch.current { watch.min_index } else { 0 };
        let heartbeat = Heartbeat { version, process: watch.process, index, sent: watch.sent };
        // New orders are worth passing on even by a server that is cut off.
        let changed = |ledger: &Ledger| {
            !watch.current || ledger.nodes().get(&id).is_some_and(|node| node.version() > watch.min_index)
        };
        lock(&self.0.heartbeats)
            .heard(id, heartbeat)
            .or_else(|error| if self.0.replica.read(changed) { Ok(()) } else { Err(error) })?;
        let changed =
            self.0.waiters.wait(Topic::Node(id), poll_timeout, || self.0.replica.read(changed)).await;
        let read_orders = |ledger: &Ledger| {
            check_admitted(ledger, id, watch.process).map(|()| ledger.orders(id, &watch.known))
        };
        let orders = if changed { self.0.replica.read(read_orders)? } else { None };
        let confirmed = lock(&self.0.heartbeats).confirmed(id, watch.process);
        Ok(Watched {
            orders,
            poll_timeout: self.0.poll_timeout(nodes),
            membership_version: self.0.replica.group_index(),
            confirmed,
        })
    }
}

impl Context {
    /// For about a thousand heartbeats a second in all, and several from each node in every grace period.
    pub(crate) fn poll_timeout(&self, nodes: usize) -> Duration {
        Duration::from_millis(nodes as u64)
            .clamp(SHORTEST_HOLD, LONGEST_HOLD)
            .min(self.config.nodes.grace / 6)
    }
}
