//! How berth's processes talk: typed calls over QUIC with mutual TLS, and a client that finds the leader.

pub mod allocations;
pub mod api;
mod badge;
pub mod bridge;
mod call;
mod client;
mod clock;
pub mod codec;
pub mod config;
mod endpoint;
pub mod events;
mod fault;
#[cfg(test)]
mod formats;
pub mod group;
mod identity;
pub mod joining;
mod leases;
mod link;
mod moving;
pub mod overview;
mod peer;
mod quic;
mod relay;
mod servers;
mod serving;
#[cfg(test)]
mod tests;
mod throttle;
mod tls;
pub mod tokens;
mod turns;
pub mod view;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::badge::{Badge, Invitation, Role, Uids};
pub use self::call::{Call, Incoming, OnBehalf, Responded};
pub use self::client::Client;
pub use self::clock::{now, simulate_clock};
pub use self::endpoint::Endpoint;
pub use self::fault::{Fault, Ground};
pub use self::identity::{Authority, Certificate, Credentials, Key, PublicKey, replace_file};
pub use self::leases::{LeaseHolder, Leases};
pub use self::link::Link;
pub use self::peer::{Dialer, Line, Peer};
pub use self::relay::{Directory, Relay, short_socket_path};
pub use self::servers::KnownServers;
pub use self::throttle::Throttle;
pub use self::turns::Turns;

pub type ServerId = u64;

/// Ignores poison: a task that panicked with the lock must not take the others with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
