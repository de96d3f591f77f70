//! A whole machine and its use, for people: as an indented tree, or for Graphviz.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde::{Deserialize, Serialize};

use crate::graph::{Graph, ResourceType, Sharing, Usage, VertexId};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Drawing {
    Tree,
    Dot,
}

/// A branch, or all of a branch's leaves of one kind.
struct Item {
    key: String,
    label: String,
    branch: Option<VertexId>,
}

impl Drawing {
    /// `usage` has an entry for every vertex.
    pub fn draw(self, graph: &Graph, usage: &[Usage]) -> String {
        let sheet = Sheet { graph, usage };
        let mut out = String::new();
        let root = sheet.branch(VertexId::ROOT);
        match self {
            Self::Tree => {
                out += &format!("{}\n", root.label);
                sheet.tree(&root, "", &mut out);
            }
            Self::Dot => {
                out += "digraph resources {\n  rankdir=LR;\n  node [shape=box];\n";
                sheet.dot(&root, &mut out);
                out += "}\n";
            }
        }
        out
    }
}

struct Sheet<'a> {
    graph: &'a Graph,
    usage: &'a [Usage],
}

impl Sheet<'_> {
    fn branch(&self, id: VertexId) -> Item {
        let vertex = &self.graph[id];
        let usage = self.usage[id.index()];
        let mut label = vertex.name();
        let kind = self.graph.kind_name(vertex.kind);
        let notes = [
            (!label.starts_with(kind), kind),
            (usage.allocated > 0, "in use"),
            (usage.unavailable > 0, "unavailable"),
        ];
        let notes: Vec<&str> =
            notes.into_iter().filter_map(|(applies, note)| applies.then_some(note)).collect();
        if !notes.is_empty() {
            label += &format!(" ({})", notes.join(", "));
        }
        Item { key: format!("v{}", id.index()), label: label.escape_debug().to_string(), branch: Some(id) }
    }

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

    fn tree(&self, item: &Item, indent: &str, out: &mut String) {
        let children = self.children(item);
        for (position, child) in children.iter().enumerate() {
            let (joint, below) =
                if position + 1 == children.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            let _ = writeln!(out, "{indent}{joint}{}", child.label);
            self.tree(child, &format!("{indent}{below}"), out);
        }
    }

    fn dot(&self, item: &Item, out: &mut String) {
        let shape = if item.branch.is_some() { "" } else { ", shape=ellipse" };
        let _ = writeln!(out, "  {} [label=\"{}\"{shape}];", item.key, item.label);
        for child in self.children(item) {
            let _ = writeln!(out, "  {} -> {};", item.key, child.key);
            self.dot(&child, out);
        }
    }
}
