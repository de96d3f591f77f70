//! Forecasts when and where one job would start, for `berth why` and dry runs.
//!
//! A forecast first runs a real pass on a copy of the cluster's state. If the job does not start in that
//! pass, the forecast reserves resources for each waiting job ahead of it, and then finds the job's earliest
//! start.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::backfill_reservations::BackfillReservation;
use super::engine::Caches;
use super::pass_state::{PassJob, PassState};
use super::pods::PodState;
use super::{Allocator, Pass};
use crate::graph::{Amounts, Graph, ResourceType, ResourceUnits, Sharing, VertexId};
use crate::job::{JobId, QueuedJob, Spec};
use crate::ledger::{Ledger, Refusal};
use crate::policy::QueuePolicy;
use crate::queue::{PassJobs, PendingReason, queued_id_of};
use crate::time::{Interval, Timestamp};
use crate::version::ShownSince;

/// A forecast plans at most this many waiting jobs ahead of its job. If it leaves any out, the start that it
/// gives is only a lower bound.
const MAX_PLANNED: usize = 256;

/// What is expected to happen to one pending job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forecast {
    /// Why the job waits. `None` if it would start now or as soon as its victims are gone, or if it has a
    /// begin time in the future.
    pub reason: Option<PendingReason>,
    /// When the job would start if every job ran to its time limit. `None` if that is unknown.
    pub start: Option<Timestamp>,
    /// Whether `start` is only a lower bound, because some jobs ahead were not planned.
    pub is_lower_bound: bool,
    /// The nodes that the job would get.
    pub nodes: Vec<VertexId>,
    /// The amounts that the job would get.
    pub size: Amounts,
    /// The jobs that it would preempt.
    pub victims: Vec<JobId>,
    pub shortages: Vec<Shortage>,
    /// The jobs that are now using the resources that this job would get.
    pub allocated_jobs: Vec<JobId>,
    /// The pending jobs that would use those resources before this job.
    pub ahead: Vec<JobId>,
    /// Under `adaptive`, when the job would start if every job took as long as such jobs of its user usually
    /// do.
    #[serde(with = "ShownSince::<2>")]
    pub likely_start: Option<Timestamp>,
}

/// A resource type of which the whole cluster has less free than a job needs. Amounts are in base units.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shortage {
    pub kind: ResourceType,
    pub needed: u64,
    pub free: u64,
}

/// The passes from which a forecast is made. It does not borrow the ledger.
pub struct DryRun {
    /// The pass in which every job runs to its time limit.
    by_limits: Pass,
    /// Under `adaptive`, the pass in which the other jobs run for their likely times.
    by_likely_times: Option<Pass>,
}

impl Allocator {
    /// Sets up the passes over the jobs `ahead` and then `job`.
    pub fn dry_run(
        &mut self,
        ledger: &Ledger,
        ahead: &PassJobs,
        job: QueuedJob,
        now: Timestamp,
    ) -> Result<DryRun, Refusal> {
        let mut state = self.state(ledger, now)?;
        if job.spec.gang().is_some() {
            let pod_state = PodState::of(ledger, state.graph(), std::slice::from_ref(&job));
            let by_limits = Pass::new(state, Vec::new(), Caches::default()).with_pods(pod_state, vec![job]);
            return Ok(DryRun { by_limits, by_likely_times: None });
        }
        state.load_all_jobs(ledger);
        let mut jobs = Vec::from_iter(ledger.queued_jobs(&ahead.jobs));
        let held_back = ahead.held_back.iter().find(|(id, _)| queued_id_of(ledger, job.attempt.job) == *id);
        let mut by_limits = self.dry_pass(state, jobs.clone(), job.clone());
        by_limits.held_back = held_back.map(|(_, reason)| reason.clone());
        if ledger.settings().policy != QueuePolicy::Adaptive {
            return Ok(DryRun { by_limits, by_likely_times: None });
        }
        for queued in &mut jobs {
            let limit = ledger.likely_run_time(queued.user, &queued.spec);
            queued.spec = Arc::new(Spec { limit, ..Spec::clone(&queued.spec) });
        }
        let mut state = self.state(ledger, now)?;
        state.load_all_jobs(ledger);
        plan_likely_ends(ledger, &mut state);
        Ok(DryRun { by_limits, by_likely_times: Some(self.dry_pass(state, jobs, job)) })
    }

    fn dry_pass(&mut self, state: PassState, mut jobs: Vec<QueuedJob>, last: QueuedJob) -> Pass {
        jobs.push(last);
        let jobs = self.compile(&state, jobs);
        let backfill_reservations = self.caches.backfill_reservations.clone();
        let mut pass = Pass::new(state, jobs, Caches { backfill_reservations, ..Caches::default() });
        pass.is_dry_run = true;
        pass
    }
}

