//! Raft's messages over QUIC. Only servers may send them.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use berth_net::Role::Server;
use berth_net::{Call, Dialer, Fault, Peer, ServerId, call, lock};
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::WatchReceiverOf;
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};
use serde::{Deserialize, Serialize};

use crate::disk::{Blob, Disk};
use crate::machine::Shared;
use crate::members::confirmed;
use crate::snapshot::Image;
use crate::{Metrics, Snapshot, Types, Vote};

/// openraft would allow one heartbeat, which a single slow fsync exceeds.
const APPEND_TIMEOUT: Duration = Duration::from_secs(2);
const CHUNK_TIMEOUT: Duration = Duration::from_secs(60);
const CHUNK_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct Append(pub(crate) AppendEntriesRequest<Types>);

#[derive(Serialize, Deserialize)]
pub(crate) struct Canvass {
    pub(crate) request: VoteRequest<Types>,
    /// A pre-vote asks without changing anyone's term.
    pub(crate) binding: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Transfer(pub(crate) TransferLeaderRequest<Types>);

#[derive(Serialize, Deserialize)]
pub(crate) struct Chunk {
    pub(crate) vote: Vote,
    pub(crate) offset: u64,
    #[serde(with = "serde_bytes")]
    pub(crate) bytes: Vec<u8>,
    pub(crate) last: bool,
}

/// Asks what the leader knows of a server. Any other has no answer.
#[derive(Serialize, Deserialize)]
pub(crate) struct Locate(pub(crate) ServerId);

#[derive(Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) term: u64,
    pub(crate) is_member: bool,
    /// The last index that it has confirmed.
    pub(crate) confirmed: Option<u64>,
}

call!(Locate, "raft.locate" -> Option<Place>, by Server(_));
call!(Append, "raft.append" -> AppendEntriesResponse<Types>, by Server(_));
call!(Canvass, "raft.vote" -> VoteResponse<Types>, by Server(_));
call!(Transfer, "raft.transfer" -> TransferLeaderResponse<Types>, by Server(_));
call!(Chunk, "raft.snapshot" -> Option<SnapshotResponse<Types>>, by Server(_));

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
        reply.map_err(|fault| Unreachable::new(&fault))?.ok_or_else(|| {
            self.shared.incarnation.superseded.notify_one();
            Unreachable::new(&Fault::unavailable("it has been restored"))
        })
    }
}

type Sent<T> = Result<T, RPCError<Types>>;

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = Image;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Sent<AppendEntriesResponse<Types>> {
        let assumed = request.prev_log_id.map(|id| id.index);
        let reply = self.send(Append(request), APPEND_TIMEOUT).await?;
        let known = || confirmed(&self.progress.get()?.borrow_watched(), self.to);
        // openraft asserts that this never happens. The server learns of it by the roll call, and stops.
        if matches!(reply, AppendEntriesResponse::Conflict) && assumed <= known() {
            return Err(Unreachable::new(&Fault::unavailable("it has lost entries that it confirmed")).into());
        }
        Ok(reply)
    }

    async fn vote(&mut self, request: VoteRequest<Types>, option: RPCOption) -> Sent<VoteResponse<Types>> {
        Ok(self.send(Canvass { request, binding: true }, option.hard_ttl()).await?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Sent<VoteResponse<Types>> {
        Ok(self.send(Canvass { request, binding: false }, option.hard_ttl()).await?)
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
        let (Image::Kept(file) | Image::Arrived(file, _)) = snapshot.snapshot;
        let send = async {
            let mut offset = 0;
            loop {
                let (bytes, last) = piece(&self.shared.shelf.disk, file.clone(), offset)
                    .await
                    .map_err(|error| Unreachable::new(&error))?;
                match self.send(Chunk { vote, offset, bytes, last }, CHUNK_TIMEOUT).await? {
                    Some(reply) => return Ok(reply),
                    None if last => {
                        return Err(Unreachable::new(&Fault::unavailable("it was not installed")));
                    }
                    None => offset += CHUNK_BYTES,
                }
            }
        };
        tokio::select! {
            biased;
            reply = send => Ok(reply?),
            closed = cancel => Err(closed.into()),
        }
    }
}
