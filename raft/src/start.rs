//! Opening a server's data, and starting Raft on it.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use berth_net::config::Config;
use berth_net::{Credentials, Dialer, ServerId};
use openraft::errors::{InitializeError, RaftError};
use openraft::{BasicNode, SnapshotPolicy};
use tokio::sync::{mpsc, watch};

use crate::disk::{Directory, Disk};
use crate::log::Log;
use crate::machine::{Shared, StateMachine, Witness};
use crate::network::{Links, Peers, Progress};
use crate::upkeep::Health;
use crate::{Raft, Replica, Runtime};

/// Election timeouts, in heartbeats. The longer is also the leader's lease.
pub(crate) const ELECTION: std::ops::Range<u32> = 3..5;
const REBUILD: &str = "to rebuild this server from its peers, run `berth cluster remove` with its id, \
    empty its data directory, and let it join under a new id with `berth server --join`";

/// All that it takes to start Raft.
pub(crate) struct Starter {
    id: ServerId,
    settings: Arc<openraft::Config>,
    pub(crate) founders: BTreeMap<ServerId, BasicNode>,
    shared: Arc<Shared>,
    peers: Peers,
    /// Of the election timeouts.
    seed: u64,
}

impl Starter {
    async fn start(&self) -> io::Result<Raft> {
        let shared = self.shared.clone();
        let open = move || {
            let machine = StateMachine::open(shared.clone())?;
            Ok((Log::open(shared.shelf.disk.clone(), machine.next_index())?, machine))
        };
        let (log, machine) = self.shared.shelf.disk.offload(open).await?;
        let progress = Progress::default();
        let links =
            Links { peers: self.peers.clone(), shared: self.shared.clone(), progress: progress.clone() };
        let raft = Raft::new(self.id, self.settings.clone(), links, log, machine);
        let raft = Runtime::scope(self.seed, raft).await.map_err(io::Error::other)?;
        progress.get_or_init(|| raft.metrics());
        if self.founders.contains_key(&self.id) && !raft.is_initialized().await.map_err(io::Error::other)? {
            match raft.initialize(self.founders.clone()).await {
                // The upkeep deals with a failure.
                Ok(()) | Err(RaftError::APIError(InitializeError::NotAllowed(_)) | RaftError::Fatal(_)) => {}
                Err(error) => return Err(io::Error::other(error)),
            }
        }
        Ok(raft)
    }

    pub(crate) async fn restart(&self) -> io::Result<Raft> {
        let disk = self.shared.shelf.disk.clone();
        self.shared.shelf.disk.offload(move || disk.reopen()).await?;
        self.start().await
    }
}

fn settings(config: &Config) -> io::Result<openraft::Config> {
    let millis = |heartbeats: u32| (config.raft.heartbeat * heartbeats).as_millis() as u64;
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
    settings.validate().map_err(io::Error::other)
}

/// Adds to a report of damage what to do about it.
pub(crate) fn advise(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::InvalidData => io::Error::new(error.kind(), format!("{error}; {REBUILD}")),
        _ => error,
    }
}

impl Replica {
    /// Opens or creates the data in `dir`. With none, a server that the config lists founds a group
    /// with the others there, and any other waits to be added.
    pub async fn open(
        id: ServerId,
        dir: &Path,
        config: &Config,
        dialer: impl Dialer + 'static,
    ) -> io::Result<Self> {
        let disk =
            Directory::claim(dir, id, Credentials::load(&config.credentials)?.cluster()).map_err(advise)?;
        let seed = uuid::Uuid::new_v4().as_u64_pair().0;
        Self::start(id, Arc::new(disk), config, Peers::new(dialer), seed, None).await.map_err(advise)
    }

    /// The same on a modelled disk, with no thread, file or chance beyond the seed.
    #[cfg(any(test, feature = "simulation"))]
    pub async fn simulate(
        id: ServerId,
        disk: &crate::ModelDisk,
        config: &Config,
        dialer: impl Dialer + 'static,
        seed: u64,
        witness: impl Fn(crate::Applied<'_>) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        Self::start(id, Arc::new(disk.clone()), config, Peers::new(dialer), seed, Some(Box::new(witness)))
            .await
    }

    async fn start(
        id: ServerId,
        disk: Arc<dyn Disk>,
        config: &Config,
        peers: Peers,
        seed: u64,
        witness: Option<Witness>,
    ) -> io::Result<Self> {
        let shared = Arc::new(Shared::load(disk, witness)?);
        let founders = config.servers.iter().map(|own| (own.id, BasicNode::new(&own.address))).collect();
        let settings = Arc::new(settings(config)?);
        let starter = Starter { id, settings, founders, shared: shared.clone(), peers: peers.clone(), seed };
        let (proposals, queue) = mpsc::unbounded_channel();
        let replica = Self {
            id,
            running: watch::Sender::new(starter.start().await?),
            health: watch::Sender::new(Health::Sound),
            standings: watch::Sender::default(),
            starter: Arc::new(starter),
            shared,
            peers,
            proposals,
            confirmations: Arc::default(),
            arriving: Arc::default(),
            copies: Arc::default(),
            lease: config.raft.heartbeat * ELECTION.end,
        };
        tokio::spawn(replica.clone().keep_up(config.raft.heartbeat));
        let (worker, snapshot_every) = (replica.clone(), config.raft.snapshot_every);
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = worker.stopped() => {}
                () = worker.gather(queue) => {}
                () = worker.bound_replay(snapshot_every) => {}
                () = worker.bound_tail(snapshot_every) => {}
            }
        });
        Ok(replica)
    }
}
