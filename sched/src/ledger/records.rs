//! The ledger's records of jobs, nodes and SSD shares. Snapshots store these types, so a new field needs a
//! marker from [`crate::version`]. A job's field has its marker in `stored_job.rs`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::admin_overrides::AdminOverrides;
use super::dependencies::DependencyRules;
use super::job_details::OptionalDetails;
use super::open_dependencies::OpenDependencies;
use super::pending_grants::PendingGrant;
use super::restarts::Restart;
use super::stored_job::StoredJob;
use super::timeline::{AttemptTimes, Timeline};
use super::{Array, CutOff, Fault, Reboot};
use crate::agent::{Identity, Stage};
use crate::graph::{Amounts, Graph, ResourceUnits, VertexId};
use crate::job::Repeats;
use crate::job::step::{MAX_STEP_RECORDS, StepRecord};
use crate::job::{
    Attempt, Cause, Element, JobId, Outcome, Ranks, ResourceUse, Signal, SignalTarget, Spec, State, Uid,
};
use crate::time::{Interval, Timestamp};
use crate::version::{NewIn, Since};

/// The record of a job, of a job array, or of one element of an array. It dereferences to its [`Details`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredJob", into = "StoredJob")]
pub struct Job {
    pub id: JobId,
    pub user: Uid,
    /// What was submitted. A snapshot stores the spec in a separate record, once for all jobs that have it.
    pub spec: Arc<Spec>,
    pub(super) environment: EnvironmentId,
    pub state: State,
    /// The number of the current attempt, from 1.
    pub(super) attempt: u32,
    pub submitted: Timestamp,
    /// Set from the grant until the last of the attempt's resources is released.
    pub(super) active: Option<Box<ActiveAttempt>>,
    pub(super) details: OptionalDetails,
}

/// The fields of a job's record that a plain pending job leaves at their defaults. Such jobs may number
/// millions, so these fields take no memory until one of them is changed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Details {
    /// How the job ended. It is set when the job becomes completing.
    pub outcome: Option<Outcome>,
    /// The highest exit code among the job's tasks. A task that was killed by signal N counts as 128 + N.
    pub exit_code: Option<i32>,
    pub used: Option<ResourceUse>,
    /// An explanation of the outcome, for people.
    pub reason: Option<String>,
    pub(super) requeue_policy: RequeuePolicy,
    /// How many of the job's attempts have ended with the loss of a node. From format version 2, an attempt that does
    /// not die young starts the count again.
    pub(super) losses: u8,
    /// The dependencies that have not been met yet.
    pub(super) dependencies: OpenDependencies,
    /// The time before which the job may not start. It is cleared once that time has come.
    pub begin: Option<Timestamp>,
    /// Set if this is the record of an array. `state` is then the state of the elements that have no record
    /// yet.
    pub array: Option<Box<Array>>,
    /// Set if this job is an element of an array.
    pub element: Option<Element>,
    /// Set while the job waits for the victims of its preemption to leave.
    pub(super) pending_grant: Option<Box<PendingGrant>>,
    /// The nodes of the latest attempt in the order of their ranks, including nodes that have been released.
    pub nodes: Vec<VertexId>,
    /// All resources that the latest attempt was granted, including those that have been released.
    pub granted: Vec<ResourceUnits>,
    pub started: Option<Timestamp>,
    pub ended: Option<Timestamp>,
    /// The job's history for people, oldest first. Only the first 100 events are kept.
    pub events: Vec<(Timestamp, String)>,
    /// The cause of failure that a node reported. Read it through [`Job::cause`], which also covers format
    /// version 1.
    pub(super) cause: Option<Cause>,
    pub(super) admin_overrides: AdminOverrides,
    /// The attempts of this job that may still be running on lost nodes.
    pub(super) cut_offs: Vec<CutOff>,
    /// How many task slots the latest attempt was granted. It is zero in format version 1.
    pub slots: u32,
    /// The user who canceled the job, if one did.
    pub canceled_by: Option<Uid>,
    pub(super) dependency_rules: DependencyRules,
    /// The finished steps of the latest attempt, in order of number.
    pub steps: Vec<StepRecord>,
    pub(super) timeline: Option<Box<Timeline>>,
}

