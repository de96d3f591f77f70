//! The pending jobs, and why each waits.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use smallvec::SmallVec;

use super::pod_order::PodOrder;
use super::walk::Walk;
use super::{PassJobs, PendingReason, PendingReasons, queued_id_of};
use crate::graph::ResourceType;
use crate::job::{JobId, PlacementRules, QueuedJob, Uid};
use crate::ledger::{Job, Ledger, StateChange};
use crate::matcher::Change;
use crate::time::Timestamp;

/// One user's jobs that need about the same, and so mostly wait for the same reason.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Lane {
    pub(crate) queue: String,
    pub(crate) user: Uid,
    /// The logarithm of each amount. Exact sizes would give a varied backlog a lane for each job.
    pub(crate) scale: SmallVec<[(ResourceType, u32); 4]>,
    /// A hash of the constraint on its nodes.
    pub(crate) constraint: u64,
    pub(crate) placement_rules: PlacementRules,
}

pub(crate) type SortKey = (Reverse<u8>, Timestamp, JobId);

/// Derived from the ledger, and rebuilt from it after a failover.
#[derive(Debug, Default)]
pub struct Queue {
    pub(super) jobs: BTreeMap<JobId, QueuedJob>,
    pub(super) lanes: BTreeMap<Lane, BTreeSet<SortKey>>,
    /// The jobs that no other job's end would let start. They leave their lanes until the machine or the rules change.
    set_aside: BTreeMap<JobId, PendingReason>,
    is_recall_due: bool,
    /// Whether the last pass set any aside, and so made room for others to be looked at.
    has_set_aside: bool,
    reasons: BTreeMap<JobId, PendingReason>,
    /// The last job within the depth, if the last round left some out.
    last_in_depth: Option<JobId>,
    pods: PodOrder,
}

impl Queue {
    pub fn new(ledger: &Ledger) -> Self {
        let mut queue = Self::default();
        for queued in ledger.active_jobs(None).filter(|job| job.is_in_line()).map(Job::queued_job) {
            queue.insert(queued);
        }
        queue
    }

    fn insert(&mut self, queued: QueuedJob) {
        self.remove(queued.attempt.job);
        if let Some(gang) = queued.spec.gang() {
            return self.pods.insert(queued.attempt, gang);
        }
        self.lanes.entry(queued.lane()).or_default().insert(queued.place());
        self.jobs.insert(queued.attempt.job, queued);
    }

    fn remove(&mut self, job: JobId) {
        self.pods.remove(job);
        if let Some(queued) = self.jobs.remove(&job) {
            self.leave_lane(&queued);
        }
        self.reasons.remove(&job);
        self.set_aside.remove(&job);
    }

    fn leave_lane(&mut self, queued: &QueuedJob) {
        let lane = queued.lane();
        let Some(places) = self.lanes.get_mut(&lane) else { return };
        places.remove(&queued.place());
        if places.is_empty() {
            self.lanes.remove(&lane);
        }
    }

    fn put_aside(&mut self, job: JobId, reason: PendingReason) {
        if let Some(queued) = self.jobs.get(&job).cloned() {
            self.leave_lane(&queued);
            self.set_aside.insert(job, reason);
        }
    }

    /// How many jobs and arrays are pending.
    pub(crate) fn pending(&self) -> usize {
        self.jobs.len() + self.pods.len()
    }

    /// Follows the ledger, and tells whether another pass could now decide differently.
    pub fn apply(&mut self, event: &StateChange) -> bool {
        if matches!(
            event,
            StateChange::Resources(_) | StateChange::Installed | StateChange::Rules | StateChange::Pods
        ) {
            self.pods.reconsider();
        }
        match event {
            StateChange::Pods => return self.pods.wants_a_pass(),
            StateChange::Queued(queued) => self.insert(queued.clone()),
            StateChange::Dequeued(job) => self.remove(*job),
            StateChange::Resources(Change::Marked { down: false, .. })
            | StateChange::Installed
            | StateChange::Rules => {
                self.is_recall_due = true;
            }
            StateChange::Resources(Change::Released(_, interval)) => {
                self.is_recall_due |= interval.end == Timestamp::NEVER
            }
            StateChange::Resources(_) => {}
            StateChange::Job(_) | StateChange::Orders(_) => return false,
        }
        true
    }

