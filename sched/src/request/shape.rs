//! A request compiled against one graph, so that matching does no string work.

use std::collections::HashMap;
use std::sync::Arc;

use smallvec::SmallVec;

use super::constraint::HostSet;
use super::{Count, Group, Part, PartId, Request, What};
use crate::graph::{Graph, Kind, ShardId, VertexId};
use crate::text::units;

pub(super) const MAX_PARTS: usize = 128;

#[derive(Debug)]
pub struct Shape {
    pub(crate) request: Arc<Request>,
    pub(crate) levels: Vec<Level>,
    pub(crate) roots: Vec<PartId>,
    /// Whether two parts could want the same vertex, so that a match must remember its own picks.
    pub(crate) overlapping: bool,
    allowed: Option<Allowed>,
}

#[derive(Debug)]
struct Allowed {
    hosts: HostSet,
    /// Whether each shard has any of them.
    shards: Vec<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Kind(Kind),
    Group(Group),
}

/// One compiled part.
#[derive(Debug)]
pub(crate) struct Level {
    pub(crate) target: Target,
    /// In the graph's own steps.
    pub(crate) count: Count,
    pub(crate) children: Vec<PartId>,
    pub(crate) deep: bool,
    pub(crate) exclusive: bool,
    /// Whether it also takes everything beneath it.
    pub(crate) whole: bool,
    pub(crate) seat: bool,
    /// The kinds that a group's host must have as direct children.
    pub(crate) host_kinds: u128,
    /// The least that one instance takes for itself alone.
    pub(crate) needs: SmallVec<[(Kind, u64); 4]>,
    /// Whether every instance uses a node.
    pub(crate) in_hosts: bool,
}

impl Shape {
    /// Compiles a request as Fluxion reads it.
    pub fn new(graph: &Graph, request: Arc<Request>) -> Result<Self, String> {
        Self::compile(graph, request, false)
    }

    /// Compiles a request whose tasks will run: storage nodes have no agent, so it gets none unasked.
    pub fn runnable(graph: &Graph, request: Arc<Request>) -> Result<Self, String> {
        let named = request
            .parts
            .iter()
            .any(|part| matches!(&part.what, What::Resource(kind) if kind == "storage_node"));
        Self::compile(graph, request, !named && graph.kind("storage_node").is_some())
    }

    fn compile(graph: &Graph, request: Arc<Request>, only_nodes: bool) -> Result<Self, String> {
        if !(1..=MAX_PARTS).contains(&request.parts.len()) {
            return Err(format!("a request needs between 1 and {MAX_PARTS} resource entries"));
        }
        let (mut levels, mut roots) = (Vec::<Level>::new(), Vec::new());
        for (id, part) in (0..).zip(&request.parts) {
            let inherited = match part.parent {
                None => {
                    roots.push(id);
                    false
                }
                Some(parent) => {
                    let parent = levels.get_mut(usize::from(parent)).ok_or("the request is not a tree")?;
                    parent.children.push(id);
                    parent.exclusive
                }
            };
            levels.push(Level::new(graph, part, inherited)?);
        }
        for id in (0..levels.len()).rev() {
            let (above, below) = levels.split_at_mut(id + 1);
            above[id].gather(graph, |child| &below[usize::from(child) - id - 1])?;
        }
        let allowed =
            (only_nodes || !request.constraint.is_empty()).then(|| Allowed::new(graph, &request, only_nodes));
        let overlapping = roots.len() > 1 || levels.iter().any(|level| level.children_overlap(&levels));
        Ok(Self { allowed: allowed.transpose()?, request, levels, roots, overlapping })
    }

    pub(crate) fn level(&self, part: PartId) -> &Level {
        &self.levels[usize::from(part)]
    }

