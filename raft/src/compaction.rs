//! Bounds the log by its commands and its bytes.

use tokio::time::sleep;

use crate::Replica;
use crate::state_machine::LOG_BYTES;

impl Replica {
    /// openraft counts entries towards a snapshot, but one may hold many commands.
    pub(crate) async fn bound_replay(&self, least: u64) {
        let mut tally = self.shared.tally.subscribe();
        loop {
            let _ = tally.wait_for(|tally| tally.is_snapshot_due(least)).await;
            let _ = self.raft().trigger().snapshot().await;
            sleep(self.lease).await;
        }
    }

    /// It counts entries too in what it keeps for a slow follower. It purges nothing that the snapshot lacks.
    pub(crate) async fn bound_tail(&self, commands: u64) {
        let mut tally = self.shared.tally.subscribe();
        loop {
            let index = self.last_applied();
            let enough = tally.borrow().commands.saturating_add(commands);
            let enough_bytes = tally.borrow().bytes + LOG_BYTES;
            let _ = tally.wait_for(|tally| tally.commands >= enough || tally.bytes >= enough_bytes).await;
            let _ = self.raft().trigger().purge_log(index).await;
        }
    }
}
