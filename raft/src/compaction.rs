//! Decides when to take a snapshot, and when to purge the log.
//!
//! openraft does both by counting log entries, but one entry may have a thousand commands or megabytes of
//! scripts. The tasks here also count commands and bytes.

use berth_sched::ledger::Entry;
use tokio::time::sleep;

use crate::Replica;

/// How many bytes of users' submissions the log may gather after the snapshot before a new snapshot is due.
/// The part of the log that is kept for slow followers is purged at the same interval.
const LOG_BYTES: u64 = 64 << 20;

/// What each job record counts for in the size of the ledger, beside its submission.
const JOB_BYTES: u64 = 1 << 10;

/// The counts from which a snapshot or a purge becomes due.
#[derive(Default)]
pub(crate) struct SnapshotTrigger {
    /// What has been applied since this process started.
    applied: Volume,
    /// The value of `applied` when the last snapshot was started.
    at_snapshot: Volume,
    /// How many job records the ledger has, which is what a snapshot would have to write.
    jobs: u64,
    /// How many bytes of users' submissions the ledger's unfinished jobs have.
    backlog_bytes: u64,
}

/// An amount of log.
#[derive(Clone, Copy, Default)]
struct Volume {
    commands: u64,
    /// The bytes of the specs and environments that users have submitted.
    bytes: u64,
}

impl SnapshotTrigger {
    /// Counts the commands of one log entry. `jobs` and `backlog_bytes` are the ledger's after that entry.
    pub(crate) fn count(&mut self, entries: &[Entry], jobs: u64, backlog_bytes: u64) {
        self.applied.commands += entries.len() as u64;
        self.applied.bytes += entries.iter().map(Entry::submitted_bytes).sum::<u64>();
        self.jobs = jobs;
        self.backlog_bytes = backlog_bytes;
    }

    pub(crate) fn note_snapshot(&mut self) {
        self.at_snapshot = self.applied;
    }

    /// A snapshot is due after `min_commands` commands or [`LOG_BYTES`]. A larger ledger waits until twice
    /// its own size has been applied, so that the cost of snapshots for each command stays the same.
    fn is_snapshot_due(&self, min_commands: u64) -> bool {
        let new_commands = self.applied.commands - self.at_snapshot.commands;
        let new_bytes = self.applied.bytes - self.at_snapshot.bytes;
        let ledger_bytes = self.backlog_bytes + self.jobs * JOB_BYTES;
        new_commands >= min_commands.max(2 * self.jobs) || new_bytes >= LOG_BYTES.max(2 * ledger_bytes)
    }
}

impl Replica {
    /// Runs for ever, and asks for a snapshot whenever one is due. This bounds how much log a restart must
    /// replay.
    pub(crate) async fn trigger_snapshots(&self, min_commands: u64) {
        let mut trigger = self.shared.snapshot_trigger.subscribe();
        loop {
            let _ = trigger.wait_for(|trigger| trigger.is_snapshot_due(min_commands)).await;
            let _ = self.raft().trigger().snapshot().await;
            sleep(self.lease).await;
        }
    }

    /// Runs for ever, and purges the entries that have been followed by `commands` commands or [`LOG_BYTES`].
    /// This bounds how much log is kept for slow followers. openraft purges no entry that the snapshot lacks.
    pub(crate) async fn trigger_purges(&self, commands: u64) {
        let mut trigger = self.shared.snapshot_trigger.subscribe();
        loop {
            let index = self.last_applied();
            let start = trigger.borrow().applied;
            let is_due = |trigger: &SnapshotTrigger| {
                trigger.applied.commands >= start.commands.saturating_add(commands)
                    || trigger.applied.bytes >= start.bytes + LOG_BYTES
            };
            let _ = trigger.wait_for(is_due).await;
            let _ = self.raft().trigger().purge_log(index).await;
        }
    }
}
