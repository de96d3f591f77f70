//! What the ledger knows about each job, node and SSD share. Snapshots store these types.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::awaits::Awaits;
use super::imposed::Imposed;
use super::pending_grants::PendingGrant;
use super::{Array, CutOff};
use crate::agent::{Identity, Stage};
use crate::graph::{Amounts, Graph, ResourceUnits, VertexId};
use crate::job::{
    Attempt, Cause, Element, JobId, Outcome, Ranks, ResourceUse, Signal, SignalTarget, Spec, State, Uid,
};
use crate::time::{Interval, Timestamp};
use crate::version::Since;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub user: Uid,
    /// A snapshot stores it apart, once for all the jobs that share it.
    #[serde(skip)]
    pub spec: Arc<Spec>,
    pub(super) environment: EnvironmentId,
    pub state: State,
    pub outcome: Option<Outcome>,
    /// The highest among its tasks, with 128 + N for signal N.
    pub exit_code: Option<i32>,
    pub used: Option<ResourceUse>,
    pub reason: Option<String>,
    pub(super) attempt: u32,
    pub(super) again: RequeuePolicy,
    /// How many of its attempts have lost a node.
    pub(super) losses: u8,
    /// The dependencies that are still open, and a begin time that has not come.
    pub(super) awaits: Awaits,
    pub begin: Option<Timestamp>,
    /// Set on an array's own record, whose state is that of its unborn elements.
    pub array: Option<Box<Array>>,
    pub element: Option<Element>,
    pub(super) pending_grant: Option<Box<PendingGrant>>,
    /// The nodes of its latest attempt, released ones too.
    pub nodes: Vec<VertexId>,
    /// All that its latest attempt was granted.
    pub granted: Vec<ResourceUnits>,
    pub submitted: Timestamp,
    pub started: Option<Timestamp>,
    pub ended: Option<Timestamp>,
    pub events: Vec<(Timestamp, String)>,
    pub(super) active: Option<Box<ActiveAttempt>>,
    #[serde(with = "Since::<2>")]
    pub(super) cause: Option<Cause>,
    #[serde(with = "Since::<2>")]
    pub(super) imposed: Imposed,
    #[serde(with = "Since::<2>")]
    pub(super) cut_offs: Vec<CutOff>,
    /// How many slots its latest attempt was granted.
    #[serde(with = "Since::<2>")]
    pub slots: u32,
}

/// Whether a job runs again once this attempt has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum RequeuePolicy {
    /// If it asked to, and was preempted or lost a node.
    AsAsked,
    Once,
    Never,
}

pub(super) type EnvironmentId = u64;

