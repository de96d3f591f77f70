//! Candidates for one part of a request, and how the best are kept and dealt out.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Note, Score};
use crate::graph::{Graph, ResourceUnits, ShardId};
use crate::request::TaskSlots;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Pick {
    Hold(ResourceUnits),
    Seat(TaskSlots),
    Note(Note),
    /// Stands for part of an answer that a shard has yet to give.
    Guess {
        ticket: u32,
        amount: u64,
    },
}

/// One instance of a part, with all that it would take.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Candidate {
    pub(crate) score: Score,
    /// What it adds to the part's count.
    pub(crate) amount: u64,
    /// Whether less can be taken. If so, its one pick counts the amount.
    pub(crate) divisible: bool,
    pub(crate) picks: SmallVec<[Pick; 2]>,
}

impl Candidate {
    pub(crate) fn new(score: Score, amount: u64) -> Self {
        Self { score, amount, ..Self::default() }
    }

    pub(crate) fn divisible(score: Score, amount: u64, pick: Pick) -> Self {
        Self { score, amount, divisible: true, picks: smallvec::smallvec![pick] }
    }

    fn resize(&mut self, to: u64) {
        self.amount = to;
        if let Some(Pick::Hold(ResourceUnits { units: amount, .. }) | Pick::Guess { amount, .. }) =
            self.picks.first_mut()
        {
            *amount = to;
        }
    }

    /// Neighbouring members of a run come in one offer each, and are joined into one hold.
    fn add(&mut self, graph: &Graph, picks: &[Pick]) {
        // A core may come with memory.
        if let ([.., Pick::Hold(cores), Pick::Hold(memory)], [Pick::Hold(core), Pick::Hold(more)]) =
            (&mut self.picks[..], picks)
            && (cores.vertex, memory.vertex) == (core.vertex, more.vertex)
        {
            cores.units = graph[core.vertex].with(cores.units, core.units);
            memory.units = graph[more.vertex].with(memory.units, more.units);
            return;
        }
        match (self.picks.last_mut(), picks) {
            (Some(Pick::Hold(last)), [Pick::Hold(units), rest @ ..]) if last.vertex == units.vertex => {
                last.units = graph[units.vertex].with(last.units, units.units);
                for &pick in rest.iter() {
                    self.picks.push(pick);
                }
            }
            (_, &[only]) => self.picks.push(only),
            _ => self.picks.extend_from_slice(picks),
        }
    }

    /// Whether an offer that came over the network is one that this shard could have made.
    pub(crate) fn is_from(&self, graph: &Graph, shard: ShardId) -> bool {
        let inside = |vertex| graph.contains(vertex) && graph.shard_of(vertex) == shard;
        self.amount <= graph.region(shard).totals.iter().sum()
            && self.picks.iter().all(|pick| match pick {
                Pick::Hold(ResourceUnits { vertex, .. }) | Pick::Seat(TaskSlots { node: vertex, .. }) => {
                    inside(*vertex)
                }
                Pick::Note(note) => matches!(note, Note::Label { vertex, .. } if inside(*vertex)),
                Pick::Guess { .. } => false,
            })
    }

    pub(crate) fn resources(&self) -> impl Iterator<Item = ResourceUnits> {
        self.picks.iter().filter_map(|pick| match pick {
            Pick::Hold(units) => Some(*units),
            _ => None,
        })
    }
}

/// The best offers seen so far, best first, and no more than it takes to reach `want`.
#[derive(Debug)]
pub(crate) struct Best {
    want: u64,
    amount: u64,
    offers: Vec<Candidate>,
    dealt: usize,
}

impl Best {
    pub(crate) fn new(want: u64) -> Self {
        Self { want, amount: 0, offers: Vec::new(), dealt: 0 }
    }

    pub(crate) fn want(&self) -> u64 {
        self.want
    }

    /// The amount on offer that is not dealt yet.
    pub(crate) fn amount(&self) -> u64 {
        self.amount
    }

    /// How much of something that scores `bound` or worse could still be of use.
    pub(crate) fn room_for(&self, bound: Score) -> u64 {
        let worse = self.offers.iter().rev().take_while(|candidate| candidate.score > bound);
        self.want.saturating_sub(self.amount - worse.map(|candidate| candidate.amount).sum::<u64>())
    }

    pub(crate) fn is_full(&self) -> bool {
        self.amount >= self.want
    }

    /// Takes in another list of the best, made for the same amount.
    pub(crate) fn extend(&mut self, candidates: Vec<Candidate>) {
        if self.offers.is_empty() {
            (self.amount, self.offers) =
                (candidates.iter().map(|candidate| candidate.amount).sum(), candidates);
        } else {
            for candidate in candidates {
                self.push(candidate);
            }
        }
    }

    /// Whether something that scores `bound` or worse is of no use any more.
    pub(crate) fn excludes(&self, bound: Score) -> bool {
        self.is_full() && self.offers.last().is_none_or(|worst| worst.score <= bound)
    }

    /// Among equal scores, the earlier offer wins.
    pub(crate) fn push(&mut self, candidate: Candidate) {
        self.amount += candidate.amount;
        match self.offers.last() {
            Some(last) if last.score > candidate.score => {
                self.offers
                    .insert(self.offers.partition_point(|kept| kept.score <= candidate.score), candidate);
            }
            _ => self.offers.push(candidate),
        }
        while let Some(spare) = self.offers.pop_if(|last| self.amount - last.amount >= self.want) {
            self.amount -= spare.amount;
        }
    }

    /// Moves the best offers that make up `amount` into `into`, and returns the sum of their scores.
    pub(crate) fn deal(&mut self, graph: &Graph, mut amount: u64, into: &mut Candidate) -> Score {
        let mut sum: Score = 0;
        while let Some(candidate) = self.offers.get_mut(self.dealt).filter(|_| amount > 0) {
            let spare = if candidate.divisible { candidate.amount.saturating_sub(amount) } else { 0 };
            if spare > 0 {
                candidate.resize(amount);
            }
            into.add(graph, &candidate.picks);
            sum = sum.saturating_add(candidate.score);
            amount = amount.saturating_sub(candidate.amount);
            self.amount -= candidate.amount;
            match spare {
                0 => self.dealt += 1,
                _ => candidate.resize(spare),
            }
        }
        sum
    }

    pub(crate) fn into_offers(self) -> Vec<Candidate> {
        self.offers
    }
}
