//! The bridge to Kubernetes. It tells the ledger of nodes and pods, and binds the pods that the ledger has granted.
//!
//! It stores nothing. Whatever it must do follows from those two, so another can take over at any moment.

mod api;
mod bridge;
mod cluster;
mod io_loop;
mod read;
mod watch;

use std::path::PathBuf;

use berth_net::RpcError;
use berth_sched::job::Uid;

pub use self::io_loop::run;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    pub scheduler_name: String,
    /// The node label that names a node's rack.
    pub rack_label: String,
    /// The owner of the pods' jobs.
    pub user: Uid,
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    /// In bytes, for each rack that the machine does not have yet.
    pub rack_ssd: u64,
    /// The most requests a second, apart from watches.
    pub qps: Option<u32>,
}

impl Options {
    pub fn new(scheduler_name: String, rack_label: String, user: Uid) -> Self {
        Self { scheduler_name, rack_label, user, kubeconfig: None, context: None, rack_ssd: 0, qps: None }
    }
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot tell how to reach Kubernetes: {0}; give --kubeconfig, or run in a pod")]
    Config(String),
    #[error("berth refuses the bridge: {0}")]
    Refused(RpcError),
}
