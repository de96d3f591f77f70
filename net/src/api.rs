//! The calls that clients and agents make. Raft and the actors declare their own.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_sched::agent::{Identity, Inspection, Orders, Report};
use berth_sched::graph::Inventory;
use berth_sched::job::{
    Attempt, Dependencies, Environment, Inherited, JobId, JobRef, Lead, Output, Signal, State, Task, Uid,
    Warning, Wishes,
};
use berth_sched::lease::Uptime;
use berth_sched::ledger::{Listing, Selection, Verb};
use berth_sched::queue::QueueEdit;
use berth_sched::request::{Flags, Request};
use berth_sched::time::Timestamp;
use berth_sched::version::{NewIn, ShownSince, Since, Version};
use berth_sched::write::{Drawing, Format};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Role::{Admin, Agent, Login, Server, Simulator, User};
use crate::config::Member;
use crate::{ServerId, call, view};

/// Asks any server about itself.
#[derive(Debug, Serialize, Deserialize)]
pub struct Probe {
    /// If set, the server waits up to [`Self::HOLD`] to lead in a later term before it answers.
    pub await_term_after: Option<u64>,
}

impl Probe {
    pub const HOLD: Duration = Duration::from_millis(500);
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Standing {
    pub term: u64,
    /// Only with a quorum behind it.
    pub leads: bool,
    pub votes: bool,
    pub applied: u64,
    /// From the leader, when it is not asked to wait: the shards on each server.
    pub shards: BTreeMap<ServerId, Vec<String>>,
    /// The group, as far as it knows.
    pub servers: Vec<Member>,
    /// Its release.
    pub version: String,
    /// What keeps it from acknowledging anything.
    pub trouble: Option<String>,
    /// Of its HTTP API.
    pub url: Option<String>,
    /// By its own clock.
    pub now: Timestamp,
    /// The cluster's, as far as it knows.
    #[serde(with = "ShownSince::<2>")]
    pub format_version: Version,
    /// The newest that its release knows.
    #[serde(with = "ShownSince::<2>")]
    pub newest_format_version: Version,
    /// From the leader, when it is not asked to wait: a hostlist of the nodes whose agents know only older versions.
    #[serde(with = "ShownSince::<2>")]
    pub outdated_nodes: Option<String>,
}

call!(Probe, "probe" -> Standing, by _);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submit {
    pub id: Uuid,
    pub user: Uid,
    pub job: Submission,
    /// Apart from the job, because a retry from another shell has a slightly different one.
    pub environment: Environment,
    /// Apart from that, because a cluster that cannot store it yet does without.
    #[serde(with = "ShownSince::<2>")]
    pub inherited: Inherited,
}

/// Its queue fills in what it leaves open.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Submission {
    pub name: String,
    pub resources: Resources,
    pub tasks: Vec<Task>,
    pub limit: Option<Duration>,
    pub warning: Option<Warning>,
    pub urgency: Option<u8>,
    pub requeue: bool,
    pub cwd: String,
    pub output: Output,
    pub error: Option<String>,
    pub append: bool,
    pub lead: Lead,
    #[serde(with = "serde_bytes")]
    pub script: Vec<u8>,
    pub speaks_slurm: bool,
    pub has_input: bool,
    pub queue: Option<String>,
    pub wishes: Wishes,
    pub hold: bool,
    pub dependencies: Dependencies,
    pub begin: Option<Moment>,
    pub array: Option<String>,
    /// Keeps it to a reservation's nodes, from that one's start.
    pub reservation: Option<String>,
    #[serde(with = "Since::<2>")]
    pub comment: Option<String>,
    /// Whether its client will send [`KeepAlive`].
    #[serde(with = "ShownSince::<2>")]
    pub needs_client: bool,
}

/// A time that the server works out, so that a retry is the same request.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Moment {
    In(Duration),
    At(Timestamp),
}

