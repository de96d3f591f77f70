//! The bookings of a whole machine: every shard of a graph, in one process. The ledger and `berth query` keep
//! their bookings in this form.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use smallvec::SmallVec;

use super::shard::{add_counts, subtract_counts};
use super::{Change, FreeCounts, MatchPolicy, Placement, Shape, Shard};
use crate::graph::{Graph, ResourceType, ResourceUnits, ShardId, Sharing, VertexId};
use crate::time::{Interval, StartTime, Timestamp};

/// What is booked and what is down, in every shard of a graph.
#[derive(Clone, Debug)]
pub struct ResourceState {
    graph: Arc<Graph>,
    /// The shards, by id. Each is copied on write, so a clone of the state pays only for the racks that it
    /// changes.
    pub(crate) shards: Vec<Arc<Shard>>,
    /// For each shard, how many times resources were released or marked up in it. A shape that did not fit in
    /// a shard cannot fit there until this count changes.
    pub(crate) gains: Vec<u64>,
    /// How many times resources were marked down or booked for ever, so that no job's end will free them.
    pub(crate) losses: u64,
    /// The times at which bookings end, each with the number of booked vertices that it frees.
    pub(crate) ends: Arc<BTreeMap<Timestamp, usize>>,
    /// The amount of each resource type that is free now in all the shards together.
    free: FreeCounts,
    /// How many bookings of a vertex start in the future.
    reservations: usize,
    /// For each 64 shards, and in that for each resource type, a bitmap of the shards that have some of that type
    /// free now. It lets a search skip full racks 64 at a time.
    shards_with_free: SmallVec<[u64; 8]>,
}

impl ResourceState {
    pub fn new(graph: Arc<Graph>) -> Self {
        let ids = std::iter::once(ShardId::TRUNK).chain(graph.shards());
        let shards: Vec<_> = ids.map(|id| Arc::new(Shard::new(&graph, id))).collect();
        let shards_with_free =
            SmallVec::from_elem(0, shards.len().div_ceil(64) * graph.resource_types().len());
        let mut free = FreeCounts::from_elem(0, graph.resource_types().len());
        for shard in &shards {
            add_counts(&mut free, shard.summary());
        }
        let mut state = Self {
            graph,
            gains: vec![0; shards.len()],
            losses: 0,
            shards,
            ends: Arc::default(),
            free,
            reservations: 0,
            shards_with_free,
        };
        // An empty edit fills in the shard's bits of `shards_with_free`.
        for shard in 0..state.shards.len() {
            state.edit(ShardId(shard as u32), false, |_| {});
        }
        state
    }

    /// Changes one shard, and updates the indexes about it. `gains` says whether the change frees resources.
    fn edit(&mut self, id: ShardId, gains: bool, edit: impl FnOnce(&mut Shard)) {
        let shard = Arc::make_mut(&mut self.shards[id.index()]);
        let word = id.index() / 64;
        let bit = id.index() % 64;
        subtract_counts(&mut self.free, shard.summary());
        edit(shard);
        add_counts(&mut self.free, shard.summary());
        self.gains[id.index()] += u64::from(gains);
        for (bitmap, &free) in self.shards_with_free[word * self.free.len()..].iter_mut().zip(shard.summary())
        {
            *bitmap = *bitmap & !(1 << bit) | u64::from(free > 0) << bit;
        }
    }

