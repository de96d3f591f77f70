//! What a job asks for: as stored ([`Request`]), and as compiled for one graph ([`Shape`]).

pub(crate) mod constraint;
mod count;
mod flags;
mod requires;
mod tasks;

use serde::{Deserialize, Serialize};

pub use self::constraint::Constraint;
pub(crate) use self::constraint::HostSet;
pub(crate) use self::count::{Count, Increment};
pub use self::flags::Flags;
pub use self::tasks::Task;
pub(crate) use self::tasks::{MAX_TASKS_PER_NODE, TaskCount, TaskSlots};
use crate::graph::{Graph, VertexId};
use crate::version::Since;

/// A tree of wanted resources, flattened because bincode cannot bound recursion.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Request {
    /// Parents come before their children.
    pub(crate) parts: Vec<Part>,
    pub(crate) constraint: Constraint,
    /// Whether each core comes with its part of its node's memory.
    #[serde(with = "Since::<2>")]
    pub(crate) memory_per_core: bool,
}

/// The position of a part in its request.
pub(crate) type PartId = u16;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Part {
    pub(crate) parent: Option<PartId>,
    pub(crate) kind: PartKind,
    pub(crate) count: Count,
    pub(crate) unit: Option<String>,
    /// `None` inherits: exclusive under a slot, shared elsewhere.
    pub(crate) exclusive: Option<bool>,
    /// Whether levels may lie between it and its parent.
    pub(crate) deep: bool,
    /// Set if tasks run here; they refer to the part by this name.
    pub(crate) slot: Option<String>,
    pub(crate) label: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum PartKind {
    Resource(String),
    Bundle(Bundle),
}

/// A bundle of resources that is not itself a vertex. Its members all come from beneath one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Bundle {
    /// RFC 14's slot: its members are direct children of one vertex.
    Slot,
    /// One task's worth, from anywhere in one node.
    OnNode,
    /// A node, which may be shared, with storage from its own rack.
    InRack,
    /// An `xor_slot`: of such siblings, a job gets exactly one.
    Either,
}

impl Part {
    pub(crate) fn new(parent: Option<PartId>, what: PartKind, count: Count) -> Self {
        Self { parent, kind: what, count, unit: None, exclusive: None, deep: false, slot: None, label: None }
    }
}

impl Request {
    /// The nodes that meet its constraint.
    pub(crate) fn nodes(&self, graph: &Graph) -> Vec<VertexId> {
        let allowed = self.constraint.hosts(graph);
        graph.nodes().filter(|&node| allowed.as_ref().is_ok_and(|allowed| allowed.contains(node))).collect()
    }

    /// Has each core come with its part of its node's memory, unless the request names some memory itself.
    pub fn add_default_memory(&mut self) {
        let is_memory = |part: &Part| matches!(&part.kind, PartKind::Resource(kind) if kind == "memory");
        self.memory_per_core = !self.parts.iter().any(is_memory);
    }

    pub fn has_default_memory(&self) -> bool {
        self.memory_per_core
    }

    /// Keeps it to the nodes that also meet another constraint.
    pub fn constrain(&mut self, to: &Constraint) {
        self.constraint.and(to);
    }

    pub(crate) fn push(&mut self, part: Part) -> Result<PartId, String> {
        if self.parts.len() == MAX_PARTS {
            return Err(format!("a request may have {} resource entries", MAX_PARTS));
        }
        self.parts.push(part);
        Ok(self.parts.len() as PartId - 1)
    }
}

pub(super) const MAX_PARTS: usize = 128;