    /// An estimate of how many instances of a part a shard with these amounts can offer.
    pub(crate) fn most_instances(&self, part: PartId, free: &[u64], totals: &[u64]) -> u64 {
        let level = self.level(part);
        // What is shared uses nothing up, but each instance still needs one of its own.
        let vertices = |level: &Level| match level.target {
            Target::Kind(kind) => Some(totals[kind.index()]),
            Target::Group(_) => None,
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
}

impl Allowed {
    fn new(graph: &Graph, request: &Request, only_nodes: bool) -> Result<Self, String> {
        let mut hosts = request.constraint.hosts(graph)?;
        let mut shards = vec![false; graph.shards().len() + 1];
        for &host in graph.hosts() {
            if only_nodes && !graph.is_node(host) {
                hosts.remove(host);
            } else if hosts.contains(host) {
                shards[graph.shard_of(host).index()] = true;
            }
        }
        Ok(Self { hosts, shards })
    }
}

impl Level {
    fn new(graph: &Graph, part: &Part, inherited: bool) -> Result<Self, String> {
        let mut count = part.count.clone().check()?;
        let target = match &part.what {
            What::Group(group) => Target::Group(*group),
            What::Resource(name) => {
                let kind = graph.kind(name).ok_or_else(|| {
                    let known: Vec<_> = graph.kinds().map(|kind| graph.kind_name(kind)).collect();
                    format!("the machine has no `{name}`; ask only for what it has: {}", known.join(", "))
                })?;
                if inherited && part.exclusive == Some(false) {
                    return Err(format!(
                        "`{name}` cannot be shared inside something exclusive; drop `exclusive: false`"
                    ));
                }
                count = in_steps(graph, kind, &count, part.unit.as_deref());
                Target::Kind(kind)
            }
        };
        let is_slot = matches!(target, Target::Group(Group::Slot | Group::OnNode));
        Ok(Self {
            target,
            count,
            children: Vec::new(),
            deep: part.deep || part.parent.is_none(),
            exclusive: inherited || is_slot || part.exclusive == Some(true),
            whole: part.exclusive == Some(true),
            seat: part.seat.is_some(),
            host_kinds: 0,
            needs: SmallVec::new(),
            in_hosts: false,
        })
    }

    /// Fills in what follows from the children, which are complete.
    fn gather<'a>(&mut self, graph: &Graph, child: impl Fn(PartId) -> &'a Level) -> Result<(), String> {
        match self.target {
            Target::Kind(kind) => {
                self.in_hosts = graph.facts(kind).only_in_hosts;
                self.needs.extend(self.exclusive.then_some((kind, 1)));
            }
            Target::Group(_) if self.children.is_empty() => return Err("a slot needs resources in it".into()),
            Target::Group(_) => self.in_hosts = self.children.iter().any(|&id| child(id).in_hosts),
        }
        for child in self.children.iter().map(|&id| child(id)) {
            // One large member may stand for many units of a count, and holds its children only once.
            let (own, instances) = match child.target {
                Target::Kind(kind) => (Some(kind), child.count.min.div_ceil(graph.facts(kind).waste + 1)),
                Target::Group(_) => (None, child.count.min),
            };
            if !child.deep {
                self.host_kinds |= own.map_or(child.host_kinds, Kind::bit);
            }
            for &(kind, amount) in &child.needs {
                let amount =
                    if own == Some(kind) { child.count.min } else { amount.saturating_mul(instances) };
                match self.needs.iter_mut().find(|(known, _)| *known == kind) {
                    Some((_, total)) => *total = total.saturating_add(amount),
                    None => self.needs.push((kind, amount)),
                }
            }
        }
        Ok(())
    }

    fn children_overlap(&self, levels: &[Level]) -> bool {
        let mut seen = 0;
        self.children.iter().any(|&child| {
            let kinds = levels[usize::from(child)].kinds(levels);
            let again = seen & kinds != 0;
            seen |= kinds;
            again
        })
    }

    fn kinds(&self, levels: &[Level]) -> u128 {
        let own = match self.target {
            Target::Kind(kind) => kind.bit(),
            Target::Group(_) => 0,
        };
        self.children.iter().fold(own, |kinds, &child| kinds | levels[usize::from(child)].kinds(levels))
    }

    /// Whether this is a group whose members can be looked for beneath a vertex.
    pub(crate) fn is_hosted_by(&self, graph: &Graph, vertex: VertexId) -> bool {
        let link = graph.link(vertex);
        let has_members = link.child_kinds & self.host_kinds == self.host_kinds;
        match self.target {
            Target::Kind(_) => false,
            Target::Group(Group::Slot | Group::Either) => has_members,
            Target::Group(Group::OnNode) => link.host == Some(vertex) && graph.is_node(vertex),
            Target::Group(Group::InRack) => has_members && link.rack.is_some() && link.host.is_none(),
        }
    }

    pub(crate) fn may_fit(&self, free: &[u64]) -> bool {
        self.needs.iter().all(|(kind, need)| free[kind.index()] >= *need)
    }
}

/// Converts a count from the request's unit, or else the graph's, to the steps that sizes are in.
fn in_steps(graph: &Graph, kind: Kind, count: &Count, unit: Option<&str>) -> Count {
    let (times, over) = match (unit.and_then(units::unit_bytes), graph.step_bytes(kind)) {
        (Some(unit), Some(step)) => (unit, step),
        _ => (graph.steps_per_unit(kind), 1),
    };
    let convert =
        |n: u64| (u128::from(n) * u128::from(times)).div_ceil(over.into()).try_into().unwrap_or(u64::MAX);
    count.converted(convert)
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
