//! The calling side of QUIC: one connection to one peer, made on demand and replaced when it dies.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use quinn::{Connection, ConnectionError};

use super::codec::MAX_FRAME;
use super::tls::{KeepAlive, caller_config};
use super::{Endpoint, Peer, RpcError, Transport, no_answer};
use crate::lock;

/// A connection on which nothing has arrived for this long is replaced, and a handshake is given up. A killed peer
/// sends nothing, and QUIC's retransmissions back off, so a new connection reaches the restarted peer sooner than the
/// old one would fail.
const MIN_SILENCE_TIMEOUT: Duration = Duration::from_secs(2);

/// The [`Transport`] that sends each call on a QUIC stream of its own.
pub(crate) struct Quic(Arc<Inner>);

/// The part of a [`Quic`] that its handshake task shares.
struct Inner {
    endpoint: Endpoint,
    address: String,
    /// The name that the peer's certificate must carry, which says whether it is a server or an agent.
    tls_name: &'static str,
    keep_alive: KeepAlive,
    /// [`MIN_SILENCE_TIMEOUT`], or the longer time that the caller has set.
    silence_timeout: Mutex<Duration>,
    /// `None` until the first call.
    link: Mutex<Option<Link>>,
}

/// A connection that is open, or whose handshake is under way.
struct Link {
    connection: Shared<BoxFuture<'static, Result<Connection, RpcError>>>,
    /// How many packets had arrived on the connection when a call last looked.
    packets_received: u64,
    /// When a call last found that more packets had arrived.
    last_active: Instant,
}

impl Link {
    /// Whether the connection is worth using for another call. A handshake that is under way counts as alive.
    fn is_alive(&mut self, silence_timeout: Duration) -> bool {
        match self.connection.clone().now_or_never() {
            None => true,
            Some(Err(_)) => false,
            Some(Ok(connection)) => {
                let packets = connection.stats().udp_rx.datagrams;
                if packets != self.packets_received {
                    self.packets_received = packets;
                    self.last_active = Instant::now();
                }
                connection.close_reason().is_none() && self.last_active.elapsed() < silence_timeout
            }
        }
    }
}

impl Transport for Quic {
    fn exchange<'a>(&'a self, frame: &'a [u8]) -> BoxFuture<'a, Result<Vec<u8>, RpcError>> {
        self.send(frame).boxed()
    }

    fn disconnect(&self) {
        *lock(&self.0.link) = None;
    }

    fn set_silence_timeout(&self, silence_timeout: Duration) {
        *lock(&self.0.silence_timeout) = silence_timeout.max(MIN_SILENCE_TIMEOUT);
    }
}

impl Quic {
    pub(crate) fn peer(
        endpoint: Endpoint,
        address: &str,
        tls_name: &'static str,
        keep_alive: KeepAlive,
    ) -> Peer {
        let inner = Inner {
            endpoint,
            address: address.to_owned(),
            tls_name,
            keep_alive,
            silence_timeout: Mutex::new(MIN_SILENCE_TIMEOUT),
            link: Mutex::new(None),
        };
        Peer::new(address, Self(Arc::new(inner)))
    }

    async fn send(&self, frame: &[u8]) -> Result<Vec<u8>, RpcError> {
        let connection = self.connection().await?;
        let exchange = async {
            let (mut send, mut receive) = connection.open_bi().await?;
            // A peer that refuses a frame stops reading it, which fails this write. Its reply still says why.
            let _ = send.write_all(frame).await;
            drop(send);
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>(receive.read_to_end(MAX_FRAME).await?)
        };
        // If the peer has refused our certificate, that shows only here, as the reason why the connection
        // closed.
        exchange.await.map_err(|error| match connection.close_reason() {
            Some(reason) => self.0.closed(&reason),
            None => self.0.unavailable(error),
        })
    }

    /// The current connection, or a new one if there is none that is alive.
    fn connection(&self) -> Shared<BoxFuture<'static, Result<Connection, RpcError>>> {
        let silence_timeout = *lock(&self.0.silence_timeout);
        let mut link = lock(&self.0.link);
        link.take_if(|link| !link.is_alive(silence_timeout));
        let link = link.get_or_insert_with(|| {
            // The handshake runs on its own task, so that it goes on even if its first caller times out.
            let task = self.0.endpoint.runtime.spawn(self.0.clone().connect());
            let connection =
                task.map(|joined| joined.unwrap_or_else(|error| Err(RpcError::unavailable(error))));
            Link { connection: connection.boxed().shared(), packets_received: 0, last_active: Instant::now() }
        });
        link.connection.clone()
    }
}

impl Inner {
    /// Resolves the peer's address, preferring IPv4, and connects to it.
    async fn connect(self: Arc<Self>) -> Result<Connection, RpcError> {
        let connect = async {
            let has_v6 = self.endpoint.address().is_ok_and(|local| local.is_ipv6());
            let found =
                tokio::net::lookup_host(&self.address).await.map_err(|error| self.unavailable(error))?;
            let address =
                found.filter(|address| has_v6 || address.is_ipv4()).min_by_key(|address| address.is_ipv6());
            let address = address.ok_or_else(|| self.unavailable("the name has no usable address"))?;
            let config = caller_config(self.endpoint.tls(), self.keep_alive);
            let connecting = self.endpoint.quic.connect_with(config, address, self.tls_name);
            let connecting = connecting.map_err(|error| self.unavailable(error))?;
            connecting.await.map_err(|error| self.closed(&error))
        };
        let silence_timeout = *lock(&self.silence_timeout);
        let connected = tokio::time::timeout(silence_timeout, connect).await;
        connected.unwrap_or_else(|_| Err(no_answer(&self.address)))
    }

    fn unavailable(&self, why: impl std::fmt::Display) -> RpcError {
        RpcError::Unavailable(format!("{}: {why}", self.address))
    }

    /// The error for a connection that has closed: final if TLS refused it, and otherwise worth a retry.
    fn closed(&self, error: &ConnectionError) -> RpcError {
        if !is_untrusted(error) {
            return self.unavailable(error);
        }
        RpcError::Untrusted(format!("TLS with {} failed ({error})", self.address))
    }
}

/// Whether a connection failed with a TLS alert. QUIC gives those the error codes 0x100 to 0x1ff.
pub(crate) fn is_untrusted(error: &ConnectionError) -> bool {
    let code = match error {
        ConnectionError::TransportError(error) => error.code,
        ConnectionError::ConnectionClosed(close) => close.error_code,
        _ => return false,
    };
    u64::from(code) >> 8 == 1
}
