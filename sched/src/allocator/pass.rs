//! The main loop of a scheduling pass: a state machine that sends requests to the rack shards and takes in
//! their answers.
//!
//! The shards search for the jobs that start now. Plans for later starts, plugins and preemption need the
//! whole cluster at every step, so they work on the pass's own copy of it, in [`PassState`].

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::amendments::Shortages;
use super::backfill::Backfill;
use super::backfill_reservations::BackfillReservations;
use super::budgets::Budgets;
use super::engine::Caches;
use super::feasibility::FeasibilityCache;
use super::pass_state::{PassJob, PassState};
use super::placer::{Placer, Unplaced, ask};
use super::plugins::{PassPlugins, PluginInputs};
use super::pods::{KeptNodes, PodState};
use super::preempt::PreemptionBudget;
use super::remote::RemoteRacks;
use super::{Decisions, preempt};
use crate::graph::{Amounts, ShardId};
use crate::job::{JobId, QueuedJob};
use crate::ledger::Grant;
use crate::matcher::Placement;
use crate::policy::QueuePolicy;
use crate::queue::{BackfillRank, PendingReason};
use crate::rack::{Answers, RackRequest};
use crate::time::Timestamp;

/// How many jobs to place on guessed answers, so that their queries share one round trip. A larger number
/// wastes more work whenever a guess is wrong.
const LOOKAHEAD: usize = 64;
/// After this many round trips for one job, the pass stops guessing and queries every rack that might suit
/// it.
const MAX_GUESSED_ROUND_TRIPS: u32 = 2;
/// A pass stops once its grants have this many `ResourceUnits` entries, which bounds the size of their log
/// entry.
const MAX_GRANTED_UNITS: usize = 1 << 16;

/// One scheduling pass in progress.
///
/// Call [`Self::advance`], send the requests that it returns, and give each reply to [`Self::absorb`]. Repeat
/// until `advance` returns no requests, then call [`Self::take_decisions`].
pub struct Pass {
    pub(super) state: PassState,
    pub(super) backfill_reservations: BackfillReservations,
    /// The jobs to decide about, in queue order, without the jobs of pods.
    pub(super) jobs: Vec<PassJob>,
    pub(super) decisions: Decisions,
    /// Whether this pass is for a forecast. It then asks no shard, and only its last job may preempt.
    pub(super) is_dry_run: bool,
    /// In a forecast, the queue manager's reason not to start the last job.
    pub(super) held_back: Option<PendingReason>,
    /// The first job that waits for resources, with its reserved start or else [`Timestamp::SOME_DAY`].
    first_waiting: Option<(QueuedJob, Timestamp)>,
    /// The waiting jobs that have labels or `--avoid`: one for each user, shape and set of placement rules.
    waiting_with_labels: Vec<PassJob>,
    /// The jobs beyond `queue.depth`. The queue manager may have left out jobs that come before them.
    pub(super) past_depth: FxHashSet<JobId>,
    feasibility: FeasibilityCache,
    pub(super) backfill: Backfill,
    /// Under `adaptive`, the order in which to try the jobs behind the head. Empty once they are in that
    /// order.
    pub(super) backfill_ranks: FxHashMap<JobId, BackfillRank>,
    pub(super) shortages: Shortages,
    /// Whether the pass has booked resources that the rack shards know nothing of.
    pub(super) has_booked_locally: bool,
    /// The earliest time at which a job stops waiting for fewer switches.
    switch_wait_end: Option<Timestamp>,

    racks: RemoteRacks,
    /// The position in `jobs` of the first job without a final decision. `None` until the pass has begun.
    next: Option<usize>,
    /// How many round trips to the shards the job at `next` has needed so far.
    round_trips: u32,
    /// The clock's reading when the pass came to the job at `next`.
    began: Option<Duration>,
    /// The number of `ResourceUnits` entries in this pass's grants.
    granted_units: usize,
    preemption_budget: PreemptionBudget,
    budgets: Budgets,
    last_rejection: Option<PluginRejection>,
    /// The jobs of Kubernetes pods, which are placed last. `None` if there are none, or once that is done.
    pub(super) pods: Option<(PodState, Vec<QueuedJob>)>,
    kept_nodes: KeptNodes,
}

