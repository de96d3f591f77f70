//! The types that describe a job: what was submitted, and what became of it.
//!
//! This file has the ids ([`JobId`], [`Attempt`]), the submitted [`Spec`] and [`Environment`], and a job's
//! [`State`] and [`Outcome`]. The record that joins them is `ledger::Job`.
//!
//! | File | Contents |
//! | --- | --- |
//! | `conditions.rs` | holds, dependencies, begin times, and job names such as `7_3` |
//! | `array.rs` | the indices of a job array |
//! | `placement_rules.rs` | labels, `--near`, `--avoid` and `--spread` |
//! | `recovery.rs` | what to do after a lost node, a failed task or a hang |
//! | `storage.rs` | volumes and staging |
//! | `inherited.rs` | the submitter's Unix group and resource limits |
//! | `queued.rs` | a pending job, as the queue manager and the allocator see it |
//! | `reason.rs` | why a job has not started |
//! | `ranks.rs` | which task ranks run on which node |
//! | `step/` | job steps, and how they divide their job's resources |
//! | `path_pattern.rs` | the fields, such as `%j`, in the names of output files |
//! | `signal.rs` | signals, and which processes get them |
//! | `abort.rs` | why a node ended a job early |
//! | `dedup.rs` | storing equal specs and environments once |
//! | `id_map.rs` | a map by job id, for large tables |

mod abort;
mod array;
mod billing;
mod conditions;
pub mod dedup;
mod id_map;
mod inherited;
mod mail;
mod path_pattern;
mod placement_rules;
mod queued;
mod ranks;
mod reason;
mod recovery;
mod signal;
pub mod step;
mod storage;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::abort::{Abort, Cause};
pub use self::array::Indices;
pub use self::billing::Billing;
pub use self::conditions::{Conditions, Dependencies, DependencyKind, JobRef};
pub(crate) use self::id_map::JobMap;
pub use self::inherited::{Inherited, Rlimit};
pub use self::mail::{MailRequest, MailType};
pub use self::path_pattern::{PathFields, fill_in_path};
pub(crate) use self::placement_rules::Scope;
pub use self::placement_rules::{LabelTarget, PlacementRules, parse_label};
pub use self::queued::QueuedJob;
pub use self::ranks::{Ranks, Repeats};
pub use self::reason::{Reason, ReasonCode};
pub use self::recovery::{OnNodeLoss, Recovery, StartCause};
pub use self::signal::{Signal, SignalTarget, TimeLimitSignal};
pub use self::storage::{Storage, parse_volume_name};
use crate::graph::Amounts;
use crate::pods::Gang;
use crate::request::{Flags, Request, Task};
use crate::version::Since;

/// The id of a job, an array or an array element. The ledger gives out ids in ascending order, from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId(pub u64);

/// A Unix user id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Uid(pub u32);

/// A Unix group id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Gid(pub u32);

/// One execution of a job, numbered from 1 and written `JOB.NUMBER`. A requeued job gets a new attempt, so
/// late reports about the previous attempt cannot affect it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Attempt {
    pub job: JobId,
    pub number: u32,
}

/// The array that a job is an element of, and the job's index in it. An element also has its own [`JobId`].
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

/// Where a job is in its life. The variants are in order, so `state <= State::Pending` means "not started".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// The job cannot start until someone releases it.
    Held,
    /// The job waits for its dependencies, for its begin time, or for its previous attempt to stop.
    Waiting,
    /// The job is in the queue, and may start once resources are found for it.
    Pending,
    /// The job has been granted resources.
    Running,
    /// The job's processes are gone or are being killed, but some of its resources are not yet released.
    Completing,
    /// The job has ended, and all of its resources are released.
    #[default]
    Finished,
}

/// How a job ended. The first outcome that is recorded for an attempt stays, whatever happens during cleanup.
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

