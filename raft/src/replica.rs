//! One server's copy of the ledger, and its way to change it.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use berth_net::codec::MAX_FRAME;
use berth_net::config::Config;
use berth_net::{Dialer, Fault, Incoming, Peer, Responded, ServerId};
use berth_sched::ledger::{Command, Entry, Ledger, Reply, RequestKey};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{InitializeError, RaftError};
use openraft::impls::ProgressResponder;
use openraft::{BasicNode, Instant, ReadPolicy, ServerState, SnapshotPolicy};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::log::Log;
use crate::machine::{Shared, StateMachine};
use crate::network::{Confirmed, Inbox, Peers};
use crate::{Checkpoint, Feed, Proposal, Raft, Types, stored};

/// A leader that has lost its quorum leaves writes and reads hanging.
const QUORUM_TIMEOUT: Duration = Duration::from_secs(3);
/// Leaves room in a frame for the entries that travel with it.
const MAX_ENTRY: usize = MAX_FRAME / 2;
/// Election timeouts, in heartbeats. The longer is also the leader's lease.
const ELECTION: std::ops::Range<u32> = 3..5;

type Metrics = openraft::RaftMetrics<Types>;

#[derive(Clone)]
pub struct Replica {
    id: ServerId,
    raft: Raft,
    shared: Arc<Shared>,
    peers: Peers,
    inbox: Arc<Inbox>,
    lease: Duration,
}

/// This server's place in the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Standing {
    pub term: u64,
    pub leader: Option<ServerId>,
    /// Whether it leads and a quorum has answered it lately.
    pub leads: bool,
    pub votes: bool,
}

impl Replica {
    /// Opens or creates the data in `dir`. A new group is made of the config's servers.
    pub async fn open(
        id: ServerId,
        dir: &Path,
        config: &Config,
        dialer: impl Dialer + 'static,
    ) -> io::Result<Self> {
        let heartbeat = config.raft.heartbeat;
        let millis = |heartbeats: u32| (heartbeat * heartbeats).as_millis() as u64;
        let settings = openraft::Config {
            cluster_name: "berth".into(),
            heartbeat_interval: millis(1),
            election_timeout_min: millis(ELECTION.start),
            election_timeout_max: millis(ELECTION.end),
            snapshot_policy: SnapshotPolicy::LogsSinceLast(config.raft.snapshot_every),
            max_in_snapshot_log_to_keep: config.raft.snapshot_every / 4,
            backoff: "20ms 40ms ...200ms".into(),
            enable_pre_vote: Some(true),
            // Otherwise a restarted leader may resume without an election.
            enable_leader_restore: Some(false),
            ..Default::default()
        };
        let settings = Arc::new(settings.validate().map_err(io::Error::other)?);
        let (log, machine) = (Log::open(&dir.join("log"))?, StateMachine::open(dir)?);
        let (shared, peers) = (machine.shared.clone(), Peers::new(dialer));
        let raft = Raft::new(id, settings, peers.clone(), log, machine).await.map_err(io::Error::other)?;
        if !raft.is_initialized().await.map_err(io::Error::other)? {
            let members = config.servers.iter().map(|server| (server.id, BasicNode::new(&server.address)));
            match raft.initialize(members.collect::<BTreeMap<_, _>>()).await {
                Ok(()) | Err(RaftError::APIError(InitializeError::NotAllowed(_))) => {}
                Err(error) => return Err(io::Error::other(error)),
            }
        }
        Ok(Self {
            id,
            inbox: Arc::new(Inbox::new(raft.clone())),
            raft,
            shared,
            peers,
            lease: heartbeat * ELECTION.end,
        })
    }

    pub fn id(&self) -> ServerId {
        self.id
    }

    /// Answers Raft's own calls.
    pub async fn answer(&self, incoming: Incoming) -> Responded {
        self.inbox.answer(incoming).await
    }

    /// Commits a command if this server leads. After an `Unavailable`, it may yet take effect.
    pub async fn propose(&self, request: Option<RequestKey>, command: Command) -> Result<Reply, Fault> {
        self.propose_at(request, command).await.map(|(_, reply)| reply)
    }

    /// The same, with the entry's log index.
    pub async fn propose_at(
        &self,
        request: Option<RequestKey>,
        command: Command,
    ) -> Result<(u64, Reply), Fault> {
        let leader = self.raft.as_leader().ok().filter(|_| self.standing().leads).ok_or(Fault::NotLeader)?;
        let entry = Entry { at: berth_net::now(), request, command };
        if stored::encode(&entry)?.len() > MAX_ENTRY {
            return Err(Fault::Refused(format!(
                "the request is larger than the limit of {} MiB",
                MAX_ENTRY >> 20
            )));
        }
        let (responder, outcome) = ProgressResponder::complete_only();
        let write = async {
            let write =
                self.raft.write(Proposal(Arc::new(entry))).with_leader(leader.to_committed_leader_id());
            write.responder(responder).await.map_err(Fault::unavailable)?;
            let written = outcome.await.map_err(Fault::unavailable)?.map_err(|_| Fault::NotLeader)?;
            Ok((written.log_id.index, written.data?))
        };
        timeout(QUORUM_TIMEOUT, write).await.unwrap_or_else(|_| Err(no_quorum()))
    }

