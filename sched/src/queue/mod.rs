//! Whose turn it is: the order of the queue, and one scheduling pass over it.
//!
//! The queue manager keeps a [`Queue`] and hands a [`PassJobs`] to the [`Allocator`], which plans it
//! by sending [`Script`]s to each [`Rack`].

mod fair;
mod order;
mod pending_reason;
mod pod_order;
mod walk;

use serde::{Deserialize, Serialize};

pub use self::order::Queue;
pub(crate) use self::order::{Lane, SortKey};
pub use self::pending_reason::{PendingReason, PendingReasons};
pub(crate) use self::walk::queued_id_of;
use crate::job::{Attempt, JobId};
use crate::version::ShownSince;

/// The jobs of one pass, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PassJobs {
    pub(crate) jobs: Vec<Attempt>,
    /// Those that may not start, for a reason that the queue manager has found.
    #[serde(with = "ShownSince::<2>")]
    pub(crate) held_back: Vec<(JobId, PendingReason)>,
}

impl PassJobs {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty() && self.held_back.is_empty()
    }
}
