//! Lets the matcher use the rack shards behind the network as if they were local, for jobs that would start
//! now.
//!
//! A query that has no answer yet is recorded, and answered with a guess from the rack's free counts. So one
//! round trip carries the queries of many jobs. The pass then places those jobs again with the real answers.
//! Only a decision that used no guess is final, so a bad guess costs time and never changes a result.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use crate::graph::{Graph, ResourceUnits, ShardId, Sharing};
use crate::matcher::{Candidate, FreeCounts, Goal, Pick, Placement, RackQuery, Racks, ResourceState, Shape};
use crate::rack::{Answer, Answers, RackOp, RackRequest};
use crate::request::PartId;
use crate::time::{Interval, StartTime};

/// What one pass has asked, learned and tentatively booked in each rack.
#[derive(Debug)]
pub(super) struct RemoteRacks {
    /// The ledger's bookings when the pass began.
    committed: ResourceState,
    no_fit: NoFitCache,
    /// A history for each rack that this pass has queried or booked.
    histories: BTreeMap<ShardId, RackHistory>,
    /// The racks with bookings since the last final decision.
    moved: Vec<ShardId>,
    /// The queries that got a guess since the last [`Self::rewind`]. A guessed pick names its query by
    /// position in this list.
    guessed: Vec<(ShardId, ShapeQuery)>,
    /// Whether every guess is "no candidates", which makes the matcher query all the racks.
    guess_nothing: bool,
}

/// A query to one rack, with the shape that it is about.
#[derive(Clone, Debug)]
struct ShapeQuery {
    shape: Arc<Shape>,
    query: RackQuery,
}

/// The series of states that this pass's tentative bookings take one rack through.
#[derive(Debug)]
struct RackHistory {
    /// The first stage is the committed state. Each later stage adds one booking.
    stages: Vec<Stage>,
    /// The position of the last stage that comes from final decisions alone.
    settled: usize,
    /// The position of the stage that the matcher sees now.
    cursor: usize,
    /// The position of the last stage that the rack shard itself has booked.
    reached: usize,
}

/// One state of a rack, and the queries that were made in that state.
#[derive(Debug, Default)]
struct Stage {
    /// The booking that led here from the previous stage. `None` for the first stage.
    booking: Option<Booking>,
    free: FreeCounts,
    /// Each query with its answer, which is `None` until the shard has replied.
    queries: Vec<(ShapeQuery, Option<Vec<Candidate>>)>,
}

/// One job's tentative booking in one rack.
#[derive(Debug)]
struct Booking {
    interval: Interval,
    resources: Vec<ResourceUnits>,
    /// Amounts to take from answers that have not arrived yet. The shard turns them into resources.
    takes: Vec<(ShapeQuery, u64)>,
}

/// The racks that are known to have no room for a part of a shape. It lasts from pass to pass, and is keyed
/// by the shape's address and the part.
#[derive(Debug, Default)]
pub(super) struct NoFitCache(HashMap<(usize, PartId), NoFitRacks>);

#[derive(Debug)]
struct NoFitRacks {
    /// Keeps the shape alive, so that no other shape can get its address.
    _shape: Arc<Shape>,
    /// Each rack's count of gains when it had no room. The entry is stale once that count has changed.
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

impl RemoteRacks {
    pub(super) fn new(resource_state: &ResourceState, no_fit: NoFitCache) -> Self {
        Self {
            committed: resource_state.clone(),
            no_fit,
            histories: BTreeMap::new(),
            moved: Vec::new(),
            guessed: Vec::new(),
            guess_nothing: false,
        }
    }

    pub(super) fn into_no_fit_cache(self) -> NoFitCache {
        self.no_fit
    }

    pub(super) fn has_guessed(&self) -> bool {
        !self.guessed.is_empty()
    }

    /// Returns every rack to its state after the last final decision. With `guess_nothing`, every guess until
    /// the next final decision is "no candidates".
    pub(super) fn rewind(&mut self, guess_nothing: bool) {
        for shard in std::mem::take(&mut self.moved) {
            let history = self.history(shard);
            history.cursor = history.settled;
        }
        self.guessed.clear();
        self.guess_nothing = guess_nothing;
    }

    /// Makes all the bookings so far final.
    pub(super) fn settle(&mut self) {
        for shard in std::mem::take(&mut self.moved) {
            let history = self.history(shard);
            history.settled = history.cursor;
        }
        self.guess_nothing = false;
    }

