//! Fluxion's JSON Graph Format, bare or as the `scheduling` key of an R document.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::graph::inventory::Draft;
use crate::graph::{Inventory, VertexId};
use crate::text::ParseError;

const CONTAINMENT: &str = "containment";

/// A string that is borrowed from the file unless it has escapes. Graphs run to a million vertices.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
struct Document<'a> {
    #[serde(borrow)]
    graph: Option<Body<'a>>,
    scheduling: Option<Box<Document<'a>>>,
    execution: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Body<'a> {
    #[serde(borrow)]
    nodes: Vec<Node<'a>>,
    #[serde(default)]
    edges: Vec<Edge<'a>>,
}

#[derive(Deserialize)]
struct Node<'a> {
    #[serde(borrow)]
    id: Text<'a>,
    metadata: Metadata<'a>,
}

#[derive(Deserialize)]
struct Metadata<'a> {
    #[serde(borrow, rename = "type")]
    kind: Text<'a>,
    basename: Option<Text<'a>>,
    name: Option<Text<'a>>,
    id: Option<i64>,
    uniq_id: Option<i64>,
    rank: Option<i64>,
    size: Option<u64>,
    unit: Option<Text<'a>>,
    status: Option<u8>,
    properties: Option<BTreeMap<String, String>>,
    paths: Option<Paths<'a>>,
}

#[derive(Deserialize)]
struct Paths<'a> {
    #[serde(borrow)]
    containment: Option<Text<'a>>,
}

#[derive(Deserialize)]
struct Edge<'a> {
    #[serde(borrow)]
    source: Text<'a>,
    target: Text<'a>,
    metadata: Option<Box<EdgeMetadata>>,
}

#[derive(Deserialize)]
struct EdgeMetadata {
    subsystem: Option<String>,
    /// Older files give the subsystem and direction here, and list every edge both ways.
    name: Option<BTreeMap<String, String>>,
}

impl Edge<'_> {
    fn contains(&self) -> bool {
        match self.metadata.as_deref() {
            Some(EdgeMetadata { subsystem: Some(subsystem), .. }) => subsystem == CONTAINMENT,
            Some(EdgeMetadata { name: Some(name), .. }) => {
                name.get(CONTAINMENT).is_some_and(|way| way != "in")
            }
            _ => true,
        }
    }
}

fn body(text: &str) -> Result<Body<'_>, ParseError> {
    let document: Document<'_> = serde_json::from_str(text)?;
    let missing = match document.execution {
        Some(_) => "this R document has no `scheduling.graph`; berth needs the JGF in it",
        None => "there is no `graph` key; expected JGF, bare or inside an R document",
    };
    document
        .graph
        .or(document.scheduling.and_then(|inner| inner.graph))
        .ok_or_else(|| missing.to_owned().into())
}

