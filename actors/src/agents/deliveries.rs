//! Bounds how many agents this server has sent orders to that have not come back for more.
//!
//! A wide job gives thousands of agents orders at once, and each of them answers with reports. Unbounded, those
//! would queue up until packets and calls time out and are repeated, and a user's call would wait behind them all.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_net::lock;
use berth_sched::graph::VertexId;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{Instant, timeout, timeout_at};

/// The most deliveries that are under way at once.
const MAX_DELIVERIES: usize = 256;
/// A delivery counts once more for each this many bytes. A wide job's orders name all of its nodes, and so may fill
/// dozens of packets.
const BYTES_PER_DELIVERY: usize = 8 << 10;
/// After this long a delivery stops counting, since its agent may have died.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Deliveries {
    turns: Arc<Semaphore>,
    /// For each node, the channel whose closing ends its last delivery.
    last: Mutex<HashMap<VertexId, oneshot::Sender<()>>>,
}

impl Default for Deliveries {
    fn default() -> Self {
        Self { turns: Arc::new(Semaphore::new(MAX_DELIVERIES)), last: Mutex::default() }
    }
}

impl Deliveries {
    /// Waits for a node's turn to be sent orders of this size, and returns whether that came before `deadline`.
    pub(crate) async fn begin(&self, node: VertexId, bytes: usize, deadline: Instant) -> bool {
        let count = (1 + bytes / BYTES_PER_DELIVERY).min(MAX_DELIVERIES) as u32;
        let Ok(Ok(turn)) = timeout_at(deadline, self.turns.clone().acquire_many_owned(count)).await else {
            return false;
        };
        let (end, ended) = oneshot::channel();
        lock(&self.last).insert(node, end);
        tokio::spawn(async move {
            let _ = timeout(DELIVERY_TIMEOUT, ended).await;
            drop(turn);
        });
        true
    }

    /// Notes that a node's agent has polled again, and so has its orders.
    pub(crate) fn end(&self, node: VertexId) {
        lock(&self.last).remove(&node);
    }
}

#[tokio::test(start_paused = true)]
async fn a_delivery_waits_for_an_earlier_one_to_end_or_time_out() {
    use berth_sched::formats::graph::Uniform;
    use berth_sched::graph::{Graph, Inventory};

    let machine = Uniform { racks: 0, nodes: 300, cores: 1, gpus: 0, memory: 0, ssd: 0 };
    let graph = Graph::new(Inventory::parse(machine.to_toml().as_bytes()).unwrap()).unwrap();
    let nodes = Vec::from_iter(graph.nodes());
    let deliveries = Deliveries::default();
    let began = Instant::now();
    let begin = async |position: usize, bytes: usize, patience: u64| {
        let has_turn =
            deliveries.begin(nodes[position], bytes, began + Duration::from_millis(patience)).await;
        (has_turn, began.elapsed().as_millis())
    };
    for position in 0..MAX_DELIVERIES {
        assert_eq!(begin(position, 100, 2000).await, (true, 0));
    }
    deliveries.end(nodes[0]);
    assert_eq!(begin(MAX_DELIVERIES, BYTES_PER_DELIVERY, 0).await, (false, 0));
    assert_eq!(begin(MAX_DELIVERIES, 100, 2000).await, (true, 0));
    assert_eq!(begin(MAX_DELIVERIES + 1, 100, 100).await, (false, 100));
    assert_eq!(begin(MAX_DELIVERIES + 2, usize::MAX, 2000).await, (true, DELIVERY_TIMEOUT.as_millis()));
}
