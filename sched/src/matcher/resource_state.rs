//! Every shard of a graph in one place, as the ledger and `berth query` keep them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use super::{Change, MatchPolicy, Placement, Shape, Shard};
use crate::graph::{Graph, ResourceUnits, ShardId, Sharing, VertexId};
use crate::time::{Interval, StartTime, Timestamp};

#[derive(Clone, Debug)]
pub struct ResourceState {
    graph: Arc<Graph>,
    /// Copied on write, so that a copy of the machine costs only the racks that it changes.
    pub(crate) shards: Vec<Arc<Shard>>,
    /// How often each shard has gained room. What did not fit there cannot fit until this moves.
    pub(crate) gains: Vec<u64>,
    /// How often it has lost room that no job's end will bring back.
    pub(crate) losses: u64,
    /// The times at which bookings end, with the number of holds that end then.
    pub(crate) ends: BTreeMap<Timestamp, usize>,
    /// For each kind, a bit for each shard that has some free now. A search skips full racks 64 at a time.
    pub(crate) stocked: Vec<Vec<u64>>,
}

impl ResourceState {
    pub fn new(graph: Arc<Graph>) -> Self {
        let ids = std::iter::once(ShardId::TRUNK).chain(graph.shards());
        let shards: Vec<_> = ids.map(|id| Arc::new(Shard::new(&graph, id))).collect();
        let stocked = vec![vec![0; shards.len().div_ceil(64)]; graph.kinds().len()];
        let mut machine =
            Self { graph, gains: vec![0; shards.len()], losses: 0, shards, ends: BTreeMap::new(), stocked };
        for shard in 0..machine.shards.len() {
            machine.edit(ShardId(shard as u32), false, |_| {});
        }
        machine
    }

    fn edit(&mut self, id: ShardId, gains: bool, edit: impl FnOnce(&mut Shard)) {
        let shard = Arc::make_mut(&mut self.shards[id.index()]);
        let word = id.index() / 64;
        let bit = id.index() % 64;
        edit(shard);
        self.gains[id.index()] += u64::from(gains);
        for (stocked, &free) in self.stocked.iter_mut().zip(shard.summary()) {
            stocked[word] = stocked[word] & !(1 << bit) | u64::from(free > 0) << bit;
        }
    }

    pub fn graph(&self) -> &Arc<Graph> {
        &self.graph
    }

    pub fn shard(&self, id: ShardId) -> &Shard {
        &self.shards[id.index()]
    }

    pub(crate) fn shard_of(&self, vertex: VertexId) -> &Shard {
        self.shard(self.graph.shard_of(vertex))
    }

    pub(crate) fn apply(&mut self, change: &Change) {
        match change {
            Change::Booked(resources, interval) => self.book(resources, *interval),
            Change::Released(resources, interval) => self.release(resources, *interval),
            Change::Marked { what, down } => self.mark(*what, *down),
        }
    }

    /// The holds must be tidy.
    pub fn book(&mut self, resources: &[ResourceUnits], interval: Interval) {
        for (shard, resources) in self.graph.clone().by_shard(resources) {
            self.edit(shard, false, |shard| shard.book(resources, interval));
        }
        self.losses += u64::from(interval.end == Timestamp::NEVER);
        if !resources.is_empty() {
            *self.ends.entry(interval.end).or_default() += resources.len();
        }
    }

    pub fn release(&mut self, resources: &[ResourceUnits], interval: Interval) {
        for (shard, resources) in self.graph.clone().by_shard(resources) {
            self.edit(shard, true, |shard| shard.release(resources, interval));
        }
        if let Entry::Occupied(mut count) = self.ends.entry(interval.end) {
            match count.get().saturating_sub(resources.len()) {
                0 => _ = count.remove(),
                left => *count.get_mut() = left,
            }
        }
    }

    /// Takes something out of service, or puts it back.
    pub fn mark(&mut self, what: ResourceUnits, down: bool) {
        self.losses += u64::from(down);
        self.edit(self.graph.shard_of(what.vertex), !down, |shard| shard.mark(what, down));
    }

    /// The members of a vertex that are themselves marked down.
    pub(crate) fn down(&self, vertex: VertexId) -> u64 {
        self.shard_of(vertex).down(vertex)
    }

    pub fn place(&self, shape: &Arc<Shape>, policy: MatchPolicy, when: StartTime) -> Option<Placement> {
        self.place_avoiding(shape, policy, when, &[])
    }

    pub(crate) fn place_avoiding(
        &self,
        shape: &Arc<Shape>,
        policy: MatchPolicy,
        when: StartTime,
        avoid: &[ResourceUnits],
    ) -> Option<Placement> {
        super::place(&self.shards[0], &mut &*self, shape, policy, when, avoid)
    }

    /// Checks, without trusting the matcher, that holds are well formed and can all be granted for a period.
    pub(crate) fn check(&self, resources: &[ResourceUnits], when: StartTime) -> Result<(), String> {
        let graph = &self.graph;
        let known =
            |units: &ResourceUnits| graph.contains(units.vertex) && self.shard_of(units.vertex).owns(*units);
        let key = |units: &ResourceUnits| (graph.shard_of(units.vertex), units.vertex);
        if !resources.iter().all(known) || !resources.is_sorted_by(|a, b| key(a) < key(b)) {
            return Err("its list of resources is malformed".into());
        }
        let obstacle = self.obstacle(resources, when);
        obstacle.map_or(Ok(()), |vertex| Err(format!("{} is held or unavailable", graph.path(vertex))))
    }

    /// The first of some well-formed holds that cannot be granted for a period.
    pub(crate) fn obstacle(&self, resources: &[ResourceUnits], when: StartTime) -> Option<VertexId> {
        let is_free = |units: &ResourceUnits| {
            let mut above = self.graph.ancestors(units.vertex).skip(1);
            self.shard_of(units.vertex).has_room(*units, when)
                && above.all(|vertex| self.shard_of(vertex).available(vertex, when) != 0)
                && (self.graph[units.vertex].sharing != Sharing::Branch || self.is_idle(units.vertex, when))
        };
        resources.iter().find(|units| !is_free(units)).map(|units| units.vertex)
    }

    fn is_idle(&self, vertex: VertexId, when: StartTime) -> bool {
        let shard = self.shard_of(vertex);
        shard.is_idle(vertex, when)
            && (shard.id() != ShardId::TRUNK
                || self.graph.children(vertex).iter().all(|&child| self.is_idle(child, when)))
    }
}
