//! The commands that the Raft log stores, and the replies to them.
//!
//! These types are stored, so never remove or reorder a field or a variant, and mark each new one as
//! [`crate::version`] describes. The comment of the [`ledger`](super) module lists the steps for adding a
//! command.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    AccountChange, Amendment, BridgeUpdate, LeaseChange, MemberChange, NodeChange, Released, Reservation,
    Resize, TokenChange, VolumeChange,
};
use crate::agent::Report;
use crate::graph::{Inventory, ResourceUnits};
use crate::job::Dependencies;
use crate::job::dedup::HasSpec;
use crate::job::{Attempt, Conditions, Environment, JobId, JobRef, Signal, SignalTarget, Spec, Uid};
use crate::pods::ClaimGrant;
use crate::policy::RulesEdit;
use crate::request::TaskSlots;
use crate::time::Timestamp;
use crate::version::Since;
use crate::version::{ClusterVersionMarker, NewIn, Version};

/// One command in the log, with the time and the request that it belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// The time on the clock of the server that proposed the entry.
    pub at: Timestamp,
    /// Identifies the client's request, so that a retry gets the first reply instead of being applied again.
    /// With `None`, a repeated entry is applied again.
    pub request: Option<RequestKey>,
    pub command: Command,
    /// The name of the admin who gave the command, if it belongs in the log of admins' actions.
    #[serde(with = "Since::<2>")]
    pub admin: Option<String>,
}

impl Entry {
    /// Roughly how many bytes of this entry are a submitted job's text and environment. Zero for other
    /// commands.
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

/// Identifies a client's request across retries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestKey {
    pub user: Uid,
    /// The request id, which the client chooses.
    pub id: Uuid,
    /// A hash of the request, which distinguishes a retry from a different request that reuses the id.
    pub digest: [u8; 16],
}

