//! Reduces a Kubernetes pod to what placement depends on, whichever scheduler it names.

use std::sync::Arc;
use std::time::Duration;

use berth_sched::ledger::PodOutcome;
use berth_sched::pods::{Labels, Operator, PodClaims, PodConstraints, PodInfo, PodVolume, Port, Toleration};
use berth_sched::text::units::parse_size;
use berth_sched::time::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::core::v1::{PodSpec, PodStatus};
use kube::api::{DynamicObject, ObjectMeta};
use serde::Deserialize;
use serde_json::Value;

use super::selectors::SelectorReader;
use super::{NamespaceMapping, NativeGroupName, created, quantity, requests, unknown_annotations};
use crate::watch::full_name;

/// The label that names a pod's PodGroup.
const GROUP: &str = "scheduling.x-k8s.io/pod-group";
/// The label that gives the size of a pod's group, if there is no PodGroup object.
pub(crate) const GROUP_SIZE: &str = "fluence.group-size";
/// The annotation that asks for an amount of the rack's SSD.
const SSD: &str = "berth/ssd";
/// The annotation that names the berth queue for the pod's job.
pub(crate) const QUEUE: &str = "berth/queue";
/// The annotation that names the account that pays for it.
pub(crate) const ACCOUNT: &str = "berth/account";
/// The annotation that asks for one rack, switch or label value for all of a group's nodes.
pub(crate) const SAME: &str = "berth/same";

/// What identifies a pod in a request to Kubernetes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PodRef {
    pub(crate) uid: String,
    pub(crate) namespace: String,
    pub(crate) name: String,
}

/// A pod as the bridge sees it.
#[derive(Clone, Debug)]
pub(crate) struct Pod {
    pub(crate) id: PodRef,
    /// The pod's `resourceVersion`.
    pub(crate) version: String,
    /// The node that the pod is bound to.
    pub(crate) node: Option<String>,
    /// How the pod ended; `None` if it has not ended.
    pub(crate) outcome: Option<PodOutcome>,
    /// Whether it is a static pod, which its node's kubelet owns.
    pub(crate) is_static: bool,
    pub(crate) info: Arc<PodInfo>,
    /// What the pod's status says now about why it is waiting.
    pub(crate) pending_status: PendingStatus,
    /// What berth needs in order to schedule the pod; `None` if the pod names another scheduler.
    pub(crate) scheduling: Option<SchedulingSpec>,
    pub(crate) volumes: Vec<PodVolume>,
    pub(crate) declared: Arc<Declared>,
}

/// What a pod says by itself. `Cluster::resolve` combines it with the objects that it names, which gives
/// [`Pod::scheduling`] and [`Pod::volumes`].
#[derive(Debug)]
pub(crate) struct Declared {
    pub(crate) scheduling: Option<SchedulingSpec>,
    pub(crate) priority: i32,
    pub(crate) volume_claims: Vec<ClaimName>,
    pub(crate) resource_claims: Vec<ClaimName>,
    /// The error is the name of a field that berth does not implement.
    pub(crate) native_group: Option<Result<NativeGroupName, String>>,
}

/// A pod's reference to a claim.
#[derive(Debug)]
pub(crate) struct ClaimName {
    /// The name by which the pod's spec knows the volume or the claim.
    pub(crate) in_pod: String,
    /// The claim's full name. `None` until Kubernetes has made the claim from its template.
    pub(crate) key: Option<String>,
    /// The name of the ResourceClaimTemplate, if the claim comes from one.
    pub(crate) template: Option<String>,
    /// Whether the claim comes from a template, so that it must belong to the pod.
    pub(crate) is_generated: bool,
}

impl Declared {
    pub(crate) fn has_claims(&self) -> bool {
        !(self.volume_claims.is_empty() && self.resource_claims.is_empty())
    }
}

/// The part of a pod's status that says why the pod is waiting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PendingStatus {
    /// The message of the `PodScheduled` condition; empty if that condition is not `False`.
    pub(crate) message: String,
    /// The pod's `nominatedNodeName`: the node that is being freed for it.
    pub(crate) nominated: Option<String>,
}