/// A job for which the plugins left too few nodes. An identical job gets the same reason without a search, as
/// long as the pass has made no grant since.
struct PluginRejection {
    job: PassJob,
    /// How many grants the pass had made.
    grants: usize,
    reason: PendingReason,
}

impl Pass {
    /// A job that is an `Err` in `compiled` gets the pending reason `Unavailable` at once.
    pub(super) fn new(state: PassState, compiled: Vec<Result<PassJob, QueuedJob>>, caches: Caches) -> Self {
        let Caches {
            no_fit,
            backfill,
            feasibility,
            backfill_reservations,
            preemption_budget,
            budgets,
            kept_nodes,
        } = caches;
        let mut decisions = Decisions::default();
        decisions.pending_reasons.reasons.reserve(compiled.len());
        let mut jobs = Vec::with_capacity(compiled.len());
        for job in compiled {
            match job {
                Ok(job) => jobs.push(job),
                Err(queued) => {
                    decisions.pending_reasons.reasons.push((queued.attempt.job, PendingReason::Unavailable))
                }
            }
        }

        let racks = RemoteRacks::new(&state.resource_state, no_fit);
        Self {
            state,
            backfill_reservations,
            jobs,
            decisions,
            is_dry_run: false,
            held_back: None,
            first_waiting: None,
            waiting_with_labels: Vec::new(),
            past_depth: FxHashSet::default(),
            feasibility,
            backfill: Backfill::new(backfill),
            backfill_ranks: FxHashMap::default(),
            shortages: Shortages::default(),
            has_booked_locally: false,
            switch_wait_end: None,
            racks,
            next: None,
            round_trips: 0,
            began: None,
            granted_units: 0,
            preemption_budget,
            budgets,
            last_rejection: None,
            pods: None,
            kept_nodes,
        }
    }

    pub(super) fn with_pods(mut self, pod_state: PodState, jobs: Vec<QueuedJob>) -> Self {
        if !jobs.is_empty() {
            self.pods = Some((pod_state, jobs));
        }
        self
    }

    pub(super) fn into_caches(self) -> Caches {
        Caches {
            no_fit: self.racks.into_no_fit_cache(),
            backfill: self.backfill.cache,
            feasibility: self.feasibility,
            backfill_reservations: self.backfill_reservations,
            preemption_budget: self.preemption_budget,
            budgets: self.budgets,
            kept_nodes: self.kept_nodes,
        }
    }

    /// Drops the jobs that no running job's end would let start, replaces lost nodes, and books the last pass's
    /// backfill reservations.
    fn begin(&mut self) {
        self.preemption_budget.begin_pass(&self.state);
        self.feasibility.refresh(&self.state);
        self.jobs.retain(|job| match self.feasibility.reason(&self.state, job) {
            Some(reason) => {
                self.decisions.pending_reasons.reasons.push((job.id(), reason));
                false
            }
            None => true,
        });
        self.replace_lost_nodes();
        self.backfill_reservations.resume(&mut self.state, &self.jobs);
    }

