//! Turns a `Worker` into a ractor actor, so that each actor's own file has only its logic.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use berth_net::RpcError;
use berth_sched::queue::PendingReasons;
use ractor::rpc::CallResult;
use ractor::{Actor, ActorCell, ActorId, ActorProcessingErr, ActorRef, SpawnErr, SupervisionEvent};

use super::Message;
use super::envelope::{Envelope, Reply, misdelivered};
use crate::Context;

/// An actor's state and logic: what it does on each tick, and how it answers calls.
pub(crate) trait Worker: Send + Sized + 'static {
    /// The longest time between ticks.
    const PERIOD: Duration;
    /// Whether the actor also ticks as soon as the ledger changes, while this server leads.
    const EAGER: bool = false;

    fn new(context: Arc<Context>, myself: ActorRef<Message>) -> Self;

    fn tick(&mut self) -> impl Future<Output = ()> + Send;

    fn answer(&mut self, _: Envelope) -> impl Future<Output = Result<Reply, RpcError>> + Send {
        async { Err(misdelivered()) }
    }

    /// Receives the outcome of a scheduling pass. Only the queue manager gets these.
    fn decided(&mut self, _: Result<PendingReasons, RpcError>) {}

    fn child_stopped(&mut self, _: ActorId) {}
}

/// The ractor actor that ticks a `Worker` and hands it its messages.
pub(crate) struct ActorRunner<W>(PhantomData<fn() -> W>);

impl<W: Worker> ActorRunner<W> {
    /// Starts the actor under a supervisor. It has no ractor name, because those are global and tests run
    /// several servers in one process.
    pub(crate) async fn start(
        context: Arc<Context>,
        supervisor: ActorCell,
    ) -> Result<ActorRef<Message>, SpawnErr> {
        Ok(Actor::spawn_linked(None, Self(PhantomData), context, supervisor).await?.0)
    }
}

impl<W: Worker> Actor for ActorRunner<W> {
    type Msg = Message;
    type State = W;
    type Arguments = Arc<Context>;

    async fn pre_start(
        &self,
        myself: ActorRef<Message>,
        context: Arc<Context>,
    ) -> Result<W, ActorProcessingErr> {
        let mut applied = context.replica.applied();
        let mut leading = context.leading.subscribe();
        let actor = myself.clone();
        tokio::spawn(async move {
            while let Ok(CallResult::Success(())) = actor.call(Message::Tick, None).await {
                let leads = leading.borrow().is_some();
                tokio::select! {
                    Ok(()) = applied.changed(), if W::EAGER && leads => {}
                    Ok(()) = leading.changed(), if W::EAGER => {}
                    () = tokio::time::sleep(W::PERIOD) => {}
                }
            }
        });
        Ok(W::new(context, myself))
    }

    async fn handle(
        &self,
        _: ActorRef<Message>,
        message: Message,
        worker: &mut W,
    ) -> Result<(), ActorProcessingErr> {
        // Sending a reply fails only if the caller has given up, and it then asks again.
        match message {
            Message::Call(envelope, reply) => _ = reply.send(worker.answer(envelope).await),
            Message::Tick(reply) => {
                worker.tick().await;
                let _ = reply.send(());
            }
            Message::Decided(pending_reasons) => worker.decided(pending_reasons),
            #[cfg(test)]
            Message::Panic => panic!("a test asked for this"),
        }
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<Message>,
        event: SupervisionEvent,
        worker: &mut W,
    ) -> Result<(), ActorProcessingErr> {
        if let Some(child) = stopped_child(event) {
            worker.child_stopped(child);
        }
        Ok(())
    }
}

/// The child that an event says has stopped, if any. By default ractor would stop the parent too; berth's
/// parents replace the child instead.
pub(crate) fn stopped_child(event: SupervisionEvent) -> Option<ActorId> {
    match event {
        SupervisionEvent::ActorFailed(child, error) => {
            tracing::error!(%error, "an actor failed, and restarts from the ledger");
            Some(child.get_id())
        }
        SupervisionEvent::ActorTerminated(child, ..) => Some(child.get_id()),
        _ => None,
    }
}
