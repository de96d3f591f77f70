//! How berth's processes talk to each other: typed calls over QUIC with mutual TLS, and a client that finds
//! the leader.
//!
//! | Folder | Holds | May import |
//! | --- | --- | --- |
//! | `transport/` | the codec, the [`Call`] trait, QUIC, TLS and certificates | no other folder |
//! | [`config`] | the config file, and settings that override it | no other folder |
//! | [`api`] | every call and its reply; start here to add one | `transport/`, `config/` |
//! | `client/` | the [`Client`], the [`AgentLink`], leases, the users' [`Relay`] | all of those |
//!
//! The files beside this one are small tools that several crates share: the wall clock (`clock`), what a
//! daemon starts with ([`daemon`]), atomic file replacement (`files`), the timeouts between agents and servers
//! (`heartbeat_interval`), one run of some work for many callers (`shared_run`), and the limits on users' writes
//! (`throttle`).

pub mod api;
mod client;
mod clock;
pub mod config;
pub mod daemon;
mod files;
mod heartbeat_interval;
mod shared_run;
#[cfg(test)]
mod tests;
mod throttle;
mod transport;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::client::{
    AgentLink, Client, KnownServers, LeaseHolder, Leases, MemberDirectory, Relay, renewal, short_socket_path,
};
pub use self::clock::{now, simulate_clock};
pub use self::files::replace_file;
pub use self::heartbeat_interval::HeartbeatInterval;
pub use self::shared_run::SharedRun;
pub use self::throttle::Throttle;
pub use self::transport::{
    Authority, Call, CertIdentity, Certificate, Credentials, Dialer, EncodedReply, Endpoint, Incoming,
    Invitation, Key, OnBehalf, Peer, PublicKey, RefusalKind, Role, RpcError, Transport, Uids, codec,
};

/// A server's number, which is also its node id in Raft.
pub type ServerId = u64;

/// Locks a mutex even if it is poisoned, so that a task that panics with the lock does not make other tasks
/// panic too.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
