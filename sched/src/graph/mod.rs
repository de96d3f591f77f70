//! The cluster's hardware as a tree of resources, such as cluster, rack, node, socket and core.
//!
//! A [`Graph`] never changes. Which job has which resources is recorded apart from it, in the matcher's
//! shards. These words recur here and in the matcher:
//!
//! - A **vertex** is a branch, which may have children; a divisible pool, such as memory; or a bitmap of up
//!   to 64 sibling leaves, such as `core[0-63]`. See [`Sharing`].
//! - An **offset** picks one leaf of a bitmap. A branch or a pool has only the offset 0.
//! - **Units** are a `u64` that selects part of a vertex: bits of a bitmap, or an amount of a pool. A list
//!   of [`ResourceUnits`] is **normalized** if it is sorted by shard and vertex, with one entry per vertex.
//! - Amounts are whole numbers of a type's **base unit**, such as a MiB of memory or a millicore.
//! - A **host** is a node or a storage node.
//! - A **shard** is one rack, or up to 32 hosts that lie outside any rack. The **trunk** is the shard with
//!   everything above those.
//!
//! | File | Contents |
//! | --- | --- |
//! | `mod.rs` | [`Graph`], its ids and its lookups |
//! | `inventory.rs` | [`Inventory`], the list of vertices that is stored in the log |
//! | `index.rs` | Validating an inventory, and building a graph's indexes and shards from it |
//! | `edit.rs` | Making a new graph with resources added or removed |
//! | `paths.rs` | Paths such as `/cluster0/rack0/node1`, and the rules for node names |
//! | `amounts.rs`, `usage.rs` | Totals by resource type |
//! | `gpu_types.rs` | Types of GPU, such as `a100` |
//! | `hardware.rs` | The hardware that an agent detects, compared with the inventory |

mod amounts;
mod edit;
mod gpu_types;
mod hardware;
mod index;
mod inventory;
mod paths;
mod usage;

use std::collections::BTreeMap;
use std::ops::{Index, Range, RangeInclusive};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use self::amounts::Amounts;
pub(crate) use self::gpu_types::GPU_TYPE;
pub use self::gpu_types::parse_gpu_type;
pub use self::hardware::Hardware;
pub(crate) use self::index::MAX_DEPTH;
pub use self::inventory::{Inventory, Sharing, Vertex};
pub(crate) use self::inventory::{MAX_NAME, MAX_VERTICES, NewVertex, split_name, too_many_vertices};
pub(crate) use self::paths::check_node_name;
pub use self::usage::Usage;
use crate::text::units;

/// The resource types of hosts. Flux gives hosts a broker rank, and a job's constraints apply to them.
const HOST_TYPES: [&str; 2] = ["node", "storage_node"];
/// The resource types that count as a rack.
const RACK_TYPES: [&str; 2] = ["rack", "chassis"];
/// The limit on resource types in a graph, so that a set of types fits in one `u128`.
pub(crate) const MAX_TYPES: usize = 128;

/// The position of a vertex in its inventory. It stays valid when the graph grows or shrinks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct VertexId(pub(crate) u32);

/// A resource type, such as `core` or `gpu`, as a position in its graph's table of types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ResourceType(pub(crate) u8);

/// Identifies a shard of the graph: the trunk, a rack, or a batch of hosts outside any rack.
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

    /// This type's bit in a `u128` that represents a set of types.
    pub(crate) fn bit(self) -> u128 {
        1 << self.0
    }
}

