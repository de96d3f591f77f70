//! One server's copy of the ledger, and its way to change it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_net::{RpcError, ServerId, SharedRun, lock};
use berth_sched::ledger::{Ledger, Revocations};
use berth_sched::version::Version;
use openraft::async_runtime::WatchReceiver;
use openraft::{Instant, ReadPolicy, ServerState};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use crate::backup::Copies;
use crate::disk::Disk;
use crate::inbox::Arriving;
use crate::network::Peers;
use crate::proposer::Waiting;
use crate::restart::Health;
use crate::start::Starter;
use crate::state_machine::Shared;
use crate::{Checkpoint, Metrics, Raft, Subscription};

/// A leader that has lost its quorum leaves writes and reads hanging.
pub(crate) const QUORUM_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Replica {
    pub(crate) id: ServerId,
    /// Replaced when a failed disk works again.
    pub(crate) running: watch::Sender<Raft>,
    pub(crate) health: watch::Sender<Health>,
    pub(crate) standings: watch::Sender<RaftStatus>,
    pub(crate) starter: Arc<Starter>,
    pub(crate) shared: Arc<Shared>,
    pub(crate) peers: Peers,
    pub(crate) confirmations: Arc<SharedRun<bool>>,
    pub(crate) proposals: mpsc::UnboundedSender<Waiting>,
    pub(crate) arriving: Arc<Mutex<Option<Arriving>>>,
    pub(crate) copies: Arc<Mutex<Copies>>,
    pub(crate) lease: Duration,
    /// Lower than this build's only where a simulation plays an older release.
    pub(crate) newest_version: Version,
}

/// This server's place in the group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RaftStatus {
    pub term: u64,
    pub leader: Option<ServerId>,
    /// Whether it leads and a quorum has answered it lately.
    pub leads: bool,
    pub votes: bool,
}

impl Replica {
    pub fn id(&self) -> ServerId {
        self.id
    }

    /// For how long after its last word from a quorum a leader still takes itself for one.
    pub fn lease(&self) -> Duration {
        self.lease
    }

    pub(crate) fn raft(&self) -> Raft {
        self.running.borrow().clone()
    }

    pub(crate) fn disk(&self) -> Arc<dyn Disk> {
        self.shared.shelf.disk.clone()
    }

    /// Returns, on the leader only, once its ledger holds every write acknowledged before the call.
    pub async fn catch_up(&self) -> Result<(), RpcError> {
        let confirm = async { self.raft().ensure_linearizable(ReadPolicy::ReadIndex).await.is_ok() };
        let confirmed = timeout(QUORUM_TIMEOUT, self.confirmations.join(confirm)).await;
        confirmed.map_err(|_| no_quorum())?.then_some(()).ok_or(RpcError::NotLeader)
    }

    /// Reads this server's copy, which may lag. Applying waits meanwhile, so be brief.
    pub fn read<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        read(&self.shared.read().ledger)
    }

    /// Reads the ledger's members, without waiting for the ledger.
    pub fn read_revocations<T>(&self, read: impl FnOnce(&Revocations) -> T) -> T {
        read(&lock(&self.shared.members))
    }

    /// Reads, and returns a feed that starts exactly where the read ended.
    pub fn follow<T>(&self, read: impl FnOnce(&Ledger) -> T) -> (T, Subscription) {
        let state = self.shared.read();
        (read(&state.ledger), state.feed())
    }

    /// The last log index applied.
    pub fn applied(&self) -> watch::Receiver<u64> {
        self.shared.applied.subscribe()
    }

    pub fn last_applied(&self) -> u64 {
        *self.shared.applied.borrow()
    }

    /// Waits for this server to apply an index.
    pub async fn reach(&self, index: u64, patience: Duration) -> Result<(), RpcError> {
        let reached = timeout(patience, self.applied().wait_for(|&applied| applied >= index)).await.is_ok();
        reached
            .then_some(())
            .ok_or_else(|| RpcError::unavailable(format!("server {} is behind the log", self.id)))
    }

    /// What this replica found when it applied the checkpoint at an index, if it remembers.
    pub fn checkpoint(&self, index: u64) -> Option<Checkpoint> {
        self.shared
            .read()
            .checkpoints
            .iter()
            .find(|(at, _)| *at == index)
            .map(|(_, checkpoint)| checkpoint.clone())
    }

    pub(crate) fn metrics<T>(&self, read: impl FnOnce(&Metrics) -> T) -> T {
        read(&self.raft().metrics().borrow_watched())
    }

    pub fn status(&self) -> RaftStatus {
        self.metrics(|metrics| {
            let mut voters = metrics.membership_config.voter_ids();
            let alone = metrics.membership_config.voter_ids().count() == 1;
            let backed = alone || metrics.last_quorum_acked.is_some_and(|at| at.elapsed() < self.lease);
            let runs = metrics.running_state.is_ok();
            RaftStatus {
                term: metrics.current_term,
                leader: metrics.current_leader.filter(|_| runs),
                leads: runs && metrics.state == ServerState::Leader && backed,
                votes: voters.any(|id| id == self.id),
            }
        })
    }

    /// Whether it leads, or has heard from a leader lately. Without a quorum, [`RaftStatus::leader`] stays the last one.
    pub async fn is_in_touch(&self) -> bool {
        let own = self.status();
        let raft = self.raft();
        if own.leader.is_none_or(|leader| leader == self.id) {
            return own.leads;
        }
        let heard = timeout(QUORUM_TIMEOUT, raft.with_raft_state(|state| state.vote_last_modified())).await;
        matches!(heard, Ok(Ok(Some(at))) if at.elapsed() < QUORUM_TIMEOUT.max(self.lease))
    }

    /// For other threads than Raft's. [`Self::wait_for`] would wake them at each of its ticks and messages.
    pub fn standings(&self) -> watch::Receiver<RaftStatus> {
        self.standings.subscribe()
    }

    /// Waits until the group is not what it was at the call, and this server has a vote in it.
    pub fn regrouped(&self) -> impl Future<Output = RaftStatus> {
        let group = || self.metrics(|metrics| *metrics.membership_config.log_id());
        let old = group();
        self.wait_for(move |own| own.votes && group() != old)
    }

    /// Waits until this server's standing satisfies a condition.
    pub async fn wait_for(&self, condition: impl Fn(RaftStatus) -> bool) -> RaftStatus {
        let mut running = self.running.subscribe();
        loop {
            let mut metrics = running.borrow_and_update().metrics();
            loop {
                let status = self.status();
                if condition(status) {
                    return status;
                }
                tokio::select! {
                    biased;
                    _ = running.changed() => break,
                    Ok(()) = metrics.changed() => {}
                }
            }
        }
    }
}

pub(crate) fn no_quorum() -> RpcError {
    RpcError::unavailable("the leader has no answer from a quorum")
}
