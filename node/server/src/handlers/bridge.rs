//! The leader's side of the Kubernetes bridge. Several bridges may run, but only one is active. The ledger
//! says which one; the leader remembers when it last heard from that bridge, and lets another take over after
//! a silence.

use std::sync::Mutex;

use berth_net::api::bridge::{BridgeSync, BridgeSyncReply};
use berth_net::{RpcError, lock};
use berth_sched::job::JobId;
use berth_sched::ledger::{Command, Ledger, Reply};
use tokio::time::Instant;
use uuid::Uuid;

use super::Server;

/// When the leader last heard from the active bridge. It is `None` until a bridge calls.
#[derive(Default)]
pub(super) struct BridgeLease(Mutex<Option<Renewal>>);

struct Renewal {
    term: u64,
    bridge: Uuid,
    at: Instant,
}

impl BridgeLease {
    fn renew(&self, term: u64, bridge: Uuid) {
        *lock(&self.0) = Some(Renewal { term, bridge, at: Instant::now() });
    }

    /// Whether the active bridge has been silent for a whole lease. In a new Raft term, or for a bridge that
    /// this server has not heard from, the lease starts now.
    fn has_expired(&self, term: u64, bridge: Uuid) -> bool {
        let mut last = lock(&self.0);
        last.take_if(|last| (last.term, last.bridge) != (term, bridge));
        let last = last.get_or_insert(Renewal { term, bridge, at: Instant::now() });
        last.at.elapsed() > BridgeSync::LEASE
    }
}

impl Server {
    /// Commits a bridge's changes, and returns the job updates that it has not seen. If the bridge brings
    /// neither changes nor questions, the call first waits a while for an update.
    ///
    /// Returns `None` if the caller is not the active bridge, or must start afresh.
    pub(super) async fn sync_bridge(
        &self,
        BridgeSync { update: dispatch, since, explain }: BridgeSync,
    ) -> Result<Option<BridgeSyncReply>, RpcError> {
        let caller = dispatch.bridge;
        let old = self.read(|ledger| ledger.graph().map(|_| ledger.bridge())).await?;
        let term = || self.replica.status().term;
        if old == Some(caller) {
            self.bridge_lease.renew(term(), caller);
        } else if old.is_none_or(|active| self.bridge_lease.has_expired(term(), active)) {
            self.replica.propose(None, Command::ElectBridge { old, new: caller }).await?;
        }
        let is_active = || self.replica.read(Ledger::bridge) == Some(caller);
        // A bridge that has only now taken over may have been active before, and have based its changes on
        // what it knew then. It must start afresh, with no `since`.
        let is_new = old != Some(caller);
        let mut refused = Vec::new();
        if !is_active() || (is_new && since.is_some()) {
            return Ok(None);
        }
        if !dispatch.changes.is_empty() {
            match self.replica.propose(None, Command::BridgeUpdate(dispatch)).await {
                Ok(Reply::BridgeUpdated { refused: changes }) => refused = changes,
                Err(RpcError::Refused(_)) | Ok(_) => return Ok(None),
                Err(error) => return Err(error),
            }
        } else if explain.is_empty() {
            let mut applied = self.replica.applied();
            let updated = async {
                while !self.replica.read(|ledger| ledger.has_job_updates(since))
                    && applied.changed().await.is_ok()
                {}
            };
            let _ = tokio::time::timeout(BridgeSync::POLL_TIMEOUT, updated).await;
        }
        let reasons = self.reasons(explain).await;
        let job_updates = self.replica.read(|ledger| ledger.job_updates(since));
        if !is_active() {
            return Ok(None);
        }
        self.bridge_lease.renew(term(), caller);
        Ok(Some(BridgeSyncReply { refused, job_updates, reasons }))
    }

    /// Why each of these jobs waits, in the words of `berth jobs` and `berth why`. A job with no known reason
    /// is left out.
    async fn reasons(&self, jobs: Vec<JobId>) -> Vec<(JobId, String)> {
        if jobs.is_empty() {
            return Vec::new();
        }
        let pending_reasons = self.actors.reasons(jobs.clone()).await.unwrap_or_default();
        self.replica.read(|ledger| {
            let reason = |(id, pending_reason): (JobId, Option<_>)| {
                let obstacle = ledger.pending_reason(ledger.job(id).ok()?).map(|reason| reason.text);
                Some((id, obstacle.or(pending_reason.as_ref().map(ToString::to_string))?))
            };
            jobs.into_iter().zip(pending_reasons).filter_map(reason).collect()
        })
    }
}
