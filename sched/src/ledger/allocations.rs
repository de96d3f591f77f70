//! Allocations without processes: jobs that only reserve resources. An outside orchestrator names each one by
//! a key, and releases it when it is done.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use serde::{Deserialize, Serialize};

use super::{Job, Ledger, Refusal, StateChange};
use crate::job::{Attempt, JobId, JobKind, Outcome, State, Uid};
use crate::time::Timestamp;

const MAX_KEY: usize = 255;

/// The result of a request to release an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Released {
    Released,
    AlreadyReleased,
    NoSuchAllocation,
}

/// Indexes of the allocations without processes. They are derived from the job records.
#[derive(Debug, Default)]
pub(super) struct Allocations {
    /// The latest job for each user and key, until that job expires from the history.
    keys: BTreeMap<(Uid, String), JobId>,
    /// The allocations that have resources. The ledger enforces their time limits, because no agent does.
    running: BTreeSet<JobId>,
}

impl Allocations {
    /// Indexes `job` if it is an allocation without processes. It is called again when the job is granted.
    pub(super) fn insert_job(&mut self, job: &Job) {
        if let Some(key) = job.spec.key() {
            let latest = self.keys.entry((job.user, key.to_owned())).or_insert(job.id);
            *latest = job.id.max(*latest);
            if job.active.is_some() {
                self.running.insert(job.id);
            }
        }
    }

    /// Frees the key of a job that has expired from the history, unless a later job has taken the key.
    pub(super) fn forget(&mut self, job: &Job) {
        if let Some(key) = job.spec.key().map(|key| (job.user, key.to_owned()))
            && self.keys.get(&key) == Some(&job.id)
        {
            self.keys.remove(&key);
        }
    }
}

impl Ledger {
    /// The latest allocation that `user` made with `key`, even if it has finished.
    pub fn allocation(&self, user: Uid, key: &str) -> Option<&Job> {
        self.job(*self.allocations.keys.get(&(user, key.to_owned()))?).ok()
    }

    /// The allocations that have not finished, in order of user and key, starting after `after` if it is
    /// given.
    pub fn allocations(&self, after: Option<(Uid, String)>) -> impl Iterator<Item = &Job> {
        let rest =
            self.allocations.keys.range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        rest.filter_map(|(_, id)| self.active.get(id))
    }

    /// Returns the job that an earlier, equal request with this key created, or `None` if the key is free. An
    /// allocation that ended without being granted leaves its key free.
    ///
    /// It refuses a malformed key, and a key that was used for a different request.
    pub fn earlier_allocation(
        &self,
        user: Uid,
        key: &str,
        digest: [u8; 16],
    ) -> Result<Option<JobId>, Refusal> {
        if !(1..=MAX_KEY).contains(&key.len()) || key.contains(char::is_control) {
            return Err(
                format!("an allocation's key has 1 to {MAX_KEY} bytes, and no control characters").into()
            );
        }
        let keeps_key = |job: &&Job| job.state != State::Finished || job.started.is_some();
        match self.allocation(user, key).filter(keeps_key) {
            Some(job) if job.spec.kind != (JobKind::Allocation { key: key.into(), digest }) => {
                Err(format!("key `{key}` was already used for a different request; use a new one").into())
            }
            earlier => Ok(earlier.map(|job| job.id)),
        }
    }

    /// Frees the named nodes of an allocation. With `None`, it frees the whole allocation, or cancels it if
    /// it has not been granted.
    pub(super) fn release_allocation(
        &mut self,
        user: Uid,
        key: &str,
        names: Option<&[String]>,
    ) -> Result<Released, Refusal> {
        let Some(job) = self.allocation(user, key) else { return Ok(Released::NoSuchAllocation) };
        let attempt = job.attempt();
        if names.is_some_and(<[_]>::is_empty) {
            return Err(Refusal::Invalid("no node was named; to release everything, give no list".into()));
        }
        let mut named = BTreeSet::new();
        if let Some(names) = names {
            let granted: BTreeMap<_, _> = job.nodes.iter().map(|&node| (self.name(node), node)).collect();
            for name in names {
                let node = granted
                    .get(name)
                    .ok_or_else(|| format!("allocation `{key}` was not granted `{name}`"))?;
                named.insert(*node);
            }
        }
        let unreleased = BTreeSet::from_iter(job.allocated_nodes());
        let nodes = &named & &unreleased;
        match job.state {
            State::Finished => return Ok(Released::AlreadyReleased),
            _ if names.is_some() && nodes.is_empty() => return Ok(Released::AlreadyReleased),
            state if state <= State::Pending => {
                self.cancel(attempt.job, "released before it was granted".into())
            }
            _ if names.is_none() || nodes == unreleased => {
                self.set_outcome(attempt, Outcome::Completed, None);
                self.free_allocation(attempt);
            }
            _ => {
                for &node in nodes.iter() {
                    self.release_node(attempt, node);
                }
                self.add_job_event(
                    attempt.job,
                    format!("released {}", self.nodelist(&Vec::from_iter(nodes))),
                );
                self.changes.push(StateChange::Job(attempt.job));
            }
        }
        Ok(Released::Released)
    }

    /// Frees all resources of an allocation without processes that has an outcome, since no agent will report
    /// its cleanup. It does nothing for any other kind of job.
    pub(super) fn free_allocation(&mut self, attempt: Attempt) {
        if self.allocations.running.remove(&attempt.job) {
            let nodes =
                Vec::from_iter(self.current_job_mut(attempt).iter().flat_map(|job| job.allocated_nodes()));
            for node in nodes {
                self.release_node(attempt, node);
            }
            self.finish_if_released(attempt.job);
        }
    }

    /// The time limit of each running allocation without processes, and of each gang that has one, as the
    /// time at which it is reached.
    pub(super) fn allocation_ends(&self) -> impl Iterator<Item = (Timestamp, Attempt)> {
        let jobs = self.allocations.running.iter().filter_map(|id| self.active.get(id));
        jobs.chain(self.timed_gangs())
            .filter_map(|job| Some((job.active.as_ref()?.interval.end, job.attempt())))
    }

    /// Ends the allocations without processes, and the gangs, that have reached their time limit.
    pub(super) fn end_overdue_allocations(&mut self) {
        for (_, attempt) in Vec::from_iter(self.allocation_ends().filter(|(end, _)| *end <= self.now)) {
            let is_allocation = self.allocations.running.contains(&attempt.job);
            let reason = if is_allocation {
                "it was not released within its time limit"
            } else {
                "its time limit has passed"
            }
            .into();
            self.set_outcome(attempt, Outcome::Timeout, Some(reason));
            self.free_allocation(attempt);
        }
    }
}