/// What a job asks for and what it runs. Jobs with equal specs usually point to one copy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Spec {
    pub name: String,
    /// The resources that the job asks for.
    pub request: Arc<Request>,
    /// The time limit, or `None` if the job may run for ever.
    pub limit: Option<Duration>,
    /// A signal to send some time before the time limit.
    pub warning: Option<TimeLimitSignal>,
    /// The job's priority as its user or an admin set it, from 0 to 31. A higher urgency starts first.
    pub urgency: u8,
    /// The name of the job's queue. Before admission it may be empty, which means the default queue.
    pub queue: String,
    /// The amounts that the job would be granted on an empty machine. Limits and fair share use this estimate
    /// until the job starts.
    pub size: Amounts,
    pub placement_rules: PlacementRules,
    /// Whether to run the job again if it is preempted. It is also the default of [`Spec::on_node_loss`].
    pub requeue: bool,
    pub tasks: Vec<Task>,
    /// The working directory of the job's tasks.
    pub cwd: String,
    pub output: Output,
    /// The pattern of a separate file for standard error. With `None`, standard error follows `output`.
    pub error: Option<String>,
    /// Whether output files keep their earlier contents instead of being truncated.
    pub append: bool,
    pub kind: JobKind,
    /// Whether the job's tasks get Slurm's environment variables as well as berth's.
    pub speaks_slurm: bool,
    /// Whether an attached client feeds the standard input of the job's first task.
    pub has_input: bool,
    #[serde(with = "Since::<2>")]
    pub comment: Option<String>,
    /// Whether the job's client sends heartbeats. If so, the job is canceled once the client has been silent
    /// for the whole grace period.
    #[serde(with = "Since::<2>")]
    pub needs_client: bool,
    /// Who pays for the job.
    #[serde(with = "Since::<2>")]
    pub account: Option<String>,
    /// The job's class of service.
    #[serde(with = "Since::<2>")]
    pub qos: Option<String>,
    /// Every queue that the job may run in, if it named several. `queue` is the one that it is in now.
    #[serde(with = "Since::<2>")]
    pub queues: Vec<String>,
    /// The pattern of a file that is the standard input of the job's script or tasks.
    #[serde(with = "Since::<2>")]
    pub input: Option<String>,
    /// The flags that `request` was built from, which listings show and steps take their defaults from.
    #[serde(with = "Since::<2>")]
    pub flags: Option<Arc<Flags>>,
    /// The billing weights that the job's queue had when the job entered it, so that a later change cannot overspend
    /// a budget. `None` unless the job's account existed then.
    #[serde(with = "Since::<2>")]
    pub billing: Option<Billing>,
    #[serde(with = "Since::<2>")]
    pub mail: Option<MailRequest>,
    #[serde(with = "Since::<2>")]
    pub recovery: Recovery,
    #[serde(with = "Since::<2>")]
    pub storage: Storage,
}

/// What berth starts when a job is granted, which also decides when the job ends.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum JobKind {
    /// The agents start the spec's tasks, and the job ends when all of them have exited.
    #[default]
    Tasks,
    /// A batch script runs once, on the job's first node, and the job ends when the script exits. The
    /// script's arguments are the rest of the first task's command.
    Script { interpreter: Vec<String> },
    /// Nothing is started. The submitting client runs job steps in the allocation, and then ends the job.
    Client,
    /// Nothing is started, and no agent gets orders for the job. An outside orchestrator releases it by
    /// `key`.
    Allocation {
        key: String,
        /// A hash of the request, which distinguishes a retry from a different request that reuses the key.
        digest: [u8; 16],
    },
    /// Kubernetes runs the job's pods, and the bridge reports when each pod has ended.
    Pods(Arc<Gang>),
}

/// Where the standard output and standard error of a job's tasks go.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Output {
    /// Each node's agent keeps standard output and standard error together, as one stream.
    #[default]
    Merged,
    /// Each node's agent keeps standard output and standard error as separate streams, for an attached
    /// client.
    Split,
    /// Every task appends to the file with this pattern. See [`PathFields`].
    File(String),
}

impl Output {
    /// Turns the output path that a user gave into a file pattern, for a job whose working directory is
    /// `dir`.
    ///
    /// The pattern is absolute, unless `dir` contains a `%`, which would be mistaken for a field such as
    /// `%j`. Paths such as `/dev/stdout` are refused, because they would name the agent's files.
    pub fn path_from(dir: &str, path: &str) -> Result<String, String> {
        if ["/dev/std", "/dev/fd/", "/proc/self/"].iter().any(|prefix| path.starts_with(prefix)) {
            return Err(format!("{path} would be the agent's own; leave it out, and berth keeps the output"));
        }
        if dir.contains('%') {
            return Ok(path.to_owned());
        }
        Ok(std::path::Path::new(dir).join(path).display().to_string())
    }

