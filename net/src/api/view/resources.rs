//! Resources, nodes and foreign use, as clients are shown them.

use std::collections::BTreeMap;

use berth_sched::job::JobId;
use berth_sched::version::ShownSince;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Amounts, Number};

/// Use of a node by something that berth did not place there. Amounts are by type of resource, with memory
/// and SSD in GiB.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Foreign {
    /// The name under which the use was recorded.
    pub key: String,
    pub node: String,
    pub kind: ForeignKind,
    /// The resources that are in use.
    #[schema(inline)]
    pub resources: Amounts,
    /// How much of all the foreign use on this node the node has no room for.
    #[schema(inline)]
    pub overcommit: Amounts,
}

/// The kind of foreign use: `static` if it belongs to the node itself, as a static pod does, and otherwise
/// `default`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ForeignKind {
    Default,
    Static,
}

/// The resources of the whole cluster and of each rack, by type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    pub totals: BTreeMap<String, Pool>,
    pub racks: Vec<Rack>,
}

/// One rack's resources.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Rack {
    pub name: String,
    /// The rack's resources, by type.
    pub totals: BTreeMap<String, Pool>,
}

/// How much there is of one type of resource. `total` is the sum of `free`, `allocated`, `foreign` and
/// `unavailable`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Pool {
    pub total: Number,
    /// How much can be granted to jobs.
    pub free: Number,
    /// How much jobs have now.
    pub allocated: Number,
    /// How much is in foreign use.
    pub foreign: Number,
    /// How much is not in use and cannot be granted either, such as on a node that is down.
    pub unavailable: Number,
    /// `GiB` for a resource that is measured in bytes, and null for one that is counted.
    pub unit: Option<String>,
    /// How much foreign use is recorded beyond what its nodes have room for.
    pub overcommit: Number,
}

/// A compute node. Amounts are by type of resource, with memory and SSD in GiB.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Node {
    pub name: String,
    /// The name of the node's rack, or null if it is in none.
    pub rack: Option<String>,
    pub state: NodeState,
    /// Whether the node is drained. A node can be drained while its state is `down` or `suspect`.
    pub drained: bool,
    /// Why the node is drained, suspect or down.
    pub reason: Option<String>,
    /// The ids of the jobs that have resources on the node.
    #[schema(value_type = Vec<u64>)]
    pub jobs: Vec<JobId>,
    /// The node's resources that are in foreign use.
    #[schema(inline)]
    pub foreign: Amounts,
    /// How much of that foreign use the node has no room for.
    #[schema(inline)]
    pub overcommit: Amounts,
    /// Everything that the node has, by type. GPUs with a type are also counted under it, as in `gpu:a100`.
    #[serde(with = "ShownSince::<2>")]
    #[schema(inline)]
    pub total: Amounts,
    /// What jobs have been granted on the node, by type.
    #[serde(with = "ShownSince::<2>")]
    #[schema(inline)]
    pub allocated: Amounts,
    /// The node's properties, which `--requires` can name.
    #[serde(with = "ShownSince::<2>")]
    pub properties: Vec<String>,
    /// The node's last ten faults, oldest first.
    #[serde(with = "ShownSince::<2>")]
    pub faults: Vec<Fault>,
}

impl Node {
    /// Whether the Kubernetes bridge has added the node, so that it has no agent.
    pub fn is_kubernetes(&self) -> bool {
        self.properties.iter().any(|name| name == berth_sched::pods::KUBERNETES_PROPERTY)
    }
}

/// A time when a node was lost, rebooted under its jobs, or failed its health check.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Fault {
    /// In Unix seconds.
    pub time: Number,
    /// What happened, in words.
    pub fault: String,
}

/// Named space on a rack's storage, which outlives jobs. Times are in Unix seconds.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Volume {
    pub name: String,
    pub rack: String,
    /// In GiB.
    pub size: Number,
    /// The uid of the volume's owner.
    pub owner: u32,
    /// The gid of the group whose members may use the volume too.
    pub group: Option<u32>,
    /// The queue whose limits the volume counts against.
    pub queue: String,
    /// The account whose limits the volume counts against.
    pub account: Option<String>,
    pub created: Number,
    /// After this time, the volume is removed as soon as no job names it.
    pub expires: Option<Number>,
    /// The ids of the first 100 unfinished jobs that name the volume.
    #[schema(value_type = Vec<u64>)]
    pub jobs: Vec<JobId>,
}

/// A node's state. An `up` node takes jobs, and a `drained` node is up but takes no new ones. A `suspect`
/// node has gone silent, but is within its grace period. A `down` node has been silent for longer, has never
/// reported, or is not ready in Kubernetes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Up,
    /// The node is up, but takes no new jobs.
    Drained,
    /// The node's agent is silent, but still within its grace period.
    Suspect,
    Down,
}

/// An SSD share that cannot be reused yet, because its teardown has not succeeded or a lost node may still
/// write to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Quarantined {
    pub job: JobId,
    pub attempt: u32,
    pub rack: String,
    /// The size of the SSD share, in GiB.
    pub ssd: Number,
    pub reason: String,
}
