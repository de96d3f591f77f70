//! Opens a server's data, repairs it if it is damaged, and starts Raft and its background tasks.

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
use crate::health::Health;
use crate::log::Log;
use crate::network::{Links, MetricsSlot, Peers};
use crate::repair::Repair;
use crate::snapshot::SnapshotStore;
use crate::state_machine::{ApplyObserver, Shared, StateMachine};
use crate::{Raft, Replica, Runtime};

/// The range of election timeouts, in heartbeat intervals. The longest timeout is also the leader's lease.
const ELECTION: std::ops::Range<u32> = 3..5;
/// How long a server that starts with damaged data waits for a peer to repair it from.
const REPAIR_TIMEOUT: Duration = Duration::from_secs(30);
/// The pause between rounds of asking the peers for a repair.
const REPAIR_RETRY_PAUSE: Duration = Duration::from_millis(200);
/// The advice for damage that no peer has repaired.
const ADVICE_WITH_PEERS: &str = "start every other server and then this one again; or else, to rebuild this server \
    from its peers, run `berth cluster remove` with its id, empty its data directory, and let it join under a new \
    id with `berth server --join`";
/// The advice for damage on a cluster's only server.
const ADVICE_WITHOUT_PEERS: &str = "this is the only copy, so keep it; if the damage is in the log, delete `synced` and run \
    `berth cluster recover`, and otherwise restore a backup with `berth cluster restore`";

/// Everything that it takes to start Raft. It is kept so that Raft can be started again after a disk failure.
pub(crate) struct Starter {
    id: ServerId,
    settings: Arc<openraft::Config>,
    /// The servers that the config lists. Those that have no data yet found a cluster together.
    pub(crate) founders: BTreeMap<ServerId, BasicNode>,
    shared: Arc<Shared>,
    peers: Peers,
    /// The seed of the election timeouts.
    seed: u64,
}

impl Starter {
    /// Opens the log and the state machine, and starts a Raft instance on them. A founder with no data also
    /// initializes the cluster.
    async fn start(&self) -> io::Result<Raft> {
        let shared = self.shared.clone();
        let open = move || {
            let machine = StateMachine::open(shared.clone())?;
            Ok((Log::open(shared.snapshots.disk.clone(), machine.next_index())?, machine))
        };
        let (log, machine) = self.shared.snapshots.disk.offload(open).await?;
        let metrics = MetricsSlot::default();
        let links =
            Links { peers: self.peers.clone(), shared: self.shared.clone(), metrics: metrics.clone() };
        let raft = Raft::new(self.id, self.settings.clone(), links, log, machine);
        let raft = Runtime::scope(self.seed, raft).await.map_err(io::Error::other)?;
        metrics.get_or_init(|| raft.metrics());
        if self.founders.contains_key(&self.id) && !raft.is_initialized().await.map_err(io::Error::other)? {
            match raft.initialize(self.founders.clone()).await {
                // `NotAllowed` means that the cluster has reached this server first. A fatal error is left to
                // `restart_after_disk_failures`.
                Ok(()) | Err(RaftError::APIError(InitializeError::NotAllowed(_)) | RaftError::Fatal(_)) => {}
                Err(error) => return Err(io::Error::other(error)),
            }
        }
        Ok(raft)
    }

    /// Reopens the disk, and starts a new Raft instance on what is durable there.
    pub(crate) async fn restart(&self) -> io::Result<Raft> {
        let disk = self.shared.snapshots.disk.clone();
        self.shared.snapshots.disk.offload(move || disk.reopen()).await?;
        self.start().await
    }
}

/// openraft's settings, from the config's `[raft]` section.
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
        // Without this, a restarted leader could resume leading without an election.
        enable_leader_restore: Some(false),
        ..Default::default()
    };
    settings.validate().map_err(io::Error::other)
}

/// What a replica starts with, beside its config. These are the parts that a simulation replaces.
struct Parts {
    id: ServerId,
    disk: Arc<dyn Disk>,
    peers: Peers,
    /// The seed of the election timeouts.
    seed: u64,
    observer: Option<ApplyObserver>,
    newest_version: Version,
}

impl Parts {
    async fn open(&self, config: &Config) -> io::Result<(Starter, Raft)> {
        let founders = config.servers.iter().map(|server| (server.id, BasicNode::new(&server.address)));
        let starter = Starter {
            id: self.id,
            settings: Arc::new(settings(config)?),
            founders: founders.collect(),
            shared: Arc::new(Shared::load(self.disk.clone(), self.observer.clone())?),
            peers: self.peers.clone(),
            seed: self.seed,
        };
        let raft = starter.start().await?;
        Ok((starter, raft))
    }

    /// Asks the peers again and again to repair the damage that was `found`. If none does in time, the error
    /// describes the damage and what an admin can do about it.
    async fn repair(&self, config: &Config, found: io::Error) -> io::Result<()> {
        let known = KnownServers::of(config).get();
        let repair = Repair {
            id: self.id,
            snapshots: SnapshotStore::new(self.disk.clone()),
            peers: self.peers.clone(),
            servers: known.into_iter().map(|server| (server.id, server.address)).collect(),
        };
        if !repair.has_peers() {
            return Err(damage(format!("{found}; {ADVICE_WITHOUT_PEERS}")));
        }
        tracing::warn!(damage = %found, "this server's data is damaged, so it asks its peers for a copy");
        let deadline = Instant::now() + REPAIR_TIMEOUT;
        while let Err(failure) = repair.try_peers().await {
            if Instant::now() > deadline {
                return Err(damage(format!(
                    "{found}; no peer could repair it ({failure}); {ADVICE_WITH_PEERS}"
                )));
            }
            sleep(REPAIR_RETRY_PAUSE).await;
        }
        Ok(())
    }
}

impl Replica {
    /// Opens or creates the data in `dir`, and starts Raft. A server without data founds a cluster with the
    /// others in the config's `servers` if it is listed there, and otherwise waits to be added.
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
            observer: None,
            newest_version: Version::NEWEST,
        };
        Self::start(parts, config).await
    }

    /// Starts a replica like [`Self::open`], but on a modelled disk, with no threads or files, and no
    /// randomness beyond `seed`. A lower `newest_version` makes it play an older release. `observer` is
    /// called for each applied command.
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
        let parts = Parts {
            id,
            disk: Arc::new(disk.clone()),
            peers: Peers::new(dialer),
            seed,
            observer: Some(Arc::new(observer)),
            newest_version,
        };
        Self::start(parts, config).await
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
            health: watch::Sender::new(Health::Healthy),
            status_tx: watch::Sender::default(),
            shared: starter.shared.clone(),
            starter: Arc::new(starter),
            peers: parts.peers,
            proposals,
            quorum_checks: Arc::default(),
            arriving: Arc::default(),
            copies: Arc::default(),
            measurements: Arc::default(),
            heard_leader: Arc::default(),
            lease: config.raft.heartbeat * ELECTION.end,
            newest_version: parts.newest_version,
        };
        tokio::spawn(replica.clone().supervise());
        let worker = replica.clone();
        let snapshot_every = config.raft.snapshot_every;
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = worker.stopped() => {}
                () = worker.run_proposer(queue) => {}
                () = worker.trigger_snapshots(snapshot_every) => {}
                () = worker.trigger_purges(snapshot_every) => {}
            }
        });
        Ok(replica)
    }
}
