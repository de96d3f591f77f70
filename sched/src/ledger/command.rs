//! What the log holds. These types are stored, so whatever is new in them needs a marker from [`crate::version`].

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{BridgeUpdate, LeaseChange, MemberChange, NodeChange, Released, Reservation, TokenChange};
use crate::agent::Report;
use crate::graph::{Inventory, ResourceUnits};
use crate::job::dedup::HasSpec;
use crate::job::{Attempt, Conditions, Environment, JobId, JobRef, Signal, SignalTarget, Spec, Uid};
use crate::policy::QueueEdit;
use crate::request::TaskSlots;
use crate::time::Timestamp;
use crate::version::{InItself, NewIn, Version};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// The proposer's clock.
    pub at: Timestamp,
    /// Set if a retry must get the first answer.
    pub request: Option<RequestKey>,
    pub command: Command,
}

impl Entry {
    /// What a user's text makes of its size.
    pub fn submitted_bytes(&self) -> u64 {
        let Command::Submit { spec, environment, .. } = &self.command else { return 0 };
        (spec.text_bytes() + environment.bytes()) as u64
    }
}

impl HasSpec for Entry {
    fn has_spec(&self) -> bool {
        matches!(self.command, Command::Submit { .. })
    }

    fn spec_and_environment(&mut self) -> Option<(&mut Arc<Spec>, &mut Arc<Environment>)> {
        let Command::Submit { spec, environment, .. } = &mut self.command else { return None };
        Some((spec, environment))
    }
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
        /// As [`Admission::admit`](crate::allocator::Admission::admit) completed it.
        spec: Arc<Spec>,
        conditions: Conditions,
        environment: Arc<Environment>,
    },
    /// Each grant is taken or refused whole.
    Grant(Vec<Grant>),
    Control {
        user: Uid,
        jobs: Selection,
        verb: JobAction,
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
    Preempt(Preemption),
    /// Lets whatever is due by the entry's time happen.
    Tick,
    /// Keys and values, as in a config.
    Configure(Vec<(String, String)>),
    EditQueue {
        name: String,
        edit: QueueEdit,
    },
    Reserve(Reservation<String>),
    Unreserve(String),
    /// `amounts` is like `core=2,memory=4G`.
    AddForeign {
        key: String,
        node: String,
        is_static: bool,
        amounts: String,
    },
    RemoveForeign(String),
    Members(MemberChange),
    /// The directories that a node found on its rack's storage after a restore.
    Sweep {
        node: String,
        found: Vec<Attempt>,
    },
    /// Frees some nodes of an allocation without processes, or all of it.
    Release {
        user: Uid,
        key: String,
        nodes: Option<Vec<String>>,
    },
    /// Lets another Kubernetes bridge speak.
    ElectBridge {
        old: Option<Uuid>,
        new: Uuid,
    },
    Dispatch(BridgeUpdate),
    Tokens(TokenChange),
    /// Raises the cluster's format version, which never falls.
    Upgrade(#[serde(with = "InItself")] Version),
    /// As `Control`, but from an admin, whose decisions the job's user cannot undo.
    AdminControl {
        #[serde(with = "NewIn::<2>")]
        user: Uid,
        jobs: Selection,
        verb: JobAction,
    },
    Nodes(#[serde(with = "NewIn::<2>")] NodeChange),
    Leases(#[serde(with = "NewIn::<2>")] LeaseChange),
    /// The clients that lead these jobs have been silent for the whole grace.
    ClientsLost(#[serde(with = "NewIn::<2>")] Vec<JobId>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobAction {
    Cancel,
    Hold,
    Release,
    Requeue,
    Update(Update),
    Signal(Signal, SignalTarget),
    /// The client that leads a job is done with it, with this exit code.
    End(i32),
}

/// What is `None` stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Update {
    pub limit: Option<Option<Duration>>,
    pub urgency: Option<u8>,
    pub queue: Option<String>,
}

/// A grant, and the attempts that must stop to make room for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Preemption {
    pub(crate) grant: Grant,
    pub(crate) victims: Vec<Attempt>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub attempt: Attempt,
    pub resources: Vec<ResourceUnits>,
    pub(crate) task_slots: Vec<TaskSlots>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Selection {
    /// The user's own active jobs.
    All,
    These(Vec<JobRef>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Submitted(JobId),
    /// The grants that were refused, each with the reason.
    Granted {
        refused: Vec<(Attempt, String)>,
    },
    /// The id for a new server or token.
    Numbered(u64),
    Released(Released),
    /// The changes that were refused, by position, each with the reason.
    Dispatched {
        refused: Vec<(u32, String)>,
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
    #[error("job {0} has no array element {1}")]
    UnknownElement(JobId, u32),
}

impl From<String> for Refusal {
    fn from(why: String) -> Self {
        Self::Invalid(why)
    }
}

pub type Response = Result<Reply, Refusal>;
