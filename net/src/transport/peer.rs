//! Making calls to one remote process, whether they travel over QUIC, through the local agent, or within a
//! simulation.

use std::sync::Arc;
use std::time::Duration;

use berth_sched::version::Version;
use futures_util::future::BoxFuture;

use super::{Call, RpcError, WIRE, encode_call};

/// A way to send one encoded call to a certain peer, and to receive its encoded reply.
pub trait Transport: Send + Sync {
    fn exchange<'a>(&'a self, frame: &'a [u8]) -> BoxFuture<'a, Result<Vec<u8>, RpcError>>;

    /// Closes the connection, if there is one, once its calls have ended.
    fn disconnect(&self) {}

    /// Has a connection or a handshake given up only after this much silence, if that is longer than usual.
    fn set_silence_timeout(&self, _: Duration) {}
}

/// Makes a [`Peer`] for the server or the agent at an address. Nothing connects until the first call.
pub trait Dialer: Send + Sync {
    fn server(&self, address: &str) -> Peer;

    /// A peer for a server at which the caller always has a long poll open, and so needs no keep-alive
    /// packets.
    fn polled_server(&self, address: &str) -> Peer {
        self.server(address)
    }

    fn agent(&self, address: &str) -> Peer;

    /// Tells every peer that this process is going away, so that none waits for a timeout.
    fn close(&self) {}
}

/// A remote server or agent, on which calls can be made. Clones share one connection.
#[derive(Clone)]
pub struct Peer {
    address: Arc<str>,
    pub(crate) transport: Arc<dyn Transport>,
}

impl Peer {
    pub fn new(address: &str, transport: impl Transport + 'static) -> Self {
        Self { address: address.into(), transport: Arc::new(transport) }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Closes the connection once its calls have ended. The next call makes a new one.
    pub(crate) fn disconnect(&self) {
        self.transport.disconnect();
    }

    /// Makes a call, with no retry after a failure. No reply within `timeout` is [`RpcError::Unavailable`].
    pub async fn call<C: Call>(&self, call: &C, timeout: Duration) -> Result<C::Reply, RpcError> {
        let reply = tokio::time::timeout(timeout, self.call_in_any_version(call)).await;
        reply.unwrap_or_else(|_| Err(no_answer(&self.address)))
    }

    /// Sends a call in the newest format version. An older peer refuses that before it runs anything, with a
    /// reply in its own version, and the call is then repeated in that version. The peer's version is not
    /// remembered, because the peer may be upgraded at any time.
    async fn call_in_any_version<C: Call>(&self, call: &C) -> Result<C::Reply, RpcError> {
        let mut version = Version::NEWEST;
        loop {
            let frame = self.transport.exchange(&encode_call(call, version)?).await?;
            let (format, body) = WIRE.open(&frame)?;
            match format.last::<Result<C::Reply, RpcError>>(body)? {
                Err(RpcError::Refused(_)) if format.version() < version => version = format.version(),
                reply => return reply.map_err(|error| error.read_in(format.version())),
            }
        }
    }
}

/// The error for a peer that has not answered in time.
pub(crate) fn no_answer(address: &str) -> RpcError {
    RpcError::Unavailable(format!("{address} does not answer"))
}
