//! Bounds how many agents this server has sent orders to that have not come back for more.
//!
//! A wide job gives thousands of agents orders at once, and each of them answers with reports. Unbounded, those
//! would queue up until packets and calls time out and are repeated, and a user's call would wait behind them all.
//! How many are too many depends on the hosts, so the bound follows the time that agents take to come back.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_net::lock;
use berth_sched::graph::VertexId;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{Instant, timeout, timeout_at};

/// The bounds on how many turns there are. A delivery takes at least one.
const MIN_TURNS: usize = 32;
const MAX_TURNS: usize = 256;
/// A delivery takes another turn for each this many bytes. A wide job's orders name all of its nodes, and so may fill
/// dozens of packets.
const BYTES_PER_TURN: usize = 8 << 10;
/// A delivery that takes longer than this has waited in some queue. It is half of the 200 ms after which packets
/// are sent again.
const SLOW_DELIVERY: Duration = Duration::from_millis(100);
/// After this long a delivery gives up its turns, since its agent may have died.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Deliveries {
    window: Arc<Mutex<Window>>,
    /// For each node, when its last delivery began, and the channel whose closing ends it.
    last: Mutex<HashMap<VertexId, (Instant, oneshot::Sender<()>)>>,
}

/// The turns, whose number changes as a congestion window does.
struct Window {
    turns: Arc<Semaphore>,
    /// How many turns there should be.
    size: usize,
    /// How many more there still are. They are dropped as deliveries give them back.
    surplus: usize,
}

impl Window {
    fn grow(&mut self) {
        if self.size == MAX_TURNS {
            return;
        }
        self.size += 1;
        match self.surplus {
            0 => self.turns.add_permits(1),
            _ => self.surplus -= 1,
        }
    }

    /// Takes two turns away, since a delivery that timed out before its agent came back has added one.
    fn shrink(&mut self) {
        let count = (self.size - MIN_TURNS).min(2);
        self.size -= count;
        self.surplus += count;
        self.surplus -= self.turns.forget_permits(self.surplus);
    }

    fn take_back(&mut self, mut turns: OwnedSemaphorePermit) {
        if let Some(dropped) = turns.split(self.surplus.min(turns.num_permits())) {
            self.surplus -= dropped.num_permits();
            dropped.forget();
        }
    }
}

impl Default for Deliveries {
    fn default() -> Self {
        let window = Window { turns: Arc::new(Semaphore::new(MAX_TURNS)), size: MAX_TURNS, surplus: 0 };
        Self { window: Arc::new(Mutex::new(window)), last: Mutex::default() }
    }
}

impl Deliveries {
    /// Waits for a node's turn to be sent orders of this size, and returns whether that came before `deadline`.
    pub(crate) async fn begin(&self, node: VertexId, bytes: usize, deadline: Instant) -> bool {
        let count = (1 + bytes / BYTES_PER_TURN).min(MIN_TURNS) as u32;
        let all_turns = lock(&self.window).turns.clone();
        let Ok(Ok(turns)) = timeout_at(deadline, all_turns.acquire_many_owned(count)).await else {
            return false;
        };
        let (end, ended) = oneshot::channel();
        lock(&self.last).insert(node, (Instant::now(), end));
        let window = self.window.clone();
        tokio::spawn(async move {
            let has_timed_out = timeout(DELIVERY_TIMEOUT, ended).await.is_err();
            let mut window = lock(&window);
            // A dead agent adds no load, so many of them must not keep the others waiting.
            if has_timed_out {
                window.grow();
            }
            window.take_back(turns);
        });
        true
    }

    /// Notes that a node's agent has polled again, and so has its orders.
    pub(crate) fn end(&self, node: VertexId) {
        let Some((began, _)) = lock(&self.last).remove(&node) else { return };
        let mut window = lock(&self.window);
        if began.elapsed() > SLOW_DELIVERY { window.shrink() } else { window.grow() }
    }
}

#[cfg(test)]
mod tests {
    use berth_sched::formats::graph::Uniform;
    use berth_sched::graph::{Graph, Inventory};
    use tokio::time::sleep;

    use super::*;

    fn nodes() -> Vec<VertexId> {
        let machine = Uniform { racks: 0, nodes: 300, cores: 1, gpus: 0, memory: 0, ssd: 0 };
        let graph = Graph::new(Inventory::parse(machine.to_toml().as_bytes()).unwrap()).unwrap();
        graph.nodes().collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_delivery_waits_for_an_earlier_one_to_end_or_time_out() {
        let nodes = nodes();
        let deliveries = Deliveries::default();
        let began = Instant::now();
        let begin = async |position: usize, bytes: usize, patience: u64| {
            let has_turn =
                deliveries.begin(nodes[position], bytes, began + Duration::from_millis(patience)).await;
            (has_turn, began.elapsed().as_millis())
        };
        for position in 0..MAX_TURNS {
            assert_eq!(begin(position, 100, 2000).await, (true, 0));
        }
        deliveries.end(nodes[0]);
        assert_eq!(begin(MAX_TURNS, BYTES_PER_TURN, 0).await, (false, 0));
        assert_eq!(begin(MAX_TURNS, 100, 2000).await, (true, 0));
        assert_eq!(begin(MAX_TURNS + 1, 100, 100).await, (false, 100));
        assert_eq!(begin(MAX_TURNS + 2, usize::MAX, 2000).await, (true, DELIVERY_TIMEOUT.as_millis()));
    }

    #[tokio::test(start_paused = true)]
    async fn slow_agents_lower_the_bound_and_quick_or_dead_ones_raise_it() {
        let nodes = nodes();
        let deliveries = Deliveries::default();
        // Sends as many orders as go at once. Their agents come back after `delay`, or never.
        let round = async |delay: Option<Duration>| {
            let mut count = 0;
            while deliveries.begin(nodes[count], 100, Instant::now()).await {
                count += 1;
            }
            if let Some(delay) = delay {
                sleep(delay).await;
                nodes[..count].iter().for_each(|&node| deliveries.end(node));
            }
            sleep(2 * DELIVERY_TIMEOUT).await;
            count
        };
        let [quick, slow, late] = [SLOW_DELIVERY / 2, 2 * SLOW_DELIVERY, 2 * DELIVERY_TIMEOUT].map(Some);
        let mut counts = Vec::new();
        for delay in [quick, slow, slow, quick, None, late, quick] {
            counts.push(round(delay).await);
        }
        assert_eq!(counts, [256, 256, 32, 32, 64, 128, 32]);
    }
}