    /// The pattern of the output file, or `None` if the agents keep the output.
    pub fn pattern(&self) -> Option<&str> {
        if let Self::File(pattern) = self { Some(pattern) } else { None }
    }
}

/// A job's environment variables, batch script and process settings. This is the largest part of a job, so
/// the ledger stores it once for all jobs that have an equal one.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Environment {
    /// `NAME=value` entries, each ended by a zero byte. Names and values need not be UTF-8.
    #[serde(with = "serde_bytes")]
    variables: Vec<u8>,
    /// The contents of the batch script. It is empty if the job has none.
    #[serde(with = "serde_bytes")]
    pub script: Vec<u8>,
    pub umask: Option<u32>,
    #[serde(with = "Since::<2>")]
    pub inherited: Inherited,
}

impl Environment {
    /// The size of the variables and the script, in bytes.
    pub(crate) fn bytes(&self) -> usize {
        self.variables.len() + self.script.len()
    }

    /// Appends an environment variable.
    pub fn push(&mut self, name: &[u8], value: &[u8]) {
        self.variables.extend([name, b"=", value, b"\0"].into_iter().flatten());
    }

    /// The name and the value of each environment variable.
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.variables.split(|&byte| byte == 0).filter_map(|entry| {
            let (name, rest) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
            Some((name, &rest[1..]))
        })
    }
}

/// The memory and CPU time that an attempt's processes used, on one node or on all of its nodes together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceUse {
    /// The peak memory use in bytes, on the node where it was highest. `None` if it was not measured.
    pub peak_memory: Option<u64>,
    pub cpu: Duration,
}

impl ResourceUse {
    /// Combines the use of two nodes: the higher memory peak, and the sum of the CPU times.
    pub fn and(self, other: Self) -> Self {
        Self { peak_memory: self.peak_memory.max(other.peak_memory), cpu: self.cpu.saturating_add(other.cpu) }
    }
}

impl Spec {
    /// The default urgency. It is also the highest that a user may ask for, unless the queue sets another
    /// limit.
    pub const URGENCY: u8 = 16;
    pub(crate) const MAX_URGENCY: u8 = 31;

    /// Roughly how many bytes of memory the user's text takes: commands, name, paths and comment.
    pub(crate) fn text_bytes(&self) -> usize {
        let words = self.tasks.iter().flat_map(|task| &task.command);
        let texts = words.chain([&self.name, &self.cwd]).chain(&self.comment).chain(&self.error);
        let texts = texts.chain(&self.account).chain(&self.qos).chain(&self.queues).chain(&self.input);
        let texts = texts.chain(self.mail.iter().flat_map(|mail| &mail.to)).chain(self.storage.texts());
        let output = self.output.pattern().map_or(0, str::len);
        texts.map(|text| size_of::<String>() + text.len()).sum::<usize>() + output
    }

    /// The binary logarithm of the time limit in seconds, rounded down. `None` if the job has no limit.
    pub(crate) fn limit_scale(&self) -> Option<u32> {
        self.limit.map(|limit| limit.as_secs().max(1).ilog2())
    }

    /// Whether something other than berth's agents runs the job: an outside orchestrator, or Kubernetes.
    pub fn is_external(&self) -> bool {
        matches!(self.kind, JobKind::Allocation { .. } | JobKind::Pods(_))
    }

    /// The key of an allocation without processes, or `None` for any other kind of job.
    pub fn key(&self) -> Option<&str> {
        if let JobKind::Allocation { key, .. } = &self.kind { Some(key) } else { None }
    }

    /// The pods of a Kubernetes job, or `None` for any other kind of job.
    pub fn gang(&self) -> Option<&Gang> {
        if let JobKind::Pods(gang) = &self.kind { Some(gang) } else { None }
    }

    /// Checks that the urgency, the mail addresses, the options of recovery and the placement rules are valid.
    pub(crate) fn check(&self) -> Result<(), String> {
        if self.urgency > Self::MAX_URGENCY {
            return Err(format!("urgency goes from 0 to {}", Self::MAX_URGENCY));
        }
        self.mail.as_ref().map_or(Ok(()), MailRequest::check)?;
        self.check_recovery()?;
        self.placement_rules.check()
    }
}
