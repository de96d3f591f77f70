//! The Kubernetes rules that depend on other pods: affinity, anti-affinity, topology spread and host ports.
//!
//! Each rule counts certain pods in each topology domain, and allows or forbids a node by those counts. A
//! domain is the set of nodes that have one value for a node label, such as one zone.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use super::{Allocation, Plugin, Presence, Site, Updater};
use crate::graph::{Graph, VertexId};
use crate::job::Spec;
use crate::pods::{Host, Hosts, Pod, PodConstraints, PodInfo, SpreadRule};

/// The pod that is being placed, with all the Kubernetes nodes.
#[derive(Clone, Debug, Default)]
pub(crate) struct PodToPlace {
    pub(crate) info: Arc<PodInfo>,
    pub(crate) constraints: Arc<PodConstraints>,
    pub(crate) hosts: Arc<Hosts>,
}

impl PodToPlace {
    /// The node's value for a topology key; `None` if the node lacks that label.
    fn domain(&self, node: VertexId, topology: &str) -> Option<&String> {
        self.hosts.get(&node)?.labels.get(topology)
    }
}

/// The state of one rule for the pod that is being placed: its counts of the other pods.
pub(super) trait DomainCounts: Clone + Send + Sync + 'static {
    /// The rule's name in a pending reason.
    const RULE: &str;

    /// Whether the rule applies to a pod.
    fn concerns(pod: &Pod) -> bool;

    /// The state before any other pod is counted.
    fn new(graph: &Graph, pod_to_place: PodToPlace) -> Self;

    /// Counts a pod on a node in (`delta` is 1) or out (`delta` is -1).
    fn count(&mut self, other: &PodInfo, node: VertexId, delta: i64);

    /// Whether the rule lets the pod go on a node.
    fn allows(&self, node: VertexId) -> bool;
}

/// The adapter that makes a [`Plugin`] out of a [`DomainCounts`].
pub(super) struct Rule<T>(std::marker::PhantomData<T>);

impl<T> Default for Rule<T> {
    fn default() -> Self {
        Self(std::marker::PhantomData)
    }
}

/// Counts an allocation in or out, if it is a pod on a node.
fn count(counts: &mut impl DomainCounts, allocation: &Allocation, delta: i64) {
    if let Some((info, site)) = allocation.pod.as_ref().zip(allocation.sites.first()) {
        counts.count(info, site.node, delta);
    }
}

impl<T: DomainCounts> Plugin for Rule<T> {
    type State = T;

    fn concerns(&self, job: &Spec) -> bool {
        job.gang().is_some_and(|gang| gang.pods.iter().any(T::concerns))
    }

    fn rule(&self, _: &Spec) -> String {
        T::RULE.into()
    }

    fn precompute<'a>(
        &self,
        graph: &Graph,
        job: &Allocation,
        running: impl Iterator<Item = &'a Allocation>,
    ) -> T {
        let mut counts = T::new(graph, job.pod_to_place.as_deref().cloned().unwrap_or_default());
        for other in running {
            count(&mut counts, other, 1);
        }
        counts
    }

    fn filter(&self, counts: &T, site: Site) -> bool {
        counts.allows(site.node)
    }

    fn updater(&self) -> Option<&dyn Updater<T>> {
        Some(self)
    }
}

impl<T: DomainCounts> Updater<T> for Rule<T> {
    fn add(&self, counts: &mut T, allocation: &Allocation) {
        count(counts, allocation, 1);
    }

    fn remove(&self, counts: &mut T, allocation: &Allocation) {
        count(counts, allocation, -1);
    }
}

/// For each topology key, how many counted pods there are in each of its domains.
#[derive(Clone, Debug, Default)]
struct Domains(BTreeMap<String, Presence<String>>);

impl Domains {
    fn count(&mut self, pod_to_place: &PodToPlace, node: VertexId, topology: &str, delta: i64) {
        if let Some(domain) = pod_to_place.domain(node, topology) {
            self.0.entry(topology.to_owned()).or_default().count([domain.clone()], delta);
        }
    }

