//! The [`Replica`], with its methods for reading the ledger and for watching this server's state in Raft.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use berth_net::api::measurements::Measurements;
use berth_net::{RpcError, ServerId, SharedRun, lock};
use berth_sched::ledger::{Ledger, Revocations};
use berth_sched::version::Version;
use openraft::async_runtime::WatchReceiver;
use openraft::{Instant, ReadPolicy, ServerState};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use crate::backup::Copies;
use crate::disk::Disk;
use crate::health::Health;
use crate::inbox::Arriving;
use crate::network::Peers;
use crate::proposer::QueuedCommand;
use crate::start::Starter;
use crate::state_machine::Shared;
use crate::{Checkpoint, Metrics, Raft, Subscription};

/// How long a write or a read waits for a quorum. Without a timeout, it would hang on a leader that has lost
/// its quorum.
pub(crate) const QUORUM_TIMEOUT: Duration = Duration::from_secs(3);

/// One server's copy of the ledger, and the Raft instance that keeps it up to date. Clones are handles to the
/// same replica.
#[derive(Clone)]
pub struct Replica {
    pub(crate) id: ServerId,
    /// The current Raft instance. It is replaced by a new one when a failed disk works again.
    pub(crate) running: watch::Sender<Raft>,
    pub(crate) health: watch::Sender<Health>,
    /// The latest [`RaftStatus`], sent only when it changes.
    pub(crate) status_tx: watch::Sender<RaftStatus>,
    pub(crate) starter: Arc<Starter>,
    pub(crate) shared: Arc<Shared>,
    pub(crate) peers: Peers,
    /// Lets concurrent reads share one check that a quorum still follows this leader.
    pub(crate) quorum_checks: Arc<SharedRun<bool>>,
    /// The queue of commands that wait for a log entry.
    pub(crate) proposals: mpsc::UnboundedSender<QueuedCommand>,
    /// The snapshot that the leader is sending to this server, if any.
    pub(crate) arriving: Arc<Mutex<Option<Arriving>>>,
    /// The backups, and the copies for repairs, that this server is handing out.
    pub(crate) copies: Arc<Mutex<Copies>>,
    pub(crate) measurements: Arc<Mutex<Measurements>>,
    /// When a leader last sent this server an AppendEntries call, unless this server has led since.
    pub(crate) heard_leader: Arc<Mutex<Option<tokio::time::Instant>>>,
    /// The leader's lease, which equals the longest election timeout.
    pub(crate) lease: Duration,
    /// The newest format version that this server knows. It is lower than this build's only when a simulation
    /// plays an older release.
    pub(crate) newest_version: Version,
}

/// This server's state in Raft.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RaftStatus {
    pub term: u64,
    /// The leader, as far as this server knows. A follower that is cut off goes on naming the last leader
    /// that it had.
    pub leader: Option<ServerId>,
    /// Whether this server is the leader, and a quorum has answered it within the last lease.
    pub leads: bool,
    /// Whether this server is a voter, rather than a learner.
    pub votes: bool,
}

impl Replica {
    pub fn id(&self) -> ServerId {
        self.id
    }

    /// The leader's lease: for how long after the last answer from a quorum a leader still counts itself as
    /// one.
    pub fn lease(&self) -> Duration {
        self.lease
    }

