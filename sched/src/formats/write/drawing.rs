//! Draws a whole graph and its usage for people to read, as an indented tree or in Graphviz's DOT language.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde::{Deserialize, Serialize};

use crate::graph::{Graph, ResourceType, Sharing, Usage, VertexId};

/// How a graph is drawn.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Drawing {
    Tree,
    Dot,
}

/// One line of a tree, or one shape in DOT. It stands for a branch, or for all of a branch's leaves of one
/// type.
struct Item {
    /// The item's id in DOT.
    key: String,
    label: String,
    /// The branch's vertex, or `None` if the item sums up leaves.
    branch: Option<VertexId>,
}

impl Drawing {
    /// Draws the graph. `usage` must have an entry for every vertex, indexed by vertex id.
    pub fn draw(self, graph: &Graph, usage: &[Usage]) -> String {
        let drawer = Drawer { graph, usage };
        let mut out = String::new();
        let root = drawer.branch(VertexId::ROOT);
        match self {
            Self::Tree => {
                out += &format!("{}\n", root.label);
                drawer.tree(&root, "", &mut out);
            }
            Self::Dot => {
                out += "digraph resources {\n  rankdir=LR;\n  node [shape=box];\n";
                drawer.dot(&root, &mut out);
                out += "}\n";
            }
        }
        out
    }
}

/// The graph and the usage that are being drawn.
struct Drawer<'a> {
    graph: &'a Graph,
    usage: &'a [Usage],
}

impl Drawer<'_> {
    fn branch(&self, id: VertexId) -> Item {
        let vertex = &self.graph[id];
        let usage = self.usage[id.index()];
        let mut label = vertex.name();
        let kind = self.graph.type_name(vertex.kind);
        let mut notes = Vec::new();
        if !label.starts_with(kind) {
            notes.push(kind);
        }
        if usage.allocated > 0 {
            notes.push("in use");
        }
        if usage.unavailable > 0 {
            notes.push("unavailable");
        }
        if !notes.is_empty() {
            label += &format!(" ({})", notes.join(", "));
        }
        Item { key: format!("v{}", id.index()), label: label.escape_debug().to_string(), branch: Some(id) }
    }

    /// The items below `item`: first one total for each type of leaf, then each child branch.
    fn children(&self, item: &Item) -> Vec<Item> {
        let graph = self.graph;
        let mut leaves = BTreeMap::<ResourceType, Usage>::new();
        let mut branches = Vec::new();
        for &child in item.branch.map_or(&[][..], |branch| graph.children(branch)) {
            match graph[child].sharing {
                Sharing::Branch => branches.push(self.branch(child)),
                _ => *leaves.entry(graph[child].kind).or_default() += self.usage[child.index()],
            }
        }
        let leaves = leaves.into_iter().map(|(kind, usage)| {
            let label =
                format!("{}, {} free", graph.describe(kind, usage.total), graph.quantity(kind, usage.free()));
            Item {
                key: format!("{}k{}", item.key, kind.index()),
                label: label.escape_debug().to_string(),
                branch: None,
            }
        });
        leaves.chain(branches).collect()
    }

    /// Appends the lines for the descendants of `item`. `indent` starts each of them.
    fn tree(&self, item: &Item, indent: &str, out: &mut String) {
        let children = self.children(item);
        for (position, child) in children.iter().enumerate() {
            let (joint, below) =
                if position + 1 == children.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            let _ = writeln!(out, "{indent}{joint}{}", child.label);
            self.tree(child, &format!("{indent}{below}"), out);
        }
    }

    /// Appends the DOT statements for `item` and its descendants.
    fn dot(&self, item: &Item, out: &mut String) {
        let shape = if item.branch.is_some() { "" } else { ", shape=ellipse" };
        let _ = writeln!(out, "  {} [label=\"{}\"{shape}];", item.key, item.label);
        for child in self.children(item) {
            let _ = writeln!(out, "  {} -> {};", item.key, child.key);
            self.dot(&child, out);
        }
    }
}
