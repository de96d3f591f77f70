//! Racks behind the network, made to look local for jobs that would start now.
//!
//! A question that has no answer yet is noted and answered with a guess from the rack's summary, so
//! one exchange carries the questions of many jobs. The pass then runs again on the real answers.
//! Only decisions that met no guess count, so a bad guess costs time and never changes a result.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::graph::{Graph, ResourceUnits, ShardId, Sharing};
use crate::matcher::{Candidate, FreeCounts, Goal, Pick, Placement, RackQuery, Racks, ResourceState, Shape};
use crate::rack::{Answer, Answers, RackOp, RackRequest};
use crate::request::PartId;
use crate::time::{Interval, StartTime};

#[derive(Debug)]
pub(super) struct Remote {
    graph: Arc<Graph>,
    summaries: Vec<FreeCounts>,
    gains: Vec<u64>,
    dry: NoFitCache,
    lines: BTreeMap<ShardId, RackHistory>,
    /// The lines that have moved since the last final decision.
    moved: Vec<ShardId>,
    /// The questions that were guessed at in this run.
    tickets: Vec<(ShardId, Ask)>,
    survey: bool,
}

#[derive(Clone, Debug)]
struct Ask {
    shape: Arc<Shape>,
    question: RackQuery,
}

/// The states that this pass takes one rack through.
#[derive(Debug)]
struct RackHistory {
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
    free: FreeCounts,
    asks: Vec<(Ask, Option<Vec<Candidate>>)>,
}

#[derive(Debug)]
struct Booking {
    interval: Interval,
    resources: Vec<ResourceUnits>,
    /// Amounts to take from answers not yet seen. The rack turns them into holds.
    takes: Vec<(Ask, u64)>,
}

/// Racks known to have nothing for a part of a shape, each with its count of gains at the time.
#[derive(Debug, Default)]
pub(super) struct NoFitCache(HashMap<(usize, PartId), NoFitRacks>);

#[derive(Debug)]
struct NoFitRacks {
    /// Keeps the shape's address, which is the key, from being reused.
    _shape: Arc<Shape>,
    gains: BTreeMap<ShardId, u64>,
}

impl NoFitCache {
    const CAPACITY: usize = 1024;

    fn key(shape: &Arc<Shape>, part: PartId) -> (usize, PartId) {
        (Arc::as_ptr(shape).addr(), part)
    }

    fn insert(&mut self, shape: &Arc<Shape>, part: PartId, shard: ShardId, gains: u64) {
        if self.0.len() >= Self::CAPACITY {
            self.0.clear();
        }
        let fresh = || NoFitRacks { _shape: shape.clone(), gains: BTreeMap::new() };
        self.0.entry(Self::key(shape, part)).or_insert_with(fresh).gains.insert(shard, gains);
    }
}

