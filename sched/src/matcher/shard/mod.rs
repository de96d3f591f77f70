//! The changing state of one shard of the graph: which resources are booked, until when, and which are down.
//!
//! Each vertex has a `Cell` with a timeline of its bookings. A booking is an *allocation* if it has started,
//! and a *reservation* if it starts later. A shard does not know which job a booking is for.
//!
//! Each branch also has a row of *free counts*: how much of every resource type beneath it is free now. They
//! let a search skip a full subtree without entering it, and every change updates them on the way up to the
//! shard's roots. For example, allocating 2 cores of an idle node takes 2 cores off the rows of the node, of
//! its rack and of the whole shard. It also takes 1 node off the last two, since the node is no longer idle.
//!
//! `timeline.rs` has the lists of bookings, `future.rs` counts what is free at other times than now, and
//! `contents.rs` compares copies of a shard for audits.

mod contents;
mod future;
mod timeline;

use std::sync::Arc;

use smallvec::SmallVec;

pub use self::contents::Contents;
use self::timeline::{Editor, Timeline};
use crate::graph::{Graph, ResourceUnits, ShardId, Sharing, Vertex, VertexId};
use crate::time::{Interval, StartTime};

/// The free amount of every resource type, by the type's index.
pub(crate) type FreeCounts = SmallVec<[u64; 8]>;

pub(crate) fn add_counts(counts: &mut [u64], more: &[u64]) {
    for (count, amount) in counts.iter_mut().zip(more) {
        *count += amount;
    }
}

/// Subtracts type by type, stopping at zero.
pub(crate) fn subtract_counts(counts: &mut [u64], less: &[u64]) {
    for (count, amount) in counts.iter_mut().zip(less) {
        *count = count.saturating_sub(*amount);
    }
}

/// The bookings, down marks and free counts of one shard of the graph.
#[derive(Clone, Debug)]
pub struct Shard {
    graph: Arc<Graph>,
    id: ShardId,
    /// The state of each vertex, by `Link::cell`.
    cells: Vec<Cell>,
    /// The free counts, as rows with one amount for each resource type. The first row is for the whole shard,
    /// and then there is one for what lies beneath each branch.
    free: Vec<u64>,
}

/// The state of one vertex.
#[derive(Clone, Debug, Default)]
struct Cell {
    /// The units that are allocated now.
    allocated: u64,
    /// The units that are marked down.
    down: u64,
    /// How many allocations there are on the vertex and beneath it.
    allocations: u32,
    /// How many reservations there are on the vertex and beneath it.
    reservations: u32,
    /// For a branch, where its row starts in `Shard::free`.
    row: u32,
    timeline: Timeline,
}

/// The changes to some vertices that their ancestors have yet to take into their counts.
#[derive(Default)]
struct CountChanges {
    /// The change in the number of allocations.
    allocations: i32,
    /// The change in the number of reservations.
    reservations: i32,
    /// Changes to the free counts: the index of a resource type, and a difference that wraps around if it is
    /// negative.
    amounts: SmallVec<[(usize, u64); 16]>,
}

impl Cell {
    /// Returns whether the vertex is open, which means that some of it is neither allocated nor down, and the
    /// units that count as free. A branch counts as free only if nothing beneath it is allocated either.
    fn openness(&self, vertex: &Vertex) -> (bool, u64) {
        let open = vertex.without(vertex.without(vertex.everything(), self.allocated), self.down);
        (open != 0, if vertex.sharing == Sharing::Branch && self.allocations > 0 { 0 } else { open })
    }
}

/// One change to the bookings or the down marks. Applying the ledger's changes in order keeps a copy of a
/// shard equal to the ledger's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Booked(Vec<ResourceUnits>, Interval),
    Released(Vec<ResourceUnits>, Interval),
    Marked { what: ResourceUnits, down: bool },
}

