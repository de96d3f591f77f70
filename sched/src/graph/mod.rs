//! The machine as a tree of resources. A graph never changes; who holds what is kept in shards.

mod amounts;
mod edit;
mod hardware;
mod index;
mod inventory;
mod paths;
mod usage;

use std::collections::BTreeMap;
use std::ops::{Index, Range, RangeInclusive};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use self::amounts::Amounts;
pub use self::hardware::Hardware;
pub(crate) use self::index::MAX_DEPTH;
pub use self::inventory::{Inventory, Sharing, Vertex};
pub(crate) use self::inventory::{MAX_NAME, MAX_VERTICES, NewVertex, split_name, too_many_vertices};
pub(crate) use self::paths::check_node_name;
pub use self::usage::Usage;
use crate::text::units;

/// Vertices that Flux gives a broker rank, and that constraints apply to.
const HOST_KINDS: [&str; 2] = ["node", "storage_node"];
const RACK_KINDS: [&str; 2] = ["rack", "chassis"];
/// So that a set of kinds fits one `u128`.
pub(crate) const MAX_KINDS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct VertexId(pub(crate) u32);

/// An interned resource type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ResourceType(pub(crate) u8);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ShardId(pub(crate) u32);

impl VertexId {
    pub const ROOT: Self = Self(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl ResourceType {
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }

    pub(crate) fn bit(self) -> u128 {
        1 << self.0
    }
}

impl ShardId {
    /// Everything above the racks. The allocator keeps it itself.
    pub(crate) const TRUNK: Self = Self(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A share of one vertex: a bitmap or an amount, according to its [`Sharing`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ResourceUnits {
    pub vertex: VertexId,
    pub units: u64,
}

/// An inventory with the indexes that matching needs.
#[derive(Debug)]
pub struct Graph {
    pub(crate) inventory: Inventory,
    links: Vec<Link>,
    children: Vec<VertexId>,
    /// For each branch, a row with the amount of every kind beneath it.
    totals: Vec<u64>,
    kinds: Vec<TypeFacts>,
    regions: Vec<Region>,
    node_kind: Option<ResourceType>,
    /// The children that each second parent has elsewhere in the tree.
    stepchildren: BTreeMap<VertexId, Vec<VertexId>>,
    /// By kind.
    branches: Vec<Vec<VertexId>>,
    hosts: Vec<VertexId>,
    by_name: BTreeMap<String, Vec<VertexId>>,
    /// Sorted. Several hosts may share a rank.
    by_rank: Vec<(u64, VertexId)>,
}

/// Where a vertex stands in the graph.
#[derive(Clone, Debug)]
pub(crate) struct Link {
    children: Range<u32>,
    row: u32,
    pub(crate) shard: ShardId,
    /// Its position among its shard's vertices.
    pub(crate) cell: u32,
    /// The node and the rack that it is, or is inside.
    pub(crate) host: Option<VertexId>,
    pub(crate) rack: Option<VertexId>,
    /// The lowest id of a node that it is in or that is in it.
    pub(crate) lowest_host: u32,
    /// The highest such id, over it and its earlier siblings.
    pub(crate) highest_host: u32,
    /// Its position among its siblings, and in a walk that visits children first.
    pub(crate) position: u32,
    pub(crate) postorder: u32,
    /// How many ancestors it has.
    pub(crate) depth: u8,
    pub(crate) child_kinds: u128,
    /// Whether it, or something beneath it, is a second parent.
    pub(crate) crosses: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct TypeFacts {
    pub(crate) only_in_hosts: bool,
    /// The most that rounding up to a whole member can add.
    pub(crate) waste: u64,
    pub(crate) any_in_hosts: bool,
    pub(crate) is_host: bool,
    /// Whether some host of this kind lies inside another host.
    pub(crate) hosts_nest: bool,
    pub(crate) only_branches: bool,
    /// The size of the smallest part that can be granted.
    pub(crate) smallest: u64,
    pub(crate) largest: u64,
    /// No vertex has more members of it as children.
    pub(crate) most_siblings: u64,
    /// The range of its members' ids, as [`id_key`] gives them.
    pub(crate) lowest_id: u32,
    pub(crate) highest_id: u32,
}

/// The vertices of one shard: the subtrees of `roots`, which are siblings.
#[derive(Debug, Default)]
pub(crate) struct Region {
    name: String,
    pub(crate) roots: Vec<VertexId>,
    pub(crate) vertices: Vec<VertexId>,
    pub(crate) totals: Vec<u64>,
    /// The shards around it whose roots are siblings with nothing else between them.
    pub(crate) stretch: Range<u32>,
}

/// An id as policies rank it. The bound keeps sums of them from overflowing.
pub(crate) fn id_key(id: i64) -> u32 {
    id.clamp(0, i32::MAX.into()) as u32
}

impl Index<VertexId> for Graph {
    type Output = Vertex;

    fn index(&self, vertex: VertexId) -> &Vertex {
        &self.inventory.vertices[vertex.index()]
    }
}

impl Graph {
    pub fn inventory(&self) -> &Inventory {
        &self.inventory
    }

    pub(crate) fn contains(&self, vertex: VertexId) -> bool {
        vertex.index() < self.links.len()
    }

    /// Every id, those of removed vertices too, with parents before children.
    pub fn vertices(&self) -> impl DoubleEndedIterator<Item = VertexId> + ExactSizeIterator + use<> {
        (0..self.links.len() as u32).map(VertexId)
    }

    /// The vertices that have not been removed.
    pub(crate) fn present(&self) -> impl DoubleEndedIterator<Item = VertexId> {
        self.vertices().filter(|&vertex| self[vertex].everything() != 0)
    }

    /// A vertex and all beneath it, parents first.
    pub(crate) fn subtree(&self, root: VertexId) -> impl Iterator<Item = VertexId> {
        let mut stack = SmallVec::<[VertexId; 16]>::from_slice(&[root]);
        std::iter::from_fn(move || {
            stack.pop().inspect(|&vertex| stack.extend(self.children(vertex).iter().rev().copied()))
        })
    }

    pub(crate) fn stepchildren(&self, vertex: VertexId) -> &[VertexId] {
        self.stepchildren.get(&vertex).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn branches(&self, kind: ResourceType) -> &[VertexId] {
        &self.branches[kind.index()]
    }

    /// A hold on all of a vertex.
    pub(crate) fn all_of(&self, vertex: VertexId) -> ResourceUnits {
        ResourceUnits { vertex, units: self[vertex].everything() }
    }

    /// The path of a vertex in the containment subsystem, if this tree is of another and it has one.
    pub(crate) fn alias(&self, vertex: VertexId) -> Option<&str> {
        let aliases = &self.inventory.aliases;
        aliases.binary_search_by_key(&vertex, |(vertex, _)| *vertex).ok().map(|found| &*aliases[found].1)
    }

    pub(crate) fn unit(&self, kind: ResourceType) -> &str {
        &self.inventory.kinds[kind.index()].unit
    }

    pub(crate) fn link(&self, vertex: VertexId) -> &Link {
        &self.links[vertex.index()]
    }

    /// In matching order: by the lowest node they hold, then by id.
    pub(crate) fn children(&self, vertex: VertexId) -> &[VertexId] {
        let range = &self.link(vertex).children;
        &self.children[range.start as usize..range.end as usize]
    }

    /// The vertex, then its ancestors.
    pub fn ancestors(&self, vertex: VertexId) -> impl Iterator<Item = VertexId> {
        std::iter::successors(Some(vertex), |&vertex| self[vertex].parent)
    }

    /// The amount of every kind beneath a branch.
    pub(crate) fn totals(&self, branch: VertexId) -> &[u64] {
        let width = self.kinds.len();
        &self.totals[self.link(branch).row as usize * width..][..width]
    }

    pub(crate) fn kinds(&self) -> impl ExactSizeIterator<Item = ResourceType> + use<> {
        (0..self.kinds.len() as u8).map(ResourceType)
    }

    pub(crate) fn kind(&self, name: &str) -> Option<ResourceType> {
        self.inventory.named(name)
    }

    /// Says that there is no kind of this name.
    pub(crate) fn lacks(&self, name: &str) -> String {
        let known: Vec<_> = self.kinds().map(|kind| self.kind_name(kind)).collect();
        format!("the machine has no `{name}`; ask only for what it has: {}", known.join(", "))
    }

    pub fn kind_name(&self, kind: ResourceType) -> &str {
        &self.inventory.kinds[kind.index()].name
    }

    pub(crate) fn facts(&self, kind: ResourceType) -> TypeFacts {
        self.kinds[kind.index()]
    }

    /// How many steps of an amount make one of the kind's own units.
    pub fn steps_per_unit(&self, kind: ResourceType) -> u64 {
        self.inventory.kinds[kind.index()].base_units
    }

    /// The bytes in one step of an amount, if the kind is measured in bytes.
    pub fn step_bytes(&self, kind: ResourceType) -> Option<u64> {
        self.inventory.kinds[kind.index()].step_bytes()
    }

    /// An amount for people: `4 core`, `10 GiB of ssd`.
    pub(crate) fn describe(&self, kind: ResourceType, amount: u64) -> String {
        let name = self.kind_name(kind);
        match self.step_bytes(kind).is_some() || !self.unit(kind).is_empty() {
            true => format!("{} of {name}", self.quantity(kind, amount)),
            false if amount == self.steps_per_unit(kind) || name.ends_with('s') => {
                format!("{} {name}", self.quantity(kind, amount))
            }
            false => format!("{} {name}s", self.quantity(kind, amount)),
        }
    }

    /// The same without the kind: `4`, `10 GiB`.
    pub(crate) fn quantity(&self, kind: ResourceType, amount: u64) -> String {
        match self.step_bytes(kind) {
            Some(bytes) => units::format_size(amount.saturating_mul(bytes)),
            None if self.steps_per_unit(kind) > 1 => {
                (amount as f64 / self.steps_per_unit(kind) as f64).to_string()
            }
            None => format!("{amount} {}", self.unit(kind)).trim_end().to_owned(),
        }
    }

    /// The outermost ones.
    pub(crate) fn racks(&self) -> impl Iterator<Item = VertexId> {
        self.present().filter(|&vertex| self.rack_of(vertex) == Some(vertex))
    }

    /// The kind of the outermost racks.
    pub(crate) fn rack_kind(&self) -> Option<ResourceType> {
        self.present().find_map(|vertex| self.link(vertex).rack).map(|rack| self[rack].kind)
    }

    /// Nodes and storage nodes.
    pub(crate) fn hosts(&self) -> &[VertexId] {
        &self.hosts
    }

    /// The vertices that have an agent, or belong to Kubernetes.
    pub fn nodes(&self) -> impl Iterator<Item = VertexId> {
        self.hosts.iter().copied().filter(|&host| self.is_node(host))
    }

    pub(crate) fn is_node(&self, vertex: VertexId) -> bool {
        Some(self[vertex].kind) == self.node_kind
    }

    pub fn node(&self, name: &str) -> Option<VertexId> {
        self.hosts_named(name).iter().copied().find(|&host| self.is_node(host))
    }

    pub(crate) fn hosts_named(&self, name: &str) -> &[VertexId] {
        self.by_name.get(name).map_or(&[], Vec::as_slice)
    }

    fn ranked(&self, ranks: &RangeInclusive<u64>) -> &[(u64, VertexId)] {
        let rest = &self.by_rank[self.by_rank.partition_point(|(rank, _)| rank < ranks.start())..];
        &rest[..rest.iter().take_while(|(rank, _)| rank <= ranks.end()).count()]
    }

    pub(crate) fn hosts_ranked(&self, ranks: RangeInclusive<u64>) -> impl Iterator<Item = VertexId> {
        self.ranked(&ranks).iter().map(|(_, host)| *host)
    }

    pub(crate) fn has_ranks(&self, ranks: RangeInclusive<u64>) -> bool {
        self.ranked(&ranks).chunk_by(|a, b| a.0 == b.0).map(|hosts| hosts[0].0).eq(ranks)
    }

    /// The node whose agent answers for a vertex; `None` if the vertex is brokerless.
    pub(crate) fn node_of(&self, vertex: VertexId) -> Option<VertexId> {
        self.link(vertex).host.filter(|&host| self.is_node(host))
    }

    /// The nodes that some holds lie on, in order.
    pub(crate) fn nodes_of(&self, resources: impl Iterator<Item = ResourceUnits>) -> Vec<VertexId> {
        let mut nodes: Vec<VertexId> = resources.filter_map(|units| self.node_of(units.vertex)).collect();
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    /// The rank that a vertex is released with: its own, or else its node's.
    pub(crate) fn rank_of(&self, vertex: VertexId) -> Option<u64> {
        let rank = |vertex: VertexId| u64::try_from(self[vertex].rank).ok();
        rank(vertex).or_else(|| rank(self.link(vertex).host?))
    }

    pub fn rack_of(&self, vertex: VertexId) -> Option<VertexId> {
        self.link(vertex).rack
    }

    /// Every shard but the trunk.
    pub fn shards(&self) -> impl ExactSizeIterator<Item = ShardId> + use<> {
        (1..self.regions.len() as u32).map(ShardId)
    }

    pub(crate) fn shard_of(&self, vertex: VertexId) -> ShardId {
        self.link(vertex).shard
    }

    pub fn shard_name(&self, shard: ShardId) -> &str {
        &self.region(shard).name
    }

    pub(crate) fn region(&self, shard: ShardId) -> &Region {
        &self.regions[shard.index()]
    }

    /// Sorts holds by shard and then by vertex, and joins those on one vertex.
    pub(crate) fn normalize(&self, resources: &mut Vec<ResourceUnits>) {
        resources.sort_unstable_by_key(|units| (self.shard_of(units.vertex), units.vertex));
        resources.dedup_by(|next, kept| {
            let same = next.vertex == kept.vertex;
            if same {
                kept.units =
                    self[kept.vertex].with(kept.units, next.units).min(self[kept.vertex].everything());
            }
            same
        });
    }

    /// Tidy holds, a shard at a time.
    pub(crate) fn by_shard<'a>(
        &'a self,
        resources: &'a [ResourceUnits],
    ) -> impl Iterator<Item = (ShardId, &'a [ResourceUnits])> {
        resources
            .chunk_by(|a, b| self.shard_of(a.vertex) == self.shard_of(b.vertex))
            .map(|chunk| (self.shard_of(chunk[0].vertex), chunk))
    }

    /// Those of some tidy holds that lie in one shard.
    pub(crate) fn in_shard<'a>(&self, resources: &'a [ResourceUnits], shard: ShardId) -> &'a [ResourceUnits] {
        let rest = &resources[resources.partition_point(|units| self.shard_of(units.vertex) < shard)..];
        &rest[..rest.partition_point(|units| self.shard_of(units.vertex) == shard)]
    }
}
