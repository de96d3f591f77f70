//! Repairs by a server that is running, and so still has its ledger in memory.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use crate::log::Log;
use crate::state_machine::Shared;
use crate::{Replica, SnapshotMeta, Vote};

/// How often a running server checks its snapshot file.
const VERIFY_PERIOD: Duration = Duration::from_secs(3600);

impl Shared {
    /// Checks the snapshot file, and writes a new one from the ledger if it is damaged. A failure is only
    /// logged.
    pub(crate) async fn verify_snapshot(self: &Arc<Self>) {
        let shared = self.clone();
        let verify = move || {
            let Err(damage) = shared.snapshots.verify() else { return Ok(()) };
            tracing::warn!(%damage, "the snapshot is damaged");
            shared.snapshots.disk.set_snapshot_aside();
            shared.save_snapshot()?;
            tracing::warn!("repaired the snapshot from memory");
            Ok(())
        };
        if let Err(error) = self.snapshots.disk.offload(verify).await {
            tracing::error!(%error, "cannot repair the snapshot");
        }
    }

    /// Replaces a damaged log by a new snapshot and an empty log with this vote. The ledger must have applied
    /// every entry that this server has confirmed.
    pub(crate) async fn replace_log(self: &Arc<Self>, vote: Option<Vote>) -> io::Result<()> {
        let shared = self.clone();
        let replace = move || {
            let meta = shared.save_snapshot()?;
            Log::replace(&*shared.snapshots.disk, vote, meta.last_log_id)
        };
        self.snapshots.disk.offload(replace).await?;
        tracing::warn!("repaired the log from memory");
        Ok(())
    }

    fn save_snapshot(&self) -> io::Result<SnapshotMeta> {
        let (meta, contents) = self.copy();
        Ok(self.snapshots.save(meta, contents)?.meta)
    }
}

impl Replica {
    /// Runs for ever, and checks the snapshot once an hour. Damage found while the server runs can be
    /// repaired from memory, whereas damage found at the next start needs a peer, and there may be none.
    pub(crate) async fn keep_verifying(&self) -> String {
        loop {
            tokio::time::sleep(VERIFY_PERIOD).await;
            self.shared.verify_snapshot().await;
        }
    }
}
