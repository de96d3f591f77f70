//! The cgroups that limit, measure, freeze and kill a job's processes.
//!
//! Under cgroup version 1, a job's cgroup is a directory in each controller's hierarchy. Under version 2, the
//! "unified" hierarchy, it is a single directory.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use berth_sched::job::ResourceUse;
use berth_sched::text::idset;
use procfs::ProcessCGroups;
use procfs::process::{MountInfo, MountInfos, Process};
use rustix::fs::{major, minor};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use super::devices;

/// The version 1 controllers that berth uses. The first available one lists a job's processes, so it must be
/// one of the first three, which every job gets. Only some jobs need the last three.
const CONTROLLERS: [&str; 6] = ["pids", "memory", "cpuacct", "cpuset", "devices", "freezer"];
/// The version 2 controllers that berth enables for jobs.
const UNIFIED_CONTROLLERS: [&str; 3] = ["pids", "memory", "cpuset"];
/// The name of the leaf cgroup that systemd's `DelegateSubgroup` puts the agent in. Version 2 gives
/// controllers only to the children of a cgroup without processes, so an agent in this leaf creates its jobs'
/// cgroups in the leaf's parent.
const AGENT_LEAF: &str = "agent";
/// The leaf beneath the configured `job_cgroup` that contains the supervisors, and any process that was in
/// `job_cgroup` itself to keep it from being removed.
const SUPERVISOR_LEAF: &str = "supervisor";
/// Under version 2, the leaf to which a job's own processes move once the job has a step with a cgroup.
const TASKS_LEAF: &str = "tasks";

/// The pause between tries to empty or remove a cgroup.
const POLL: Duration = Duration::from_millis(2);
/// How often to try to remove a cgroup. The kernel may refuse for a moment after its last process has ended.
const REMOVAL_TRIES: u32 = 500;

/// The parent cgroup, in each hierarchy, beneath which this process may create cgroups for jobs.
#[derive(Debug, Default)]
pub struct Hierarchies(Cgroup);

/// The directories of one cgroup. Its methods work under either version.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Cgroup {
    /// One directory for each hierarchy. Empty if the node has no usable cgroups.
    dirs: Vec<PathBuf>,
    /// Under version 1, each controller's name and the index of its directory in `dirs`. Controllers that are
    /// mounted together have the same directory.
    controllers: Vec<(String, usize)>,
    /// Whether this is a version 2 cgroup.
    is_unified: bool,
}

/// What a job's cgroup allows it to use.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Limits {
    /// The CPUs that the job may run on, or `None` for all.
    pub(crate) cpus: Option<Vec<u64>>,
    /// The memory limit in bytes, or `None` for no limit.
    pub(crate) memory: Option<u64>,
    /// The largest number of processes and threads.
    pub(crate) processes: u64,
    /// The device numbers of the character devices that the job may not open: the GPUs it was not granted.
    pub(crate) denied_devices: Vec<u64>,
}

/// The version 1 controllers that a job needs although its limits do not use them.
#[derive(Clone, Copy, Default)]
pub(crate) struct ExtraControllers {
    /// For a job with a lease, which may be frozen.
    pub(crate) freezer: bool,
    /// For a job with GPUs, whose steps may be denied some of them.
    pub(crate) devices: bool,
}

