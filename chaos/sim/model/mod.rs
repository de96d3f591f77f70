//! What stands in for processes, wires and people. The decisions within are berth's own.

mod agent;
mod attempt;
mod floor;
mod front;
mod leases;
mod life;
mod network;
mod operator;
mod rollout;
mod server;
mod user;

pub(crate) use self::agent::Node;
pub(crate) use self::floor::{End, Floor, Mishap};
pub(crate) use self::network::{Host, IDLE, Network};
pub(crate) use self::operator::operator;
pub(crate) use self::rollout::rollout;
pub(crate) use self::server::Servers;
pub(crate) use self::user::{NewJob, User};
