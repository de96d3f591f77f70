//! Keeps the right actors running: a shard host and a queue manager always, and the leader's for one term at a time.

use std::sync::Arc;
use std::time::Duration;

use berth_net::lock;
use berth_raft::RaftStatus;
use ractor::{Actor, ActorProcessingErr, ActorRef, SupervisionEvent};

use super::ActorKind;
use super::runner::{ActorRunner, stopped_child};
use crate::Context;
use crate::agents::Liveness;
use crate::allocator::AllocatorActor;
use crate::housekeeper::Housekeeper;
use crate::queue_manager::QueueManager;
use crate::shard_host::ShardHost;

/// Keeps an actor that fails at once from spinning.
const RESTART_DELAY: Duration = Duration::from_millis(100);

const EVERYONES: [ActorKind; 2] = [ActorKind::ShardHost, ActorKind::QueueManager];

pub(crate) struct ActorSupervisor(pub(crate) Arc<Context>);

/// The term in which this server leads, if it does.
pub(crate) struct Leading(Option<u64>);

impl Actor for ActorSupervisor {
    type Msg = Leading;
    type State = Leading;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Leading>, (): ()) -> Result<Leading, ActorProcessingErr> {
        let context = self.0.clone();
        tokio::spawn(async move {
            let replica = &context.replica;
            let view = |own: RaftStatus| (own.leader, (own.leader == Some(replica.id())).then_some(own.term));
            let mut leader = None;
            let mut term = None;
            let mut standings = replica.standings();
            while myself.cast(Leading(term)).is_ok()
                && let Ok(now) = standings.wait_for(|&own| view(own) != (leader, term)).await.map(|own| *own)
            {
                (leader, term) = view(now);
                context.leader.send_replace(leader);
            }
        });
        Ok(Leading(None))
    }

    async fn handle(
        &self,
        myself: ActorRef<Leading>,
        now: Leading,
        state: &mut Leading,
    ) -> Result<(), ActorProcessingErr> {
        lock(&self.0.mailboxes).retain(|&kind, actor| {
            if !EVERYONES.contains(&kind) {
                actor.kill();
            }
            EVERYONES.contains(&kind)
        });
        if let Some(term) = now.0 {
            tracing::info!(term, "this server leads");
        }
        *state = now;
        self.fill_offices(&myself, state).await;
        self.0.leading.send_replace(state.0);
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<Leading>,
        event: SupervisionEvent,
        state: &mut Leading,
    ) -> Result<(), ActorProcessingErr> {
        let child = stopped_child(event);
        let vacated =
            lock(&self.0.mailboxes).extract_if(.., |_, actor| Some(actor.get_id()) == child).count();
        if vacated > 0 {
            tokio::time::sleep(RESTART_DELAY).await;
            self.fill_offices(&myself, state).await;
        }
        Ok(())
    }
}

impl ActorSupervisor {
    async fn fill_offices(&self, myself: &ActorRef<Leading>, leading: &Leading) {
        use ActorKind::*;
        let offices: &[ActorKind] = match leading.0 {
            Some(_) => &[ShardHost, Allocator, QueueManager, Liveness, Housekeeper],
            None => &EVERYONES,
        };
        for &kind in offices {
            while !lock(&self.0.mailboxes).contains_key(&kind) {
                let context = self.0.clone();
                let parent = myself.get_cell();
                let started = match kind {
                    ShardHost => ActorRunner::<self::ShardHost>::start(context, parent).await,
                    Allocator => ActorRunner::<AllocatorActor>::start(context, parent).await,
                    QueueManager => ActorRunner::<self::QueueManager>::start(context, parent).await,
                    Liveness => ActorRunner::<self::Liveness>::start(context, parent).await,
                    Housekeeper => ActorRunner::<self::Housekeeper>::start(context, parent).await,
                };
                match started {
                    Ok(actor) => _ = lock(&self.0.mailboxes).insert(kind, actor),
                    Err(error) => {
                        tracing::error!(?kind, %error, "an actor did not start");
                        tokio::time::sleep(RESTART_DELAY).await;
                    }
                }
            }
        }
    }
}
