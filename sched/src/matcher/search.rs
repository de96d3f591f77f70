//! The search: a depth-first walk of one shard's vertices against one shape.
//!
//! Five methods call each other in a cycle, going down the graph and the shape together:
//!
//! 1. `satisfy_all` takes a list of sibling levels. For each, it finds candidates and takes the best.
//! 2. `search_beneath` looks for instances of one level beneath a vertex. A bundle is made in `slots.rs`.
//! 3. `search_siblings` goes through the vertex's children in the policy's order. It queries the racks that
//!    it meets, and stops when no later sibling could score better than the candidates that it has.
//! 4. `visit` looks at one child. It offers a child of the wanted type, and otherwise searches beneath the
//!    child if the level may lie at any depth.
//! 5. `offer_branch` calls `satisfy_all` for the level's children, beneath the branch that it offers.
//!
//! For `node[1] -> core[2]` in a rack, `visit` passes `node0` to `offer_branch`, which looks for 2 cores
//! beneath it. `offer_leaves` offers each free core as a candidate. The best 2 become the picks of the
//! candidate for `node0`.
//!
//! The search is greedy: it never goes back to choose differently for an earlier level. It does not change
//! the shard, so picks that two levels could both want are recorded in `Search::taken`.

use std::sync::Arc;

use smallvec::SmallVec;

use super::memory::NodeMemory;
use super::{
    BestCandidates, Candidate, Goal, Level, MatchPolicy, Note, Pick, RackQuery, Racks, Score, Shape, Shard,
    Target,
};
use crate::graph::{Graph, ResourceUnits, ShardId, Sharing, VertexId};
use crate::request::{Bundle, PartId, TaskSlots};
use crate::time::StartTime;

/// The most bundles that one level collects. A divisible pool could otherwise be cut into more slots than fit
/// in memory.
const MAX_SLOTS: u64 = 1 << 22;

/// The state of one search of one shard.
pub(super) struct Search<'a, R> {
    pub(super) graph: &'a Graph,
    pub(super) shard: &'a Shard,
    /// The shards beneath this one, which only the trunk has.
    pub(super) racks: &'a mut R,
    pub(super) shape: &'a Arc<Shape>,
    pub(super) policy: MatchPolicy,
    pub(super) when: StartTime,
    /// The normalized resources, in any shard, that the caller wants treated as taken. Each query passes on
    /// the part that lies in its rack.
    avoid: &'a [ResourceUnits],
    /// Resources that this search treats as taken: first those that it was told to avoid in this shard, then
    /// the match's own picks if the shape's levels overlap. A method that adds picks truncates the list again
    /// before it returns.
    pub(super) taken: Vec<ResourceUnits>,
    /// The last host that was taken whole, with its level and its candidate. See `copy_template`.
    template: Option<(PartId, VertexId, Candidate)>,
    /// The free cores and memory of the last node whose cores came with default memory.
    pub(super) node_memory: Option<NodeMemory>,
}

