//! Allocations without processes, for outside orchestrators.

use berth_sched::job::Uid;
pub use berth_sched::ledger::Released;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use super::jobs::Submission;
use super::view;
use crate::Role::{Admin, User};
use crate::call;

/// A retry with the same key gets the same allocation. Of the submission, only what bears on placement counts.
#[derive(Debug, Serialize, Deserialize)]
pub struct Match {
    pub user: Uid,
    pub key: String,
    pub mode: Mode,
    pub job: Submission,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Now, or not at all.
    #[default]
    Allocate,
    /// Now, or else in its turn.
    Reserve,
    /// It changes nothing.
    Test,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Matched {
    pub result: Verdict,
    /// Its record, if there is one.
    pub job: Option<view::Job>,
    /// Unless it has been granted: when and where it would be.
    pub forecast: Option<view::Forecast>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Allocated,
    /// It waits in the queue.
    Reserved,
    /// A test found room now.
    Fits,
    /// There is no room now, and nothing is held.
    Busy,
    /// The key's allocation has come and gone.
    Released,
}

call!(Match, "match" -> Matched, by Admin | User(_));

/// Frees some nodes of an allocation, or else all of it. What belongs to no node goes with the last.
#[derive(Debug, Serialize, Deserialize)]
pub struct Release {
    pub id: Uuid,
    pub user: Uid,
    pub key: String,
    pub nodes: Option<Vec<String>>,
}

call!(Release, "release" -> Released, by Admin | User(_));

#[derive(Debug, Serialize, Deserialize)]
pub struct ShowAllocation {
    pub user: Uid,
    pub key: String,
}

call!(ShowAllocation, "allocation" -> Option<view::Job>, by Admin | User(_));

/// One page of those that have not been released, in order of user and key. An empty page is the last.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListAllocations {
    pub after: Option<(Uid, String)>,
}

call!(ListAllocations, "allocations" -> Vec<view::Job>, by Admin | User(_));
