//! What the `berth` binary gives to the server and to the agent when it starts one.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::Credentials;
use crate::config::Config;

/// A daemon's config and credentials, and the data directory that it has locked.
pub struct DaemonContext {
    pub config: Config,
    pub credentials: Credentials,
    pub dir: PathBuf,
    /// The daemon calls this once it listens, so that a service manager can start whatever depends on it.
    pub on_ready: fn(),
}

impl DaemonContext {
    /// The address to listen on: the config's `listen`, or else `default`.
    pub fn listen_address(&self, default: &str) -> Result<SocketAddr> {
        resolve(self.config.listen.as_deref().unwrap_or(default))
    }
}

/// An error that a restart cannot cure, such as a bad config or a daemon's removal from its cluster.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct PermanentError(anyhow::Error);

/// Wraps an error in a [`PermanentError`].
pub fn permanent(error: impl Into<anyhow::Error>) -> anyhow::Error {
    PermanentError(error.into()).into()
}

/// Resolves a `HOST:PORT` to listen on. If the host has both kinds of address, IPv4 is preferred.
pub fn resolve(address: &str) -> Result<SocketAddr> {
    let found = address.to_socket_addrs().with_context(|| format!("cannot listen on `{address}`"))?;
    found.min_by_key(SocketAddr::is_ipv6).with_context(|| format!("`{address}` has no address"))
}
