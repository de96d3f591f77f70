//! The allocator actor, on the leader. It runs one scheduling pass at a time with the rack shards, and
//! proposes one command each for the pass's amendments, its grants and any preemption.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use berth_net::{RpcError, ServerId, lock};
use berth_sched::allocator::{Allocator, Pass};
use berth_sched::graph::ShardId;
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

/// How long another server may take over a batch. A slower one loses its shards for `EXCLUSION`, so that it
/// cannot stall the queue.
const HOST_TIMEOUT: Duration = Duration::from_millis(400);
const EXCLUSION: Duration = Duration::from_secs(2);

pub(crate) struct AllocatorActor {
    context: Arc<Context>,
    term: u64,
    allocator: Allocator,
    /// Whether this leader has applied every entry that may have been committed. It is false after a proposal
    /// whose outcome is unknown.
    caught_up: bool,
    excluded: BTreeMap<ServerId, Instant>,
    /// The log index and the assignment of shards that every server was last brought up to.
    warm: Option<(u64, ShardAssignment)>,
}

/// What all the batches of one pass have in common.
struct PassContext {
    pass_id: PassId,
    index: u64,
    assignment: ShardAssignment,
}

impl AllocatorActor {
    /// Starts a pass as of a log index: gives it the next id, and assigns the shards to the servers that are
    /// alive.
    fn start_pass(&mut self, index: u64) -> PassContext {
        let replica = &self.context.replica;
        self.excluded.retain(|_, since| since.elapsed() < EXCLUSION);
        let mut assignment = ShardAssignment { members: replica.members(), live: replica.live_members() };
        assignment.live.retain(|id| !self.excluded.contains_key(id));
        lock(&self.context.assignment).clone_from(&assignment);
        PassContext {
            pass_id: PassId {
                term: self.term,
                leader: replica.id(),
                pass: self.context.passes.fetch_add(1, Ordering::Relaxed),
            },
            index,
            assignment,
        }
    }

    /// Sends each server the work for its shards in one batch, and returns all their results.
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
                pass_id: pass_context.pass_id,
                index: pass_context.index,
                assignment: pass_context.assignment.clone(),
                work,
                version: context.replica.newest_version(),
            };
            let timeout = if host == here { envelope::TIMEOUT } else { HOST_TIMEOUT };
            (host, context.send(host, batch, timeout).await)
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
                    // `NeedsUpgrade` comes from a server of an older release. It hosts no shards during the
                    // whole upgrade, which is not worth a log line.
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

    /// Runs a pass over these jobs, commits what it decides, and returns why the other jobs wait.
    async fn schedule(&mut self, pass_jobs: PassJobs) -> Result<PendingReasons, RpcError> {
        let replica = self.context.replica.clone();
        if !self.caught_up {
            replica.catch_up().await?;
            self.allocator.invalidate();
        }
        let began = Instant::now();
        let (index, mut pass) = replica.read(|ledger| {
            self.allocator.begin_pass(ledger, &pass_jobs, berth_net::now()).map(|pass| (ledger.index(), pass))
        })?;
        let pass_context = self.start_pass(index);
        let mut exchanges = 0;
        let planned = self.carry_out(&pass_context, &mut pass, &mut exchanges).await;

        // If a server failed in the middle of the pass, the decisions made before that are still committed.
        let mut decisions = pass.take_decisions();
        self.allocator.end_pass(pass);
        *lock(&self.context.forecaster) = self.allocator.fork();
        replica.measurements().pass.observe(began.elapsed(), 1);
        let starts = decisions.starts();
        let planning = began.elapsed();
        self.caught_up = false;
        // One job's refused amendment must not keep other jobs from starting.
        let mut amended = Ok(());
        for command in decisions.take_commands() {
            if matches!(command, Command::Amend(_)) {
                amended = self.commit(command).await;
            } else {
                self.commit(command).await?;
            }
        }
        tracing::debug!(jobs = pass_jobs.len(), starts, exchanges, ?planning, committing = ?began.elapsed() - planning, "a pass has ended");
        let mut measurements = replica.measurements();
        measurements.placed_by_shards += decisions.placed_by_shards as u64;
        measurements.placed_by_leader += (starts - decisions.placed_by_shards) as u64;
        amended?;
        self.caught_up = true;
        planned.map(|()| decisions.pending_reasons)
    }

    async fn commit(&self, command: Command) -> Result<(), RpcError> {
        let ledger::Reply::Granted { refused } = self.context.replica.propose(None, command).await? else {
            return Ok(());
        };
        if let Some((attempt, why)) = refused.first() {
            return Err(RpcError::unavailable(format!("the ledger refused job {}: {why}", attempt.job)));
        }
        Ok(())
    }

    /// Exchanges requests and answers with the shards until the pass needs no more, and counts the exchanges.
    async fn carry_out(
        &mut self,
        pass_context: &PassContext,
        pass: &mut Pass,
        exchanges: &mut u32,
    ) -> Result<(), RpcError> {
        loop {
            let work: Vec<_> =
                pass.advance().into_iter().map(|(shard, request)| (shard, Work::Run(request))).collect();
            if work.is_empty() {
                return Ok(());
            }
            *exchanges += 1;
            for (shard, done) in self.exchange(pass_context, work).await? {
                let Done::Ran(answers) = done else { return Err(misdelivered()) };
                pass.receive(shard, answers).map_err(RpcError::unavailable)?;
            }
        }
    }

    /// Compares every shard with the ledger, and describes each difference.
    async fn audit(&mut self) -> Result<Vec<String>, RpcError> {
        let (index, machine) = self
            .context
            .replica
            .read(|ledger| ledger.resource_state().map(|machine| (ledger.index(), machine.clone())))?;
        let pass_context = self.start_pass(index);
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

    /// Sends each server an empty batch, so that it has its shards built and up to date before the next pass.
    async fn tick(&mut self) {
        let Ok(index) = self.context.replica.read(|ledger| ledger.graph().map(|_| ledger.index())) else {
            return;
        };
        let pass_context = self.start_pass(index);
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

/// The clock that the allocator's time budgets use. It is tokio's, so in the simulation no time passes during
/// a pass and a seed replays exactly.
fn clock() -> Duration {
    static START: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);
    tokio::time::Instant::now().into_std().saturating_duration_since(*START)
}
