//! The bridge's view of Kubernetes, as its watches last reported it, and the check of whether a pod fits on a
//! node.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::sync::Arc;

use berth_sched::pods::{DisruptionBudget, Host, Labels, PodRequests};

use crate::read::{Group, Pod};
use crate::watch::full_name;

/// Identifies the pods that are scheduled together: a PodGroup, or one pod that is in none.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum GroupKey {
    /// A PodGroup, by its `namespace/name`.
    Group(String),
    /// A pod outside any PodGroup, by its UID.
    Lone(String),
}

/// The UIDs of the pods that have each key. A key without pods has no entry.
pub(crate) struct PodIndex<K>(HashMap<K, BTreeSet<String>>);

/// The Kubernetes objects that the bridge knows. Pods are keyed by UID, and other objects by [`full_name`].
#[derive(Default)]
pub(crate) struct Cluster {
    pub(crate) hosts: HashMap<String, Host>,
    /// The labels of each namespace.
    pub(crate) namespaces: HashMap<String, Labels>,
    pub(crate) budgets: HashMap<String, DisruptionBudget>,
    pub(crate) groups: HashMap<String, Group>,
    pods: HashMap<String, Box<Pod>>,
    /// The pods that are bound to each node and have not ended.
    pub(crate) pods_by_node: PodIndex<String>,
    /// The pods of each PodGroup, and the lone pods, that name this scheduler.
    pub(crate) pods_by_group: PodIndex<GroupKey>,
    /// The UIDs of the unbound pods that wait for other schedulers.
    other_schedulers_pods: BTreeSet<String>,
}

/// Whether a node has room for a pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Room {
    Enough,
    /// There is room, but a pod that waits for another scheduler could take it first.
    Contested,
    Lacking,
}

impl GroupKey {
    /// The key of a pod; `None` if the pod does not name this scheduler.
    pub(crate) fn of(pod: &Pod) -> Option<Self> {
        Some(match &pod.scheduling.as_ref()?.group {
            Some(name) => Self::Group(full_name(Some(&pod.id.namespace), name)),
            None => Self::Lone(pod.id.uid.clone()),
        })
    }
}

impl<K> Default for PodIndex<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Eq + Hash> PodIndex<K> {
    pub(crate) fn insert(&mut self, key: K, uid: &str) {
        self.0.entry(key).or_default().insert(uid.into());
    }

    pub(crate) fn remove(&mut self, key: &K, uid: &str) {
        let Some(uids) = self.0.get_mut(key) else { return };
        uids.remove(uid);
        if uids.is_empty() {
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

    /// Whether any pod is waiting for another scheduler.
    pub(crate) fn has_other_schedulers_pods(&self) -> bool {
        !self.other_schedulers_pods.is_empty()
    }

    /// Stores a pod, or removes it if `new` is `None`, and updates the indexes. Returns the pod as it was
    /// before.
    pub(crate) fn set_pod(&mut self, uid: &str, new: Option<Box<Pod>>) -> Option<Box<Pod>> {
        let old = self.pods.remove(uid);
        if let Some(old) = &old {
            if let Some(node) = old.occupied_node() {
                self.pods_by_node.remove(node, uid);
            }
            if let Some(key) = GroupKey::of(old) {
                self.pods_by_group.remove(&key, uid);
            }
            self.other_schedulers_pods.remove(uid);
        }
        let Some(mut pod) = new else { return old };
        // A pod never loses its node. The reply to a Binding can arrive before an older watch event that
        // shows the pod unbound.
        pod.node = pod.node.take().or_else(|| old.as_ref()?.node.clone());
        let labels = self.namespaces.get(&pod.id.namespace).cloned().unwrap_or_default();
        Arc::make_mut(&mut pod.info).namespace_labels = labels;
        if let Some(node) = pod.occupied_node() {
            self.pods_by_node.insert(node.clone(), uid);
        }
        if let Some(key) = GroupKey::of(&pod) {
            self.pods_by_group.insert(key, uid);
        } else if pod.is_waiting() {
            self.other_schedulers_pods.insert(uid.to_owned());
        }
        self.pods.insert(uid.into(), pod);
        old
    }

    /// Whether a node has room for a pod, beside the pods that are on the node and the `incoming` pods that
    /// are about to be bound to it. It also checks taints, node affinity, host ports and anti-affinity on
    /// that node.
    pub(crate) fn room(&self, pod: &Pod, node: &String, incoming: &PodIndex<String>) -> Room {
        let Some((host, spec)) = self.hosts.get(node).zip(pod.scheduling.as_ref()) else {
            return Room::Lacking;
        };
        let coming = incoming.of(node).filter_map(|uid| self.pod(uid)).filter(|other| other.node.is_none());
        let others = self.pods_by_node.of(node).filter_map(|uid| self.pod(uid)).chain(coming);
        let mut free = host.capacity.clone();
        for other in others.filter(|other| other.id.uid != pod.id.uid) {
            if pod.info.clashes(&other.info, host) {
                return Room::Lacking;
            }
            take(&mut free, &other.info.requests);
        }
        let is_allowed = spec.constraints.untolerated_taint(host).is_none()
            && spec.constraints.selects(|| node.clone(), host);
        if !is_allowed || !fits(&pod.info.requests, &free) {
            return Room::Lacking;
        }
        // Suppose that every pod of another scheduler that fits here is bound here first.
        let mut left = free.clone();
        for other in self.other_schedulers_pods.iter().filter_map(|uid| self.pod(uid)) {
            if fits(&other.info.requests, &free) {
                take(&mut left, &other.info.requests);
                if !fits(&pod.info.requests, &left) || pod.info.clashes(&other.info, host) {
                    return Room::Contested;
                }
            }
        }
        Room::Enough
    }
}

fn fits(requests: &PodRequests, free: &PodRequests) -> bool {
    requests.iter().all(|(name, need)| free.get(name).is_some_and(|free| free >= need))
}

/// Subtracts a pod's requests from what is free, stopping at zero.
fn take(free: &mut PodRequests, requests: &PodRequests) {
    for (name, need) in requests {
        if let Some(free) = free.get_mut(name) {
            *free = free.saturating_sub(*need);
        }
    }
}
