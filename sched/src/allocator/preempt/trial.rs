//! A preemption trial: removes every candidate victim from a copy of the cluster, then puts back each
//! candidate that still lets the preemptor fit. The candidates that cannot be put back are the victims.

use std::ops::Range;
use std::sync::Arc;

use super::latest_end;
use super::victim_filter::subtract;
use crate::allocator::pass_state::{PassJob, PassState};
use crate::graph::{Amounts, ResourceUnits, ShardId, VertexId};
use crate::job::QueuedJob;
use crate::ledger::AllocatedJob;
use crate::matcher;
use crate::matcher::{Candidate, Placement, RackQuery, Racks, ResourceState, Shape};
use crate::plugin::PluginRunner;
use crate::policy::RunningTotals;
use crate::request::PartId;
use crate::time::StartTime;

/// How many placements to find first and check against the plugins afterwards, before filtering every node.
const MAX_UNFILTERED_MATCHES: usize = 3;

/// With more candidates than this, a binary search finds how many of the most important can all stay.
const FEW_CANDIDATES: usize = 64;

/// A trial looks for other placements until those could have this many `ResourceUnits` entries in all. After
/// that, any job in the way of the last placement is a victim. This keeps the work linear in the victims.
const MAX_MATCHED_UNITS: usize = 1 << 14;
/// A trial may look for another placement at least this many times, however large the preemptor is.
const MIN_MATCHES: usize = 16;

/// The result of a successful trial.
pub(super) struct Outcome {
    /// Positions in [`PassState::allocated_jobs`].
    pub(super) victims: Vec<usize>,
    /// Where the preemptor fits once the victims are gone.
    pub(super) placement: Placement,
}

/// Copies of the cluster's and the plugins' state, from which running jobs can be removed and put back. Its
/// methods name those jobs by their positions in [`PassState::allocated_jobs`].
pub(super) struct Trial<'a> {
    state: &'a PassState,
    job: &'a PassJob,
    when: StartTime,
    resource_state: ResourceState,
    runner: PluginRunner<'a>,
    /// `Some` only if a limit blocks the preemptor, so that victims must make room under the limit too.
    running_totals: Option<RunningTotals>,
    /// The resources that the preemptor must never get, normalized.
    avoid: Vec<ResourceUnits>,
    /// `avoid`, plus the nodes that are unlikely to suit: a plugin rejected them, or a job was put back
    /// there.
    unlikely: Vec<ResourceUnits>,
}

impl<'a> Trial<'a> {
    /// Starts with the jobs that are already stopping removed. The preemptor will keep off `reserved`.
    pub(super) fn new(state: &'a PassState, job: &'a PassJob, reserved: &[ResourceUnits]) -> Self {
        let when = StartTime::Now { until: latest_end(state, job) };
        // The nodes that plugins reject depend on which jobs are left, so the trial asks the plugins itself.
        let unfiltered = PassJob { rejected_nodes: Box::default(), ..job.clone() };
        let mut avoid = state.advance_reservations.excluded(&unfiltered, when, reserved).into_owned();
        avoid.extend(&state.overcommitted);
        state.graph().normalize(&mut avoid);
        let resource_state = state.resource_state.clone();
        let runner = state.runner(job);
        let mut running_totals = None;
        if state.limit(&job.queued, &job.queued.spec.size).is_some() {
            running_totals = Some(state.running_totals.clone());
        }
        let mut trial =
            Self { state, job, when, resource_state, runner, running_totals, unlikely: avoid.clone(), avoid };
        for (position, allocated) in state.allocated_jobs.iter().enumerate() {
            if allocated.is_leaving(&state.settings, state.now) {
                trial.set_present(position, false);
            }
        }
        trial
    }

    /// Whether the trial's placements are checked against the queues' limits.
    pub(super) fn checks_limits(&self) -> bool {
        self.running_totals.is_some()
    }

