//! What would become of one job: a real pass on a copy of the machine, and then a plan for all ahead of it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::backfill_reservations::BackfillReservation;
use super::engine::Caches;
use super::pass_state::{PassJob, PassState};
use super::pods::PodState;
use super::{Allocator, Pass};
use crate::graph::{Amounts, Graph, ResourceType, ResourceUnits, Sharing, VertexId};
use crate::job::{JobId, QueuedJob};
use crate::ledger::{Ledger, Refusal};
use crate::policy::QueuePolicy;
use crate::queue::{PassJobs, PendingReason, queued_id_of};
use crate::time::Timestamp;

/// Past this many waiting jobs, or past its budget, a forecast's start is only a lower bound.
const MAX_PLANNED: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forecast {
    /// `None` if it would start now, or as soon as its victims are gone.
    pub wait: Option<PendingReason>,
    /// If every job runs to its limit. `None` if that leaves it open.
    pub start: Option<Timestamp>,
    /// Whether some jobs ahead of it were left out of the plan.
    pub is_earliest: bool,
    pub nodes: Vec<VertexId>,
    pub size: Amounts,
    pub victims: Vec<JobId>,
    pub shortages: Vec<Shortage>,
    /// The jobs that hold those resources now, and those that will have them first.
    pub holders: Vec<JobId>,
    pub ahead: Vec<JobId>,
}

/// In the graph's steps, over the whole machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shortage {
    pub kind: ResourceType,
    pub needed: u64,
    pub free: u64,
}

impl Allocator {
    /// Sets up a pass over the jobs `ahead` and then one more, for [`Pass::forecast`].
    pub fn dry_run(
        &mut self,
        ledger: &Ledger,
        ahead: &PassJobs,
        job: QueuedJob,
        now: Timestamp,
    ) -> Result<Pass, Refusal> {
        let mut state = self.state(ledger, now)?;
        if job.spec.gang().is_some() {
            let pod_state = PodState::survey(ledger, state.graph(), std::slice::from_ref(&job));
            return Ok(Pass::new(state, Vec::new(), Caches::default()).with_pods(pod_state, vec![job]));
        }
        state.survey(ledger);
        let held_back = ahead.held_back.iter().find(|(id, _)| queued_id_of(ledger, job.attempt.job) == *id);
        let held_back = held_back.map(|(_, reason)| reason.clone());
        let tickets = ahead.jobs.iter().filter_map(|&attempt| ledger.queued_job(attempt)).chain([job]);
        let jobs = self.compile(&state, tickets.collect());
        let mut pass =
            Pass::new(state, jobs, Caches { promises: self.caches.promises.clone(), ..Caches::default() });
        pass.is_rehearsal = true;
        pass.held_back = held_back;
        Ok(pass)
    }
}

impl Pass {
    /// For the last job of a rehearsal, which cannot start before `begin`.
    ///
    /// Once `is_over_budget` says so, it plans no more of the jobs ahead.
    pub fn forecast(mut self, id: JobId, begin: Timestamp, is_over_budget: impl Fn() -> bool) -> Forecast {
        if let Some(reason) = self.held_back.take() {
            return Forecast { wait: Some(reason), ..Forecast::default() };
        }
        let graph = self.state.graph().clone();
        let now = self.state.now;
        let job = self.jobs.last().filter(|job| job.id() == id).cloned();
        let is_pods = self.pods.is_some();
        if job.is_none() && !is_pods {
            return Forecast { wait: Some(PendingReason::Unavailable), ..Forecast::default() };
        }
        let shortages = job.as_ref().map(|job| shortages(&self.state, job)).unwrap_or_default();
        self.jobs.truncate(self.jobs.len().saturating_sub((begin > now).into()));
        let ahead = self.jobs.len();
        self.advance();
        let at = |resources: &[ResourceUnits], start| {
            let nodes = graph.nodes_of(resources.iter().copied());
            let size = Amounts::of(&graph, resources);
            Forecast { start, nodes, size, ..Forecast::default() }
        };
        if let Some(grant) = self.decisions.grants.iter().find(|grant| grant.attempt.job == id) {
            return at(&grant.resources, Some(now));
        }
        if let Some(preemption) = self.decisions.preemption.as_ref().filter(|own| own.grant.attempt.job == id)
        {
            let victims = preemption.victims.iter().map(|victim| victim.job).collect();
            let start = now.after(Some(self.state.settings.preempt_grace));
            return Forecast { victims, shortages, ..at(&preemption.grant.resources, Some(start)) };
        }
        let reason = self
            .decisions
            .pending_reasons
            .reasons
            .iter()
            .find(|(job, _)| *job == id)
            .map(|(_, reason)| reason.clone());
        let Some(mut job) = job else { return Forecast { wait: reason, ..Forecast::default() } };
        job.barred = self.state.runner(&job).barred().into();
        let plannable = !matches!(
            reason,
            Some(PendingReason::Limit(_) | PendingReason::Unavailable | PendingReason::Plugin(_))
        );
        let (reservation, is_complete) =
            if plannable { self.plan_up_to(&job, begin, is_over_budget) } else { (None, true) };
        let Some(reservation) = reservation else { return Forecast { wait: reason, ..Forecast::default() } };

        let wanted = Footprint::new(&graph, &reservation.placement.resources);
        let holders = self.state.holders.iter().map(|holder| (holder.queued.attempt.job, &*holder.resources));
        let starting = self.decisions.grants.iter().map(|grant| (grant.attempt.job, &*grant.resources));
        let before = |job: &PassJob| {
            let own = self
                .promises
                .get(job.id())
                .filter(|own| own.interval().start <= reservation.interval().start)?;
            Some((job.id(), &*own.placement.resources))
        };
        let planned = self.jobs.iter().filter(|job| job.id() != id).filter_map(before);
        Forecast {
            wait: reason,
            is_earliest: !is_complete || ahead > self.state.settings.depth,
            shortages,
            holders: wanted.met_by(holders),
            ahead: wanted.met_by(starting.chain(planned)),
            ..at(&reservation.placement.resources, reservation.start())
        }
    }

