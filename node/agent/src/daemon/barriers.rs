//! MPI barriers across nodes. Each node's agent brings its values to the job's first, and gets everyone's back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use berth_net::api::steps::{Barrier, JoinBarrier};
use berth_net::{Dialer, Peer, RpcError};
use berth_sched::job::Attempt;
use berth_sched::text::hostlist;
use tokio::sync::watch;
use uuid::Uuid;

use super::AgentContext;
use crate::supervisor::wire::Control;

const HOLD: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(10);

type Values = Vec<(String, String)>;

/// The attempts that this node is first in.
#[derive(Default)]
pub(super) struct BarrierServer(watch::Sender<BTreeMap<Attempt, BarrierState>>);

struct BarrierState {
    nodes: Vec<String>,
    /// By gang and round, each node's part by its first rank.
    fences: BTreeMap<(Uuid, u32), BTreeMap<u32, Barrier>>,
}

impl BarrierServer {
    pub(super) fn open(&self, attempt: Attempt, own: &str, nodelist: &str) {
        let nodes = hostlist::expand(nodelist).unwrap_or_default();
        if nodes.len() > 1 && nodes[0] == own {
            self.0
                .send_modify(|all| _ = all.insert(attempt, BarrierState { nodes, fences: BTreeMap::new() }));
        }
    }

    pub(super) fn close(&self, attempt: Attempt) {
        self.0.send_if_modified(|all| all.remove(&attempt).is_some());
    }

    /// Waits a while for the other nodes.
    pub(super) async fn meet(
        &self,
        JoinBarrier { node, attempt, barrier }: JoinBarrier,
    ) -> Result<Values, RpcError> {
        let key @ (gang, round) = (barrier.gang, barrier.round);
        let size = u64::from(barrier.size);
        let is_member = self.0.send_if_modified(|all| {
            let Some(meeting) = all.get_mut(&attempt).filter(|meeting| meeting.nodes.contains(&node)) else {
                return false;
            };
            // Every node has passed the round before the last.
            round.checked_sub(2).map(|old| meeting.fences.remove(&(gang, old)));
            meeting.fences.entry(key).or_default().insert(barrier.first_rank, barrier);
            true
        });
        let gathered = |all: &BTreeMap<Attempt, BarrierState>| {
            let parts = all.get(&attempt)?.fences.get(&key)?.values();
            let is_complete = parts.clone().map(|part| u64::from(part.tasks)).sum::<u64>() >= size;
            is_complete.then(|| parts.flat_map(|part| part.values.clone()).collect())
        };
        let _ = tokio::time::timeout(
            HOLD,
            self.0.subscribe().wait_for(|all| !is_member || gathered(all).is_some()),
        )
        .await;
        gathered(&self.0.borrow())
            .filter(|_| is_member)
            .ok_or_else(|| RpcError::unavailable("not every node is there yet"))
    }
}

/// Sees one barrier through, however long the other nodes take.
pub(super) async fn relay(
    node: Arc<AgentContext>,
    attempt: Attempt,
    barrier: Barrier,
    control: watch::Receiver<Control>,
) {
    let call = JoinBarrier { node: node.name.clone(), attempt, barrier };
    let mut hub = None::<Peer>;
    loop {
        let address =
            control.borrow().controls.as_ref().and_then(|controls| controls.barrier_address.clone());
        if hub.as_ref().map(Peer::address) != address.as_deref() {
            hub = address.map(|address| node.endpoint.agent(&address));
        }
        if let Some(hub) = &hub
            && let Ok(values) = hub.call(&call, 3 * HOLD).await
        {
            return node.supervisors.pass(attempt, &call.barrier, values).await;
        }
        tokio::time::sleep(RETRY).await;
    }
}
