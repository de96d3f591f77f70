//! The claims of pods, and the devices that can satisfy them.
//!
//! A claim is a PersistentVolumeClaim or a ResourceClaim. A device is a device of dynamic resource allocation
//! (DRA), or a PersistentVolume that is not bound yet. The bridge decides which devices suit which requests,
//! so no server evaluates a user's expression.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Fingerprint, Host, NodeSelector};

/// What a pod's claims mean for its placement.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PodClaims {
    /// The nodes that can reach what the claims have already. A node must meet every rule.
    pub rules: Vec<NodeRule>,
    /// The claims that the pod's grant must satisfy.
    pub unallocated: Vec<Claim>,
    pub volumes: Vec<PodVolume>,
}

/// The nodes that one claim allows.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NodeRule {
    /// What to say of the other nodes, such as "outside the zone of volume `data`".
    pub mismatch: String,
    pub nodes: NodeSelector,
}

/// A pod's volume that limits which other pods can run.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PodVolume {
    /// The namespace and the name of the volume's claim.
    pub claim: String,
    /// The CSI driver whose attach limit the volume counts toward.
    pub driver: Option<String>,
    /// Whether the claim is `ReadWriteOncePod`.
    pub is_exclusive: bool,
}

/// How many volumes of one CSI driver a node can attach.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AttachLimit {
    pub count: u32,
    /// The claims of the volumes that are attached, whether or not a pod still uses them.
    pub attached: Vec<String>,
}

/// A claim that has no devices yet. Several pods may share one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Claim {
    pub uid: String,
    pub needs: ClaimNeeds,
}

/// What a claim asks for. The claims that one template makes have equal needs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ClaimNeeds {
    /// What is needed, for messages, such as "devices for claim `gpu`".
    pub description: String,
    pub requests: Vec<DeviceRequest>,
    pub match_attributes: Vec<MatchAttribute>,
    /// Where a new volume can be made if no existing one suits.
    pub provisioning: Option<Provisioning>,
}

/// One request of a claim.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DeviceRequest {
    /// The devices that suit have this among their [`Device::filters`].
    pub filter: Fingerprint,
    /// `None` asks for all the devices that suit and that the node can reach.
    pub count: Option<u32>,
    pub min_size: u64,
}

/// An attribute for which the devices of some requests must all have the same value.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MatchAttribute {
    pub attribute: String,
    /// Positions in [`ClaimNeeds::requests`].
    pub requests: Vec<u32>,
}

/// Where a volume can be provisioned.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Provisioning {
    /// A node must match all of these.
    pub nodes: Vec<NodeSelector>,
    /// Whether pods on several nodes can use the volume at once.
    pub is_shared: bool,
}

/// Devices that the same nodes can reach: a ResourceSlice, or one PersistentVolume.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Slice {
    /// `None` if every node can reach the devices.
    pub nodes: Option<NodeSelector>,
    pub devices: Vec<Device>,
    /// The filters that could not be applied to these devices, each with the reason.
    pub errors: BTreeMap<Fingerprint, String>,
    pub fingerprint: Fingerprint,
}

/// One device of a [`Slice`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Device {
    /// `driver/pool/device`, or the name of a PersistentVolume.
    pub id: String,
    /// A volume's capacity in bytes.
    pub size: u64,
    /// The filters of waiting pods that the device passes.
    pub filters: Vec<Fingerprint>,
    /// The attributes that those pods must have matched.
    pub attributes: BTreeMap<String, String>,
    pub state: DeviceState,
}

/// Whether Kubernetes has given a device to a claim.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DeviceState {
    #[default]
    Free,
    /// It will come free once berth's pods have ended.
    Allocated,
    /// It is allocated, and something other than berth's pods uses it.
    Foreign,
    /// It has this feature, which berth does not implement.
    Unsupported(String),
}

/// What a grant gives to one claim.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClaimGrant {
    /// The claim's UID.
    pub claim: String,
    /// The name of the node for which the devices were chosen.
    pub node: String,
    /// The id of each device, after the position of its request. A volume that is to be provisioned has none.
    pub devices: Vec<(u32, String)>,
}

impl Host {
    /// Whether attaching a pod's volumes would take the node over one of its limits. `in_use` gives the
    /// claims that the node's other pods have of one driver.
    pub fn exceeds_attach_limit<'a>(
        &'a self,
        volumes: &[PodVolume],
        in_use: impl Fn(&str) -> BTreeSet<&'a String>,
    ) -> bool {
        self.attach_limits.iter().any(|(driver, limit)| {
            let wanted = volumes.iter().filter(|volume| volume.driver.as_ref() == Some(driver));
            let mut new = BTreeSet::from_iter(wanted.map(|volume| &volume.claim));
            if new.is_empty() {
                return false;
            }
            let mut attached = in_use(driver);
            attached.extend(&limit.attached);
            new.retain(|claim| !attached.contains(claim));
            !new.is_empty() && attached.len() + new.len() > limit.count as usize
        })
    }
}

impl PodClaims {
    /// The most devices that one claim can have in Kubernetes.
    pub const MAX_DEVICES: usize = 32;
    /// The most unallocated claims of one pod.
    pub const MAX_CLAIMS: usize = 64;

    /// Whether two pods' claims differ only in which claims they are, as those from one template do.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let [our_needs, their_needs] =
            [self, other].map(|all| all.unallocated.iter().map(|claim| &claim.needs));
        let [our_volumes, their_volumes] =
            [self, other].map(|all| all.volumes.iter().map(|volume| &volume.driver));
        self.rules == other.rules && our_needs.eq(their_needs) && our_volumes.eq(their_volumes)
    }

    /// The keys by which another pod could be found to share a claim with this one.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &String> {
        let volumes = self.volumes.iter().map(|volume| &volume.claim);
        self.unallocated.iter().map(|claim| &claim.uid).chain(volumes)
    }
}
