//! The ledger, replicated: openraft over sled and QUIC. openraft's types stay inside this crate.

mod backup;
mod compaction;
mod disk;
mod feed;
mod inbox;
mod incarnation;
mod log;
mod machine;
mod members;
mod messages;
mod network;
mod proposer;
mod repair;
mod replica;
mod restore;
mod roll_call;
mod snapshot;
mod start;
mod stored;
#[cfg(test)]
mod tests;
mod upkeep;
mod version;

use berth_sched::ledger::Response;
use openraft::type_config::alias;
use openraft_rt::deterministic_rng::DeterministicRng;

pub use self::backup::read_backup;
pub use self::disk::DAMAGED;
#[cfg(any(test, feature = "simulation"))]
pub use self::disk::ModelDisk;
pub use self::feed::{Feed, Update};
pub use self::machine::{Applied, Checkpoint};
use self::proposer::Proposal;
pub use self::replica::{Replica, Standing};
pub use self::restore::Seed;

openraft::declare_raft_types!(Types: D = Proposal, R = Vec<Response>, AsyncRuntime = Runtime);

/// Election timeouts come from a seed, so that a simulation can repeat them.
type Runtime = DeterministicRng<openraft::TokioRuntime>;
type Raft = openraft::Raft<Types, machine::StateMachine>;
type Metrics = openraft::RaftMetrics<Types>;
type LogEntry = alias::EntryOf<Types>;
type LogId = alias::LogIdOf<Types>;
type Vote = alias::VoteOf<Types>;
type Members = alias::StoredMembershipOf<Types>;
type SnapshotMeta = alias::SnapshotMetaOf<Types>;
type Snapshot = alias::SnapshotOf<Types, snapshot::Image>;

/// Whether a server's data directory has its log. A new disk may have other things, such as `lost+found`.
pub fn has_log(dir: &std::path::Path) -> bool {
    disk::Directory::has_log(dir)
}
