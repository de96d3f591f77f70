//! Keeps the ledger's nodes, disruption budgets and foreign pods equal to those in Kubernetes.
//!
//! Each review compares an object's fingerprint with the one that the ledger has, and returns a change only
//! if they differ.

use std::collections::BTreeMap;

use berth_sched::job::State;
use berth_sched::ledger::PodChange;
use berth_sched::pods::{Fingerprint, ForeignPod};

use super::{Bridge, Topic};
use crate::read::{Pod, fingerprint};

impl Bridge {
    pub(super) fn review_host(&mut self, name: &String) -> Option<PodChange> {
        let host = self.cluster.hosts.get(name);
        if !update_fingerprint(&mut self.active.fingerprints.hosts, name, host.map(|host| host.fingerprint)) {
            return None;
        }
        // The ledger takes foreign pods only on nodes that it knows, so review the node's pods too.
        self.active.mark_stale(self.cluster.pods_by_node.of(name).cloned().map(Topic::ForeignPod));
        Some(PodChange::Host(name.clone(), host.cloned()))
    }

    pub(super) fn review_budget(&mut self, name: &str) -> Option<PodChange> {
        let budget = self.cluster.budgets.get(name);
        let new = budget.map(|budget| budget.fingerprint);
        if !update_fingerprint(&mut self.active.fingerprints.budgets, name, new) {
            return None;
        }
        Some(PodChange::Budget(name.into(), budget.cloned()))
    }

    pub(super) fn review_foreign_pod(&mut self, uid: &str) -> Option<PodChange> {
        let foreign_pod = self.cluster.pod(uid).and_then(|pod| self.as_foreign_pod(pod));
        let new = foreign_pod.as_ref().map(|pod| pod.fingerprint);
        if !update_fingerprint(&mut self.active.fingerprints.foreign_pods, uid, new) {
            return None;
        }
        Some(PodChange::ForeignPod(uid.into(), foreign_pod))
    }

    /// The pod as foreign use. `None` if it uses no node that the ledger knows, or if a grant covers it as it
    /// is now.
    fn as_foreign_pod(&self, pod: &Pod) -> Option<ForeignPod> {
        let node = pod.occupied_node().filter(|node| self.active.fingerprints.hosts.contains_key(*node))?;
        let is_as_granted = self.active.placement_of(&pod.id.uid).is_some_and(|(job, placement)| {
            job.state > State::Pending
                && placement.node.as_ref() == Some(node)
                && placement.fingerprints[0] == fingerprint(&pod.info)
        });
        if is_as_granted {
            return None;
        }
        Some(ForeignPod {
            fingerprint: fingerprint((node, pod.is_static, &pod.info)),
            node: node.clone(),
            is_static: pod.is_static,
            info: pod.info.clone(),
        })
    }
}

/// Stores an object's fingerprint, or removes it if `new` is `None`. Returns whether that changed anything.
fn update_fingerprint(
    fingerprints: &mut BTreeMap<String, Fingerprint>,
    key: &str,
    new: Option<Fingerprint>,
) -> bool {
    let old = match new {
        Some(new) => fingerprints.insert(key.into(), new),
        None => fingerprints.remove(key),
    };
    old != new
}
