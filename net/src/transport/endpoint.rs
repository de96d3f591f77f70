//! A QUIC socket that makes calls, and may serve them too.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use quinn::crypto::rustls::QuicClientConfig;
use socket2::{Domain, Socket, Type};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::certificates::{AGENT_NAME, SERVER_NAME};
use super::handoff::Movable;
use super::quic::Quic;
use super::tls::{KeepAlive, client_config, server_config};
use super::{Certificate, Credentials, Dialer, Peer, codec};
use crate::lock;

/// The size of receive buffer to ask the kernel for.
const SOCKET_BYTES: usize = 8 << 20;

/// One UDP socket with the credentials that its QUIC connections use. Clones share the socket.
#[derive(Clone)]
pub struct Endpoint {
    pub(crate) quic: quinn::Endpoint,
    /// The TLS settings for outgoing connections. They are replaced when the certificate is renewed.
    tls: Arc<Mutex<Arc<QuicClientConfig>>>,
    /// The certificates of the trusted authorities, newest first. The first has signed this endpoint's
    /// certificate.
    pub(crate) authorities: watch::Sender<Vec<Certificate>>,
    /// Whether the endpoint accepts connections.
    listens: bool,
    /// The runtime on which the endpoint was made. Outgoing connections run there, whichever thread uses them
    /// first.
    pub(crate) runtime: Handle,
}

impl Endpoint {
    /// Binds an endpoint that accepts connections at `address`, and can make calls too.
    pub fn listen(credentials: &Credentials, address: SocketAddr) -> io::Result<Self> {
        let socket = bind(address)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot listen on {address}: {error}")))?;
        Self::new(credentials, socket, Some(server_config(credentials).map_err(io::Error::other)?))
    }

    /// Binds an endpoint as [`Self::listen`] does, but has another runtime read its socket. Packets are then taken in
    /// however many connections are waiting to run.
    pub fn listen_with_reader(
        credentials: &Credentials,
        address: SocketAddr,
        reader: &Handle,
    ) -> io::Result<Self> {
        let runtime = Handle::current();
        let _in_reader = reader.enter();
        Ok(Self { runtime, ..Self::listen(credentials, address)? })
    }

    /// Binds an endpoint that only makes calls. It uses both IPv6 and IPv4 if the host has both.
    pub fn outgoing(credentials: &Credentials) -> io::Result<Self> {
        let socket =
            bind((Ipv6Addr::UNSPECIFIED, 0).into()).or_else(|_| bind((Ipv4Addr::UNSPECIFIED, 0).into()))?;
        Self::new(credentials, socket, None)
    }

    fn new(
        credentials: &Credentials,
        socket: UdpSocket,
        server: Option<quinn::ServerConfig>,
    ) -> io::Result<Self> {
        // The default buffer overflows when many peers send at once. The kernel caps the size at
        // `net.core.rmem_max`.
        let _ = socket2::SockRef::from(&socket).set_recv_buffer_size(SOCKET_BYTES);
        // A restarted process can reset its old connections at once, so that peers need not wait for a
        // timeout. That takes the same reset key and connection id key as before, so both are derived from
        // its private key.
        let secret = codec::digest(credentials.key.der().secret_pkcs8_der());
        let mut config =
            quinn::EndpointConfig::new(Arc::new(ring::hmac::Key::new(ring::hmac::HMAC_SHA256, &secret)));
        let id_key = codec::digest(&secret).iter().fold(0, |key, &byte| key << 8 | u64::from(byte));
        config.cid_generator(move || Box::new(quinn_proto::HashedConnectionIdGenerator::from_key(id_key)));
        // At quinn's default of fifty resets a second, most old connections would time out first. No limit is
        // needed, because only a connection id made with our key earns a reset.
        config.min_reset_interval(Duration::ZERO);
        let listens = server.is_some();
        let tls = client_config(credentials).map_err(io::Error::other)?;
        let quic = quinn::Endpoint::new(config, server, socket, Arc::new(Movable))?;
        let authorities = watch::Sender::new(credentials.authorities.clone());
        Ok(Self { quic, tls: Arc::new(Mutex::new(tls)), authorities, listens, runtime: Handle::current() })
    }

    /// Uses these credentials for all new connections. Open connections keep the old ones.
    pub fn renew(&self, credentials: &Credentials) -> io::Result<()> {
        *lock(&self.tls) = client_config(credentials).map_err(io::Error::other)?;
        if self.listens {
            self.quic.set_server_config(Some(server_config(credentials).map_err(io::Error::other)?));
        }
        self.authorities.send_replace(credentials.authorities.clone());
        Ok(())
    }

    /// The certificate of the authority that signed this endpoint's certificate.
    pub fn issuer(&self) -> Certificate {
        self.authorities.borrow()[0].clone()
    }

    pub(crate) fn tls(&self) -> Arc<QuicClientConfig> {
        lock(&self.tls).clone()
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.quic.local_addr()
    }
}

/// Binds a UDP socket. An IPv6 socket serves IPv4 too, whatever `net.ipv6.bindv6only` says.
fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    Ok(socket.into())
}

impl Dialer for Endpoint {
    fn server(&self, address: &str) -> Peer {
        Quic::peer(self.clone(), address, SERVER_NAME, KeepAlive::Packets)
    }

    fn polled_server(&self, address: &str) -> Peer {
        Quic::peer(self.clone(), address, SERVER_NAME, KeepAlive::Polls)
    }

    fn agent(&self, address: &str) -> Peer {
        Quic::peer(self.clone(), address, AGENT_NAME, KeepAlive::Packets)
    }

    fn close(&self) {
        self.quic.close(0u32.into(), b"");
    }
}

#[cfg(test)]
impl Endpoint {
    /// An endpoint that trusts the cluster's authority, but shows no certificate.
    pub(crate) fn anonymous(credentials: &Credentials) -> Self {
        let endpoint = Self::outgoing(credentials).unwrap();
        *lock(&endpoint.tls) = super::tls::anonymous_config(credentials);
        endpoint
    }
}
