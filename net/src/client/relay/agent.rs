//! The agent's end, which bounds what each user may cost it.

use std::collections::BTreeMap;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, io};

use berth_sched::job::Uid;
use futures_util::future::BoxFuture;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;

use super::{read_body, read_head, write};
use crate::client::Target;
use crate::transport::codec::MAX_FRAME;
use crate::transport::{PREFIX, silent, wrap_for_user};
use crate::{Dialer, EncodedReply, Peer, RpcError, lock, short_socket_path};

/// Longer than any caller waits.
const CALL_TIMEOUT: Duration = Duration::from_secs(20);
/// What one user may cost the agent at once. Each call and each connection counts for a least amount.
const USER_BYTES: usize = 4 * MAX_FRAME;
const CALL_BYTES: u32 = 16 << 10;
const CONNECTION_BYTES: u32 = 64 << 10;
const MAX_ADDRESS: usize = 300;
const MAX_PEERS: usize = 16_384;

/// Knows where the cluster's members are. A user could otherwise have the agent send packets anywhere.
pub trait Directory: Send + Sync {
    fn is_server(&self, address: &str) -> bool;

    fn is_agent<'a>(&'a self, address: &'a str) -> BoxFuture<'a, bool>;
}

pub struct Relay {
    dialer: Box<dyn Dialer>,
    directory: Box<dyn Directory>,
    /// An agent that is not root could run no other user's jobs.
    only: Option<Uid>,
    peers: Mutex<BTreeMap<Target, Peer>>,
    allowances: Mutex<BTreeMap<Uid, Arc<Semaphore>>>,
}

impl Relay {
    /// Answers at `path` until the future is dropped.
    pub fn listen<D: Dialer + 'static, M: Directory + 'static>(
        path: &Path,
        dialer: D,
        directory: M,
        only: Option<Uid>,
    ) -> io::Result<impl Future<Output = ()> + use<D, M>> {
        let (_dir, short) = short_socket_path(path)?;
        if std::os::unix::net::UnixStream::connect(&short).is_ok() {
            return Err(io::Error::other("another agent answers there"));
        }
        if path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket()) {
            fs::remove_file(path)?;
        }
        let listener = UnixListener::bind(&short)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o666))?;
        let relay = Arc::new(Self {
            dialer: Box::new(dialer),
            directory: Box::new(directory),
            only,
            peers: Mutex::default(),
            allowances: Mutex::default(),
        });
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
        let (mut from, to) = stream.into_split();
        let mut calls = JoinSet::new();
        let to = Arc::new(tokio::sync::Mutex::new(to));
        loop {
            let (number, length) = read_head(&mut from).await?;
            let cost = allowance.clone().acquire_many_owned(length.max(CALL_BYTES)).await;
            let body = read_body(&mut from, length).await?;
            let relay = self.clone();
            let to = to.clone();
            let allowance = allowance.clone();
            while calls.try_join_next().is_some() {}
            calls.spawn(async move {
                let (reply, more) = match split_header(&body) {
                    Ok((target, frame)) => {
                        let charged = relay
                            .forward(user, target, frame)
                            .await
                            .and_then(|reply| charge(allowance, reply));
                        charged.unwrap_or_else(|error| (EncodedReply::refusal(frame, error).0, None))
                    }
                    Err(error) => (EncodedReply::refusal(&[], error).0, None),
                };
                let _ = (write(&mut *to.lock().await, number, &reply).await, cost, more);
            });
        }
    }

    /// A refusal is not final, since the caller may know of a change sooner or later than the agent does.
    async fn check_member(&self, target: &Target) -> Result<(), RpcError> {
        let is_known = lock(&self.peers).contains_key(target);
        let (address, is_member) = match target {
            Target::Server(address) => (address, self.directory.is_server(address)),
            Target::Agent(address) => (address, is_known || self.directory.is_agent(address).await),
        };
        if !is_member {
            return Err(RpcError::unavailable(format!("this host's agent knows no member at {address}")));
        }
        Ok(())
    }

    async fn forward(&self, user: Uid, target: Target, frame: &[u8]) -> Result<Vec<u8>, RpcError> {
        if let Some(own) = self.only.filter(|&own| own != user) {
            let own = own.0;
            return Err(RpcError::Refused(format!(
                "this host's agent runs as user {own}, and serves no other"
            )));
        }
        if matches!(&target, Target::Server(address) | Target::Agent(address) if address.len() > MAX_ADDRESS)
        {
            return Err(RpcError::Refused(format!("an address may have {MAX_ADDRESS} bytes")));
        }
        tokio::time::timeout(CALL_TIMEOUT, self.check_member(&target))
            .await
            .map_err(RpcError::unavailable)??;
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
        let reply =
            tokio::time::timeout(CALL_TIMEOUT, peer.line.exchange(&wrap_for_user(user, frame)?)).await;
        reply.unwrap_or_else(|_| Err(silent(peer.address())))
    }
}

/// Where a call is to go, and the call.
fn split_header(body: &[u8]) -> Result<(Target, &[u8]), RpcError> {
    let (_, mut frame) = PREFIX.open(body)?;
    let target = PREFIX.next(&mut frame)?;
    Ok((target, frame))
}

/// A reply counts against its user's allowance too, until it has been read.
fn charge(
    allowance: Arc<Semaphore>,
    reply: Vec<u8>,
) -> Result<(Vec<u8>, Option<OwnedSemaphorePermit>), RpcError> {
    match allowance.try_acquire_many_owned((reply.len() as u32).saturating_sub(CALL_BYTES)) {
        Ok(more) => Ok((reply, Some(more))),
        Err(_) => Err(RpcError::unavailable("too many replies are unread; slow down")),
    }
}
