//! How berth's processes talk: typed calls over QUIC with mutual TLS, and a client that finds the leader.

pub mod api;
mod call;
mod client;
pub mod codec;
pub mod config;
mod endpoint;
mod identity;
mod peer;
#[cfg(test)]
mod tests;
pub mod view;

use std::time::SystemTime;

use berth_sched::time::Timestamp;

pub use self::call::{Call, Fault, Incoming, Responded};
pub use self::client::Client;
pub use self::endpoint::Endpoint;
pub use self::identity::{Authority, Credentials, Role};
pub use self::peer::Peer;

pub type ServerId = u64;

/// The wall clock.
pub fn now() -> Timestamp {
    Timestamp(0).after(Some(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()))
}
