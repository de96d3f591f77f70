//! The kinds of actor, and the messages that their mailboxes hold.

use berth_net::Fault;
use berth_sched::queue::Waits;
use ractor::RpcReplyPort;

use super::envelope::{Envelope, Reply};

/// The jobs that a supervisor keeps filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Office {
    ShardHost,
    Allocator,
    QueueManager,
    Liveness,
    Steward,
}

/// Mailboxes are unbounded, but every sender waits for its reply, and senders are bounded.
pub(crate) enum Mail {
    Letter(Envelope, RpcReplyPort<Result<Reply, Fault>>),
    Tick(RpcReplyPort<()>),
    /// The allocator's reply, which the queue manager must not block on.
    Decided(Result<Waits, Fault>),
    #[cfg(test)]
    Panic,
}