impl Hierarchies {
    /// Finds where this process may create cgroups. It prefers version 1 if the controllers are there.
    ///
    /// The parent is `job_cgroup`, a path from the root of the hierarchy, or this process's cgroup if that
    /// is `None`.
    pub fn find(job_cgroup: Option<&str>) -> io::Result<Self> {
        let cgroups = Process::myself().and_then(|process| process.cgroups()).ok();
        let mounts = Process::myself().and_then(|process| process.mountinfo()).ok();
        let current_dir = |hierarchy: Hierarchy| {
            let path = hierarchy.path_in(cgroups.as_ref()?)?;
            hierarchy.locate(path, mounts.as_ref()?)
        };
        let configured_dir = |hierarchy: Hierarchy| {
            let dir = hierarchy.locate(job_cgroup?, mounts.as_ref()?);
            dir.filter(|dir| dir.is_dir())
        };

        // systemd creates a unit's cgroup only in the version 1 hierarchies that it manages. In the other
        // hierarchies, this process's cgroup is the parent.
        let usable = |controller| {
            let hierarchy = Hierarchy::Version1(controller);
            let dir = configured_dir(hierarchy).or_else(|| current_dir(hierarchy));
            Some((controller, dir.filter(|dir| is_writable(dir))?))
        };
        let version_1 = Cgroup::version_1(CONTROLLERS.into_iter().filter_map(usable));
        if let Some((first, _)) = version_1.controllers.first()
            && CONTROLLERS[..3].contains(&first.as_str())
        {
            return Ok(Self(version_1));
        }

        let parent = match job_cgroup {
            Some(name) => {
                let missing =
                    || io::Error::other(format!("there is no cgroup {name}, which `job_cgroup` names"));
                let dir = configured_dir(Hierarchy::Unified).ok_or_else(missing)?;
                move_processes_to_leaf(&dir, SUPERVISOR_LEAF)?;
                Some(dir)
            }
            None => match current_dir(Hierarchy::Unified) {
                Some(dir) if dir.ends_with(AGENT_LEAF) => Some(dir.join("..")),
                dir => dir,
            },
        };
        let dirs = Vec::from_iter(parent.filter(|dir| is_writable(dir)));
        Ok(Self(Cgroup { dirs, controllers: Vec::new(), is_unified: true }))
    }

    /// Moves a new supervisor out of the agent's cgroup, into the supervisors' leaf of `job_cgroup`. Does
    /// nothing if there is no such leaf.
    pub(crate) fn adopt_supervisor(&self, pid: u32) -> io::Result<()> {
        self.0.write(&format!("{SUPERVISOR_LEAF}/cgroup.procs"), pid)
    }

    /// Under version 2, makes the controllers available to the jobs' cgroups.
    pub(crate) fn enable_controllers(&self) {
        if self.can_enable() {
            for controller in UNIFIED_CONTROLLERS {
                let _ = self.0.write("cgroup.subtree_control", format!("+{controller}"));
            }
        }
    }

    /// Whether controllers can safely be enabled for the children of a version 2 parent: it is the root,
    /// which has no `cgroup.type`, or it has no processes. Any other parent would become a threaded cgroup,
    /// whose children can contain no processes.
    fn can_enable(&self) -> bool {
        let read = |file| self.0.read(file).unwrap_or_default();
        self.0.is_unified && (read("cgroup.type").is_empty() || read("cgroup.procs").is_empty())
    }

    /// The names of the controllers whose limits cannot be enforced on this node.
    pub fn missing_controllers(&self, has_gpus: bool) -> Vec<&'static str> {
        let file = if self.can_enable() { "cgroup.controllers" } else { "cgroup.subtree_control" };
        let enabled = self.0.read(file).unwrap_or_default();
        let mut missing = Vec::new();
        for controller in ["memory", "cpuset", "pids"] {
            let is_available = if self.0.is_unified {
                enabled.split_whitespace().any(|name| name == controller)
            } else {
                self.0.dir_of(controller).is_some()
            };
            if !is_available {
                missing.push(controller);
            }
        }
        if has_gpus && !self.0.can_deny_devices() {
            missing.push("devices");
        }
        missing
    }

    /// Whether jobs can be given cgroups at all.
    pub fn has_cgroups(&self) -> bool {
        self.0.is_real()
    }

    /// Chooses the directories of a job's cgroup, without creating them.
    pub(super) fn child(&self, name: &str, limits: &Limits, extra: ExtraControllers) -> Cgroup {
        let Cgroup { dirs, controllers, is_unified } = &self.0;
        if *is_unified {
            return Cgroup { dirs: dirs.iter().map(|dir| dir.join(name)).collect(), ..self.0.clone() };
        }
        // Creating a cgroup is slow, so a job gets no directory for a controller that it does not need,
        // unless that controller is mounted together with another.
        let mut used = Vec::new();
        for (controller, index) in controllers {
            let is_needed = match controller.as_str() {
                "cpuset" => limits.cpus.is_some(),
                "devices" => extra.devices || !limits.denied_devices.is_empty(),
                "freezer" => extra.freezer,
                _ => true,
            };
            if is_needed || controllers.iter().filter(|(_, other)| other == index).count() > 1 {
                used.push((controller.as_str(), dirs[*index].join(name)));
            }
        }
        Cgroup::version_1(used.into_iter())
    }
}

