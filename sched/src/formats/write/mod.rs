//! Resources as text: Fluxion's output formats, and drawings of a whole machine.

mod drawing;
mod jgf;
mod rv1;
mod tree;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::io::Write;

pub use self::drawing::Drawing;
use crate::graph::{Graph, ResourceUnits, VertexId};
use crate::matcher::{Note, Placement};
use crate::request::Request;
use crate::time::Interval;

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

/// Writes sets of resources in one format. It keeps its buffers from one to the next.
#[derive(Debug, Default)]
pub struct Writer {
    format: Format,
    /// The subsystem that the graph is of, if not containment.
    subsystem: Option<String>,
    /// How many slots a job was granted, or zero.
    slots: u32,
    /// The holds, and with a share of zero the vertices that they lie in; children first.
    entries: Vec<ResourceUnits>,
    /// The last hold met and the vertices around it, outermost first.
    around: Vec<ResourceUnits>,
    lines: tree::Lines,
}

/// The graph as one match saw it.
struct View<'a> {
    graph: &'a Graph,
    /// Second parents, where the match went through them.
    parents: BTreeMap<VertexId, VertexId>,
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

    /// Bounded, since second parents could lead in a circle.
    fn ancestors(&self, vertex: VertexId) -> impl Iterator<Item = VertexId> {
        std::iter::successors(Some(vertex), |&vertex| self.parent(vertex)).take(u8::MAX.into())
    }
}

impl Writer {
    pub fn new(format: Format, subsystem: Option<String>) -> Self {
        Self { format, subsystem, ..Self::default() }
    }

    pub fn for_job(format: Format, slots: u32) -> Self {
        Self { format, slots, ..Self::default() }
    }

    pub(crate) fn subsystem(&self) -> &str {
        self.subsystem.as_deref().unwrap_or("containment")
    }

    /// Appends the holds and the vertices that they lie in. Nothing is written for no holds.
    pub fn write(
        &mut self,
        graph: &Graph,
        resources: &[ResourceUnits],
        interval: Option<Interval>,
        out: &mut Vec<u8>,
    ) {
        // Writing to memory cannot fail.
        let _ = self.write_seen(&View::new(graph), resources, interval, out);
    }

    /// The same for what `find` found. There an exclusive vertex does not stand for its contents, so none are left out.
    pub(crate) fn write_found(&mut self, graph: &Graph, found: &[ResourceUnits], out: &mut Vec<u8>) {
        let format = match self.format {
            Format::JgfShorthand => Format::Jgf,
            Format::Rv1Shorthand => Format::Rv1,
            format => format,
        };
        Self::new(format, self.subsystem.clone()).write(graph, found, None, out);
    }

    /// The same, with the labels of a request and the second parents that its match went through.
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
                Note::Label { vertex, member, part } => {
                    view.labels.extend(
                        request.parts[usize::from(part)]
                            .label
                            .as_deref()
                            .map(|label| ((vertex, member.into()), label)),
                    );
                }
            }
        }
        self.write_seen(&view, &found.resources, Some(interval), out)
    }

    fn write_seen(
        &mut self,
        view: &View<'_>,
        resources: &[ResourceUnits],
        interval: Option<Interval>,
        out: &mut impl Write,
    ) -> io::Result<()> {
        self.order(view, resources);
        let graph = view.graph;
        let entries = &self.entries;
        let jgf = |shorthand| jgf::document(view, entries, self.subsystem(), shorthand);
        let value = match self.format {
            _ if entries.is_empty() => return Ok(()),
            Format::Simple | Format::PrettySimple => {
                return self.lines.write(view, entries, self.format == Format::PrettySimple, out);
            }
            Format::Jgf | Format::JgfShorthand => Some(jgf(self.format == Format::JgfShorthand)),
            Format::Rlite => rv1::Execution::of(graph, entries).map(rv1::Execution::into_rlite),
            Format::Rv1 | Format::Rv1Nosched | Format::Rv1Shorthand => rv1::Execution::of(graph, entries)
                .map(|execution| {
                    let scheduling =
                        (self.format != Format::Rv1Nosched).then(|| jgf(self.format == Format::Rv1Shorthand));
                    execution.into_document(interval, self.slots, scheduling)
                }),
        };
        let Some(value) = value else { return Ok(()) };
        serde_json::to_writer(&mut *out, &value)?;
        writeln!(out)
    }

    fn order(&mut self, view: &View<'_>, resources: &[ResourceUnits]) {
        let Self { entries, around, .. } = self;
        entries.clear();
        // A vertex is entered once the holds have left it, which mostly leaves nothing to sort.
        for &units in resources {
            let position = |vertex| around.iter().rposition(|open| open.vertex == vertex);
            let known =
                view.ancestors(units.vertex).skip(1).find_map(position).map_or(0, |nearest| nearest + 1);
            entries.extend(around.drain(known..).rev());
            let nearest = around.last().map(|open| open.vertex);
            around.push(units);
            if view.parent(units.vertex) != nearest {
                let fresh = view.ancestors(units.vertex).skip(1).take_while(|&above| Some(above) != nearest);
                around.extend(fresh.map(|vertex| ResourceUnits { vertex, units: 0 }));
                around[known..].reverse();
            }
        }
        entries.extend(around.drain(..).rev());
        let key = |vertex| (view.graph.link(vertex).postorder, vertex);
        if view.parents.is_empty() {
            entries.sort_by_key(|entry| (key(entry.vertex), Reverse(entry.units)));
        } else {
            let last = (u32::MAX, VertexId::ROOT);
            let path = |vertex| {
                view.ancestors(vertex)
                    .map(key)
                    .collect::<Vec<_>>()
                    .into_iter()
                    .rev()
                    .chain([last])
                    .collect::<Vec<_>>()
            };
            entries.sort_by_cached_key(|entry| (path(entry.vertex), Reverse(entry.units)));
        }
        entries.dedup_by_key(|entry| entry.vertex);
    }
}

/// The amount to show for each member of an entry, in the graph's own unit.
fn member_amount(graph: &Graph, entry: ResourceUnits) -> f64 {
    let vertex = &graph[entry.vertex];
    let steps = if vertex.sharing == crate::graph::Sharing::Pool { entry.units } else { vertex.size };
    steps as f64 / graph.steps_per_unit(vertex.kind) as f64
}
