//! What the log holds. These types are stored: add enum variants at the end, and change no field.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::agent::Report;
use crate::graph::{Hold, Inventory};
use crate::job::{Attempt, Environment, JobId, Spec, Uid};
use crate::matcher::Seat;
use crate::time::Timestamp;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// The proposer's clock.
    pub at: Timestamp,
    /// Set if a retry must get the first answer.
    pub request: Option<RequestKey>,
    pub command: Command,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestKey {
    pub user: Uid,
    pub id: Uuid,
    /// Tells a retry from another request that reuses the id.
    pub digest: [u8; 16],
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    /// Describes the machine, once.
    Install(Inventory),
    Submit {
        user: Uid,
        spec: Arc<Spec>,
        environment: Arc<Environment>,
    },
    /// Each grant is taken or refused whole.
    Grant(Vec<Grant>),
    Cancel {
        user: Uid,
        jobs: Selection,
    },
    Report {
        node: String,
        report: Report,
    },
    NodesLost(Vec<String>),
    Drain {
        nodes: Vec<String>,
        reason: String,
    },
    Undrain(Vec<String>),
    /// An admin vouches that nothing uses a job's quarantined shares any more.
    FreeQuarantined {
        user: Uid,
        job: JobId,
    },
    /// Forgets old request ids, and finished jobs that are old or beyond a count.
    Expire {
        requests_before: Timestamp,
        jobs_before: Timestamp,
        keep_jobs: u64,
    },
    /// Changes nothing. It names a point at which replicas compare their states.
    Checkpoint,
    /// Adds whatever this has that the machine lacks.
    Attach(Inventory),
    /// Removes idle resources, by path or node name.
    Remove(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub attempt: Attempt,
    pub holds: Vec<Hold>,
    pub(crate) seats: Vec<Seat>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Selection {
    /// The user's own active jobs.
    All,
    These(Vec<JobId>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Submitted(JobId),
    /// The grants that were refused, each with the reason.
    Granted {
        refused: Vec<(Attempt, String)>,
    },
}

/// Why a command changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("the cluster has no inventory yet; set `resources` in the servers' config")]
    NoInventory,
    #[error("there is no job {0}; `berth jobs -a` lists them")]
    UnknownJob(JobId),
    #[error("there is no node `{0}`; `berth node list` lists them")]
    UnknownNode(String),
    #[error("request id {0} was already used for a different request; use a new one")]
    RequestReused(Uuid),
    #[error("job {0} has no quarantined SSD share; `berth quarantine list` lists them")]
    NotQuarantined(JobId),
    #[error("the queue is full, with {0} active jobs; slow down and submit again later")]
    QueueFull(u64),
    #[error("{0}")]
    Invalid(String),
}

pub type Response = Result<Reply, Refusal>;
