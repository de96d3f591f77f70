//! Applies the events of the watches to the bridge's view of Kubernetes, and marks what they affect as stale.

use std::collections::{HashMap, HashSet};

use berth_sched::ledger::PodOutcome;

use super::{Bridge, Topic};
use crate::cluster::{GroupKey, Index, ObjectKey};
use crate::read::{Attachment, Namespace, Pod, ResourceClaim, ResourceSlice, StorageCapacity, Volume};
use crate::watch::{Kind, PAUSE, Update, WatchEvent};

impl Bridge {
    pub(crate) fn handle_watch_event(&mut self, event: WatchEvent) {
        let cluster = &mut self.cluster;
        let active = &mut self.active;
        match event {
            WatchEvent::Pods(update) => {
                for (uid, pod) in entries(update, cluster.pods()) {
                    self.update_pod(&uid, pod);
                }
            }
            WatchEvent::Nodes(update) => {
                apply(update, &mut cluster.hosts).for_each(|node| self.update_host(node))
            }
            WatchEvent::CsiNodes(update) => {
                apply(update, &mut cluster.storage.attach_limits).for_each(|node| self.update_host(node))
            }
            WatchEvent::NativeGroups(update) => apply(update, &mut cluster.native_groups)
                .for_each(|key| self.resolve_dependents((Kind::NativeGroups, key))),
            WatchEvent::Workloads(update) => apply(update, &mut cluster.workloads)
                .for_each(|key| self.resolve_dependents((Kind::Workloads, key))),
            WatchEvent::StorageClasses(update) => apply(update, &mut cluster.storage.classes)
                .for_each(|key| self.resolve_dependents((Kind::StorageClasses, key))),
            WatchEvent::CsiDrivers(update) => apply(update, &mut cluster.storage.drivers)
                .for_each(|key| self.resolve_dependents((Kind::CsiDrivers, key))),
            WatchEvent::DeviceClasses(update) => apply(update, &mut cluster.devices.classes)
                .for_each(|key| self.resolve_dependents((Kind::DeviceClasses, key))),
            WatchEvent::VolumeClaims(update) => {
                for (key, claim) in entries(update, &cluster.storage.claims) {
                    self.note_rejection(&key, claim.as_ref());
                    if apply(Update::One(key.clone(), claim), &mut self.cluster.storage.claims).len() == 0 {
                        continue;
                    }
                    let exists = self.cluster.storage.claims.contains_key(&key);
                    self.update_written((Kind::VolumeClaims, key), exists);
                }
            }
            WatchEvent::Volumes(update) => self.update_volumes(update),
            WatchEvent::Attachments(update) => self.update_attachments(update),
            WatchEvent::StorageCapacities(update) => self.update_capacities(update),
            WatchEvent::ResourceClaims(update) => self.update_resource_claims(update),
            WatchEvent::ResourceSlices(update) => self.update_resource_slices(update),
            WatchEvent::Budgets(update) => {
                active.mark_stale(apply(update, &mut cluster.budgets).map(Topic::Budget))
            }
            WatchEvent::Groups(update) => {
                for key in apply(update, &mut cluster.groups).map(GroupKey::Group) {
                    let jobs =
                        Vec::from_iter(cluster.pods_by_group.of(&key).filter_map(|uid| active.job_of(uid)));
                    active.mark_stale(jobs.into_iter().chain([Topic::Group(key)]));
                }
            }
            WatchEvent::Namespaces(update) => self.update_namespaces(update),
            WatchEvent::Listing(kind) => _ = self.unlisted.insert(kind),
            WatchEvent::Listed(kind) | WatchEvent::Absent(kind) => {
                self.unlisted.remove(&kind);
                let is_absent = matches!(event, WatchEvent::Absent(_));
                let has_changed =
                    if is_absent { cluster.absent.insert(kind) } else { cluster.absent.remove(&kind) };
                if has_changed {
                    self.resolve_pods(Pod::is_waiting);
                }
            }
            WatchEvent::Failed => self.watches_behind_until = self.now + 4 * PAUSE,
        }
    }

    /// Stores the pods for which `is_affected` is true again, because something that they are resolved with
    /// has changed.
    pub(super) fn resolve_pods(&mut self, is_affected: impl Fn(&Pod) -> bool) {
        let pods = self.cluster.pods().values().filter(|pod| is_affected(pod));
        for pod in Vec::from_iter(pods.cloned()) {
            self.update_pod(&pod.id.uid.clone(), Some(pod));
        }
    }

