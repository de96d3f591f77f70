//! Racks behind the network, made to look local for jobs that would start now.
//!
//! A question that has no answer yet is noted and answered with a guess from the rack's summary, so
//! one exchange carries the questions of many jobs. The pass then runs again on the real answers.
//! Only decisions that met no guess count, so a bad guess costs time and never changes a result.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::graph::{Form, Graph, Hold, ShardId};
use crate::matcher::{Goal, Machine, Offer, Pick, Placement, Question, Racks, Row, Shape};
use crate::rack::{Answer, Answers, Script, Step};
use crate::request::PartId;
use crate::time::{Term, When};

#[derive(Debug)]
pub(super) struct Remote {
    graph: Arc<Graph>,
    summaries: Vec<Row>,
    gains: Vec<u64>,
    dry: Dry,
    lines: BTreeMap<ShardId, Line>,
    /// The lines that have moved since the last final decision.
    moved: Vec<ShardId>,
    /// The questions that were guessed at in this run.
    tickets: Vec<(ShardId, Ask)>,
    survey: bool,
}

#[derive(Clone, Debug)]
struct Ask {
    shape: Arc<Shape>,
    question: Question,
}

/// The states that this pass takes one rack through.
#[derive(Debug)]
struct Line {
    stages: Vec<Stage>,
    /// The last stage that final decisions lead to, that this run has reached, and that the rack has.
    settled: usize,
    cursor: usize,
    reached: usize,
}

#[derive(Debug, Default)]
struct Stage {
    /// What led here from the stage before.
    booking: Option<Booking>,
    free: Row,
    asks: Vec<(Ask, Option<Vec<Offer>>)>,
}

#[derive(Debug)]
struct Booking {
    term: Term,
    holds: Vec<Hold>,
    /// Amounts to take from answers not yet seen. The rack turns them into holds.
    takes: Vec<(Ask, u64)>,
}

/// Racks known to have nothing for a part of a shape, each with its count of gains at the time.
#[derive(Debug, Default)]
pub(super) struct Dry(HashMap<(usize, PartId), DryRacks>);

#[derive(Debug)]
struct DryRacks {
    /// Keeps the shape's address, which is the key, from being reused.
    _shape: Arc<Shape>,
    gains: BTreeMap<ShardId, u64>,
}

impl Dry {
    const CAPACITY: usize = 1024;

    fn key(shape: &Arc<Shape>, part: PartId) -> (usize, PartId) {
        (Arc::as_ptr(shape).addr(), part)
    }

    fn insert(&mut self, shape: &Arc<Shape>, part: PartId, shard: ShardId, gains: u64) {
        if self.0.len() >= Self::CAPACITY {
            self.0.clear();
        }
        let fresh = || DryRacks { _shape: shape.clone(), gains: BTreeMap::new() };
        self.0.entry(Self::key(shape, part)).or_insert_with(fresh).gains.insert(shard, gains);
    }
}

impl Remote {
    pub(super) fn new(machine: &Machine, dry: Dry) -> Self {
        Self {
            graph: machine.graph().clone(),
            summaries: machine.shards.iter().map(|shard| shard.summary().into()).collect(),
            gains: machine.gains.clone(),
            dry,
            lines: BTreeMap::new(),
            moved: Vec::new(),
            tickets: Vec::new(),
            survey: false,
        }
    }

    pub(super) fn into_dry(self) -> Dry {
        self.dry
    }

    pub(super) fn has_guessed(&self) -> bool {
        !self.tickets.is_empty()
    }

    /// Starts a run from the last final decision. In a survey, every guess is "nothing".
    pub(super) fn rewind(&mut self, survey: bool) {
        for shard in std::mem::take(&mut self.moved) {
            let line = self.line(shard);
            line.cursor = line.settled;
        }
        self.tickets.clear();
        self.survey = survey;
    }