    /// Decides about as many jobs as the answers so far allow. Returns the requests to send to the shards
    /// next, which are none once the pass is done.
    pub fn advance(&mut self) -> Vec<(ShardId, RackRequest)> {
        if self.next.is_none() {
            self.begin();
        }
        let mut next = self.next.unwrap_or(0);
        // Wrong guesses would reach the racks one round trip at a time. Guessing that no rack has room
        // queries all of them at once.
        self.racks.rewind(self.round_trips >= MAX_GUESSED_ROUND_TRIPS);
        let inputs = PluginInputs::of(&self.state);
        let mut plugins = PassPlugins::new(&inputs);
        while next < self.jobs.len() && !self.is_over(next) {
            let Some(decision) = self.decide(&mut plugins, next) else {
                self.next = Some(next);
                self.round_trips += 1;
                return self.racks.requests();
            };
            self.carry_out(&mut plugins, next, decision);
            next += 1;
            self.round_trips = 0;
            self.sort_for_backfill(next);
        }
        self.next = Some(next);
        if let Some((pod_state, jobs)) = self.pods.take() {
            let max_units = MAX_GRANTED_UNITS.saturating_sub(self.granted_units);
            pod_state.decide(&mut self.state, &jobs, &mut self.decisions, &mut self.kept_nodes, max_units);
        }
        if next == self.jobs.len() && self.decisions.preemption.is_none() {
            self.add_further_nodes();
        }
        let now = self.state.now;
        let is_unfinished =
            self.preemption_budget.is_unfinished(&self.state) || self.budgets.is_unfinished(self.state.index);
        let next_pass =
            self.backfill_reservations.next_pass_at(now).into_iter().chain(self.switch_wait_end).min();
        self.decisions.pending_reasons.wake = if is_unfinished { Some(now) } else { next_pass };
        Vec::new()
    }

    /// Whether the pass must end before the job at position `next`, so that its decisions so far can be
    /// committed. That commit triggers the next pass.
    fn is_over(&self, next: usize) -> bool {
        // Until some job waits for resources, a job beyond `queue.depth` could overtake an earlier job that
        // the queue manager left out of this pass.
        let would_overtake = self.first_waiting.is_none() && self.past_depth.contains(&self.jobs[next].id());
        let should_end = !self.decisions.grants.is_empty() && (would_overtake || self.budgets.is_pass_over());
        self.granted_units >= MAX_GRANTED_UNITS || self.decisions.preemption.is_some() || should_end
    }

    /// Puts the jobs from position `next` on in the order of `backfill_ranks`, once there is a head.
    fn sort_for_backfill(&mut self, next: usize) {
        if self.backfill_ranks.is_empty() || !self.backfill.has_head() {
            return;
        }
        let ranks = std::mem::take(&mut self.backfill_ranks);
        self.jobs[next..].sort_by_cached_key(|job| ranks.get(&job.id()).copied());
    }

    /// Whether the rack shards can search for a job. They know nothing of plugins or totals, and nothing of
    /// the nodes that this pass has given to running jobs. A query can tell them of the pass's reservations
    /// only if those are not mixed with the ledger's.
    fn is_for_shards(&self, job: &PassJob) -> bool {
        let is_plain = !job.concerns_plugins && job.shape.request.totals.is_none();
        let has_mixed_reservations = self.state.has_pending_grants && !self.backfill_reservations.is_empty();
        is_plain && !has_mixed_reservations && !self.is_dry_run && !self.has_booked_locally
    }

    /// Returns a placement for the job at `position`, or the reason why it waits. Returns `None` if the
    /// result depends on guessed answers, so that the shards must be asked first.
    fn decide(
        &mut self,
        plugins: &mut PassPlugins<'_>,
        position: usize,
    ) -> Option<Result<Placement, PendingReason>> {
        let job = &self.jobs[position];
        if self.round_trips == 0 {
            if let Some(limit) = self.state.limit(&job.queued, &job.queued.spec.size) {
                return Some(Err(limit));
            }
            if self.backfill.lacks_room(&self.state, job) {
                return Some(Err(PendingReason::Resources));
            }
            if let Some(reason) = self.budgets.skip(job, self.first_waiting.is_some()) {
                return Some(Err(reason));
            }
            self.began = self.budgets.now();
        }
        let is_for_shards = self.is_for_shards(job);
        let placed = if is_for_shards {
            self.apply_policy(None, position)
        } else {
            self.decide_locally(plugins, position)
        };
        match placed {
            Ok(placement) => {
                if !is_for_shards || self.first_waiting.is_some() {
                    self.budgets.charge_placement(self.began);
                }
                Some(Ok(placement))
            }
            Err(Unplaced::Waits(reason)) => {
                self.budgets.charge(&self.jobs[position], self.began, &reason);
                Some(Err(reason))
            }
            Err(Unplaced::NeedsAnswers(guess)) => {
                self.run_ahead(position, guess.map(|guess| *guess));
                None
            }
        }
    }