impl Shard {
    /// A shard with nothing booked, and with the resources down that the graph file marks so.
    pub(crate) fn new(graph: &Arc<Graph>, id: ShardId) -> Self {
        let region = graph.region(id);
        let width = region.totals.len();
        let mut shard = Self { graph: graph.clone(), id, cells: Vec::new(), free: vec![0; width] };
        for &vertex in &region.vertices {
            shard.cells.push(Cell {
                down: graph[vertex].down,
                row: shard.free.len() as u32,
                ..Cell::default()
            });
            if graph[vertex].sharing == Sharing::Branch {
                shard.free.extend(std::iter::repeat_n(0, width));
            }
        }
        // Sum the free counts, from children to parents. The shard's roots add to the first row.
        for &id in region.vertices.iter().rev() {
            let vertex = &graph[id];
            let cell = shard.cell(id);
            let (is_open, free_units) = cell.openness(vertex);
            let row = cell.row as usize;
            let parent = vertex.parent.filter(|&parent| graph.shard_of(parent) == shard.id);
            let above = parent.map_or(0, |parent| shard.cell(parent).row as usize);
            shard.free[above + vertex.kind.index()] += vertex.amount(free_units);
            if is_open && vertex.sharing == Sharing::Branch {
                for kind in 0..width {
                    shard.free[above + kind] += shard.free[row + kind];
                }
            }
        }
        shard
    }

    pub fn id(&self) -> ShardId {
        self.id
    }

    pub(crate) fn graph(&self) -> &Arc<Graph> {
        &self.graph
    }

    fn cell(&self, vertex: VertexId) -> &Cell {
        &self.cells[self.graph.link(vertex).cell as usize]
    }

    /// The amount of each resource type that is free now in the whole shard. A branch counts only if nothing
    /// in it is allocated.
    pub(crate) fn summary(&self) -> &[u64] {
        &self.free[..self.graph.resource_types().len()]
    }

    /// The amount of each resource type that is free now beneath a branch.
    #[inline]
    pub(crate) fn free_beneath(&self, branch: VertexId) -> &[u64] {
        &self.free[self.cell(branch).row as usize..][..self.graph.resource_types().len()]
    }

    /// Calls `edit` on the cell of each resource, and updates the counts of the ancestors.
    ///
    /// Where `edit` returns true, `delta` is added to the number of allocations if `is_allocation`, and
    /// otherwise to the number of reservations. The changes of siblings are collected and carried up
    /// together.
    fn update_each(
        &mut self,
        resources: &[ResourceUnits],
        is_allocation: bool,
        delta: i32,
        mut edit: impl FnMut(&Vertex, &mut Cell, u64) -> bool,
    ) {
        let mut changes = CountChanges::default();
        // The vertex that `changes` must be applied to next: the parent of the last vertex that was edited.
        let mut pending: Option<VertexId> = None;
        // In reverse, children come before their parents, so a whole node takes only one walk up the tree.
        for &ResourceUnits { vertex: id, units } in resources.iter().rev() {
            let parent = self.parent(id);
            let is_from_children = pending == Some(id);
            if !is_from_children && pending != parent {
                self.carry_up(pending, &mut changes);
            }
            let mut edit_cell = |vertex: &Vertex, cell: &mut Cell| {
                let delta = if edit(vertex, cell, units) { delta } else { 0 };
                if is_allocation { (delta, 0) } else { (0, delta) }
            };
            self.update_cell(id, is_from_children, &mut changes, &mut edit_cell);
            pending = parent;
        }
        self.carry_up(pending, &mut changes);
    }

    /// The parent of a vertex; `None` if the vertex is a root of this shard.
    fn parent(&self, vertex: VertexId) -> Option<VertexId> {
        self.graph[vertex].parent.filter(|&parent| self.graph.shard_of(parent) == self.id)
    }

    /// Applies the changes to a vertex, to its ancestors in this shard and to the shard's summary, and leaves
    /// `changes` empty.
    fn carry_up(&mut self, mut next: Option<VertexId>, changes: &mut CountChanges) {
        while let Some(id) = next {
            self.update_cell(id, true, changes, &mut |_, _| (0, 0));
            next = self.parent(id);
        }
        for (kind, delta) in changes.amounts.drain(..) {
            self.free[kind] = self.free[kind].wrapping_add(delta);
        }
        changes.allocations = 0;
        changes.reservations = 0;
    }

