//! Kubernetes label selectors, which choose pods, nodes or namespaces by their labels.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Host;

pub type Labels = BTreeMap<String, String>;

/// A label selector. Labels must meet all of its requirements, so an empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Selector(pub Vec<Requirement>);

/// A choice of nodes, as pairs of a selector on labels and a selector on the node's name. A node must match
/// one pair.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NodeSelector(pub Vec<(Selector, Selector)>);

/// A condition on the value of one label.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
}

/// The test that a [`Requirement`] applies. `Absent`, `Above` and `Below` are Kubernetes's `DoesNotExist`,
/// `Gt` and `Lt`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Operator {
    In(Vec<String>),
    NotIn(Vec<String>),
    Exists,
    Absent,
    Above(i64),
    Below(i64),
}

impl Selector {
    /// A selector that matches no labels at all.
    pub fn nothing() -> Self {
        Self(vec![Requirement { key: String::new(), operator: Operator::In(Vec::new()) }])
    }

    /// A selector that matches an object which has all of these labels.
    pub fn of(labels: impl IntoIterator<Item = (String, String)>) -> Self {
        let exactly = |(key, value)| Requirement { key, operator: Operator::In(vec![value]) };
        Self(labels.into_iter().map(exactly).collect())
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| requirement.is_met_by(labels.get(&requirement.key)))
    }
}

impl NodeSelector {
    /// A selector that matches only the node with this name.
    pub fn named(name: &str) -> Self {
        Self(vec![(Selector::default(), Selector::of([("metadata.name".to_owned(), name.to_owned())]))])
    }

    /// Whether a node is selected. `name` gives its name, and is called only if a requirement asks about
    /// that.
    pub fn matches(&self, name: impl Fn() -> String, host: &Host) -> bool {
        self.0.iter().any(|(labels, names)| {
            labels.matches(&host.labels)
                && names.0.iter().all(|requirement| requirement.is_met_by(Some(&name())))
        })
    }
}

impl Requirement {
    /// Tests the value of the label; `None` means that the object lacks the label.
    pub(super) fn is_met_by(&self, value: Option<&String>) -> bool {
        let number = || value?.parse::<i64>().ok();
        match &self.operator {
            Operator::In(values) => value.is_some_and(|value| values.contains(value)),
            Operator::NotIn(values) => value.is_none_or(|value| !values.contains(value)),
            Operator::Exists => value.is_some(),
            Operator::Absent => value.is_none(),
            Operator::Above(bound) => number().is_some_and(|number| number > *bound),
            Operator::Below(bound) => number().is_some_and(|number| number < *bound),
        }
    }
}
