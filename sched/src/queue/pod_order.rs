//! The order of the pending jobs of Kubernetes pods. It is separate from the order of batch jobs, because
//! pods use other nodes, and Kubernetes gives them their priorities.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Contender, PendingReason, PendingReasons, fair};
use crate::job::{Attempt, JobId, QueuedJob, Uid};
use crate::ledger::Ledger;
use crate::time::Timestamp;

/// How often the order follows the changes in fair share.
const FAIR_SHARE_PERIOD: Duration = Duration::from_secs(1);

/// Higher Kubernetes priority first, then the earlier sum of creation time and fair-share delay, in
/// milliseconds.
type SortKey = (Reverse<i32>, u64, Attempt);

/// A [`Contender`] that owns its names: a queue, an account and a user.
type Owner = (String, Option<String>, Uid);

#[derive(Debug)]
struct PendingGang {
    queued: QueuedJob,
    key: SortKey,
    /// `None` until a pass has tried the job.
    reason: Option<PendingReason>,
}

/// The pending jobs of pods. A job is tried when it is new, and again in each sweep through all the jobs.
#[derive(Debug, Default)]
pub(super) struct PodOrder {
    jobs: BTreeMap<JobId, PendingGang>,
    order: BTreeSet<SortKey>,
    /// The jobs that the next passes must try.
    to_try: BTreeSet<SortKey>,
    /// The jobs for which room is kept. Every pass has them, or its later jobs could take that room.
    first: BTreeSet<JobId>,
    /// The next job of the current sweep. `None` if no sweep is under way.
    sweep: Option<SortKey>,
    /// Whether something has changed that calls for a new sweep.
    is_sweep_due: bool,
    /// The fair-share delay of each owner of a pending job, in milliseconds.
    delays: BTreeMap<Owner, u64>,
    /// When `delays` was computed. `None` if it lacks an owner.
    delays_at: Option<Timestamp>,
}

fn owner(queued: &QueuedJob) -> Owner {
    owned(&Contender::of(&queued.spec, queued.user))
}

fn owned(contender: &Contender<'_>) -> Owner {
    (contender.queue.to_owned(), contender.account.map(str::to_owned), contender.user)
}

fn sort_key(queued: &QueuedJob, delay: u64) -> SortKey {
    let (priority, created) = queued.spec.gang().map_or((0, 0), |gang| (gang.priority, gang.created.0));
    (Reverse(priority), created.saturating_add(delay), queued.attempt)
}

impl PodOrder {
    pub(super) fn len(&self) -> usize {
        self.jobs.len()
    }

    pub(super) fn insert(&mut self, queued: QueuedJob) {
        let delay = self.delays.get(&owner(&queued)).copied();
        self.delays_at = self.delays_at.filter(|_| delay.is_some());
        let key = sort_key(&queued, delay.unwrap_or(0));
        self.order.insert(key);
        self.to_try.insert(key);
        self.jobs.insert(queued.attempt.job, PendingGang { queued, key, reason: None });
    }

    pub(super) fn remove(&mut self, job: JobId) {
        if let Some(PendingGang { key, .. }) = self.jobs.remove(&job) {
            self.order.remove(&key);
            self.to_try.remove(&key);
        }
        // The job that comes first now must get its room before any later job is tried.
        if self.first.remove(&job) {
            self.restart_sweep();
        }
    }

    /// Asks for a new sweep, which begins once the current sweep has ended.
    pub(super) fn reconsider(&mut self) {
        self.is_sweep_due = true;
    }

    fn restart_sweep(&mut self) {
        self.sweep = None;
        self.is_sweep_due = true;
    }

    /// Sorts the jobs again by the present fair-share delays. That waits for the end of a sweep, so that the
    /// sweep misses no job, unless a new owner has come.
    fn follow_fair_share(&mut self, ledger: &Ledger, now: Timestamp) {
        let is_recent = |at: Timestamp| self.sweep.is_some() || now < at.after(Some(FAIR_SHARE_PERIOD));
        if self.delays_at.is_some_and(is_recent) {
            return;
        }
        let contenders =
            self.jobs.values().map(|job| Contender::of(&job.queued.spec, job.queued.user)).collect();
        let delays = fair::delays(ledger, &contenders, now);
        let delay_of = |contender| (owned(contender), delays.get(contender).copied().unwrap_or(0));
        self.delays = contenders.iter().map(delay_of).collect();
        self.delays_at = Some(now);

        let mut has_changed = false;
        for job in self.jobs.values_mut() {
            let key = sort_key(&job.queued, self.delays[&owner(&job.queued)]);
            let old = std::mem::replace(&mut job.key, key);
            if old != key {
                has_changed = true;
                self.order.remove(&old);
                self.order.insert(key);
                if self.to_try.remove(&old) {
                    self.to_try.insert(key);
                }
            }
        }
        if has_changed {
            self.restart_sweep();
        }
    }

    /// Advances the sweep by up to `queue.depth` jobs, and returns about as many jobs to try, in order.
    pub(super) fn jobs_for_pass(&mut self, ledger: &Ledger, now: Timestamp) -> Vec<Attempt> {
        if !self.wants_a_pass() {
            return Vec::new();
        }
        self.follow_fair_share(ledger, now);
        let depth = ledger.settings().depth;
        if self.sweep.is_none() && std::mem::take(&mut self.is_sweep_due) {
            self.sweep = self.order.first().copied();
        }
        if let Some(from) = self.sweep {
            let mut rest = self.order.range(from..).copied();
            self.to_try.extend(rest.by_ref().take(depth));
            self.sweep = rest.next();
        }
        let first = self.first.iter().filter_map(|id| self.jobs.get(id)).map(|job| &job.key);
        let keys = BTreeSet::from_iter(self.to_try.iter().take(depth).chain(first));
        keys.into_iter().map(|&(.., attempt)| attempt).collect()
    }

    pub(super) fn contains(&self, job: JobId) -> bool {
        self.jobs.contains_key(&job)
    }

    /// Records for which jobs a pass has kept room. A job that the pass did not reach stays as it was.
    pub(super) fn note_first(&mut self, PendingReasons { reasons, first_gangs, .. }: &PendingReasons) {
        if !self.first.is_empty() {
            for (job, _) in reasons.iter().filter(|(job, _)| !first_gangs.contains(job)) {
                self.first.remove(job);
            }
        }
        self.first.extend(first_gangs.iter().filter(|job| self.jobs.contains_key(job)));
    }

    /// Records why a job did not start. The job is not tried again until the next sweep.
    pub(super) fn note(&mut self, job: JobId, reason: PendingReason) {
        if let Some(job) = self.jobs.get_mut(&job) {
            self.to_try.remove(&job.key);
            job.reason = Some(reason);
        }
    }

    pub(super) fn wants_a_pass(&self) -> bool {
        !self.order.is_empty() && (self.is_sweep_due || self.sweep.is_some() || !self.to_try.is_empty())
    }

    pub(super) fn reason(&self, job: JobId) -> Option<&PendingReason> {
        self.jobs.get(&job)?.reason.as_ref()
    }
}
