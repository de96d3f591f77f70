//! One pass in progress: a state machine that is told the racks' answers.
//!
//! The shards place jobs until one has to wait. What needs the whole machine at every step (backfill,
//! promises, plugins and preemption) is worked out on the scene's copy of it.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::backfill::Backfill;
use super::backfill_reservations::Promises;
use super::budgets::Budgets;
use super::engine::{Memory, Viable};
use super::pass_state::{Scene, Wanted};
use super::plugins::{Basis, Judges};
use super::pods::Yard;
use super::preemption_budget::Trials;
use super::remote::Remote;
use super::{Verdicts, preempt};
use crate::graph::{Amounts, ShardId};
use crate::job::{JobId, Ticket};
use crate::ledger::Grant;
use crate::matcher;
use crate::matcher::{Placement, Shard};
use crate::policy::Policy;
use crate::queue::Wait;
use crate::rack::{Answers, Script};
use crate::time::Timestamp;

/// How many jobs to run ahead on guesses. More wastes work whenever a guess is wrong.
const LOOKAHEAD: usize = 64;
/// A pass stops once its grants have this many holds, which bounds the size of their log entry.
const MAX_HOLDS: usize = 1 << 16;

pub struct Plan {
    pub(super) scene: Scene,
    pub(super) promises: Promises,
    pub(super) jobs: Vec<Wanted>,
    pub(super) verdicts: Verdicts,
    /// Set for a forecast, which asks no shard, and in which only the last job may preempt.
    pub(super) is_rehearsal: bool,
    /// In a forecast, the queue manager's reason not to start the last job.
    pub(super) held_back: Option<Wait>,
    /// The first job that waits for room, with any start that it is promised.
    first: Option<(Ticket, Timestamp)>,
    /// Waiting jobs with labels or `--avoid`, one of each kind.
    apart: Vec<Wanted>,
    /// The jobs beyond `queue.depth`. The round has left out some that come before them.
    pub(super) past_depth: BTreeSet<JobId>,
    viable: Viable,
    backfill: Backfill,
    /// What lies above the racks, with this pass's grants.
    trunk: Arc<Shard>,
    racks: Remote,
    /// The first job without a final decision, once the pass has begun, and how many exchanges it has taken.
    next: Option<usize>,
    exchanges: u32,
    holds: usize,
    trials: Trials,
    budgets: Budgets,
    /// The last job that plugins kept waiting, and how many had been granted then. Its like need no second look.
    objection: Option<(Wanted, usize, Wait)>,
    /// The jobs of pods, until their turn has come.
    pub(super) pods: Option<(Yard, Vec<Ticket>)>,
}

impl Plan {
    pub(super) fn new(scene: Scene, compiled: Vec<Result<Wanted, Ticket>>, memory: Memory) -> Self {
        let (Memory { dry, viable, promises, trials, budgets }, mut verdicts) = (memory, Verdicts::default());
        let mut unfit = |ticket: Ticket| verdicts.waits.reasons.push((ticket.attempt.job, Wait::Unavailable));
        let jobs = compiled.into_iter().filter_map(|job| job.map_err(&mut unfit).ok());
        let (jobs, trunk, racks) =
            (jobs.collect(), scene.machine.shards[0].clone(), Remote::new(&scene.machine, dry));
        let (is_rehearsal, backfill, next, exchanges, holds, objection) = Default::default();
        Self {
            scene,
            promises,
            jobs,
            verdicts,
            is_rehearsal,
            held_back: None,
            first: None,
            apart: Vec::new(),
            past_depth: BTreeSet::new(),
            viable,
            backfill,
            trunk,
            racks,
            next,
            exchanges,
            holds,
            trials,
            budgets,
            objection,
            pods: None,
        }
    }

    pub(super) fn with_pods(self, yard: Yard, jobs: Vec<Ticket>) -> Self {
        Self { pods: (!jobs.is_empty()).then_some((yard, jobs)), ..self }
    }

    pub(super) fn into_memory(self) -> Memory {
        Memory {
            dry: self.racks.into_dry(),
            viable: self.viable,
            promises: self.promises,
            trials: self.trials,
            budgets: self.budgets,
        }
    }

