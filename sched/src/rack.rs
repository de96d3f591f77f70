//! A rack shard: answers the allocator's placement queries about one rack.
//!
//! The shard keeps a copy of the ledger's state for its rack. During a pass it also books tentatively what
//! the allocator has placed, so that later answers leave those resources out. The allocator's side of this
//! protocol is in `allocator/remote.rs`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::graph::ResourceUnits;
use crate::matcher;
use crate::matcher::{
    BestCandidates, Candidate, Change, Contents, FreeCounts, Goal, Placement, RackQuery, Shape, Shard,
};
use crate::request::Request;
use crate::time::{Interval, StartTime, Timestamp};

/// The queries and tentative bookings that the allocator sends to one rack shard in one round trip.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RackRequest {
    /// How many of this pass's tentative bookings to keep. The shard undoes any later ones before it runs
    /// `ops`.
    keep: usize,
    /// The job requests that `ops` refer to, each listed once.
    requests: Vec<Arc<Request>>,
    pub(super) ops: Vec<RackOp>,
}

/// One operation of a [`RackRequest`]. Operations run in order, and each gets one [`Answer`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum RackOp {
    /// Asks for the rack's candidates for one query.
    Ask(QueryOp),
    /// Books `resources` tentatively. For each query in `takes`, it also books that amount of the query's
    /// best candidates.
    Book { interval: Interval, resources: Vec<ResourceUnits>, takes: Vec<(QueryOp, u64)> },
}

/// A query about one job request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct QueryOp {
    /// A position in [`RackRequest::requests`].
    request: usize,
    query: RackQuery,
}

/// A shard's reply to a [`RackRequest`]: one answer for each operation, in order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answers(pub(super) Vec<Answer>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Answer {
    /// The reply to [`RackOp::Ask`].
    Candidates(Vec<Candidate>),
    /// The reply to [`RackOp::Book`]: what was booked, which is empty if it did not fit, and the rack's free
    /// counts afterwards.
    Booked { resources: Vec<ResourceUnits>, free: FreeCounts },
}

impl RackRequest {
    /// An empty request that keeps the shard's first `keep` tentative bookings.
    pub(super) fn keeping(keep: usize) -> Self {
        Self { keep, requests: Vec::new(), ops: Vec::new() }
    }

    /// Builds a query about `shape`, and adds the shape's job request to the list if it is new.
    pub(super) fn ask(&mut self, shape: &Shape, query: &RackQuery) -> QueryOp {
        let known = self.requests.iter().position(|request| Arc::ptr_eq(request, &shape.request));
        let request = known.unwrap_or_else(|| {
            self.requests.push(shape.request.clone());
            self.requests.len() - 1
        });
        QueryOp { request, query: query.clone() }
    }

    /// The job requests that the queries are about. Compile them, in this order, into the shapes for
    /// [`Rack::run`].
    pub fn requests(&self) -> &[Arc<Request>] {
        &self.requests
    }
}

/// A copy of one of the ledger's shards, with tentative bookings that can be undone.
#[derive(Debug)]
pub struct Rack {
    shard: Shard,
    /// The tentative bookings, oldest first.
    tentative: Vec<(Vec<ResourceUnits>, Interval)>,
}

impl Rack {
    pub fn new(shard: Shard) -> Self {
        Self { shard, tentative: Vec::new() }
    }

    fn undo_to(&mut self, keep: usize) {
        for (resources, interval) in self.tentative.drain(keep..).rev() {
            self.shard.release(&resources, interval);
        }
    }

    /// Applies a committed change from the ledger. It first undoes all tentative bookings, which by then have
    /// been committed or abandoned.
    pub fn apply(&mut self, change: &Change) {
        self.undo_to(0);
        self.shard.apply(change);
    }

    /// Undoes all tentative bookings, and returns the committed state.
    pub fn contents(&mut self) -> Contents {
        self.undo_to(0);
        self.shard.contents()
    }

    /// Carries out a request. `shapes` are its [`RackRequest::requests`], compiled. Fails if the request is
    /// malformed, or counts on tentative bookings that this shard does not have.
    pub fn run(&mut self, request: RackRequest, shapes: &[Arc<Shape>]) -> Result<Answers, String> {
        if request.keep > self.tentative.len() {
            return Err("the shard was rebuilt during the pass".into());
        }
        self.undo_to(request.keep);
        let answers = request.ops.into_iter().map(|op| match op {
            RackOp::Ask(ask) => self.candidates(ask, shapes).map(Answer::Candidates),
            RackOp::Book { interval, resources, takes } => self.book(interval, resources, takes, shapes),
        });
        answers.collect::<Option<_>>().map(Answers).ok_or_else(|| "the script is malformed".into())
    }

    /// Answers one query. Returns `None` if it names a shape, a part or a resource that this shard does not
    /// have.
    fn candidates(&self, ask: QueryOp, shapes: &[Arc<Shape>]) -> Option<Vec<Candidate>> {
        let shape = shapes.get(ask.request)?;
        let is_known = |part: u16| usize::from(part) < shape.levels.len();
        let is_valid = ask.query.avoid.iter().all(|&units| self.shard.owns(units))
            && match ask.query.goal {
                Goal::Instances { part, .. } => is_known(part),
                Goal::At { vertex, part, .. } => is_known(part) && self.shard.has(vertex),
                Goal::Everything => true,
            };
        if is_valid { Some(matcher::answer(&self.shard, shape, ask.query)) } else { None }
    }

    /// Carries out a [`RackOp::Book`]. Returns `None` if the operation is malformed.
    fn book(
        &mut self,
        interval: Interval,
        mut resources: Vec<ResourceUnits>,
        takes: Vec<(QueryOp, u64)>,
        shapes: &[Arc<Shape>],
    ) -> Option<Answer> {
        let graph = self.shard.graph().clone();
        let mut taken = Candidate::default();
        for (ask, amount) in takes {
            let mut best = BestCandidates::new(amount);
            for candidate in self.candidates(ask, shapes)? {
                best.push(candidate);
            }
            best.take_into(&graph, amount, &mut taken);
        }
        resources.extend(Placement::new(&graph, taken).resources);
        if !resources.iter().all(|&units| self.shard.owns(units)) {
            return None;
        }
        graph.normalize(&mut resources);
        // A booking that is based on wrong guesses may not fit. It then books nothing, and the allocator
        // undoes it.
        let from_now_on = StartTime::Now { until: Timestamp::NEVER };
        if !resources.iter().all(|&units| self.shard.has_room(units, from_now_on)) {
            resources.clear();
        }
        self.shard.book(&resources, interval);
        self.tentative.push((resources.clone(), interval));
        Some(Answer::Booked { resources, free: self.shard.summary().into() })
    }
}
