//! The only call that the Kubernetes bridge makes. The bridge repeats it for as long as it runs.

use std::time::Duration;

use berth_sched::job::JobId;
use berth_sched::ledger::{BridgeUpdate, JobUpdates};
use serde::{Deserialize, Serialize};

use crate::Role::Admin;
use crate::call;

/// Commits the bridge's changes to the ledger, and fetches the jobs that have changed there. For the active
/// bridge the call is also its heartbeat, and for a standby bridge it is an attempt to take over.
#[derive(Debug, Serialize, Deserialize)]
pub struct BridgeSync {
    pub update: BridgeUpdate,
    /// The log index of the last job updates that the bridge has received, or `None` if it has had none.
    pub since: Option<u64>,
    /// The waiting jobs for which the bridge wants to know why they wait.
    pub explain: Vec<JobId>,
}

impl BridgeSync {
    /// How long the leader may wait for a job to change before it replies.
    pub const POLL_TIMEOUT: Duration = Duration::from_millis(200);
    /// A standby may replace an active bridge that has been silent for this long.
    pub const LEASE: Duration = Duration::from_millis(1200);
}

/// The leader's reply to the active bridge.
#[derive(Debug, Serialize, Deserialize)]
pub struct BridgeSyncReply {
    /// The changes that the ledger refused: each one's position in the call's list of changes, and why.
    pub refused: Vec<(u32, String)>,
    pub job_updates: JobUpdates,
    /// Why each job in [`BridgeSync::explain`] waits. A job with no known reason is left out.
    pub reasons: Vec<(JobId, String)>,
}

// A reply of `None` means that the caller is not the active bridge, or has only just become it, and must
// fetch the ledger's jobs afresh.
call!(BridgeSync, "confer" -> Option<BridgeSyncReply>, by Admin);
