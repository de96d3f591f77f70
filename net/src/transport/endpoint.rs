//! A QUIC socket, set up for a cluster's network, that makes calls and may serve them.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::certificates::{AGENT_NAME, SERVER_NAME};
use super::codec;
use super::handoff::Movable;
use super::quic::Quic;
use super::tls::{client_config, server_config};
use crate::{Certificate, Credentials, Dialer, Peer, lock};

const SOCKET_BYTES: usize = 8 << 20;

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub(crate) quic: quinn::Endpoint,
    /// Replaced when the certificate is renewed.
    tls: Arc<Mutex<quinn::ClientConfig>>,
    /// The authorities that it trusts, newest first. The first has signed its certificate.
    pub(crate) authorities: watch::Sender<Vec<Certificate>>,
    listens: bool,
    /// Its connections live where it was made, whoever uses them first.
    pub(crate) runtime: Handle,
}

impl Endpoint {
    /// An endpoint that also accepts connections.
    pub fn listen(credentials: &Credentials, address: SocketAddr) -> io::Result<Self> {
        let socket = bind(address)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot listen on {address}: {error}")))?;
        Self::new(credentials, socket, Some(server_config(credentials).map_err(io::Error::other)?))
    }

    /// An endpoint that only makes calls, over IPv6 and IPv4 where the host has both.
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
        // The usual buffer overflows when many peers speak at once. The kernel caps this at `net.core.rmem_max`.
        let _ = socket2::SockRef::from(&socket).set_recv_buffer_size(SOCKET_BYTES);
        // A restarted process can reset its old connections at once only if both of these keys persist.
        let secret = codec::digest(credentials.key.der().secret_pkcs8_der());
        let mut config =
            quinn::EndpointConfig::new(Arc::new(ring::hmac::Key::new(ring::hmac::HMAC_SHA256, &secret)));
        let id_key = codec::digest(&secret).iter().fold(0, |key, &byte| key << 8 | u64::from(byte));
        config.cid_generator(move || Box::new(quinn_proto::HashedConnectionIdGenerator::from_key(id_key)));
        // At quinn's fifty a second, most would time out first. Only an id made with that key earns a reset.
        config.min_reset_interval(Duration::ZERO);
        let listens = server.is_some();
        let tls = client_config(credentials).map_err(io::Error::other)?;
        let quic = quinn::Endpoint::new(config, server, socket, Arc::new(Movable))?;
        let authorities = watch::Sender::new(credentials.authorities.clone());
        Ok(Self { quic, tls: Arc::new(Mutex::new(tls)), authorities, listens, runtime: Handle::current() })
    }

    /// Shows another certificate on all new connections.
    pub fn renew(&self, credentials: &Credentials) -> io::Result<()> {
        *lock(&self.tls) = client_config(credentials).map_err(io::Error::other)?;
        if self.listens {
            self.quic.set_server_config(Some(server_config(credentials).map_err(io::Error::other)?));
        }
        self.authorities.send_replace(credentials.authorities.clone());
        Ok(())
    }

    /// The certificate of the authority that has signed its own.
    pub fn issuer(&self) -> Certificate {
        self.authorities.borrow()[0].clone()
    }

    pub(crate) fn tls(&self) -> quinn::ClientConfig {
        lock(&self.tls).clone()
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.quic.local_addr()
    }
}

/// An IPv6 socket serves IPv4 too, whatever `net.ipv6.bindv6only` says.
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
        Quic::peer(self.clone(), address, SERVER_NAME)
    }

    fn agent(&self, address: &str) -> Peer {
        Quic::peer(self.clone(), address, AGENT_NAME)
    }

    fn close(&self) {
        self.quic.close(0u32.into(), b"");
    }
}

#[cfg(test)]
impl Endpoint {
    /// Trusts the cluster, but shows no certificate of its own.
    pub(crate) fn anonymous(credentials: &Credentials) -> Self {
        let endpoint = Self::outgoing(credentials).unwrap();
        *lock(&endpoint.tls) = super::tls::anonymous_config(credentials);
        endpoint
    }
}