    /// Makes the run so far final.
    pub(super) fn settle(&mut self) {
        for shard in std::mem::take(&mut self.moved) {
            let line = self.line(shard);
            line.settled = line.cursor;
        }
        self.survey = false;
    }

    fn line(&mut self, shard: ShardId) -> &mut Line {
        self.lines.entry(shard).or_insert_with(|| {
            let first = Stage { free: self.summaries[shard.index()].clone(), ..Stage::default() };
            Line { stages: vec![first], settled: 0, cursor: 0, reached: 0 }
        })
    }

    fn free(&self, shard: ShardId) -> &[u64] {
        self.lines.get(&shard).map_or(&self.summaries[shard.index()], |line| &line.stages[line.cursor].free)
    }

    pub(super) fn book(&mut self, placement: &Placement, term: Term) {
        let mut bookings = BTreeMap::<ShardId, Booking>::new();
        let empty = || Booking { term, holds: Vec::new(), takes: Vec::new() };
        for (shard, holds) in
            self.graph.by_shard(&placement.holds).filter(|(shard, _)| *shard != ShardId::TRUNK)
        {
            bookings.insert(shard, Booking { holds: holds.to_vec(), ..empty() });
        }
        let mut amounts = BTreeMap::<u32, u64>::new();
        for &(ticket, amount) in &placement.guesses {
            *amounts.entry(ticket).or_default() += amount;
        }
        for ((shard, ask), amount) in
            amounts.into_iter().map(|(ticket, amount)| (&self.tickets[ticket as usize], amount))
        {
            bookings.entry(*shard).or_insert_with(empty).takes.push((ask.clone(), amount));
        }
        for (shard, booking) in bookings {
            let free = booking.leaves(&self.graph, self.free(shard));
            self.moved.push(shard);
            let line = self.line(shard);
            let done = line.stages.get(line.cursor + 1).and_then(|stage| stage.booking.as_ref());
            if !done.is_some_and(|done| {
                booking.takes.is_empty() && (done.term, &done.holds) == (term, &booking.holds)
            }) {
                line.drop_future();
                line.stages.push(Stage { booking: Some(booking), free, asks: Vec::new() });
            }
            line.cursor += 1;
        }
    }

    fn guess(&self, shard: ShardId, ask: &Ask) -> Option<Offer> {
        let region = self.graph.region(shard);
        let Question { goal, policy, .. } = ask.question;
        let (amount, score) = match goal {
            Goal::Everything | Goal::At { .. } => (1, 0),
            Goal::Instances { part, want } => {
                let first = region.roots[if policy.prefers_high() { region.roots.len() - 1 } else { 0 }];
                let score = policy.bound(&ask.shape.level(part).weights, self.graph.link(first));
                (want.min(ask.shape.most_instances(part, self.free(shard), &region.totals)), score)
            }
        };
        let pick = Pick::Guess { ticket: self.tickets.len() as u32, amount };
        (amount > 0 && !self.survey).then(|| Offer::divisible(score, amount, pick))
    }

    /// What each rack must do to answer the open questions.
    pub(super) fn scripts(&self) -> Vec<(ShardId, Script)> {
        let open = self.lines.iter().filter(|(_, line)| line.has_open_asks());
        let script = |line: &Line| {
            let mut script = Script::keeping(line.reached);
            for (number, stage) in line.stages.iter().enumerate().skip(line.reached) {
                if let Some(booking) = stage.booking.as_ref().filter(|_| number > line.reached) {
                    let takes = booking
                        .takes
                        .iter()
                        .map(|(ask, amount)| (script.ask(&ask.shape, &ask.question), *amount));
                    let step = Step::Book {
                        term: booking.term,
                        holds: booking.holds.clone(),
                        takes: takes.collect(),
                    };
                    script.steps.push(step);
                }
                for (ask, _) in stage.asks.iter().filter(|(_, offers)| offers.is_none()) {
                    let step = Step::Ask(script.ask(&ask.shape, &ask.question));
                    script.steps.push(step);
                }
            }
            script
        };
        open.map(|(&shard, line)| (shard, script(line))).collect()
    }

