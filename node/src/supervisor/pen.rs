//! How to find every process of an attempt, including those that have left their process groups.

use std::io;

use serde::{Deserialize, Serialize};
use tokio::process::Command;
use uuid::Uuid;

use super::cgroup::{Cgroup, Hierarchies};
use super::process::kill_tagged;

const TAG: &str = "BERTH_TAG";

/// A cgroup where there can be one, and otherwise a mark in the environment, which a process can shed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Pen {
    tag: Uuid,
    pub(crate) cgroup: Cgroup,
}

impl Pen {
    /// Nothing is created yet, so that it can be recorded first.
    pub(crate) fn new(hierarchies: &Hierarchies, job: impl std::fmt::Display) -> Self {
        let tag = Uuid::new_v4();
        Self { tag, cgroup: hierarchies.child(&format!("berth-{job}-{}", tag.simple())) }
    }

    pub(super) fn admit(&self, command: &mut Command) -> io::Result<()> {
        self.cgroup.admit(command.env(TAG, self.tag.to_string()))
    }

    /// Returns once every process in it is dead.
    pub(crate) async fn empty(&self) {
        match self.cgroup.is_real() {
            true => self.cgroup.kill().await,
            false => kill_tagged(format!("{TAG}={}", self.tag)).await,
        }
    }
}