    /// Edits one cell, and leaves in `changes` what its parent must add. `edit` returns the changes in the
    /// numbers of allocations and of reservations.
    ///
    /// If `is_from_children`, the changes so far came from the vertex's children, and apply to this cell too.
    /// Otherwise they came from siblings, and this cell only adds to them.
    fn update_cell(
        &mut self,
        id: VertexId,
        is_from_children: bool,
        changes: &mut CountChanges,
        edit: &mut impl FnMut(&Vertex, &mut Cell) -> (i32, i32),
    ) {
        let vertex = &self.graph[id];
        let cell = &mut self.cells[self.graph.link(id).cell as usize];
        let (was_open, old_free) = cell.openness(vertex);
        let (allocations, reservations) = edit(vertex, cell);
        changes.allocations += allocations;
        changes.reservations += reservations;
        let allocations_here = if is_from_children { changes.allocations } else { allocations };
        let reservations_here = if is_from_children { changes.reservations } else { reservations };
        cell.allocations = cell.allocations.wrapping_add_signed(allocations_here);
        cell.reservations = cell.reservations.wrapping_add_signed(reservations_here);
        let (is_open, new_free) = cell.openness(vertex);
        if vertex.sharing == Sharing::Branch {
            let row = &mut self.free[cell.row as usize..][..self.graph.resource_types().len()];
            if is_from_children {
                for &(kind, delta) in changes.amounts.iter() {
                    row[kind] = row[kind].wrapping_add(delta);
                }
                // The ancestors do not count what lies beneath an allocated or down branch, so the changes
                // stop here.
                if !was_open {
                    changes.amounts.clear();
                }
            }
            // A branch that becomes allocated or down takes its whole row off its ancestors' counts, and puts
            // it back when it is open again.
            if was_open != is_open {
                let signed = |amount: u64| if is_open { amount } else { amount.wrapping_neg() };
                for (kind, &amount) in row.iter().enumerate().filter(|(_, amount)| **amount > 0) {
                    changes.amounts.push((kind, signed(amount)));
                }
            }
        }
        if old_free != new_free {
            let delta = vertex.amount(new_free).wrapping_sub(vertex.amount(old_free));
            changes.amounts.push((vertex.kind.index(), delta));
        }
    }

    /// Books resources of this shard for an interval. It does not check that they are free.
    pub(crate) fn book(&mut self, resources: &[ResourceUnits], interval: Interval) {
        let is_allocation = interval.start.is_none();
        let mut editor = Editor::new(|timeline: &mut Timeline, units| timeline.insert((interval, units)));
        self.update_each(resources, is_allocation, 1, |vertex, cell, units| {
            if is_allocation {
                cell.allocated = vertex.with(cell.allocated, units);
            }
            editor.apply(&mut cell.timeline, units)
        });
    }

    /// Undoes [`Self::book`]. Units that were not booked exactly so are ignored, which keeps the counts
    /// right.
    pub(crate) fn release(&mut self, resources: &[ResourceUnits], interval: Interval) {
        let is_allocation = interval.start.is_none();
        let mut editor = Editor::new(|timeline: &mut Timeline, units| timeline.remove((interval, units)));
        self.update_each(resources, is_allocation, -1, |vertex, cell, units| {
            let was_booked = editor.apply(&mut cell.timeline, units);
            if is_allocation && was_booked {
                cell.allocated = vertex.without(cell.allocated, units);
            }
            was_booked
        });
    }

    /// Applies the part of a change that falls in this shard. A `Marked` change must be about this shard.
    pub(crate) fn apply(&mut self, change: &Change) {
        match change {
            Change::Booked(resources, interval) => {
                self.book(self.graph.in_shard(resources, self.id), *interval)
            }
            Change::Released(resources, interval) => {
                self.release(self.graph.in_shard(resources, self.id), *interval)
            }
            Change::Marked { what, down } => self.mark(*what, *down),
        }
    }

