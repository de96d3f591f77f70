//! Whether a replica is working: the tasks that run beside Raft, the reasons to stop for good, and shutting
//! down.

use berth_net::api::cluster::StepDown;
use tokio::time::sleep;

use crate::Replica;
use crate::replica::QUORUM_TIMEOUT;

/// Whether this server's Raft instance is running, and if not, why.
#[derive(Clone, Debug)]
pub(crate) enum Health {
    Healthy,
    /// Raft has stopped on this storage error, and will restart once the disk works again.
    DiskFailed(String),
    /// Raft has stopped for good, for this reason.
    Stopped(String),
}

impl Replica {
    /// Runs the tasks that accompany Raft until one of them returns a reason to stop, and then stops Raft for
    /// good. Several of the tasks never return.
    pub(crate) async fn supervise(self) {
        let why = tokio::select! {
            biased;
            why = self.stopped() => why,
            () = self.shared.panicked.notified() => "the ledger panicked on a log entry".into(),
            why = self.restart_after_disk_failures() => why,
            why = self.notice_removal() => why,
            why = self.notice_restore() => why,
            why = self.finish_membership_changes() => why,
            why = self.sweep_racks() => why,
            why = self.publish_status() => why,
            why = self.keep_verifying() => why,
        };
        self.health.send_replace(Health::Stopped(why));
        let _ = self.raft().shutdown().await;
        self.status_tx.send_replace(self.status());
    }

    /// Runs for ever, and sends each change of this server's status to its subscribers.
    async fn publish_status(&self) -> String {
        loop {
            let known = *self.status_tx.borrow();
            let changed = self.wait_for(|status| status != known).await;
            self.status_tx.send_replace(changed);
        }
    }

    /// Records a change of health, unless the replica has stopped for good.
    pub(crate) fn set_health(&self, new: Health) {
        self.health.send_modify(|health| {
            if !matches!(health, Health::Stopped(_)) {
                *health = new;
            }
        });
    }

    /// Runs for ever. It logs a warning when this server has been without a leader for longer than an
    /// election takes, and a note when it has one again.
    pub async fn report_isolation(self) {
        let mut misses = 0_u32;
        loop {
            sleep(QUORUM_TIMEOUT).await;
            if self.is_in_touch().await {
                if misses >= 2 {
                    tracing::info!("there is a leader again");
                }
                misses = 0;
            } else {
                misses = misses.saturating_add(1);
                if misses == 2 {
                    tracing::warn!("this server is in touch with no leader; see `berth status`");
                }
            }
        }
    }

    /// What keeps this server from acknowledging log entries, or `None` if it is healthy.
    pub fn trouble(&self) -> Option<String> {
        match &*self.health.borrow() {
            Health::Healthy => None,
            Health::DiskFailed(why) => {
                Some(format!("it cannot write to its disk, and waits until it can: {why}"))
            }
            Health::Stopped(why) => Some(why.clone()),
        }
    }

    /// Waits until Raft has stopped for good, and returns the reason.
    pub async fn stopped(&self) -> String {
        let _ = self.health.subscribe().wait_for(|health| matches!(health, Health::Stopped(_))).await;
        self.trouble().unwrap_or_default()
    }

    /// Stops Raft for good. A leader first transfers leadership, which spares the other servers an election
    /// timeout. The snapshot is checked last, while the ledger is still in memory to repair it from.
    pub async fn shut_down(&self) {
        if self.status().leads
            && let Err(error) = self.step_down(StepDown::From(self.id)).await
        {
            tracing::debug!(%error, "stopping without a successor");
        }
        self.set_health(Health::Stopped("it was shut down".into()));
        let _ = self.raft().shutdown().await;
        self.shared.verify_snapshot().await;
    }
}
