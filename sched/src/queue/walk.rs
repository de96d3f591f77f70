//! Chooses the jobs of one pass by merging the lanes, and leaves out the jobs that a limit keeps from
//! starting.
//!
//! More urgent jobs go first. Among equally urgent jobs, those within their queue's guarantee go first. The
//! rest of the order is by submission time plus the delays of fair share and of the policy `adaptive`.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, btree_set};

use rustc_hash::FxHashMap;

use super::fair::Contender;
use super::order::{Lane, SortKey};
use super::{PassJobs, PendingReason, Queue, adaptive, fair};
use crate::graph::ResourceType;
use crate::job::{Attempt, JobId, QueuedJob, Uid};
use crate::ledger::Ledger;
use crate::policy::{LimitOwner, QueuePolicy, RunningTotals};
use crate::time::Timestamp;

/// The result of one walk through the pending jobs.
#[derive(Default)]
pub(super) struct Walk {
    pub(super) pass_jobs: PassJobs,
    /// The jobs that would exceed a limit even if nothing else ran.
    pub(super) too_large: Vec<(JobId, PendingReason)>,
    /// The last job within `queue.depth`. `None` if the walk found no jobs beyond the depth.
    pub(super) last_in_depth: Option<JobId>,
}

/// Whether the limits of a job's queues let it start.
enum LimitCheck<'a> {
    /// The job is within its limits, or may preempt other jobs to get there.
    Within,
    /// The job's queue is stopped, or runs as many jobs as it may. The job's whole lane must wait.
    Stopped,
    /// The job would exceed a limit even if nothing else ran. The text is the message for the user.
    TooLarge(String),
    /// The job's budget is committed to running jobs. The text is the message for the user.
    OverBudget(String),
    /// The job must wait for running jobs to free room under a limit.
    Over(LimitWaiter<'a>),
}

/// The first job that waits for room under one limit. Later jobs may not delay it, or a stream of small jobs
/// would starve it.
struct LimitWaiter<'a> {
    job: JobId,
    owner: LimitOwner<'a>,
    /// The job's user if the limit is per user, or `None` if it is for all users together.
    user: Option<Uid>,
    kind: ResourceType,
    /// How much of the resource type must come free under the limit, in base units.
    lacks: u64,
    /// When that much is planned to be free. It is computed on demand, since that reads every running job and
    /// is seldom needed.
    start: OnceCell<Timestamp>,
}

/// A job's place in the merged order, lowest first: its urgency, whether it is beyond its queue's guarantee,
/// its submission time plus its delays in milliseconds, and its id.
type Rank = (Reverse<u8>, bool, u64, JobId);

/// A lane that the walk takes jobs from.
struct OpenLane<'a> {
    lane: &'a Lane,
    /// The lane's first job that the walk has not passed.
    next: &'a QueuedJob,
    /// The keys of the jobs after `next`.
    rest: btree_set::Iter<'a, SortKey>,
    /// How many jobs the walk has taken from the lane.
    taken: usize,
    /// The fair-share delay of the lane's jobs, in milliseconds.
    fair_share_delay: u64,
}

impl<'a> OpenLane<'a> {
    fn contender(&self) -> Contender<'a> {
        let lane = self.lane;
        Contender { queue: &lane.queue, account: lane.account.as_deref(), user: lane.user }
    }
}

/// The state of a walk in progress.
struct Walker<'a> {
    queue: &'a Queue,
    ledger: &'a Ledger,
    now: Timestamp,
    /// For a forecast, the job at which the walk stops.
    stop: Option<&'a QueuedJob>,
    /// The ledger's running totals, plus the jobs that this walk has taken within a guarantee. So a guarantee
    /// lets only as many jobs go first as fit within it.
    running_totals: RunningTotals,
    /// Whether any queue has a guarantee.
    has_guarantees: bool,
    /// Under `adaptive`, the longest delay for a long run time, in milliseconds.
    max_adaptive_delay: Option<u64>,
    limit_waiters: Vec<LimitWaiter<'a>>,
    /// How many more elements of each array may start.
    slots: FxHashMap<JobId, usize>,
    walk: Walk,
}

