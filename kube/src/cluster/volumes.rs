//! What a pod's volume claims need of its node, and which volumes could satisfy those that are not bound yet.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use berth_sched::pods::{
    AttachLimit, Claim, ClaimNeeds, Device, DeviceRequest, Host, NodeRule, NodeSelector, Operator, PodClaims,
    PodVolume, Provisioning, Requirement, Selector, Slice,
};

use super::resolve::{Filter, References, check_claim};
use super::{Cluster, Index};
use crate::read::{
    Attachment, Pod, StorageCapacity, StorageClass, Volume, VolumeClaim, VolumeKind, fingerprint,
};
use crate::watch::Kind;

/// The labels that give a volume's zone and region. Each comes with the node label that may stand in for it.
const ZONE_LABELS: [(&str, &str); 4] = [
    ("failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/zone"),
    ("failure-domain.beta.kubernetes.io/region", "topology.kubernetes.io/region"),
    ("topology.kubernetes.io/zone", "topology.kubernetes.io/zone"),
    ("topology.kubernetes.io/region", "topology.kubernetes.io/region"),
];

/// The objects that describe volumes, by their full names.
#[derive(Default)]
pub(crate) struct Storage {
    pub(crate) claims: HashMap<String, VolumeClaim>,
    pub(crate) volumes: HashMap<String, Volume>,
    /// The volumes that name each claim.
    pub(crate) volumes_by_claim: Index<String>,
    /// By a claim's UID, the nodes for which a provisioner has lately failed to make its volume.
    pub(crate) rejected_nodes: HashMap<String, Vec<String>>,
    pub(crate) classes: HashMap<String, StorageClass>,
    /// For each node, how many volumes of each CSI driver it can attach.
    pub(crate) attach_limits: HashMap<String, BTreeMap<String, u32>>,
    pub(crate) attachments: HashMap<String, Attachment>,
    pub(crate) attachments_by_node: Index<String>,
    /// Whether each CSI driver publishes its capacity.
    pub(crate) drivers: HashMap<String, bool>,
    pub(crate) capacities: HashMap<String, StorageCapacity>,
    pub(crate) capacities_by_class: Index<String>,
}

/// What a claim wants of an existing volume, apart from its size.
pub(super) struct VolumeFilter {
    kind: VolumeKind,
    selector: Selector,
}

impl VolumeFilter {
    fn passes(&self, Volume { kind, labels, .. }: &Volume) -> bool {
        let VolumeKind { class, attributes_class, is_block, access_modes } = &self.kind;
        (class, attributes_class, is_block) == (&kind.class, &kind.attributes_class, &kind.is_block)
            && access_modes.iter().all(|mode| kind.access_modes.contains(mode))
            && self.selector.matches(labels)
    }
}

/// The rules that a volume's node affinity, zone and region make. `name` is the volume's name in its pod.
fn rules_of(volume: &Volume, name: &str) -> Vec<NodeRule> {
    let mismatch = format!("out of reach of its volume `{name}`");
    let mut rules = Vec::from_iter(volume.nodes.clone().map(|nodes| NodeRule { mismatch, nodes }));
    let term = |requirements: Vec<(&str, Operator)>| {
        let requirements =
            requirements.into_iter().map(|(key, operator)| Requirement { key: key.into(), operator });
        (Selector(requirements.collect()), Selector::default())
    };
    for (label, newer) in ZONE_LABELS {
        let Some(zones) = volume.labels.get(label) else { continue };
        let zones = Operator::In(zones.split("__").map(|zone| zone.trim().to_owned()).collect());
        let terms = vec![
            term(vec![(label, zones.clone())]),
            term(vec![(label, Operator::Absent), (newer, zones)]),
            // A node without any of these labels is in a cluster of one zone.
            term(ZONE_LABELS.map(|(label, _)| (label, Operator::Absent)).into()),
        ];
        rules.push(NodeRule {
            mismatch: format!("outside the zone of its volume `{name}`"),
            nodes: NodeSelector(terms),
        });
    }
    rules
}

