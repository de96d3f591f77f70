//! One pass in progress: a state machine that is told the racks' answers.
//!
//! The shards place jobs until one has to wait. What needs the whole machine at every step (backfill,
//! promises, plugins and preemption) is worked out on the scene's copy of it.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::backfill::Backfill;
use super::backfill_reservations::BackfillReservations;
use super::budgets::Budgets;
use super::engine::{Caches, FeasibilityCache};
use super::pass_state::{PassJob, PassState};
use super::plugins::{Basis, PassPlugins};
use super::pods::PodState;
use super::preemption_budget::PreemptionBudget;
use super::remote::Remote;
use super::{Decisions, preempt};
use crate::graph::{Amounts, ShardId};
use crate::job::{JobId, QueuedJob};
use crate::ledger::Grant;
use crate::matcher;
use crate::matcher::{Placement, Shard};
use crate::policy::QueuePolicy;
use crate::queue::PendingReason;
use crate::rack::{Answers, RackRequest};
use crate::time::Timestamp;

/// How many jobs to run ahead on guesses. More wastes work whenever a guess is wrong.
const LOOKAHEAD: usize = 64;
/// A pass stops once its grants have this many holds, which bounds the size of their log entry.
const MAX_GRANTED_UNITS: usize = 1 << 16;

pub struct Pass {
    pub(super) state: PassState,
    pub(super) promises: BackfillReservations,
    pub(super) jobs: Vec<PassJob>,
    pub(super) decisions: Decisions,
    /// Set for a forecast, which asks no shard, and in which only the last job may preempt.
    pub(super) is_rehearsal: bool,
    /// In a forecast, the queue manager's reason not to start the last job.
    pub(super) held_back: Option<PendingReason>,
    /// The first job that waits for room, with any start that it is promised.
    first: Option<(QueuedJob, Timestamp)>,
    /// Waiting jobs with labels or `--avoid`, one of each kind.
    apart: Vec<PassJob>,
    /// The jobs beyond `queue.depth`. The round has left out some that come before them.
    pub(super) past_depth: BTreeSet<JobId>,
    feasibility: FeasibilityCache,
    backfill: Backfill,
    /// What lies above the racks, with this pass's grants.
    trunk: Arc<Shard>,
    racks: Remote,
    /// The first job without a final decision, once the pass has begun, and how many exchanges it has taken.
    next: Option<usize>,
    exchanges: u32,
    resources: usize,
    trials: PreemptionBudget,
    budgets: Budgets,
    /// The last job that plugins kept waiting, and how many had been granted then. Its like need no second look.
    objection: Option<(PassJob, usize, PendingReason)>,
    /// The jobs of pods, until their turn has come.
    pub(super) pods: Option<(PodState, Vec<QueuedJob>)>,
}

impl Pass {
    pub(super) fn new(state: PassState, compiled: Vec<Result<PassJob, QueuedJob>>, memory: Caches) -> Self {
        let Caches { dry, feasibility, promises, trials, budgets } = memory;
        let mut decisions = Decisions::default();
        let mut unfit = |queued: QueuedJob| {
            decisions.pending_reasons.reasons.push((queued.attempt.job, PendingReason::Unavailable))
        };
        let jobs = compiled.into_iter().filter_map(|job| job.map_err(&mut unfit).ok());
        let jobs = jobs.collect();
        let trunk = state.machine.shards[0].clone();
        let racks = Remote::new(&state.machine, dry);
        let (is_rehearsal, backfill, next, exchanges, resources, objection) = Default::default();
        Self {
            state,
            promises,
            jobs,
            decisions,
            is_rehearsal,
            held_back: None,
            first: None,
            apart: Vec::new(),
            past_depth: BTreeSet::new(),
            feasibility,
            backfill,
            trunk,
            racks,
            next,
            exchanges,
            resources,
            trials,
            budgets,
            objection,
            pods: None,
        }
    }

    pub(super) fn with_pods(self, pod_state: PodState, jobs: Vec<QueuedJob>) -> Self {
        Self { pods: (!jobs.is_empty()).then_some((pod_state, jobs)), ..self }
    }

    pub(super) fn into_memory(self) -> Caches {
        Caches {
            dry: self.racks.into_dry(),
            feasibility: self.feasibility,
            promises: self.promises,
            trials: self.trials,
            budgets: self.budgets,
        }
    }

