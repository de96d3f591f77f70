//! The table of the jobs in a `berth query` session.

use std::sync::Arc;

use super::NOW;
use crate::graph::ResourceUnits;
use crate::time::{Interval, Timestamp};

/// A job that a session has matched, or was given by an `update`.
#[derive(Debug)]
pub struct Job {
    /// The job's resources; `None` once it is canceled.
    pub(super) resources: Option<Vec<ResourceUnits>>,
    pub(super) interval: Interval,
    /// The name of the file that the job came from.
    pub source: Arc<str>,
}

impl Job {
    /// The job's state as Fluxion prints it.
    pub fn state(&self) -> &'static str {
        match (&self.resources, self.interval.start) {
            (None, _) => "CANCELED",
            (_, None) => "ALLOCATED",
            (_, Some(_)) => "RESERVED",
        }
    }

    pub fn start(&self) -> Timestamp {
        self.interval.start.unwrap_or(NOW)
    }
}

/// The jobs, sorted by id. A sorted list is enough, since only an `update` adds a job anywhere but at the
/// end.
#[derive(Debug, Default)]
pub(super) struct Jobs(Vec<(u64, Job)>);

impl Jobs {
    /// The position of a job in the list, or else the position at which to insert it.
    fn position(&self, id: u64) -> Result<usize, usize> {
        match self.0.last() {
            Some((last, _)) if *last < id => Err(self.0.len()),
            _ => self.0.binary_search_by_key(&id, |(id, _)| *id),
        }
    }

    pub(super) fn get(&self, id: u64) -> Option<&Job> {
        Some(&self.0[self.position(id).ok()?].1)
    }

    pub(super) fn get_mut(&mut self, id: u64) -> Option<&mut Job> {
        self.position(id).ok().map(|position| &mut self.0[position].1)
    }

    /// Whether the job exists and is not canceled.
    pub(super) fn is_active(&self, id: u64) -> bool {
        self.get(id).is_some_and(|job| job.resources.is_some())
    }

    pub(super) fn insert(&mut self, id: u64, job: Job) {
        match self.position(id) {
            Ok(position) => self.0[position].1 = job,
            Err(position) => self.0.insert(position, (id, job)),
        }
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Job> {
        self.0.iter_mut().map(|(_, job)| job)
    }
}
