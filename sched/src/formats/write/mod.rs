//! Writes sets of resources in Fluxion's output formats, and draws whole graphs.
//!
//! [`Writer`] puts the resources in order, and then `tree.rs` writes `simple` and `pretty_simple`, `jgf.rs`
//! writes JGF, and `rv1.rs` writes Flux's R. `drawing.rs` draws a whole graph with its usage.

mod drawing;
mod jgf;
mod rv1;
mod tree;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::io::Write;

pub use self::drawing::Drawing;
use crate::graph::{Graph, ResourceUnits, Sharing, VertexId};
use crate::matcher::{Note, Placement};
use crate::request::Request;
use crate::time::Interval;

/// One of Fluxion's output formats, which it calls match formats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Format {
    #[default]
    Simple,
    PrettySimple,
    Jgf,
    JgfShorthand,
    Rlite,
    Rv1,
    Rv1Nosched,
    Rv1Shorthand,
}

impl Format {
    /// Each format with the name that users give for it.
    pub const NAMES: [(&str, Self); 8] = [
        ("simple", Self::Simple),
        ("pretty_simple", Self::PrettySimple),
        ("jgf", Self::Jgf),
        ("jgf_shorthand", Self::JgfShorthand),
        ("rlite", Self::Rlite),
        ("rv1", Self::Rv1),
        ("rv1_nosched", Self::Rv1Nosched),
        ("rv1_shorthand", Self::Rv1Shorthand),
    ];
}

/// Writes sets of resources in one format. It reuses its buffers, so keep one writer for many sets.
#[derive(Debug, Default)]
pub struct Writer {
    format: Format,
    /// The subsystem whose tree the graph is, such as `power`. `None` means containment.
    subsystem: Option<String>,
    /// How many slots the job was granted, for R's `nslots`. Zero leaves that key out.
    slots: u32,
    /// What is to be written, with children before their parents: the resources, and their ancestors with
    /// `units` of zero.
    entries: Vec<ResourceUnits>,
    /// Scratch space for [`Self::order`]: the path from the root to the resource that it visited last.
    path: Vec<ResourceUnits>,
    lines: tree::Lines,
}

/// The graph as one match saw it, with the match's labels and its choice of parents.
struct View<'a> {
    graph: &'a Graph,
    /// For each vertex that the match reached through a second parent, that parent.
    parents: BTreeMap<VertexId, VertexId>,
    /// The jobspec's label for each labelled resource, by vertex and by position in the vertex's bitmap.
    labels: BTreeMap<(VertexId, u32), &'a str>,
}

impl<'a> View<'a> {
    fn new(graph: &'a Graph) -> Self {
        Self { graph, parents: BTreeMap::new(), labels: BTreeMap::new() }
    }

    #[inline]
    fn parent(&self, vertex: VertexId) -> Option<VertexId> {
        self.parents.get(&vertex).copied().or(self.graph[vertex].parent)
    }

    fn depth(&self, vertex: VertexId) -> usize {
        if self.parents.is_empty() {
            self.graph.link(vertex).depth.into()
        } else {
            self.ancestors(vertex).count() - 1
        }
    }

    /// The vertex, then its ancestors from the nearest. The length is limited because second parents could
    /// form a loop.
    fn ancestors(&self, vertex: VertexId) -> impl Iterator<Item = VertexId> {
        std::iter::successors(Some(vertex), |&vertex| self.parent(vertex)).take(u8::MAX.into())
    }
}

impl Writer {
    pub fn new(format: Format, subsystem: Option<String>) -> Self {
        Self { format, subsystem, ..Self::default() }
    }

    /// A writer for the resources of a job that was granted this many slots.
    pub fn for_job(format: Format, slots: u32) -> Self {
        Self { format, slots, ..Self::default() }
    }

    pub(crate) fn subsystem(&self) -> &str {
        self.subsystem.as_deref().unwrap_or("containment")
    }

    /// Appends the resources and their ancestors to `out`. If there are no resources, it appends nothing.
    pub fn write(
        &mut self,
        graph: &Graph,
        resources: &[ResourceUnits],
        interval: Option<Interval>,
        out: &mut Vec<u8>,
    ) {
        // Writing to memory cannot fail.
        let _ = self.write_view(&View::new(graph), resources, interval, out);
    }

    /// Writes the result of a `find` command. A shorthand format is written in full, because in such a result
    /// an exclusive vertex does not imply that everything inside it was found.
    pub(crate) fn write_found(&mut self, graph: &Graph, found: &[ResourceUnits], out: &mut Vec<u8>) {
        let format = match self.format {
            Format::JgfShorthand => Format::Jgf,
            Format::Rv1Shorthand => Format::Rv1,
            format => format,
        };
        Self::new(format, self.subsystem.clone()).write(graph, found, None, out);
    }

