//! Keeps the right actors running. Every server has a shard host and a queue manager. The leader's other
//! actors are started afresh for each Raft term.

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

/// The pause before an actor is restarted, so that one which fails at once does not use a whole core.
const RESTART_DELAY: Duration = Duration::from_millis(100);

const ON_EVERY_SERVER: [ActorKind; 2] = [ActorKind::ShardHost, ActorKind::QueueManager];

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
            let view = |status: RaftStatus| {
                (status.leader, (status.leader == Some(replica.id())).then_some(status.term))
            };
            let mut leader = None;
            let mut term = None;
            let mut standings = replica.subscribe_status();
            while myself.cast(Leading(term)).is_ok()
                && let Ok(now) =
                    standings.wait_for(|&status| view(status) != (leader, term)).await.map(|status| *status)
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
            if !ON_EVERY_SERVER.contains(&kind) {
                actor.kill();
            }
            ON_EVERY_SERVER.contains(&kind)
        });
        if let Some(term) = now.0 {
            tracing::info!(term, "this server leads");
            tokio::spawn(self.0.replica.clone().measure_takeover());
        }
        *state = now;
        self.start_missing_actors(&myself, state).await;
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
        let stopped =
            lock(&self.0.mailboxes).extract_if(.., |_, actor| Some(actor.get_id()) == child).count();
        if stopped > 0 {
            tokio::time::sleep(RESTART_DELAY).await;
            self.start_missing_actors(&myself, state).await;
        }
        Ok(())
    }
}

impl ActorSupervisor {
    async fn start_missing_actors(&self, myself: &ActorRef<Leading>, leading: &Leading) {
        use ActorKind::*;
        let kinds: &[ActorKind] = match leading.0 {
            Some(_) => &[ShardHost, Allocator, QueueManager, Liveness, Housekeeper],
            None => &ON_EVERY_SERVER,
        };
        for &kind in kinds {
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
