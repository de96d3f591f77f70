//! Takes in what the watches see.

use std::collections::{HashMap, HashSet};

use berth_sched::ledger::PodOutcome;

use super::{Bridge, Topic};
use crate::cluster::GroupKey;
use crate::read::Pod;
use crate::watch::{PAUSE, Update, WatchEvent};

impl Bridge {
    pub(crate) fn see(&mut self, event: WatchEvent) {
        let cluster = &mut self.cluster;
        let active = &mut self.active;
        match event {
            WatchEvent::Pods(update) => {
                for (uid, pod) in entries(update, cluster.pods()) {
                    self.see_pod(&uid, pod);
                }
            }
            WatchEvent::Nodes(update) => active.mark(apply(update, &mut cluster.hosts).map(Topic::Host)),
            WatchEvent::Budgets(update) => {
                active.mark(apply(update, &mut cluster.budgets).map(Topic::Budget))
            }
            WatchEvent::Groups(update) => {
                for unit in apply(update, &mut cluster.groups).map(GroupKey::Group) {
                    let jobs = Vec::from_iter(cluster.members.of(&unit).filter_map(|uid| active.job_of(uid)));
                    active.mark(jobs.into_iter().chain([Topic::Unit(unit)]));
                }
            }
            WatchEvent::Namespaces(update) => {
                let changed = HashSet::<_>::from_iter(apply(update, &mut cluster.namespaces));
                let pods = cluster.pods().iter().filter(|(_, pod)| changed.contains(&pod.id.namespace));
                for (uid, pod) in Vec::from_iter(pods.map(|(uid, pod)| (uid.clone(), pod.clone()))) {
                    self.see_pod(&uid, Some(pod));
                }
            }
            WatchEvent::Listing(kind) => _ = self.unlisted.insert(kind),
            WatchEvent::Listed(kind) => _ = self.unlisted.remove(&kind),
            WatchEvent::Trouble => self.blind_until = self.now + 4 * PAUSE,
        }
    }

    pub(super) fn see_pod(&mut self, uid: &str, new: Option<Box<Pod>>) {
        let had_rivals = self.cluster.has_rivals();
        let old = self.cluster.set_pod(uid, new);
        let old = old.as_deref();
        let new = self.cluster.pod(uid);
        let [was_rival, is_rival] =
            [old, new].map(|pod| pod.is_some_and(|pod| pod.own.is_none() && pod.is_waiting()));
        let has_freed_room = old.and_then(Pod::home).is_some() && new.and_then(Pod::home).is_none();
        if was_rival != is_rival || (had_rivals && has_freed_room) {
            self.stirred = Some(self.now);
        }
        if let (Some(old), None, true) = (old, new, self.active.owners.contains_key(uid)) {
            self.active.departed.insert(uid.into(), old.fate.unwrap_or(PodOutcome::Deleted));
        }
        if !new.is_some_and(Pod::is_waiting) {
            self.active.bindings.remove(uid);
        }
        self.active.api_queue.notice_change(uid, new);
        let units = old.into_iter().chain(new).filter_map(GroupKey::of).map(Topic::Unit);
        self.active.mark(units.chain(self.active.job_of(uid)).chain([Topic::Resident(uid.into())]));
    }
}

fn entries<T>(update: Update<T>, known: &HashMap<String, T>) -> Vec<(String, Option<T>)> {
    match update {
        Update::One(key, value) => vec![(key, value)],
        Update::All(all) => {
            let listed = HashSet::<_>::from_iter(all.iter().map(|(key, _)| key));
            let gone = known.keys().filter(|key| !listed.contains(key)).map(|key| (key.clone(), None));
            Vec::from_iter(gone)
                .into_iter()
                .chain(all.into_iter().map(|(key, value)| (key, Some(value))))
                .collect()
        }
    }
}

/// Gives the keys whose values have changed.
fn apply<T: PartialEq>(update: Update<T>, known: &mut HashMap<String, T>) -> std::vec::IntoIter<String> {
    let changed = entries(update, known).into_iter().filter_map(|(key, new)| {
        let is_changed = known.remove(&key) != new;
        known.extend(new.map(|new| (key.clone(), new)));
        is_changed.then_some(key)
    });
    Vec::from_iter(changed).into_iter()
}
