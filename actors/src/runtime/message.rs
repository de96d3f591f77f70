//! The kinds of actor, and the messages that their mailboxes hold.

use berth_net::RpcError;
use berth_sched::queue::PendingReasons;
use ractor::RpcReplyPort;

use super::envelope::{Envelope, Reply};

/// The jobs that a supervisor keeps filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ActorKind {
    ShardHost,
    Allocator,
    QueueManager,
    Liveness,
    Housekeeper,
}

/// Mailboxes are unbounded, but every sender waits for its reply, and senders are bounded.
pub(crate) enum Message {
    Call(Envelope, RpcReplyPort<Result<Reply, RpcError>>),
    Tick(RpcReplyPort<()>),
    /// The allocator's reply, which the queue manager must not block on.
    Decided(Result<PendingReasons, RpcError>),
    #[cfg(test)]
    Panic,
}
