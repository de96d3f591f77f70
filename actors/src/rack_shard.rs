//! The rack shard actor. It holds a copy of what is booked in one rack, and answers the allocator's placement
//! queries for it.

use std::sync::Arc;

use berth_raft::Update;
use berth_sched::ledger::StateChange;
use berth_sched::matcher::Shape;
use berth_sched::rack::Rack;
use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};

use crate::runtime::envelope::{Done, Work};

pub(crate) struct RackShard;

pub(crate) enum RackMessage {
    /// Changes from committed log entries. Each is an entry's update, and the position of the change among
    /// its events.
    Apply(Vec<(Arc<Update>, usize)>),
    /// Work from the allocator, with the compiled shape of each request in it, and the channel for the
    /// result.
    Work(Work, Vec<Arc<Shape>>, RpcReplyPort<Result<Done, String>>),
    #[cfg(test)]
    Panic,
}

impl Actor for RackShard {
    type Msg = RackMessage;
    type State = Rack;
    type Arguments = Rack;

    async fn pre_start(&self, _: ActorRef<RackMessage>, rack: Rack) -> Result<Rack, ActorProcessingErr> {
        Ok(rack)
    }

    async fn handle(
        &self,
        _: ActorRef<RackMessage>,
        message: RackMessage,
        rack: &mut Rack,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            RackMessage::Apply(changes) => {
                for (update, position) in changes {
                    if let Some(StateChange::Resources(change)) = update.events.get(position) {
                        rack.apply(change);
                    }
                }
            }
            // The bookings that a request makes are tentative. If the allocator dies before it commits them,
            // the next pass undoes them.
            RackMessage::Work(Work::Run(request), shapes, reply) => {
                _ = reply.send(rack.run(request, &shapes).map(Done::Ran))
            }
            RackMessage::Work(Work::Show, _, reply) => _ = reply.send(Ok(Done::Shown(rack.contents()))),
            #[cfg(test)]
            RackMessage::Panic => panic!("a test asked for this"),
        }
        Ok(())
    }
}
