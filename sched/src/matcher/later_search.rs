//! Searches for one shape at one later start after another, in order of time.
//!
//! A rack that has nothing to offer at one start has nothing at a later one either, unless one of its own bookings
//! ends in between. Most bookings end in one or two racks, so each further start searches only those.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::{Candidate, Goal, MatchPolicy, Placement, RackQuery, Racks, ResourceState, Shape};
use crate::graph::{ResourceUnits, ShardId};
use crate::request::PartId;
use crate::time::{StartTime, Timestamp};

/// The searches for one shape with one time limit.
pub(crate) struct LaterSearch<'a> {
    state: &'a ResourceState,
    shape: &'a Arc<Shape>,
    policy: MatchPolicy,
    limit: Option<Duration>,
    /// The start that was tried last.
    start: Timestamp,
    /// The racks that had no instance of a level at `start`.
    found_empty: Vec<(PartId, ShardId)>,
    /// For a level, the time before which each shard is known to have no instance of it.
    empty_until: BTreeMap<PartId, Vec<Timestamp>>,
    /// How many times a rack has been searched.
    #[cfg(test)]
    pub(super) rack_searches: usize,
}

impl<'a> LaterSearch<'a> {
    pub(crate) fn new(
        state: &'a ResourceState,
        shape: &'a Arc<Shape>,
        policy: MatchPolicy,
        limit: Option<Duration>,
    ) -> Self {
        Self {
            state,
            shape,
            policy,
            limit,
            start: Timestamp::default(),
            found_empty: Vec::new(),
            empty_until: BTreeMap::new(),
            #[cfg(test)]
            rack_searches: 0,
        }
    }

    /// Does as [`ResourceState::place_avoiding`]. `start` must be no earlier than in the last call.
    pub(crate) fn place(&mut self, start: Timestamp, avoid: &[ResourceUnits]) -> Option<Placement> {
        debug_assert!(start >= self.start);
        let Self { state, shape, policy, limit, .. } = *self;
        // The racks' next ends are looked up only now, because the first start often fits.
        for (part, shard) in self.found_empty.drain(..) {
            let unknown = || vec![Timestamp::default(); state.shards.len()];
            let empty_until = self.empty_until.entry(part).or_insert_with(unknown);
            empty_until[shard.index()] = state.shard(shard).next_end(self.start);
        }
        self.start = start;
        let when = StartTime::later(start, limit);
        if shape.request.totals.is_some() {
            return state.place_avoiding(shape, policy, when, avoid);
        }
        super::place(state.shard(ShardId::TRUNK), self, shape, policy, when, avoid)
    }
}

impl Racks for LaterSearch<'_> {
    fn may_offer(&self, _: ShardId, _: &Arc<Shape>, _: PartId, _: StartTime) -> bool {
        true
    }

    fn candidates(&mut self, shard: ShardId, shape: &Arc<Shape>, query: RackQuery) -> Vec<Candidate> {
        #[cfg(test)]
        {
            self.rack_searches += 1;
        }
        let goal = query.goal;
        // What a query avoids may be available at the next start.
        let avoids_nothing = query.avoid.is_empty();
        let candidates = super::answer(self.state.shard(shard), shape, query);
        if let Goal::Instances { part, want: 1.. } = goal
            && avoids_nothing
            && candidates.is_empty()
        {
            self.found_empty.push((part, shard));
        }
        candidates
    }

    fn next_with_free(
        &self,
        mut shards: Range<u32>,
        backwards: bool,
        _: &Shape,
        part: PartId,
        _: StartTime,
    ) -> Option<ShardId> {
        let empty_until = self.empty_until.get(&part);
        let may_have = |&shard: &u32| empty_until.is_none_or(|until| until[shard as usize] <= self.start);
        if backwards { shards.rfind(may_have) } else { shards.find(may_have) }.map(ShardId)
    }
}
