//! Why a node ends a job before its tasks do.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Outcome;
use crate::version::{Since, Version};

/// How a node's reason begins in format version 1, which has no [`Cause`]. It never changes.
const OUT_OF_MEMORY: &str = "out of memory: ";

/// A node's reason to end a whole job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Abort {
    pub outcome: Outcome,
    pub reason: String,
    #[serde(with = "Since::<2>")]
    pub cause: Option<Cause>,
}

/// Why a job failed, if not by its own exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    OutOfMemory,
    /// Its tasks could not be started, as for want of a program, a directory or an SSD share.
    LaunchFailed,
    PrologFailed,
    /// An MPI rank aborted, or left the others waiting.
    RankLeft,
    /// Its node could not decode what it had recorded of the job.
    RecordUnreadable,
    /// It kept more in its SSD share than it was granted.
    SsdFull,
    /// Its output could not be written whole.
    OutputFailed,
}

impl Abort {
    pub fn new(outcome: Outcome, reason: impl Into<String>) -> Self {
        Self { outcome, reason: reason.into(), cause: None }
    }

    pub fn failed(cause: Cause, reason: impl Into<String>) -> Self {
        Self { outcome: Outcome::Failed, reason: reason.into(), cause: Some(cause) }
    }

    pub fn out_of_memory(detail: &str) -> Self {
        Self::failed(Cause::OutOfMemory, format!("{OUT_OF_MEMORY}{detail}"))
    }

    /// Drops what a version cannot hold.
    pub fn limit_to(&mut self, version: Version) {
        if version < Version(2) {
            self.cause = None;
        }
    }
}

impl Cause {
    pub const ALL: [Self; 7] = [
        Self::OutOfMemory,
        Self::LaunchFailed,
        Self::PrologFailed,
        Self::RankLeft,
        Self::RecordUnreadable,
        Self::SsdFull,
        Self::OutputFailed,
    ];

    /// The cause of a job that ended in format version 1. Its reason is a node's name and then that node's words.
    ///
    /// No user's text can stand at the start of those words.
    pub fn in_first_version(outcome: Option<Outcome>, reason: Option<&str>) -> Option<Self> {
        let (_node, words) = reason?.split_once(": ")?;
        let is_out_of_memory = outcome == Some(Outcome::Failed) && words.starts_with(OUT_OF_MEMORY);
        is_out_of_memory.then_some(Self::OutOfMemory)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
