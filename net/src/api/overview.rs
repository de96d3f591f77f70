//! The whole cluster at a glance, in an answer whose size does not grow with the queue.

use std::collections::BTreeMap;

use berth_sched::job::{JobId, Outcome, State};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::view::{JobOutcome, JobState, Number, Pool};
use crate::Role::{Admin, User};
use crate::call;

#[derive(Debug, Serialize, Deserialize)]
pub struct ShowOverview;

call!(ShowOverview, "overview" -> Overview, by Admin | User(_));

/// Times are in Unix seconds.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Overview {
    pub now: Number,
    pub counts: Counts,
    pub totals: BTreeMap<String, Pool>,
    /// Nodes outside any rack come last, as a rack without a name.
    pub racks: Vec<RackSummary>,
    /// The first few of each, and the last few to finish.
    pub running: Vec<JobSummary>,
    pub waiting: Vec<JobSummary>,
    pub finished: Vec<JobSummary>,
    pub reservations: Vec<Window>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Counts {
    /// Jobs that hold resources, and those that do not yet. An array counts as its elements.
    pub running: u64,
    pub waiting: u64,
    pub nodes: u64,
    pub down: u64,
    pub drained: u64,
    /// Shares of SSD.
    pub quarantined: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = RackGlance)]
pub struct RackSummary {
    pub name: String,
    /// A letter for each node: `i`dle, `b`usy, in `f`oreign use, `d`rained, or `x` for down.
    pub nodes: String,
    /// For each type of resource, the fractions that are allocated, in foreign use, and unavailable.
    pub used: BTreeMap<String, Vec<Number>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = JobGlance)]
pub struct JobSummary {
    #[schema(value_type = u64)]
    pub id: JobId,
    /// Long texts are cut.
    pub name: String,
    pub user: u32,
    pub queue: String,
    #[schema(value_type = JobState)]
    pub state: State,
    #[schema(value_type = Option<JobOutcome>)]
    pub outcome: Option<Outcome>,
    pub reason: Option<String>,
    /// As a hostlist.
    pub nodes: String,
    /// When it started, or else when it may: its promised start or its begin time.
    pub start: Option<Number>,
    pub ended: Option<Number>,
    /// In seconds.
    pub time_limit: Option<Number>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Window {
    pub name: String,
    pub nodes: u64,
    pub start: Number,
    pub end: Option<Number>,
}
