//! Kubernetes nodes and pods, reduced to what placement depends on. The Raft log stores these types.
//!
//! The `berth-kube` crate builds these types from Kubernetes objects.
//!
//! | File | Contents |
//! | --- | --- |
//! | `mod.rs` | Nodes, pods and gangs |
//! | `selector.rs` | Selectors of labels and of nodes |
//! | `claims.rs`, `slices.rs` | Claims, and the devices and volumes that satisfy them |
//! | `nodes.rs` | Putting Kubernetes nodes into the resource graph |

mod claims;
mod nodes;
mod selector;
mod slices;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::claims::{
    AttachLimit, Claim, ClaimGrant, ClaimNeeds, Device, DeviceRequest, DeviceState, MatchAttribute, NodeRule,
    PodClaims, PodVolume, Provisioning, Slice,
};
pub(crate) use self::nodes::NodeEdits;
pub use self::nodes::{PROPERTY as KUBERNETES_PROPERTY, has_partial_size};
pub use self::selector::{Labels, NodeSelector, Operator, Requirement, Selector};
pub(crate) use self::slices::Slices;
use crate::graph::VertexId;

use crate::time::Timestamp;
use crate::version::Since;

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
    /// The `PreferNoSchedule` taints.
    #[serde(with = "Since::<2>")]
    pub soft_taints: Vec<Taint>,
    /// The limits on attached volumes, by CSI driver.
    #[serde(with = "Since::<2>")]
    pub attach_limits: BTreeMap<String, AttachLimit>,
    /// Whether the node's pools are rounded up to whole MiB, and not down. The search then checks the exact
    /// bytes.
    #[serde(with = "Since::<2>")]
    pub counts_bytes: bool,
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
    /// For the operators `Lt` and `Gt`, the test of the taint's value.
    #[serde(with = "Since::<2>")]
    pub comparison: Option<Operator>,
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
    /// Whether the pod's sizes are booked rounded down to whole MiB, and not up. The search then checks the
    /// exact bytes.
    #[serde(with = "Since::<2>")]
    pub counts_bytes: bool,
}

/// What a pod requires of its node, beyond the requests, ports and anti-affinity in [`PodInfo`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PodConstraints {
    /// The pod's node selector and required node affinity. `None` allows every node.
    pub nodes: Option<NodeSelector>,
    pub tolerations: Vec<Toleration>,
    /// The pod's required affinity: the pods that it must be placed with.
    pub near: Vec<Peers>,
    pub spread: Vec<SpreadRule>,
    /// The bytes of SSD that the pod needs from its node's rack.
    pub ssd: u64,
    #[serde(with = "Since::<2>")]
    pub preferences: Preferences,
}

/// What a pod would like of its node, but can do without.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Preferences {
    /// The preferred node affinity, with its weights.
    pub nodes: Vec<(i32, NodeSelector)>,
    /// The preferred pod affinity with its weights, and the preferred anti-affinity with negative weights.
    pub peers: Vec<(i32, Peers)>,
    /// The topology spread constraints that are `ScheduleAnyway`.
    pub spread: Vec<SpreadRule>,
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

/// A topology spread constraint.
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
    #[serde(with = "Since::<2>")]
    pub claims: Arc<PodClaims>,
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
    /// What all the pods' nodes must have in common: `rack`, `switch`, or the value of the label with this
    /// name.
    #[serde(with = "Since::<2>")]
    pub same: Option<String>,
    /// Set if an admin has mapped the namespace to queues, accounts or a user.
    #[serde(with = "Since::<2>")]
    pub mapping: Option<Mapping>,
}

/// How a gang from a mapped namespace is submitted. Such a gang has a time limit, as any other job would.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mapping {
    /// The uid of the gang's owner. `None` for the bridge's own user.
    pub user: Option<u32>,
    pub account: Option<String>,
    /// The pods' `activeDeadlineSeconds`. With `None`, the job gets its queue's default time limit.
    pub deadline: Option<Duration>,
}

/// A pod for which another scheduler is freeing a node. It keeps its room from pods of no higher priority.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NominatedPod {
    pub priority: i32,
    pub pod: ForeignPod,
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
    #[serde(with = "Since::<2>")]
    pub volumes: Vec<PodVolume>,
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

impl Toleration {
    fn tolerates(&self, taint: &Taint) -> bool {
        let Self { key, value, effect, comparison } = self;
        let fields = [(key, &taint.key), (value, &taint.value), (effect, &taint.effect)];
        // Kubernetes compares only plain decimal numbers, so not `007` or `+7`.
        let number = taint.value.parse::<i64>().ok().filter(|number| number.to_string() == taint.value);
        let is_in_range = match comparison {
            None => true,
            Some(Operator::Above(bound)) => number.is_some_and(|number| number > *bound),
            Some(Operator::Below(bound)) => number.is_some_and(|number| number < *bound),
            Some(_) => false,
        };
        is_in_range
            && fields.iter().all(|(wanted, actual)| wanted.as_ref().is_none_or(|wanted| wanted == *actual))
    }
}

impl PodConstraints {
    pub(crate) fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerations.iter().any(|toleration| toleration.tolerates(taint))
    }

    /// The first of a node's taints that the pod does not tolerate, if there is one.
    pub fn untolerated_taint<'a>(&self, host: &'a Host) -> Option<&'a Taint> {
        host.taints.iter().find(|taint| !self.tolerates(taint))
    }

    /// Whether a node meets the pod's node selector and node affinity. `name` gives the node's name, and is
    /// called only if a requirement asks about the name.
    pub fn selects(&self, name: impl Fn() -> String, host: &Host) -> bool {
        self.nodes.as_ref().is_none_or(|nodes| nodes.matches(name, host))
    }
}

impl SpreadRule {
    /// Whether the constraint of `pod` counts another pod. As in kube-scheduler, an empty selector counts
    /// none.
    pub(crate) fn counts(&self, pod: &PodInfo, other: &PodInfo) -> bool {
        other.namespace == pod.namespace
            && !other.is_terminating
            && !self.pods.0.is_empty()
            && self.pods.matches(&other.labels)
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

    /// Whether any of the pods has a volume that limits which other pods can run.
    pub(crate) fn has_volumes(&self) -> bool {
        self.pods.iter().any(|pod| !pod.claims.volumes.is_empty())
    }

    /// The namespace and the name of the PodGroup, or else of the first pod, such as `default/trainer`.
    /// `None` if the gang has no pods.
    pub(crate) fn name(&self) -> Option<String> {
        let first = self.pods.first()?;
        Some(format!("{}/{}", first.info.namespace, self.group.as_ref().unwrap_or(&first.name)))
    }
}
