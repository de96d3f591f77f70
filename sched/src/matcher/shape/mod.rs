//! Shapes: requests compiled against one graph, so that matching does no string work.
//!
//! This file has the compiled form and the cache of shapes, and `build.rs` has the compiler. In the matcher,
//! a [`PartId`] usually indexes a shape's levels; `Level::part` leads back to the part of the request.

mod build;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use self::build::Builder;
use super::{MatchPolicy, Mixes, Weights};
use crate::graph::{Amounts, Graph, ResourceType, ShardId, VertexId};
use crate::request::{Bundle, Count, HostSet, MAX_PARTS, PartId, PartKind, Request};

/// A request compiled for one graph: a tree of levels, with resource types resolved, counts in base units,
/// and the constraint evaluated to a set of hosts.
#[derive(Debug)]
pub struct Shape {
    pub(crate) request: Arc<Request>,
    /// The levels of all the variants, with children before their parents.
    pub(crate) levels: Vec<Level>,
    /// The top levels of each variant, in order of preference. A variant is one way to choose among the
    /// request's xor-slots, so most shapes have exactly one.
    pub(crate) variants: Vec<Vec<PartId>>,
    /// The least amount of each resource type that a whole match takes exclusively. It is empty unless the
    /// shape has exactly one variant.
    pub(crate) needs: SmallVec<[(ResourceType, u64); 4]>,
    /// Why the request can match nothing, if `variants` is empty.
    pub(crate) obstacle: Option<String>,
    /// Whether two levels could want the same vertex. If so, a search must record its own picks as taken.
    pub(crate) overlapping: bool,
    /// The resource types of cores and of memory, if each core comes with its part of its node's memory.
    pub(crate) memory_per_core: Option<(ResourceType, ResourceType)>,
    pub(crate) mixes: Mixes,
    /// Whether some level asks for GPUs of one type.
    pub(crate) has_gpu_type: bool,
    /// The hosts that the job may use; `None` if it may use all of them.
    allowed: Option<Allowed>,
}

/// The hosts that a job may use, with indexes that let a search skip the other shards.
#[derive(Debug)]
struct Allowed {
    hosts: HostSet,
    /// For each shard, whether it has an allowed host.
    shards: Vec<bool>,
    /// The range of shard ids from the first shard with an allowed host to the last.
    extent: Range<u32>,
}

/// What a level asks for: resources of one type, or bundles of its child levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Type(ResourceType),
    /// In a level, `Bundle::XorSlot` stands for or-slots: each instance is any one of the level's children.
    Bundle(Bundle),
}

/// The options that decide how a request is compiled.
#[derive(Clone, Copy, Debug, Default)]
struct MatchOptions {
    /// Whether all sibling slots are or-slots, as in Fluxion's flexible traverser. Otherwise only sibling
    /// slots with the same label are.
    flexible: bool,
    /// Whether to answer as Fluxion does: record labels for printing, and refuse siblings that could want the
    /// same vertex.
    as_fluxion: bool,
    /// Whether the match policy gives a job whole nodes.
    whole_nodes: bool,
    /// Whether to rule out storage nodes.
    only_nodes: bool,
    /// Whether to rule out Kubernetes nodes.
    no_kubernetes_nodes: bool,
}

/// One compiled part of a request: a count of resources or bundles, each of which must contain the child
/// levels.
#[derive(Debug)]
pub(crate) struct Level {
    /// The part of the request that the level was made from. A part with xor-slots beneath it makes one level
    /// for each variant.
    pub(crate) part: PartId,
    pub(crate) parent: Option<PartId>,
    pub(crate) target: Target,
    /// For GPUs, the type that they must have. `None` allows any.
    pub(crate) gpu_type: Option<ResourceType>,
    /// How much the level asks for: base units of a resource type, or a number of bundles.
    pub(crate) count: Count,
    pub(crate) children: Vec<PartId>,
    /// Whether an instance may lie at any depth beneath its parent's vertex, and not only as a direct child.
    pub(crate) deep: bool,
    /// Whether the job takes the matched resource for itself. Otherwise other jobs may use it too.
    pub(crate) exclusive: bool,
    /// Whether a match notes which resources the level matched, so that its label can be printed on them.
    pub(crate) labelled: bool,
    /// Whether the job also takes everything beneath the matched resource.
    pub(crate) whole: bool,
    /// Whether tasks run on each instance.
    pub(crate) is_task_slot: bool,
    /// For a bundle, the set of resource types that a vertex must have as direct children to form it. For
    /// or-slots, it is the union of their sets.
    pub(crate) required_child_types: u128,
    /// For a level of or-slots, the `required_child_types` of each or-slot. Otherwise it is empty.
    or_slot_child_types: Vec<u128>,
    /// The least amount of each resource type that one instance takes exclusively. A search compares these
    /// amounts with free counts to skip subtrees.
    pub(crate) needs: SmallVec<[(ResourceType, u64); 4]>,
    /// Whether every instance uses a host, so that the job's constraint applies to it.
    pub(crate) in_hosts: bool,
    /// The set of the resource types of this level and of all the levels beneath it.
    types: u128,
    /// Whether two child levels have a resource type in common, and so could want the same vertex.
    pub(crate) children_overlap: bool,
    /// Whether this level, or a level beneath it, makes its slots one at a time.
    is_one_at_a_time: bool,
    pub(crate) weights: Weights,
}

