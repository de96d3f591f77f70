//! Says why a request can never fit.

use std::sync::Arc;

use super::search::Search;
use super::{MatchPolicy, Placement, ResourceState, Shape, Target};
use crate::graph::{Graph, Sharing, VertexId};
use crate::request::{Bundle, PartId};
use crate::time::StartTime;

impl ResourceState {
    /// Places a shape on this machine as if it were empty and healthy, or names the level that falls short.
    pub(crate) fn satisfy(&self, shape: &Arc<Shape>) -> Result<Placement, String> {
        self.place(shape, MatchPolicy::FIRST, StartTime::Ever).ok_or_else(|| self.shortfall(shape))
    }

    fn shortfall(&self, shape: &Arc<Shape>) -> String {
        let graph = &**self.graph();
        let Some(roots) = shape.variants.first() else { return shape.obstacle.clone().unwrap_or_default() };
        if !graph.hosts().is_empty() && !graph.hosts().iter().any(|&host| shape.allows(host)) {
            let unknown = shape.request.constraint.unknown_property(graph);
            let advice = unknown.map_or("check them against `berth node list`".into(), |name| {
                format!("none has the property `{name}`")
            });
            return format!("no node meets the job's constraints; {advice}");
        }
        let racks = &mut &*self;
        let policy = MatchPolicy::FIRST;
        let when = StartTime::Ever;
        // Of several alternatives, the first stands for all. The deepest cause is the most telling.
        let mut parts = roots.clone();
        for next in 0.. {
            let Some(&part) = parts.get(next) else { break };
            let level = shape.level(part);
            parts.extend(level.children.iter().filter(|_| level.target != Target::Bundle(Bundle::Either)));
        }
        for part in parts.into_iter().rev() {
            let need = shape.level(part).count.min;
            let mut most_under = |under: Option<VertexId>| {
                let shard = self.shard(graph.shard_of(under.unwrap_or(VertexId::ROOT)));
                Search::new(shard, racks, shape, policy, when, &[]).supply(under, part, need).amount()
            };
            let Some(parent) = shape.level(part).parent else {
                match most_under(None) {
                    most if most < need => return too_few(graph, shape, part, most),
                    _ => continue,
                }
            };
            let places = graph.present().filter(|&vertex| may_be(graph, shape, parent, vertex));
            let roomiest =
                places.rev().map(|vertex| (most_under(Some(vertex)), vertex)).max_by_key(|(most, _)| *most);
            if let Some((most, vertex)) = roomiest.filter(|(most, _)| *most < need) {
                let kind = graph.kind_name(graph[vertex].kind);
                let name = graph[vertex].name();
                let need = amount(graph, shape, part, need);
                let most = amount(graph, shape, part, most);
                return format!(
                    "the job needs {need} in one {kind}, but the largest, {name}, has {most}; ask for less per {kind}"
                );
            }
        }
        "each part of the request fits alone, but not all together; ask for less".into()
    }
}

/// Whether a part's children could be looked for beneath this vertex.
fn may_be(graph: &Graph, shape: &Shape, part: PartId, vertex: VertexId) -> bool {
    let level = shape.level(part);
    graph[vertex].sharing == Sharing::Branch
        && graph.link(vertex).host.is_none_or(|host| shape.allows(host))
        && (level.target == Target::Type(graph[vertex].kind) || level.is_hosted_by(graph, vertex))
}

fn too_few(graph: &Graph, shape: &Shape, part: PartId, most: u64) -> String {
    let need = amount(graph, shape, part, shape.level(part).count.min);
    let advice = match shape.level(part).target {
        Target::Bundle(Bundle::Slot) if most == 0 => {
            "a slot's resources must all be direct children of one vertex".into()
        }
        Target::Bundle(Bundle::InRack) => {
            let there =
                most_in_a_rack(graph, shape, part).map(|most| format!("no rack has more than {most}, so "));
            format!("{}ask for fewer nodes, or for less SSD per node", there.unwrap_or_default())
        }
        _ => "ask for less".into(),
    };
    let most = match shape.level(part).target {
        Target::Type(kind) => graph.quantity(kind, most),
        _ => most.to_string(),
    };
    format!("the job needs {need}, but the whole machine has room for {most}; {advice}")
}

/// The storage of the best-stocked rack, of the kind that a group takes from its own.
fn most_in_a_rack(graph: &Graph, shape: &Shape, group: PartId) -> Option<String> {
    let Target::Type(kind) = shape.level(*shape.level(group).children.first()?).target else { return None };
    graph.racks().map(|rack| graph.totals(rack)[kind.index()]).max().map(|most| graph.describe(kind, most))
}

fn amount(graph: &Graph, shape: &Shape, part: PartId, count: u64) -> String {
    let level = shape.level(part);
    let members =
        || level.children.iter().map(|&child| amount(graph, shape, child, shape.level(child).count.min));
    let members = || members().collect::<Vec<_>>().join(" and ");
    let plural = if count == 1 { "" } else { "s" };
    match level.target {
        Target::Type(kind) => graph.describe(kind, count),
        Target::Bundle(Bundle::Slot) => format!("{count} slot{plural} of {}", members()),
        Target::Bundle(Bundle::Either) => {
            format!("{count} slot{plural} of any of its {} shapes", level.children.len())
        }
        Target::Bundle(Bundle::OnNode) => format!("{count} task{plural} of {}", members()),
        Target::Bundle(Bundle::InRack) => {
            let storage = level
                .children
                .first()
                .map(|&child| amount(graph, shape, child, shape.level(child).count.min));
            format!("{count} node{plural}, each with {} from its own rack", storage.unwrap_or_default())
        }
    }
}
