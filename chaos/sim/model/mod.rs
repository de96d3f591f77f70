//! What stands in for processes, wires and people. The decisions within are berth's own.

mod agent;
mod attempt;
mod front;
mod ground_truth;
mod leases;
mod network;
pub(crate) mod operator;
mod process_run;
pub(crate) mod rollout;
mod server;
mod user;

pub(crate) use self::agent::Node;
pub(crate) use self::ground_truth::{End, GroundTruth, Mishap};
pub(crate) use self::network::{Host, IDLE, Network};
pub(crate) use self::operator::operator;
pub(crate) use self::rollout::rollout;
pub(crate) use self::server::Servers;
pub(crate) use self::user::{NewJob, User};
