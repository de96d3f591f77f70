//! A request compiled against one graph, so that matching does no string work.

mod build;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use self::build::Builder;
use super::{MatchPolicy, Mixes, Weights};
use crate::graph::{Graph, ResourceType, ShardId, VertexId};
use crate::request::{Bundle, Count, HostSet, MAX_PARTS, PartId, PartKind, Request};

#[derive(Debug)]
pub struct Shape {
    pub(crate) request: Arc<Request>,
    pub(crate) levels: Vec<Level>,
    /// The top levels of each way to choose among xor-slots, in order of preference.
    pub(crate) variants: Vec<Vec<PartId>>,
    /// Why there are no variants, if there are none.
    pub(crate) obstacle: Option<String>,
    /// Whether two parts could want the same vertex, so that a match must remember its own picks.
    pub(crate) overlapping: bool,
    /// The kinds of cores and of memory, if each core comes with its part of its node's memory.
    pub(crate) memory_per_core: Option<(ResourceType, ResourceType)>,
    pub(crate) mixes: Mixes,
    allowed: Option<Allowed>,
}

#[derive(Debug)]
struct Allowed {
    hosts: HostSet,
    /// Whether each shard has any of them.
    shards: Vec<bool>,
    /// From the first shard that has any to the last.
    extent: Range<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Type(ResourceType),
    /// Here `Either` stands for or-slots: each instance is any one of its children.
    Bundle(Bundle),
}

/// How to read a request.
#[derive(Clone, Copy, Debug, Default)]
struct MatchOptions {
    /// Whether all sibling slots are or-slots. Otherwise only those with one label are.
    flexible: bool,
    /// Whether to answer as Fluxion does: note labels, and match no siblings that could want the same vertex.
    as_fluxion: bool,
    whole_nodes: bool,
    only_nodes: bool,
    no_outposts: bool,
}

/// One compiled part.
#[derive(Debug)]
pub(crate) struct Level {
    /// The part that it was made from. A part beneath xor-slots makes several levels.
    pub(crate) part: PartId,
    pub(crate) parent: Option<PartId>,
    pub(crate) target: Target,
    /// In the graph's own steps.
    pub(crate) count: Count,
    pub(crate) children: Vec<PartId>,
    pub(crate) deep: bool,
    pub(crate) exclusive: bool,
    /// Whether a match notes which resources it took, to print its label on them.
    pub(crate) labelled: bool,
    /// Whether it also takes everything beneath it.
    pub(crate) whole: bool,
    pub(crate) is_task_slot: bool,
    /// The kinds that a group's host must have as direct children.
    pub(crate) host_kinds: u128,
    /// The same for each of its or-slots.
    options: Vec<u128>,
    /// The least that one instance takes for itself alone.
    pub(crate) needs: SmallVec<[(ResourceType, u64); 4]>,
    /// Whether every instance uses a node.
    pub(crate) in_hosts: bool,
    /// Every kind at or beneath it, and whether two of its children share one.
    kinds: u128,
    pub(crate) members_overlap: bool,
    /// Whether it, or something in it, makes its slots one at a time.
    takes_turns: bool,
    pub(crate) weights: Weights,
}

impl Shape {
    /// Compiles a request as Fluxion reads it, with its simple traverser or its flexible one.
    pub(crate) fn new(
        graph: &Graph,
        request: Arc<Request>,
        policy: MatchPolicy,
        flexible: bool,
    ) -> Result<Self, String> {
        Self::compile(
            graph,
            request,
            MatchOptions {
                flexible,
                as_fluxion: true,
                whole_nodes: policy.whole_nodes,
                ..MatchOptions::default()
            },
        )
    }

    /// Compiles a request whose tasks will run: storage nodes have no agent, so it gets none unasked,
    /// and it never gets a Kubernetes node.
    pub fn runnable(graph: &Graph, request: Arc<Request>) -> Result<Self, String> {
        let named = request
            .parts
            .iter()
            .any(|part| matches!(&part.kind, PartKind::Resource(kind) if kind == "storage_node"));
        Self::compile(
            graph,
            request,
            MatchOptions {
                flexible: false,
                as_fluxion: false,
                whole_nodes: false,
                only_nodes: !named && graph.kind("storage_node").is_some(),
                no_outposts: graph.may_have_outposts(),
            },
        )
    }

    fn compile(graph: &Graph, request: Arc<Request>, reading: MatchOptions) -> Result<Self, String> {
        let in_order = (0..).zip(&request.parts).all(|(id, part)| part.parent < Some(id));
        if !(1..=MAX_PARTS).contains(&request.parts.len()) || !in_order {
            return Err(format!("a request must be a tree of between 1 and {MAX_PARTS} resource entries"));
        }
        let mut builder = Builder {
            graph,
            request: &request,
            reading,
            levels: Vec::with_capacity(request.parts.len()),
            obstacle: None,
        };
        let variants = builder.children(None, false)?;
        let Builder { levels, obstacle, .. } = builder;
        // One top level may lie inside what another takes whole, whatever their kinds.
        let overlapping = variants.iter().any(|roots| roots.len() > 1)
            || levels
                .iter()
                .any(|level| level.members_overlap || level.target == Target::Bundle(Bundle::Either));
        let constrained = reading.only_nodes || reading.no_outposts || !request.constraint.is_empty();
        let allowed = constrained.then(|| Allowed::new(graph, &request, reading)).transpose()?;
        let memory_per_core =
            graph.kind("core").zip(graph.kind("memory")).filter(|_| request.memory_per_core);
        let mixes = Mixes::default();
        Ok(Self { request, levels, variants, obstacle, overlapping, memory_per_core, mixes, allowed })
    }

