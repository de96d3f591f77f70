//! Choosing the jobs of one pass. The lanes are merged by urgency, then guarantee, then age less fair-share delay.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use super::{Lane, PassJobs, PendingReason, Queue, SortKey, fair};
use crate::graph::ResourceType;
use crate::job::{Attempt, JobId, QueuedJob, Uid};
use crate::ledger::Ledger;
use crate::policy::{RunningTotals, ancestors};
use crate::time::Timestamp;

/// What one walk through the queue found.
#[derive(Default)]
pub(super) struct Walk {
    pub(super) jobs_for_pass: PassJobs,
    /// The jobs that a limit would hold back even if nothing ran.
    pub(super) too_large: Vec<(JobId, PendingReason)>,
    /// The last job within the depth, if there are more.
    pub(super) last_in_depth: Option<JobId>,
}

/// How a job stands with the limits of its queues.
enum QueueUse<'a> {
    Within,
    /// Its queue is stopped, or runs as many jobs as it may. So its whole lane waits.
    Stopped,
    TooLarge(String),
    Over(First<'a>),
}

/// The first job that waits for room under one limit. Later jobs may not delay it, or small ones would starve it.
struct First<'a> {
    job: JobId,
    queue: &'a str,
    user: Option<Uid>,
    kind: ResourceType,
    /// How much of that kind must come free.
    lacks: u64,
    /// When that is planned to happen. It costs a look at every running job, and is seldom needed.
    start: OnceCell<Timestamp>,
}

type Rank = (Reverse<u8>, bool, u64, JobId);

struct Walker<'a> {
    queue: &'a Queue,
    ledger: &'a Ledger,
    now: Timestamp,
    /// The job to stop at, for a forecast.
    stop: Option<&'a QueuedJob>,
    /// The ledger's, with the jobs so far that their queues' guarantees cover.
    load: RunningTotals,
    delays: BTreeMap<(&'a str, Uid), u64>,
    firsts: Vec<First<'a>>,
    /// How many more elements of each array may start.
    slots: BTreeMap<JobId, usize>,
    walk: Walk,
}

impl Walk {
    pub(super) fn of(queue: &Queue, ledger: &Ledger, now: Timestamp, stop: Option<&QueuedJob>) -> Self {
        let mut walker = Walker {
            queue,
            ledger,
            now,
            stop,
            load: ledger.running_totals().clone(),
            delays: BTreeMap::new(),
            firsts: Vec::new(),
            slots: BTreeMap::new(),
            walk: Self::default(),
        };
        walker.merge();
        walker.walk
    }
}

