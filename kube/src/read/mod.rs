//! Reduces Kubernetes objects to what placement depends on.
//!
//! | File | Contents |
//! | --- | --- |
//! | `mod.rs` | Nodes, namespaces and PodDisruptionBudgets |
//! | `pod.rs` | Pods |
//! | `groups.rs` | PodGroups and Workloads |
//! | `volumes.rs` | Volumes, their claims and their classes |
//! | `devices.rs` | Devices, their claims and their classes |
//! | `requests.rs` | The sum of a pod's resource requests |
//! | `selectors.rs` | Label selectors, affinity and topology spread |
//! | `quantity.rs` | Quantities such as `250m` and `1.5Gi` |
//! | `fingerprint.rs` | The hashes that show whether an object has changed |

mod devices;
pub(crate) mod fingerprint;
mod groups;
mod pod;
pub(crate) mod quantity;
mod requests;
mod selectors;
mod volumes;

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_sched::job::Uid;
use berth_sched::pods::{DisruptionBudget, Host, Labels, Taint, has_partial_size};
use berth_sched::time::Timestamp;
use berth_sched::version::Version;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::ObjectMeta;
use serde_json::Value;

pub(crate) use self::devices::{
    Attribute, DeviceClass, DraDevice, ResourceClaim, ResourceSlice, device_class, resource_claim,
    resource_slice,
};
pub(crate) use self::fingerprint::fingerprint;
pub(crate) use self::groups::{Group, NativeGroup, NativeGroupName, group, native_group, workload};
pub(crate) use self::pod::{
    ACCOUNT, ClaimName, GROUP_SIZE, PendingStatus, Pod, PodRef, QUEUE, SAME, SchedulingSpec, Unschedulable,
    pod,
};
use self::selectors::SelectorReader;
pub(crate) use self::volumes::{
    Attachment, SELECTED_NODE, StorageCapacity, StorageClass, Volume, VolumeClaim, VolumeKind, attach_limits,
    attachment, publishes_capacity, storage_capacity, storage_class, volume, volume_claim,
};

/// The annotations by which an admin maps a namespace.
pub(crate) const QUEUES: &str = "berth/queues";
pub(crate) const ACCOUNTS: &str = "berth/accounts";
const USER: &str = "berth/user";
/// How the name of each of berth's annotations begins.
const OWN_PREFIX: &str = "berth/";

/// What the bridge needs of the metadata of a claim or a volume.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Metadata {
    pub(crate) uid: String,
    /// The `resourceVersion`.
    pub(crate) version: String,
    /// The UID of the object that controls this one.
    pub(crate) controller: Option<String>,
    pub(crate) is_terminating: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Namespace {
    pub(crate) labels: Labels,
    /// `None` if no admin has mapped the namespace. The error says what is wrong with its annotations.
    pub(crate) mapping: Option<Result<Arc<NamespaceMapping>, String>>,
}

/// What the pods of a namespace may use. The first of each list is for the pods that name none.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct NamespaceMapping {
    pub(crate) queues: Vec<String>,
    pub(crate) accounts: Vec<String>,
    pub(crate) user: Option<Uid>,
}

impl Metadata {
    fn of(metadata: &ObjectMeta) -> Self {
        let controller =
            metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
        Self {
            uid: metadata.uid.clone().unwrap_or_default(),
            version: metadata.resource_version.clone().unwrap_or_default(),
            controller: controller.map(|owner| owner.uid.clone()),
            is_terminating: metadata.deletion_timestamp.is_some(),
        }
    }
}

/// The items of a JSON array, or none for any other value.
fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// A JSON string, or an empty one for any other value.
fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

/// The name of a field of a JSON object that is set, and is not among the known ones.
fn unknown_field(object: &Value, known: &[&str]) -> Option<String> {
    let is_set =
        |value: &Value| !(value.is_null() || *value == false || value.as_array().is_some_and(Vec::is_empty));
    let (name, _) =
        object.as_object()?.iter().find(|(name, value)| !known.contains(&name.as_str()) && is_set(value))?;
    Some(name.clone())
}

fn created(metadata: &ObjectMeta) -> Timestamp {
    Timestamp(metadata.creation_timestamp.as_ref().map_or(0, |time| time.0.as_millisecond().max(0) as u64))
}