/// Whether a job is requeued once its current attempt has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum RequeuePolicy {
    /// Requeue only if the spec asks for it, and the attempt was preempted or lost a node.
    #[default]
    AsAsked,
    /// Requeue whatever the outcome, because someone asked for it or a node could not launch the job.
    Once,
    /// Do not requeue, because the job was canceled.
    Never,
}

/// The key of a stored environment. It is the id of the job that first brought the environment.
pub(super) type EnvironmentId = u64;

/// The state of a running or completing attempt, with the resources that it still has. Its SSD shares have
/// separate records.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ActiveAttempt {
    /// The period for which the attempt's resources are booked.
    pub(super) interval: Interval,
    /// The nodes that have not been released yet.
    pub(super) nodes: BTreeMap<VertexId, NodeAllocation>,
    /// The granted resources that belong to no node, such as licences. They are released last.
    pub(super) outside_nodes: Vec<ResourceUnits>,
    /// Whether every node has prepared, so that the tasks may start.
    pub(super) launched: bool,
    /// The amounts of everything granted. They count toward limits in full until the attempt has finished.
    pub(super) size: Amounts,
    /// When the job became completing, or `None` while it is running.
    pub(super) stopped: Option<Timestamp>,
    /// The time from SIGTERM to SIGKILL, or `None` for the agent's default.
    pub(super) grace: Option<Duration>,
    /// Every signal that has been sent to the attempt, in order.
    pub(super) signals: Vec<(Signal, SignalTarget)>,
    /// The number of tasks on all nodes together.
    pub(super) tasks: u32,
    /// The attempt's nodes as a hostlist. It is cached because every node's orders contain it, and building
    /// it for each node would take quadratic time.
    #[serde(skip)]
    pub(super) nodelist: String,
    /// How long the attempt's lease lasts after each renewal, or `None` if it needs no lease.
    #[serde(with = "Since::<2>")]
    pub(super) lease: Option<Duration>,
    /// Whether the tasks on some node have ended while tasks on other nodes are still running.
    #[serde(with = "Since::<2>")]
    pub(super) has_ended_node: bool,
    /// The tasks and the cores that the attempt was granted on each node. They are empty in format version 1.
    #[serde(with = "Since::<2>")]
    pub(super) tasks_per_node: Repeats,
    #[serde(with = "Since::<2>")]
    pub(super) cores_per_node: Repeats,
    /// The resources on each node that the job holds without tasks.
    #[serde(with = "Since::<2>")]
    pub(super) spares: BTreeMap<VertexId, Vec<ResourceUnits>>,
    #[serde(with = "Since::<2>")]
    pub(super) restart: Option<Box<Restart>>,
    /// The number of nodes that the job waits to grow to.
    #[serde(with = "Since::<2>")]
    pub(super) target_nodes: Option<u32>,
    #[serde(with = "Since::<2>")]
    pub(super) times: AttemptTimes,
}

/// One node's part of an active attempt.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct NodeAllocation {
    /// The furthest stage that the node's agent has reported.
    pub(super) stage: Stage,
    pub(super) resources: Vec<ResourceUnits>,
    pub(super) ranks: Vec<Ranks>,
    /// Whether the node's tasks have been silent for the time of the job's watchdog.
    #[serde(with = "Since::<2>")]
    pub(super) is_silent: bool,
}

/// The record of a compute node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    /// The address of the node's agent. It is `None` while the node is down, which it is until its agent
    /// first joins.
    pub address: Option<String>,
    /// The log index at which the node was last declared lost.
    pub lost_at: Option<u64>,
    /// The reason for which the node is drained, or `None` if it is not drained.
    pub drained: Option<String>,
    /// The log index at which the node's orders last changed.
    pub(super) version: u64,
    /// The attempts that have not yet released this node.
    pub(super) attempts: BTreeSet<Attempt>,
    /// The attempts whose SSD share in this rack the node is to tear down.
    pub(super) teardowns: BTreeSet<Attempt>,
    /// The total foreign use of the node, whether or not there is room for it.
    pub foreign: Amounts,
    /// The resources that are booked for foreign use: as much of `foreign` as the node's jobs leave room for.
    pub(super) foreign_booked: Vec<ResourceUnits>,
    /// The one agent that may fetch the node's orders, or `None` if no agent has been admitted.
    #[serde(with = "Since::<2>")]
    pub agent: Option<Identity>,
    /// Whether the node is silent but not yet lost. It keeps its jobs, but gets no new ones.
    #[serde(with = "Since::<2>")]
    pub is_suspect: bool,
    /// Whether the node is drained only because its agent found less hardware than the inventory lists.
    #[serde(with = "Since::<2>")]
    pub is_short: bool,
    /// Whether the node is drained only until it passes a health check.
    #[serde(with = "Since::<2>")]
    pub awaits_health: bool,
    #[serde(with = "Since::<2>")]
    pub reboot: Option<Reboot>,
    /// The jobs that hold the node as a spare.
    #[serde(with = "Since::<2>")]
    pub spare_for: BTreeSet<JobId>,
    /// The node's latest faults, oldest first.
    #[serde(with = "Since::<2>")]
    pub faults: Vec<Fault>,
    /// When the node came back from its last fault, or zero if it has had none.
    #[serde(with = "Since::<2>")]
    pub healthy_since: Timestamp,
}

