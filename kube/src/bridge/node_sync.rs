//! Keeps the ledger's nodes, budgets and foreign pods as Kubernetes has them.

use std::collections::BTreeMap;

use berth_sched::job::State;
use berth_sched::ledger::PodChange;
use berth_sched::pods::{Fingerprint, ForeignPod};

use super::{Bridge, Topic};
use crate::read::{Pod, fingerprint};

impl Bridge {
    pub(super) fn review_host(&mut self, name: &String) -> Option<PodChange> {
        let host = self.cluster.hosts.get(name);
        restamp(&mut self.active.fingerprints.hosts, name, host.map(|host| host.fingerprint))?;
        self.active.mark(self.cluster.occupants.of(name).cloned().map(Topic::Resident));
        Some(PodChange::Host(name.clone(), host.cloned()))
    }

    pub(super) fn review_budget(&mut self, name: &str) -> Option<PodChange> {
        let budget = self.cluster.budgets.get(name);
        restamp(&mut self.active.fingerprints.budgets, name, budget.map(|budget| budget.fingerprint))?;
        Some(PodChange::Budget(name.into(), budget.cloned()))
    }

    pub(super) fn review_resident(&mut self, uid: &str) -> Option<PodChange> {
        let resident = self.cluster.pod(uid).and_then(|pod| self.as_resident(pod));
        restamp(
            &mut self.active.fingerprints.foreign_pods,
            uid,
            resident.as_ref().map(|own| own.fingerprint),
        )?;
        Some(PodChange::Resident(uid.into(), resident))
    }

    fn as_resident(&self, pod: &Pod) -> Option<ForeignPod> {
        let node = pod.home().filter(|node| self.active.fingerprints.hosts.contains_key(*node))?;
        let is_as_granted = self.active.seat(&pod.id.uid).is_some_and(|(job, seat)| {
            job.state > State::Pending
                && seat.node.as_ref() == Some(node)
                && seat.fingerprints[0] == fingerprint(&pod.info)
        });
        let traits = pod.info.clone();
        let is_static = pod.is_static;
        (!is_as_granted).then(|| ForeignPod {
            fingerprint: fingerprint((node, is_static, &traits)),
            node: node.clone(),
            is_static,
            info: traits,
        })
    }
}

/// `None` if nothing changes.
fn restamp(
    fingerprints: &mut BTreeMap<String, Fingerprint>,
    key: &str,
    new: Option<Fingerprint>,
) -> Option<()> {
    let old = match new {
        Some(new) => fingerprints.insert(key.into(), new),
        None => fingerprints.remove(key),
    };
    (old != new).then_some(())
}