impl<'a> Walker<'a> {
    fn job_at(&self, &(_, _, id): &SortKey) -> Option<&'a QueuedJob> {
        self.stop.filter(|stop| stop.attempt.job == id).or_else(|| self.queue.jobs.get(&id))
    }

    fn rank(&self, queued: &QueuedJob) -> Rank {
        let spec = &queued.spec;
        let delay = self.delays.get(&(&*spec.queue, queued.user)).copied().unwrap_or(0);
        let is_owed = self.load.owed(self.ledger.queues(), &spec.queue, &spec.size).next().is_some();
        (Reverse(spec.urgency), !is_owed, queued.submitted.0.saturating_add(delay), queued.attempt.job)
    }

    fn looked_at(&self) -> usize {
        self.walk.jobs_for_pass.jobs.len() + self.walk.jobs_for_pass.held_back.len()
    }

    /// Takes `queue.depth` jobs. Past those, each lane gets its part of as many again, so that jobs which wait for
    /// one resource do not hide those that need another.
    fn merge(&mut self) {
        let depth = self.ledger.settings().depth;
        let is_open = |places: &BTreeSet<SortKey>| {
            let first = places.first().and_then(|place| self.job_at(place));
            first.is_some_and(|queued| !matches!(self.standing(queued), QueueUse::Stopped))
        };
        let open = self.queue.lanes.iter().filter(|(_, places)| is_open(places));
        let mut lanes = Vec::from_iter(open.map(|(lane, places)| (lane, places.iter().peekable(), 0)));
        let contenders = lanes.iter().map(|(Lane { queue, user, .. }, ..)| (&**queue, *user)).collect();
        self.delays = fair::delays(self.ledger, &contenders, self.now);
        let per_lane = (depth / lanes.len().max(1)).max(1);
        let per_user = depth.div_ceil(contenders.len().max(1));
        let mut past_depth = BTreeMap::<(&str, Uid), usize>::new();

        let mut heads = BinaryHeap::new();
        for (number, (_, places, _)) in lanes.iter_mut().enumerate() {
            let first = places.peek().and_then(|place| self.job_at(place));
            heads.extend(first.map(|queued| Reverse((self.rank(queued), number))));
        }
        while let Some(Reverse((rank, number))) = heads.pop() {
            let (lane, places, taken) = &mut lanes[number];
            let Some(queued) = places.peek().and_then(|place| self.job_at(place)) else { continue };
            // The jobs before it may have used up the guarantee that it was ranked by.
            if self.rank(queued) != rank {
                heads.push(Reverse((self.rank(queued), number)));
                continue;
            }
            let before = self.looked_at();
            let mut room = depth.saturating_sub(before);
            let mut extra = None;
            if room == 0 {
                if self.stop.is_some() {
                    return;
                }
                let last = self.walk.jobs_for_pass.jobs.last().map(|last| last.job);
                self.walk.last_in_depth = self.walk.last_in_depth.or(last);
                let used = past_depth.entry((&lane.queue, lane.user)).or_default();
                room = per_lane.saturating_sub(*taken).min(per_user.saturating_sub(*used));
                extra = Some(used);
            }
            if room == 0 {
                continue;
            }
            let lane_goes_on = self.take(queued, room);
            if self.stop.is_some_and(|stop| queued_id_of(self.ledger, stop.attempt.job) == queued.attempt.job)
            {
                return;
            }
            let count = self.looked_at() - before;
            *taken += count;
            if let Some(used) = extra {
                *used += count;
            }
            let (_, is_beyond_guarantee, ..) = rank;
            for _ in (0..count).take_while(|_| !is_beyond_guarantee) {
                self.load.add(&lane.queue, lane.user, &queued.spec.size);
            }
            places.next();
            let next = places.peek().and_then(|place| self.job_at(place)).filter(|_| lane_goes_on);
            heads.extend(next.map(|queued| Reverse((self.rank(queued), number))));
        }
    }

    /// Adds up to so many of a ticket's attempts to the round. Tells whether later jobs of its lane need a look.
    fn take(&mut self, queued: &'a QueuedJob, most: usize) -> bool {
        let id = queued.attempt.job;
        let array = queued.array.and_then(|id| Some((id, self.ledger.job(id).ok()?.array.as_deref()?)));
        let slots = array.map_or(1, |(id, array)| *self.slots.entry(id).or_insert_with(|| array.slots()));
        if slots == 0 {
            return true;
        }
        match self.standing(queued) {
            QueueUse::Within => {}
            QueueUse::Stopped => return false,
            QueueUse::TooLarge(why) => {
                self.walk.too_large.push((id, PendingReason::Limit(why)));
                return true;
            }
            QueueUse::Over(first) => {
                let key = |own: &First<'a>| (own.queue, own.user, own.kind);
                if !self.firsts.iter().any(|known| key(known) == key(&first)) {
                    self.firsts.push(first);
                }
                return false;
            }
        }
        if let Some(first) = self.firsts.iter().find(|first| self.would_delay(queued, first)) {
            self.walk.jobs_for_pass.held_back.push((id, PendingReason::WouldDelay(first.job)));
            return true;
        }
        let stop = self.stop.map(|stop| stop.attempt.job);
        let jobs = &mut self.walk.jobs_for_pass.jobs;
        let before = jobs.len();
        match array {
            _ if stop == Some(id) => {}
            Some((own, array)) if own == id => {
                let elements = array.unstarted(None).take_while(|&job| Some(job) != stop);
                jobs.extend(elements.take(most.min(slots)).map(|job| Attempt { job, number: 1 }));
            }
            _ => jobs.push(queued.attempt),
        }
        if let Some((id, _)) = array {
            self.slots.insert(id, slots - (jobs.len() - before));
        }
        true
    }

    fn standing(&self, queued: &'a QueuedJob) -> QueueUse<'a> {
        let ledger = self.ledger;
        let size = &queued.spec.size;
        let job = (&*queued.spec.queue, queued.user);
        if ledger.is_worth_a_look(job, size) {
            return QueueUse::Within;
        }
        let queues = ledger.queues();
        let is_stopped = queues.over(job.0).any(|(_, rules)| rules.stopped);
        let Some(graph) = ledger.graph().ok().filter(|_| !is_stopped) else { return QueueUse::Stopped };
        let mut first: Option<First<'a>> = None;
        for (queue, user) in ledger.running_totals().all_reached(queues, job, size) {
            let Ok(cap) = queues.get(queue).map(|rules| rules.cap(user)) else { continue };
            let tally = ledger.running_totals().tally(queue, user);
            if cap.jobs.is_some_and(|most| tally.jobs >= most) {
                return QueueUse::Stopped;
            }
            let Some((kind, most)) = cap.amounts.passed_by(&tally.amounts, size) else { continue };
            // A job that its own user's limit holds back keeps no other user's waiting.
            if first.as_ref().is_none_or(|first| first.user.is_none() && user.is_some()) {
                let lacks = tally.amounts.get(kind).saturating_add(size.get(kind)) - most;
                first =
                    Some(First { job: queued.attempt.job, queue, user, kind, lacks, start: OnceCell::new() });
            }
        }
        match RunningTotals::default().obstacle(graph, queues, job, size) {
            Some(why) => QueueUse::TooLarge(why),
            None => first.map_or(QueueUse::Stopped, QueueUse::Over),
        }
    }

    fn would_delay(&self, queued: &QueuedJob, first: &First<'_>) -> bool {
        let spec = &queued.spec;
        let counts = first.user.is_none_or(|user| user == queued.user)
            && spec.size.get(first.kind) > 0
            && ancestors(&spec.queue).any(|name| name == first.queue);
        let start = || self.ledger.frees_by(first.queue, first.user, first.kind, first.lacks);
        counts && (spec.limit.is_none() || self.now.after(spec.limit) > *first.start.get_or_init(start))
    }
}

/// An unborn element goes by its array's.
pub(crate) fn queued_id_of(ledger: &Ledger, job: JobId) -> JobId {
    ledger.array_of(job).filter(|_| ledger.job(job).is_err()).map_or(job, |array| array.id)
}
