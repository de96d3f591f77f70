//! Reduces Kubernetes objects to what placement depends on.
//!
//! | File | Contents |
//! | --- | --- |
//! | `mod.rs` | Nodes, PodDisruptionBudgets and PodGroups |
//! | `pod.rs` | Pods |
//! | `requests.rs` | The sum of a pod's resource requests |
//! | `selectors.rs` | Label selectors, affinity and topology spread |
//! | `quantity.rs` | Quantities such as `250m` and `1.5Gi` |
//! | `fingerprint.rs` | The hashes that show whether an object has changed |

pub(crate) mod fingerprint;
mod pod;
mod quantity;
mod requests;
mod selectors;

use berth_sched::pods::{DisruptionBudget, Host, Taint};
use berth_sched::time::Timestamp;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{DynamicObject, ObjectMeta};

pub(crate) use self::fingerprint::fingerprint;
pub(crate) use self::pod::{GROUP_SIZE, PendingStatus, Pod, PodRef, SchedulingSpec, Unschedulable, pod};
use self::selectors::SelectorReader;

/// A Kubernetes PodGroup.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Group {
    /// How many pods must start together (`minMember`).
    pub(crate) size: usize,
    pub(crate) created: Timestamp,
}

fn created(metadata: &ObjectMeta) -> Timestamp {
    Timestamp(metadata.creation_timestamp.as_ref().map_or(0, |time| time.0.as_millisecond().max(0) as u64))
}

/// Reduces a Kubernetes node. `rack_label` is the label that names its rack.
pub(crate) fn host(Node { metadata, spec, status }: Node, rack_label: &str) -> Host {
    let spec = spec.unwrap_or_default();
    let status = status.unwrap_or_default();
    let hard = spec.taints.into_iter().flatten().filter(|taint| taint.effect != "PreferNoSchedule");
    let taints = hard.map(|taint| Taint {
        key: taint.key,
        value: taint.value.unwrap_or_default(),
        effect: taint.effect,
    });
    let labels = metadata.labels.unwrap_or_default();
    let mut host = Host {
        rack: labels.get(rack_label).filter(|rack| !rack.is_empty()).cloned(),
        labels,
        taints: taints.collect(),
        capacity: requests::amounts(status.allocatable.as_ref()),
        fingerprint: 0,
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
    Host { fingerprint: fingerprint(&host), ..host }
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

pub(crate) fn group(object: DynamicObject) -> Group {
    let size = object.data["spec"]["minMember"].as_u64().unwrap_or(1).max(1) as usize;
    Group { size, created: created(&object.metadata) }
}
