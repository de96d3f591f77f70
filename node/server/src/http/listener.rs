//! The TCP listener of the HTTP API: its address, its TLS, and its limits on connections.

use std::io;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use axum::Router;
use berth_net::config::Http;
use berth_net::daemon::resolve;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// How many connections are served at once. Any more wait in the kernel's backlog.
pub(super) const MAX_CONNECTIONS: usize = 1024;
/// The most bytes that a request's head may have.
const MAX_HEAD: usize = 64 << 10;
/// The timeout for a TLS handshake, and for each request's head. The latter also closes idle connections.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a client may leave an answer unread.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a finished connection is drained before it is closed.
const LINGER: Duration = Duration::from_secs(1);

/// A bound socket for the HTTP API.
pub struct Listener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    /// The URL at which clients reach this server, which `berth status` shows.
    pub(crate) url: String,
}

/// A connection, with or without TLS.
trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

impl Listener {
    /// Binds the socket of a server that others reach at `address`. `port` is the server's QUIC port, whose
    /// number HTTP takes on loopback unless `http.listen` is set. Returns `None` if HTTP is off.
    pub(crate) fn bind(config: &Http, address: &str, port: u16) -> Result<Option<Self>> {
        let Some((named, tls)) = prepare(config, address)? else { return Ok(None) };
        let socket = match named {
            Some(named) => TcpListener::bind(named)
                .with_context(|| format!("cannot listen on `{named}`, as `http.listen` asks"))?,
            None => bind_default(port).context("cannot listen for HTTP on loopback; set `http.listen`")?,
        };
        socket.set_nonblocking(true)?;
        let bound = socket.local_addr()?;
        let named = if bound.ip().is_unspecified() { Some(address) } else { config.listen.as_deref() };
        let host = named.and_then(|named| named.rsplit_once(':')).map_or("127.0.0.1", |(host, _)| host);
        let url = format!("{}://{host}:{}", if tls.is_some() { "https" } else { "http" }, bound.port());
        Ok(Some(Self { socket, tls, url }))
    }

    /// Finds the mistakes in a config that [`Self::bind`] would find, without taking the port.
    pub fn check(config: &Http) -> Result<()> {
        prepare(config, "localhost").map(drop)
    }

    pub(crate) async fn serve(self, router: Router) -> io::Result<()> {
        let socket = tokio::net::TcpListener::from_std(self.socket)?;
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let permit = permits.clone().acquire_owned().await;
            let Ok((stream, _)) = socket.accept().await else {
                // The process has probably run out of file descriptors, so wait for some to be closed.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let connection = serve_connection(stream, self.tls.clone(), router.clone());
            tokio::spawn(async move {
                let _ = connection.await;
                drop(permit);
            });
        }
    }
}

/// Checks the config, and loads its TLS. Returns `None` if HTTP is off, and otherwise the address in
/// `http.listen` and the TLS acceptor, each only if it is configured.
fn prepare(config: &Http, address: &str) -> Result<Option<(Option<SocketAddr>, Option<TlsAcceptor>)>> {
    let tls = match (&config.certificate, &config.key) {
        _ if config.listen.as_deref() == Some(Http::OFF) => return Ok(None),
        (Some(certificate), Some(key)) => Some(from_files(certificate, key)?),
        (None, None) if config.self_signed => Some(self_signed(address)?),
        (None, None) => None,
        _ => bail!("`http.certificate` and `http.key` go together; give both"),
    };
    let Some(listen) = &config.listen else { return Ok(Some((None, tls))) };
    let named = resolve(listen).context("`http.listen` is wrong")?;
    ensure!(
        tls.is_some() || named.ip().is_loopback(),
        "`http.listen` is `{listen}`, where others could read tokens; set `http.certificate` and `http.key`, or listen on 127.0.0.1"
    );
    Ok(Some((Some(named), tls)))
}

/// Binds `port` on loopback. Servers on one host have different QUIC ports, so they do not collide here.
/// Nobody asked for this port, so if it cannot be had the server takes any free one instead of failing.
fn bind_default(port: u16) -> io::Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).or_else(|error| {
        if !matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::PermissionDenied) {
            return Err(error);
        }
        tracing::warn!(port, %error, "the HTTP API takes another port, which `berth status` shows");
        TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
    })
}

fn self_signed(address: &str) -> Result<TlsAcceptor> {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
    let made = rcgen::generate_simple_self_signed([host, "localhost", "127.0.0.1"].map(str::to_owned))?;
    acceptor(vec![made.cert.into()], made.signing_key.into())
}

fn from_files(certificate: &Path, key: &Path) -> Result<TlsAcceptor> {
    let cannot = |what, path: &Path| format!("cannot read `http.{what}`, {}, as PEM", path.display());
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = chain.with_context(|| cannot("certificate", certificate))?;
    let key = PrivateKeyDer::from_pem_file(key).with_context(|| cannot("key", key))?;
    acceptor(chain, key)
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
fn acceptor(chain: Vec<CertificateDer<'static>>, key: PrivateKeyDer<'static>) -> Result<TlsAcceptor> {
    let config = ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .context("`http.certificate` must start with the certificate of `http.key`")?;
    Ok(Arc::new(config).into())
}

/// Serves the requests of one connection, until it closes or times out.
async fn serve_connection(mut socket: TcpStream, tls: Option<TlsAcceptor>, router: Router) -> io::Result<()> {
    socket.set_nodelay(true)?;
    socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(WRITE_TIMEOUT))?;
    let stream: Box<dyn Stream + '_> = match tls {
        Some(tls) => Box::new(timeout(HEAD_TIMEOUT, tls.accept(&mut socket)).await??),
        None => Box::new(&mut socket),
    };
    http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(MAX_HEAD)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))
        .await
        .map_err(io::Error::other)?;
    // Closing while a request's body is still arriving would reset the connection, and the client could lose
    // the response that refuses it. So the rest is read and discarded first.
    timeout(LINGER, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await?.map(drop)
}
