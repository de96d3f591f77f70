//! Repairs by a server that is running, and so has its ledger.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use crate::log::Log;
use crate::state_machine::Shared;
use crate::{Replica, SnapshotMeta, Vote};

const VERIFY_PERIOD: Duration = Duration::from_secs(3600);

impl Shared {
    /// Reads the snapshot through, and writes it again from the ledger if that fails.
    pub(crate) async fn verify_snapshot(self: &Arc<Self>) {
        let shared = self.clone();
        let verify = move || {
            let Err(damage) = shared.shelf.verify() else { return Ok(()) };
            tracing::warn!(%damage, "the snapshot is damaged");
            shared.shelf.disk.set_snapshot_aside();
            shared.save_snapshot()?;
            tracing::warn!("repaired the snapshot from memory");
            Ok(())
        };
        if let Err(error) = self.shelf.disk.offload(verify).await {
            tracing::error!(%error, "cannot repair the snapshot");
        }
    }

    /// The ledger must have every entry that this server has confirmed.
    pub(crate) async fn replace_log(self: &Arc<Self>, vote: Option<Vote>) -> io::Result<()> {
        let shared = self.clone();
        let replace = move || {
            let meta = shared.save_snapshot()?;
            Log::replace(&*shared.shelf.disk, vote, meta.last_log_id)
        };
        self.shelf.disk.offload(replace).await?;
        tracing::warn!("repaired the log from memory");
        Ok(())
    }

    fn save_snapshot(&self) -> io::Result<SnapshotMeta> {
        let (meta, contents) = self.copy();
        Ok(self.shelf.save(meta, contents)?.meta)
    }
}

impl Replica {
    /// Damage that is found only at the next start needs a peer, and there may be none.
    pub(crate) async fn keep_verifying(&self) -> String {
        loop {
            tokio::time::sleep(VERIFY_PERIOD).await;
            self.shared.verify_snapshot().await;
        }
    }
}