/// The facts about a pod that only its own scheduler needs.
#[derive(Clone, Debug)]
pub(crate) struct SchedulingSpec {
    /// The name of the pod's PodGroup.
    pub(crate) group: Option<String>,
    /// The size that the pod's label gives its group. A PodGroup object takes precedence.
    pub(crate) group_size: Option<usize>,
    pub(crate) queue: Option<String>,
    pub(crate) priority: i32,
    pub(crate) may_preempt: bool,
    /// The pod's termination grace period.
    pub(crate) grace: Duration,
    pub(crate) created: Timestamp,
    pub(crate) constraints: Arc<PodConstraints>,
    /// Why the pod cannot be scheduled as it is; `None` if it can.
    pub(crate) unschedulable: Option<Unschedulable>,
    pub(crate) claims: Arc<PodClaims>,
    pub(crate) same: Option<String>,
    pub(crate) account: Option<String>,
    /// The pod's `activeDeadlineSeconds`. It counts only in a mapped namespace.
    pub(crate) deadline: Option<Duration>,
    pub(crate) mapping: Option<Arc<NamespaceMapping>>,
}

/// Why a pod cannot be submitted, whatever room there is.
#[derive(Clone, Debug)]
pub(crate) enum Unschedulable {
    /// The pod has scheduling gates. The API server itself reports that in the pod's status.
    Gated,
    /// The pod has an invalid setting, or needs something that berth does not implement. The text is for its
    /// status.
    Invalid(String),
}

impl Pod {
    /// Whether the pod is alive and has no node yet.
    pub(crate) fn is_waiting(&self) -> bool {
        self.node.is_none() && self.is_alive()
    }

    /// Whether the pod has neither ended nor begun to terminate.
    pub(crate) fn is_alive(&self) -> bool {
        self.outcome.is_none() && !self.info.is_terminating
    }

    /// The node whose resources the pod is using; `None` if it is unbound or has ended.
    pub(crate) fn occupied_node(&self) -> Option<&String> {
        if self.outcome.is_none() { self.node.as_ref() } else { None }
    }
}

/// Reduces a Kubernetes pod. `scheduler` is the name that this bridge schedules for.
///
/// The pod comes as plain JSON, because some fields that matter exist only in some Kubernetes releases.
pub(crate) fn pod(DynamicObject { metadata, data, .. }: DynamicObject, scheduler: &str) -> Pod {
    let spec: PodSpec = typed(&data["spec"]);
    let status: PodStatus = typed(&data["status"]);
    let of_whole =
        [&data["status"]["resources"]["requests"], &data["status"]["allocatedResources"]].map(typed);
    let mut reader = SelectorReader::default();
    let namespace = metadata.namespace.clone().unwrap_or_default();
    let labels = metadata.labels.clone().unwrap_or_default();
    let anti_affinity = spec.affinity.as_ref().and_then(|affinity| affinity.pod_anti_affinity.as_ref());
    let anti_affinity = anti_affinity
        .and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
    let info = PodInfo {
        avoid: reader.peers(anti_affinity, &namespace),
        namespace: namespace.clone(),
        namespace_labels: Labels::new(),
        labels,
        requests: requests::of_pod(&spec, &status, of_whole),
        counts_bytes: false,
        ports: ports(&spec),
        is_terminating: metadata.deletion_timestamp.is_some(),
    };
    let outcome = match status.phase.as_deref() {
        Some("Succeeded") => Some(PodOutcome::Succeeded),
        Some("Failed") => Some(if info.is_terminating { PodOutcome::Deleted } else { PodOutcome::Failed }),
        _ => None,
    };
    let is_ours = spec.scheduler_name.as_deref() == Some(scheduler);
    let declared = Declared {
        scheduling: is_ours.then(|| scheduling_spec(&metadata, &spec, &info, reader)),
        priority: spec.priority.unwrap_or(0),
        volume_claims: volume_claims(&metadata, &spec),
        resource_claims: resource_claims(&namespace, &spec, &status),
        native_group: NativeGroupName::of(&data["spec"]),
    };
    Pod {
        scheduling: None,
        volumes: Vec::new(),
        declared: Arc::new(declared),
        is_static: metadata.owner_references.iter().flatten().any(|owner| owner.kind == "Node"),
        id: PodRef {
            uid: metadata.uid.unwrap_or_default(),
            namespace,
            name: metadata.name.unwrap_or_default(),
        },
        version: metadata.resource_version.unwrap_or_default(),
        node: spec.node_name.filter(|name| !name.is_empty()),
        outcome,
        info: Arc::new(info),
        pending_status: pending_status(status),
    }
}

