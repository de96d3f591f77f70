//! The pending jobs in order, and why each waits.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::pods::Line;
use super::{Load, Round, Wait, Waits, fair};
use crate::amounts::Amounts;
use crate::job::{Attempt, JobId, Spec, Uid, Wishes};
use crate::ledger::{Event, Job, Ledger};
use crate::shard::Change;
use crate::time::Timestamp;

/// A pending job, or all the elements of an array that have yet to start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    pub attempt: Attempt,
    pub(crate) user: Uid,
    pub(crate) spec: Arc<Spec>,
    pub(crate) submitted: Timestamp,
    /// The array that it is, or is an element of.
    pub(crate) array: Option<JobId>,
}

/// Jobs that meet the same limits, shares and plugins, so that one test speaks for all of them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Lane {
    queue: String,
    user: Uid,
    size: Amounts,
    wishes: Wishes,
}

type Place = (Reverse<u8>, Timestamp, JobId);

impl Ticket {
    fn lane(&self) -> Lane {
        let Spec { queue, size, wishes, .. } = &*self.spec;
        Lane { queue: queue.clone(), user: self.user, size: size.clone(), wishes: wishes.clone() }
    }

    fn place(&self) -> Place {
        (Reverse(self.spec.urgency), self.submitted, self.attempt.job)
    }
}

/// Derived from the ledger, and rebuilt from it after a failover.
#[derive(Debug, Default)]
pub struct Queue {
    tickets: BTreeMap<JobId, Ticket>,
    lanes: BTreeMap<Lane, BTreeSet<Place>>,
    /// Those that wait for a reason of their own use no depth. Jobs are set aside until the machine is
    /// repaired. Whole lanes are until any job starts or ends, which is too often to go through their jobs.
    until_repair: Siding<JobId>,
    until_change: Siding<Lane>,
    /// Whether the last pass set any aside, and so made room for others to be looked at.
    digging: bool,
    reasons: BTreeMap<JobId, Wait>,
    pods: Line,
}

#[derive(Debug)]
struct Siding<K> {
    waits: BTreeMap<K, Wait>,
    due: bool,
}

impl<K> Default for Siding<K> {
    fn default() -> Self {
        Self { waits: BTreeMap::new(), due: false }
    }
}

impl<K> Siding<K> {
    fn is_due(&self) -> bool {
        self.due && !self.waits.is_empty()
    }

    fn recall(&mut self) -> BTreeMap<K, Wait> {
        if self.due { std::mem::take(self).waits } else { BTreeMap::new() }
    }
}

impl Queue {
    pub fn new(ledger: &Ledger) -> Self {
        let mut queue = Self::default();
        ledger
            .active_jobs(None)
            .filter(|job| job.is_in_line())
            .map(Job::ticket)
            .for_each(|ticket| queue.insert(ticket));
        queue
    }

    fn insert(&mut self, ticket: Ticket) {
        self.remove(ticket.attempt.job);
        if let Some(gang) = ticket.spec.gang() {
            return self.pods.insert(ticket.attempt, gang);
        }
        self.until_change.waits.remove(&ticket.lane());
        self.lanes.entry(ticket.lane()).or_default().insert(ticket.place());
        self.tickets.insert(ticket.attempt.job, ticket);
    }

    fn remove(&mut self, job: JobId) {
        self.pods.remove(job);
        self.leave_lane(job);
        self.tickets.remove(&job);
        self.reasons.remove(&job);
        self.until_repair.waits.remove(&job);
    }

