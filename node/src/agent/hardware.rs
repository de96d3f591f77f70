//! What this machine has, and what a job's slice of its node means on it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;

use berth_sched::agent::Slice;
use berth_sched::graph::Hardware;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::supervisor::Limits;

const AMD: &str = "0x1002";

pub(crate) struct Machine {
    /// The CPUs that the agent may use, a physical core at a time.
    cores: Vec<Vec<u64>>,
    gpus: Vec<PathBuf>,
}

fn topology(cpu: u64, file: &str) -> Option<u64> {
    let list = fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}")).ok()?;
    list.trim().split([',', '-']).next()?.parse().ok()
}

/// The files whose names are a stem and a number, in order.
fn numbered(dir: &str, stem: &str) -> BTreeMap<u32, PathBuf> {
    let files = fs::read_dir(dir).into_iter().flatten().flatten();
    files
        .filter_map(|file| Some((file.file_name().to_str()?.strip_prefix(stem)?.parse().ok()?, file.path())))
        .collect()
}

fn find_gpus() -> Vec<PathBuf> {
    let is_amd = |(number, _): &(u32, _)| {
        let vendor = fs::read_to_string(format!("/sys/class/drm/renderD{number}/device/vendor"));
        vendor.is_ok_and(|vendor| vendor.trim() == AMD)
    };
    let amd = numbered("/dev/dri", "renderD").into_iter().filter(is_amd);
    numbered("/dev", "nvidia").into_iter().chain(amd).map(|(_, path)| path).collect()
}

impl Machine {
    pub(crate) fn find(gpus: Option<Vec<PathBuf>>) -> Self {
        let (allowed, mut cores) =
            (sched_getaffinity(None).unwrap_or_default(), BTreeMap::<u64, Vec<u64>>::new());
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(|cpu| cpu as u64) {
            cores.entry(topology(cpu, "thread_siblings_list").unwrap_or(cpu)).or_default().push(cpu);
        }
        Self { cores: cores.into_values().collect(), gpus: gpus.unwrap_or_else(find_gpus) }
    }

    pub(crate) fn hardware(&self) -> Hardware {
        let (threads, system) = (|| self.cores.iter().flatten(), rustix::system::sysinfo());
        let sockets: BTreeSet<_> = threads().map(|&cpu| topology(cpu, "physical_package_id")).collect();
        Hardware {
            sockets: sockets.len() as u64,
            cores: self.cores.len() as u64,
            threads: threads().count() as u64,
            memory: u64::from(system.mem_unit).saturating_mul(system.totalram as _),
            gpus: self.gpus.iter().filter(|device| device.exists()).count() as u64,
        }
    }

    pub(crate) fn has_gpus(&self) -> bool {
        !self.gpus.is_empty()
    }

    /// The inventory may count cores or threads. A node with more than there are is invented, and gets no such limit.
    pub(super) fn limits(&self, slice: &Slice, processes: u64) -> Limits {
        let threads = || self.cores.iter().flatten().map(|&cpu| vec![cpu]).collect();
        let units: Vec<Vec<u64>> =
            if slice.cores.of <= self.cores.len() as u32 { self.cores.clone() } else { threads() };
        let is_real = slice.cores.of <= units.len() as u32 && !slice.cores.held.is_empty();
        let mut cpus: Vec<u64> =
            slice.cores.held.iter().filter_map(|&core| units.get(core as usize)).flatten().copied().collect();
        cpus.sort_unstable();
        let gpus =
            (0..).zip(&self.gpus).filter(|_| (1..=self.gpus.len()).contains(&(slice.gpus.of as usize)));
        let others = gpus
            .filter(|(gpu, _)| !slice.gpus.held.contains(gpu))
            .filter_map(|(_, path)| path.metadata().ok());
        Limits {
            cpus: is_real.then_some(cpus),
            memory: (slice.memory > 0).then_some(slice.memory),
            processes,
            barred: others.filter(|file| file.file_type().is_char_device()).map(|file| file.rdev()).collect(),
        }
    }
}

/// On a node with GPUs, a job sees only its own, which may be none. A driver numbers only those that it can open.
pub(super) fn gpu_variables(slice: &Slice, is_fenced: bool) -> impl Iterator<Item = (String, String)> {
    let numbers = (0..).zip(&slice.gpus.held).map(|(own, &gpu)| if is_fenced { own } else { gpu });
    let list = numbers.map(|gpu| gpu.to_string()).collect::<Vec<_>>().join(",");
    let names = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"].into_iter().filter(|_| slice.gpus.of > 0);
    names.map(move |name| (name.to_owned(), list.clone()))
}