    fn begin(&mut self) -> usize {
        self.trials.begin_pass(&self.scene);
        self.viable.refresh(&self.scene);
        self.jobs.retain(|job| match self.viable.reason(&self.scene, job) {
            Some(wait) => {
                self.verdicts.waits.reasons.push((job.id(), wait));
                false
            }
            None => true,
        });
        self.promises.resume(&mut self.scene, &self.jobs);
        0
    }

    /// Decides all that the answers so far allow, and returns what to ask next: nothing, once done.
    pub fn advance(&mut self) -> Vec<(ShardId, Script)> {
        let mut next = self.next.unwrap_or_else(|| self.begin());
        // Guesses that keep missing would find the racks one by one. Expecting nothing asks them all.
        self.racks.rewind(self.exchanges >= 2);
        let basis = Basis::of(&self.scene);
        let mut judges = Judges::new(&basis);
        while next < self.jobs.len() && !self.is_over(next) {
            let Some(verdict) = self.decide(&mut judges, next) else {
                (self.next, self.exchanges) = (Some(next), self.exchanges + 1);
                return self.racks.scripts();
            };
            self.carry_out(&mut judges, next, verdict);
            (next, self.exchanges) = (next + 1, 0);
        }
        if let Some((yard, jobs)) = self.pods.take() {
            yard.decide(&mut self.scene, &jobs, &mut self.verdicts, MAX_HOLDS.saturating_sub(self.holds));
        }
        let is_unfinished =
            self.trials.are_unfinished(&self.scene) || self.budgets.are_unfinished(self.scene.index);
        let again = is_unfinished.then_some(self.scene.now);
        (self.next, self.verdicts.waits.wake) =
            (Some(next), again.or_else(|| self.promises.wake(self.scene.now)));
        Vec::new()
    }

    /// Whether what it has decided must be committed before any more is. That commit causes the next pass.
    fn is_over(&self, next: usize) -> bool {
        // Until some job waits for room, the first in line may be one that the round has left out.
        let would_overtake = self.first.is_none() && self.past_depth.contains(&self.jobs[next].id());
        let should_end = !self.verdicts.grants.is_empty() && (would_overtake || self.budgets.is_pass_over());
        self.holds >= MAX_HOLDS || self.verdicts.preemption.is_some() || should_end
    }

    fn is_for_shards(&self, job: &Wanted) -> bool {
        let is_first_in_line = !self.backfill.has_head() && self.promises.is_empty();
        is_first_in_line && !self.is_rehearsal && !self.scene.plugins.concern(&job.ticket.spec)
    }

    /// `None` if it rests on guesses.
    fn decide(&mut self, judges: &mut Judges<'_>, position: usize) -> Option<Result<Placement, Wait>> {
        let job = &self.jobs[position];
        if let Some(limit) = self.scene.limit(&job.ticket, &job.ticket.spec.size) {
            return Some(Err(limit));
        }
        if let Some(wait) = self.budgets.skip(job, self.first.is_some()) {
            return Some(Err(wait));
        }
        let began = self.budgets.now();
        if self.is_for_shards(job) {
            match ask(&self.scene, &self.trunk, &mut self.racks, job) {
                guess if self.racks.has_guessed() => {
                    self.run_ahead(position, guess);
                    return None;
                }
                Some(placement) => return Some(Ok(placement)),
                None => {}
            }
        }
        let verdict = self.decide_here(judges, position);
        match &verdict {
            Ok(_) => self.budgets.charge_placement(began),
            Err(wait) => self.budgets.charge(&self.jobs[position], began, wait),
        }
        Some(verdict)
    }

    fn decide_here(&mut self, judges: &mut Judges<'_>, position: usize) -> Result<Placement, Wait> {
        let (job, scene) = (&mut self.jobs[position], &mut self.scene);
        scene.catch_up();
        if scene.plugins.concern(&job.ticket.spec) {
            let is_alike = |(other, grants, _): &&(Wanted, usize, Wait)| {
                *grants == self.verdicts.grants.len()
                    && Arc::ptr_eq(&other.shape, &job.shape)
                    && other.ticket.spec == job.ticket.spec
                    && other.ticket.user == job.ticket.user
            };
            self.objection.as_ref().filter(is_alike).map_or(Ok(()), |(.., wait)| Err(wait.clone()))?;
            job.barred = judges.of(scene, job).barred().into();
            if let Some(wait) = self.viable.reason(scene, job) {
                self.objection = Some((job.clone(), self.verdicts.grants.len(), wait.clone()));
                return Err(wait);
            }
        }
        self.apply_policy(judges, position)
    }

