//! What servers say to each other about Raft. Where openraft's own types have changed, these keep the first layout.

use berth_net::Role::Server;
use berth_net::{ServerId, call};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteResponse,
};
use serde::{Deserialize, Serialize};

use crate::{LogId, Types, Vote};

#[derive(Serialize, Deserialize)]
pub(crate) struct Append(pub(crate) AppendEntriesRequest<Types>);

#[derive(Serialize, Deserialize)]
pub(crate) enum Appended {
    /// The follower has every entry that was sent.
    Success,
    PartialSuccess(Option<LogId>),
    /// It lacks the entry before them.
    Conflict,
    HigherVote(Vote),
}

impl Appended {
    /// `last` is the last entry that was sent, or else the one before them.
    pub(crate) fn of(result: AppendResult<Types>, last: Option<LogId>) -> Self {
        match result {
            Ok(accepted) if accepted == last => Self::Success,
            Ok(accepted) => Self::PartialSuccess(accepted),
            Err(AppendError::Conflict { log_id: _, hint: _ }) => Self::Conflict,
            Err(AppendError::HigherVote(vote)) => Self::HigherVote(vote),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RequestVote {
    pub(crate) vote: Vote,
    pub(crate) last_log_id: Option<LogId>,
    /// Whether the leader has asked the candidate to take over, so that voters need not wait for its lease to end.
    pub(crate) leadership_transfer: bool,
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
pub(crate) struct GetMemberStatus(pub(crate) ServerId);

#[derive(Serialize, Deserialize)]
pub(crate) struct MemberStatus {
    pub(crate) term: u64,
    pub(crate) is_member: bool,
    /// The last index that it has confirmed.
    pub(crate) confirmed: Option<u64>,
}

call!(GetMemberStatus, "raft.locate" -> Option<MemberStatus>, by Server(_));
call!(Append, "raft.append" -> Appended, by Server(_));
call!(RequestVote, "raft.vote" -> VoteResponse<Types>, by Server(_));
call!(Transfer, "raft.transfer" -> TransferLeaderResponse<Types>, by Server(_));
call!(Chunk, "raft.snapshot" -> Option<SnapshotResponse<Types>>, by Server(_));
