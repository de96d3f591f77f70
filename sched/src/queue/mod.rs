//! Whose turn it is: the order of the queue, and one scheduling pass over it.
//!
//! The queue manager keeps a [`Queue`] and hands a [`Round`] to the [`Allocator`], which plans it
//! by sending [`Script`]s to each [`Rack`].

mod order;
mod pass;
mod plan;
mod rack;
mod remote;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::order::Queue;
pub use self::plan::{Allocator, Plan};
pub use self::rack::{Answers, Rack, Script};
use crate::job::{Attempt, JobId};
use crate::ledger::Grant;
use crate::matcher;
use crate::request::Request;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    /// Nothing passes a job that is waiting for room.
    Fcfs,
    /// A later job may start if the first waiting job can still start as early, on any resources.
    #[default]
    Easy,
}

/// A pending job, as far as scheduling cares.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidate {
    pub attempt: Attempt,
    pub(crate) request: Arc<Request>,
    pub(crate) limit: Option<Duration>,
}

/// The input of one pass.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Round {
    pub policy: Policy,
    pub matching: matcher::Policy,
    pub jobs: Vec<Candidate>,
}

/// The output of one pass.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdicts {
    pub grants: Vec<Grant>,
    pub waits: Vec<(JobId, Wait)>,
}

/// Why a job did not start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wait {
    Resources,
    /// It would not fit even with every job gone, so it holds nobody up.
    Unavailable,
    Behind(JobId),
    WouldDelay(JobId),
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Resources => write!(f, "waiting for resources"),
            Self::Unavailable => write!(f, "needs resources that are down, drained or quarantined"),
            Self::Behind(job) => write!(f, "waiting behind job {job}"),
            Self::WouldDelay(job) => write!(f, "would delay job {job}"),
        }
    }
}
