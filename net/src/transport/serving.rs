//! The answering side of QUIC: accepts connections, and hands each call on them to a handler.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use quinn::{Connection, RecvStream, SendStream};
use rustls::pki_types::CertificateDer;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::codec::MAX_FRAME;
use super::quic::is_untrusted;
use super::tls::FIRST_CALLS;
use super::{CertIdentity, EncodedReply, Endpoint, Incoming, Role, RpcError, handoff, too_large};

/// The most calls in flight on one connection. Further calls wait, which also bounds the actors' mailboxes.
const MAX_CALLS: u32 = 1024;
/// The most bytes that the frames of all the calls being answered may take together. Calls from servers do
/// not count toward it.
const CALL_BUDGET: usize = 256 << 20;
/// This many bytes of each frame do not count toward [`CALL_BUDGET`], so that small calls get through a flood
/// of large ones.
const FREE_BYTES: usize = 16 << 10;
/// The most handshakes that are under way at once. Each costs as much as dozens of calls, so a crowd of new callers
/// must wait, or the calls on open connections would time out and their callers would join the crowd.
const MAX_HANDSHAKES: usize = 128;
/// After this long a handshake no longer counts toward [`MAX_HANDSHAKES`], since its caller may have gone.
const SLOW_HANDSHAKE: Duration = Duration::from_secs(1);

impl Endpoint {
    /// Answers calls until the endpoint is closed.
    pub async fn serve<H, F>(self, handler: H)
    where
        H: Fn(Incoming) -> F + Clone + Send + 'static,
        F: Future<Output = EncodedReply> + Send + 'static,
    {
        self.serve_apart(Handle::current(), handler).await;
    }

    /// Answers calls like [`Self::serve`], but moves every connection that is not from a server to the
    /// runtime `others`. Only handshakes and servers' connections stay on this runtime, so that a crowd of
    /// clients cannot delay Raft.
    pub async fn serve_apart<H, F>(self, others: Handle, handler: H)
    where
        H: Fn(Incoming) -> F + Clone + Send + 'static,
        F: Future<Output = EncodedReply> + Send + 'static,
    {
        let budget = Arc::new(Semaphore::new(CALL_BUDGET));
        let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
        while let Ok(turn) = handshakes.clone().acquire_owned().await
            && let Some(incoming) = self.quic.accept().await
        {
            let handler = handler.clone();
            let budget = budget.clone();
            let others = others.clone();
            let retired = self.authority_retired();
            tokio::spawn(async move {
                let from = incoming.remote_address();
                let handshake = async {
                    let (connecting, move_to) = handoff::accept(incoming)?;
                    connecting.await.map(|connection| (peer_identity(&connection), connection, move_to))
                };
                match count_until_slow(turn, handshake).await {
                    Ok((None, connection, _)) => {
                        connection.close(1u32.into(), b"the certificate names no berth role")
                    }
                    Ok((Some(identity @ CertIdentity { role: Role::Server(_), .. }), connection, _)) => {
                        serve_connection(connection, identity, None, retired, handler).await
                    }
                    Ok((Some(identity), connection, move_to)) => {
                        others.spawn(serve_connection(connection, identity, Some(budget), retired, handler));
                        let _ = move_to.send(others);
                    }
                    Err(error) if is_untrusted(&error) => {
                        tracing::warn!(%from, %error, "refused a peer")
                    }
                    Err(error) => tracing::debug!(%from, %error, "a handshake failed"),
                }
            });
            // Yielding makes a crowd of new handshakes take turns with the open connections, such as Raft's.
            tokio::task::yield_now().await;
        }
    }

    /// Returns a future that completes when the oldest authority that is trusted now is no longer trusted.
    fn authority_retired(&self) -> impl Future<Output = ()> + use<> {
        let mut authorities = self.authorities.subscribe();
        let oldest = authorities.borrow().last().cloned();
        async move {
            if authorities.wait_for(|trusted| trusted.last() != oldest.as_ref()).await.is_err() {
                std::future::pending().await
            }
        }
    }
}

/// Awaits a handshake, and gives its turn back when it ends or has taken [`SLOW_HANDSHAKE`].
async fn count_until_slow<T>(turn: OwnedSemaphorePermit, handshake: impl Future<Output = T>) -> T {
    let mut handshake = std::pin::pin!(handshake);
    if let Ok(outcome) = tokio::time::timeout(SLOW_HANDSHAKE, &mut handshake).await {
        return outcome;
    }
    drop(turn);
    handshake.await
}

