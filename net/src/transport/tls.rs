//! The settings of QUIC and of mutual TLS, for both ends of a connection.

use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rustls::client::WantsClientCert;
use rustls::server::WebPkiClientVerifier;

use super::Credentials;
use super::ack_delay::{LongAckDelay, ask_for_short_delay};

/// The protocol name that both ends must offer in ALPN.
const PROTOCOL: &[u8] = b"berth";
/// How many calls a new connection may have in flight. quinn sets memory aside for each, so `serving.rs`
/// raises the number only for a connection that needs more. It renews an eighth of them at a time, with a packet that
/// must be acknowledged, so a lower number would cost more packets.
pub(super) const FIRST_CALLS: u32 = 24;
/// How many new callers may wait for their handshakes to begin. Further ones get no answer, and repeat their first
/// packet. With a longer queue, most handshakes would be made for callers that have given up.
const MAX_WAITING_CALLERS: usize = 256;
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(3);
/// A connection is closed after this many milliseconds of silence. Of its two ends' timeouts, the shorter
/// applies.
const IDLE_TIMEOUT: u32 = 10_000;
const IDLE_TIMEOUT_WITH_POLLS: u32 = 120_000;
/// An agent repeats its first packet after three times this long. Many agents may be connecting at once.
const INITIAL_RTT_WITH_POLLS: Duration = Duration::from_millis(50);

/// What keeps a caller's connection from timing out.
#[derive(Clone, Copy)]
pub(crate) enum KeepAlive {
    Packets,
    /// The caller's own long polls. With thousands of agents, keep-alive packets would outnumber all others.
    Polls,
}

/// QUIC's settings for both ends. quinn's defaults suit the internet, whereas these suit one machine room.
fn transport(calls: u32, idle_timeout: u32) -> quinn::TransportConfig {
    let mut config = quinn::TransportConfig::default();
    config
        .max_concurrent_bidi_streams(calls.into())
        .max_concurrent_uni_streams(0u32.into())
        .max_idle_timeout(Some(quinn::VarInt::from_u32(idle_timeout).into()))
        // MTU discovery is off: its probes would outnumber a short command's own packets, and gain only a
        // sixth more bytes in each packet.
        .mtu_discovery_config(None)
        .initial_rtt(Duration::from_millis(10));
    config
}

/// All the settings for making one connection.
pub(crate) fn caller_config(tls: Arc<QuicClientConfig>, keep_alive: KeepAlive) -> quinn::ClientConfig {
    let mut config;
    let mut settings;
    match keep_alive {
        KeepAlive::Polls => {
            config = quinn::ClientConfig::new(Arc::new(LongAckDelay(tls)));
            settings = transport(0, IDLE_TIMEOUT_WITH_POLLS);
            settings.initial_rtt(INITIAL_RTT_WITH_POLLS);
        }
        KeepAlive::Packets => {
            config = quinn::ClientConfig::new(tls);
            settings = transport(0, IDLE_TIMEOUT);
            settings.keep_alive_interval(Some(KEEP_ALIVE_INTERVAL));
            settings.ack_frequency_config(Some(ask_for_short_delay()));
        }
    }
    config.transport_config(Arc::new(settings));
    config
}

type TlsError = Box<dyn std::error::Error + Send + Sync>;

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    // The default list starts with P-384, with which a handshake takes several times as long.
    let kx_groups = vec![rustls::crypto::ring::kx_group::X25519];
    Arc::new(rustls::crypto::CryptoProvider { kx_groups, ..rustls::crypto::ring::default_provider() })
}

/// Starts the TLS settings of a caller that trusts the authorities in `credentials`.
fn client_builder(
    credentials: &Credentials,
) -> Result<rustls::ConfigBuilder<rustls::ClientConfig, WantsClientCert>, TlsError> {
    let tls = rustls::ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions()?;
    Ok(tls.with_root_certificates(roots(credentials)?))
}

fn roots(credentials: &Credentials) -> Result<Arc<rustls::RootCertStore>, TlsError> {
    let mut roots = rustls::RootCertStore::empty();
    for authority in &credentials.authorities {
        roots.add(authority.der())?;
    }
    Ok(Arc::new(roots))
}

/// The settings for accepting connections. Every caller must show a certificate from a trusted authority.
pub(crate) fn server_config(credentials: &Credentials) -> Result<quinn::ServerConfig, TlsError> {
    let mut tls = rustls::ServerConfig::builder_with_provider(crypto())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(
            WebPkiClientVerifier::builder_with_provider(roots(credentials)?, crypto()).build()?,
        )
        .with_single_cert(credentials.chain(), credentials.key.der().into())?;
    tls.alpn_protocols = vec![PROTOCOL.to_vec()];
    // Session tickets would be wasted, because a command connects once and has nowhere to keep one.
    tls.send_tls13_tickets = 0;
    let tls = Arc::new(QuicServerConfig::try_from(tls)?);
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(LongAckDelay(tls)));
    config.max_incoming(MAX_WAITING_CALLERS);
    config.transport_config(Arc::new(transport(FIRST_CALLS, IDLE_TIMEOUT_WITH_POLLS)));
    Ok(config)
}

/// The TLS settings for making connections, with the certificate in `credentials`.
pub(crate) fn client_config(credentials: &Credentials) -> Result<Arc<QuicClientConfig>, TlsError> {
    let key = credentials.key.der().into();
    quic_client(client_builder(credentials)?.with_client_auth_cert(credentials.chain(), key)?)
}

fn quic_client(mut tls: rustls::ClientConfig) -> Result<Arc<QuicClientConfig>, TlsError> {
    tls.alpn_protocols = vec![PROTOCOL.to_vec()];
    Ok(Arc::new(QuicClientConfig::try_from(tls)?))
}

/// The settings of a caller that shows no certificate.
#[cfg(test)]
pub(crate) fn anonymous_config(credentials: &Credentials) -> Arc<QuicClientConfig> {
    quic_client(client_builder(credentials).unwrap().with_no_client_auth()).unwrap()
}
