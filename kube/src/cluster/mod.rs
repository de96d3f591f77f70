//! The bridge's view of Kubernetes, as its watches last reported it, and the check of whether a pod fits on a
//! node.
//!
//! | File | Contents |
//! | --- | --- |
//! | `resolve.rs` | Combines a pod with its namespace, its group and its claims |
//! | `volumes.rs` | What volume claims need, and which volumes could satisfy them |
//! | `devices.rs` | The same for resource claims and devices |

mod devices;
mod resolve;
mod volumes;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;

use berth_sched::pods::{DisruptionBudget, Fingerprint, Host, PodRequests};
use berth_sched::version::Version;

pub(crate) use self::devices::{Devices, FINALIZER};
use self::resolve::{Filter, References};
pub(crate) use self::volumes::Storage;
use crate::read::{Group, Namespace, NativeGroup, Pod};
use crate::watch::{Kind, full_name};

/// The most filters that are kept although no waiting pod has them. A filter that comes back need not be
/// applied again.
const MAX_UNUSED_FILTERS: usize = 32;

/// An object's kind and its [`full_name`].
pub(crate) type ObjectKey = (Kind, String);

/// Identifies the pods that are scheduled together: a PodGroup, or one pod that is in none.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum GroupKey {
    /// A PodGroup, by its `namespace/name`.
    Group(String),
    /// A pod outside any PodGroup, by its UID.
    Lone(String),
}

/// The UIDs or the names of the objects that have each key. A key without objects has no entry.
pub(crate) struct Index<K>(HashMap<K, BTreeSet<String>>);

/// The Kubernetes objects that the bridge knows. Pods are keyed by UID, and other objects by [`full_name`].
#[derive(Default)]
pub(crate) struct Cluster {
    pub(crate) hosts: HashMap<String, Host>,
    pub(crate) namespaces: HashMap<String, Namespace>,
    /// The queues that any namespace is mapped to.
    pub(crate) mapped_queues: BTreeSet<String>,
    pub(crate) budgets: HashMap<String, DisruptionBudget>,
    pub(crate) groups: HashMap<String, Group>,
    pub(crate) native_groups: HashMap<String, NativeGroup>,
    pub(crate) workloads: HashMap<String, BTreeMap<String, NativeGroup>>,
    pub(crate) storage: Storage,
    pub(crate) devices: Devices,
    /// The optional kinds that cannot be read.
    pub(crate) absent: BTreeSet<Kind>,
    /// berth's format version, which decides what the ledger can be told.
    pub(crate) version: Version,
    /// berth's queue for the jobs that name none.
    pub(crate) default_queue: Option<String>,
    pods: HashMap<String, Box<Pod>>,
    /// What each pod was resolved with, by its UID.
    references: HashMap<String, References>,
    /// The pods that must be resolved again when an object changes.
    pub(crate) pods_by_reference: Index<ObjectKey>,
    /// The filters on devices and volumes, each with the number of pods that have it.
    filters: BTreeMap<Fingerprint, (Filter, usize)>,
    /// Whether a filter has been added, so that every slice must be reviewed.
    pub(crate) has_new_filter: bool,
    /// The pods that are bound to each node and have not ended.
    pub(crate) pods_by_node: Index<String>,
    /// The pods of each PodGroup, and the lone pods, that name this scheduler.
    pub(crate) pods_by_group: Index<GroupKey>,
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

