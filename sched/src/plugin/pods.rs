//! The rules of Kubernetes that depend on other pods: affinity, topology spread and host ports.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use super::{Allocation, Plugin, Presence, Site, Updater};
use crate::graph::{Graph, VertexId};
use crate::job::Spec;
use crate::pods::{Host, Hosts, Pod, PodConstraints, PodInfo, SpreadRule};

/// The pod that is being placed, and the nodes that there are.
#[derive(Clone, Debug, Default)]
pub(crate) struct PodToPlace {
    pub(crate) info: Arc<PodInfo>,
    pub(crate) constraints: Arc<PodConstraints>,
    pub(crate) hosts: Arc<Hosts>,
}

impl PodToPlace {
    fn domain(&self, node: VertexId, topology: &str) -> Option<&String> {
        self.hosts.get(&node)?.labels.get(topology)
    }
}

/// What one rule knows about one pod.
pub(super) trait DomainCounts: Clone + Send + Sync + 'static {
    const RULE: &str;

    fn concerns(pod: &Pod) -> bool;

    fn new(graph: &Graph, seeker: PodToPlace) -> Self;

    fn count(&mut self, other: &PodInfo, node: VertexId, step: i64);

    fn allows(&self, node: VertexId) -> bool;
}

/// Makes a plugin of a [`DomainCounts`].
pub(super) struct Rule<T>(std::marker::PhantomData<T>);

impl<T> Default for Rule<T> {
    fn default() -> Self {
        Self(std::marker::PhantomData)
    }
}

fn count(tally: &mut impl DomainCounts, allocation: &Allocation, step: i64) {
    if let Some((info, site)) = allocation.pod.as_ref().zip(allocation.sites.first()) {
        tally.count(info, site.node, step);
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
        let mut tally = T::new(graph, job.pod_to_place.as_deref().cloned().unwrap_or_default());
        running.for_each(|other| count(&mut tally, other, 1));
        tally
    }

    fn filter(&self, tally: &T, site: Site) -> bool {
        tally.allows(site.node)
    }

    fn updater(&self) -> Option<&dyn Updater<T>> {
        Some(self)
    }
}

impl<T: DomainCounts> Updater<T> for Rule<T> {
    fn add(&self, tally: &mut T, allocation: &Allocation) {
        count(tally, allocation, 1);
    }

    fn remove(&self, tally: &mut T, allocation: &Allocation) {
        count(tally, allocation, -1);
    }
}

/// How many pods there are for each value of each node label.
#[derive(Clone, Debug, Default)]
struct Domains(BTreeMap<String, Presence<String>>);

impl Domains {
    fn count(&mut self, pod_to_place: &PodToPlace, node: VertexId, topology: &str, step: i64) {
        if let Some(domain) = pod_to_place.domain(node, topology) {
            self.0.entry(topology.to_owned()).or_default().count([domain.clone()], step);
        }
    }

    fn has_any_with(&self, pod_to_place: &PodToPlace, node: VertexId, topology: &str) -> bool {
        let both = self.0.get(topology).zip(pod_to_place.domain(node, topology));
        both.is_some_and(|(presence, domain)| presence.0.contains_key(domain))
    }
}

#[derive(Clone, Debug)]
pub(super) struct PodAffinity(PodToPlace, Domains);

impl DomainCounts for PodAffinity {
    const RULE: &str = "pod affinity";

    fn concerns(pod: &Pod) -> bool {
        !pod.constraints.near.is_empty()
    }

    fn new(_: &Graph, pod_to_place: PodToPlace) -> Self {
        Self(pod_to_place, Domains::default())
    }

    /// As in kube-scheduler, a pod counts only if it meets every term.
    fn count(&mut self, other: &PodInfo, node: VertexId, step: i64) {
        let Self(pod_to_place, found) = self;
        if pod_to_place.constraints.near.iter().all(|peers| peers.include(other)) {
            for peers in pod_to_place.constraints.near.iter() {
                found.count(pod_to_place, node, &peers.topology, step);
            }
        }
    }

    fn allows(&self, node: VertexId) -> bool {
        let Self(pod_to_place, found) = self;
        let terms = || pod_to_place.constraints.near.iter();
        // The first of some pods that want to be with one another may go wherever the labels exist.
        let is_first = || {
            found.0.values().all(|presence| presence.0.is_empty())
                && terms().all(|peers| {
                    peers.include(&pod_to_place.info) && pod_to_place.domain(node, &peers.topology).is_some()
                })
        };
        terms().all(|peers| found.has_any_with(pod_to_place, node, &peers.topology)) || is_first()
    }
}

#[derive(Clone, Debug)]
pub(super) struct PodAntiAffinity(PodToPlace, Domains);