    fn begin(&mut self) -> usize {
        self.trials.begin_pass(&self.state);
        self.feasibility.refresh(&self.state);
        self.jobs.retain(|job| match self.feasibility.reason(&self.state, job) {
            Some(reason) => {
                self.decisions.pending_reasons.reasons.push((job.id(), reason));
                false
            }
            None => true,
        });
        self.promises.resume(&mut self.state, &self.jobs);
        0
    }

    /// Decides all that the answers so far allow, and returns what to ask next: nothing, once done.
    pub fn advance(&mut self) -> Vec<(ShardId, RackRequest)> {
        let mut next = self.next.unwrap_or_else(|| self.begin());
        // Guesses that keep missing would find the racks one by one. Expecting nothing asks them all.
        self.racks.rewind(self.exchanges >= 2);
        let basis = Basis::of(&self.state);
        let mut plugins = PassPlugins::new(&basis);
        while next < self.jobs.len() && !self.is_over(next) {
            let Some(verdict) = self.decide(&mut plugins, next) else {
                (self.next, self.exchanges) = (Some(next), self.exchanges + 1);
                return self.racks.scripts();
            };
            self.carry_out(&mut plugins, next, verdict);
            (next, self.exchanges) = (next + 1, 0);
        }
        if let Some((pod_state, jobs)) = self.pods.take() {
            pod_state.decide(
                &mut self.state,
                &jobs,
                &mut self.decisions,
                MAX_GRANTED_UNITS.saturating_sub(self.resources),
            );
        }
        let is_unfinished =
            self.trials.are_unfinished(&self.state) || self.budgets.are_unfinished(self.state.index);
        let again = is_unfinished.then_some(self.state.now);
        (self.next, self.decisions.pending_reasons.wake) =
            (Some(next), again.or_else(|| self.promises.wake(self.state.now)));
        Vec::new()
    }

    /// Whether what it has decided must be committed before any more is. That commit causes the next pass.
    fn is_over(&self, next: usize) -> bool {
        // Until some job waits for room, the first in line may be one that the round has left out.
        let would_overtake = self.first.is_none() && self.past_depth.contains(&self.jobs[next].id());
        let should_end = !self.decisions.grants.is_empty() && (would_overtake || self.budgets.is_pass_over());
        self.resources >= MAX_GRANTED_UNITS || self.decisions.preemption.is_some() || should_end
    }

    fn is_for_shards(&self, job: &PassJob) -> bool {
        let is_first_in_line = !self.backfill.has_head() && self.promises.is_empty();
        is_first_in_line && !self.is_rehearsal && !self.state.plugins.concern(&job.queued.spec)
    }

    /// `None` if it rests on guesses.
    fn decide(
        &mut self,
        plugins: &mut PassPlugins<'_>,
        position: usize,
    ) -> Option<Result<Placement, PendingReason>> {
        let job = &self.jobs[position];
        if let Some(limit) = self.state.limit(&job.queued, &job.queued.spec.size) {
            return Some(Err(limit));
        }
        if let Some(reason) = self.budgets.skip(job, self.first.is_some()) {
            return Some(Err(reason));
        }
        let began = self.budgets.now();
        if self.is_for_shards(job) {
            match ask(&self.state, &self.trunk, &mut self.racks, job) {
                guess if self.racks.has_guessed() => {
                    self.run_ahead(position, guess);
                    return None;
                }
                Some(placement) => return Some(Ok(placement)),
                None => {}
            }
        }
        let verdict = self.decide_here(plugins, position);
        match &verdict {
            Ok(_) => self.budgets.charge_placement(began),
            Err(reason) => self.budgets.charge(&self.jobs[position], began, reason),
        }
        Some(verdict)
    }

    fn decide_here(
        &mut self,
        plugins: &mut PassPlugins<'_>,
        position: usize,
    ) -> Result<Placement, PendingReason> {
        let job = &mut self.jobs[position];
        let state = &mut self.state;
        state.catch_up();
        if state.plugins.concern(&job.queued.spec) {
            let is_alike = |(other, grants, _): &&(PassJob, usize, PendingReason)| {
                *grants == self.decisions.grants.len()
                    && Arc::ptr_eq(&other.shape, &job.shape)
                    && other.queued.spec == job.queued.spec
                    && other.queued.user == job.queued.user
            };
            self.objection.as_ref().filter(is_alike).map_or(Ok(()), |(.., reason)| Err(reason.clone()))?;
            job.barred = plugins.of(state, job).barred().into();
            if let Some(reason) = self.feasibility.reason(state, job) {
                self.objection = Some((job.clone(), self.decisions.grants.len(), reason.clone()));
                return Err(reason);
            }
        }
        self.apply_policy(plugins, position)
    }