impl<'a, R: Racks> Search<'a, R> {
    /// Starts a search. `avoid` must be normalized. It is empty for a search inside a rack, whose caller sets
    /// `taken` instead.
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
        Self { graph, shard, racks, shape, policy, when, avoid, taken, template: None, node_memory: None }
    }

    pub(super) fn level(&self, part: PartId) -> &'a Level {
        self.shape.level(part)
    }

    /// Finds resources for each of some sibling levels, beneath a vertex or else anywhere, and adds their
    /// picks to `into`. Returns false if some level's count cannot be met; `into` is then incomplete.
    pub(super) fn satisfy_all(
        &mut self,
        under: Option<VertexId>,
        parts: &[PartId],
        into: &mut Candidate,
    ) -> bool {
        let taken_len = self.taken.len();
        let filled = parts.iter().all(|&part| {
            let count = &self.level(part).count;
            let mut best = self.find_candidates(under, part, count.max);
            let Some(amount) = count.largest_within(best.amount()) else { return false };
            best.take_into(self.graph, amount, into);
            self.record_taken(taken_len, into);
            true
        });
        self.taken.truncate(taken_len);
        filled
    }

    /// If the shape's levels overlap, replaces the entries of `taken` from position `taken_len` on with a
    /// candidate's resources, so that later levels do not pick them again.
    pub(super) fn record_taken(&mut self, taken_len: usize, picked: &Candidate) {
        if self.shape.overlapping {
            self.taken.truncate(taken_len);
            self.taken.extend(picked.resources());
        }
    }

    /// Finds the best instances of a level, up to the amount `want`, beneath a vertex or else anywhere.
    pub(super) fn find_candidates(
        &mut self,
        under: Option<VertexId>,
        part: PartId,
        want: u64,
    ) -> BestCandidates {
        let is_bundle = matches!(self.level(part).target, Target::Bundle(_));
        let mut best = BestCandidates::new(if is_bundle { want.min(MAX_SLOTS) } else { want });
        match under {
            Some(vertex) => self.search_beneath(vertex, part, &mut best),
            None => self.search_siblings(&[VertexId::ROOT], part, &mut best),
        }
        best
    }

    /// Adds to `best` the instances of a level that lie beneath a vertex.
    fn search_beneath(&mut self, vertex: VertexId, part: PartId, best: &mut BestCandidates) {
        let level = self.level(part);
        if level.can_form_under(self.graph, vertex) {
            self.offer_bundles(vertex, part, best);
            // A slot that may lie at any depth is also looked for further down. Otherwise a cluster with one
            // node outside the racks would hide the nodes in its racks.
            if !level.deep || matches!(level.target, Target::Bundle(Bundle::OnNode | Bundle::InRack)) {
                return;
            }
        }
        self.search_siblings(self.graph.children(vertex), part, best);
        // Follow cross edges only for direct children. A search at any depth finds those resources beneath
        // their first parents.
        if self.graph.link(vertex).has_cross_edges && !level.deep {
            for &child in self.graph.cross_children(vertex).iter() {
                self.search_cross_edge(vertex, child, part, best);
            }
        }
    }

    /// Adds to `best` the instances at `vertex`, reached by the cross edge from its second parent.
    fn search_cross_edge(
        &mut self,
        parent: VertexId,
        vertex: VertexId,
        part: PartId,
        best: &mut BestCandidates,
    ) {
        let mut found = BestCandidates::new(best.want());
        match self.graph.shard_of(vertex) {
            shard if shard == self.shard.id() => self.visit_via_cross_edge(vertex, part, &mut found),
            shard if self.is_reachable(vertex) => {
                found.extend(self.query_shard(shard, Goal::At { vertex, part, want: best.want() }))
            }
            _ => {}
        }
        for mut candidate in found.into_candidates() {
            candidate.picks.push(Pick::Note(Note::Via { vertex, parent }));
            best.push(candidate);
        }
    }

    /// Visits a vertex that the search has reached by a cross edge, and so without passing its ancestors.
    pub(super) fn visit_via_cross_edge(&mut self, vertex: VertexId, part: PartId, best: &mut BestCandidates) {
        if self.is_reachable(vertex) {
            self.visit(vertex, part, best);
        }
    }

    /// Whether the search may use all of a vertex's ancestors in this shard, and so could come down to it.
    fn is_reachable(&self, vertex: VertexId) -> bool {
        self.graph
            .ancestors(vertex)
            .skip(1)
            .filter(|&above| self.graph.shard_of(above) == self.shard.id())
            .all(|above| self.is_open(above))
    }

    /// Adds to `best` the instances of a level at or beneath some siblings, in the policy's order. A sibling
    /// that is the root of another shard is searched by a query to that shard.
    pub(super) fn search_siblings(&mut self, siblings: &[VertexId], part: PartId, best: &mut BestCandidates) {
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
            // The sibling belongs to a rack's shard. Among the shards that follow without a break, jump to
            // the next one that is allowed and not full, or else to the last one.
            let adjacent = &self.graph.region(shard).adjacent_shards;
            let ahead = if backwards { adjacent.start..shard.0 + 1 } else { shard.0..adjacent.end };
            let ahead = self.shape.narrow(part, ahead);
            let with_free = ahead
                .and_then(|ahead| self.racks.next_with_free(ahead, backwards, self.shape, part, self.when));
            shard = with_free.unwrap_or(ShardId(if backwards { adjacent.start } else { adjacent.end - 1 }));
            // A shard answers for all of its roots at once, so the walk goes on after the last of them.
            let roots = &self.graph.region(shard).roots;
            let position = self.graph.link(roots[0]).position as usize;
            rest = if backwards { &siblings[..position] } else { &siblings[position + roots.len()..] };
            if best.is_full() {
                let first_visited = roots[if backwards { roots.len() - 1 } else { 0 }];
                if best.excludes(self.bound(first_visited, level)) {
                    return;
                }
            }
            if with_free.is_some() {
                self.search_rack(shard, part, best);
            }
        }
    }

    /// Adds a rack's best instances of a level to `best`, unless a cheap test shows that it has none.
    fn search_rack(&mut self, shard: ShardId, part: PartId, best: &mut BestCandidates) {
        if self.shape.allows_shard(part, shard)
            && self.racks.may_offer(shard, self.shape, part, self.when)
            && self.level(part).may_fit(&self.graph.region(shard).totals)
        {
            // Ask for the full amount, so that the query does not depend on other racks' answers.
            best.extend(self.query_shard(shard, Goal::Instances { part, want: best.want() }));
        }
    }

    /// Sends a query to another shard, with the resources in that shard to treat as taken.
    fn query_shard(&mut self, shard: ShardId, goal: Goal) -> Vec<Candidate> {
        let picked = self.taken.iter().filter(|units| self.graph.shard_of(units.vertex) == shard);
        let avoid = self.graph.in_shard(self.avoid, shard).iter().chain(picked).copied().collect();
        self.racks.candidates(
            shard,
            self.shape,
            RackQuery { goal, policy: self.policy, when: self.when, avoid },
        )
    }

    /// Adds to `best` the instances of a level at or beneath one vertex of this shard. It is always inlined,
    /// because most vertices fail one of its tests, which costs less than a call.
    #[inline(always)]
    fn visit(&mut self, id: VertexId, part: PartId, best: &mut BestCandidates) {
        let vertex = &self.graph[id];
        let level = self.level(part);
        match level.target {
            Target::Type(kind) if kind == vertex.kind => match vertex.sharing {
                _ if level.gpu_type.is_some() && self.graph.gpu_type(id) != level.gpu_type => {}
                Sharing::Branch if !self.has_enough_beneath(id, level) => {}
                Sharing::Branch => self.offer_branch(id, part, best),
                _ if level.children.is_empty() => self.offer_leaves(id, part, best),
                _ => {}
            },
            _ if vertex.sharing != Sharing::Branch => {}
            _ if !level.deep => {}
            // The vertex is of a type that the bundle contains, and its parent has already made it into
            // slots.
            Target::Bundle(_)
                if level.required_child_types & vertex.kind.bit() != 0
                    && vertex.parent.is_some_and(|parent| level.can_form_under(self.graph, parent)) => {}
            _ if !self.has_enough_beneath(id, level) || !self.is_open(id) => {}
            _ => self.search_beneath(id, part, best),
        }
    }

    /// Whether the amounts beneath a branch are enough for one instance of a level. For a start now inside a
    /// rack these are the free counts; otherwise they are the graph's totals.
    #[inline]
    pub(super) fn has_enough_beneath(&self, branch: VertexId, level: &Level) -> bool {
        let branch_type = self.graph[branch].kind;
        let free = match self.when {
            // The trunk's free counts leave out the racks, so only a rack can use its own.
            StartTime::Now { .. } if self.shard.id() != ShardId::TRUNK => self.shard.free_beneath(branch),
            _ => self.graph.totals(branch),
        };
        level.needs.iter().all(|&(kind, need)| kind == branch_type || free[kind.index()] >= need)
    }

    /// The units of a vertex that are up, unbooked for the period, and not in `taken`.
    pub(super) fn available(&self, id: VertexId) -> u64 {
        let taken = self.taken.iter().filter(|units| units.vertex == id);
        taken.fold(self.shard.available(id, self.when), |left, units| {
            self.graph[id].without(left, units.units)
        })
    }

    /// Whether the search may use a branch or anything in it. The branch itself must be available. A host
    /// must also meet the job's constraint, and under a policy of whole nodes a node must be idle.
    pub(super) fn is_open(&self, branch: VertexId) -> bool {
        let usable = || {
            self.shape.allows(branch)
                && (!self.policy.whole_nodes || !self.graph.is_node(branch) || self.is_idle(branch))
        };
        self.available(branch) != 0 && (self.graph.link(branch).host != Some(branch) || usable())
    }

    /// Whether nothing at or beneath a branch is booked or in `taken`. Only this shard is considered.
    pub(super) fn is_idle(&self, branch: VertexId) -> bool {
        self.shard.is_idle(branch, self.when)
            && !self.taken.iter().any(|units| self.graph.ancestors(units.vertex).any(|above| above == branch))
    }

    /// Offers each free leaf of a bitmap as one candidate, or all that is free of a pool as one divisible
    /// candidate. It stops at the first leaf that `best` has no use for.
    fn offer_leaves(&mut self, id: VertexId, part: PartId, best: &mut BestCandidates) {
        let vertex = &self.graph[id];
        let level = self.level(part);
        let free = self.available(id);
        let mut rest = if vertex.sharing == Sharing::Pool { free.min(1) } else { free };
        while rest != 0 {
            let offset = if self.policy.prefers_high() { rest.ilog2() } else { rest.trailing_zeros() };
            rest ^= 1 << offset;
            let score = self.policy.score(self.graph, id, offset);
            if best.excludes(score) {
                return;
            }
            if vertex.sharing == Sharing::Pool {
                let pick = Pick::Units(ResourceUnits { vertex: id, units: free });
                return best.push(Candidate::divisible(score, free, pick));
            }
            let mut candidate = Candidate::new(score, vertex.size);
            if level.exclusive {
                candidate.picks.push(Pick::Units(ResourceUnits { vertex: id, units: 1 << offset }));
                if !self.add_memory(id, offset, &mut candidate) {
                    return;
                }
            }
            self.add_task_slot(id, part, &mut candidate);
            self.add_label(id, offset, level, &mut candidate);
            best.push(candidate);
        }
    }

    /// Offers a branch as one candidate, if it is usable and the level's children can be satisfied beneath
    /// it.
    fn offer_branch(&mut self, id: VertexId, part: PartId, best: &mut BestCandidates) {
        let level = self.level(part);
        if (level.exclusive && !self.is_idle(id)) || !self.is_open(id) {
            return;
        }
        let mut candidate = Candidate::new(self.policy.score(self.graph, id, 0), self.graph[id].size);
        if best.excludes(candidate.score) {
            return;
        }
        if self.copy_template(id, part, &mut candidate) {
            return best.push(candidate);
        }
        if !self.satisfy_all(Some(id), &level.children, &mut candidate) {
            return;
        }
        if level.whole {
            // The whole subtree replaces the children's picks, except for those that were reached by a cross
            // edge and so lie outside it.
            let has_cross_edges = self.graph.link(id).has_cross_edges;
            let outside = |vertex| has_cross_edges && !self.graph.ancestors(vertex).any(|above| above == id);
            candidate.picks.retain(|pick| match pick {
                Pick::Units(units) => outside(units.vertex),
                other => matches!(other, Pick::TaskSlots(_) | Pick::Note(_)),
            });
            if !self.take_everything(id, &mut candidate) {
                return;
            }
        } else if level.exclusive {
            // A trunk vertex has racks beneath it, which must be asked whether they are idle.
            if self.shard.id() == ShardId::TRUNK && !self.take_everything(id, &mut Candidate::default()) {
                return;
            }
            candidate.picks.push(Pick::Units(ResourceUnits { vertex: id, units: 1 }));
        }
        if level.exclusive && !self.add_memory(id, 0, &mut candidate) {
            return;
        }
        self.add_task_slot(id, part, &mut candidate);
        self.add_label(id, 0, level, &mut candidate);
        // Hosts that are built alike may still have GPUs of different types.
        if level.whole && self.graph.link(id).host == Some(id) && !self.shape.has_gpu_type {
            self.save_template(id, part, &candidate);
        }
        best.push(candidate);
    }

    /// Keeps the candidate for a whole host as the template, if it has every unit of every vertex in the host
    /// and no notes or guesses.
    #[inline]
    fn save_template(&mut self, host: VertexId, part: PartId, candidate: &Candidate) {
        let is_complete = |pick: &Pick| match pick {
            Pick::Units(units) => units.units == self.graph[units.vertex].everything(),
            Pick::TaskSlots(_) => true,
            Pick::Note(_) | Pick::Guess { .. } => false,
        };
        if candidate.picks.iter().all(is_complete) {
            let has_every_vertex = self.graph.subtree(host).count() == candidate.resources().count();
            self.template = if has_every_vertex { Some((part, host, candidate.clone())) } else { None };
        }
    }

    /// Takes an idle host whole without searching inside it, if it is built like the last host that was taken
    /// whole. Such hosts have their vertices in the same order, so the template's picks need only a shift of
    /// their vertex ids. Returns false, and leaves `candidate` alone, if the hosts differ.
    fn copy_template(&self, node: VertexId, part: PartId, candidate: &mut Candidate) -> bool {
        let Some((_, model_node, model)) =
            self.template.as_ref().filter(|(model_part, ..)| *model_part == part)
        else {
            return false;
        };
        let graph = self.graph;
        let shift = node.0.wrapping_sub(model_node.0);
        let shifted = |id: VertexId| VertexId(id.0.wrapping_add(shift));
        let is_alike = |ResourceUnits { vertex, units }: ResourceUnits| {
            let old = &graph[vertex];
            let id = shifted(vertex);
            graph.contains(id)
                && (graph[id].kind, graph[id].sharing, graph[id].size, graph[id].everything())
                    == (old.kind, old.sharing, old.size, units)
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
                Pick::Units(units) => units.vertex = shifted(units.vertex),
                Pick::TaskSlots(slots) => slots.node = node,
                Pick::Note(_) | Pick::Guess { .. } => {}
            }
        }
        true
    }

    /// If the level has a label to print, notes in the candidate which resource the level matched.
    fn add_label(&self, vertex: VertexId, offset: u32, level: &Level, candidate: &mut Candidate) {
        if level.labelled {
            candidate.picks.push(Pick::Note(Note::Label { vertex, offset: offset as u8, part: level.part }));
        }
    }

    /// Adds to `into` everything that is up in a subtree, which must be idle within this shard. Returns false
    /// if a rack beneath it turns out to be in use.
    pub(super) fn take_everything(&mut self, id: VertexId, into: &mut Candidate) -> bool {
        let shard = self.graph.shard_of(id);
        if shard != self.shard.id() {
            // One query takes a whole shard, so only the shard's first root sends it.
            if self.graph.region(shard).roots[0] != id {
                return true;
            }
            let Some(rack) = self.query_shard(shard, Goal::Everything).pop() else { return false };
            into.picks.extend(rack.picks);
            return true;
        }
        let units = self.available(id);
        if units == 0 {
            // The vertex is down, so nothing in it is taken. The racks beneath it must still be idle.
            return self
                .graph
                .children(id)
                .iter()
                .all(|&child| self.take_everything(child, &mut Candidate::default()));
        }
        into.picks.push(Pick::Units(ResourceUnits { vertex: id, units }));
        self.graph.children(id).iter().all(|&child| self.take_everything(child, into))
    }

    /// If tasks run on the level's instances, adds one task slot to the candidate. The slot is on the node
    /// that `at` lies in, or else on the first node that the candidate has resources on.
    pub(super) fn add_task_slot(&self, at: VertexId, part: PartId, candidate: &mut Candidate) {
        if self.level(part).is_task_slot {
            let first_node =
                || candidate.resources().filter_map(|units| self.graph.node_of(units.vertex)).min();
            if let Some(node) = self.graph.node_of(at).or_else(first_node) {
                candidate.picks.push(Pick::TaskSlots(TaskSlots {
                    node,
                    part: self.level(part).part,
                    count: 1,
                }));
            }
        }
    }

    /// Under a policy of whole nodes, adds the rest of every node in this shard that a candidate touches.
    pub(super) fn extend_to_whole_nodes(&mut self, candidate: &mut Candidate) {
        if self.policy.whole_nodes {
            let local =
                candidate.resources().filter(|units| self.graph.shard_of(units.vertex) == self.shard.id());
            let mut nodes: Vec<VertexId> =
                local.filter_map(|units| self.graph.node_of(units.vertex)).collect();
            nodes.dedup();
            for node in nodes {
                self.take_everything(node, candidate);
            }
        }
    }

    /// A lower bound on the score of any instance of a level that lies at or beneath a vertex, or in a
    /// sibling that is visited after it.
    pub(super) fn bound(&self, vertex: VertexId, level: &Level) -> Score {
        self.policy.bound(&level.weights, self.graph.link(vertex))
    }
}