impl Walk {
    /// Walks the pending jobs in order. With `stop`, it collects only the jobs ahead of that job.
    pub(super) fn of(queue: &Queue, ledger: &Ledger, now: Timestamp, stop: Option<&QueuedJob>) -> Self {
        if queue.lanes.is_empty() {
            return Self::default();
        }
        let is_adaptive = ledger.settings().policy == QueuePolicy::Adaptive;
        let mut walker = Walker {
            max_adaptive_delay: is_adaptive.then(|| adaptive::max_delay(ledger, now)),
            queue,
            ledger,
            now,
            stop,
            running_totals: ledger.running_totals().clone(),
            has_guarantees: ledger.queues().configs.values().any(|config| !config.guaranteed.is_empty()),
            limit_waiters: Vec::new(),
            slots: FxHashMap::default(),
            walk: Self::default(),
        };
        walker.merge();
        walker.walk
    }
}

impl<'a> Walker<'a> {
    fn job_at(&self, &(_, id): &SortKey) -> Option<&'a QueuedJob> {
        self.stop.filter(|stop| stop.attempt.job == id).or_else(|| self.queue.jobs.get(&id))
    }

    /// The rank of a lane's next job.
    fn rank(&self, lane: &OpenLane<'_>) -> Rank {
        let queued = lane.next;
        let spec = &queued.spec;
        let adaptive_delay =
            self.max_adaptive_delay.map_or(0, |max| adaptive::delay(self.ledger, queued.user, spec).min(max));
        let delay = lane.fair_share_delay.saturating_add(adaptive_delay);
        let is_guaranteed = self.has_guarantees
            && self.running_totals.is_within_guarantee(self.ledger.queues(), &spec.queue, &spec.size);
        (Reverse(spec.urgency), !is_guaranteed, queued.submitted.0.saturating_add(delay), queued.attempt.job)
    }

    /// How many jobs count toward `queue.depth` so far.
    fn looked_at(&self) -> usize {
        self.walk.pass_jobs.jobs.len() + self.walk.pass_jobs.held_back.len()
    }

    /// The lanes whose first job is not stopped by a limit, and the number of contenders that they belong to.
    fn open_lanes(&self) -> (Vec<OpenLane<'a>>, usize) {
        let mut lanes = Vec::with_capacity(self.queue.lanes.len());
        for (lane, keys) in &self.queue.lanes {
            let mut rest = keys.iter();
            let Some(next) = rest.next().and_then(|key| self.job_at(key)) else { continue };
            if !matches!(self.check_limits(next), LimitCheck::Stopped) {
                lanes.push(OpenLane { lane, next, rest, taken: 0, fair_share_delay: 0 });
            }
        }
        // The lanes of one contender are side by side.
        let is_same_contender = |one: &OpenLane<'a>, next: &OpenLane<'a>| one.contender() == next.contender();
        let contenders =
            BTreeSet::from_iter(lanes.chunk_by(is_same_contender).map(|lanes| lanes[0].contender()));
        let delays = fair::delays(self.ledger, &contenders, self.now);
        if !delays.is_empty() {
            for lanes in lanes.chunk_by_mut(is_same_contender) {
                let delay = delays[&lanes[0].contender()];
                lanes.iter_mut().for_each(|lane| lane.fair_share_delay = delay);
            }
        }
        (lanes, contenders.len())
    }

    /// Takes the first `queue.depth` jobs in order. Beyond those, about as many again are divided among the
    /// lanes and users, so that jobs which wait for one resource do not hide jobs which need another.
    fn merge(&mut self) {
        let depth = self.ledger.settings().depth;
        let (mut lanes, contenders) = self.open_lanes();
        self.walk.pass_jobs.jobs.reserve(self.queue.jobs.len().min(depth));
        let per_lane = (depth / lanes.len().max(1)).max(1);
        let per_user = depth.div_ceil(contenders.max(1));
        let mut past_depth = BTreeMap::<(Uid, &str), usize>::new();

        // The next job of each lane, as its rank and the lane's position in `lanes`.
        let ranks = lanes.iter().map(|lane| self.rank(lane));
        let mut heads = BinaryHeap::from_iter(ranks.zip(0..).map(Reverse));
        while let Some(Reverse((rank, number))) = heads.pop() {
            let open: &mut OpenLane<'a> = &mut lanes[number];
            let queued = open.next;
            // Jobs taken since this job was ranked may have used up its queue's guarantee. If so, rank it
            // again.
            if self.has_guarantees && self.rank(open) != rank {
                heads.push(Reverse((self.rank(open), number)));
                continue;
            }
            let before = self.looked_at();
            let mut room = depth.saturating_sub(before);
            let mut extra = None;
            if room == 0 {
                if self.stop.is_some() {
                    return;
                }
                let last = self.walk.pass_jobs.jobs.last().map(|last| last.job);
                self.walk.last_in_depth = self.walk.last_in_depth.or(last);
                room = per_lane.saturating_sub(open.taken);
                if room > 0 {
                    let used = past_depth.entry((open.lane.user, &open.lane.queue)).or_default();
                    room = room.min(per_user.saturating_sub(*used));
                    extra = Some(used);
                }
            }
            if room == 0 {
                continue;
            }
            let first_new = self.walk.pass_jobs.jobs.len();
            let lane_goes_on = self.take(queued, room);
            self.rank_for_backfill(open, rank, first_new);
            if self.stop.is_some_and(|stop| queued_id_of(self.ledger, stop.attempt.job) == queued.attempt.job)
            {
                return;
            }
            let count = self.looked_at() - before;
            open.taken += count;
            if let Some(used) = extra {
                *used += count;
            }
            let (_, is_beyond_guarantee, ..) = rank;
            if !is_beyond_guarantee {
                for _ in 0..count {
                    self.running_totals.add((&queued.spec, queued.user), &queued.spec.size);
                }
            }
            if lane_goes_on && let Some(next) = open.rest.next().and_then(|key| self.job_at(key)) {
                open.next = next;
                heads.push(Reverse((self.rank(open), number)));
            }
        }
    }

    /// Under `adaptive`, gives a backfill rank to the pass's jobs from position `first` on, which are the
    /// lane's next job or its elements.
    fn rank_for_backfill(
        &mut self,
        lane: &OpenLane<'_>,
        (urgency, is_beyond_guarantee, ..): Rank,
        first: usize,
    ) {
        if self.max_adaptive_delay.is_none() {
            return;
        }
        let delay = lane.fair_share_delay.saturating_add(adaptive::delay(
            self.ledger,
            lane.next.user,
            &lane.next.spec,
        ));
        let PassJobs { jobs, backfill_ranks, .. } = &mut self.walk.pass_jobs;
        backfill_ranks
            .extend(jobs[first..].iter().map(|attempt| (attempt.job, (urgency, is_beyond_guarantee, delay))));
    }

    /// Adds a job to the pass if its limits allow, or up to `max_jobs` elements if it is an array. Returns
    /// whether the later jobs of its lane could start too.
    fn take(&mut self, queued: &'a QueuedJob, max_jobs: usize) -> bool {
        let id = queued.attempt.job;
        let array = queued.array.and_then(|id| Some((id, self.ledger.job(id).ok()?.array.as_deref()?)));
        let slots =
            array.map_or(1, |(id, array)| *self.slots.entry(id).or_insert_with(|| array.throttle_room()));
        if slots == 0 {
            return true;
        }
        match self.check_limits(queued) {
            LimitCheck::Within => {}
            LimitCheck::Stopped => return false,
            LimitCheck::TooLarge(why) => {
                self.walk.too_large.push((id, PendingReason::Limit(why)));
                return true;
            }
            LimitCheck::OverBudget(why) => {
                self.walk.pass_jobs.held_back.push((id, PendingReason::Limit(why)));
                return true;
            }
            LimitCheck::Over(waiter) => {
                let limit_of = |waiter: &LimitWaiter<'a>| (waiter.owner, waiter.user, waiter.kind);
                if !self.limit_waiters.iter().any(|known| limit_of(known) == limit_of(&waiter)) {
                    self.limit_waiters.push(waiter);
                }
                return false;
            }
        }
        if let Some(waiter) = self.limit_waiters.iter().find(|waiter| self.would_delay(queued, waiter)) {
            self.walk.pass_jobs.held_back.push((id, PendingReason::WouldDelay(waiter.job)));
            return true;
        }
        let stop = self.stop.map(|stop| stop.attempt.job);
        let jobs = &mut self.walk.pass_jobs.jobs;
        let before = jobs.len();
        match array {
            _ if stop == Some(id) => {}
            Some((array_id, array)) if array_id == id => {
                let elements = array.unstarted(None).take_while(|&job| Some(job) != stop);
                jobs.extend(elements.take(max_jobs.min(slots)).map(|job| Attempt { job, number: 1 }));
            }
            _ => jobs.push(queued.attempt),
        }
        if let Some((id, _)) = array {
            self.slots.insert(id, slots - (jobs.len() - before));
        }
        true
    }

    fn check_limits(&self, queued: &'a QueuedJob) -> LimitCheck<'a> {
        let ledger = self.ledger;
        let size = &queued.spec.size;
        let job = (&*queued.spec, queued.user);
        if ledger.may_fit_limits(job, size) {
            return LimitCheck::Within;
        }
        let queues = ledger.queues();
        if queues.over(&queued.spec.queue).any(|(_, config)| config.stopped) {
            return LimitCheck::Stopped;
        }
        let Ok(graph) = ledger.graph() else { return LimitCheck::Stopped };
        let mut waiter: Option<LimitWaiter<'a>> = None;
        let running = ledger.running_totals();
        for (owner, user, limit) in running.all_reached(queues, job, size) {
            let totals = running.totals(owner, user);
            if limit.is_at_max_jobs(totals) {
                return LimitCheck::Stopped;
            }
            let Some((kind, max)) = limit.amounts.exceeded_by(&totals.amounts, size) else { continue };
            // Prefer a per-user limit, so that a job at its own user's limit blocks no other user's jobs.
            if waiter.as_ref().is_none_or(|waiter| waiter.user.is_none() && user.is_some()) {
                let lacks = totals.amounts.get(kind).saturating_add(size.get(kind)) - max;
                waiter = Some(LimitWaiter {
                    job: queued.attempt.job,
                    owner,
                    user,
                    kind,
                    lacks,
                    start: OnceCell::new(),
                });
            }
        }
        if let Some(why) = running.idle().obstacle(graph, queues, job, size) {
            return LimitCheck::TooLarge(why);
        }
        match waiter {
            Some(waiter) => LimitCheck::Over(waiter),
            None => {
                running.obstacle(graph, queues, job, size).map_or(LimitCheck::Stopped, LimitCheck::OverBudget)
            }
        }
    }

    /// Whether `queued` counts against the limit that `waiter` is at, and could still be running when
    /// `waiter` is due to start.
    fn would_delay(&self, queued: &QueuedJob, waiter: &LimitWaiter<'_>) -> bool {
        let spec = &queued.spec;
        let counts = waiter.user.is_none_or(|user| user == queued.user)
            && spec.size.get(waiter.kind) > 0
            && waiter.owner.binds(spec);
        let start = || self.ledger.frees_by(waiter.owner, waiter.user, waiter.kind, waiter.lacks);
        counts && (spec.limit.is_none() || self.now.after(spec.limit) > *waiter.start.get_or_init(start))
    }
}

/// The id under which the queue manager knows a job. An array element that has no record of its own yet goes
/// by its array's id.
pub(crate) fn queued_id_of(ledger: &Ledger, job: JobId) -> JobId {
    if ledger.job(job).is_ok() {
        return job;
    }
    ledger.array_of(job).map_or(job, |array| array.id)
}
