//! What a pass knows of the ledger. It is a copy, so whatever a pass tries leaves no trace.

use std::sync::Arc;
use std::time::Duration;

use super::advance_reservations::AdvanceReservations;
use crate::graph::{Amounts, Graph, ResourceUnits};
use crate::job::{JobId, QueuedJob};
use crate::ledger::{AllocatedJob, Ledger, Refusal};
use crate::matcher::{Placement, ResourceState, Shape};
use crate::plugin::{Allocation, PluginRunner, Plugins, Site};
use crate::policy::{Queues, RunningTotals, Settings};
use crate::queue::PendingReason;
use crate::time::{Interval, StartTime, Timestamp};
use crate::version::Version;

/// A job that has outlived its limit, or is still cleaning up, is planned to end this soon.
const SOON: Duration = Duration::from_secs(1);

/// How many nodes a preemptor compares at first, beyond four times its own.
const SAMPLED_NODES: usize = 64;

/// A job in a pass.
#[derive(Clone, Debug)]
pub(super) struct PassJob {
    pub(super) queued: QueuedJob,
    pub(super) shape: Arc<Shape>,
    /// The nodes that plugins keep it from, once its turn has come.
    pub(super) barred: Arc<[ResourceUnits]>,
}

impl PassJob {
    pub(super) fn id(&self) -> JobId {
        self.queued.attempt.job
    }

    pub(super) fn limit(&self) -> Option<Duration> {
        self.queued.spec.limit
    }

    pub(super) fn starting(&self, now: Timestamp) -> StartTime {
        StartTime::Now { until: now.after(self.limit()) }
    }
}

pub(super) struct PassState {
    pub(super) now: Timestamp,
    /// The ledger's log index.
    pub(super) index: u64,
    pub(super) settings: Settings,
    pub(super) queues: Arc<Queues>,
    pub(super) running_totals: RunningTotals,
    pub(super) windows: AdvanceReservations,
    pub(super) plugins: Plugins,
    /// It lacks this pass's grants until [`Self::catch_up`], which most passes never need.
    pub(super) machine: ResourceState,
    unbooked: Vec<(Vec<ResourceUnits>, Interval)>,
    /// The machine's, in all, before this pass.
    pub(super) gains: u64,
    /// The jobs that hold resources, if this pass has a use for them. The allocations are theirs.
    pub(super) holders: Vec<AllocatedJob>,
    pub(super) allocations: Arc<[Allocation]>,
    /// Whether those are only some of them, which is enough for most preemptions.
    pub(super) is_sample: bool,
    /// In this pass.
    pub(super) granted: Vec<Allocation>,
    pub(super) version: Version,
    /// Nodes where whatever comes free goes to foreign use.
    pub(super) overcommitted: Vec<ResourceUnits>,
}

impl PassState {
    pub(super) fn new(machine: ResourceState, settings: Settings, now: Timestamp) -> Self {
        let windows = AdvanceReservations { graph: machine.graph().clone(), all: Arc::default() };
        Self {
            now,
            index: 0,
            gains: machine.gains.iter().sum(),
            settings,
            queues: Arc::default(),
            running_totals: RunningTotals::default(),
            windows,
            plugins: Plugins::default(),
            machine,
            unbooked: Vec::new(),
            holders: Vec::new(),
            allocations: Arc::default(),
            is_sample: false,
            granted: Vec::new(),
            version: Version::NEWEST,
            overcommitted: Vec::new(),
        }
    }

    pub(super) fn of(ledger: &Ledger, plugins: Plugins, now: Timestamp) -> Result<Self, Refusal> {
        let mut state = Self::new(ledger.resource_state()?.clone(), ledger.settings().clone(), now);
        state.windows.all = ledger.reservations().cloned().collect();
        Ok(Self {
            queues: ledger.queues().clone(),
            running_totals: ledger.running_totals().clone(),
            plugins,
            version: ledger.version(),
            index: ledger.index(),
            ..state
        })
    }

