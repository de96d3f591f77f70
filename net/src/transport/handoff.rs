//! Moves an accepted connection to another tokio runtime, once its handshake has shown who the caller is.
//!
//! quinn spawns a connection's task as it accepts the connection, and never hands that task out. So the
//! endpoint is given a custom quinn runtime, [`Movable`], which wraps the task so that it can be spawned
//! again elsewhere.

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
    /// Passes the receiver of the new runtime from [`accept`] to [`Movable::spawn`], which quinn calls on the
    /// same thread.
    static DESTINATION: Cell<Option<oneshot::Receiver<Handle>>> = const { Cell::new(None) };
}

/// Accepts a connection. Sending a runtime's handle on the returned channel moves the connection's task to
/// that runtime. If the sender is dropped, the task stays where it is.
pub(crate) fn accept(
    incoming: quinn::Incoming,
) -> Result<(Connecting, oneshot::Sender<Handle>), ConnectionError> {
    let (move_to, destination) = oneshot::channel();
    DESTINATION.set(Some(destination));
    let connecting = incoming.accept();
    DESTINATION.set(None);
    Ok((connecting?, move_to))
}

/// quinn's tokio runtime, except that a task spawned within [`accept`] can be moved later.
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
