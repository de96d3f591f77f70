//! How much of each resource type will be free at each time, if every running job ends at its time limit.
//!
//! The counts rule out most start times, and most racks, before any search. They are kept from pass to pass,
//! and only the shards that have changed are counted again, so their cost does not grow with the cluster.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Weak};

use super::shard::{add_counts, subtract_counts};
use super::{Candidate, FreeCounts, MatchPolicy, Placement, RackQuery, Racks, ResourceState, Shape, Shard};
use crate::graph::{ResourceUnits, ShardId};
use crate::request::PartId;
use crate::time::{StartTime, Timestamp};

/// The planned releases of a whole cluster. Use one value for one graph only.
#[derive(Debug, Default)]
pub(crate) struct PlannedReleases {
    shards: Vec<ShardReleases>,
    /// What comes free at each time in all the shards together.
    by_time: BTreeMap<Timestamp, FreeCounts>,
    /// How many times a shard has been counted. While this stays the same, so do the bookings.
    pub(crate) recounts: u64,
}

/// A time, and the amounts that come free then.
type Release = (Timestamp, FreeCounts);

/// The planned releases of one shard.
#[derive(Debug, Default)]
struct ShardReleases {
    /// The shard as it was counted. While this pointer exists, any change gives the shard a new address.
    counted: Weak<Shard>,
    /// What comes free at each time.
    releases: Vec<Release>,
    /// What is free in all after each of `releases`.
    free: Vec<FreeCounts>,
}

impl ShardReleases {
    fn of(shard: &Arc<Shard>) -> Self {
        let releases = shard.planned_releases();
        let mut free = Vec::<FreeCounts>::with_capacity(releases.len());
        for (_, released) in &releases {
            let mut sum = released.clone();
            add_counts(&mut sum, free.last().map_or(&[], |before| before));
            free.push(sum);
        }
        Self { counted: Arc::downgrade(shard), releases, free }
    }

    /// What is free at a time, or `None` if nothing is.
    fn free_at(&self, time: Timestamp) -> Option<&FreeCounts> {
        let past = self.releases.partition_point(|(released, _)| *released <= time);
        self.free.get(past.checked_sub(1)?)
    }
}

/// The releases that `others` lacks. Both lists are in order of time.
fn changed<'a>(releases: &'a [Release], others: &'a [Release]) -> impl Iterator<Item = &'a Release> {
    let mut others = others.iter().peekable();
    releases.iter().filter(move |&release| {
        while others.next_if(|other| other.0 < release.0).is_some() {}
        others.peek() != Some(&release)
    })
}

impl PlannedReleases {
    /// Counts the shards again that have changed since the last call.
    pub(crate) fn update(&mut self, state: &ResourceState) {
        self.shards.resize_with(state.shards.len(), ShardReleases::default);
        for (known, shard) in self.shards.iter_mut().zip(&state.shards) {
            if known.counted.as_ptr() == Arc::as_ptr(shard) {
                continue;
            }
            self.recounts += 1;
            let old = std::mem::replace(known, ShardReleases::of(shard));
            for (time, released) in changed(&known.releases, &old.releases) {
                let sum =
                    self.by_time.entry(*time).or_insert_with(|| FreeCounts::from_elem(0, released.len()));
                add_counts(sum, released);
            }
            for (time, released) in changed(&old.releases, &known.releases) {
                let Entry::Occupied(mut sum) = self.by_time.entry(*time) else { continue };
                subtract_counts(sum.get_mut(), released);
                if sum.get().iter().all(|&amount| amount == 0) {
                    sum.remove();
                }
            }
        }
    }

    /// The first time at which enough is free in all for a shape, so that it cannot start any sooner.
    /// [`Timestamp::SOME_DAY`] if there is no such time.
    pub(crate) fn enough_from(&self, state: &ResourceState, shape: &Shape) -> Timestamp {
        let mut free = FreeCounts::from_elem(0, state.free().len());
        let mut enough_from = Timestamp::default();
        for (&time, released) in &self.by_time {
            if shape.may_fit(&free) {
                break;
            }
            add_counts(&mut free, released);
            enough_from = time;
        }
        if shape.may_fit(&free) { enough_from } else { Timestamp::SOME_DAY }
    }

    /// What is free in all at a time.
    pub(crate) fn free_at(&self, state: &ResourceState, time: Timestamp) -> FreeCounts {
        let mut free = FreeCounts::from_elem(0, state.free().len());
        for (_, released) in self.by_time.range(..=time) {
            add_counts(&mut free, released);
        }
        free
    }

    /// Does as [`ResourceState::place_avoiding`] for a later start, but skips the racks that will have too
    /// little free. Nothing may have been released in `state` since the last [`Self::update`].
    pub(crate) fn place(
        &self,
        state: &ResourceState,
        shape: &Arc<Shape>,
        policy: MatchPolicy,
        when: StartTime,
        avoid: &[ResourceUnits],
    ) -> Option<Placement> {
        match when {
            StartTime::Later { from, .. } if shape.request.totals.is_none() => {
                let racks = &mut LaterRacks { state, releases: self, start: from };
                super::place(state.shard(ShardId::TRUNK), racks, shape, policy, when, avoid)
            }
            _ => state.place_avoiding(shape, policy, when, avoid),
        }
    }
}

/// The racks of a [`ResourceState`], for a job that starts at a later time.
struct LaterRacks<'a> {
    state: &'a ResourceState,
    releases: &'a PlannedReleases,
    start: Timestamp,
}

impl Racks for LaterRacks<'_> {
    fn may_offer(&self, shard: ShardId, shape: &Arc<Shape>, part: PartId, _: StartTime) -> bool {
        let level = shape.level(part);
        let free = self.releases.shards[shard.index()].free_at(self.start);
        free.map_or(level.needs.is_empty(), |free| level.may_fit(free))
    }

    fn candidates(&mut self, shard: ShardId, shape: &Arc<Shape>, query: RackQuery) -> Vec<Candidate> {
        super::answer(self.state.shard(shard), shape, query)
    }
}
