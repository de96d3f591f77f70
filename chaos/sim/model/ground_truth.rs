//! What is really on the nodes and the racks' storage, whatever any ledger or agent believes.

use std::collections::{BTreeMap, BTreeSet};

use berth_sched::agent::lease::{Lease, Witnesses};
use berth_sched::agent::{NodeResources, Progress, Started};
use berth_sched::graph::VertexId;
use berth_sched::job::Attempt;
use berth_sched::ledger::SsdShareId;
use tokio::sync::watch;

use super::leases::uptime;

#[derive(Default)]
pub(crate) struct GroundTruth {
    /// All that ever started.
    pub(crate) tasks: BTreeMap<(VertexId, Attempt), Task>,
    /// What agents keep on disk.
    pub(crate) records: BTreeMap<(VertexId, Attempt), Record>,
    pub(super) witnesses: BTreeMap<VertexId, Witnesses>,
    pub(crate) directories: BTreeSet<SsdShareId>,
    pub(super) tombstones: BTreeSet<SsdShareId>,
    pub(crate) mishaps: BTreeSet<(Attempt, Mishap)>,
}

/// An attempt's processes on one node.
pub(crate) struct Task {
    pub(crate) slice: NodeResources,
    pub(super) lease: watch::Sender<Option<Lease>>,
    /// Whether it has ever been free to run.
    pub(crate) has_run: bool,
    pub(super) stop: watch::Sender<bool>,
    pub(super) end: watch::Sender<Option<End>>,
    /// The supervisor's note of how it ended is not synced.
    pub(super) is_forgotten: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Exited(i32),
    Killed,
    TimedOut,
    PowerCut,
}

#[derive(Clone, Default)]
pub(crate) struct Record {
    pub(super) progress: Progress,
    pub(crate) started: Started,
}

/// What may excuse an attempt's bad end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mishap {
    HookFailed,
    LaunchFailed,
    TimedOut,
    /// A node rebooted.
    Interrupted,
}

impl Task {
    pub(crate) fn is_frozen(&self) -> bool {
        self.lease.borrow().is_some_and(|lease| !lease.is_valid(uptime()))
    }

    pub(crate) fn end(&self) -> Option<End> {
        *self.end.borrow()
    }
}

impl GroundTruth {
    pub(crate) fn running(&self) -> impl Iterator<Item = (VertexId, Attempt, &Task)> {
        let running = self.tasks.iter().filter(|(_, task)| task.end().is_none());
        running.map(|(&(node, attempt), task)| (node, attempt, task))
    }
}