fn is_writable(dir: &Path) -> bool {
    rustix::fs::access(dir, rustix::fs::Access::WRITE_OK).is_ok()
}

/// Moves a version 2 cgroup's processes to a leaf beneath it. A cgroup with processes cannot give
/// controllers to its children.
fn move_processes_to_leaf(dir: &Path, leaf: &str) -> io::Result<()> {
    let leaf = dir.join(leaf);
    fs::create_dir_all(&leaf)?;
    for pid in fs::read_to_string(dir.join("cgroup.procs"))?.lines() {
        // The write fails if the process has ended meanwhile.
        let _ = fs::write(leaf.join("cgroup.procs"), pid);
    }
    Ok(())
}

/// Lists a cgroup and all cgroups beneath it, children before parents. A job may create nested cgroups, as a
/// container runtime does.
fn subtree(root: &Path) -> Vec<PathBuf> {
    let mut dirs = vec![root.to_owned()];
    let mut next = 0;
    while let Some(dir) = dirs.get(next) {
        // A directory has two links, plus one for each subdirectory, so a leaf need not be read.
        if dir.metadata().is_ok_and(|found| found.nlink() > 2) {
            let entries = fs::read_dir(dir).into_iter().flatten().flatten();
            let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            dirs.extend(children.map(|entry| entry.path()));
        }
        next += 1;
    }
    dirs.reverse();
    dirs
}

/// One of the kernel's trees of cgroups.
#[derive(Clone, Copy)]
enum Hierarchy {
    /// The version 1 hierarchy of the named controller.
    Version1(&'static str),
    /// The only version 2 hierarchy.
    Unified,
}

impl Hierarchy {
    /// Picks this hierarchy's entry from a process's cgroups, and returns its path from the root.
    fn path_in(self, cgroups: &ProcessCGroups) -> Option<&str> {
        let entry = cgroups.0.iter().find(|cgroup| match self {
            Self::Version1(controller) => cgroup.controllers.iter().any(|name| name == controller),
            Self::Unified => cgroup.controllers.is_empty(),
        })?;
        Some(&entry.pathname)
    }

    /// The directory of the cgroup at `path` in this hierarchy, or `None` if no mount contains it.
    fn locate(self, path: &str, mounts: &MountInfos) -> Option<PathBuf> {
        mounts.0.iter().filter(|mount| self.is_mounted_by(mount)).find_map(|mount| {
            let within_mount = Path::new(path).strip_prefix(&mount.root).ok()?;
            Some(mount.mount_point.join(within_mount))
        })
    }

    fn is_mounted_by(self, mount: &MountInfo) -> bool {
        match self {
            Self::Version1(controller) => {
                mount.fs_type == "cgroup" && mount.super_options.contains_key(controller)
            }
            Self::Unified => mount.fs_type == "cgroup2",
        }
    }
}

impl Cgroup {
    /// Whether this cgroup has any directory. On a node without usable cgroups it has none.
    pub(super) fn is_real(&self) -> bool {
        !self.dirs.is_empty()
    }

