//! What passes between the ledger and an agent. Reports are stored in the log.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::lease::Witnesses;
use crate::job::dedup::HasSpec;
use crate::job::{
    Abort, Attempt, Element, Environment, Ranks, ResourceUse, Signal, SignalTarget, Spec, Uid, dedup,
};
use crate::version::{ShownSince, Since, Version};

/// Tells one agent from another that has the same node's name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// Its data directory, which has its records of attempts. One process at a time can use that.
    pub disk: Uuid,
    /// Its host, since that last booted.
    pub boot: Uuid,
    pub process: Uuid,
    /// Whether no agent with this data directory has been admitted yet, in any format version.
    pub is_new: bool,
}

/// Everything that a node should be doing, as of one log index.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Orders {
    pub index: u64,
    /// Where the ledger thinks the agent listens; `None` if it thinks the node is down.
    pub(crate) address: Option<String>,
    #[serde(with = "dedup")]
    pub(crate) attempts: Vec<Order>,
    /// Whether some launches were left for the agent to ask for next.
    pub partial: bool,
    pub(crate) teardowns: Vec<Teardown>,
    /// The cluster's.
    #[serde(with = "ShownSince::<2>")]
    pub(crate) version: Version,
    #[serde(with = "ShownSince::<2>")]
    pub witnesses: Witnesses,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Order {
    pub(crate) attempt: Attempt,
    pub(crate) desired: DesiredState,
    pub(crate) controls: RuntimeControls,
    /// From SIGTERM to SIGKILL, if not the agent's usual time.
    pub(crate) grace: Option<Duration>,
    pub(crate) launch: Option<Box<Launch>>,
    /// Why it is to stop, if this node is to write that in its log.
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

/// What may change while an attempt runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RuntimeControls {
    pub limit: Option<Duration>,
    /// All that it has been sent so far, so that each arrives once however often this does.
    pub signals: Vec<(Signal, SignalTarget)>,
    /// If it has several nodes, where the first one's agent listens. Their MPI barriers meet there.
    pub barrier_address: Option<String>,
    /// Whether some node's tasks have all ended, and so will come to no barrier.
    #[serde(with = "ShownSince::<2>")]
    pub has_ended_node: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum DesiredState {
    Prepare,
    Run,
    Stop,
}

/// One node's part of an attempt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    pub user: Uid,
    pub element: Option<Element>,
    pub spec: Arc<Spec>,
    pub environment: Arc<Environment>,
    pub nodelist: String,
    /// This node's position among the job's, and how many nodes and tasks it has in all.
    pub node_index: u32,
    pub nodes: u32,
    pub tasks: u32,
    /// With no other node to wait for, it cleans up as soon as its tasks end.
    pub(crate) alone: bool,
    pub ranks: Vec<Ranks>,
    pub resources: NodeResources,
    pub ssd: Option<Ssd>,
    /// How long its lease lasts, if it has one.
    #[serde(with = "Since::<2>")]
    pub lease: Option<Duration>,
}

/// What an attempt holds of one node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeResources {
    pub cores: Units,
    pub gpus: Units,
    /// In bytes. Zero is no limit.
    pub memory: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Units {
    /// Positions from 0, among as many as the inventory gives the node.
    pub held: Vec<u32>,
    pub of: u32,
    /// The inventory's id for each position.
    #[serde(with = "ShownSince::<2>")]
    pub ids: Vec<i64>,
}

impl Units {
    /// The same with each unit at the position of its id, unless the ids do not tell the units apart.
    pub fn by_id(&self) -> Option<Self> {
        let ids: Vec<u32> = self.ids.iter().map(|&id| id.try_into().ok()).collect::<Option<_>>()?;
        let distinct = BTreeSet::from_iter(ids.iter().copied());
        let of = distinct.last().filter(|_| distinct.len() == ids.len())?.checked_add(1)?;
        let mut held: Vec<u32> =
            self.held.iter().map(|&position| ids.get(position as usize).copied()).collect::<Option<_>>()?;
        held.sort_unstable();
        Some(Self { held, of, ids: Vec::new() })
    }
}

impl Progress {
    pub fn has_ended(&self) -> bool {
        self.stage >= Stage::Ended
    }
}

impl Launch {
    /// Roughly its size in a message.
    pub(crate) fn weight(&self) -> usize {
        let words =
            self.spec.tasks.iter().flat_map(|task| &task.command).chain([&self.spec.cwd, &self.nodelist]);
        let variables = self.environment.iter().map(|(name, value)| name.len() + value.len());
        words.map(String::len).chain(variables).map(|bytes| bytes + 2).sum::<usize>()
            + self.environment.script.len()
            + 1024
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ssd {
    /// The job's whole share in this rack.
    pub bytes: u64,
    /// Whether this is the node that sets it up.
    pub is_setup_node: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Teardown {
    pub attempt: Attempt,
    pub bytes: u64,
    /// Lost nodes that may still be writing to the share.
    pub suspects: Vec<String>,
}

/// An agent's news. Each item states where things stand, so repeating it is harmless.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub(crate) attempts: Vec<(Attempt, Progress)>,
    pub(crate) teardowns: Vec<(Attempt, TornDown)>,
    pub(crate) join: Option<Join>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub(crate) stage: Stage,
    pub(crate) exit_code: Option<i32>,
    pub(crate) used: Option<ResourceUse>,
    pub(crate) abort: Option<Abort>,
    /// Why this node should take no more work.
    pub(crate) node_error: Option<String>,
    /// Whether that fault kept the tasks from starting, through no doing of the job's.
    pub(crate) is_blameless: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Stage {
    #[default]
    Assigned,
    Prepared,
    /// Its processes are gone.
    Ended,
    Cleaned,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TornDown {
    Removed,
    /// Removed, and the site's hook has cut off even lost nodes.
    Revoked,
    Failed(String),
}

/// The agent runs nothing but what the ledger listed at index `seen`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Join {
    pub(crate) seen: u64,
    pub(crate) address: String,
    /// Why cleaning up after the rest failed, if it did.
    pub(crate) node_error: Option<String>,
}

/// What an agent really has, for an audit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inspection {
    pub attempts: Vec<Attempt>,
    /// The directories on its rack's storage; `None` if it has none.
    pub shares: Option<Vec<Attempt>>,
    /// From its [`Identity`].
    #[serde(with = "ShownSince::<2>")]
    pub process: Option<Uuid>,
}
