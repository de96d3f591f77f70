//! Real berth clusters on one host, and drills that break them on purpose.
//!
//! - `cluster.rs` starts and stops the server and agent processes of a [`LocalCluster`], and `layout.rs`
//!   writes their certificates and configs. `berth start`, `berth bench` and the end-to-end tests use it too.
//! - [`drill`] is `berth drill`: it injects a fault into a cluster under load, and reports what happened.
//! - `checker/` decides whether the cluster kept its promises during a drill.
//! - `network/` drops packets between daemons, and `processes.rs` inspects processes through `/proc`.
//!
//! The seeded simulation, which needs no real processes, is a test in `chaos/sim`.

mod checker;
mod cluster;
pub mod drill;
mod layout;
mod network;
mod processes;

pub use self::cluster::{Daemon, LocalCluster};
pub use self::layout::ClusterSpec;
