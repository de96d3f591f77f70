//! What a job's slice of a node means on this machine.

use std::collections::BTreeMap;

use berth_sched::agent::Slice;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::supervisor::Limits;

/// The CPUs that the agent may use, a physical core at a time.
pub(super) struct Cores(Vec<Vec<u64>>);

impl Cores {
    pub(super) fn find() -> Self {
        let (allowed, mut cores) =
            (sched_getaffinity(None).unwrap_or_default(), BTreeMap::<u64, Vec<u64>>::new());
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
            let siblings = std::fs::read_to_string(format!(
                "/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
            ));
            let first = siblings.ok().and_then(|list| list.trim().split([',', '-']).next()?.parse().ok());
            cores.entry(first.unwrap_or(cpu as u64)).or_default().push(cpu as u64);
        }
        Self(cores.into_values().collect())
    }

    /// The inventory may count cores or threads. A node with more than there are of either is invented, and gets no cpuset.
    pub(super) fn limits(&self, slice: &Slice, processes: u64) -> Limits {
        let threads = || self.0.iter().flatten().map(|&cpu| vec![cpu]).collect();
        let units: Vec<Vec<u64>> =
            if slice.cores.of <= self.0.len() as u32 { self.0.clone() } else { threads() };
        let is_real = slice.cores.of <= units.len() as u32 && !slice.cores.held.is_empty();
        let mut cpus: Vec<u64> =
            slice.cores.held.iter().filter_map(|&core| units.get(core as usize)).flatten().copied().collect();
        cpus.sort_unstable();
        Limits {
            cpus: is_real.then_some(cpus),
            memory: (slice.memory > 0).then_some(slice.memory),
            processes,
        }
    }
}

/// On a node with GPUs, a job sees only its own, which may be none.
pub(super) fn gpu_variables(slice: &Slice) -> impl Iterator<Item = (String, String)> {
    let list = slice.gpus.held.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    let names = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"].into_iter().filter(|_| slice.gpus.of > 0);
    names.map(move |name| (name.to_owned(), list.clone()))
}