    /// Decides about a job on the pass's own copy of the cluster, without the shards.
    fn decide_locally(
        &mut self,
        plugins: &mut PassPlugins<'_>,
        position: usize,
    ) -> Result<Placement, Unplaced> {
        let job = &mut self.jobs[position];
        let state = &mut self.state;
        state.catch_up();
        if job.concerns_plugins {
            if let Some(last) = &self.last_rejection
                && last.grants == self.decisions.grants.len()
                && Arc::ptr_eq(&last.job.shape, &job.shape)
                && last.job.queued.spec == job.queued.spec
                && last.job.queued.user == job.queued.user
            {
                return Err(last.reason.clone().into());
            }
            job.rejected_nodes = plugins.of(state, job).forbidden_nodes().into();
            if let Some(reason) = self.feasibility.reason(state, job) {
                let grants = self.decisions.grants.len();
                self.last_rejection =
                    Some(PluginRejection { job: job.clone(), grants, reason: reason.clone() });
                return Err(reason.into());
            }
        }
        self.apply_policy(Some(plugins), position)
    }

    /// Places a job as the backfill policy, `queue.policy`, allows. With `plugins`, it searches the pass's
    /// own copy of the cluster, and otherwise it asks the shards.
    fn apply_policy(
        &mut self,
        plugins: Option<&mut PassPlugins<'_>>,
        position: usize,
    ) -> Result<Placement, Unplaced> {
        let job = &self.jobs[position];
        let state = &mut self.state;
        let placer = &mut plugins.map_or(Placer::Shards(&mut self.racks), Placer::Local);
        match state.settings.policy {
            QueuePolicy::Fcfs | QueuePolicy::Easy | QueuePolicy::Adaptive => {
                self.backfill.decide(state, placer, job)
            }
            QueuePolicy::Hybrid | QueuePolicy::Conservative => {
                let placement = self.backfill_reservations.decide(state, placer, job)?;
                let end = state.now.after(job.limit());
                // A job that would still run at the first waiting job's start must leave that job room under
                // the limits that bind both.
                match &self.first_waiting {
                    Some((first, start))
                        if (end > *start || end == Timestamp::SOME_DAY)
                            && state.running_totals.is_short_for_both(&state.queues, first, &job.queued) =>
                    {
                        Err(PendingReason::WouldDelay(first.attempt.job).into())
                    }
                    _ => Ok(placement),
                }
            }
        }
    }

    /// Refuses a placement if `--avoid` would then keep an earlier waiting job of the same user off one of
    /// its nodes. A stream of such placements could starve the earlier job.
    fn check_avoid(&self, position: usize, placement: Placement) -> Result<Placement, PendingReason> {
        let queued = &self.jobs[position].queued;
        let graph = self.state.graph();
        let is_delayed = |earlier: &&PassJob| {
            let mut nodes = placement.resources.iter().filter_map(|units| graph.node_of(units.vertex));
            earlier.queued.user == queued.user
                && earlier.queued.spec.placement_rules.clash(&queued.spec.placement_rules)
                && nodes.any(|node| earlier.shape.allows(node))
        };
        match self.waiting_with_labels.iter().find(is_delayed) {
            Some(earlier) => Err(PendingReason::WouldDelay(earlier.id())),
            None => Ok(placement),
        }
    }

    /// Refuses a placement beneath more switches than its job would like, for as long as the job waits for fewer.
    fn check_switches(&mut self, position: usize, placement: Placement) -> Result<Placement, PendingReason> {
        let queued = &self.jobs[position].queued;
        let Some(flags) = &queued.spec.flags else { return Ok(placement) };
        let Some((_, wait)) = flags.switches else { return Ok(placement) };
        let end = queued.submitted.after(Some(wait));
        let nodes = Vec::from_iter(placement.task_slots.iter().map(|slots| slots.node));
        if self.state.now >= end || !flags.has_too_many_switches(self.state.graph(), &nodes) {
            return Ok(placement);
        }
        self.switch_wait_end = Some(self.switch_wait_end.map_or(end, |known| known.min(end)));
        Err(PendingReason::Resources)
    }