    /// Builds a version 1 cgroup from each controller's name and directory.
    fn version_1<'a>(controllers: impl Iterator<Item = (&'a str, PathBuf)>) -> Self {
        let mut cgroup = Self::default();
        for (controller, dir) in controllers {
            let index = cgroup.dirs.iter().position(|known| *known == dir);
            cgroup.controllers.push((controller.into(), index.unwrap_or(cgroup.dirs.len())));
            if index.is_none() {
                cgroup.dirs.push(dir);
            }
        }
        cgroup
    }

    /// The directory for a controller such as `memory`, or for one of its files such as `memory.max`.
    fn dir_of(&self, name: &str) -> Option<&PathBuf> {
        let controller = name.split('.').next()?;
        if self.is_unified || controller == "cgroup" {
            return self.dirs.first();
        }
        let (_, index) = self.controllers.iter().find(|(known, _)| known == controller)?;
        self.dirs.get(*index)
    }

    fn read(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.dir_of(file)?.join(file)).ok()
    }

    /// Writes a value to a control file. A missing file is no error: it belongs to the other cgroup version,
    /// or to a controller that this node lacks.
    fn write(&self, file: &str, value: impl ToString) -> io::Result<()> {
        let Some(path) = self.dir_of(file).map(|dir| dir.join(file)) else { return Ok(()) };
        let opened = File::options().write(true).open(&path);
        match opened.and_then(|mut file| file.write_all(value.to_string().as_bytes())) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(io::Error::other(format!("{}: {error}", path.display())))
            }
            _ => Ok(()),
        }
    }

    /// Reads the number that follows `key` at the start of a line. The key is empty for a file with only a
    /// number.
    fn read_number(&self, file: &str, key: &str) -> Option<u64> {
        self.read(file)?.lines().find_map(|line| line.strip_prefix(key)?.trim().parse().ok())
    }

    fn can_deny_devices(&self) -> bool {
        rustix::process::geteuid().is_root() && self.dir_of("devices").is_some()
    }

    /// Forbids this cgroup's processes to open these character devices.
    ///
    /// Returns false if the list is empty, or if this node cannot deny devices.
    pub(crate) fn deny_devices(&self, denied: &[u64]) -> io::Result<bool> {
        if denied.is_empty() || !self.can_deny_devices() {
            return Ok(false);
        }
        if self.is_unified {
            for dir in &self.dirs {
                devices::deny_devices(dir, denied)?;
            }
        } else {
            for &device in denied {
                self.write("devices.deny", format!("c {}:{} rwm", major(device), minor(device)))?;
            }
        }
        Ok(true)
    }

    /// Creates the directories, and sets the limits on CPUs, memory and processes.
    pub(crate) fn create(&self, Limits { cpus, memory, processes, .. }: &Limits) -> io::Result<()> {
        for dir in &self.dirs {
            fs::create_dir_all(dir)?;
        }
        // Under version 1 a new cpuset is empty and accepts no process, so it gets its parent's values.
        if !self.is_unified {
            for file in ["cpuset.mems", "cpuset.cpus"] {
                if let Some(dir) = self.dir_of(file)
                    && let Ok(parent_value) = fs::read_to_string(dir.with_file_name(file))
                {
                    self.write(file, parent_value)?;
                }
            }
        }
        if let Some(cpus) = cpus {
            self.write("cpuset.cpus", idset::compress(cpus.iter().copied()))?;
        }
        match memory {
            Some(bytes) if self.is_unified => {
                self.write("memory.max", bytes)?;
                self.write("memory.swap.max", 0)?;
            }
            Some(bytes) => {
                self.write("memory.limit_in_bytes", bytes)?;
                self.write("memory.memsw.limit_in_bytes", bytes)?;
            }
            None => {}
        }
        self.write("pids.max", processes)
    }

    /// Opens the files, one in each directory, to which a process writes `0` to join this cgroup.
    pub(super) fn open_join_files(&self) -> io::Result<Vec<File>> {
        // Version 1's `tasks` moves a single thread, which avoids a lock on the whole host. A new process has
        // only one thread.
        let file = if self.is_unified { "cgroup.procs" } else { "tasks" };
        let open = |dir: &PathBuf| {
            let leaf = Some(dir.join(TASKS_LEAF)).filter(|leaf| self.is_unified && leaf.is_dir());
            File::options().write(true).open(leaf.as_ref().unwrap_or(dir).join(file))
        };
        let opened = self.dirs.iter().map(open);
        opened.collect::<io::Result<_>>().map_err(io::Error::other)
    }

    /// Whether any of this cgroup's directories has gone. systemd removes the empty cgroups of a unit that
    /// stops.
    pub(super) fn is_missing(&self) -> bool {
        !self.dirs.iter().all(|dir| dir.exists())
    }

    /// The processes in this cgroup, and in any cgroup beneath it.
    pub(super) fn processes(&self) -> Vec<Pid> {
        let Some(root) = self.dirs.first() else { return Vec::new() };
        let mut pids = Vec::new();
        for dir in subtree(root) {
            let Ok(list) = fs::read_to_string(dir.join("cgroup.procs")) else { continue };
            pids.extend(list.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)));
        }
        pids
    }

    /// Kills every process in this cgroup, and returns once none is left.
    pub(super) async fn kill(&self) {
        while let pids @ [_, ..] = &self.processes()[..] {
            // Either of these two writes keeps a job from forking faster than its processes are killed.
            let _ = self.write("pids.max", 0);
            let _ = self.write("cgroup.kill", 1);
            for &pid in pids {
                let _ = kill_process(pid, Signal::KILL);
            }
            // In version 1, a frozen process does not die until it is thawed.
            let _ = self.write("freezer.state", "THAWED");
            tokio::time::sleep(POLL).await;
        }
    }

    /// Freezes or thaws this cgroup's processes. Returns false if there is no freezer, or if the write fails.
    pub(super) fn set_frozen(&self, is_frozen: bool) -> bool {
        let (file, value) = match (self.is_unified, is_frozen) {
            (true, true) => ("cgroup.freeze", "1"),
            (true, false) => ("cgroup.freeze", "0"),
            (false, true) => ("freezer.state", "FROZEN"),
            (false, false) => ("freezer.state", "THAWED"),
        };
        self.read(file).is_some() && self.write(file, value).is_ok()
    }

    /// How many processes in this cgroup the kernel's out-of-memory killer has killed, either because a cgroup
    /// reached its limit or because the whole node ran out. Only version 2 counts the cgroups beneath it too.
    pub(super) fn oom_kills(&self) -> u64 {
        let file = if self.is_unified { "memory.events" } else { "memory.oom_control" };
        self.read_number(file, "oom_kill ").unwrap_or(0)
    }

    pub(super) fn is_unified(&self) -> bool {
        self.is_unified
    }

    /// Creates the cgroup of a step beneath this job's cgroup. Under version 1, it has only the controllers
    /// that measure the step or that its limits use.
    pub(super) fn create_for_step(&self, name: &str, limits: &Limits) -> io::Result<Self> {
        let step = if self.is_unified {
            self.enable_for_children()?;
            Self { dirs: self.dirs.iter().map(|dir| dir.join(name)).collect(), ..self.clone() }
        } else {
            let is_needed = |controller: &str| match controller {
                "cpuset" => limits.cpus.is_some(),
                "devices" => !limits.denied_devices.is_empty(),
                other => ["memory", "cpuacct"].contains(&other),
            };
            let needed = BTreeSet::from_iter(
                self.controllers.iter().filter(|(name, _)| is_needed(name)).map(|(_, index)| index),
            );
            let used = self.controllers.iter().filter(|(_, index)| needed.contains(index));
            Self::version_1(
                used.map(|(controller, index)| (controller.as_str(), self.dirs[*index].join(name))),
            )
        };
        step.create(limits)?;
        Ok(step)
    }

    /// Gives the children of a job's version 2 cgroup its controllers, which takes moving its processes to a leaf.
    fn enable_for_children(&self) -> io::Result<()> {
        let Some(dir) = self.dirs.first() else { return Ok(()) };
        let available = self.read("cgroup.controllers").unwrap_or_default();
        if self.read("cgroup.subtree_control").is_some_and(|enabled| enabled == available) {
            return Ok(());
        }
        let change =
            String::from_iter(available.split_whitespace().map(|controller| format!("+{controller} ")));
        let mut result = Ok(());
        // A process may have forked while the others were moved.
        for _ in 0..REMOVAL_TRIES {
            move_processes_to_leaf(dir, TASKS_LEAF)?;
            result = self.write("cgroup.subtree_control", change.trim_end());
            if result.is_ok() {
                break;
            }
        }
        result
    }

    pub(super) fn has_reached_memory_limit(&self) -> bool {
        let counts = [("memory.events", "oom "), ("memory.failcnt", ""), ("memory.memsw.failcnt", "")];
        if counts.into_iter().any(|(file, key)| self.read_number(file, key) > Some(0)) {
            return true;
        }
        // Some kernels count no failure against the combined limit on memory and swap, so a peak within 1%
        // of the limit also counts.
        let peak = self.read_number("memory.max_usage_in_bytes", "");
        let limit = self.read_number("memory.limit_in_bytes", "");
        peak.zip(limit).is_some_and(|(peak, limit)| peak >= limit / 100 * 99)
    }

    /// The peak memory and the CPU time of this cgroup, or `None` if its CPU time is not measured.
    pub(super) fn used(&self) -> Option<ResourceUse> {
        let peak_file = if self.is_unified { "memory.peak" } else { "memory.max_usage_in_bytes" };
        let peak_memory = self.read_number(peak_file, "");
        let cpu = if self.is_unified {
            Duration::from_micros(self.read_number("cpu.stat", "usage_usec ")?)
        } else {
            Duration::from_nanos(self.read_number("cpuacct.usage", "")?)
        };
        Some(ResourceUse { peak_memory, cpu })
    }

    /// Removes this cgroup and any beneath it. It gives up on each directory after about a second.
    pub(super) async fn remove(&self) {
        for root in &self.dirs {
            for _ in 0..REMOVAL_TRIES {
                if fs::remove_dir(root).is_ok() || !root.exists() {
                    break;
                }
                for dir in subtree(root) {
                    let _ = fs::remove_dir(dir);
                }
                tokio::time::sleep(POLL).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use procfs::FromRead;

    use super::*;

    #[test]
    fn a_process_is_found_in_hierarchies_of_both_versions() {
        let cgroups = "3:cpu,cpuacct:/pod/agent\n1:name=systemd:/other\n0::/berth.service\n";
        let mounts = "\
            30 25 0:26 /elsewhere /mnt/cpu rw - cgroup cgroup rw,cpu,cpuacct\n\
            31 25 0:26 /pod /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n\
            32 25 0:27 / /sys/fs/cgroup/unified rw - cgroup2 none rw,nsdelegate\n";
        let cgroups = ProcessCGroups::from_read(cgroups.as_bytes()).unwrap();
        let mounts = MountInfos::from_read(mounts.as_bytes()).unwrap();
        let dir = |hierarchy: Hierarchy| hierarchy.locate(hierarchy.path_in(&cgroups)?, &mounts);
        assert_eq!(dir(Hierarchy::Version1("cpuacct")), Some("/sys/fs/cgroup/cpu,cpuacct/agent".into()));
        assert_eq!(dir(Hierarchy::Unified), Some("/sys/fs/cgroup/unified/berth.service".into()));
        assert_eq!(dir(Hierarchy::Version1("memory")), None);
    }
}