    /// Whether any counted pod is in the node's domain for a topology key.
    fn has_any_with(&self, pod_to_place: &PodToPlace, node: VertexId, topology: &str) -> bool {
        let both = self.0.get(topology).zip(pod_to_place.domain(node, topology));
        both.is_some_and(|(presence, domain)| presence.0.contains_key(domain))
    }
}

/// Required pod affinity: the pod must go in a domain that has the pods which it selects.
#[derive(Clone, Debug)]
pub(super) struct PodAffinity {
    pod_to_place: PodToPlace,
    /// The pods that it must be with.
    found: Domains,
}

impl DomainCounts for PodAffinity {
    const RULE: &str = "pod affinity";

    fn concerns(pod: &Pod) -> bool {
        !pod.constraints.near.is_empty()
    }

    fn new(_: &Graph, pod_to_place: PodToPlace) -> Self {
        Self { pod_to_place, found: Domains::default() }
    }

    /// As in kube-scheduler, a pod counts only if every entry of the affinity selects it.
    fn count(&mut self, other: &PodInfo, node: VertexId, delta: i64) {
        let Self { pod_to_place, found } = self;
        if pod_to_place.constraints.near.iter().all(|peers| peers.include(other)) {
            for peers in pod_to_place.constraints.near.iter() {
                found.count(pod_to_place, node, &peers.topology, delta);
            }
        }
    }

    fn allows(&self, node: VertexId) -> bool {
        let Self { pod_to_place, found } = self;
        let entries = || pod_to_place.constraints.near.iter();
        // If no selected pod exists yet and the pod selects itself, it may go on any node that has the
        // topology labels. Otherwise the first of several such pods could never be placed.
        let is_first = || {
            found.0.values().all(|presence| presence.0.is_empty())
                && entries().all(|peers| {
                    peers.include(&pod_to_place.info) && pod_to_place.domain(node, &peers.topology).is_some()
                })
        };
        entries().all(|peers| found.has_any_with(pod_to_place, node, &peers.topology)) || is_first()
    }
}

/// Required pod anti-affinity, which applies in both directions.
#[derive(Clone, Debug)]
pub(super) struct PodAntiAffinity {
    pod_to_place: PodToPlace,
    /// The pods that it avoids, and the pods that avoid it.
    conflicts: Domains,
}

impl DomainCounts for PodAntiAffinity {
    const RULE: &str = "pod anti-affinity";

    /// The rule applies to every pod, since another pod's anti-affinity may select a pod that has none.
    fn concerns(_: &Pod) -> bool {
        true
    }

    fn new(_: &Graph, pod_to_place: PodToPlace) -> Self {
        Self { pod_to_place, conflicts: Domains::default() }
    }

    fn count(&mut self, other: &PodInfo, node: VertexId, delta: i64) {
        let Self { pod_to_place, conflicts } = self;
        let ours = pod_to_place.info.avoid.iter().filter(|peers| peers.include(other));
        let theirs = other.avoid.iter().filter(|peers| peers.include(&pod_to_place.info));
        for peers in ours.chain(theirs) {
            conflicts.count(pod_to_place, node, &peers.topology, delta);
        }
    }

    fn allows(&self, node: VertexId) -> bool {
        let Self { pod_to_place, conflicts } = self;
        !conflicts.0.keys().any(|topology| conflicts.has_any_with(pod_to_place, node, topology))
    }
}

/// Host ports: two pods that need the same port cannot run on one node.
#[derive(Clone, Debug)]
pub(super) struct Ports {
    pod_to_place: PodToPlace,
    /// How many pods on each node use one of its ports.
    conflicts: Presence,
}

impl DomainCounts for Ports {
    const RULE: &str = "host ports";

    fn concerns(pod: &Pod) -> bool {
        !pod.info.ports.is_empty()
    }

