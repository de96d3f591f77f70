//! Every shard of a graph in one place, as the ledger and `berth query` keep them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::graph::{Form, Graph, Hold, ShardId, VertexId};
use crate::matcher::{self, Placement, Policy};
use crate::request::Shape;
use crate::shard::{Change, Shard};
use crate::time::{Term, Timestamp, When};

#[derive(Clone, Debug)]
pub struct Machine {
    graph: Arc<Graph>,
    pub(crate) shards: Vec<Shard>,
    /// How often each shard has gained room. What did not fit there cannot fit until this moves.
    pub(crate) gains: Vec<u64>,
    /// The times at which bookings end, with the number of holds that end then.
    pub(crate) ends: BTreeMap<Timestamp, usize>,
}

impl Machine {
    pub fn new(graph: Arc<Graph>) -> Self {
        let ids = std::iter::once(ShardId::TRUNK).chain(graph.shards());
        let shards: Vec<Shard> = ids.map(|id| Shard::new(&graph, id)).collect();
        Self { graph, gains: vec![0; shards.len()], shards, ends: BTreeMap::new() }
    }

    pub fn graph(&self) -> &Arc<Graph> {
        &self.graph
    }

    pub fn shard(&self, id: ShardId) -> &Shard {
        &self.shards[id.index()]
    }

    fn shard_of(&self, vertex: VertexId) -> &Shard {
        self.shard(self.graph.shard_of(vertex))
    }

    pub fn apply(&mut self, change: &Change) {
        let gains = matches!(change, Change::Released(..) | Change::Marked { down: false, .. });
        for shard in change.shards(&self.graph) {
            self.shards[shard.index()].apply(change);
            self.gains[shard.index()] += u64::from(gains);
        }
        match change {
            Change::Booked(holds, term) if !holds.is_empty() => {
                *self.ends.entry(term.end).or_default() += holds.len()
            }
            Change::Released(holds, term) => {
                let left = self.ends.remove(&term.end).unwrap_or(0).saturating_sub(holds.len());
                self.ends.extend((left > 0).then_some((term.end, left)));
            }
            _ => {}
        }
    }

    /// The members of a vertex that are themselves marked down.
    pub fn down(&self, vertex: VertexId) -> u64 {
        self.shard_of(vertex).down(vertex)
    }

    pub fn place(&self, shape: &Arc<Shape>, policy: Policy, when: When) -> Option<Placement> {
        matcher::place(&self.shards[0], &mut &self.shards[..], shape, policy, when, &[])
    }

    /// The first time after `now` at which a shape fits for its whole duration, around every reservation.
    pub fn earliest(
        &self,
        shape: &Arc<Shape>,
        policy: Policy,
        now: Timestamp,
        limit: Option<Duration>,
    ) -> Option<(Placement, Term)> {
        let mut starts = self.ends.keys().filter(|&&end| now < end && end < Timestamp::SOME_DAY);
        starts.find_map(|&start| {
            let placement = self.place(shape, policy, When::later(start, limit))?;
            Some((placement, Term { start: Some(start), end: start.after(limit) }))
        })
    }

    /// Checks, without trusting the matcher, that holds are well formed and can all be granted now.
    pub(crate) fn check(&self, holds: &[Hold], until: Timestamp) -> Result<(), String> {
        let (graph, now) = (&self.graph, When::Now { until });
        let known = |hold: &Hold| graph.contains(hold.vertex) && self.shard_of(hold.vertex).owns(*hold);
        let key = |hold: &Hold| (graph.shard_of(hold.vertex), hold.vertex);
        if !holds.iter().all(known) || !holds.is_sorted_by(|a, b| key(a) < key(b)) {
            return Err("its list of resources is malformed".into());
        }
        for &hold in holds {
            let mut above = graph.lineage(hold.vertex).skip(1);
            let free = self.shard_of(hold.vertex).has_room(hold, now)
                && above.all(|vertex| self.shard_of(vertex).available(vertex, now) != 0)
                && (graph[hold.vertex].form != Form::Branch || self.is_idle(hold.vertex, now));
            if !free {
                return Err(format!("{} is held or unavailable", graph.path(hold.vertex)));
            }
        }
        Ok(())
    }

    fn is_idle(&self, vertex: VertexId, when: When) -> bool {
        let shard = self.shard_of(vertex);
        shard.is_idle(vertex, when)
            && (shard.id() != ShardId::TRUNK
                || self.graph.children(vertex).iter().all(|&child| self.is_idle(child, when)))
    }
}
