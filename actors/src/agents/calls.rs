//! The calls that agents make. An agent stays with one server, which deals with the leader for it.

use std::time::Duration;

use berth_net::api::agents::{Hello, Tell, Watch, Watched, Welcome};
use berth_net::api::cluster::Upgrade;
use berth_net::{Call, Fault, Incoming, Responded, lock};
use berth_sched::agent::Identity;
use berth_sched::ledger::Ledger;
use berth_sched::version::Version;

use super::admission::check_admitted;
use super::heartbeats::Heartbeat;
use super::{Forward, Word};
use crate::runtime::Topic;
use crate::runtime::envelope::Envelope;
use crate::{Actors, Context};

pub(crate) const SHORTEST_HOLD: Duration = Duration::from_millis(200);
const LONGEST_HOLD: Duration = Duration::from_secs(10);

impl Actors {
    /// Answers a call from an agent, or from another server's actors or Raft, or one that operates the group.
    pub async fn answer(&self, incoming: Incoming) -> Responded {
        let version = incoming.version();
        // An older agent could not carry out its orders. Older clients, and agents that only relay, can go on.
        if [Hello::METHOD, Watch::METHOD, Tell::METHOD].contains(&incoming.method())
            && let Err(fault) = self.0.replica.check_release("agent", version)
        {
            return incoming.refuse(fault);
        }
        match incoming.method() {
            Envelope::METHOD => incoming.answer(|envelope| self.0.deliver(envelope)).await,
            Watch::METHOD => incoming.answer(|call| self.watch(call, version)).await,
            Tell::METHOD => incoming.answer(|call| self.tell(call)).await,
            Hello::METHOD => incoming.answer(|call| self.hello(call)).await,
            Forward::METHOD => incoming.answer(|call| self.0.forwarded(call)).await,
            Upgrade::METHOD => incoming.answer(|_: Upgrade| self.0.upgrade()).await,
            _ => self.0.replica.answer(incoming).await,
        }
    }

    async fn hello(&self, Hello { node, identity }: Hello) -> Result<Welcome, Fault> {
        let floor = self.0.forward(Word { node, report: None, identity }).await?;
        let hold = self.0.hold(self.0.replica.read(|ledger| ledger.nodes().len()));
        Ok(Welcome { floor, hold, version: self.0.replica.version() })
    }

    async fn tell(&self, Tell { node, report }: Tell) -> Result<(), Fault> {
        self.0.forward(Word { node, report: Some(report), identity: Identity::default() }).await.map(drop)
    }

    async fn watch(&self, watch: Watch, version: Version) -> Result<Watched, Fault> {
        let hold = watch.hold.min(LONGEST_HOLD);
        self.0.replica.reach(watch.floor, SHORTEST_HOLD).await?;
        let (id, nodes) = self.0.replica.read(|ledger| {
            let id = ledger.node_id(&watch.node)?;
            check_admitted(ledger, id, watch.process).map(|()| (id, ledger.nodes().len()))
        })?;
        let index = if watch.current { watch.floor } else { 0 };
        let heartbeat = Heartbeat { version, process: watch.process, index, sent: watch.sent };
        // New orders are worth passing on even by a server that is cut off.
        let changed = |ledger: &Ledger| {
            !watch.current || ledger.nodes().get(&id).is_some_and(|node| node.version() > watch.floor)
        };
        lock(&self.0.heartbeats)
            .heard(id, heartbeat)
            .or_else(|fault| if self.0.replica.read(changed) { Ok(()) } else { Err(fault) })?;
        let changed = self.0.bells.wait(Topic::Node(id), hold, || self.0.replica.read(changed)).await;
        let read_orders = |ledger: &Ledger| {
            check_admitted(ledger, id, watch.process).map(|()| ledger.orders(id, &watch.known))
        };
        let orders = if changed { self.0.replica.read(read_orders)? } else { None };
        let confirmed = lock(&self.0.heartbeats).confirmed(id, watch.process);
        Ok(Watched { orders, hold: self.0.hold(nodes), group: self.0.replica.group_index(), confirmed })
    }
}

impl Context {
    /// For about a thousand heartbeats a second in all, and several from each node in every grace period.
    pub(crate) fn hold(&self, nodes: usize) -> Duration {
        Duration::from_millis(nodes as u64)
            .clamp(SHORTEST_HOLD, LONGEST_HOLD)
            .min(self.config.nodes.grace / 6)
    }
}
