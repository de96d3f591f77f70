//! A QUIC socket, set up for a cluster's network, that makes calls and may serve them.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{Connection, RecvStream, SendStream};
use rustls::client::WantsClientCert;
use rustls::pki_types::CertificateDer;
use rustls::server::WebPkiClientVerifier;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::call::too_large;
use crate::codec::{self, MAX_FRAME};
use crate::identity::{AGENT_NAME, SERVER_NAME};
use crate::moving::{self, Movable};
use crate::quic::{Quic, is_distrust};
use crate::{Badge, Credentials, Dialer, Fault, Incoming, Peer, Responded, Role, lock};

const PROTOCOL: &[u8] = b"berth";
/// Calls in flight on one connection. More wait their turn, which bounds the mailboxes behind them.
const MAX_CALLS: u32 = 1024;
/// What all the calls being answered may take together, beyond a little each. Servers' own calls do not count.
const CALL_BUDGET: usize = 256 << 20;
const FREE_BYTES: usize = 16 << 10;
const SOCKET_BYTES: usize = 8 << 20;

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub(crate) quic: quinn::Endpoint,
    /// Replaced when the certificate is renewed.
    tls: Arc<Mutex<quinn::ClientConfig>>,
    listens: bool,
    /// Its connections live where it was made, whoever uses them first.
    pub(crate) runtime: Handle,
}

impl Endpoint {
    /// An endpoint that also accepts connections.
    pub fn listen(credentials: &Credentials, address: SocketAddr) -> io::Result<Self> {
        let socket = UdpSocket::bind(address)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot listen on {address}: {error}")))?;
        Self::new(credentials, socket, Some(server_config(credentials).map_err(io::Error::other)?))
    }

    /// An endpoint that only makes calls, over IPv6 and IPv4 where the host has both.
    pub fn outgoing(credentials: &Credentials) -> io::Result<Self> {
        let socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))
            .or_else(|_| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)))?;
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
        let (listens, tls) = (server.is_some(), client_config(credentials).map_err(io::Error::other)?);
        let quic = quinn::Endpoint::new(config, server, socket, Arc::new(Movable))?;
        Ok(Self { quic, tls: Arc::new(Mutex::new(tls)), listens, runtime: Handle::current() })
    }

    /// Shows another certificate on all new connections.
    pub fn renew(&self, credentials: &Credentials) -> io::Result<()> {
        *lock(&self.tls) = client_config(credentials).map_err(io::Error::other)?;
        if self.listens {
            self.quic.set_server_config(Some(server_config(credentials).map_err(io::Error::other)?));
        }
        Ok(())
    }

    pub(crate) fn tls(&self) -> quinn::ClientConfig {
        lock(&self.tls).clone()
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.quic.local_addr()
    }

    /// Answers calls until the endpoint is closed.
    pub async fn serve<H, F>(self, handler: H)
    where
        H: Fn(Incoming) -> F + Clone + Send + 'static,
        F: Future<Output = Responded> + Send + 'static,
    {
        self.serve_apart(Handle::current(), handler).await;
    }

    /// The same, but only handshakes and servers' connections stay on this runtime, so no crowd can delay those.
    pub async fn serve_apart<H, F>(self, others: Handle, handler: H)
    where
        H: Fn(Incoming) -> F + Clone + Send + 'static,
        F: Future<Output = Responded> + Send + 'static,
    {
        let budget = Arc::new(Semaphore::new(CALL_BUDGET));
        while let Some(incoming) = self.quic.accept().await {
            let (handler, budget, others) = (handler.clone(), budget.clone(), others.clone());
            tokio::spawn(async move {
                let from = incoming.remote_address();
                let shake_hands = async {
                    let (connecting, mover) = moving::accept(incoming)?;
                    connecting.await.map(|connection| (badge_of(&connection), connection, mover))
                };
                match shake_hands.await {
                    Ok((None, connection, _)) => {
                        connection.close(1u32.into(), b"the certificate names no berth role")
                    }
                    Ok((Some(badge @ Badge { role: Role::Server(_), .. }), connection, _)) => {
                        serve_connection(connection, badge, None, handler).await
                    }
                    Ok((Some(badge), connection, mover)) => {
                        others.spawn(serve_connection(connection, badge, Some(budget), handler));
                        let _ = mover.send(others);
                    }
                    Err(error) if is_distrust(&error) => {
                        tracing::warn!(%from, %error, "refused a peer")
                    }
                    Err(error) => tracing::debug!(%from, %error, "a handshake failed"),
                }
            });
            // A crowd of handshakes takes turns with the connections that are there, such as Raft's.
            tokio::task::yield_now().await;
        }
    }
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

fn badge_of(connection: &Connection) -> Option<Badge> {
    Badge::of(connection.peer_identity()?.downcast::<Vec<CertificateDer>>().ok()?.first()?)
}

