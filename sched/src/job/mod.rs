//! Jobs: what was submitted, and what became of it.

mod abort;
mod array;
mod conditions;
pub mod dedup;
mod inherited;
mod placement_rules;
mod queued;
mod ranks;
mod reason;
mod signal;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::abort::{Abort, Cause};
pub use self::array::Indices;
pub use self::conditions::{Conditions, Dependencies, DependencyKind, JobRef};
pub use self::inherited::{Inherited, Rlimit};
pub(crate) use self::placement_rules::Scope;
pub use self::placement_rules::{LabelTarget, PlacementRules, parse_label};
pub use self::queued::QueuedJob;
pub use self::ranks::Ranks;
pub use self::reason::{Reason, ReasonCode};
pub use self::signal::{Signal, SignalTarget, TimeLimitSignal};
use crate::graph::Amounts;
use crate::pods::Gang;
use crate::request::{Request, Task};
use crate::version::Since;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId(pub u64);

/// A Unix user id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Uid(pub u32);

/// One run of a job, counted from 1. A requeued job gets a new one, so stale news cannot touch it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Attempt {
    pub job: JobId,
    pub number: u32,
}

/// Where a job stands in its array. It has an id of its own too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Element {
    pub array: JobId,
    pub index: u32,
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::str::FromStr for JobId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self).map_err(|_| "a job id is a number; `berth jobs -a` lists them".into())
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.job, self.number)
    }
}

impl std::str::FromStr for Attempt {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (job, number) = text.split_once('.').ok_or(())?;
        Ok(Self { job: job.parse().map_err(drop)?, number: number.parse().map_err(drop)? })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Held,
    /// For other jobs, or for its begin time.
    Waiting,
    Pending,
    Running,
    /// Its processes are gone or being killed, but it still holds resources.
    Completing,
    /// It holds nothing.
    Finished,
}

/// Why a job ended. The first cause wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Completed,
    Failed,
    Canceled,
    Timeout,
    NodeLost,
    Preempted,
}

impl State {
    pub const ALL: [Self; 6] =
        [Self::Held, Self::Waiting, Self::Pending, Self::Running, Self::Completing, Self::Finished];
}