impl ShardId {
    /// The shard with everything above the racks. The allocator searches the trunk itself, without a rack
    /// shard actor.
    pub(crate) const TRUNK: Self = Self(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A part of one vertex, as granted to a job or marked down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ResourceUnits {
    pub vertex: VertexId,
    /// A bitmap of leaves, an amount of a pool, or 1 for a branch, according to the vertex's [`Sharing`].
    pub units: u64,
}

/// An inventory with the indexes that matching needs.
#[derive(Debug)]
pub struct Graph {
    pub(crate) inventory: Inventory,
    /// The indexes of each vertex, by vertex id.
    links: Vec<Link>,
    /// The children of every vertex, with siblings side by side. `Link::children` is a range of this list.
    children: Vec<VertexId>,
    /// For each branch, a row with the amount of every resource type beneath it.
    totals: Vec<u64>,
    /// Facts about each resource type, by the type's index.
    type_facts: Vec<TypeFacts>,
    /// The vertices of each shard, by shard id. The trunk comes first.
    regions: Vec<Region>,
    /// The resource type named `node`, if the graph has one.
    node_type: Option<ResourceType>,
    /// For each branch that is a second parent, the children that its cross edges lead to. The first parent
    /// of such a child is elsewhere in the tree.
    cross_children: BTreeMap<VertexId, Vec<VertexId>>,
    /// The branch vertices of each resource type, by the type's index.
    branches: Vec<Vec<VertexId>>,
    hosts: Vec<VertexId>,
    /// The hosts with each name. Several ranks may share a name.
    by_name: FxHashMap<String, SmallVec<[VertexId; 1]>>,
    /// Each host that has a broker rank, sorted by rank. Several hosts may share a rank.
    by_rank: Vec<(u64, VertexId)>,
    /// For each vertex of GPUs that have a type, the resource type that counts them by it.
    gpu_types: BTreeMap<VertexId, ResourceType>,
}

/// The indexes of one vertex: where it lies in the tree and in its shard.
#[derive(Clone, Debug)]
pub(crate) struct Link {
    /// Where the vertex's children are in `Graph::children`.
    children: Range<u32>,
    /// The vertex's row in `Graph::totals`. It is meaningful only for a branch.
    row: u32,
    pub(crate) shard: ShardId,
    /// The vertex's position among the vertices of its shard.
    pub(crate) cell: u32,
    /// The outermost host that contains the vertex, which may be the vertex itself.
    pub(crate) host: Option<VertexId>,
    /// The outermost rack that contains the vertex, which may be the vertex itself.
    pub(crate) rack: Option<VertexId>,
    /// The lowest id of a host that is at, above or beneath the vertex; `u32::MAX` if there is no such host.
    pub(crate) lowest_host: u32,
    /// The highest id of a host that is at, above or beneath the vertex or any of its earlier siblings. A
    /// search from last to first uses it to bound the scores of all the siblings that it has yet to visit.
    pub(crate) highest_host: u32,
    /// The vertex's position among its siblings.
    pub(crate) position: u32,
    /// The vertex's position in a walk of the tree that visits children before their parent.
    pub(crate) postorder: u32,
    /// How many ancestors the vertex has.
    pub(crate) depth: u8,
    /// The set of the resource types of the vertex's direct children, including those of cross edges.
    pub(crate) child_types: u128,
    /// Whether the vertex, or a vertex beneath it, is the second parent of some resource.
    pub(crate) has_cross_edges: bool,
}

/// What is true of all the vertices of one resource type. The matcher uses these facts to bound its search.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TypeFacts {
    /// Whether every vertex of the type is a host or lies inside one.
    pub(crate) only_in_hosts: bool,
    /// The most that rounding an amount up to whole resources can add to it, in base units.
    pub(crate) waste: u64,
    /// Whether some vertex of the type is a host or lies inside one.
    pub(crate) any_in_hosts: bool,
    pub(crate) is_host: bool,
    /// Whether some host of this type lies inside another host.
    pub(crate) hosts_nest: bool,
    pub(crate) only_branches: bool,
    /// The size of the smallest piece that can be granted, in base units.
    pub(crate) smallest: u64,
    /// The size of the largest single resource, in base units.
    pub(crate) largest: u64,
    /// An upper bound on how many resources of the type are direct children of one vertex.
    pub(crate) max_siblings: u64,
    /// The lowest id of a resource of the type, as [`id_key`] gives it.
    pub(crate) lowest_id: u32,
    /// The highest id of a resource of the type, as [`id_key`] gives it.
    pub(crate) highest_id: u32,
}

/// The part of the graph that belongs to one shard.
#[derive(Debug, Default)]
pub(crate) struct Region {
    name: String,
    /// The shard's topmost vertices, which are adjacent siblings.
    pub(crate) roots: Vec<VertexId>,
    /// All of the shard's vertices, with parents before children.
    pub(crate) vertices: Vec<VertexId>,
    /// The amount of each resource type in the shard.
    pub(crate) totals: Vec<u64>,
    /// The range of shard ids, including this shard's, whose roots are siblings with no trunk vertex between
    /// them. A search can skip over the full shards of this range in one move.
    pub(crate) adjacent_shards: Range<u32>,
}

/// Converts a resource's id to the number that match policies order by. Clamping keeps sums of ids from
/// overflowing.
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

    /// Whether the id is in range. The vertex may have been removed.
    pub(crate) fn contains(&self, vertex: VertexId) -> bool {
        vertex.index() < self.links.len()
    }

    /// Every vertex id, including those of removed vertices, with parents before children.
    pub fn vertices(&self) -> impl DoubleEndedIterator<Item = VertexId> + ExactSizeIterator + use<> {
        (0..self.links.len() as u32).map(VertexId)
    }

    /// The vertices that have not been removed.
    pub(crate) fn present(&self) -> impl DoubleEndedIterator<Item = VertexId> {
        self.vertices().filter(|&vertex| self[vertex].everything() != 0)
    }

