//! Raft's calls between servers. Where openraft's own types have changed since release 0.1, the types here
//! keep that release's layout, so that servers of different releases understand each other.

use berth_net::Role::Server;
use berth_net::{ServerId, call};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteResponse,
};
use serde::{Deserialize, Serialize};

use crate::{LogId, Types, Vote};

/// Raft's AppendEntries call, which is also the leader's heartbeat.
#[derive(Serialize, Deserialize)]
pub(crate) struct Append(pub(crate) AppendEntriesRequest<Types>);

/// A follower's reply to [`Append`].
#[derive(Serialize, Deserialize)]
pub(crate) enum Appended {
    /// The follower has every entry that was sent.
    Success,
    /// The follower has the entries only up to this one.
    PartialSuccess(Option<LogId>),
    /// The follower lacks the entry that precedes those that were sent.
    Conflict,
    /// The follower has this later vote, so the sender no longer leads.
    HigherVote(Vote),
}

impl Appended {
    /// Converts openraft's result. `last` is the last entry that was sent, or if there were none, the entry
    /// before them.
    pub(crate) fn of(result: AppendResult<Types>, last: Option<LogId>) -> Self {
        match result {
            Ok(accepted) if accepted == last => Self::Success,
            Ok(accepted) => Self::PartialSuccess(accepted),
            Err(AppendError::Conflict { log_id: _, hint: _ }) => Self::Conflict,
            Err(AppendError::HigherVote(vote)) => Self::HigherVote(vote),
        }
    }
}

/// Raft's RequestVote call, for a real election or a pre-vote.
#[derive(Serialize, Deserialize)]
pub(crate) struct RequestVote {
    pub(crate) vote: Vote,
    pub(crate) last_log_id: Option<LogId>,
    /// Whether the leader has asked the candidate to take over, so that voters need not wait for its lease to
    /// end.
    pub(crate) leadership_transfer: bool,
    /// `false` for a pre-vote, which asks without changing any server's term.
    pub(crate) binding: bool,
}

/// A leader's notice that it is transferring leadership, and to which server.
#[derive(Serialize, Deserialize)]
pub(crate) struct Transfer(pub(crate) TransferLeaderRequest<Types>);

/// One chunk of a snapshot, as in Raft's InstallSnapshot call. The reply is `None` until the last chunk.
#[derive(Serialize, Deserialize)]
pub(crate) struct Chunk {
    /// The sending leader's vote.
    pub(crate) vote: Vote,
    /// The position of `bytes` in the snapshot file.
    pub(crate) offset: u64,
    #[serde(with = "serde_bytes")]
    pub(crate) bytes: Vec<u8>,
    /// Whether this chunk ends the file.
    pub(crate) last: bool,
}

/// Asks what the leader knows of the server with this id. A server that does not lead replies `None`.
#[derive(Serialize, Deserialize)]
pub(crate) struct GetMemberStatus(pub(crate) ServerId);

/// What a leader knows of another server.
#[derive(Serialize, Deserialize)]
pub(crate) struct MemberStatus {
    /// The leader's term.
    pub(crate) term: u64,
    pub(crate) is_member: bool,
    /// The last log index that the server has confirmed to this leader, if any.
    pub(crate) confirmed: Option<u64>,
}

call!(GetMemberStatus, "raft.locate" -> Option<MemberStatus>, by Server(_));
call!(Append, "raft.append" -> Appended, by Server(_));
call!(RequestVote, "raft.vote" -> VoteResponse<Types>, by Server(_));
call!(Transfer, "raft.transfer" -> TransferLeaderResponse<Types>, by Server(_));
call!(Chunk, "raft.snapshot" -> Option<SnapshotResponse<Types>>, by Server(_));
