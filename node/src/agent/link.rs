//! The agent's line to the cluster: one server at a time, and the next when that one fails it.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use berth_net::api::{Hello, Tell, Watch};
use berth_net::{Endpoint, Fault, Peer};
use berth_sched::agent::{Input, Report};
use tokio::sync::watch;
use tokio::time::sleep;

use super::Node;

/// How much later than promised a server may answer before it is taken for dead.
const SLACK: Duration = Duration::from_millis(250);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Link {
    node: Arc<Node>,
    servers: Vec<Peer>,
    current: watch::Sender<usize>,
}

impl Link {
    pub(super) fn new(endpoint: &Endpoint, node: Arc<Node>) -> Self {
        let servers: Vec<Peer> =
            node.config.servers.iter().map(|server| endpoint.server(&server.address)).collect();
        // Agents spread themselves over the servers.
        let first = RandomState::new().hash_one(&node.name) as usize % servers.len();
        Self { node, servers, current: watch::Sender::new(first) }
    }

    fn server(&self) -> &Peer {
        &self.servers[*self.current.borrow()]
    }

    fn move_on(&self) {
        self.current.send_modify(|current| *current = (*current + 1) % self.servers.len());
    }

    /// Waits for a leader to name a fresh log index. Fails only if the cluster refuses this agent.
    pub(super) async fn hello(&self) -> Result<u64, Fault> {
        let mut pause = FIRST_PAUSE;
        loop {
            match self.server().call(&Hello { node: self.node.name.clone() }, 4 * SLACK).await {
                Err(Fault::NotLeader | Fault::Unavailable(_)) => self.move_on(),
                reply => return reply,
            }
            pause = back_off(pause).await;
        }
    }

    /// Fetches orders for ever. Each call is also a heartbeat.
    pub(super) async fn watch(self: Arc<Self>, floor: u64) {
        let mut call = Watch {
            node: self.node.name.clone(),
            floor,
            current: false,
            known: Vec::new(),
            hold: Duration::ZERO,
        };
        let (mut failures, mut pause, mut taken_in) = (0, FIRST_PAUSE, self.node.attempts.subscribe());
        loop {
            call.known.clone_from(&self.node.attempts.borrow());
            // Large orders on a busy network need longer, so patience grows with each round of failures.
            let slack = SLACK * (1 + failures / self.servers.len() as u32).min(20);
            match self.server().call(&call, call.hold + slack).await {
                Ok(watched) => {
                    if failures > self.servers.len() as u32 {
                        tracing::info!(server = self.server().address(), "in touch with the cluster again");
                    }
                    (failures, pause, call.hold) = (0, FIRST_PAUSE, watched.hold);
                    if let Some(orders) = watched.orders {
                        (call.floor, call.current) = (call.floor.max(orders.index), !orders.partial);
                        taken_in.mark_unchanged();
                        self.node.tell(Input::Orders(orders));
                        let _ = taken_in.changed().await;
                    }
                }
                Err(fault) => {
                    if failures == self.servers.len() as u32 {
                        tracing::warn!(%fault, "no server can reach a leader; jobs run on, and their results are kept");
                    }
                    (failures, call.hold) = (failures.saturating_add(1), Duration::ZERO);
                    self.move_on();
                    pause = back_off(pause).await;
                }
            }
        }
    }

    /// Sends the latest report until it is acknowledged, for ever.
    pub(super) async fn report(self: Arc<Self>, mut reports: watch::Receiver<Option<Report>>) {
        let (mut moved, mut pause) = (self.current.subscribe(), FIRST_PAUSE);
        loop {
            let Some(report) = reports.wait_for(Option::is_some).await.ok().and_then(|report| report.clone())
            else {
                return;
            };
            let call = Tell { node: self.node.name.clone(), report };
            moved.mark_unchanged();
            let sent = tokio::select! {
                reply = self.server().call(&call, CALL_TIMEOUT) => reply.is_ok(),
                _ = moved.changed() => false,
            };
            if !sent {
                pause = back_off(pause).await;
                continue;
            }
            pause = FIRST_PAUSE;
            reports.mark_unchanged();
            self.node.tell(Input::Acknowledged(call.report));
            // The report is out of date until the acknowledgement has been taken in.
            let _ = reports.changed().await;
        }
    }
}

async fn back_off(pause: Duration) -> Duration {
    sleep(pause).await;
    (2 * pause).min(LONGEST_PAUSE)
}
