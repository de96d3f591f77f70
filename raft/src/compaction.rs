//! Bounds the log by its commands.

use tokio::time::sleep;

use crate::Replica;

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
            let (index, enough) = (self.last_applied(), tally.borrow().commands.saturating_add(commands));
            let _ = tally.wait_for(|tally| tally.commands >= enough).await;
            let _ = self.raft().trigger().purge_log(index).await;
        }
    }
}
