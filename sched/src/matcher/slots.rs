//! Makes bundles, such as slots, out of the resources beneath one vertex.
//!
//! Slots are normally made all at once. For `slot[3] -> {core[2], gpu[1]}`, the search finds the best 6 cores
//! and splits them among 3 slots, then does the same with 3 GPUs. If there are only 2 GPUs, 2 slots remain.
//! If two child levels could want the same resources, the slots are made one at a time instead.
//!
//! *Or-slots* are sibling slots of which each instance may be any one. The search first works out, on amounts
//! alone, the mix that gives the most slots. With 7 free cores and or-slots of 3 or 2 cores, that is 3 + 2 +
//! 2, where taking the first or-slot every time would give only 3 + 3.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::search::Search;
use super::{BestCandidates, Candidate, Level, Racks, Target};
use crate::graph::{ResourceType, VertexId};
use crate::request::{Bundle, PartId};

/// The limit on the remainders that the search for a mix of or-slots records. Beyond it the search stops
/// looking ahead, so the mix may not be the largest.
const MAX_REMAINDERS: usize = 1 << 11;
/// How many slots ahead the search for a mix of or-slots looks. It bounds the recursion.
const LOOKAHEAD: usize = 256;
/// The most slots that are made one at a time beneath one vertex. Each must avoid the picks of all the slots
/// before it, so the work grows faster than their number.
const MAX_SINGLE_SLOTS: usize = 1 << 12;
/// How many mixes a shape caches. A full cache is emptied.
const MAX_CACHED_MIXES: usize = 1024;

/// A shape's cache of the best mixes of or-slots. Most nodes have the same free amounts, so most mixes need
/// no search.
#[derive(Debug, Default)]
pub(crate) struct Mixes(Mutex<KnownMixes>);

/// The or-slots to make, in order, by the or-slots that were possible and the amounts that were free.
type KnownMixes = BTreeMap<(Vec<PartId>, Supply), Vec<PartId>>;