/// A change to the ledger.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    /// Sets the cluster's resources. It is refused if the cluster already has an inventory.
    Install(Inventory),
    /// Adds a job or a job array.
    Submit {
        user: Uid,
        /// The spec as [`Admission::admit`](crate::allocator::Admission::admit) completed it.
        spec: Arc<Spec>,
        conditions: Conditions,
        environment: Arc<Environment>,
    },
    /// Starts jobs on the resources that the allocator chose. Each grant is accepted or refused as a whole,
    /// independently of the other grants.
    Grant(Vec<Grant>),
    /// Cancels, holds, releases, requeues, updates, signals or ends jobs on behalf of a user.
    Control {
        user: Uid,
        jobs: Selection,
        action: JobAction,
    },
    /// An agent's report on its node's attempts and teardowns.
    Report {
        node: String,
        report: Report,
    },
    /// Declares silent nodes lost, which ends the attempts on them.
    NodesLost(Vec<String>),
    /// Stops new jobs from starting on the nodes. Running jobs continue.
    Drain {
        nodes: Vec<String>,
        reason: String,
    },
    Undrain(Vec<String>),
    /// Frees a job's quarantined SSD shares, because the admin `user` confirms that nothing uses them any
    /// more.
    FreeQuarantined {
        user: Uid,
        job: JobId,
    },
    /// Forgets old request ids, and finished jobs that are old or exceed the count `keep_jobs`.
    Expire {
        requests_before: Timestamp,
        jobs_before: Timestamp,
        keep_jobs: u64,
    },
    /// Changes nothing. It marks a log index at which the servers compare their ledgers.
    Checkpoint,
    /// Adds the resources of this inventory that the cluster does not have yet.
    Attach(Inventory),
    /// Removes idle resources, given by path or by node name.
    Remove(Vec<String>),
    /// Stops running jobs, and reserves their resources for another job.
    Preempt(Preemption),
    /// Does whatever is due by the entry's time, such as releasing jobs whose begin time has come.
    Tick,
    /// Changes scheduler settings. Each pair is a key and a value, as written in the config file.
    Configure(Vec<(String, String)>),
    /// Creates, changes or removes a queue.
    EditQueue {
        name: String,
        edit: RulesEdit,
    },
    /// Creates an advance reservation.
    Reserve(Reservation<String>),
    /// Removes the advance reservation with this name.
    Unreserve(String),
    /// Records use of a node that berth did not place, replacing any record with the same `key`. `amounts` is
    /// text such as `core=2,memory=4G`.
    AddForeign {
        key: String,
        node: String,
        is_static: bool,
        amounts: String,
    },
    /// Removes the foreign use with this key, if there is any.
    RemoveForeign(String),
    Members(MemberChange),
    /// Reports the SSD directories that `node` found on its rack's storage after a restore from a backup.
    Sweep {
        node: String,
        found: Vec<Attempt>,
    },
    /// Frees the listed nodes of an allocation without processes, or the whole allocation if `nodes` is
    /// `None`.
    Release {
        user: Uid,
        key: String,
        nodes: Option<Vec<String>>,
    },
    /// Makes `new` the one Kubernetes bridge whose updates are accepted, if `old` is still the current
    /// bridge.
    ElectBridge {
        old: Option<Uuid>,
        new: Uuid,
    },
    /// Applies the Kubernetes bridge's changes to nodes and pods.
    BridgeUpdate(BridgeUpdate),
    Tokens(TokenChange),
    /// Raises the cluster's format version. A version that is not higher than the current one is ignored.
    Upgrade(#[serde(with = "ClusterVersionMarker")] Version),
    /// Like `Control`, but from an admin. The job's user cannot undo an admin's hold or update.
    AdminControl {
        #[serde(with = "NewIn::<2>")]
        user: Uid,
        jobs: Selection,
        action: JobAction,
    },
    Nodes(#[serde(with = "NewIn::<2>")] NodeChange),
    Leases(#[serde(with = "NewIn::<2>")] LeaseChange),
    /// Cancels these jobs, because their clients have sent no heartbeat for the whole grace period.
    ClientsLost(#[serde(with = "NewIn::<2>")] Vec<JobId>),
    Accounts(#[serde(with = "NewIn::<2>")] AccountChange),
    /// Drops the accounting records up to this number, because a majority of the servers has archived them.
    Archived(#[serde(with = "NewIn::<2>")] u64),
    /// Drops a user's notices with these numbers, because they have been mailed.
    Mailed(#[serde(with = "NewIn::<2>")] Uid, Vec<u64>),
    /// Gives running jobs nodes that they lack. Each amendment is accepted or refused independently of the others.
    Amend(#[serde(with = "NewIn::<2>")] Vec<Amendment>),
    Volumes(#[serde(with = "NewIn::<2>")] VolumeChange),
}

/// What a [`Command::Control`] does to each selected job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobAction {
    Cancel,
    Hold,
    /// Lifts a hold.
    Release,
    /// Stops the current attempt, and puts the job back in the queue.
    Requeue,
    Update(Update),
    Signal(Signal, SignalTarget),
    /// Ends a job that its client drives, with this exit code.
    End(i32),
    /// Changes the number of a running job's nodes.
    Resize(#[serde(with = "NewIn::<2>")] Resize),
}

/// Changes to a job's spec. A field that is `None` leaves that part of the spec unchanged.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Update {
    /// The new time limit. `Some(None)` removes the limit.
    pub limit: Option<Option<Duration>>,
    pub urgency: Option<u8>,
    pub queue: Option<String>,
    #[serde(with = "Since::<2>")]
    pub name: Option<String>,
    /// The new comment. Empty text removes it, as it does the account and the QOS.
    #[serde(with = "Since::<2>")]
    pub comment: Option<String>,
    #[serde(with = "Since::<2>")]
    pub account: Option<String>,
    #[serde(with = "Since::<2>")]
    pub qos: Option<String>,
    /// The most elements of an array that may run at once. Zero removes the limit.
    #[serde(with = "Since::<2>")]
    pub throttle: Option<u32>,
    /// The dependencies that replace those of a job that has not started.
    #[serde(with = "Since::<2>")]
    pub dependencies: Option<Dependencies>,
    /// The new begin time of a job that has not started.
    #[serde(with = "Since::<2>")]
    pub begin: Option<Timestamp>,
}

/// A grant, and the attempts that must stop to make room for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Preemption {
    pub(crate) grant: Grant,
    pub(crate) victims: Vec<Attempt>,
}

/// The allocator's decision to start an attempt on specific resources.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub attempt: Attempt,
    pub resources: Vec<ResourceUnits>,
    /// The slots for tasks on each node. For a job of pods, there is one entry for each pod, in order.
    pub(crate) task_slots: Vec<TaskSlots>,
    /// For a job of pods, the devices and volumes for its claims, in the order of the claims' UIDs.
    #[serde(with = "Since::<2>")]
    pub(crate) claims: Vec<ClaimGrant>,
}

/// The jobs that a [`Command::Control`] applies to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Selection {
    /// All active jobs of the user who sent the command.
    All,
    These(Vec<JobRef>),
}

/// The result of a command that succeeded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Submitted(JobId),
    /// The reply to `Grant`, `Amend` and `Preempt`. It lists the grants that were refused, each with the reason.
    Granted {
        refused: Vec<(Attempt, String)>,
    },
    /// The id of a new server or API token.
    Numbered(u64),
    Released(Released),
    /// The reply to a bridge update. It lists the position of each refused change, with the reason.
    BridgeUpdated {
        refused: Vec<(u32, String)>,
    },
}

/// Why the ledger refused a command. A refused command changes nothing.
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

/// What the proposer of a command gets back.
pub type Response = Result<Reply, Refusal>;