    /// Marks resources as down, or as up again.
    pub(crate) fn mark(&mut self, what: ResourceUnits, down: bool) {
        self.update_each(&[what], true, 0, |_, cell, units| {
            cell.down = if down { cell.down | units } else { cell.down & !units };
            true
        });
    }

    /// The bookings on a vertex, each with its interval and its units, in order of start.
    pub(crate) fn spans(&self, vertex: VertexId) -> &[(Interval, u64)] {
        self.cell(vertex).timeline.spans()
    }

    /// The units of a vertex that are marked down.
    pub(crate) fn down(&self, vertex: VertexId) -> u64 {
        self.cell(vertex).down
    }

    /// The units of a vertex that are neither down nor booked at any time in a period. The state of its
    /// ancestors and children is not considered.
    pub(crate) fn available(&self, id: VertexId, when: StartTime) -> u64 {
        let vertex = &self.graph[id];
        let cell = self.cell(id);
        match when {
            StartTime::Ever => vertex.everything(),
            _ => vertex.without(vertex.without(vertex.everything(), cell.down), self.booked(id, when)),
        }
    }

    /// The units of a vertex that are booked at some time in a period. For a pool, that is its peak use.
    fn booked(&self, id: VertexId, when: StartTime) -> u64 {
        let vertex = &self.graph[id];
        let cell = self.cell(id);
        let (from, until) = match when {
            StartTime::Ever => return 0,
            StartTime::Now { .. } if cell.reservations == 0 => return cell.allocated,
            StartTime::Now { until } => (None, until),
            StartTime::Later { from, until } => (Some(from), until),
        };
        if vertex.sharing == Sharing::Pool && cell.reservations > 0 {
            return cell.timeline.peak(from, until);
        }
        cell.timeline.during(from, until).fold(0, |used, (_, units)| vertex.with(used, *units))
    }

    /// Whether nothing on or beneath a vertex, within this shard, is booked in a period.
    pub(crate) fn is_idle(&self, vertex: VertexId, when: StartTime) -> bool {
        let cell = self.cell(vertex);
        match when {
            StartTime::Now { .. } if cell.allocations > 0 => false,
            _ if cell.allocations + cell.reservations == 0 => true,
            _ if self.booked(vertex, when) != 0 => false,
            // Every booking is on the vertex itself, so there is none to look for beneath it.
            _ if (cell.allocations + cell.reservations) as usize == cell.timeline.spans().len() => true,
            _ => {
                let children = self.graph.children(vertex).iter();
                let mut local = children.filter(|&&child| self.graph.shard_of(child) == self.id);
                local.all(|&child| self.is_idle(child, when))
            }
        }
    }

    /// Whether a vertex id is valid, belongs to this shard, and has not been removed.
    pub(crate) fn has(&self, vertex: VertexId) -> bool {
        self.graph.contains(vertex)
            && self.graph.shard_of(vertex) == self.id
            && self.graph[vertex].everything() != 0
    }

    /// Whether the vertex belongs to this shard, and the units are a part of the vertex that is not empty.
    pub(crate) fn owns(&self, ResourceUnits { vertex, units }: ResourceUnits) -> bool {
        self.has(vertex)
            && units != 0
            && self.graph[vertex].without(units, self.graph[vertex].everything()) == 0
    }

    /// Whether the units are up and unbooked for a period, whatever the state of the vertex's ancestors and
    /// children.
    pub(crate) fn has_room(&self, units: ResourceUnits, when: StartTime) -> bool {
        self.graph[units.vertex].without(units.units, self.available(units.vertex, when)) == 0
    }
}

impl Change {
    /// The shards that the change affects.
    pub fn shards(&self, graph: &Graph) -> SmallVec<[ShardId; 4]> {
        match self {
            Self::Booked(resources, _) | Self::Released(resources, _) => {
                graph.by_shard(resources).map(|(shard, _)| shard).collect()
            }
            Self::Marked { what, .. } => smallvec::smallvec![graph.shard_of(what.vertex)],
        }
    }
}
