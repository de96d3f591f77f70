//! Reads the JSON Graph Format (JGF) as Fluxion writes it, in one pass over the file.
//!
//! This file reads the lists of vertices and edges. `node.rs` reads a vertex's `metadata`, and `keys.rs`
//! resolves the ids by which edges refer to vertices.

mod keys;
mod node;

use self::keys::{Key, Keys};
use self::node::Node;
use super::builder::{GraphBuilder, GraphError};
use super::json::{FilePosition, Json};
use super::{CONTAINMENT, MAX_RESOURCES};
use crate::graph::Inventory;
use crate::text::ParseError;

/// The relations of edges that lead from a child to its parent. Some files list every edge in both
/// directions.
const UPWARD: [&[u8]; 4] = [b"in", b"draws_from", b"connected_up", b"flows_up"];

/// The state of reading one graph.
#[derive(Default)]
struct Reader<'a> {
    subsystem: &'a str,
    builder: GraphBuilder,
    keys: Keys,
    /// The vertex being read. It is reused for every vertex, so that its strings are not allocated again.
    node: Node,
    /// Where each vertex starts in the file, by its position in `builder`.
    file_positions: Vec<FilePosition>,
    /// Edges that the file lists before its vertices. They are linked at the end.
    early_edges: Vec<Edge>,
}

struct Edge {
    at: FilePosition,
    source: Key,
    target: Key,
}

/// Reads the value of a `graph` key, and builds the tree that the edges of `subsystem` form.
pub(super) fn read(json: &mut Json<'_>, subsystem: &str) -> Result<Inventory, ParseError> {
    let mut reader = Reader { subsystem, ..Reader::default() };
    let mut has_edges = false;
    let mut graph = json.object()?;
    while json.key()? {
        match json.token() {
            b"nodes" => json.list(|json| reader.node(json))?,
            b"edges" => {
                has_edges = true;
                json.list(|json| reader.edge(json))?;
            }
            _ => graph.skip(json)?,
        }
    }
    match reader.builder.len() {
        0 => return Err(graph.missing_key("the graph", "nodes")),
        2.. if !has_edges => return Err(graph.missing_key("the graph", "edges")),
        _ => {}
    }
    for edge in std::mem::take(&mut reader.early_edges) {
        reader.link(&edge)?;
    }
    let Reader { builder, file_positions, keys, .. } = reader;
    // Free the table of ids before the inventory is built, to lower the peak use of memory.
    drop(keys);
    let locate =
        |position: Option<u32>| position.map_or(graph.at, |position| file_positions[position as usize]);
    builder.inventory(subsystem).map_err(|GraphError(position, message)| locate(position).error(message))
}

impl Reader<'_> {
    fn node(&mut self, json: &mut Json<'_>) -> Result<(), ParseError> {
        json.note_progress();
        let mut key = None;
        let mut has_metadata = false;
        let mut object = json.object()?;
        while json.key()? {
            match json.token() {
                b"id" => key = Some(self.keys.read(json)?),
                b"metadata" => {
                    has_metadata = true;
                    self.node.read(json, self.subsystem)?;
                }
                _ => object.skip(json)?,
            }
        }
        let key = key.ok_or_else(|| object.missing_key("this vertex", "id"))?;
        if !has_metadata {
            return Err(object.missing_key("this vertex", "metadata"));
        }
        let default_id = key.number().unwrap_or(self.builder.len());
        let id = self.node.resolve_name_and_id(default_id.into());
        let added = self.builder.add(&self.node.info, id, self.node.rank, 1);
        let position = added.map_err(|why| object.at.error(why))?;
        if !self.keys.define(key, position) {
            return Err(object.at.error(format!("vertex id `{}` is used twice", self.keys.show(key))));
        }
        self.file_positions.push(object.at);
        Ok(())
    }

    fn edge(&mut self, json: &mut Json<'_>) -> Result<(), ParseError> {
        json.note_progress();
        let mut source = None;
        let mut target = None;
        let mut wanted = self.subsystem == CONTAINMENT;
        let mut object = json.object()?;
        while json.key()? {
            match json.token() {
                b"source" => source = Some(self.keys.read(json)?),
                b"target" => target = Some(self.keys.read(json)?),
                b"metadata" => wanted = self.is_wanted(json)?.unwrap_or(wanted),
                _ => object.skip(json)?,
            }
        }
        let source = source.ok_or_else(|| object.missing_key("this edge", "source"))?;
        let target = target.ok_or_else(|| object.missing_key("this edge", "target"))?;
        let edge = Edge { at: object.at, source, target };
        if wanted && self.builder.len() > 0 {
            self.link(&edge)?;
        } else if wanted {
            if self.early_edges.len() == 2 * MAX_RESOURCES as usize {
                return Err(edge.at.error(format!("a graph may have {} edges", self.early_edges.len())));
            }
            self.early_edges.push(edge);
        }
        Ok(())
    }

    /// Reads an edge's `metadata`, and returns whether the edge leads from parent to child in the subsystem
    /// being read. Returns `None` if the metadata names no subsystem.
    fn is_wanted(&self, json: &mut Json<'_>) -> Result<Option<bool>, ParseError> {
        let mut stated = None;
        let mut named = None;
        json.object()?;
        while json.key()? {
            let is_name = json.token() == b"name";
            if json.token() == b"subsystem" {
                stated = Some(json.scalar()? == self.subsystem.as_bytes());
            } else if is_name && json.peek()? == b'{' {
                // In older files, `name` is an object that maps each subsystem to a relation, such as
                // `contains` or `in`.
                json.object()?;
                while json.key()? {
                    let ours = json.token() == self.subsystem.as_bytes();
                    let downward = !UPWARD.contains(&json.scalar()?);
                    named = named.max(Some(ours && downward));
                }
            } else {
                json.skip()?;
            }
        }
        Ok(stated.or(named))
    }

    fn link(&mut self, edge: &Edge) -> Result<(), ParseError> {
        let position = |key| {
            let unknown =
                || format!("this edge names vertex `{}`, which is not in `nodes`", self.keys.show(key));
            self.keys.position(key).ok_or_else(|| edge.at.error(unknown()))
        };
        let parent = position(edge.source)?;
        let child = position(edge.target)?;
        self.builder.link(parent, child).map_err(|why| edge.at.error(why))
    }
}