    /// Records a waiting job if later jobs must take care not to delay it.
    fn note_waiting(&mut self, position: usize, reason: &PendingReason) {
        let job = &self.jobs[position];
        let placement_rules = &job.queued.spec.placement_rules;
        let lacks_room = matches!(reason, PendingReason::Resources | PendingReason::Promised(_));
        if lacks_room && self.first_waiting.is_none() {
            self.first_waiting = Some((job.queued.clone(), reason.start().unwrap_or(Timestamp::SOME_DAY)));
        }
        // A job with `--near` may be waiting for a later job to start, so it must not block later jobs.
        let is_rejected = matches!(reason, PendingReason::Plugin(_)) && placement_rules.near.is_empty();
        let can_clash = !placement_rules.avoid.is_empty() || !placement_rules.labels.is_empty();
        let is_alike = |other: &PassJob| {
            other.queued.user == job.queued.user
                && Arc::ptr_eq(&other.shape, &job.shape)
                && other.queued.spec.placement_rules == *placement_rules
        };
        if (lacks_room || is_rejected) && can_clash && !self.waiting_with_labels.iter().any(is_alike) {
            self.waiting_with_labels.push(job.clone());
        }
    }

    /// Places the next jobs on guessed answers, only to find out which queries they will need. `guess` is the
    /// guessed placement of the job at `position`.
    fn run_ahead(&mut self, position: usize, mut guess: Option<Placement>) {
        if self.round_trips >= MAX_GUESSED_ROUND_TRIPS || !self.backfill_reservations.is_empty() {
            return;
        }
        let state = &self.state;
        let has_head = self.backfill.has_head();
        let mut trunk = state.resource_state.shards[0].clone();
        let mut job = &self.jobs[position];
        let later = self.jobs[position + 1..].iter();
        let later = later.filter_map(|next| Some((next, self.backfill.likely_avoided(state, next)?)));
        let within_limits =
            later.filter(|(next, _)| state.limit(&next.queued, &next.queued.spec.size).is_none());
        for (next, avoided) in within_limits.take(LOOKAHEAD) {
            // The first job that fails becomes the head, and nothing is known yet of what may pass it.
            if !self.is_for_shards(next) || (guess.is_none() && !has_head) {
                return;
            }
            if let Some(placement) = guess {
                let in_trunk = state.graph().in_shard(&placement.resources, ShardId::TRUNK);
                let interval = state.interval(&job.queued);
                if !in_trunk.is_empty() {
                    Arc::make_mut(&mut trunk).book(in_trunk, interval);
                }
                self.racks.book(&placement, interval);
            }
            job = next;
            guess = ask(state, &trunk, &mut self.racks, job, avoided);
        }
    }

    /// Returns a placement with its size, or the limit that this size would exceed. On an uneven or partly
    /// full cluster, a job can come out larger than it did at admission.
    fn measure(&self, position: usize, placement: Placement) -> Result<(Placement, Amounts), PendingReason> {
        let size = Amounts::of(self.state.graph(), &placement.resources);
        match self.state.limit(&self.jobs[position].queued, &size) {
            Some(limit) => Err(limit),
            None => Ok((placement, size)),
        }
    }

    /// Retries a job that came out too large for a limit. It keeps off the types of GPU that are at their limit
    /// or, if there are none, off busy nodes: idle nodes are like those on which admission measured the job.
    fn retry_within_limits(
        &mut self,
        plugins: &mut PassPlugins<'_>,
        position: usize,
    ) -> Option<(Placement, Amounts)> {
        self.state.catch_up();
        let state = &self.state;
        let job = &mut self.jobs[position];
        let graph = state.graph();
        let when = job.starting(state.now);
        let mut rejected = state.gpus_over_limit(&job.queued);
        if rejected.is_empty() {
            let busy = graph.nodes().filter(|&node| !state.resource_state.shard_of(node).is_idle(node, when));
            rejected.extend(busy.map(|node| graph.all_of(node)));
        }
        rejected.extend(job.rejected_nodes.iter().copied());
        graph.normalize(&mut rejected);
        job.rejected_nodes = rejected.into();
        state.place(job, when, &[])?;
        let placement = self.apply_policy(Some(plugins), position).ok()?;
        self.measure(position, placement).ok()
    }

