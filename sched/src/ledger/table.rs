//! A table of job records by id.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use super::Job;
use crate::job::{JobId, JobMap};

/// Job records by id. Each record is copied on write, so taking a snapshot copies only a pointer for each
/// job.
#[derive(Debug, Default)]
pub(super) struct JobTable(JobMap<Arc<Job>>);

impl JobTable {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn get(&self, id: &JobId) -> Option<&Job> {
        self.0.get(id).map(Arc::as_ref)
    }

    /// Returns a job for changing. The record is copied first if a snapshot still refers to it.
    pub(super) fn get_mut(&mut self, id: &JobId) -> Option<&mut Job> {
        self.0.get_mut(id).map(Arc::make_mut)
    }

    /// Stores a record, and returns a pointer to it.
    pub(super) fn insert(&mut self, job: Job) -> Arc<Job> {
        let job = Arc::new(job);
        self.0.insert(job.id, job.clone());
        job
    }

    pub(super) fn remove(&mut self, id: &JobId) -> Option<Job> {
        self.0.remove(id).map(Arc::unwrap_or_clone)
    }

    pub(super) fn range(&self, ids: impl RangeBounds<JobId>) -> impl Iterator<Item = &Job> {
        self.0.range(ids).map(Arc::as_ref)
    }

    /// The jobs whose id is above `id`, in order. With `None`, all jobs.
    pub(super) fn after(&self, id: Option<JobId>) -> impl Iterator<Item = &Job> {
        self.range((id.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &Job> {
        self.range(..)
    }

    /// A new pointer to each record, in order of id, for a snapshot.
    pub(super) fn shared(&self) -> impl Iterator<Item = Arc<Job>> {
        self.0.values().cloned()
    }
}