    fn apply_policy(
        &mut self,
        plugins: &mut PassPlugins<'_>,
        position: usize,
    ) -> Result<Placement, PendingReason> {
        let job = &self.jobs[position];
        let state = &mut self.state;
        match state.settings.policy {
            QueuePolicy::Fcfs | QueuePolicy::Easy => self.backfill.decide(state, plugins, job),
            QueuePolicy::Hybrid | QueuePolicy::Conservative => {
                let placement = self.promises.decide(state, plugins, job)?;
                let end = state.now.after(job.limit());
                // It must leave the first job room under their limits too.
                match &self.first {
                    Some((first, start))
                        if (end > *start || end == Timestamp::SOME_DAY)
                            && state.running_totals.is_short_for_both(&state.queues, first, &job.queued) =>
                    {
                        Err(PendingReason::WouldDelay(first.attempt.job))
                    }
                    _ => Ok(placement),
                }
            }
        }
    }

    /// Refuses a placement that would keep an earlier job of its user's off nodes by `--avoid`, which could starve it.
    fn check_apart(&self, position: usize, placement: Placement) -> Result<Placement, PendingReason> {
        let queued = &self.jobs[position].queued;
        let graph = self.state.graph();
        let is_delayed = |earlier: &&PassJob| {
            let mut nodes = placement.resources.iter().filter_map(|units| graph.node_of(units.vertex));
            earlier.queued.user == queued.user
                && earlier.queued.spec.placement_rules.clash(&queued.spec.placement_rules)
                && nodes.any(|node| earlier.shape.allows(node))
        };
        match self.apart.iter().find(is_delayed) {
            Some(earlier) => Err(PendingReason::WouldDelay(earlier.id())),
            None => Ok(placement),
        }
    }

    /// Notes a job that later ones must not delay.
    fn note_waiting(&mut self, position: usize, reason: &PendingReason) {
        let job = &self.jobs[position];
        let placement_rules = &job.queued.spec.placement_rules;
        let lacks_room = matches!(reason, PendingReason::Resources | PendingReason::Promised(_));
        if lacks_room && self.first.is_none() {
            self.first = Some((job.queued.clone(), reason.start().unwrap_or(Timestamp::SOME_DAY)));
        }
        // One with `--near` may be waiting for the very job that comes after it.
        let is_kept_apart = matches!(reason, PendingReason::Plugin(_)) && placement_rules.near.is_empty();
        let can_clash = !placement_rules.avoid.is_empty() || !placement_rules.labels.is_empty();
        let is_alike = |other: &PassJob| {
            other.queued.user == job.queued.user
                && Arc::ptr_eq(&other.shape, &job.shape)
                && other.queued.spec.placement_rules == *placement_rules
        };
        if (lacks_room || is_kept_apart) && can_clash && !self.apart.iter().any(is_alike) {
            self.apart.push(job.clone());
        }
    }

    /// Plays the next jobs on guesses, only to find out which questions they will raise.
    fn run_ahead(&mut self, position: usize, mut guess: Option<Placement>) {
        let mut trunk = self.trunk.clone();
        let most = if self.exchanges < 2 { LOOKAHEAD } else { 0 };
        for [job, next] in self.jobs[position..].array_windows().take(most) {
            let Some(placement) = guess.filter(|_| self.is_for_shards(next)) else { return };
            book(&self.state, &mut trunk, &mut self.racks, job, &placement);
            guess = ask(&self.state, &trunk, &mut self.racks, next);
        }
    }

    /// A placement with its size. On an uneven or partly full machine, that can be more than was expected.
    fn measure(&self, position: usize, placement: Placement) -> Result<(Placement, Amounts), PendingReason> {
        let size = Amounts::of(self.state.graph(), &placement.resources);
        self.state.limit(&self.jobs[position].queued, &size).map_or(Ok((placement, size)), Err)
    }

