//! The cluster's format version.

use super::{Ledger, Subject};
use crate::version::Version;

impl Ledger {
    pub fn version(&self) -> Version {
        self.version
    }

    /// A version that needs the existing state in another form converts it here.
    pub(super) fn upgrade(&mut self, version: Version) {
        if version <= self.version {
            return;
        }
        self.version = version;
        self.event_log.record(Subject::Cluster, format!("upgraded to format version {version}"));
        // Agents learn the version from their orders.
        for node in Vec::from_iter(self.nodes.keys().copied()) {
            self.touch(node, |_| true);
        }
    }
}
