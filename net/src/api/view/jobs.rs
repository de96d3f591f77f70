//! Jobs and forecasts, as clients are shown them.

use berth_sched::job::step::{NodeShare, StepRecord};
use berth_sched::job::{Cause, JobId, JobRef, Outcome, ReasonCode, State};
use berth_sched::version::ShownSince;
use serde::{Deserialize, Serialize};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};
use utoipa::{PartialSchema, ToSchema};

use super::{Amounts, Number};

/// Stands for [`State`] in OpenAPI schemas, because `berth-sched` does not depend on utoipa.
pub(crate) enum JobState {}

/// Stands for [`Outcome`] in OpenAPI schemas.
pub(crate) enum JobOutcome {}

/// Stands for [`Cause`] in OpenAPI schemas.
enum JobCause {}

/// Stands for [`ReasonCode`] in OpenAPI schemas.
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

/// The schema of a string that is one of these words.
fn one_of(words: impl IntoIterator<Item = String>) -> RefOr<Schema> {
    ObjectBuilder::new().schema_type(Type::String).enum_values(Some(words)).into()
}

/// A job, a job array, or one element of an array. Times are in Unix seconds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Job {
    #[schema(value_type = u64)]
    pub id: JobId,
    pub name: String,
    /// The uid of the job's owner.
    pub user: u32,
    #[schema(value_type = JobState)]
    pub state: State,
    /// How the job ended, or null if that is not decided yet.
    #[schema(value_type = Option<JobOutcome>)]
    pub outcome: Option<Outcome>,
    /// The highest exit code among the job's tasks, or null if none is known.
    pub exit_code: Option<i32>,
    /// The number of the job's latest attempt, counted from 1. It rises each time that the job is restarted or
    /// requeued, so a pending job shows the attempt that it is waiting to start.
    pub attempt: u32,
    /// The names of the nodes that the job was granted, in the order of their ranks.
    pub nodes: Vec<String>,
    /// Why the job waits, restarts or has ended, in words.
    pub reason: Option<String>,
    /// The job's priority, from 0 to 31. More urgent jobs are scheduled first.
    pub urgency: u8,
    /// The time limit in seconds, or null if there is none.
    pub time_limit: Option<Number>,
    /// When the job was submitted.
    pub submitted: Number,
    /// When the job started, or null if it has not.
    pub started: Option<Number>,
    /// When the job finished, or null if it has not.
    pub ended: Option<Number>,
    /// The resources that the job has now, by type. Memory and SSD are in GiB.
    #[schema(inline)]
    pub resources: Amounts,
    /// The names of the nodes that the job has yet to release.
    pub held_nodes: Vec<String>,
    /// The program and arguments of the job's first task. Other users see only the program.
    pub command: Vec<String>,
    /// The working directory of the job's tasks.
    pub cwd: String,
    /// The path of the file that `--output` named, or null if the agents keep the output. It is also null for
    /// a whole array.
    pub output: Option<String>,
    /// The peak memory use on the job's fullest node, in GiB. It is known once the tasks have ended, on nodes
    /// with cgroups.
    pub peak_memory: Option<Number>,
    /// The CPU time of the job's tasks on all nodes, in seconds. It is known once the tasks have ended, on
    /// nodes with cgroups.
    pub cpu_time: Option<Number>,
    pub queue: String,
    /// The job's labels, which the placement rules of other jobs can name.
    pub labels: Vec<String>,
    /// The resources that the job was granted, or before that is expected to need, by type. Memory and SSD
    /// are in GiB.
    #[schema(inline)]
    pub size: Amounts,
    /// The earliest time at which the job may start, if that time has not come yet.
    pub begin: Option<Number>,
    /// The start time that the `hybrid` or `conservative` policy has reserved for the waiting job.
    pub promised_start: Option<Number>,
    /// For an element of an array, the id of the array.
    #[schema(value_type = Option<u64>)]
    pub array_id: Option<JobId>,
    /// For an element of an array, its index in the array.
    pub array_index: Option<u32>,
    /// The counts of an array's elements. It is set for a whole array, and for an element that stands for all
    /// the unstarted ones in a folded listing.
    pub array: Option<Array>,
    /// For an allocation without processes, the key that its owner chose.
    pub key: Option<String>,
    /// For a job of Kubernetes pods, the names of the pods.
    pub pods: Vec<String>,
    /// Free text that the job's owner has attached to it.
    #[serde(with = "ShownSince::<2>")]
    pub comment: Option<String>,
    /// Why the job waits, as a code for programs. Use this rather than `reason`, whose wording may change.
    #[serde(with = "ShownSince::<2>")]
    #[schema(value_type = Option<JobReasonCode>)]
    pub reason_code: Option<ReasonCode>,
    /// Why the job failed, if it was for any reason but its own exit code.
    #[serde(with = "ShownSince::<2>")]
    #[schema(value_type = Option<JobCause>)]
    pub cause: Option<Cause>,
    /// Who pays for the job, as its owner named them.
    #[serde(with = "ShownSince::<2>")]
    pub account: Option<String>,
    /// The job's class of service, as its owner named it.
    #[serde(with = "ShownSince::<2>")]
    pub qos: Option<String>,
    /// How many tasks the job has, or before its start is expected to have. It is null if that is not known.
    #[serde(with = "ShownSince::<2>")]
    pub tasks: Option<u32>,
    /// The dependencies that the job still waits for, written as in `--dependency`.
    #[serde(with = "ShownSince::<2>")]
    pub dependency: Option<String>,
    /// The uid of the user who canceled the job, if one did.
    #[serde(with = "ShownSince::<2>")]
    pub canceled_by: Option<u32>,
    /// The path of the file that `--error` named.
    #[serde(with = "ShownSince::<2>")]
    pub error: Option<String>,
    /// Whether the job runs again if it is preempted, or if one of its nodes is lost.
    #[serde(with = "ShownSince::<2>")]
    pub requeue: bool,
    /// Whether the job runs a batch script.
    #[serde(with = "ShownSince::<2>")]
    pub is_batch: bool,
    /// The amounts that the job asked for with options. It is null for a job with a jobspec or a shape.
    #[serde(with = "ShownSince::<2>")]
    pub requested: Option<Requested>,
    /// The finished steps of the job's latest attempt. Only the first 1,000 steps have a record, and most
    /// listings leave the steps out.
    #[serde(with = "ShownSince::<2>")]
    pub steps: Vec<Step>,
    /// What the job is billed for each hour, or null if no account pays for it.
    #[serde(with = "ShownSince::<2>")]
    pub billing: Option<Number>,
    /// The names of the nodes that the job holds without tasks, to replace lost nodes.
    #[serde(with = "ShownSince::<2>")]
    pub spares: Vec<String>,
    /// What happens when one of the job's nodes is lost: `fail`, `requeue` or `replace`.
    #[serde(with = "ShownSince::<2>")]
    pub on_node_loss: String,
    /// Whether the running job's tasks have been told to stop, so that its next attempt can start.
    #[serde(with = "ShownSince::<2>")]
    pub is_restarting: bool,
    /// Whether the job only runs the steps of a client, such as `berth alloc`.
    #[serde(with = "ShownSince::<2>")]
    pub is_interactive: bool,
    /// The number of nodes that the job waits to grow to.
    #[serde(with = "ShownSince::<2>")]
    pub target_nodes: Option<u32>,
    /// The names of the volumes that the job uses.
    #[serde(with = "ShownSince::<2>")]
    pub volumes: Vec<String>,
    /// The job's last 100 attempts, oldest first. It is empty for a job that has had one attempt and cannot restart.
    #[serde(with = "ShownSince::<2>")]
    pub attempts: Vec<JobAttempt>,
    /// The fraction of the time since the job first started in which its tasks ran. It is null if `attempts` is empty.
    #[serde(with = "ShownSince::<2>")]
    pub run_fraction: Option<Number>,
    /// Under the policy `adaptive`, how many seconds later than its submission the pending job counts in the order.
    #[serde(with = "ShownSince::<2>")]
    pub adaptive_delay: Option<Number>,
}

