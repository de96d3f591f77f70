//! The one call that the Kubernetes bridge makes, again and again.

use std::time::Duration;

use berth_sched::job::JobId;
use berth_sched::ledger::{BridgeUpdate, JobUpdates};
use serde::{Deserialize, Serialize};

use crate::Role::Admin;
use crate::call;

/// Commits any changes, and brings back news. It is also the bridge's heartbeat, and a standby's bid to take over.
#[derive(Debug, Serialize, Deserialize)]
pub struct BridgeSync {
    pub dispatch: BridgeUpdate,
    /// The index of the last news.
    pub since: Option<u64>,
    /// Waiting jobs whose reasons are wanted.
    pub explain: Vec<JobId>,
}

impl BridgeSync {
    /// How long the leader may wait for news.
    pub const HOLD: Duration = Duration::from_millis(200);
    /// A bridge that has been silent for this long can be replaced.
    pub const LEASE: Duration = Duration::from_millis(1200);
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BridgeSyncReply {
    /// The changes that were refused, by position.
    pub refused: Vec<(u32, String)>,
    pub job_updates: JobUpdates,
    pub reasons: Vec<(JobId, String)>,
}

// No briefing means that another bridge is active, and that nothing was changed.
call!(BridgeSync, "confer" -> Option<BridgeSyncReply>, by Admin);
