//! The queue manager's state: the pending jobs, grouped into lanes, and why each job waits.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use super::pod_order::PodOrder;
use super::walk::Walk;
use super::{PassJobs, PendingReason, PendingReasons, queued_id_of};
use crate::graph::ResourceType;
use crate::job::{JobId, JobMap, PlacementRules, QueuedJob, Spec, Uid};
use crate::ledger::{Job, Ledger, StateChange};
use crate::matcher::Change;
use crate::policy::QueuePolicy;
use crate::time::Timestamp;

/// The key of a lane: one user's jobs with one queue, account and QOS that need about the same resources. Such
/// jobs mostly wait for the same reason, so a pass can skip a whole lane, or limit how many jobs it takes from one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Lane {
    pub(super) queue: String,
    pub(super) user: Uid,
    pub(super) account: Option<String>,
    qos: Option<String>,
    /// The logarithm of the amount of each resource type. With exact amounts, jobs of varied sizes would each
    /// have a lane of their own.
    scale: SmallVec<[(ResourceType, u32); 4]>,
    /// Under `adaptive`, the logarithm of the jobs' time limit. A lane is in order of submission, so a short
    /// job could not otherwise pass its own user's long jobs.
    limit_scale: Option<u32>,
    /// A hash of the jobs' node constraint.
    constraint: u64,
    placement_rules: PlacementRules,
}

/// The order within a lane: higher urgency first, then earlier submission, then lower id. The first two share a
/// number, because every pending job has a key.
pub(super) type SortKey = (u64, JobId);

/// How many bits of a [`SortKey`] the time of submission has. They last for two million years.
const TIME_BITS: u32 = 56;

impl QueuedJob {
    /// The lane of the queue that the job waits in, with the same user's jobs that need about the same.
    fn lane(&self, is_adaptive: bool) -> Lane {
        let Spec { queue, size, placement_rules, request, .. } = &*self.spec;
        Lane {
            queue: queue.clone(),
            user: self.user,
            // A name that is only recorded binds nothing, and must not give its user more lanes.
            account: self.spec.account.clone().filter(|_| self.spec.billing.is_some()),
            qos: self.spec.qos.clone(),
            scale: size.iter().map(|(kind, amount)| (kind, amount.max(1).ilog2())).collect(),
            limit_scale: self.spec.limit_scale().filter(|_| is_adaptive),
            constraint: FxBuildHasher.hash_one(&request.constraint),
            placement_rules: placement_rules.clone(),
        }
    }

    /// The job's position within its lane: the most urgent first, then by submission time, then by id.
    pub(super) fn sort_key(&self) -> SortKey {
        let reversed_urgency = u64::from(u8::MAX - self.spec.urgency);
        let submitted = self.submitted.0.min((1 << TIME_BITS) - 1);
        (reversed_urgency << TIME_BITS | submitted, self.attempt.job)
    }
}

/// The pending jobs. This state is derived from the ledger, and rebuilt from it after a failover.
#[derive(Debug, Default)]
pub struct Queue {
    /// Every pending batch job. An array's unstarted elements have one entry together.
    pub(super) jobs: JobMap<QueuedJob>,
    /// The jobs of `jobs` that are not in `blocked`, by lane.
    pub(super) lanes: BTreeMap<Lane, BTreeSet<SortKey>>,
    /// The jobs that could not start even if every running job ended. Passes skip them until resources or
    /// rules change, so they do not count toward `queue.depth`.
    blocked: BTreeMap<JobId, PendingReason>,
    /// Whether resources or rules have changed, so that the blocked jobs must go back into their lanes.
    is_unblock_due: bool,
    /// Whether the last pass blocked any job, and so made room within `queue.depth` for later jobs.
    has_newly_blocked: bool,
    /// Why each job of the last pass did not start.
    reasons: FxHashMap<JobId, PendingReason>,
    /// The last job within `queue.depth` in the last pass. `None` if that pass had no jobs beyond the depth.
    last_in_depth: Option<JobId>,
    /// Whether the lanes are divided as the policy `adaptive` needs.
    is_adaptive: bool,
    pods: PodOrder,
}

