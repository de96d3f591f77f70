//! The shard host actor. It builds this server's rack shards from this server's ledger, keeps them up to
//! date, and hands each its part of the allocator's batches.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use berth_net::RpcError;
use berth_raft::Subscription;
use berth_sched::graph::{Graph, ShardId};
use berth_sched::ledger::StateChange;
use berth_sched::matcher::Shapes;
use berth_sched::rack::Rack;
use futures_util::future::try_join_all;
use ractor::rpc::CallResult;
use ractor::{Actor, ActorId, ActorRef};

use crate::Context;
use crate::rack_shard::{RackMessage, RackShard};
use crate::runtime::envelope::{Batch, Done, Envelope, PassId, Reply, TIMEOUT, Work, misdelivered};
use crate::runtime::{Message, Worker};
use crate::shard_assignment::ShardAssignment;

/// How long a batch waits for this server to apply the log up to the batch's index.
const CATCH_UP: Duration = Duration::from_millis(300);

pub(crate) struct ShardHost {
    context: Arc<Context>,
    myself: ActorRef<Message>,
    pass_id: PassId,
    hosted: Option<HostedShards>,
}

/// The rack shards on this server. All are dropped and built again if the graph changes or a change of the
/// ledger is missed.
struct HostedShards {
    graph: Arc<Graph>,
    shapes: Shapes,
    subscription: Subscription,
    /// The log index up to which the shards have been given changes.
    index: u64,
    /// The assignment under which `racks` has all of this server's shards, or `None` if some may be missing.
    assignment: Option<ShardAssignment>,
    racks: BTreeMap<ShardId, Hosted>,
}

struct Hosted {
    actor: ActorRef<RackMessage>,
    /// The log index of the ledger that the shard was copied from.
    since: u64,
}

impl Drop for Hosted {
    fn drop(&mut self) {
        self.actor.stop(None);
    }
}

impl HostedShards {
    /// Hands the shards every change up to a log index. Returns `None` if changes were missed or the graph
    /// was replaced, so that the shards must be rebuilt.
    fn advance(&mut self, index: u64) -> Option<()> {
        let mut changes_by_shard = BTreeMap::<ShardId, Vec<_>>::new();
        for update in self.subscription.drain(index)? {
            for (position, event) in update.events.iter().enumerate() {
                let change = match event {
                    StateChange::Resources(change) => change,
                    StateChange::GraphReplaced => return None,
                    _ => continue,
                };
                let is_news =
                    |shard: &ShardId| self.racks.get(shard).is_some_and(|rack| rack.since < update.index);
                for shard in change.shards(&self.graph).into_iter().filter(is_news) {
                    changes_by_shard.entry(shard).or_default().push((update.clone(), position));
                }
            }
        }
        for (shard, changes) in changes_by_shard {
            // Sending fails only if the shard has died. It is then rebuilt from the ledger, which has these
            // changes.
            let _ = self.racks.get(&shard)?.actor.cast(RackMessage::Apply(changes));
        }
        self.index = self.index.max(index);
        Some(())
    }
}

impl ShardHost {
    async fn run(&mut self, batch: Batch) -> Result<Option<Vec<(ShardId, Done)>>, RpcError> {
        if batch.version != self.context.replica.newest_version() {
            return Err(RpcError::unavailable("this server runs another release than the leader"));
        }
        if batch.pass_id < self.pass_id {
            return Err(RpcError::unavailable("the batch belongs to an earlier pass"));
        }
        self.pass_id = batch.pass_id;
        self.context.replica.wait_until_applied(batch.index, CATCH_UP).await?;
        self.hosted.take_if(|hosted| hosted.advance(batch.index).is_none());
        let Some(hosted) = self.start_and_stop_shards(batch.assignment).await? else { return Ok(None) };

        let mut calls = Vec::new();
        for (shard, work) in batch.work {
            let current = |rack: &&Hosted| rack.since.max(hosted.index) <= batch.index;
            let Some(rack) = hosted.racks.get(&shard).filter(current) else { return Ok(None) };
            let requests = if let Work::Run(request) = &work { request.requests() } else { &[] };
            let shapes = requests.iter().map(|request| hosted.shapes.get(request)).collect::<Result<_, _>>();
            let shapes = shapes.map_err(RpcError::unavailable)?;
            let actor = rack.actor.clone();
            calls.push(async move {
                match actor.call(|reply| RackMessage::Work(work, shapes, reply), Some(TIMEOUT)).await {
                    Ok(CallResult::Success(done)) => {
                        done.map(|done| (shard, done)).map_err(RpcError::unavailable)
                    }
                    _ => Err(RpcError::unavailable("a shard did not answer")),
                }
            });
        }
        try_join_all(calls).await.map(Some)
    }

    /// Starts and stops shards until this server has exactly those that the assignment gives it. Returns
    /// `None` if the ledger has a newer graph than the shards.
    async fn start_and_stop_shards(
        &mut self,
        assignment: ShardAssignment,
    ) -> Result<Option<&mut HostedShards>, RpcError> {
        let replica = &self.context.replica;
        let hosted = match &mut self.hosted {
            Some(hosted) => hosted,
            empty => {
                let (graph, subscription) = replica.read_and_subscribe(|ledger| ledger.graph().cloned());
                let graph = graph?;
                let racks = BTreeMap::new();
                empty.insert(HostedShards {
                    shapes: Shapes::new(graph.clone()),
                    graph,
                    subscription,
                    index: 0,
                    assignment: None,
                    racks,
                })
            }
        };
        if hosted.assignment.as_ref() == Some(&assignment) {
            return Ok(Some(hosted));
        }
        let is_ours = |shard: &ShardId| assignment.host(*shard) == Some(replica.id());
        hosted.racks.retain(|shard, _| is_ours(shard));
        let missing =
            hosted.graph.shards().filter(|shard| is_ours(shard) && !hosted.racks.contains_key(shard));
        let copies = replica.read(|ledger| {
            let machine =
                ledger.resource_state().ok().filter(|machine| Arc::ptr_eq(machine.graph(), &hosted.graph))?;
            Some((ledger.index(), missing.map(|shard| machine.shard(shard).clone()).collect::<Vec<_>>()))
        });
        let Some((since, copies)) = copies else { return Ok(None) };
        for copy in copies {
            let shard = copy.id();
            let started = Actor::spawn_linked(None, RackShard, Rack::new(copy), self.myself.get_cell()).await;
            hosted.racks.insert(shard, Hosted { actor: started.map_err(RpcError::unavailable)?.0, since });
        }
        hosted.assignment = Some(assignment);
        Ok(Some(hosted))
    }
}

impl Worker for ShardHost {
    const PERIOD: Duration = Duration::from_secs(3600);

    fn new(context: Arc<Context>, myself: ActorRef<Message>) -> Self {
        Self { context, myself, pass_id: PassId::default(), hosted: None }
    }

    /// Does nothing: the shards advance only when a batch names a log index.
    async fn tick(&mut self) {}

    async fn answer(&mut self, envelope: Envelope) -> Result<Reply, RpcError> {
        let Envelope::Batch(batch) = envelope else { return Err(misdelivered()) };
        self.run(batch).await.map(Reply::Batch)
    }

    fn child_stopped(&mut self, child: ActorId) {
        if let Some(hosted) = &mut self.hosted
            && hosted.racks.extract_if(.., |_, rack| rack.actor.get_id() == child).count() > 0
        {
            hosted.assignment = None;
        }
    }
}
