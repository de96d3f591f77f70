//! What would become of one job: a real pass on a copy of the machine, and then a plan for all ahead of it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::backfill_reservations::Promise;
use super::engine::Memory;
use super::pass_state::{Scene, Wanted};
use super::pods::Yard;
use super::{Allocator, Plan};
use crate::graph::{Amounts, Form, Graph, Hold, Kind, VertexId};
use crate::job::{JobId, Ticket};
use crate::ledger::{Ledger, Refusal};
use crate::policy::Policy;
use crate::queue::{Round, Wait, ticket_of};
use crate::time::Timestamp;

/// Past this many waiting jobs, or past its budget, a forecast's start is only a lower bound.
const MAX_PLANNED: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forecast {
    /// `None` if it would start now, or as soon as its victims are gone.
    pub wait: Option<Wait>,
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
    pub kind: Kind,
    pub needed: u64,
    pub free: u64,
}

impl Allocator {
    /// Sets up a pass over the jobs `ahead` and then one more, for [`Plan::forecast`].
    pub fn rehearse(
        &mut self,
        ledger: &Ledger,
        ahead: &Round,
        job: Ticket,
        now: Timestamp,
    ) -> Result<Plan, Refusal> {
        let mut scene = self.scene(ledger, now)?;
        if job.spec.gang().is_some() {
            let yard = Yard::survey(ledger, scene.graph(), std::slice::from_ref(&job));
            return Ok(Plan::new(scene, Vec::new(), Memory::default()).with_pods(yard, vec![job]));
        }
        scene.survey(ledger);
        let held_back = ahead.held_back.iter().find(|(id, _)| ticket_of(ledger, job.attempt.job) == *id);
        let held_back = held_back.map(|(_, wait)| wait.clone());
        let tickets = ahead.jobs.iter().filter_map(|&attempt| ledger.ticket(attempt)).chain([job]);
        let jobs = self.compile(&scene, tickets.collect());
        let mut plan =
            Plan::new(scene, jobs, Memory { promises: self.memory.promises.clone(), ..Memory::default() });
        plan.is_rehearsal = true;
        plan.held_back = held_back;
        Ok(plan)
    }
}

impl Plan {
    /// For the last job of a rehearsal, which cannot start before `begin`.
    ///
    /// Once `is_over_budget` says so, it plans no more of the jobs ahead.
    pub fn forecast(mut self, id: JobId, begin: Timestamp, is_over_budget: impl Fn() -> bool) -> Forecast {
        if let Some(wait) = self.held_back.take() {
            return Forecast { wait: Some(wait), ..Forecast::default() };
        }
        let (graph, now) = (self.scene.graph().clone(), self.scene.now);
        let (job, is_pods) = (self.jobs.last().filter(|job| job.id() == id).cloned(), self.pods.is_some());
        if job.is_none() && !is_pods {
            return Forecast { wait: Some(Wait::Unavailable), ..Forecast::default() };
        }
        let shortages = job.as_ref().map(|job| shortages(&self.scene, job)).unwrap_or_default();
        self.jobs.truncate(self.jobs.len().saturating_sub((begin > now).into()));
        let ahead = self.jobs.len();
        self.advance();
        let at = |holds: &[Hold], start| {
            let (nodes, size) = (graph.nodes_of(holds.iter().copied()), Amounts::of(&graph, holds));
            Forecast { start, nodes, size, ..Forecast::default() }
        };
        if let Some(grant) = self.verdicts.grants.iter().find(|grant| grant.attempt.job == id) {
            return at(&grant.holds, Some(now));
        }
        if let Some(preemption) = self.verdicts.preemption.as_ref().filter(|own| own.grant.attempt.job == id)
        {
            let victims = preemption.victims.iter().map(|victim| victim.job).collect();
            let start = now.after(Some(self.scene.settings.preempt_grace));
            return Forecast { victims, shortages, ..at(&preemption.grant.holds, Some(start)) };
        }
        let wait =
            self.verdicts.waits.reasons.iter().find(|(job, _)| *job == id).map(|(_, wait)| wait.clone());
        let Some(mut job) = job else { return Forecast { wait, ..Forecast::default() } };
        job.barred = self.scene.judge(&job).barred().into();
        let plannable = !matches!(wait, Some(Wait::Limit(_) | Wait::Unavailable | Wait::Plugin(_)));
        let (promise, is_complete) =
            if plannable { self.plan_up_to(&job, begin, is_over_budget) } else { (None, true) };
        let Some(promise) = promise else { return Forecast { wait, ..Forecast::default() } };

        let wanted = Footprint::new(&graph, &promise.placement.holds);
        let holders = self.scene.holders.iter().map(|holder| (holder.ticket.attempt.job, &*holder.holds));
        let starting = self.verdicts.grants.iter().map(|grant| (grant.attempt.job, &*grant.holds));
        let before = |job: &Wanted| {
            let own = self.promises.get(job.id()).filter(|own| own.term().start <= promise.term().start)?;
            Some((job.id(), &*own.placement.holds))
        };
        let planned = self.jobs.iter().filter(|job| job.id() != id).filter_map(before);
        Forecast {
            wait,
            is_earliest: !is_complete || ahead > self.scene.settings.depth,
            shortages,
            holders: wanted.met_by(holders),
            ahead: wanted.met_by(starting.chain(planned)),
            ..at(&promise.placement.holds, promise.start())
        }
    }