impl Queue {
    pub fn new(ledger: &Ledger) -> Self {
        let mut queue = Self::default();
        queue.follow_policy(ledger);
        for queued in ledger.active_jobs(None).filter(|job| job.is_queued()).map(Job::queued_job) {
            queue.insert(queued);
        }
        queue
    }

    fn insert(&mut self, queued: QueuedJob) {
        self.remove(queued.attempt.job);
        if queued.spec.gang().is_some() {
            return self.pods.insert(queued);
        }
        self.lanes.entry(queued.lane(self.is_adaptive)).or_default().insert(queued.sort_key());
        self.jobs.insert(queued.attempt.job, queued);
    }

    fn remove(&mut self, job: JobId) {
        self.pods.remove(job);
        if let Some(queued) = self.jobs.remove(&job) {
            self.leave_lane(&queued);
        }
        self.reasons.remove(&job);
        self.blocked.remove(&job);
    }

    fn leave_lane(&mut self, queued: &QueuedJob) {
        let lane = queued.lane(self.is_adaptive);
        let Some(keys) = self.lanes.get_mut(&lane) else { return };
        keys.remove(&queued.sort_key());
        if keys.is_empty() {
            self.lanes.remove(&lane);
        }
    }

    /// Takes a job out of its lane, so that passes skip it until [`Self::unblock_all`].
    fn block(&mut self, job: JobId, reason: PendingReason) {
        if let Some(queued) = self.jobs.get(&job).cloned() {
            self.leave_lane(&queued);
            self.blocked.insert(job, reason);
        }
    }

    /// How many jobs and arrays are pending.
    pub(crate) fn pending(&self) -> usize {
        self.jobs.len() + self.pods.len()
    }

    /// Applies one change from the ledger. Returns whether a new pass could decide differently from the last.
    pub fn apply(&mut self, event: &StateChange) -> bool {
        if matches!(
            event,
            StateChange::Resources(_)
                | StateChange::GraphReplaced
                | StateChange::RulesChanged
                | StateChange::Pods
        ) {
            self.pods.reconsider();
        }
        match event {
            StateChange::Pods => return self.pods.wants_a_pass(),
            StateChange::Queued(queued) => self.insert(queued.clone()),
            StateChange::Dequeued(job) => self.remove(*job),
            StateChange::Resources(Change::Marked { down: false, .. })
            | StateChange::GraphReplaced
            | StateChange::RulesChanged => {
                self.is_unblock_due = true;
            }
            StateChange::Resources(Change::Released(_, interval)) => {
                // A booking with no end is a quarantined SSD share or foreign use, which can block a job.
                self.is_unblock_due |= interval.end == Timestamp::NEVER
            }
            StateChange::Resources(_) => {}
            StateChange::Job(_) | StateChange::Orders(_) => return false,
        }
        true
    }

    /// Makes the next pass try the blocked jobs and all the waiting pods again.
    pub fn reconsider(&mut self) {
        self.is_unblock_due = true;
        self.has_newly_blocked = false;
        self.pods.reconsider();
    }

    /// Sorts the jobs into new lanes if the policy has changed to or from `adaptive`.
    fn follow_policy(&mut self, ledger: &Ledger) {
        let is_adaptive = ledger.settings().policy == QueuePolicy::Adaptive;
        if std::mem::replace(&mut self.is_adaptive, is_adaptive) == is_adaptive {
            return;
        }
        self.lanes.clear();
        for queued in self.jobs.values().filter(|queued| !self.blocked.contains_key(&queued.attempt.job)) {
            self.lanes.entry(queued.lane(is_adaptive)).or_default().insert(queued.sort_key());
        }
    }

    fn unblock_all(&mut self) {
        for (job, reason) in std::mem::take(&mut self.blocked) {
            let Some(queued) = self.jobs.get(&job) else { continue };
            self.lanes.entry(queued.lane(self.is_adaptive)).or_default().insert(queued.sort_key());
            self.reasons.insert(job, reason);
        }
    }

