//! The messages between the ledger and an agent: [`Orders`] go to the agent, and a [`Report`] comes back. The
//! Raft log stores reports, so a new field in one needs a marker from [`crate::version`].

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::lease::Witnesses;
use crate::job::Repeats;
use crate::job::dedup::HasSpec;
use crate::job::step::StepRecord;
use crate::job::{
    Abort, Attempt, Element, Environment, Gid, Outcome, Ranks, ResourceUse, Signal, SignalTarget, Spec,
    StartCause, Uid, dedup,
};
use crate::version::{NewIn, ShownSince, Since, Version};

/// Distinguishes an agent from other agents that use the same node name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// Identifies the agent's data directory, which has its records of attempts. Only one process at a time
    /// can use a data directory.
    pub disk: Uuid,
    /// Identifies the agent's host since that host last booted.
    pub boot: Uuid,
    /// Identifies the agent's process.
    pub process: Uuid,
    /// Whether no agent with this data directory has been admitted yet, in any format version.
    pub is_new: bool,
}

/// The whole desired state of a node, as of one log index.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Orders {
    /// The log index of the ledger that these orders were made from.
    pub index: u64,
    /// The agent's address as the ledger knows it, or `None` if the ledger counts the node as down.
    pub(crate) address: Option<String>,
    /// One order for each attempt on the node. The agent stops any attempt that is not listed.
    #[serde(with = "dedup")]
    pub(crate) attempts: Vec<Order>,
    /// Whether some launch details were left out to limit the size, so that the agent should ask again.
    pub partial: bool,
    /// The SSD shares that this node is to tear down.
    pub(crate) teardowns: Vec<Teardown>,
    /// The cluster's format version.
    #[serde(with = "ShownSince::<2>")]
    pub(crate) version: Version,
    #[serde(with = "ShownSince::<2>")]
    pub witnesses: Witnesses,
    /// Whether the node is idle, and an admin wants it rebooted.
    #[serde(with = "ShownSince::<2>")]
    pub must_reboot: bool,
}

/// What a node should do about one attempt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Order {
    pub(crate) attempt: Attempt,
    pub(crate) desired: DesiredState,
    pub(crate) controls: RuntimeControls,
    /// The time from SIGTERM to SIGKILL, or `None` for the agent's default.
    pub(crate) grace: Option<Duration>,
    /// The details for starting the attempt. `None` if the agent already has them, if the attempt is to stop,
    /// or if the orders are partial.
    pub(crate) launch: Option<Box<Launch>>,
    /// Why the attempt is to stop. Only one node gets the reason, and writes it in the job's output.
    #[serde(with = "ShownSince::<2>")]
    pub(crate) reason: Option<String>,
}

impl HasSpec for Order {
    fn has_spec(&self) -> bool {
        self.launch.is_some()
    }

    fn spec_and_environment(&mut self) -> Option<(&mut Arc<Spec>, &mut Arc<Environment>)> {
        self.launch.as_deref_mut().map(|launch| (&mut launch.spec, &mut launch.environment))
    }
}

/// The settings of an attempt that may change while it runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RuntimeControls {
    /// The time limit, or `None` for no limit.
    pub limit: Option<Duration>,
    /// Every signal that has been sent to the attempt so far. Because the list only grows, each signal is
    /// delivered once, however often the orders are repeated.
    pub signals: Vec<(Signal, SignalTarget)>,
    /// The address of the agent on the job's first node, where the job's MPI barriers meet. `None` for a job
    /// on one node, and while the first node is down.
    pub barrier_address: Option<String>,
    /// Whether all tasks on some node have ended, so that they will never reach another MPI barrier.
    #[serde(with = "ShownSince::<2>")]
    pub has_ended_node: bool,
    /// How much of the time limit the job used before it was restarted as this attempt.
    #[serde(with = "ShownSince::<2>")]
    pub elapsed: Duration,
}

/// How far a node should take an attempt. For a given attempt, it only ever moves to a later variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum DesiredState {
    /// Set up the SSD share and run the prolog, then wait for the job's other nodes.
    Prepare,
    /// Start the tasks, because every node has prepared.
    Run,
    /// Kill any tasks, and clean up.
    Stop,
}

