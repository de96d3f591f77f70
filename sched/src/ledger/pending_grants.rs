//! Preemption. The victims stop, and what they free is kept for the preemptor, which starts as soon as it is all there.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Event, Grant, Job, Ledger, Preemption};
use crate::graph::{Amounts, Hold, VertexId};
use crate::job::{Attempt, JobId, Outcome, Spec, State, Ticket};
use crate::matcher::{Change, Machine};
use crate::plugin::Site;
use crate::pods::Gang;
use crate::policy::Settings;
use crate::time::{Term, Timestamp, When};
use crate::version::Version;

/// A grant that must wait. It is booked as a reservation, which no other grant may overlap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Claim {
    pub(super) grant: Grant,
    pub(super) term: Term,
    pub(super) size: Amounts,
    pub(super) victims: Vec<Attempt>,
    /// Those that must have left even though they hold nothing of its grant.
    pub(super) neighbours: Vec<Attempt>,
    /// When to give up, and plan again without the jobs that have not left.
    pub(super) deadline: Timestamp,
}

/// Why a claim had to wait when it was last looked at. While that stands, nothing else needs a look.
#[derive(Clone, Copy, Debug)]
pub(super) struct Blocked {
    /// One of its holds that another job has.
    hold: Hold,
    /// The machine's at the time.
    losses: u64,
}

/// Only what is held is in the way of this period, and no reservation is.
const THIS_INSTANT: When = When::Now { until: Timestamp(0) };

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

impl Holder {
    /// A job that has been stopping for too long is not counted on any more.
    pub(crate) fn is_leaving(&self, settings: &Settings, now: Timestamp) -> bool {
        matches!(self.standing, Standing::Stopping(since) if now < since.after(Some(settings.patience_with(&self.ticket.spec))))
    }
}

impl Ledger {
    pub(crate) fn holders(&self) -> impl Iterator<Item = Holder> {
        let ids = self.holding.iter().map(|(_, id)| id).chain(&self.claims);
        ids.filter_map(|id| self.holder(self.active.get(id)?))
    }

    /// Some holders: all that stop or preempt, and all on the first nodes that have the least important jobs.
    pub(crate) fn sample_holders(&self, nodes: usize, suits: impl Fn(VertexId) -> bool) -> Vec<Holder> {
        let of_urgency = |urgency| self.holding.range((urgency, JobId(0))..=(urgency, JobId(u64::MAX)));
        let youngest_first = (0..=Spec::MAX_URGENCY).flat_map(|urgency| of_urgency(urgency).rev());
        let jobs = youngest_first.filter_map(|(_, id)| self.active.get(id));
        let mut chosen = BTreeSet::new();
        for job in jobs.filter(|job| job.state == State::Running) {
            chosen.extend(job.held_nodes().filter(|&node| suits(node)));
            if chosen.len() >= nodes {
                break;
            }
        }
        let attempts = chosen.iter().filter_map(|id| self.nodes.get(id)).flat_map(|node| &node.attempts);
        let others = self.stopping.iter().chain(&self.claims).copied();
        let ids = BTreeSet::from_iter(attempts.map(|attempt| attempt.job).chain(others));
        ids.iter().filter_map(|id| self.holder(self.active.get(id)?)).collect()
    }

    pub(crate) fn holder(&self, job: &Job) -> Option<Holder> {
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
        let (doomed, mut found, mut load, mut leaving) =
            (BTreeSet::from_iter(victims), 0, self.load.clone(), Vec::new());
        let ids = victims.iter().map(|victim| &victim.job).chain(&self.stopping);
        let jobs = ids.filter_map(|id| self.active.get(id));
        for job in BTreeMap::from_iter(jobs.map(|job| ((job.spec.urgency, job.id), job))).into_values() {
            let is_victim = doomed.contains(&job.attempt());
            found += usize::from(is_victim && job.state == State::Running);
            let Some(holder) =
                (is_victim || job.state == State::Completing).then(|| self.holder(job)).flatten()
            else {
                continue;
            };
            machine.release(&holder.holds, holder.term);
            load.remove(&job.spec.queue, job.user, &holder.size);
            leaving.extend((is_victim || holder.is_leaving(&self.settings, self.now)).then_some(holder));
        }
        let is_pods = self.active.get(&grant.attempt.job).is_some_and(|job| job.spec.gang().is_some());
        if !(self.settings.preempt || is_pods) || found != victims.len() {
            return Err("preemption is off, or a victim is not running".into());
        }
        let (id, size) = (grant.attempt.job, self.vet(grant, &machine, &load)?.size);
        let neighbours = self.neighbours(grant, &leaving);

        self.bear(id);
        let (name, now, grace) = (self.name_of(id), self.now, self.settings.preempt_grace);
        for &victim in victims {
            self.run(victim).into_iter().for_each(|run| run.grace = Some(grace));
            self.conclude(victim, Outcome::Preempted, Some(format!("preempted by job {name}")));
            // No signal reaches an allocation without processes, so it has the grace to be released in.
            let has_grace =
                self.version >= Version(2) && self.job(victim.job).is_ok_and(|job| job.spec.key().is_some());
            self.move_end(victim, if has_grace { now.after(Some(grace)) } else { now });
        }
        let specs = victims.iter().filter_map(|victim| Some(&self.active.get(&victim.job)?.spec));
        let patience = specs.map(|spec| self.settings.patience_with(spec)).max();
        let deadline = now.after(patience.or(Some(self.settings.patience())));
        let Some(job) = self.active.get_mut(&id) else { return Ok(()) };
        let term = Term { start: Some(now), end: deadline.after(job.spec.limit) };
        let (grant, victims) = (grant.clone(), victims.clone());
        let booking = Change::Booked(grant.holds.clone(), term);
        job.claim = Some(Box::new(Claim { grant, term, size: size.clone(), victims, neighbours, deadline }));
        self.claims.insert(id);
        self.count(id, &size, true);
        self.change(booking);
        self.events.push(Event::Dequeued(id));
        // The job's events store this wording.
        if let Some(text) = self.job(id).ok().and_then(|job| Some(self.obstacle(job)?.text)) {
            self.note(id, text);
        }
        Ok(())
    }

