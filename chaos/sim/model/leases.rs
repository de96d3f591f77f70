//! A node's leases: its agent passes renewals on, and its supervisor freezes the tasks whose lease has run out.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_net::{LeaseHolder, lock};
use berth_sched::agent::lease::{Lease, Renewal, Uptime, Witnesses};
use berth_sched::graph::VertexId;
use berth_sched::job::Attempt;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::world::World;
use crate::{checks, trace};

/// Every node's clock has the same rate here.
pub(super) fn uptime() -> Uptime {
    Uptime(Duration::from_millis(trace::millis()))
}

pub(super) struct Holder {
    world: Arc<World>,
    node: VertexId,
    /// The leases of the attempts that have yet to start.
    pub(super) prepared: Mutex<BTreeMap<Attempt, Lease>>,
}

impl Holder {
    pub(super) fn new(world: &Arc<World>, node: VertexId) -> Self {
        Self { world: world.clone(), node, prepared: Mutex::default() }
    }
}

impl LeaseHolder for Holder {
    fn now(&self) -> Uptime {
        uptime()
    }

    fn renew(&self, renewal: Renewal) {
        let renew = |lease: &mut Lease| lease.renew(renewal, uptime());
        lock(&self.prepared).values_mut().for_each(renew);
        for (.., task) in lock(&self.world.ground_truth).running().filter(|(node, ..)| *node == self.node) {
            task.lease.send_modify(|lease| lease.iter_mut().for_each(renew));
        }
        if let Renewal::Witnesses(_) = renewal {
            trace::count("renewals by witnesses");
        }
    }

    fn store(&self, witnesses: &Witnesses) {
        lock(&self.world.ground_truth).witnesses.insert(self.node, witnesses.clone());
    }
}

/// Returns once a task has run for some time, which does not pass while it is frozen.
pub(super) async fn run_for(
    world: &World,
    (node, attempt): (VertexId, Attempt),
    mut lease: watch::Receiver<Option<Lease>>,
    mut left: Duration,
) {
    let name = world.setup.graph[node].name();
    let time_to_run =
        |lease: &Option<Lease>| lease.map_or(Duration::MAX, |own| own.until().0.saturating_sub(uptime().0));
    loop {
        let _ = lease.wait_for(|lease| !time_to_run(lease).is_zero()).await;
        checks::on_run(world, node, attempt);
        loop {
            let span = time_to_run(&lease.borrow()).min(left);
            if span.is_zero() {
                break;
            }
            sleep(span).await;
            left -= span;
        }
        if left.is_zero() {
            return;
        }
        trace::event(format!("{name}: {attempt} is frozen"));
        checks::on_freeze(world, node, attempt);
    }
}