    fn new(_: &Graph, pod_to_place: PodToPlace) -> Self {
        Self { pod_to_place, conflicts: Presence::default() }
    }

    fn count(&mut self, other: &PodInfo, node: VertexId, delta: i64) {
        if self.pod_to_place.info.shares_a_port(other) {
            self.conflicts.count([node], delta);
        }
    }

    fn allows(&self, node: VertexId) -> bool {
        self.conflicts.at(node) == 0
    }
}

/// Topology spread: with the pod added, its domain may have at most `max_skew` more selected pods than the
/// emptiest domain.
#[derive(Clone, Debug)]
pub(super) struct TopologySpread {
    pod_to_place: PodToPlace,
    /// The counts for each of the pod's spread constraints.
    skews: Vec<Skew>,
}

/// The counts for one topology spread constraint.
#[derive(Clone, Debug, Default)]
struct Skew {
    /// The nodes whose pods are counted, sorted.
    nodes: Vec<VertexId>,
    /// How many selected pods each domain has.
    pods: BTreeMap<String, i64>,
    /// For each number of pods, how many domains have that many. Its first key is the count of the emptiest
    /// domain.
    domains_by_count: Presence<i64>,
}

impl DomainCounts for TopologySpread {
    const RULE: &str = "topology spread";

    fn concerns(pod: &Pod) -> bool {
        !pod.constraints.spread.is_empty()
    }

    fn new(graph: &Graph, pod_to_place: PodToPlace) -> Self {
        let constraints = &pod_to_place.constraints;
        let is_counted = |rule: &SpreadRule, node: VertexId, host: &Host| {
            constraints.spread.iter().all(|rule| host.labels.contains_key(&rule.topology))
                && (!rule.honours_affinity || constraints.selects(|| graph[node].name(), host))
                && (!rule.honours_taints || constraints.untolerated_taint(host).is_none())
        };
        let empty_skew = |rule: &SpreadRule| {
            let mut skew = Skew::default();
            for (&node, host) in
                pod_to_place.hosts.iter().filter(|(node, host)| is_counted(rule, **node, host))
            {
                skew.nodes.push(node);
                if let Some(domain) = host.labels.get(&rule.topology)
                    && let Entry::Vacant(entry) = skew.pods.entry(domain.clone())
                {
                    entry.insert(0);
                    skew.domains_by_count.count([0], 1);
                }
            }
            skew
        };
        let skews = constraints.spread.iter().map(empty_skew).collect();
        Self { pod_to_place, skews }
    }

    fn count(&mut self, other: &PodInfo, node: VertexId, delta: i64) {
        let Self { pod_to_place, skews } = self;
        for (rule, skew) in pod_to_place.constraints.spread.iter().zip(skews) {
            if rule.counts(&pod_to_place.info, other)
                && skew.nodes.binary_search(&node).is_ok()
                && let Some(domain) = pod_to_place.domain(node, &rule.topology)
                && let Some(pods) = skew.pods.get_mut(domain)
            {
                skew.domains_by_count.count([*pods], -1);
                *pods += delta;
                skew.domains_by_count.count([*pods], 1);
            }
        }
    }

    fn allows(&self, node: VertexId) -> bool {
        let Self { pod_to_place, skews } = self;
        pod_to_place.constraints.spread.iter().zip(skews).all(|(rule, skew)| {
            let Some(domain) = pod_to_place.domain(node, &rule.topology) else { return false };
            // With fewer domains than `min_domains`, the emptiest domain counts as having no pods.
            let fewest = match skew.domains_by_count.0.keys().next() {
                Some(&fewest) if skew.pods.len() >= rule.min_domains as usize => fewest,
                _ => 0,
            };
            let selects_itself = rule.pods.matches(&pod_to_place.info.labels);
            let here = skew.pods.get(domain).unwrap_or(&0) + i64::from(selects_itself);
            here - fewest <= rule.max_skew.into()
        })
    }
}
