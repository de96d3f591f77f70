//! Repairs a damaged snapshot or log. A repair must leave the server with all that Raft relies on it to
//! remember: its vote, and every entry that it has confirmed to a leader.
//!
//! A running server repairs itself from the ledger in its memory if that is enough (`from_memory`). Otherwise
//! it fetches a copy of a peer's ledger (`from_peers`), which that peer makes in `serving`. This file
//! declares the calls between the two.

mod from_memory;
mod from_peers;
mod serving;

use berth_net::Role::Server;
use berth_net::api::cluster::{Backup, BackupChunk};
use berth_net::{ServerId, call};
use berth_sched::version::NewIn;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub(crate) use self::from_peers::Repair;
use crate::Vote;

/// Asks a server to start a copy of its ledger for the caller. The reply is that server's vote.
#[derive(Serialize, Deserialize)]
pub(crate) struct BeginCopy {
    /// The caller's name for the copy, by which it then fetches it.
    #[serde(with = "NewIn::<2>")]
    id: Uuid,
    caller: ServerId,
    /// Whether the caller needs a new log, and not just a snapshot. If so, only the leader may answer.
    has_lost_its_log: bool,
}

/// Fetches one chunk of the copy that [`BeginCopy`] started.
#[derive(Serialize, Deserialize)]
pub(crate) struct FetchCopy(#[serde(with = "NewIn::<2>")] pub(crate) Backup);

/// Asks a server for its current vote.
#[derive(Serialize, Deserialize)]
pub(crate) struct ShowVote(#[serde(with = "NewIn::<2>")] ());

call!(BeginCopy, "raft.begin-copy" -> Vote, by Server(id) if call => *id == call.caller);
call!(FetchCopy, "raft.fetch-copy" -> BackupChunk, by Server(_));
call!(ShowVote, "raft.show-vote" -> Vote, by Server(_));
