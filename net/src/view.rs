//! What clients are shown. These are also the JSON that `--json` prints, so keys are never removed.

use std::collections::BTreeMap;

use berth_sched::job::{JobId, Outcome, State};
use serde::{Deserialize, Serialize, Serializer};

use crate::ServerId;

/// A number that JSON shows without a fraction when it has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub struct Number(pub f64);

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() && self.0.fract() == 0.0 {
            true => serializer.serialize_u64(self.0 as u64),
            false => serializer.serialize_f64(self.0),
        }
    }
}

/// Times are in Unix seconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub name: String,
    pub user: u32,
    pub state: State,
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
    /// What it holds now, by type; memory and SSD in GiB.
    pub resources: BTreeMap<String, Number>,
    /// The nodes that it has yet to release.
    pub held_nodes: Vec<String>,
    pub command: Vec<String>,
    pub cwd: String,
    /// The file that `--output` named.
    pub output: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobDetail {
    pub job: Job,
    pub events: Vec<JobEvent>,
    /// For each of its nodes, where the agent listens; `None` while the node is down.
    pub agents: Vec<Option<String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobEvent {
    pub time: Number,
    pub event: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    pub totals: BTreeMap<String, Pool>,
    pub racks: Vec<Rack>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rack {
    pub name: String,
    pub totals: BTreeMap<String, Pool>,
}

/// `total` is the sum of the other amounts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    pub total: Number,
    pub free: Number,
    pub allocated: Number,
    pub foreign: Number,
    pub unavailable: Number,
    pub unit: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub rack: Option<String>,
    pub state: NodeState,
    pub drained: bool,
    pub reason: Option<String>,
    pub jobs: Vec<JobId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

#[derive(Clone, Debug, Serialize)]
pub struct Status {
    pub leader: Option<ServerId>,
    pub term: Option<u64>,
    pub servers: Vec<ServerStatus>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ServerStatus {
    pub id: ServerId,
    pub role: ServerRole,
    pub shards: Vec<String>,
    pub address: String,
    /// The last log index that it has applied.
    pub applied: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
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