/// One attempt of a job. Times are in Unix seconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobAttempt {
    pub number: u32,
    /// Why the attempt was started: `submitted`, `node-lost`, `task-failed`, `watchdog`, `resized`, `preempted` or
    /// `requeued`.
    pub cause: String,
    /// The same in words.
    pub reason: String,
    /// How many nodes the attempt had.
    pub nodes: u32,
    pub started: Number,
    pub ended: Option<Number>,
    /// For how many seconds the attempt's tasks are known to have worked.
    pub ran: Number,
}

/// The amounts that a job asked for. An amount that it did not ask for is zero, and memory is in GiB.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Requested {
    pub tasks_per_node: u32,
    pub cores_per_task: u32,
    pub gpus_per_task: u32,
    pub gpus_per_node: u32,
    pub total_gpus: u32,
    pub gpu_type: Option<String>,
    pub mem_per_node: Number,
    pub mem_per_task: Number,
    pub mem_per_core: Number,
    pub mem_per_gpu: Number,
    /// Whether the job asked for all the memory of its nodes.
    pub all_memory: bool,
    pub exclusive: bool,
}

/// A job step. Times are in Unix seconds, and memory is in GiB.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Step {
    /// Steps are numbered from 0, in the order in which they start.
    pub number: u32,
    pub name: String,
    /// The step's nodes, as a hostlist.
    pub nodes: String,
    pub tasks: u32,
    /// The cores that the step has on all of its nodes together.
    pub cores: u32,
    pub gpus: u32,
    /// The step's own memory on all of its nodes together, or zero if it shares its job's.
    pub memory: Number,
    pub started: Number,
    /// When the step ended, or null while it runs.
    pub ended: Option<Number>,
    #[schema(value_type = Option<JobOutcome>)]
    pub outcome: Option<Outcome>,
    pub exit_code: Option<i32>,
    #[schema(value_type = Option<JobCause>)]
    pub cause: Option<Cause>,
    /// The peak memory use on the step's fullest node.
    pub peak_memory: Option<Number>,
    /// The CPU time of the step's tasks, in seconds.
    pub cpu_time: Option<Number>,
}