    /// Gives the waiting jobs, and then this one, the earliest place left. Tells whether it got through them all.
    fn plan_up_to(
        &mut self,
        job: &Wanted,
        begin: Timestamp,
        is_over_budget: impl Fn() -> bool,
    ) -> (Option<Promise>, bool) {
        if let Some(promise) = self.promises.get(job.id()) {
            return (Some(promise.clone()), true);
        }
        self.scene.catch_up();
        let in_line = |wait: &Wait| matches!(wait, Wait::Resources | Wait::Behind(_) | Wait::WouldDelay(_));
        let waits = self.verdicts.waits.reasons.iter().filter(|(id, wait)| *id != job.id() && in_line(wait));
        let (waiting, mut from): (BTreeSet<JobId>, _) = (waits.map(|(id, _)| *id).collect(), self.scene.now);
        let mut planned = 0;
        for other in self.jobs.iter().filter(|other| waiting.contains(&other.id())) {
            if planned == MAX_PLANNED || is_over_budget() {
                break;
            }
            planned += 1;
            self.promises.withdraw(&mut self.scene, other.id());
            let Some(promise) = Promise::find(&self.scene, other, from, Timestamp::NEVER) else { continue };
            if self.scene.settings.policy == Policy::Fcfs {
                from = promise.start().unwrap_or(Timestamp::SOME_DAY);
            }
            self.promises.make(&mut self.scene, other.id(), promise);
        }
        (Promise::find(&self.scene, job, from.max(begin), Timestamp::NEVER), planned == waiting.len())
    }
}

/// The kinds of which less is free now than the job needs, wherever that is.
fn shortages(scene: &Scene, Wanted { shape, .. }: &Wanted) -> Vec<Shortage> {
    let mut needs = Amounts::default();
    for level in shape.variants.iter().take(1).flatten().map(|&root| shape.level(root)) {
        let instances = level.instances(scene.graph()).0;
        level.needs.iter().for_each(|&(kind, need)| needs.put(kind, need.saturating_mul(instances)));
    }
    let free = |kind: Kind| scene.machine.shards.iter().map(|shard| shard.summary()[kind.index()]).sum();
    let all = needs.iter().map(|(kind, needed)| Shortage { kind, needed, free: free(kind) });
    all.filter(|shortage| shortage.free < shortage.needed).collect()
}

/// Some holds, for asking who is in their way.
struct Footprint<'a> {
    graph: &'a Graph,
    holds: &'a [Hold],
    /// Every branch that they lie in.
    above: BTreeSet<VertexId>,
}

impl<'a> Footprint<'a> {
    fn new(graph: &'a Graph, holds: &'a [Hold]) -> Self {
        Self {
            graph,
            holds,
            above: holds.iter().flat_map(|hold| graph.lineage(hold.vertex).skip(1)).collect(),
        }
    }

    fn met_by<'b>(&self, jobs: impl Iterator<Item = (JobId, &'b [Hold])>) -> Vec<JobId> {
        let share = |vertex| {
            let near = self.graph.in_shard(self.holds, self.graph.shard_of(vertex));
            near.iter().find(|hold| hold.vertex == vertex).map_or(0, |hold| hold.share)
        };
        let meets = |&Hold { vertex, share: theirs }: &Hold| {
            share(vertex) & if self.graph[vertex].form == Form::Pool { u64::MAX } else { theirs } != 0
                || self.above.contains(&vertex)
                || self.graph.lineage(vertex).skip(1).any(|above| share(above) != 0)
        };
        let met: BTreeSet<_> =
            jobs.filter(|(_, holds)| holds.iter().any(meets)).map(|(job, _)| job).collect();
        met.into_iter().collect()
    }
}
