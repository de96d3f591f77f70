//! Keeps the ledger's nodes, slices, disruption budgets and other schedulers' pods equal to those in
//! Kubernetes.
//!
//! Each review compares an object's fingerprint with the one that the ledger has, and returns a change only
//! if they differ.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_sched::job::State;
use berth_sched::ledger::PodChange;
use berth_sched::pods::{Fingerprint, ForeignPod, NominatedPod, Slice};

use super::{Bridge, Topic};
use crate::read::{Pod, fingerprint, host_for_ledger};

/// What the ledger's key of a slice begins with, before the name of its ResourceSlice or its volume.
const RESOURCE_SLICE: &str = "resourceslice/";
const VOLUME: &str = "volume/";

impl Topic {
    /// The topic of the slice that the ledger has under this key.
    pub(super) fn of_slice(key: &str) -> Option<Self> {
        let of_devices = key.strip_prefix(RESOURCE_SLICE).map(|name| Self::ResourceSlice(name.into()));
        of_devices.or_else(|| Some(Self::Volume(key.strip_prefix(VOLUME)?.into())))
    }
}

/// A pod on a node, as the ledger stores it.
fn foreign_pod(pod: &Pod, node: &String) -> ForeignPod {
    let of_pod = fingerprint((node, pod.is_static, &pod.info));
    ForeignPod {
        fingerprint: if pod.volumes.is_empty() { of_pod } else { fingerprint((of_pod, &pod.volumes)) },
        node: node.clone(),
        is_static: pod.is_static,
        info: pod.info.clone(),
        volumes: pod.volumes.clone(),
    }
}

impl Bridge {
    pub(super) fn review_host(&mut self, name: &String) -> Option<PodChange> {
        let host = self.cluster.hosts.get(name).map(|host| host_for_ledger(host, self.cluster.version));
        if !update_fingerprint(
            &mut self.active.fingerprints.hosts,
            name,
            host.as_ref().map(|host| host.fingerprint),
        ) {
            return None;
        }
        // The ledger takes foreign pods only on nodes that it knows, so review the node's pods too.
        self.active.mark_stale(self.cluster.pods_by_node.of(name).cloned().map(Topic::ForeignPod));
        Some(PodChange::Host(name.clone(), host))
    }

    /// Marks every ResourceSlice and every volume as stale.
    pub(super) fn mark_slices(&mut self) {
        self.active.mark_stale(self.cluster.devices.slices.keys().cloned().map(Topic::ResourceSlice));
        self.active.mark_stale(self.cluster.storage.volumes.keys().cloned().map(Topic::Volume));
    }

    pub(super) fn review_resource_slice(&mut self, name: &String) -> Option<PodChange> {
        let slice = self.cluster.device_slice(name);
        self.review_slice(format!("{RESOURCE_SLICE}{name}"), slice)
    }

    pub(super) fn review_volume(&mut self, name: &String) -> Option<PodChange> {
        self.review_slice(format!("{VOLUME}{name}"), self.cluster.volume_slice(name))
    }

    fn review_slice(&mut self, key: String, slice: Option<Slice>) -> Option<PodChange> {
        let slice = slice.map(|slice| Arc::new(Slice { fingerprint: fingerprint(&slice), ..slice }));
        let new = slice.as_ref().map(|slice| slice.fingerprint);
        update_fingerprint(&mut self.active.fingerprints.slices, &key, new)
            .then_some(PodChange::Slice(key, slice))
    }

    pub(super) fn review_nominated_pod(&mut self, uid: &str) -> Option<PodChange> {
        let nominated = self.cluster.pod(uid).and_then(|pod| {
            Some(NominatedPod {
                priority: pod.declared.priority,
                pod: foreign_pod(pod, self.cluster.nominated_node(pod)?),
            })
        });
        let new = nominated.as_ref().map(|nominated| nominated.pod.fingerprint);
        update_fingerprint(&mut self.active.fingerprints.nominated_pods, uid, new)
            .then(|| PodChange::NominatedPod(uid.into(), nominated))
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
        (!is_as_granted).then(|| foreign_pod(pod, node))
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
