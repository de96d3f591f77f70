//! A pod, whoever schedules it.

use std::sync::Arc;
use std::time::Duration;

use berth_sched::ledger::PodOutcome;
use berth_sched::pods::{Labels, PodConstraints, PodInfo, Port, Toleration};
use berth_sched::text::units::parse_size;
use berth_sched::time::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::core::v1::{PodSpec, PodStatus};
use kube::api::ObjectMeta;

use super::selectors::Doubts;
use super::{created, quantity, requests};

const GROUP: &str = "scheduling.x-k8s.io/pod-group";
pub(crate) const GROUP_SIZE: &str = "fluence.group-size";
const SSD: &str = "berth/ssd";
const QUEUE: &str = "berth/queue";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PodRef {
    pub(crate) uid: String,
    pub(crate) namespace: String,
    pub(crate) name: String,
}

#[derive(Clone, Debug)]
pub(crate) struct Pod {
    pub(crate) id: PodRef,
    pub(crate) version: String,
    pub(crate) node: Option<String>,
    /// Once it has ended.
    pub(crate) fate: Option<PodOutcome>,
    pub(crate) is_static: bool,
    pub(crate) info: Arc<PodInfo>,
    /// What its status says of why it waits.
    pub(crate) notice: Notice,
    /// If it names this scheduler.
    pub(crate) own: Option<SchedulingSpec>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Notice {
    pub(crate) message: String,
    pub(crate) nominated: Option<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct SchedulingSpec {
    pub(crate) group: Option<String>,
    pub(crate) group_size: Option<usize>,
    pub(crate) queue: Option<String>,
    pub(crate) priority: i32,
    pub(crate) may_preempt: bool,
    pub(crate) grace: Duration,
    pub(crate) created: Timestamp,
    pub(crate) constraints: Arc<PodConstraints>,
    pub(crate) hindrance: Option<Unschedulable>,
}

#[derive(Clone, Debug)]
pub(crate) enum Unschedulable {
    /// The API server says so itself.
    Gated,
    Flaw(String),
}

impl Pod {
    /// Whether it wants a node.
    pub(crate) fn is_waiting(&self) -> bool {
        self.node.is_none() && self.is_alive()
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.fate.is_none() && !self.info.is_terminating
    }

    /// The node on which it takes room.
    pub(crate) fn home(&self) -> Option<&String> {
        self.node.as_ref().filter(|_| self.fate.is_none())
    }
}

pub(crate) fn pod(core::Pod { metadata, spec, status }: core::Pod, scheduler: &str) -> Pod {
    let spec = spec.unwrap_or_default();
    let status = status.unwrap_or_default();
    let mut doubts = Doubts::default();
    let namespace = metadata.namespace.clone().unwrap_or_default();
    let labels = metadata.labels.clone().unwrap_or_default();
    let apart = spec.affinity.as_ref().and_then(|own| own.pod_anti_affinity.as_ref());
    let apart = apart.and_then(|own| own.required_during_scheduling_ignored_during_execution.as_ref());
    let traits = PodInfo {
        avoid: doubts.peers(apart, &namespace),
        namespace: namespace.clone(),
        namespace_labels: Labels::new(),
        labels,
        requests: requests::of_pod(&spec, &status),
        ports: ports(&spec),
        is_terminating: metadata.deletion_timestamp.is_some(),
    };
    let outcome = match status.phase.as_deref() {
        Some("Succeeded") => Some(PodOutcome::Succeeded),
        Some("Failed") => Some(if traits.is_terminating { PodOutcome::Deleted } else { PodOutcome::Failed }),
        _ => None,
    };
    Pod {
        own: (spec.scheduler_name.as_deref() == Some(scheduler))
            .then(|| own(&metadata, &spec, &traits, doubts)),
        is_static: metadata.owner_references.iter().flatten().any(|owner| owner.kind == "Node"),
        id: PodRef {
            uid: metadata.uid.unwrap_or_default(),
            namespace,
            name: metadata.name.unwrap_or_default(),
        },
        version: metadata.resource_version.unwrap_or_default(),
        node: spec.node_name.filter(|name| !name.is_empty()),
        fate: outcome,
        info: Arc::new(traits),
        notice: notice(status),
    }
}

fn notice(status: PodStatus) -> Notice {
    let mut conditions = status.conditions.into_iter().flatten();
    let unscheduled = conditions.find(|own| own.type_ == "PodScheduled" && own.status == "False");
    Notice {
        message: unscheduled.and_then(|own| own.message).unwrap_or_default(),
        nominated: status.nominated_node_name.filter(|name| !name.is_empty()),
    }
}

fn ports(spec: &PodSpec) -> Vec<Port> {
    let sidecars = spec.init_containers.iter().flatten().filter(|own| requests::is_sidecar(own));
    let all = spec.containers.iter().chain(sidecars).flat_map(|own| own.ports.iter().flatten());
    let port = |own: &core::ContainerPort| {
        Some(Port {
            number: own.host_port.filter(|&number| number > 0)?,
            protocol: own.protocol.clone().unwrap_or_else(|| "TCP".into()),
            address: own.host_ip.clone().filter(|address| !["", "0.0.0.0"].contains(&&**address)),
        })
    };
    all.filter_map(port).collect()
}

fn own(metadata: &ObjectMeta, spec: &PodSpec, traits: &PodInfo, mut doubts: Doubts) -> SchedulingSpec {
    let annotation = |key| metadata.annotations.as_ref()?.get(key);
    let ssd = annotation(SSD).map_or(Ok(0), |text| {
        let size = quantity::parse(text.trim(), 0).or_else(|| parse_size(text).ok());
        size.ok_or_else(|| format!("the annotation {SSD} must be a size such as 100Gi"))
    });
    let group_size = traits.labels.get(GROUP_SIZE).map(|text| {
        let size = text.parse().ok().filter(|&size| size > 0);
        size.ok_or_else(|| format!("the label {GROUP_SIZE} must be a number from 1"))
    });
    let near = spec.affinity.as_ref().and_then(|own| own.pod_affinity.as_ref());
    let near = near.and_then(|own| own.required_during_scheduling_ignored_during_execution.as_ref());
    let demands = PodConstraints {
        nodes: doubts.nodes(spec),
        tolerations: spec.tolerations.iter().flatten().filter_map(toleration).collect(),
        near: doubts.peers(near, &traits.namespace),
        spread: doubts.spread(spec, &traits.labels),
        ssd: ssd.clone().unwrap_or(0),
    };
    let lacking = Vec::from_iter(doubts.0.into_iter().chain(claims(spec)));
    let flaw = (!lacking.is_empty()).then(|| format!("berth does not implement {}", lacking.join(", or ")));
    let flaw = flaw.or(ssd.err()).or(group_size.clone().and_then(Result::err));
    let is_gated = spec.scheduling_gates.as_ref().is_some_and(|gates| !gates.is_empty());
    SchedulingSpec {
        group: traits.labels.get(GROUP).filter(|name| !name.is_empty()).cloned(),
        group_size: group_size.and_then(Result::ok),
        queue: annotation(QUEUE).cloned(),
        priority: spec.priority.unwrap_or(0),
        may_preempt: spec.preemption_policy.as_deref() != Some("Never"),
        grace: Duration::from_secs(
            spec.termination_grace_period_seconds.unwrap_or(30).clamp(0, i32::MAX.into()) as u64,
        ),
        created: created(metadata),
        constraints: Arc::new(demands),
        hindrance: if is_gated { Some(Unschedulable::Gated) } else { flaw.map(Unschedulable::Flaw) },
    }
}

/// One with an unknown operator tolerates nothing.
fn toleration(own: &core::Toleration) -> Option<Toleration> {
    let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
    let value = match own.operator.as_deref().unwrap_or_default() {
        "Exists" => None,
        "" | "Equal" => Some(own.value.clone().unwrap_or_default()),
        _ => return None,
    };
    Some(Toleration { key: given(&own.key), value, effect: given(&own.effect) })
}

/// Devices and disks that only some nodes can have.
fn claims(spec: &PodSpec) -> impl Iterator<Item = String> {
    let volumes = spec.volumes.iter().flatten().filter_map(|own| {
        let kinds = [
            ("persistentVolumeClaim", own.persistent_volume_claim.is_some()),
            ("ephemeral", own.ephemeral.is_some()),
            ("awsElasticBlockStore", own.aws_elastic_block_store.is_some()),
            ("azureDisk", own.azure_disk.is_some()),
            ("cinder", own.cinder.is_some()),
            ("gcePersistentDisk", own.gce_persistent_disk.is_some()),
            ("iscsi", own.iscsi.is_some()),
            ("portworxVolume", own.portworx_volume.is_some()),
            ("rbd", own.rbd.is_some()),
            ("vsphereVolume", own.vsphere_volume.is_some()),
        ];
        let (kind, _) = kinds.into_iter().find(|(_, is_it)| *is_it)?;
        Some(format!("{kind} volumes (`{}`)", own.name))
    });
    volumes.chain(spec.resource_claims.iter().flatten().map(|own| format!("resourceClaims (`{}`)", own.name)))
}
