//! What a drill consists of: a name, a fault, and what it needs from its cluster.

use anyhow::Result;
use futures_util::future::LocalBoxFuture;

use super::canary::CanaryJob;
use super::cluster::DrillCluster;

/// A function that injects a fault once, shows that the fault took effect, and repairs it.
type Fault = for<'a> fn(&'a DrillCluster<'a>, &'a CanaryJob) -> LocalBoxFuture<'a, Result<()>>;

/// One entry in the list of drills.
pub struct Drill {
    pub name: &'static str,
    pub summary: &'static str,
    pub(super) fault: Fault,
    /// What the drill's conclusion calls the time without service, such as "takeover".
    pub(super) outage_name: &'static str,
    pub(super) needs: &'static [Need],
}

/// Something that a drill's cluster must be set up with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    /// A network that can drop packets.
    Network,
    /// Frequent Raft snapshots, so that a server which was away catches up from a snapshot.
    Snapshots,
    /// A `nodes.grace` so short that nodes are declared lost within the drill. On a busy host, this can
    /// happen to any node.
    ShortGrace,
    /// An SSD teardown hook that can be made to hang, and a short timeout for hooks.
    TeardownHook,
    /// Every daemon starts from the binary of an earlier release.
    OlderRelease,
}

impl Drill {
    pub fn needs_older_release(&self) -> bool {
        self.needs.contains(&Need::OlderRelease)
    }
}
