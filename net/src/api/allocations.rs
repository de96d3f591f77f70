//! The calls for allocations without processes. An outside orchestrator asks for resources under a key of its
//! choice, runs its own work on them, and releases them by that key.

use berth_sched::job::Uid;
pub use berth_sched::ledger::Released;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use super::jobs::Submission;
use super::view;
use crate::Role::{Admin, User};
use crate::call;

/// Asks for an allocation. A retry with the same user and key gets the same allocation.
#[derive(Debug, Serialize, Deserialize)]
pub struct Match {
    pub user: Uid,
    pub key: String,
    pub mode: Mode,
    /// What to allocate. Its name, comment and the fields that bear on scheduling are used; its tasks, script
    /// and output are ignored.
    pub job: Submission,
}

/// What to do with a request for an allocation. `allocate` grants it now or not at all, `reserve` grants it
/// now or else queues it, and `test` only tells whether it would fit now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Grant the resources now, or not at all.
    #[default]
    Allocate,
    /// Grant the resources now, or else queue the request.
    Reserve,
    /// Only tell whether the request would fit now. Nothing changes.
    Test,
}

/// The answer to a request for an allocation.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Matched {
    pub result: Verdict,
    /// The allocation, as a job. It is null if the request was answered without making one.
    pub job: Option<view::Job>,
    /// When and where the allocation would be granted. It is null once the allocation has been granted.
    pub forecast: Option<view::Forecast>,
}

/// What became of a request for an allocation: it was `allocated`; it is `reserved`, and waits in the queue;
/// a test found that it `fits` now; the cluster is too `busy` to grant it now; or the allocation with this
/// key has already been `released`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// The resources have been granted.
    Allocated,
    /// The request waits in the queue.
    Reserved,
    /// A test found room for the request now.
    Fits,
    /// There is no room now, and the request has not been queued.
    Busy,
    /// The allocation with this key was granted earlier, and has ended.
    Released,
}

call!(Match, "match" -> Matched, by Admin | User(_));

/// Frees some nodes of an allocation, or all of it. Resources that belong to no node are freed with the last
/// node.
#[derive(Debug, Serialize, Deserialize)]
pub struct Release {
    /// The request id, by which the ledger recognizes a retry.
    pub id: Uuid,
    pub user: Uid,
    pub key: String,
    /// The names of the nodes to free, or `None` for the whole allocation.
    pub nodes: Option<Vec<String>>,
}

call!(Release, "release" -> Released, by Admin | User(_));

/// Looks up a user's allocation by its key. The reply is `None` if there is no such allocation.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShowAllocation {
    pub user: Uid,
    pub key: String,
}

call!(ShowAllocation, "allocation" -> Option<view::Job>, by Admin | User(_));

/// Lists one page of the allocations that have not been released, in order of user and key. An empty page is
/// the last.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListAllocations {
    /// The user and key of the previous page's last allocation, or `None` for the first page.
    pub after: Option<(Uid, String)>,
}

call!(ListAllocations, "allocations" -> Vec<view::Job>, by Admin | User(_));
