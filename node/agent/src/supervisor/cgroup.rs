//! A job's cgroup: a directory in each version 1 hierarchy that is of use, or one in version 2.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use berth_sched::job::ResourceUse;
use berth_sched::text::idset;
use rustix::fs::{major, minor};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use super::devices;

/// In version 1, the first that is there tells a job's processes. Only some jobs need the last three.
const CONTROLLERS: [&str; 6] = ["pids", "memory", "cpuacct", "cpuset", "devices", "freezer"];
const UNIFIED_CONTROLLERS: [&str; 3] = ["pids", "memory", "cpuset"];
/// Version 2 gives controllers only to the children of a cgroup without processes, so an agent that
/// finds itself in one of this name, as systemd's `DelegateSubgroup` makes it, uses the parent.
const OWN_LEAF: &str = "agent";
/// In `job_cgroup`, the leaf for the supervisors and for whatever keeps that cgroup in being.
const SUPERVISOR_LEAF: &str = "supervisor";

const POLL: Duration = Duration::from_millis(2);
/// The kernel may hold on to a cgroup for a moment after its last process.
const REMOVAL_TRIES: u32 = 500;

/// The cgroups beneath which this process may make more.
#[derive(Debug, Default)]
pub struct Hierarchies(Cgroup);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Cgroup {
    dirs: Vec<PathBuf>,
    /// In version 1, each controller with its position in `dirs`.
    controllers: Vec<(String, usize)>,
    is_unified: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Limits {
    pub(crate) cpus: Option<Vec<u64>>,
    pub(crate) memory: Option<u64>,
    pub(crate) processes: u64,
    /// Character devices, by number.
    pub(crate) barred: Vec<u64>,
}

impl Hierarchies {
    /// Beneath `named`, which is a path from the root of the hierarchy, or else beneath this process's own cgroup.
    pub fn find(named: Option<&str>) -> io::Result<Self> {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
        let own_dir = |controller| locate(own_path(&own, controller)?, &mounts, controller);
        let named_dir = |controller| locate(named?, &mounts, controller).filter(|dir| dir.is_dir());
        // systemd makes a unit's cgroup only in the version 1 hierarchies that it manages.
        let usable = |controller| {
            let dir = named_dir(controller).or_else(|| own_dir(controller));
            Some((controller, dir.filter(|dir| is_writable(dir))?))
        };
        let split = Cgroup::split(CONTROLLERS.into_iter().filter_map(usable));
        if split.controllers.first().is_some_and(|(first, _)| CONTROLLERS[..3].contains(&first.as_str())) {
            return Ok(Self(split));
        }
        let base = match named {
            Some(name) => {
                let missing =
                    || io::Error::other(format!("there is no cgroup {name}, which `job_cgroup` names"));
                let dir = named_dir("").ok_or_else(missing)?;
                vacate(&dir)?;
                Some(dir)
            }
            None => own_dir("").map(|own| if own.ends_with(OWN_LEAF) { own.join("..") } else { own }),
        };
        let dirs = Vec::from_iter(base.filter(|dir| is_writable(dir)));
        Ok(Self(Cgroup { dirs, controllers: Vec::new(), is_unified: true }))
    }

    /// Takes a new supervisor out of the agent's cgroup, if the jobs have one of their own.
    pub(crate) fn adopt_supervisor(&self, pid: u32) -> io::Result<()> {
        self.0.write(&format!("{SUPERVISOR_LEAF}/cgroup.procs"), pid)
    }

    /// Under version 2, passes the controllers on to the jobs' cgroups.
    pub(crate) fn enable_controllers(&self) {
        if self.can_enable() {
            for controller in UNIFIED_CONTROLLERS {
                let _ = self.0.write("cgroup.subtree_control", format!("+{controller}"));
            }
        }
    }

    /// Any but the root would become a threaded cgroup if it had processes, and its children could then hold none.
    fn can_enable(&self) -> bool {
        let read = |file| self.0.read(file).unwrap_or_default();
        self.0.is_unified && (read("cgroup.type").is_empty() || read("cgroup.procs").is_empty())
    }

    /// What cannot be limited here.
    pub fn lacking(&self, has_gpus: bool) -> Vec<&'static str> {
        let enabled = self
            .0
            .read(if self.can_enable() { "cgroup.controllers" } else { "cgroup.subtree_control" })
            .unwrap_or_default();
        let has = |controller: &&str| {
            if self.0.is_unified {
                enabled.split_whitespace().any(|name| name == *controller)
            } else {
                self.0.dir_of(controller).is_some()
            }
        };
        ["memory", "cpuset", "pids"]
            .into_iter()
            .filter(|controller| !has(controller))
            .chain((has_gpus && !self.0.can_bar()).then_some("devices"))
            .collect()
    }