impl Shape {
    /// Compiles a request as Fluxion reads it, with Fluxion's simple traverser or its `flexible` one.
    pub(crate) fn new(
        graph: &Graph,
        request: Arc<Request>,
        policy: MatchPolicy,
        flexible: bool,
    ) -> Result<Self, String> {
        let options = MatchOptions {
            flexible,
            as_fluxion: true,
            whole_nodes: policy.whole_nodes,
            ..MatchOptions::default()
        };
        Self::compile(graph, request, options)
    }

    /// Compiles the request of a job whose tasks will run on agents. The job never gets a Kubernetes node.
    /// Storage nodes have no agent, so it gets one only if the request names that type.
    pub fn runnable(graph: &Graph, request: Arc<Request>) -> Result<Self, String> {
        let names_storage_node = request
            .parts
            .iter()
            .any(|part| matches!(&part.kind, PartKind::Resource(kind) if kind == "storage_node"));
        let options = MatchOptions {
            flexible: false,
            as_fluxion: false,
            whole_nodes: false,
            only_nodes: !names_storage_node && graph.type_named("storage_node").is_some(),
            no_kubernetes_nodes: graph.may_have_kubernetes_nodes(),
        };
        Self::compile(graph, request, options)
    }

    fn compile(graph: &Graph, request: Arc<Request>, options: MatchOptions) -> Result<Self, String> {
        let in_order = (0..).zip(&request.parts).all(|(id, part)| part.parent < Some(id));
        if !(1..=MAX_PARTS).contains(&request.parts.len()) || !in_order {
            return Err(format!("a request must be a tree of between 1 and {MAX_PARTS} resource entries"));
        }
        let mut builder = Builder {
            graph,
            request: &request,
            options,
            levels: Vec::with_capacity(request.parts.len()),
            obstacle: None,
        };
        let variants = builder.children(None, false)?;
        let Builder { levels, obstacle, .. } = builder;
        // Several top levels always count as overlapping: one may lie inside what another takes whole,
        // whatever their types.
        let overlapping = variants.iter().any(|roots| roots.len() > 1)
            || levels
                .iter()
                .any(|level| level.children_overlap || level.target == Target::Bundle(Bundle::XorSlot));
        let constrained = options.only_nodes || options.no_kubernetes_nodes || !request.constraint.is_empty();
        let allowed = if constrained { Some(Allowed::new(graph, &request, options)?) } else { None };
        let memory_per_core = if request.memory_per_core {
            graph.type_named("core").zip(graph.type_named("memory"))
        } else {
            None
        };
        let mixes = Mixes::default();
        let has_gpu_type = request.gpu_type().is_some();
        let mut needs = Amounts::default();
        if let [roots] = &variants[..] {
            for level in roots.iter().map(|&root| &levels[usize::from(root)]) {
                let (fewest_instances, _) = level.instances(graph);
                for &(kind, need) in &level.needs {
                    needs.put(kind, need.saturating_mul(fewest_instances));
                }
            }
        }
        Ok(Self {
            request,
            needs: needs.iter().collect(),
            levels,
            variants,
            obstacle,
            overlapping,
            memory_per_core,
            mixes,
            has_gpu_type,
            allowed,
        })
    }

    pub(crate) fn level(&self, part: PartId) -> &Level {
        &self.levels[usize::from(part)]
    }

    /// Estimates how many instances of a level a shard can offer, from its free and total amounts of each
    /// resource type.
    pub(crate) fn estimate_instances(&self, part: PartId, free: &[u64], totals: &[u64]) -> u64 {
        let level = self.level(part);
        // A shared resource is not used up, but each instance still needs a different one.
        let vertices = |level: &Level| match level.target {
            Target::Type(kind) => Some(totals[kind.index()]),
            Target::Bundle(_) => None,
        };
        let children = level.children.iter().filter_map(|&child| vertices(self.level(child)));
        let amounts = level.needs.iter().map(|(kind, need)| free[kind.index()] / need);
        amounts.chain(children).chain(vertices(level)).min().unwrap_or(1)
    }

    /// Whether these amounts, by resource type, are enough for a whole match.
    pub(crate) fn may_fit(&self, free: &[u64]) -> bool {
        self.needs.iter().all(|(kind, need)| free[kind.index()] >= *need)
    }

    /// Whether the job may use a host.
    pub(crate) fn allows(&self, host: VertexId) -> bool {
        self.allowed.as_ref().is_none_or(|allowed| allowed.hosts.contains(host))
    }