/// What a running or completing job still holds, less its SSD shares.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ActiveAttempt {
    pub(super) interval: Interval,
    /// The nodes that are not released yet.
    pub(super) nodes: BTreeMap<VertexId, NodeAllocation>,
    /// What belongs to no node.
    pub(super) brokerless: Vec<ResourceUnits>,
    /// Whether every node has prepared, so that tasks may start.
    pub(super) launched: bool,
    /// All that it was granted, which counts against its limits until it has finished.
    pub(super) size: Amounts,
    /// When it began to complete, and how long its tasks have after SIGTERM if not the agent's usual time.
    pub(super) stopped: Option<Timestamp>,
    pub(super) grace: Option<Duration>,
    pub(super) signals: Vec<(Signal, SignalTarget)>,
    pub(super) tasks: u32,
    /// Derived. Every node's orders have it, and making it for each would take the square of their number.
    #[serde(skip)]
    pub(super) nodelist: String,
    /// How long its lease lasts, if it has one.
    #[serde(with = "Since::<2>")]
    pub(super) lease: Option<Duration>,
    /// Whether the tasks of some node have ended while others run on.
    #[serde(with = "Since::<2>")]
    pub(super) has_ended_node: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct NodeAllocation {
    pub(super) stage: Stage,
    pub(super) resources: Vec<ResourceUnits>,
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
    pub(super) teardowns: BTreeSet<Attempt>,
    /// Its foreign use in all, and what is booked for as much of that as there is room for.
    pub foreign: Amounts,
    pub(super) taken: Vec<ResourceUnits>,
    /// The one agent that gets its orders.
    #[serde(with = "Since::<2>")]
    pub agent: Option<Identity>,
    /// Whether it is silent but not yet lost. It then gets no new work.
    #[serde(with = "Since::<2>")]
    pub is_suspect: bool,
    /// Whether it is drained only because its agent found less than the inventory says.
    #[serde(with = "Since::<2>")]
    pub is_short: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SsdShareId {
    pub attempt: Attempt,
    pub rack: VertexId,
}

/// One attempt's directory on one rack's storage, and the SSD behind it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SsdShare {
    pub state: SsdShareState,
    pub resources: Vec<ResourceUnits>,
    pub(super) interval: Interval,
    /// The node that sets it up, and later the one that tears it down.
    pub(super) setup_node: Option<VertexId>,
    /// Lost nodes that may still be writing to it.
    pub(super) suspects: BTreeSet<VertexId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SsdShareState {
    InUse,
    TearingDown,
    /// It has left its job, and counts as unavailable for this reason.
    Quarantined(String),
    /// An admin freed the SSD. Only the directory may be left to remove.
    Freed,
}

impl Job {
    pub(super) fn new(
        id: JobId,
        user: Uid,
        spec: Arc<Spec>,
        environment: EnvironmentId,
        submitted: Timestamp,
    ) -> Self {
        Self {
            id,
            user,
            spec,
            environment,
            state: State::Pending,
            outcome: None,
            exit_code: None,
            used: None,
            reason: None,
            attempt: 1,
            again: RequeuePolicy::AsAsked,
            losses: 0,
            awaits: Awaits::default(),
            begin: None,
            array: None,
            element: None,
            pending_grant: None,
            nodes: Vec::new(),
            granted: Vec::new(),
            slots: 0,
            submitted,
            started: None,
            ended: None,
            events: Vec::new(),
            active: None,
            cause: None,
            imposed: Imposed::default(),
            cut_offs: Vec::new(),
        }
    }

    pub fn attempt(&self) -> Attempt {
        Attempt { job: self.id, number: self.attempt }
    }

    /// Why it failed, if not by its own exit code.
    pub fn cause(&self) -> Option<Cause> {
        self.cause.or_else(|| Cause::in_first_version(self.outcome, self.reason.as_deref()))
    }

    /// The nodes that are kept for it while its victims stop, those victims, and when they were told to.
    pub fn claimed(&self, graph: &Graph) -> Option<(Vec<VertexId>, Vec<JobId>, Timestamp)> {
        let PendingGrant { grant, victims, interval, .. } = self.pending_grant.as_deref()?;
        Some((
            graph.nodes_of(grant.resources.iter().copied()),
            victims.iter().map(|victim| victim.job).collect(),
            interval.start?,
        ))
    }

    /// What counts against its limits.
    pub(super) fn counted(&self) -> Option<&Amounts> {
        self.active
            .as_ref()
            .map(|run| &run.size)
            .or(self.pending_grant.as_ref().map(|pending_grant| &pending_grant.size))
    }

    /// What its latest attempt was granted, or else what it is expected to need.
    pub fn size(&self, graph: &Graph) -> Amounts {
        match self.counted() {
            Some(size) => size.clone(),
            None if self.granted.is_empty() => self.spec.size.clone(),
            None => Amounts::of(graph, &self.granted),
        }
    }

    /// How many tasks it has room for on each of its nodes, while it runs.
    pub fn slots(&self) -> Vec<u32> {
        let members = self.active.iter().flat_map(|run| run.nodes.values());
        members.map(|member| member.ranks.iter().map(|ranks| ranks.count).sum()).collect()
    }

    /// The nodes that it has yet to release.
    pub fn held_nodes(&self) -> impl Iterator<Item = VertexId> {
        self.active.iter().flat_map(|run| run.nodes.keys().copied())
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

impl SsdShare {
    /// Whether its job still holds it.
    pub(super) fn is_the_jobs(&self) -> bool {
        matches!(self.state, SsdShareState::InUse | SsdShareState::TearingDown)
    }
}
