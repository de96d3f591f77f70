//! The one call for every write but a submission: changes to jobs, nodes, queues and reservations.

use std::time::Duration;

use berth_sched::graph::Inventory;
use berth_sched::job::{JobId, Uid};
use berth_sched::ledger::{JobAction, Selection};
use berth_sched::policy::QueueEdit;
use berth_sched::version::NewIn;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::time_spec::TimeSpec;
use crate::Role::{Admin, User};
use crate::call;

/// Any other write that a user makes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Control {
    pub id: Uuid,
    pub user: Uid,
    pub action: Action,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Action {
    Jobs(Selection, JobAction),
    Drain {
        nodes: Vec<String>,
        reason: String,
    },
    Undrain(Vec<String>),
    FreeQuarantined(JobId),
    Attach(Inventory),
    /// Paths and node names.
    Remove(Vec<String>),
    Configure(Vec<(String, String)>),
    EditQueue(String, QueueEdit),
    Reserve(Reserve),
    Unreserve(String),
    /// `amounts` is like `core=2,memory=4G`.
    AddForeign {
        key: String,
        node: String,
        is_static: bool,
        amounts: String,
    },
    RemoveForeign(String),
    /// Nothing runs on these nodes any more.
    DeclareDead(#[serde(with = "NewIn::<2>")] Vec<String>),
}

/// With neither a duration nor an end, it lasts until it is removed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Reserve {
    pub name: String,
    pub nodes: Vec<String>,
    pub start: TimeSpec,
    pub duration: Option<Duration>,
    pub end: Option<TimeSpec>,
    pub users: Vec<Uid>,
    pub reason: String,
}

call!(Control, "control" -> (), by Admin | User(_));
