//! The actors of one server: thin, supervised shells around `berth_sched`.
//!
//! Every server hosts rack shards and a queue manager. The leader also runs the allocator, node
//! liveness and a steward. None holds anything that a restart cannot rebuild from the ledger.

mod agents;
mod allocator;
mod clients;
mod forecast;
mod housekeeper;
mod queue_manager;
mod rack_shard;
mod runtime;
mod shard_assignment;
mod shard_host;
#[cfg(test)]
mod tests;
mod upgrade;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_net::config::Config;
use berth_net::{RpcError, ServerId, lock};
use berth_raft::Replica;
use berth_sched::allocator::{Allocator, Forecast};
use berth_sched::graph::{Inventory, VertexId};
use berth_sched::job::{JobId, QueuedJob};
use berth_sched::queue::PendingReason;
use berth_sched::time::Timestamp;
use ractor::{Actor, ActorRef};
use tokio::sync::watch;
use tokio::time::Instant;

use self::agents::heartbeats::HeartbeatBuffer;
use self::agents::{Outbox, heartbeats};
use self::runtime::envelope::{AuditShards, GetForecast, JobsAhead, Reasons, Suspects};
use self::runtime::{ActorKind, Message, Topic, Waiters, supervisor};
use self::shard_assignment::ShardAssignment;
use self::upgrade::AgentVersions;

/// A handle on a server's actors.
#[derive(Clone)]
pub struct Actors(Arc<Context>);

/// What the actors of one server share.
struct Context {
    replica: Replica,
    config: Config,
    /// The machine to install, if the ledger has none yet.
    inventory: Option<Inventory>,
    mailboxes: Mutex<BTreeMap<ActorKind, ActorRef<Message>>>,
    /// Sends even local messages over the network, to show that all of them can travel.
    always_quic: bool,
    /// Outlives any one allocator, so that a restarted one is not taken for stale.
    passes: AtomicU64,
    leader: watch::Sender<Option<ServerId>>,
    /// The term in which this server leads, once the leader's actors are there.
    leading: watch::Sender<Option<u64>>,
    assignment: Mutex<ShardAssignment>,
    heartbeats: Mutex<HeartbeatBuffer>,
    outbox: Outbox,
    waiters: Waiters,
    agent_versions: Mutex<AgentVersions>,
    /// A fork of the allocator as of its last pass, and the turn to make a forecast from it.
    forecaster: Mutex<Allocator>,
    forecasting: tokio::sync::Mutex<()>,
    /// On the leader: when the client of each job that needs one was last heard.
    clients: Mutex<BTreeMap<JobId, Instant>>,
    /// On the leader: when a second agent last asked for each node, and was told to wait.
    rivals: Mutex<BTreeMap<String, Instant>>,
}

impl Actors {
    /// Starts them on the current runtime. Matching can occupy a thread for long, so give them one apart from Raft's.
    pub async fn start(
        replica: Replica,
        config: Config,
        inventory: Option<Inventory>,
    ) -> Result<Self, ractor::SpawnErr> {
        Self::start_with(replica, config, inventory, false).await
    }

    async fn start_with(
        replica: Replica,
        config: Config,
        inventory: Option<Inventory>,
        always_quic: bool,
    ) -> Result<Self, ractor::SpawnErr> {
        let context = Arc::new(Context {
            replica,
            config,
            inventory,
            mailboxes: Mutex::default(),
            always_quic,
            passes: AtomicU64::default(),
            leader: watch::Sender::default(),
            leading: watch::Sender::default(),
            assignment: Mutex::default(),
            heartbeats: Mutex::default(),
            outbox: Outbox::default(),
            waiters: Waiters::default(),
            agent_versions: Mutex::default(),
            forecaster: Mutex::default(),
            forecasting: tokio::sync::Mutex::default(),
            clients: Mutex::default(),
            rivals: Mutex::default(),
        });
        Actor::spawn(None, supervisor::ActorSupervisor(context.clone()), ()).await?;
        Ok(Self(context))
    }

    /// Keeps passing heartbeats to the leader, and news to the calls that wait. Run it where matching cannot delay it.
    pub async fn relay(self) {
        tokio::join!(heartbeats::relay(&self.0), self.0.waiters.ring_for(&self.0.replica));
    }

    /// Waits for a condition that only news of a job can make true, and tells whether it came in time.
    pub async fn await_job(&self, job: JobId, timeout: Duration, condition: impl Fn() -> bool) -> bool {
        self.0.waiters.wait(Topic::Job(job), timeout, condition).await
    }

    /// On the leader: why each of these jobs waits, if the last pass got that far.
    pub async fn reasons(&self, jobs: Vec<JobId>) -> Result<Vec<Option<PendingReason>>, RpcError> {
        self.0.send_here(Reasons(jobs)).await
    }

    /// On the leader: when and where a job would start, which need not have been submitted.
    pub async fn forecast(&self, job: QueuedJob, begin: Timestamp) -> Result<Forecast, RpcError> {
        let _turn = self.0.forecasting.lock().await;
        let ahead = self.0.send_here(JobsAhead(job.clone())).await?;
        self.0.send_here(GetForecast { ahead, job, begin }).await
    }

    /// On the leader: the nodes that are silent but not yet lost.
    pub async fn suspects(&self) -> Result<Vec<VertexId>, RpcError> {
        self.0.send_here(Suspects).await
    }

    /// On the leader: how each shard differs from the ledger.
    pub async fn audit_shards(&self) -> Result<Vec<String>, RpcError> {
        self.0.send_here(AuditShards).await
    }

    /// On the leader: the names of the shards that each server hosts.
    pub fn shards(&self) -> BTreeMap<ServerId, Vec<String>> {
        let assignment = lock(&self.0.assignment).clone();
        let mut hosted = BTreeMap::<_, Vec<_>>::new();
        if let Ok(graph) = self.0.replica.read(|ledger| ledger.graph().cloned()) {
            for (host, shard) in graph.shards().filter_map(|shard| Some((assignment.host(shard)?, shard))) {
                hosted.entry(host).or_default().push(graph.shard_name(shard).to_owned());
            }
        }
        hosted
    }
}
