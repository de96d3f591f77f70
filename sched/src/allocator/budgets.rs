//! Bounds the time that a pass spends on one user's jobs that cannot start, since every other user waits for the pass.
//!
//! A user's first jobs get a search in every pass. The rest take turns over several passes, which make a sweep, and
//! keep their last reasons meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::pass_state::PassJob;
use crate::job::{JobId, Spec, Uid};
use crate::queue::PendingReason;

/// A user's first jobs may take this long, and those whose turn it is as long again.
const TIME: Duration = Duration::from_millis(8);

/// Each of those two parts has at least this many jobs, so that one stall of the process changes no order.
const LEAST_JOBS: u32 = 4;

/// A pass ends once it has spent this long placing jobs without the shards, or twice as long as it took to set up.
const PLACING_TIME: Duration = Duration::from_millis(50);

/// Tells the time since any fixed moment.
pub type Clock = fn() -> Duration;

#[derive(Default)]
pub(super) struct Budgets {
    /// Without one, as in a replay, every job gets a search in every pass.
    clock: Option<Clock>,
    /// How much longer this pass may spend on jobs that do start.
    placing_time: Duration,
    /// In this pass: on each user's first jobs, and on those whose turn it was.
    spent: BTreeMap<Uid, [Spent; 2]>,
    /// The jobs past their users' first, from this pass and from the last.
    searched: BTreeMap<JobId, Searched>,
    searched_before: BTreeMap<JobId, Searched>,
    sweep: u64,
    /// The ledger's log index when the sweep began.
    index: u64,
    /// Whether some job in this pass has yet to have its turn, and whether some job has had it in an earlier pass.
    is_cut_short: bool,
    has_reused: bool,
}

#[derive(Clone, Copy, Default)]
struct Spent {
    time: Duration,
    jobs: u32,
    last: Option<JobId>,
}

struct Searched {
    spec: Arc<Spec>,
    wait: PendingReason,
    sweep: u64,
}

impl Spent {
    fn is_used_up(&self) -> bool {
        self.time >= TIME && self.jobs >= LEAST_JOBS
    }
}

impl Budgets {
    pub(super) fn begin_pass(&mut self, clock: Option<Clock>, began: Option<Duration>, index: u64) {
        self.clock = clock;
        self.placing_time = PLACING_TIME.max(2 * self.since(began).unwrap_or_default());
        self.spent.clear();
        self.searched_before = std::mem::take(&mut self.searched);
        self.has_reused = false;
        if !std::mem::take(&mut self.is_cut_short) {
            self.sweep += 1;
            self.index = index;
        }
    }

    pub(super) fn now(&self) -> Option<Duration> {
        self.clock.map(|clock| clock())
    }

    fn since(&self, began: Option<Duration>) -> Option<Duration> {
        Some(self.now()?.saturating_sub(began?))
    }

    /// Counts a search that began at some time, and found room.
    pub(super) fn charge_placement(&mut self, began: Option<Duration>) {
        self.placing_time = self.placing_time.saturating_sub(self.since(began).unwrap_or_default());
    }

    /// Whether the pass should end here, so that a job which has come since does not wait long for the next.
    pub(super) fn is_pass_over(&self) -> bool {
        self.clock.is_some() && self.placing_time.is_zero()
    }

    /// The reason that a job keeps, if it gets no search in this pass.
    ///
    /// Until some job waits for room, one that did so last time always gets a search, or it would lose its place.
    pub(super) fn skip(&mut self, job: &PassJob, some_job_lacks_room: bool) -> Option<PendingReason> {
        let [first, turns] = self.spent.get(&job.queued.user).filter(|[first, _]| first.is_used_up())?;
        let Some(known) = self.searched_before.remove(&job.id()).filter(|own| own.spec == job.queued.spec)
        else {
            self.is_cut_short |= turns.is_used_up();
            return turns.last.or(first.last).filter(|_| turns.is_used_up()).map(PendingReason::Behind);
        };
        let lacked_room = matches!(
            known.wait,
            PendingReason::Resources
                | PendingReason::Promised(_)
                | PendingReason::WouldDelay(_)
                | PendingReason::Behind(_)
        );
        let has_had_turn = known.sweep == self.sweep;
        if (lacked_room && !some_job_lacks_room) || (!has_had_turn && !turns.is_used_up()) {
            return None;
        }
        self.has_reused |= has_had_turn;
        self.is_cut_short |= !has_had_turn;
        let reason = known.wait.clone();
        self.searched.insert(job.id(), known);
        Some(reason)
    }

    /// Counts a search that began at some time, and found that the job must wait.
    pub(super) fn charge(&mut self, job: &PassJob, began: Option<Duration>, reason: &PendingReason) {
        let Some(time) = self.since(began) else { return };
        let [first, turns] = self.spent.entry(job.queued.user).or_default();
        let mut spent = first;
        if spent.is_used_up() {
            spent = turns;
            let searched =
                Searched { spec: job.queued.spec.clone(), wait: reason.clone(), sweep: self.sweep };
            self.searched.insert(job.id(), searched);
        }
        spent.time += time;
        spent.jobs += 1;
        spent.last = Some(job.id());
    }

    /// Whether some job has had no search on the ledger as it is now.
    pub(super) fn are_unfinished(&self, index: u64) -> bool {
        self.is_cut_short || (self.has_reused && self.index != index)
    }
}
