//! The sending side of Raft's calls.

use std::collections::BTreeMap;
use std::io;
use std::io::Read;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use berth_net::{Call, Dialer, Peer, RpcError, ServerId, lock};
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::WatchReceiverOf;
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};

use crate::disk::{Blob, Disk};
use crate::members::confirmed;
use crate::messages::{Append, Appended, Chunk, RequestVote, Transfer};
use crate::snapshot::SnapshotData;
use crate::state_machine::Shared;
use crate::{Metrics, Snapshot, Types, Vote};

/// openraft would allow one heartbeat, which a single slow fsync exceeds.
const APPEND_TIMEOUT: Duration = Duration::from_secs(2);
const CHUNK_TIMEOUT: Duration = Duration::from_secs(60);
const CHUNK_BYTES: u64 = 1 << 20;

/// One connection to each other server, shared by Raft and the actors.
#[derive(Clone)]
pub(crate) struct Peers {
    dialer: Arc<dyn Dialer>,
    known: Arc<Mutex<BTreeMap<String, Peer>>>,
}

impl Peers {
    pub(crate) fn new(dialer: impl Dialer + 'static) -> Self {
        Self { dialer: Arc::new(dialer), known: Arc::default() }
    }

    pub(crate) fn get(&self, address: &str) -> Peer {
        lock(&self.known).entry(address.to_owned()).or_insert_with(|| self.dialer.server(address)).clone()
    }

    pub(crate) fn agent(&self, address: &str) -> Peer {
        self.dialer.agent(address)
    }
}

/// Raft's own view of the group, once it runs.
pub(crate) type Progress = Arc<OnceLock<WatchReceiverOf<Types, Metrics>>>;

pub(crate) struct Links {
    pub(crate) peers: Peers,
    pub(crate) shared: Arc<Shared>,
    pub(crate) progress: Progress,
}

impl RaftNetworkFactory<Types> for Links {
    type Network = Link;

    async fn new_client(&mut self, to: ServerId, node: &BasicNode) -> Link {
        Link {
            to,
            peer: self.peers.get(&node.addr),
            shared: self.shared.clone(),
            progress: self.progress.clone(),
        }
    }
}

pub(crate) struct Link {
    to: ServerId,
    peer: Peer,
    shared: Arc<Shared>,
    progress: Progress,
}

/// A piece of a file, and whether it is the last.
pub(crate) async fn piece(
    disk: &Arc<dyn Disk>,
    file: Arc<dyn Blob>,
    offset: u64,
) -> io::Result<(Vec<u8>, bool)> {
    let read = move || {
        let mut bytes = Vec::new();
        let count = file.at(offset).take(CHUNK_BYTES).read_to_end(&mut bytes)?;
        Ok((bytes, (count as u64) < CHUNK_BYTES))
    };
    disk.offload(read).await
}

impl Link {
    async fn send<C: Call>(&self, call: C, timeout: Duration) -> Result<C::Reply, Unreachable<Types>> {
        let reply = self.peer.call(&self.shared.incarnation.stamp(call), timeout).await;
        reply.map_err(|error| Unreachable::new(&error))?.ok_or_else(|| {
            self.shared.incarnation.superseded.notify_one();
            Unreachable::new(&RpcError::unavailable("it has been restored"))
        })
    }

    async fn send_snapshot(
        &self,
        vote: Vote,
        file: Arc<dyn Blob>,
    ) -> Result<SnapshotResponse<Types>, Unreachable<Types>> {
        let mut offset = 0;
        let failure = loop {
            let (bytes, last) = match piece(&self.shared.shelf.disk, file.clone(), offset).await {
                Ok(piece) => piece,
                Err(error) => break Unreachable::new(&error),
            };
            match self.send(Chunk { vote, offset, bytes, last }, CHUNK_TIMEOUT).await {
                Ok(Some(reply)) => return Ok(reply),
                Ok(None) if last => break Unreachable::new(&RpcError::unavailable("it was not installed")),
                Ok(None) => offset += CHUNK_BYTES,
                Err(failure) if last => break failure,
                Err(failure) => return Err(failure),
            }
        };
        // A follower checks a snapshot once it has all of it, so this server's own file may be at fault.
        self.shared.verify_snapshot().await;
        Err(failure)
    }
}

fn canvass(request: VoteRequest<Types>, binding: bool) -> RequestVote {
    let VoteRequest { vote, last_log_id, leadership_transfer_from } = request;
    RequestVote { vote, last_log_id, leadership_transfer: leadership_transfer_from.is_some(), binding }
}

type Sent<T> = Result<T, RPCError<Types>>;

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = SnapshotData;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Sent<AppendResult<Types>> {
        let previous = request.prev_log_id;
        let last = request.last_log_id();
        let known = |link: &Self| confirmed(&link.progress.get()?.borrow_watched(), link.to);
        match self.send(Append(request), APPEND_TIMEOUT).await? {
            Appended::Success => Ok(Ok(last)),
            Appended::PartialSuccess(accepted) => Ok(Ok(accepted)),
            Appended::HigherVote(vote) => Ok(Err(AppendError::HigherVote(vote))),
            Appended::Conflict => match previous.filter(|previous| Some(previous.index) > known(self)) {
                Some(log_id) => Ok(Err(AppendError::Conflict { log_id, hint: None })),
                // openraft asserts that this never happens. The server learns of it by the roll call, and stops.
                None => {
                    Err(Unreachable::new(&RpcError::unavailable("it has lost entries that it confirmed"))
                        .into())
                }
            },
        }
    }

    async fn vote(&mut self, request: VoteRequest<Types>, option: RPCOption) -> Sent<VoteResponse<Types>> {
        Ok(self.send(canvass(request, true), option.hard_ttl()).await?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Sent<VoteResponse<Types>> {
        Ok(self.send(canvass(request, false), option.hard_ttl()).await?)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Sent<TransferLeaderResponse<Types>> {
        Ok(self.send(Transfer(request), option.hard_ttl()).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let (SnapshotData::Kept(file) | SnapshotData::Arrived(file, _)) = snapshot.snapshot;
        tokio::select! {
            biased;
            reply = self.send_snapshot(vote, file) => Ok(reply?),
            closed = cancel => Err(closed.into()),
        }
    }
}