    /// Fills in what [`Self::scripts`] left open. `None` if the answers do not fit it.
    pub(super) fn absorb(&mut self, shard: ShardId, answers: Answers) -> Option<()> {
        let (graph, line) = (&self.graph, self.lines.get_mut(&shard)?);
        let mut answers = answers.0.into_iter();
        for (number, stage) in line.stages.iter_mut().enumerate().skip(line.reached) {
            if let Some(booking) = stage.booking.as_mut().filter(|_| number > line.reached) {
                let Answer::Booked { holds, free } = answers.next()? else { return None };
                (booking.holds, booking.takes) = (holds, Vec::new());
                stage.free = Some(free).filter(|free| free.len() == stage.free.len())?;
            }
            for (_, slot) in stage.asks.iter_mut().filter(|(_, offers)| offers.is_none()) {
                let Answer::Offers(offers) = answers.next()? else { return None };
                *slot = Some(
                    Some(offers).filter(|offers| offers.iter().all(|offer| offer.is_from(graph, shard)))?,
                );
            }
        }
        line.reached = line.stages.len() - 1;
        Some(())
    }
}

impl Line {
    /// The run has left the path that was foreseen: the rack must undo its way back to here.
    fn drop_future(&mut self) {
        self.stages.truncate(self.cursor + 1);
        self.reached = self.reached.min(self.cursor);
    }

    fn has_open_asks(&self) -> bool {
        self.stages[self.reached..].iter().any(|stage| stage.asks.iter().any(|(_, offers)| offers.is_none()))
    }
}

impl Booking {
    /// What stays free after it: an upper bound if it has no takes, and otherwise an estimate.
    fn leaves(&self, graph: &Graph, free: &[u64]) -> Row {
        let mut free = Row::from_slice(free);
        let mut take = |kind: usize, amount: u64| free[kind] = free[kind].saturating_sub(amount);
        for hold in self.holds.iter().filter(|hold| graph[hold.vertex].form != Form::Branch) {
            take(graph[hold.vertex].kind.index(), graph[hold.vertex].amount(hold.share));
        }
        for (ask, amount) in &self.takes {
            let Goal::Instances { part, .. } = ask.question.goal else { continue };
            for (kind, need) in &ask.shape.level(part).needs {
                take(kind.index(), need.saturating_mul(*amount));
            }
        }
        free
    }
}

impl Racks for Remote {
    fn may_offer(&self, shard: ShardId, shape: &Arc<Shape>, part: PartId, _: When) -> bool {
        let was_dry = || self.dry.0.get(&Dry::key(shape, part))?.gains.get(&shard);
        shape.level(part).may_fit(self.free(shard)) && was_dry() != Some(&self.gains[shard.index()])
    }

    fn offers(&mut self, shard: ShardId, shape: &Arc<Shape>, question: Question) -> Vec<Offer> {
        let ask = Ask { shape: shape.clone(), question };
        let line = self.line(shard);
        let same = |known: &Ask| Arc::ptr_eq(&known.shape, shape) && known.question == ask.question;
        match line.stages[line.cursor].asks.iter().find(|(known, _)| same(known)) {
            Some((_, Some(offers))) => {
                let offers = offers.clone();
                // Greedy choices among overlapping parts can succeed with less where they failed with more.
                if let Question { goal: Goal::Instances { part, .. }, avoid, .. } = &ask.question
                    && (offers.is_empty() && avoid.is_empty() && !shape.overlapping && !self.has_guessed())
                {
                    self.dry.insert(shape, *part, shard, self.gains[shard.index()]);
                }
                return offers;
            }
            Some((_, None)) => {}
            None => {
                line.drop_future();
                line.stages[line.cursor].asks.push((ask.clone(), None));
            }
        }
        let guess = self.guess(shard, &ask);
        self.tickets.push((shard, ask));
        guess.into_iter().collect()
    }
}