/// Books each running job until its likely end, in place of its time limit. A job that has run for longer
/// than was likely is expected to run for as long again.
fn plan_likely_ends(ledger: &Ledger, state: &mut PassState) {
    for job in &mut state.allocated_jobs {
        let Some(started) = job.started.filter(|_| job.interval.start.is_none()) else { continue };
        let mut end = started.after(ledger.likely_run_time(job.queued.user, &job.queued.spec));
        if end <= state.now {
            end = state.now.after(Some(state.now.since(started)));
        }
        state.resource_state.release(&job.resources, job.interval);
        job.interval = Interval::allocated_until(end.min(job.interval.end));
        state.resource_state.book(&job.resources, job.interval);
    }
}

impl DryRun {
    /// Returns the forecast for the last job, `id`, which cannot start before `begin`.
    ///
    /// Each pass gets a timer from `start_timer`, and plans no more of the jobs ahead once that returns true.
    pub fn forecast<T: Fn() -> bool>(
        self,
        id: JobId,
        begin: Timestamp,
        start_timer: impl Fn() -> T,
    ) -> Forecast {
        let mut forecast = self.by_limits.forecast(id, begin, start_timer());
        // A job without nodes waits for something else than room, which no other job's early end gives it.
        if let Some(pass) = self.by_likely_times.filter(|_| !forecast.nodes.is_empty()) {
            let likely = pass.forecast(id, begin, start_timer());
            forecast.likely_start = likely.start.into_iter().chain(forecast.start).min();
        }
        forecast
    }
}

impl Pass {
    /// Finishes a pass of a [`DryRun`], and returns the forecast for its last job.
    fn forecast(mut self, id: JobId, begin: Timestamp, is_over_budget: impl Fn() -> bool) -> Forecast {
        if let Some(reason) = self.held_back.take() {
            return Forecast { reason: Some(reason), ..Forecast::default() };
        }
        let graph = self.state.graph().clone();
        let now = self.state.now;
        let job = self.jobs.last().filter(|job| job.id() == id).cloned();
        let is_pods = self.pods.is_some();
        if job.is_none() && !is_pods {
            return Forecast { reason: Some(PendingReason::Unavailable), ..Forecast::default() };
        }
        let shortages = job.as_ref().map(|job| shortages(&self.state, job)).unwrap_or_default();
        if begin > now {
            // The job must not start in this pass, so it is only planned afterwards.
            self.jobs.pop();
        }
        let ahead = self.jobs.len();
        self.advance();
        let forecast_at = |resources: &[ResourceUnits], start| {
            let nodes = graph.nodes_of(resources.iter().copied());
            let size = Amounts::of(&graph, resources);
            Forecast { start, nodes, size, ..Forecast::default() }
        };
        if let Some(grant) = self.decisions.grants.iter().find(|grant| grant.attempt.job == id) {
            return forecast_at(&grant.resources, Some(now));
        }
        if let Some(preemption) = &self.decisions.preemption
            && preemption.grant.attempt.job == id
        {
            let victims = preemption.victims.iter().map(|victim| victim.job).collect();
            let start = now.after(Some(self.state.settings.preempt_grace));
            return Forecast { victims, shortages, ..forecast_at(&preemption.grant.resources, Some(start)) };
        }
        let reasons = &self.decisions.pending_reasons.reasons;
        let reason = reasons.iter().find(|(job, _)| *job == id).map(|(_, reason)| reason.clone());
        let Some(mut job) = job else { return Forecast { reason, ..Forecast::default() } };
        job.rejected_nodes = self.state.runner(&job).forbidden_nodes().into();
        if let Some(PendingReason::Limit(_) | PendingReason::Unavailable | PendingReason::Plugin(_)) = reason
        {
            return Forecast { reason, ..Forecast::default() };
        }
        let (reservation, is_complete) = self.plan_up_to(&job, begin, is_over_budget);
        let Some(reservation) = reservation else { return Forecast { reason, ..Forecast::default() } };

        let wanted = Footprint::new(&graph, &reservation.placement.resources);
        // A job that is due to end by the begin time is not what this job waits for.
        let running = self.state.allocated_jobs.iter().filter(|job| begin <= now || job.interval.end > begin);
        let running = running.map(|job| (job.queued.attempt.job, &*job.resources));
        let starting = self.decisions.grants.iter().map(|grant| (grant.attempt.job, &*grant.resources));
        let before = |job: &PassJob| {
            let other = self.backfill_reservations.get(job.id())?;
            if other.interval().start > reservation.interval().start {
                return None;
            }
            Some((job.id(), &*other.placement.resources))
        };
        let planned = self.jobs.iter().filter(|job| job.id() != id).filter_map(before);
        Forecast {
            reason,
            is_lower_bound: !is_complete || ahead > self.state.settings.depth,
            shortages,
            allocated_jobs: wanted.overlapping_jobs(running),
            ahead: wanted.overlapping_jobs(starting.chain(planned)),
            ..forecast_at(&reservation.placement.resources, reservation.start())
        }
    }

