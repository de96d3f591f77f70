//! A summary of the whole cluster for the dashboard and `berth top`. Its size does not grow with the number
//! of jobs.

use std::collections::BTreeMap;

use berth_sched::job::{JobId, Outcome, State};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::view::{JobOutcome, JobState, Number, Pool};
use crate::Role::{Admin, User};
use crate::call;

/// Asks the leader for an [`Overview`].
#[derive(Debug, Serialize, Deserialize)]
pub struct ShowOverview;

call!(ShowOverview, "overview" -> Overview, by Admin | User(_));

/// A summary of the whole cluster, with a bounded number of jobs. Times are in Unix seconds.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Overview {
    /// The leader's current time.
    pub now: Number,
    pub counts: Counts,
    /// The whole cluster's resources, by type.
    pub totals: BTreeMap<String, Pool>,
    /// One entry for each rack. Nodes outside any rack come last, in an entry with an empty name.
    pub racks: Vec<RackSummary>,
    /// Up to 200 of the jobs that have resources, in order of id.
    pub running: Vec<JobSummary>,
    /// Up to 200 of the jobs that have yet to start.
    pub waiting: Vec<JobSummary>,
    /// The last 20 jobs to finish, latest first.
    pub finished: Vec<JobSummary>,
    /// Up to 200 advance reservations.
    pub reservations: Vec<Window>,
}

/// How many jobs and nodes the cluster has in each condition. A job array counts as its elements.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Counts {
    /// Jobs that have resources.
    pub running: u64,
    /// Jobs that have yet to start.
    pub waiting: u64,
    /// All nodes, in any state.
    pub nodes: u64,
    /// Nodes that are down.
    pub down: u64,
    /// Nodes that are drained, and are neither down nor suspect.
    pub drained: u64,
    /// Quarantined SSD shares.
    pub quarantined: u64,
}

/// The state of one rack's nodes, and how much of the rack is in use.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = RackGlance)]
pub struct RackSummary {
    pub name: String,
    /// One letter for each node: `i` for idle, `b` for busy, `f` for foreign use, `d` for drained, `x` for
    /// down.
    pub nodes: String,
    /// For each type of resource, three fractions from 0 to 1: allocated, in foreign use, and unavailable.
    pub used: BTreeMap<String, Vec<Number>>,
}

/// One job in the overview. Its name, reason and nodes are cut to 200 bytes each. Times are in Unix seconds.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = JobGlance)]
pub struct JobSummary {
    #[schema(value_type = u64)]
    pub id: JobId,
    pub name: String,
    /// The uid of the job's owner.
    pub user: u32,
    pub queue: String,
    #[schema(value_type = JobState)]
    pub state: State,
    /// How the job ended, or null if that is not decided yet.
    #[schema(value_type = Option<JobOutcome>)]
    pub outcome: Option<Outcome>,
    /// Why the job waits, or why it ended.
    pub reason: Option<String>,
    /// The job's nodes, as a hostlist such as `node[0-3]`.
    pub nodes: String,
    /// When the job started. For a waiting job, the start time that backfill has reserved for it, or its
    /// begin time.
    pub start: Option<Number>,
    /// When the job finished.
    pub ended: Option<Number>,
    /// The time limit in seconds, or null if there is none.
    pub time_limit: Option<Number>,
}

/// An advance reservation in the overview. Times are in Unix seconds.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Window {
    pub name: String,
    /// How many nodes are reserved.
    pub nodes: u64,
    pub start: Number,
    /// When the reservation ends, or null if it lasts until it is removed.
    pub end: Option<Number>,
}
