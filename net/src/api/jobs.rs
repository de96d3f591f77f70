//! The calls that submit jobs, list them, and ask why one waits.

use std::time::Duration;

use berth_sched::formats::write::Format;
use berth_sched::job::{
    Dependencies, Environment, Inherited, JobId, JobKind, JobRef, Output, PlacementRules, State,
    TimeLimitSignal, Uid,
};
use berth_sched::ledger::Listing;
use berth_sched::request::{Flags, Request, Task};
use berth_sched::version::{NewIn, ShownSince, Since};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::time_spec::TimeSpec;
use super::view;
use crate::Role::{Admin, User};
use crate::call;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submit {
    pub id: Uuid,
    pub user: Uid,
    pub job: Submission,
    /// Apart from the job, because a retry from another shell has a slightly different one.
    pub environment: Environment,
    /// Apart from that, because a cluster that cannot store it yet does without.
    #[serde(with = "ShownSince::<2>")]
    pub inherited: Inherited,
}

/// Its queue fills in what it leaves open.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Submission {
    pub name: String,
    pub resources: Resources,
    pub tasks: Vec<Task>,
    pub limit: Option<Duration>,
    pub warning: Option<TimeLimitSignal>,
    pub urgency: Option<u8>,
    pub requeue: bool,
    pub cwd: String,
    pub output: Output,
    pub error: Option<String>,
    pub append: bool,
    pub kind: JobKind,
    #[serde(with = "serde_bytes")]
    pub script: Vec<u8>,
    pub speaks_slurm: bool,
    pub has_input: bool,
    pub queue: Option<String>,
    pub placement_rules: PlacementRules,
    pub hold: bool,
    pub dependencies: Dependencies,
    pub begin: Option<TimeSpec>,
    pub array: Option<String>,
    /// Keeps it to a reservation's nodes, from that one's start.
    pub reservation: Option<String>,
    #[serde(with = "Since::<2>")]
    pub comment: Option<String>,
    /// Whether its client will send [`KeepAlive`].
    #[serde(with = "ShownSince::<2>")]
    pub needs_client: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Resources {
    /// These become a request on the server, which knows the graph.
    Flags(Flags),
    Request(Request),
}

impl Default for Resources {
    fn default() -> Self {
        Self::Flags(Flags::default())
    }
}

call!(Submit, "submit" -> JobId, by Admin | User(_));

/// The client that leads a job is still there. The reply is how soon to say so again.
#[derive(Debug, Serialize, Deserialize)]
pub struct KeepAlive(#[serde(with = "NewIn::<2>")] pub JobId);

call!(KeepAlive, "keep-alive" -> Duration, by Admin | User(_));

/// What would become of a job. It changes nothing.
#[derive(Debug, Serialize, Deserialize)]
pub struct DryRun {
    pub user: Uid,
    pub job: Submission,
}

call!(DryRun, "dry-run" -> view::Forecast, by Admin | User(_));

#[derive(Debug, Serialize, Deserialize)]
pub struct Why(pub JobRef);

call!(Why, "why" -> view::Forecast, by Admin | User(_));

/// One page of jobs. An element that stands for others has its `array`.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListJobs(pub Listing);

#[derive(Debug, Serialize, Deserialize)]
pub struct JobPage {
    pub jobs: Vec<view::Job>,
    /// The `after` of the next page, unless this is the last. A page before that may be empty.
    pub next: Option<JobId>,
}

call!(ListJobs, "jobs" -> JobPage, by Admin | User(_));

#[derive(Debug, Serialize, Deserialize)]
pub struct ShowJob {
    pub id: JobRef,
    /// If set, the server waits a while for the job to reach this state before it answers.
    pub awaiting: Option<State>,
}

call!(ShowJob, "job" -> view::JobDetail, by Admin | User(_));

/// What a job was last granted, in one of Fluxion's formats.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShowGrant(pub JobRef, pub Format);

call!(ShowGrant, "grant" -> String, by Admin | User(_));
