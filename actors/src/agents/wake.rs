//! After a server has died, the leader calls the silent agents that have new orders, so that they fetch them
//! from another server.
//!
//! A dead server closes no connection. Most of its agents learn of its death from their standby, but an agent
//! that has just moved, or whose standby has died too, would otherwise notice only at its next heartbeat.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use berth_net::api::agents::WakeAgent;
use berth_net::{Peer, ServerId};
use berth_raft::{Subscription, Update};
use berth_sched::graph::VertexId;
use berth_sched::ledger::{Ledger, StateChange};

use super::calls::MIN_POLL_TIMEOUT;
use crate::Context;

/// The most agents to wake after one server's death. Each call costs a TLS handshake, so any others are left
/// to notice at their next heartbeat.
const MAX_WOKEN: usize = 256;
/// How long an agent has to fetch new orders by itself before it is woken.
const PATIENCE: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct AgentWaker {
    /// The servers that were alive when this leader last looked, or `None` before its first look.
    live: Option<Vec<ServerId>>,
    waking: Option<Waking>,
}

/// The state of waking agents after one server's death, or after this server took the lead.
struct Waking {
    /// The nodes that have sent no heartbeat since the server died.
    unheard: BTreeSet<VertexId>,
    subscription: Subscription,
    /// The updates that are younger than [`PATIENCE`].
    recent: VecDeque<Arc<Update>>,
    sent: usize,
    /// A connection for each address. Simulated agents share one address, and so one connection.
    agents: BTreeMap<String, Peer>,
}

impl AgentWaker {
    pub(crate) fn heard(&mut self, node: VertexId) {
        if let Some(waking) = &mut self.waking {
            waking.unheard.remove(&node);
        }
    }

    /// Notices a server's death, and wakes the silent agents that have been given orders since the last call.
    pub(crate) fn send(&mut self, context: &Context) {
        let live = context.replica.live_members();
        let before = self.live.replace(live.clone());
        let has_lost_a_server = before.is_none_or(|before| before.iter().any(|id| !live.contains(id)));
        if has_lost_a_server {
            let (unheard, subscription) = context.replica.read_and_subscribe(|ledger| {
                let is_slow = context.poll_timeout(ledger.nodes().len()) > MIN_POLL_TIMEOUT;
                ledger.nodes().iter().filter(|(_, node)| is_slow && node.is_up()).map(|(&id, _)| id).collect()
            });
            self.waking = Some(Waking {
                unheard,
                subscription,
                recent: VecDeque::new(),
                sent: 0,
                agents: BTreeMap::new(),
            });
        }
        self.waking.take_if(|waking| waking.send(context).is_none());
    }
}

impl Waking {
    /// Wakes the silent agents that have new orders. Returns `None` once no more agents are to be woken.
    fn send(&mut self, context: &Context) -> Option<()> {
        self.recent.extend(self.subscription.drain(u64::MAX)?);
        while let Some(update) = self.recent.pop_front_if(|update| update.applied.elapsed() >= PATIENCE) {
            for event in &update.events {
                let &StateChange::Orders(id) = event else { continue };
                let find = |ledger: &Ledger| {
                    Some((ledger.nodes().get(&id)?.address.clone()?, ledger.graph().ok()?[id].name()))
                };
                if self.sent >= MAX_WOKEN || !self.unheard.remove(&id) {
                    continue;
                }
                let Some((address, node)) = context.replica.read(find) else { continue };
                let agent =
                    self.agents.entry(address).or_insert_with_key(|at| context.replica.agent(at)).clone();
                let leader = context.replica.peer(context.replica.id()).ok()?.address().to_owned();
                let call = WakeAgent { node, index: update.index, leader };
                tokio::spawn(async move { agent.call(&call, TIMEOUT).await });
                self.sent += 1;
            }
        }
        (self.sent < MAX_WOKEN && !self.unheard.is_empty()).then_some(())
    }
}
