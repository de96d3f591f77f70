//! One remote process, whatever carries the calls to it.

use std::sync::Arc;
use std::time::Duration;

use berth_sched::version::Version;
use futures_util::future::BoxFuture;

use super::{WIRE, encode_call};
use crate::{Call, RpcError};

/// Carries one encoded call, and brings back its encoded reply.
pub trait Transport: Send + Sync {
    fn exchange<'a>(&'a self, frame: &'a [u8]) -> BoxFuture<'a, Result<Vec<u8>, RpcError>>;
}

/// Reaches servers and agents by their addresses.
pub trait Dialer: Send + Sync {
    fn server(&self, address: &str) -> Peer;

    fn agent(&self, address: &str) -> Peer;

    /// Tells every peer that this end is gone, so that none waits for a timeout.
    fn close(&self) {}
}

#[derive(Clone)]
pub struct Peer {
    address: Arc<str>,
    pub(crate) line: Arc<dyn Transport>,
}

impl Peer {
    pub fn new(address: &str, line: impl Transport + 'static) -> Self {
        Self { address: address.into(), line: Arc::new(line) }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub async fn call<C: Call>(&self, call: &C, timeout: Duration) -> Result<C::Reply, RpcError> {
        let reply = tokio::time::timeout(timeout, self.call_in_any_version(call)).await;
        reply.unwrap_or_else(|_| Err(silent(&self.address)))
    }

    /// An older peer refuses a version that it does not know before it runs anything, and does so in its own version.
    /// The call is then repeated in that one. Nothing is remembered, since the peer may be replaced at any time.
    async fn call_in_any_version<C: Call>(&self, call: &C) -> Result<C::Reply, RpcError> {
        let mut version = Version::NEWEST;
        loop {
            let frame = self.line.exchange(&encode_call(call, version)?).await?;
            let (format, body) = WIRE.open(&frame)?;
            match format.last::<Result<C::Reply, RpcError>>(body)? {
                Err(RpcError::Refused(_)) if format.version() < version => version = format.version(),
                reply => return reply.map_err(|error| error.read_in(format.version())),
            }
        }
    }
}

pub(crate) fn silent(address: &str) -> RpcError {
    RpcError::Unavailable(format!("{address} does not answer"))
}
