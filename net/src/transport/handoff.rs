//! Lets a connection go to other threads once its handshake has shown whose it is.
//!
//! quinn starts a connection's task as it accepts it, and never hands that task out.

use std::cell::Cell;
use std::io;
use std::net::UdpSocket;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::BoxFuture;
use quinn::{AsyncTimer, AsyncUdpSocket, Connecting, ConnectionError, Runtime, TokioRuntime};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

thread_local! {
    /// For the connection that this thread is accepting.
    static DESTINATION: Cell<Option<oneshot::Receiver<Handle>>> = const { Cell::new(None) };
}

/// The connection stays where it is unless a runtime is sent.
pub(crate) fn accept(
    incoming: quinn::Incoming,
) -> Result<(Connecting, oneshot::Sender<Handle>), ConnectionError> {
    let (mover, destination) = oneshot::channel();
    DESTINATION.set(Some(destination));
    let connecting = incoming.accept();
    DESTINATION.set(None);
    Ok((connecting?, mover))
}

#[derive(Debug)]
pub(crate) struct Movable;

impl Runtime for Movable {
    fn spawn(&self, mut task: BoxFuture<'static, ()>) {
        let Some(destination) = DESTINATION.take() else { return TokioRuntime.spawn(task) };
        tokio::spawn(async move {
            tokio::select! {
                biased;
                Ok(runtime) = destination => drop(runtime.spawn(task)),
                () = &mut task => {}
            }
        });
    }

    fn new_timer(&self, at: Instant) -> Pin<Box<dyn AsyncTimer>> {
        TokioRuntime.new_timer(at)
    }

    fn wrap_udp_socket(&self, socket: UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        TokioRuntime.wrap_udp_socket(socket)
    }

    fn now(&self) -> Instant {
        TokioRuntime.now()
    }
}