    /// Stores the pods again that refer to an object which has changed.
    pub(super) fn resolve_dependents(&mut self, object: ObjectKey) {
        for uid in Vec::from_iter(self.cluster.pods_by_reference.of(&object).cloned()) {
            self.update_pod(&uid, self.cluster.pods().get(&uid).cloned());
        }
    }

    /// Does as [`Self::resolve_dependents`] for an object that the bridge may have written to.
    fn update_written(&mut self, object: ObjectKey, exists: bool) {
        if !exists {
            self.active.writes.forget(&object);
        }
        self.resolve_dependents(object);
    }

    fn update_host(&mut self, node: String) {
        if let Some(host) = self.cluster.hosts.get_mut(&node) {
            host.attach_limits = self.cluster.storage.limits_of(&node);
        }
        self.active.mark_stale([Topic::Host(node)]);
    }

    fn update_namespaces(&mut self, update: Update<Namespace>) {
        let cluster = &mut self.cluster;
        let changed = HashSet::<_>::from_iter(apply(update, &mut cluster.namespaces));
        let mappings =
            cluster.namespaces.values().filter_map(|namespace| namespace.mapping.as_ref()?.as_ref().ok());
        let queues = mappings.flat_map(|mapping| mapping.queues.clone()).collect();
        let have_queues_changed =
            std::mem::replace(&mut cluster.mapped_queues, queues) != cluster.mapped_queues;
        self.resolve_pods(|pod| {
            changed.contains(&pod.id.namespace) || (have_queues_changed && pod.is_waiting())
        });
    }

    fn update_volumes(&mut self, update: Update<Volume>) {
        let storage = &mut self.cluster.storage;
        // Attachments name their volumes, so a node's limits are complete only once the volumes have been
        // listed.
        let is_list = matches!(update, Update::All(_));
        let attached_nodes =
            if is_list { Vec::from_iter(storage.attachments_by_node.keys().cloned()) } else { Vec::new() };
        let claim = |volume: &Volume| Vec::from_iter(volume.claim.clone().map(|(key, _)| key));
        for (name, claims) in
            apply_indexed(update, &mut storage.volumes, &mut storage.volumes_by_claim, claim)
        {
            claims.into_iter().for_each(|claim| self.resolve_dependents((Kind::VolumeClaims, claim)));
            self.update_written(
                (Kind::Volumes, name.clone()),
                self.cluster.storage.volumes.contains_key(&name),
            );
            // A granted job may have been about to take the volume.
            let takers = self.active.jobs.values().filter(|job| job.claims_since.is_some());
            let has_it = |job: &&super::Job| {
                job.record.claims.iter().flat_map(|claim| &claim.devices).any(|(_, id)| *id == name)
            };
            let jobs = Vec::from_iter(takers.filter(has_it).map(|job| Topic::Job(job.record.id)));
            self.active.mark_stale(jobs.into_iter().chain([Topic::Volume(name)]));
        }
        attached_nodes.into_iter().for_each(|node| self.update_host(node));
    }

    fn update_attachments(&mut self, update: Update<Attachment>) {
        let storage = &mut self.cluster.storage;
        let node = |attachment: &Attachment| vec![attachment.node.clone()];
        let changed = apply_indexed(update, &mut storage.attachments, &mut storage.attachments_by_node, node);
        changed.into_iter().flat_map(|(_, nodes)| nodes).for_each(|node| self.update_host(node));
    }

    fn update_capacities(&mut self, update: Update<StorageCapacity>) {
        let storage = &mut self.cluster.storage;
        let class = |capacity: &StorageCapacity| vec![capacity.class.clone()];
        let changed = apply_indexed(update, &mut storage.capacities, &mut storage.capacities_by_class, class);
        for class in HashSet::<_>::from_iter(changed.into_iter().flat_map(|(_, classes)| classes)) {
            self.resolve_dependents((Kind::StorageCapacities, class));
        }
    }

    fn update_resource_claims(&mut self, update: Update<ResourceClaim>) {
        let devices = &mut self.cluster.devices;
        let allocated = |claim: &ResourceClaim| {
            claim.allocation.iter().flat_map(|allocation| allocation.devices.clone()).collect()
        };
        for (key, ids) in apply_indexed(update, &mut devices.claims, &mut devices.claims_by_device, allocated)
        {
            let devices = &self.cluster.devices;
            self.active.mark_stale(
                ids.iter().flat_map(|id| devices.slices_near(id)).cloned().map(Topic::ResourceSlice),
            );
            if self.cluster.has_other_schedulers_pods()
                && ids.iter().any(|id| devices.claims_by_device.of(id).next().is_none())
            {
                self.last_other_activity = Some(self.now);
            }
            let exists = devices.claims.contains_key(&key);
            self.update_written((Kind::ResourceClaims, key), exists);
        }
    }

