//! Sends Raft's calls: openraft's network traits, implemented on `berth-net`.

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

/// The timeout of AppendEntries. openraft would allow only one heartbeat interval, which a single slow fsync
/// exceeds.
const APPEND_TIMEOUT: Duration = Duration::from_secs(2);
/// The timeout of one chunk of a snapshot. The reply to the last chunk waits until the snapshot is installed.
const CHUNK_TIMEOUT: Duration = Duration::from_secs(60);
/// The size of the chunks in which snapshots and backups are sent.
const CHUNK_BYTES: u64 = 1 << 20;

/// Keeps one connection to each other server, which Raft and the actors share.
#[derive(Clone)]
pub(crate) struct Peers {
    dialer: Arc<dyn Dialer>,
    known: Arc<Mutex<BTreeMap<String, Peer>>>,
}

impl Peers {
    pub(crate) fn new(dialer: impl Dialer + 'static) -> Self {
        Self { dialer: Arc::new(dialer), known: Arc::default() }
    }

    /// The peer for the server at an address, which is made on first use and then kept.
    pub(crate) fn get(&self, address: &str) -> Peer {
        lock(&self.known).entry(address.to_owned()).or_insert_with(|| self.dialer.server(address)).clone()
    }

    /// A new peer for the agent at an address.
    pub(crate) fn agent(&self, address: &str) -> Peer {
        self.dialer.agent(address)
    }
}

/// Gives the network access to Raft's metrics. It is filled in once Raft has started, which is after the
/// network has been made.
pub(crate) type MetricsSlot = Arc<OnceLock<WatchReceiverOf<Types, Metrics>>>;

/// Makes a [`Link`] for each server that openraft wants to call.
pub(crate) struct Links {
    pub(crate) peers: Peers,
    pub(crate) shared: Arc<Shared>,
    pub(crate) metrics: MetricsSlot,
}

impl RaftNetworkFactory<Types> for Links {
    type Network = Link;

    async fn new_client(&mut self, to: ServerId, node: &BasicNode) -> Link {
        Link {
            to,
            peer: self.peers.get(&node.addr),
            shared: self.shared.clone(),
            metrics: self.metrics.clone(),
        }
    }
}

/// Sends Raft's calls to one other server.
pub(crate) struct Link {
    to: ServerId,
    peer: Peer,
    shared: Arc<Shared>,
    metrics: MetricsSlot,
}

/// Reads up to [`CHUNK_BYTES`] of a file from an offset. Returns the bytes, and whether they are the file's
/// last.
pub(crate) async fn read_chunk(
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
    /// Makes a call, stamped with this server's incarnation. If the peer belongs to a later incarnation, this
    /// server is told to stop.
    async fn send<C: Call>(&self, call: C, timeout: Duration) -> Result<C::Reply, Unreachable<Types>> {
        match self.peer.call(&self.shared.incarnation.stamp(call), timeout).await {
            Ok(Some(reply)) => Ok(reply),
            Ok(None) => {
                self.shared.incarnation.superseded.notify_one();
                Err(Unreachable::new(&RpcError::unavailable("it has been restored")))
            }
            Err(error) => Err(Unreachable::new(&error)),
        }
    }

    /// Sends a snapshot file in chunks, and returns the follower's response to the last.
    async fn send_snapshot(
        &self,
        vote: Vote,
        file: Arc<dyn Blob>,
    ) -> Result<SnapshotResponse<Types>, Unreachable<Types>> {
        let mut offset = 0;
        let failure = loop {
            let (bytes, last) = match read_chunk(&self.shared.snapshots.disk, file.clone(), offset).await {
                Ok(chunk) => chunk,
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
        // The file could not be read, or the follower failed at the last chunk, which is when it checks the
        // snapshot. Either way this server's own file may be damaged.
        self.shared.verify_snapshot().await;
        Err(failure)
    }
}

/// Converts openraft's request. `binding` is `false` for a pre-vote.
fn request_vote(request: VoteRequest<Types>, binding: bool) -> RequestVote {
    let VoteRequest { vote, last_log_id, leadership_transfer_from } = request;
    RequestVote { vote, last_log_id, leadership_transfer: leadership_transfer_from.is_some(), binding }
}

/// The result of one of Raft's calls, as openraft expects it.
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
        let last_confirmed = |link: &Self| confirmed(&link.metrics.get()?.borrow_watched(), link.to);
        match self.send(Append(request), APPEND_TIMEOUT).await? {
            Appended::Success => Ok(Ok(last)),
            Appended::PartialSuccess(accepted) => Ok(Ok(accepted)),
            Appended::HigherVote(vote) => Ok(Err(AppendError::HigherVote(vote))),
            Appended::Conflict => {
                match previous.filter(|previous| Some(previous.index) > last_confirmed(self)) {
                    Some(log_id) => Ok(Err(AppendError::Conflict { log_id, hint: None })),
                    // The follower lacks an entry that it has confirmed, and openraft asserts that this never
                    // happens. The follower learns of its loss by its membership check, and stops.
                    None => {
                        Err(Unreachable::new(&RpcError::unavailable("it has lost entries that it confirmed"))
                            .into())
                    }
                }
            }
        }
    }

    async fn vote(&mut self, request: VoteRequest<Types>, option: RPCOption) -> Sent<VoteResponse<Types>> {
        Ok(self.send(request_vote(request, true), option.hard_ttl()).await?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Sent<VoteResponse<Types>> {
        Ok(self.send(request_vote(request, false), option.hard_ttl()).await?)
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
