//! The calls that clients and agents make. Raft and the actors declare their own.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_sched::agent::{Inspection, Orders, Report};
use berth_sched::graph::Inventory;
use berth_sched::job::{Attempt, Environment, JobId, Output, State, Task, Uid};
use berth_sched::ledger::Selection;
use berth_sched::request::{Flags, Request};
use berth_sched::write::{Drawing, Format};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Role::{Admin, Agent, Server};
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

#[derive(Debug, Serialize, Deserialize)]
pub struct Standing {
    pub term: u64,
    /// Only with a quorum behind it.
    pub leads: bool,
    pub votes: bool,
    pub applied: u64,
    /// From the leader, when it is not asked to wait: the shards on each server.
    pub shards: BTreeMap<ServerId, Vec<String>>,
}

call!(Probe, "probe" -> Standing, by _);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submit {
    pub id: Uuid,
    pub user: Uid,
    pub job: Submission,
    /// Apart from the job, because a retry from another shell has a slightly different one.
    pub environment: Environment,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submission {
    pub name: String,
    pub resources: Resources,
    pub tasks: Vec<Task>,
    pub limit: Option<Duration>,
    pub urgency: u8,
    pub requeue: bool,
    pub cwd: String,
    pub output: Output,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Resources {
    /// These become a request on the server, which knows the graph.
    Flags(Flags),
    Request(Request),
}

call!(Submit, "submit" -> JobId, by Admin);

/// Any other write that a user makes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Control {
    pub id: Uuid,
    pub user: Uid,
    pub action: Action,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Action {
    Cancel(Selection),
    Drain {
        nodes: Vec<String>,
        reason: String,
    },
    Undrain(Vec<String>),
    FreeQuarantined(JobId),
    Attach(Inventory),
    /// Paths and node names.
    Remove(Vec<String>),
}

call!(Control, "control" -> (), by Admin);

/// One page of jobs in order of id. An empty page is the last.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListJobs {
    pub finished_too: bool,
    pub after: Option<JobId>,
}

call!(ListJobs, "jobs" -> Vec<view::Job>, by Admin);

#[derive(Debug, Serialize, Deserialize)]
pub struct ShowJob {
    pub id: JobId,
    /// If set, the server waits a while for the job to reach this state before it answers.
    pub awaiting: Option<State>,
}

call!(ShowJob, "job" -> view::JobDetail, by Admin);

/// What a job was last granted, in one of Fluxion's formats.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShowGrant(pub JobId, pub Format);

call!(ShowGrant, "grant" -> String, by Admin);

#[derive(Debug, Serialize, Deserialize)]
pub struct Draw(pub Drawing);

call!(Draw, "draw" -> String, by Admin);

#[derive(Debug, Serialize, Deserialize)]
pub struct ListResources;

call!(ListResources, "resources" -> view::Resources, by Admin);

#[derive(Debug, Serialize, Deserialize)]
pub struct ListNodes;

call!(ListNodes, "nodes" -> Vec<view::Node>, by Admin);

#[derive(Debug, Serialize, Deserialize)]
pub struct ListQuarantine;

call!(ListQuarantine, "quarantine" -> Vec<view::Quarantined>, by Admin);

#[derive(Debug, Serialize, Deserialize)]
pub struct Audit;

call!(Audit, "audit" -> view::Audit, by Admin);

/// A starting agent asks the leader for a log index that all its past orders precede.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub node: String,
}

call!(Hello, "hello" -> u64, by Agent(node) if call => *node == call.node);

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
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Watched {
    pub orders: Option<Orders>,
    /// The `hold` to ask for next. A larger cluster sends heartbeats less often.
    pub hold: Duration,
}

call!(Watch, "watch" -> Watched, by Agent(node) if call => *node == call.node);

/// An agent's news, to any server. The reply means that it is committed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Tell {
    pub node: String,
    pub report: Report,
}

call!(Tell, "tell" -> (), by Agent(node) if call => *node == call.node);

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

call!(ReadOutput, "output" -> serde_bytes::ByteBuf, by Admin);

#[derive(Debug, Serialize, Deserialize)]
pub struct Inspect;

call!(Inspect, "inspect" -> Inspection, by Server(_));