impl Remote {
    pub(super) fn new(machine: &ResourceState, dry: NoFitCache) -> Self {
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

    pub(super) fn into_dry(self) -> NoFitCache {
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

    fn line(&mut self, shard: ShardId) -> &mut RackHistory {
        self.lines.entry(shard).or_insert_with(|| {
            let first = Stage { free: self.summaries[shard.index()].clone(), ..Stage::default() };
            RackHistory { stages: vec![first], settled: 0, cursor: 0, reached: 0 }
        })
    }

    fn free(&self, shard: ShardId) -> &[u64] {
        self.lines.get(&shard).map_or(&self.summaries[shard.index()], |line| &line.stages[line.cursor].free)
    }

    pub(super) fn book(&mut self, placement: &Placement, interval: Interval) {
        let mut bookings = BTreeMap::<ShardId, Booking>::new();
        let empty = || Booking { interval, resources: Vec::new(), takes: Vec::new() };
        for (shard, resources) in
            self.graph.by_shard(&placement.resources).filter(|(shard, _)| *shard != ShardId::TRUNK)
        {
            bookings.insert(shard, Booking { resources: resources.to_vec(), ..empty() });
        }
        let mut amounts = BTreeMap::<u32, u64>::new();
        for &(queued, amount) in &placement.guesses {
            *amounts.entry(queued).or_default() += amount;
        }
        for ((shard, ask), amount) in
            amounts.into_iter().map(|(queued, amount)| (&self.tickets[queued as usize], amount))
        {
            bookings.entry(*shard).or_insert_with(empty).takes.push((ask.clone(), amount));
        }
        for (shard, booking) in bookings {
            let free = booking.leaves(&self.graph, self.free(shard));
            self.moved.push(shard);
            let line = self.line(shard);
            let done = line.stages.get(line.cursor + 1).and_then(|stage| stage.booking.as_ref());
            if !done.is_some_and(|done| {
                booking.takes.is_empty() && (done.interval, &done.resources) == (interval, &booking.resources)
            }) {
                line.drop_future();
                line.stages.push(Stage { booking: Some(booking), free, asks: Vec::new() });
            }
            line.cursor += 1;
        }
    }

    fn guess(&self, shard: ShardId, ask: &Ask) -> Option<Candidate> {
        let region = self.graph.region(shard);
        let RackQuery { goal, policy, .. } = ask.question;
        let (amount, score) = match goal {
            Goal::Everything | Goal::At { .. } => (1, 0),
            Goal::Instances { part, want } => {
                let first = region.roots[if policy.prefers_high() { region.roots.len() - 1 } else { 0 }];
                let score = policy.bound(&ask.shape.level(part).weights, self.graph.link(first));
                (want.min(ask.shape.most_instances(part, self.free(shard), &region.totals)), score)
            }
        };
        let pick = Pick::Guess { ticket: self.tickets.len() as u32, amount };
        (amount > 0 && !self.survey).then(|| Candidate::divisible(score, amount, pick))
    }

    /// What each rack must do to answer the open questions.
    pub(super) fn scripts(&self) -> Vec<(ShardId, RackRequest)> {
        let open = self.lines.iter().filter(|(_, line)| line.has_open_asks());
        let request = |line: &RackHistory| {
            let mut request = RackRequest::keeping(line.reached);
            for (number, stage) in line.stages.iter().enumerate().skip(line.reached) {
                if let Some(booking) = stage.booking.as_ref().filter(|_| number > line.reached) {
                    let takes = booking
                        .takes
                        .iter()
                        .map(|(ask, amount)| (request.ask(&ask.shape, &ask.question), *amount));
                    let step = RackOp::Book {
                        interval: booking.interval,
                        resources: booking.resources.clone(),
                        takes: takes.collect(),
                    };
                    request.ops.push(step);
                }
                for (ask, _) in stage.asks.iter().filter(|(_, offers)| offers.is_none()) {
                    let step = RackOp::Ask(request.ask(&ask.shape, &ask.question));
                    request.ops.push(step);
                }
            }
            request
        };
        open.map(|(&shard, line)| (shard, request(line))).collect()
    }

    /// Fills in what [`Self::scripts`] left open. `None` if the answers do not fit it.
    pub(super) fn absorb(&mut self, shard: ShardId, answers: Answers) -> Option<()> {
        let graph = &self.graph;
        let line = self.lines.get_mut(&shard)?;
        let mut answers = answers.0.into_iter();
        for (number, stage) in line.stages.iter_mut().enumerate().skip(line.reached) {
            if let Some(booking) = stage.booking.as_mut().filter(|_| number > line.reached) {
                let Answer::Booked { resources, free } = answers.next()? else { return None };
                (booking.resources, booking.takes) = (resources, Vec::new());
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

impl RackHistory {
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
    fn leaves(&self, graph: &Graph, free: &[u64]) -> FreeCounts {
        let mut free = FreeCounts::from_slice(free);
        let mut take = |kind: usize, amount: u64| free[kind] = free[kind].saturating_sub(amount);
        for units in self.resources.iter().filter(|units| graph[units.vertex].sharing != Sharing::Branch) {
            take(graph[units.vertex].kind.index(), graph[units.vertex].amount(units.units));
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
    fn may_offer(&self, shard: ShardId, shape: &Arc<Shape>, part: PartId, _: StartTime) -> bool {
        let was_dry = || self.dry.0.get(&NoFitCache::key(shape, part))?.gains.get(&shard);
        shape.level(part).may_fit(self.free(shard)) && was_dry() != Some(&self.gains[shard.index()])
    }

    fn offers(&mut self, shard: ShardId, shape: &Arc<Shape>, question: RackQuery) -> Vec<Candidate> {
        let ask = Ask { shape: shape.clone(), question };
        let line = self.line(shard);
        let same = |known: &Ask| Arc::ptr_eq(&known.shape, shape) && known.question == ask.question;
        match line.stages[line.cursor].asks.iter().find(|(known, _)| same(known)) {
            Some((_, Some(offers))) => {
                let offers = offers.clone();
                // Greedy choices among overlapping parts can succeed with less where they failed with more.
                if let RackQuery { goal: Goal::Instances { part, .. }, avoid, .. } = &ask.question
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
