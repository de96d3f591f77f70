//! The server's side of agents.
//!
//! `calls` answers agents on any server, `deliveries` paces their orders, and `standby` tells other servers'
//! agents when those have died.
//! `forward` and `heartbeats` pass what agents say on to the leader. There, `admission` allows one agent for
//! each node, `liveness` notices silent nodes, `leases` decides when a cut-off attempt has surely stopped,
//! and `wake` reaches the agents of a dead server that had no standby.

mod admission;
mod calls;
mod deliveries;
mod forward;
pub(crate) mod heartbeats;
mod leases;
mod liveness;
mod standby;
mod wake;

pub(crate) use self::deliveries::Deliveries;
pub(crate) use self::forward::{AgentMessage, Forward, Outbox};
pub(crate) use self::liveness::Liveness;
pub(crate) use self::standby::DeadServers;