async fn serve_connection<H, F>(
    connection: Connection,
    badge: Badge,
    budget: Option<Arc<Semaphore>>,
    handler: H,
) where
    H: Fn(Incoming) -> F + Clone + Send + 'static,
    F: Future<Output = Responded> + Send + 'static,
{
    let (accepting, time_left) = (connection.clone(), badge.time_left().unwrap_or(Duration::MAX));
    let serve = async move {
        while let Ok(streams) = accepting.accept_bi().await {
            tokio::spawn(serve_call(badge.clone(), streams, budget.clone(), handler.clone()));
        }
    };
    // TLS looks at a certificate only once. A caller that has renewed its own just connects again.
    if time_left.is_zero() || tokio::time::timeout(time_left, serve).await.is_err() {
        connection.close(2u32.into(), b"the certificate has expired");
    }
}

async fn serve_call<F>(
    caller: Badge,
    (mut send, receive): (SendStream, RecvStream),
    budget: Option<Arc<Semaphore>>,
    handler: impl FnOnce(Incoming) -> F,
) where
    F: Future<Output = Responded>,
{
    let mut charges = Vec::new();
    let Some(frame) = read_frame(receive, budget, &mut charges).await else { return };
    let reply = match frame.and_then(|frame| Incoming::parse(caller, frame)) {
        Ok(incoming) => handler(incoming).await,
        Err(fault) => fault.into(),
    };
    // A caller that has gone will ask again.
    let _ = send.write_all(&reply.0).await;
}

/// `None` if the caller has gone.
async fn read_frame(
    mut receive: RecvStream,
    budget: Option<Arc<Semaphore>>,
    charges: &mut Vec<OwnedSemaphorePermit>,
) -> Option<Result<Vec<u8>, Fault>> {
    let (mut frame, mut paid) = (Vec::new(), FREE_BYTES);
    while let Some(chunk) = receive.read_chunk(usize::MAX, true).await.ok()? {
        frame.extend_from_slice(&chunk.bytes);
        if frame.len() > MAX_FRAME {
            return Some(Err(too_large()));
        }
        if let Some(budget) = budget.as_ref().filter(|_| frame.capacity() > paid) {
            let more = frame.capacity() - std::mem::replace(&mut paid, frame.capacity());
            match budget.clone().try_acquire_many_owned(more as u32) {
                Ok(charge) => charges.push(charge),
                Err(_) => return Some(Err(Fault::Busy("too many large requests are under way".into()))),
            }
        }
    }
    Some(Ok(frame))
}

/// quinn's defaults suit the internet; these suit one machine room.
fn transport() -> Arc<quinn::TransportConfig> {
    let mut config = quinn::TransportConfig::default();
    config
        .max_concurrent_bidi_streams(MAX_CALLS.into())
        .max_concurrent_uni_streams(0u32.into())
        .max_idle_timeout(Some(quinn::VarInt::from_u32(10_000).into()))
        .keep_alive_interval(Some(Duration::from_secs(3)))
        .initial_rtt(Duration::from_millis(10));
    Arc::new(config)
}

type TlsError = Box<dyn std::error::Error + Send + Sync>;

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    // By default P-384 comes first, with which a handshake takes several times as long.
    let kx_groups = vec![rustls::crypto::ring::kx_group::X25519];
    Arc::new(rustls::crypto::CryptoProvider { kx_groups, ..rustls::crypto::ring::default_provider() })
}

fn trusting(
    credentials: &Credentials,
) -> Result<rustls::ConfigBuilder<rustls::ClientConfig, WantsClientCert>, TlsError> {
    let tls = rustls::ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions()?;
    Ok(tls.with_root_certificates(roots(credentials)?))
}

fn roots(credentials: &Credentials) -> Result<Arc<rustls::RootCertStore>, TlsError> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(credentials.authority.der())?;
    Ok(Arc::new(roots))
}

fn server_config(credentials: &Credentials) -> Result<quinn::ServerConfig, TlsError> {
    let mut tls = rustls::ServerConfig::builder_with_provider(crypto())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(
            WebPkiClientVerifier::builder_with_provider(roots(credentials)?, crypto()).build()?,
        )
        .with_single_cert(vec![credentials.certificate.der()], credentials.key.der().into())?;
    tls.alpn_protocols = vec![PROTOCOL.to_vec()];
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    config.transport_config(transport());
    Ok(config)
}

fn client_config(credentials: &Credentials) -> Result<quinn::ClientConfig, TlsError> {
    quic_client(
        trusting(credentials)?
            .with_client_auth_cert(vec![credentials.certificate.der()], credentials.key.der().into())?,
    )
}

fn quic_client(mut tls: rustls::ClientConfig) -> Result<quinn::ClientConfig, TlsError> {
    tls.alpn_protocols = vec![PROTOCOL.to_vec()];
    let mut config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));
    config.transport_config(transport());
    Ok(config)
}

#[cfg(test)]
impl Endpoint {
    /// Trusts the cluster, but shows no certificate of its own.
    pub(crate) fn anonymous(credentials: &Credentials) -> Self {
        let endpoint = Self::outgoing(credentials).unwrap();
        let tls = trusting(credentials).unwrap();
        *lock(&endpoint.tls) = quic_client(tls.with_no_client_auth()).unwrap();
        endpoint
    }
}