/// Reduces a Kubernetes node. `rack_label` is the label that names its rack.
pub(crate) fn host(Node { metadata, spec, status }: Node, rack_label: &str) -> Host {
    let spec = spec.unwrap_or_default();
    let status = status.unwrap_or_default();
    let taints = spec.taints.into_iter().flatten();
    let taints = taints.map(|taint| Taint {
        key: taint.key,
        value: taint.value.unwrap_or_default(),
        effect: taint.effect,
    });
    let (soft_taints, taints) = taints.partition(|taint| taint.effect == "PreferNoSchedule");
    let capacity = requests::amounts(status.allocatable.as_ref());
    let labels = metadata.labels.unwrap_or_default();
    let mut host = Host {
        rack: labels.get(rack_label).filter(|rack| !rack.is_empty()).cloned(),
        labels,
        counts_bytes: has_partial_size(&capacity),
        taints,
        soft_taints,
        capacity,
        ..Host::default()
    };
    // The node controller adds taints for these conditions too, but only after a delay.
    let ready = status
        .conditions
        .iter()
        .flatten()
        .find(|condition| condition.type_ == "Ready")
        .map(|condition| &*condition.status);
    let implied = [
        (Taint::CORDON, spec.unschedulable == Some(true)),
        (Taint::NOT_READY, ready == Some("False")),
        (Taint::UNREACHABLE, ready == Some("Unknown")),
    ];
    for (key, applies) in implied {
        let taint = Taint { key: key.into(), value: String::new(), effect: "NoSchedule".into() };
        if applies && !host.taints.contains(&taint) {
            host.taints.push(taint);
        }
    }
    host
}

/// A node as a cluster of this format version can store it, with its fingerprint.
pub(crate) fn host_for_ledger(host: &Host, version: Version) -> Host {
    let Host { rack, labels, taints, capacity, .. } = host.clone();
    let host = if version >= Version(2) {
        host.clone()
    } else {
        Host { rack, labels, taints, capacity, ..Host::default() }
    };
    Host { fingerprint: fingerprint(&host), ..host }
}

/// The annotations that look like berth's, but are not among the `known` ones.
fn unknown_annotations<'a>(
    annotations: &'a BTreeMap<String, String>,
    known: &'static [&str],
) -> impl Iterator<Item = &'a String> {
    annotations.keys().filter(|key| key.starts_with(OWN_PREFIX) && !known.contains(&key.as_str()))
}

pub(crate) fn namespace(metadata: ObjectMeta) -> Namespace {
    let annotations = metadata.annotations.unwrap_or_default();
    let list = |key: &str| {
        let names = annotations.get(key).into_iter().flat_map(|list| list.split([',', ' ', '\n']));
        names.filter(|name| !name.is_empty()).map(str::to_owned).collect()
    };
    let user = annotations.get(USER).map(|uid| uid.trim().parse().map(Uid)).transpose();
    let unknown = unknown_annotations(&annotations, &[QUEUES, ACCOUNTS, USER]).next();
    let mapping = match (unknown, user) {
        (Some(key), _) => Err(format!(
            "its namespace has the annotation {key}, which is not {QUEUES}, {ACCOUNTS} or {USER}"
        )),
        (None, Err(_)) => Err(format!("the annotation {USER} of its namespace must be a uid, such as 1000")),
        (None, Ok(user)) => {
            Ok(Arc::new(NamespaceMapping { queues: list(QUEUES), accounts: list(ACCOUNTS), user }))
        }
    };
    let is_mapped = annotations.keys().any(|key| key.starts_with(OWN_PREFIX));
    Namespace { labels: metadata.labels.unwrap_or_default(), mapping: is_mapped.then_some(mapping) }
}

pub(crate) fn budget(
    PodDisruptionBudget { metadata, spec, status }: PodDisruptionBudget,
) -> DisruptionBudget {
    let budget = DisruptionBudget {
        namespace: metadata.namespace.unwrap_or_default(),
        pods: SelectorReader::default().labels(spec.and_then(|spec| spec.selector).as_ref()),
        allowed: status.map_or(0, |status| status.disruptions_allowed.max(0) as u32),
        fingerprint: 0,
    };
    DisruptionBudget { fingerprint: fingerprint(&budget), ..budget }
}
