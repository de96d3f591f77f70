//! The pending jobs, and why each waits.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use smallvec::SmallVec;

use super::pod_order::Line;
use super::walk::Walk;
use super::{Round, Wait, Waits, ticket_of};
use crate::graph::Kind;
use crate::job::{JobId, Ticket, Uid, Wishes};
use crate::ledger::{Event, Job, Ledger};
use crate::matcher::Change;
use crate::time::Timestamp;

/// One user's jobs that need about the same, and so mostly wait for the same reason.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Lane {
    pub(crate) queue: String,
    pub(crate) user: Uid,
    /// The logarithm of each amount. Exact sizes would give a varied backlog a lane for each job.
    pub(crate) scale: SmallVec<[(Kind, u32); 4]>,
    /// A hash of the constraint on its nodes.
    pub(crate) constraint: u64,
    pub(crate) wishes: Wishes,
}

pub(crate) type Place = (Reverse<u8>, Timestamp, JobId);

/// Derived from the ledger, and rebuilt from it after a failover.
#[derive(Debug, Default)]
pub struct Queue {
    pub(super) tickets: BTreeMap<JobId, Ticket>,
    pub(super) lanes: BTreeMap<Lane, BTreeSet<Place>>,
    /// The jobs that no other job's end would let start. They leave their lanes until the machine or the rules change.
    set_aside: BTreeMap<JobId, Wait>,
    is_recall_due: bool,
    /// Whether the last pass set any aside, and so made room for others to be looked at.
    has_set_aside: bool,
    reasons: BTreeMap<JobId, Wait>,
    /// The last job within the depth, if the last round left some out.
    last_in_depth: Option<JobId>,
    pods: Line,
}

impl Queue {
    pub fn new(ledger: &Ledger) -> Self {
        let mut queue = Self::default();
        for ticket in ledger.active_jobs(None).filter(|job| job.is_in_line()).map(Job::ticket) {
            queue.insert(ticket);
        }
        queue
    }

    fn insert(&mut self, ticket: Ticket) {
        self.remove(ticket.attempt.job);
        if let Some(gang) = ticket.spec.gang() {
            return self.pods.insert(ticket.attempt, gang);
        }
        self.lanes.entry(ticket.lane()).or_default().insert(ticket.place());
        self.tickets.insert(ticket.attempt.job, ticket);
    }

    fn remove(&mut self, job: JobId) {
        self.pods.remove(job);
        if let Some(ticket) = self.tickets.remove(&job) {
            self.leave_lane(&ticket);
        }
        self.reasons.remove(&job);
        self.set_aside.remove(&job);
    }

    fn leave_lane(&mut self, ticket: &Ticket) {
        let lane = ticket.lane();
        let Some(places) = self.lanes.get_mut(&lane) else { return };
        places.remove(&ticket.place());
        if places.is_empty() {
            self.lanes.remove(&lane);
        }
    }

    fn put_aside(&mut self, job: JobId, wait: Wait) {
        if let Some(ticket) = self.tickets.get(&job).cloned() {
            self.leave_lane(&ticket);
            self.set_aside.insert(job, wait);
        }
    }

    /// How many jobs and arrays are pending.
    pub(crate) fn pending(&self) -> usize {
        self.tickets.len() + self.pods.len()
    }

    /// Follows the ledger, and tells whether another pass could now decide differently.
    pub fn apply(&mut self, event: &Event) -> bool {
        if matches!(event, Event::Resources(_) | Event::Installed | Event::Rules | Event::Pods) {
            self.pods.reconsider();
        }
        match event {
            Event::Pods => return self.pods.wants_a_pass(),
            Event::Queued(ticket) => self.insert(ticket.clone()),
            Event::Dequeued(job) => self.remove(*job),
            Event::Resources(Change::Marked { down: false, .. }) | Event::Installed | Event::Rules => {
                self.is_recall_due = true;
            }
            Event::Resources(Change::Released(_, term)) => self.is_recall_due |= term.end == Timestamp::NEVER,
            Event::Resources(_) => {}
            Event::Job(_) | Event::Orders(_) => return false,
        }
        true
    }

