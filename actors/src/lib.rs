//! The actors of one server. Each unpacks messages and calls `berth_sched`, which makes the decisions.
//!
//! Every server runs a `queue_manager`, and a `shard_host` with a `rack_shard` for each rack that it is
//! assigned. The leader also runs the `allocator`, the `housekeeper` and the liveness actor in `agents`.
//! `runtime` starts, restarts and connects them. No actor holds anything that a restart cannot rebuild from
//! the ledger.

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
use self::agents::{DeadServers, Deliveries, Outbox, heartbeats};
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
    /// The inventory from this server's config. It is installed if this server leads a cluster that has none
    /// yet.
    inventory: Option<Inventory>,
    mailboxes: Mutex<BTreeMap<ActorKind, ActorRef<Message>>>,
    /// Set by tests, to send even messages within one server over the network, which shows that all of them
    /// can be encoded.
    always_quic: bool,
    /// The number of the next scheduling pass. It is kept here so that it goes on rising when the allocator
    /// restarts, since shards drop batches of earlier passes.
    passes: AtomicU64,
    leader: watch::Sender<Option<ServerId>>,
    /// The Raft term in which this server leads, or `None` if it does not. It is set once the leader's actors
    /// have started.
    leading: watch::Sender<Option<u64>>,
    assignment: Mutex<ShardAssignment>,
    heartbeats: Mutex<HeartbeatBuffer>,
    dead_servers: watch::Sender<DeadServers>,
    deliveries: Deliveries,
    outbox: Outbox,
    waiters: Waiters,
    agent_versions: Mutex<AgentVersions>,
    /// A copy of the allocator as of its last pass, from which forecasts start. `forecasting` lets one run at
    /// a time.
    forecaster: Mutex<Allocator>,
    forecasting: tokio::sync::Mutex<()>,
    /// On the leader: for each job that ends with its client, such as `berth alloc`, when that client last
    /// called.
    clients: Mutex<BTreeMap<JobId, Instant>>,
    /// On the leader: for each node, when a second agent last asked to be admitted and was told to wait.
    second_agents: Mutex<BTreeMap<String, Instant>>,
}

impl Actors {
    /// Starts the actors on the current runtime. Matching can occupy a thread for long, so use another
    /// runtime than Raft's.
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
            dead_servers: watch::Sender::default(),
            deliveries: Deliveries::default(),
            outbox: Outbox::default(),
            waiters: Waiters::default(),
            agent_versions: Mutex::default(),
            forecaster: Mutex::default(),
            forecasting: tokio::sync::Mutex::default(),
            clients: Mutex::default(),
            second_agents: Mutex::default(),
        });
        Actor::spawn(None, supervisor::ActorSupervisor(context.clone()), ()).await?;
        Ok(Self(context))
    }

    /// Passes heartbeats to the leader, follows which servers have died, and wakes the calls that wait for a
    /// job or a node to change. It never returns. Run it on a runtime where matching cannot delay it.
    pub async fn relay(self) {
        let context = &self.0;
        tokio::join!(
            heartbeats::relay(context),
            context.follow_dead_servers(),
            context.waiters.follow_ledger(&context.replica)
        );
    }

    /// Waits until `condition` is true, checking it whenever the job changes. Returns false if the timeout
    /// came first.
    pub async fn await_job(&self, job: JobId, timeout: Duration, condition: impl Fn() -> bool) -> bool {
        self.0.waiters.wait(Topic::Job(job), timeout, condition).await
    }

    /// On the leader: why each of these jobs is pending, or `None` for a job that no pass has reached yet.
    pub async fn reasons(&self, jobs: Vec<JobId>) -> Result<Vec<Option<PendingReason>>, RpcError> {
        self.0.send_here(Reasons(jobs)).await
    }

    /// On the leader: when and where a job would start. The job need not have been submitted.
    pub async fn forecast(&self, job: QueuedJob, begin: Timestamp) -> Result<Forecast, RpcError> {
        let _turn = self.0.forecasting.lock().await;
        let ahead = self.0.send_here(JobsAhead(job.clone())).await?;
        self.0.send_here(GetForecast { ahead, job, begin }).await
    }

    /// On the leader, under format version 1: the nodes that are silent but not yet lost. Later versions keep
    /// that in the ledger.
    pub async fn suspects(&self) -> Result<Vec<VertexId>, RpcError> {
        self.0.send_here(Suspects).await
    }

    /// On the leader: a description of each difference between a rack shard and the ledger.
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
