//! The leases of this node's attempts. The supervisors hold them, so that they run out even if the agent dies.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use berth_net::codec::Format;
use berth_net::{LeaseHolder, lock};
use berth_sched::agent::lease::{Lease, Renewal, Uptime, Witnesses};
use berth_sched::job::Attempt;
use tokio::sync::watch;

use crate::supervisor::uptime;

const WITNESSES: Format = Format::new("list of witnesses");

pub(super) struct NodeLeases {
    path: PathBuf,
    /// The leases of the attempts that this agent has prepared. One may wait long for its other nodes to start.
    prepared: Mutex<BTreeMap<Attempt, Lease>>,
    /// The last renewal, which the supervisors have yet to be sent.
    pub(super) renewal: watch::Sender<Option<Renewal>>,
    /// Whether the node has any lease, so that most nodes send their supervisors nothing.
    has_leases: AtomicBool,
}

impl NodeLeases {
    pub(super) fn open(dir: &Path) -> (Self, Witnesses) {
        let path = dir.join("witnesses");
        let stored = std::fs::read(&path).ok().and_then(|bytes| WITNESSES.decode(&bytes).ok());
        let stored: Witnesses = stored.unwrap_or_default();
        let has_leases = AtomicBool::new(!stored.grace.is_zero());
        (Self { path, prepared: Mutex::default(), renewal: watch::Sender::new(None), has_leases }, stored)
    }

    pub(super) fn begin(&self, attempt: Attempt, grace: Duration, last: Option<Renewal>) {
        let mut lease = Lease::new(grace);
        if let Some(renewal) = last {
            lease.renew(renewal, uptime());
        }
        lock(&self.prepared).insert(attempt, lease);
    }

    /// From now on its supervisor has it.
    pub(super) fn take(&self, attempt: Attempt) -> Option<Lease> {
        lock(&self.prepared).remove(&attempt)
    }
}

impl LeaseHolder for NodeLeases {
    fn now(&self) -> Uptime {
        uptime()
    }

    fn renew(&self, renewal: Renewal) {
        for lease in lock(&self.prepared).values_mut() {
            lease.renew(renewal, uptime());
        }
        if self.has_leases.load(Ordering::Relaxed) {
            self.renewal.send_replace(Some(renewal));
        }
    }

    fn store(&self, witnesses: &Witnesses) {
        self.has_leases.store(!witnesses.grace.is_zero(), Ordering::Relaxed);
        // A write that fails leaves nothing that can be decoded, and so no older witnesses.
        let _ = std::fs::remove_file(&self.path);
        if let Ok(bytes) = WITNESSES.encode(witnesses) {
            let _ = std::fs::write(&self.path, bytes);
        }
    }
}