    /// Puts a running job back into the trial's copies, or removes it.
    fn set_present(&mut self, position: usize, present: bool) {
        let allocated @ AllocatedJob { queued, resources, interval, size, .. } =
            &self.state.allocated_jobs[position];
        match &mut self.running_totals {
            Some(totals) if present => totals.add((&queued.spec, queued.user), size),
            Some(totals) => subtract(totals, allocated),
            None => {}
        }
        if present {
            self.resource_state.book(resources, *interval)
        } else {
            self.resource_state.release(resources, *interval)
        }
        self.runner.set_present(position, present);
    }

    /// Finds the victims among `candidates`, which have the most important job first. `only` keeps the
    /// preemptor to one node. Returns `None` if the preemptor does not fit even with every candidate gone.
    /// Every candidate is back in place afterwards.
    pub(super) fn run(&mut self, candidates: &[usize], only: Option<VertexId>) -> Option<Outcome> {
        if only.is_none() {
            self.unlikely.clone_from(&self.avoid);
        }
        for &position in candidates {
            self.set_present(position, false);
        }
        let Some(mut placement) = self.fit(only) else {
            for &position in candidates {
                self.set_present(position, true);
            }
            return None;
        };
        let mut staying = 0;
        if only.is_none() && candidates.len() > FEW_CANDIDATES {
            staying = self.bisect(candidates, &mut placement);
        }
        let mut victims = Vec::new();
        let mut nodes = self.nodes(&placement);
        let mut matches = MIN_MATCHES.max(MAX_MATCHED_UNITS / placement.resources.len().max(1));
        for &position in &candidates[staying..] {
            self.set_present(position, true);
            if self.is_undisturbed(&placement, position)
                && self.is_within_limits(&placement)
                && (!self.runner.has_plugins() || nodes.iter().all(|&node| self.runner.allows(node)))
            {
                continue;
            }
            let mut elsewhere = None;
            if matches > 0 {
                matches -= 1;
                if only.is_none() {
                    self.mark_unlikely(position);
                }
                elsewhere = self.fit(only);
            }
            match elsewhere {
                Some(elsewhere) => {
                    nodes = self.nodes(&elsewhere);
                    placement = elsewhere;
                }
                None => {
                    self.set_present(position, false);
                    victims.push(position);
                }
            }
        }
        for &position in &victims {
            self.set_present(position, true);
        }
        Some(Outcome { victims, placement })
    }

    /// Puts back as many of the first candidates as still leave the preemptor a placement. Updates
    /// `placement`, and returns how many were put back.
    fn bisect(&mut self, candidates: &[usize], placement: &mut Placement) -> usize {
        let mut staying = 0;
        let mut too_many = candidates.len() + 1;
        while too_many - staying > 1 {
            let middle = staying.midpoint(too_many);
            for &position in &candidates[staying..middle] {
                self.set_present(position, true);
            }
            if let Some(found) = self.fit(None) {
                *placement = found;
                staying = middle;
            } else {
                for &position in &candidates[staying..middle] {
                    self.set_present(position, false);
                }
                too_many = middle;
            }
        }
        staying
    }

    /// Steers later searches away from the nodes of a job that was just put back. Jobs come back roughly in
    /// the order in which they were placed, so the room beside this job is the next to be taken.
    fn mark_unlikely(&mut self, position: usize) {
        let graph = self.state.graph();
        self.unlikely
            .extend(self.state.allocations[position].sites.iter().map(|site| graph.all_of(site.node)));
        graph.normalize(&mut self.unlikely);
    }

    fn nodes(&self, placement: &Placement) -> Vec<VertexId> {
        self.state.graph().nodes_of(placement.resources.iter().copied())
    }

    /// Whether a placement is still free after the job at `position` was put back. Only the trunk and that
    /// job's racks need checking, unless that job has resources in the trunk.
    fn is_undisturbed(&self, Placement { resources, .. }: &Placement, position: usize) -> bool {
        let graph = self.state.graph();
        let theirs = &self.state.allocated_jobs[position].resources;
        let has_room = |resources| self.resource_state.obstacle(resources, self.when).is_none();
        has_room(graph.in_shard(resources, ShardId::TRUNK))
            && graph.by_shard(theirs).all(|(shard, _)| {
                has_room(if shard == ShardId::TRUNK { resources } else { graph.in_shard(resources, shard) })
            })
    }