    /// The bound, live pods of this pod's group, if the group's `disruptionMode` is `all`.
    pub(crate) fn disrupted_with(&self, pod: &Pod) -> Vec<&Pod> {
        let Some(ref key @ GroupKey::Group(ref name)) = GroupKey::of(pod) else { return Vec::new() };
        if !self.native_groups.get(name).is_some_and(|group| group.is_disrupted_whole) {
            return Vec::new();
        }
        let pods = self.pods_by_group.of(key).filter_map(|uid| self.pod(uid));
        pods.filter(|pod| pod.is_alive() && pod.node.is_some()).collect()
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
        self.forget_references(uid);
        let Some(mut pod) = new else { return old };
        // A pod never loses its node. The reply to a Binding can arrive before an older watch event that
        // shows the pod unbound.
        pod.node = pod.node.take().or_else(|| old.as_ref()?.node.clone());
        let references = self.resolve(&mut pod);
        self.add_references(uid, references);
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

    fn forget_references(&mut self, uid: &str) {
        let References { objects, filters } = self.references.remove(uid).unwrap_or_default();
        for object in &objects {
            self.pods_by_reference.remove(object, uid);
        }
        for id in filters.keys() {
            self.filters.entry(*id).and_modify(|(_, pods)| *pods -= 1);
        }
    }

    fn add_references(&mut self, uid: &str, references: References) {
        for object in &references.objects {
            self.pods_by_reference.insert(object.clone(), uid);
        }
        for (id, filter) in &references.filters {
            if !self.filters.contains_key(id) {
                self.has_new_filter = true;
                if self.filters.values().filter(|(_, pods)| *pods == 0).count() > MAX_UNUSED_FILTERS {
                    self.filters.retain(|_, (_, pods)| *pods > 0);
                }
            }
            self.filters.entry(*id).or_insert_with(|| (filter.clone(), 0)).1 += 1;
        }
        if !references.objects.is_empty() {
            self.references.insert(uid.to_owned(), references);
        }
    }

    /// Whether a node has room for a pod, beside the pods that are on the node, those that are nominated for
    /// it, and the `incoming` pods that are about to be bound to it. It also checks taints, node affinity,
    /// host ports, anti-affinity and volumes on that node.
    pub(crate) fn room(&self, pod: &Pod, node: &String, incoming: &Index<String>) -> Room {
        let Some((host, spec)) = self.hosts.get(node).zip(pod.scheduling.as_ref()) else {
            return Room::Lacking;
        };
        let coming = incoming.of(node).filter_map(|uid| self.pod(uid)).filter(|other| other.node.is_none());
        let waiting_for_others = || self.other_schedulers_pods.iter().filter_map(|uid| self.pod(uid));
        let nominated = waiting_for_others().filter(|other| {
            self.nominated_node(other) == Some(node) && other.declared.priority >= spec.priority
        });
        let others =
            self.pods_by_node.of(node).filter_map(|uid| self.pod(uid)).chain(coming).chain(nominated);
        let others = Vec::from_iter(others.filter(|other| other.id.uid != pod.id.uid));
        let mut free = host.capacity.clone();
        for other in &others {
            if pod.info.clashes(&other.info, host) {
                return Room::Lacking;
            }
            take(&mut free, &other.info.requests);
        }
        let is_allowed = spec.constraints.untolerated_taint(host).is_none()
            && spec.constraints.selects(|| node.clone(), host);
        let reaches_claims = spec.claims.rules.iter().all(|rule| rule.nodes.matches(|| node.clone(), host));
        if !is_allowed
            || !reaches_claims
            || !fits(&pod.info.requests, &free)
            || !self.may_attach(pod, host, &others)
        {
            return Room::Lacking;
        }
        // Suppose that every pod of another scheduler that fits here is bound here first.
        let mut left = free.clone();
        for other in waiting_for_others() {
            if pod.declared.has_claims() && other.declared.has_claims() {
                return Room::Contested;
            }
            if fits(&other.info.requests, &free) {
                take(&mut left, &other.info.requests);
                if !fits(&pod.info.requests, &left) || pod.info.clashes(&other.info, host) {
                    return Room::Contested;
                }
            }
        }
        Room::Enough
    }

    /// The node that another scheduler is freeing for one of its pods. The first format version cannot record
    /// that.
    pub(crate) fn nominated_node<'a>(&self, pod: &'a Pod) -> Option<&'a String> {
        let is_recorded = self.version >= Version(2) && pod.scheduling.is_none() && pod.is_waiting();
        pod.pending_status.nominated.as_ref().filter(|_| is_recorded)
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
