//! The allocator: plans a round with the shards, and proposes its grants as one log entry and any preemption as another.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use berth_net::{RpcError, ServerId, lock};
use berth_sched::allocator::{Allocator, Pass};
use berth_sched::graph::ShardId;
use berth_sched::job::Attempt;
use berth_sched::ledger;
use berth_sched::ledger::Command;
use berth_sched::queue::{PassJobs, PendingReasons};
use futures_util::future::join_all;
use ractor::ActorRef;
use tokio::time::Instant;

use crate::Context;
use crate::runtime::envelope::{Batch, Done, Envelope, PassId, Reply, Schedule, Work, misdelivered};
use crate::runtime::{Message, Worker, envelope};
use crate::shard_assignment::ShardAssignment;

/// A host that takes longer loses its shards for a while, so that it never stalls the queue.
const HOST_TIMEOUT: Duration = Duration::from_millis(400);
const SHUN: Duration = Duration::from_secs(2);

pub(crate) struct AllocatorActor {
    context: Arc<Context>,
    term: u64,
    allocator: Allocator,
    /// Whether this leader has applied everything that may have been committed.
    caught_up: bool,
    excluded: BTreeMap<ServerId, Instant>,
    /// The index and spread that every host was last brought to.
    warm: Option<(u64, ShardAssignment)>,
}

/// What all the batches of one pass have in common.
struct PassContext {
    epoch: PassId,
    index: u64,
    assignment: ShardAssignment,
}

impl AllocatorActor {
    fn sit(&mut self, index: u64) -> PassContext {
        let replica = &self.context.replica;
        self.excluded.retain(|_, since| since.elapsed() < SHUN);
        let mut assignment = ShardAssignment { members: replica.members(), live: replica.live_members() };
        assignment.live.retain(|id| !self.excluded.contains_key(id));
        lock(&self.context.assignment).clone_from(&assignment);
        PassContext {
            epoch: PassId {
                term: self.term,
                leader: replica.id(),
                pass: self.context.passes.fetch_add(1, Ordering::Relaxed),
            },
            index,
            assignment,
        }
    }

    /// Sends each host its shards' work in one message.
    async fn exchange(
        &mut self,
        pass_context: &PassContext,
        work: Vec<(ShardId, Work)>,
    ) -> Result<Vec<(ShardId, Done)>, RpcError> {
        let mut batches = BTreeMap::<ServerId, Vec<_>>::new();
        for (shard, work) in work {
            batches
                .entry(pass_context.assignment.host(shard).ok_or(RpcError::NotLeader)?)
                .or_default()
                .push((shard, work));
        }
        self.send(pass_context, batches).await
    }

    async fn send(
        &mut self,
        pass_context: &PassContext,
        batches: BTreeMap<ServerId, Vec<(ShardId, Work)>>,
    ) -> Result<Vec<(ShardId, Done)>, RpcError> {
        let context = &self.context;
        let here = self.context.replica.id();
        let calls = batches.into_iter().map(|(host, work)| async move {
            let batch = Batch {
                epoch: pass_context.epoch,
                index: pass_context.index,
                assignment: pass_context.assignment.clone(),
                work,
                version: context.replica.newest_version(),
            };
            (
                host,
                context.send(host, batch, if host == here { envelope::TIMEOUT } else { HOST_TIMEOUT }).await,
            )
        });
        let mut done = Vec::new();
        let mut failure = None;
        for (host, reply) in join_all(calls).await {
            match reply {
                Ok(Some(part)) => done.extend(part),
                Ok(None) => {
                    failure =
                        Some(RpcError::unavailable(format!("server {host} has only just built its shards")))
                }
                Err(error) => {
                    // A server of an older release hosts no shards, for as long as the upgrade takes.
                    if host != here && !matches!(error, RpcError::NeedsUpgrade(_)) {
                        tracing::info!(server = host, %error, "moving a server's shards elsewhere");
                    }
                    if host != here {
                        self.excluded.insert(host, Instant::now());
                    }
                    failure = Some(RpcError::unavailable(error));
                }
            }
        }
        failure.map_or(Ok(done), Err)
    }

