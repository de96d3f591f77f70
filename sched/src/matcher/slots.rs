//! Groups: bundles of resources from beneath one vertex.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::search::Search;
use super::{Best, Candidate, Level, Racks, Target};
use crate::graph::{ResourceType, VertexId};
use crate::request::{Bundle, PartId};

/// Beyond this many sets of leftovers, a mix of or-slots is no longer the best but the first found.
const MAX_MIXES: usize = 1 << 11;
const LOOKAHEAD: usize = 256;
/// The most slots that are made one at a time on one host. Each must keep clear of all before it.
const MAX_TURNS: usize = 1 << 12;

const MOST_REMEMBERED: usize = 1024;

/// The best mixes that have been found for a shape, by the options and what a host had free. Most hosts are alike.
#[derive(Debug, Default)]
pub(crate) struct Mixes(Mutex<KnownMixes>);

type KnownMixes = BTreeMap<(Vec<PartId>, Amounts), Vec<PartId>>;

impl Mixes {
    fn known(&self) -> MutexGuard<'_, KnownMixes> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<R: Racks> Search<'_, R> {
    /// Makes as many instances of a group on its host as are still of use.
    pub(super) fn bundle(&mut self, host: VertexId, part: PartId, best: &mut Best) {
        let level = self.level(part);
        let mark = self.taken.len();
        let mut wanted = best.room_for(self.bound(host, level));
        if level.target == Target::Bundle(Bundle::Either) {
            for option in self.best_mix(host, level) {
                if best.excludes(self.bound(host, level)) {
                    break;
                }
                if let Some(mut slot) = self.deal_slots(host, option, 1).pop() {
                    self.remember(self.taken.len(), &slot);
                    self.seat(host, option, &mut slot);
                    best.push(slot);
                }
            }
            wanted = 0;
        }
        // Members that compete for the same resources must take turns, a slot at a time.
        let at_once = if level.members_overlap { 1 } else { wanted };
        wanted = wanted.min(at_once.saturating_mul(MAX_TURNS as u64));
        while wanted > 0 {
            let slots = self.deal_slots(host, part, at_once);
            let made = slots.len() as u64;
            // A slot that holds nothing yet would be found again for ever.
            let again = level.members_overlap && slots.iter().any(|slot| slot.resources().next().is_some());
            for mut slot in slots {
                self.remember(self.taken.len(), &slot);
                self.seat(host, part, &mut slot);
                best.push(slot);
            }
            wanted = if again { wanted - made } else { 0 };
        }
        self.taken.truncate(mark);
    }

    fn deal_slots(&mut self, host: VertexId, part: PartId, mut most: u64) -> Vec<Candidate> {
        let mut slots: Vec<Candidate> = Vec::new();
        let mark = self.taken.len();
        for &member in &self.level(part).children {
            let Level { count, target, .. } = self.level(member);
            let waste = match *target {
                Target::Type(kind) => self.graph.facts(kind).waste,
                Target::Bundle(_) => 0,
            };
            // The last slot's waste is beyond what is asked for anyway.
            let want = most.saturating_mul(count.max.saturating_add(waste)) - waste;
            let mut supply = self.supply(Some(host), member, if count.is_fixed() { want } else { u64::MAX });
            let each = count.largest_within(supply.amount()).unwrap_or(u64::MAX);
            let mut dealt = 0;
            while (dealt as u64) < most && supply.amount() >= each {
                if dealt == slots.len() {
                    slots.push(Candidate::new(0, 1));
                }
                let sum = supply.deal(self.graph, each, &mut slots[dealt]);
                slots[dealt].score = slots[dealt].score.saturating_add(sum);
                dealt += 1;
            }
            slots.truncate(dealt);
            most = dealt as u64;
            let Some(first) = slots.first() else { break };
            self.remember(mark, first);
        }
        self.taken.truncate(mark);
        slots
    }

    /// The or-slots to make on a host, in order, so that there are as many as can be. Earlier ones win ties.
    fn best_mix(&mut self, host: VertexId, level: &Level) -> Vec<PartId> {
        let mut amounts = Amounts::new();
        let options: Vec<_> = level
            .children
            .iter()
            .map(|&option| (option, self.level(option)))
            .filter(|(_, slot)| slot.is_hosted_by(self.graph, host))
            .collect();
        for &member in options.iter().flat_map(|(_, slot)| &slot.children) {
            let found = self.supply(Some(host), member, u64::MAX).amount();
            amounts
                .entry(stock_of(self.level(member), member))
                .and_modify(|known| *known = found.max(*known))
                .or_insert(found);
        }
        let key = (Vec::from_iter(options.iter().map(|(option, _)| *option)), amounts.clone());
        if let Some(mix) = self.shape.mixes.known().get(&key) {
            return mix.clone();
        }
        let take = |slot: &Level, amounts: &Amounts| {
            slot.children.iter().try_fold(amounts.clone(), |mut left, &member| {
                let amount = left.get_mut(&stock_of(self.level(member), member))?;
                *amount -= self.level(member).count.largest_within(*amount)?;
                Some(left)
            })
        };
        let next = |amounts: &Amounts| {
            options.iter().filter_map(|&(option, slot)| Some((option, take(slot, amounts)?))).collect()
        };
        let mut known = BTreeMap::new();
        let mut mix = Vec::new();
        while mix.len() < MAX_TURNS
            && let (_, Some((option, left))) = most_slots(&amounts, &next, &mut known, LOOKAHEAD)
        {
            mix.push(option);
            amounts = left;
        }
        let mut remembered = self.shape.mixes.known();
        if remembered.len() == MOST_REMEMBERED {
            remembered.clear();
        }
        remembered.insert(key, mix.clone());
        mix
    }
}

/// What is on offer of each kind, or of each nested slot.
type Amounts = BTreeMap<Result<ResourceType, PartId>, u64>;
/// A way to make one more slot, and what it leaves.
type Choice = (PartId, Amounts);

fn stock_of(level: &Level, part: PartId) -> Result<ResourceType, PartId> {
    match level.target {
        Target::Type(kind) => Ok(kind),
        Target::Bundle(_) => Err(part),
    }
}

fn most_slots(
    amounts: &Amounts,
    next: &impl Fn(&Amounts) -> Vec<Choice>,
    known: &mut BTreeMap<Amounts, usize>,
    depth: usize,
) -> (usize, Option<Choice>) {
    let mut best = (0, None);
    for (option, left) in next(amounts).into_iter().take_while(|_| depth > 0) {
        let more = match known.get(&left) {
            Some(&more) => more,
            None if known.len() > MAX_MIXES => 0,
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
