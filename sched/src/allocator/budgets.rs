//! Bounds the time that a pass spends on one user's jobs that cannot start, since every other user waits for
//! the pass.
//!
//! Each user has two budgets in a pass. The first pays for the user's first jobs, which get a search in every
//! pass. The second pays for the later jobs, which take turns and keep their last pending reasons meanwhile.
//! A sweep is the series of passes in which each of those later jobs gets one turn.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::pass_state::PassJob;
use crate::job::{JobId, Spec, Uid};
use crate::queue::PendingReason;

/// The time in each of a user's two budgets.
const BUDGET_TIME: Duration = Duration::from_millis(8);

/// Each of a user's two budgets covers at least this many jobs, so that one stall of the process does not
/// change the order of the jobs.
const MIN_JOBS: u32 = 4;

/// A pass ends once it has spent this long on backfill, or on placing jobs without the rack shards. If twice
/// the time that the pass took to set up is longer, that applies instead.
const PLACING_TIME: Duration = Duration::from_millis(50);

/// A monotonic clock: returns the time since any fixed moment.
pub type Clock = fn() -> Duration;

/// The time spent in the current pass, and the progress of the current sweep.
#[derive(Default)]
pub(super) struct Budgets {
    /// Without a clock, as in a trace replay, every job gets a search in every pass.
    clock: Option<Clock>,
    /// How much longer this pass may spend on jobs that do start.
    placing_time: Duration,
    /// What this pass has spent for each user: on the first jobs, and on the later jobs that had their turn.
    spent: BTreeMap<Uid, [Spent; 2]>,
    /// The last search of each job that takes turns, if this pass has reached the job.
    searched: BTreeMap<JobId, Searched>,
    /// `searched` as the previous pass left it.
    searched_before: BTreeMap<JobId, Searched>,
    /// The number of the current sweep.
    sweep: u64,
    /// The ledger's log index when the sweep began.
    index: u64,
    /// Whether this pass has skipped a job that has not had its turn in this sweep.
    is_cut_short: bool,
    /// Whether this pass has reused a pending reason from an earlier pass of this sweep.
    has_reused: bool,
}

/// The use of one budget in this pass.
#[derive(Clone, Copy, Default)]
struct Spent {
    time: Duration,
    jobs: u32,
    /// The last job that was charged to this budget.
    last: Option<JobId>,
}

/// The result of a job's last search. It is valid only while the job has the same spec.
struct Searched {
    spec: Arc<Spec>,
    reason: PendingReason,
    sweep: u64,
}

impl Spent {
    fn is_used_up(&self) -> bool {
        self.time >= BUDGET_TIME && self.jobs >= MIN_JOBS
    }
}

impl Budgets {
    /// Resets the budgets, and starts a new sweep if the last has finished. `began` is the clock's reading
    /// before the pass was set up, and `index` is the ledger's log index.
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

    /// Charges the pass for a search that started at `began` and found a placement.
    pub(super) fn charge_placement(&mut self, began: Option<Duration>) {
        self.placing_time = self.placing_time.saturating_sub(self.since(began).unwrap_or_default());
    }

    /// Whether the pass has used up its time for placing jobs. It should then end, so that newly submitted
    /// jobs do not wait long for the next pass.
    pub(super) fn is_pass_over(&self) -> bool {
        self.clock.is_some() && self.placing_time.is_zero()
    }

    /// Returns the pending reason to give a job in place of a search, or `None` if the job gets a search.
    ///
    /// Until some job in this pass waits for resources, a job that last waited for resources always gets a
    /// search. Otherwise it would lose its place as the first waiting job.
    pub(super) fn skip(&mut self, job: &PassJob, some_job_lacks_room: bool) -> Option<PendingReason> {
        let [first, turns] = self.spent.get(&job.queued.user).filter(|[first, _]| first.is_used_up())?;
        let known = self.searched_before.remove(&job.id());
        let Some(known) = known.filter(|known| known.spec == job.queued.spec) else {
            if !turns.is_used_up() {
                return None;
            }
            self.is_cut_short = true;
            return turns.last.or(first.last).map(PendingReason::Behind);
        };
        let lacked_room = matches!(
            known.reason,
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
        let reason = known.reason.clone();
        self.searched.insert(job.id(), known);
        Some(reason)
    }

    /// Charges a job's user for a search that started at `began` and found that the job must wait.
    pub(super) fn charge(&mut self, job: &PassJob, began: Option<Duration>, reason: &PendingReason) {
        let Some(time) = self.since(began) else { return };
        let [first, turns] = self.spent.entry(job.queued.user).or_default();
        let mut spent = first;
        if spent.is_used_up() {
            spent = turns;
            let searched =
                Searched { spec: job.queued.spec.clone(), reason: reason.clone(), sweep: self.sweep };
            self.searched.insert(job.id(), searched);
        }
        spent.time += time;
        spent.jobs += 1;
        spent.last = Some(job.id());
    }

    /// Whether another pass is needed, because some job has had no search on the ledger as it is at log index
    /// `index`.
    pub(super) fn is_unfinished(&self, index: u64) -> bool {
        self.is_cut_short || (self.has_reused && self.index != index)
    }
}
