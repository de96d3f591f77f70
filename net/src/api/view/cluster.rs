//! Servers, events, API tokens and audits, as clients are shown them.

use berth_sched::job::{JobId, Outcome, State};
use berth_sched::version::Version;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{JobOutcome, JobState, Number};
use crate::ServerId;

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
