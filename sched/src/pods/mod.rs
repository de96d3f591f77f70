//! Kubernetes nodes and pods, reduced to what placement depends on. The Raft log stores these types.
//!
//! This file has the data types, `selector.rs` has label selectors, and `nodes.rs` puts Kubernetes nodes into
//! the resource graph. The `berth-kube` crate builds these types from Kubernetes objects.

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

/// Amounts of resources by their Kubernetes names. `cpu` is in millicores, and sizes are in bytes.
pub type PodRequests = BTreeMap<String, u64>;
/// The bridge's hash of a Kubernetes object. A bridge compares it with the hash in the ledger, so that it
/// sends only the objects that have changed.
pub type Fingerprint = u64;
/// The Kubernetes nodes, by their vertex in the graph.
pub(crate) type Hosts = BTreeMap<VertexId, Arc<Host>>;

/// A Kubernetes node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Host {
    /// The value of the node's rack label; `None` if it has no such label.
    pub rack: Option<String>,
    pub labels: Labels,
    /// The taints that keep pods off the node, so not `PreferNoSchedule`. A cordon appears as a taint too.
    pub taints: Vec<Taint>,
    /// The node's allocatable resources.
    pub capacity: PodRequests,
    pub fingerprint: Fingerprint,
}

/// A Kubernetes taint, which keeps the pods that do not tolerate it off a node.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

/// A pod's toleration of taints. A field that is `None` matches anything.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Toleration {
    pub key: Option<String>,
    pub value: Option<String>,
    pub effect: Option<String>,
}

/// The facts about a pod that affect where other pods may go, whichever scheduler placed it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PodInfo {
    pub namespace: String,
    pub namespace_labels: Labels,
    pub labels: Labels,
    pub requests: PodRequests,
    /// The host ports that the pod uses.
    pub ports: Vec<Port>,
    /// The pod's required anti-affinity: the pods that it must not be placed with.
    pub avoid: Vec<Peers>,
    pub is_terminating: bool,
}

/// What a pod requires of its node, beyond the requests, ports and anti-affinity in [`PodInfo`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PodConstraints {
    /// The pod's node selector and required node affinity, as pairs of a selector on labels and a selector on
    /// the node's name. A node must match one pair. `None` allows every node.
    pub nodes: Option<Vec<(Selector, Selector)>>,
    pub tolerations: Vec<Toleration>,
    /// The pod's required affinity: the pods that it must be placed with.
    pub near: Vec<Peers>,
    pub spread: Vec<SpreadRule>,
    /// The bytes of SSD that the pod needs from its node's rack.
    pub ssd: u64,
}

/// A port that a pod opens on its node (a `hostPort`).
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Port {
    pub protocol: String,
    /// The IP address that the port is opened on; `None` for all of the node's addresses.
    pub address: Option<String>,
    pub number: i32,
}

/// One entry of a pod's affinity or anti-affinity (a `PodAffinityTerm`): it selects some other pods, and says
/// what counts as being placed with them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Peers {
    /// The topology key, a node label. Pods are together if their nodes have the same value for it.
    pub topology: String,
    pub pods: Selector,
    /// The namespaces to select pods from. A namespace also counts if it matches `namespace_labels`.
    pub namespaces: Vec<String>,
    pub namespace_labels: Selector,
}

/// A topology spread constraint that is mandatory (`DoNotSchedule`).
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SpreadRule {
    /// The topology key, a node label. The nodes that have one value for it form a domain.
    pub topology: String,
    pub pods: Selector,
    pub max_skew: u32,
    pub min_domains: u32,
    /// Whether to leave out of the counts the nodes that the pod's node affinity rules out.
    pub honours_affinity: bool,
    /// Whether to leave out of the counts the nodes with a taint that the pod does not tolerate.
    pub honours_taints: bool,
}

/// A pod that berth schedules, as part of a [`Gang`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pod {
    pub uid: String,
    pub name: String,
    pub info: Arc<PodInfo>,
    pub constraints: Arc<PodConstraints>,
    /// Two hashes: of `info` alone, and of everything that the pod was submitted with.
    pub fingerprints: [Fingerprint; 2],
}

