//! What runs beside Raft: starting it again after its disk has failed, and knowing when to stop for good.

use std::io;
use std::time::Duration;

use berth_net::api::cluster::StepDown;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::Fatal;
use tokio::time::sleep;

use crate::disk::is_damage;
use crate::log::Log;
use crate::repair::Repair;
use crate::replica::QUORUM_TIMEOUT;
use crate::{Replica, Types, Vote};

const RETRY_DISK: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub(crate) enum Health {
    Sound,
    DiskFailed(String),
    Stopped(String),
}

impl Replica {
    pub(crate) async fn keep_up(self) {
        let why = tokio::select! {
            biased;
            why = self.stopped() => why,
            () = self.shared.panicked.notified() => "the ledger panicked on a log entry".into(),
            why = self.outlast_disk_failures() => why,
            why = self.notice_removal() => why,
            why = self.notice_restore() => why,
            why = self.finish_changes() => why,
            why = self.sweep_racks() => why,
            why = self.announce_standing() => why,
            why = self.keep_verifying() => why,
        };
        self.health.send_replace(Health::Stopped(why));
        let _ = self.raft().shutdown().await;
        self.standings.send_replace(self.status());
    }

    async fn announce_standing(&self) -> String {
        loop {
            let known = *self.standings.borrow();
            self.standings.send_replace(self.wait_for(|now| now != known).await);
        }
    }

    /// Raft stops at the first storage error, and so acknowledges nothing more. Only a new one can go on.
    async fn outlast_disk_failures(&self) -> String {
        loop {
            let mut why = match self.failure().await {
                Fatal::StorageError(error) => error.to_string(),
                other => return other.to_string(),
            };
            tracing::error!("the disk has failed, and this server acknowledges nothing for now: {why}");
            let _ = self.raft().shutdown().await;
            let head = Log::head(&self.disk()).ok();
            let raft = loop {
                self.report(Health::DiskFailed(why));
                sleep(RETRY_DISK).await;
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
            self.report(Health::Sound);
            tracing::info!("the disk works again");
        }
    }

    /// `head` has the log's vote and its end, as they were when Raft stopped.
    async fn repair(&self, head: Option<(Option<Vote>, u64)>) -> io::Result<()> {
        self.shared.verify_snapshot().await;
        let disk = self.disk();
        match self.disk().offload(move || Log::open(disk, u64::MAX)).await {
            Err(error) if is_damage(&error) => {}
            opened => return opened.map(drop),
        }
        let repair = Repair {
            id: self.id,
            shelf: self.shared.shelf.clone(),
            peers: self.peers.clone(),
            servers: self.addresses(),
        };
        // A lone server acknowledges an entry only once it has applied it.
        let has_all = |end| end <= self.last_applied() + 1 || !repair.has_peers();
        match head {
            Some((vote, end)) if has_all(end) => self.shared.replace_log(vote).await,
            _ => repair.try_peers().await,
        }
    }

    fn report(&self, news: Health) {
        self.health.send_modify(|health| {
            if !matches!(health, Health::Stopped(_)) {
                *health = news;
            }
        });
    }

    async fn failure(&self) -> Fatal<Types> {
        let mut metrics = self.raft().metrics();
        while metrics.borrow_watched().running_state.is_ok() && metrics.changed().await.is_ok() {}
        // A panic leaves no word.
        metrics.borrow_watched().running_state.clone().err().unwrap_or(Fatal::Panicked)
    }

    /// The first release changes a voter in two steps. A crash can leave the group between them, and openraft would
    /// leave it there.
    async fn finish_changes(&self) -> String {
        let is_joint = || self.metrics(|metrics| metrics.membership_config.get_joint_config().len() > 1);
        loop {
            self.wait_for(|status| status.leads && is_joint()).await;
            // A change that is under way finishes itself.
            sleep(self.lease).await;
            let _ = self.settled_group().await;
        }
    }

    /// Logs when this server has been without a leader for longer than an election takes, and when that ends.
    pub async fn report_isolation(self) {
        let mut misses = 0_u32;
        loop {
            sleep(QUORUM_TIMEOUT).await;
            if !self.is_in_touch().await {
                misses = misses.saturating_add(1);
                if misses == 2 {
                    tracing::warn!("this server is in touch with no leader; see `berth status`");
                }
            } else if std::mem::take(&mut misses) >= 2 {
                tracing::info!("there is a leader again");
            }
        }
    }

    /// What keeps this server from acknowledging anything, if something does.
    pub fn trouble(&self) -> Option<String> {
        match &*self.health.borrow() {
            Health::Sound => None,
            Health::DiskFailed(why) => {
                Some(format!("it cannot write to its disk, and waits until it can: {why}"))
            }
            Health::Stopped(why) => Some(why.clone()),
        }
    }

    /// Returns only if Raft has stopped for good, and says why.
    pub async fn stopped(&self) -> String {
        let _ = self.health.subscribe().wait_for(|health| matches!(health, Health::Stopped(_))).await;
        self.trouble().unwrap_or_default()
    }

    /// A leader hands over first, which spares the others an election timeout.
    pub async fn shut_down(&self) {
        if self.status().leads
            && let Err(error) = self.step_down(StepDown::From(self.id)).await
        {
            tracing::debug!(%error, "stopping without a successor");
        }
        self.report(Health::Stopped("it was shut down".into()));
        let _ = self.raft().shutdown().await;
        self.shared.verify_snapshot().await;
    }
}
