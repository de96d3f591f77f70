//! A pass's copy of the ledger's state. The pass can book and release resources in it without affecting the
//! ledger.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::advance_reservations::AdvanceReservations;
use crate::graph::{Amounts, Graph, ResourceUnits, ShardId};
use crate::job::{JobId, QueuedJob};
use crate::ledger::{AllocatedJob, Ledger};
use crate::matcher::{Placement, ResourceState, Shape};
use crate::plugin::{Allocation, PluginRunner, Plugins, Site};
use crate::policy::{Queues, RunningTotals, Settings};
use crate::queue::PendingReason;
use crate::time::{Interval, StartTime, Timestamp};
use crate::version::Version;

/// A job that has passed its time limit, or is still cleaning up after it, is planned to end this long from
/// now.
const SOON: Duration = Duration::from_secs(1);

/// The first search for victims looks at this many nodes, plus four for each node that the preemptor needs.
const SAMPLED_NODES: usize = 64;

/// A pending job, with its request compiled for the matcher.
#[derive(Clone, Debug)]
pub(super) struct PassJob {
    pub(super) queued: QueuedJob,
    pub(super) shape: Arc<Shape>,
    /// Whether any plugin has a say in where the job runs.
    pub(super) concerns_plugins: bool,
    /// The nodes that plugins do not let this job use. Empty until the pass reaches the job. A retry on idle
    /// nodes adds the busy nodes.
    pub(super) rejected_nodes: Box<[ResourceUnits]>,
}

impl PassJob {
    pub(super) fn new(queued: QueuedJob, shape: Arc<Shape>, plugins: &Plugins) -> Self {
        Self {
            concerns_plugins: plugins.concern(&queued.spec),
            queued,
            shape,
            rejected_nodes: Box::default(),
        }
    }

    pub(super) fn id(&self) -> JobId {
        self.queued.attempt.job
    }

    /// The job's time limit.
    pub(super) fn limit(&self) -> Option<Duration> {
        self.queued.spec.limit
    }

    /// The period for which the job needs resources if it starts at `now`.
    pub(super) fn starting(&self, now: Timestamp) -> StartTime {
        StartTime::Now { until: now.after(self.limit()) }
    }
}

/// Everything that a pass knows about the cluster.
pub(super) struct PassState {
    pub(super) now: Timestamp,
    /// The ledger's log index.
    pub(super) index: u64,
    pub(super) settings: Settings,
    pub(super) queues: Arc<Queues>,
    pub(super) running_totals: RunningTotals,
    pub(super) advance_reservations: AdvanceReservations,
    pub(super) plugins: Plugins,
    /// What is booked on each resource. Its racks lack this pass's grants until [`Self::catch_up`] is called,
    /// which a pass in which no job waits never needs.
    pub(super) resource_state: ResourceState,
    /// Whether the ledger has reserved resources for a preemptor.
    pub(super) has_pending_grants: bool,
    /// The grants of this pass that are not booked in `resource_state` yet.
    unbooked: Vec<(Vec<ResourceUnits>, Interval)>,
    /// How often any shard had gained free resources when the pass began. If it is the same as in an earlier
    /// pass, nothing has come free since.
    pub(super) gains: u64,
    /// The jobs that have resources. Empty unless plugins, preemption or a forecast need them.
    pub(super) allocated_jobs: Vec<AllocatedJob>,
    /// The jobs of `allocated_jobs` as plugins see them, in the same order.
    pub(super) allocations: Arc<[Allocation]>,
    /// Whether `allocated_jobs` is only a sample of those jobs, which is enough for most preemptions.
    pub(super) is_sample: bool,
    /// The jobs that this pass has granted resources, as plugins see them.
    pub(super) granted: Vec<Allocation>,
    /// Whether nodes are reserved to replace lost ones, so that a job may fit where a longer one does not.
    pub(super) reserves_replacements: bool,
    /// The cluster's format version.
    pub(super) version: Version,
    /// The nodes that foreign use overcommits. Preemption skips them, since whatever it freed there would go
    /// to the foreign use.
    pub(super) overcommitted: Vec<ResourceUnits>,
}

impl PassState {
    /// Takes the bookings from `resource_state`, and all else from `ledger`.
    pub(super) fn new(
        resource_state: ResourceState,
        ledger: &Ledger,
        plugins: Plugins,
        now: Timestamp,
    ) -> Self {
        let advance_reservations = AdvanceReservations {
            graph: resource_state.graph().clone(),
            all: ledger.reservations().cloned().collect(),
        };
        Self {
            now,
            index: ledger.index(),
            gains: resource_state.gains.iter().sum(),
            has_pending_grants: resource_state.has_reservations(),
            settings: ledger.settings().clone(),
            queues: ledger.queues().clone(),
            running_totals: ledger.running_totals().clone(),
            advance_reservations,
            plugins,
            resource_state,
            unbooked: Vec::new(),
            allocated_jobs: Vec::new(),
            allocations: Arc::default(),
            is_sample: false,
            granted: Vec::new(),
            reserves_replacements: false,
            version: ledger.version(),
            overcommitted: Vec::new(),
        }
    }

    /// Loads every job that has resources. The cost grows with their number, so only plugins, preemption and
    /// forecasts ask for this.
    pub(super) fn load_all_jobs(&mut self, ledger: &Ledger) {
        self.set_allocated_jobs(ledger, ledger.allocated_jobs().collect());
    }