    /// Has the next round take a fresh look at the jobs that were set aside.
    pub fn reconsider(&mut self) {
        self.is_recall_due = true;
        self.has_set_aside = false;
        self.pods.reconsider();
    }

    fn recall(&mut self) {
        for (job, wait) in std::mem::take(&mut self.set_aside) {
            let Some(ticket) = self.tickets.get(&job) else { continue };
            self.lanes.entry(ticket.lane()).or_default().insert(ticket.place());
            self.reasons.insert(job, wait);
        }
    }

    /// The jobs for the next pass.
    pub fn round(&mut self, ledger: &Ledger, now: Timestamp) -> Round {
        // Recalling them too soon could hide the jobs behind them for ever.
        let has_set_aside = std::mem::take(&mut self.has_set_aside);
        if !has_set_aside && std::mem::take(&mut self.is_recall_due) {
            self.recall();
        }
        let Walk { mut round, too_large, last_in_depth } = Walk::of(self, ledger, now, None);
        self.last_in_depth = last_in_depth;
        for (job, wait) in too_large {
            self.put_aside(job, wait);
        }
        // Nothing lies behind them, and no pass follows an empty round to recall them.
        if has_set_aside && round.is_empty() {
            return self.round(ledger, now);
        }
        round.jobs.extend(self.pods.round(ledger.settings().depth));
        if round.is_empty() {
            self.reasons.clear();
        }
        round
    }

    /// The jobs that would be looked at before one, which need not have been submitted.
    pub fn ahead_of(&mut self, ledger: &Ledger, ticket: &Ticket, now: Timestamp) -> Round {
        if ticket.spec.gang().is_some() {
            return Round::default();
        }
        let is_guest = self.lanes.entry(ticket.lane()).or_default().insert(ticket.place());
        let round = Walk::of(self, ledger, now, Some(ticket)).round;
        if is_guest {
            self.leave_lane(ticket);
        }
        round
    }

    /// Takes in a pass's reasons, and tells whether to run another at once.
    pub fn note(&mut self, ledger: &Ledger, waits: Waits) -> bool {
        self.reasons.clear();
        for (job, wait) in waits.reasons {
            let Some((job, wait)) = self.pods.note(job, wait) else { continue };
            let id = ticket_of(ledger, job);
            // An array's first element speaks for the rest.
            if !self.tickets.contains_key(&id) || self.reasons.contains_key(&id) {
                continue;
            }
            if let Wait::Unavailable | Wait::Reserved(_) = wait {
                self.put_aside(id, wait);
                self.has_set_aside = true;
            } else {
                self.reasons.insert(id, wait);
            }
        }
        self.has_set_aside || (self.is_recall_due && !self.set_aside.is_empty()) || self.pods.wants_a_pass()
    }

    /// Why a job, or an array, did not start in the last pass.
    pub fn reason(&self, ledger: &Ledger, job: JobId) -> Option<Wait> {
        let job = ticket_of(ledger, job);
        let known = self.reasons.get(&job).or(self.set_aside.get(&job)).or_else(|| self.pods.reason(job));
        known.cloned().or_else(|| self.unseen_reason(job))
    }

    /// For a job that the pass did not get to. Labels that keep the first of its lane from every node do so to it too.
    fn unseen_reason(&self, job: JobId) -> Option<Wait> {
        let ticket = self.tickets.get(&job)?;
        let (_, _, first) = self.lanes.get(&ticket.lane())?.first()?;
        if let Some(wait @ Wait::Plugin(_)) = self.reasons.get(first) {
            return Some(wait.clone());
        }
        [*first].into_iter().chain(self.last_in_depth).find(|&other| other != job).map(Wait::Behind)
    }
}