    fn leave_lane(&mut self, job: JobId) {
        let Some(ticket) = self.tickets.get(&job) else { return };
        let lane = ticket.lane();
        if self.lanes.get_mut(&lane).is_some_and(|places| places.remove(&ticket.place()) && places.is_empty())
        {
            self.lanes.remove(&lane);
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
                (self.until_repair.due, self.until_change.due) = (true, true);
            }
            Event::Resources(change) => {
                self.until_repair.due |=
                    matches!(change, Change::Released(_, term) if term.end == Timestamp::NEVER);
                self.until_change.due = true;
            }
            Event::Job(_) | Event::Orders(_) => return false,
        }
        true
    }

    /// Has the next round take a fresh look at the jobs that were set aside.
    pub fn reconsider(&mut self) {
        (self.until_repair.due, self.until_change.due, self.digging) = (true, true, false);
        self.pods.reconsider();
    }

    /// The jobs for the next pass.
    pub fn round(&mut self, ledger: &Ledger, now: Timestamp) -> Round {
        // Recalling them too soon could hide the jobs behind them for ever.
        let was_digging = std::mem::take(&mut self.digging);
        if !was_digging {
            self.until_change.recall();
            for (job, wait) in self.until_repair.recall() {
                let Some(ticket) = self.tickets.get(&job) else { continue };
                self.lanes.entry(ticket.lane()).or_default().insert(ticket.place());
                self.reasons.insert(job, wait);
            }
        }
        let mut round = self.walk(ledger, now, None);
        // Nothing lies behind them, and no pass follows an empty round to recall them.
        if was_digging && round.is_empty() {
            return self.round(ledger, now);
        }
        round.0.extend(self.pods.round(ledger.settings().depth));
        round
    }

    /// The jobs that would be looked at before one, which need not have been submitted.
    pub fn ahead_of(&mut self, ledger: &Ledger, ticket: &Ticket, now: Timestamp) -> Round {
        if ticket.spec.gang().is_some() {
            return Round::default();
        }
        let (lane, place) = (ticket.lane(), ticket.place());
        let is_guest = self.lanes.entry(lane.clone()).or_default().insert(place);
        let round = self.walk(ledger, now, Some(ticket.attempt.job));
        if self
            .lanes
            .get_mut(&lane)
            .is_some_and(|places| is_guest && places.remove(&place) && places.is_empty())
        {
            self.lanes.remove(&lane);
        }
        round
    }

    /// Merges the lanes that no limit holds back: by urgency, then guarantee, then age less fair-share delay.
    fn walk(&self, ledger: &Ledger, now: Timestamp, stop: Option<JobId>) -> Round {
        let (queues, depth, mut load) = (ledger.queues(), ledger.settings().depth, ledger.load().clone());
        let is_open = |lane @ Lane { queue, user, size, .. }: &Lane| {
            let is_shut = self.until_change.waits.get(lane).is_some_and(|_| stop.is_none());
            !is_shut && ledger.is_worth_a_look((queue, *user), size)
        };
        let open = self.lanes.iter().filter(|(lane, _)| is_open(lane));
        let mut lanes: Vec<_> = open.map(|(lane, places)| (lane, places.iter().peekable())).collect();
        let contenders = lanes.iter().map(|(Lane { queue, user, .. }, _)| (&**queue, *user)).collect();
        let delays = fair::delays(ledger, &contenders, now);
        let rank = |load: &Load, Lane { queue, user, size, .. }: &Lane, &(urgency, submitted, id): &Place| {
            let delay = delays.get(&(&**queue, *user)).unwrap_or(&0);
            (urgency, load.owed(queues, queue, size).next().is_none(), submitted.0.saturating_add(*delay), id)
        };
        let mut heads: BinaryHeap<_> = (lanes.iter_mut().enumerate())
            .filter_map(|(number, (lane, places))| Some(Reverse((rank(&load, lane, places.peek()?), number))))
            .collect();

        let (mut jobs, mut slots) = (Vec::new(), BTreeMap::new());
        while let Some(Reverse((head, number))) = heads.pop().filter(|_| jobs.len() < depth) {
            let (lane @ Lane { queue, user, size, .. }, ref mut places) = lanes[number];
            // The jobs before it may have used up the guarantee that it was ranked by.
            if let Some(&(_, _, id)) = places.next_if(|place| rank(&load, lane, place) == head) {
                let before = jobs.len();
                match self.tickets.get(&id) {
                    Some(ticket) if Some(id) != stop => {
                        jobs.extend(turn(ledger, ticket, &mut slots, depth - before, stop))
                    }
                    _ => break,
                }
                for _ in (before..jobs.len()).take_while(|_| !head.1) {
                    load.add(queue, *user, size);
                }
                if stop.is_some_and(|stop| ticket_of(ledger, stop) == id) {
                    break;
                }
            }
            heads.extend(places.peek().map(|place| Reverse((rank(&load, lane, place), number))));
        }
        Round(jobs)
    }

    /// Takes in a pass's reasons, and tells whether to run another at once.
    pub fn note(&mut self, ledger: &Ledger, waits: Waits) -> bool {
        self.reasons.clear();
        let mut lanes = BTreeMap::<Lane, Option<Wait>>::new();
        let any_closes = waits.reasons.iter().any(|(_, wait)| wait.passes_with_jobs());
        for (job, wait) in
            Vec::from_iter(waits.reasons.into_iter().filter_map(|(job, wait)| self.pods.note(job, wait)))
        {
            let id = ticket_of(ledger, job);
            // An array's first element speaks for the rest.
            let Some(ticket) = self.tickets.get(&id).filter(|_| !self.reasons.contains_key(&id)) else {
                continue;
            };
            if let Wait::Unavailable | Wait::Reserved(_) = wait {
                self.until_repair.waits.insert(id, wait);
                self.leave_lane(id);
                self.digging = true;
                continue;
            }
            // A lane stays open for any job in it that is waiting its turn.
            if any_closes {
                lanes
                    .entry(ticket.lane())
                    .or_insert_with(|| Some(wait.clone()))
                    .take_if(|_| !wait.passes_with_jobs());
            }
            self.reasons.insert(id, wait);
        }
        for (lane, wait) in lanes.into_iter().filter_map(|(lane, wait)| Some((lane, wait?))) {
            self.until_change.waits.insert(lane, wait);
            self.digging = true;
        }
        self.digging || self.until_repair.is_due() || self.until_change.is_due() || self.pods.wants_a_pass()
    }

    /// Why a job, or an array, did not start in the last pass that looked at it.
    pub fn reason(&self, ledger: &Ledger, job: JobId) -> Option<&Wait> {
        let job = ticket_of(ledger, job);
        let its_lanes = || self.until_change.waits.get(&self.tickets.get(&job)?.lane());
        self.reasons
            .get(&job)
            .or(self.until_repair.waits.get(&job))
            .or_else(its_lanes)
            .or_else(|| self.pods.reason(job))
    }
}