impl Outcome {
    pub const ALL: [Self; 6] =
        [Self::Completed, Self::Failed, Self::Canceled, Self::Timeout, Self::NodeLost, Self::Preempted];
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Spec {
    pub name: String,
    pub request: Arc<Request>,
    pub limit: Option<Duration>,
    pub warning: Option<TimeLimitSignal>,
    pub urgency: u8,
    /// Empty for the default one, until the job is admitted.
    pub queue: String,
    /// What it would hold on the empty machine. Limits and shares judge it by this until it starts.
    pub size: Amounts,
    pub placement_rules: PlacementRules,
    /// Whether to run it again if it is preempted, or one of its nodes is lost.
    pub requeue: bool,
    pub tasks: Vec<Task>,
    pub cwd: String,
    pub output: Output,
    /// A file for standard error alone, and whether files keep what they had.
    pub error: Option<String>,
    pub append: bool,
    pub kind: JobKind,
    /// Whether its tasks get Slurm's variables too.
    pub speaks_slurm: bool,
    /// Whether an attached client feeds the standard input of its first task.
    pub has_input: bool,
    #[serde(with = "Since::<2>")]
    pub comment: Option<String>,
    /// Whether its client keeps saying that it is there. The job ends once that has been silent for the grace.
    #[serde(with = "Since::<2>")]
    pub needs_client: bool,
}

/// What runs in a job unasked, and so what its end is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum JobKind {
    #[default]
    Tasks,
    /// Once, on its first node, with the rest of its first task's command as arguments.
    Script { interpreter: Vec<String> },
    /// Nothing. Its client runs steps in it, and ends it.
    Client,
    /// Nothing, and no agent hears of it. An outside orchestrator releases it by this key.
    Allocation {
        key: String,
        /// Tells a retry from another request that reuses the key.
        digest: [u8; 16],
    },
    /// Kubernetes runs them, and the bridge tells when each has ended.
    Pods(Arc<Gang>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Output {
    /// Each node's agent keeps it, as one stream.
    #[default]
    Merged,
    /// The same, with standard error apart, for an attached client.
    Split,
    /// Every task appends to this file.
    File(String),
}

impl Output {
    /// The pattern of a file that a user names from a job's directory. It is absolute, unless that directory has a `%`,
    /// which would then pass for a field.
    pub fn path_from(dir: &str, path: &str) -> Result<String, String> {
        match ["/dev/std", "/dev/fd/", "/proc/self/"].iter().any(|prefix| path.starts_with(prefix)) {
            true => Err(format!("{path} would be the agent's own; leave it out, and berth keeps the output")),
            false if dir.contains('%') => Ok(path.to_owned()),
            false => Ok(std::path::Path::new(dir).join(path).display().to_string()),
        }
    }

    pub fn pattern(&self) -> Option<&str> {
        if let Self::File(pattern) = self { Some(pattern) } else { None }
    }
}

/// Fills in `%j` with a job's id, `%A` with its array's and `%a` with its index.
pub fn expand_path(pattern: &str, job: JobId, element: Option<Element>) -> String {
    let Element { array, index } = element.unwrap_or(Element { array: job, index: 0 });
    let fields = [("%j", job.0), ("%A", array.0), ("%a", index.into())];
    fields
        .into_iter()
        .fold(pattern.to_owned(), |path, (field, value)| path.replace(field, &value.to_string()))
}

/// The bulky part of a job, which the ledger stores once however many jobs have it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Environment {
    /// `NAME=value` entries, each ended by a zero byte. Neither part need be UTF-8.
    #[serde(with = "serde_bytes")]
    variables: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub script: Vec<u8>,
    pub umask: Option<u32>,
    #[serde(with = "Since::<2>")]
    pub inherited: Inherited,
}

impl Environment {
    pub(crate) fn bytes(&self) -> usize {
        self.variables.len() + self.script.len()
    }

    pub fn push(&mut self, name: &[u8], value: &[u8]) {
        self.variables.extend([name, b"=", value, b"\0"].into_iter().flatten());
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.variables.split(|&byte| byte == 0).filter_map(|entry| {
            let (name, rest) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
            Some((name, &rest[1..]))
        })
    }
}

/// What an attempt's processes used: on one node, or on all together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceUse {
    /// In bytes, on the node where it was highest.
    pub peak_memory: Option<u64>,
    pub cpu: Duration,
}

impl ResourceUse {
    pub(crate) fn and(self, other: Self) -> Self {
        Self { peak_memory: self.peak_memory.max(other.peak_memory), cpu: self.cpu.saturating_add(other.cpu) }
    }
}

impl Spec {
    /// The default, and the most that a user may ask for unless the queue says otherwise.
    pub const URGENCY: u8 = 16;
    pub(crate) const MAX_URGENCY: u8 = 31;

    /// Roughly what its user's words take in memory.
    pub(crate) fn text_bytes(&self) -> usize {
        let words = self.tasks.iter().flat_map(|task| &task.command);
        let texts = words.chain([&self.name, &self.cwd]).chain(&self.comment).chain(&self.error);
        let output = self.output.pattern().map_or(0, str::len);
        texts.map(|text| size_of::<String>() + text.len()).sum::<usize>() + output
    }

    /// Whether it has no processes of berth's.
    pub fn is_external(&self) -> bool {
        matches!(self.kind, JobKind::Allocation { .. } | JobKind::Pods(_))
    }

    pub fn key(&self) -> Option<&str> {
        if let JobKind::Allocation { key, .. } = &self.kind { Some(key) } else { None }
    }

    pub fn gang(&self) -> Option<&Gang> {
        if let JobKind::Pods(gang) = &self.kind { Some(gang) } else { None }
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        match self.urgency {
            ..=Self::MAX_URGENCY => self.placement_rules.check(),
            _ => Err(format!("urgency goes from 0 to {}", Self::MAX_URGENCY)),
        }
    }
}
