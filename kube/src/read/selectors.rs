//! Reads label selectors, node and pod affinity, and topology spread constraints.

use berth_sched::pods::{
    Labels, NodeSelector, Operator, Peers, Preferences, Requirement, Selector, SpreadRule,
};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::core::v1::{
    NodeSelectorRequirement, PodAffinityTerm, PodSpec, TopologySpreadConstraint,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

/// Reads the selectors of one object, and collects what berth does not implement in them.
#[derive(Default)]
pub(super) struct SelectorReader {
    /// A description of each expression or field that was not understood, for the pod's status.
    pub(super) unsupported: Vec<String>,
}

impl SelectorReader {
    /// Adds one expression to a selector, or notes it as unsupported. `name` is its operator.
    fn add_requirement(&mut self, to: &mut Selector, key: &str, name: &str, values: &Option<Vec<String>>) {
        let values = values.clone().unwrap_or_default();
        let operator = match (name, values.first().and_then(|value| value.parse().ok())) {
            ("In", _) => Operator::In(values),
            ("NotIn", _) => Operator::NotIn(values),
            ("Exists", _) => Operator::Exists,
            ("DoesNotExist", _) => Operator::Absent,
            ("Gt", Some(bound)) => Operator::Above(bound),
            ("Lt", Some(bound)) => Operator::Below(bound),
            _ => {
                self.unsupported.push(format!("the expression `{key} {name} {}`", values.join(",")));
                return;
            }
        };
        to.0.push(Requirement { key: key.into(), operator });
    }

    /// Reads a label selector. As in Kubernetes, a missing selector matches nothing.
    pub(super) fn labels(&mut self, selector: Option<&LabelSelector>) -> Selector {
        let Some(LabelSelector { match_labels, match_expressions }) = selector else {
            return Selector::nothing();
        };
        let mut all = Selector::of(match_labels.clone().unwrap_or_default());
        for expression in match_expressions.iter().flatten() {
            self.add_requirement(&mut all, &expression.key, &expression.operator, &expression.values);
        }
        all
    }

    /// Reads the expressions on a node's labels, or on its fields.
    fn of_node(&mut self, list: &Option<Vec<NodeSelectorRequirement>>) -> Selector {
        let mut all = Selector::default();
        for expression in list.iter().flatten() {
            self.add_requirement(&mut all, &expression.key, &expression.operator, &expression.values);
        }
        all
    }

    /// Reads the pod's node selector and required node affinity, in the form of `PodConstraints::nodes`. The
    /// node selector must always be met, so it is added to each alternative of the affinity.
    pub(super) fn nodes(&mut self, spec: &PodSpec) -> Option<NodeSelector> {
        let plain = Selector::of(spec.node_selector.clone().unwrap_or_default());
        let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
        let Some(required) = affinity
            .and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref())
        else {
            return if plain.0.is_empty() {
                None
            } else {
                Some(NodeSelector(vec![(plain, Selector::default())]))
            };
        };
        let mut nodes = self.node_terms(required);
        for (labels, _) in &mut nodes.0 {
            labels.0.extend_from_slice(&plain.0);
        }
        Some(nodes)
    }

    /// Reads the alternatives of a node affinity.
    pub(super) fn node_terms(&mut self, selector: &core::NodeSelector) -> NodeSelector {
        let mut alternatives = Vec::new();
        for alternative in &selector.node_selector_terms {
            let labels = self.of_node(&alternative.match_expressions);
            let names = self.of_node(&alternative.match_fields);
            for field in &names.0 {
                if field.key != "metadata.name" {
                    self.unsupported.push(format!("the node field `{}`", field.key));
                }
            }
            // As in Kubernetes, an alternative without requirements matches no node.
            if !labels.0.is_empty() || !names.0.is_empty() {
                alternatives.push((labels, names));
            }
        }
        NodeSelector(alternatives)
    }

    /// Reads what a pod only prefers. `labels` are the pod's.
    pub(super) fn preferences(&mut self, spec: &PodSpec, namespace: &str, labels: &Labels) -> Preferences {
        let core::Affinity { node_affinity, pod_affinity, pod_anti_affinity } =
            spec.affinity.clone().unwrap_or_default();
        let mut preferences =
            Preferences { spread: self.spread(spec, labels, true), ..Preferences::default() };
        for term in node_affinity
            .and_then(|affinity| affinity.preferred_during_scheduling_ignored_during_execution)
            .unwrap_or_default()
        {
            let nodes = self.node_terms(&core::NodeSelector { node_selector_terms: vec![term.preference] });
            preferences.nodes.push((term.weight, nodes));
        }
        let near =
            pod_affinity.and_then(|affinity| affinity.preferred_during_scheduling_ignored_during_execution);
        let apart = pod_anti_affinity
            .and_then(|affinity| affinity.preferred_during_scheduling_ignored_during_execution);
        for (sign, terms) in [(1, near), (-1, apart)] {
            for term in terms.unwrap_or_default() {
                let peers = self.peers(Some(&vec![term.pod_affinity_term]), namespace);
                preferences
                    .peers
                    .extend(peers.into_iter().map(|peers| (term.weight.saturating_mul(sign), peers)));
            }
        }
        preferences
    }

    /// Reads the entries of a pod's affinity or anti-affinity. `namespace` is the pod's, and applies to an
    /// entry that names none. The API server has already merged `matchLabelKeys` into the selectors.
    pub(super) fn peers(&mut self, entries: Option<&Vec<PodAffinityTerm>>, namespace: &str) -> Vec<Peers> {
        let peers = |entry: &PodAffinityTerm| {
            let mut namespaces = entry.namespaces.clone().unwrap_or_default();
            if namespaces.is_empty() && entry.namespace_selector.is_none() {
                namespaces.push(namespace.into());
            }
            Peers {
                topology: entry.topology_key.clone(),
                pods: self.labels(entry.label_selector.as_ref()),
                namespaces,
                namespace_labels: self.labels(entry.namespace_selector.as_ref()),
            }
        };
        entries.into_iter().flatten().map(peers).collect()
    }

    /// Reads the pod's topology spread constraints that are only preferred, or else those that are mandatory.
    /// `labels` are the pod's, and give the values for `matchLabelKeys`.
    pub(super) fn spread(&mut self, spec: &PodSpec, labels: &Labels, is_preferred: bool) -> Vec<SpreadRule> {
        let rule = |constraint: &TopologySpreadConstraint| {
            let mut pods = self.labels(constraint.label_selector.as_ref());
            let keys = constraint.match_label_keys.iter().flatten();
            let pod_values = keys.filter_map(|key| Some((key.clone(), labels.get(key)?.clone())));
            pods.0.extend(Selector::of(pod_values).0);
            SpreadRule {
                topology: constraint.topology_key.clone(),
                pods,
                max_skew: constraint.max_skew.max(0) as u32,
                min_domains: constraint.min_domains.unwrap_or(1).max(0) as u32,
                honours_affinity: constraint.node_affinity_policy.as_deref() != Some("Ignore"),
                honours_taints: constraint.node_taints_policy.as_deref() == Some("Honor"),
            }
        };
        let all = spec.topology_spread_constraints.iter().flatten();
        all.filter(|constraint| (constraint.when_unsatisfiable == "ScheduleAnyway") == is_preferred)
            .map(rule)
            .collect()
    }
}