/// Pods of one namespace that are granted together or not at all, as one job. A pod outside any PodGroup is a
/// gang of one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gang {
    /// The name of the PodGroup, if the pods belong to one.
    pub group: Option<String>,
    pub priority: i32,
    pub created: Timestamp,
    pub may_preempt: bool,
    /// The longest termination grace period among the pods.
    pub grace: Duration,
    pub pods: Vec<Pod>,
}

/// A bound pod that counts as foreign use: berth did not grant it its node, or it has changed since the
/// grant.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ForeignPod {
    pub node: String,
    /// Whether it is a static pod, which its node's kubelet owns.
    pub is_static: bool,
    pub info: Arc<PodInfo>,
    pub fingerprint: Fingerprint,
}

/// A Kubernetes PodDisruptionBudget.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DisruptionBudget {
    pub namespace: String,
    pub pods: Selector,
    /// How many more of the selected pods may be disrupted.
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
    /// The first of a node's taints that the pod does not tolerate, if there is one.
    pub fn untolerated_taint<'a>(&self, host: &'a Host) -> Option<&'a Taint> {
        let tolerates = |Toleration { key, value, effect }: &Toleration, taint: &Taint| {
            [(key, &taint.key), (value, &taint.value), (effect, &taint.effect)]
                .iter()
                .all(|(wanted, actual)| wanted.as_ref().is_none_or(|wanted| wanted == *actual))
        };
        host.taints
            .iter()
            .find(|taint| !self.tolerations.iter().any(|toleration| tolerates(toleration, taint)))
    }

    /// Whether a node meets the pod's node selector and node affinity. `name` gives the node's name, and is
    /// called only if a requirement asks about the name.
    pub fn selects(&self, name: impl Fn() -> String, host: &Host) -> bool {
        let matches = |(labels, names): &(Selector, Selector)| {
            labels.matches(&host.labels)
                && names.0.iter().all(|requirement| requirement.is_met_by(Some(&name())))
        };
        self.nodes.as_ref().is_none_or(|alternatives| alternatives.iter().any(matches))
    }
}

impl Peers {
    /// Whether a pod is among the selected pods, by its namespace and its labels.
    pub(crate) fn include(&self, pod: &PodInfo) -> bool {
        (self.namespaces.contains(&pod.namespace) || self.namespace_labels.matches(&pod.namespace_labels))
            && self.pods.matches(&pod.labels)
    }
}

impl PodInfo {
    /// Whether two pods need the same host port, and so cannot run on one node.
    pub(crate) fn shares_a_port(&self, other: &Self) -> bool {
        let conflict = |ours: &Port, theirs: &Port| {
            (ours.number, &ours.protocol) == (theirs.number, &theirs.protocol)
                && (ours.address.is_none() || theirs.address.is_none() || ours.address == theirs.address)
        };
        self.ports.iter().any(|ours| other.ports.iter().any(|theirs| conflict(ours, theirs)))
    }

    /// Whether a host port or an anti-affinity keeps two pods from running together on a node, however large
    /// the node is.
    pub fn clashes(&self, other: &Self, host: &Host) -> bool {
        let avoids = |one: &Self, other: &Self| {
            one.avoid.iter().any(|peers| host.labels.contains_key(&peers.topology) && peers.include(other))
        };
        self.shares_a_port(other) || avoids(self, other) || avoids(other, self)
    }
}

impl Pod {
    /// Whether the pod has host ports, affinity, anti-affinity or spread constraints. If so, where it may go
    /// depends on other pods, and not only on free resources.
    pub(crate) fn depends_on_other_pods(&self) -> bool {
        let PodInfo { ports, avoid, .. } = &*self.info;
        let PodConstraints { near, spread, .. } = &*self.constraints;
        !(ports.is_empty() && avoid.is_empty() && near.is_empty() && spread.is_empty())
    }
}

impl Gang {
    pub(crate) const MAX_PODS: usize = 10_000;

    /// Whether any of the pods has a rule that depends on other pods.
    pub(crate) fn depends_on_other_pods(&self) -> bool {
        self.pods.iter().any(Pod::depends_on_other_pods)
    }

    /// The namespace and the name of the PodGroup, or else of the first pod, such as `default/trainer`.
    /// `None` if the gang has no pods.
    pub(crate) fn name(&self) -> Option<String> {
        let first = self.pods.first()?;
        Some(format!("{}/{}", first.info.namespace, self.group.as_ref().unwrap_or(&first.name)))
    }
}
