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
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = |key: &str| {
        status.lines().find_map(|line| line.strip_prefix(key)?.strip_suffix("kB")?.trim().parse::<u64>().ok())
    };
    let [memory, peak_memory] = ["VmRSS:", "VmHWM:"].map(|key| kib(key).unwrap_or(0) << 10);
    ProcessStats {
        memory,
        peak_memory,
        cpu: Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default(),
    }
}
