//! A pending job, as the queue manager and the allocator see it.

use std::cmp::Reverse;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Attempt, JobId, Spec, Uid};
use crate::queue::{Lane, SortKey};
use crate::time::Timestamp;

/// A pending job, or all the elements of an array that have yet to start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueuedJob {
    pub attempt: Attempt,
    pub(crate) user: Uid,
    pub(crate) spec: Arc<Spec>,
    pub(crate) submitted: Timestamp,
    /// The id of the array that this entry stands for or is an element of. `None` for a job outside any
    /// array.
    pub(crate) array: Option<JobId>,
}

impl QueuedJob {
    /// The lane of the queue that the job waits in, with the same user's jobs that need about the same.
    pub(crate) fn lane(&self) -> Lane {
        let Spec { queue, size, placement_rules, request, .. } = &*self.spec;
        let mut constraint = DefaultHasher::new();
        request.constraint.hash(&mut constraint);
        Lane {
            queue: queue.clone(),
            user: self.user,
            scale: size.iter().map(|(kind, amount)| (kind, amount.max(1).ilog2())).collect(),
            constraint: constraint.finish(),
            placement_rules: placement_rules.clone(),
        }
    }

    /// The job's position within its lane: the most urgent first, then by submission time, then by id.
    pub(crate) fn place(&self) -> SortKey {
        (Reverse(self.spec.urgency), self.submitted, self.attempt.job)
    }
}
