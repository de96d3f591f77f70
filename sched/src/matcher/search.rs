//! The walk itself: one shard's vertices against one shape.

use std::sync::Arc;

use smallvec::SmallVec;

use super::memory::Dealt;
use super::{
    Best, Candidate, Goal, Level, MatchPolicy, Note, Pick, RackQuery, Racks, Score, Shape, Shard, Target,
};
use crate::graph::{Graph, ResourceUnits, ShardId, Sharing, VertexId};
use crate::request::{Bundle, PartId, TaskSlots};
use crate::time::StartTime;

/// A divisible pool could otherwise be cut into more slots than memory holds.
const MAX_SLOTS: u64 = 1 << 22;

pub(super) struct Search<'a, R> {
    pub(super) graph: &'a Graph,
    pub(super) shard: &'a Shard,
    pub(super) racks: &'a mut R,
    pub(super) shape: &'a Arc<Shape>,
    pub(super) policy: MatchPolicy,
    pub(super) when: StartTime,
    /// Tidy holds that the racks must keep clear of.
    avoid: &'a [ResourceUnits],
    /// What this shard must keep clear of, followed by the match's own picks if its parts overlap.
    pub(super) taken: Vec<ResourceUnits>,
    /// The last node that a part took whole, and its offer.
    twin: Option<(PartId, VertexId, Candidate)>,
    /// Of the last node whose cores came with memory.
    pub(super) dealt: Option<Dealt>,
}

impl<'a, R: Racks> Search<'a, R> {
    /// `avoid` must be tidy, and is empty for a search that starts in a rack.
    pub(super) fn new(
        shard: &'a Shard,
        racks: &'a mut R,
        shape: &'a Arc<Shape>,
        policy: MatchPolicy,
        when: StartTime,
        avoid: &'a [ResourceUnits],
    ) -> Self {
        let graph = shard.graph();
        let taken = graph.in_shard(avoid, ShardId::TRUNK).to_vec();
        Self { graph, shard, racks, shape, policy, when, avoid, taken, twin: None, dealt: None }
    }

