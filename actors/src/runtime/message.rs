//! The kinds of actor, and the messages that their mailboxes hold.

use berth_net::RpcError;
use berth_sched::queue::PendingReasons;
use ractor::RpcReplyPort;

use super::envelope::{Envelope, Reply};

/// The actors that the supervisor keeps running, one of each kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ActorKind {
    ShardHost,
    Allocator,
    QueueManager,
    Liveness,
    Housekeeper,
}

/// What an actor's mailbox holds. ractor's mailboxes are unbounded, but every sender waits for its reply, and
/// the number of senders is bounded.
pub(crate) enum Message {
    Call(Envelope, RpcReplyPort<Result<Reply, RpcError>>),
    Tick(RpcReplyPort<()>),
    /// The outcome of a pass. It comes to the queue manager as a message, so that the queue manager can
    /// answer calls while a pass runs.
    Decided(Result<PendingReasons, RpcError>),
    #[cfg(test)]
    Panic,
}