    /// What this server has measured of its own work.
    pub fn measurements(&self) -> MutexGuard<'_, Measurements> {
        lock(&self.measurements)
    }

    /// Call this when the server has been elected. It waits until the server has the whole log, and records
    /// how long the cluster was without a leader.
    pub async fn measure_takeover(self) {
        let Some(heard) = lock(&self.heard_leader).take() else { return };
        if self.catch_up().await.is_ok() {
            self.measurements().takeover.observe(heard.elapsed(), 1);
        }
    }

    pub(crate) fn raft(&self) -> Raft {
        self.running.borrow().clone()
    }

    pub(crate) fn disk(&self) -> Arc<dyn Disk> {
        self.shared.snapshots.disk.clone()
    }

    /// Waits until this server's ledger has every write that was acknowledged before the call, so that a
    /// following read is linearizable. This is Raft's read index, and it fails on any server but the leader.
    pub async fn catch_up(&self) -> Result<(), RpcError> {
        let check = async || self.raft().ensure_linearizable(ReadPolicy::ReadIndex).await.is_ok();
        // Many calls may catch up, and few do. Unboxed, this would add kilobytes to the future of each.
        match Box::pin(timeout(QUORUM_TIMEOUT, self.quorum_checks.join(check()))).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(RpcError::NotLeader),
            Err(_) => Err(no_quorum()),
        }
    }

    /// Reads this server's ledger, which may lag behind the leader's. No entry can be applied meanwhile, so
    /// `read` should be brief.
    pub fn read<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        read(&self.shared.read().ledger)
    }

    /// Reads a copy of the ledger's revocations. This never waits for the ledger's lock, so Raft's threads
    /// may call it.
    pub fn read_revocations<T>(&self, read: impl FnOnce(&Revocations) -> T) -> T {
        read(&lock(&self.shared.revocations))
    }

    /// Reads the ledger, and subscribes to its updates from exactly the state that was read.
    pub fn read_and_subscribe<T>(&self, read: impl FnOnce(&Ledger) -> T) -> (T, Subscription) {
        let state = self.shared.read();
        (read(&state.ledger), state.subscribe())
    }

    /// A receiver of the last log index that this server has applied.
    pub fn applied(&self) -> watch::Receiver<u64> {
        self.shared.applied.subscribe()
    }

    pub fn last_applied(&self) -> u64 {
        *self.shared.applied.borrow()
    }

    /// Waits until this server has applied the log up to `index`, or fails after `timeout`.
    pub async fn wait_until_applied(&self, index: u64, timeout: Duration) -> Result<(), RpcError> {
        let mut applied = self.applied();
        let reached = applied.wait_for(|&applied| applied >= index);
        if tokio::time::timeout(timeout, reached).await.is_err() {
            return Err(RpcError::unavailable(format!("server {} is behind the log", self.id)));
        }
        Ok(())
    }

    /// What this server recorded when it applied the `Checkpoint` command at a log index. It is `None` if
    /// that is no longer kept, or if the server passed that index by installing a snapshot.
    pub fn checkpoint(&self, index: u64) -> Option<Checkpoint> {
        let state = self.shared.read();
        let (_, checkpoint) = state.checkpoints.iter().find(|(at, _)| *at == index)?;
        Some(checkpoint.clone())
    }

    pub(crate) fn metrics<T>(&self, read: impl FnOnce(&Metrics) -> T) -> T {
        read(&self.raft().metrics().borrow_watched())
    }

    pub fn status(&self) -> RaftStatus {
        self.metrics(|metrics| {
            // `voter_ids` would build a set, and this runs for every command.
            let voters = || metrics.membership_config.get_joint_config().iter().flatten();
            let is_alone = voters().next().is_some_and(|first| voters().all(|id| id == first));
            let has_quorum =
                is_alone || metrics.last_quorum_acked.is_some_and(|at| at.elapsed() < self.lease);
            let is_running = metrics.running_state.is_ok();
            RaftStatus {
                term: metrics.current_term,
                leader: if is_running { metrics.current_leader } else { None },
                leads: is_running && metrics.state == ServerState::Leader && has_quorum,
                votes: voters().any(|&id| id == self.id),
            }
        })
    }

    /// Whether this server leads, or has had a message from a leader lately. [`RaftStatus::leader`] cannot
    /// tell that, because it keeps naming the last leader when the quorum is lost.
    pub async fn is_in_touch(&self) -> bool {
        let status = self.status();
        let raft = self.raft();
        if status.leader.is_none_or(|leader| leader == self.id) {
            return status.leads;
        }
        let last_contact =
            timeout(QUORUM_TIMEOUT, raft.with_raft_state(|state| state.vote_last_modified())).await;
        matches!(last_contact, Ok(Ok(Some(at))) if at.elapsed() < QUORUM_TIMEOUT.max(self.lease))
    }

    /// A receiver that wakes only when the status changes. Use it outside Raft's threads, where
    /// [`Self::wait_for`] would wake a thread at each of Raft's ticks and messages.
    pub fn subscribe_status(&self) -> watch::Receiver<RaftStatus> {
        self.status_tx.subscribe()
    }

    /// Returns a future that completes once the membership differs from what it is at this call, and this
    /// server is a voter in it.
    pub fn membership_changed(&self) -> impl Future<Output = RaftStatus> {
        let membership_id = || self.metrics(|metrics| *metrics.membership_config.log_id());
        let old = membership_id();
        self.wait_for(move |status| status.votes && membership_id() != old)
    }

    /// Waits until this server's status meets a condition, and returns that status. The condition is tested
    /// whenever Raft's metrics change, so it may look at those too.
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