    fn is_within_limits(&self, placement: &Placement) -> bool {
        let Some(totals) = &self.running_totals else { return true };
        let QueuedJob { user, spec, .. } = &self.job.queued;
        let graph = self.state.graph();
        let size = Amounts::of(graph, &placement.resources);
        totals.obstacle(graph, &self.state.queues, (spec, *user), &size).is_none()
    }

    /// Places the preemptor as the trial's copies stand, within its queues' limits. `only` keeps it to one
    /// node.
    fn fit(&mut self, only: Option<VertexId>) -> Option<Placement> {
        self.place(only).filter(|placement| self.is_within_limits(placement))
    }

    /// Places the preemptor on any nodes that the plugins allow. Running the filters on every node costs more
    /// than a match. So this first matches outside the unlikely nodes and filters only the result, and
    /// filters every node only if that fails.
    fn place_anywhere(&mut self) -> Option<Placement> {
        let graph = self.state.graph();
        let matching = self.state.settings.matching;
        let place = |avoid: &[ResourceUnits]| {
            self.resource_state.place_avoiding(&self.job.shape, matching, self.when, avoid)
        };
        for _ in 0..MAX_UNFILTERED_MATCHES {
            let Some(placement) = place(&self.unlikely) else { break };
            let known = self.unlikely.len();
            let nodes = graph.nodes_of(placement.resources.iter().copied());
            self.unlikely.extend(
                nodes.into_iter().filter(|&node| !self.runner.allows(node)).map(|node| graph.all_of(node)),
            );
            if self.unlikely.len() == known {
                return Some(placement);
            }
            graph.normalize(&mut self.unlikely);
        }
        if self.unlikely.len() == self.avoid.len() {
            return None;
        }
        self.unlikely = [&*self.avoid, &self.runner.forbidden_nodes()].concat();
        graph.normalize(&mut self.unlikely);
        place(&self.unlikely)
    }

    fn place(&mut self, only: Option<VertexId>) -> Option<Placement> {
        let graph = self.state.graph();
        let matching = self.state.settings.matching;
        let Some(node) = only else { return self.place_anywhere() };
        if !self.runner.allows(node) {
            return None;
        }
        if self.job.shape.request.totals.is_some() {
            let only = std::iter::once(node);
            return self.resource_state.place_totals(&self.job.shape, matching, self.when, &self.avoid, only);
        }
        let shard = graph.shard_of(node);
        let others =
            graph.region(shard).vertices.iter().filter(|&&other| other != node && graph.is_node(other));
        let mut avoid: Vec<ResourceUnits> =
            others.map(|&other| graph.all_of(other)).filter(|units| units.units != 0).collect();
        for shard in [ShardId::TRUNK, shard] {
            avoid.extend(graph.in_shard(&self.avoid, shard));
        }
        graph.normalize(&mut avoid);
        let trunk = self.resource_state.shard(ShardId::TRUNK);
        matcher::place(
            trunk,
            &mut OneRack(&self.resource_state, shard),
            &self.job.shape,
            matching,
            self.when,
            &avoid,
        )
    }
}

/// A view of the cluster in which only one rack shard has any candidates.
struct OneRack<'a>(&'a ResourceState, ShardId);

impl Racks for OneRack<'_> {
    fn may_offer(&self, shard: ShardId, shape: &Arc<Shape>, part: PartId, when: StartTime) -> bool {
        shard == self.1 && self.0.may_offer(shard, shape, part, when)
    }

    fn candidates(&mut self, shard: ShardId, shape: &Arc<Shape>, query: RackQuery) -> Vec<Candidate> {
        self.0.candidates(shard, shape, query)
    }

    fn next_with_free(
        &self,
        shards: Range<u32>,
        _: bool,
        _: &Shape,
        _: PartId,
        _: StartTime,
    ) -> Option<ShardId> {
        if shards.contains(&self.1.0) { Some(self.1) } else { None }
    }
}
