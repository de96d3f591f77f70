//! The bridge between Kubernetes and berth. It reports nodes and pods to the ledger, and binds each pod to
//! the node that the ledger has granted it.
//!
//! The bridge is an ordinary client of the servers, and stores nothing. Everything that it must do follows
//! from the state of Kubernetes and of the ledger, so a standby bridge can take over at any moment.
//!
//! # The path of one pod
//!
//! 1. A watch sees a new pod that names this scheduler (`watch.rs`), and reduces it to what placement
//!    depends on (`read/`). The bridge keeps the result in its view of Kubernetes (`cluster/`).
//! 2. Once the pod's PodGroup is complete, the bridge submits its pods as one job (`bridge/groups.rs`).
//! 3. The ledger grants the job its nodes, and the bridge learns of it (`bridge/ledger_sync.rs`).
//! 4. The bridge checks that each pod still fits (`bridge/binding.rs`), gives its claims their devices and volumes
//!    (`bridge/claims.rs`), and sends its Binding (`api.rs`).
//! 5. When the pod ends, the bridge releases its resources in the ledger (`bridge/jobs.rs`).
//!
//! `bridge/` makes every decision and does no I/O. `io_loop.rs` connects it to the network.

mod api;
mod bridge;
mod cluster;
mod expression;
mod io_loop;
mod read;
mod watch;

use std::path::PathBuf;

use berth_net::RpcError;
use berth_sched::job::Uid;

pub use self::io_loop::run;

/// The settings of a bridge.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The bridge schedules the pods whose `schedulerName` is this.
    pub scheduler_name: String,
    /// The node label that names a node's rack.
    pub rack_label: String,
    /// The user who owns the jobs of the pods.
    pub user: Uid,
    /// The kubeconfig file to use; `None` for the usual one, or for the service account inside a pod.
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use; `None` for the current context.
    pub context: Option<String>,
    /// The bytes of SSD to give each rack that the bridge adds to the machine.
    pub rack_ssd: u64,
    /// The most requests to send to Kubernetes in one second, apart from watches; `None` for no limit.
    pub qps: Option<u32>,
}

impl Options {
    pub fn new(scheduler_name: String, rack_label: String, user: Uid) -> Self {
        Self { scheduler_name, rack_label, user, kubeconfig: None, context: None, rack_ssd: 0, qps: None }
    }
}

/// An error that stops the bridge, because retrying cannot help.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot tell how to reach Kubernetes: {0}; give --kubeconfig, or run in a pod")]
    Config(String),
    #[error("berth refuses the bridge: {0}")]
    Refused(RpcError),
}
