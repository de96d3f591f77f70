//! Candidates for one level of a shape, and the list that keeps the best of them.
//!
//! A search pushes each candidate that it finds into a [`BestCandidates`] list, which stays sorted by score and drops
//! what it cannot need. Suppose that the list wants 2 nodes and has the scores `[3, 7]`. A candidate that
//! scores 5 makes it `[3, 5]`. From then on, the search can skip any subtree that cannot score below 5.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Note, Score};
use crate::graph::{Graph, ResourceUnits, ShardId};
use crate::request::TaskSlots;

/// A list makes room for up to this many candidates at once, which is the most nodes that a shard usually has.
const MAX_RESERVED: u64 = 32;

/// One item of a candidate: resources to take, or a fact to record about the match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Pick {
    /// Resources that the job would be granted.
    Units(ResourceUnits),
    /// A place on a node where the job's tasks would run.
    TaskSlots(TaskSlots),
    Note(Note),
    /// A placeholder for `amount` of the answer to a query that a remote shard has not answered yet.
    Guess {
        query_index: u32,
        amount: u64,
    },
}

/// One instance of a level, with everything that choosing it would take.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Candidate {
    pub(crate) score: Score,
    /// How much the candidate adds to its level's count: the size of a resource, or 1 for a bundle.
    pub(crate) amount: u64,
    /// Whether less than `amount` can be taken, as from a pool. If so, the first pick records the amount.
    pub(crate) divisible: bool,
    pub(crate) picks: SmallVec<[Pick; 3]>,
}

impl Candidate {
    pub(crate) fn new(score: Score, amount: u64) -> Self {
        Self { score, amount, ..Self::default() }
    }

    pub(crate) fn divisible(score: Score, amount: u64, pick: Pick) -> Self {
        Self { score, amount, divisible: true, picks: smallvec::smallvec![pick] }
    }

    /// Changes the amount of a divisible candidate, and of its first pick.
    fn resize(&mut self, to: u64) {
        self.amount = to;
        if let Some(Pick::Units(ResourceUnits { units: amount, .. }) | Pick::Guess { amount, .. }) =
            self.picks.first_mut()
        {
            *amount = to;
        }
    }

    /// Appends another candidate's picks. Each leaf of a bitmap arrives as a separate candidate, so
    /// consecutive picks on the same vertex are merged to keep the list short.
    fn add(&mut self, graph: &Graph, picks: &[Pick]) {
        // A core that comes with default memory has two picks. Merge both into the last two.
        if let ([.., Pick::Units(cores), Pick::Units(memory)], [Pick::Units(core), Pick::Units(more)]) =
            (&mut self.picks[..], picks)
            && (cores.vertex, memory.vertex) == (core.vertex, more.vertex)
        {
            cores.units = graph[core.vertex].with(cores.units, core.units);
            memory.units = graph[more.vertex].with(memory.units, more.units);
            return;
        }
        match (self.picks.last_mut(), picks) {
            (Some(Pick::Units(last)), [Pick::Units(units), rest @ ..]) if last.vertex == units.vertex => {
                last.units = graph[units.vertex].with(last.units, units.units);
                for &pick in rest.iter() {
                    self.picks.push(pick);
                }
            }
            (_, &[only]) => self.picks.push(only),
            _ => self.picks.extend_from_slice(picks),
        }
    }

    /// Whether a candidate that came over the network is plausible for a shard: it names only that shard's
    /// vertices, has no guesses, and its amount does not exceed the shard's totals.
    pub(crate) fn is_from(&self, graph: &Graph, shard: ShardId) -> bool {
        let inside = |vertex| graph.contains(vertex) && graph.shard_of(vertex) == shard;
        self.amount <= graph.region(shard).totals.iter().sum()
            && self.picks.iter().all(|pick| match pick {
                Pick::Units(ResourceUnits { vertex, .. })
                | Pick::TaskSlots(TaskSlots { node: vertex, .. }) => inside(*vertex),
                Pick::Note(note) => matches!(note, Note::Label { vertex, .. } if inside(*vertex)),
                Pick::Guess { .. } => false,
            })
    }