impl Mixes {
    fn known(&self) -> MutexGuard<'_, KnownMixes> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<R: Racks> Search<'_, R> {
    /// Adds to `best` the instances of a bundle that can be made beneath a vertex, but no more than `best`
    /// could still use.
    pub(super) fn offer_bundles(&mut self, parent: VertexId, part: PartId, best: &mut BestCandidates) {
        let level = self.level(part);
        if level.target == Target::Bundle(Bundle::XorSlot) {
            return self.offer_or_slots(parent, level, best);
        }
        let taken_len = self.taken.len();
        let mut wanted = best.room_for(self.bound(parent, level));
        // If child levels compete for the same resources, the slots are made one at a time.
        let at_once = if level.children_overlap { 1 } else { wanted };
        wanted = wanted.min(at_once.saturating_mul(MAX_SINGLE_SLOTS as u64));
        while wanted > 0 {
            let slots = self.make_slots(parent, part, at_once);
            let made = slots.len() as u64;
            // A slot that takes no resources would be found again for ever, so it ends the loop.
            let again = level.children_overlap && slots.iter().any(|slot| slot.resources().next().is_some());
            for mut slot in slots {
                self.record_taken(self.taken.len(), &slot);
                self.add_task_slot(parent, part, &mut slot);
                best.push(slot);
            }
            wanted = if again { wanted - made } else { 0 };
        }
        self.taken.truncate(taken_len);
    }

    /// Adds to `best` the slots of the best mix of a level's or-slots beneath a vertex, one at a time.
    fn offer_or_slots(&mut self, parent: VertexId, level: &Level, best: &mut BestCandidates) {
        let taken_len = self.taken.len();
        for option in self.best_mix(parent, level) {
            if best.excludes(self.bound(parent, level)) {
                break;
            }
            if let Some(mut slot) = self.make_slots(parent, option, 1).pop() {
                self.record_taken(self.taken.len(), &slot);
                self.add_task_slot(parent, option, &mut slot);
                best.push(slot);
            }
        }
        self.taken.truncate(taken_len);
    }

    /// Makes up to `max_slots` instances of a bundle beneath a vertex. It searches once for each child level,
    /// and splits the candidates among the slots. The scarcest child level decides how many slots there are.
    fn make_slots(&mut self, parent: VertexId, part: PartId, mut max_slots: u64) -> Vec<Candidate> {
        let mut slots: Vec<Candidate> = Vec::new();
        let taken_len = self.taken.len();
        for &child in &self.level(part).children {
            let Level { count, target, .. } = self.level(child);
            let waste = match *target {
                Target::Type(kind) => self.graph.facts(kind).waste,
                Target::Bundle(_) => 0,
            };
            // Each slot may lose `waste` to rounding up to whole resources. The last slot needs no allowance
            // for that, since the list of candidates rounds its own total up.
            let want = max_slots.saturating_mul(count.max.saturating_add(waste)) - waste;
            let mut supply =
                self.find_candidates(Some(parent), child, if count.is_fixed() { want } else { u64::MAX });
            let each = count.largest_within(supply.amount()).unwrap_or(u64::MAX);
            let mut filled = 0;
            while (filled as u64) < max_slots && supply.amount() >= each {
                if filled == slots.len() {
                    slots.push(Candidate::new(0, 1));
                }
                let sum = supply.take_into(self.graph, each, &mut slots[filled]);
                slots[filled].score = slots[filled].score.saturating_add(sum);
                filled += 1;
            }
            slots.truncate(filled);
            max_slots = filled as u64;
            let Some(first) = slots.first() else { break };
            self.record_taken(taken_len, first);
        }
        self.taken.truncate(taken_len);
        slots
    }

    /// The or-slots to make beneath a vertex, in order, so that there are as many slots as possible. Among
    /// equally good mixes, the or-slots that come earlier in the request win.
    fn best_mix(&mut self, parent: VertexId, level: &Level) -> Vec<PartId> {
        let mut amounts = Supply::new();
        let options: Vec<_> = level
            .children
            .iter()
            .map(|&option| (option, self.level(option)))
            .filter(|(_, slot)| slot.can_form_under(self.graph, parent))
            .collect();
        for &child in options.iter().flat_map(|(_, slot)| &slot.children) {
            let found = self.find_candidates(Some(parent), child, u64::MAX).amount();
            let amount = amounts.entry(SupplyKey::of(self.level(child), child)).or_default();
            *amount = found.max(*amount);
        }
        let key = (Vec::from_iter(options.iter().map(|(option, _)| *option)), amounts.clone());
        if let Some(mix) = self.shape.mixes.known().get(&key) {
            return mix.clone();
        }
        // What is left after making one slot; `None` if the amounts are too small for it.
        let after_slot = |slot: &Level, amounts: &Supply| {
            let mut left = amounts.clone();
            for &child in &slot.children {
                let amount = left.get_mut(&SupplyKey::of(self.level(child), child))?;
                *amount -= self.level(child).count.largest_within(*amount)?;
            }
            Some(left)
        };
        let next = |amounts: &Supply| {
            options.iter().filter_map(|&(option, slot)| Some((option, after_slot(slot, amounts)?))).collect()
        };
        let mut known = BTreeMap::new();
        let mut mix = Vec::new();
        while mix.len() < MAX_SINGLE_SLOTS
            && let (_, Some((option, left))) = most_slots(&amounts, &next, &mut known, LOOKAHEAD)
        {
            mix.push(option);
            amounts = left;
        }
        let mut cache = self.shape.mixes.known();
        if cache.len() == MAX_CACHED_MIXES {
            cache.clear();
        }
        cache.insert(key, mix.clone());
        mix
    }
}

/// The free amounts beneath a vertex that or-slots compete for.
type Supply = BTreeMap<SupplyKey, u64>;
/// An or-slot that can be made next, with the amounts that it leaves.
type Choice = (PartId, Supply);

/// What a child level of an or-slot draws on. Levels of one resource type draw on the same supply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum SupplyKey {
    Type(ResourceType),
    NestedBundle(PartId),
}

impl SupplyKey {
    fn of(level: &Level, part: PartId) -> Self {
        match level.target {
            Target::Type(kind) => Self::Type(kind),
            Target::Bundle(_) => Self::NestedBundle(part),
        }
    }
}

/// The most slots that can be made from some amounts, looking at most `depth` slots ahead, and the first
/// choice on the way there. `next` lists the possible choices, and `known` memoizes the count for each
/// remainder.
fn most_slots(
    amounts: &Supply,
    next: &impl Fn(&Supply) -> Vec<Choice>,
    known: &mut BTreeMap<Supply, usize>,
    depth: usize,
) -> (usize, Option<Choice>) {
    let mut best = (0, None);
    if depth == 0 {
        return best;
    }
    for (option, left) in next(amounts) {
        let more = match known.get(&left) {
            Some(&more) => more,
            None if known.len() > MAX_REMAINDERS => 0,
            None => {
                let (more, _) = most_slots(&left, next, known, depth - 1);
                known.insert(left.clone(), more);
                more
            }
        };
        if more >= best.0 {
            best = (more + 1, Some((option, left)));
        }
    }
    best
}