pub(super) fn parse(text: &str) -> Result<Inventory, ParseError> {
    let Body { nodes, edges } = body(text)?;
    // A borrowed id knows where in the file it came from.
    let mistake =
        |id: &Text<'_>, message: String| match (id.0.as_ptr() as usize).checked_sub(text.as_ptr() as usize) {
            Some(offset) if offset < text.len() => ParseError::at_offset(text, offset, message),
            _ => message.into(),
        };
    let mut positions = HashMap::with_capacity(nodes.len());
    for (position, node) in nodes.iter().enumerate() {
        if positions.insert(&*node.id.0, position).is_some() {
            return Err(mistake(&node.id, format!("vertex id `{}` is used twice", node.id.0)));
        }
    }
    let position = |id: &Text<'_>| {
        let unknown = || mistake(id, format!("this edge names vertex `{}`, which is not in `nodes`", id.0));
        positions.get(&*id.0).copied().ok_or_else(unknown)
    };
    let mut parents = vec![None; nodes.len()];
    let mut children = vec![Vec::new(); nodes.len()];
    for edge in edges.iter().filter(|edge| edge.contains()) {
        let (source, target) = (position(&edge.source)?, position(&edge.target)?);
        match parents[target].replace(source) {
            None => children[source].push(target),
            Some(other) if other == source => {}
            Some(_) => {
                return Err(mistake(&edge.target, format!("vertex `{}` has two parents", edge.target.0)));
            }
        }
    }

    let contained =
        |node: &Node<'_>| node.metadata.paths.as_ref().is_none_or(|paths| paths.containment.is_some());
    let root = (0..nodes.len()).find(|&position| parents[position].is_none() && contained(&nodes[position]));
    let mut reached = vec![false; nodes.len()];
    let mut inventory = Inventory::default();
    let mut stack: Vec<(usize, Option<VertexId>)> = root.map(|root| (root, None)).into_iter().collect();
    while let Some((position, parent)) = stack.pop() {
        let node = &nodes[position];
        reached[position] = true;
        let vertex = draft(node, !children[position].is_empty())
            .and_then(|draft| inventory.push(parent, draft))
            .map_err(|message| mistake(&node.id, message))?;
        // Grouping siblings by type lets leaves form runs however the file interleaves them.
        children[position].sort_by_key(|&child| (&nodes[child].metadata.kind.0, child));
        stack.extend(children[position].iter().rev().map(|&child| (child, Some(vertex))));
    }
    match nodes.iter().zip(reached).find(|(node, reached)| !reached && contained(node)) {
        Some((node, _)) => {
            Err(mistake(&node.id, format!("no edges lead from the root to vertex `{}`", node.id.0)))
        }
        None => Ok(inventory),
    }
}

fn draft<'a>(node: &'a Node<'_>, has_children: bool) -> Result<Draft<'a>, String> {
    let meta = &node.metadata;
    let text = |text: &'a Option<Text<'_>>| text.as_ref().map(|text| &*text.0);
    let kind = &*meta.kind.0;
    // Fluxion's defaults: a node is numbered by its name, anything else by its place in the file.
    let suffix = text(&meta.name)
        .filter(|_| kind == "node")
        .and_then(|name| name[name.trim_end_matches(|c: char| c.is_ascii_digit()).len()..].parse().ok());
    let id = meta.id.or(suffix).or(meta.uniq_id).or_else(|| node.id.0.parse().ok());
    let id = id.ok_or_else(|| format!("vertex `{}` needs a numeric `id` in its metadata", node.id.0))?;
    let stem = text(&meta.basename).unwrap_or(kind);
    let name =
        text(&meta.name).map(Cow::from).or_else(|| (stem != kind).then(|| format!("{stem}{id}").into()));
    let segment = meta.paths.as_ref().and_then(|paths| text(&paths.containment)?.rsplit('/').next());
    let is_name = |segment: &str| match &name {
        Some(name) => segment == name,
        None => segment.strip_prefix(kind).is_some_and(|rest| rest.parse() == Ok(id)),
    };
    if meta.size == Some(0) {
        return Err(format!("vertex `{}` has size 0; remove it or give it a size", node.id.0));
    }
    Ok(Draft {
        kind: kind.into(),
        segment: segment.filter(|segment| !is_name(segment)).map(Cow::from),
        name,
        id,
        rank: meta.rank.unwrap_or(-1),
        size: meta.size.unwrap_or(1),
        unit: text(&meta.unit).unwrap_or_default().into(),
        divisible: None,
        has_children,
        down: meta.status.is_some_and(|status| status != 0),
        properties: meta
            .properties
            .iter()
            .flatten()
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect(),
    })
}

impl Inventory {
    /// The paths of the vertices in a JGF document that describes part of a machine.
    pub(crate) fn paths_in(text: &str) -> Result<Vec<String>, ParseError> {
        let paths = body(text)?.nodes.into_iter().filter_map(|node| node.metadata.paths?.containment);
        Ok(paths.map(|path| path.0.into_owned()).collect())
    }
}