impl Moment {
    pub fn resolve(self, now: Timestamp) -> Timestamp {
        match self {
            Self::In(span) => now.after(Some(span)),
            Self::At(time) => time.min(Timestamp::SOME_DAY),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Resources {
    /// These become a request on the server, which knows the graph.
    Flags(Flags),
    Request(Request),
}

impl Default for Resources {
    fn default() -> Self {
        Self::Flags(Flags::default())
    }
}

call!(Submit, "submit" -> JobId, by Admin | User(_));

/// The client that leads a job is still there. The reply is how soon to say so again.
#[derive(Debug, Serialize, Deserialize)]
pub struct KeepAlive(#[serde(with = "NewIn::<2>")] pub JobId);

call!(KeepAlive, "keep-alive" -> Duration, by Admin | User(_));

/// What would become of a job. It changes nothing.
#[derive(Debug, Serialize, Deserialize)]
pub struct DryRun {
    pub user: Uid,
    pub job: Submission,
}

call!(DryRun, "dry-run" -> view::Forecast, by Admin | User(_));

#[derive(Debug, Serialize, Deserialize)]
pub struct Why(pub JobRef);

call!(Why, "why" -> view::Forecast, by Admin | User(_));

/// Any other write that a user makes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Control {
    pub id: Uuid,
    pub user: Uid,
    pub action: Action,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Action {
    Jobs(Selection, Verb),
    Drain {
        nodes: Vec<String>,
        reason: String,
    },
    Undrain(Vec<String>),
    FreeQuarantined(JobId),
    Attach(Inventory),
    /// Paths and node names.
    Remove(Vec<String>),
    Configure(Vec<(String, String)>),
    EditQueue(String, QueueEdit),
    Reserve(Reserve),
    Unreserve(String),
    /// `amounts` is like `core=2,memory=4G`.
    AddForeign {
        key: String,
        node: String,
        is_static: bool,
        amounts: String,
    },
    RemoveForeign(String),
    /// Nothing runs on these nodes any more.
    DeclareDead(#[serde(with = "NewIn::<2>")] Vec<String>),
}

/// With neither a duration nor an end, it lasts until it is removed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Reserve {
    pub name: String,
    pub nodes: Vec<String>,
    pub start: Moment,
    pub duration: Option<Duration>,
    pub end: Option<Moment>,
    pub users: Vec<Uid>,
    pub reason: String,
}

call!(Control, "control" -> (), by Admin | User(_));

/// One page of jobs. An element that stands for others has its `array`.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListJobs(pub Listing);

#[derive(Debug, Serialize, Deserialize)]
pub struct JobPage {
    pub jobs: Vec<view::Job>,
    /// The `after` of the next page, unless this is the last. A page before that may be empty.
    pub next: Option<JobId>,
}

call!(ListJobs, "jobs" -> JobPage, by Admin | User(_));

#[derive(Debug, Serialize, Deserialize)]
pub struct ShowJob {
    pub id: JobRef,
    /// If set, the server waits a while for the job to reach this state before it answers.
    pub awaiting: Option<State>,
}

call!(ShowJob, "job" -> view::JobDetail, by Admin | User(_));

/// What a job was last granted, in one of Fluxion's formats.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShowGrant(pub JobRef, pub Format);

call!(ShowGrant, "grant" -> String, by Admin | User(_));

#[derive(Debug, Serialize, Deserialize)]
pub struct Draw(pub Drawing);

call!(Draw, "draw" -> String, by Admin | User(_));

#[derive(Debug, Serialize, Deserialize)]
pub struct ListResources;

call!(ListResources, "resources" -> view::Resources, by Admin | User(_));

#[derive(Debug, Serialize, Deserialize)]
pub struct ListNodes;

call!(ListNodes, "nodes" -> Vec<view::Node>, by Admin | Simulator | User(_));

#[derive(Debug, Serialize, Deserialize)]
pub struct ListQuarantine;

call!(ListQuarantine, "quarantine" -> Vec<view::Quarantined>, by Admin | User(_));

#[derive(Debug, Serialize, Deserialize)]
pub struct ListQueues;

call!(ListQueues, "queues" -> Vec<view::Queue>, by Admin | User(_));

#[derive(Debug, Serialize, Deserialize)]
pub struct ShowSettings;

call!(ShowSettings, "settings" -> Vec<(String, String)>, by Admin | User(_));

#[derive(Debug, Serialize, Deserialize)]
pub struct ListAccounts;

call!(ListAccounts, "accounts" -> Vec<view::Account>, by Admin | User(_));

#[derive(Debug, Serialize, Deserialize)]
pub struct ListReservations;

call!(ListReservations, "reservations" -> Vec<view::Reservation>, by Admin | User(_));

/// One page in order of key. An empty page is the last.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListForeign {
    pub after: Option<String>,
}

call!(ListForeign, "foreign" -> Vec<view::Foreign>, by Admin | User(_));

#[derive(Debug, Serialize, Deserialize)]
pub struct Audit;

call!(Audit, "audit" -> view::Audit, by Admin);

/// Asks any server for its own counts, which may lag. It is cheap enough to ask often.
#[derive(Debug, Serialize, Deserialize)]
pub struct TakeCensus;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Census {
    /// Ids given out, and records of jobs that have not finished, and of those that hold resources.
    pub submitted: u64,
    pub active: u64,
    pub holding: u64,
    /// It differs after any change to the set of nodes.
    pub machine: (u64, u64),
}

call!(TakeCensus, "census" -> Census, by Admin | Simulator | User(_));

/// Asks any server what its process has used.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShowCost;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Cost {
    /// Resident, in bytes.
    pub memory: u64,
    pub peak_memory: u64,
    pub cpu: Duration,
}

call!(ShowCost, "cost" -> Cost, by Admin | User(_));

/// A starting agent asks the leader for a log index that all its past orders precede, and to be its node's one agent.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub node: String,
    #[serde(with = "ShownSince::<2>")]
    pub identity: Identity,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub floor: u64,
    /// As in [`Watched`].
    pub hold: Duration,
    /// The cluster's.
    #[serde(with = "ShownSince::<2>")]
    pub version: Version,
}

call!(Hello, "hello" -> Welcome, by role if call => role.speaks_for(&call.node));

/// An agent waits at any server for new orders. This is also its heartbeat.
#[derive(Debug, Serialize, Deserialize)]
pub struct Watch {
    pub node: String,
    /// Orders from before this log index are of no use.
    pub floor: u64,
    /// Whether the agent has the orders as of `floor`, and so wants only changes.
    pub current: bool,
    pub known: Vec<Attempt>,
    /// How long the server may wait for a change.
    pub hold: Duration,
    /// From the agent's [`Identity`].
    #[serde(with = "ShownSince::<2>")]
    pub process: Uuid,
    #[serde(with = "ShownSince::<2>")]
    pub sent: Uptime,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Watched {
    pub orders: Option<Orders>,
    /// The `hold` to ask for next. A larger cluster sends heartbeats less often.
    pub hold: Duration,
    /// It rises when the servers change.
    pub group: u64,
    /// When the agent sent the last heartbeat that a leader with a quorum has taken. Leases count from then.
    #[serde(with = "ShownSince::<2>")]
    pub confirmed: Option<Uptime>,
}

call!(Watch, "watch" -> Watched, by role if call => role.speaks_for(&call.node));

/// Asks a witness whether it has heard no leader for this long. If so, it has helped to renew a lease.
#[derive(Debug, Serialize, Deserialize)]
pub struct AskWitness {
    #[serde(with = "NewIn::<2>")]
    pub node: String,
    pub silence: Duration,
}

call!(AskWitness, "ask-witness" -> bool, by Agent(_) | Simulator);

/// Asks a witness for how long it has surely helped to renew no lease.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShowWitness {
    #[serde(with = "NewIn::<2>")]
    pub node: String,
}

call!(ShowWitness, "witness" -> Duration, by Server(_));

/// Asks any server whether a node's agent listens at an address, before a user's call is relayed there.
#[derive(Debug, Serialize, Deserialize)]
pub struct IsAgent(#[serde(with = "NewIn::<2>")] pub String);

call!(IsAgent, "is-agent" -> bool, by Agent(_) | Login(_) | Simulator);

/// The leader tells an agent that it has orders as of this index, in case the server that it waits at has died.
#[derive(Debug, Serialize, Deserialize)]
pub struct Nudge {
    pub node: String,
    pub index: u64,
    /// The leader's address.
    pub leader: String,
}

call!(Nudge, "nudge" -> (), by Server(_));

/// An agent's news, to any server. The reply means that it is committed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Tell {
    pub node: String,
    pub report: Report,
}

call!(Tell, "tell" -> (), by role if call => role.speaks_for(&call.node));

/// Asks an agent for a piece of the output that it keeps. An empty reply means no more for now.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadOutput {
    pub attempt: Attempt,
    pub stream: Stream,
    pub offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stream {
    Out,
    Err,
}

call!(ReadOutput, "output" -> serde_bytes::ByteBuf, by Admin | User(_));

/// Asks an agent about one step of an attempt on its node. Every kind is safe to repeat, but for a signal.
/// The nil step stands for the job's own tasks, and takes only input.
#[derive(Debug, Serialize, Deserialize)]
pub struct StepCall {
    pub attempt: Attempt,
    pub step: Uuid,
    pub ask: StepAsk,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum StepAsk {
    Begin(StepPlan),
    /// Waits a while for output beyond this many chunks.
    Read {
        after: u64,
    },
    /// To the task of rank 0. No bytes end its input.
    Write {
        offset: u64,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    Signal(Signal),
    Resize(Window),
    /// Another node's tasks have all ended, and so will come to no barrier.
    NodeEnded(#[serde(with = "NewIn::<2>")] ()),
}

/// The size of a terminal.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepPlan {
    pub command: Vec<String>,
    pub environment: Environment,
    pub cwd: String,
    /// This node's tasks, and how many there are on all nodes.
    pub first_rank: u32,
    pub count: u32,
    pub tasks: u32,
    /// For the task of rank 0.
    pub terminal: Option<Window>,
    #[serde(with = "ShownSince::<2>")]
    pub inherited: Inherited,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum StepNews {
    Done,
    /// With the highest exit code, once no more output will come.
    Output {
        chunks: Vec<Chunk>,
        exit_code: Option<i32>,
    },
    /// A task has left the others waiting for it, so the whole step must end.
    Broken(String),
    /// How much input has been taken in all; `None` if no more will be.
    Taken(Option<u64>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chunk {
    pub rank: u32,
    pub stream: Stream,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

call!(StepCall, "step" -> StepNews, by Admin | User(_));

/// One node's tasks have all reached an MPI barrier.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fence {
    /// Names the job's own tasks, or a step's.
    pub gang: Uuid,
    pub round: u32,
    pub first_rank: u32,
    /// How many tasks are here, and on all nodes.
    pub tasks: u32,
    pub size: u32,
    pub values: Vec<(String, String)>,
}

/// An agent brings a fence to its job's first node. The reply has every node's values.
#[derive(Debug, Serialize, Deserialize)]
pub struct Meet {
    pub node: String,
    pub attempt: Attempt,
    pub fence: Fence,
}

call!(Meet, "meet" -> Vec<(String, String)>, by role if call => role.speaks_for(&call.node));

#[derive(Debug, Serialize, Deserialize)]
pub struct Inspect {
    pub node: String,
}

call!(Inspect, "inspect" -> Inspection, by Server(_));
