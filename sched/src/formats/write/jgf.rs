//! The `jgf` format. Its shorthand leaves out whatever lies inside an exclusive vertex.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::View;
use crate::graph::{Graph, ResourceUnits, VertexId};

/// A vertex's members need ids of their own, and 64 is the most that it has.
fn key(vertex: VertexId, member: u32) -> String {
    (64 * vertex.index() + member as usize).to_string()
}

pub(super) fn document(
    view: &View<'_>,
    entries: &[ResourceUnits],
    subsystem: &str,
    shorthand: bool,
) -> Value {
    let exclusive: BTreeSet<VertexId> =
        entries.iter().filter(|entry| shorthand && entry.units != 0).map(|entry| entry.vertex).collect();
    let mut nodes = Vec::new();
    let mut edges = Vec::new();
    let mut shortened = false;
    for &entry in entries {
        let vertex = &view.graph[entry.vertex];
        let parent = view.parent(entry.vertex);
        if parent.is_some_and(|parent| exclusive.contains(&parent)) {
            shortened = true;
            continue;
        }
        for member in vertex.members(entry.units.max(1)) {
            let id = key(entry.vertex, member);
            if let Some(parent) = parent {
                let mut edge = json!({ "source": key(parent, 0), "target": id });
                if subsystem != "containment" {
                    edge["metadata"] = json!({ "subsystem": subsystem });
                }
                edges.push(edge);
            }
            let mut metadata = metadata(view.graph, entry, member, subsystem);
            if let Some(label) = view.labels.get(&(entry.vertex, member)) {
                metadata["ephemeral"] = json!({ "label": label });
            }
            nodes.push(json!({ "id": id, "metadata": metadata }));
        }
    }
    let mut document = json!({ "graph": { "nodes": nodes, "edges": edges } });
    if shortened {
        document["writer"] = "fluxion:jgf_shorthand".into();
    }
    document
}

/// Leaves out what a reader would assume.
fn metadata(graph: &Graph, entry: ResourceUnits, member: u32, subsystem: &str) -> Value {
    let vertex = &graph[entry.vertex];
    let kind = graph[entry.vertex].kind;
    let mut paths = json!({ subsystem: graph.member_path(entry.vertex, member) });
    if let Some(path) = graph.alias(entry.vertex) {
        paths["containment"] = path.into();
    }
    let id = vertex.id.saturating_add(member.into());
    let mut metadata =
        json!({ "type": graph.kind_name(kind), "id": id, "rank": vertex.rank, "paths": paths });
    match vertex.name_parts(member) {
        (stem, Some(_)) if stem == graph.kind_name(kind) => {}
        (stem, Some(_)) => metadata["basename"] = stem.into(),
        (name, None) => metadata["name"] = name.into(),
    }
    // JGF has only whole sizes.
    let size = super::member_amount(graph, entry).ceil() as u64;
    let properties: Map<_, _> =
        vertex.properties.iter().map(|(name, value)| (name.clone(), value.as_str().into())).collect();
    let optional: [(_, Value, _); 4] = [
        ("exclusive", true.into(), entry.units != 0),
        ("size", size.into(), size != 1),
        ("unit", graph.unit(kind).into(), !graph.unit(kind).is_empty()),
        ("properties", properties.into(), !vertex.properties.is_empty()),
    ];
    for (name, value, _) in optional.into_iter().filter(|(.., wanted)| *wanted) {
        metadata[name] = value;
    }
    metadata
}
