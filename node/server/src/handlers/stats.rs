//! Counts of jobs, and what this process has used.

use std::time::Duration;

use berth_net::api::servers::{JobCounts, ProcessStats};
use berth_sched::ledger::Ledger;
use rustix::time::{ClockId, clock_gettime};

pub(super) fn take(ledger: &Ledger) -> JobCounts {
    let [submitted, active, holding] = ledger.counts();
    // Vertices are only ever added.
    let vertices = ledger.graph().map_or(0, |graph| graph.vertices().len());
    JobCounts { submitted, active, holding, machine: (vertices as u64, ledger.nodes().len() as u64) }
}

pub(crate) fn cost() -> ProcessStats {
    let status = procfs::process::Process::myself().and_then(|process| process.status()).ok();
    // The kernel gives these sizes in KiB.
    let memory = status.as_ref().and_then(|status| status.vmrss).unwrap_or(0) << 10;
    let peak_memory = status.as_ref().and_then(|status| status.vmhwm).unwrap_or(0) << 10;
    ProcessStats {
        memory,
        peak_memory,
        cpu: Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default(),
    }
}