/// The identity in the certificate that the peer has shown, or `None` if that names no berth role.
fn peer_identity(connection: &Connection) -> Option<CertIdentity> {
    let chain = connection.peer_identity()?.downcast::<Vec<CertificateDer>>().ok()?;
    CertIdentity::of(chain.first()?)
}

/// Answers each call on a connection in a task of its own, until the connection closes, the caller's
/// certificate expires, or `retired` completes. With no `budget`, the caller's frames are not counted.
async fn serve_connection<H, F>(
    connection: Connection,
    identity: CertIdentity,
    budget: Option<Arc<Semaphore>>,
    retired: impl Future<Output = ()>,
    handler: H,
) where
    H: Fn(Incoming) -> F + Clone + Send + 'static,
    F: Future<Output = EncodedReply> + Send + 'static,
{
    let accepting = connection.clone();
    let time_left = identity.time_left().unwrap_or(Duration::MAX);
    let serve = async move {
        // Each call holds a clone of this, so its count of references is the number of calls in flight.
        let in_flight = Arc::new(());
        let mut is_raised = false;
        while let Ok(streams) = accepting.accept_bi().await {
            if !is_raised && Arc::strong_count(&in_flight) > FIRST_CALLS as usize / 2 {
                accepting.set_max_concurrent_bi_streams(MAX_CALLS.into());
                is_raised = true;
            }
            let call = serve_call(identity.clone(), streams, budget.clone(), handler.clone());
            let counted = in_flight.clone();
            tokio::spawn(call.map(|()| drop(counted)));
        }
    };
    // TLS checks a certificate only during the handshake, so its expiry is enforced here. A caller that has
    // renewed its certificate simply connects again.
    let has_expired = async { time_left.is_zero() || tokio::time::timeout(time_left, serve).await.is_err() };
    tokio::select! {
        has_expired = has_expired => {
            if has_expired {
                connection.close(2u32.into(), b"the certificate has expired");
            }
        }
        () = retired => connection.close(3u32.into(), b"an authority has been retired"),
    }
}

/// Reads one call from a stream, and writes its reply.
async fn serve_call<F>(
    caller: CertIdentity,
    (mut send, receive): (SendStream, RecvStream),
    budget: Option<Arc<Semaphore>>,
    handler: impl FnOnce(Incoming) -> F,
) where
    F: Future<Output = EncodedReply>,
{
    let mut charges = Vec::new();
    let Some(frame) = read_frame(receive, budget, &mut charges).await else { return };
    let reply = match frame.and_then(|frame| Incoming::parse(caller, frame)) {
        Ok(incoming) => handler(incoming).await,
        Err(refusal) => refusal,
    };
    // If the write fails, the caller has gone, and it will retry if it still wants the answer.
    let _ = send.write_all(&reply.0).await;
}

/// Reads a whole frame, and adds the permits that it takes from `budget` to `charges`. Returns `None` if the
/// caller has gone, and an error reply if the frame is too large or the budget is used up.
async fn read_frame(
    mut receive: RecvStream,
    budget: Option<Arc<Semaphore>>,
    charges: &mut Vec<OwnedSemaphorePermit>,
) -> Option<Result<Vec<u8>, EncodedReply>> {
    let mut frame = Vec::new();
    let mut paid = FREE_BYTES;
    while let Some(chunk) = receive.read_chunk(usize::MAX, true).await.ok()? {
        frame.extend_from_slice(&chunk.bytes);
        if frame.len() > MAX_FRAME {
            return Some(Err(EncodedReply::refusal(&frame, too_large())));
        }
        if let Some(budget) = &budget
            && frame.capacity() > paid
        {
            let more = frame.capacity() - paid;
            paid = frame.capacity();
            match budget.clone().try_acquire_many_owned(more as u32) {
                Ok(charge) => charges.push(charge),
                Err(_) => {
                    let busy = RpcError::Busy("too many large requests are under way".into());
                    return Some(Err(EncodedReply::refusal(&frame, busy)));
                }
            }
        }
    }
    Some(Ok(frame))
}
