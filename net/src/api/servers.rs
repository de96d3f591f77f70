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

/// Asks any server about itself.
#[derive(Debug, Serialize, Deserialize)]
pub struct Probe {
    /// If set, the server waits up to [`Self::POLL_TIMEOUT`] to lead in a later term before it answers.
    pub await_term_after: Option<u64>,
}

impl Probe {
    pub const POLL_TIMEOUT: Duration = Duration::from_millis(500);
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ProbeReply {
    pub term: u64,
    /// Only with a quorum behind it.
    pub leads: bool,
    pub votes: bool,
    pub applied: u64,
    /// From the leader, when it is not asked to wait: the shards on each server.
    pub shards: BTreeMap<ServerId, Vec<String>>,
    /// The group, as far as it knows.
    pub servers: Vec<ServerAddress>,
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

call!(Probe, "probe" -> ProbeReply, by _);

#[derive(Debug, Serialize, Deserialize)]
pub struct Audit;

call!(Audit, "audit" -> view::Audit, by Admin);

/// Asks any server for its own counts, which may lag. It is cheap enough to ask often.
#[derive(Debug, Serialize, Deserialize)]
pub struct CountJobs;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct JobCounts {
    /// Ids given out, and records of jobs that have not finished, and of those that hold resources.
    pub submitted: u64,
    pub active: u64,
    pub holding: u64,
    /// It differs after any change to the set of nodes.
    pub machine: (u64, u64),
}

call!(CountJobs, "census" -> JobCounts, by Admin | Simulator | User(_));

/// Asks any server what its process has used.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShowProcessStats;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ProcessStats {
    /// Resident, in bytes.
    pub memory: u64,
    pub peak_memory: u64,
    pub cpu: Duration,
}

call!(ShowProcessStats, "cost" -> ProcessStats, by Admin | User(_));
