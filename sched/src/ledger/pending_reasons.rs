//! Why a job has not started, as far as the ledger alone can tell: holds, dependencies, limits and
//! preemption. Reasons that need a search for resources come from the allocator.

use std::collections::BTreeMap;

use super::{Array, Job, Ledger};
use crate::graph::{Amounts, ResourceType};
use crate::job::DependencyKind;
use crate::job::{JobId, Reason, ReasonCode, Spec, State, Uid};
use crate::policy::{LimitOwner, RunningTotals, Scope, ancestors};
use crate::time::Timestamp;

impl Ledger {
    /// The job's array if its throttle lets no more elements start, and otherwise `None`.
    fn throttled(&self, job: &Job) -> Option<&Array> {
        self.job(job.array_id()?).ok()?.array.as_deref().filter(|array| array.throttle_room() == 0)
    }

    /// Describes the array throttle or queue limit that keeps a job of this size from starting, given the
    /// running totals. `None` if no limit does.
    pub(super) fn limit_reached(&self, job: &Job, size: &Amounts, totals: &RunningTotals) -> Option<String> {
        match self.throttled(job) {
            Some(array) => Some(format!("over a limit: its array may run {} at once", array.running)),
            None => totals.obstacle(self.graph().ok()?, &self.queues, (&job.spec, job.user), size),
        }
    }

    /// Whether a user's job of this size is within the limits or could get within
    /// them by preempting. If not, the allocator need not consider it.
    pub(crate) fn may_fit_limits(&self, job: (&Spec, Uid), size: &Amounts) -> bool {
        self.running_totals.allows(&self.queues, job, size)
            || (self.queues.allow_preemption(&self.settings)
                && self.running_totals.may_reclaim(&self.queues, job, size))
    }

    /// The planned time by which the running jobs under `owner` will have freed `amount` of a resource type.
    /// If `user` is given, only that user's jobs count. Returns [`Timestamp::SOME_DAY`] if they never free
    /// that much.
    pub(crate) fn frees_by(
        &self,
        owner: LimitOwner<'_>,
        user: Option<Uid>,
        kind: ResourceType,
        amount: u64,
    ) -> Timestamp {
        let of_user = self.allocated.iter().filter(|&(_, &whose)| user.is_none_or(|user| user == whose));
        let jobs = of_user.filter_map(|((_, id), _)| self.active.get(id));
        let attempts = jobs.filter(|job| owner.binds(&job.spec)).filter_map(|job| job.active.as_deref());
        let mut ends = Vec::from_iter(attempts.map(|active| (active.interval.end, active.size.get(kind))));
        ends.sort_unstable();
        let mut freed = 0;
        for (end, size) in ends {
            freed += size;
            if freed >= amount {
                return end;
            }
        }
        Timestamp::SOME_DAY
    }

    /// The time from which a job could start if there were room, which is zero if it has no begin time.
    /// `None` if the job has started, or waits for a person, a limit or another job.
    pub fn eligible_from(&self, job: &Job) -> Option<Timestamp> {
        let is_eligible = matches!(job.state, State::Waiting | State::Pending)
            && job.dependencies.is_empty()
            && job.cut_offs.is_empty()
            && job.pending_grant.is_none()
            && self.throttled(job).is_none()
            && self.may_fit_limits((&job.spec, job.user), &job.spec.size);
        if is_eligible { Some(job.begin.unwrap_or_default()) } else { None }
    }

    /// How many jobs have yet to start in each queue, including the queues nested in it.
    pub fn waiting_by_queue(&self) -> BTreeMap<&str, u64> {
        let mut counts = BTreeMap::new();
        for job in self.active.values().filter(|job| job.state <= State::Pending) {
            let count = job.array.as_ref().map_or(1, |array| array.unstarted_count());
            for name in ancestors(&job.spec.queue) {
                *counts.entry(name).or_default() += count;
            }
        }
        counts
    }

    /// The running and completing jobs that count toward the limit which keeps `job` from starting, in order
    /// of id. The list is empty if no limit is reached.
    pub fn jobs_under_same_limit(&self, job: &Job) -> Vec<JobId> {
        let others = self.allocated.keys().filter_map(|(_, id)| self.active.get(id));
        let reached = self.running_totals.reached(&self.queues, (&job.spec, job.user), &job.spec.size);
        let shortfall = || self.running_totals.shortfall(&self.queues, &job.spec, &job.spec.size);
        let reached = match reached {
            Some((owner, user, _)) => Some((owner, user)),
            None => shortfall().map(|shortfall| (Scope::Account.named(shortfall.account), None)),
        };
        let counts = |other: &&Job| match reached {
            _ if self.throttled(job).is_some() => other.array_id() == job.array_id(),
            Some((owner, user)) => owner.binds(&other.spec) && user.is_none_or(|user| user == other.user),
            None => false,
        };
        let mut ids: Vec<JobId> = others.filter(counts).map(|other| other.id).collect();
        ids.sort_unstable();
        ids
    }

    /// Why a job has not started. `None` if it has started, or if only the allocator can tell.
    pub fn pending_reason(&self, job: &Job) -> Option<Reason> {
        let reason = match (job.state, &job.pending_grant) {
            (State::Held, _) if job.admin_overrides.hold => {
                ReasonCode::HeldByAdmin.with("held by an admin, who can let it run with `berth release`")
            }
            (State::Held, _) => ReasonCode::Held.with("held; `berth release` lets it run"),
            (State::Waiting, _) if !job.cut_offs.is_empty() => {
                ReasonCode::LastAttempt.with(self.describe_cut_offs(job))
            }
            (State::Waiting, _) if job.dependencies.is_empty() && job.dependency_rules.has_delay => {
                ReasonCode::Dependency.with("waiting for the delay of its dependency to pass")
            }
            (State::Waiting, _) if job.dependencies.is_empty() => {
                ReasonCode::BeginTime.with("waiting for its begin time")
            }
            // This arises only for a draft. A submitted job with such a dependency is canceled at once.
            (State::Waiting, _) if job.id.0 > self.last_job && self.is_never_met(job) => {
                ReasonCode::DependencyNeverSatisfied
                    .with("it would be canceled: a dependency can never be met")
            }
            (State::Waiting, _) => {
                let names = job.dependencies.iter().map(|(kind, other)| match kind {
                    DependencyKind::Singleton(()) => format!("job {other}, which has the same name"),
                    _ => kind.on(self.name_of(other)),
                });
                ReasonCode::Dependency.with(format!("waiting for {}", list(names, job.dependencies.len())))
            }
            (State::Pending, Some(pending_grant)) if pending_grant.victims.is_empty() => {
                ReasonCode::Preempting.with("waiting for jobs to clean up")
            }
            (State::Pending, Some(pending_grant)) => {
                let names = pending_grant.victims.iter().map(|victim| self.name_of(victim.job).to_string());
                ReasonCode::Preempting
                    .with(format!("preempting job {}", list(names, pending_grant.victims.len())))
            }
            (State::Pending, None) => {
                let code =
                    if self.throttled(job).is_some() { ReasonCode::ArrayLimit } else { ReasonCode::Limit };
                code.with(self.limit_reached(job, &job.spec.size, &self.running_totals)?)
            }
            _ => return None,
        };
        Some(reason)
    }
}

/// Joins the first few of `count` names with commas, and says how many more there are.
fn list(names: impl Iterator<Item = String>, count: usize) -> String {
    const MAX_NAMES: usize = 8;
    let first = Vec::from_iter(names.take(MAX_NAMES)).join(", ");
    if count > MAX_NAMES { format!("{first} and {} more", count - MAX_NAMES) } else { first }
}
