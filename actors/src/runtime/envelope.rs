//! The one envelope that actors exchange: by mailbox within a server, and over QUIC between two.

use std::time::Duration;

use berth_net::Role::Server;
use berth_net::{RpcError, ServerId, call, lock};
use berth_sched::allocator::Forecast;
use berth_sched::graph::{ShardId, VertexId};
use berth_sched::job::{JobId, QueuedJob};
use berth_sched::matcher::Contents;
use berth_sched::queue::{PassJobs, PendingReason, PendingReasons};
use berth_sched::rack::{Answers, RackRequest};
use berth_sched::time::Timestamp;
use berth_sched::version::{ShownSince, Since, Version};
use ractor::rpc::CallResult;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{ActorKind, Message};
use crate::Context;
use crate::shard_assignment::ShardAssignment;

/// The longest that any actor may take over a message.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

/// A message, with the type of its reply.
pub(crate) trait ActorCall: Into<Envelope> {
    type Reply;

    fn unwrap(reply: Reply) -> Option<Self::Reply>;
}

macro_rules! letters {
    ($($letter:ident to $office:ident -> $reply:ty;)*) => {
        #[derive(Debug, Serialize, Deserialize)]
        pub(crate) enum Envelope {
            $($letter($letter),)*
        }

        #[derive(Debug, Serialize, Deserialize)]
        pub(crate) enum Reply {
            $($letter($reply),)*
        }

        impl Envelope {
            fn office(&self) -> ActorKind {
                match self {
                    $(Self::$letter(_) => ActorKind::$office,)*
                }
            }
        }

        $(impl From<$letter> for Envelope {
            fn from(letter: $letter) -> Self {
                Self::$letter(letter)
            }
        }

        impl ActorCall for $letter {
            type Reply = $reply;

            fn unwrap(reply: Reply) -> Option<$reply> {
                if let Reply::$letter(reply) = reply { Some(reply) } else { None }
            }
        })*
    };
}

letters! {
    Schedule to Allocator -> PendingReasons;
    GetForecast to Allocator -> Forecast;
    AuditShards to Allocator -> Vec<String>;
    Batch to ShardHost -> Option<Vec<(ShardId, Done)>>;
    Reasons to QueueManager -> Vec<Option<PendingReason>>;
    JobsAhead to QueueManager -> PassJobs;
    Heartbeats to Liveness -> Confirmed;
    Suspects to Liveness -> Vec<VertexId>;
}

call!(Envelope, "actors" -> Reply, by Server(_));

/// Plan these jobs, commit the grants, and say why the rest wait.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Schedule(pub(crate) PassJobs);

/// The jobs that a pass would look at before this one.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct JobsAhead(pub(crate) QueuedJob);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct GetForecast {
    pub(crate) ahead: PassJobs,
    pub(crate) job: QueuedJob,
    pub(crate) begin: Timestamp,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct AuditShards;

/// Work for all the shards on one server. The reply is `None` if some are past `index` already.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Batch {
    pub(crate) epoch: PassId,
    /// The shards answer as of exactly this log index, so that a replica's lag changes nothing.
    pub(crate) index: u64,
    pub(crate) assignment: ShardAssignment,
    pub(crate) work: Vec<(ShardId, Work)>,
    /// The newest that its sender knows. Releases may match differently, so a host takes only its own release's work.
    #[serde(with = "Since::<2>")]
    pub(crate) version: Version,
}

/// Names a pass. A batch from an earlier one is dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct PassId {
    pub(crate) term: u64,
    /// openraft lets a higher id take over within a term.
    pub(crate) leader: ServerId,
    pub(crate) pass: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Work {
    Run(RackRequest),
    Show,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Done {
    Ran(Answers),
    Shown(Contents),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Reasons(pub(crate) Vec<JobId>);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Heartbeats {
    pub(crate) nodes: Vec<VertexId>,
    /// For each of them, the newest format version that both its agent and the sender know.
    #[serde(with = "ShownSince::<2>")]
    pub(crate) versions: Vec<Version>,
    /// For each of them, its agent's process and the log index of the orders that this has.
    #[serde(with = "ShownSince::<2>")]
    pub(crate) agents: Vec<(Uuid, u64)>,
}

/// For each node that was heard, whether its leases are renewed.
#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Confirmed(#[serde(with = "ShownSince::<2>")] pub(crate) Vec<bool>);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Suspects;

impl Context {
    pub(crate) async fn send<L: ActorCall>(
        &self,
        to: ServerId,
        call: L,
        timeout: Duration,
    ) -> Result<L::Reply, RpcError> {
        let envelope = call.into();
        let reply = if to == self.replica.id() && !self.always_quic {
            self.deliver(envelope).await?
        } else {
            self.replica.peer(to)?.call(&envelope, timeout).await?
        };
        L::unwrap(reply).ok_or_else(misdelivered)
    }

    pub(crate) async fn send_here<L: ActorCall>(&self, call: L) -> Result<L::Reply, RpcError> {
        self.send(self.replica.id(), call, TIMEOUT).await
    }

    pub(crate) async fn deliver(&self, envelope: Envelope) -> Result<Reply, RpcError> {
        let kind = envelope.office();
        let actor = lock(&self.mailboxes).get(&kind).cloned().ok_or(RpcError::NotLeader)?;
        if let Envelope::GetForecast(call) = envelope {
            return self.foresee(call).await.map(Reply::GetForecast);
        }
        match actor.call(|reply| Message::Call(envelope, reply), Some(TIMEOUT)).await {
            Ok(CallResult::Success(reply)) => reply,
            _ => Err(RpcError::unavailable(format!("the {kind:?} actor did not answer"))),
        }
    }
}

pub(crate) fn misdelivered() -> RpcError {
    RpcError::unavailable("a message reached the wrong actor")
}