    pub(super) fn level(&self, part: PartId) -> &'a Level {
        self.shape.level(part)
    }

    /// Satisfies each of `parts` beneath a vertex, or anywhere if there is none.
    pub(super) fn fill(&mut self, under: Option<VertexId>, parts: &[PartId], into: &mut Candidate) -> bool {
        let mark = self.taken.len();
        let filled = parts.iter().all(|&part| {
            let count = &self.level(part).count;
            let mut best = self.supply(under, part, count.max);
            let Some(amount) = count.largest_within(best.amount()) else { return false };
            best.deal(self.graph, amount, into);
            self.remember(mark, into);
            true
        });
        self.taken.truncate(mark);
        filled
    }

    pub(super) fn remember(&mut self, mark: usize, picked: &Candidate) {
        if self.shape.overlapping {
            self.taken.truncate(mark);
            self.taken.extend(picked.resources());
        }
    }

    pub(super) fn supply(&mut self, under: Option<VertexId>, part: PartId, want: u64) -> Best {
        let is_group = matches!(self.level(part).target, Target::Bundle(_));
        let mut best = Best::new(if is_group { want.min(MAX_SLOTS) } else { want });
        match under {
            Some(vertex) => self.beneath(vertex, part, &mut best),
            None => self.gather(&[VertexId::ROOT], part, &mut best),
        }
        best
    }

    fn beneath(&mut self, vertex: VertexId, part: PartId, best: &mut Best) {
        let level = self.level(part);
        if level.is_hosted_by(self.graph, vertex) {
            self.bundle(vertex, part, best);
            // A cluster with a stray node of its own must not hide the nodes in its racks.
            if !level.deep || matches!(level.target, Target::Bundle(Bundle::OnNode | Bundle::InRack)) {
                return;
            }
        }
        self.gather(self.graph.children(vertex), part, best);
        // A search at any depth meets them beneath their first parents.
        if self.graph.link(vertex).crosses && !level.deep {
            for &child in self.graph.stepchildren(vertex).iter() {
                self.cross(vertex, child, part, best);
            }
        }
    }

    /// Offers what lies at a child of a second parent.
    fn cross(&mut self, parent: VertexId, vertex: VertexId, part: PartId, best: &mut Best) {
        let mut found = Best::new(best.want());
        match self.graph.shard_of(vertex) {
            shard if shard == self.shard.id() => self.visit_from_aside(vertex, part, &mut found),
            shard if self.is_reachable(vertex) => {
                found.extend(self.offers(shard, Goal::At { vertex, part, want: best.want() }))
            }
            _ => {}
        }
        for mut candidate in found.into_offers() {
            candidate.picks.push(Pick::Note(Note::Via { vertex, parent }));
            best.push(candidate);
        }
    }

    pub(super) fn visit_from_aside(&mut self, vertex: VertexId, part: PartId, best: &mut Best) {
        if self.is_reachable(vertex) {
            self.visit(vertex, part, best);
        }
    }

    /// Whether its ancestors in this shard would let a search through.
    fn is_reachable(&self, vertex: VertexId) -> bool {
        self.graph
            .ancestors(vertex)
            .skip(1)
            .filter(|&above| self.graph.shard_of(above) == self.shard.id())
            .all(|above| self.is_open(above))
    }

    /// Collects instances of a part at or beneath some siblings.
    pub(super) fn gather(&mut self, siblings: &[VertexId], part: PartId, best: &mut Best) {
        let level = self.level(part);
        let backwards = self.policy.prefers_high();
        let mut rest = siblings;
        while let Some(&vertex) = if backwards { rest.split_off_last() } else { rest.split_off_first() } {
            let mut shard = self.graph.shard_of(vertex);
            if shard == self.shard.id() {
                if best.is_full() && best.excludes(self.bound(vertex, level)) {
                    return;
                }
                self.visit(vertex, part, best);
                continue;
            }
            // A shard answers for all of its roots at once, and full ones are passed over.
            let stretch = &self.graph.region(shard).stretch;
            let ahead = if backwards { stretch.start..shard.0 + 1 } else { shard.0..stretch.end };
            let ahead = self.shape.narrow(part, ahead);
            let stocked = ahead.and_then(|ahead| self.racks.next_stocked(ahead, backwards, level, self.when));
            shard = stocked.unwrap_or(ShardId(if backwards { stretch.start } else { stretch.end - 1 }));
            let roots = &self.graph.region(shard).roots;
            let position = self.graph.link(roots[0]).position as usize;
            rest = if backwards { &siblings[..position] } else { &siblings[position + roots.len()..] };
            if best.is_full()
                && best.excludes(self.bound(roots[if backwards { roots.len() - 1 } else { 0 }], level))
            {
                return;
            }
            if stocked.is_some() {
                self.ask(shard, part, best);
            }
        }
    }

    fn ask(&mut self, shard: ShardId, part: PartId, best: &mut Best) {
        if self.shape.allows_shard(part, shard)
            && self.racks.may_offer(shard, self.shape, part, self.when)
            && self.level(part).may_fit(&self.graph.region(shard).totals)
        {
            // Asking for the full amount keeps the question independent of other racks' answers.
            best.extend(self.offers(shard, Goal::Instances { part, want: best.want() }));
        }
    }

    fn offers(&mut self, shard: ShardId, goal: Goal) -> Vec<Candidate> {
        let own = self.taken.iter().filter(|units| self.graph.shard_of(units.vertex) == shard);
        let avoid = self.graph.in_shard(self.avoid, shard).iter().chain(own).copied().collect();
        self.racks.offers(shard, self.shape, RackQuery { goal, policy: self.policy, when: self.when, avoid })
    }

    /// Most siblings are turned away here, which costs less than a call would.
    #[inline(always)]
    fn visit(&mut self, id: VertexId, part: PartId, best: &mut Best) {
        let vertex = &self.graph[id];
        let level = self.level(part);
        match level.target {
            Target::Type(kind) if kind == vertex.kind => match vertex.sharing {
                Sharing::Branch if !self.may_hold(id, level) => {}
                Sharing::Branch => self.offer_branch(id, part, best),
                _ if level.children.is_empty() => self.offer_leaves(id, part, best),
                _ => {}
            },
            _ if vertex.sharing != Sharing::Branch => {}
            _ if !level.deep => {}
            // Its parent has bundled it into slots already.
            Target::Bundle(_)
                if level.host_kinds & vertex.kind.bit() != 0
                    && vertex.parent.is_some_and(|parent| level.is_hosted_by(self.graph, parent)) => {}
            _ if !self.may_hold(id, level) || !self.is_open(id) => {}
            _ => self.beneath(id, part, best),
        }
    }

    /// Whether the counts beneath a branch leave room for one instance.
    #[inline]
    fn may_hold(&self, branch: VertexId, level: &Level) -> bool {
        let own = self.graph[branch].kind;
        let free = match self.when {
            // The trunk's counts leave out the racks.
            StartTime::Now { .. } if self.shard.id() != ShardId::TRUNK => self.shard.free_beneath(branch),
            _ => self.graph.totals(branch),
        };
        level.needs.iter().all(|&(kind, need)| kind == own || free[kind.index()] >= need)
    }

    pub(super) fn available(&self, id: VertexId) -> u64 {
        let taken = self.taken.iter().filter(|units| units.vertex == id);
        taken.fold(self.shard.available(id, self.when), |left, units| {
            self.graph[id].without(left, units.units)
        })
    }

    fn is_open(&self, branch: VertexId) -> bool {
        let usable = || {
            self.shape.allows(branch)
                && (!self.policy.whole_nodes || !self.graph.is_node(branch) || self.is_idle(branch))
        };
        self.available(branch) != 0 && (self.graph.link(branch).host != Some(branch) || usable())
    }

    /// Whether nobody else uses anything in a subtree, as far as it lies in this shard.
    pub(super) fn is_idle(&self, branch: VertexId) -> bool {
        self.shard.is_idle(branch, self.when)
            && !self.taken.iter().any(|units| self.graph.ancestors(units.vertex).any(|above| above == branch))
    }

    fn offer_leaves(&mut self, id: VertexId, part: PartId, best: &mut Best) {
        let vertex = &self.graph[id];
        let level = self.level(part);
        let free = self.available(id);
        let mut rest = if vertex.sharing == Sharing::Pool { free.min(1) } else { free };
        while rest != 0 {
            let member = if self.policy.prefers_high() { rest.ilog2() } else { rest.trailing_zeros() };
            rest ^= 1 << member;
            let score = self.policy.score(self.graph, id, member);
            if best.excludes(score) {
                return;
            }
            if vertex.sharing == Sharing::Pool {
                return best.push(Candidate::divisible(
                    score,
                    free,
                    Pick::Hold(ResourceUnits { vertex: id, units: free }),
                ));
            }
            let mut candidate = Candidate::new(score, vertex.size);
            if level.exclusive {
                candidate.picks.push(Pick::Hold(ResourceUnits { vertex: id, units: 1 << member }));
                if !self.add_memory(id, member, &mut candidate) {
                    return;
                }
            }
            self.seat(id, part, &mut candidate);
            self.label(id, member, level, &mut candidate);
            best.push(candidate);
        }
    }

    fn offer_branch(&mut self, id: VertexId, part: PartId, best: &mut Best) {
        let level = self.level(part);
        if (level.exclusive && !self.is_idle(id)) || !self.is_open(id) {
            return;
        }
        let mut candidate = Candidate::new(self.policy.score(self.graph, id, 0), self.graph[id].size);
        if best.excludes(candidate.score) {
            return;
        }
        if self.take_twin(id, part, &mut candidate) {
            return best.push(candidate);
        }
        if !self.fill(Some(id), &level.children, &mut candidate) {
            return;
        }
        if level.whole {
            // What it has through a second parent is not in its own subtree.
            let crosses = self.graph.link(id).crosses;
            let outside = |vertex| crosses && !self.graph.ancestors(vertex).any(|above| above == id);
            candidate.picks.retain(|pick| match pick {
                Pick::Hold(units) => outside(units.vertex),
                other => matches!(other, Pick::Seat(_) | Pick::Note(_)),
            });
            if !self.take_everything(id, &mut candidate) {
                return;
            }
        } else if level.exclusive {
            // Only a trunk vertex has racks beneath it whose idleness is still unknown.
            if self.shard.id() == ShardId::TRUNK && !self.take_everything(id, &mut Candidate::default()) {
                return;
            }
            candidate.picks.push(Pick::Hold(ResourceUnits { vertex: id, units: 1 }));
        }
        if level.exclusive && !self.add_memory(id, 0, &mut candidate) {
            return;
        }
        self.seat(id, part, &mut candidate);
        self.label(id, 0, level, &mut candidate);
        let is_complete = |pick: &Pick| match pick {
            Pick::Hold(units) => units.units == self.graph[units.vertex].everything(),
            Pick::Seat(_) => true,
            Pick::Note(_) | Pick::Guess { .. } => false,
        };
        if level.whole && self.graph.link(id).host == Some(id) && candidate.picks.iter().all(is_complete) {
            self.twin = (self.graph.subtree(id).count() == candidate.resources().count())
                .then(|| (part, id, candidate.clone()));
        }
        best.push(candidate);
    }

    /// Takes an idle node whole without a search inside it, if it is built like the last one that fitted.
    fn take_twin(&self, node: VertexId, part: PartId, candidate: &mut Candidate) -> bool {
        let Some((_, twin, model)) = self.twin.as_ref().filter(|(of, ..)| *of == part) else { return false };
        let graph = self.graph;
        let shift = node.0.wrapping_sub(twin.0);
        let shifted = |id: VertexId| VertexId(id.0.wrapping_add(shift));
        let is_alike = |ResourceUnits { vertex, units: share }: ResourceUnits| {
            let old = &graph[vertex];
            let id = shifted(vertex);
            graph.contains(id)
                && (graph[id].kind, graph[id].sharing, graph[id].size, graph[id].everything())
                    == (old.kind, old.sharing, old.size, share)
                && (id == node || graph[id].parent == old.parent.map(shifted))
                && graph.children(id).len() == graph.children(vertex).len()
                && self.shard.down(id) == 0
        };
        if graph.link(node).host != Some(node) || !model.resources().all(is_alike) {
            return false;
        }
        candidate.picks = SmallVec::from_slice(&model.picks);
        for pick in &mut candidate.picks {
            match pick {
                Pick::Hold(units) => units.vertex = shifted(units.vertex),
                Pick::Seat(seat) => seat.node = node,
                Pick::Note(_) | Pick::Guess { .. } => {}
            }
        }
        true
    }

    fn label(&self, vertex: VertexId, member: u32, level: &Level, candidate: &mut Candidate) {
        if level.labelled {
            candidate.picks.push(Pick::Note(Note::Label { vertex, member: member as u8, part: level.part }));
        }
    }

    /// Takes all that is up in an idle subtree. Fails if a rack beneath it turns out to be busy.
    pub(super) fn take_everything(&mut self, id: VertexId, into: &mut Candidate) -> bool {
        let shard = self.graph.shard_of(id);
        if shard != self.shard.id() {
            return self.graph.region(shard).roots[0] != id
                || self
                    .offers(shard, Goal::Everything)
                    .pop()
                    .map(|rack| into.picks.extend(rack.picks))
                    .is_some();
        }
        let share = self.available(id);
        if share == 0 {
            // It is down, but what runs beneath it still counts.
            return self
                .graph
                .children(id)
                .iter()
                .all(|&child| self.take_everything(child, &mut Candidate::default()));
        }
        into.picks.push(Pick::Hold(ResourceUnits { vertex: id, units: share }));
        self.graph.children(id).iter().all(|&child| self.take_everything(child, into))
    }

    /// Notes that tasks run on an instance: on the node it lies in, or else on the first that it holds.
    pub(super) fn seat(&self, at: VertexId, part: PartId, candidate: &mut Candidate) {
        if self.level(part).is_task_slot {
            let held = || candidate.resources().filter_map(|units| self.graph.node_of(units.vertex)).min();
            if let Some(node) = self.graph.node_of(at).or_else(held) {
                candidate.picks.push(Pick::Seat(TaskSlots { node, part: self.level(part).part, count: 1 }));
            }
        }
    }

    /// Under a policy of whole nodes, adds the rest of each of this shard's nodes that an offer touches.
    pub(super) fn widen(&mut self, candidate: &mut Candidate) {
        if self.policy.whole_nodes {
            let own =
                candidate.resources().filter(|units| self.graph.shard_of(units.vertex) == self.shard.id());
            let mut nodes: Vec<VertexId> = own.filter_map(|units| self.graph.node_of(units.vertex)).collect();
            nodes.dedup();
            nodes.into_iter().for_each(|node| _ = self.take_everything(node, candidate));
        }
    }

    /// A score that no instance can beat at or beneath a vertex, or any sibling that is visited after it.
    pub(super) fn bound(&self, vertex: VertexId, level: &Level) -> Score {
        self.policy.bound(&level.weights, self.graph.link(vertex))
    }
}
