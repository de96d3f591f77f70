//! What the allocator remembers from one pass to the next, and how it sets a pass up.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::amendments::Shortages;
use super::backfill::BackfillCache;
use super::backfill_reservations::BackfillReservations;
use super::budgets::Budgets;
use super::feasibility::FeasibilityCache;
use super::pass_state::{PassJob, PassState};
use super::pods::{KeptNodes, PodState};
use super::preempt::PreemptionBudget;
use super::remote::NoFitCache;
use super::{Clock, Pass};
use crate::graph::Graph;
use crate::job::QueuedJob;
use crate::ledger::{Ledger, Refusal};
use crate::matcher::Shapes;
use crate::plugin::Plugins;
use crate::queue::PassJobs;
use crate::time::Timestamp;

/// Sets up scheduling passes, and keeps caches between them. None of this state is replicated: after a
/// failover a new allocator starts empty, and makes backfill reservations afresh.
#[derive(Default)]
pub struct Allocator {
    plugins: Plugins,
    clock: Option<Clock>,
    /// Compiled requests, with the graph that they were compiled for.
    shapes: Option<(Arc<Graph>, Shapes)>,
    pub(super) caches: Caches,
}

/// The state that one pass hands on to the next.
#[derive(Default)]
pub(super) struct Caches {
    pub(super) no_fit: NoFitCache,
    pub(super) backfill: BackfillCache,
    pub(super) feasibility: FeasibilityCache,
    pub(super) backfill_reservations: BackfillReservations,
    pub(super) preemption_budget: PreemptionBudget,
    pub(super) budgets: Budgets,
    pub(super) kept_nodes: KeptNodes,
}

impl Allocator {
    pub fn new(plugins: Plugins) -> Self {
        Self { plugins, ..Self::default() }
    }

    /// Gives the allocator a clock. Its passes then spend only a few milliseconds on any one user's jobs that
    /// cannot start.
    pub fn with_clock(self, clock: Clock) -> Self {
        Self { clock: Some(clock), ..self }
    }

    /// Sets up a pass over `pass_jobs`. The pass copies what it needs, and does not borrow the ledger.
    pub fn begin_pass(
        &mut self,
        ledger: &Ledger,
        pass_jobs: &PassJobs,
        now: Timestamp,
    ) -> Result<Pass, Refusal> {
        let began = self.clock.map(|clock| clock());
        let mut batch_jobs = Vec::with_capacity(pass_jobs.jobs.len());
        batch_jobs.extend(ledger.queued_jobs(&pass_jobs.jobs));
        let gangs = Vec::from_iter(batch_jobs.extract_if(.., |queued| queued.spec.gang().is_some()));
        let mut state = self.state(ledger, now)?;
        let may_preempt = |queued: &QueuedJob| {
            let spec = &queued.spec;
            ledger.lowest_urgency().is_some_and(|lowest| {
                lowest < spec.urgency
                    || state.running_totals.is_within_guarantee(&state.queues, &spec.queue, &spec.size)
            })
        };
        let jobs = self.compile(&state, batch_jobs);
        let shortages =
            self.shapes.as_mut().map(|(_, shapes)| Shortages::of(ledger, &state, shapes)).unwrap_or_default();
        let mut compiled = jobs.iter().flatten();
        let concerns_plugins = compiled.clone().any(|job| job.concerns_plugins)
            || shortages.specs().any(|spec| self.plugins.concern(spec));
        let allows_preemption = state.queues.allow_preemption(&state.settings);
        let preemptor = compiled.find(|job| allows_preemption && may_preempt(&job.queued));
        self.caches.preemption_budget.needs_all_jobs &= preemptor.is_some();
        if concerns_plugins || self.caches.preemption_budget.needs_all_jobs {
            state.load_all_jobs(ledger);
        } else if let Some(job) = preemptor {
            state.load_sample(ledger, job);
        }
        let pod_state = PodState::of(ledger, state.graph(), &gangs);
        self.caches.budgets.begin_pass(self.clock, began, state.index);
        let mut pass = Pass::new(state, jobs, std::mem::take(&mut self.caches)).with_pods(pod_state, gangs);
        pass.shortages = shortages;
        pass.backfill_ranks = pass_jobs.backfill_ranks.iter().copied().collect();
        let in_depth = ledger.settings().depth.saturating_sub(pass_jobs.held_back.len());
        pass.past_depth = pass_jobs.jobs.iter().skip(in_depth).map(|attempt| attempt.job).collect();
        pass.decisions.pending_reasons.reasons.extend_from_slice(&pass_jobs.held_back);
        Ok(pass)
    }

    /// Returns a separate allocator with the same plugins and backfill reservations. A forecast runs on the
    /// copy, so that it does not hold up real passes.
    pub fn fork(&self) -> Self {
        let caches =
            Caches { backfill_reservations: self.caches.backfill_reservations.clone(), ..Caches::default() };
        let shapes = self.shapes.as_ref().map(|(graph, _)| (graph.clone(), Shapes::new(graph.clone())));
        Self { plugins: self.plugins.clone(), clock: None, shapes, caches }
    }

    /// Copies the ledger's state for a pass. The pass's time is never earlier than the ledger's.
    pub(super) fn state(&self, ledger: &Ledger, now: Timestamp) -> Result<PassState, Refusal> {
        Ok(PassState::new(
            ledger.resource_state()?.clone(),
            ledger,
            self.plugins.clone(),
            now.max(ledger.now()),
        ))
    }

    /// Compiles each job's request into a shape. A job whose request does not suit the current graph comes
    /// back as an `Err`. A change of graph clears all the caches.
    pub(super) fn compile(
        &mut self,
        state: &PassState,
        queued_jobs: Vec<QueuedJob>,
    ) -> Vec<Result<PassJob, QueuedJob>> {
        if self.shapes.take_if(|(graph, _)| !Arc::ptr_eq(graph, state.graph())).is_some() {
            self.caches = Caches::default();
        }
        let (_, shapes) =
            self.shapes.get_or_insert_with(|| (state.graph().clone(), Shapes::new(state.graph().clone())));
        // The shapes of requests that a queue's constraint has changed, by the address of their spec.
        let mut seen = FxHashMap::default();
        let has_constraints = state.queues.configs.values().any(|config| config.requires.is_some());
        let compile = |queued: QueuedJob| {
            let spec = &queued.spec;
            let shape = if has_constraints {
                // The result keeps each spec alive, so that no other spec can get its address.
                let shape = seen.entry(Arc::as_ptr(spec).addr());
                shape.or_insert_with(|| shapes.get(&state.queues.request(spec)).ok()).clone()
            } else {
                shapes.get(&spec.request).ok()
            };
            match shape {
                Some(shape) => Ok(PassJob::new(queued, shape, &state.plugins)),
                None => Err(queued),
            }
        };
        queued_jobs.into_iter().map(compile).collect()
    }

    /// Ends a pass and takes back its caches. Call this before proposing the pass's decisions: the ledger's
    /// shards are copied on write for as long as a pass shares them.
    pub fn end_pass(&mut self, pass: Pass) {
        self.caches = pass.into_caches();
    }

    /// Forgets which racks were full. Call this if some grants of the last pass were not committed, since the
    /// pass counted their resources as taken.
    pub fn invalidate(&mut self) {
        self.caches.no_fit = NoFitCache::default();
    }
}
