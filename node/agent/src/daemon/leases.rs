//! The agent's part in the [leases](berth_sched::agent::lease) of this node's attempts.
//!
//! A running attempt's lease is kept by its supervisor, so that it expires even if the agent dies. The agent
//! keeps the leases of attempts that have not started, forwards renewals, and stores the list of witnesses.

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

/// Receives the renewals that `berth_net::Leases` obtains from the leader or from witnesses.
pub(super) struct NodeLeases {
    /// The file that stores the list of witnesses for the next agent.
    path: PathBuf,
    /// The leases of the attempts that are prepared but not started. They need renewing too, because an
    /// attempt may wait long for its other nodes.
    prepared: Mutex<BTreeMap<Attempt, Lease>>,
    /// The latest renewal. `watchdog::renew_leases` forwards each change to the supervisors.
    pub(super) renewal: watch::Sender<Option<Renewal>>,
    /// Whether any attempt on this node has a lease. Most nodes have none, and forward no renewals.
    has_leases: AtomicBool,
}

impl NodeLeases {
    /// Also returns the witnesses that an earlier agent stored in `dir`, or an empty list if none can be
    /// read.
    pub(super) fn open(dir: &Path) -> (Self, Witnesses) {
        let path = dir.join("witnesses");
        let stored = std::fs::read(&path).ok().and_then(|bytes| WITNESSES.decode(&bytes).ok());
        let stored: Witnesses = stored.unwrap_or_default();
        let has_leases = AtomicBool::new(!stored.grace.is_zero());
        (Self { path, prepared: Mutex::default(), renewal: watch::Sender::new(None), has_leases }, stored)
    }

    /// Creates the lease of an attempt that is being prepared, starting from the `last` renewal by a leader.
    pub(super) fn begin(&self, attempt: Attempt, grace: Duration, last: Option<Renewal>) {
        let mut lease = Lease::new(grace);
        if let Some(renewal) = last {
            lease.renew(renewal, uptime());
        }
        lock(&self.prepared).insert(attempt, lease);
    }

    /// Removes an attempt's lease, to hand it to the supervisor or to discard it.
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
        // Remove the old list first, so that a failed write cannot leave outdated witnesses behind.
        let _ = std::fs::remove_file(&self.path);
        if let Ok(bytes) = WITNESSES.encode(witnesses) {
            let _ = std::fs::write(&self.path, bytes);
        }
    }
}
