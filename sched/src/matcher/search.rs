//! The walk itself: one shard's vertices against one shape.

use std::sync::Arc;

use super::{Best, Goal, Offer, Pick, Policy, Question, Racks, Score, Seat};
use crate::graph::{Form, Graph, Hold, ShardId, VertexId};
use crate::request::{Group, Level, PartId, Shape, Target};
use crate::shard::Shard;
use crate::time::When;

pub(super) struct Search<'a, R> {
    pub(super) graph: &'a Graph,
    pub(super) shard: &'a Shard,
    pub(super) racks: &'a mut R,
    pub(super) shape: &'a Arc<Shape>,
    pub(super) policy: Policy,
    pub(super) when: When,
    /// Tidy holds that the racks must keep clear of.
    pub(super) avoid: &'a [Hold],
    /// What this shard must keep clear of, followed by the match's own picks if its parts overlap.
    pub(super) taken: Vec<Hold>,
}

impl<'a, R: Racks> Search<'a, R> {
    fn level(&self, part: PartId) -> &'a Level {
        self.shape.level(part)
    }

    /// Satisfies each of `parts` beneath a vertex, or anywhere if there is none.
    pub(super) fn fill(&mut self, under: Option<VertexId>, parts: &[PartId], into: &mut Offer) -> bool {
        let mark = self.taken.len();
        let filled = parts.iter().all(|&part| {
            let count = &self.level(part).count;
            let mut best = self.supply(under, part, count.max);
            let Some(amount) = count.largest_within(best.amount()) else { return false };
            best.deal(self.graph, amount, into, |_| {});
            self.remember(mark, into);
            true
        });
        self.taken.truncate(mark);
        filled
    }

    fn remember(&mut self, mark: usize, picked: &Offer) {
        if self.shape.overlapping {
            self.taken.truncate(mark);
            self.taken.extend(picked.holds());
        }
    }

    pub(super) fn supply(&mut self, under: Option<VertexId>, part: PartId, want: u64) -> Best {
        let mut best = Best::new(want);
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
            if !level.deep || level.target != Target::Group(Group::Slot) {
                return;
            }
        }
        self.gather(self.graph.children(vertex), part, best);
    }

    /// Collects instances of a part at or beneath some siblings.
    pub(super) fn gather(&mut self, siblings: &[VertexId], part: PartId, best: &mut Best) {
        let level = self.level(part);
        for &vertex in siblings {
            if best.amount() >= best.want() && best.room_for(self.bound(vertex, level)) == 0 {
                // Siblings are sorted by their lowest node, so no later one can do better.
                if self.policy == Policy::First
                    || (level.in_hosts && best.room_for(self.host_bound(vertex)) == 0)
                {
                    return;
                }
                continue;
            }
            match self.graph.shard_of(vertex) {
                shard if shard == self.shard.id() => self.visit(vertex, part, best),
                shard if self.graph.region(shard).roots[0] == vertex => self.ask(shard, part, best),
                _ => {}
            }
        }
    }

    fn ask(&mut self, shard: ShardId, part: PartId, best: &mut Best) {
        if self.racks.may_offer(shard, self.shape, part, self.when)
            && self.shape.allows_shard(part, shard)
            && self.level(part).may_fit(&self.graph.region(shard).totals)
        {
            // Asking for the full amount keeps the question independent of other racks' answers.
            let offers = self.offers(shard, Goal::Instances { part, want: best.want() });
            offers.into_iter().for_each(|offer| best.push(offer));
        }
    }

    fn offers(&mut self, shard: ShardId, goal: Goal) -> Vec<Offer> {
        let own = self.taken.iter().filter(|hold| self.graph.shard_of(hold.vertex) == shard);
        let avoid = self.graph.in_shard(self.avoid, shard).iter().chain(own).copied().collect();
        self.racks.offers(shard, self.shape, Question { goal, policy: self.policy, when: self.when, avoid })
    }

    fn visit(&mut self, id: VertexId, part: PartId, best: &mut Best) {
        let (vertex, level) = (&self.graph[id], self.level(part));
        match level.target {
            Target::Kind(kind) if kind == vertex.kind => match vertex.form {
                Form::Branch => self.offer_branch(id, part, best),
                _ if level.children.is_empty() => self.offer_leaves(id, part, best),
                _ => {}
            },
            _ if vertex.form != Form::Branch => {}
            Target::Kind(_) if !level.deep => {}
            // Its parent has bundled it into slots already.
            Target::Group(_)
                if level.host_kinds & vertex.kind.bit() != 0
                    && vertex.parent.is_some_and(|parent| level.is_hosted_by(self.graph, parent)) => {}
            _ if !self.may_hold(id, level) || !self.is_open(id) => {}
            _ if level.deep => self.beneath(id, part, best),
            // As in Fluxion, a slot may lie one level below the resource that it was written under.
            _ if level.is_hosted_by(self.graph, id) => self.bundle(id, part, best),
            _ => {}
        }
    }

    /// Whether the counts beneath a branch leave room for one instance.
    fn may_hold(&self, branch: VertexId, level: &Level) -> bool {
        let own = self.graph[branch].kind;
        let free = match self.when {
            // The trunk's counts leave out the racks.
            When::Now { .. } if self.shard.id() != ShardId::TRUNK => self.shard.free_beneath(branch),
            _ => self.graph.totals(branch),
        };
        level.needs.iter().all(|&(kind, need)| kind == own || free[kind.index()] >= need)
    }

    fn available(&self, id: VertexId) -> u64 {
        let taken = self.taken.iter().filter(|hold| hold.vertex == id);
        taken.fold(self.shard.available(id, self.when), |left, hold| self.graph[id].without(left, hold.share))
    }

    fn is_open(&self, branch: VertexId) -> bool {
        (self.graph.link(branch).host != Some(branch) || self.shape.allows(branch))
            && self.available(branch) != 0
    }

    /// Whether nobody else uses anything in a subtree, as far as it lies in this shard.
    pub(super) fn is_idle(&self, branch: VertexId) -> bool {
        self.shard.is_idle(branch, self.when)
            && !self.taken.iter().any(|hold| self.graph.lineage(hold.vertex).any(|above| above == branch))
    }

    fn offer_leaves(&mut self, id: VertexId, part: PartId, best: &mut Best) {
        let (vertex, level, free) = (&self.graph[id], self.level(part), self.available(id));
        for member in vertex.members(free) {
            let score = self.score(id, member);
            if best.room_for(score) == 0 {
                return;
            }
            if vertex.form == Form::Pool {
                return best.push(Offer::divisible(
                    score,
                    free,
                    Pick::Hold(Hold { vertex: id, share: free }),
                ));
            }
            let mut offer = Offer::new(score, vertex.size);
            offer
                .picks
                .extend(level.exclusive.then_some(Pick::Hold(Hold { vertex: id, share: 1 << member })));
            self.seat(id, part, &mut offer);
            best.push(offer);
        }
    }

    fn offer_branch(&mut self, id: VertexId, part: PartId, best: &mut Best) {
        let level = self.level(part);
        if !self.is_open(id) || (level.exclusive && !self.is_idle(id)) || !self.may_hold(id, level) {
            return;
        }
        let mut offer = Offer::new(self.score(id, 0), self.graph[id].size);
        if !self.fill(Some(id), &level.children, &mut offer) {
            return;
        }
        if level.whole {
            offer.picks.retain(|pick| matches!(pick, Pick::Seat(_)));
            if !self.take_everything(id, &mut offer) {
                return;
            }
        } else if level.exclusive {
            // Only a trunk vertex has racks beneath it whose idleness is still unknown.
            if self.shard.id() == ShardId::TRUNK && !self.take_everything(id, &mut Offer::default()) {
                return;
            }
            offer.picks.push(Pick::Hold(Hold { vertex: id, share: 1 }));
        }
        self.seat(id, part, &mut offer);
        best.push(offer);
    }

    /// Takes all that is up in an idle subtree. Fails if a rack beneath it turns out to be busy.
    pub(super) fn take_everything(&mut self, id: VertexId, into: &mut Offer) -> bool {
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
                .all(|&child| self.take_everything(child, &mut Offer::default()));
        }
        into.picks.push(Pick::Hold(Hold { vertex: id, share }));
        self.graph.children(id).iter().all(|&child| self.take_everything(child, into))
    }

    /// Makes as many instances of a group on its host as are still of use.
    fn bundle(&mut self, host: VertexId, part: PartId, best: &mut Best) {
        let mut wanted = best.room_for(self.bound(host, self.level(part)));
        let mark = self.taken.len();
        // Members that compete for the same resources must take turns, a slot at a time.
        let at_once = if self.shape.overlapping { 1 } else { wanted };
        while wanted > 0 {
            let slots = self.deal_slots(host, part, at_once);
            let made = slots.len() as u64;
            // A slot that holds nothing yet would be found again for ever.
            let holds_something = slots.iter().any(|slot| slot.holds().next().is_some());
            for mut slot in slots {
                self.remember(self.taken.len(), &slot);
                self.seat(host, part, &mut slot);
                best.push(slot);
            }
            wanted = if made < at_once || !holds_something { 0 } else { wanted - made };
        }
        self.taken.truncate(mark);
    }

    fn deal_slots(&mut self, host: VertexId, part: PartId, mut most: u64) -> Vec<Offer> {
        // With each slot, how many of its members are in nodes.
        let mut slots: Vec<(Offer, u64)> = Vec::new();
        let mark = self.taken.len();
        for &member in &self.level(part).children {
            let Level { ref count, target, .. } = *self.level(member);
            let waste = match target {
                Target::Kind(kind) => self.graph.facts(kind).waste,
                Target::Group(_) => 0,
            };
            // The last slot's waste is beyond what is asked for anyway.
            let want = most.saturating_mul(count.max.saturating_add(waste)) - waste;
            let mut supply = self.supply(Some(host), member, if count.is_fixed() { want } else { u64::MAX });
            let each = count.largest_within(supply.amount()).unwrap_or(u64::MAX);
            let mut dealt = 0;
            while (dealt as u64) < most && supply.amount() >= each {
                if dealt == slots.len() {
                    slots.push((Offer::new(Score::default(), 1), 0));
                }
                let (slot, in_hosts) = &mut slots[dealt];
                let mut sum = slot.score;
                supply.deal(self.graph, each, slot, |score| {
                    sum = Score {
                        host: sum.host.saturating_add(score.host),
                        ids: sum.ids.saturating_add(score.ids),
                    };
                    *in_hosts += u64::from(score.host > 0);
                });
                slot.score = sum;
                dealt += 1;
            }
            slots.truncate(dealt);
            most = dealt as u64;
            let Some((first, _)) = slots.first() else { break };
            self.remember(mark, first);
        }
        self.taken.truncate(mark);
        let finish = |(mut slot, in_hosts): (Offer, u64)| {
            slot.score.host /= in_hosts.max(1);
            slot
        };
        slots.into_iter().map(finish).collect()
    }

    /// Notes that tasks run on an instance: on the node it lies in, or else on the first that it holds.
    fn seat(&self, at: VertexId, part: PartId, offer: &mut Offer) {
        if self.level(part).seat {
            let held = || offer.holds().filter_map(|hold| self.graph.node_of(hold.vertex)).min();
            let node = self.graph.node_of(at).or_else(held);
            offer.picks.extend(node.map(|node| Pick::Seat(Seat { node, part, count: 1 })));
        }
    }

    fn score(&self, vertex: VertexId, member: u32) -> Score {
        let link = self.graph.link(vertex);
        self.policy
            .score(link.host.map(|_| link.lowest_host), self.graph[vertex].id.saturating_add(member.into()))
    }

    fn host_bound(&self, vertex: VertexId) -> Score {
        self.policy.score(Some(self.graph.link(vertex).lowest_host), 0)
    }

    /// A score that no instance at or beneath a vertex, or in the shard that it opens, can beat.
    fn bound(&self, vertex: VertexId, level: &Level) -> Score {
        if level.target == Target::Kind(self.graph[vertex].kind) && !self.opens_run(vertex) {
            self.score(vertex, 0)
        } else if level.in_hosts {
            self.host_bound(vertex)
        } else {
            Score::default()
        }
    }

    fn opens_run(&self, vertex: VertexId) -> bool {
        let shard = self.graph.shard_of(vertex);
        shard != self.shard.id() && self.graph.region(shard).roots.len() > 1
    }
}
