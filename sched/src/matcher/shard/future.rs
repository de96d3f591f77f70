//! Counts of what a shard has free in the future, beside reservations, or in or outside some hosts. Each count may
//! be too high but is never too low, so it can rule a job out without a search.

use super::{FreeCounts, Shard, subtract_counts};
use crate::graph::{ResourceType, ResourceUnits, Sharing};
use crate::time::{StartTime, Timestamp};

impl Shard {
    /// Whether any booking in the shard starts in the future.
    pub(crate) fn has_reservations(&self) -> bool {
        self.graph.region(self.id).roots.iter().any(|&root| self.cell(root).reservations > 0)
    }

    /// The first time after `after` at which a booking in the shard ends, or else [`Timestamp::NEVER`].
    pub(crate) fn next_end(&self, after: Timestamp) -> Timestamp {
        let spans = self.cells.iter().flat_map(|cell| cell.timeline.spans());
        let ends = spans.map(|(interval, _)| interval.end);
        ends.filter(|&end| end > after).min().unwrap_or(Timestamp::NEVER)
    }

    /// The amount of one resource type that is free now, and that no reservation takes before `until`.
    pub(crate) fn unreserved(&self, kind: ResourceType, until: Timestamp) -> u64 {
        let free = self.summary()[kind.index()];
        if free == 0 || !self.has_reservations() {
            return free;
        }
        let when = StartTime::Now { until };
        let mut unreserved = 0;
        for &id in &self.graph.region(self.id).vertices {
            let vertex = &self.graph[id];
            if vertex.kind == kind && (vertex.sharing != Sharing::Branch || self.is_idle(id, when)) {
                unreserved += vertex.amount(self.available(id, when));
            }
        }
        unreserved.min(free)
    }

    /// Whether some branch of a type has these amounts free now beneath it. Amounts of that type itself are ignored.
    pub(crate) fn has_branch_with(&self, kind: ResourceType, needs: &[(ResourceType, u64)]) -> bool {
        self.graph.region(self.id).vertices.iter().filter(|&&id| self.graph[id].kind == kind).any(|&id| {
            let has_enough = |&(needed, amount): &(ResourceType, u64)| {
                needed == kind || self.free_beneath(id)[needed.index()] >= amount
            };
            self.graph[id].sharing != Sharing::Branch || needs.iter().all(has_enough)
        })
    }

    /// The resources that are not allocated, but that reservations take during a period.
    pub(crate) fn reserved(&self, when: StartTime) -> Vec<ResourceUnits> {
        let mut reserved = Vec::new();
        for (&vertex, cell) in self.graph.region(self.id).vertices.iter().zip(&self.cells) {
            let units = self.graph[vertex].without(self.booked(vertex, when), cell.allocated);
            if units != 0 {
                reserved.push(ResourceUnits { vertex, units });
            }
        }
        reserved
    }

    /// What is free now in the shard, leaving out the hosts that are among `avoid`, and all that is in them.
    pub(crate) fn free_outside(&self, avoid: &[ResourceUnits]) -> FreeCounts {
        let mut free = FreeCounts::from_slice(self.summary());
        for &ResourceUnits { vertex: id, .. } in avoid {
            if self.graph.link(id).host != Some(id) {
                continue;
            }
            let vertex = &self.graph[id];
            let (is_open, free_units) = self.cell(id).openness(vertex);
            // What lies in a host that is allocated or down is not counted as free to begin with.
            if is_open {
                subtract_counts(&mut free, self.free_beneath(id));
                let kind = vertex.kind.index();
                free[kind] = free[kind].saturating_sub(vertex.amount(free_units));
            }
        }
        free
    }

    /// The amounts that come free at each time if every allocation ends as planned, in order of time. What is
    /// free now has the time zero. A branch comes free once nothing in it is allocated. Reservations are
    /// ignored.
    pub(crate) fn planned_releases(&self) -> Vec<(Timestamp, FreeCounts)> {
        let graph = &self.graph;
        let vertices = &graph.region(self.id).vertices;
        let parent_of = |position: usize| Some(graph.link(self.parent(vertices[position])?).cell as usize);
        let allocations = |position: usize| {
            let spans = self.cells[position].timeline.spans().iter();
            spans.take_while(|(interval, _)| interval.start.is_none())
        };
        let last_end =
            |position| allocations(position).map(|(interval, _)| interval.end).max().unwrap_or_default();

        // When the last allocation on or beneath each vertex ends. Children come after their parents.
        let mut idle_from = Vec::from_iter((0..vertices.len()).map(last_end));
        for position in (0..vertices.len()).rev() {
            if let Some(parent) = parent_of(position) {
                idle_from[parent] = idle_from[parent].max(idle_from[position]);
            }
        }

        let mut releases = Vec::<(Timestamp, FreeCounts)>::new();
        let mut release = |time: Timestamp, kind: ResourceType, amount: u64| {
            if amount == 0 || time == Timestamp::NEVER {
                return;
            }
            let position = releases.partition_point(|(known, _)| *known < time);
            if releases.get(position).is_none_or(|(known, _)| *known != time) {
                releases.insert(position, (time, FreeCounts::from_elem(0, graph.resource_types().len())));
            }
            releases[position].1[kind.index()] += amount;
        };
        // From when each branch and its ancestors are neither down nor allocated themselves.
        let mut open_from = vec![Timestamp::default(); vertices.len()];
        for (position, (&id, cell)) in vertices.iter().zip(&self.cells).enumerate() {
            let vertex = &graph[id];
            let reachable_from = parent_of(position).map_or(Timestamp::default(), |parent| open_from[parent]);
            let up = vertex.without(vertex.everything(), cell.down);
            if vertex.sharing == Sharing::Branch {
                let own_end = if up == 0 { Timestamp::NEVER } else { last_end(position) };
                open_from[position] = reachable_from.max(own_end);
                release(open_from[position].max(idle_from[position]), vertex.kind, vertex.amount(up));
                continue;
            }
            release(reachable_from, vertex.kind, vertex.amount(vertex.without(up, cell.allocated)));
            for &(interval, units) in allocations(position) {
                release(reachable_from.max(interval.end), vertex.kind, vertex.amount(units));
            }
        }
        releases
    }
}
