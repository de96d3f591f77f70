//! The one envelope that actors exchange: by mailbox within a server, and over QUIC between two.

use std::time::Duration;

use berth_net::Role::Server;
use berth_net::{Fault, ServerId, call, lock};
use berth_sched::allocator::Forecast;
use berth_sched::graph::{ShardId, VertexId};
use berth_sched::job::{JobId, Ticket};
use berth_sched::matcher::Contents;
use berth_sched::queue::{Round, Wait, Waits};
use berth_sched::rack::{Answers, Script};
use berth_sched::time::Timestamp;
use berth_sched::version::{ShownSince, Since, Version};
use ractor::rpc::CallResult;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Mail, Office};
use crate::Context;
use crate::shard_assignment::Spread;

/// The longest that any actor may take over a message.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

/// A message, with the type of its reply.
pub(crate) trait Letter: Into<Envelope> {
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
            fn office(&self) -> Office {
                match self {
                    $(Self::$letter(_) => Office::$office,)*
                }
            }
        }

        $(impl From<$letter> for Envelope {
            fn from(letter: $letter) -> Self {
                Self::$letter(letter)
            }
        }

        impl Letter for $letter {
            type Reply = $reply;

            fn unwrap(reply: Reply) -> Option<$reply> {
                if let Reply::$letter(reply) = reply { Some(reply) } else { None }
            }
        })*
    };
}

letters! {
    Schedule to Allocator -> Waits;
    Foresee to Allocator -> Forecast;
    AuditShards to Allocator -> Vec<String>;
    Batch to ShardHost -> Option<Vec<(ShardId, Done)>>;
    Reasons to QueueManager -> Vec<Option<Wait>>;
    Ahead to QueueManager -> Round;
    Heard to Liveness -> Confirmed;
    Suspects to Liveness -> Vec<VertexId>;
}

call!(Envelope, "actors" -> Reply, by Server(_));

/// Plan these jobs, commit the grants, and say why the rest wait.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Schedule(pub(crate) Round);

/// The jobs that a pass would look at before this one.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Ahead(pub(crate) Ticket);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Foresee {
    pub(crate) ahead: Round,
    pub(crate) job: Ticket,
    pub(crate) begin: Timestamp,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct AuditShards;

/// Work for all the shards on one server. The reply is `None` if some are past `index` already.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Batch {
    pub(crate) epoch: Epoch,
    /// The shards answer as of exactly this log index, so that a replica's lag changes nothing.
    pub(crate) index: u64,
    pub(crate) spread: Spread,
    pub(crate) work: Vec<(ShardId, Work)>,
    /// The newest that its sender knows. Releases may match differently, so a host takes only its own release's work.
    #[serde(with = "Since::<2>")]
    pub(crate) version: Version,
}

/// Names a pass. A batch from an earlier one is dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Epoch {
    pub(crate) term: u64,
    /// openraft lets a higher id take over within a term.
    pub(crate) leader: ServerId,
    pub(crate) pass: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Work {
    Run(Script),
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
pub(crate) struct Heard {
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
    pub(crate) async fn send<L: Letter>(
        &self,
        to: ServerId,
        letter: L,
        timeout: Duration,
    ) -> Result<L::Reply, Fault> {
        let envelope = letter.into();
        let reply = match to == self.replica.id() && !self.always_quic {
            true => self.deliver(envelope).await?,
            false => self.replica.peer(to)?.call(&envelope, timeout).await?,
        };
        L::unwrap(reply).ok_or_else(misdelivered)
    }

    pub(crate) async fn send_here<L: Letter>(&self, letter: L) -> Result<L::Reply, Fault> {
        self.send(self.replica.id(), letter, TIMEOUT).await
    }

    pub(crate) async fn deliver(&self, envelope: Envelope) -> Result<Reply, Fault> {
        let office = envelope.office();
        let actor = lock(&self.mailboxes).get(&office).cloned().ok_or(Fault::NotLeader)?;
        if let Envelope::Foresee(letter) = envelope {
            return self.foresee(letter).await.map(Reply::Foresee);
        }
        match actor.call(|reply| Mail::Letter(envelope, reply), Some(TIMEOUT)).await {
            Ok(CallResult::Success(reply)) => reply,
            _ => Err(Fault::unavailable(format!("the {office:?} actor did not answer"))),
        }
    }
}

pub(crate) fn misdelivered() -> Fault {
    Fault::unavailable("a message reached the wrong actor")
}
