//! The queue manager: keeps the pending jobs in order, and remembers why each job waits.
//!
//! [`Queue`] follows the ledger, and picks the [`PassJobs`] for each scheduling pass. The
//! [allocator](crate::allocator) places what it can, and returns [`PendingReasons`] for the other jobs. The
//! named queues that admins configure are in [`crate::policy`].
//!
//! | File | Subject |
//! | --- | --- |
//! | `order` | [`Queue`]: the pending jobs, grouped into lanes |
//! | `walk` | merging the lanes into the jobs of one pass, and applying the queues' limits |
//! | `fair`, `adaptive` | the delays of fair share, and of the policy `adaptive` |
//! | `pod_order` | the separate order of Kubernetes pods |
//! | `pending_reason` | the reasons why a job waits |

mod adaptive;
mod fair;
mod order;
mod pending_reason;
mod pod_order;
mod walk;

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

pub use self::adaptive::bounded_delay as adaptive_delay;
pub use self::fair::{Contender, delays as fair_share_delays};
pub use self::order::Queue;
pub use self::pending_reason::{PendingReason, PendingReasons};
pub(crate) use self::walk::queued_id_of;
use crate::job::{Attempt, JobId};
use crate::version::ShownSince;

/// The jobs that the queue manager hands to the allocator for one pass.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PassJobs {
    /// The jobs to try, in order.
    pub(crate) jobs: Vec<Attempt>,
    /// The jobs that must not start in this pass, because they would delay an earlier job that waits for room
    /// under a limit. Each comes with its pending reason.
    #[serde(with = "ShownSince::<2>")]
    pub(crate) held_back: Vec<(JobId, PendingReason)>,
    /// Under `adaptive`, each job's place among the jobs that are tried behind the head.
    #[serde(with = "ShownSince::<2>")]
    pub(crate) backfill_ranks: Vec<(JobId, BackfillRank)>,
}

/// A place in the order of backfill, lowest first: the job's urgency, whether it is beyond its queue's
/// guarantee, and the sum of its delays in milliseconds.
pub(crate) type BackfillRank = (Reverse<u8>, bool, u64);

impl PassJobs {
    pub fn len(&self) -> usize {
        self.jobs.len() + self.held_back.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}
