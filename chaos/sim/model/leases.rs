//! A node's leases. The agent passes each renewal on to its tasks, and their supervisor freezes a task whose
//! lease has run out.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_net::{LeaseHolder, lock};
use berth_sched::agent::lease::{Lease, Renewal, Uptime, Witnesses};
use berth_sched::graph::VertexId;
use berth_sched::job::Attempt;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::executor::now_millis;
use crate::world::World;
use crate::{checks, trace};

/// The reading of a node's monotonic clock. In the simulation, every node's clock reads the same.
pub(super) fn uptime() -> Uptime {
    Uptime(Duration::from_millis(now_millis()))
}

/// Takes the renewals that one agent gets, and applies them to the attempts on its node.
pub(super) struct NodeLeases {
    world: Arc<World>,
    node: VertexId,
    /// The leases of the attempts that are being prepared. When an attempt starts, its lease moves to its
    /// task.
    pub(super) prepared: Mutex<BTreeMap<Attempt, Lease>>,
}

impl NodeLeases {
    pub(super) fn new(world: &Arc<World>, node: VertexId) -> Self {
        Self { world: world.clone(), node, prepared: Mutex::default() }
    }
}

impl LeaseHolder for NodeLeases {
    fn now(&self) -> Uptime {
        uptime()
    }

    fn renew(&self, renewal: Renewal) {
        for lease in lock(&self.prepared).values_mut() {
            lease.renew(renewal, uptime());
        }
        for (.., task) in lock(&self.world.ground_truth).running().filter(|(node, ..)| *node == self.node) {
            task.lease.send_modify(|lease| {
                if let Some(lease) = lease {
                    lease.renew(renewal, uptime());
                }
            });
        }
        if let Renewal::Witnesses(_) = renewal {
            trace::count("renewals by witnesses");
        }
    }

    fn store(&self, witnesses: &Witnesses) {
        lock(&self.world.ground_truth).witnesses.insert(self.node, witnesses.clone());
    }
}

/// Plays a task that works for `work_left`, and returns when it is done. While its lease has run out, the
/// task is frozen and does no work.
pub(super) async fn run_for(
    world: &World,
    (node, attempt): (VertexId, Attempt),
    mut lease: watch::Receiver<Option<Lease>>,
    mut work_left: Duration,
) {
    let name = world.setup.graph[node].name();
    let time_to_run = |lease: &Option<Lease>| {
        lease.map_or(Duration::MAX, |lease| lease.until().0.saturating_sub(uptime().0))
    };
    loop {
        let _ = lease.wait_for(|lease| !time_to_run(lease).is_zero()).await;
        checks::on_run(world, node, attempt);
        loop {
            let span = time_to_run(&lease.borrow()).min(work_left);
            if span.is_zero() {
                break;
            }
            sleep(span).await;
            work_left -= span;
        }
        if work_left.is_zero() {
            return;
        }
        trace::event(format!("{name}: {attempt} is frozen"));
        checks::on_freeze(world, node, attempt);
    }
}
