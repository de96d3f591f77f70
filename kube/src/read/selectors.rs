//! Selectors, affinities and spread constraints.

use berth_sched::pods::{Labels, Operator, Peers, Requirement, Selector, SpreadRule};
use k8s_openapi::api::core::v1::{
    NodeSelectorRequirement, PodAffinityTerm, PodSpec, TopologySpreadConstraint,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

/// What it has met, and does not understand.
#[derive(Default)]
pub(super) struct Doubts(pub(super) Vec<String>);

impl Doubts {
    fn requirement(&mut self, key: &str, name: &str, values: &Option<Vec<String>>) -> Option<Requirement> {
        let values = values.clone().unwrap_or_default();
        let operator = match (name, values.first().and_then(|value| value.parse().ok())) {
            ("In", _) => Operator::In(values),
            ("NotIn", _) => Operator::NotIn(values),
            ("Exists", _) => Operator::Exists,
            ("DoesNotExist", _) => Operator::Absent,
            ("Gt", Some(bound)) => Operator::Above(bound),
            ("Lt", Some(bound)) => Operator::Below(bound),
            _ => {
                self.0.push(format!("the expression `{key} {name} {}`", values.join(",")));
                return None;
            }
        };
        Some(Requirement { key: key.into(), operator })
    }

    pub(super) fn labels(&mut self, selector: Option<&LabelSelector>) -> Selector {
        let Some(LabelSelector { match_labels, match_expressions }) = selector else {
            return Selector::nothing();
        };
        let mut all = Selector::of(match_labels.clone().unwrap_or_default());
        let more = match_expressions.iter().flatten();
        all.0.extend(more.filter_map(|own| self.requirement(&own.key, &own.operator, &own.values)));
        all
    }

    fn of_node(&mut self, list: &Option<Vec<NodeSelectorRequirement>>) -> Selector {
        let list = list.iter().flatten();
        Selector(list.filter_map(|own| self.requirement(&own.key, &own.operator, &own.values)).collect())
    }

    /// The node selector joins each term of the node affinity.
    pub(super) fn nodes(&mut self, spec: &PodSpec) -> Option<Vec<(Selector, Selector)>> {
        let plain = Selector::of(spec.node_selector.clone().unwrap_or_default());
        let affinity = spec.affinity.as_ref().and_then(|own| own.node_affinity.as_ref());
        let Some(required) =
            affinity.and_then(|own| own.required_during_scheduling_ignored_during_execution.as_ref())
        else {
            return (!plain.0.is_empty()).then(|| vec![(plain, Selector::default())]);
        };
        let terms = required.node_selector_terms.iter().filter_map(|term| {
            let labels = self.of_node(&term.match_expressions);
            let names = self.of_node(&term.match_fields);
            let others = names.0.iter().filter(|own| own.key != "metadata.name");
            self.0.extend(others.map(|own| format!("the node field `{}`", own.key)));
            // An empty term matches nothing.
            (labels.0.len() + names.0.len() > 0)
                .then(|| (Selector([labels.0, plain.0.clone()].concat()), names))
        });
        Some(terms.collect())
    }

    /// The API server has already merged `matchLabelKeys` into these.
    pub(super) fn peers(&mut self, terms: Option<&Vec<PodAffinityTerm>>, namespace: &str) -> Vec<Peers> {
        let peers = |term: &PodAffinityTerm| {
            let mut namespaces = term.namespaces.clone().unwrap_or_default();
            if namespaces.is_empty() && term.namespace_selector.is_none() {
                namespaces.push(namespace.into());
            }
            Peers {
                topology: term.topology_key.clone(),
                pods: self.labels(term.label_selector.as_ref()),
                namespaces,
                namespace_labels: self.labels(term.namespace_selector.as_ref()),
            }
        };
        terms.into_iter().flatten().map(peers).collect()
    }

    pub(super) fn spread(&mut self, spec: &PodSpec, labels: &Labels) -> Vec<SpreadRule> {
        let rule = |own: &TopologySpreadConstraint| {
            let mut pods = self.labels(own.label_selector.as_ref());
            let keys = own.match_label_keys.iter().flatten();
            pods.0
                .extend(Selector::of(keys.filter_map(|key| Some((key.clone(), labels.get(key)?.clone())))).0);
            SpreadRule {
                topology: own.topology_key.clone(),
                pods,
                max_skew: own.max_skew.max(0) as u32,
                min_domains: own.min_domains.unwrap_or(1).max(0) as u32,
                honours_affinity: own.node_affinity_policy.as_deref() != Some("Ignore"),
                honours_taints: own.node_taints_policy.as_deref() == Some("Honor"),
            }
        };
        let all = spec.topology_spread_constraints.iter().flatten();
        all.filter(|own| own.when_unsatisfiable != "ScheduleAnyway").map(rule).collect()
    }
}
