//! How to find every process of an attempt, including those that have left their process groups.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::{fs, io};

use berth_sched::job;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::cgroup::Cgroup;
use super::process::{kill_tagged, tagged};
use super::{Hierarchies, Limits, Owner, ProcessGroupId};

const TAG: &str = "BERTH_TAG";

/// A cgroup where there can be one, and otherwise a mark in the environment, which a process can shed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ProcessTracker {
    tag: Uuid,
    pub(crate) cgroup: Cgroup,
    /// Where a batch script goes. Its user cannot look into the agent's directory, and others
    /// cannot foresee this name.
    pub(super) script: PathBuf,
}

impl ProcessTracker {
    /// Nothing is created yet, so that it can be recorded first.
    pub(crate) fn new(
        hierarchies: &Hierarchies,
        job: impl std::fmt::Display,
        limits: &Limits,
        may_freeze: bool,
    ) -> Self {
        let tag = Uuid::new_v4();
        let name = format!("berth-{job}-{}", tag.simple());
        let script = std::path::absolute(std::env::temp_dir())
            .unwrap_or_else(|_| "/tmp".into())
            .join(format!("berth-{}", Uuid::new_v4().simple()));
        Self { tag, cgroup: hierarchies.child(&name, limits, may_freeze), script }
    }

    pub(super) fn variable(&self) -> (String, String) {
        (TAG.into(), self.tag.to_string())
    }

    pub(crate) fn store_script(&self, script: &[u8], owner: &Owner) -> io::Result<()> {
        let mut file = File::options().write(true).create_new(true).mode(0o400).open(&self.script)?;
        file.write_all(script).and_then(|()| owner.give(&file))
    }

    pub(crate) async fn remove(&self) {
        let _ = fs::remove_file(&self.script);
        self.cgroup.remove().await;
    }

    /// Freezes or thaws every process in it, and in these groups. Without a freezer it uses signals.
    pub(super) async fn set_frozen(&self, groups: &[ProcessGroupId], is_frozen: bool) {
        if self.cgroup.set_frozen(is_frozen) {
            return;
        }
        let signal = if is_frozen { job::Signal::Stop } else { job::Signal::Cont };
        for group in groups.iter() {
            group.signal(signal);
        }
        for pid in self.processes().await {
            let _ = kill_process(pid, if is_frozen { Signal::STOP } else { Signal::CONT });
        }
    }

    pub(crate) async fn processes(&self) -> Vec<Pid> {
        if self.cgroup.is_real() { self.cgroup.processes() } else { tagged(self.tag()).await }
    }

    fn tag(&self) -> String {
        format!("{TAG}={}", self.tag)
    }

    /// Returns once every process in it is dead.
    pub(crate) async fn empty(&self) {
        if self.cgroup.is_real() { self.cgroup.kill().await } else { kill_tagged(self.tag()).await }
    }
}
