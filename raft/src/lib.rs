//! The replicated ledger: openraft, with its log in sled and its calls over `berth-net`. Other crates use a
//! [`Replica`] to read the ledger and to propose commands. openraft's types stay inside this crate.
//!
//! Many of the files add methods to `Replica`, each for one subject.
//!
//! | Subject | Files |
//! | --- | --- |
//! | the handle, and reads | `replica`, `subscription`, `version` |
//! | a write's path | `proposer` batches commands, `log` and `recent_entries` store them, `state_machine` applies them |
//! | calls between servers | `messages` declares them, `network` sends them, `inbox` answers them |
//! | membership | `members` changes it; by `membership_check` a server learns of its removal |
//! | snapshots | `snapshot` is their format; `compaction` decides when to take one |
//! | starting and stopping | `start`, `health`, and `restart` after a disk failure |
//! | disasters | `repair/`, `backup`, `restore`, `incarnation` |
//! | storage | `stored` has Raft's records as they are encoded; `disk/` is below all else |
//! | simulation | `model_inspection` reads Raft's records on a modelled disk |

mod backup;
mod compaction;
mod disk;
mod health;
mod inbox;
mod incarnation;
mod log;
mod members;
mod membership_check;
mod messages;
#[cfg(any(test, feature = "simulation"))]
mod model_inspection;
mod network;
mod proposer;
mod recent_entries;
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
pub use self::proposer::as_admin;
pub use self::replica::{RaftStatus, Replica};
pub use self::restore::RestorePlan;
pub use self::state_machine::{Applied, Checkpoint, blocking};
pub use self::subscription::{Subscription, Update};

openraft::declare_raft_types!(Types: D = Proposal, R = Vec<Response>, AsyncRuntime = Runtime);

/// openraft's runtime, with election timeouts that come from a seed, so that a simulation can repeat them.
type Runtime = DeterministicRng<openraft::TokioRuntime>;
type Raft = openraft::Raft<Types, state_machine::StateMachine>;
type Metrics = openraft::RaftMetrics<Types>;
type LogEntry = alias::EntryOf<Types>;
type LogId = alias::LogIdOf<Types>;
type Vote = alias::VoteOf<Types>;
/// The servers' ids and addresses and which of them vote, with the id of the log entry that set them.
type Members = alias::StoredMembershipOf<Types>;
type SnapshotMeta = alias::SnapshotMetaOf<Types>;
type Snapshot = alias::SnapshotOf<Types, snapshot::SnapshotData>;

/// Whether a server's data directory has a log. A directory without one need not be empty: a new disk has
/// `lost+found`, for example.
pub fn has_log(dir: &std::path::Path) -> bool {
    disk::Directory::has_log(dir)
}
