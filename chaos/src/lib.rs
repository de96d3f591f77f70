//! Real clusters on one machine, and drills that break them on purpose.

mod checker;
mod cluster;
pub mod drill;
mod layout;
mod network;
mod processes;

pub use self::cluster::{Daemon, LocalCluster};
pub use self::layout::ClusterSpec;
