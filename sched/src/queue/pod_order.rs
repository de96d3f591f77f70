//! The waiting jobs of pods. They have a line of their own: they use other nodes, and none holds another up.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::PendingReason;
use crate::job::{Attempt, JobId};
use crate::pods::Gang;
use crate::time::Timestamp;

type SortKey = (Reverse<i32>, Timestamp, Attempt);

#[derive(Debug, Default)]
pub(super) struct PodOrder {
    jobs: BTreeMap<JobId, (SortKey, Option<PendingReason>)>,
    order: BTreeSet<SortKey>,
    /// Those that the next passes must look at.
    unseen: BTreeSet<SortKey>,
    /// Where a sweep through all of them has got to, and whether another is called for.
    sweep: Option<SortKey>,
    is_due: bool,
}

impl PodOrder {
    pub(super) fn len(&self) -> usize {
        self.jobs.len()
    }

    pub(super) fn insert(&mut self, attempt: Attempt, gang: &Gang) {
        let place = (Reverse(gang.priority), gang.created, attempt);
        self.jobs.insert(attempt.job, (place, None));
        self.order.insert(place);
        self.unseen.insert(place);
    }

    pub(super) fn remove(&mut self, job: JobId) {
        if let Some((place, _)) = self.jobs.remove(&job) {
            self.order.remove(&place);
            self.unseen.remove(&place);
        }
    }

    pub(super) fn reconsider(&mut self) {
        self.is_due = true;
    }

    pub(super) fn jobs_for_pass(&mut self, depth: usize) -> impl Iterator<Item = Attempt> {
        if self.sweep.is_none() && std::mem::take(&mut self.is_due) {
            self.sweep = self.order.first().copied();
        }
        if let Some(from) = self.sweep {
            let mut rest = self.order.range(from..).copied();
            self.unseen.extend(rest.by_ref().take(depth));
            self.sweep = rest.next();
        }
        self.unseen.iter().take(depth).map(|&(.., attempt)| attempt)
    }

    /// Gives the reason back if the job is not one of these.
    pub(super) fn note(&mut self, job: JobId, wait: PendingReason) -> Option<(JobId, PendingReason)> {
        let Some((place, reason)) = self.jobs.get_mut(&job) else { return Some((job, wait)) };
        self.unseen.remove(place);
        *reason = Some(wait);
        None
    }

    pub(super) fn wants_a_pass(&self) -> bool {
        !self.order.is_empty() && (self.is_due || self.sweep.is_some() || !self.unseen.is_empty())
    }

    pub(super) fn reason(&self, job: JobId) -> Option<&PendingReason> {
        self.jobs.get(&job)?.1.as_ref()
    }
}
