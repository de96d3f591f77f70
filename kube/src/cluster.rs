//! Kubernetes as last seen.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::sync::Arc;

use berth_sched::pods::{DisruptionBudget, Host, Labels, PodRequests};

use crate::read::{Group, Pod};
use crate::watch::full_name;

/// The pods that are scheduled together.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum GroupKey {
    /// By its full name.
    Group(String),
    /// By its UID.
    Lone(String),
}

/// Sets of pods' UIDs, none of them empty.
pub(crate) struct Index<K>(HashMap<K, BTreeSet<String>>);

#[derive(Default)]
pub(crate) struct Cluster {
    pub(crate) hosts: HashMap<String, Host>,
    pub(crate) namespaces: HashMap<String, Labels>,
    pub(crate) budgets: HashMap<String, DisruptionBudget>,
    pub(crate) groups: HashMap<String, Group>,
    pods: HashMap<String, Box<Pod>>,
    pub(crate) occupants: Index<String>,
    pub(crate) members: Index<GroupKey>,
    /// The pods that wait for other schedulers.
    rivals: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Room {
    Enough,
    /// Enough, unless another scheduler is about to use it.
    Contested,
    Lacking,
}

impl GroupKey {
    pub(crate) fn of(pod: &Pod) -> Option<Self> {
        let group = |name: &String| Self::Group(full_name(Some(&pod.id.namespace), name));
        Some(pod.own.as_ref()?.group.as_ref().map_or_else(|| Self::Lone(pod.id.uid.clone()), group))
    }
}

impl<K> Default for Index<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Eq + Hash> Index<K> {
    pub(crate) fn insert(&mut self, key: K, uid: &str) {
        self.0.entry(key).or_default().insert(uid.into());
    }

    pub(crate) fn remove(&mut self, key: &K, uid: &str) {
        if self.0.get_mut(key).is_some_and(|uids| uids.remove(uid) && uids.is_empty()) {
            self.0.remove(key);
        }
    }

    pub(crate) fn of(&self, key: &K) -> impl Iterator<Item = &String> + use<'_, K> {
        self.0.get(key).into_iter().flatten()
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }
}

impl Cluster {
    pub(crate) fn pod(&self, uid: &str) -> Option<&Pod> {
        self.pods.get(uid).map(Box::as_ref)
    }

    pub(crate) fn pods(&self) -> &HashMap<String, Box<Pod>> {
        &self.pods
    }

    pub(crate) fn has_rivals(&self) -> bool {
        !self.rivals.is_empty()
    }

    /// Returns the pod as it was.
    pub(crate) fn set_pod(&mut self, uid: &str, new: Option<Box<Pod>>) -> Option<Box<Pod>> {
        let old = self.pods.remove(uid);
        if let Some(old) = &old {
            old.home().inspect(|node| self.occupants.remove(node, uid));
            GroupKey::of(old).inspect(|unit| self.members.remove(unit, uid));
            self.rivals.remove(uid);
        }
        let Some(mut pod) = new else { return old };
        // A Binding is for good, and its answer can come before older news.
        pod.node = pod.node.take().or_else(|| old.as_ref()?.node.clone());
        let labels = self.namespaces.get(&pod.id.namespace).cloned().unwrap_or_default();
        Arc::make_mut(&mut pod.info).namespace_labels = labels;
        if let Some(node) = pod.home() {
            self.occupants.insert(node.clone(), uid);
        }
        match GroupKey::of(&pod) {
            Some(unit) => self.members.insert(unit, uid),
            None => self.rivals.extend(pod.is_waiting().then(|| uid.to_owned())),
        }
        self.pods.insert(uid.into(), pod);
        old
    }

    /// For a pod on a node, beside those that are there and those that are `headed` there.
    pub(crate) fn room(&self, pod: &Pod, node: &String, headed: &Index<String>) -> Room {
        let Some((host, own)) = self.hosts.get(node).zip(pod.own.as_ref()) else { return Room::Lacking };
        let coming = headed.of(node).filter_map(|uid| self.pod(uid)).filter(|other| other.node.is_none());
        let others = self.occupants.of(node).filter_map(|uid| self.pod(uid)).chain(coming);
        let mut free = host.capacity.clone();
        for other in others.filter(|other| other.id.uid != pod.id.uid) {
            if pod.info.clashes(&other.info, host) {
                return Room::Lacking;
            }
            take(&mut free, &other.info.requests);
        }
        let is_welcome =
            own.constraints.repelled_by(host).is_none() && own.constraints.selects(|| node.clone(), host);
        if !is_welcome || !fits(&pod.info.requests, &free) {
            return Room::Lacking;
        }
        let mut rest = free.clone();
        let rivals = self.rivals.iter().filter_map(|uid| self.pod(uid));
        let is_contested = rivals.filter(|rival| fits(&rival.info.requests, &free)).any(|rival| {
            take(&mut rest, &rival.info.requests);
            !fits(&pod.info.requests, &rest) || pod.info.clashes(&rival.info, host)
        });
        if is_contested { Room::Contested } else { Room::Enough }
    }
}

fn fits(needs: &PodRequests, free: &PodRequests) -> bool {
    needs.iter().all(|(name, need)| free.get(name).is_some_and(|free| free >= need))
}

fn take(free: &mut PodRequests, needs: &PodRequests) {
    for (name, need) in needs {
        if let Some(free) = free.get_mut(name) {
            *free = free.saturating_sub(*need);
        }
    }
}
