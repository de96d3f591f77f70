//! The ledger, replicated: openraft over sled and QUIC. openraft's types stay inside this crate.

mod backup;
mod compaction;
mod disk;
mod inbox;
mod incarnation;
mod log;
mod members;
mod membership_check;
mod messages;
mod network;
mod proposer;
mod repair;
mod replica;
mod restart;
mod restore;
mod snapshot;
mod start;
mod state_machine;
mod stored;
mod subscription;
#[cfg(test)]
mod tests;
mod version;

use berth_sched::ledger::Response;
use openraft::type_config::alias;
use openraft_rt::deterministic_rng::DeterministicRng;

pub use self::backup::read_backup;
pub use self::disk::DAMAGED;
#[cfg(any(test, feature = "simulation"))]
pub use self::disk::ModelDisk;
use self::proposer::Proposal;
pub use self::replica::{RaftStatus, Replica};
pub use self::restore::RestorePlan;
pub use self::state_machine::{Applied, Checkpoint};
pub use self::subscription::{Subscription, Update};

openraft::declare_raft_types!(Types: D = Proposal, R = Vec<Response>, AsyncRuntime = Runtime);

/// Election timeouts come from a seed, so that a simulation can repeat them.
type Runtime = DeterministicRng<openraft::TokioRuntime>;
type Raft = openraft::Raft<Types, state_machine::StateMachine>;
type Metrics = openraft::RaftMetrics<Types>;
type LogEntry = alias::EntryOf<Types>;
type LogId = alias::LogIdOf<Types>;
type Vote = alias::VoteOf<Types>;
type Members = alias::StoredMembershipOf<Types>;
type SnapshotMeta = alias::SnapshotMetaOf<Types>;
type Snapshot = alias::SnapshotOf<Types, snapshot::SnapshotData>;

/// Whether a server's data directory has its log. A new disk may have other things, such as `lost+found`.
pub fn has_log(dir: &std::path::Path) -> bool {
    disk::Directory::has_log(dir)
}
