//! The leader's side of the Kubernetes bridge. Which bridge may speak is in the ledger; when it last did is here.

use std::sync::Mutex;

use berth_net::api::bridge::{BridgeSync, BridgeSyncReply};
use berth_net::{RpcError, lock};
use berth_sched::job::JobId;
use berth_sched::ledger::{Command, Ledger, Reply};
use tokio::time::Instant;
use uuid::Uuid;

use super::Server;

/// The term and the bridge, and when that was last heard. A new leader gives it a whole lease.
#[derive(Default)]
pub(super) struct BridgeLease(Mutex<Option<((u64, Uuid), Instant)>>);

impl BridgeLease {
    /// Tells whether the holder's time is up.
    fn review(&self, holder: (u64, Uuid), is_heard: bool) -> bool {
        let mut last = lock(&self.0);
        last.take_if(|(known, _)| is_heard || *known != holder);
        last.get_or_insert((holder, Instant::now())).1.elapsed() > BridgeSync::LEASE
    }
}

impl Server {
    pub(super) async fn sync_bridge(
        &self,
        BridgeSync { dispatch, since, explain }: BridgeSync,
    ) -> Result<Option<BridgeSyncReply>, RpcError> {
        let caller = dispatch.bridge;
        let old = self.read(|ledger| ledger.graph().map(|_| ledger.bridge())).await?;
        let has_lapsed =
            |holder| self.bridge_lease.review((self.replica.status().term, holder), holder == caller);
        if old.is_none_or(has_lapsed) {
            self.replica.propose(None, Command::ElectBridge { old, new: caller }).await?;
        }
        let is_active = || self.replica.read(Ledger::bridge) == Some(caller);
        // One that has only now taken over may have been active before, and made its changes on what it knew then.
        let is_new = old != Some(caller);
        let mut refused = Vec::new();
        if !is_active() || (is_new && since.is_some()) {
            return Ok(None);
        }
        if !dispatch.changes.is_empty() {
            match self.replica.propose(None, Command::Dispatch(dispatch)).await {
                Ok(Reply::Dispatched { refused: some }) => refused = some,
                Err(RpcError::Refused(_)) | Ok(_) => return Ok(None),
                Err(error) => return Err(error),
            }
        } else if explain.is_empty() {
            let mut applied = self.replica.applied();
            let news = async {
                while !self.replica.read(|ledger| ledger.has_news(since)) && applied.changed().await.is_ok() {
                }
            };
            let _ = tokio::time::timeout(BridgeSync::HOLD, news).await;
        }
        let reasons = self.reasons(explain).await;
        let news = self.replica.read(|ledger| ledger.job_updates(since));
        Ok(is_active().then(|| {
            has_lapsed(caller);
            BridgeSyncReply { refused, job_updates: news, reasons }
        }))
    }

    /// As `berth jobs` and `berth why` give them.
    async fn reasons(&self, jobs: Vec<JobId>) -> Vec<(JobId, String)> {
        if jobs.is_empty() {
            return Vec::new();
        }
        let waits = self.actors.reasons(jobs.clone()).await.unwrap_or_default();
        self.replica.read(|ledger| {
            let reason = |(id, wait): (JobId, Option<_>)| {
                let obstacle = ledger.obstacle(ledger.job(id).ok()?).map(|reason| reason.text);
                Some((id, obstacle.or(wait.as_ref().map(ToString::to_string))?))
            };
            jobs.into_iter().zip(waits).filter_map(reason).collect()
        })
    }
}
