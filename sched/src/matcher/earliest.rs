//! The earliest time at which a shape fits around everything that is booked.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::{MatchPolicy, Placement, ResourceState, Shape};
use crate::graph::ResourceType;
use crate::time::{Interval, StartTime, Timestamp};

impl ResourceState {
    /// The first time after `now` at which a shape fits for its whole duration.
    pub fn earliest(
        &self,
        shape: &Arc<Shape>,
        policy: MatchPolicy,
        now: Timestamp,
        limit: Option<Duration>,
    ) -> Option<(Placement, Interval)> {
        // Room appears only when something ends.
        let starts = self.ends.keys().copied().filter(|&end| now < end && end < Timestamp::SOME_DAY);
        self.possible_starts(shape, starts.collect(), limit).into_iter().find_map(|start| {
            let placement = self.place(shape, policy, StartTime::later(start, limit))?;
            Some((placement, Interval { start: Some(start), end: start.after(limit) }))
        })
    }

    /// Some starts, which are in order, less those at which too few nodes or racks are unheld for a shape.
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
                    let mut unheld = self.unheld(kind, &starts, limit).into_iter();
                    let need = need.saturating_mul(level.instances(self.graph()).0);
                    starts.retain(|_| unheld.next() >= Some(need));
                }
            }
        }
        starts
    }

    /// For each start, how much of a kind of branch nobody holds for the duration. One sweep spares a search at each.
    fn unheld(&self, kind: ResourceType, starts: &[Timestamp], limit: Option<Duration>) -> Vec<u64> {
        let graph = self.graph();
        let mut steps = vec![0u64; starts.len() + 1];
        let mut count = |spans: &[(Interval, u64)], amount: u64| {
            // Most gaps are too short, and so cost no look at the starts.
            for gap in gaps(spans).filter(|gap| gap.start.after(limit) <= gap.end) {
                let first = starts.partition_point(|&start| start < gap.start);
                let last = first + starts[first..].partition_point(|start| start.after(limit) <= gap.end);
                steps[first] = steps[first].wrapping_add(amount);
                steps[last] = steps[last].wrapping_sub(amount);
            }
        };
        // Neighbours mostly share their jobs, and so their timelines.
        let mut alike: (&[(Interval, u64)], u64) = (&[], 0);
        for &vertex in graph.branches(kind) {
            let spans = self.shard_of(vertex).spans(vertex);
            if !std::ptr::eq(spans, alike.0) && spans != alike.0 {
                count(alike.0, alike.1);
                alike = (spans, 0);
            }
            alike = (spans, alike.1 + graph[vertex].size);
        }
        count(alike.0, alike.1);
        let mut unheld = 0u64;
        let sum = |step: &u64| {
            unheld = unheld.wrapping_add(*step);
            unheld
        };
        steps.iter().map(sum).collect()
    }
}

/// The periods before, between and after the spans of a timeline. Some may be empty.
fn gaps(spans: &[(Interval, u64)]) -> impl Iterator<Item = Range<Timestamp>> {
    let terms = spans.iter().map(|(interval, _)| (interval.start.unwrap_or_default(), interval.end));
    let mut free_from = Timestamp::default();
    terms.chain([(Timestamp::NEVER, Timestamp::NEVER)]).map(move |(start, end)| {
        let gap = free_from..start;
        free_from = free_from.max(end);
        gap
    })
}