    /// The resources among the picks.
    pub(crate) fn resources(&self) -> impl Iterator<Item = ResourceUnits> {
        self.picks.iter().filter_map(|pick| match pick {
            Pick::Units(units) => Some(*units),
            _ => None,
        })
    }
}

/// The best candidates found so far for one level. It keeps no more than it takes to reach `want`.
#[derive(Debug)]
pub(crate) struct BestCandidates {
    /// The amount that the search is looking for.
    want: u64,
    /// The sum of the amounts of the candidates that have not been taken.
    amount: u64,
    /// The candidates, sorted with the best (lowest) score first.
    candidates: Vec<Candidate>,
    /// How many candidates at the front of the list have been taken.
    taken: usize,
}

impl BestCandidates {
    pub(crate) fn new(want: u64) -> Self {
        Self { want, amount: 0, candidates: Vec::new(), taken: 0 }
    }

    pub(crate) fn want(&self) -> u64 {
        self.want
    }

    /// The amount that has been found and not yet taken.
    pub(crate) fn amount(&self) -> u64 {
        self.amount
    }

    /// How much could still enter the list from candidates that score `bound` or worse. They could fill what
    /// is missing, and replace the candidates that score worse than `bound`.
    pub(crate) fn room_for(&self, bound: Score) -> u64 {
        let worse = self.candidates.iter().rev().take_while(|candidate| candidate.score > bound);
        let replaceable: u64 = worse.map(|candidate| candidate.amount).sum();
        self.want.saturating_sub(self.amount - replaceable)
    }

    pub(crate) fn is_full(&self) -> bool {
        self.amount >= self.want
    }

    /// Merges in the candidates of another list. They must be sorted and trimmed for the same `want`, as a
    /// rack's answer is.
    pub(crate) fn extend(&mut self, candidates: Vec<Candidate>) {
        if self.candidates.is_empty() {
            self.amount = candidates.iter().map(|candidate| candidate.amount).sum();
            self.candidates = candidates;
        } else {
            for candidate in candidates {
                self.push(candidate);
            }
        }
    }

    /// Whether the list is full, and no candidate that scores `bound` or worse could enter it.
    pub(crate) fn excludes(&self, bound: Score) -> bool {
        self.is_full() && self.candidates.last().is_none_or(|worst| worst.score <= bound)
    }

    /// Inserts a candidate by its score, then drops the worst candidates while the others still reach `want`.
    /// Among equal scores, the candidate that was pushed first wins.
    pub(crate) fn push(&mut self, candidate: Candidate) {
        if self.candidates.is_empty() {
            self.candidates.reserve((self.want / candidate.amount.max(1)).min(MAX_RESERVED) as usize + 1);
        }
        self.amount += candidate.amount;
        match self.candidates.last() {
            Some(last) if last.score > candidate.score => {
                let position = self.candidates.partition_point(|kept| kept.score <= candidate.score);
                self.candidates.insert(position, candidate);
            }
            _ => self.candidates.push(candidate),
        }
        while let Some(spare) = self.candidates.pop_if(|last| self.amount - last.amount >= self.want) {
            self.amount -= spare.amount;
        }
    }

    /// Takes the best remaining candidates until they make up `amount`, and appends their picks to `into`.
    /// Returns the sum of their scores. What is left of a divisible candidate stays for the next call.
    pub(crate) fn take_into(&mut self, graph: &Graph, mut amount: u64, into: &mut Candidate) -> Score {
        let mut sum: Score = 0;
        while amount > 0
            && let Some(candidate) = self.candidates.get_mut(self.taken)
        {
            let spare = if candidate.divisible { candidate.amount.saturating_sub(amount) } else { 0 };
            if spare > 0 {
                candidate.resize(amount);
            }
            into.add(graph, &candidate.picks);
            sum = sum.saturating_add(candidate.score);
            amount = amount.saturating_sub(candidate.amount);
            self.amount -= candidate.amount;
            if spare == 0 {
                self.taken += 1;
            } else {
                candidate.resize(spare);
            }
        }
        sum
    }

    pub(crate) fn into_candidates(self) -> Vec<Candidate> {
        self.candidates
    }
}
