//! What the ledger knows about each job, node and SSD share. Snapshots store these types.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::agent::Stage;
use crate::graph::{Hold, VertexId};
use crate::job::{Attempt, JobId, Outcome, Ranks, Spec, State, Uid};
use crate::time::{Term, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub user: Uid,
    pub spec: Arc<Spec>,
    pub(super) environment: EnvironmentId,
    pub state: State,
    pub outcome: Option<Outcome>,
    /// The highest among its tasks, with 128 + N for signal N.
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
    pub(super) attempt: u32,
    /// Cleared by a cancel, which must also stop a requeue.
    pub(super) may_requeue: bool,
    /// The nodes of its latest attempt, released ones too.
    pub nodes: Vec<VertexId>,
    /// All that its latest attempt was granted.
    pub(super) granted: Vec<Hold>,
    pub submitted: Timestamp,
    pub started: Option<Timestamp>,
    pub ended: Option<Timestamp>,
    pub events: Vec<(Timestamp, String)>,
    pub(super) run: Option<Box<Run>>,
}

pub(super) type EnvironmentId = u64;

/// What a running or completing job still holds, less its SSD shares.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Run {
    pub(super) term: Term,
    /// The nodes that are not released yet.
    pub(super) members: BTreeMap<VertexId, Member>,
    /// What belongs to no node.
    pub(super) brokerless: Vec<Hold>,
    /// Whether every node has prepared, so that tasks may start.
    pub(super) launched: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Member {
    pub(super) stage: Stage,
    pub(super) holds: Vec<Hold>,
    pub(super) ranks: Vec<Ranks>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    /// Where its agent listens. `None` while it is down, as it is until the agent first reports.
    pub address: Option<String>,
    /// The log index at which it was last declared lost.
    pub lost_at: Option<u64>,
    pub drained: Option<String>,
    /// The log index at which its orders last changed.
    pub(super) version: u64,
    pub(super) attempts: BTreeSet<Attempt>,
    /// The shares that it is to tear down.
    pub(super) chores: BTreeSet<Attempt>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ShareId {
    pub attempt: Attempt,
    pub rack: VertexId,
}

/// One attempt's directory on one rack's storage, and the SSD behind it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub state: ShareState,
    pub holds: Vec<Hold>,
    pub(super) term: Term,
    /// The node that sets it up, and later the one that tears it down.
    pub(super) keeper: Option<VertexId>,
    /// Lost nodes that may still be writing to it.
    pub(super) suspects: BTreeSet<VertexId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ShareState {
    InUse,
    TearingDown,
    /// It has left its job, and counts as unavailable for this reason.
    Quarantined(String),
    /// An admin freed the SSD. Only the directory may be left to remove.
    Freed,
}

impl Job {
    pub fn attempt(&self) -> Attempt {
        Attempt { job: self.id, number: self.attempt }
    }

    /// The nodes that it has yet to release.
    pub fn held_nodes(&self) -> impl Iterator<Item = VertexId> {
        self.run.iter().flat_map(|run| run.members.keys().copied())
    }
}

impl Node {
    pub fn is_up(&self) -> bool {
        self.address.is_some()
    }

    pub fn attempts(&self) -> &BTreeSet<Attempt> {
        &self.attempts
    }

    pub fn version(&self) -> u64 {
        self.version
    }
}

impl Share {
    /// Whether its job still holds it.
    pub(super) fn is_the_jobs(&self) -> bool {
        matches!(self.state, ShareState::InUse | ShareState::TearingDown)
    }
}