    /// Those of some jobs that a grant's `--avoid`, or their own, may keep it from sharing a rack with.
    fn neighbours(&self, grant: &Grant, leaving: &[Holder]) -> Vec<Attempt> {
        let (Ok(graph), Ok(job)) = (self.graph(), self.find(grant.attempt.job)) else { return Vec::new() };
        if let Some(ours) = job.spec.gang() {
            let matters = |theirs: &Gang| ours.minds_others() || theirs.minds_others();
            let clashing = leaving.iter().filter(|other| other.ticket.spec.gang().is_some_and(matters));
            return clashing.map(|other| other.ticket.attempt).collect();
        }
        let racks = |holds: &[Hold]| {
            BTreeSet::from_iter(
                graph.nodes_of(holds.iter().copied()).into_iter().map(|node| Site::of(graph, node).rack),
            )
        };
        let ours = racks(&grant.holds);
        let shares_labels = |other: &&Holder| self.version < Version(2) || other.ticket.user == job.user;
        let clashing = leaving
            .iter()
            .filter(shares_labels)
            .filter(|other| job.spec.wishes.clash(&other.ticket.spec.wishes));
        clashing
            .filter(|other| !ours.is_disjoint(&racks(&other.holds)))
            .map(|other| other.ticket.attempt)
            .collect()
    }

    /// The caller tells the queue.
    pub(super) fn drop_claim(&mut self, id: JobId) -> Option<Grant> {
        let claim = self.active.get_mut(&id)?.claim.take()?;
        self.claims.remove(&id);
        self.blocked.remove(&id);
        self.count(id, &claim.size, false);
        self.release(claim.grant.holds.clone(), claim.term);
        Some(claim.grant)
    }

    /// Starts each preemptor whose way is clear, and gives up on those whose way will not be.
    pub(super) fn review_claims(&mut self) {
        for id in self.claims.clone() {
            let verdict = match self.prospect(id) {
                Some(Prospect::Clear) => self.drop_claim(id).map_or(Ok(()), |grant| self.grant(&grant)),
                Some(Prospect::Hopeless(why)) => Err(why.to_owned()),
                None => continue,
            };
            if let Err(why) = verdict {
                self.note(id, format!("gave up on the resources that were kept for it: {why}"));
                self.line_up(id);
            }
        }
    }

    /// `None` while it is worth waiting.
    fn prospect(&mut self, id: JobId) -> Option<Prospect> {
        let (job, machine) = (self.active.get(&id)?, self.machine.as_mut()?);
        let Claim { grant, term, size, neighbours, deadline, .. } = job.claim.as_deref()?;
        let is_held = |machine: &Machine, hold: Hold| machine.obstacle(&[hold], THIS_INSTANT).is_some();
        let stands = |known: &Blocked| known.losses == machine.losses && is_held(machine, known.hold);
        if self.now < *deadline && self.blocked.get(&id).is_some_and(stands) {
            return None;
        }
        // Victims tend to leave in order, so by the time that the middle one has, half of them have.
        let held = Vec::from_iter(grant.holds.iter().copied().filter(|&hold| is_held(machine, hold)));
        if let Some(&hold) = held.get(held.len() / 2) {
            self.blocked.insert(id, Blocked { hold, losses: machine.losses });
        }
        machine.release(&grant.holds, *term);
        let [now, ever] =
            [When::Now { until: self.now.after(job.spec.limit) }, When::later(Timestamp::SOME_DAY, None)]
                .map(|when| machine.obstacle(&grant.holds, when).is_none());
        machine.book(&grant.holds, *term);
        let is_within_limits = || {
            let mut load = self.load.clone();
            load.remove(&job.spec.queue, job.user, size);
            load.reached(&self.queues, (&job.spec.queue, job.user), size).is_none()
        };
        let has_left =
            |other: &Attempt| self.active.get(&other.job).is_none_or(|job| job.attempt() != *other);
        if now && neighbours.iter().all(has_left) && is_within_limits() {
            return Some(Prospect::Clear);
        }
        let ends =
            [(!ever, "some are unavailable"), (*deadline <= self.now, "the jobs in its way have not left")];
        ends.into_iter().find(|(holds, _)| *holds).map(|(_, why)| Prospect::Hopeless(why))
    }
}

enum Prospect {
    Clear,
    Hopeless(&'static str),
}
