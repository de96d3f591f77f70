//! The JSON Graph Format as Fluxion writes it, read in one pass.

mod keys;
mod node;

use self::keys::{Key, Keys};
use self::node::Node;
use super::builder::{GraphBuilder, GraphError};
use super::json::{At, Json};
use super::{CONTAINMENT, MAX_RESOURCES};
use crate::graph::Inventory;
use crate::text::ParseError;

/// The relations that name the way up, in files that list every edge both ways.
const UPWARD: [&[u8]; 4] = [b"in", b"draws_from", b"connected_up", b"flows_up"];

#[derive(Default)]
struct Reader<'a> {
    subsystem: &'a str,
    forest: GraphBuilder,
    keys: Keys,
    /// Reused for every vertex, to keep its strings' memory.
    node: Node,
    /// Where each vertex is in the file.
    places: Vec<At>,
    /// Edges that came before the vertices.
    early: Vec<Edge>,
}

struct Edge {
    at: At,
    source: Key,
    target: Key,
}

/// Reads the value of a `graph` key.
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
    match reader.forest.len() {
        0 => return Err(graph.lacks("the graph", "nodes")),
        2.. if !has_edges => return Err(graph.lacks("the graph", "edges")),
        _ => {}
    }
    for edge in std::mem::take(&mut reader.early) {
        reader.link(&edge)?;
    }
    let Reader { forest: builder, places, keys, .. } = reader;
    drop(keys);
    let place = |position: Option<u32>| position.map_or(graph.at, |position| places[position as usize]);
    builder.inventory(subsystem).map_err(|GraphError(position, message)| place(position).mistake(message))
}

impl Reader<'_> {
    fn node(&mut self, json: &mut Json<'_>) -> Result<(), ParseError> {
        json.progress();
        let mut key = None;
        let mut described = false;
        let mut object = json.object()?;
        while json.key()? {
            match json.token() {
                b"id" => key = Some(self.keys.read(json)?),
                b"metadata" => {
                    described = true;
                    self.node.read(json, self.subsystem)?;
                }
                _ => object.skip(json)?,
            }
        }
        let key = key.ok_or_else(|| object.lacks("this vertex", "id"))?;
        if !described {
            return Err(object.lacks("this vertex", "metadata"));
        }
        let id = self.node.settle(key.number().unwrap_or(self.forest.len()).into());
        let added = self.forest.add(&self.node.info, id, self.node.rank, 1);
        if !self.keys.define(key, added.map_err(|why| object.at.mistake(why))?) {
            return Err(object.at.mistake(format!("vertex id `{}` is used twice", self.keys.show(key))));
        }
        self.places.push(object.at);
        Ok(())
    }

    fn edge(&mut self, json: &mut Json<'_>) -> Result<(), ParseError> {
        json.progress();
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
        let source = source.ok_or_else(|| object.lacks("this edge", "source"))?;
        let target = target.ok_or_else(|| object.lacks("this edge", "target"))?;
        let edge = Edge { at: object.at, source, target };
        if wanted && self.forest.len() > 0 {
            self.link(&edge)?;
        } else if wanted {
            if self.early.len() == 2 * MAX_RESOURCES as usize {
                return Err(edge.at.mistake(format!("a graph may have {} edges", self.early.len())));
            }
            self.early.push(edge);
        }
        Ok(())
    }

    /// Whether an edge leads down the tree that is being read, if its metadata says.
    fn is_wanted(&self, json: &mut Json<'_>) -> Result<Option<bool>, ParseError> {
        let mut stated = None;
        let mut named = None;
        json.object()?;
        while json.key()? {
            let is_name = json.token() == b"name";
            if json.token() == b"subsystem" {
                stated = Some(json.scalar()? == self.subsystem.as_bytes());
            } else if is_name && json.peek()? == b'{' {
                // Older files map each subsystem to a relation here.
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
            self.keys.position(key).ok_or_else(|| edge.at.mistake(unknown()))
        };
        let parent = position(edge.source)?;
        let child = position(edge.target)?;
        self.forest.link(parent, child).map_err(|why| edge.at.mistake(why))
    }
}