impl From<&StepRecord> for Step {
    fn from(record: &StepRecord) -> Self {
        let end = record.end.map(|(_, end)| end);
        let used = end.and_then(|end| end.used);
        Self {
            number: record.number,
            name: record.name.clone(),
            nodes: record.nodes.clone(),
            tasks: record.tasks,
            cores: record.cores,
            gpus: record.gpus,
            memory: Number::gib(record.memory),
            started: Number::seconds(record.started),
            ended: record.end.map(|(time, _)| Number::seconds(time)),
            outcome: end.map(|end| end.outcome),
            exit_code: end.and_then(|end| end.exit_code),
            cause: end.and_then(|end| end.cause),
            peak_memory: used.and_then(|used| used.peak_memory).map(Number::gib),
            cpu_time: used.map(|used| Number(used.cpu.as_secs_f64())),
        }
    }
}

impl Job {
    /// The job's name for a listing. A job that `sbatch --wrap` named `wrap` is shown by its program.
    pub fn shown_name(&self) -> &str {
        self.command.first().filter(|_| self.is_batch && self.name == "wrap").unwrap_or(&self.name)
    }
    /// Whether the job's processes are started and ended outside berth, by an orchestrator or by Kubernetes.
    pub fn is_external(&self) -> bool {
        self.key.is_some() || !self.pods.is_empty()
    }

    /// Whether the job failed for lack of memory. A server of release 0.1 sends no `cause`, so this falls
    /// back on the wording of `reason`.
    pub fn ran_out_of_memory(&self) -> bool {
        let cause = self.cause.or_else(|| Cause::in_first_version(self.outcome, self.reason.as_deref()));
        cause == Some(Cause::OutOfMemory)
    }

    /// How a user refers to the job: by its id, or for an array element by the array's id and its index.
    pub fn name_in_commands(&self) -> JobRef {
        JobRef { id: self.array_id.unwrap_or(self.id), index: self.array_index }
    }
}