    pub fn are_any(&self) -> bool {
        self.0.is_real()
    }

    pub(super) fn child(&self, name: &str, limits: &Limits, may_freeze: bool) -> Cgroup {
        let Cgroup { dirs, controllers, is_unified } = &self.0;
        if *is_unified {
            return Cgroup { dirs: dirs.iter().map(|dir| dir.join(name)).collect(), ..self.0.clone() };
        }
        // A cgroup is dear to make, so a job gets only those that it needs, or that come with another controller.
        let is_idle = |(own, dir): &&(String, usize)| {
            let is_needless = match own.as_str() {
                "cpuset" => limits.cpus.is_none(),
                "devices" => limits.barred.is_empty(),
                "freezer" => !may_freeze,
                _ => false,
            };
            is_needless && controllers.iter().filter(|other| other.1 == *dir).count() == 1
        };
        Cgroup::split(
            controllers.iter().filter(|own| !is_idle(own)).map(|(own, dir)| (&**own, dirs[*dir].join(name))),
        )
    }
}

fn is_writable(dir: &Path) -> bool {
    rustix::fs::access(dir, rustix::fs::Access::WRITE_OK).is_ok()
}

/// Moves a version 2 cgroup's processes to a leaf, since it could otherwise give its children no controllers.
fn vacate(dir: &Path) -> io::Result<()> {
    let leaf = dir.join(SUPERVISOR_LEAF);
    fs::create_dir_all(&leaf)?;
    for pid in fs::read_to_string(dir.join("cgroup.procs"))?.lines() {
        // It may have ended.
        let _ = fs::write(leaf.join("cgroup.procs"), pid);
    }
    Ok(())
}

/// A cgroup and all beneath it, each before its parent. A job may make some, as a container runtime does.
fn subtree(root: &Path) -> Vec<PathBuf> {
    let mut dirs = vec![root.to_owned()];
    let mut next = 0;
    while let Some(dir) = dirs.get(next) {
        // A directory has two links, and one more for each directory in it.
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

/// This process's cgroup for a version 1 controller, or for version 2 if that is empty.
fn own_path<'a>(own: &'a str, controller: &str) -> Option<&'a str> {
    let mut entries = own.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    entries.find(|(list, _)| list.split(',').any(|name| name == controller)).map(|(_, path)| path)
}

/// The directory of a cgroup, for the same.
fn locate(path: &str, mounts: &str, controller: &str) -> Option<PathBuf> {
    let names = |list: &str| list.split(',').any(|name| name == controller);
    mounts.lines().find_map(|line| {
        let (place, kind) = line.split_once(" - ")?;
        let (place, kind): (Vec<_>, Vec<_>) = (place.split(' ').collect(), kind.split(' ').collect());
        let is_it = matches!(kind[..], ["cgroup2", ..] if controller.is_empty())
            || matches!(kind[..], ["cgroup", _, options] if names(options));
        let within = Path::new(path).strip_prefix(place.get(3).filter(|_| is_it)?).ok()?;
        Some(Path::new(place.get(4)?).join(within))
    })
}

impl Cgroup {
    pub(super) fn is_real(&self) -> bool {
        !self.dirs.is_empty()
    }