    /// Has the next round take a fresh look at the jobs that were set aside.
    pub fn reconsider(&mut self) {
        self.is_recall_due = true;
        self.has_set_aside = false;
        self.pods.reconsider();
    }

    fn recall(&mut self) {
        for (job, reason) in std::mem::take(&mut self.set_aside) {
            let Some(queued) = self.jobs.get(&job) else { continue };
            self.lanes.entry(queued.lane()).or_default().insert(queued.place());
            self.reasons.insert(job, reason);
        }
    }

    /// The jobs for the next pass.
    pub fn jobs_for_pass(&mut self, ledger: &Ledger, now: Timestamp) -> PassJobs {
        // Recalling them too soon could hide the jobs behind them for ever.
        let has_set_aside = std::mem::take(&mut self.has_set_aside);
        if !has_set_aside && std::mem::take(&mut self.is_recall_due) {
            self.recall();
        }
        let Walk { jobs_for_pass: mut pass_jobs, too_large, last_in_depth } =
            Walk::of(self, ledger, now, None);
        self.last_in_depth = last_in_depth;
        for (job, reason) in too_large {
            self.put_aside(job, reason);
        }
        // Nothing lies behind them, and no pass follows an empty round to recall them.
        if has_set_aside && pass_jobs.is_empty() {
            return self.jobs_for_pass(ledger, now);
        }
        pass_jobs.jobs.extend(self.pods.jobs_for_pass(ledger.settings().depth));
        if pass_jobs.is_empty() {
            self.reasons.clear();
        }
        pass_jobs
    }

    /// The jobs that would be looked at before one, which need not have been submitted.
    pub fn ahead_of(&mut self, ledger: &Ledger, queued: &QueuedJob, now: Timestamp) -> PassJobs {
        if queued.spec.gang().is_some() {
            return PassJobs::default();
        }
        let is_guest = self.lanes.entry(queued.lane()).or_default().insert(queued.place());
        let pass_jobs = Walk::of(self, ledger, now, Some(queued)).jobs_for_pass;
        if is_guest {
            self.leave_lane(queued);
        }
        pass_jobs
    }

    /// Takes in a pass's reasons, and tells whether to run another at once.
    pub fn note(&mut self, ledger: &Ledger, pending_reasons: PendingReasons) -> bool {
        self.reasons.clear();
        for (job, reason) in pending_reasons.reasons {
            let Some((job, reason)) = self.pods.note(job, reason) else { continue };
            let id = queued_id_of(ledger, job);
            // An array's first element speaks for the rest.
            if !self.jobs.contains_key(&id) || self.reasons.contains_key(&id) {
                continue;
            }
            if let PendingReason::Unavailable | PendingReason::Reserved(_) = reason {
                self.put_aside(id, reason);
                self.has_set_aside = true;
            } else {
                self.reasons.insert(id, reason);
            }
        }
        self.has_set_aside || (self.is_recall_due && !self.set_aside.is_empty()) || self.pods.wants_a_pass()
    }

    /// Why a job, or an array, did not start in the last pass.
    pub fn reason(&self, ledger: &Ledger, job: JobId) -> Option<PendingReason> {
        let job = queued_id_of(ledger, job);
        let known = self.reasons.get(&job).or(self.set_aside.get(&job)).or_else(|| self.pods.reason(job));
        known.cloned().or_else(|| self.unseen_reason(job))
    }

    /// For a job that the pass did not get to. Labels that keep the first of its lane from every node do so to it too.
    fn unseen_reason(&self, job: JobId) -> Option<PendingReason> {
        let queued = self.jobs.get(&job)?;
        let (_, _, first) = self.lanes.get(&queued.lane())?.first()?;
        if let Some(reason @ PendingReason::Plugin(_)) = self.reasons.get(first) {
            return Some(reason.clone());
        }
        [*first].into_iter().chain(self.last_in_depth).find(|&other| other != job).map(PendingReason::Behind)
    }
}
