//! The calls that ask one server about itself, and the audit that compares them all.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_sched::time::Timestamp;
use berth_sched::version::{ShownSince, Version};
use serde::{Deserialize, Serialize};

use super::view;
use crate::Role::{Admin, Simulator, User};
use crate::config::ServerAddress;
use crate::{ServerId, call};

/// Asks any server about its own state. Clients find the leader with this call, and `berth status` shows the
/// replies.
#[derive(Debug, Serialize, Deserialize)]
pub struct Probe {
    /// If set, the server delays its reply until it leads in a term after this one, for at most
    /// [`Self::POLL_TIMEOUT`]. A client thus learns of an election's result at once.
    pub await_term_after: Option<u64>,
}

impl Probe {
    /// The longest that a server delays its reply to a probe.
    pub const POLL_TIMEOUT: Duration = Duration::from_millis(500);
}

/// One server's description of itself.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ProbeReply {
    /// The server's current Raft term.
    pub term: u64,
    /// Whether the server is the leader, and a quorum has answered it lately.
    pub leads: bool,
    /// Whether the server is a voter, rather than a learner.
    pub votes: bool,
    /// The last log index that the server has applied.
    pub applied: u64,
    /// The names of the shards that each server hosts. Only the leader fills this in, and only for a probe
    /// that does not wait.
    pub shards: BTreeMap<ServerId, Vec<String>>,
    /// The cluster's servers, as far as this server knows.
    pub servers: Vec<ServerAddress>,
    /// The server's release of berth, such as `0.2.0`.
    pub version: String,
    /// What keeps the server from acknowledging log entries, such as a failed disk. `None` if it is healthy.
    pub trouble: Option<String>,
    /// The URL of the server's HTTP API, if it serves one.
    pub url: Option<String>,
    /// The current time by the server's clock.
    pub now: Timestamp,
    /// The cluster's format version, as far as this server knows.
    #[serde(with = "ShownSince::<2>")]
    pub format_version: Version,
    /// The newest format version that the server's release knows.
    #[serde(with = "ShownSince::<2>")]
    pub newest_format_version: Version,
    /// A hostlist of the nodes whose agents do not know the leader's newest format version. Only the leader
    /// fills this in, and only for a probe that does not wait.
    #[serde(with = "ShownSince::<2>")]
    pub outdated_nodes: Option<String>,
}

call!(Probe, "probe" -> ProbeReply, by _);

/// Asks the leader to compare every server's ledger, every shard and every agent with its own ledger.
#[derive(Debug, Serialize, Deserialize)]
pub struct Audit;

call!(Audit, "audit" -> view::Audit, by Admin);

/// Asks any server for the job counts in its own ledger, which may lag. The call is cheap enough to make
/// often.
#[derive(Debug, Serialize, Deserialize)]
pub struct CountJobs;

/// The reply to [`CountJobs`].
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct JobCounts {
    /// How many job ids have been given out.
    pub submitted: u64,
    /// How many job records have not finished.
    pub active: u64,
    /// How many of the active jobs have resources.
    pub allocated: u64,
    /// The numbers of vertices and of nodes in the resource graph. The pair changes whenever the set of nodes
    /// does.
    pub machine: (u64, u64),
}

call!(CountJobs, "census" -> JobCounts, by Admin | Simulator | User(_));

/// Asks any server how much memory and CPU time its process has used.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShowProcessStats;

/// The reply to [`ShowProcessStats`].
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ProcessStats {
    /// The current resident memory, in bytes.
    pub memory: u64,
    /// The largest resident memory so far, in bytes.
    pub peak_memory: u64,
    /// The CPU time since the process started.
    pub cpu: Duration,
}

call!(ShowProcessStats, "cost" -> ProcessStats, by Admin | User(_));
