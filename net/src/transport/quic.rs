//! A QUIC connection to one peer, made on demand and replaced when it dies.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use quinn::{Connection, ConnectionError};

use super::codec::MAX_FRAME;
use super::silent;
use crate::{Endpoint, Peer, RpcError, Transport, lock};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A killed peer sends nothing, and QUIC's retries back off. A new connection finds its successor sooner.
const MAX_SILENCE: Duration = Duration::from_secs(2);

pub(crate) struct Quic(Arc<Inner>);

struct Inner {
    endpoint: Endpoint,
    address: String,
    tls_name: &'static str,
    link: Mutex<Option<Link>>,
}

pub(super) struct Link {
    connection: Shared<BoxFuture<'static, Result<Connection, RpcError>>>,
    /// How many packets had arrived when a call last found that number changed, and when that was.
    heard: (u64, Instant),
}

impl Link {
    fn is_alive(&mut self) -> bool {
        match self.connection.clone().now_or_never() {
            None => true,
            Some(Err(_)) => false,
            Some(Ok(connection)) => {
                let packets = connection.stats().udp_rx.datagrams;
                if packets != self.heard.0 {
                    self.heard = (packets, Instant::now());
                }
                connection.close_reason().is_none() && self.heard.1.elapsed() < MAX_SILENCE
            }
        }
    }
}

impl Transport for Quic {
    fn exchange<'a>(&'a self, frame: &'a [u8]) -> BoxFuture<'a, Result<Vec<u8>, RpcError>> {
        self.send(frame).boxed()
    }
}

impl Quic {
    pub(crate) fn peer(endpoint: Endpoint, address: &str, tls_name: &'static str) -> Peer {
        let inner = Inner { endpoint, address: address.to_owned(), tls_name, link: Mutex::new(None) };
        Peer::new(address, Self(Arc::new(inner)))
    }

    async fn send(&self, frame: &[u8]) -> Result<Vec<u8>, RpcError> {
        let connection = self.connection().await?;
        let exchange = async {
            let (mut send, mut receive) = connection.open_bi().await?;
            // A peer that refuses a frame stops reading it, and says why in its reply.
            let _ = send.write_all(frame).await;
            drop(send);
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>(receive.read_to_end(MAX_FRAME).await?)
        };
        // A refused client certificate shows only now, as the reason why the connection closed.
        exchange.await.map_err(|error| match connection.close_reason() {
            Some(reason) => self.0.closed(&reason),
            None => self.0.unavailable(error),
        })
    }

    fn connection(&self) -> Shared<BoxFuture<'static, Result<Connection, RpcError>>> {
        let mut link = lock(&self.0.link);
        link.take_if(|link| !link.is_alive());
        let link = link.get_or_insert_with(|| {
            // On its own task, a handshake outlives callers whose deadlines are shorter than it is.
            let task = self.0.endpoint.runtime.spawn(self.0.clone().connect());
            let connection =
                task.map(|joined| joined.unwrap_or_else(|error| Err(RpcError::unavailable(error))));
            Link { connection: connection.boxed().shared(), heard: (0, Instant::now()) }
        });
        link.connection.clone()
    }
}

impl Inner {
    async fn connect(self: Arc<Self>) -> Result<Connection, RpcError> {
        let connect = async {
            let has_v6 = self.endpoint.address().is_ok_and(|own| own.is_ipv6());
            let found =
                tokio::net::lookup_host(&self.address).await.map_err(|error| self.unavailable(error))?;
            let address =
                found.filter(|address| has_v6 || address.is_ipv4()).min_by_key(|address| address.is_ipv6());
            let address = address.ok_or_else(|| self.unavailable("the name has no usable address"))?;
            let connecting = self.endpoint.quic.connect_with(self.endpoint.tls(), address, self.tls_name);
            let connecting = connecting.map_err(|error| self.unavailable(error))?;
            connecting.await.map_err(|error| self.closed(&error))
        };
        tokio::time::timeout(CONNECT_TIMEOUT, connect).await.unwrap_or_else(|_| Err(silent(&self.address)))
    }

    fn unavailable(&self, why: impl std::fmt::Display) -> RpcError {
        RpcError::Unavailable(format!("{}: {why}", self.address))
    }

    fn closed(&self, error: &ConnectionError) -> RpcError {
        if !is_untrusted(error) {
            return self.unavailable(error);
        }
        RpcError::Untrusted(format!("TLS with {} failed ({error})", self.address))
    }
}

/// Whether TLS itself refused. QUIC gives its alerts the codes 0x100 to 0x1ff.
pub(crate) fn is_untrusted(error: &ConnectionError) -> bool {
    let code = match error {
        ConnectionError::TransportError(error) => error.code,
        ConnectionError::ConnectionClosed(close) => close.error_code,
        _ => return false,
    };
    u64::from(code) >> 8 == 1
}
