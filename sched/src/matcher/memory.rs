//! The memory that comes with each core of a job that names none: its node's, divided by its node's cores.
//!
//! A node's free memory is dealt to its free cores in the order in which they are offered. So any choice among
//! those offers fits, and a core for which none is left is not offered.

use smallvec::SmallVec;

use super::search::Search;
use super::{Candidate, Pick, Racks};
use crate::graph::{ResourceUnits, Sharing, VertexId};

/// One node's free memory and free cores.
pub(super) struct Dealt {
    node: VertexId,
    per_core: u64,
    pools: SmallVec<[ResourceUnits; 2]>,
    /// In the order in which they are offered.
    cores: SmallVec<[ResourceUnits; 4]>,
}

impl<R: Racks> Search<'_, R> {
    /// If this is such a core, adds its memory to its offer. Tells whether it may be offered.
    #[inline]
    pub(super) fn add_memory(&mut self, id: VertexId, member: u32, candidate: &mut Candidate) -> bool {
        if self.shape.memory_per_core.is_none_or(|(core, _)| core != self.graph[id].kind) {
            return true;
        }
        let Some(node) = self.graph.link(id).host else { return true };
        let is_known = !self.shape.overlapping && self.dealt.as_ref().is_some_and(|dealt| dealt.node == node);
        if !is_known {
            self.dealt = self.deal_memory(node);
        }
        let backwards = self.policy.prefers_high();
        self.dealt.as_ref().is_none_or(|dealt| dealt.add(dealt.rank(id, member, backwards), candidate))
    }

    fn deal_memory(&self, node: VertexId) -> Option<Dealt> {
        let (core, memory) = self.shape.memory_per_core?;
        let mut dealt = Dealt { node, per_core: 0, pools: SmallVec::new(), cores: SmallVec::new() };
        self.collect_beneath(node, &mut dealt);
        let totals = self.graph.totals(node);
        if !dealt.pools.is_empty() {
            dealt.per_core = totals[memory.index()] / totals[core.index()].max(1);
        }
        if self.policy.prefers_high() {
            dealt.cores.reverse();
        }
        Some(dealt)
    }

    fn collect_beneath(&self, branch: VertexId, dealt: &mut Dealt) {
        let Some((core, memory)) = self.shape.memory_per_core else { return };
        for &id in self.graph.children(branch) {
            let vertex = &self.graph[id];
            let free = ResourceUnits { vertex: id, units: self.available(id) };
            if vertex.kind == memory && vertex.sharing == Sharing::Pool {
                dealt.pools.push(free);
            } else if vertex.kind == core {
                dealt.cores.push(free);
            } else if vertex.sharing == Sharing::Branch && free.units != 0 {
                self.collect_beneath(id, dealt);
            }
        }
    }
}

impl Dealt {
    /// How many free cores are offered before this one.
    fn rank(&self, id: VertexId, member: u32, backwards: bool) -> u64 {
        let earlier_members = if backwards { u64::MAX << member << 1 } else { (1 << member) - 1 };
        let mut rank = 0;
        for free in &self.cores {
            if free.vertex == id {
                return rank + u64::from((free.units & earlier_members).count_ones());
            }
            rank += u64::from(free.units.count_ones());
        }
        rank
    }

    fn add(&self, rank: u64, candidate: &mut Candidate) -> bool {
        let mut skipped = rank * self.per_core;
        let mut wanted = self.per_core;
        for pool in &self.pools {
            let share = pool.units.saturating_sub(skipped).min(wanted);
            skipped = skipped.saturating_sub(pool.units);
            wanted -= share;
            if share > 0 {
                candidate.picks.push(Pick::Hold(ResourceUnits { vertex: pool.vertex, units: share }));
            }
        }
        wanted == 0
    }
}
