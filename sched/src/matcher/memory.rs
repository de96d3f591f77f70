//! Default memory: each core of a job that asks for no memory comes with its node's memory divided by its
//! node's cores.
//!
//! A node's free memory is assigned to its free cores in the order in which the search offers them. Any
//! choice among those candidates therefore fits. A core for which too little memory is left is not offered.
//!
//! For example, a node with 4 cores and 16 GiB gives 4 GiB for each core. If 3 cores and 9 GiB are free, the
//! first two cores are offered with 4 GiB each, and the third is not offered.

use smallvec::SmallVec;

use super::search::Search;
use super::{Candidate, Pick, Racks};
use crate::graph::{ResourceUnits, Sharing, VertexId};

/// One node's free memory and free cores.
pub(super) struct NodeMemory {
    node: VertexId,
    /// The memory that comes with each core, in base units.
    per_core: u64,
    /// The free amount of each of the node's memory pools.
    pools: SmallVec<[ResourceUnits; 2]>,
    /// The node's free cores, in the order in which the search offers them.
    cores: SmallVec<[ResourceUnits; 4]>,
}

impl<R: Racks> Search<'_, R> {
    /// If the resource is a core that comes with default memory, adds that memory to its candidate. Returns
    /// false if too little memory is left, in which case the core must not be offered.
    #[inline]
    pub(super) fn add_memory(&mut self, id: VertexId, offset: u32, candidate: &mut Candidate) -> bool {
        if self.shape.memory_per_core.is_none_or(|(core, _)| core != self.graph[id].kind) {
            return true;
        }
        let Some(node) = self.graph.link(id).host else { return true };
        // If levels overlap, the match's own picks may have changed what is free since the last look.
        let is_known = !self.shape.overlapping
            && self.node_memory.as_ref().is_some_and(|node_memory| node_memory.node == node);
        if !is_known {
            self.node_memory = self.collect_node_memory(node);
        }
        let backwards = self.policy.prefers_high();
        self.node_memory
            .as_ref()
            .is_none_or(|node_memory| node_memory.add(node_memory.rank(id, offset, backwards), candidate))
    }

    /// Collects the free cores and memory of a node; `None` if the shape takes no default memory.
    fn collect_node_memory(&self, node: VertexId) -> Option<NodeMemory> {
        let (core, memory) = self.shape.memory_per_core?;
        let mut node_memory =
            NodeMemory { node, per_core: 0, pools: SmallVec::new(), cores: SmallVec::new() };
        self.collect_beneath(node, &mut node_memory);
        let totals = self.graph.totals(node);
        if !node_memory.pools.is_empty() {
            node_memory.per_core = totals[memory.index()] / totals[core.index()].max(1);
        }
        if self.policy.prefers_high() {
            node_memory.cores.reverse();
        }
        Some(node_memory)
    }

    /// Adds the free cores and memory pools beneath a branch, skipping branches that are taken or down.
    fn collect_beneath(&self, branch: VertexId, node_memory: &mut NodeMemory) {
        let Some((core, memory)) = self.shape.memory_per_core else { return };
        for &id in self.graph.children(branch) {
            let vertex = &self.graph[id];
            let free = ResourceUnits { vertex: id, units: self.available(id) };
            if vertex.kind == memory && vertex.sharing == Sharing::Pool {
                node_memory.pools.push(free);
            } else if vertex.kind == core {
                node_memory.cores.push(free);
            } else if vertex.sharing == Sharing::Branch && free.units != 0 {
                self.collect_beneath(id, node_memory);
            }
        }
    }
}

impl NodeMemory {
    /// How many free cores the search offers before the core at an offset in a vertex.
    fn rank(&self, id: VertexId, offset: u32, backwards: bool) -> u64 {
        let earlier_leaves = if backwards { u64::MAX << offset << 1 } else { (1 << offset) - 1 };
        let mut rank = 0;
        for free in &self.cores {
            if free.vertex == id {
                return rank + u64::from((free.units & earlier_leaves).count_ones());
            }
            rank += u64::from(free.units.count_ones());
        }
        rank
    }

    /// Adds to a candidate the memory of the core that has `rank` cores before it. Returns false if the pools
    /// run out first.
    fn add(&self, rank: u64, candidate: &mut Candidate) -> bool {
        let mut skipped = rank * self.per_core;
        let mut wanted = self.per_core;
        for pool in &self.pools {
            let units = pool.units.saturating_sub(skipped).min(wanted);
            skipped = skipped.saturating_sub(pool.units);
            wanted -= units;
            if units > 0 {
                candidate.picks.push(Pick::Units(ResourceUnits { vertex: pool.vertex, units }));
            }
        }
        wanted == 0
    }
}
