//! Starts Raft again after its disk has failed, repairing the log or the snapshot first if they are damaged.

use std::io;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::errors::Fatal;
use tokio::time::sleep;

use crate::disk::is_damage;
use crate::health::Health;
use crate::log::Log;
use crate::repair::Repair;
use crate::{Replica, Types, Vote};

/// The pause between tries to restart on a disk that has failed.
const RETRY_PAUSE: Duration = Duration::from_millis(500);

impl Replica {
    /// Restarts Raft after each storage error, as soon as the disk works again. openraft stops for good at
    /// its first such error, and so acknowledges nothing more; only a new instance can go on. This returns
    /// only if Raft stops for another reason, and gives that reason.
    pub(crate) async fn restart_after_disk_failures(&self) -> String {
        loop {
            let mut why = match self.failure().await {
                Fatal::StorageError(error) => error.to_string(),
                other => return other.to_string(),
            };
            tracing::error!("the disk has failed, and this server acknowledges nothing for now: {why}");
            let _ = self.raft().shutdown().await;
            let head = Log::head(&self.disk()).ok();
            let raft = loop {
                self.set_health(Health::DiskFailed(why));
                sleep(RETRY_PAUSE).await;
                match self.starter.restart().await {
                    Ok(raft) => break raft,
                    Err(damage) if is_damage(&damage) => match self.repair(head).await {
                        Ok(()) => why = damage.to_string(),
                        Err(failure) => why = format!("{damage}; its repair has failed so far ({failure})"),
                    },
                    Err(error) => why = error.to_string(),
                }
            };
            self.running.send_replace(raft);
            self.set_health(Health::Healthy);
            tracing::info!("the disk works again");
        }
    }

    /// Repairs the snapshot and the log: from memory if the ledger has every entry that this server may have
    /// confirmed, and otherwise from a peer. `head` has the log's vote and its end as they were when Raft
    /// stopped, if they could be read.
    async fn repair(&self, head: Option<(Option<Vote>, u64)>) -> io::Result<()> {
        self.shared.verify_snapshot().await;
        let disk = self.disk();
        let is_log_damaged = match self.disk().offload(move || Log::open(disk, u64::MAX)).await {
            Ok(_) => false,
            Err(error) if is_damage(&error) => true,
            Err(error) => return Err(error),
        };
        let repair = Repair {
            id: self.id,
            snapshots: self.shared.snapshots.clone(),
            peers: self.peers.clone(),
            servers: self.addresses(),
        };
        if !is_log_damaged {
            // After a repair from a peer, the snapshot is ahead of the ledger in memory. If it is damaged
            // before Raft has read it, only a peer can replace it.
            let snapshots = self.shared.snapshots.clone();
            return match self.disk().offload(move || snapshots.verify()).await {
                Err(error) if is_damage(&error) => repair.try_peers().await,
                verified => verified,
            };
        }
        // A lone server acknowledges an entry only once it has applied it, so its ledger has all that
        // matters.
        let has_all = |end| end <= self.last_applied() + 1 || !repair.has_peers();
        match head {
            Some((vote, end)) if has_all(end) => self.shared.replace_log(vote).await,
            _ => repair.try_peers().await,
        }
    }

    /// Waits until Raft has stopped, and returns its error.
    async fn failure(&self) -> Fatal<Types> {
        let mut metrics = self.raft().metrics();
        while metrics.borrow_watched().running_state.is_ok() && metrics.changed().await.is_ok() {}
        // If Raft's task has panicked, the channel closes without an error in the metrics.
        metrics.borrow_watched().running_state.clone().err().unwrap_or(Fatal::Panicked)
    }
}
