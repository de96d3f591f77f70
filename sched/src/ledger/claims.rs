//! Preemption. The victims stop, and what they free is kept for the preemptor, which starts as soon as it is all there.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Event, Grant, Job, Ledger, Preemption};
use crate::amounts::Amounts;
use crate::graph::Hold;
use crate::job::{Attempt, JobId, Outcome, State};
use crate::queue::Ticket;
use crate::shard::Change;
use crate::time::{Term, Timestamp, When};

/// A grant that must wait. It is booked as a reservation, which no other grant may overlap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Claim {
    pub(super) grant: Grant,
    pub(super) term: Term,
    pub(super) size: Amounts,
    pub(super) victims: Vec<Attempt>,
    /// When to give up, and plan again without the jobs that have not left.
    pub(super) deadline: Timestamp,
}

/// A job that holds resources, as a trial or a plugin sees it.
#[derive(Clone, Debug)]
pub(crate) struct Holder {
    pub(crate) ticket: Ticket,
    pub(crate) standing: Standing,
    pub(crate) started: Option<Timestamp>,
    pub(crate) term: Term,
    /// Tidy.
    pub(crate) holds: Vec<Hold>,
    pub(crate) size: Amounts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Claiming,
    Running,
    /// Since this time.
    Stopping(Timestamp),
}

impl Ledger {
    pub(crate) fn holders(&self) -> impl Iterator<Item = Holder> {
        let ids = self.holding.iter().map(|(_, id)| id).chain(&self.claims);
        ids.filter_map(|id| self.holder(self.active.get(id)?))
    }

    pub(super) fn holder(&self, job: &Job) -> Option<Holder> {
        let (standing, term, size, mut holds) = match (&job.run, &job.claim) {
            (Some(run), _) => {
                let standing = run.stopped.map_or(Standing::Running, Standing::Stopping);
                (standing, run.term, &run.size, self.holds_of(job).collect())
            }
            (None, Some(claim)) => (Standing::Claiming, claim.term, &claim.size, claim.grant.holds.clone()),
            (None, None) => return None,
        };
        self.graph().ok()?.tidy(&mut holds);
        Some(Holder { ticket: job.ticket(), standing, started: job.started, term, holds, size: size.clone() })
    }

    pub(crate) fn lowest_urgency(&self) -> Option<u8> {
        self.holding.first().map(|(urgency, _)| *urgency)
    }

    /// Evicts nobody unless the whole grant fits once the victims, and the jobs that are stopping, are gone.
    pub(super) fn preempt(&mut self, Preemption { grant, victims }: &Preemption) -> Result<(), String> {
        let mut machine = self.machine().map_err(|refusal| refusal.to_string())?.clone();
        let (doomed, mut found) = (BTreeSet::from_iter(victims), 0);
        for job in self.holding.iter().filter_map(|(_, id)| self.active.get(id)) {
            let is_victim = doomed.contains(&job.attempt());
            found += usize::from(is_victim && job.state == State::Running);
            if let Some(holder) =
                (is_victim || job.state == State::Completing).then(|| self.holder(job)).flatten()
            {
                machine.release(&holder.holds, holder.term);
            }
        }
        if !self.settings.preempt || found != victims.len() {
            return Err("preemption is off, or a victim is not running".into());
        }
        let (id, size) = (grant.attempt.job, self.vet(grant, &machine)?.size);

        self.bear(id);
        let (name, now, grace) = (self.name_of(id), self.now, self.settings.preempt_grace);
        for &victim in victims {
            self.run(victim).into_iter().for_each(|run| run.grace = Some(grace));
            self.conclude(victim, Outcome::Preempted, Some(format!("preempted by job {name}")));
            self.move_end(victim, now);
        }
        let Some(job) = self.active.get_mut(&id) else { return Ok(()) };
        let deadline = now.after(Some(self.settings.patience()));
        let term = Term { start: Some(now), end: deadline.after(job.spec.limit) };
        let (grant, victims) = (grant.clone(), victims.clone());
        let booking = Change::Booked(grant.holds.clone(), term);
        job.claim = Some(Box::new(Claim { grant, term, size: size.clone(), victims, deadline }));
        self.claims.insert(id);
        self.count(id, &size, true);
        self.change(booking);
        self.events.push(Event::Dequeued(id));
        if let Some(text) = self.job(id).ok().and_then(|job| self.obstacle(job)) {
            self.note(id, text);
        }
        Ok(())
    }

    /// The caller tells the queue.
    pub(super) fn drop_claim(&mut self, id: JobId) -> Option<Grant> {
        let claim = self.active.get_mut(&id)?.claim.take()?;
        self.claims.remove(&id);
        self.count(id, &claim.size, false);
        self.release(claim.grant.holds.clone(), claim.term);
        Some(claim.grant)
    }

    /// Starts each preemptor whose resources have come free, and gives up on those that will not.
    pub(super) fn review_claims(&mut self) {
        for id in self.claims.clone() {
            let claim = self.active.get(&id).and_then(|job| Some((job.claim.as_ref()?, job.spec.limit)));
            let (Some((claim, limit)), Some(machine)) = (claim, &mut self.machine) else { continue };
            let holds = &claim.grant.holds;
            machine.release(holds, claim.term);
            let [now, ever] =
                [When::Now { until: self.now.after(limit) }, When::later(Timestamp::SOME_DAY, None)]
                    .map(|when| machine.obstacle(holds, when).is_none());
            machine.book(holds, claim.term);
            if !now && ever && self.now < claim.deadline {
                continue;
            }
            if let Some(Err(why)) = self.drop_claim(id).map(|grant| self.grant(&grant)) {
                self.note(id, format!("gave up on the resources that were kept for it: {why}"));
                self.line_up(id);
            }
        }
    }
}
