//! The ledger, replicated: openraft over sled and QUIC. openraft's types stay inside this crate.

mod disk;
mod log;
mod machine;
mod network;
mod replica;
mod snapshot;
mod stored;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use berth_sched::ledger::{Entry, Response};
use openraft::type_config::alias;
use serde::{Deserialize, Serialize};

pub use self::machine::{Checkpoint, Feed, Update};
pub use self::replica::{Replica, Standing};

/// A ledger entry on its way through Raft.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Proposal(Arc<Entry>);

impl fmt::Display for Proposal {
    /// Leaves out the command, which may hold a user's environment.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an entry from {}", self.0.at.0)
    }
}

openraft::declare_raft_types!(Types: D = Proposal, R = Response);

type Raft = openraft::Raft<Types, machine::StateMachine>;
type LogEntry = alias::EntryOf<Types>;
type LogId = alias::LogIdOf<Types>;
type Vote = alias::VoteOf<Types>;
type Members = alias::StoredMembershipOf<Types>;
type SnapshotMeta = alias::SnapshotMetaOf<Types>;
/// The data is the whole snapshot file.
type Snapshot = alias::SnapshotOf<Types, Vec<u8>>;