/// Identifies an SSD share by the attempt that made it. A job uses at most one in each rack, and keeps it when it
/// restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SsdShareId {
    pub attempt: Attempt,
    pub rack: VertexId,
}

/// One attempt's directory on one rack's storage, and the SSD capacity that is booked for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SsdShare {
    pub state: SsdShareState,
    pub resources: Vec<ResourceUnits>,
    /// The period for which `resources` are booked.
    pub(super) interval: Interval,
    /// The node that sets up the directory, and later the node that tears it down. `None` if the teardown is
    /// due and no node is available for it.
    pub(super) setup_node: Option<VertexId>,
    /// Lost nodes that may still be writing to the directory.
    pub(super) suspects: BTreeSet<VertexId>,
    /// Whether tasks have been told to start with the share, so that it is set up and may hold their data.
    #[serde(with = "Since::<2>")]
    pub(super) is_ready: bool,
    /// Whether the share was ready when its job's current attempt began.
    #[serde(with = "Since::<2>")]
    pub(super) is_kept: bool,
    /// Whether its job has had another share at the same time, with which it is merged when it is staged out.
    #[serde(with = "Since::<2>")]
    pub(super) is_merged: bool,
}

/// Where an SSD share is in its life. Its record is deleted once its directory has been removed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SsdShareState {
    InUse,
    /// The job has released all of its nodes, and waits for an agent to remove the directory.
    TearingDown,
    /// The share could not be torn down safely, for this reason. Its job no longer waits for it, and its SSD
    /// capacity counts as unavailable.
    Quarantined(String),
    /// An admin has freed the SSD capacity from quarantine. Only the directory may be left to remove.
    Freed,
    /// The job is done with the share, and waits for an agent to copy it to the directory of `--stage-out`.
    StagingOut(#[serde(with = "NewIn::<2>")] ()),
    /// The share is the space of a volume.
    Volume(#[serde(with = "NewIn::<2>")] ()),
    /// The share was a volume, and waits for an agent to remove the directory.
    RemovedVolume(#[serde(with = "NewIn::<2>")] ()),
}

impl Job {
    /// Makes the record of a pending job on its first attempt.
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
            attempt: 1,
            submitted,
            active: None,
            details: OptionalDetails::default(),
        }
    }

    /// The job's current attempt, which may not have started yet.
    pub fn attempt(&self) -> Attempt {
        Attempt { job: self.id, number: self.attempt }
    }

    /// Why the job failed, or `None` if it did not fail or only a task's exit code made it fail.
    pub fn cause(&self) -> Option<Cause> {
        self.cause.or_else(|| Cause::in_first_version(self.outcome, self.reason.as_deref()))
    }

    /// Describes the job's preemption while it waits for its victims to leave: the nodes that are reserved
    /// for it, the victims, and when they were told to stop. `None` if the job is not preempting.
    pub fn preemption(&self, graph: &Graph) -> Option<(Vec<VertexId>, Vec<JobId>, Timestamp)> {
        let PendingGrant { grant, victims, interval, .. } = self.pending_grant.as_deref()?;
        let nodes = graph.nodes_of(grant.resources.iter().copied());
        let victims = victims.iter().map(|victim| victim.job).collect();
        Some((nodes, victims, interval.start?))
    }

    /// The amounts that the job counts toward limits, or `None` if it has neither resources nor a pending
    /// grant.
    pub(super) fn size_for_limits(&self) -> Option<&Amounts> {
        match (&self.active, &self.pending_grant) {
            (Some(active), _) => Some(&active.size),
            (None, Some(pending_grant)) => Some(&pending_grant.size),
            (None, None) => None,
        }
    }

    /// The amounts that the latest attempt was granted or, before any grant, the estimate in the spec.
    pub fn size(&self, graph: &Graph) -> Amounts {
        match self.size_for_limits() {
            Some(size) => size.clone(),
            None if self.granted.is_empty() => self.spec.size.clone(),
            None => Amounts::of(graph, &self.granted),
        }
    }

    /// The number of task ranks on each node that the job has not yet released.
    pub fn slots(&self) -> Vec<u32> {
        self.allocations().map(|(_, allocation)| allocation.tasks()).collect()
    }

    /// What the job has on each node that it has not yet released, in the order of their ranks.
    pub(super) fn allocations(&self) -> impl Iterator<Item = (VertexId, &NodeAllocation)> {
        self.nodes.iter().filter_map(|&node| Some((node, self.active.as_ref()?.nodes.get(&node)?)))
    }

    /// How many tasks the latest attempt has or, before any grant, how many the job's flags lead to. `None` if
    /// that is not known.
    pub fn task_count(&self, graph: &Graph) -> Option<u32> {
        if let Some(active) = &self.active {
            return Some(active.tasks).filter(|_| !self.spec.is_external());
        }
        let flags = self.spec.flags.as_ref()?;
        if self.slots > 0 {
            return flags.tasks.or(Some(self.slots));
        }
        let amount = |name| graph.type_named(name).map_or(0, |kind| self.spec.size.get(kind));
        let flags = flags.resolved().ok()?;
        let nodes = amount("node").saturating_sub(flags.spares.into());
        let on_nodes = || nodes * flags.on_node(1, amount("gpu") / amount("node").max(1)).tasks;
        flags.tasks.or_else(|| on_nodes().try_into().ok())
    }

    /// Stores the records of finished steps. A report may repeat a record.
    pub(super) fn record_steps(&mut self, steps: &[StepRecord]) {
        for step in steps.iter().filter(|step| step.number < MAX_STEP_RECORDS) {
            if let Err(position) = self.steps.binary_search_by_key(&step.number, |known| known.number) {
                self.steps.insert(position, step.clone());
            }
        }
    }

    /// The nodes that the job has been granted and has not yet released.
    pub fn allocated_nodes(&self) -> impl Iterator<Item = VertexId> {
        self.active.iter().flat_map(|active| active.nodes.keys().copied())
    }
}

