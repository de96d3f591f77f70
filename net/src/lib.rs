//! How berth's processes talk: typed calls over QUIC with mutual TLS, and a client that finds the leader.

pub mod api;
mod call;
mod client;
mod clock;
pub mod codec;
pub mod config;
mod endpoint;
pub mod group;
mod identity;
mod link;
mod peer;
mod quic;
#[cfg(test)]
mod tests;
pub mod view;

pub use self::call::{Call, Fault, Incoming, Responded};
pub use self::client::Client;
pub use self::clock::{now, simulate_clock};
pub use self::endpoint::Endpoint;
pub use self::identity::{Authority, Credentials, Role};
pub use self::link::Link;
pub use self::peer::{Dialer, Line, Peer};

pub type ServerId = u64;