impl Storage {
    /// The volume that names an unbound claim, so that Kubernetes is about to bind the two.
    pub(crate) fn prebound_volume(&self, key: &String, claim: &VolumeClaim) -> Option<&Volume> {
        let mut volumes = self.volumes_by_claim.of(key).filter_map(|name| self.volumes.get(name));
        volumes.find(|volume| {
            let is_for_claim =
                volume.claim.as_ref().is_some_and(|(_, uid)| uid.is_empty() || *uid == claim.metadata.uid);
            is_for_claim && volume.size >= claim.size && !volume.metadata.is_terminating
        })
    }

    /// A node's limits on attached volumes.
    pub(crate) fn limits_of(&self, node: &String) -> BTreeMap<String, AttachLimit> {
        let claim_of = |volume: &String| {
            Some(self.volumes.get(volume)?.claim.clone().map_or_else(|| volume.clone(), |(key, _)| key))
        };
        let limit = |(driver, &count): (&String, &u32)| {
            let attachments = self.attachments_by_node.of(node).filter_map(|name| self.attachments.get(name));
            let own = attachments.filter(|attachment| attachment.driver == *driver);
            let attached = own.filter_map(|attachment| claim_of(attachment.volume.as_ref()?)).collect();
            (driver.clone(), AttachLimit { count, attached })
        };
        self.attach_limits.get(node).into_iter().flatten().map(limit).collect()
    }
}

impl Cluster {
    /// Those of a pod's volumes that count toward an attach limit, or that only one pod may use.
    pub(super) fn pod_volumes(&self, pod: &Pod, references: &mut References) -> Vec<PodVolume> {
        let Storage { claims, volumes, classes, .. } = &self.storage;
        let mut all = Vec::new();
        for key in pod.declared.volume_claims.iter().filter_map(|name| name.key.as_ref()) {
            let Some(claim) = references.get(Kind::VolumeClaims, claims, key) else { continue };
            let driver =
                match claim.volume.as_ref().and_then(|name| references.get(Kind::Volumes, volumes, name)) {
                    Some(volume) => volume.driver.clone(),
                    None => references
                        .get(Kind::StorageClasses, classes, &claim.kind.class)
                        .and_then(|class| class.provisioner.clone()),
                };
            let is_exclusive = claim.kind.access_modes.iter().any(|mode| mode == "ReadWriteOncePod");
            if driver.is_some() || is_exclusive {
                all.push(PodVolume { claim: key.clone(), driver, is_exclusive });
            }
        }
        all
    }

    /// Adds what a pod's volume claims need to `all`. The error says why the pod must wait.
    pub(super) fn add_volume_claims(
        &self,
        pod: &Pod,
        all: &mut PodClaims,
        references: &mut References,
    ) -> Result<(), String> {
        for name in &pod.declared.volume_claims {
            self.check_readable(&Kind::VOLUMES)?;
            let Some(key) = &name.key else { continue };
            let claim = references.get(Kind::VolumeClaims, &self.storage.claims, key);
            check_claim("volume claim", pod, name, claim.map(|claim| &claim.metadata))?;
            let Some(claim) = claim else { continue };
            let class = references.get(Kind::StorageClasses, &self.storage.classes, &claim.kind.class);
            let volume = match (&claim.volume, class.filter(|class| class.waits_for_pod)) {
                (Some(volume), _) if claim.is_bound => {
                    let found = references
                        .get(Kind::Volumes, &self.storage.volumes, volume)
                        .filter(|_| !claim.is_lost);
                    found
                        .ok_or_else(|| format!("the volume `{volume}` of its claim `{key}` does not exist"))?
                }
                (Some(_), _) | (None, None) => {
                    return Err(format!("its volume claim `{key}` is not bound yet"));
                }
                (None, Some(class)) => match self.storage.prebound_volume(key, claim) {
                    Some(volume) => volume,
                    None => {
                        let needs = self.volume_needs(&name.in_pod, claim, class, references);
                        all.unallocated.push(Claim { uid: claim.metadata.uid.clone(), needs });
                        continue;
                    }
                },
            };
            all.rules.extend(rules_of(volume, &name.in_pod));
        }
        // The smallest claim chooses first, as in kube-scheduler.
        all.unallocated.sort_by_key(|claim| claim.needs.requests.first().map(|request| request.min_size));
        Ok(())
    }

