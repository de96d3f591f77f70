//! Finds resources for a shape. The search starts in the trunk and asks each rack in turn.

mod candidate;
mod earliest;
mod explain;
mod memory;
mod policy;
#[cfg(test)]
mod reference;
mod resource_state;
mod scored;
mod search;
mod shape;
mod shard;
mod slots;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub(crate) use self::candidate::{Best, Candidate, Pick};
pub use self::policy::MatchPolicy;
pub(crate) use self::policy::{Score, Weights};
pub use self::resource_state::ResourceState;
pub(crate) use self::scored::NodeScorer;
use self::search::Search;
pub(crate) use self::shape::{Level, Target};
pub use self::shape::{Shape, Shapes};
pub use self::shard::{Change, Contents};
pub(crate) use self::shard::{FreeCounts, Shard};
pub(crate) use self::slots::Mixes;
use crate::graph::{Graph, ResourceUnits, ShardId, VertexId};
use crate::request::{PartId, TaskSlots};
use crate::time::StartTime;

/// Something that shows when a match is printed, and holds nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Note {
    /// This member was matched by a part that has a label.
    Label { vertex: VertexId, member: u8, part: PartId },
    /// This vertex was reached through its second parent.
    Via { vertex: VertexId, parent: VertexId },
}

/// The resources chosen for a request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// Sorted by shard and vertex, with one hold per vertex.
    pub resources: Vec<ResourceUnits>,
    pub(crate) task_slots: Vec<TaskSlots>,
    pub(crate) notes: Vec<Note>,
    /// Tickets and amounts. A placement with any is only a forecast.
    pub(crate) guesses: Vec<(u32, u64)>,
}

/// What the trunk asks of a rack about one shape.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RackQuery {
    pub(crate) goal: Goal,
    pub(crate) policy: MatchPolicy,
    pub(crate) when: StartTime,
    /// Resources to treat as taken.
    pub(crate) avoid: Vec<ResourceUnits>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Goal {
    /// The best instances of a part, up to an amount.
    Instances { part: PartId, want: u64 },
    /// The same at one vertex, which a second parent in the trunk leads to.
    At { vertex: VertexId, part: PartId, want: u64 },
    /// One offer of the whole shard, if it is idle.
    Everything,
}

/// The racks as the trunk sees them: in this process, or behind the network.
pub(crate) trait Racks {
    /// A cheap test that is never wrongly false.
    fn may_offer(&self, shard: ShardId, shape: &Arc<Shape>, part: PartId, when: StartTime) -> bool;

    fn offers(&mut self, shard: ShardId, shape: &Arc<Shape>, question: RackQuery) -> Vec<Candidate>;

    /// The first shard of a range, or else the last, that is not plainly full for a part.
    fn next_stocked(&self, shards: Range<u32>, backwards: bool, _: &Level, _: StartTime) -> Option<ShardId> {
        if backwards { shards.last() } else { shards.min() }.map(ShardId)
    }
}

impl Racks for &ResourceState {
    fn may_offer(&self, shard: ShardId, shape: &Arc<Shape>, part: PartId, when: StartTime) -> bool {
        !matches!(when, StartTime::Now { .. }) || shape.level(part).may_fit(self.shard(shard).summary())
    }

    fn offers(&mut self, shard: ShardId, shape: &Arc<Shape>, query: RackQuery) -> Vec<Candidate> {
        answer(self.shard(shard), shape, query)
    }

    fn next_stocked(
        &self,
        shards: Range<u32>,
        backwards: bool,
        level: &Level,
        when: StartTime,
    ) -> Option<ShardId> {
        let needs = if matches!(when, StartTime::Now { .. }) { &level.needs[..] } else { &[] };
        let bits = |word: u32| {
            let from_start = u64::MAX << shards.start.saturating_sub(64 * word);
            let to_end = u64::MAX >> (64 * word + 64).saturating_sub(shards.end);
            let bits = needs.iter().fold(from_start & to_end, |bits, (kind, _)| {
                bits & self.stocked[kind.index()][word as usize]
            });
            (bits != 0)
                .then(|| ShardId(64 * word + if backwards { bits.ilog2() } else { bits.trailing_zeros() }))
        };
        let mut words = shards.start / 64..shards.end.div_ceil(64);
        if backwards { words.rev().find_map(bits) } else { words.find_map(bits) }
    }
}

/// What a rack has beneath it.
struct NoRacks;

impl Racks for NoRacks {
    fn may_offer(&self, _: ShardId, _: &Arc<Shape>, _: PartId, _: StartTime) -> bool {
        false
    }

    fn offers(&mut self, _: ShardId, _: &Arc<Shape>, _: RackQuery) -> Vec<Candidate> {
        Vec::new()
    }
}

/// A rack's side of a match.
pub(crate) fn answer(rack: &Shard, shape: &Arc<Shape>, query: RackQuery) -> Vec<Candidate> {
    let RackQuery { goal, policy, when, avoid } = query;
    let racks = &mut NoRacks;
    let mut search = Search::new(rack, racks, shape, policy, when, &[]);
    search.taken = avoid;
    let roots = &rack.graph().region(rack.id()).roots;
    match goal {
        Goal::Instances { part, want } | Goal::At { part, want, .. } => {
            let mut best = Best::new(want);
            match goal {
                Goal::At { vertex, .. } => search.visit_from_aside(vertex, part, &mut best),
                _ => search.gather(roots, part, &mut best),
            }
            let mut candidates = best.into_offers();
            for candidate in candidates.iter_mut() {
                search.widen(candidate);
            }
            candidates
        }
        Goal::Everything => {
            let mut candidate = Candidate::new(Score::default(), 1);
            let idle = roots
                .iter()
                .all(|&root| search.is_idle(root) && search.take_everything(root, &mut candidate));
            idle.then_some(candidate).into_iter().collect()
        }
    }
}

/// Places a shape without booking it. `avoid` must be tidy.
pub(crate) fn place(
    trunk: &Shard,
    racks: &mut impl Racks,
    shape: &Arc<Shape>,
    policy: MatchPolicy,
    when: StartTime,
    avoid: &[ResourceUnits],
) -> Option<Placement> {
    let graph = trunk.graph();
    let mut search = Search::new(trunk, racks, shape, policy, when, avoid);
    shape.variants.iter().find_map(|roots| {
        let mut chosen = Candidate::default();
        search.fill(None, roots, &mut chosen).then(|| {
            search.widen(&mut chosen);
            Placement::new(graph, chosen)
        })
    })
}

impl Placement {
    pub(crate) fn new(graph: &Graph, candidate: Candidate) -> Self {
        let mut placement = Self { resources: Vec::with_capacity(candidate.picks.len()), ..Self::default() };
        for &pick in &candidate.picks {
            match pick {
                Pick::Hold(units) => placement.resources.push(units),
                Pick::Seat(seat) => placement.task_slots.push(seat),
                Pick::Note(note) => placement.notes.push(note),
                Pick::Guess { ticket, amount } => placement.guesses.push((ticket, amount)),
            }
        }
        graph.normalize(&mut placement.resources);
        placement.task_slots.sort_unstable();
        placement.task_slots.dedup_by(|next, kept| {
            let same = (next.node, next.part) == (kept.node, kept.part);
            if same {
                kept.count = kept.count.saturating_add(next.count);
            }
            same
        });
        placement
    }
}