    /// Gives the waiting jobs, and then this one, the earliest place left. Tells whether it got through them all.
    fn plan_up_to(
        &mut self,
        job: &PassJob,
        begin: Timestamp,
        is_over_budget: impl Fn() -> bool,
    ) -> (Option<BackfillReservation>, bool) {
        if let Some(reservation) = self.promises.get(job.id()) {
            return (Some(reservation.clone()), true);
        }
        self.state.catch_up();
        let in_line = |reason: &PendingReason| {
            matches!(
                reason,
                PendingReason::Resources | PendingReason::Behind(_) | PendingReason::WouldDelay(_)
            )
        };
        let pending_reasons = self
            .decisions
            .pending_reasons
            .reasons
            .iter()
            .filter(|(id, reason)| *id != job.id() && in_line(reason));
        let (waiting, mut from): (BTreeSet<JobId>, _) =
            (pending_reasons.map(|(id, _)| *id).collect(), self.state.now);
        let mut planned = 0;
        for other in self.jobs.iter().filter(|other| waiting.contains(&other.id())) {
            if planned == MAX_PLANNED || is_over_budget() {
                break;
            }
            planned += 1;
            self.promises.withdraw(&mut self.state, other.id());
            let Some(reservation) = BackfillReservation::find(&self.state, other, from, Timestamp::NEVER)
            else {
                continue;
            };
            if self.state.settings.policy == QueuePolicy::Fcfs {
                from = reservation.start().unwrap_or(Timestamp::SOME_DAY);
            }
            self.promises.make(&mut self.state, other.id(), reservation);
        }
        (
            BackfillReservation::find(&self.state, job, from.max(begin), Timestamp::NEVER),
            planned == waiting.len(),
        )
    }
}

/// The kinds of which less is free now than the job needs, wherever that is.
fn shortages(state: &PassState, PassJob { shape, .. }: &PassJob) -> Vec<Shortage> {
    let mut needs = Amounts::default();
    for level in shape.variants.iter().take(1).flatten().map(|&root| shape.level(root)) {
        let instances = level.instances(state.graph()).0;
        for &(kind, need) in level.needs.iter() {
            needs.put(kind, need.saturating_mul(instances));
        }
    }
    let free =
        |kind: ResourceType| state.machine.shards.iter().map(|shard| shard.summary()[kind.index()]).sum();
    let all = needs.iter().map(|(kind, needed)| Shortage { kind, needed, free: free(kind) });
    all.filter(|shortage| shortage.free < shortage.needed).collect()
}

/// Some holds, for asking who is in their way.
struct Footprint<'a> {
    graph: &'a Graph,
    resources: &'a [ResourceUnits],
    /// Every branch that they lie in.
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

    fn met_by<'b>(&self, jobs: impl Iterator<Item = (JobId, &'b [ResourceUnits])>) -> Vec<JobId> {
        let share = |vertex| {
            let near = self.graph.in_shard(self.resources, self.graph.shard_of(vertex));
            near.iter().find(|units| units.vertex == vertex).map_or(0, |units| units.units)
        };
        let meets = |&ResourceUnits { vertex, units: theirs }: &ResourceUnits| {
            share(vertex) & if self.graph[vertex].sharing == Sharing::Pool { u64::MAX } else { theirs } != 0
                || self.above.contains(&vertex)
                || self.graph.ancestors(vertex).skip(1).any(|above| share(above) != 0)
        };
        let met: BTreeSet<_> =
            jobs.filter(|(_, resources)| resources.iter().any(meets)).map(|(job, _)| job).collect();
        met.into_iter().collect()
    }
}