    /// A vertex and everything beneath it, with parents before children.
    pub(crate) fn subtree(&self, root: VertexId) -> impl Iterator<Item = VertexId> {
        let mut stack = SmallVec::<[VertexId; 16]>::from_slice(&[root]);
        std::iter::from_fn(move || {
            let vertex = stack.pop()?;
            stack.extend(self.children(vertex).iter().rev().copied());
            Some(vertex)
        })
    }

    /// The resources that have this vertex as their second parent.
    pub(crate) fn cross_children(&self, vertex: VertexId) -> &[VertexId] {
        self.cross_children.get(&vertex).map_or(&[], Vec::as_slice)
    }

    /// The branch vertices of a resource type.
    pub(crate) fn branches(&self, kind: ResourceType) -> &[VertexId] {
        &self.branches[kind.index()]
    }

    /// The units that cover the whole of a vertex.
    pub(crate) fn all_of(&self, vertex: VertexId) -> ResourceUnits {
        ResourceUnits { vertex, units: self[vertex].everything() }
    }

    /// The vertex's path in Flux's containment subsystem. `None` unless this graph is the tree of another
    /// subsystem and the vertex has such a path.
    pub(crate) fn alias(&self, vertex: VertexId) -> Option<&str> {
        let aliases = &self.inventory.aliases;
        aliases.binary_search_by_key(&vertex, |(vertex, _)| *vertex).ok().map(|found| &*aliases[found].1)
    }

    /// The unit that a request for this type counts in, such as `GiB`. It is empty for a plain count.
    pub(crate) fn unit(&self, kind: ResourceType) -> &str {
        &self.inventory.types[kind.index()].unit
    }

    pub(crate) fn link(&self, vertex: VertexId) -> &Link {
        &self.links[vertex.index()]
    }

    /// A vertex's children in matching order: by the lowest host id at or beneath each child, then by id.
    pub(crate) fn children(&self, vertex: VertexId) -> &[VertexId] {
        let range = &self.link(vertex).children;
        &self.children[range.start as usize..range.end as usize]
    }

    /// The vertex, then its ancestors.
    pub fn ancestors(&self, vertex: VertexId) -> impl Iterator<Item = VertexId> {
        std::iter::successors(Some(vertex), |&vertex| self[vertex].parent)
    }

    /// The amount of every resource type beneath a branch, by the type's index.
    pub(crate) fn totals(&self, branch: VertexId) -> &[u64] {
        let width = self.type_facts.len();
        &self.totals[self.link(branch).row as usize * width..][..width]
    }

    pub(crate) fn resource_types(&self) -> impl ExactSizeIterator<Item = ResourceType> + use<> {
        (0..self.type_facts.len() as u8).map(ResourceType)
    }

    /// Looks a resource type up by its name.
    pub(crate) fn type_named(&self, name: &str) -> Option<ResourceType> {
        self.inventory.named(name)
    }

    /// The error message for a request that names a resource type which the graph does not have.
    pub(crate) fn unknown_type_message(&self, name: &str) -> String {
        let known: Vec<_> = self.resource_types().map(|kind| self.type_name(kind)).collect();
        format!("the machine has no `{name}`; ask only for what it has: {}", known.join(", "))
    }

    pub fn type_name(&self, kind: ResourceType) -> &str {
        &self.inventory.types[kind.index()].name
    }

    pub(crate) fn facts(&self, kind: ResourceType) -> TypeFacts {
        self.type_facts[kind.index()]
    }

    /// How many base units make one of the units that requests count in: 1024 for a pool that is counted in
    /// GiB and granted by the MiB.
    pub fn base_units_per_unit(&self, kind: ResourceType) -> u64 {
        self.inventory.types[kind.index()].base_units
    }

    /// The bytes in one base unit; `None` if the type is not measured in bytes.
    pub fn base_unit_bytes(&self, kind: ResourceType) -> Option<u64> {
        self.inventory.types[kind.index()].base_unit_bytes()
    }

    /// Formats an amount with its resource type, for people: `4 cores`, `10 GiB of ssd`.
    pub(crate) fn describe(&self, kind: ResourceType, amount: u64) -> String {
        let name = self.type_name(kind);
        let quantity = self.quantity(kind, amount);
        if self.base_unit_bytes(kind).is_some() || !self.unit(kind).is_empty() {
            format!("{quantity} of {name}")
        } else if amount == self.base_units_per_unit(kind) || name.ends_with('s') {
            format!("{quantity} {name}")
        } else {
            format!("{quantity} {name}s")
        }
    }

    /// Formats an amount without the name of its resource type: `4`, `10 GiB`.
    pub(crate) fn quantity(&self, kind: ResourceType, amount: u64) -> String {
        match self.base_unit_bytes(kind) {
            Some(bytes) => units::format_size(amount.saturating_mul(bytes)),
            None if self.base_units_per_unit(kind) > 1 => {
                (amount as f64 / self.base_units_per_unit(kind) as f64).to_string()
            }
            None => format!("{amount} {}", self.unit(kind)).trim_end().to_owned(),
        }
    }

