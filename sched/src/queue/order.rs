//! The pending jobs in order, and why each waits.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Load, Round, Wait, Waits, fair};
use crate::amounts::Amounts;
use crate::job::{Attempt, JobId, Spec, Uid};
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

/// Jobs that meet the same limits and shares, so that one test speaks for all of them.
type Lane = (String, Uid, Amounts);
type Place = (Reverse<u8>, Timestamp, JobId);

impl Ticket {
    fn lane(&self) -> Lane {
        (self.spec.queue.clone(), self.user, self.spec.size.clone())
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
    /// Jobs that wait for a reason of their own are out of their lanes, and so use no depth:
    /// some until the machine is repaired, and some until any job starts or ends.
    until_repair: Siding,
    until_change: Siding,
    /// Whether the last pass moved jobs aside, and so made room for others to be looked at.
    digging: bool,
    reasons: BTreeMap<JobId, Wait>,
}

#[derive(Debug, Default)]
struct Siding {
    jobs: BTreeMap<JobId, Wait>,
    due: bool,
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
        self.lanes.entry(ticket.lane()).or_default().insert(ticket.place());
        self.tickets.insert(ticket.attempt.job, ticket);
    }

    fn remove(&mut self, job: JobId) {
        self.leave_lane(job);
        self.tickets.remove(&job);
        for waits in [&mut self.reasons, &mut self.until_repair.jobs, &mut self.until_change.jobs] {
            waits.remove(&job);
        }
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
    pub fn pending(&self) -> usize {
        self.tickets.len()
    }

    /// Follows the ledger, and tells whether another pass could now decide differently.
    pub fn apply(&mut self, event: &Event) -> bool {
        match event {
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

    /// The jobs for the next pass.
    pub fn round(&mut self, ledger: &Ledger, now: Timestamp) -> Round {
        // Recalling them too soon could hide the jobs behind them for ever.
        if !std::mem::take(&mut self.digging) {
            let due =
                [&mut self.until_repair, &mut self.until_change].into_iter().filter(|siding| siding.due);
            for (job, wait) in due.flat_map(|siding| std::mem::take(siding).jobs) {
                let Some(ticket) = self.tickets.get(&job) else { continue };
                self.lanes.entry(ticket.lane()).or_default().insert(ticket.place());
                self.reasons.insert(job, wait);
            }
        }
        self.walk(ledger, now, None)
    }

    /// The jobs that would be looked at before one, which need not have been submitted.
    pub fn ahead_of(&mut self, ledger: &Ledger, ticket: &Ticket, now: Timestamp) -> Round {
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
        let Ok(graph) = ledger.graph() else { return Round::default() };
        let (queues, depth, mut load) = (ledger.queues(), ledger.settings().depth, ledger.load().clone());
        let is_open =
            |(queue, user, size): &Lane| load.obstacle(graph, queues, (queue, *user), size).is_none();
        let open = self.lanes.iter().filter(|(lane, _)| is_open(lane));
        let mut lanes: Vec<_> = open.map(|(lane, places)| (lane, places.iter().peekable())).collect();
        let contenders = lanes.iter().map(|((queue, user, _), _)| (&**queue, *user)).collect();
        let delays = fair::delays(ledger, &contenders, now);
        let rank = |load: &Load, (queue, user, size): &Lane, &(urgency, submitted, id): &Place| {
            let delay = delays.get(&(&**queue, *user)).unwrap_or(&0);
            (urgency, load.owed(queues, queue, size).next().is_none(), submitted.0.saturating_add(*delay), id)
        };
        let mut heads: BinaryHeap<_> = (lanes.iter_mut().enumerate())
            .filter_map(|(number, (lane, places))| Some(Reverse((rank(&load, lane, places.peek()?), number))))
            .collect();

        let (mut jobs, mut slots) = (Vec::new(), BTreeMap::new());
        while let Some(Reverse((head, number))) = heads.pop().filter(|_| jobs.len() < depth) {
            let (lane @ (queue, user, size), ref mut places) = lanes[number];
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
        for (job, wait) in waits.reasons {
            let id = ticket_of(ledger, job);
            let siding = match wait {
                // An array's first element speaks for the rest.
                _ if self.reasons.contains_key(&id) || !self.tickets.contains_key(&id) => continue,
                Wait::Unavailable | Wait::Reserved(_) => &mut self.until_repair,
                Wait::Plugin(_) => &mut self.until_change,
                _ => {
                    self.reasons.insert(id, wait);
                    continue;
                }
            };
            siding.jobs.insert(id, wait);
            self.leave_lane(id);
            self.digging = true;
        }
        self.digging
            || [&self.until_repair, &self.until_change]
                .iter()
                .any(|siding| siding.due && !siding.jobs.is_empty())
    }

    /// Why a job, or an array, did not start in the last pass that looked at it.
    pub fn reason(&self, ledger: &Ledger, job: JobId) -> Option<&Wait> {
        let job = ticket_of(ledger, job);
        [&self.reasons, &self.until_repair.jobs, &self.until_change.jobs]
            .into_iter()
            .find_map(|waits| waits.get(&job))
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
