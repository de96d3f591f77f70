//! Who holds what, and until when, in one shard of the graph.

mod contents;
mod timeline;

use std::sync::Arc;

use smallvec::SmallVec;

pub use self::contents::Contents;
use self::timeline::{Editor, Timeline};
use crate::graph::{Graph, ResourceUnits, ShardId, Sharing, Vertex, VertexId};
use crate::time::{Interval, StartTime, Timestamp};

/// An amount of every kind.
pub(crate) type FreeCounts = SmallVec<[u64; 8]>;

#[derive(Clone, Debug)]
pub struct Shard {
    graph: Arc<Graph>,
    id: ShardId,
    cells: Vec<Cell>,
    /// Rows of what is free now: first for the whole shard, then beneath each branch.
    free: Vec<u64>,
}

#[derive(Clone, Debug, Default)]
struct Cell {
    held: u64,
    down: u64,
    /// How many holds, and how many reservations, there are on it and beneath it.
    busy: u32,
    reserved: u32,
    /// Where its row starts in `free`, if it is a branch.
    row: u32,
    timeline: Timeline,
}

/// What changes beneath a vertex mean for it.
#[derive(Default)]
struct Effect {
    busy: i32,
    reserved: i32,
    /// The kinds whose free amounts change, each with a difference that wraps around if negative.
    amounts: SmallVec<[(usize, u64); 16]>,
}

impl Cell {
    /// Whether any of the vertex is free, and the share of it that counts as free: a branch must be idle.
    fn openness(&self, vertex: &Vertex) -> (bool, u64) {
        let open = vertex.without(vertex.without(vertex.everything(), self.held), self.down);
        (open != 0, if vertex.sharing == Sharing::Branch && self.busy > 0 { 0 } else { open })
    }
}

/// One step that keeps a copy of a shard equal to the ledger's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Booked(Vec<ResourceUnits>, Interval),
    Released(Vec<ResourceUnits>, Interval),
    Marked { what: ResourceUnits, down: bool },
}