    /// What an unbound claim needs. `name` is its volume's name in the pod.
    fn volume_needs(
        &self,
        name: &str,
        claim: &VolumeClaim,
        class: &StorageClass,
        references: &mut References,
    ) -> ClaimNeeds {
        let is_shared = claim.kind.access_modes.iter().any(|mode| mode.ends_with("Many"));
        let provisioning = class.provisioner.as_ref().map(|provisioner| {
            let mut nodes = Vec::from_iter(class.nodes.clone());
            if let Some(rejected) = self.storage.rejected_nodes.get(&claim.metadata.uid) {
                let is_other =
                    Requirement { key: "metadata.name".into(), operator: Operator::NotIn(rejected.clone()) };
                nodes.push(NodeSelector(vec![(Selector::default(), Selector(vec![is_other]))]));
            }
            if let Some(node) = &claim.selected_node {
                nodes.extend((!is_shared).then(|| NodeSelector::named(node)));
            }
            if references.get(Kind::CsiDrivers, &self.storage.drivers, provisioner) == Some(&true) {
                references.objects.insert((Kind::StorageCapacities, claim.kind.class.clone()));
                let capacities = self
                    .storage
                    .capacities_by_class
                    .of(&claim.kind.class)
                    .filter_map(|key| self.storage.capacities.get(key));
                let enough = capacities.filter(|capacity| capacity.size >= claim.size);
                nodes.push(NodeSelector(
                    enough.map(|capacity| (capacity.nodes.clone(), Selector::default())).collect(),
                ));
            }
            Provisioning { nodes, is_shared }
        });
        // Once provisioning has begun, no existing volume will do, and none has the filter zero.
        let mut filter = 0;
        if claim.selected_node.is_none() {
            filter = fingerprint((&claim.kind, &claim.selector));
            let wanted = VolumeFilter { kind: claim.kind.clone(), selector: claim.selector.clone() };
            references.filters.insert(filter, Filter::Volumes(Arc::new(wanted)));
        }
        let selected =
            claim.selected_node.as_ref().map(|node| format!(", which is being provisioned for {node}"));
        ClaimNeeds {
            description: format!("storage for its volume `{name}`{}", selected.unwrap_or_default()),
            requests: vec![DeviceRequest { filter, count: Some(1), min_size: claim.size }],
            match_attributes: Vec::new(),
            provisioning,
        }
    }

    /// A volume as a slice of one device. `None` unless it is free, and some pod's claim could have it.
    pub(crate) fn volume_slice(&self, name: &String) -> Option<Slice> {
        let is_free = |volume: &&Volume| {
            volume.is_available && volume.claim.is_none() && !volume.metadata.is_terminating
        };
        let volume = self.storage.volumes.get(name).filter(is_free)?;
        let passed = self
            .filters
            .iter()
            .filter(|(_, (filter, _))| matches!(filter, Filter::Volumes(filter) if filter.passes(volume)));
        let filters = Vec::from_iter(passed.map(|(id, _)| *id));
        if filters.is_empty() {
            return None;
        }
        let device = Device { id: name.clone(), size: volume.size, filters, ..Device::default() };
        Some(Slice { nodes: volume.nodes.clone(), devices: vec![device], ..Slice::default() })
    }

    /// Whether a pod's volumes are within a node's attach limits beside those of `others`, and no bound pod
    /// uses one of them that only one pod may use.
    pub(super) fn may_attach(&self, pod: &Pod, host: &Host, others: &[&Pod]) -> bool {
        let in_use = |driver: &str| {
            let volumes = others.iter().flat_map(|other| &other.volumes);
            BTreeSet::from_iter(
                volumes.filter(|volume| volume.driver.as_deref() == Some(driver)).map(|volume| &volume.claim),
            )
        };
        let is_taken = |volume: &PodVolume| {
            let mut users = self
                .pods_by_reference
                .of(&(Kind::VolumeClaims, volume.claim.clone()))
                .filter_map(|uid| self.pod(uid));
            users.any(|other| other.occupied_node().is_some() && other.id.uid != pod.id.uid)
        };
        !host.exceeds_attach_limit(&pod.volumes, in_use)
            && !pod.volumes.iter().filter(|volume| volume.is_exclusive).any(is_taken)
    }
}