    /// Picks the jobs for the next pass: batch jobs in queue order, and then jobs of pods.
    pub fn jobs_for_pass(&mut self, ledger: &Ledger, now: Timestamp) -> PassJobs {
        self.follow_policy(ledger);
        // After a pass that blocked jobs, first give the jobs behind those a pass. If blocked jobs came back
        // at once, they could fill `queue.depth` for ever.
        let has_newly_blocked = std::mem::take(&mut self.has_newly_blocked);
        if !has_newly_blocked && std::mem::take(&mut self.is_unblock_due) {
            self.unblock_all();
        }
        let Walk { mut pass_jobs, too_large, last_in_depth } = Walk::of(self, ledger, now, None);
        self.last_in_depth = last_in_depth;
        for (job, reason) in too_large {
            self.block(job, reason);
        }
        // No job is waiting behind the blocked jobs. An empty result causes no further pass, so go again now,
        // to unblock the jobs if that is due.
        if has_newly_blocked && pass_jobs.is_empty() {
            return self.jobs_for_pass(ledger, now);
        }
        pass_jobs.jobs.extend(self.pods.jobs_for_pass(ledger, now));
        if pass_jobs.is_empty() {
            self.reasons.clear();
        }
        pass_jobs
    }

    /// The jobs that a pass would try before `queued`, for a forecast. `queued` need not have been submitted.
    pub fn ahead_of(&mut self, ledger: &Ledger, queued: &QueuedJob, now: Timestamp) -> PassJobs {
        if queued.spec.gang().is_some() {
            return PassJobs::default();
        }
        self.follow_policy(ledger);
        let is_temporary =
            self.lanes.entry(queued.lane(self.is_adaptive)).or_default().insert(queued.sort_key());
        let pass_jobs = Walk::of(self, ledger, now, Some(queued)).pass_jobs;
        if is_temporary {
            self.leave_lane(queued);
        }
        pass_jobs
    }

    /// Records the pending reasons from a pass, and blocks the jobs that need unavailable or reserved
    /// resources. Returns whether another pass is needed at once.
    pub fn note(&mut self, ledger: &Ledger, pending_reasons: PendingReasons) -> bool {
        self.reasons.clear();
        self.pods.note_first(&pending_reasons);
        let mut last_array = None;
        for (job, reason) in pending_reasons.reasons {
            if self.pods.contains(job) {
                self.pods.note(job, reason);
                continue;
            }
            let mut id = job;
            if !self.jobs.contains_key(&job) {
                let Some(array) = ledger.array_of_unstarted(job, &mut last_array) else { continue };
                id = array.id;
            }
            // An array takes the reason of its first unstarted element.
            if !self.jobs.contains_key(&id) || self.reasons.contains_key(&id) {
                continue;
            }
            if let PendingReason::Unavailable | PendingReason::Reserved(_) = reason {
                self.block(id, reason);
                self.has_newly_blocked = true;
            } else {
                self.reasons.insert(id, reason);
            }
        }
        self.has_newly_blocked
            || (self.is_unblock_due && !self.blocked.is_empty())
            || self.pods.wants_a_pass()
    }

    /// Why a job or an array did not start in the last pass. `None` if no reason is known, as for a job that
    /// is not pending.
    pub fn reason(&self, ledger: &Ledger, job: JobId) -> Option<PendingReason> {
        let job = queued_id_of(ledger, job);
        let known = self.reasons.get(&job).or(self.blocked.get(&job)).or_else(|| self.pods.reason(job));
        known.cloned().or_else(|| self.untried_reason(job))
    }

    /// The reason for a job that the last pass did not reach. If a plugin rejects the first job of its lane,
    /// the same placement rules reject this job too. Otherwise it waits behind the first job of its lane, or
    /// behind the last job within `queue.depth`.
    fn untried_reason(&self, job: JobId) -> Option<PendingReason> {
        let queued = self.jobs.get(&job)?;
        let (_, first) = self.lanes.get(&queued.lane(self.is_adaptive))?.first()?;
        if let Some(reason @ PendingReason::Plugin(_)) = self.reasons.get(first) {
            return Some(reason.clone());
        }
        if *first != job {
            return Some(PendingReason::Behind(*first));
        }
        self.last_in_depth.filter(|&last| last != job).map(PendingReason::Behind)
    }
}
