//! The `simple` and `pretty_simple` formats: a line for each resource, indented by its depth.

use std::io;
use std::io::Write;

use super::View;
use crate::graph::{Graph, ResourceUnits, Sharing, Vertex};

/// The text last written for each kind. Nodes are mostly alike, so their cores mostly repeat it.
#[derive(Debug, Default)]
pub(super) struct Lines(Vec<Recent>);

#[derive(Debug, Default)]
struct Recent {
    /// What comes before and after a member's number, and what that depends on.
    head: Vec<u8>,
    tail: Vec<u8>,
    stem: String,
    style: Style,
    /// The lines, and the first id and the share that they are for.
    text: Vec<u8>,
    members: (Option<i64>, u64),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Style {
    depth: usize,
    amount: u64,
    is_pool: bool,
    exclusive: bool,
}

impl Lines {
    /// `pretty` puts parents first, and spells out the mode.
    pub(super) fn write(
        &mut self,
        view: &View<'_>,
        entries: &[ResourceUnits],
        pretty: bool,
        out: &mut impl Write,
    ) -> io::Result<()> {
        let graph = view.graph;
        self.0.resize_with(graph.kinds().len(), Recent::default);
        let mut rest = entries;
        while let Some(&entry) = if pretty { rest.split_off_last() } else { rest.split_off_first() } {
            let vertex = &graph[entry.vertex];
            let depth = view.depth(entry.vertex);
            let (stem, first) = vertex.name_parts(0);
            let recent = &mut self.0[vertex.kind.index()];
            let is_pool = vertex.sharing == Sharing::Pool;
            let amount = if is_pool { entry.units } else { vertex.size };
            let style = Style { depth, amount, is_pool, exclusive: entry.units != 0 };
            if recent.style != style || recent.stem != stem {
                recent.restyle(graph, entry, style, pretty)?;
                recent.list(vertex, entry.units);
            } else if recent.members != (first, entry.units) {
                recent.list(vertex, entry.units);
            }
            out.write_all(&recent.text)?;
        }
        Ok(())
    }
}

impl Recent {
    fn restyle(&mut self, graph: &Graph, entry: ResourceUnits, style: Style, pretty: bool) -> io::Result<()> {
        let mode = [["s", "x"], ["shared", "exclusive"]][usize::from(pretty)][usize::from(style.exclusive)];
        self.style = style;
        graph[entry.vertex].name_parts(0).0.clone_into(&mut self.stem);
        self.head.clear();
        self.head.extend_from_slice(b"      ---");
        self.head.resize(self.head.len() + 3 * style.depth, b'-');
        self.head.extend_from_slice(self.stem.as_bytes());
        self.tail.clear();
        if style.is_pool {
            writeln!(self.tail, "[{}:{mode}]", super::member_amount(graph, entry))
        } else {
            writeln!(self.tail, "[{}:{mode}]", style.amount)
        }
    }

    fn list(&mut self, vertex: &Vertex, share: u64) {
        self.members = (vertex.name_parts(0).1, share);
        self.text.clear();
        for member in vertex.members(share.max(1)) {
            self.text.extend_from_slice(&self.head);
            if let (_, Some(number)) = vertex.name_parts(member) {
                self.text.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
            }
            self.text.extend_from_slice(&self.tail);
        }
    }
}
