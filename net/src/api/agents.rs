//! The calls between agents and servers: orders, reports, heartbeats and leases.

use std::time::Duration;

use berth_sched::agent::lease::Uptime;
use berth_sched::agent::{Identity, Inspection, Orders, Report};
use berth_sched::job::Attempt;
use berth_sched::ledger::Health;
use berth_sched::version::{NewIn, ShownSince, Version};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Role::{Agent, Login, Server, Simulator};
use crate::call;

/// An agent's first call: it asks the leader to admit it as its node's only agent. The reply also gives a log
/// index that is later than all the orders that the node has had before.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub node: String,
    #[serde(with = "ShownSince::<2>")]
    pub identity: Identity,
}

/// The leader's reply to a [`Hello`] from an agent that it admits.
#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    /// The agent ignores orders from before this log index, so that a lagging server cannot revive finished
    /// work.
    pub min_index: u64,
    /// The first heartbeat interval; see [`Watched::poll_timeout`].
    pub poll_timeout: Duration,
    /// The cluster's format version.
    #[serde(with = "ShownSince::<2>")]
    pub version: Version,
}

call!(Hello, "hello" -> Welcome, by role if call => role.speaks_for(&call.node));

/// An agent's long poll for new orders, at any server. Each call is also the agent's heartbeat.
#[derive(Debug, Serialize, Deserialize)]
pub struct Watch {
    pub node: String,
    /// The agent wants no orders from before this log index.
    pub min_index: u64,
    /// Whether the agent has all of its orders as of `min_index`. If so, the server replies early only when
    /// they change.
    pub current: bool,
    /// The attempts that the agent already knows of.
    pub known: Vec<Attempt>,
    /// How long the server may wait for new orders before it replies without any.
    pub poll_timeout: Duration,
    /// The id of the agent's process, from its [`Identity`]. It must be the process that the leader has
    /// admitted.
    #[serde(with = "ShownSince::<2>")]
    pub process: Uuid,
    /// When the agent sent this call, by its node's clock. It comes back in [`Watched::confirmed`].
    #[serde(with = "ShownSince::<2>")]
    pub sent: Uptime,
}

/// A server's reply to a [`Watch`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Watched {
    /// The node's desired state, or `None` if that has not changed.
    pub orders: Option<Orders>,
    /// The `poll_timeout` for the next [`Watch`], and so the heartbeat interval. It is longer in a larger
    /// cluster.
    pub poll_timeout: Duration,
    /// A number that rises whenever a server joins or leaves, so that the agent knows when to fetch their
    /// addresses.
    pub membership_version: u64,
    /// When the agent sent the latest heartbeat that a leader with a quorum has received, if there is one.
    /// The node's leases count from that time.
    #[serde(with = "ShownSince::<2>")]
    pub confirmed: Option<Uptime>,
}

call!(Watch, "watch" -> Watched, by role if call => role.speaks_for(&call.node));

/// Asks a witness, which is an agent, whether it has had no word from a leader for `silence`. A reply of
/// `true` counts toward the majority that renews the caller's leases.
#[derive(Debug, Serialize, Deserialize)]
pub struct AskWitness {
    /// The witness's node.
    #[serde(with = "NewIn::<2>")]
    pub node: String,
    pub silence: Duration,
}

call!(AskWitness, "ask-witness" -> bool, by Agent(_) | Simulator);

/// Asks a witness how much time has surely passed since it last helped to renew any lease. The leader needs
/// this to tell that a lost node's leases have run out.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShowWitness {
    /// The witness's node.
    #[serde(with = "NewIn::<2>")]
    pub node: String,
}

call!(ShowWitness, "witness" -> Duration, by Server(_));

/// Asks any server whether some node's agent listens at this address. The relay checks this before it
/// forwards a user's call there.
#[derive(Debug, Serialize, Deserialize)]
pub struct IsAgent(#[serde(with = "NewIn::<2>")] pub String);

call!(IsAgent, "is-agent" -> bool, by Agent(_) | Login(_) | Simulator);

/// An agent's long poll at a second server, its standby, which replies `true` if the server that the agent
/// uses has died. The poll also keeps a connection open, so that the agent can then move without a handshake.
#[derive(Debug, Serialize, Deserialize)]
pub struct StandBy {
    #[serde(with = "NewIn::<2>")]
    pub node: String,
    /// The address of the server that the agent uses.
    pub server: String,
    /// How long the standby waits before it replies `false`.
    pub poll_timeout: Duration,
}

impl StandBy {
    /// The longest that a standby waits. It is less than the two minutes after which a silent connection is closed.
    pub const MAX_POLL_TIMEOUT: Duration = Duration::from_secs(105);
}

call!(StandBy, "stand-by" -> bool, by role if call => role.speaks_for(&call.node));

/// The leader's notice to an agent that it has new orders, in case the server that the agent polls has died
/// while the agent had no standby.
#[derive(Debug, Serialize, Deserialize)]
pub struct WakeAgent {
    pub node: String,
    /// The log index as of which the new orders exist.
    pub index: u64,
    /// The leader's address, to which the agent moves if its own server does not deliver the orders.
    pub leader: String,
}

call!(WakeAgent, "nudge" -> (), by Server(_));

/// Sends an agent's report on its attempts to any server, which forwards it to the leader. A reply means that
/// the report is committed.
#[derive(Debug, Serialize, Deserialize)]
pub struct SendReport {
    pub node: String,
    pub report: Report,
}

call!(SendReport, "tell" -> (), by role if call => role.speaks_for(&call.node));

/// Asks a node's agent what it really has: its attempts, and the SSD shares on its rack's storage.
#[derive(Debug, Serialize, Deserialize)]
pub struct Inspect {
    pub node: String,
}

call!(Inspect, "inspect" -> Inspection, by Server(_));

/// Tells the leader about a node's health. The reply says whether that has changed the node's record.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReportHealth {
    #[serde(with = "NewIn::<2>")]
    pub node: String,
    pub agent: Identity,
    pub health: Health,
}

call!(ReportHealth, "health" -> bool, by Agent(node) if call => *node == call.node);