impl DomainCounts for PodAntiAffinity {
    const RULE: &str = "pod anti-affinity";

    /// Another pod's terms bind one that has none.
    fn concerns(_: &Pod) -> bool {
        true
    }

    fn new(_: &Graph, pod_to_place: PodToPlace) -> Self {
        Self(pod_to_place, Domains::default())
    }

    fn count(&mut self, other: &PodInfo, node: VertexId, step: i64) {
        let Self(pod_to_place, barred) = self;
        let ours = pod_to_place.info.avoid.iter().filter(|peers| peers.include(other));
        let theirs = other.avoid.iter().filter(|peers| peers.include(&pod_to_place.info));
        for peers in ours.chain(theirs) {
            barred.count(pod_to_place, node, &peers.topology, step);
        }
    }

    fn allows(&self, node: VertexId) -> bool {
        let Self(pod_to_place, barred) = self;
        !barred.0.keys().any(|topology| barred.has_any_with(pod_to_place, node, topology))
    }
}

#[derive(Clone, Debug)]
pub(super) struct Ports(PodToPlace, Presence);

impl DomainCounts for Ports {
    const RULE: &str = "host ports";

    fn concerns(pod: &Pod) -> bool {
        !pod.info.ports.is_empty()
    }

    fn new(_: &Graph, pod_to_place: PodToPlace) -> Self {
        Self(pod_to_place, Presence::default())
    }

    fn count(&mut self, other: &PodInfo, node: VertexId, step: i64) {
        self.1.count(self.0.info.shares_a_port(other).then_some(node), step);
    }

    fn allows(&self, node: VertexId) -> bool {
        self.1.at(node) == 0
    }
}

/// One [`Skew`] for each of the pod's rules.
#[derive(Clone, Debug)]
pub(super) struct TopologySpread(PodToPlace, Vec<Skew>);

#[derive(Clone, Debug, Default)]
struct Skew {
    /// The nodes that count, in order.
    nodes: Vec<VertexId>,
    pods: BTreeMap<String, i64>,
    /// How many domains have each number of pods.
    levels: Presence<i64>,
}

impl DomainCounts for TopologySpread {
    const RULE: &str = "topology spread";

    fn concerns(pod: &Pod) -> bool {
        !pod.constraints.spread.is_empty()
    }

    fn new(graph: &Graph, pod_to_place: PodToPlace) -> Self {
        let constraints = &pod_to_place.constraints;
        let counts = |rule: &SpreadRule, node: VertexId, host: &Host| {
            constraints.spread.iter().all(|rule| host.labels.contains_key(&rule.topology))
                && (!rule.honours_affinity || constraints.selects(|| graph[node].name(), host))
                && (!rule.honours_taints || constraints.repelled_by(host).is_none())
        };
        let survey = |rule: &SpreadRule| {
            let mut skew = Skew::default();
            for (&node, host) in pod_to_place.hosts.iter().filter(|(node, host)| counts(rule, **node, host)) {
                skew.nodes.push(node);
                if let Some(Entry::Vacant(new)) =
                    host.labels.get(&rule.topology).map(|own| skew.pods.entry(own.clone()))
                {
                    skew.levels.count([*new.insert(0)], 1);
                }
            }
            skew
        };
        let skews = constraints.spread.iter().map(survey).collect();
        Self(pod_to_place, skews)
    }

    fn count(&mut self, other: &PodInfo, node: VertexId, step: i64) {
        let Self(pod_to_place, skews) = self;
        for (rule, skew) in pod_to_place.constraints.spread.iter().zip(skews) {
            // kube-scheduler counts nothing for an empty selector.
            if other.namespace == pod_to_place.info.namespace
                && !other.is_terminating
                && !rule.pods.0.is_empty()
                && rule.pods.matches(&other.labels)
                && skew.nodes.binary_search(&node).is_ok()
                && let Some(pods) =
                    pod_to_place.domain(node, &rule.topology).and_then(|own| skew.pods.get_mut(own))
            {
                skew.levels.count([*pods], -1);
                *pods += step;
                skew.levels.count([*pods], 1);
            }
        }
    }

    fn allows(&self, node: VertexId) -> bool {
        let Self(pod_to_place, skews) = self;
        pod_to_place.constraints.spread.iter().zip(skews).all(|(rule, skew)| {
            let Some(domain) = pod_to_place.domain(node, &rule.topology) else { return false };
            let fewest = skew.levels.0.keys().next().filter(|_| skew.pods.len() >= rule.min_domains as usize);
            let here =
                skew.pods.get(domain).unwrap_or(&0) + i64::from(rule.pods.matches(&pod_to_place.info.labels));
            here - fewest.unwrap_or(&0) <= rule.max_skew.into()
        })
    }
}