    /// Takes in every job that holds resources. It costs their number, so only plugins and trials ask for it.
    pub(super) fn survey(&mut self, ledger: &Ledger) {
        self.take_in(ledger, ledger.holders().collect());
    }

    /// Takes in only the jobs on some nodes that suit a preemptor, so that the other running jobs cost it nothing.
    pub(super) fn sample(&mut self, ledger: &Ledger, job: &PassJob) {
        let own = self.graph().kind("node").map_or(0, |kind| job.queued.spec.size.get(kind) as usize);
        let nodes = SAMPLED_NODES.saturating_add(own.saturating_mul(4));
        if nodes >= ledger.nodes().len() {
            return self.survey(ledger);
        }
        self.is_sample = true;
        self.take_in(ledger, ledger.sample_holders(nodes, |node| job.shape.allows(node)));
    }

    fn take_in(&mut self, ledger: &Ledger, holders: Vec<AllocatedJob>) {
        let graph = self.graph().clone();
        self.holders = holders;
        self.allocations =
            self.holders.iter().map(|holder| allocation(&graph, &holder.queued, &holder.resources)).collect();
        self.overcommitted = ledger.overcommitted().map(|node| graph.all_of(node)).collect();
    }

    pub(super) fn graph(&self) -> &Arc<Graph> {
        self.machine.graph()
    }

    /// The future times at which something ends, in order.
    pub(super) fn ends(&self) -> Vec<Timestamp> {
        let soon = self.now.after(Some(SOON));
        let ends = self.machine.ends.keys().map(|&end| if end <= self.now { soon } else { end });
        let mut ends: Vec<_> = ends.chain(self.windows.ends().filter(|&end| end > self.now)).collect();
        ends.retain(|&end| end < Timestamp::SOME_DAY);
        ends.sort();
        ends
    }

    pub(super) fn runner(&self, job: &PassJob) -> PluginRunner<'_> {
        let own = allocation(self.graph(), &job.queued, &[]);
        let mut runner = PluginRunner::new(&self.plugins, self.graph(), own, &self.allocations);
        if runner.has_plugins() {
            for granted in self.granted.iter().cloned() {
                runner.push(granted);
            }
        }
        runner
    }

    /// Places a job on the copy of the machine, off its fence.
    pub(super) fn place(&self, job: &PassJob, when: StartTime, avoid: &[ResourceUnits]) -> Option<Placement> {
        let avoid = self.windows.fence(job, when, avoid);
        self.machine.place_avoiding(&job.shape, self.settings.matching, when, &avoid)
    }

    /// The limit that a job of this size would pass.
    pub(super) fn limit(
        &self,
        QueuedJob { user, spec, .. }: &QueuedJob,
        size: &Amounts,
    ) -> Option<PendingReason> {
        self.running_totals
            .obstacle(self.graph(), &self.queues, (&spec.queue, *user), size)
            .map(PendingReason::Limit)
    }

    pub(super) fn interval(&self, queued: &QueuedJob) -> Interval {
        Interval::held_until(self.now.after(queued.spec.limit))
    }

    pub(super) fn grant(&mut self, queued: &QueuedJob, resources: &[ResourceUnits], size: &Amounts) {
        self.running_totals.add(&queued.spec.queue, queued.user, size);
        self.granted.push(allocation(self.machine.graph(), queued, resources));
        self.unbooked.push((resources.to_vec(), self.interval(queued)));
    }

    pub(super) fn catch_up(&mut self) {
        for (resources, interval) in self.unbooked.drain(..) {
            self.machine.book(&resources, interval);
        }
    }
}

pub(super) fn allocation(graph: &Graph, queued: &QueuedJob, resources: &[ResourceUnits]) -> Allocation {
    let sites = graph.nodes_of(resources.iter().copied()).into_iter().map(|node| Site::of(graph, node));
    let family = queued.array.unwrap_or(queued.attempt.job);
    Allocation { user: Some(queued.user), ..Allocation::new(family, queued.spec.clone(), sites.collect()) }
}