    /// Tries again on idle nodes alone, as on the empty machine that the job was measured on.
    fn pack(&mut self, plugins: &mut PassPlugins<'_>, position: usize) -> Option<(Placement, Amounts)> {
        self.state.catch_up();
        let state = &self.state;
        let job = &mut self.jobs[position];
        let graph = state.graph();
        let when = job.starting(state.now);
        let busy = graph.nodes().filter(|&node| !state.machine.shard_of(node).is_idle(node, when));
        let mut barred = busy.map(|node| graph.all_of(node)).chain(job.barred.iter().copied()).collect();
        graph.normalize(&mut barred);
        job.barred = barred.into();
        state.place(job, when, &[])?;
        self.apply_policy(plugins, position).and_then(|placement| self.measure(position, placement)).ok()
    }

    fn carry_out(
        &mut self,
        plugins: &mut PassPlugins<'_>,
        position: usize,
        verdict: Result<Placement, PendingReason>,
    ) {
        let verdict = verdict.and_then(|placement| self.check_apart(position, placement));
        let sized = verdict.and_then(|placement| {
            self.measure(position, placement).or_else(|limit| self.pack(plugins, position).ok_or(limit))
        });
        let job = &self.jobs[position];
        match sized {
            Ok((placement, size)) => {
                book(&self.state, &mut self.trunk, &mut self.racks, job, &placement);
                self.state.grant(&job.queued, &placement.resources, &size);
                self.resources += placement.resources.len();
                let attempt = job.queued.attempt;
                let resources = placement.resources;
                let seats = placement.task_slots;
                self.decisions.grants.push(Grant { attempt, resources, task_slots: seats });
            }
            Err(reason) => {
                self.decisions.pending_reasons.reasons.push((job.id(), reason.clone()));
                self.note_waiting(position, &reason);
                let may_try = !self.is_rehearsal || position + 1 == self.jobs.len();
                if may_try && self.state.settings.preempt {
                    self.look_for_victims(position, &reason);
                }
            }
        }
        self.racks.settle();
    }

    fn look_for_victims(&mut self, position: usize, reason: &PendingReason) {
        let job @ PassJob { queued: QueuedJob { user, spec, .. }, .. } = &self.jobs[position];
        let state = &mut self.state;
        let could_help = match reason {
            PendingReason::Limit(_) => {
                state.running_totals.may_reclaim(&state.queues, (&spec.queue, *user), &spec.size)
            }
            other => !matches!(other, PendingReason::Behind(_)),
        };
        let has_holders = state.is_sample || !state.holders.is_empty();
        if !could_help || !has_holders || !self.trials.admit(job) {
            return;
        }
        state.catch_up();
        let reservation = self.promises.withdraw(state, job.id());
        let spoken_for = self.backfill.spoken_for(state, job, preempt::latest_end(state, job));
        self.decisions.preemption = preempt::choose(state, job, spoken_for);
        match self.decisions.preemption {
            Some(_) => self.trials.need_all_holders = false,
            None if state.is_sample => self.trials.repeat_with_all_holders(),
            None => {}
        }
        if let Some(reservation) = reservation {
            self.promises.make(state, job.id(), reservation);
        }
    }

    /// Takes in a rack's answers to the script that [`Self::advance`] gave it.
    pub fn absorb(&mut self, shard: ShardId, answers: Answers) -> Result<(), String> {
        self.racks.absorb(shard, answers).ok_or_else(|| "a shard's answers do not match its questions".into())
    }

    /// The final decisions so far. They stand even if the plan is abandoned.
    pub fn take_decisions(&mut self) -> Decisions {
        std::mem::take(&mut self.decisions)
    }
}

fn ask(state: &PassState, trunk: &Shard, racks: &mut Remote, job: &PassJob) -> Option<Placement> {
    let when = job.starting(state.now);
    matcher::place(
        trunk,
        racks,
        &job.shape,
        state.settings.matching,
        when,
        &state.windows.fence(job, when, &[]),
    )
}

fn book(state: &PassState, trunk: &mut Arc<Shard>, racks: &mut Remote, job: &PassJob, placement: &Placement) {
    let own = state.graph().in_shard(&placement.resources, ShardId::TRUNK);
    let interval = state.interval(&job.queued);
    if !own.is_empty() {
        Arc::make_mut(trunk).book(own, interval);
    }
    racks.book(placement, interval);
}