    /// The racks that are not inside another rack.
    pub(crate) fn racks(&self) -> impl Iterator<Item = VertexId> {
        self.present().filter(|&vertex| self.rack_of(vertex) == Some(vertex))
    }

    /// The resource type of the outermost racks; `None` if the graph has no racks.
    pub(crate) fn rack_type(&self) -> Option<ResourceType> {
        self.present().find_map(|vertex| self.link(vertex).rack).map(|rack| self[rack].kind)
    }

    /// Every node and storage node.
    pub(crate) fn hosts(&self) -> &[VertexId] {
        &self.hosts
    }

    /// The hosts of type `node`. Each has an agent, or belongs to Kubernetes.
    pub fn nodes(&self) -> impl Iterator<Item = VertexId> {
        self.hosts.iter().copied().filter(|&host| self.is_node(host))
    }

    pub(crate) fn is_node(&self, vertex: VertexId) -> bool {
        Some(self[vertex].kind) == self.node_type
    }

    /// Looks a node up by its name.
    pub fn node(&self, name: &str) -> Option<VertexId> {
        self.hosts_named(name).iter().copied().find(|&host| self.is_node(host))
    }

    pub(crate) fn hosts_named(&self, name: &str) -> &[VertexId] {
        self.by_name.get(name).map_or(&[], SmallVec::as_slice)
    }

    /// The entries of `by_rank` whose ranks lie in a range.
    fn ranked(&self, ranks: &RangeInclusive<u64>) -> &[(u64, VertexId)] {
        let rest = &self.by_rank[self.by_rank.partition_point(|(rank, _)| rank < ranks.start())..];
        &rest[..rest.iter().take_while(|(rank, _)| rank <= ranks.end()).count()]
    }

    pub(crate) fn hosts_ranked(&self, ranks: RangeInclusive<u64>) -> impl Iterator<Item = VertexId> {
        self.ranked(&ranks).iter().map(|(_, host)| *host)
    }

    /// Whether every rank in a range belongs to some host.
    pub(crate) fn has_ranks(&self, ranks: RangeInclusive<u64>) -> bool {
        self.ranked(&ranks).chunk_by(|a, b| a.0 == b.0).map(|hosts| hosts[0].0).eq(ranks)
    }

    /// The node that a vertex is or lies inside, whose agent is responsible for it. `None` for a vertex
    /// outside any node, such as a rack's SSD.
    pub(crate) fn node_of(&self, vertex: VertexId) -> Option<VertexId> {
        self.link(vertex).host.filter(|&host| self.is_node(host))
    }

    /// The nodes that some resources lie on, sorted and without repeats.
    pub(crate) fn nodes_of(&self, resources: impl Iterator<Item = ResourceUnits>) -> Vec<VertexId> {
        let mut nodes: Vec<VertexId> = resources.filter_map(|units| self.node_of(units.vertex)).collect();
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    /// The broker rank that a vertex is released with: the vertex's own, or else that of its host.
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

    /// Sorts resources by shard and then by vertex, and merges the entries for the same vertex.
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

    /// Whether two normalized lists of resources have nothing to do with each other: neither has anything in the
    /// trunk, and in each shard that they share, both lie wholly in hosts, and in none of the same.
    pub(crate) fn are_on_different_hosts(&self, some: &[ResourceUnits], others: &[ResourceUnits]) -> bool {
        let is_beneath_trunk = |resources| self.in_shard(resources, ShardId::TRUNK).is_empty();
        let host = |units: &ResourceUnits| self.link(units.vertex).host;
        let differs =
            |one, other| matches!((host(one), host(other)), (Some(one), Some(other)) if one != other);
        is_beneath_trunk(some)
            && is_beneath_trunk(others)
            && self.by_shard(some).all(|(shard, some)| {
                let others = self.in_shard(others, shard);
                some.iter().all(|one| others.iter().all(|other| differs(one, other)))
            })
    }

    /// Splits a normalized list of resources into one slice for each shard.
    pub(crate) fn by_shard<'a>(
        &'a self,
        resources: &'a [ResourceUnits],
    ) -> impl Iterator<Item = (ShardId, &'a [ResourceUnits])> {
        resources
            .chunk_by(|a, b| self.shard_of(a.vertex) == self.shard_of(b.vertex))
            .map(|chunk| (self.shard_of(chunk[0].vertex), chunk))
    }

    /// The slice of a normalized list of resources that lies in one shard.
    pub(crate) fn in_shard<'a>(&self, resources: &'a [ResourceUnits], shard: ShardId) -> &'a [ResourceUnits] {
        let rest = &resources[resources.partition_point(|units| self.shard_of(units.vertex) < shard)..];
        &rest[..rest.partition_point(|units| self.shard_of(units.vertex) == shard)]
    }
}