    /// Loads only the jobs on a sample of the nodes that suit the preemptor `job`, so that the cost of a
    /// preemption does not grow with the cluster. On a small cluster it loads every job.
    pub(super) fn load_sample(&mut self, ledger: &Ledger, job: &PassJob) {
        let job_nodes =
            self.graph().type_named("node").map_or(0, |kind| job.queued.spec.size.get(kind) as usize);
        let nodes = SAMPLED_NODES.saturating_add(job_nodes.saturating_mul(4));
        if nodes >= ledger.nodes().len() {
            return self.load_all_jobs(ledger);
        }
        self.is_sample = true;
        self.set_allocated_jobs(ledger, ledger.sample_allocated_jobs(nodes, |node| job.shape.allows(node)));
    }

    fn set_allocated_jobs(&mut self, ledger: &Ledger, allocated_jobs: Vec<AllocatedJob>) {
        let graph = self.graph().clone();
        self.allocated_jobs = allocated_jobs;
        self.allocations = self
            .allocated_jobs
            .iter()
            .map(|allocated| allocation(&graph, &allocated.queued, &allocated.resources))
            .collect();
        self.overcommitted = ledger.overcommitted().map(|node| graph.all_of(node)).collect();
    }

    pub(super) fn graph(&self) -> &Arc<Graph> {
        self.resource_state.graph()
    }

    /// The known future times at which a booking or an advance reservation ends, in order. A waiting job can
    /// first fit only at one of these.
    pub(super) fn ends(&self) -> Vec<Timestamp> {
        let soon = self.soon();
        let ends = self.resource_state.ends.keys().map(|&end| if end <= self.now { soon } else { end });
        let mut ends: Vec<_> =
            ends.chain(self.advance_reservations.ends().filter(|&end| end > self.now)).collect();
        ends.retain(|&end| end < Timestamp::SOME_DAY);
        ends.sort();
        ends.dedup();
        ends
    }

    /// When a job that has passed its time limit is planned to end.
    pub(super) fn soon(&self) -> Timestamp {
        self.now.after(Some(SOON))
    }

    /// Whether enough is free in all for a job to start now. It may be wrongly true, but is never wrongly
    /// false.
    pub(super) fn may_fit_now(&self, job: &PassJob) -> bool {
        self.resource_state.may_fit_now(&job.shape, self.now.after(job.limit()))
    }

    /// Prepares the plugins for one job, with the running jobs and this pass's grants.
    pub(super) fn runner(&self, job: &PassJob) -> PluginRunner<'_> {
        let candidate = allocation(self.graph(), &job.queued, &[]);
        let mut runner = PluginRunner::new(&self.plugins, self.graph(), candidate, &self.allocations);
        if runner.has_plugins() {
            for granted in self.granted.iter().cloned() {
                runner.push(granted);
            }
        }
        runner
    }

    /// Places a job on the pass's copy of the cluster, keeping off `avoid`, reserved nodes and the nodes that
    /// plugins reject.
    pub(super) fn place(&self, job: &PassJob, when: StartTime, avoid: &[ResourceUnits]) -> Option<Placement> {
        let avoid = self.advance_reservations.excluded(job, when, avoid);
        self.resource_state.place_avoiding(&job.shape, self.settings.matching, when, &avoid)
    }

    /// The pending reason if a queue's rule keeps a job of this size from starting now, or else `None`.
    pub(super) fn limit(
        &self,
        QueuedJob { user, spec, .. }: &QueuedJob,
        size: &Amounts,
    ) -> Option<PendingReason> {
        self.running_totals
            .obstacle(self.graph(), &self.queues, (spec, *user), size)
            .map(PendingReason::Limit)
    }

    /// The period for which a job's resources are booked if it starts now.
    pub(super) fn interval(&self, queued: &QueuedJob) -> Interval {
        Interval::allocated_until(self.now.after(queued.spec.limit))
    }

    /// Records a grant, so that later jobs in this pass see its resources and its use of limits.
    pub(super) fn grant(&mut self, queued: &QueuedJob, resources: &[ResourceUnits], size: &Amounts) {
        self.running_totals.add((&queued.spec, queued.user), size);
        self.granted.push(allocation(self.resource_state.graph(), queued, resources));
        // The trunk's resources come first in a normalized list.
        let in_trunk = self.graph().in_shard(resources, ShardId::TRUNK);
        let interval = self.interval(queued);
        self.resource_state.book(in_trunk, interval);
        self.unbooked.push((resources[in_trunk.len()..].to_vec(), interval));
    }

    /// Books this pass's grants in `resource_state`. Call it before placing a job there.
    pub(super) fn catch_up(&mut self) {
        for (resources, interval) in self.unbooked.drain(..) {
            self.resource_state.book(&resources, interval);
        }
    }
}

/// Describes a job on `resources` in the form that plugins take.
pub(super) fn allocation(graph: &Graph, queued: &QueuedJob, resources: &[ResourceUnits]) -> Allocation {
    let sites = graph.nodes_of(resources.iter().copied()).into_iter().map(|node| Site::of(graph, node));
    let family = queued.array.unwrap_or(queued.attempt.job);
    Allocation { user: Some(queued.user), ..Allocation::new(family, queued.spec.clone(), sites.collect()) }
}

impl PassState {
    /// The GPUs of each type that would take a job over a limit if all of its GPUs were of that type.
    pub(super) fn gpus_over_limit(&self, queued: &QueuedJob) -> Vec<ResourceUnits> {
        let graph = self.graph();
        let gpus = graph.gpu_kind(None).map_or(0, |kind| queued.spec.size.get(kind));
        let mut is_over = BTreeMap::new();
        let mut over = Vec::new();
        for (vertex, kind) in graph.typed_gpus() {
            if *is_over.entry(kind).or_insert_with(|| self.limit(queued, &Amounts::one(kind, gpus)).is_some())
            {
                over.push(graph.all_of(vertex));
            }
        }
        over
    }
}
