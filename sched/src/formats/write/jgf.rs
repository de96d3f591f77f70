//! Writes Fluxion's `jgf` and `jgf_shorthand` formats. The shorthand leaves out everything inside a vertex
//! that the job has exclusively.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::View;
use crate::graph::{Graph, ResourceUnits, VertexId};

/// The JGF id of one leaf of a vertex. A bitmap vertex has up to 64 leaves, so each vertex gets 64 ids.
fn jgf_id(vertex: VertexId, leaf: u32) -> String {
    (64 * vertex.index() + leaf as usize).to_string()
}

/// The JGF document for `entries`, with a JGF node for each branch, each pool and each chosen leaf of a
/// bitmap.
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
        for leaf in vertex.offsets(entry.units.max(1)) {
            let id = jgf_id(entry.vertex, leaf);
            if let Some(parent) = parent {
                let mut edge = json!({ "source": jgf_id(parent, 0), "target": id });
                if subsystem != "containment" {
                    edge["metadata"] = json!({ "subsystem": subsystem });
                }
                edges.push(edge);
            }
            let mut metadata = metadata(view.graph, entry, leaf, subsystem);
            if let Some(label) = view.labels.get(&(entry.vertex, leaf)) {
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

/// The `metadata` of one JGF node. Most keys are left out when they have the value that a reader assumes.
fn metadata(graph: &Graph, entry: ResourceUnits, leaf: u32, subsystem: &str) -> Value {
    let vertex = &graph[entry.vertex];
    let kind = vertex.kind;
    let mut paths = json!({ subsystem: graph.path_at(entry.vertex, leaf) });
    if let Some(path) = graph.alias(entry.vertex) {
        paths["containment"] = path.into();
    }
    let id = vertex.id.saturating_add(leaf.into());
    let mut metadata =
        json!({ "type": graph.type_name(kind), "id": id, "rank": vertex.rank, "paths": paths });
    match vertex.name_parts(leaf) {
        (stem, Some(_)) if stem == graph.type_name(kind) => {}
        (stem, Some(_)) => metadata["basename"] = stem.into(),
        (name, None) => metadata["name"] = name.into(),
    }
    // JGF sizes are whole numbers, so part of a unit is rounded up.
    let size = super::printed_amount(graph, entry).ceil() as u64;
    if entry.units != 0 {
        metadata["exclusive"] = true.into();
    }
    if size != 1 {
        metadata["size"] = size.into();
    }
    if !graph.unit(kind).is_empty() {
        metadata["unit"] = graph.unit(kind).into();
    }
    if !vertex.properties.is_empty() {
        let properties: Map<_, _> =
            vertex.properties.iter().map(|(name, value)| (name.clone(), value.as_str().into())).collect();
        metadata["properties"] = properties.into();
    }
    metadata
}
