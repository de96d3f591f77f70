//! Who holds what, and until when, in one shard of the graph.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::graph::{Form, Graph, Hold, ShardId, VertexId};
use crate::time::{Term, Timestamp, When};

/// An amount of every kind.
pub(crate) type Row = SmallVec<[u64; 8]>;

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
    /// Its timeline. Empty, and so without an allocation, where nothing is planned.
    spans: Vec<(Term, u64)>,
}

/// One step that keeps a copy of a shard equal to the ledger's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Booked(Vec<Hold>, Term),
    Released(Vec<Hold>, Term),
    Marked { what: Hold, down: bool },
}

/// Everything a shard knows, in a form that can be compared.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contents {
    pub(crate) bookings: Vec<(Hold, Term)>,
    pub(crate) down: Vec<Hold>,
    pub(crate) free: Vec<u64>,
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
            if graph[vertex].form == Form::Branch {
                shard.free.extend(std::iter::repeat_n(0, width));
            }
        }
        for &vertex in region.vertices.iter().rev() {
            let (open, row) = (shard.open_amounts(vertex), shard.row_above(vertex));
            shard.free[row..].iter_mut().zip(open).for_each(|(sum, amount)| *sum += amount);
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

    fn cell_mut(&mut self, vertex: VertexId) -> &mut Cell {
        &mut self.cells[self.graph.link(vertex).cell as usize]
    }

    fn parent(&self, vertex: VertexId) -> Option<VertexId> {
        self.graph[vertex].parent.filter(|&parent| self.graph.shard_of(parent) == self.id)
    }

    fn row_above(&self, vertex: VertexId) -> usize {
        self.parent(vertex).map_or(0, |parent| self.cell(parent).row as usize)
    }

    /// What is free now in the whole shard. A branch counts only if nothing in it is held.
    pub(crate) fn summary(&self) -> &[u64] {
        &self.free[..self.graph.kinds().len()]
    }

    pub(crate) fn free_beneath(&self, branch: VertexId) -> &[u64] {
        &self.free[self.cell(branch).row as usize..][..self.graph.kinds().len()]
    }

    /// What a vertex and its subtree add to the free amounts above it.
    fn open_amounts(&self, id: VertexId) -> Row {
        let (vertex, cell) = (&self.graph[id], self.cell(id));
        let open = vertex.without(vertex.without(vertex.everything(), cell.held), cell.down);
        let is_branch = vertex.form == Form::Branch;
        let mut amounts = match is_branch && open != 0 {
            true => Row::from_slice(self.free_beneath(id)),
            false => Row::from_elem(0, self.graph.kinds().len()),
        };
        if !is_branch || cell.busy == 0 {
            amounts[vertex.kind.index()] += vertex.amount(open);
        }
        amounts
    }

    /// Edits a cell, and carries the difference up through the free counts.
    fn update(&mut self, mut vertex: VertexId, busy: i32, reserved: i32, edit: impl FnOnce(&mut Cell)) {
        let mut before = self.open_amounts(vertex);
        edit(self.cell_mut(vertex));
        loop {
            let cell = self.cell_mut(vertex);
            cell.busy = cell.busy.wrapping_add_signed(busy);
            cell.reserved = cell.reserved.wrapping_add_signed(reserved);
            let (after, row) = (self.open_amounts(vertex), self.row_above(vertex));
            let above = self.parent(vertex).map(|parent| (parent, self.open_amounts(parent)));
            for ((sum, before), after) in self.free[row..].iter_mut().zip(before).zip(after) {
                *sum = *sum - before + after;
            }
            let Some(above) = above else { return };
            (vertex, before) = above;
        }
    }

    pub(crate) fn book(&mut self, holds: &[Hold], term: Term) {
        let graph = self.graph.clone();
        let held = term.start.is_none();
        for hold in holds {
            self.update(hold.vertex, held.into(), (!held).into(), |cell| {
                cell.spans.push((term, hold.share));
                if held {
                    cell.held = graph[hold.vertex].with(cell.held, hold.share);
                }
            });
        }
    }

    /// Undoes [`Self::book`]. A hold that is not booked is ignored, so counts never go wrong.
    pub(crate) fn release(&mut self, holds: &[Hold], term: Term) {
        let graph = self.graph.clone();
        let held = term.start.is_none();
        for hold in holds {
            let Some(span) = self.cell(hold.vertex).spans.iter().position(|span| *span == (term, hold.share))
            else {
                continue;
            };
            self.update(hold.vertex, -i32::from(held), -i32::from(!held), |cell| {
                cell.spans.swap_remove(span);
                if held {
                    cell.held = graph[hold.vertex].without(cell.held, hold.share);
                }
            });
        }
    }

    /// Carries out the part of a change that falls in this shard.
    pub(crate) fn apply(&mut self, change: &Change) {
        match change {
            Change::Booked(holds, term) => self.book(self.graph.in_shard(holds, self.id), *term),
            Change::Released(holds, term) => self.release(self.graph.in_shard(holds, self.id), *term),
            Change::Marked { what, down } => self.update(what.vertex, 0, 0, |cell| {
                cell.down = if *down { cell.down | what.share } else { cell.down & !what.share };
            }),
        }
    }

    pub(crate) fn down(&self, vertex: VertexId) -> u64 {
        self.cell(vertex).down
    }

    /// The share of a vertex that is neither down nor booked at any time in a period.
    pub(crate) fn available(&self, id: VertexId, when: When) -> u64 {
        let (vertex, cell) = (&self.graph[id], self.cell(id));
        match when {
            When::Ever => vertex.everything(),
            _ => vertex.without(vertex.without(vertex.everything(), cell.down), self.booked(id, when)),
        }
    }

    fn booked(&self, id: VertexId, when: When) -> u64 {
        let (vertex, cell) = (&self.graph[id], self.cell(id));
        let (from, until) = match when {
            When::Ever => return 0,
            When::Now { .. } if cell.reserved == 0 => return cell.held,
            When::Now { until } => (None, until),
            When::Later { from, until } => (Some(from), until),
        };
        let overlapping =
            || cell.spans.iter().filter(move |(term, _)| Some(term.end) > from && term.start < Some(until));
        if vertex.form != Form::Pool || cell.reserved == 0 {
            return overlapping().fold(0, |used, (_, share)| vertex.with(used, *share));
        }
        // A pool's use peaks when the period or some span in it starts.
        let used_at = |time: Option<Timestamp>| {
            overlapping()
                .filter(|(term, _)| term.start <= time && Some(term.end) > time)
                .map(|(_, share)| share)
                .sum()
        };
        overlapping().map(|(term, _)| used_at(term.start.max(from))).max().unwrap_or(0)
    }

    /// Whether nothing on or beneath a vertex, within this shard, is booked in a period.
    pub(crate) fn is_idle(&self, vertex: VertexId, when: When) -> bool {
        let cell = self.cell(vertex);
        match when {
            When::Now { .. } if cell.busy > 0 => false,
            _ if cell.busy + cell.reserved == 0 => true,
            _ if self.booked(vertex, when) != 0 => false,
            _ if (cell.busy + cell.reserved) as usize == cell.spans.len() => true,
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

    /// Whether the shard has this vertex and the share is a part of it.
    pub(crate) fn owns(&self, hold: Hold) -> bool {
        self.graph.contains(hold.vertex) && self.graph.shard_of(hold.vertex) == self.id && {
            let vertex = &self.graph[hold.vertex];
            hold.share != 0 && vertex.without(hold.share, vertex.everything()) == 0
        }
    }

    /// Whether the share itself is there to be had, whatever the state of its ancestors and children.
    pub(crate) fn has_room(&self, hold: Hold, when: When) -> bool {
        self.graph[hold.vertex].without(hold.share, self.available(hold.vertex, when)) == 0
    }

    pub fn contents(&self) -> Contents {
        let mut contents = Contents { free: self.free.clone(), ..Contents::default() };
        for (&vertex, cell) in self.graph.region(self.id).vertices.iter().zip(&self.cells) {
            contents.bookings.extend(cell.spans.iter().map(|&(term, share)| (Hold { vertex, share }, term)));
            contents.down.extend((cell.down != 0).then_some(Hold { vertex, share: cell.down }));
        }
        contents.bookings.sort_unstable();
        contents
    }
}

impl Change {
    /// The shards that this change concerns.
    pub fn shards(&self, graph: &Graph) -> Vec<ShardId> {
        match self {
            Self::Booked(holds, _) | Self::Released(holds, _) => {
                graph.by_shard(holds).map(|(shard, _)| shard).collect()
            }
            Self::Marked { what, .. } => vec![graph.shard_of(what.vertex)],
        }
    }
}