    async fn schedule(&mut self, pass_jobs: PassJobs) -> Result<PendingReasons, RpcError> {
        let replica = self.context.replica.clone();
        if !self.caught_up {
            replica.catch_up().await?;
            self.allocator.invalidate();
        }
        let (index, mut pass) = replica.read(|ledger| {
            self.allocator.begin_pass(ledger, &pass_jobs, berth_net::now()).map(|pass| (ledger.index(), pass))
        })?;
        let pass_context = self.sit(index);
        let planned = self.carry_out(&pass_context, &mut pass).await;

        // Decisions made before a host failed still stand.
        let mut decisions = pass.take_decisions();
        self.allocator.learn(pass);
        *lock(&self.context.forecaster) = self.allocator.fork();
        self.caught_up = false;
        for command in decisions.take_commands() {
            self.commit(command).await?;
        }
        self.caught_up = true;
        planned.map(|()| decisions.pending_reasons)
    }

    async fn commit(&self, command: Command) -> Result<(), RpcError> {
        let ledger::Reply::Granted { refused } = self.context.replica.propose(None, command).await? else {
            return Ok(());
        };
        let refusal =
            |(attempt, why): &(Attempt, String)| format!("the ledger refused job {}: {why}", attempt.job);
        refused.first().map(refusal).map_or(Ok(()), |why| Err(RpcError::unavailable(why)))
    }

    async fn carry_out(&mut self, pass_context: &PassContext, pass: &mut Pass) -> Result<(), RpcError> {
        loop {
            let work: Vec<_> =
                pass.advance().into_iter().map(|(shard, request)| (shard, Work::Run(request))).collect();
            if work.is_empty() {
                return Ok(());
            }
            for (shard, done) in self.exchange(pass_context, work).await? {
                let Done::Ran(answers) = done else { return Err(misdelivered()) };
                pass.absorb(shard, answers).map_err(RpcError::unavailable)?;
            }
        }
    }

    async fn audit(&mut self) -> Result<Vec<String>, RpcError> {
        let (index, machine) = self
            .context
            .replica
            .read(|ledger| ledger.resource_state().map(|machine| (ledger.index(), machine.clone())))?;
        let pass_context = self.sit(index);
        let graph = machine.graph();
        let mut shown = BTreeMap::from_iter(
            self.exchange(&pass_context, graph.shards().map(|shard| (shard, Work::Show)).collect()).await?,
        );
        let mut found = Vec::new();
        for shard in graph.shards() {
            let Some(Done::Shown(contents)) = shown.remove(&shard) else { return Err(misdelivered()) };
            let differences = machine.shard(shard).contents().differences(&contents, graph);
            found.extend(
                differences.into_iter().map(|what| format!("shard {}: {what}", graph.shard_name(shard))),
            );
        }
        Ok(found)
    }
}

impl Worker for AllocatorActor {
    const PERIOD: Duration = Duration::from_millis(250);

    fn new(context: Arc<Context>, _: ActorRef<Message>) -> Self {
        *lock(&context.forecaster) = Allocator::default();
        Self {
            term: context.replica.status().term,
            context,
            allocator: Allocator::default().with_clock(clock),
            caught_up: false,
            excluded: BTreeMap::new(),
            warm: None,
        }
    }

    /// Keeps the shards where they belong and up to date, so that the next pass finds them ready.
    async fn tick(&mut self) {
        let Ok(index) = self.context.replica.read(|ledger| ledger.graph().map(|_| ledger.index())) else {
            return;
        };
        let pass_context = self.sit(index);
        let wanted = Some((index, pass_context.assignment.clone()));
        if self.warm != wanted {
            let batches = pass_context.assignment.live.iter().map(|&host| (host, Vec::new())).collect();
            self.warm = self.send(&pass_context, batches).await.ok().and(wanted);
        }
    }

    async fn answer(&mut self, envelope: Envelope) -> Result<Reply, RpcError> {
        match envelope {
            Envelope::Schedule(Schedule(pass_jobs)) => self.schedule(pass_jobs).await.map(Reply::Schedule),
            Envelope::AuditShards(_) => self.audit().await.map(Reply::AuditShards),
            _ => Err(misdelivered()),
        }
    }
}

/// It is tokio's, which stands still during a pass in a simulation.
fn clock() -> Duration {
    static START: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);
    tokio::time::Instant::now().into_std().saturating_duration_since(*START)
}