    fn update_resource_slices(&mut self, update: Update<ResourceSlice>) {
        let devices = &mut self.cluster.devices;
        let pool = |slice: &ResourceSlice| vec![slice.pool.clone()];
        for (name, pools) in apply_indexed(update, &mut devices.slices, &mut devices.slices_by_pool, pool) {
            devices.verdicts.remove(&name);
            // A new generation replaces all the pool's slices.
            let of_pools = pools.iter().flat_map(|pool| devices.slices_by_pool.of(pool)).cloned();
            self.active.mark_stale(of_pools.chain([name]).map(Topic::ResourceSlice));
        }
        if self.cluster.has_other_schedulers_pods() {
            self.last_other_activity = Some(self.now);
        }
    }

    /// Stores a pod, or removes it if `new` is `None`. It drops the queued work that the change makes
    /// needless, and marks the pod, its group and its job as stale.
    pub(super) fn update_pod(&mut self, uid: &str, new: Option<Box<Pod>>) {
        let had_other_schedulers_pods = self.cluster.has_other_schedulers_pods();
        let old = self.cluster.set_pod(uid, new);
        let old = old.as_deref();
        let new = self.cluster.pod(uid);
        let waits_for_other = |pod: &Pod| pod.scheduling.is_none() && pod.is_waiting();
        let has_wait_changed = old.is_some_and(waits_for_other) != new.is_some_and(waits_for_other);
        let has_freed_room =
            old.and_then(Pod::occupied_node).is_some() && new.and_then(Pod::occupied_node).is_none();
        if has_wait_changed || (had_other_schedulers_pods && has_freed_room) {
            self.last_other_activity = Some(self.now);
        }
        if let Some(old) = old
            && new.is_none()
            && self.active.owners.contains_key(uid)
        {
            self.active.deleted.insert(uid.into(), old.outcome.unwrap_or(PodOutcome::Deleted));
        }
        if !new.is_some_and(Pod::is_waiting) {
            self.active.bindings.remove(uid);
        }
        self.active.api_queue.pod_changed(uid, new);
        self.active.mark_stale([old, new].into_iter().flatten().filter_map(GroupKey::of).map(Topic::Group));
        self.active.mark_stale(self.active.job_of(uid));
        self.active.mark_stale([Topic::ForeignPod(uid.into())]);
    }
}

/// Lists an update as keys with their new values. A complete list also gives `None` for each known key that
/// it lacks.
fn entries<T>(update: Update<T>, known: &HashMap<String, T>) -> Vec<(String, Option<T>)> {
    match update {
        Update::One(key, value) => vec![(key, value)],
        Update::All(all) => {
            let listed = HashSet::<_>::from_iter(all.iter().map(|(key, _)| key));
            let gone = known.keys().filter(|key| !listed.contains(key)).map(|key| (key.clone(), None));
            let mut entries = Vec::from_iter(gone);
            entries.extend(all.into_iter().map(|(key, value)| (key, Some(value))));
            entries
        }
    }
}

/// Applies an update to a map of objects. Returns the keys whose values have changed.
fn apply<T: PartialEq>(update: Update<T>, known: &mut HashMap<String, T>) -> std::vec::IntoIter<String> {
    let mut changed = Vec::new();
    for (key, new) in entries(update, known) {
        if known.remove(&key) != new {
            changed.push(key.clone());
        }
        if let Some(new) = new {
            known.insert(key, new);
        }
    }
    changed.into_iter()
}

/// Does as [`apply`], and keeps an index of the objects by `index_keys`. Returns the key of each object that
/// has changed, with its old and its new index keys.
fn apply_indexed<T: PartialEq>(
    update: Update<T>,
    known: &mut HashMap<String, T>,
    index: &mut Index<String>,
    index_keys: impl Fn(&T) -> Vec<String>,
) -> Vec<(String, Vec<String>)> {
    let mut changed = Vec::new();
    for (key, new) in entries(update, known) {
        if known.get(&key) == new.as_ref() {
            continue;
        }
        let old_keys = known.remove(&key).as_ref().map(&index_keys).unwrap_or_default();
        let new_keys = new.as_ref().map(&index_keys).unwrap_or_default();
        old_keys.iter().for_each(|old| index.remove(old, &key));
        new_keys.iter().for_each(|new| index.insert(new.clone(), &key));
        known.extend(new.map(|new| (key.clone(), new)));
        changed.push((key, [old_keys, new_keys].concat()));
    }
    changed
}
