//! Resources, nodes and foreign use, as clients are shown them.

use std::collections::BTreeMap;

use berth_sched::job::JobId;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Amounts, Number};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Foreign {
    pub key: String,
    pub node: String,
    pub kind: ForeignKind,
    #[schema(inline)]
    pub resources: Amounts,
    /// Of its whole node.
    #[schema(inline)]
    pub overcommit: Amounts,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ForeignKind {
    Default,
    Static,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    pub totals: BTreeMap<String, Pool>,
    pub racks: Vec<Rack>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Rack {
    pub name: String,
    pub totals: BTreeMap<String, Pool>,
}

/// `total` is the sum of the next four amounts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Pool {
    pub total: Number,
    pub free: Number,
    pub allocated: Number,
    pub foreign: Number,
    pub unavailable: Number,
    pub unit: Option<String>,
    /// Foreign use that there is no room for.
    pub overcommit: Number,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Node {
    pub name: String,
    pub rack: Option<String>,
    pub state: NodeState,
    pub drained: bool,
    pub reason: Option<String>,
    #[schema(value_type = Vec<u64>)]
    pub jobs: Vec<JobId>,
    #[schema(inline)]
    pub foreign: Amounts,
    #[schema(inline)]
    pub overcommit: Amounts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Up,
    /// Up, but taking no new work.
    Drained,
    /// Silent, but within its grace period.
    Suspect,
    Down,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Quarantined {
    pub job: JobId,
    pub attempt: u32,
    pub rack: String,
    /// In GiB.
    pub ssd: Number,
    pub reason: String,
}
