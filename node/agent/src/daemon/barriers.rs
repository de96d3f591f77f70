//! MPI barriers across nodes. When all of a node's ranks reach a barrier, its agent sends their new PMI
//! values to the agent of the job's first node. That agent replies with the values of all nodes, once all
//! have arrived.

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

/// How long the first node waits for the other nodes before it tells a caller to try again.
const POLL_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(10);

/// The keys and values that MPI ranks have put in their PMI store.
type Values = Vec<(String, String)>;

/// Collects the barriers of the attempts whose first node this is.
#[derive(Default)]
pub(super) struct BarrierServer(watch::Sender<BTreeMap<Attempt, BarrierState>>);

/// The barriers of one attempt.
struct BarrierState {
    /// The attempt's nodes, which alone may join its barriers.
    nodes: Vec<String>,
    /// The nodes that have arrived at each barrier. The outer key is the gang and the round, and the inner
    /// key is the node's first rank.
    arrivals: BTreeMap<(Uuid, u32), BTreeMap<u32, Barrier>>,
}

impl BarrierServer {
    /// Starts to collect an attempt's barriers, if it has several nodes and `this_node` is the first.
    pub(super) fn open(&self, attempt: Attempt, this_node: &str, nodelist: &str) {
        let nodes = hostlist::expand(nodelist).unwrap_or_default();
        if nodes.len() > 1 && nodes[0] == this_node {
            let state = BarrierState { nodes, arrivals: BTreeMap::new() };
            self.0.send_modify(|attempts| _ = attempts.insert(attempt, state));
        }
    }

    pub(super) fn close(&self, attempt: Attempt) {
        self.0.send_if_modified(|attempts| attempts.remove(&attempt).is_some());
    }

    /// Records that a node has reached a barrier, and returns the values of all nodes.
    ///
    /// It fails if the other nodes do not arrive within [`POLL_TIMEOUT`], and the caller then tries again.
    pub(super) async fn join(
        &self,
        JoinBarrier { node, attempt, barrier }: JoinBarrier,
    ) -> Result<Values, RpcError> {
        let not_ready = || RpcError::unavailable("not every node is there yet");
        let key = (barrier.gang, barrier.round);
        let size = u64::from(barrier.size);
        let has_joined = self.0.send_if_modified(|attempts| {
            let Some(state) = attempts.get_mut(&attempt).filter(|state| state.nodes.contains(&node)) else {
                return false;
            };
            // A node reaches round N only after all nodes have reached N - 1, so none still needs N - 2.
            if let Some(old_round) = barrier.round.checked_sub(2) {
                state.arrivals.remove(&(barrier.gang, old_round));
            }
            state.arrivals.entry(key).or_default().insert(barrier.first_rank, barrier);
            true
        });
        if !has_joined {
            return Err(not_ready());
        }
        let all_values = |attempts: &BTreeMap<Attempt, BarrierState>| -> Option<Values> {
            let arrivals = attempts.get(&attempt)?.arrivals.get(&key)?;
            let arrived_tasks: u64 = arrivals.values().map(|arrival| u64::from(arrival.tasks)).sum();
            if arrived_tasks < size {
                return None;
            }
            Some(arrivals.values().flat_map(|arrival| arrival.values.clone()).collect())
        };
        let mut attempts = self.0.subscribe();
        let complete = attempts.wait_for(|attempts| all_values(attempts).is_some());
        let _ = tokio::time::timeout(POLL_TIMEOUT, complete).await;
        all_values(&self.0.borrow()).ok_or_else(not_ready)
    }
}

/// Takes this node's part of one barrier to the job's first node, and gives the reply to the supervisor. It
/// retries for as long as the other nodes take.
pub(super) async fn relay(
    context: Arc<AgentContext>,
    attempt: Attempt,
    barrier: Barrier,
    control: watch::Receiver<Control>,
) {
    let call = JoinBarrier { node: context.name.clone(), attempt, barrier };
    let mut first_node = None::<Peer>;
    loop {
        let address =
            control.borrow().controls.as_ref().and_then(|controls| controls.barrier_address.clone());
        if first_node.as_ref().map(Peer::address) != address.as_deref() {
            first_node = address.map(|address| context.endpoint.agent(&address));
        }
        if let Some(first_node) = &first_node
            && let Ok(values) = first_node.call(&call, 3 * POLL_TIMEOUT).await
        {
            return context.supervisors.barrier_passed(attempt, &call.barrier, values).await;
        }
        tokio::time::sleep(RETRY).await;
    }
}