/// Everything that one node needs to start its part of an attempt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    pub user: Uid,
    pub element: Option<Element>,
    pub spec: Arc<Spec>,
    pub environment: Arc<Environment>,
    /// All of the job's nodes, as a hostlist.
    pub nodelist: String,
    /// This node's position among the job's nodes, from 0.
    pub node_index: u32,
    /// The number of nodes in the whole job.
    pub nodes: u32,
    /// The number of tasks in the whole job.
    pub tasks: u32,
    /// Whether the node needs no further orders, because it is the only node of a job that is neither restarted
    /// nor staged. It then cleans up as soon as its tasks end.
    pub(crate) alone: bool,
    /// The ranks that run on this node.
    pub ranks: Vec<Ranks>,
    pub resources: NodeResources,
    /// The job's SSD share in this node's rack, if it has one.
    pub ssd: Option<Ssd>,
    /// How long the attempt's lease lasts after each renewal, or `None` if it needs no lease.
    #[serde(with = "Since::<2>")]
    pub lease: Option<Duration>,
    /// How many tasks each of the job's nodes has.
    #[serde(with = "ShownSince::<2>")]
    pub tasks_per_node: Repeats,
    /// The `SLURM_*` variables that describe the whole job, if it asked for them.
    #[serde(with = "ShownSince::<2>")]
    pub slurm_variables: Vec<(String, String)>,
    /// Why this attempt was started, with the reason in words.
    #[serde(with = "ShownSince::<2>")]
    pub cause: (StartCause, String),
    #[serde(with = "ShownSince::<2>")]
    pub volumes: Vec<JobVolume>,
}

/// A volume that a job uses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobVolume {
    pub name: String,
    /// The name of the volume's directory on the rack's storage.
    pub directory: Attempt,
    pub bytes: u64,
    pub owner: Uid,
    pub group: Option<Gid>,
}

/// The cores, GPUs and memory that an attempt is granted on one node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeResources {
    pub cores: Units,
    pub gpus: Units,
    /// The memory limit in bytes. Zero means no limit.
    pub memory: u64,
}

/// Which of a node's cores, or which of its GPUs, an attempt is granted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Units {
    /// The positions of the granted units, counting from 0.
    pub granted: Vec<u32>,
    /// How many such units the inventory gives the node. Every position is below this number.
    pub of: u32,
    /// The inventory's id of the unit at each position, granted or not.
    #[serde(with = "ShownSince::<2>")]
    pub ids: Vec<i64>,
}

impl Units {
    /// Renumbers the units so that each unit's position is its inventory id. Returns `None` if the ids are
    /// missing, negative, too large or not distinct.
    pub fn by_id(&self) -> Option<Self> {
        let ids: Vec<u32> = self.ids.iter().map(|&id| id.try_into().ok()).collect::<Option<_>>()?;
        let distinct = BTreeSet::from_iter(ids.iter().copied());
        if distinct.len() != ids.len() {
            return None;
        }
        let of = distinct.last()?.checked_add(1)?;
        let mut held: Vec<u32> = self
            .granted
            .iter()
            .map(|&position| ids.get(position as usize).copied())
            .collect::<Option<_>>()?;
        held.sort_unstable();
        Some(Self { granted: held, of, ids: Vec::new() })
    }
}

impl Progress {
    /// Whether the attempt has failed on this node. Tasks that were killed count too.
    pub fn has_failed(&self) -> bool {
        self.abort.as_ref().is_some_and(|abort| abort.outcome == Outcome::Failed)
            || self.exit_code.is_some_and(|code| code != 0)
    }

    /// Whether the attempt's processes on this node are gone.
    pub fn has_ended(&self) -> bool {
        self.stage >= Stage::Ended
    }
}

