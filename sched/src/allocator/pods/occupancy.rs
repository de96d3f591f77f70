//! What pods use that the resource graph does not record: exact bytes, attached volumes, and devices.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::graph::{Graph, ResourceType, VertexId};
use crate::job::JobId;
use crate::pods::{ClaimGrant, Host, PodClaims, PodInfo, PodVolume};

/// A pod on a node.
#[derive(Clone, Debug)]
pub(super) struct Occupant {
    pub(super) node: VertexId,
    pub(super) info: Arc<PodInfo>,
    pub(super) volumes: Vec<PodVolume>,
}

#[derive(Debug, Default)]
pub(super) struct Occupancy {
    /// On each node, the bytes of each size that pods need beyond what is booked for them.
    unbooked_bytes: BTreeMap<(VertexId, ResourceType), i64>,
    /// On each node and for each CSI driver, how many pods use each claim.
    attached: BTreeMap<VertexId, BTreeMap<String, BTreeMap<String, i64>>>,
    /// How many pods use each volume claim.
    volume_users: BTreeMap<String, i64>,
    /// By UID, each claim that has a grant, and how many jobs or pods have added it.
    claims: BTreeMap<String, (ClaimGrant, i64)>,
    /// The devices of `claims`.
    devices: BTreeSet<String>,
    /// The devices that are kept for the first waiting job, each with that job.
    kept_devices: BTreeMap<String, JobId>,
}

/// Adds to a count, and removes it at zero.
fn add_to<K: Ord>(counts: &mut BTreeMap<K, i64>, key: K, delta: i64) {
    match counts.entry(key) {
        Entry::Occupied(count) if *count.get() == -delta => _ = count.remove(),
        entry => *entry.or_default() += delta,
    }
}

impl Occupancy {
    /// Counts a pod in (`delta` is 1) or out (`delta` is -1).
    pub(super) fn count_pod(
        &mut self,
        graph: &Graph,
        Occupant { node, info, volumes }: &Occupant,
        delta: i64,
    ) {
        for (kind, bytes) in graph.unbooked_bytes(info) {
            *self.unbooked_bytes.entry((*node, kind)).or_default() += delta * bytes as i64;
        }
        for PodVolume { claim, driver, .. } in volumes {
            add_to(&mut self.volume_users, claim.clone(), delta);
            if let Some(driver) = driver {
                add_to(
                    self.attached.entry(*node).or_default().entry(driver.clone()).or_default(),
                    claim.clone(),
                    delta,
                );
            }
        }
    }

    pub(super) fn add_claim(&mut self, grant: &ClaimGrant) {
        self.claims.entry(grant.claim.clone()).or_insert_with(|| (grant.clone(), 0)).1 += 1;
        self.devices.extend(grant.devices.iter().map(|(_, device)| device.clone()));
    }

    /// Keeps the devices that a waiting job's claim is to get from later jobs.
    pub(super) fn keep_devices(&mut self, job: JobId, grant: &ClaimGrant) {
        self.kept_devices.extend(grant.devices.iter().map(|(_, device)| (device.clone(), job)));
    }

    /// The waiting job for which a device is kept.
    pub(super) fn kept_for(&self, device: &str) -> Option<JobId> {
        self.kept_devices.get(device).copied()
    }

    /// Undoes one [`Self::add_claim`].
    pub(super) fn remove_claim(&mut self, grant: &ClaimGrant) {
        if let Some((_, users @ 2..)) = self.claims.get_mut(&grant.claim) {
            *users -= 1;
            return;
        }
        self.claims.remove(&grant.claim);
        for (_, device) in &grant.devices {
            self.devices.remove(device);
        }
    }

    pub(super) fn claim(&self, uid: &str) -> Option<&ClaimGrant> {
        self.claims.get(uid).map(|(grant, _)| grant)
    }

    pub(super) fn is_granted(&self, device: &str) -> bool {
        self.devices.contains(device)
    }

    /// Whether any other pod has one of these claims.
    pub(super) fn knows_any(&self, claims: &PodClaims) -> bool {
        claims.keys().any(|key| self.claims.contains_key(key) || self.volume_users.contains_key(key))
    }

    pub(super) fn unbooked_bytes(&self, node: VertexId, kind: ResourceType) -> u64 {
        self.unbooked_bytes.get(&(node, kind)).map_or(0, |&bytes| bytes.max(0) as u64)
    }

    /// Whether another pod uses one of these volumes that only one pod may use.
    pub(super) fn has_exclusive_conflict(&self, volumes: &[PodVolume]) -> bool {
        volumes.iter().any(|volume| volume.is_exclusive && self.volume_users.contains_key(&volume.claim))
    }

    /// Whether attaching these volumes would take a node over one of its limits.
    pub(super) fn exceeds_attach_limit(&self, node: VertexId, host: &Host, volumes: &[PodVolume]) -> bool {
        host.exceeds_attach_limit(volumes, |driver| {
            let in_use = self.attached.get(&node).and_then(|drivers| drivers.get(driver));
            in_use.into_iter().flat_map(BTreeMap::keys).collect()
        })
    }
}
