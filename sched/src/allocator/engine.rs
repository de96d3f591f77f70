//! What the allocator remembers from one pass to the next, and how it sets a pass up.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::advance_reservations::Blocking;
use super::backfill_reservations::BackfillReservations;
use super::budgets::Budgets;
use super::pass_state::{PassJob, PassState};
use super::pods::PodState;
use super::preemption_budget::PreemptionBudget;
use super::remote::NoFitCache;
use super::{Clock, Pass};
use crate::graph::{Graph, ResourceUnits};
use crate::job::QueuedJob;
use crate::ledger::{Ledger, Refusal, Reservation};
use crate::matcher::{MatchPolicy, Shape, Shapes};
use crate::plugin::Plugins;
use crate::queue::{PassJobs, PendingReason};
use crate::time::{StartTime, Timestamp};

/// Nothing here is needed after a failover, though promises are then made afresh.
#[derive(Default)]
pub struct Allocator {
    plugins: Plugins,
    clock: Option<Clock>,
    shapes: Option<(Arc<Graph>, Shapes)>,
    pub(super) caches: Caches,
}

#[derive(Default)]
pub(super) struct Caches {
    pub(super) dry: NoFitCache,
    pub(super) feasibility: FeasibilityCache,
    pub(super) promises: BackfillReservations,
    pub(super) trials: PreemptionBudget,
    pub(super) budgets: Budgets,
}

impl Allocator {
    pub fn new(plugins: Plugins) -> Self {
        Self { plugins, ..Self::default() }
    }

    /// One whose passes spend only a few milliseconds on any one user's jobs that cannot start.
    pub fn with_clock(self, clock: Clock) -> Self {
        Self { clock: Some(clock), ..self }
    }

    /// Starts a pass. It copies what it needs, so the ledger is free again afterwards.
    pub fn begin_pass(
        &mut self,
        ledger: &Ledger,
        pass_jobs: &PassJobs,
        now: Timestamp,
    ) -> Result<Pass, Refusal> {
        let began = self.clock.map(|clock| clock());
        let tickets = pass_jobs.jobs.iter().filter_map(|&attempt| ledger.queued_job(attempt));
        let (gangs, tickets): (Vec<_>, Vec<_>) = tickets.partition(|queued| queued.spec.gang().is_some());
        let mut state = self.state(ledger, now)?;
        let may_preempt = |queued: &QueuedJob| {
            let spec = &queued.spec;
            ledger.lowest_urgency().is_some_and(|lowest| {
                lowest < spec.urgency
                    || state.running_totals.owed(&state.queues, &spec.queue, &spec.size).next().is_some()
            })
        };
        let jobs = self.compile(&state, tickets);
        let mut compiled = jobs.iter().flatten();
        let concerns_plugins = compiled.clone().any(|job| self.plugins.concern(&job.queued.spec));
        let preemptor = compiled.find(|job| state.settings.preempt && may_preempt(&job.queued));
        self.caches.trials.need_all_holders &= preemptor.is_some();
        if concerns_plugins || self.caches.trials.need_all_holders {
            state.survey(ledger);
        } else if let Some(job) = preemptor {
            state.sample(ledger, job);
        }
        let pod_state = PodState::survey(ledger, state.graph(), &gangs);
        self.caches.budgets.begin_pass(self.clock, began, state.index);
        let mut pass = Pass::new(state, jobs, std::mem::take(&mut self.caches)).with_pods(pod_state, gangs);
        let in_depth = ledger.settings().depth.saturating_sub(pass_jobs.held_back.len());
        pass.past_depth = pass_jobs.jobs.iter().skip(in_depth).map(|attempt| attempt.job).collect();
        pass.decisions.pending_reasons.reasons.extend_from_slice(&pass_jobs.held_back);
        Ok(pass)
    }