    /// Writes the result of a match, with the request's labels and the second parents that the match went
    /// through.
    pub(crate) fn write_match(
        &mut self,
        graph: &Graph,
        request: &Request,
        found: &Placement,
        interval: Interval,
        out: &mut impl Write,
    ) -> io::Result<()> {
        let mut view = View::new(graph);
        for &note in &found.notes {
            match note {
                Note::Via { vertex, parent } => _ = view.parents.insert(vertex, parent),
                Note::Label { vertex, offset: member, part } => {
                    if let Some(label) = &request.parts[usize::from(part)].label {
                        view.labels.insert((vertex, member.into()), label);
                    }
                }
            }
        }
        self.write_view(&view, &found.resources, Some(interval), out)
    }

    fn write_view(
        &mut self,
        view: &View<'_>,
        resources: &[ResourceUnits],
        interval: Option<Interval>,
        out: &mut impl Write,
    ) -> io::Result<()> {
        self.order(view, resources);
        let entries = &self.entries;
        if entries.is_empty() {
            return Ok(());
        }
        let jgf = |shorthand| jgf::document(view, entries, self.subsystem(), shorthand);
        let value = match self.format {
            Format::Simple | Format::PrettySimple => {
                return self.lines.write(view, entries, self.format == Format::PrettySimple, out);
            }
            Format::Jgf | Format::JgfShorthand => jgf(self.format == Format::JgfShorthand),
            Format::Rlite | Format::Rv1 | Format::Rv1Nosched | Format::Rv1Shorthand => {
                let Some(execution) = rv1::Execution::of(view.graph, entries) else { return Ok(()) };
                match self.format {
                    Format::Rlite => execution.into_rlite(),
                    Format::Rv1Nosched => execution.into_document(interval, self.slots, None),
                    _ => {
                        let scheduling = jgf(self.format == Format::Rv1Shorthand);
                        execution.into_document(interval, self.slots, Some(scheduling))
                    }
                }
            }
        };
        serde_json::to_writer(&mut *out, &value)?;
        writeln!(out)
    }

    /// Fills `entries` with the resources and their ancestors, each once, with children before their parents.
    fn order(&mut self, view: &View<'_>, resources: &[ResourceUnits]) {
        let Self { entries, path, .. } = self;
        entries.clear();
        // An ancestor is appended when the first resource outside it is reached. Resources usually arrive in
        // tree order, so this leaves little for the sort below to do.
        for &units in resources {
            let position = |vertex| path.iter().rposition(|open| open.vertex == vertex);
            let shared_depth =
                view.ancestors(units.vertex).skip(1).find_map(position).map_or(0, |nearest| nearest + 1);
            entries.extend(path.drain(shared_depth..).rev());
            let nearest = path.last().map(|open| open.vertex);
            path.push(units);
            if view.parent(units.vertex) != nearest {
                let fresh = view.ancestors(units.vertex).skip(1).take_while(|&above| Some(above) != nearest);
                path.extend(fresh.map(|vertex| ResourceUnits { vertex, units: 0 }));
                path[shared_depth..].reverse();
            }
        }
        entries.extend(path.drain(..).rev());
        let key = |vertex| (view.graph.link(vertex).postorder, vertex);
        if view.parents.is_empty() {
            entries.sort_by_key(|entry| (key(entry.vertex), Reverse(entry.units)));
        } else {
            // The graph's postorder does not apply under second parents, so sort by the whole path from the
            // root. Ending each path with the largest key puts a parent after its children.
            let path_from_root = |vertex| {
                let mut keys: Vec<_> = view.ancestors(vertex).map(key).collect();
                keys.reverse();
                keys.push((u32::MAX, VertexId::ROOT));
                keys
            };
            entries.sort_by_cached_key(|entry| (path_from_root(entry.vertex), Reverse(entry.units)));
        }
        entries.dedup_by_key(|entry| entry.vertex);
    }
}

/// The amount to print for an entry, in the graph's unit for its type: the amount taken from a pool, or else
/// the size of one leaf or branch.
fn printed_amount(graph: &Graph, entry: ResourceUnits) -> f64 {
    let vertex = &graph[entry.vertex];
    let base_units = if vertex.sharing == Sharing::Pool { entry.units } else { vertex.size };
    base_units as f64 / graph.base_units_per_unit(vertex.kind) as f64
}
