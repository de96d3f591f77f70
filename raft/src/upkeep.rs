//! Starting Raft, starting it again after its disk has failed, and knowing when to stop for good.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use berth_net::config::Config;
use berth_net::group::StepDown;
use berth_net::{Credentials, Dialer, ServerId};
use futures_util::future::join_all;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{Fatal, InitializeError, RaftError};
use openraft::{BasicNode, SnapshotPolicy};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use crate::disk::{Directory, Disk};
use crate::log::Log;
use crate::machine::{Shared, StateMachine, Witness};
use crate::network::{Links, Locate, Peers, Place};
use crate::replica::QUORUM_TIMEOUT;
use crate::{Raft, Replica, Runtime, Types};

/// Election timeouts, in heartbeats. The longer is also the leader's lease.
const ELECTION: std::ops::Range<u32> = 3..5;
const RETRY_DISK: Duration = Duration::from_millis(500);
const ROLL_CALL: Duration = Duration::from_secs(2);
const REBUILD: &str = "to rebuild this server from its peers, run `berth cluster remove` with its id, \
    empty its data directory, and let it join under a new id with `berth server --join`";

#[derive(Clone, Debug)]
pub(crate) enum Health {
    Sound,
    DiskFailed(String),
    Stopped(String),
}

/// All that it takes to start Raft.
pub(crate) struct Starter {
    id: ServerId,
    settings: Arc<openraft::Config>,
    founders: BTreeMap<ServerId, BasicNode>,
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
        let links = Links(self.peers.clone(), self.shared.clone());
        let raft = Raft::new(self.id, self.settings.clone(), links, log, machine);
        let raft = Runtime::scope(self.seed, raft).await.map_err(io::Error::other)?;
        if self.founders.contains_key(&self.id) && !raft.is_initialized().await.map_err(io::Error::other)? {
            match raft.initialize(self.founders.clone()).await {
                // The upkeep deals with a failure.
                Ok(()) | Err(RaftError::APIError(InitializeError::NotAllowed(_)) | RaftError::Fatal(_)) => {}
                Err(error) => return Err(io::Error::other(error)),
            }
        }
        Ok(raft)
    }

    async fn restart(&self) -> io::Result<Raft> {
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
fn advise(error: io::Error) -> io::Error {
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
        tokio::spawn(replica.clone().keep_up());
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

    async fn keep_up(self) {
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
        };
        self.health.send_replace(Health::Stopped(why));
        let _ = self.raft().shutdown().await;
        self.standings.send_replace(self.standing());
    }

    async fn announce_standing(&self) -> String {
        loop {
            let known = *self.standings.borrow();
            self.standings.send_replace(self.wait_for(|now| now != known).await);
        }
    }

    /// openraft counts entries towards a snapshot, but one may hold many commands.
    async fn bound_replay(&self, least: u64) {
        let mut tally = self.shared.tally.subscribe();
        loop {
            let _ = tally.wait_for(|tally| tally.is_snapshot_due(least)).await;
            let _ = self.raft().trigger().snapshot().await;
            sleep(self.lease).await;
        }
    }

    /// It counts entries too in what it keeps for a slow follower. It purges nothing that the snapshot lacks.
    async fn bound_tail(&self, commands: u64) {
        let mut tally = self.shared.tally.subscribe();
        loop {
            let (index, enough) = (self.last_applied(), tally.borrow().commands.saturating_add(commands));
            let _ = tally.wait_for(|tally| tally.commands >= enough).await;
            let _ = self.raft().trigger().purge_log(index).await;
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
            let raft = loop {
                self.report(Health::DiskFailed(why));
                sleep(RETRY_DISK).await;
                match self.starter.restart().await {
                    Ok(raft) => break raft,
                    Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                        return advise(error).to_string();
                    }
                    Err(error) => why = error.to_string(),
                }
            };
            self.running.send_replace(raft);
            self.report(Health::Sound);
            tracing::info!("the disk works again");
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

    /// A crash can leave the group between its old voters and its new ones, and openraft would leave it there.
    async fn finish_changes(&self) -> String {
        let is_joint = || self.metrics(|metrics| metrics.membership_config.get_joint_config().len() > 1);
        loop {
            self.wait_for(|standing| standing.leads && is_joint()).await;
            // A change that is under way finishes itself.
            sleep(self.lease).await;
            let _ = self.settled_group().await;
        }
    }

    /// A leader sends nothing more to a server that it has removed, so that server has to ask.
    async fn notice_removal(&self) -> String {
        self.wait_for(|standing| standing.votes).await;
        loop {
            sleep(ROLL_CALL).await;
            let standing = self.standing();
            let is_out = |place: &Place| !place.is_member && place.term >= standing.term;
            if !standing.leads && self.ask_around().await.iter().any(is_out) {
                return format!(
                    "server {} is no longer in the group; it may join again under a new id",
                    self.id
                );
            }
        }
    }

    /// What any server that leads knows of this one.
    async fn ask_around(&self) -> Vec<Place> {
        let founders = self.starter.founders.iter().map(|(&id, node)| (id, node.addr.clone()));
        let mut others: BTreeMap<_, _> = founders.chain(self.addresses()).collect();
        others.remove(&self.id);
        let ask = async |address: String| {
            let call = self.shared.incarnation.stamp(Locate(self.id));
            self.peers.get(&address).call(&call, QUORUM_TIMEOUT).await.ok().flatten().flatten()
        };
        join_all(others.into_values().map(ask)).await.into_iter().flatten().collect()
    }

    pub(crate) fn locate(&self, id: ServerId) -> Option<Place> {
        let (standing, is_member) = (self.standing(), self.members().contains(&id));
        standing.leads.then(|| Place { term: standing.term, is_member, confirmed: self.confirmed(id) })
    }

    /// Whether this server's log is empty although it has confirmed entries before. openraft would leave it so, silently.
    pub async fn has_lost_its_log(&self) -> bool {
        let is_empty = async || {
            let last = self.raft().with_raft_state(|state| state.log_ids.last().map(|id| id.index)).await;
            last.is_ok_and(|last| last <= Some(0))
        };
        is_empty().await
            && self.ask_around().await.iter().any(|at| at.confirmed > Some(0))
            && is_empty().await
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
        if self.standing().leads
            && let Err(fault) = self.step_down(StepDown::From(self.id)).await
        {
            tracing::debug!(%fault, "stopping without a successor");
        }
        self.report(Health::Stopped("it was shut down".into()));
        let _ = self.raft().shutdown().await;
    }
}