    /// A bitmap of the shards from `64 * word` on that have some of a resource type free now.
    pub(super) fn shards_with_free(&self, word: usize, kind: ResourceType) -> u64 {
        self.shards_with_free[word * self.free.len() + kind.index()]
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

    /// Books a normalized list of resources for an interval. It does not check that they are free.
    pub fn book(&mut self, resources: &[ResourceUnits], interval: Interval) {
        for (shard, resources) in self.graph.clone().by_shard(resources) {
            self.edit(shard, false, |shard| shard.book(resources, interval));
        }
        self.losses += u64::from(interval.end == Timestamp::NEVER);
        if !resources.is_empty() {
            *Arc::make_mut(&mut self.ends).entry(interval.end).or_default() += resources.len();
        }
        if interval.start.is_some() {
            self.reservations += resources.len();
        }
    }

    /// Undoes [`Self::book`], for all or some of the vertices that were booked for this interval.
    pub fn release(&mut self, resources: &[ResourceUnits], interval: Interval) {
        for (shard, resources) in self.graph.clone().by_shard(resources) {
            self.edit(shard, true, |shard| shard.release(resources, interval));
        }
        if interval.start.is_some() {
            self.reservations = self.reservations.saturating_sub(resources.len());
        }
        if let Entry::Occupied(mut count) = Arc::make_mut(&mut self.ends).entry(interval.end) {
            match count.get().saturating_sub(resources.len()) {
                0 => _ = count.remove(),
                left => *count.get_mut() = left,
            }
        }
    }

    /// Marks resources as down, or as up again.
    pub fn mark(&mut self, what: ResourceUnits, down: bool) {
        self.losses += u64::from(down);
        self.edit(self.graph.shard_of(what.vertex), !down, |shard| shard.mark(what, down));
    }

    /// The units of a vertex that are marked down. A mark on one of its ancestors does not count.
    pub(crate) fn down(&self, vertex: VertexId) -> u64 {
        self.shard_of(vertex).down(vertex)
    }

    /// The amount of each resource type that is free now in the whole cluster.
    pub(crate) fn free(&self) -> &[u64] {
        &self.free
    }

    /// Whether any booking starts in the future.
    pub(crate) fn has_reservations(&self) -> bool {
        self.reservations > 0
    }

    /// A test by counts alone of whether a shape could start now and run until `until`. It may be wrongly
    /// true, but is never wrongly false.
    pub(crate) fn may_fit_now(&self, shape: &Shape, until: Timestamp) -> bool {
        let is_unreserved = |&(kind, need): &(ResourceType, u64)| {
            let mut found = 0;
            self.shards.iter().any(|shard| {
                found += shard.unreserved(kind, until);
                found >= need
            })
        };
        shape.may_fit(&self.free) && (!self.has_reservations() || shape.needs.iter().all(is_unreserved))
    }

    /// Finds resources for a shape, without booking them; `None` if the shape does not fit.
    pub fn place(&self, shape: &Arc<Shape>, policy: MatchPolicy, when: StartTime) -> Option<Placement> {
        self.place_avoiding(shape, policy, when, &[])
    }

    /// Places only the least that each node of a shape with totals needs. If that does not fit, nor does the shape.
    pub(crate) fn place_least(&self, shape: &Arc<Shape>, when: StartTime) -> Option<Placement> {
        super::place(&self.shards[0], &mut &*self, shape, MatchPolicy::FIRST, when, &[])
    }

    /// Like [`Self::place`], but treats the normalized resources in `avoid` as taken.
    pub(crate) fn place_avoiding(
        &self,
        shape: &Arc<Shape>,
        policy: MatchPolicy,
        when: StartTime,
        avoid: &[ResourceUnits],
    ) -> Option<Placement> {
        if shape.request.totals.is_none() {
            return super::place(&self.shards[0], &mut &*self, shape, policy, when, avoid);
        }
        let hosts = self.graph.hosts().iter().copied();
        if policy.prefers_high() {
            self.place_totals(shape, policy, when, avoid, hosts.rev())
        } else {
            self.place_totals(shape, policy, when, avoid, hosts)
        }
    }

    /// Checks that a list of resources is normalized, belongs to the graph, and is free for a period. It does
    /// not rely on the search, so it can check a placement that was made elsewhere.
    pub(crate) fn check(&self, resources: &[ResourceUnits], when: StartTime) -> Result<(), String> {
        let graph = &self.graph;
        let known =
            |units: &ResourceUnits| graph.contains(units.vertex) && self.shard_of(units.vertex).owns(*units);
        let key = |units: &ResourceUnits| (graph.shard_of(units.vertex), units.vertex);
        if !resources.iter().all(known) || !resources.is_sorted_by(|a, b| key(a) < key(b)) {
            return Err("its list of resources is malformed".into());
        }
        match self.obstacle(resources, when) {
            Some(vertex) => Err(format!("{} is held or unavailable", graph.path(vertex))),
            None => Ok(()),
        }
    }

    /// The first vertex of a well-formed list of resources that cannot be granted for a period; `None` if all
    /// of them can.
    pub(crate) fn obstacle(&self, resources: &[ResourceUnits], when: StartTime) -> Option<VertexId> {
        let is_free = |units: &ResourceUnits| {
            let mut above = self.graph.ancestors(units.vertex).skip(1);
            self.shard_of(units.vertex).has_room(*units, when)
                && above.all(|vertex| self.shard_of(vertex).available(vertex, when) != 0)
                && (self.graph[units.vertex].sharing != Sharing::Branch || self.is_idle(units.vertex, when))
        };
        resources.iter().find(|units| !is_free(units)).map(|units| units.vertex)
    }

    /// Whether nothing at or beneath a vertex is booked in a period, including in the racks beneath a trunk
    /// vertex.
    fn is_idle(&self, vertex: VertexId, when: StartTime) -> bool {
        let shard = self.shard_of(vertex);
        shard.is_idle(vertex, when)
            && (shard.id() != ShardId::TRUNK
                || self.graph.children(vertex).iter().all(|&child| self.is_idle(child, when)))
    }
}