    /// Whether the job's constraint lets a shard have an instance of a level. A level that needs no host is
    /// allowed in every shard.
    pub(crate) fn allows_shard(&self, part: PartId, shard: ShardId) -> bool {
        self.allowed
            .as_ref()
            .is_none_or(|allowed| allowed.shards[shard.index()] || !self.level(part).in_hosts)
    }

    /// Trims a range of shards to the extent in which the job's constraint allows a level; `None` if nothing
    /// is left.
    pub(crate) fn narrow(&self, part: PartId, shards: Range<u32>) -> Option<Range<u32>> {
        let shards = match &self.allowed {
            Some(Allowed { extent, .. }) if self.level(part).in_hosts => {
                shards.start.max(extent.start)..shards.end.min(extent.end)
            }
            _ => shards,
        };
        if shards.is_empty() { None } else { Some(shards) }
    }
}

impl Allowed {
    fn new(graph: &Graph, request: &Request, options: MatchOptions) -> Result<Self, String> {
        let mut hosts = request.constraint.hosts(graph)?;
        let mut shards = vec![false; graph.shards().len() + 1];
        if options.only_nodes || options.no_kubernetes_nodes {
            let is_out =
                |host| (options.only_nodes && !graph.is_node(host)) || graph.is_kubernetes_node(host);
            for &host in graph.hosts().iter().filter(|&&host| is_out(host)) {
                hosts.remove(host);
            }
        }
        let mut first = u32::MAX;
        let mut end = 0;
        for shard in hosts.iter(graph).map(|host| graph.shard_of(host)) {
            shards[shard.index()] = true;
            first = first.min(shard.0);
            end = end.max(shard.0 + 1);
        }
        Ok(Self { hosts, shards, extent: first..end })
    }
}

impl Level {
    /// Whether this level is a bundle that can be formed from the resources beneath a vertex. It looks at
    /// what the vertex is and has as children, not at what is free.
    pub(crate) fn can_form_under(&self, graph: &Graph, vertex: VertexId) -> bool {
        let link = graph.link(vertex);
        let has_children = link.child_types & self.required_child_types == self.required_child_types;
        match self.target {
            Target::Type(_) => false,
            Target::Bundle(Bundle::Slot) => has_children,
            Target::Bundle(Bundle::XorSlot) => {
                self.or_slot_child_types.iter().any(|types| types & !link.child_types == 0)
            }
            Target::Bundle(Bundle::OnNode) => link.host == Some(vertex) && graph.is_node(vertex),
            Target::Bundle(Bundle::InRack) => has_children && link.rack.is_some() && link.host.is_none(),
        }
    }

    /// Whether these amounts, by resource type, are enough for one instance.
    pub(crate) fn may_fit(&self, free: &[u64]) -> bool {
        self.needs.iter().all(|(kind, need)| free[kind.index()] >= *need)
    }
}

/// A cache of the shapes for one graph. Equal requests get the same `Arc`, until the cache fills up and is
/// emptied.
#[derive(Debug)]
pub struct Shapes {
    graph: Arc<Graph>,
    known: HashMap<Arc<Request>, Arc<Shape>>,
    /// The same by a request's address, which is far cheaper to look up. Each entry keeps its request alive,
    /// so that no other request can get that address.
    by_address: FxHashMap<usize, (Arc<Request>, Arc<Shape>)>,
}

impl Shapes {
    const CAPACITY: usize = 4096;

    pub fn new(graph: Arc<Graph>) -> Self {
        Self { graph, known: HashMap::new(), by_address: FxHashMap::default() }
    }

    /// The shape of a request, compiled with [`Shape::runnable`] unless it is in the cache.
    pub fn get(&mut self, request: &Arc<Request>) -> Result<Arc<Shape>, String> {
        let address = Arc::as_ptr(request).addr();
        if let Some((_, shape)) = self.by_address.get(&address) {
            return Ok(shape.clone());
        }
        // A request that nothing else points to was made for this call, and will not come again. The ledger's own
        // requests have a weak pointer.
        let may_come_again = Arc::strong_count(request) > 1 || Arc::weak_count(request) > 0;
        let shape = self.get_by_content(request)?;
        if self.by_address.len() == Self::CAPACITY {
            self.by_address.clear();
        }
        if may_come_again {
            self.by_address.insert(address, (request.clone(), shape.clone()));
        }
        Ok(shape)
    }

    fn get_by_content(&mut self, request: &Arc<Request>) -> Result<Arc<Shape>, String> {
        if let Some(shape) = self.known.get(request) {
            return Ok(shape.clone());
        }
        if self.known.len() == Self::CAPACITY {
            self.known.clear();
            self.by_address.clear();
        }
        let shape = Arc::new(Shape::runnable(&self.graph, request.clone())?);
        self.known.insert(request.clone(), shape.clone());
        Ok(shape)
    }
}