    fn apply_policy(&mut self, judges: &mut Judges<'_>, position: usize) -> Result<Placement, Wait> {
        let (job, scene) = (&self.jobs[position], &mut self.scene);
        match scene.settings.policy {
            Policy::Fcfs | Policy::Easy => self.backfill.decide(scene, judges, job),
            Policy::Hybrid | Policy::Conservative => {
                let placement = self.promises.decide(scene, judges, job)?;
                let end = scene.now.after(job.limit());
                // It must leave the first job room under their limits too.
                match &self.first {
                    Some((first, start))
                        if (end > *start || end == Timestamp::SOME_DAY)
                            && scene.load.is_short_for_both(&scene.queues, first, &job.ticket) =>
                    {
                        Err(Wait::WouldDelay(first.attempt.job))
                    }
                    _ => Ok(placement),
                }
            }
        }
    }

    /// Refuses a placement that would keep an earlier job of its user's off nodes by `--avoid`, which could starve it.
    fn check_apart(&self, position: usize, placement: Placement) -> Result<Placement, Wait> {
        let ticket = &self.jobs[position].ticket;
        let graph = self.scene.graph();
        let is_delayed = |earlier: &&Wanted| {
            let mut nodes = placement.holds.iter().filter_map(|hold| graph.node_of(hold.vertex));
            earlier.ticket.user == ticket.user
                && earlier.ticket.spec.wishes.clash(&ticket.spec.wishes)
                && nodes.any(|node| earlier.shape.allows(node))
        };
        match self.apart.iter().find(is_delayed) {
            Some(earlier) => Err(Wait::WouldDelay(earlier.id())),
            None => Ok(placement),
        }
    }

    /// Notes a job that later ones must not delay.
    fn note_waiting(&mut self, position: usize, wait: &Wait) {
        let job = &self.jobs[position];
        let wishes = &job.ticket.spec.wishes;
        let lacks_room = matches!(wait, Wait::Resources | Wait::Promised(_));
        if lacks_room && self.first.is_none() {
            self.first = Some((job.ticket.clone(), wait.start().unwrap_or(Timestamp::SOME_DAY)));
        }
        // One with `--near` may be waiting for the very job that comes after it.
        let is_kept_apart = matches!(wait, Wait::Plugin(_)) && wishes.near.is_empty();
        let can_clash = !wishes.avoid.is_empty() || !wishes.labels.is_empty();
        let is_alike = |other: &Wanted| {
            other.ticket.user == job.ticket.user
                && Arc::ptr_eq(&other.shape, &job.shape)
                && other.ticket.spec.wishes == *wishes
        };
        if (lacks_room || is_kept_apart) && can_clash && !self.apart.iter().any(is_alike) {
            self.apart.push(job.clone());
        }
    }

    /// Plays the next jobs on guesses, only to find out which questions they will raise.
    fn run_ahead(&mut self, position: usize, mut guess: Option<Placement>) {
        let (mut trunk, most) = (self.trunk.clone(), if self.exchanges < 2 { LOOKAHEAD } else { 0 });
        for [job, next] in self.jobs[position..].array_windows().take(most) {
            let Some(placement) = guess.filter(|_| self.is_for_shards(next)) else { return };
            book(&self.scene, &mut trunk, &mut self.racks, job, &placement);
            guess = ask(&self.scene, &trunk, &mut self.racks, next);
        }
    }

    /// A placement with its size. On an uneven or partly full machine, that can be more than was expected.
    fn measure(&self, position: usize, placement: Placement) -> Result<(Placement, Amounts), Wait> {
        let size = Amounts::of(self.scene.graph(), &placement.holds);
        self.scene.limit(&self.jobs[position].ticket, &size).map_or(Ok((placement, size)), Err)
    }

