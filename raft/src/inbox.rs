//! Answers the calls that this crate serves: Raft's own, those of a repair, and an admin's calls for backups
//! and leadership transfer.

use std::io::Write;
use std::sync::Arc;

use berth_net::api::cluster::{Backup, StepDown, WhoLeads};
use berth_net::{Call, EncodedReply, Incoming, RpcError, lock};
use openraft::raft::{SnapshotResponse, TransferLeaderResponse, VoteRequest, VoteResponse};

use crate::disk::Blob;
use crate::messages::{Append, Appended, Chunk, GetMemberStatus, RequestVote, Transfer};
use crate::repair::{BeginCopy, FetchCopy, ShowVote};
use crate::snapshot::SnapshotData;
use crate::{LogId, Replica, Snapshot, Types, Vote, snapshot};

/// The part of a snapshot that has arrived from the leader so far.
pub(crate) struct Arriving {
    /// The vote of the leader that sends it. A chunk from another leader cannot continue it.
    sender: Vote,
    draft: Arc<dyn Blob>,
    /// How many bytes have arrived, and so the offset of the next chunk.
    length: u64,
}

impl Replica {
    /// Whether this is one of Raft's own calls, which can be answered without waiting for the ledger.
    pub fn is_from_raft(incoming: &Incoming) -> bool {
        incoming.method().starts_with("raft.")
    }

    /// Whether this is the call by which a server learns that it has been removed. It must be answered even
    /// though the caller's certificate is revoked.
    pub fn is_membership_check(incoming: &Incoming) -> bool {
        incoming.method() == GetMemberStatus::METHOD
    }

    /// Answers any call that this crate serves, and refuses any other as unknown.
    pub async fn answer(&self, incoming: Incoming) -> EncodedReply {
        match incoming.method() {
            Append::METHOD => self.answer_peer(incoming, |call| self.append(call)).await,
            RequestVote::METHOD => self.answer_peer(incoming, |call| self.vote(call)).await,
            Transfer::METHOD => self.answer_peer(incoming, |call| self.take_over(call)).await,
            Chunk::METHOD => self.answer_peer(incoming, |call| self.receive(call)).await,
            GetMemberStatus::METHOD => {
                self.answer_peer(incoming, async |GetMemberStatus(id)| Ok(self.member_status(id))).await
            }
            BeginCopy::METHOD => incoming.answer(|call| self.begin_copy_for_repair(call)).await,
            FetchCopy::METHOD => incoming.answer(|FetchCopy(call)| self.chunk_of_copy(call)).await,
            ShowVote::METHOD => incoming.answer(|_: ShowVote| self.own_vote()).await,
            Backup::METHOD => incoming.answer(|call| self.back_up(call)).await,
            StepDown::METHOD => incoming.answer(|call| self.step_down(call)).await,
            WhoLeads::METHOD => {
                incoming.answer(async |WhoLeads| self.catch_up().await.map(|()| self.id)).await
            }
            _ => incoming.unknown(),
        }
    }

    /// Answers AppendEntries.
    pub(crate) async fn append(&self, Append(request): Append) -> Result<Appended, RpcError> {
        if let Some(previous) = request.prev_log_id
            && self.differs_in_first_entry(previous).await?
        {
            return Ok(Appended::Conflict);
        }
        *lock(&self.heard_leader) = Some(tokio::time::Instant::now());
        let last = request.last_log_id();
        let result = self.raft().append_entries(request).await.map_err(RpcError::unavailable)?;
        Ok(Appended::of(result, last))
    }

    /// Whether this server's log is only a first entry, and that entry differs from the leader's at
    /// `leaders`.
    ///
    /// Each founder writes a first entry of its own, which lists the members. At a conflict, openraft would
    /// delete that entry before the leader's has arrived, and a server that knows no members never stands for
    /// election. So the conflict is reported without telling openraft.
    async fn differs_in_first_entry(&self, leaders: LogId) -> Result<bool, RpcError> {
        if leaders.index > 0 {
            return Ok(false);
        }
        let last = self.raft().with_raft_state(|state| state.log_ids.last().copied()).await;
        Ok(last.map_err(RpcError::unavailable)?.is_some_and(|last| last.index == 0 && last != leaders))
    }

    /// Answers RequestVote, for a real vote or a pre-vote.
    async fn vote(&self, call: RequestVote) -> Result<VoteResponse<Types>, RpcError> {
        let mut request = VoteRequest::new(call.vote, call.last_log_id);
        // openraft wants to know which leader asked for the transfer, and the call does not say. That matters
        // only to reads under a leader's lease, which berth never makes, so the leader that this server
        // follows will do.
        if call.leadership_transfer {
            request.leadership_transfer_from = Some(self.own_vote().await?);
        }
        let raft = self.raft();
        let response = if call.binding { raft.vote(request).await } else { raft.pre_vote(request).await };
        response.map_err(RpcError::unavailable)
    }

    /// This server's current vote: its term, and the server that it has voted for or follows.
    pub(crate) async fn own_vote(&self) -> Result<Vote, RpcError> {
        self.raft().with_raft_state(|state| *state.vote_ref()).await.map_err(RpcError::unavailable)
    }

    /// Answers a leader's notice that it is transferring leadership.
    async fn take_over(
        &self,
        Transfer(request): Transfer,
    ) -> Result<TransferLeaderResponse<Types>, RpcError> {
        self.raft().handle_transfer_leader(request).await.map_err(RpcError::unavailable)
    }

    /// Stores one chunk of the leader's snapshot. After the last chunk, it installs the snapshot and returns
    /// Raft's response; before that, it returns `None`.
    async fn receive(&self, chunk: Chunk) -> Result<Option<SnapshotResponse<Types>>, RpcError> {
        let Chunk { vote, offset, bytes, last } = chunk;
        let disk = self.disk();
        let earlier = lock(&self.arriving).take();
        let draft = match earlier {
            _ if offset == 0 => disk.draft().map_err(RpcError::unavailable)?,
            Some(Arriving { sender, draft, length }) if (sender, length) == (vote, offset) => draft,
            _ => return Err(RpcError::unavailable("a piece of the snapshot came out of order")),
        };
        let length = offset + bytes.len() as u64;
        let file = draft.clone();
        let store = move || {
            file.at(offset).write_all(&bytes)?;
            if !last {
                return Ok(None);
            }
            // Raft stops if it cannot install a snapshot, so read the whole file first, and refuse a damaged
            // one.
            snapshot::read(file.at(0)).map(Some)
        };
        let stored = disk.offload(store).await;
        let stored = stored.inspect_err(|error| tracing::warn!(%error, "cannot take the leader's snapshot"));
        let Some((meta, ledger)) = stored.map_err(RpcError::unavailable)? else {
            *lock(&self.arriving) = Some(Arriving { sender: vote, draft, length });
            return Ok(None);
        };
        let snapshot = Snapshot { meta, snapshot: SnapshotData::Arrived(draft, Box::new(ledger)) };
        self.raft().install_full_snapshot(vote, snapshot).await.map(Some).map_err(RpcError::unavailable)
    }
}
