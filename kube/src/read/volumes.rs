//! Reads PersistentVolumes, their claims, and the objects of `storage.k8s.io` that say where a volume can be.

use std::collections::BTreeMap;

use berth_sched::pods::{Labels, NodeSelector, Operator, Requirement, Selector};
use k8s_openapi::api::core::v1::{
    PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec, TopologySelectorTerm,
};
use k8s_openapi::api::storage::v1 as storage;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::ObjectMeta;

use super::selectors::SelectorReader;
use super::{Metadata, quantity};
use crate::watch::full_name;

/// The annotation by which a scheduler tells a provisioner for which node to make a claim's volume.
pub(crate) const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// The annotation that Kubernetes puts on a claim once it has bound it.
const BIND_COMPLETED: &str = "pv.kubernetes.io/bind-completed";
/// The annotation that named a storage class before there was a field for that. It still takes precedence.
const CLASS: &str = "volume.beta.kubernetes.io/storage-class";
/// The provisioners that Kubernetes once had built in, each with the CSI driver that now does its work.
const MIGRATED: [(&str, &str); 7] = [
    ("kubernetes.io/aws-ebs", "ebs.csi.aws.com"),
    ("kubernetes.io/gce-pd", "pd.csi.storage.gke.io"),
    ("kubernetes.io/azure-disk", "disk.csi.azure.com"),
    ("kubernetes.io/azure-file", "file.csi.azure.com"),
    ("kubernetes.io/cinder", "cinder.csi.openstack.org"),
    ("kubernetes.io/vsphere-volume", "csi.vsphere.vmware.com"),
    ("kubernetes.io/portworx-volume", "pxd.portworx.com"),
];

/// What a volume is, or what a claim wants its volume to be.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct VolumeKind {
    pub(crate) class: String,
    pub(crate) attributes_class: String,
    pub(crate) is_block: bool,
    pub(crate) access_modes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct VolumeClaim {
    pub(crate) metadata: Metadata,
    pub(crate) kind: VolumeKind,
    pub(crate) size: u64,
    /// The selector on the labels of volumes.
    pub(crate) selector: Selector,
    /// The name of the volume to which the claim is bound, or is being bound.
    pub(crate) volume: Option<String>,
    pub(crate) is_bound: bool,
    pub(crate) is_lost: bool,
    pub(crate) selected_node: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Volume {
    pub(crate) metadata: Metadata,
    pub(crate) kind: VolumeKind,
    pub(crate) size: u64,
    pub(crate) labels: Labels,
    /// The full name and the UID of the claim that the volume is for. The UID may be empty.
    pub(crate) claim: Option<(String, String)>,
    pub(crate) is_available: bool,
    pub(crate) nodes: Option<NodeSelector>,
    pub(crate) driver: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct StorageClass {
    /// The CSI driver or other provisioner that makes the class's volumes. `None` if nothing does.
    pub(crate) provisioner: Option<String>,
    /// Whether the binding mode is `WaitForFirstConsumer`.
    pub(crate) waits_for_pod: bool,
    /// The allowed topologies.
    pub(crate) nodes: Option<NodeSelector>,
}

/// A CSIStorageCapacity: the largest volume of one class that can be made for some nodes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct StorageCapacity {
    pub(crate) class: String,
    pub(crate) nodes: Selector,
    pub(crate) size: u64,
}

/// A VolumeAttachment.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Attachment {
    pub(crate) node: String,
    pub(crate) driver: String,
    pub(crate) volume: Option<String>,
}

fn bytes(size: Option<&Quantity>) -> u64 {
    size.map_or(0, |Quantity(text)| quantity::parse(text, 0).unwrap_or(u64::MAX))
}

fn annotation(metadata: &ObjectMeta, key: &str) -> Option<String> {
    metadata.annotations.as_ref()?.get(key).cloned()
}

pub(crate) fn volume_claim(
    PersistentVolumeClaim { metadata, spec, status }: PersistentVolumeClaim,
) -> VolumeClaim {
    let spec = spec.unwrap_or_default();
    let requests = spec.resources.and_then(|resources| resources.requests).unwrap_or_default();
    let volume = spec.volume_name.filter(|name| !name.is_empty());
    VolumeClaim {
        metadata: Metadata::of(&metadata),
        kind: VolumeKind {
            class: annotation(&metadata, CLASS).or(spec.storage_class_name).unwrap_or_default(),
            attributes_class: spec.volume_attributes_class_name.unwrap_or_default(),
            is_block: spec.volume_mode.as_deref() == Some("Block"),
            access_modes: spec.access_modes.unwrap_or_default(),
        },
        size: bytes(requests.get("storage")),
        selector: SelectorReader::default().labels(Some(&spec.selector.unwrap_or_default())),
        is_bound: volume.is_some() && annotation(&metadata, BIND_COMPLETED).is_some(),
        is_lost: status.is_some_and(|status| status.phase.as_deref() == Some("Lost")),
        selected_node: annotation(&metadata, SELECTED_NODE),
        volume,
    }
}

