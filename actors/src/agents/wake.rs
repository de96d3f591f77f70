//! After a server has died, tells agents with new orders to look for them elsewhere.
//!
//! A dead server says nothing, so its agents would notice only at their next heartbeat. In a large cluster that is seconds.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use berth_net::api::agents::WakeAgent;
use berth_net::{Peer, ServerId};
use berth_raft::Subscription;
use berth_sched::graph::VertexId;
use berth_sched::ledger::{Ledger, StateChange};

use super::calls::SHORTEST_HOLD;
use crate::Context;

/// For each death. A nudge costs a handshake, so past these the rest wait for their heartbeats.
const MOST: usize = 256;
const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct AgentWaker {
    /// `None` until this leader has looked.
    live: Option<Vec<ServerId>>,
    doubt: Option<Doubt>,
}

struct Doubt {
    /// The nodes that have not been heard since the death.
    unheard: BTreeSet<VertexId>,
    feed: Subscription,
    sent: usize,
    /// Simulated agents share an address.
    agents: BTreeMap<String, Peer>,
}

impl AgentWaker {
    pub(crate) fn heard(&mut self, node: VertexId) {
        self.doubt.iter_mut().for_each(|doubt| _ = doubt.unheard.remove(&node));
    }

    pub(crate) fn send(&mut self, context: &Context) {
        let live = context.replica.live_members();
        if self.live.replace(live.clone()).is_none_or(|old| old.iter().any(|id| !live.contains(id))) {
            let (unheard, feed) = context.replica.follow(|ledger| {
                let is_slow = context.poll_timeout(ledger.nodes().len()) > SHORTEST_HOLD;
                ledger.nodes().iter().filter(|(_, node)| is_slow && node.is_up()).map(|(&id, _)| id).collect()
            });
            self.doubt = Some(Doubt { unheard, feed, sent: 0, agents: BTreeMap::new() });
        }
        self.doubt.take_if(|doubt| doubt.send(context).is_none());
    }
}

impl Doubt {
    /// `None` once it is over.
    fn send(&mut self, context: &Context) -> Option<()> {
        for update in self.feed.drain(u64::MAX)? {
            for event in &update.events {
                let &StateChange::Orders(id) = event else { continue };
                let find = |ledger: &Ledger| {
                    Some((ledger.nodes().get(&id)?.address.clone()?, ledger.graph().ok()?[id].name()))
                };
                let is_due = self.sent < MOST && self.unheard.remove(&id);
                let Some((address, node)) = is_due.then(|| context.replica.read(find)).flatten() else {
                    continue;
                };
                let agent =
                    self.agents.entry(address).or_insert_with_key(|at| context.replica.agent(at)).clone();
                let leader = context.replica.peer(context.replica.id()).ok()?.address().to_owned();
                let nudge = WakeAgent { node, index: update.index, leader };
                tokio::spawn(async move { agent.call(&nudge, TIMEOUT).await });
                self.sent += 1;
            }
        }
        (self.sent < MOST && !self.unheard.is_empty()).then_some(())
    }
}
