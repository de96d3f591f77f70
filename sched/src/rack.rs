//! A shard's side of a pass: answer questions, and book tentatively so that later answers are right.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::graph::Hold;
use crate::matcher;
use crate::matcher::{Best, Change, Contents, Goal, Offer, Placement, Question, Row, Shape, Shard};
use crate::request::Request;
use crate::time::{Term, Timestamp, When};

/// What the allocator wants of one rack in one exchange.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Script {
    /// How many of this pass's tentative bookings still stand.
    keep: usize,
    requests: Vec<Arc<Request>>,
    pub(super) steps: Vec<Step>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Step {
    Ask(Ask),
    /// Books the holds, and the first `amount` of what each question would be offered.
    Book {
        term: Term,
        holds: Vec<Hold>,
        takes: Vec<(Ask, u64)>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Ask {
    /// An index into the script's requests.
    request: usize,
    question: Question,
}

/// One answer per step of a script.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answers(pub(super) Vec<Answer>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Answer {
    Offers(Vec<Offer>),
    Booked { holds: Vec<Hold>, free: Row },
}

impl Script {
    pub(super) fn keeping(keep: usize) -> Self {
        Self { keep, requests: Vec::new(), steps: Vec::new() }
    }

    pub(super) fn ask(&mut self, shape: &Shape, question: &Question) -> Ask {
        let known = self.requests.iter().position(|request| Arc::ptr_eq(request, &shape.request));
        let request = known.unwrap_or_else(|| {
            self.requests.push(shape.request.clone());
            self.requests.len() - 1
        });
        Ask { request, question: question.clone() }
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
    tentative: Vec<(Vec<Hold>, Term)>,
}

impl Rack {
    pub fn new(shard: Shard) -> Self {
        Self { shard, tentative: Vec::new() }
    }

    fn undo_to(&mut self, keep: usize) {
        for (holds, term) in self.tentative.drain(keep..).rev() {
            self.shard.release(&holds, term);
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

    pub fn run(&mut self, script: Script, shapes: &[Arc<Shape>]) -> Result<Answers, String> {
        if script.keep > self.tentative.len() {
            return Err("the shard was rebuilt during the pass".into());
        }
        self.undo_to(script.keep);
        let answers = script.steps.into_iter().map(|step| match step {
            Step::Ask(ask) => self.offers(ask, shapes).map(Answer::Offers),
            Step::Book { term, holds, takes } => self.book(term, holds, takes, shapes),
        });
        answers.collect::<Option<_>>().map(Answers).ok_or_else(|| "the script is malformed".into())
    }

    fn offers(&self, ask: Ask, shapes: &[Arc<Shape>]) -> Option<Vec<Offer>> {
        let shape = shapes.get(ask.request)?;
        let is_known = |part: u16| usize::from(part) < shape.levels.len();
        let sound = ask.question.avoid.iter().all(|&hold| self.shard.owns(hold))
            && match ask.question.goal {
                Goal::Instances { part, .. } => is_known(part),
                Goal::At { vertex, part, .. } => is_known(part) && self.shard.has(vertex),
                Goal::Everything => true,
            };
        sound.then(|| matcher::answer(&self.shard, shape, ask.question))
    }

    fn book(
        &mut self,
        term: Term,
        mut holds: Vec<Hold>,
        takes: Vec<(Ask, u64)>,
        shapes: &[Arc<Shape>],
    ) -> Option<Answer> {
        let graph = self.shard.graph().clone();
        let mut taken = Offer::default();
        for (ask, amount) in takes {
            let mut best = Best::new(amount);
            self.offers(ask, shapes)?.into_iter().for_each(|offer| best.push(offer));
            best.deal(&graph, amount, &mut taken);
        }
        holds.extend(Placement::new(&graph, taken).holds);
        if !holds.iter().all(|&hold| self.shard.owns(hold)) {
            return None;
        }
        graph.tidy(&mut holds);
        // A booking that rests on wrong guesses may not fit. The allocator will see that and undo it.
        if !holds.iter().all(|&hold| self.shard.has_room(hold, When::Now { until: Timestamp::NEVER })) {
            holds.clear();
        }
        self.shard.book(&holds, term);
        self.tentative.push((holds.clone(), term));
        Some(Answer::Booked { holds, free: self.shard.summary().into() })
    }
}
