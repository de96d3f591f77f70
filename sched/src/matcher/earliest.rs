//! The earliest time at which a shape fits around everything that is booked.

use std::sync::Arc;
use std::time::Duration;

use super::{Placement, Policy};
use crate::graph::Kind;
use crate::machine::Machine;
use crate::request::Shape;
use crate::time::{Term, Timestamp, When};

impl Machine {
    /// The first time after `now` at which a shape fits for its whole duration.
    pub fn earliest(
        &self,
        shape: &Arc<Shape>,
        policy: Policy,
        now: Timestamp,
        limit: Option<Duration>,
    ) -> Option<(Placement, Term)> {
        // Room appears only when something ends.
        let starts = self.ends.keys().copied().filter(|&end| now < end && end < Timestamp::SOME_DAY);
        self.possible_starts(shape, starts.collect(), limit).into_iter().find_map(|start| {
            let placement = self.place(shape, policy, When::later(start, limit))?;
            Some((placement, Term { start: Some(start), end: start.after(limit) }))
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
    fn unheld(&self, kind: Kind, starts: &[Timestamp], limit: Option<Duration>) -> Vec<u64> {
        let (graph, ends): (_, Vec<Timestamp>) =
            (self.graph(), starts.iter().map(|start| start.after(limit)).collect());
        let (mut total, mut steps) = (0, vec![0u64; starts.len() + 1]);
        let mut block = |spans: &[(Term, u64)], amount: u64| {
            let mut covered = 0;
            for (term, _) in spans {
                let first = covered + ends[covered..].partition_point(|&end| Some(end) <= term.start);
                covered = first + starts[first..].partition_point(|&start| start < term.end);
                steps[first] = steps[first].wrapping_add(amount);
                steps[covered] = steps[covered].wrapping_sub(amount);
            }
        };
        // Neighbours mostly share their jobs, and so their timelines.
        let mut alike: (&[(Term, u64)], u64) = (&[], 0);
        for &vertex in graph.branches(kind) {
            let (spans, size) = (self.shard_of(vertex).spans(vertex), graph[vertex].size);
            if spans != alike.0 {
                block(alike.0, alike.1);
                alike = (spans, 0);
            }
            alike.1 += size;
            total += size;
        }
        block(alike.0, alike.1);
        let mut blocked = 0u64;
        let unheld = |step: &u64| {
            blocked = blocked.wrapping_add(*step);
            total - blocked
        };
        steps.iter().map(unheld).collect()
    }
}
