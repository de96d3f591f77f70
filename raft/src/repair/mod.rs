//! Repairing a damaged snapshot or log: from the ledger in memory if that is enough, and otherwise from a peer.
//!
//! A repair must leave the server with all that it has promised: its vote, and every entry that it has confirmed.

mod from_memory;
mod from_peers;
mod serving;

use berth_net::Role::Server;
use berth_net::api::cluster::{Backup, Piece};
use berth_net::{ServerId, call};
use berth_sched::version::NewIn;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub(crate) use self::from_peers::Repair;
use crate::Vote;

/// Asks a server to make a copy of its ledger for the caller. The reply is that server's vote.
#[derive(Serialize, Deserialize)]
pub(crate) struct BeginCopy {
    #[serde(with = "NewIn::<2>")]
    id: Uuid,
    caller: ServerId,
    /// If so, only the leader may answer.
    has_lost_its_log: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct FetchCopy(#[serde(with = "NewIn::<2>")] pub(crate) Backup);

#[derive(Serialize, Deserialize)]
pub(crate) struct ShowVote(#[serde(with = "NewIn::<2>")] ());

call!(BeginCopy, "raft.begin-copy" -> Vote, by Server(id) if call => *id == call.caller);
call!(FetchCopy, "raft.fetch-copy" -> Piece, by Server(_));
call!(ShowVote, "raft.show-vote" -> Vote, by Server(_));
