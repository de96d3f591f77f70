//! What clients are shown. These are also the JSON that `--json` prints, so keys are never removed.

use std::collections::BTreeMap;

use berth_sched::job::{Cause, JobId, JobRef, Outcome, ReasonCode, State};
use berth_sched::version::{ShownSince, Version};
use serde::{Deserialize, Serialize, Serializer};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};
use utoipa::{PartialSchema, ToSchema};

use crate::ServerId;

/// A number that JSON shows without a fraction when it has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, ToSchema)]
pub struct Number(pub f64);

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() && self.0.fract() == 0.0 {
            true => serializer.serialize_u64(self.0 as u64),
            false => serializer.serialize_f64(self.0),
        }
    }
}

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

/// By type of resource; memory and SSD in GiB.
pub type Amounts = BTreeMap<String, Number>;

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
    pub fn is_outside(&self) -> bool {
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

/// Its counts include the queues in it. Times are in seconds.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Queue {
    pub name: String,
    pub default: bool,
    pub enabled: bool,
    pub started: bool,
    pub running: u64,
    pub waiting: u64,
    #[schema(inline)]
    pub used: Amounts,
    #[schema(inline)]
    pub guaranteed: Amounts,
    #[schema(inline)]
    pub max: Amounts,
    pub max_jobs: Option<u64>,
    #[schema(inline)]
    pub max_per_user: Amounts,
    pub max_jobs_per_user: Option<u64>,
    #[schema(inline)]
    pub max_per_job: Amounts,
    pub max_time: Option<Number>,
    pub default_time: Option<Number>,
    pub default_urgency: Option<u8>,
    pub weight: u32,
    pub requires: Option<String>,
    /// As a hostlist, if it may not use them all.
    pub nodes: Option<String>,
    pub users: Option<Vec<u32>>,
    /// The highest urgency that a user may ask for, if an admin has set it.
    #[serde(with = "ShownSince::<2>")]
    pub max_urgency: Option<u8>,
}

/// One user's use of one queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Account {
    pub user: u32,
    pub queue: String,
    /// Attempts that have started.
    pub runs: u64,
    pub hours: Amounts,
    pub held: Amounts,
    /// The decaying average that fair shares go by, as a fraction of the machine.
    pub recent: Number,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reservation {
    pub name: String,
    pub nodes: Vec<String>,
    pub start: Number,
    pub end: Option<Number>,
    /// None for maintenance.
    pub users: Vec<u32>,
    pub reason: String,
    /// Others' jobs that were there first, and whose limits reach into it.
    pub overlapping_jobs: Vec<JobId>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Foreign {
    pub key: String,
    pub node: String,
    pub kind: ForeignKind,
    #[schema(inline)]
    pub resources: Amounts,
    /// Of its whole node.
    #[schema(inline)]
    pub overcommit: Amounts,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ForeignKind {
    Default,
    Static,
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

/// Something that has happened in the cluster.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Event {
    /// Its log index, and its number among that index's events, as in `12.0`. Every server gives it the same.
    pub id: String,
    pub time: Number,
    pub kind: EventKind,
    pub event: String,
    /// Of its node, queue, reservation or foreign use.
    pub name: Option<String>,
    /// Its job, as the command that caused the event left it.
    #[schema(value_type = Option<u64>)]
    pub job: Option<JobId>,
    /// The job's user. For any other event, who asked for the change.
    pub user: Option<u32>,
    #[schema(value_type = Option<JobState>)]
    pub state: Option<State>,
    #[schema(value_type = Option<JobOutcome>)]
    pub outcome: Option<Outcome>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum EventKind {
    Job,
    Node,
    Queue,
    Reservation,
    Foreign,
    Cluster,
}

/// A token of the HTTP API, less its secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Token {
    pub id: u64,
    pub name: String,
    pub user: u32,
    pub admin: bool,
    pub created: Number,
    pub expires: Option<Number>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    pub totals: BTreeMap<String, Pool>,
    pub racks: Vec<Rack>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Rack {
    pub name: String,
    pub totals: BTreeMap<String, Pool>,
}

/// `total` is the sum of the next four amounts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Pool {
    pub total: Number,
    pub free: Number,
    pub allocated: Number,
    pub foreign: Number,
    pub unavailable: Number,
    pub unit: Option<String>,
    /// Foreign use that there is no room for.
    pub overcommit: Number,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Node {
    pub name: String,
    pub rack: Option<String>,
    pub state: NodeState,
    pub drained: bool,
    pub reason: Option<String>,
    #[schema(value_type = Vec<u64>)]
    pub jobs: Vec<JobId>,
    #[schema(inline)]
    pub foreign: Amounts,
    #[schema(inline)]
    pub overcommit: Amounts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Up,
    /// Up, but taking no new work.
    Drained,
    /// Silent, but within its grace period.
    Suspect,
    Down,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Quarantined {
    pub job: JobId,
    pub attempt: u32,
    pub rack: String,
    /// In GiB.
    pub ssd: Number,
    pub reason: String,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Status {
    #[schema(value_type = Option<u64>)]
    pub leader: Option<ServerId>,
    pub term: Option<u64>,
    pub servers: Vec<ServerStatus>,
    /// The cluster's.
    #[schema(value_type = Option<u8>)]
    pub format_version: Option<Version>,
    /// Whether some server knows a later one, which `berth cluster upgrade` has yet to bring in.
    pub upgrade_pending: bool,
    /// A hostlist of the nodes whose agents do not know the leader's newest format version.
    pub outdated_nodes: Option<String>,
}

impl Status {
    /// The servers that answer, and that do not know a format version.
    pub fn servers_before(&self, version: Version) -> Vec<ServerId> {
        let is_older = |server: &&ServerStatus| server.newest_format_version.is_some_and(|own| own < version);
        self.servers.iter().filter(is_older).map(|server| server.id).collect()
    }
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct ServerStatus {
    #[schema(value_type = u64)]
    pub id: ServerId,
    pub role: ServerRole,
    pub shards: Vec<String>,
    pub address: String,
    /// The last log index that it has applied.
    pub applied: Option<u64>,
    /// Its release of berth.
    pub version: Option<String>,
    /// Why it acknowledges nothing, or could not be asked.
    pub trouble: Option<String>,
    /// Of its HTTP API.
    pub url: Option<String>,
    /// The newest format version that its release knows.
    #[schema(value_type = Option<u8>)]
    pub newest_format_version: Option<Version>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ServerRole {
    Leader,
    Follower,
    Learner,
    Unreachable,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Audit {
    pub mismatches: Vec<String>,
    /// How many of each were compared.
    pub servers: usize,
    pub shards: usize,
    pub agents: usize,
    /// Those that could not be asked.
    pub skipped: Vec<String>,
}