    /// Tries again on idle nodes alone, as on the empty machine that the job was measured on.
    fn pack(&mut self, judges: &mut Judges<'_>, position: usize) -> Option<(Placement, Amounts)> {
        self.scene.catch_up();
        let (scene, job) = (&self.scene, &mut self.jobs[position]);
        let (graph, when) = (scene.graph(), job.starting(scene.now));
        let busy = graph.nodes().filter(|&node| !scene.machine.shard_of(node).is_idle(node, when));
        let mut barred = busy.map(|node| graph.all_of(node)).chain(job.barred.iter().copied()).collect();
        graph.tidy(&mut barred);
        job.barred = barred.into();
        scene.place(job, when, &[])?;
        self.apply_policy(judges, position).and_then(|placement| self.measure(position, placement)).ok()
    }

    fn carry_out(&mut self, judges: &mut Judges<'_>, position: usize, verdict: Result<Placement, Wait>) {
        let verdict = verdict.and_then(|placement| self.check_apart(position, placement));
        let sized = verdict.and_then(|placement| {
            self.measure(position, placement).or_else(|limit| self.pack(judges, position).ok_or(limit))
        });
        let job = &self.jobs[position];
        match sized {
            Ok((placement, size)) => {
                book(&self.scene, &mut self.trunk, &mut self.racks, job, &placement);
                self.scene.grant(&job.ticket, &placement.holds, &size);
                self.holds += placement.holds.len();
                let (attempt, holds, seats) = (job.ticket.attempt, placement.holds, placement.seats);
                self.verdicts.grants.push(Grant { attempt, holds, seats });
            }
            Err(wait) => {
                self.verdicts.waits.reasons.push((job.id(), wait.clone()));
                self.note_waiting(position, &wait);
                let may_try = !self.is_rehearsal || position + 1 == self.jobs.len();
                if may_try && self.scene.settings.preempt {
                    self.look_for_victims(position, &wait);
                }
            }
        }
        self.racks.settle();
    }

    fn look_for_victims(&mut self, position: usize, wait: &Wait) {
        let (job @ Wanted { ticket: Ticket { user, spec, .. }, .. }, scene) =
            (&self.jobs[position], &mut self.scene);
        let could_help = match wait {
            Wait::Limit(_) => scene.load.may_reclaim(&scene.queues, (&spec.queue, *user), &spec.size),
            other => !matches!(other, Wait::Behind(_)),
        };
        let has_holders = scene.is_sample || !scene.holders.is_empty();
        if !could_help || !has_holders || !self.trials.admit(job) {
            return;
        }
        scene.catch_up();
        let promise = self.promises.withdraw(scene, job.id());
        let spoken_for = self.backfill.spoken_for(scene, job, preempt::latest_end(scene, job));
        self.verdicts.preemption = preempt::choose(scene, job, spoken_for);
        match self.verdicts.preemption {
            Some(_) => self.trials.need_all_holders = false,
            None if scene.is_sample => self.trials.repeat_with_all_holders(),
            None => {}
        }
        promise.into_iter().for_each(|promise| self.promises.make(scene, job.id(), promise));
    }

    /// Takes in a rack's answers to the script that [`Self::advance`] gave it.
    pub fn absorb(&mut self, shard: ShardId, answers: Answers) -> Result<(), String> {
        self.racks.absorb(shard, answers).ok_or_else(|| "a shard's answers do not match its questions".into())
    }

    /// The final decisions so far. They stand even if the plan is abandoned.
    pub fn take_verdicts(&mut self) -> Verdicts {
        std::mem::take(&mut self.verdicts)
    }
}

fn ask(scene: &Scene, trunk: &Shard, racks: &mut Remote, job: &Wanted) -> Option<Placement> {
    let when = job.starting(scene.now);
    matcher::place(
        trunk,
        racks,
        &job.shape,
        scene.settings.matching,
        when,
        &scene.windows.fence(job, when, &[]),
    )
}

fn book(scene: &Scene, trunk: &mut Arc<Shard>, racks: &mut Remote, job: &Wanted, placement: &Placement) {
    let (own, term) = (scene.graph().in_shard(&placement.holds, ShardId::TRUNK), scene.term(&job.ticket));
    if !own.is_empty() {
        Arc::make_mut(trunk).book(own, term);
    }
    racks.book(placement, term);
}
