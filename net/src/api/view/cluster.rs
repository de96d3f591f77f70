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
    /// The event's position, such as `12.0`: its log index, and its number among the events at that index.
    /// Every server gives an event the same id.
    pub id: String,
    /// When it happened, in Unix seconds.
    pub time: Number,
    pub kind: EventKind,
    /// What happened, in words.
    pub event: String,
    /// The name of the node, queue or reservation that the event is about, or the key of the foreign use.
    pub name: Option<String>,
    /// The id of the job that the event is about.
    #[schema(value_type = Option<u64>)]
    pub job: Option<JobId>,
    /// A uid: for an event about a job, the job's owner; for any other event, the user who asked for the
    /// change, if any.
    pub user: Option<u32>,
    /// The job's state after the command that caused the event.
    #[schema(value_type = Option<JobState>)]
    pub state: Option<State>,
    /// The job's outcome after the command that caused the event, if it had one.
    #[schema(value_type = Option<JobOutcome>)]
    pub outcome: Option<Outcome>,
}

/// What an event is about. `foreign` is foreign use of a node, and `cluster` is the cluster as a whole.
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

/// An API token, without its secret text. Times are in Unix seconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Token {
    pub id: u64,
    pub name: String,
    /// The uid of the user that the token acts as.
    pub user: u32,
    /// Whether the token has an admin's rights.
    pub admin: bool,
    pub created: Number,
    /// When the token expires, or `None` if it never does.
    pub expires: Option<Number>,
}

/// The state of the cluster's servers, put together from each server's own answer.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Status {
    /// The id of the leader, or null if no server that answered is the leader.
    #[schema(value_type = Option<u64>)]
    pub leader: Option<ServerId>,
    /// The highest Raft term among the servers that answered.
    pub term: Option<u64>,
    pub servers: Vec<ServerStatus>,
    /// The cluster's format version, which decides the features and stored formats that it may use.
    #[schema(value_type = Option<u8>)]
    pub format_version: Option<Version>,
    /// Whether some server knows a later format version, which `berth cluster upgrade` has yet to bring in.
    pub upgrade_pending: bool,
    /// A hostlist of the nodes whose agents do not know the leader's newest format version.
    pub outdated_nodes: Option<String>,
}

impl Status {
    /// The ids of the servers that answered, and whose releases do not know `version`.
    pub fn servers_before(&self, version: Version) -> Vec<ServerId> {
        let is_older =
            |server: &&ServerStatus| server.newest_format_version.is_some_and(|newest| newest < version);
        self.servers.iter().filter(is_older).map(|server| server.id).collect()
    }
}

/// The state of one server. What only the server itself could say is null if it is unreachable.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct ServerStatus {
    #[schema(value_type = u64)]
    pub id: ServerId,
    pub role: ServerRole,
    /// The names of the shards for which this server answers placement queries.
    pub shards: Vec<String>,
    /// The `HOST:PORT` at which members reach this server.
    pub address: String,
    /// The last log index that the server has applied.
    pub applied: Option<u64>,
    /// The server's release of berth, such as `0.2.0`.
    pub version: Option<String>,
    /// Why the server acknowledges no log entries, or why it could not be asked. It is null for a healthy
    /// server.
    pub trouble: Option<String>,
    /// The URL of the server's HTTP API, if it serves one.
    pub url: Option<String>,
    /// The newest format version that the server's release knows.
    #[schema(value_type = Option<u8>)]
    pub newest_format_version: Option<Version>,
}

/// A server's role in Raft. A `follower` votes, a `learner` receives the log but has no vote yet, and an
/// `unreachable` server did not answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ServerRole {
    Leader,
    Follower,
    Learner,
    Unreachable,
}

/// The result of comparing the servers, shards and agents with the leader's ledger.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Audit {
    /// One line for each difference that was found.
    pub mismatches: Vec<String>,
    /// How many servers were compared.
    pub servers: usize,
    /// How many shards were compared.
    pub shards: usize,
    /// How many agents were compared.
    pub agents: usize,
    /// One line for each server or agent that could not be asked, with the reason.
    pub skipped: Vec<String>,
}