    /// Another that has made the same promises, so that a forecast holds this one up no longer than that takes.
    pub fn fork(&self) -> Self {
        let memory = Caches { promises: self.caches.promises.clone(), ..Caches::default() };
        let shapes = self.shapes.as_ref().map(|(graph, _)| (graph.clone(), Shapes::new(graph.clone())));
        Self { plugins: self.plugins.clone(), clock: None, shapes, caches: memory }
    }

    pub(super) fn state(&self, ledger: &Ledger, now: Timestamp) -> Result<PassState, Refusal> {
        PassState::of(ledger, self.plugins.clone(), now.max(ledger.now()))
    }

    /// A request that the machine's graph no longer allows comes back as it was.
    pub(super) fn compile(
        &mut self,
        state: &PassState,
        tickets: Vec<QueuedJob>,
    ) -> Vec<Result<PassJob, QueuedJob>> {
        if self.shapes.take_if(|(graph, _)| !Arc::ptr_eq(graph, state.graph())).is_some() {
            self.caches = Caches::default();
        }
        let (_, shapes) =
            self.shapes.get_or_insert_with(|| (state.graph().clone(), Shapes::new(state.graph().clone())));
        // Like jobs share their spec, and its address is far cheaper to look up than a request.
        let mut seen = BTreeMap::new();
        let barred = Arc::<[ResourceUnits]>::default();
        let compile = |queued: QueuedJob| {
            let fresh = || (queued.spec.clone(), shapes.get(&state.queues.request(&queued.spec)).ok());
            match seen.entry(Arc::as_ptr(&queued.spec).addr()).or_insert_with(fresh).1.clone() {
                Some(shape) => Ok(PassJob { queued, shape, barred: barred.clone() }),
                None => Err(queued),
            }
        };
        tickets.into_iter().map(compile).collect()
    }

    /// Takes back what a plan learned. Call it before proposing, so that the ledger has its racks to itself again.
    pub fn learn(&mut self, pass: Pass) {
        self.caches = pass.into_memory();
    }

    /// Some of the last plan's grants were not committed, so racks that it found full may not be.
    pub fn invalidate(&mut self) {
        self.caches.dry = NoFitCache::default();
    }
}

/// Tells a job that waits for other jobs to end from one that would wait even then.
#[derive(Default)]
pub(super) struct FeasibilityCache {
    /// The machine's losses, and the advance reservations, that `known` holds for.
    basis: (u64, Arc<[Arc<Reservation>]>),
    /// By the address of the shape, which the value keeps from being reused.
    known: BTreeMap<(usize, Blocking), Arc<Shape>>,
}

impl FeasibilityCache {
    const CAPACITY: usize = 4096;

    pub(super) fn refresh(&mut self, state: &PassState) {
        let basis = (state.machine.losses, state.windows.all.clone());
        if std::mem::replace(&mut self.basis, basis) != self.basis || self.known.len() > Self::CAPACITY {
            self.known.clear();
        }
    }

    /// The job's own reason not to start, if it has one.
    pub(super) fn reason(&mut self, state: &PassState, job: &PassJob) -> Option<PendingReason> {
        let when = job.starting(state.now);
        let key = (Arc::as_ptr(&job.shape).addr(), state.windows.barring(job, when));
        if job.barred.is_empty() && self.known.contains_key(&key) {
            return None;
        }
        let some_day = StartTime::later(Timestamp::SOME_DAY, None);
        let fits = |avoid: &[_]| {
            state.machine.place_avoiding(&job.shape, MatchPolicy::FIRST, some_day, avoid).is_some()
        };
        if fits(&state.windows.fence(job, when, &[])) {
            self.known.insert(key, job.shape.clone());
            return None;
        }
        let windows = || key.1.iter().map(|&position| &state.windows.all[position]);
        Some(match windows().find(|window| !fits(&window.nodes)).or(windows().next()) {
            _ if !job.barred.is_empty() => PendingReason::Plugin(state.runner(job).objection(&job.barred)),
            Some(window) if fits(&[]) => PendingReason::Reserved(window.name.clone()),
            _ => PendingReason::Unavailable,
        })
    }
}