    fn history(&mut self, shard: ShardId) -> &mut RackHistory {
        self.histories.entry(shard).or_insert_with(|| {
            let first = Stage { free: self.committed.shard(shard).summary().into(), ..Stage::default() };
            RackHistory { stages: vec![first], settled: 0, cursor: 0, reached: 0 }
        })
    }

    fn free(&self, shard: ShardId) -> &[u64] {
        match self.histories.get(&shard) {
            Some(history) => &history.stages[history.cursor].free,
            None => self.committed.shard(shard).summary(),
        }
    }

    /// Books a placement tentatively, which moves each of its racks on by one stage. If the same booking was
    /// made there before the last rewind, that stage is reused with its answers.
    pub(super) fn book(&mut self, placement: &Placement, interval: Interval) {
        let mut bookings = BTreeMap::<ShardId, Booking>::new();
        let empty = || Booking { interval, resources: Vec::new(), takes: Vec::new() };
        for (shard, resources) in self
            .committed
            .graph()
            .by_shard(&placement.resources)
            .filter(|(shard, _)| *shard != ShardId::TRUNK)
        {
            bookings.insert(shard, Booking { resources: resources.to_vec(), ..empty() });
        }
        let mut amounts = BTreeMap::<u32, u64>::new();
        for &(position, amount) in &placement.guesses {
            *amounts.entry(position).or_default() += amount;
        }
        for (position, amount) in amounts {
            let (shard, ask) = &self.guessed[position as usize];
            bookings.entry(*shard).or_insert_with(empty).takes.push((ask.clone(), amount));
        }
        for (shard, booking) in bookings {
            let free = booking.leaves(self.committed.graph(), self.free(shard));
            self.moved.push(shard);
            let history = self.history(shard);
            let next = history.stages.get(history.cursor + 1).and_then(|stage| stage.booking.as_ref());
            let is_foreseen = next.is_some_and(|next| {
                booking.takes.is_empty() && next.interval == interval && next.resources == booking.resources
            });
            if !is_foreseen {
                history.drop_future();
                history.stages.push(Stage { booking: Some(booking), free, queries: Vec::new() });
            }
            history.cursor += 1;
        }
    }

    /// An optimistic answer to a query, from the rack's free counts alone. `None` means no candidates.
    fn guess(&self, shard: ShardId, ask: &ShapeQuery) -> Option<Candidate> {
        let graph = self.committed.graph();
        let region = graph.region(shard);
        let RackQuery { goal, policy, .. } = ask.query;
        let (amount, score) = match goal {
            Goal::Everything | Goal::At { .. } => (1, 0),
            Goal::Instances { part, want } => {
                let first = region.roots[if policy.prefers_high() { region.roots.len() - 1 } else { 0 }];
                let score = policy.bound(&ask.shape.level(part).weights, graph.link(first));
                (want.min(ask.shape.estimate_instances(part, self.free(shard), &region.totals)), score)
            }
        };
        if amount == 0 || self.guess_nothing {
            return None;
        }
        let pick = Pick::Guess { query_index: self.guessed.len() as u32, amount };
        Some(Candidate::divisible(score, amount, pick))
    }

    /// A request for each rack that has unanswered queries: the bookings that it has not made yet, and those
    /// queries, in order.
    pub(super) fn requests(&mut self) -> Vec<(ShardId, RackRequest)> {
        // A booking after a rack's last query could change no answer.
        for history in self.histories.values_mut() {
            if let Some(last) = history.last_open_stage() {
                history.stages.truncate(last + 1);
            }
        }
        let open = self.histories.iter().filter(|(_, history)| history.last_open_stage().is_some());
        let request = |history: &RackHistory| {
            let mut request = RackRequest::keeping(history.reached);
            for (number, stage) in history.stages.iter().enumerate().skip(history.reached) {
                if number > history.reached
                    && let Some(booking) = &stage.booking
                {
                    let takes = booking
                        .takes
                        .iter()
                        .map(|(ask, amount)| (request.ask(&ask.shape, &ask.query), *amount));
                    let op = RackOp::Book {
                        interval: booking.interval,
                        resources: booking.resources.clone(),
                        takes: takes.collect(),
                    };
                    request.ops.push(op);
                }
                for (ask, _) in stage.queries.iter().filter(|(_, candidates)| candidates.is_none()) {
                    let op = RackOp::Ask(request.ask(&ask.shape, &ask.query));
                    request.ops.push(op);
                }
            }
            request
        };
        open.map(|(&shard, history)| (shard, request(history))).collect()
    }

