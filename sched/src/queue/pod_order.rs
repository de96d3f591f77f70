//! The order of the pending jobs of Kubernetes pods. It is separate from the order of batch jobs, because
//! pods use other nodes, and a waiting pod never blocks another.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::PendingReason;
use crate::job::{Attempt, JobId};
use crate::pods::Gang;
use crate::time::Timestamp;

/// Higher Kubernetes priority first, then earlier creation.
type SortKey = (Reverse<i32>, Timestamp, Attempt);

/// The pending jobs of pods. A job is tried when it is new, and again in each sweep through all the jobs.
#[derive(Debug, Default)]
pub(super) struct PodOrder {
    /// Each job's sort key, and its pending reason once a pass has tried it.
    jobs: BTreeMap<JobId, (SortKey, Option<PendingReason>)>,
    order: BTreeSet<SortKey>,
    /// The jobs that the next passes must try.
    to_try: BTreeSet<SortKey>,
    /// The next job of the current sweep. `None` if no sweep is under way.
    sweep: Option<SortKey>,
    /// Whether something has changed that calls for a new sweep.
    is_sweep_due: bool,
}

impl PodOrder {
    pub(super) fn len(&self) -> usize {
        self.jobs.len()
    }

    pub(super) fn insert(&mut self, attempt: Attempt, gang: &Gang) {
        let key = (Reverse(gang.priority), gang.created, attempt);
        self.jobs.insert(attempt.job, (key, None));
        self.order.insert(key);
        self.to_try.insert(key);
    }

    pub(super) fn remove(&mut self, job: JobId) {
        if let Some((key, _)) = self.jobs.remove(&job) {
            self.order.remove(&key);
            self.to_try.remove(&key);
        }
    }

    /// Asks for a new sweep, which begins once the current sweep has ended.
    pub(super) fn reconsider(&mut self) {
        self.is_sweep_due = true;
    }

    /// Advances the sweep by up to `depth` jobs, and returns up to `depth` jobs to try, in order.
    pub(super) fn jobs_for_pass(&mut self, depth: usize) -> impl Iterator<Item = Attempt> {
        if self.sweep.is_none() && std::mem::take(&mut self.is_sweep_due) {
            self.sweep = self.order.first().copied();
        }
        if let Some(from) = self.sweep {
            let mut rest = self.order.range(from..).copied();
            self.to_try.extend(rest.by_ref().take(depth));
            self.sweep = rest.next();
        }
        self.to_try.iter().take(depth).map(|&(.., attempt)| attempt)
    }

    pub(super) fn contains(&self, job: JobId) -> bool {
        self.jobs.contains_key(&job)
    }

    /// Records why a job did not start. The job is not tried again until the next sweep.
    pub(super) fn note(&mut self, job: JobId, reason: PendingReason) {
        if let Some((key, last_reason)) = self.jobs.get_mut(&job) {
            self.to_try.remove(key);
            *last_reason = Some(reason);
        }
    }

    pub(super) fn wants_a_pass(&self) -> bool {
        !self.order.is_empty() && (self.is_sweep_due || self.sweep.is_some() || !self.to_try.is_empty())
    }

    pub(super) fn reason(&self, job: JobId) -> Option<&PendingReason> {
        self.jobs.get(&job)?.1.as_ref()
    }
}
