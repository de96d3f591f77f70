//! The allocator's side of a pass: a state machine that is told the racks' answers.

use std::sync::Arc;

use super::pass::{Decision, Pass, Wanted};
use super::remote::{Dry, Remote};
use super::{Answers, Round, Script, Verdicts, Wait};
use crate::graph::{Graph, ShardId};
use crate::job::Attempt;
use crate::ledger::Grant;
use crate::machine::Machine;
use crate::request::Shapes;
use crate::time::Timestamp;

/// How many jobs to run ahead on guesses. More wastes work whenever a guess is wrong.
const LOOKAHEAD: usize = 64;
/// A pass stops once its grants have this many holds, which bounds the size of their log entry.
const MAX_HOLDS: usize = 1 << 16;

/// What the allocator remembers from one pass to the next. All of it is a cache.
#[derive(Debug)]
pub struct Allocator {
    graph: Arc<Graph>,
    shapes: Shapes,
    dry: Dry,
}

/// One pass in progress.
#[derive(Debug)]
pub struct Plan {
    pass: Pass,
    racks: Remote,
    jobs: Vec<(Attempt, Wanted)>,
    /// The first job without a final decision, and how many exchanges it has taken.
    next: usize,
    exchanges: u32,
    holds: usize,
    verdicts: Verdicts,
}

impl Allocator {
    pub fn new(graph: Arc<Graph>) -> Self {
        Self { shapes: Shapes::new(graph.clone()), graph, dry: Dry::default() }
    }

    /// Starts a pass. Of the racks it reads only the summaries.
    pub fn plan(&mut self, machine: &Machine, round: Round, now: Timestamp) -> Plan {
        if !Arc::ptr_eq(&self.graph, machine.graph()) {
            *self = Self::new(machine.graph().clone());
        }
        let (mut jobs, mut verdicts) = (Vec::new(), Verdicts::default());
        for job in round.jobs {
            let id = job.attempt.job;
            match self.shapes.get(&job.request) {
                Ok(shape) => jobs.push((job.attempt, Wanted { id, shape, limit: job.limit })),
                Err(_) => verdicts.waits.push((id, Wait::Unavailable)),
            }
        }
        let pass = Pass::new(machine, round.policy, round.matching, now);
        let racks = Remote::new(machine, std::mem::take(&mut self.dry));
        Plan { pass, racks, jobs, next: 0, exchanges: 0, holds: 0, verdicts }
    }

    /// Keeps what a plan learned. Only for a plan whose grants were all committed.
    pub fn learn(&mut self, plan: Plan) {
        self.dry = plan.racks.into_dry();
    }
}

impl Plan {
    /// Decides all that the answers so far allow, and returns what to ask next: nothing, once done.
    pub fn advance(&mut self) -> Vec<(ShardId, Script)> {
        // Guesses that keep missing would find the racks one by one. Expecting nothing asks them all.
        let survey = self.exchanges >= 2;
        self.racks.rewind(survey);
        while let Some((attempt, job)) = self.jobs.get(self.next).filter(|_| self.holds < MAX_HOLDS) {
            let decision = self.pass.decide(&mut self.racks, job);
            if self.racks.has_guessed() {
                if self.exchanges < 2 {
                    self.run_ahead(decision);
                }
                self.exchanges += 1;
                return self.racks.scripts();
            }
            carry_out(&mut self.pass, &mut self.racks, job, &decision);
            self.racks.settle();
            match decision.verdict {
                Ok(placement) => {
                    self.holds += placement.holds.len();
                    self.verdicts.grants.push(Grant {
                        attempt: *attempt,
                        holds: placement.holds,
                        seats: placement.seats,
                    });
                }
                Err(wait) => self.verdicts.waits.push((job.id, wait)),
            }
            (self.next, self.exchanges) = (self.next + 1, 0);
        }
        Vec::new()
    }

    /// Plays the next jobs on guesses, only to find out which questions they will raise.
    fn run_ahead(&mut self, first: Decision) {
        let mut pass = self.pass.clone();
        let mut first = Some(first);
        for (_, job) in self.jobs[self.next..].iter().take(LOOKAHEAD) {
            let decision = first.take().unwrap_or_else(|| pass.decide(&mut self.racks, job));
            carry_out(&mut pass, &mut self.racks, job, &decision);
        }
    }

    /// Takes in a rack's answers to the script that [`Self::advance`] gave it.
    pub fn absorb(&mut self, shard: ShardId, answers: Answers) -> Result<(), String> {
        self.racks.absorb(shard, answers).ok_or_else(|| "a shard's answers do not match its questions".into())
    }

    /// The final decisions so far. They stand even if the plan is abandoned.
    pub fn take_verdicts(&mut self) -> Verdicts {
        std::mem::take(&mut self.verdicts)
    }
}

fn carry_out(pass: &mut Pass, racks: &mut Remote, job: &Wanted, decision: &Decision) {
    if let Ok(placement) = &decision.verdict {
        racks.book(placement, pass.term(job));
    }
    pass.commit(job, decision);
}
