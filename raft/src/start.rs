//! Opening a server's data, and starting Raft on it.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use berth_net::config::Config;
use berth_net::{Credentials, Dialer, KnownServers, ServerId};
use berth_sched::version::Version;
use openraft::errors::{InitializeError, RaftError};
use openraft::{BasicNode, SnapshotPolicy};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};

use crate::disk::{Directory, Disk, damage, is_damage};
use crate::log::Log;
use crate::network::{Links, Peers, Progress};
use crate::repair::Repair;
use crate::restart::Health;
use crate::snapshot::SnapshotStore;
use crate::state_machine::{ApplyObserver, Shared, StateMachine};
use crate::{Raft, Replica, Runtime};

/// Election timeouts, in heartbeats. The longer is also the leader's lease.
const ELECTION: std::ops::Range<u32> = 3..5;
/// How long a server that starts with damaged data waits for a peer to repair it from.
const REPAIR_PATIENCE: Duration = Duration::from_secs(30);
const REPAIR_RETRY: Duration = Duration::from_millis(200);
const WITH_PEERS: &str = "start every other server and then this one again; or else, to rebuild this server \
    from its peers, run `berth cluster remove` with its id, empty its data directory, and let it join under a new \
    id with `berth server --join`";
const WITHOUT_PEERS: &str = "this is the only copy, so keep it; if the damage is in the log, delete `synced` and run \
    `berth cluster recover`, and otherwise restore a backup with `berth cluster restore`";

/// All that it takes to start Raft.
pub(crate) struct Starter {
    id: ServerId,
    settings: Arc<openraft::Config>,
    pub(crate) founders: BTreeMap<ServerId, BasicNode>,
    shared: Arc<Shared>,
    peers: Peers,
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
        backoff: Some("20ms 40ms ...200ms".into()),
        enable_pre_vote: Some(true),
        // Otherwise a restarted leader may resume without an election.
        enable_leader_restore: Some(false),
        ..Default::default()
    };
    settings.validate().map_err(io::Error::other)
}

/// What a server starts with, beside its config.
struct Parts {
    id: ServerId,
    disk: Arc<dyn Disk>,
    peers: Peers,
    /// Of the election timeouts.
    seed: u64,
    witness: Option<ApplyObserver>,
    newest_version: Version,
}

impl Parts {
    async fn open(&self, config: &Config) -> io::Result<(Starter, Raft)> {
        let starter = Starter {
            id: self.id,
            settings: Arc::new(settings(config)?),
            founders: config.servers.iter().map(|own| (own.id, BasicNode::new(&own.address))).collect(),
            shared: Arc::new(Shared::load(self.disk.clone(), self.witness.clone())?),
            peers: self.peers.clone(),
            seed: self.seed,
        };
        let raft = starter.start().await?;
        Ok((starter, raft))
    }

    /// If no peer helps in time, the error is the damage, with what to do about it.
    async fn repair(&self, config: &Config, found: io::Error) -> io::Result<()> {
        let known = KnownServers::of(config).get();
        let repair = Repair {
            id: self.id,
            shelf: SnapshotStore::new(self.disk.clone()),
            peers: self.peers.clone(),
            servers: known.into_iter().map(|server| (server.id, server.address)).collect(),
        };
        if !repair.has_peers() {
            return Err(damage(format!("{found}; {WITHOUT_PEERS}")));
        }
        tracing::warn!(damage = %found, "this server's data is damaged, so it asks its peers for a copy");
        let deadline = Instant::now() + REPAIR_PATIENCE;
        while let Err(failure) = repair.try_peers().await {
            if Instant::now() > deadline {
                return Err(damage(format!("{found}; no peer could repair it ({failure}); {WITH_PEERS}")));
            }
            sleep(REPAIR_RETRY).await;
        }
        Ok(())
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
        let disk = Directory::claim(dir, id, Credentials::load(&config.credentials)?.cluster())?;
        let parts = Parts {
            id,
            disk: Arc::new(disk),
            peers: Peers::new(dialer),
            seed: uuid::Uuid::new_v4().as_u64_pair().0,
            witness: None,
            newest_version: Version::NEWEST,
        };
        Self::start(parts, config).await
    }

    /// The same on a modelled disk, with no thread, file or chance beyond the seed. It can play an older release.
    #[cfg(any(test, feature = "simulation"))]
    pub async fn simulate(
        id: ServerId,
        disk: &crate::ModelDisk,
        config: &Config,
        dialer: impl Dialer + 'static,
        seed: u64,
        newest_version: Version,
        observer: impl Fn(crate::Applied<'_>) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let disk = Arc::new(disk.clone());
        let observer: Option<ApplyObserver> = Some(Arc::new(observer));
        Self::start(
            Parts { id, disk, peers: Peers::new(dialer), seed, witness: observer, newest_version },
            config,
        )
        .await
    }

    async fn start(parts: Parts, config: &Config) -> io::Result<Self> {
        let (starter, raft) = match parts.open(config).await {
            Err(error) if is_damage(&error) => {
                parts.repair(config, error).await?;
                parts.open(config).await?
            }
            opened => opened?,
        };
        let (proposals, queue) = mpsc::unbounded_channel();
        let replica = Self {
            id: parts.id,
            running: watch::Sender::new(raft),
            health: watch::Sender::new(Health::Sound),
            standings: watch::Sender::default(),
            shared: starter.shared.clone(),
            starter: Arc::new(starter),
            peers: parts.peers,
            proposals,
            confirmations: Arc::default(),
            arriving: Arc::default(),
            copies: Arc::default(),
            lease: config.raft.heartbeat * ELECTION.end,
            newest_version: parts.newest_version,
        };
        tokio::spawn(replica.clone().keep_up());
        let worker = replica.clone();
        let snapshot_every = config.raft.snapshot_every;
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