/// An unborn element goes by its array's.
fn ticket_of(ledger: &Ledger, job: JobId) -> JobId {
    ledger.array_of(job).filter(|_| ledger.job(job).is_err()).map_or(job, |array| array.id)
}

/// The attempts that a ticket stands for, as far as its array's throttle allows. `slots` is what each has left.
fn turn(
    ledger: &Ledger,
    ticket: &Ticket,
    slots: &mut BTreeMap<JobId, usize>,
    most: usize,
    stop: Option<JobId>,
) -> impl Iterator<Item = Attempt> + use<> {
    let array = ticket.array.and_then(|id| Some((id, ledger.job(id).ok()?.array.as_deref()?)));
    let (alone, elements) = match array {
        None => (Some(ticket.attempt), Vec::new()),
        Some((id, array)) => {
            let slots = slots.entry(id).or_insert_with(|| array.slots());
            let first = |job| Attempt { job, number: 1 };
            let elements: Vec<_> = match id == ticket.attempt.job {
                true => array
                    .unborn(None)
                    .take_while(|&job| Some(job) != stop)
                    .take(most.min(*slots))
                    .map(first)
                    .collect(),
                false => [ticket.attempt].into_iter().take(*slots).collect(),
            };
            *slots -= elements.len();
            (None, elements)
        }
    };
    alone.into_iter().chain(elements)
}
