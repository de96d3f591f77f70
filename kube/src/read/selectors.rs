//! Reads label selectors, node and pod affinity, and topology spread constraints.

use berth_sched::pods::{Labels, Operator, Peers, Requirement, Selector, SpreadRule};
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
    pub(super) fn nodes(&mut self, spec: &PodSpec) -> Option<Vec<(Selector, Selector)>> {
        let plain = Selector::of(spec.node_selector.clone().unwrap_or_default());
        let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
        let Some(required) = affinity
            .and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref())
        else {
            return if plain.0.is_empty() { None } else { Some(vec![(plain, Selector::default())]) };
        };
        let mut alternatives = Vec::new();
        for alternative in &required.node_selector_terms {
            let labels = self.of_node(&alternative.match_expressions);
            let names = self.of_node(&alternative.match_fields);
            for field in &names.0 {
                if field.key != "metadata.name" {
                    self.unsupported.push(format!("the node field `{}`", field.key));
                }
            }
            // As in Kubernetes, an alternative without requirements matches no node.
            if !labels.0.is_empty() || !names.0.is_empty() {
                alternatives.push((Selector([labels.0, plain.0.clone()].concat()), names));
            }
        }
        Some(alternatives)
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

    /// Reads the pod's mandatory topology spread constraints. `labels` are the pod's, and give the values for
    /// `matchLabelKeys`.
    pub(super) fn spread(&mut self, spec: &PodSpec, labels: &Labels) -> Vec<SpreadRule> {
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
        all.filter(|constraint| constraint.when_unsatisfiable != "ScheduleAnyway").map(rule).collect()
    }
}
