//! The queue policies: one decision per job, in order.

use std::sync::Arc;
use std::time::Duration;

use super::{Policy, Wait};
use crate::graph::{Hold, ShardId};
use crate::job::JobId;
use crate::machine::Machine;
use crate::matcher::{self, Placement, Racks};
use crate::request::Shape;
use crate::shard::Shard;
use crate::time::{Term, Timestamp, When};

/// A job that has outlived its limit, or is still cleaning up, is planned to end this soon.
const SOON: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub(super) struct Wanted {
    pub(super) id: JobId,
    pub(super) shape: Arc<Shape>,
    pub(super) limit: Option<Duration>,
}

#[derive(Clone, Debug)]
pub(super) struct Pass {
    policy: Policy,
    matching: matcher::Policy,
    now: Timestamp,
    trunk: Shard,
    /// The future times at which something ends, in order.
    ends: Vec<Timestamp>,
    /// The first job that is waiting for room.
    head: Option<Wanted>,
    /// Worked out only once some later job could start.
    reservation: Option<Reservation>,
    /// Requests that have failed. A pass only fills the machine, so they would fail again.
    failed: Vec<Failure>,
}

/// EASY reserves a time. The resources are only a witness that the head job fits then.
#[derive(Clone, Debug)]
struct Reservation {
    at: Timestamp,
    witness: Arc<[Hold]>,
}

#[derive(Clone, Debug)]
struct Failure {
    shape: Arc<Shape>,
    wait: Wait,
}

#[derive(Debug)]
pub(super) struct Decision {
    pub(super) verdict: Result<Placement, Wait>,
    reservation: Option<Reservation>,
}

impl Pass {
    pub(super) fn new(machine: &Machine, policy: Policy, matching: matcher::Policy, now: Timestamp) -> Self {
        let soon = now.after(Some(SOON));
        let mut ends: Vec<_> = machine.ends.keys().map(|&end| if end <= now { soon } else { end }).collect();
        ends.retain(|&end| end < Timestamp::SOME_DAY);
        ends.sort();
        let trunk = machine.shard(ShardId::TRUNK).clone();
        Self { policy, matching, now, trunk, ends, head: None, reservation: None, failed: Vec::new() }
    }

    pub(super) fn term(&self, job: &Wanted) -> Term {
        Term::held_until(self.now.after(job.limit))
    }

    /// Decides without changing anything, so that a decision based on guesses can be made again.
    pub(super) fn decide(&self, racks: &mut impl Racks, job: &Wanted) -> Decision {
        let mut reservation = None;
        let verdict = self.verdict(racks, job, &mut reservation);
        Decision { verdict, reservation }
    }

    fn verdict(
        &self,
        racks: &mut impl Racks,
        job: &Wanted,
        reserved: &mut Option<Reservation>,
    ) -> Result<Placement, Wait> {
        let mut place = |job: &Wanted, when, avoid: &[Hold]| {
            matcher::place(&self.trunk, racks, &job.shape, self.matching, when, avoid)
        };
        if let (Policy::Fcfs, Some(head)) = (self.policy, &self.head) {
            return Err(Wait::Behind(head.id));
        }
        let until = self.term(job).end;
        let outlasts = |reservation: &Reservation| until > reservation.at || until == Timestamp::SOME_DAY;
        for failure in self.failed.iter().filter(|failure| Arc::ptr_eq(&failure.shape, &job.shape)) {
            if !matches!(failure.wait, Wait::WouldDelay(_)) || self.reservation.as_ref().is_some_and(outlasts)
            {
                return Err(failure.wait);
            }
        }
        let Some(placement) = place(job, When::Now { until }, &[]) else {
            let in_time =
                self.head.is_some() || place(job, When::later(Timestamp::SOME_DAY, None), &[]).is_some();
            return Err(if in_time { Wait::Resources } else { Wait::Unavailable });
        };
        let Some(head) = &self.head else { return Ok(placement) };

        let reservation = reserved.insert(self.reservation.clone().unwrap_or_else(|| {
            // Nothing is booked to start later, so what fits at one time fits at every later one.
            let first =
                self.ends.partition_point(|&end| place(head, When::later(end, head.limit), &[]).is_none());
            let at = self.ends.get(first).copied().unwrap_or(Timestamp::SOME_DAY);
            Reservation {
                at,
                witness: place(head, When::later(at, head.limit), &[]).unwrap_or_default().holds.into(),
            }
        }));
        if !outlasts(reservation) {
            return Ok(placement);
        }
        // With no known start the witness must stay put, or endless jobs could keep it from draining.
        if reservation.at < Timestamp::SOME_DAY
            && let Some(elsewhere) = place(head, When::later(reservation.at, head.limit), &placement.holds)
        {
            reservation.witness = elsewhere.holds.into();
            return Ok(placement);
        }
        place(job, When::Now { until }, &reservation.witness).ok_or(Wait::WouldDelay(head.id))
    }

    /// Takes a decision into account. The caller books a placement in the racks.
    pub(super) fn commit(&mut self, job: &Wanted, decision: &Decision) {
        self.reservation = decision.reservation.clone().or(self.reservation.take());
        match decision.verdict {
            Ok(ref placement) => {
                let term = self.term(job);
                self.trunk.book(self.trunk.graph().in_shard(&placement.holds, ShardId::TRUNK), term);
                if term.end < Timestamp::SOME_DAY {
                    self.ends.insert(self.ends.partition_point(|&end| end < term.end), term.end);
                }
            }
            Err(Wait::Behind(_)) => {}
            Err(wait) => {
                if wait == Wait::Resources {
                    self.head.get_or_insert_with(|| job.clone());
                }
                if !self
                    .failed
                    .iter()
                    .any(|known| Arc::ptr_eq(&known.shape, &job.shape) && known.wait == wait)
                {
                    self.failed.push(Failure { shape: job.shape.clone(), wait });
                }
            }
        }
    }
}
