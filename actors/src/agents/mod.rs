//! The server's side of agents: their calls, their heartbeats, their leases, and noticing when one is silent.

mod admission;
mod calls;
mod forward;
pub(crate) mod heartbeats;
mod leases;
mod liveness;
mod wake;

pub(crate) use self::forward::{AgentMessage, Forward, Outbox};
pub(crate) use self::liveness::Liveness;
