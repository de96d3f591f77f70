//! Kubernetes nodes and pods, cut down to what placement depends on. The log stores these types.

mod nodes;
mod selector;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use self::nodes::NodeEdits;
pub use self::selector::{Labels, Operator, Requirement, Selector};
use crate::graph::VertexId;
use crate::time::Timestamp;

/// By Kubernetes's names. `cpu` is in millicores, and sizes are in bytes.
pub type PodRequests = BTreeMap<String, u64>;
/// The bridge's digest of an object, by which a new bridge tells what it need not send again.
pub type Fingerprint = u64;
pub(crate) type Hosts = BTreeMap<VertexId, Arc<Host>>;

/// A Kubernetes node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Host {
    pub rack: Option<String>,
    pub labels: Labels,
    /// Only those that keep pods off. A cordon is one too.
    pub taints: Vec<Taint>,
    pub capacity: PodRequests,
    pub fingerprint: Fingerprint,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

/// What is `None` matches anything.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Toleration {
    pub key: Option<String>,
    pub value: Option<String>,
    pub effect: Option<String>,
}

/// What a pod means for others, whoever placed it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PodInfo {
    pub namespace: String,
    pub namespace_labels: Labels,
    pub labels: Labels,
    pub requests: PodRequests,
    pub ports: Vec<Port>,
    /// Its required anti-affinity.
    pub avoid: Vec<Peers>,
    pub is_terminating: bool,
}

/// What else a pod requires of its place.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PodConstraints {
    /// A node must match one of these, by its labels and by its name.
    pub nodes: Option<Vec<(Selector, Selector)>>,
    pub tolerations: Vec<Toleration>,
    /// Its required affinity.
    pub near: Vec<Peers>,
    pub spread: Vec<SpreadRule>,
    /// In bytes, from its node's rack.
    pub ssd: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Port {
    pub protocol: String,
    /// `None` for all of the node's.
    pub address: Option<String>,
    pub number: i32,
}

/// Some pods, and the node label whose value says what counts as being with them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Peers {
    pub topology: String,
    pub pods: Selector,
    /// A pod's namespace must be named here, or match the selector.
    pub namespaces: Vec<String>,
    pub namespace_labels: Selector,
}

/// A topology spread constraint that must be kept.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SpreadRule {
    pub topology: String,
    pub pods: Selector,
    pub max_skew: u32,
    pub min_domains: u32,
    /// Whether nodes that the pod's node affinity, or their taints, keep it from are left out of the count.
    pub honours_affinity: bool,
    pub honours_taints: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pod {
    pub uid: String,
    pub name: String,
    pub info: Arc<PodInfo>,
    pub constraints: Arc<PodConstraints>,
    /// Of its traits, and of all that it was submitted with.
    pub fingerprints: [Fingerprint; 2],
}

/// Pods of one namespace that are granted together or not at all. A lone pod is a gang of one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gang {
    pub group: Option<String>,
    pub priority: i32,
    pub created: Timestamp,
    pub may_preempt: bool,
    /// The longest that one of its pods may take to terminate.
    pub grace: Duration,
    pub pods: Vec<Pod>,
}

/// A bound pod that no grant accounts for, or not as it is now.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ForeignPod {
    pub node: String,
    pub is_static: bool,
    pub info: Arc<PodInfo>,
    pub fingerprint: Fingerprint,
}

/// A PodDisruptionBudget.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DisruptionBudget {
    pub namespace: String,
    pub pods: Selector,
    pub allowed: u32,
    pub fingerprint: Fingerprint,
}

impl Taint {
    pub const CORDON: &str = "node.kubernetes.io/unschedulable";
    pub const NOT_READY: &str = "node.kubernetes.io/not-ready";
    pub const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{}", self.key, self.value, self.effect)
    }
}

impl Host {
    pub fn has_taint(&self, key: &str) -> bool {
        self.taints.iter().any(|taint| taint.key == key)
    }
}

impl PodConstraints {
    /// The first taint that keeps the pod off a node.
    pub fn repelled_by<'a>(&self, host: &'a Host) -> Option<&'a Taint> {
        let tolerates = |Toleration { key, value, effect }: &Toleration, taint: &Taint| {
            [(key, &taint.key), (value, &taint.value), (effect, &taint.effect)]
                .iter()
                .all(|(wanted, own)| wanted.as_ref().is_none_or(|wanted| wanted == *own))
        };
        host.taints.iter().find(|taint| !self.tolerations.iter().any(|own| tolerates(own, taint)))
    }

    /// The name is worked out only if a term asks about it.
    pub fn selects(&self, name: impl Fn() -> String, host: &Host) -> bool {
        let matches = |(labels, names): &(Selector, Selector)| {
            labels.matches(&host.labels) && names.0.iter().all(|own| own.is_met_by(Some(&name())))
        };
        self.nodes.as_ref().is_none_or(|terms| terms.iter().any(matches))
    }
}

impl Peers {
    pub(crate) fn include(&self, pod: &PodInfo) -> bool {
        (self.namespaces.contains(&pod.namespace) || self.namespace_labels.matches(&pod.namespace_labels))
            && self.pods.matches(&pod.labels)
    }
}

impl PodInfo {
    pub(crate) fn shares_a_port(&self, other: &Self) -> bool {
        let meet = |ours: &Port, theirs: &Port| {
            (ours.number, &ours.protocol) == (theirs.number, &theirs.protocol)
                && (ours.address.is_none() || theirs.address.is_none() || ours.address == theirs.address)
        };
        self.ports.iter().any(|ours| other.ports.iter().any(|theirs| meet(ours, theirs)))
    }

    /// Whether two pods cannot both be on a node, however large it is.
    pub fn clashes(&self, other: &Self, host: &Host) -> bool {
        let avoids = |one: &Self, other: &Self| {
            one.avoid.iter().any(|peers| host.labels.contains_key(&peers.topology) && peers.include(other))
        };
        self.shares_a_port(other) || avoids(self, other) || avoids(other, self)
    }
}

impl Pod {
    /// Whether it cares about other pods for more than the room that they take.
    pub(crate) fn minds_others(&self) -> bool {
        let PodInfo { ports, avoid, .. } = &*self.info;
        let PodConstraints { near, spread, .. } = &*self.constraints;
        !(ports.is_empty() && avoid.is_empty() && near.is_empty() && spread.is_empty())
    }
}

impl Gang {
    pub(crate) const MAX_PODS: usize = 10_000;

    pub(crate) fn minds_others(&self) -> bool {
        self.pods.iter().any(Pod::minds_others)
    }

    /// Such as `default/trainer`.
    pub(crate) fn name(&self) -> Option<String> {
        let first = self.pods.first()?;
        Some(format!("{}/{}", first.info.namespace, self.group.as_ref().unwrap_or(&first.name)))
    }
}
