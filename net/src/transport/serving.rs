//! Accepts connections, and hands each call on them to a handler.

use std::sync::Arc;
use std::time::Duration;

use quinn::{Connection, RecvStream, SendStream};
use rustls::pki_types::CertificateDer;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::codec::MAX_FRAME;
use super::quic::is_untrusted;
use super::{handoff, too_large};
use crate::{CertIdentity, EncodedReply, Endpoint, Incoming, Role, RpcError};

/// What all the calls being answered may take together, beyond a little each. Servers' own calls do not count.
const CALL_BUDGET: usize = 256 << 20;
const FREE_BYTES: usize = 16 << 10;

impl Endpoint {
    /// Answers calls until the endpoint is closed.
    pub async fn serve<H, F>(self, handler: H)
    where
        H: Fn(Incoming) -> F + Clone + Send + 'static,
        F: Future<Output = EncodedReply> + Send + 'static,
    {
        self.serve_apart(Handle::current(), handler).await;
    }

    /// The same, but only handshakes and servers' connections stay on this runtime, so no crowd can delay those.
    pub async fn serve_apart<H, F>(self, others: Handle, handler: H)
    where
        H: Fn(Incoming) -> F + Clone + Send + 'static,
        F: Future<Output = EncodedReply> + Send + 'static,
    {
        let budget = Arc::new(Semaphore::new(CALL_BUDGET));
        while let Some(incoming) = self.quic.accept().await {
            let handler = handler.clone();
            let budget = budget.clone();
            let others = others.clone();
            let retired = self.retirement();
            tokio::spawn(async move {
                let from = incoming.remote_address();
                let shake_hands = async {
                    let (connecting, mover) = handoff::accept(incoming)?;
                    connecting.await.map(|connection| (badge_of(&connection), connection, mover))
                };
                match shake_hands.await {
                    Ok((None, connection, _)) => {
                        connection.close(1u32.into(), b"the certificate names no berth role")
                    }
                    Ok((Some(identity @ CertIdentity { role: Role::Server(_), .. }), connection, _)) => {
                        serve_connection(connection, identity, None, retired, handler).await
                    }
                    Ok((Some(identity), connection, mover)) => {
                        others.spawn(serve_connection(connection, identity, Some(budget), retired, handler));
                        let _ = mover.send(others);
                    }
                    Err(error) if is_untrusted(&error) => {
                        tracing::warn!(%from, %error, "refused a peer")
                    }
                    Err(error) => tracing::debug!(%from, %error, "a handshake failed"),
                }
            });
            // A crowd of handshakes takes turns with the connections that are there, such as Raft's.
            tokio::task::yield_now().await;
        }
    }

    /// Waits until the oldest authority that it trusts now is trusted no more.
    fn retirement(&self) -> impl Future<Output = ()> + use<> {
        let mut authorities = self.authorities.subscribe();
        let oldest = authorities.borrow().last().cloned();
        async move {
            if authorities.wait_for(|trusted| trusted.last() != oldest.as_ref()).await.is_err() {
                std::future::pending().await
            }
        }
    }
}

fn badge_of(connection: &Connection) -> Option<CertIdentity> {
    CertIdentity::of(connection.peer_identity()?.downcast::<Vec<CertificateDer>>().ok()?.first()?)
}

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
        while let Ok(streams) = accepting.accept_bi().await {
            tokio::spawn(serve_call(identity.clone(), streams, budget.clone(), handler.clone()));
        }
    };
    // TLS looks at a certificate only once. A caller that has renewed its own just connects again.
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
    // A caller that has gone will ask again.
    let _ = send.write_all(&reply.0).await;
}

/// `None` if the caller has gone.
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
        if let Some(budget) = budget.as_ref().filter(|_| frame.capacity() > paid) {
            let more = frame.capacity() - std::mem::replace(&mut paid, frame.capacity());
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