/// An attempt's SSD share in one rack, as a node of that rack sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ssd {
    /// The size of the whole share, which all of the job's nodes in the rack use together.
    pub bytes: u64,
    /// Whether this node is the one that sets up the SSD share.
    pub is_setup_node: bool,
    /// The attempt that made the share, which its directory is named after. `None` means this attempt.
    #[serde(with = "ShownSince::<2>")]
    pub made_by: Option<Attempt>,
    /// Whether an earlier attempt has run with this share, so that it must not be set up again.
    #[serde(with = "ShownSince::<2>")]
    pub is_kept: bool,
}

/// An order to remove an attempt's SSD share from the storage of the node's rack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Teardown {
    pub attempt: Attempt,
    /// The size of the SSD share.
    pub bytes: u64,
    /// The names of lost nodes that may still be writing to the SSD share.
    pub suspects: Vec<String>,
    /// If this is set, the share is only copied. The order to remove it follows once the ledger knows of the copy.
    #[serde(with = "Since::<2>")]
    pub stage_out: Option<StageOut>,
}

/// Where to copy an SSD share's contents, and as whom.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StageOut {
    pub directory: String,
    pub user: Uid,
    pub group: Option<u32>,
    pub umask: Option<u32>,
    /// Whether other racks' shares go to the same directory, so that no file there may be lost.
    pub is_merged: bool,
}

/// What an agent sends to the ledger. Each item is a current state and not a change, so repeating a report is
/// harmless.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub(crate) attempts: Vec<(Attempt, Progress)>,
    pub(crate) teardowns: Vec<(Attempt, TornDown)>,
    /// Set when the ledger counts the node as down, and the agent asks to be counted as up.
    pub(crate) join: Option<Join>,
}

/// How far an attempt has got on one node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub(crate) stage: Stage,
    /// The highest exit code of the node's tasks, once they have ended.
    pub(crate) exit_code: Option<i32>,
    pub(crate) used: Option<ResourceUse>,
    /// Set if this node wants the whole job to end.
    pub(crate) abort: Option<Abort>,
    /// An error that makes this node unfit for more work. The ledger drains the node with this reason.
    pub(crate) node_error: Option<String>,
    /// Whether `node_error` kept the tasks from starting and the job was not to blame. The job is then
    /// requeued.
    pub(crate) is_blameless: bool,
    /// The finished steps that the ledger has not acknowledged yet. Only the job's first node has any.
    #[serde(with = "Since::<2>")]
    pub(crate) steps: Vec<StepRecord>,
    /// Whether the tasks on this node have been silent for the time of the job's watchdog.
    #[serde(with = "Since::<2>")]
    pub(crate) is_silent: bool,
}

/// The stages that an attempt goes through on one node, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Stage {
    /// The node has not finished preparing the attempt.
    #[default]
    Assigned,
    /// The SSD share and the prolog are done. The tasks are waiting to start, or are running.
    Prepared,
    /// The attempt's processes are gone.
    Ended,
    /// Cleanup is over, so the ledger can release the node.
    Cleaned,
}

/// The result of tearing down an SSD share.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TornDown {
    /// The directory is removed. The ledger frees the SSD only if no lost node may still be writing to it.
    Removed,
    /// The directory is removed, and the site's teardown hook has cut off access, even for lost nodes.
    Revoked,
    Failed(String),
    /// The result of an order to stage out. The directory is still there.
    StagedOut(#[serde(with = "NewIn::<2>")] Result<(), String>),
}

/// An agent's request to have its node counted as up. It promises that the node runs nothing but the attempts
/// that the ledger listed at log index `seen`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Join {
    pub(crate) seen: u64,
    pub(crate) address: String,
    /// The error, if cleaning up an attempt that the ledger no longer lists has failed.
    pub(crate) node_error: Option<String>,
}

/// What really exists on an agent's node, which an audit compares with the ledger.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inspection {
    pub attempts: Vec<Attempt>,
    /// The attempts that have a directory on the rack's storage, or `None` if the node has no such storage.
    pub ssd_shares: Option<Vec<Attempt>>,
    /// The `process` field of the agent's [`Identity`].
    #[serde(with = "ShownSince::<2>")]
    pub process: Option<Uuid>,
}
