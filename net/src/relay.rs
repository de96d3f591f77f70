//! Users have no certificate. They call through the local agent's socket, and it vouches for their uid.
//!
//! One connection carries many calls at once, each with a number that its reply repeats.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_sched::job::Uid;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;

use crate::call::{WIRE, too_large, vouch};
use crate::codec::MAX_FRAME;
use crate::peer::silent;
use crate::{Dialer, Fault, Line, Peer, Responded, lock};

/// Longer than any caller waits.
const CALL_TIMEOUT: Duration = Duration::from_secs(20);
/// What one user may cost the agent at once. Each call and each connection counts for a least amount.
const USER_BYTES: usize = 4 * MAX_FRAME;
const CALL_BYTES: u32 = 16 << 10;
const CONNECTION_BYTES: u32 = 64 << 10;
const MAX_ADDRESS: usize = 300;
const MAX_PEERS: usize = 16_384;
pub(crate) const NO_AGENT: &str = "this host's agent does not answer";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Target {
    Server(String),
    Agent(String),
}

/// By way of a descriptor, because a socket's path may have only 107 bytes. Keep the file while using it.
pub fn short_socket_path(path: &Path) -> io::Result<(Option<File>, PathBuf)> {
    match (path.parent(), path.file_name()) {
        (Some(dir), Some(name)) if path.as_os_str().len() > 100 => {
            let dir = File::open(dir)?;
            let short = Path::new("/proc/self/fd").join(dir.as_raw_fd().to_string()).join(name);
            Ok((Some(dir), short))
        }
        _ => Ok((None, path.to_owned())),
    }
}

/// A message's number and length.
async fn read_head(from: &mut OwnedReadHalf) -> io::Result<(u64, u32)> {
    let head = (from.read_u64().await?, from.read_u32().await?);
    if head.1 as usize > MAX_FRAME { Err(io::Error::other(too_large())) } else { Ok(head) }
}

async fn read_body(from: &mut OwnedReadHalf, length: u32) -> io::Result<Vec<u8>> {
    let mut body = vec![0; length as usize];
    from.read_exact(&mut body).await.map(|_| body)
}

async fn write(to: &mut OwnedWriteHalf, number: u64, body: &[u8]) -> io::Result<()> {
    to.write_all(&[&number.to_be_bytes()[..], &(body.len() as u32).to_be_bytes(), body].concat()).await
}

/// The agent's end.
pub struct Relay {
    dialer: Box<dyn Dialer>,
    /// An agent that is not root could run no other user's jobs.
    only: Option<Uid>,
    peers: Mutex<BTreeMap<Target, Peer>>,
    allowances: Mutex<BTreeMap<Uid, Arc<Semaphore>>>,
}

impl Relay {
    /// Answers at `path` until the future is dropped.
    pub fn listen<D: Dialer + 'static>(
        path: &Path,
        dialer: D,
        only: Option<Uid>,
    ) -> io::Result<impl Future<Output = ()> + use<D>> {
        let (_dir, short) = short_socket_path(path)?;
        if std::os::unix::net::UnixStream::connect(&short).is_ok() {
            return Err(io::Error::other("another agent answers there"));
        }
        if path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket()) {
            fs::remove_file(path)?;
        }
        let listener = UnixListener::bind(&short)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o666))?;
        let (peers, allowances) = Default::default();
        let relay = Arc::new(Self { dialer: Box::new(dialer), only, peers, allowances });
        Ok(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => _ = tokio::spawn(relay.clone().serve(stream)),
                    // It is out of descriptors, for now.
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                }
            }
        })
    }

    async fn serve(self: Arc<Self>, stream: UnixStream) -> io::Result<()> {
        let user = Uid(stream.peer_cred()?.uid());
        let allowance =
            lock(&self.allowances).entry(user).or_insert_with(|| Semaphore::new(USER_BYTES).into()).clone();
        let _connection = allowance.try_acquire_many(CONNECTION_BYTES).map_err(io::Error::other)?;
        let ((mut from, to), mut calls) = (stream.into_split(), JoinSet::new());
        let to = Arc::new(tokio::sync::Mutex::new(to));
        loop {
            let (number, length) = read_head(&mut from).await?;
            let cost = allowance.clone().acquire_many_owned(length.max(CALL_BYTES)).await;
            let (body, relay, to) = (read_body(&mut from, length).await?, self.clone(), to.clone());
            let allowance = allowance.clone();
            while calls.try_join_next().is_some() {}
            calls.spawn(async move {
                // A reply counts too until it has been read.
                let charged = relay.forward(user, &body).await.and_then(|reply| {
                    let more =
                        allowance.try_acquire_many_owned((reply.len() as u32).saturating_sub(CALL_BYTES));
                    Ok((
                        reply,
                        Some(more.map_err(|_| Fault::unavailable("too many replies are unread; slow down"))?),
                    ))
                });
                let (reply, more) = charged.unwrap_or_else(|fault| (Responded::from(fault).0, None));
                let _ = (write(&mut *to.lock().await, number, &reply).await, cost, more);
            });
        }
    }

    async fn forward(&self, user: Uid, body: &[u8]) -> Result<Vec<u8>, Fault> {
        if let Some(own) = self.only.filter(|&own| own != user) {
            let own = own.0;
            return Err(Fault::Refused(format!("this host's agent runs as user {own}, and serves no other")));
        }
        let mut frame = WIRE.open(body)?;
        let target: Target = WIRE.next(&mut frame)?;
        if matches!(&target, Target::Server(address) | Target::Agent(address) if address.len() > MAX_ADDRESS)
        {
            return Err(Fault::Refused(format!("an address may have {MAX_ADDRESS} bytes")));
        }
        let peer = {
            let mut peers = lock(&self.peers);
            if peers.len() >= MAX_PEERS {
                peers.clear();
            }
            let dial = |target: &Target| match target {
                Target::Server(address) => self.dialer.server(address),
                Target::Agent(address) => self.dialer.agent(address),
            };
            peers.entry(target).or_insert_with_key(dial).clone()
        };
        let reply = tokio::time::timeout(CALL_TIMEOUT, peer.line.exchange(&vouch(user, frame)?)).await;
        reply.unwrap_or_else(|_| Err(silent(peer.address())))
    }
}

type Waiting = oneshot::Sender<Result<Vec<u8>, Fault>>;

/// The user's end. It connects again when the agent has restarted.
pub(crate) struct Relayed(mpsc::UnboundedSender<(Vec<u8>, Waiting)>);

struct Route(Target, mpsc::UnboundedSender<(Vec<u8>, Waiting)>);

impl Relayed {
    pub(crate) fn new(path: PathBuf) -> Self {
        let (calls, mut queue) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Some(first) = queue.recv().await {
                let waiting = Mutex::default();
                let Err(error) = converse(&path, first, &mut queue, &waiting).await else { return };
                let why = format!("{NO_AGENT} at {}: {error}", path.display());
                for (_, caller) in std::mem::take(&mut *lock(&waiting)) {
                    let _ = caller.send(Err(Fault::unavailable(&why)));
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

impl Line for Route {
    fn exchange<'a>(&'a self, frame: &'a [u8]) -> BoxFuture<'a, Result<Vec<u8>, Fault>> {
        let send = async move {
            let (body, (caller, reply)) = ([&WIRE.encode(&self.0)?, frame].concat(), oneshot::channel());
            if body.len() > MAX_FRAME {
                return Err(too_large());
            }
            let _ = self.1.send((body, caller));
            reply.await.map_err(Fault::unavailable)?
        };
        send.boxed()
    }
}
