//! Scores nodes by what a pod prefers, with kube-scheduler's weights for each kind of preference.

use std::collections::BTreeMap;

use super::search::SearchNode;
use crate::graph::Graph;
use crate::pods::{Host, Pod, PodInfo};

/// The weights of a node's soft taints, preferred node affinity, preferred pod affinity, and topology spread.
const WEIGHTS: [f64; 4] = [3.0, 2.0, 2.0, 2.0];

/// The state for scoring nodes for one class of pods.
pub(super) struct Scorer<'a> {
    pod: &'a Pod,
    /// For each node of the search: minus the number of soft taints that the pod does not tolerate, and the
    /// sum of the weights of the node affinities that it meets.
    fixed: Vec<[i64; 2]>,
    /// For each topology key and domain, the sum of the weights that the pods in it have by preferred
    /// affinity.
    peers: BTreeMap<(&'a str, &'a str), i64>,
    /// For each spread constraint by position, and each domain, how many selected pods the domain has.
    spread: BTreeMap<(usize, &'a str), i64>,
}

impl<'a> Scorer<'a> {
    /// `None` if every node would have the same score.
    pub(super) fn new(graph: &Graph, pod: &'a Pod, nodes: &[SearchNode<'a>]) -> Option<Self> {
        let constraints = &pod.constraints;
        let preferences = &constraints.preferences;
        let soft_taints =
            |host: &Host| host.soft_taints.iter().filter(|taint| !constraints.tolerates(taint)).count();
        if *preferences == Default::default() && nodes.iter().all(|node| soft_taints(node.host) == 0) {
            return None;
        }
        let fixed = |node: &SearchNode<'_>| {
            let met = preferences
                .nodes
                .iter()
                .filter(|(_, nodes)| nodes.matches(|| graph[node.id].name(), node.host));
            [-(soft_taints(node.host) as i64), met.map(|(weight, _)| i64::from(*weight)).sum()]
        };
        Some(Self {
            pod,
            fixed: nodes.iter().map(fixed).collect(),
            peers: BTreeMap::new(),
            spread: BTreeMap::new(),
        })
    }

    /// The part of a node's score that no other pod affects. Higher is better.
    pub(super) fn fixed(&self, position: usize) -> [i64; 2] {
        self.fixed[position]
    }

    /// Counts a pod on a node in (`delta` is 1) or out (`delta` is -1).
    pub(super) fn count(&mut self, other: &PodInfo, host: &'a Host, delta: i64) {
        let preferences = &self.pod.constraints.preferences;
        for (weight, peers) in preferences.peers.iter().filter(|(_, peers)| peers.include(other)) {
            if let Some(domain) = host.labels.get(&peers.topology) {
                *self.peers.entry((&peers.topology, domain)).or_default() += delta * i64::from(*weight);
            }
        }
        for (position, rule) in preferences.spread.iter().enumerate() {
            if let Some(domain) =
                host.labels.get(&rule.topology).filter(|_| rule.counts(&self.pod.info, other))
            {
                *self.spread.entry((position, domain)).or_default() += delta;
            }
        }
    }

    /// Each part of a node's score. A node that lacks a label by which the pod is to spread has no score for
    /// that.
    fn parts(&self, position: usize, host: &'a Host) -> [Option<i64>; 4] {
        let preferences = &self.pod.constraints.preferences;
        let domain = |topology: &String| host.labels.get(topology).map(String::as_str);
        let mut topologies = Vec::from_iter(preferences.peers.iter().map(|(_, peers)| &peers.topology));
        topologies.sort_unstable();
        topologies.dedup();
        let peers = topologies
            .into_iter()
            .filter_map(|topology| self.peers.get(&(topology, domain(topology)?)))
            .sum();
        let crowd = preferences.spread.iter().enumerate().map(|(rule_position, rule)| {
            Some(-self.spread.get(&(rule_position, domain(&rule.topology)?)).copied().unwrap_or(0))
        });
        let [taints, affinity] = self.fixed[position];
        [Some(taints), Some(affinity), Some(peers), crowd.sum()]
    }

    /// The index in `candidates` of the best node, which is the first of equals. Each part of the scores is
    /// scaled to its range among the candidates.
    pub(super) fn best(&self, candidates: impl Iterator<Item = (usize, &'a Host)>) -> Option<usize> {
        let all = Vec::from_iter(candidates.map(|(position, host)| self.parts(position, host)));
        let mut totals = vec![0.0; all.len()];
        for (part, weight) in WEIGHTS.into_iter().enumerate() {
            let values = || all.iter().filter_map(|parts| parts[part]);
            let Some((lowest, highest)) = values().min().zip(values().max()) else { continue };
            for (total, parts) in totals.iter_mut().zip(&all) {
                *total += match parts[part] {
                    None => 0.0,
                    Some(_) if lowest == highest => weight,
                    Some(value) => weight * (value - lowest) as f64 / (highest - lowest) as f64,
                };
            }
        }
        (0..all.len()).rev().max_by(|&one, &other| f64::total_cmp(&totals[one], &totals[other]))
    }
}
