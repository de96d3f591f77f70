//! What an agent looks after between orders: its supervisors, its disk, its jobs' SSD shares and its hardware.

use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_net::api::joining::ReportHardware;
use berth_net::{Client, RpcError};
use berth_sched::agent::Input;
use berth_sched::graph::Hardware;
use berth_sched::job::{Abort, Attempt, Cause};
use berth_sched::text::units::{MIB, format_size};
use futures_util::future::join_all;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::AgentContext;
use super::ssd::SsdDir;
use crate::supervisor::ProcessTracker;

const SUPERVISOR_PERIOD: Duration = Duration::from_secs(1);
const DISK_PERIOD: Duration = Duration::from_secs(10);
const OUTPUT_SWEEP: Duration = Duration::from_secs(3600);
const HARDWARE_PERIOD: Duration = Duration::from_secs(10);

/// A share is measured this often, or more seldom if that would take over a twentieth of the time.
const SSD_PERIOD: Duration = Duration::from_secs(2);
const SSD_REST: u32 = 20;

/// Passes each renewal of the node's leases on to its supervisors.
pub(super) async fn renew_leases(node: Arc<AgentContext>) {
    let mut renewals = node.holder.renewal.subscribe();
    while renewals.changed().await.is_ok() {
        let Some(renewal) = *renewals.borrow_and_update() else { continue };
        let supervisors = node.supervisors.all();
        let sent = supervisors.iter().map(|id| node.supervisors.renew(id, renewal));
        let _ = timeout(SUPERVISOR_PERIOD, join_all(sent)).await;
    }
}

/// Kills a supervisor that has not answered for `jobs.kill_timeout`. Its jobs could otherwise never end.
pub(super) async fn watch_supervisors(node: Arc<AgentContext>) {
    let mut attempts = node.attempts.subscribe();
    while attempts.wait_for(|attempts| !attempts.is_empty()).await.is_ok() {
        sleep(SUPERVISOR_PERIOD).await;
        for id in node.supervisors.all() {
            node.supervisors.kill_if_frozen(&id, node.config.jobs.kill_timeout).await;
        }
    }
}

/// Removes the output of forgotten jobs, and more if the disk is getting full.
pub(super) async fn watch_disk(node: Arc<AgentContext>) {
    let mut next_sweep = Instant::now();
    loop {
        let is_sweep_due = Instant::now() >= next_sweep;
        if is_sweep_due {
            next_sweep += OUTPUT_SWEEP;
        }
        let node = node.clone();
        let tidy = move || {
            if is_sweep_due {
                node.kept.sweep(node.config.jobs.keep_for);
            }
            node.kept.make_room();
        };
        let _ = spawn_blocking(tidy).await;
        sleep(DISK_PERIOD).await;
    }
}

/// Stops a job that keeps more in its share than it was granted.
///
/// Every node can see the named files, so only the share's keeper goes through them unless another has unlinked ones.
pub(super) async fn watch_share(
    node: Arc<AgentContext>,
    attempt: Attempt,
    granted: u64,
    tracker: ProcessTracker,
    is_keeper: bool,
) {
    let Ok(share) = SsdDir::of(&node, attempt).map(Arc::new) else { return };
    let mut pause = SSD_PERIOD;
    loop {
        sleep(pause).await;
        let began = Instant::now();
        let measured = share.clone();
        let processes = tracker.processes().await;
        let measure = move || {
            let unlinked = measured.unlinked(&processes);
            if is_keeper || unlinked > 0 { unlinked + measured.used() } else { 0 }
        };
        let Ok(used) = spawn_blocking(measure).await else { return };
        // Directories and partly filled blocks take room too, which no user can foresee exactly.
        if used > granted.saturating_add(MIB.max(granted / 100)) {
            let used = format_size(used.div_ceil(MIB) * MIB);
            let why = format!("it has {used} in its SSD share of {}; ask for more", format_size(granted));
            return node.send(Input::Abort(attempt, Abort::failed(Cause::SsdFull, why)));
        }
        pause = SSD_PERIOD.max(began.elapsed() * SSD_REST);
    }
}

pub(super) async fn declare(node: &AgentContext, hardware: Hardware) -> Result<(), RpcError> {
    let client = Client::over(node.endpoint.clone(), &node.config);
    client.call_patiently(&ReportHardware { node: node.name.clone(), hardware }).await
}

/// Tells the cluster of GPUs that appear or vanish, as when their driver loads late.
pub(super) async fn watch_hardware(node: Arc<AgentContext>, mut declared: Hardware) {
    loop {
        sleep(HARDWARE_PERIOD).await;
        let looking = node.clone();
        let Ok(found) = spawn_blocking(move || looking.machine.hardware()).await else { return };
        if found.gpus != declared.gpus && declare(&node, found).await.is_ok() {
            declared = found;
        }
    }
}
