//! Raft's messages over QUIC. Only servers may send them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use berth_net::Role::Server;
use berth_net::group::StepDown;
use berth_net::{Call, Dialer, Fault, Incoming, Peer, Responded, ServerId, call};
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};
use serde::{Deserialize, Serialize};

use crate::{Raft, Snapshot, Types, Vote, snapshot};

/// openraft would allow one heartbeat, which a single slow fsync exceeds.
const APPEND_TIMEOUT: Duration = Duration::from_secs(2);
const CHUNK_TIMEOUT: Duration = Duration::from_secs(60);
const CHUNK_BYTES: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Append(AppendEntriesRequest<Types>);

#[derive(Serialize, Deserialize)]
struct Canvass {
    request: VoteRequest<Types>,
    /// A pre-vote asks without changing anyone's term.
    binding: bool,
}

#[derive(Serialize, Deserialize)]
struct Transfer(TransferLeaderRequest<Types>);

#[derive(Serialize, Deserialize)]
struct Chunk {
    vote: Vote,
    offset: usize,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
    last: bool,
}

/// Asks the leader for the last index that a server has confirmed to it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Confirmed(pub(crate) ServerId);

call!(Confirmed, "raft.confirmed" -> Option<u64>, by Server(_));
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
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        known.entry(address.to_owned()).or_insert_with(|| self.dialer.server(address)).clone()
    }
}

impl RaftNetworkFactory<Types> for Peers {
    type Network = Link;

    async fn new_client(&mut self, _: ServerId, node: &BasicNode) -> Link {
        Link(self.get(&node.addr))
    }
}

pub(crate) struct Link(Peer);

impl Link {
    async fn send<C: Call>(&self, call: C, timeout: Duration) -> Result<C::Reply, Unreachable<Types>> {
        self.0.call(&call, timeout).await.map_err(|fault| Unreachable::new(&fault))
    }
}

type Sent<T> = Result<T, RPCError<Types>>;

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = Vec<u8>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Sent<AppendEntriesResponse<Types>> {
        Ok(self.send(Append(request), APPEND_TIMEOUT).await?)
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
        let send = async {
            let mut reply = None;
            for (offset, bytes) in (0..).step_by(CHUNK_BYTES).zip(snapshot.snapshot.chunks(CHUNK_BYTES)) {
                let last = offset + bytes.len() == snapshot.snapshot.len();
                reply = self.send(Chunk { vote, offset, bytes: bytes.to_vec(), last }, CHUNK_TIMEOUT).await?;
            }
            reply.ok_or_else(|| Unreachable::new(&Fault::unavailable("the snapshot was not installed")))
        };
        tokio::select! {
            reply = send => Ok(reply?),
            closed = cancel => Err(closed.into()),
        }
    }
}

/// The receiving side.
pub(crate) struct Inbox {
    raft: Raft,
    /// The snapshot that is arriving, and who sends it.
    arriving: Mutex<(Option<Vote>, Vec<u8>)>,
}

impl Inbox {
    pub(crate) fn new(raft: Raft) -> Self {
        Self { raft, arriving: Mutex::default() }
    }

    pub(crate) async fn answer(&self, incoming: Incoming) -> Responded {
        let raft = &self.raft;
        match incoming.method() {
            Append::METHOD => {
                incoming
                    .answer(async |Append(request)| {
                        raft.append_entries(request).await.map_err(Fault::unavailable)
                    })
                    .await
            }
            Canvass::METHOD => incoming.answer(|canvass| self.vote(canvass)).await,
            Transfer::METHOD => {
                incoming
                    .answer(async |Transfer(request)| {
                        raft.handle_transfer_leader(request).await.map_err(Fault::unavailable)
                    })
                    .await
            }
            Confirmed::METHOD => incoming.answer(async |Confirmed(id)| Ok(self.confirmed(id))).await,
            StepDown::METHOD => incoming.answer(|StepDown { to }| self.step_down(to)).await,
            Chunk::METHOD => incoming.answer(|chunk| self.receive(chunk)).await,
            _ => incoming.unknown(),
        }
    }

    async fn step_down(&self, to: ServerId) -> Result<(), Fault> {
        self.raft.trigger().transfer_leader(to).await.map_err(Fault::unavailable)?;
        let handed = self.raft.wait(Some(APPEND_TIMEOUT)).current_leader(to, "step down").await;
        handed.map(drop).map_err(Fault::unavailable)
    }

    fn confirmed(&self, id: ServerId) -> Option<u64> {
        Some(self.raft.metrics().borrow_watched().replication.as_ref()?.get(&id)?.as_ref()?.index)
    }

    async fn vote(&self, Canvass { request, binding }: Canvass) -> Result<VoteResponse<Types>, Fault> {
        if binding { self.raft.vote(request).await } else { self.raft.pre_vote(request).await }
            .map_err(Fault::unavailable)
    }

    async fn receive(&self, chunk: Chunk) -> Result<Option<SnapshotResponse<Types>>, Fault> {
        let bytes = {
            let (sender, bytes) = &mut *self.arriving.lock().unwrap_or_else(PoisonError::into_inner);
            if chunk.offset == 0 {
                (*sender, *bytes) = (Some(chunk.vote), Vec::new());
            } else if (*sender, bytes.len()) != (Some(chunk.vote), chunk.offset) {
                return Err(Fault::unavailable("a piece of the snapshot came out of order"));
            }
            bytes.extend(chunk.bytes);
            if !chunk.last {
                return Ok(None);
            }
            std::mem::take(bytes)
        };
        // Raft stops for good if it cannot install a snapshot, so a bad one must not reach it.
        let check = move || snapshot::decode(&bytes).map(|(meta, _)| Snapshot { meta, snapshot: bytes });
        let snapshot = tokio::task::spawn_blocking(check).await.map_err(Fault::unavailable)??;
        self.raft.install_full_snapshot(chunk.vote, snapshot).await.map(Some).map_err(Fault::unavailable)
    }
}
