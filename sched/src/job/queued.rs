//! A pending job, as the queue manager and the allocator see it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Attempt, JobId, Spec, Uid};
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