    /// Makes a decision final: grants the placement if the last checks allow it, or else records why the job
    /// waits and tries preemption.
    fn carry_out(
        &mut self,
        plugins: &mut PassPlugins<'_>,
        position: usize,
        decision: Result<Placement, PendingReason>,
    ) {
        let decision = decision.and_then(|placement| self.check_avoid(position, placement));
        let decision = decision.and_then(|placement| self.check_switches(position, placement));
        let mut is_by_shards = self.is_for_shards(&self.jobs[position]);
        let sized = decision.and_then(|placement| {
            self.measure(position, placement).or_else(|limit| {
                is_by_shards = false;
                self.retry_within_limits(plugins, position).ok_or(limit)
            })
        });
        let job = &self.jobs[position];
        match sized {
            Ok((placement, size)) => {
                self.racks.book(&placement, self.state.interval(&job.queued));
                self.decisions.placed_by_shards += usize::from(is_by_shards);
                self.state.grant(&job.queued, &placement.resources, &size);
                self.granted_units += placement.resources.len();
                let attempt = job.queued.attempt;
                let resources = placement.resources;
                self.decisions.grants.push(Grant {
                    attempt,
                    resources,
                    task_slots: placement.task_slots,
                    claims: Vec::new(),
                });
            }
            Err(reason) => {
                self.decisions.pending_reasons.reasons.push((job.id(), reason.clone()));
                self.note_waiting(position, &reason);
                let may_try = !self.is_dry_run || position + 1 == self.jobs.len();
                if may_try && self.state.queues.allow_preemption(&self.state.settings) {
                    self.look_for_victims(position, &reason);
                }
            }
        }
        self.racks.settle();
    }

    /// Runs a preemption trial for a waiting job, if eviction could help it and the pass has a trial left.
    fn look_for_victims(&mut self, position: usize, reason: &PendingReason) {
        let job @ PassJob { queued: QueuedJob { user, spec, .. }, .. } = &self.jobs[position];
        let state = &mut self.state;
        let could_help = match reason {
            PendingReason::Limit(_) => {
                state.running_totals.may_reclaim(&state.queues, (spec, *user), &spec.size)
            }
            other => !matches!(other, PendingReason::Behind(_)),
        };
        let has_running_jobs = state.is_sample || !state.allocated_jobs.is_empty();
        if !could_help || !has_running_jobs || !self.preemption_budget.admit(job) {
            return;
        }
        state.catch_up();
        let reservation = self.backfill_reservations.withdraw(state, job.id());
        let reserved_for_head = self.backfill.reserved_for_head(state, job, preempt::latest_end(state, job));
        self.decisions.preemption = preempt::choose(state, job, reserved_for_head);
        match self.decisions.preemption {
            Some(_) => self.preemption_budget.needs_all_jobs = false,
            None if state.is_sample => self.preemption_budget.repeat_with_all_jobs(),
            None => {}
        }
        if let Some(reservation) = reservation {
            self.backfill_reservations.book(state, job.id(), reservation);
        }
    }

    /// Takes in a shard's answers to the request that [`Self::advance`] returned for it.
    pub fn receive(&mut self, shard: ShardId, answers: Answers) -> Result<(), String> {
        self.racks.absorb(shard, answers).ok_or_else(|| "a shard's answers do not match its questions".into())
    }

    /// Takes the final decisions so far. They are valid even if the rest of the pass is abandoned.
    pub fn take_decisions(&mut self) -> Decisions {
        std::mem::take(&mut self.decisions)
    }
}
