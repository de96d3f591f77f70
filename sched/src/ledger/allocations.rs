//! Allocations without processes. They are jobs that an outside orchestrator names by a key, and releases itself.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use serde::{Deserialize, Serialize};

use super::{Job, Ledger, Refusal, StateChange};
use crate::job::{Attempt, JobId, JobKind, Outcome, State, Uid};
use crate::time::Timestamp;

const MAX_KEY: usize = 255;

/// What a release found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Released {
    Released,
    AlreadyReleased,
    NoSuchAllocation,
}

/// Derived from the jobs.
#[derive(Debug, Default)]
pub(super) struct Allocations {
    /// The latest job of each key, for as long as the ledger remembers that job.
    keys: BTreeMap<(Uid, String), JobId>,
    /// Those that hold resources. No agent minds their limits, so the ledger does.
    running: BTreeSet<JobId>,
}

impl Allocations {
    pub(super) fn insert_job(&mut self, job: &Job) {
        if let Some(key) = job.spec.key() {
            let latest = self.keys.entry((job.user, key.to_owned())).or_insert(job.id);
            *latest = job.id.max(*latest);
            self.running.extend(job.active.is_some().then_some(job.id));
        }
    }

    pub(super) fn forget(&mut self, job: &Job) {
        if let Some(key) = job.spec.key().map(|key| (job.user, key.to_owned()))
            && self.keys.get(&key) == Some(&job.id)
        {
            self.keys.remove(&key);
        }
    }
}

impl Ledger {
    pub fn allocation(&self, user: Uid, key: &str) -> Option<&Job> {
        self.job(*self.allocations.keys.get(&(user, key.to_owned()))?).ok()
    }

    /// Those that have not been released, in order of user and key.
    pub fn allocations(&self, after: Option<(Uid, String)>) -> impl Iterator<Item = &Job> {
        let rest =
            self.allocations.keys.range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        rest.filter_map(|(_, id)| self.active.get(id))
    }

    /// The job that a key already stands for. One that ended without being granted leaves its key free.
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
        let stands = |job: &&Job| job.state != State::Finished || job.started.is_some();
        match self.allocation(user, key).filter(stands) {
            Some(job) if job.spec.kind != (JobKind::Allocation { key: key.into(), digest }) => {
                Err(format!("key `{key}` was already used for a different request; use a new one").into())
            }
            earlier => Ok(earlier.map(|job| job.id)),
        }
    }

    /// Frees some of an allocation's nodes, or all that it holds or waits for.
    pub(super) fn release_allocation(
        &mut self,
        user: Uid,
        key: &str,
        names: Option<&[String]>,
    ) -> Result<Released, Refusal> {
        let Some(job) = self.allocation(user, key) else { return Ok(Released::NoSuchAllocation) };
        let attempt = job.attempt();
        let mut nodes = Vec::new();
        if names.is_some_and(<[_]>::is_empty) {
            return Err(Refusal::Invalid("no node was named; to release everything, give no list".into()));
        }
        let granted: BTreeMap<_, _> =
            names.iter().flat_map(|_| &job.nodes).map(|&node| (self.name(node), node)).collect();
        for name in names.unwrap_or_default() {
            nodes.push(
                *granted.get(name).ok_or_else(|| format!("allocation `{key}` was not granted `{name}`"))?,
            );
        }
        let held = BTreeSet::from_iter(job.held_nodes());
        let nodes = &BTreeSet::from_iter(nodes) & &held;
        match job.state {
            State::Finished => return Ok(Released::AlreadyReleased),
            _ if names.is_some() && nodes.is_empty() => return Ok(Released::AlreadyReleased),
            state if state <= State::Pending => {
                self.cancel(attempt.job, "released before it was granted".into())
            }
            _ if names.is_none() || nodes == held => {
                self.set_outcome(attempt, Outcome::Completed, None);
                self.vacate(attempt);
            }
            _ => {
                for &node in nodes.iter() {
                    self.release_member(attempt, node);
                }
                self.note(attempt.job, format!("released {}", self.nodelist(&Vec::from_iter(nodes))));
                self.events.push(StateChange::Job(attempt.job));
            }
        }
        Ok(Released::Released)
    }

    /// Frees all that a concluded allocation holds. It leaves any other job alone.
    pub(super) fn vacate(&mut self, attempt: Attempt) {
        if self.allocations.running.remove(&attempt.job) {
            let nodes = Vec::from_iter(self.current(attempt).iter().flat_map(|job| job.held_nodes()));
            for node in nodes {
                self.release_member(attempt, node);
            }
            self.finish_if_released(attempt);
        }
    }

    pub(super) fn allocation_ends(&self) -> impl Iterator<Item = (Timestamp, Attempt)> {
        let jobs = self.allocations.running.iter().filter_map(|id| self.active.get(id));
        jobs.filter_map(|job| Some((job.active.as_ref()?.interval.end, job.attempt())))
    }

    pub(super) fn end_overdue_allocations(&mut self) {
        for (_, attempt) in Vec::from_iter(self.allocation_ends().filter(|(end, _)| *end <= self.now)) {
            self.set_outcome(
                attempt,
                Outcome::Timeout,
                Some("it was not released within its time limit".into()),
            );
            self.vacate(attempt);
        }
    }
}
