//! The agent's end of the relay. It forwards users' calls, and bounds the memory that each user can make the
//! agent spend.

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
use tokio::time::timeout;

use super::{Target, read_body, read_head, short_socket_path, write_message};
use crate::transport::codec::MAX_FRAME;
use crate::transport::{RELAY_HEADER, no_answer, wrap_for_user};
use crate::{Dialer, EncodedReply, Peer, RpcError, lock};

/// The timeout of a forwarded call. It is longer than any caller waits.
const CALL_TIMEOUT: Duration = Duration::from_secs(20);
/// One user's allowance: the most bytes that their connections, calls and unread replies may take at once.
const USER_BYTES: usize = 4 * MAX_FRAME;
/// The least that a call counts toward its user's allowance.
const CALL_BYTES: u32 = 16 << 10;
/// What a connection counts toward its user's allowance.
const CONNECTION_BYTES: u32 = 64 << 10;
/// The most bytes in the address of a call's target.
const MAX_ADDRESS: usize = 300;
/// The cache of peers is emptied when it has this many.
const MAX_PEERS: usize = 16_384;

/// Tells the relay which addresses belong to the cluster's members. Without this check, a user could make the
/// agent send packets to any address.
pub trait MemberDirectory: Send + Sync {
    fn is_server(&self, address: &str) -> bool;

    fn is_agent<'a>(&'a self, address: &'a str) -> BoxFuture<'a, bool>;
}

/// Takes local users' calls on a Unix socket, and forwards them to servers and agents.
pub struct Relay {
    dialer: Box<dyn Dialer>,
    directory: Box<dyn MemberDirectory>,
    /// If set, calls from any other user are refused. An agent that is not root sets this to its own uid,
    /// because it could run no other user's jobs.
    only_user: Option<Uid>,
    peers: Mutex<BTreeMap<Target, Peer>>,
    /// For each user, a semaphore with one permit for each byte of [`USER_BYTES`].
    allowances: Mutex<BTreeMap<Uid, Arc<Semaphore>>>,
}

impl Relay {
    /// Binds a socket at `path` that every user may connect to, replacing any stale one. The returned future
    /// serves calls until it is dropped. With `only_user`, it serves no other user.
    pub fn listen<D: Dialer + 'static, M: MemberDirectory + 'static>(
        path: &Path,
        dialer: D,
        directory: M,
        only_user: Option<Uid>,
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
            only_user,
            peers: Mutex::default(),
            allowances: Mutex::default(),
        });
        Ok(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => _ = tokio::spawn(relay.clone().serve(stream)),
                    // The process has run out of file descriptors, so wait for some to be closed.
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                }
            }
        })
    }

    /// Serves one connection until it closes, with a task for each call. Reading pauses while the user's
    /// allowance is used up.
    async fn serve(self: Arc<Self>, stream: UnixStream) -> io::Result<()> {
        let user = Uid(stream.peer_cred()?.uid());
        let allowance =
            lock(&self.allowances).entry(user).or_insert_with(|| Semaphore::new(USER_BYTES).into()).clone();
        let _connection_charge = allowance.try_acquire_many(CONNECTION_BYTES).map_err(io::Error::other)?;
        let (mut from, to) = stream.into_split();
        let mut calls = JoinSet::new();
        let to = Arc::new(tokio::sync::Mutex::new(to));
        loop {
            let (number, length) = read_head(&mut from).await?;
            let call_charge = allowance.clone().acquire_many_owned(length.max(CALL_BYTES)).await;
            let body = read_body(&mut from, length).await?;
            let relay = self.clone();
            let to = to.clone();
            let allowance = allowance.clone();
            // Free the tasks of the calls that have finished.
            while calls.try_join_next().is_some() {}
            calls.spawn(async move {
                let (reply, reply_charge) = relay.answer(user, &body, allowance).await;
                let _ = write_message(&mut *to.lock().await, number, &reply).await;
                drop(call_charge);
                drop(reply_charge);
            });
        }
    }

    /// Returns the reply to one call, and the part of the user's allowance that the reply takes until it has
    /// been written.
    async fn answer(
        &self,
        user: Uid,
        body: &[u8],
        allowance: Arc<Semaphore>,
    ) -> (Vec<u8>, Option<OwnedSemaphorePermit>) {
        let (target, frame) = match split_header(body) {
            Ok(parts) => parts,
            Err(error) => return (EncodedReply::refusal(&[], error).0, None),
        };
        let reply = match self.forward(user, target, frame).await {
            Ok(reply) => reply,
            Err(error) => return (EncodedReply::refusal(frame, error).0, None),
        };
        let extra_bytes = (reply.len() as u32).saturating_sub(CALL_BYTES);
        match allowance.try_acquire_many_owned(extra_bytes) {
            Ok(charge) => (reply, Some(charge)),
            Err(_) => {
                let error = RpcError::unavailable("too many replies are unread; slow down");
                (EncodedReply::refusal(frame, error).0, None)
            }
        }
    }

    /// Fails unless the target is a member of the cluster. The error is not final, because the caller may
    /// learn of a new or removed member sooner or later than the agent does.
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

    /// Checks a user's call, sends it to its target with the user's uid, and returns the encoded reply.
    async fn forward(&self, user: Uid, target: Target, frame: &[u8]) -> Result<Vec<u8>, RpcError> {
        if let Some(Uid(only_user)) = self.only_user
            && only_user != user.0
        {
            return Err(RpcError::Refused(format!(
                "this host's agent runs as user {only_user}, and serves no other"
            )));
        }
        let (Target::Server(address) | Target::Agent(address)) = &target;
        if address.len() > MAX_ADDRESS {
            return Err(RpcError::Refused(format!("an address may have {MAX_ADDRESS} bytes")));
        }
        timeout(CALL_TIMEOUT, self.check_member(&target)).await.map_err(RpcError::unavailable)??;
        let peer = self.peer(target);
        let wrapped = wrap_for_user(user, frame)?;
        let reply = timeout(CALL_TIMEOUT, peer.transport.exchange(&wrapped)).await;
        reply.unwrap_or_else(|_| Err(no_answer(peer.address())))
    }

    /// The peer for a target, which is made on first use and then shared by all users.
    fn peer(&self, target: Target) -> Peer {
        let mut peers = lock(&self.peers);
        if peers.len() >= MAX_PEERS {
            peers.clear();
        }
        let dial = |target: &Target| match target {
            Target::Server(address) => self.dialer.server(address),
            Target::Agent(address) => self.dialer.agent(address),
        };
        peers.entry(target).or_insert_with_key(dial).clone()
    }
}

/// Splits the body of a user's message into its target and the frame to forward.
fn split_header(body: &[u8]) -> Result<(Target, &[u8]), RpcError> {
    let (_, mut frame) = RELAY_HEADER.open(body)?;
    let target = RELAY_HEADER.next(&mut frame)?;
    Ok((target, frame))
}
