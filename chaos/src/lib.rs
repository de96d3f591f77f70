//! Real clusters on one machine, and drills that break them on purpose.

mod cluster;
mod drill;
mod layout;

pub use self::cluster::{Daemon, LocalCluster};
pub use self::drill::leader_kill;
pub use self::layout::{Blueprint, Setting};
