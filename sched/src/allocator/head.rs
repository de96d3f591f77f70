//! The reservation of the head, which is the first job that waits for resources under `easy` and `adaptive`.

use super::pass_state::{PassJob, PassState};
use crate::graph::ResourceUnits;
use crate::matcher::{FreeCounts, Placement, PlannedReleases, add_counts, subtract_counts};
use crate::time::{StartTime, Timestamp};

/// The earliest time at which the head can start. The policy protects this time, and not particular
/// resources.
#[derive(Clone, Debug)]
pub(super) struct HeadReservation {
    /// [`Timestamp::SOME_DAY`] if the start is unknown, as it is behind a job without a time limit.
    pub(super) start: Timestamp,
    /// One placement that shows that the head fits at `start`. It moves to make room for a backfilled job.
    pub(super) resources: Vec<ResourceUnits>,
}

/// What the head leaves for the jobs that would still run at its start.
#[derive(Debug)]
pub(super) struct Leftovers {
    /// The most of each resource type that is free at the head's start, beyond what the head needs.
    pub(super) at_start: FreeCounts,
    /// The head's nodes, if it needs every node that is idle at its start, and so can move off none.
    /// Otherwise this is empty.
    pub(super) fixed_nodes: Vec<ResourceUnits>,
    /// The most of each resource type that is free now outside `fixed_nodes`.
    pub(super) now: FreeCounts,
}

impl Leftovers {
    /// Whether the counts allow a job that would still run at the head's start.
    pub(super) fn may_hold(&self, job: &PassJob) -> bool {
        job.shape.may_fit(&self.at_start) && job.shape.may_fit(&self.now)
    }
}

/// Places the head to start at a later time, off the resources in `avoid`.
pub(super) fn place_later(
    state: &PassState,
    releases: &PlannedReleases,
    head: &PassJob,
    start: Timestamp,
    avoid: &[ResourceUnits],
) -> Option<Placement> {
    let when = StartTime::later(start, head.limit());
    let avoid = state.advance_reservations.excluded(head, when, avoid);
    releases.place(&state.resource_state, &head.shape, state.settings.matching, when, &avoid)
}

impl HeadReservation {
    /// Finds the head's earliest start among the times at which a job or an advance reservation ends. The
    /// search is quickest if that is close to `expected`. `releases` must be up to date.
    pub(super) fn new(
        state: &PassState,
        releases: &PlannedReleases,
        head: &PassJob,
        expected: Timestamp,
    ) -> Self {
        let enough_from = releases.enough_from(&state.resource_state, &head.shape);
        let place = |start| {
            let resources = place_later(state, releases, head, start, &[])?.resources;
            Some(Self { start, resources })
        };
        // The counts are often exact, and then the first time that they allow is the answer.
        let is_future = state.soon() <= enough_from && enough_from < Timestamp::SOME_DAY;
        if is_future && let Some(reservation) = place(enough_from) {
            return reservation;
        }
        let mut starts = state.ends();
        starts.retain(|&start| start > enough_from || !is_future && start >= enough_from);
        // While the same advance reservations are in the way, a job that fits at one time fits at every later
        // time.
        let blocking =
            |start| state.advance_reservations.blocking(head, StartTime::later(start, head.limit()));
        let mut periods = starts.chunk_by(|&one, &next| blocking(one) == blocking(next));
        let found = periods.find_map(|starts| first_fit(starts, expected, place));
        let found = found.or_else(|| place(Timestamp::SOME_DAY));
        found.unwrap_or(Self { start: Timestamp::SOME_DAY, resources: Vec::new() })
    }

    /// Whether a job that ends at `end` may still be running when the head is due to start.
    pub(super) fn is_outlasted_by(&self, end: Timestamp) -> bool {
        end > self.start || end == Timestamp::SOME_DAY
    }

    /// Counts what the head leaves, as the cluster is now.
    pub(super) fn leftovers(
        &self,
        state: &PassState,
        releases: &mut PlannedReleases,
        head: &PassJob,
    ) -> Leftovers {
        let resource_state = &state.resource_state;
        let graph = state.graph();
        releases.update(resource_state);
        let mut at_start = releases.free_at(resource_state, self.start);
        let mut fixed_nodes = Vec::new();
        for &(kind, need) in &head.shape.needs {
            at_start[kind.index()] = at_start[kind.index()].saturating_sub(need);
            if at_start[kind.index()] == 0 && graph.type_name(kind) == "node" {
                fixed_nodes.extend(self.resources.iter().filter(|units| graph[units.vertex].kind == kind));
            }
        }
        let mut now = FreeCounts::from_slice(resource_state.free());
        for (shard, nodes) in graph.by_shard(&fixed_nodes) {
            let rack = resource_state.shard(shard);
            subtract_counts(&mut now, rack.summary());
            add_counts(&mut now, &rack.free_outside(nodes));
        }
        Leftovers { at_start, fixed_nodes, now }
    }
}

/// The result of `place` at the first of `starts` at which it has one. It must have one at every later start
/// too.
///
/// The search goes outwards from `expected` in steps that double, and then bisects.
fn first_fit<T>(
    starts: &[Timestamp],
    expected: Timestamp,
    place: impl Fn(Timestamp) -> Option<T>,
) -> Option<T> {
    let mut untried = 0..starts.len();
    let mut next = starts.partition_point(|&start| start < expected);
    let mut step = 1;
    let mut found = None;
    while !untried.is_empty() {
        next = next.clamp(untried.start, untried.end - 1);
        if let Some(placed) = place(starts[next]) {
            found = Some(placed);
            untried.end = next;
            next = next.saturating_sub(step).max(untried.start.midpoint(untried.end));
        } else {
            untried.start = next + 1;
            next = (next + step).min(untried.start.midpoint(untried.end));
        }
        step = step.saturating_mul(2);
    }
    found
}

#[test]
fn the_first_fit_is_found_from_any_expected_start() {
    let starts = Vec::from_iter((0..20).map(Timestamp));
    for first in (0..=20).map(Timestamp) {
        for expected in (0..=21).map(Timestamp) {
            let found = first_fit(&starts, expected, |start| Some(start).filter(|&start| start >= first));
            assert_eq!(found, Some(first).filter(|first| starts.contains(first)));
        }
    }
}