    /// Reserves the earliest start for each waiting job ahead of `job`, and then finds the earliest start for
    /// `job`. The bool says whether every job ahead was planned.
    fn plan_up_to(
        &mut self,
        job: &PassJob,
        begin: Timestamp,
        is_over_budget: impl Fn() -> bool,
    ) -> (Option<BackfillReservation>, bool) {
        if let Some(reservation) = self.backfill_reservations.get(job.id()) {
            return (Some(reservation.clone()), true);
        }
        self.state.catch_up();
        let lacks_room = |reason: &PendingReason| {
            matches!(
                reason,
                PendingReason::Resources | PendingReason::Behind(_) | PendingReason::WouldDelay(_)
            )
        };
        let reasons = &self.decisions.pending_reasons.reasons;
        let others = reasons.iter().filter(|(id, reason)| *id != job.id() && lacks_room(reason));
        let waiting: BTreeSet<JobId> = others.map(|(id, _)| *id).collect();
        let mut from = self.state.now;
        let mut planned = 0;
        for other in self.jobs.iter().filter(|other| waiting.contains(&other.id())) {
            if planned == MAX_PLANNED || is_over_budget() {
                break;
            }
            planned += 1;
            self.backfill_reservations.withdraw(&mut self.state, other.id());
            let Some(reservation) = BackfillReservation::find(&self.state, other, from, Timestamp::NEVER)
            else {
                continue;
            };
            if self.state.settings.policy == QueuePolicy::Fcfs {
                from = reservation.start().unwrap_or(Timestamp::SOME_DAY);
            }
            self.backfill_reservations.book(&mut self.state, other.id(), reservation);
        }
        let reservation = BackfillReservation::find(&self.state, job, from.max(begin), Timestamp::NEVER);
        (reservation, planned == waiting.len())
    }
}

/// The resource types of which the whole cluster has less free now than the job needs. For a request with
/// alternatives, only the first counts.
fn shortages(state: &PassState, PassJob { shape, .. }: &PassJob) -> Vec<Shortage> {
    let mut needs = Amounts::default();
    for level in shape.variants.iter().take(1).flatten().map(|&root| shape.level(root)) {
        let instances = level.instances(state.graph()).0;
        for &(kind, need) in level.needs.iter() {
            needs.put(kind, need.saturating_mul(instances));
        }
    }
    let free = |kind: ResourceType| state.resource_state.free()[kind.index()];
    let all = needs.iter().map(|(kind, needed)| Shortage { kind, needed, free: free(kind) });
    all.filter(|shortage| shortage.free < shortage.needed).collect()
}

/// The resources of one placement, indexed for finding the jobs that overlap it.
struct Footprint<'a> {
    graph: &'a Graph,
    resources: &'a [ResourceUnits],
    /// Every ancestor of those resources, such as their nodes and racks.
    above: BTreeSet<VertexId>,
}

impl<'a> Footprint<'a> {
    fn new(graph: &'a Graph, resources: &'a [ResourceUnits]) -> Self {
        Self {
            graph,
            resources,
            above: resources.iter().flat_map(|units| graph.ancestors(units.vertex).skip(1)).collect(),
        }
    }

    /// The ids of the `jobs` that have any of these resources, or an ancestor or descendant of one, in order.
    fn overlapping_jobs<'b>(&self, jobs: impl Iterator<Item = (JobId, &'b [ResourceUnits])>) -> Vec<JobId> {
        let units_of = |vertex| {
            let near = self.graph.in_shard(self.resources, self.graph.shard_of(vertex));
            near.iter().find(|units| units.vertex == vertex).map_or(0, |units| units.units)
        };
        let overlaps = |&ResourceUnits { vertex, units }: &ResourceUnits| {
            // A pool's units are an amount rather than a bitmap, so any two parts of one pool compete.
            let mask = if self.graph[vertex].sharing == Sharing::Pool { u64::MAX } else { units };
            units_of(vertex) & mask != 0
                || self.above.contains(&vertex)
                || self.graph.ancestors(vertex).skip(1).any(|above| units_of(above) != 0)
        };
        let met: BTreeSet<_> =
            jobs.filter(|(_, resources)| resources.iter().any(overlaps)).map(|(job, _)| job).collect();
        met.into_iter().collect()
    }
}
