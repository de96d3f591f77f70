//! The matcher finds resources for one request. It chooses resources but books nothing; the caller books the
//! [`Placement`] that it returns. See `crate::graph` for vertex, units, host, shard and trunk.
//!
//! # How a match works
//!
//! A request is first compiled to a [`Shape`], a tree of *levels*. Each level asks for a count of one
//! resource type, or of a *bundle* such as a slot. One resource or bundle that satisfies a level, together
//! with everything that its child levels need, is an *instance* of the level. A `Candidate` is an instance
//! that the search has found, with its score. Lower scores are better.
//!
//! Take the request `node[2] -> slot[1] -> core[4]`, under a policy that prefers low ids:
//!
//! 1. The search starts in the trunk, at the root, and looks for instances of the level `node`.
//! 2. When it reaches a rack, it sends that rack's shard a `RackQuery` for its best 2 instances. It skips a
//!    rack whose free counts show that no instance can fit.
//! 3. The rack searches its own vertices in the same way. In each node it looks for 1 slot of 4 free cores.
//!    A node that has them becomes a candidate, whose picks are those cores.
//! 4. The trunk keeps the best 2 candidates of all the answers. It stops as soon as no later rack could
//!    have a better score, so on an idle machine it asks only the first rack.
//! 5. The picks of those 2 candidates become the placement.
//!
//! The trunk reaches the racks through the `Racks` trait, so the same search runs whether they are in this
//! process or on other servers.
//!
//! # What is where
//!
//! | File | Contents |
//! | --- | --- |
//! | `mod.rs` | The entry points: `place` for the trunk, and `answer` for a rack |
//! | `shape/` | Compiling a request to levels |
//! | `shard/` | The bookings and free counts of one shard |
//! | `resource_state.rs` | All the shards of a graph, in one process |
//! | `search.rs` | The walk over one shard's vertices; read it first |
//! | `candidate.rs` | Candidates, and the list that keeps the best of them |
//! | `policy.rs` | Scores, and the bounds that let a search stop early |
//! | `slots.rs` | Making bundles, including the best mix of or-slots |
//! | `memory.rs` | The default memory that comes with each core |
//! | `totals/` | Jobs whose nodes differ in number, or in what they provide |
//! | `earliest.rs` | The earliest time at which a shape fits |
//! | `later_search.rs` | Trying one later start after another |
//! | `releases.rs` | Counts of what will be free at each time |
//! | `scored.rs` | Choosing by the scores of plugins |
//! | `explain.rs` | Why a request can never fit |
//! | `reference.rs`, `tests.rs` | Tests, including a slow matcher to compare with |

mod candidate;
mod earliest;
mod explain;
mod later_search;
mod memory;
mod policy;
#[cfg(test)]
mod reference;
mod releases;
mod resource_state;
mod scored;
mod search;
mod shape;
mod shard;
mod slots;
#[cfg(test)]
mod tests;
mod totals;

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub(crate) use self::candidate::{BestCandidates, Candidate, Pick};
pub(crate) use self::later_search::LaterSearch;
pub use self::policy::MatchPolicy;
pub(crate) use self::policy::{Score, Weights};
pub(crate) use self::releases::PlannedReleases;
pub use self::resource_state::ResourceState;
pub(crate) use self::scored::NodeScorer;
use self::search::Search;
pub(crate) use self::shape::{Level, Target};
pub use self::shape::{Shape, Shapes};
pub use self::shard::{Change, Contents};
pub(crate) use self::shard::{FreeCounts, Shard, add_counts, subtract_counts};
pub(crate) use self::slots::Mixes;
use crate::graph::{Graph, ResourceUnits, ShardId, VertexId};
use crate::request::{PartId, TaskSlots};
use crate::time::StartTime;

/// A detail of a match that is shown when the match is printed. It takes no resources.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Note {
    /// The resource at this offset in the vertex was matched by a part of the request that has a label.
    Label { vertex: VertexId, offset: u8, part: PartId },
    /// The vertex was reached through `parent`, which is its second parent.
    Via { vertex: VertexId, parent: VertexId },
}

/// The resources chosen for a request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// The resources to book, normalized: sorted by shard and vertex, with one entry per vertex.
    pub resources: Vec<ResourceUnits>,
    /// How many task slots each node has, sorted by node and by part of the request.
    pub(crate) task_slots: Vec<TaskSlots>,
    pub(crate) notes: Vec<Note>,
    /// The query index and the amount of each [`Pick::Guess`]. A placement with any guess is provisional, and
    /// must be made again once the racks have answered.
    pub(crate) guesses: Vec<(u32, u64)>,
}

/// A question that the trunk's search asks a rack about one shape.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RackQuery {
    pub(crate) goal: Goal,
    pub(crate) policy: MatchPolicy,
    pub(crate) when: StartTime,
    /// Resources to treat as taken.
    pub(crate) avoid: Vec<ResourceUnits>,
}

/// What a [`RackQuery`] asks the rack to find.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Goal {
    /// The rack's best instances of a level, until their amounts add up to `want`.
    Instances { part: PartId, want: u64 },
    /// The best instances of a level at one vertex, which the trunk has reached through a cross edge.
    At { vertex: VertexId, part: PartId, want: u64 },
    /// One candidate that takes the whole shard, or none if anything in the shard is in use.
    Everything,
}

