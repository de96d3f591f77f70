//! How berth's processes talk: typed calls over QUIC with mutual TLS, and a client that finds the leader.

pub mod api;
mod client;
mod clock;
pub mod config;
pub mod daemon;
#[cfg(test)]
mod formats;
mod shared_run;
#[cfg(test)]
mod tests;
mod throttle;
mod transport;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::client::{
    AgentLink, Client, Directory, KnownServers, LeaseHolder, Leases, Relay, renewal, short_socket_path,
};
pub use self::clock::{now, simulate_clock};
pub use self::shared_run::SharedRun;
pub use self::throttle::Throttle;
pub use self::transport::{
    Authority, Call, CertIdentity, Certificate, Credentials, Dialer, EncodedReply, Endpoint, Incoming,
    Invitation, Key, OnBehalf, Peer, PublicKey, RefusalKind, Role, RpcError, Transport, Uids, codec,
    replace_file,
};

pub type ServerId = u64;

/// Ignores poison: a task that panicked with the lock must not take the others with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