    /// Returns, on the leader only, once its ledger holds every write acknowledged before the call.
    pub async fn catch_up(&self) -> Result<(), Fault> {
        let confirmed = timeout(QUORUM_TIMEOUT, self.raft.ensure_linearizable(ReadPolicy::ReadIndex)).await;
        confirmed.map_err(|_| no_quorum())?.map(drop).map_err(|_| Fault::NotLeader)
    }

    /// Reads this server's copy, which may lag. Applying waits meanwhile, so be brief.
    pub fn read<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        read(&self.shared.read().ledger)
    }

    /// Reads, and returns a feed that starts exactly where the read ended.
    pub fn follow<T>(&self, read: impl FnOnce(&Ledger) -> T) -> (T, Feed) {
        let state = self.shared.read();
        (read(&state.ledger), state.feed())
    }

    /// The last log index applied.
    pub fn applied(&self) -> watch::Receiver<u64> {
        self.shared.applied.subscribe()
    }

    /// Waits for this server to apply an index.
    pub async fn reach(&self, index: u64, patience: Duration) -> Result<(), Fault> {
        let reached = timeout(patience, self.applied().wait_for(|&applied| applied >= index)).await.is_ok();
        reached
            .then_some(())
            .ok_or_else(|| Fault::unavailable(format!("server {} is behind the log", self.id)))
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

    fn metrics<T>(&self, read: impl FnOnce(&Metrics) -> T) -> T {
        read(&self.raft.metrics().borrow_watched())
    }

    pub fn standing(&self) -> Standing {
        self.metrics(|metrics| {
            let mut voters = metrics.membership_config.voter_ids();
            let alone = metrics.membership_config.voter_ids().count() == 1;
            let backed = alone || metrics.last_quorum_acked.is_some_and(|at| at.elapsed() < self.lease);
            Standing {
                term: metrics.current_term,
                leader: metrics.current_leader,
                leads: metrics.state == ServerState::Leader && backed,
                votes: voters.any(|id| id == self.id),
            }
        })
    }

    /// Waits until this server's standing satisfies a condition.
    pub async fn wait_for(&self, condition: impl Fn(Standing) -> bool) -> Standing {
        let mut metrics = self.raft.metrics();
        loop {
            let standing = self.standing();
            if condition(standing) {
                return standing;
            }
            if metrics.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
        }
    }

    /// Every server of the group, in order.
    pub fn members(&self) -> Vec<ServerId> {
        self.metrics(|metrics| metrics.membership_config.nodes().map(|(&id, _)| id).collect())
    }

    /// On the leader: itself, and the servers that have answered it lately.
    pub fn live_members(&self) -> Vec<ServerId> {
        let mut members = self.members();
        self.metrics(|metrics| {
            let heard = |id: &ServerId| metrics.heartbeat.as_ref().and_then(|heard| *heard.get(id)?);
            members.retain(|id| *id == self.id || heard(id).is_some_and(|at| at.elapsed() < 2 * self.lease));
        });
        members
    }

    pub fn peer(&self, id: ServerId) -> Result<Peer, Fault> {
        let address = self.metrics(|metrics| Some(metrics.membership_config.get_node(&id)?.addr.clone()));
        Ok(self.peers.get(&address.ok_or_else(|| Fault::unavailable(format!("there is no server {id}")))?))
    }

    /// Whether this server's log is empty although it has confirmed entries before. openraft would leave it so, silently.
    pub async fn has_lost_its_log(&self) -> bool {
        let is_empty = || self.metrics(|metrics| metrics.last_log_index <= Some(0));
        if !is_empty() {
            return false;
        }
        // The members are known once Raft has published its first state.
        self.wait_for(|standing| standing.votes).await;
        let ask = async |id| self.peer(id).ok()?.call(&Confirmed(self.id), QUORUM_TIMEOUT).await.ok()?;
        let mut answers: FuturesUnordered<_> = self.members().into_iter().map(ask).collect();
        while let Some(confirmed) = answers.next().await {
            if confirmed > Some(0) {
                return is_empty();
            }
        }
        false
    }

    /// Returns only if Raft has stopped, as it does after a storage error, and says why.
    pub async fn stopped(&self) -> String {
        let mut metrics = self.raft.metrics();
        loop {
            let closed = metrics.changed().await.is_err();
            match &metrics.borrow_watched().running_state {
                Err(fatal) => return fatal.to_string(),
                Ok(()) if closed => return "its task ended".into(),
                Ok(()) => {}
            }
        }
    }

    pub async fn shut_down(&self) {
        if let Err(error) = self.raft.shutdown().await {
            tracing::warn!(%error, "Raft did not stop cleanly");
        }
    }
}

fn no_quorum() -> Fault {
    Fault::unavailable("the leader has no answer from a quorum")
}