impl NodeAllocation {
    pub(super) fn tasks(&self) -> u32 {
        self.ranks.iter().map(|ranks| ranks.count).sum()
    }

    pub(super) fn cores(&self, graph: &Graph) -> u32 {
        let cores = |kind| Amounts::of(graph, &self.resources).get(kind) / graph.base_units_per_unit(kind);
        graph.type_named("core").map_or(0, cores) as u32
    }
}

impl Node {
    pub fn is_up(&self) -> bool {
        self.address.is_some()
    }

    pub fn attempts(&self) -> &BTreeSet<Attempt> {
        &self.attempts
    }

    /// The log index at which the node's orders last changed.
    pub fn version(&self) -> u64 {
        self.version
    }
}

impl SsdShare {
    pub(super) fn new(state: SsdShareState, resources: Vec<ResourceUnits>, interval: Interval) -> Self {
        Self {
            state,
            resources,
            interval,
            setup_node: None,
            suspects: BTreeSet::new(),
            is_ready: false,
            is_kept: false,
            is_merged: false,
        }
    }

    /// Whether the SSD share still counts as its job's, which it does until it is quarantined or becomes a volume.
    pub(super) fn belongs_to_job(&self) -> bool {
        matches!(
            self.state,
            SsdShareState::InUse | SsdShareState::StagingOut(()) | SsdShareState::TearingDown
        )
    }

    /// Whether a job or a volume still uses the share, so that no agent has orders about it.
    pub(super) fn is_used(&self) -> bool {
        matches!(self.state, SsdShareState::InUse | SsdShareState::Volume(()))
    }
}