/// Reads a part of a pod. The API server has checked its types, and a part that is missing has its default.
fn typed<T: for<'de> Deserialize<'de> + Default>(part: &Value) -> T {
    let parsed = Option::deserialize(part).inspect_err(|error| tracing::warn!(%error, "cannot read a pod"));
    parsed.ok().flatten().unwrap_or_default()
}

fn volume_claims(metadata: &ObjectMeta, spec: &PodSpec) -> Vec<ClaimName> {
    let claim = |volume: &core::Volume| {
        let generated = volume
            .ephemeral
            .as_ref()
            .map(|_| format!("{}-{}", metadata.name.as_deref().unwrap_or_default(), volume.name));
        let is_generated = generated.is_some();
        let name = generated.or_else(|| Some(volume.persistent_volume_claim.as_ref()?.claim_name.clone()))?;
        Some(ClaimName {
            in_pod: volume.name.clone(),
            template: None,
            key: Some(full_name(metadata.namespace.as_deref(), &name)),
            is_generated,
        })
    };
    spec.volumes.iter().flatten().filter_map(claim).collect()
}

fn resource_claims(namespace: &str, spec: &PodSpec, status: &PodStatus) -> Vec<ClaimName> {
    let claim = |claim: &core::PodResourceClaim| {
        let generated =
            status.resource_claim_statuses.iter().flatten().find(|generated| generated.name == claim.name);
        let name = match (&claim.resource_claim_name, generated) {
            (Some(name), _) => Some(name),
            // An entry without a name says that no claim is needed.
            (None, Some(generated)) => Some(generated.resource_claim_name.as_ref()?),
            (None, None) => None,
        };
        let key = name.map(|name| full_name(Some(namespace), name));
        Some(ClaimName {
            in_pod: claim.name.clone(),
            template: claim.resource_claim_template_name.clone(),
            key,
            is_generated: claim.resource_claim_name.is_none(),
        })
    };
    spec.resource_claims.iter().flatten().filter_map(claim).collect()
}

fn pending_status(status: PodStatus) -> PendingStatus {
    let mut conditions = status.conditions.into_iter().flatten();
    let unscheduled =
        conditions.find(|condition| condition.type_ == "PodScheduled" && condition.status == "False");
    PendingStatus {
        message: unscheduled.and_then(|condition| condition.message).unwrap_or_default(),
        nominated: status.nominated_node_name.filter(|name| !name.is_empty()),
    }
}

/// The host ports of a pod's containers and sidecars.
fn ports(spec: &PodSpec) -> Vec<Port> {
    let sidecars = spec.init_containers.iter().flatten().filter(|container| requests::is_sidecar(container));
    let all = spec.containers.iter().chain(sidecars).flat_map(|container| container.ports.iter().flatten());
    let host_port = |port: &core::ContainerPort| {
        Some(Port {
            number: port.host_port.filter(|&number| number > 0)?,
            protocol: port.protocol.clone().unwrap_or_else(|| "TCP".into()),
            address: port.host_ip.clone().filter(|address| !["", "0.0.0.0"].contains(&&**address)),
        })
    };
    all.filter_map(host_port).collect()
}