/// The rack shards as the trunk's search sees them. They may be in this process or on other servers.
pub(crate) trait Racks {
    /// A cheap test of whether a shard may have an instance of a level. It may be wrongly true, but is never
    /// wrongly false.
    fn may_offer(&self, shard: ShardId, shape: &Arc<Shape>, part: PartId, when: StartTime) -> bool;

    /// Asks a shard for candidates, which it returns best first.
    fn candidates(&mut self, shard: ShardId, shape: &Arc<Shape>, query: RackQuery) -> Vec<Candidate>;

    /// The first shard in a range, or the last if `backwards`, that is not known to be too full for a level.
    /// `None` if every shard in the range is. This default skips no shard.
    fn next_with_free(
        &self,
        shards: Range<u32>,
        backwards: bool,
        _: &Shape,
        _: PartId,
        _: StartTime,
    ) -> Option<ShardId> {
        if backwards { shards.last() } else { shards.min() }.map(ShardId)
    }
}

impl Racks for &ResourceState {
    fn may_offer(&self, shard: ShardId, shape: &Arc<Shape>, part: PartId, when: StartTime) -> bool {
        !matches!(when, StartTime::Now { .. }) || shape.level(part).may_fit(self.shard(shard).summary())
    }

    fn candidates(&mut self, shard: ShardId, shape: &Arc<Shape>, query: RackQuery) -> Vec<Candidate> {
        answer(self.shard(shard), shape, query)
    }

    fn next_with_free(
        &self,
        shards: Range<u32>,
        backwards: bool,
        shape: &Shape,
        part: PartId,
        when: StartTime,
    ) -> Option<ShardId> {
        // The bitmaps say what is free now, so they cannot rule out a later start.
        let needs = if matches!(when, StartTime::Now { .. }) { &shape.level(part).needs[..] } else { &[] };
        let find_in_word = |word: u32| {
            let from_start = u64::MAX << shards.start.saturating_sub(64 * word);
            let to_end = u64::MAX >> (64 * word + 64).saturating_sub(shards.end);
            let mut bits = from_start & to_end;
            for (kind, _) in needs {
                bits &= self.shards_with_free(word as usize, *kind);
            }
            if bits == 0 {
                return None;
            }
            let bit = if backwards { bits.ilog2() } else { bits.trailing_zeros() };
            Some(ShardId(64 * word + bit))
        };
        let mut words = shards.start / 64..shards.end.div_ceil(64);
        if backwards { words.rev().find_map(find_in_word) } else { words.find_map(find_in_word) }
    }
}

/// The [`Racks`] for a search inside a rack, which has no other shards beneath it.
struct NoRacks;

impl Racks for NoRacks {
    fn may_offer(&self, _: ShardId, _: &Arc<Shape>, _: PartId, _: StartTime) -> bool {
        false
    }

    fn candidates(&mut self, _: ShardId, _: &Arc<Shape>, _: RackQuery) -> Vec<Candidate> {
        Vec::new()
    }
}

/// Answers the trunk's query by searching one rack's shard. The candidates come best first.
pub(crate) fn answer(rack: &Shard, shape: &Arc<Shape>, query: RackQuery) -> Vec<Candidate> {
    let RackQuery { goal, policy, when, avoid } = query;
    let racks = &mut NoRacks;
    let mut search = Search::new(rack, racks, shape, policy, when, &[]);
    search.taken = avoid;
    let roots = &rack.graph().region(rack.id()).roots;
    match goal {
        Goal::Instances { part, want } | Goal::At { part, want, .. } => {
            let mut best = BestCandidates::new(want);
            match goal {
                Goal::At { vertex, .. } => search.visit_via_cross_edge(vertex, part, &mut best),
                _ => search.search_siblings(roots, part, &mut best),
            }
            let mut candidates = best.into_candidates();
            for candidate in candidates.iter_mut() {
                search.extend_to_whole_nodes(candidate);
            }
            candidates
        }
        Goal::Everything => {
            let mut candidate = Candidate::new(Score::default(), 1);
            let idle = roots
                .iter()
                .all(|&root| search.is_idle(root) && search.take_everything(root, &mut candidate));
            if idle { vec![candidate] } else { Vec::new() }
        }
    }
}

/// Finds resources for a shape, without booking them; `None` if the shape does not fit. `avoid` is a
/// normalized list of resources to treat as taken.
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
    for roots in &shape.variants {
        let mut chosen = Candidate::default();
        if search.satisfy_all(None, roots, &mut chosen) {
            search.extend_to_whole_nodes(&mut chosen);
            return Some(Placement::new(graph, chosen));
        }
    }
    None
}

impl Placement {
    /// Sorts the picks of a finished match by what they are, and merges repeated entries.
    pub(crate) fn new(graph: &Graph, candidate: Candidate) -> Self {
        let mut placement = Self { resources: Vec::with_capacity(candidate.picks.len()), ..Self::default() };
        for &pick in &candidate.picks {
            match pick {
                Pick::Units(units) => placement.resources.push(units),
                Pick::TaskSlots(slots) => placement.task_slots.push(slots),
                Pick::Note(note) => placement.notes.push(note),
                Pick::Guess { query_index, amount } => placement.guesses.push((query_index, amount)),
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