pub(crate) fn volume(PersistentVolume { metadata, spec, status }: PersistentVolume) -> Volume {
    let spec = spec.unwrap_or_default();
    let driver = driver(&spec);
    let claim = spec.claim_ref.map(|claim| {
        (
            full_name(claim.namespace.as_deref(), &claim.name.unwrap_or_default()),
            claim.uid.unwrap_or_default(),
        )
    });
    let required = spec.node_affinity.and_then(|affinity| affinity.required);
    Volume {
        metadata: Metadata::of(&metadata),
        kind: VolumeKind {
            class: annotation(&metadata, CLASS).or(spec.storage_class_name).unwrap_or_default(),
            attributes_class: spec.volume_attributes_class_name.unwrap_or_default(),
            is_block: spec.volume_mode.as_deref() == Some("Block"),
            access_modes: spec.access_modes.unwrap_or_default(),
        },
        size: bytes(spec.capacity.unwrap_or_default().get("storage")),
        labels: metadata.labels.unwrap_or_default(),
        is_available: status.is_some_and(|status| status.phase.as_deref() == Some("Available")),
        nodes: required.map(|required| SelectorReader::default().node_terms(&required)),
        claim,
        driver,
    }
}

/// The CSI driver that attaches a volume.
fn driver(spec: &PersistentVolumeSpec) -> Option<String> {
    // These are in the order of `MIGRATED`.
    let built_in = [
        spec.aws_elastic_block_store.is_some(),
        spec.gce_persistent_disk.is_some(),
        spec.azure_disk.is_some(),
        spec.azure_file.is_some(),
        spec.cinder.is_some(),
        spec.vsphere_volume.is_some(),
        spec.portworx_volume.is_some(),
    ];
    let migrated = MIGRATED.into_iter().zip(built_in).find(|(_, is_set)| *is_set);
    spec.csi.as_ref().map(|csi| csi.driver.clone()).or(migrated.map(|((_, driver), _)| driver.to_owned()))
}

pub(crate) fn storage_class(class: storage::StorageClass) -> StorageClass {
    let migrated = MIGRATED.into_iter().find(|(built_in, _)| *built_in == class.provisioner);
    let provisioner = migrated.map_or(class.provisioner, |(_, driver)| driver.to_owned());
    let term = |term: TopologySelectorTerm| {
        let expressions =
            term.match_label_expressions.filter(|expressions| !expressions.is_empty())?.into_iter();
        let requirements =
            expressions.map(|label| Requirement { key: label.key, operator: Operator::In(label.values) });
        Some((Selector(requirements.collect()), Selector::default()))
    };
    let topologies = class.allowed_topologies.filter(|terms| !terms.is_empty());
    StorageClass {
        provisioner: Some(provisioner).filter(|name| name != "kubernetes.io/no-provisioner"),
        waits_for_pod: class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"),
        nodes: topologies.map(|terms| NodeSelector(terms.into_iter().filter_map(term).collect())),
    }
}

/// How many volumes of each CSI driver a node can attach.
pub(crate) fn attach_limits(node: storage::CSINode) -> BTreeMap<String, u32> {
    let limit =
        |driver: storage::CSINodeDriver| Some((driver.name, driver.allocatable?.count?.max(0) as u32));
    node.spec.drivers.into_iter().filter_map(limit).collect()
}

/// Whether a CSI driver publishes its capacity, so that volumes may be provisioned only where there is
/// enough.
pub(crate) fn publishes_capacity(driver: storage::CSIDriver) -> bool {
    driver.spec.storage_capacity == Some(true)
}

pub(crate) fn storage_capacity(capacity: storage::CSIStorageCapacity) -> StorageCapacity {
    StorageCapacity {
        class: capacity.storage_class_name,
        nodes: SelectorReader::default().labels(capacity.node_topology.as_ref()),
        size: bytes(capacity.maximum_volume_size.or(capacity.capacity).as_ref()),
    }
}

pub(crate) fn attachment(storage::VolumeAttachment { spec, .. }: storage::VolumeAttachment) -> Attachment {
    Attachment { node: spec.node_name, driver: spec.attacher, volume: spec.source.persistent_volume_name }
}
