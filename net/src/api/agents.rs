//! The calls between agents and servers: orders, reports, heartbeats and leases.

use std::time::Duration;

use berth_sched::agent::lease::Uptime;
use berth_sched::agent::{Identity, Inspection, Orders, Report};
use berth_sched::job::Attempt;
use berth_sched::version::{NewIn, ShownSince, Version};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Role::{Agent, Login, Server, Simulator};
use crate::call;

/// A starting agent asks the leader for a log index that all its past orders precede, and to be its node's one agent.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub node: String,
    #[serde(with = "ShownSince::<2>")]
    pub identity: Identity,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub min_index: u64,
    /// As in [`Watched`].
    pub poll_timeout: Duration,
    /// The cluster's.
    #[serde(with = "ShownSince::<2>")]
    pub version: Version,
}

call!(Hello, "hello" -> Welcome, by role if call => role.speaks_for(&call.node));

/// An agent waits at any server for new orders. This is also its heartbeat.
#[derive(Debug, Serialize, Deserialize)]
pub struct Watch {
    pub node: String,
    /// Orders from before this log index are of no use.
    pub min_index: u64,
    /// Whether the agent has the orders as of `floor`, and so wants only changes.
    pub current: bool,
    pub known: Vec<Attempt>,
    /// How long the server may wait for a change.
    pub poll_timeout: Duration,
    /// From the agent's [`Identity`].
    #[serde(with = "ShownSince::<2>")]
    pub process: Uuid,
    #[serde(with = "ShownSince::<2>")]
    pub sent: Uptime,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Watched {
    pub orders: Option<Orders>,
    /// The `hold` to ask for next. A larger cluster sends heartbeats less often.
    pub poll_timeout: Duration,
    /// It rises when the servers change.
    pub membership_version: u64,
    /// When the agent sent the last heartbeat that a leader with a quorum has taken. Leases count from then.
    #[serde(with = "ShownSince::<2>")]
    pub confirmed: Option<Uptime>,
}

call!(Watch, "watch" -> Watched, by role if call => role.speaks_for(&call.node));

/// Asks a witness whether it has heard no leader for this long. If so, it has helped to renew a lease.
#[derive(Debug, Serialize, Deserialize)]
pub struct AskWitness {
    #[serde(with = "NewIn::<2>")]
    pub node: String,
    pub silence: Duration,
}

call!(AskWitness, "ask-witness" -> bool, by Agent(_) | Simulator);

/// Asks a witness for how long it has surely helped to renew no lease.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShowWitness {
    #[serde(with = "NewIn::<2>")]
    pub node: String,
}

call!(ShowWitness, "witness" -> Duration, by Server(_));

/// Asks any server whether a node's agent listens at an address, before a user's call is relayed there.
#[derive(Debug, Serialize, Deserialize)]
pub struct IsAgent(#[serde(with = "NewIn::<2>")] pub String);

call!(IsAgent, "is-agent" -> bool, by Agent(_) | Login(_) | Simulator);

/// The leader tells an agent that it has orders as of this index, in case the server that it waits at has died.
#[derive(Debug, Serialize, Deserialize)]
pub struct WakeAgent {
    pub node: String,
    pub index: u64,
    /// The leader's address.
    pub leader: String,
}

call!(WakeAgent, "nudge" -> (), by Server(_));

/// An agent's news, to any server. The reply means that it is committed.
#[derive(Debug, Serialize, Deserialize)]
pub struct SendReport {
    pub node: String,
    pub report: Report,
}

call!(SendReport, "tell" -> (), by role if call => role.speaks_for(&call.node));

#[derive(Debug, Serialize, Deserialize)]
pub struct Inspect {
    pub node: String,
}

call!(Inspect, "inspect" -> Inspection, by Server(_));
