//! What this machine has, and what a job's slice of its node means on it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use berth_net::lock;
use berth_sched::agent::{NodeResources, Units};
use berth_sched::graph::Hardware;
use rustix::thread::{CpuSet, sched_getaffinity};

use super::gpus;
use super::gpus::Gpus;
use crate::supervisor::Limits;

pub struct LocalHardware {
    /// The CPUs that the agent may use, a physical core at a time, and socket by socket.
    cores: Vec<Vec<u64>>,
    sockets: u64,
    /// From the config.
    gpu_devices: Option<Vec<PathBuf>>,
    /// As last found.
    gpus: Mutex<Gpus>,
}

fn topology(cpu: u64, file: &str) -> Option<u64> {
    let list = fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}")).ok()?;
    list.trim().split([',', '-']).next()?.parse().ok()
}

/// Takes each CPU with its socket and the first CPU of its core. Many machines number their sockets' CPUs in turn.
fn by_core(cpus: impl Iterator<Item = (u64, Option<u64>, u64)>) -> Vec<Vec<u64>> {
    let mut cores = BTreeMap::<_, Vec<u64>>::new();
    for (cpu, socket, core) in cpus {
        cores.entry((socket, core)).or_default().push(cpu);
    }
    cores.into_values().collect()
}

/// The units by the inventory's ids, if a machine with so many has those. Otherwise they go by position.
fn by_id_within(units: &Units, count: u32) -> Units {
    units.by_id().filter(|by_id| by_id.of <= count).unwrap_or_else(|| units.clone())
}

/// Where the agent has found no GPUs, it has only the inventory's word for them.
fn own_gpus(found: &Gpus, slice: &NodeResources) -> Units {
    by_id_within(&slice.gpus, if found.count() == 0 { u32::MAX } else { found.count() })
}

impl LocalHardware {
    pub fn find(gpu_devices: Option<Vec<PathBuf>>) -> Self {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(|cpu| cpu as u64);
        let place = |cpu| {
            (cpu, topology(cpu, "physical_package_id"), topology(cpu, "thread_siblings_list").unwrap_or(cpu))
        };
        let places = Vec::from_iter(cpus.map(place));
        let sockets = BTreeSet::from_iter(places.iter().map(|(_, socket, _)| *socket)).len() as u64;
        Self { cores: by_core(places.into_iter()), sockets, gpu_devices, gpus: Mutex::default() }
    }

    fn find_gpus(&self) -> Gpus {
        let found = self.gpu_devices.as_deref().map_or_else(|| Gpus::find(Path::new("/")), Gpus::named);
        lock(&self.gpus).clone_from(&found);
        found
    }

    /// It looks for GPUs afresh.
    pub fn hardware(&self) -> Hardware {
        let system = rustix::system::sysinfo();
        Hardware {
            sockets: self.sockets,
            cores: self.cores.len() as u64,
            threads: self.cores.iter().flatten().count() as u64,
            memory: u64::from(system.mem_unit).saturating_mul(system.totalram as _),
            gpus: self.find_gpus().count().into(),
        }
    }

    pub(crate) fn has_mig_instances() -> bool {
        gpus::has_mig_instances(Path::new("/"))
    }

    /// The machine's GPUs, and which of them a slice has. It looks again if some may have appeared.
    fn gpus_of(&self, slice: &NodeResources) -> (Gpus, Units) {
        let mut gpus = lock(&self.gpus).clone();
        if gpus.count() < slice.gpus.by_id().map_or(slice.gpus.of, |by_id| by_id.of) {
            gpus = self.find_gpus();
        }
        let own = own_gpus(&gpus, slice);
        (gpus, own)
    }

    /// The inventory may count cores or threads. A node with more than there are is invented, and gets no such limit.
    fn cpus_of(&self, slice: &NodeResources) -> Option<Vec<u64>> {
        let mut units = self.cores.clone();
        if slice.cores.of as usize > units.len() {
            units = self.cores.iter().flatten().map(|&cpu| vec![cpu]).collect();
        }
        let cores = by_id_within(&slice.cores, units.len() as u32);
        let held = cores.held.iter().filter_map(|&core| units.get(core as usize));
        let cpus = BTreeSet::from_iter(held.flatten().copied());
        (cores.of as usize <= units.len() && !cpus.is_empty()).then(|| cpus.into_iter().collect())
    }

    pub(super) fn limits(&self, slice: &NodeResources, processes: u64) -> Limits {
        let (gpus, own) = self.gpus_of(slice);
        Limits {
            cpus: self.cpus_of(slice),
            memory: (slice.memory > 0).then_some(slice.memory),
            processes,
            barred: if own.of > 0 { gpus.barred(&own.held) } else { Vec::new() },
        }
    }

    /// On a node with GPUs, a job sees only its own, which may be none.
    pub(super) fn gpu_variables(&self, slice: &NodeResources, is_fenced: bool) -> Vec<(String, String)> {
        let gpus = lock(&self.gpus).clone();
        let own = own_gpus(&gpus, slice);
        let variables = gpus.variables(&own.held, is_fenced).into_iter().filter(|_| own.of > 0);
        variables.map(|(name, value)| (name.to_owned(), value)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cores_of_one_socket_come_together() {
        let cpus = (0..8).map(|cpu| (cpu, Some(cpu % 2), cpu % 4));
        assert_eq!(by_core(cpus), [[0, 4], [2, 6], [1, 5], [3, 7]]);
    }

    #[test]
    fn gpus_that_appear_after_the_agent_has_started_are_barred() {
        let dir = tempfile::tempdir().unwrap();
        let files = ["null", "zero"].map(|name| dir.path().join(name));
        let machine = LocalHardware::find(Some(files.to_vec()));
        assert_eq!(machine.hardware().gpus, 0);
        for file in &files {
            std::os::unix::fs::symlink(Path::new("/dev").join(file.file_name().unwrap()), file).unwrap();
        }
        let slice = NodeResources {
            gpus: Units { held: vec![0], of: 2, ids: Vec::new() },
            ..NodeResources::default()
        };
        assert_eq!(machine.limits(&slice, 1).barred, [rustix::fs::makedev(1, 5)]);
    }

    #[test]
    fn a_job_gets_the_cores_and_gpus_that_its_ids_name() {
        let cores = vec![vec![0], vec![1]];
        let machine =
            LocalHardware { cores, sockets: 1, gpu_devices: Some(Vec::new()), gpus: Mutex::default() };
        let mut slice = NodeResources {
            cores: Units { held: vec![0], of: 1, ids: vec![1] },
            gpus: Units { held: vec![0], of: 2, ids: vec![2, 3] },
            memory: 0,
        };
        assert_eq!(machine.limits(&slice, 1).cpus, Some(vec![1]));
        assert_eq!(machine.gpu_variables(&slice, false)[0].1, "2");
        // These are numbered through the whole cluster.
        slice.cores.ids = vec![40];
        assert_eq!(machine.limits(&slice, 1).cpus, Some(vec![0]));
    }
}