    /// Stores a shard's answers to the request from [`Self::requests`]. Returns `None` if the answers do not
    /// match that request.
    pub(super) fn absorb(&mut self, shard: ShardId, answers: Answers) -> Option<()> {
        let graph = self.committed.graph();
        let history = self.histories.get_mut(&shard)?;
        let mut answers = answers.0.into_iter();
        for (number, stage) in history.stages.iter_mut().enumerate().skip(history.reached) {
            if number > history.reached
                && let Some(booking) = &mut stage.booking
            {
                let Answer::Booked { resources, free } = answers.next()? else { return None };
                booking.resources = resources;
                booking.takes = Vec::new();
                if free.len() != stage.free.len() {
                    return None;
                }
                stage.free = free;
            }
            for (_, answer) in stage.queries.iter_mut().filter(|(_, answer)| answer.is_none()) {
                let Answer::Candidates(candidates) = answers.next()? else { return None };
                if !candidates.iter().all(|candidate| candidate.is_from(graph, shard)) {
                    return None;
                }
                *answer = Some(candidates);
            }
        }
        history.reached = history.stages.len() - 1;
        Some(())
    }
}

impl RackHistory {
    /// Drops the stages after the cursor, because the pass has turned out differently from its guesses. The
    /// next request makes the shard undo their bookings.
    fn drop_future(&mut self) {
        self.stages.truncate(self.cursor + 1);
        self.reached = self.reached.min(self.cursor);
    }

    /// The position of the last stage that has an unanswered query.
    fn last_open_stage(&self) -> Option<usize> {
        let is_open = |&position: &usize| {
            self.stages[position].queries.iter().any(|(_, candidates)| candidates.is_none())
        };
        (self.reached..self.stages.len()).rfind(is_open)
    }
}

impl Booking {
    /// The rack's free counts after this booking: an upper bound if it has no `takes`, and otherwise an
    /// estimate.
    fn leaves(&self, graph: &Graph, free: &[u64]) -> FreeCounts {
        let mut free = FreeCounts::from_slice(free);
        let mut take = |kind: usize, amount: u64| free[kind] = free[kind].saturating_sub(amount);
        for units in self.resources.iter().filter(|units| graph[units.vertex].sharing != Sharing::Branch) {
            take(graph[units.vertex].kind.index(), graph[units.vertex].amount(units.units));
        }
        for (ask, amount) in &self.takes {
            let Goal::Instances { part, .. } = ask.query.goal else { continue };
            for (kind, need) in &ask.shape.level(part).needs {
                take(kind.index(), need.saturating_mul(*amount));
            }
        }
        free
    }
}

impl Racks for RemoteRacks {
    fn may_offer(&self, shard: ShardId, shape: &Arc<Shape>, part: PartId, _: StartTime) -> bool {
        let gains_when_full = || self.no_fit.0.get(&NoFitCache::key(shape, part))?.gains.get(&shard);
        shape.level(part).may_fit(self.free(shard))
            && gains_when_full() != Some(&self.committed.gains[shard.index()])
    }

    fn next_with_free(
        &self,
        shards: Range<u32>,
        backwards: bool,
        shape: &Shape,
        part: PartId,
        when: StartTime,
    ) -> Option<ShardId> {
        (&self.committed).next_with_free(shards, backwards, shape, part, when)
    }

    fn candidates(&mut self, shard: ShardId, shape: &Arc<Shape>, query: RackQuery) -> Vec<Candidate> {
        let ask = ShapeQuery { shape: shape.clone(), query };
        let history = self.history(shard);
        let same = |known: &ShapeQuery| Arc::ptr_eq(&known.shape, shape) && known.query == ask.query;
        match history.stages[history.cursor].queries.iter().find(|(known, _)| same(known)) {
            Some((_, Some(candidates))) => {
                let candidates = candidates.clone();
                // Cache an empty answer only if it must stay empty as the rack fills. That is not so for a
                // shape with overlapping parts, where greedy choices can succeed with fewer resources after
                // failing with more.
                if let RackQuery { goal: Goal::Instances { part, .. }, avoid, .. } = &ask.query
                    && (candidates.is_empty()
                        && avoid.is_empty()
                        && !shape.overlapping
                        && !self.has_guessed())
                {
                    self.no_fit.insert(shape, *part, shard, self.committed.gains[shard.index()]);
                }
                return candidates;
            }
            Some((_, None)) => {}
            None => {
                history.drop_future();
                history.stages[history.cursor].queries.push((ask.clone(), None));
            }
        }
        let guess = self.guess(shard, &ask);
        self.guessed.push((shard, ask));
        Vec::from_iter(guess)
    }
}