/// The counts of a job array's elements. The elements' job ids directly follow the array's id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Array {
    /// How many elements the array has.
    pub size: u64,
    /// The most elements that may run at once, or null if there is no such limit.
    pub throttle: Option<u32>,
    /// How many elements have no job record of their own, because they still wait together or were canceled
    /// together.
    pub unstarted: u64,
    /// How many elements are running.
    pub running: u64,
    /// How many elements have finished.
    pub finished: u64,
    /// The indices of the elements that `unstarted` counts, written as in `--array`. A long list ends in `...`.
    #[serde(with = "ShownSince::<2>")]
    pub unstarted_indices: String,
}

/// Why a job waits, and when and where it is expected to start.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Forecast {
    #[schema(value_type = JobState)]
    pub state: State,
    /// Why the job waits, in words, or null if nothing keeps it from starting.
    pub reason: Option<String>,
    /// The types of resource of which too little is free.
    pub shortages: Vec<Shortage>,
    /// The ids of the running jobs that have the resources that this job needs.
    #[schema(value_type = Vec<u64>)]
    pub blocked_by: Vec<JobId>,
    /// The ids of the waiting jobs that will get those resources first.
    #[schema(value_type = Vec<u64>)]
    pub ahead: Vec<JobId>,
    /// The ids of the jobs that would be preempted for this job.
    #[schema(value_type = Vec<u64>)]
    pub victims: Vec<JobId>,
    /// When the job would start if every job ran to its time limit, in Unix seconds. It is null if no such
    /// time is known.
    pub start: Option<Number>,
    /// Whether `start` is only a lower bound, because so many jobs are ahead that some were left out of the
    /// estimate.
    pub start_is_earliest: bool,
    /// The names of the nodes that the job would get.
    pub nodes: Vec<String>,
    /// The resources that the job would get, by type. Memory and SSD are in GiB.
    #[schema(inline)]
    pub resources: Amounts,
    /// Why the job waits, as a code for programs. Use this rather than `reason`, whose wording may change.
    #[serde(with = "ShownSince::<2>")]
    #[schema(value_type = Option<JobReasonCode>)]
    pub reason_code: Option<ReasonCode>,
    /// When the job would start if every job took as long as such jobs of its user usually do, in Unix
    /// seconds. It is null unless the policy is `adaptive` and such a time is known.
    #[serde(with = "ShownSince::<2>")]
    pub likely_start: Option<Number>,
}

/// A type of resource of which the cluster has too little free for a job. Memory and SSD are in GiB.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Shortage {
    /// The type of resource, such as `core`.
    #[serde(rename = "type")]
    pub kind: String,
    /// How much the job needs.
    pub needed: Number,
    /// How much is free in the whole cluster.
    pub free: Number,
}

/// A job with its history, and with what a client needs in order to read its output and run steps in it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobDetail {
    pub job: Job,
    pub events: Vec<JobEvent>,
    /// For each of the job's nodes, the address at which its agent listens, or `None` while the node is down.
    pub agents: Vec<Option<String>>,
    /// For each of the job's nodes, how many tasks the job has room for there. It is empty unless the job has
    /// resources.
    pub slots: Vec<u32>,
    /// For each of the job's nodes, what its steps can divide there. It is empty unless the job has resources,
    /// and for a job that started in format version 1.
    #[serde(with = "ShownSince::<2>")]
    pub shares: Vec<NodeShare>,
    /// The `SLURM_*` variables that describe the running job.
    #[serde(with = "ShownSince::<2>")]
    pub slurm_variables: Vec<(String, String)>,
}

/// One entry in a job's history.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct JobEvent {
    /// When it happened, in Unix seconds.
    pub time: Number,
    /// What happened, in words.
    pub event: String,
}

/// A job, with its history.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct JobWithEvents {
    #[serde(flatten)]
    pub job: Job,
    /// What has happened to the job, oldest first.
    pub events: Vec<JobEvent>,
}