    /// In version 1, from each controller's directory.
    fn split<'a>(controllers: impl Iterator<Item = (&'a str, PathBuf)>) -> Self {
        let mut split = Self::default();
        for (controller, dir) in controllers {
            let position = split.dirs.iter().position(|known| *known == dir);
            split.controllers.push((controller.into(), position.unwrap_or(split.dirs.len())));
            split.dirs.extend(position.is_none().then_some(dir));
        }
        split
    }

    /// Of a controller, or of a file, whose name starts with its controller's.
    fn dir_of(&self, name: &str) -> Option<&PathBuf> {
        match name.split('.').next()? {
            controller if self.is_unified || controller == "cgroup" => self.dirs.first(),
            controller => self.dirs.get(self.controllers.iter().find(|(own, _)| own == controller)?.1),
        }
    }

    fn read(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.dir_of(file)?.join(file)).ok()
    }

    /// A file that is not there belongs to the other version, or to a controller that is not here.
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

    /// The number in a file, after a key if there is one.
    fn number(&self, file: &str, key: &str) -> Option<u64> {
        self.read(file)?.lines().find_map(|line| line.strip_prefix(key)?.trim().parse().ok())
    }

    fn can_bar(&self) -> bool {
        rustix::process::geteuid().is_root() && self.dir_of("devices").is_some()
    }

    /// Keeps it from some devices, if it can, and tells whether it did.
    pub(crate) fn deny_devices(&self, barred: &[u64]) -> io::Result<bool> {
        let deny =
            |&device: &u64| self.write("devices.deny", format!("c {}:{} rwm", major(device), minor(device)));
        match self.is_unified {
            _ if barred.is_empty() || !self.can_bar() => return Ok(false),
            true => self.dirs.iter().try_for_each(|dir| devices::deny_devices(dir, barred))?,
            false => barred.iter().try_for_each(deny)?,
        }
        Ok(true)
    }

    pub(crate) fn create(&self, Limits { cpus, memory, processes, .. }: &Limits) -> io::Result<()> {
        self.dirs.iter().try_for_each(fs::create_dir_all)?;
        // In version 1 a new cpuset is empty, and takes no process.
        for file in ["cpuset.mems", "cpuset.cpus"].into_iter().filter(|_| !self.is_unified) {
            let inherited =
                self.dir_of(file).and_then(|dir| fs::read_to_string(dir.with_file_name(file)).ok());
            if let Some(value) = inherited {
                self.write(file, value)?;
            }
        }
        if let Some(cpus) = cpus {
            self.write("cpuset.cpus", idset::compress(cpus.iter().copied()))?;
        }
        if let Some(bytes) = memory {
            let files = ["memory.max", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"];
            for file in files {
                self.write(file, bytes)?;
            }
            self.write("memory.swap.max", 0)?;
        }
        self.write("pids.max", processes)
    }

    /// The files by which a process joins it.
    pub(super) fn doors(&self) -> io::Result<Vec<File>> {
        // Moving one thread, which is all that a new process has, takes no machine-wide lock.
        let file = if self.is_unified { "cgroup.procs" } else { "tasks" };
        let doors = self.dirs.iter().map(|dir| File::options().write(true).open(dir.join(file)));
        doors.collect::<io::Result<_>>().map_err(io::Error::other)
    }

    /// Whether some of its directories have gone, as when systemd removes the empty cgroups of a unit that stops.
    pub(super) fn is_missing(&self) -> bool {
        !self.dirs.iter().all(|dir| dir.exists())
    }

    /// Those in it, and in any cgroup beneath it.
    pub(super) fn processes(&self) -> Vec<Pid> {
        let dirs = self.dirs.first().map(|root| subtree(root)).unwrap_or_default();
        let lists =
            Vec::from_iter(dirs.iter().filter_map(|dir| fs::read_to_string(dir.join("cgroup.procs")).ok()));
        lists
            .iter()
            .flat_map(|list| list.lines())
            .filter_map(|pid| Pid::from_raw(pid.parse().ok()?))
            .collect()
    }

    /// Returns once it has no processes.
    pub(super) async fn kill(&self) {
        while let pids @ [_, ..] = &self.processes()[..] {
            // Either of these keeps forks from outrunning the signals.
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

    /// Freezes or thaws it, and tells whether it could.
    pub(super) fn set_frozen(&self, is_frozen: bool) -> bool {
        let (file, value) = match (self.is_unified, is_frozen) {
            (true, true) => ("cgroup.freeze", "1"),
            (true, false) => ("cgroup.freeze", "0"),
            (false, true) => ("freezer.state", "FROZEN"),
            (false, false) => ("freezer.state", "THAWED"),
        };
        self.read(file).is_some() && self.write(file, value).is_ok()
    }

    /// Whether the kernel has killed one of its processes for want of memory, here or on the whole node.
    pub(super) fn has_oom_kills(&self) -> bool {
        let file = if self.is_unified { "memory.events" } else { "memory.oom_control" };
        self.number(file, "oom_kill ") > Some(0)
    }

    pub(super) fn has_reached_memory_limit(&self) -> bool {
        let counts = [("memory.events", "oom "), ("memory.failcnt", ""), ("memory.memsw.failcnt", "")];
        if counts.into_iter().any(|(file, key)| self.number(file, key) > Some(0)) {
            return true;
        }
        // Some kernels count no failure against the limit on memory and swap together.
        let peak = self.number("memory.max_usage_in_bytes", "");
        peak.zip(self.number("memory.limit_in_bytes", ""))
            .is_some_and(|(peak, limit)| peak >= limit / 100 * 99)
    }

    pub(super) fn used(&self) -> Option<ResourceUse> {
        let (peak_memory, cpu) = if self.is_unified {
            (
                self.number("memory.peak", ""),
                self.number("cpu.stat", "usage_usec ").map(Duration::from_micros),
            )
        } else {
            (
                self.number("memory.max_usage_in_bytes", ""),
                self.number("cpuacct.usage", "").map(Duration::from_nanos),
            )
        };
        Some(ResourceUse { peak_memory, cpu: cpu? })
    }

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