    pub(crate) fn level(&self, part: PartId) -> &Level {
        &self.levels[usize::from(part)]
    }

    /// An estimate of how many instances of a part a shard with these amounts can offer.
    pub(crate) fn most_instances(&self, part: PartId, free: &[u64], totals: &[u64]) -> u64 {
        let level = self.level(part);
        // What is shared uses nothing up, but each instance still needs one of its own.
        let vertices = |level: &Level| match level.target {
            Target::Type(kind) => Some(totals[kind.index()]),
            Target::Bundle(_) => None,
        };
        let members = level.children.iter().filter_map(|&child| vertices(self.level(child)));
        let amounts = level.needs.iter().map(|(kind, need)| free[kind.index()] / need);
        amounts.chain(members).chain(vertices(level)).min().unwrap_or(1)
    }

    pub(crate) fn allows(&self, host: VertexId) -> bool {
        self.allowed.as_ref().is_none_or(|allowed| allowed.hosts.contains(host))
    }

    /// Whether the constraint leaves a part any chance in a shard.
    pub(crate) fn allows_shard(&self, part: PartId, shard: ShardId) -> bool {
        self.allowed
            .as_ref()
            .is_none_or(|allowed| allowed.shards[shard.index()] || !self.level(part).in_hosts)
    }

    /// Some shards, less those that lie before or after all that the constraint allows a part.
    pub(crate) fn narrow(&self, part: PartId, shards: Range<u32>) -> Option<Range<u32>> {
        let shards = match &self.allowed {
            Some(Allowed { extent, .. }) if self.level(part).in_hosts => {
                shards.start.max(extent.start)..shards.end.min(extent.end)
            }
            _ => shards,
        };
        (!shards.is_empty()).then_some(shards)
    }
}

impl Allowed {
    fn new(graph: &Graph, request: &Request, reading: MatchOptions) -> Result<Self, String> {
        let mut hosts = request.constraint.hosts(graph)?;
        let mut shards = vec![false; graph.shards().len() + 1];
        if reading.only_nodes || reading.no_outposts {
            let is_out = |host| (reading.only_nodes && !graph.is_node(host)) || graph.is_outpost(host);
            for &host in graph.hosts().iter().filter(|&&host| is_out(host)) {
                hosts.remove(host);
            }
        }
        let mut first = u32::MAX;
        let mut end = 0;
        for shard in hosts.iter(graph).map(|host| graph.shard_of(host)) {
            shards[shard.index()] = true;
            (first, end) = (first.min(shard.0), end.max(shard.0 + 1));
        }
        Ok(Self { hosts, shards, extent: first..end })
    }
}

impl Level {
    /// Whether this is a group whose members can be looked for beneath a vertex.
    pub(crate) fn is_hosted_by(&self, graph: &Graph, vertex: VertexId) -> bool {
        let link = graph.link(vertex);
        let has_members = link.child_kinds & self.host_kinds == self.host_kinds;
        match self.target {
            Target::Type(_) => false,
            Target::Bundle(Bundle::Slot) => has_members,
            Target::Bundle(Bundle::Either) => self.options.iter().any(|kinds| kinds & !link.child_kinds == 0),
            Target::Bundle(Bundle::OnNode) => link.host == Some(vertex) && graph.is_node(vertex),
            Target::Bundle(Bundle::InRack) => has_members && link.rack.is_some() && link.host.is_none(),
        }
    }

    pub(crate) fn may_fit(&self, free: &[u64]) -> bool {
        self.needs.iter().all(|(kind, need)| free[kind.index()] >= *need)
    }
}

/// Compiles each distinct request once. Equal requests get the same `Arc`.
#[derive(Debug)]
pub struct Shapes {
    graph: Arc<Graph>,
    known: HashMap<Arc<Request>, Arc<Shape>>,
}

impl Shapes {
    const CAPACITY: usize = 4096;

    pub fn new(graph: Arc<Graph>) -> Self {
        Self { graph, known: HashMap::new() }
    }

    pub fn get(&mut self, request: &Arc<Request>) -> Result<Arc<Shape>, String> {
        if let Some(shape) = self.known.get(request) {
            return Ok(shape.clone());
        }
        if self.known.len() == Self::CAPACITY {
            self.known.clear();
        }
        let shape = Arc::new(Shape::runnable(&self.graph, request.clone())?);
        self.known.insert(request.clone(), shape.clone());
        Ok(shape)
    }
}
