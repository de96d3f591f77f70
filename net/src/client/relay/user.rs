//! The user's end.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};

use super::{read_body, read_head, write};
use crate::client::Target;
use crate::transport::codec::MAX_FRAME;
use crate::transport::{PREFIX, too_large};
use crate::{Dialer, Peer, RpcError, Transport, lock, short_socket_path};

type Waiting = oneshot::Sender<Result<Vec<u8>, RpcError>>;

/// It connects again when the agent has restarted.
pub(crate) struct Relayed(mpsc::UnboundedSender<(Vec<u8>, Waiting)>);

struct Route(Target, mpsc::UnboundedSender<(Vec<u8>, Waiting)>);

impl Relayed {
    pub(crate) fn new(path: PathBuf) -> Self {
        let (calls, mut queue) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Some(first) = queue.recv().await {
                let waiting = Mutex::default();
                let Err(error) = converse(&path, first, &mut queue, &waiting).await else { return };
                let fault = RpcError::NoAgent(format!("{}: {error}", path.display()));
                for (_, caller) in std::mem::take(&mut *lock(&waiting)) {
                    let _ = caller.send(Err(fault.clone()));
                }
            }
        });
        Self(calls)
    }
}

async fn converse(
    path: &Path,
    (first, caller): (Vec<u8>, Waiting),
    queue: &mut mpsc::UnboundedReceiver<(Vec<u8>, Waiting)>,
    waiting: &Mutex<BTreeMap<u64, Waiting>>,
) -> io::Result<()> {
    lock(waiting).insert(0, caller);
    let (_dir, short) = short_socket_path(path)?;
    let (mut from, mut to) = UnixStream::connect(short).await?.into_split();
    let ask = async {
        write(&mut to, 0, &first).await?;
        for number in 1.. {
            let Some((body, caller)) = queue.recv().await else { break };
            lock(waiting).insert(number, caller);
            write(&mut to, number, &body).await?;
        }
        Ok(())
    };
    let hear = async {
        loop {
            let (number, length) = read_head(&mut from).await?;
            let reply = read_body(&mut from, length).await?;
            lock(waiting).remove(&number).map(|caller| caller.send(Ok(reply)));
        }
    };
    tokio::select! {
        result = ask => result,
        result = hear => result,
    }
}

impl Dialer for Relayed {
    fn server(&self, address: &str) -> Peer {
        Peer::new(address, Route(Target::Server(address.into()), self.0.clone()))
    }

    fn agent(&self, address: &str) -> Peer {
        Peer::new(address, Route(Target::Agent(address.into()), self.0.clone()))
    }
}

impl Transport for Route {
    fn exchange<'a>(&'a self, frame: &'a [u8]) -> BoxFuture<'a, Result<Vec<u8>, RpcError>> {
        let send = async move {
            let body = [&PREFIX.encode(&self.0)?, frame].concat();
            let (caller, reply) = oneshot::channel();
            if body.len() > MAX_FRAME {
                return Err(too_large());
            }
            let _ = self.1.send((body, caller));
            reply.await.map_err(RpcError::unavailable)?
        };
        send.boxed()
    }
}
