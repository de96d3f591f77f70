//! Finds the earliest time at which a shape fits around everything that is booked.
//!
//! Resources become free only when a booking ends, so only those times can be the answer. A full search at
//! each of them would be slow. One sweep over the timelines therefore first drops the times at which too few
//! whole nodes or racks are unbooked. The search then runs at the remaining times, in order.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::{LaterSearch, MatchPolicy, Placement, ResourceState, Shape};
use crate::graph::ResourceType;
use crate::time::{Interval, Timestamp};

impl ResourceState {
    /// Places a shape at the first time after `now` at which it fits for its whole time limit. Returns the
    /// placement and the interval to book it for; `None` if there is no such time.
    pub fn earliest(
        &self,
        shape: &Arc<Shape>,
        policy: MatchPolicy,
        now: Timestamp,
        limit: Option<Duration>,
    ) -> Option<(Placement, Interval)> {
        // Resources become free only when a booking ends. A job without a time limit gives no usable end.
        let starts = self.ends.keys().copied().filter(|&end| now < end && end < Timestamp::SOME_DAY);
        let mut search = LaterSearch::new(self, shape, policy, limit);
        self.possible_starts(shape, starts.collect(), limit).into_iter().find_map(|start| {
            let placement = search.place(start, &[])?;
            Some((placement, Interval { start: Some(start), end: start.after(limit) }))
        })
    }

    /// Filters sorted start times, dropping those at which too few branches, such as whole nodes or racks,
    /// are unbooked for a shape. A start that remains may still not fit. A shape with several variants keeps
    /// every start.
    pub(crate) fn possible_starts(
        &self,
        shape: &Shape,
        mut starts: Vec<Timestamp>,
        limit: Option<Duration>,
    ) -> Vec<Timestamp> {
        if let [roots] = &shape.variants[..] {
            for level in roots.iter().map(|&root| shape.level(root)) {
                for &(kind, need) in
                    level.needs.iter().filter(|(kind, _)| self.graph().facts(*kind).only_branches)
                {
                    let mut unbooked = self.unbooked(kind, &starts, limit).into_iter();
                    let (fewest_instances, _) = level.instances(self.graph());
                    let need = need.saturating_mul(fewest_instances);
                    starts.retain(|_| unbooked.next() >= Some(need));
                }
            }
        }
        starts
    }

    /// For each of the sorted start times, the amount of a type of branch that has no booking of its own from
    /// then until the time limit.
    ///
    /// Each gap in a timeline suits a range of the starts. The gap adds its amount to `deltas` at the
    /// beginning of that range and subtracts it at the end, so a running sum gives the amount at each start.
    fn unbooked(&self, kind: ResourceType, starts: &[Timestamp], limit: Option<Duration>) -> Vec<u64> {
        let graph = self.graph();
        let mut deltas = vec![0u64; starts.len() + 1];
        let mut count_gaps = |spans: &[(Interval, u64)], amount: u64| {
            // Most gaps are shorter than the time limit, and need no search among the starts.
            for gap in gaps(spans).filter(|gap| gap.start.after(limit) <= gap.end) {
                let first = starts.partition_point(|&start| start < gap.start);
                let end = first + starts[first..].partition_point(|start| start.after(limit) <= gap.end);
                deltas[first] = deltas[first].wrapping_add(amount);
                deltas[end] = deltas[end].wrapping_sub(amount);
            }
        };
        // Neighbouring branches mostly have the same jobs, so those with equal timelines are counted as one
        // batch.
        let mut batch_spans: &[(Interval, u64)] = &[];
        let mut batch_amount = 0;
        for &vertex in graph.branches(kind) {
            let spans = self.shard_of(vertex).spans(vertex);
            if !std::ptr::eq(spans, batch_spans) && spans != batch_spans {
                count_gaps(batch_spans, batch_amount);
                batch_amount = 0;
            }
            batch_spans = spans;
            batch_amount += graph[vertex].size;
        }
        count_gaps(batch_spans, batch_amount);
        let mut sum = 0u64;
        for delta in &mut deltas {
            sum = sum.wrapping_add(*delta);
            *delta = sum;
        }
        deltas
    }
}

/// The unbooked periods before, between and after the spans of a timeline. Some of them may be empty.
fn gaps(spans: &[(Interval, u64)]) -> impl Iterator<Item = Range<Timestamp>> {
    let periods = spans.iter().map(|(interval, _)| (interval.start.unwrap_or_default(), interval.end));
    let mut free_from = Timestamp::default();
    periods.chain([(Timestamp::NEVER, Timestamp::NEVER)]).map(move |(start, end)| {
        let gap = free_from..start;
        free_from = free_from.max(end);
        gap
    })
}
