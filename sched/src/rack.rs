//! A shard's side of a pass: answer questions, and book tentatively so that later answers are right.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::graph::ResourceUnits;
use crate::matcher;
use crate::matcher::{
    Best, Candidate, Change, Contents, FreeCounts, Goal, Placement, RackQuery, Shape, Shard,
};
use crate::request::Request;
use crate::time::{Interval, StartTime, Timestamp};

/// What the allocator wants of one rack in one exchange.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RackRequest {
    /// How many of this pass's tentative bookings still stand.
    keep: usize,
    requests: Vec<Arc<Request>>,
    pub(super) ops: Vec<RackOp>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum RackOp {
    Ask(QueryOp),
    /// Books the holds, and the first `amount` of what each question would be offered.
    Book {
        interval: Interval,
        resources: Vec<ResourceUnits>,
        takes: Vec<(QueryOp, u64)>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct QueryOp {
    /// An index into the script's requests.
    request: usize,
    question: RackQuery,
}

/// One answer per step of a script.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answers(pub(super) Vec<Answer>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Answer {
    Offers(Vec<Candidate>),
    Booked { resources: Vec<ResourceUnits>, free: FreeCounts },
}

impl RackRequest {
    pub(super) fn keeping(keep: usize) -> Self {
        Self { keep, requests: Vec::new(), ops: Vec::new() }
    }

    pub(super) fn ask(&mut self, shape: &Shape, question: &RackQuery) -> QueryOp {
        let known = self.requests.iter().position(|request| Arc::ptr_eq(request, &shape.request));
        let request = known.unwrap_or_else(|| {
            self.requests.push(shape.request.clone());
            self.requests.len() - 1
        });
        QueryOp { request, question: question.clone() }
    }

    /// To be compiled, in this order, for [`Rack::run`].
    pub fn requests(&self) -> &[Arc<Request>] {
        &self.requests
    }
}

/// A copy of one of the ledger's shards, with an undo log.
#[derive(Debug)]
pub struct Rack {
    shard: Shard,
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

    /// Follows the ledger. Whatever was tentative has by now been committed or given up.
    pub fn apply(&mut self, change: &Change) {
        self.undo_to(0);
        self.shard.apply(change);
    }

    /// The committed state.
    pub fn contents(&mut self) -> Contents {
        self.undo_to(0);
        self.shard.contents()
    }

    pub fn run(&mut self, script: RackRequest, shapes: &[Arc<Shape>]) -> Result<Answers, String> {
        if script.keep > self.tentative.len() {
            return Err("the shard was rebuilt during the pass".into());
        }
        self.undo_to(script.keep);
        let answers = script.ops.into_iter().map(|step| match step {
            RackOp::Ask(ask) => self.offers(ask, shapes).map(Answer::Offers),
            RackOp::Book { interval, resources, takes } => self.book(interval, resources, takes, shapes),
        });
        answers.collect::<Option<_>>().map(Answers).ok_or_else(|| "the script is malformed".into())
    }

    fn offers(&self, ask: QueryOp, shapes: &[Arc<Shape>]) -> Option<Vec<Candidate>> {
        let shape = shapes.get(ask.request)?;
        let is_known = |part: u16| usize::from(part) < shape.levels.len();
        let sound = ask.question.avoid.iter().all(|&units| self.shard.owns(units))
            && match ask.question.goal {
                Goal::Instances { part, .. } => is_known(part),
                Goal::At { vertex, part, .. } => is_known(part) && self.shard.has(vertex),
                Goal::Everything => true,
            };
        sound.then(|| matcher::answer(&self.shard, shape, ask.question))
    }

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
            let mut best = Best::new(amount);
            for offer in self.offers(ask, shapes)? {
                best.push(offer);
            }
            best.deal(&graph, amount, &mut taken);
        }
        resources.extend(Placement::new(&graph, taken).resources);
        if !resources.iter().all(|&units| self.shard.owns(units)) {
            return None;
        }
        graph.normalize(&mut resources);
        // A booking that rests on wrong guesses may not fit. The allocator will see that and undo it.
        if !resources
            .iter()
            .all(|&units| self.shard.has_room(units, StartTime::Now { until: Timestamp::NEVER }))
        {
            resources.clear();
        }
        self.shard.book(&resources, interval);
        self.tentative.push((resources.clone(), interval));
        Some(Answer::Booked { resources, free: self.shard.summary().into() })
    }
}
