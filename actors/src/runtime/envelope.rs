//! The calls that actors make to one another. Each travels in an `Envelope`: by mailbox within a server, and
//! over QUIC between two.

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
use berth_sched::version::{NewIn, ShownSince, Since, Version};
use ractor::rpc::CallResult;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{ActorKind, Message};
use crate::Context;
use crate::shard_assignment::ShardAssignment;

/// The longest that any actor may take over a message.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

/// A call to an actor, with the type of its reply.
pub(crate) trait ActorCall: Into<Envelope> {
    type Reply;

    fn unwrap(reply: Reply) -> Option<Self::Reply>;
}

// Declares `Envelope` and `Reply`, with a variant for each call. A line names a call, the actor that answers
// it, and its reply.
macro_rules! actor_calls {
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
            fn actor_kind(&self) -> ActorKind {
                match self {
                    $(Self::$letter(_) => ActorKind::$office,)*
                }
            }
        }

        $(impl From<$letter> for Envelope {
            fn from(call: $letter) -> Self {
                Self::$letter(call)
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

actor_calls! {
    Schedule to Allocator -> PendingReasons;
    GetForecast to Allocator -> Forecast;
    AuditShards to Allocator -> Vec<String>;
    Batch to ShardHost -> Option<Vec<(ShardId, Done)>>;
    Reasons to QueueManager -> Vec<Option<PendingReason>>;
    JobsAhead to QueueManager -> PassJobs;
    Heartbeats to Liveness -> Confirmed;
    Suspects to Liveness -> Vec<VertexId>;
    LiveServers to Liveness -> LiveServerIds;
}

call!(Envelope, "actors" -> Reply, by Server(_));

/// Asks the allocator to run a pass over these jobs and commit its grants. The reply says why the other jobs
/// wait.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Schedule(pub(crate) PassJobs);

/// Asks the queue manager which jobs a pass would look at before this one.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct JobsAhead(pub(crate) QueuedJob);

/// Asks when and where `job` would start behind the jobs `ahead`, and no earlier than `begin`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct GetForecast {
    pub(crate) ahead: PassJobs,
    pub(crate) job: QueuedJob,
    pub(crate) begin: Timestamp,
}

/// Asks the allocator to compare every rack shard with the ledger. The reply describes each difference.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct AuditShards;

/// The allocator's work for all the shards on one server. The reply is `None` if some shard was built from a
/// later log index than `index`, and so cannot answer.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Batch {
    pub(crate) pass_id: PassId,
    /// The shards answer as of exactly this log index, so the answer does not depend on how far their server
    /// has applied the log.
    pub(crate) index: u64,
    pub(crate) assignment: ShardAssignment,
    pub(crate) work: Vec<(ShardId, Work)>,
    /// The newest format version that the sender knows. Releases may place jobs differently, so a server
    /// refuses a batch from another release.
    #[serde(with = "Since::<2>")]
    pub(crate) version: Version,
}

/// Identifies a scheduling pass. Ids rise from pass to pass and from leader to leader, and a shard host
/// refuses a batch from an earlier pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct PassId {
    pub(crate) term: u64,
    /// A term alone is not enough, because openraft lets a server with a higher id take over within a term.
    pub(crate) leader: ServerId,
    pub(crate) pass: u64,
}

/// What the allocator asks of one shard: to run placement queries and bookings, or to show its contents for
/// an audit.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Work {
    Run(RackRequest),
    Show,
}

/// A shard's result for the `Work` of the same position.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Done {
    Ran(Answers),
    Shown(Contents),
}

/// Asks the queue manager why each of these jobs is pending.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Reasons(pub(crate) Vec<JobId>);

/// The heartbeats that one server has gathered from its agents, sent to the leader.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Heartbeats {
    pub(crate) nodes: Vec<VertexId>,
    /// For each of `nodes`, the newest format version that both its agent and the sending server know.
    #[serde(with = "ShownSince::<2>")]
    pub(crate) versions: Vec<Version>,
    /// For each of `nodes`, the id of its agent's process, and the log index of the orders that the agent
    /// has.
    #[serde(with = "ShownSince::<2>")]
    pub(crate) agents: Vec<(Uuid, u64)>,
}

/// The leader's reply to `Heartbeats`: for each node, whether its leases were renewed.
#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Confirmed(#[serde(with = "ShownSince::<2>")] pub(crate) Vec<bool>);

/// Asks the liveness actor which nodes are silent but not yet lost.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Suspects;

/// Asks the liveness actor which servers answer the leader.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct LiveServers(#[serde(with = "NewIn::<2>")] pub(crate) ());

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct LiveServerIds(#[serde(with = "NewIn::<2>")] pub(crate) Vec<ServerId>);

impl Context {
    /// Calls an actor on a server, which may be this one. The timeout applies only to another server.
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

    /// Calls an actor on the leader, and gives up as soon as that server no longer leads.
    pub(crate) async fn send_to_leader<L: ActorCall>(
        &self,
        call: L,
        timeout: Duration,
    ) -> Result<L::Reply, RpcError> {
        let mut known = self.leader.subscribe();
        let leader = known.borrow_and_update().ok_or(RpcError::NotLeader)?;
        // The timeout covers a call to this server too: a leader that has lost its quorum may be stuck in a proposal.
        let reply = tokio::time::timeout(timeout, self.send(leader, call, timeout));
        tokio::select! {
            biased;
            _ = known.wait_for(|known| *known != Some(leader)) => Err(RpcError::NotLeader),
            reply = reply => reply.unwrap_or(Err(RpcError::NotLeader)),
        }
    }

    /// Hands a call to the actor on this server that answers it. A missing actor means that this server does
    /// not lead.
    pub(crate) async fn deliver(&self, envelope: Envelope) -> Result<Reply, RpcError> {
        let kind = envelope.actor_kind();
        let actor = lock(&self.mailboxes).get(&kind).cloned().ok_or(RpcError::NotLeader)?;
        if let Envelope::GetForecast(call) = envelope {
            return self.run_forecast(call).await.map(Reply::GetForecast);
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