/// Reads what is needed to schedule a pod. `reader` has already read the pod's anti-affinity, and noted
/// anything unsupported in it.
fn scheduling_spec(
    metadata: &ObjectMeta,
    spec: &PodSpec,
    info: &PodInfo,
    mut reader: SelectorReader,
) -> SchedulingSpec {
    let annotation = |key| metadata.annotations.as_ref()?.get(key);
    let ssd = annotation(SSD).map_or(Ok(0), |text| {
        let size = quantity::parse(text.trim(), 0).or_else(|| parse_size(text).ok());
        size.ok_or_else(|| format!("the annotation {SSD} must be a size such as 100Gi"))
    });
    let group_size = info.labels.get(GROUP_SIZE).map(|text| {
        let size = text.parse().ok().filter(|&size| size > 0);
        size.ok_or_else(|| format!("the label {GROUP_SIZE} must be a number from 1"))
    });
    let near = spec.affinity.as_ref().and_then(|affinity| affinity.pod_affinity.as_ref());
    let near =
        near.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
    let constraints = PodConstraints {
        nodes: reader.nodes(spec),
        tolerations: spec.tolerations.iter().flatten().filter_map(toleration).collect(),
        near: reader.peers(near, &info.namespace),
        spread: reader.spread(spec, &info.labels, false),
        preferences: reader.preferences(spec, &info.namespace, &info.labels),
        ssd: ssd.clone().unwrap_or(0),
    };
    let unknown =
        metadata.annotations.iter().flat_map(|all| unknown_annotations(all, &[SSD, QUEUE, ACCOUNT, SAME]));
    let unknown = unknown.map(|key| format!("the annotation {key}"));
    let lacking = Vec::from_iter(reader.unsupported.into_iter().chain(inline_disks(spec)).chain(unknown));
    let problem = if lacking.is_empty() {
        ssd.err().or(group_size.clone().and_then(Result::err))
    } else {
        Some(format!("berth does not implement {}", lacking.join(", or ")))
    };
    let given = |key| annotation(key).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
    let is_gated = spec.scheduling_gates.as_ref().is_some_and(|gates| !gates.is_empty());
    SchedulingSpec {
        group: info.labels.get(GROUP).filter(|name| !name.is_empty()).cloned(),
        group_size: group_size.and_then(Result::ok),
        queue: given(QUEUE),
        account: given(ACCOUNT),
        same: given(SAME),
        deadline: spec
            .active_deadline_seconds
            .map(|seconds| Duration::from_secs(seconds.clamp(1, i32::MAX.into()) as u64)),
        claims: Arc::default(),
        mapping: None,
        priority: spec.priority.unwrap_or(0),
        may_preempt: spec.preemption_policy.as_deref() != Some("Never"),
        grace: Duration::from_secs(
            spec.termination_grace_period_seconds.unwrap_or(30).clamp(0, i32::MAX.into()) as u64,
        ),
        created: created(metadata),
        constraints: Arc::new(constraints),
        unschedulable: if is_gated {
            Some(Unschedulable::Gated)
        } else {
            problem.map(Unschedulable::Invalid)
        },
    }
}

/// Reads a toleration. One with an unknown operator gives `None`, and so tolerates nothing.
fn toleration(toleration: &core::Toleration) -> Option<Toleration> {
    let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
    let text = toleration.value.clone().unwrap_or_default();
    let (value, comparison) = match toleration.operator.as_deref().unwrap_or_default() {
        "Exists" => (None, None),
        "" | "Equal" => (Some(text), None),
        "Lt" => (None, Some(Operator::Below(text.parse().ok()?))),
        "Gt" => (None, Some(Operator::Above(text.parse().ok()?))),
        _ => return None,
    };
    Some(Toleration { key: given(&toleration.key), value, effect: given(&toleration.effect), comparison })
}

/// Describes the disks that the pod names without a claim. berth does not implement those.
fn inline_disks(spec: &PodSpec) -> impl Iterator<Item = String> {
    spec.volumes.iter().flatten().filter_map(|volume| {
        let kinds = [
            ("awsElasticBlockStore", volume.aws_elastic_block_store.is_some()),
            ("azureDisk", volume.azure_disk.is_some()),
            ("cinder", volume.cinder.is_some()),
            ("gcePersistentDisk", volume.gce_persistent_disk.is_some()),
            ("iscsi", volume.iscsi.is_some()),
            ("portworxVolume", volume.portworx_volume.is_some()),
            ("rbd", volume.rbd.is_some()),
            ("vsphereVolume", volume.vsphere_volume.is_some()),
        ];
        let (kind, _) = kinds.into_iter().find(|(_, is_set)| *is_set)?;
        Some(format!("{kind} volumes (`{}`)", volume.name))
    })
}
