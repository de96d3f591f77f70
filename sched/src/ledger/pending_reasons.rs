//! What keeps a job from starting, as far as the ledger alone can tell.

use std::collections::BTreeMap;

use super::{Array, Job, Ledger};
use crate::graph::{Amounts, ResourceType};
use crate::job::{JobId, Reason, ReasonCode, State, Uid};
use crate::policy::{RunningTotals, ancestors};
use crate::time::Timestamp;

impl Ledger {
    fn throttled(&self, job: &Job) -> Option<&Array> {
        self.job(job.ticket_array()?).ok()?.array.as_deref().filter(|array| array.slots() == 0)
    }

    /// The limit that keeps a job of this size from starting now, if one does.
    pub(super) fn limit(&self, job: &Job, size: &Amounts, load: &RunningTotals) -> Option<String> {
        match self.throttled(job) {
            Some(array) => Some(format!("over a limit: its array may run {} at once", array.running)),
            None => load.obstacle(self.graph().ok()?, &self.queues, (&job.spec.queue, job.user), size),
        }
    }

    /// Whether a user's job in a queue is within the limits, or may preempt its way there.
    pub(crate) fn is_worth_a_look(&self, job: (&str, Uid), size: &Amounts) -> bool {
        self.graph().is_ok_and(|graph| self.running_totals.obstacle(graph, &self.queues, job, size).is_none())
            || (self.settings.preempt && self.running_totals.may_reclaim(&self.queues, job, size))
    }

    /// When the jobs under a queue's limit, or under one user's there, are planned to have freed an amount.
    pub(crate) fn frees_by(
        &self,
        queue: &str,
        user: Option<Uid>,
        kind: ResourceType,
        amount: u64,
    ) -> Timestamp {
        let counts = |job: &&Job| {
            user.is_none_or(|user| user == job.user) && ancestors(&job.spec.queue).any(|name| name == queue)
        };
        let runs = self.holding_jobs().filter(counts).filter_map(|job| job.active.as_deref());
        let mut ends = Vec::from_iter(runs.map(|run| (run.interval.end, run.size.get(kind))));
        ends.sort_unstable();
        let mut freed = 0;
        for (end, held) in ends {
            freed += held;
            if freed >= amount {
                return end;
            }
        }
        Timestamp::SOME_DAY
    }

    /// When a job could start if there were room, unless that depends on a person, a limit or another job.
    pub fn eligible_from(&self, job: &Job) -> Option<Timestamp> {
        let is_due = matches!(job.state, State::Waiting | State::Pending)
            && job.awaits.is_empty()
            && job.cut_offs.is_empty();
        (is_due
            && job.pending_grant.is_none()
            && self.throttled(job).is_none()
            && self.is_worth_a_look((&job.spec.queue, job.user), &job.spec.size))
        .then_some(job.begin.unwrap_or_default())
    }

    /// How many jobs have yet to start in each queue and those in it.
    pub fn waiting_by_queue(&self) -> BTreeMap<&str, u64> {
        let mut counts = BTreeMap::new();
        for job in self.active.values().filter(|job| job.state <= State::Pending) {
            let count = job.array.as_ref().map_or(1, |array| array.unborn_count());
            for name in ancestors(&job.spec.queue) {
                *counts.entry(name).or_default() += count;
            }
        }
        counts
    }

    /// The running jobs that count against a limit that holds a job back.
    pub fn rivals(&self, job: &Job) -> Vec<JobId> {
        let others = self.holding.iter().filter_map(|(_, id)| self.active.get(id));
        let reached = self.running_totals.reached(&self.queues, (&job.spec.queue, job.user), &job.spec.size);
        let counts = |other: &&Job| match reached {
            _ if self.throttled(job).is_some() => other.ticket_array() == job.ticket_array(),
            Some((queue, user)) => {
                ancestors(&other.spec.queue).any(|name| name == queue)
                    && user.is_none_or(|user| user == other.user)
            }
            None => false,
        };
        let mut ids: Vec<JobId> = others.filter(counts).map(|other| other.id).collect();
        ids.sort_unstable();
        ids
    }

    /// Why a job waits, if the ledger alone can tell.
    pub fn obstacle(&self, job: &Job) -> Option<Reason> {
        let reason = match (job.state, &job.pending_grant) {
            (State::Held, _) if job.imposed.hold => {
                ReasonCode::Held.with("held by an admin, who can let it run with `berth release`")
            }
            (State::Held, _) => ReasonCode::Held.with("held; `berth release` lets it run"),
            (State::Waiting, _) if !job.cut_offs.is_empty() => {
                ReasonCode::LastAttempt.with(self.describe_cut_offs(job))
            }
            (State::Waiting, _) if job.awaits.is_empty() => {
                ReasonCode::BeginTime.with("waiting for its begin time")
            }
            // Only a draft can be in this state.
            (State::Waiting, _)
                if job.id.0 > self.last_job
                    && job.awaits.iter().any(|(after, other)| self.is_met(after, other) == Some(false)) =>
            {
                ReasonCode::DependencyNeverSatisfied
                    .with("it would be canceled: a dependency can never be met")
            }
            (State::Waiting, _) => {
                let names =
                    job.awaits.iter().map(|(after, other)| format!("{after}:{}", self.name_of(other)));
                ReasonCode::Dependency.with(format!("waiting for {}", list(names, job.awaits.len())))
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
                ReasonCode::Limit.with(self.limit(job, &job.spec.size, &self.running_totals)?)
            }
            _ => return None,
        };
        Some(reason)
    }
}

/// The first few of so many names.
fn list(names: impl Iterator<Item = String>, count: usize) -> String {
    const MOST: usize = 8;
    let first = Vec::from_iter(names.take(MOST)).join(", ");
    if count > MOST { format!("{first} and {} more", count - MOST) } else { first }
}