impl Shard {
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
        for &id in region.vertices.iter().rev() {
            let vertex = &graph[id];
            let cell = shard.cell(id);
            let (is_open, own) = cell.openness(vertex);
            let row = cell.row as usize;
            let parent = vertex.parent.filter(|&parent| graph.shard_of(parent) == shard.id);
            let above = parent.map_or(0, |parent| shard.cell(parent).row as usize);
            shard.free[above + vertex.kind.index()] += vertex.amount(own);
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

    /// What is free now in the whole shard. A branch counts only if nothing in it is held.
    pub(crate) fn summary(&self) -> &[u64] {
        &self.free[..self.graph.kinds().len()]
    }

    #[inline]
    pub(crate) fn free_beneath(&self, branch: VertexId) -> &[u64] {
        &self.free[self.cell(branch).row as usize..][..self.graph.kinds().len()]
    }

    /// Edits the cell of each hold, and where that says so, adds `step` to its count of holds or else of
    /// reservations. Siblings' changes go up through the counts above them together.
    fn update_each(
        &mut self,
        resources: &[ResourceUnits],
        held: bool,
        step: i32,
        mut edit: impl FnMut(&Vertex, &mut Cell, u64) -> bool,
    ) {
        let mut effect = Effect::default();
        let mut rest = resources;
        // Children come last, and so are met first: a whole node then takes one walk up.
        let mut pending: Option<VertexId> = None;
        while let Some(&ResourceUnits { vertex: id, units: share }) = rest.split_off_last() {
            let parent = self.parent(id);
            let absorbs = pending == Some(id);
            if !absorbs && pending != parent {
                self.carry_up(pending, &mut effect);
            }
            let mut own = |vertex: &Vertex, cell: &mut Cell| {
                let step = if edit(vertex, cell, share) { step } else { 0 };
                if held { (step, 0) } else { (0, step) }
            };
            self.pass(id, absorbs, &mut effect, &mut own);
            pending = parent;
        }
        self.carry_up(pending, &mut effect);
    }

    fn parent(&self, vertex: VertexId) -> Option<VertexId> {
        self.graph[vertex].parent.filter(|&parent| self.graph.shard_of(parent) == self.id)
    }

    /// Applies an effect to a vertex, to all above it and to the summary, which uses it up.
    fn carry_up(&mut self, mut next: Option<VertexId>, effect: &mut Effect) {
        while let Some(id) = next {
            self.pass(id, true, effect, &mut |_, _| (0, 0));
            next = self.parent(id);
        }
        for (kind, delta) in effect.amounts.drain(..) {
            self.free[kind] = self.free[kind].wrapping_add(delta);
        }
        (effect.busy, effect.reserved) = (0, 0);
    }

    /// Edits one cell, and leaves in `effect` what its parent must take in. If it `absorbs` the effect so far,
    /// that came from its children; otherwise from its siblings.
    fn pass(
        &mut self,
        id: VertexId,
        absorbs: bool,
        effect: &mut Effect,
        edit: &mut impl FnMut(&Vertex, &mut Cell) -> (i32, i32),
    ) {
        let vertex = &self.graph[id];
        let cell = &mut self.cells[self.graph.link(id).cell as usize];
        let (was_open, had) = cell.openness(vertex);
        let (busy, reserved) = edit(vertex, cell);
        (effect.busy, effect.reserved) = (effect.busy + busy, effect.reserved + reserved);
        cell.busy = cell.busy.wrapping_add_signed(if absorbs { effect.busy } else { busy });
        cell.reserved = cell.reserved.wrapping_add_signed(if absorbs { effect.reserved } else { reserved });
        let (is_open, has) = cell.openness(vertex);
        if vertex.sharing == Sharing::Branch {
            let row = &mut self.free[cell.row as usize..][..self.graph.kinds().len()];
            if absorbs {
                for &(kind, delta) in effect.amounts.iter() {
                    row[kind] = row[kind].wrapping_add(delta);
                }
                effect.amounts.truncate(if was_open { usize::MAX } else { 0 });
            }
            if was_open != is_open {
                let signed = |amount: u64| if is_open { amount } else { amount.wrapping_neg() };
                for (kind, &amount) in row.iter().enumerate().filter(|(_, amount)| **amount > 0) {
                    effect.amounts.push((kind, signed(amount)));
                }
            }
        }
        if had != has {
            effect.amounts.push((vertex.kind.index(), vertex.amount(has).wrapping_sub(vertex.amount(had))));
        }
    }

    pub(crate) fn book(&mut self, resources: &[ResourceUnits], interval: Interval) {
        let held = interval.start.is_none();
        let mut editor = Editor::new(|timeline: &mut Timeline, share| timeline.insert((interval, share)));
        self.update_each(resources, held, 1, |vertex, cell, share| {
            cell.held = vertex.with(cell.held, if held { share } else { 0 });
            editor.apply(&mut cell.timeline, share)
        });
    }

    /// Undoes [`Self::book`]. A hold that is not booked is ignored, so counts never go wrong.
    pub(crate) fn release(&mut self, resources: &[ResourceUnits], interval: Interval) {
        let held = interval.start.is_none();
        let mut editor = Editor::new(|timeline: &mut Timeline, share| timeline.remove((interval, share)));
        self.update_each(resources, held, -1, |vertex, cell, share| {
            let was_booked = editor.apply(&mut cell.timeline, share);
            cell.held = vertex.without(cell.held, if held && was_booked { share } else { 0 });
            was_booked
        });
    }

    /// Carries out the part of a change that falls in this shard.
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

    pub(crate) fn mark(&mut self, what: ResourceUnits, down: bool) {
        self.update_each(&[what], true, 0, |_, cell, share| {
            cell.down = if down { cell.down | share } else { cell.down & !share };
            true
        });
    }

    pub(crate) fn spans(&self, vertex: VertexId) -> &[(Interval, u64)] {
        self.cell(vertex).timeline.spans()
    }

    pub(crate) fn down(&self, vertex: VertexId) -> u64 {
        self.cell(vertex).down
    }

    /// The share of a vertex that is neither down nor booked at any time in a period.
    pub(crate) fn available(&self, id: VertexId, when: StartTime) -> u64 {
        let vertex = &self.graph[id];
        let cell = self.cell(id);
        match when {
            StartTime::Ever => vertex.everything(),
            _ => vertex.without(vertex.without(vertex.everything(), cell.down), self.booked(id, when)),
        }
    }

    fn booked(&self, id: VertexId, when: StartTime) -> u64 {
        let vertex = &self.graph[id];
        let cell = self.cell(id);
        let (from, until) = match when {
            StartTime::Ever => return 0,
            StartTime::Now { .. } if cell.reserved == 0 => return cell.held,
            StartTime::Now { until } => (None, until),
            StartTime::Later { from, until } => (Some(from), until),
        };
        let overlapping = || cell.timeline.during(from, until);
        if vertex.sharing != Sharing::Pool || cell.reserved == 0 {
            return overlapping().fold(0, |used, (_, share)| vertex.with(used, *share));
        }
        // A pool's use peaks when the period or some span in it starts.
        let used_at = |time: Option<Timestamp>| {
            overlapping()
                .filter(|(interval, _)| interval.start <= time && Some(interval.end) > time)
                .map(|(_, share)| share)
                .sum()
        };
        overlapping().map(|(interval, _)| used_at(interval.start.max(from))).max().unwrap_or(0)
    }

    /// Whether nothing on or beneath a vertex, within this shard, is booked in a period.
    pub(crate) fn is_idle(&self, vertex: VertexId, when: StartTime) -> bool {
        let cell = self.cell(vertex);
        match when {
            StartTime::Now { .. } if cell.busy > 0 => false,
            _ if cell.busy + cell.reserved == 0 => true,
            _ if self.booked(vertex, when) != 0 => false,
            _ if (cell.busy + cell.reserved) as usize == cell.timeline.spans().len() => true,
            _ => {
                let mut own = self
                    .graph
                    .children(vertex)
                    .iter()
                    .filter(|&&child| self.graph.shard_of(child) == self.id);
                own.all(|&child| self.is_idle(child, when))
            }
        }
    }

    pub(crate) fn has(&self, vertex: VertexId) -> bool {
        self.graph.contains(vertex)
            && self.graph.shard_of(vertex) == self.id
            && self.graph[vertex].everything() != 0
    }

    /// Whether the shard has this vertex and the share is a part of it.
    pub(crate) fn owns(&self, ResourceUnits { vertex, units: share }: ResourceUnits) -> bool {
        self.has(vertex)
            && share != 0
            && self.graph[vertex].without(share, self.graph[vertex].everything()) == 0
    }

    /// Whether the share itself is there to be had, whatever the state of its ancestors and children.
    pub(crate) fn has_room(&self, units: ResourceUnits, when: StartTime) -> bool {
        self.graph[units.vertex].without(units.units, self.available(units.vertex, when)) == 0
    }
}

impl Change {
    /// The shards that this change concerns.
    pub fn shards(&self, graph: &Graph) -> Vec<ShardId> {
        match self {
            Self::Booked(resources, _) | Self::Released(resources, _) => {
                graph.by_shard(resources).map(|(shard, _)| shard).collect()
            }
            Self::Marked { what, .. } => vec![graph.shard_of(what.vertex)],
        }
    }
}
