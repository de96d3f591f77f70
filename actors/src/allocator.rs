//! The allocator: plans a round with the shards, and proposes its grants as one log entry and any preemption as another.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use berth_net::{Fault, ServerId, lock};
use berth_sched::allocator::{Allocator, Plan};
use berth_sched::graph::ShardId;
use berth_sched::job::Attempt;
use berth_sched::ledger;
use berth_sched::ledger::Command;
use berth_sched::queue::{Round, Waits};
use futures_util::future::join_all;
use ractor::ActorRef;
use tokio::time::Instant;

use crate::Context;
use crate::runtime::envelope::{Batch, Done, Envelope, Epoch, Reply, Schedule, Work, misdelivered};
use crate::runtime::{Mail, Worker, envelope};
use crate::shard_assignment::Spread;

/// A host that takes longer loses its shards for a while, so that it never stalls the queue.
const HOST_TIMEOUT: Duration = Duration::from_millis(400);
const SHUN: Duration = Duration::from_secs(2);

pub(crate) struct AllocatorActor {
    context: Arc<Context>,
    term: u64,
    allocator: Allocator,
    /// Whether this leader has applied everything that may have been committed.
    caught_up: bool,
    shunned: BTreeMap<ServerId, Instant>,
    /// The index and spread that every host was last brought to.
    warm: Option<(u64, Spread)>,
}

/// What all the batches of one pass have in common.
struct Sitting {
    epoch: Epoch,
    index: u64,
    spread: Spread,
}

impl AllocatorActor {
    fn sit(&mut self, index: u64) -> Sitting {
        let replica = &self.context.replica;
        self.shunned.retain(|_, since| since.elapsed() < SHUN);
        let mut spread = Spread { members: replica.members(), live: replica.live_members() };
        spread.live.retain(|id| !self.shunned.contains_key(id));
        lock(&self.context.spread).clone_from(&spread);
        Sitting {
            epoch: Epoch {
                term: self.term,
                leader: replica.id(),
                pass: self.context.passes.fetch_add(1, Ordering::Relaxed),
            },
            index,
            spread,
        }
    }

    /// Sends each host its shards' work in one message.
    async fn exchange(
        &mut self,
        sitting: &Sitting,
        work: Vec<(ShardId, Work)>,
    ) -> Result<Vec<(ShardId, Done)>, Fault> {
        let mut batches = BTreeMap::<ServerId, Vec<_>>::new();
        for (shard, work) in work {
            batches
                .entry(sitting.spread.host(shard).ok_or(Fault::NotLeader)?)
                .or_default()
                .push((shard, work));
        }
        self.send(sitting, batches).await
    }

    async fn send(
        &mut self,
        sitting: &Sitting,
        batches: BTreeMap<ServerId, Vec<(ShardId, Work)>>,
    ) -> Result<Vec<(ShardId, Done)>, Fault> {
        let (context, here) = (&self.context, self.context.replica.id());
        let calls = batches.into_iter().map(|(host, work)| async move {
            let batch = Batch {
                epoch: sitting.epoch,
                index: sitting.index,
                spread: sitting.spread.clone(),
                work,
                version: context.replica.newest_version(),
            };
            (
                host,
                context.send(host, batch, if host == here { envelope::TIMEOUT } else { HOST_TIMEOUT }).await,
            )
        });
        let (mut done, mut failure) = (Vec::new(), None);
        for (host, reply) in join_all(calls).await {
            match reply {
                Ok(Some(part)) => done.extend(part),
                Ok(None) => {
                    failure =
                        Some(Fault::unavailable(format!("server {host} has only just built its shards")))
                }
                Err(fault) => {
                    // A server of an older release hosts no shards, for as long as the upgrade takes.
                    if host != here && !matches!(fault, Fault::NeedsUpgrade(_)) {
                        tracing::info!(server = host, %fault, "moving a server's shards elsewhere");
                    }
                    if host != here {
                        self.shunned.insert(host, Instant::now());
                    }
                    failure = Some(Fault::unavailable(fault));
                }
            }
        }
        failure.map_or(Ok(done), Err)
    }

    async fn schedule(&mut self, round: Round) -> Result<Waits, Fault> {
        let replica = self.context.replica.clone();
        if !self.caught_up {
            replica.catch_up().await?;
            self.allocator.doubt();
        }
        let (index, mut plan) = replica.read(|ledger| {
            self.allocator.plan(ledger, &round, berth_net::now()).map(|plan| (ledger.index(), plan))
        })?;
        let sitting = self.sit(index);
        let planned = self.carry_out(&sitting, &mut plan).await;

        // Decisions made before a host failed still stand.
        let mut verdicts = plan.take_verdicts();
        self.allocator.learn(plan);
        *lock(&self.context.forecaster) = self.allocator.fork();
        self.caught_up = false;
        for command in verdicts.take_commands() {
            self.commit(command).await?;
        }
        self.caught_up = true;
        planned.map(|()| verdicts.waits)
    }

    async fn commit(&self, command: Command) -> Result<(), Fault> {
        let ledger::Reply::Granted { refused } = self.context.replica.propose(None, command).await? else {
            return Ok(());
        };
        let refusal =
            |(attempt, why): &(Attempt, String)| format!("the ledger refused job {}: {why}", attempt.job);
        refused.first().map(refusal).map_or(Ok(()), |why| Err(Fault::unavailable(why)))
    }

    async fn carry_out(&mut self, sitting: &Sitting, plan: &mut Plan) -> Result<(), Fault> {
        loop {
            let work: Vec<_> =
                plan.advance().into_iter().map(|(shard, script)| (shard, Work::Run(script))).collect();
            if work.is_empty() {
                return Ok(());
            }
            for (shard, done) in self.exchange(sitting, work).await? {
                let Done::Ran(answers) = done else { return Err(misdelivered()) };
                plan.absorb(shard, answers).map_err(Fault::unavailable)?;
            }
        }
    }

    async fn audit(&mut self) -> Result<Vec<String>, Fault> {
        let (index, machine) = self
            .context
            .replica
            .read(|ledger| ledger.machine().map(|machine| (ledger.index(), machine.clone())))?;
        let (sitting, graph) = (self.sit(index), machine.graph());
        let mut shown = BTreeMap::from_iter(
            self.exchange(&sitting, graph.shards().map(|shard| (shard, Work::Show)).collect()).await?,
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

    fn new(context: Arc<Context>, _: ActorRef<Mail>) -> Self {
        *lock(&context.forecaster) = Allocator::default();
        Self {
            term: context.replica.standing().term,
            context,
            allocator: Allocator::default().with_clock(clock),
            caught_up: false,
            shunned: BTreeMap::new(),
            warm: None,
        }
    }

    /// Keeps the shards where they belong and up to date, so that the next pass finds them ready.
    async fn tick(&mut self) {
        let Ok(index) = self.context.replica.read(|ledger| ledger.graph().map(|_| ledger.index())) else {
            return;
        };
        let sitting = self.sit(index);
        let wanted = Some((index, sitting.spread.clone()));
        if self.warm != wanted {
            let batches = sitting.spread.live.iter().map(|&host| (host, Vec::new())).collect();
            self.warm = self.send(&sitting, batches).await.ok().and(wanted);
        }
    }

    async fn answer(&mut self, envelope: Envelope) -> Result<Reply, Fault> {
        match envelope {
            Envelope::Schedule(Schedule(round)) => self.schedule(round).await.map(Reply::Schedule),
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
