//! Queues, usage and reservations, as clients are shown them.

use berth_sched::job::JobId;
use berth_sched::version::ShownSince;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Amounts, Number};

/// Its counts include the queues in it. Times are in seconds.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Queue {
    pub name: String,
    pub default: bool,
    pub enabled: bool,
    pub started: bool,
    pub running: u64,
    pub waiting: u64,
    #[schema(inline)]
    pub used: Amounts,
    #[schema(inline)]
    pub guaranteed: Amounts,
    #[schema(inline)]
    pub max: Amounts,
    pub max_jobs: Option<u64>,
    #[schema(inline)]
    pub max_per_user: Amounts,
    pub max_jobs_per_user: Option<u64>,
    #[schema(inline)]
    pub max_per_job: Amounts,
    pub max_time: Option<Number>,
    pub default_time: Option<Number>,
    pub default_urgency: Option<u8>,
    pub weight: u32,
    pub requires: Option<String>,
    /// As a hostlist, if it may not use them all.
    pub nodes: Option<String>,
    pub users: Option<Vec<u32>>,
    /// The highest urgency that a user may ask for, if an admin has set it.
    #[serde(with = "ShownSince::<2>")]
    pub max_urgency: Option<u8>,
}

/// One user's use of one queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UserUsage {
    pub user: u32,
    pub queue: String,
    /// Attempts that have started.
    pub runs: u64,
    pub hours: Amounts,
    pub held: Amounts,
    /// The decaying average that fair shares go by, as a fraction of the machine.
    pub recent: Number,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reservation {
    pub name: String,
    pub nodes: Vec<String>,
    pub start: Number,
    pub end: Option<Number>,
    /// None for maintenance.
    pub users: Vec<u32>,
    pub reason: String,
    /// Others' jobs that were there first, and whose limits reach into it.
    pub overlapping_jobs: Vec<JobId>,
}
