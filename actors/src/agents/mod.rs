//! The server's side of agents.
//!
//! `calls` answers agents on any server. `forward` and `heartbeats` pass what they say on to the leader.
//! There, `admission` allows one agent for each node, `liveness` notices silent nodes, `leases` decides when
//! a cut-off attempt has surely stopped, and `wake` reaches agents whose server has died.

mod admission;
mod calls;
mod forward;
pub(crate) mod heartbeats;
mod leases;
mod liveness;
mod wake;

pub(crate) use self::forward::{AgentMessage, Forward, Outbox};
pub(crate) use self::liveness::Liveness;
