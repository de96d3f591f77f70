//! What a drill consists of: a name, a fault, and what it needs of its cluster.

use anyhow::Result;
use futures_util::future::LocalBoxFuture;

use super::canary::CanaryJob;
use super::cluster::DrillCluster;

/// Strikes once, shows that this took effect, and repairs it.
type Fault = for<'a> fn(&'a DrillCluster<'a>, &'a CanaryJob) -> LocalBoxFuture<'a, Result<()>>;

pub struct Drill {
    pub name: &'static str,
    pub summary: &'static str,
    pub(super) fault: Fault,
    /// What its verdict calls the time without service.
    pub(super) gap: &'static str,
    pub(super) needs: &'static [Need],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    /// One that can drop packets.
    Network,
    /// So many that a server which was away catches up from one.
    Snapshots,
    /// So short that nodes are lost within the drill. On a starved machine, any node may be.
    ShortGrace,
    /// One that hangs when told to, with a short timeout.
    TeardownHook,
    /// Every daemon starts from it.
    OlderRelease,
}

impl Drill {
    pub fn needs_older_release(&self) -> bool {
        self.needs.contains(&Need::OlderRelease)
    }
}
