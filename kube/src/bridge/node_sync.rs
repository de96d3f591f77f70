//! Keeps the ledger's nodes, budgets and foreign pods as Kubernetes has them.

use std::collections::BTreeMap;

use berth_sched::job::State;
use berth_sched::ledger::PodChange;
use berth_sched::pods::{Resident, Stamp};

use super::{Bridge, Topic};
use crate::read::{Pod, stamp};

impl Bridge {
    pub(super) fn review_host(&mut self, name: &String) -> Option<PodChange> {
        let host = self.cluster.hosts.get(name);
        restamp(&mut self.duty.stamps.hosts, name, host.map(|host| host.stamp))?;
        self.duty.mark(self.cluster.occupants.of(name).cloned().map(Topic::Resident));
        Some(PodChange::Host(name.clone(), host.cloned()))
    }

    pub(super) fn review_budget(&mut self, name: &str) -> Option<PodChange> {
        let budget = self.cluster.budgets.get(name);
        restamp(&mut self.duty.stamps.budgets, name, budget.map(|budget| budget.stamp))?;
        Some(PodChange::Budget(name.into(), budget.cloned()))
    }

    pub(super) fn review_resident(&mut self, uid: &str) -> Option<PodChange> {
        let resident = self.cluster.pod(uid).and_then(|pod| self.as_resident(pod));
        restamp(&mut self.duty.stamps.residents, uid, resident.as_ref().map(|own| own.stamp))?;
        Some(PodChange::Resident(uid.into(), resident))
    }

    fn as_resident(&self, pod: &Pod) -> Option<Resident> {
        let node = pod.home().filter(|node| self.duty.stamps.hosts.contains_key(*node))?;
        let is_as_granted = self.duty.seat(&pod.id.uid).is_some_and(|(job, seat)| {
            job.state > State::Pending
                && seat.node.as_ref() == Some(node)
                && seat.stamps[0] == stamp(&pod.traits)
        });
        let (traits, is_static) = (pod.traits.clone(), pod.is_static);
        (!is_as_granted).then(|| Resident {
            stamp: stamp((node, is_static, &traits)),
            node: node.clone(),
            is_static,
            traits,
        })
    }
}

/// `None` if nothing changes.
fn restamp(stamps: &mut BTreeMap<String, Stamp>, key: &str, new: Option<Stamp>) -> Option<()> {
    let old = match new {
        Some(new) => stamps.insert(key.into(), new),
        None => stamps.remove(key),
    };
    (old != new).then_some(())
}
