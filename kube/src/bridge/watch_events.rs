//! Applies the events of the watches to the bridge's view of Kubernetes, and marks what they affect as stale.

use std::collections::{HashMap, HashSet};

use berth_sched::ledger::PodOutcome;

use super::{Bridge, Topic};
use crate::cluster::GroupKey;
use crate::read::Pod;
use crate::watch::{PAUSE, Update, WatchEvent};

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
                active.mark_stale(apply(update, &mut cluster.hosts).map(Topic::Host))
            }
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
            WatchEvent::Namespaces(update) => {
                // Each pod carries the labels of its namespace, so store the pods of a changed namespace
                // again.
                let changed = HashSet::<_>::from_iter(apply(update, &mut cluster.namespaces));
                let pods = cluster.pods().iter().filter(|(_, pod)| changed.contains(&pod.id.namespace));
                for (uid, pod) in Vec::from_iter(pods.map(|(uid, pod)| (uid.clone(), pod.clone()))) {
                    self.update_pod(&uid, Some(pod));
                }
            }
            WatchEvent::Listing(kind) => _ = self.unlisted.insert(kind),
            WatchEvent::Listed(kind) => _ = self.unlisted.remove(&kind),
            WatchEvent::Failed => self.watches_behind_until = self.now + 4 * PAUSE,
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
