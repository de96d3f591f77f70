//! Jobs and forecasts, as clients are shown them.

use berth_sched::job::{Cause, JobId, JobRef, Outcome, ReasonCode, State};
use berth_sched::version::ShownSince;
use serde::{Deserialize, Serialize};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};
use utoipa::{PartialSchema, ToSchema};

use super::{Amounts, Number};

/// These stand for the ledger's types in schemas.
pub(crate) enum JobState {}

pub(crate) enum JobOutcome {}

enum JobCause {}

enum JobReasonCode {}

impl ToSchema for JobState {}

impl ToSchema for JobOutcome {}

impl ToSchema for JobCause {}

impl ToSchema for JobReasonCode {}

impl PartialSchema for JobState {
    fn schema() -> RefOr<Schema> {
        one_of(State::ALL.map(|state| state.to_string()))
    }
}

impl PartialSchema for JobOutcome {
    fn schema() -> RefOr<Schema> {
        one_of(Outcome::ALL.map(|outcome| outcome.to_string()))
    }
}

impl PartialSchema for JobCause {
    fn schema() -> RefOr<Schema> {
        one_of(Cause::ALL.map(|cause| cause.to_string()))
    }
}

impl PartialSchema for JobReasonCode {
    fn schema() -> RefOr<Schema> {
        one_of(ReasonCode::ALL.map(|code| code.to_string()))
    }
}

fn one_of(words: impl IntoIterator<Item = String>) -> RefOr<Schema> {
    ObjectBuilder::new().schema_type(Type::String).enum_values(Some(words)).into()
}

/// Times are in Unix seconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Job {
    #[schema(value_type = u64)]
    pub id: JobId,
    pub name: String,
    pub user: u32,
    #[schema(value_type = JobState)]
    pub state: State,
    #[schema(value_type = Option<JobOutcome>)]
    pub outcome: Option<Outcome>,
    pub exit_code: Option<i32>,
    pub attempt: u32,
    pub nodes: Vec<String>,
    /// Why it waits, or why it ended.
    pub reason: Option<String>,
    pub urgency: u8,
    /// In seconds.
    pub time_limit: Option<Number>,
    pub submitted: Number,
    pub started: Option<Number>,
    pub ended: Option<Number>,
    /// What it holds now.
    #[schema(inline)]
    pub resources: Amounts,
    /// The nodes that it has yet to release.
    pub held_nodes: Vec<String>,
    pub command: Vec<String>,
    pub cwd: String,
    /// The file that `--output` named.
    pub output: Option<String>,
    /// Where there are cgroups, once its tasks have ended: in GiB on its fullest node, and in seconds over all.
    pub peak_memory: Option<Number>,
    pub cpu_time: Option<Number>,
    pub queue: String,
    pub labels: Vec<String>,
    /// What it was granted, or else is expected to need.
    #[schema(inline)]
    pub size: Amounts,
    /// A begin time that has not come, and the start that `hybrid` or `conservative` has promised it.
    pub begin: Option<Number>,
    pub promised_start: Option<Number>,
    /// For an element, its array and its index there.
    #[schema(value_type = Option<u64>)]
    pub array_id: Option<JobId>,
    pub array_index: Option<u32>,
    /// For a whole array.
    pub array: Option<Array>,
    /// For an allocation without processes, its key.
    pub key: Option<String>,
    /// For a job of Kubernetes pods, their names.
    pub pods: Vec<String>,
    #[serde(with = "ShownSince::<2>")]
    pub comment: Option<String>,
    /// Why it waits, for programs. The wording of `reason` may change.
    #[serde(with = "ShownSince::<2>")]
    #[schema(value_type = Option<JobReasonCode>)]
    pub reason_code: Option<ReasonCode>,
    /// Why it failed, if not by its own exit code.
    #[serde(with = "ShownSince::<2>")]
    #[schema(value_type = Option<JobCause>)]
    pub cause: Option<Cause>,
}

impl Job {
    /// Whether something other than berth runs it, and ends it.
    pub fn is_external(&self) -> bool {
        self.key.is_some() || !self.pods.is_empty()
    }

    /// A server of the first release gives no `cause`.
    pub fn ran_out_of_memory(&self) -> bool {
        let cause = self.cause.or_else(|| Cause::in_first_version(self.outcome, self.reason.as_deref()));
        cause == Some(Cause::OutOfMemory)
    }

    /// How people name it.
    pub fn name_in_commands(&self) -> JobRef {
        JobRef { id: self.array_id.unwrap_or(self.id), index: self.array_index }
    }
}

/// Counts of elements. Their ids follow the array's own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Array {
    pub size: u64,
    pub throttle: Option<u32>,
    /// Those that never had a record of their own: they wait together, or were canceled together.
    pub unstarted: u64,
    pub running: u64,
    pub finished: u64,
}

/// What holds a job back, and when and where it should start.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Forecast {
    #[schema(value_type = JobState)]
    pub state: State,
    /// `None` if nothing holds it back.
    pub reason: Option<String>,
    pub shortages: Vec<Shortage>,
    /// The running jobs in its way, and the waiting jobs that will have its resources first.
    #[schema(value_type = Vec<u64>)]
    pub blocked_by: Vec<JobId>,
    #[schema(value_type = Vec<u64>)]
    pub ahead: Vec<JobId>,
    #[schema(value_type = Vec<u64>)]
    pub victims: Vec<JobId>,
    /// If every job runs to its limit.
    pub start: Option<Number>,
    /// Whether so many jobs are ahead that some were left out of that estimate.
    pub start_is_earliest: bool,
    pub nodes: Vec<String>,
    #[schema(inline)]
    pub resources: Amounts,
    /// What holds it back, for programs.
    #[serde(with = "ShownSince::<2>")]
    #[schema(value_type = Option<JobReasonCode>)]
    pub reason_code: Option<ReasonCode>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Shortage {
    #[serde(rename = "type")]
    pub kind: String,
    pub needed: Number,
    pub free: Number,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobDetail {
    pub job: Job,
    pub events: Vec<JobEvent>,
    /// For each of its nodes, where the agent listens; `None` while the node is down.
    pub agents: Vec<Option<String>>,
    /// While it runs, how many tasks it has room for on each.
    pub slots: Vec<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct JobEvent {
    pub time: Number,
    pub event: String,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct JobWithEvents {
    #[serde(flatten)]
    pub job: Job,
    pub events: Vec<JobEvent>,
}
