//! Writes Fluxion's `simple` and `pretty_simple` formats: a line for each resource, indented by its depth.

use std::io;
use std::io::Write;

use super::View;
use crate::graph::{Graph, ResourceUnits, Sharing, Vertex};

/// Writes the lines, and caches the text last written for each resource type. Most nodes are alike, so the
/// lines for one node's cores can usually be copied for the next node.
#[derive(Debug, Default)]
pub(super) struct Lines(Vec<CachedLines>);

/// The lines last written for one resource type, and the inputs that they were made from.
#[derive(Debug, Default)]
struct CachedLines {
    /// The text of a line before the resource's number. It depends on `stem` and `style`, as does `tail`.
    head: Vec<u8>,
    /// The text of a line after the resource's number.
    tail: Vec<u8>,
    stem: String,
    style: Style,
    /// The finished lines, one for each leaf.
    text: Vec<u8>,
    /// The number of the vertex's first leaf, and the units, for which `text` was made.
    made_for: (Option<i64>, u64),
}

/// Everything but the name that decides how a resource's line looks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Style {
    depth: usize,
    amount: u64,
    is_pool: bool,
    exclusive: bool,
}

impl Lines {
    /// Writes the lines for `entries`, children first. `pretty` puts parents first, and writes `shared` and
    /// `exclusive` in place of `s` and `x`.
    pub(super) fn write(
        &mut self,
        view: &View<'_>,
        entries: &[ResourceUnits],
        pretty: bool,
        out: &mut impl Write,
    ) -> io::Result<()> {
        let graph = view.graph;
        self.0.resize_with(graph.resource_types().len(), CachedLines::default);
        let mut rest = entries;
        while let Some(&entry) = if pretty { rest.split_off_last() } else { rest.split_off_first() } {
            let vertex = &graph[entry.vertex];
            let depth = view.depth(entry.vertex);
            let (stem, first) = vertex.name_parts(0);
            let cached = &mut self.0[vertex.kind.index()];
            let is_pool = vertex.sharing == Sharing::Pool;
            let amount = if is_pool { entry.units } else { vertex.size };
            let style = Style { depth, amount, is_pool, exclusive: entry.units != 0 };
            if cached.style != style || cached.stem != stem {
                cached.restyle(graph, entry, style, pretty)?;
                cached.rebuild_text(vertex, entry.units);
            } else if cached.made_for != (first, entry.units) {
                cached.rebuild_text(vertex, entry.units);
            }
            out.write_all(&cached.text)?;
        }
        Ok(())
    }
}

impl CachedLines {
    /// Rebuilds `head` and `tail` for an entry with a different name or style.
    fn restyle(&mut self, graph: &Graph, entry: ResourceUnits, style: Style, pretty: bool) -> io::Result<()> {
        let mode = match (pretty, style.exclusive) {
            (false, false) => "s",
            (false, true) => "x",
            (true, false) => "shared",
            (true, true) => "exclusive",
        };
        self.style = style;
        graph[entry.vertex].name_parts(0).0.clone_into(&mut self.stem);
        self.head.clear();
        self.head.extend_from_slice(b"      ---");
        self.head.resize(self.head.len() + 3 * style.depth, b'-');
        self.head.extend_from_slice(self.stem.as_bytes());
        self.tail.clear();
        if style.is_pool {
            writeln!(self.tail, "[{}:{mode}]", super::printed_amount(graph, entry))
        } else {
            writeln!(self.tail, "[{}:{mode}]", style.amount)
        }
    }

    /// Rebuilds `text`, with a line for each leaf among these units of the vertex.
    fn rebuild_text(&mut self, vertex: &Vertex, units: u64) {
        self.made_for = (vertex.name_parts(0).1, units);
        self.text.clear();
        for leaf in vertex.offsets(units.max(1)) {
            self.text.extend_from_slice(&self.head);
            if let (_, Some(number)) = vertex.name_parts(leaf) {
                self.text.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
            }
            self.text.extend_from_slice(&self.tail);
        }
    }
}
