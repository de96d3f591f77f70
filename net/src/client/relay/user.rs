//! The user's end of the relay: a [`Dialer`] that sends every call to the local agent's socket.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};

use super::{Target, read_body, read_head, short_socket_path, write_message};
use crate::transport::codec::MAX_FRAME;
use crate::transport::{RELAY_HEADER, too_large};
use crate::{Dialer, Peer, RpcError, Transport, lock};

type ReplySender = oneshot::Sender<Result<Vec<u8>, RpcError>>;

/// A call that waits to be written to the agent's socket.
struct QueuedCall {
    body: Vec<u8>,
    reply_tx: ReplySender,
}

/// Sends calls through the local agent, all on one connection. If the connection breaks, as when the agent
/// restarts, the calls under way fail with [`RpcError::NoAgent`], and the next call connects again.
pub(crate) struct Relayed(mpsc::UnboundedSender<QueuedCall>);

/// The [`Transport`] to one server or agent by way of the local agent.
struct Route {
    target: Target,
    calls: mpsc::UnboundedSender<QueuedCall>,
}

impl Relayed {
    /// `path` is the agent's socket. Nothing connects until the first call.
    pub(crate) fn new(path: PathBuf) -> Self {
        let (calls, mut queue) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Some(first) = queue.recv().await {
                let waiting = Mutex::default();
                let Err(error) = run_connection(&path, first, &mut queue, &waiting).await else { return };
                let error = RpcError::NoAgent(format!("{}: {error}", path.display()));
                for (_, reply_tx) in std::mem::take(&mut *lock(&waiting)) {
                    let _ = reply_tx.send(Err(error.clone()));
                }
            }
        });
        Self(calls)
    }
}

/// Connects to the agent, sends `first` and then every call in `queue`, and hands out the replies. Returns
/// `Ok` when the queue is closed. `waiting` has the calls that await a reply, by their numbers.
async fn run_connection(
    path: &Path,
    first: QueuedCall,
    queue: &mut mpsc::UnboundedReceiver<QueuedCall>,
    waiting: &Mutex<BTreeMap<u64, ReplySender>>,
) -> io::Result<()> {
    lock(waiting).insert(0, first.reply_tx);
    let (_dir, short) = short_socket_path(path)?;
    let (mut from, mut to) = UnixStream::connect(short).await?.into_split();
    let send = async {
        write_message(&mut to, 0, &first.body).await?;
        for number in 1.. {
            let Some(call) = queue.recv().await else { break };
            lock(waiting).insert(number, call.reply_tx);
            write_message(&mut to, number, &call.body).await?;
        }
        Ok(())
    };
    let receive = async {
        loop {
            let (number, length) = read_head(&mut from).await?;
            let reply = read_body(&mut from, length).await?;
            if let Some(reply_tx) = lock(waiting).remove(&number) {
                let _ = reply_tx.send(Ok(reply));
            }
        }
    };
    tokio::select! {
        result = send => result,
        result = receive => result,
    }
}

impl Dialer for Relayed {
    fn server(&self, address: &str) -> Peer {
        Peer::new(address, Route { target: Target::Server(address.into()), calls: self.0.clone() })
    }

    fn agent(&self, address: &str) -> Peer {
        Peer::new(address, Route { target: Target::Agent(address.into()), calls: self.0.clone() })
    }
}

impl Transport for Route {
    fn exchange<'a>(&'a self, frame: &'a [u8]) -> BoxFuture<'a, Result<Vec<u8>, RpcError>> {
        let send = async move {
            let body = [&RELAY_HEADER.encode(&self.target)?, frame].concat();
            if body.len() > MAX_FRAME {
                return Err(too_large());
            }
            let (reply_tx, reply_rx) = oneshot::channel();
            let _ = self.calls.send(QueuedCall { body, reply_tx });
            reply_rx.await.map_err(RpcError::unavailable)?
        };
        send.boxed()
    }
}
