//! The `simple` and `pretty_simple` formats: a line for each resource, indented by its depth.

use std::io::Write;

use super::View;
use crate::graph::{Form, Graph, Hold};

/// The text last written for each kind. Nodes are mostly alike, so their cores mostly repeat it.
#[derive(Debug, Default)]
pub(super) struct Lines(Vec<Recent>);

#[derive(Debug, Default)]
struct Recent {
    stem: String,
    /// The depth, first id, share and size that it was written for.
    key: (usize, Option<i64>, u64, u64),
    text: Vec<u8>,
}

impl Lines {
    /// `pretty` puts parents first, and spells out the mode.
    pub(super) fn write(&mut self, view: &View<'_>, entries: &[Hold], pretty: bool, out: &mut Vec<u8>) {
        let graph = view.graph;
        self.0.resize_with(graph.kinds().len(), Recent::default);
        let mut rest = entries;
        while let Some(&entry) = if pretty { rest.split_off_last() } else { rest.split_off_first() } {
            let (vertex, depth) = (&graph[entry.vertex], view.lineage(entry.vertex).count());
            let ((stem, first), recent) = (vertex.name_parts(0), &mut self.0[vertex.kind.index()]);
            let key = (depth, first, entry.share, vertex.size);
            if recent.key != key || recent.stem != stem {
                recent.key = key;
                stem.clone_into(&mut recent.stem);
                recent.text.clear();
                write_entry(graph, entry, depth, pretty, &mut recent.text);
            }
            out.extend_from_slice(&recent.text);
        }
    }
}

fn write_entry(graph: &Graph, entry: Hold, depth: usize, pretty: bool, out: &mut Vec<u8>) {
    let vertex = &graph[entry.vertex];
    let mode = [["s", "x"], ["shared", "exclusive"]][usize::from(pretty)][usize::from(entry.share != 0)];
    for member in vertex.members(entry.share.max(1)) {
        let (stem, number) = vertex.name_parts(member);
        out.extend_from_slice(b"      ");
        out.resize(out.len() + 3 * depth, b'-');
        out.extend_from_slice(stem.as_bytes());
        if let Some(number) = number {
            out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
        }
        out.push(b'[');
        match vertex.form {
            Form::Pool => _ = write!(out, "{}", super::member_amount(graph, entry)),
            _ => out.extend_from_slice(itoa::Buffer::new().format(vertex.size).as_bytes()),
        }
        out.push(b':');
        out.extend_from_slice(mode.as_bytes());
        out.extend_from_slice(b"]\n");
    }
}
