//! The queue manager actor. It keeps the pending jobs in order, and on the leader it starts a scheduling pass
//! whenever one could decide something new.
//!
//! Followers keep the order too, so that a takeover costs the same however many jobs wait.

use std::sync::Arc;
use std::time::Duration;

use berth_net::RpcError;
use berth_net::api::measurements::Measurements;
use berth_raft::Subscription;
use berth_sched::ledger::{Ledger, StateChange};
use berth_sched::matcher::Change;
use berth_sched::queue::{PendingReasons, Queue};
use berth_sched::time::Timestamp;
use ractor::ActorRef;
use tokio::time::Instant;

use crate::Context;
use crate::runtime::envelope::{Envelope, JobsAhead, Reasons, Reply, Schedule, misdelivered};
use crate::runtime::{Message, Worker};

const RETRY_DELAY: Duration = Duration::from_millis(10);

pub(crate) struct QueueManager {
    context: Arc<Context>,
    myself: ActorRef<Message>,
    queue: Queue,
    subscription: Subscription,
    /// Whether anything that could start a job has changed since the last pass began.
    stale: bool,
    /// When the first such change was applied, if one came from the ledger while this server led.
    changed: Option<Instant>,
    /// When each release since the last pass began was applied.
    releases: Vec<Instant>,
    /// When the next pass is due even if nothing changes, such as when a backfill reservation begins.
    wake: Option<Timestamp>,
    /// Whether a pass is under way. Only one runs at a time, so a burst of changes causes just one more.
    is_in_pass: bool,
    /// The Raft term in which this server last led.
    term: Option<u64>,
}

impl QueueManager {
    /// Applies the ledger's latest changes to the queue, or rebuilds the queue if some were missed.
    fn follow(&mut self) {
        match self.subscription.drain(u64::MAX) {
            Some(updates) => {
                for update in updates {
                    for event in &update.events {
                        self.stale |= self.queue.apply(event);
                        if matches!(event, StateChange::Resources(Change::Released(..))) {
                            self.releases.push(update.applied);
                        }
                    }
                    if self.stale {
                        self.changed.get_or_insert(update.applied);
                    }
                }
            }
            None => {
                (self.queue, self.subscription) = self.context.replica.read_and_subscribe(Queue::new);
                self.stale = true;
            }
        }
    }

    /// Asks the allocator for a pass, if this server leads, one is needed and none is under way.
    fn schedule(&mut self) {
        self.follow();
        let Some(term) = *self.context.leading.borrow() else { return self.releases.clear() };
        let now = berth_net::now();
        if self.term.replace(term) != Some(term) {
            self.queue.reconsider();
            self.changed = None;
            self.stale = true;
        }
        self.stale |= self.wake.take_if(|wake| *wake <= now).is_some();
        if self.is_in_pass || !std::mem::take(&mut self.stale) {
            return;
        }
        let changed = self.changed.take().unwrap_or_else(Instant::now);
        let releases = std::mem::take(&mut self.releases);
        let pass_jobs = self.context.replica.read(|ledger| self.queue.jobs_for_pass(ledger, now));
        if pass_jobs.is_empty() && !self.context.replica.read(Ledger::has_shortages) {
            return;
        }
        let context = self.context.clone();
        let myself = self.myself.clone();
        self.is_in_pass = true;
        tokio::spawn(async move {
            let starts = || {
                let measurements = context.replica.measurements();
                measurements.placed_by_shards + measurements.placed_by_leader
            };
            let starts_before = starts();
            let pending_reasons = context.send_here(Schedule(pass_jobs)).await;
            let started = (starts() - starts_before) as u32;
            observe_starts(&mut context.replica.measurements(), started, changed, &releases);
            if let Err(error) = &pending_reasons {
                tracing::debug!(%error, "a pass will be repeated");
                tokio::time::sleep(RETRY_DELAY).await;
            }
            let _ = myself.cast(Message::Decided(pending_reasons));
        });
    }
}

/// Records how long after the first change, and after each release, a pass has started its jobs.
fn observe_starts(measurements: &mut Measurements, started: u32, changed: Instant, releases: &[Instant]) {
    if started == 0 {
        return;
    }
    measurements.start.observe(changed.elapsed(), started);
    for released in releases {
        measurements.next_start.observe(released.elapsed(), 1);
    }
}

impl Worker for QueueManager {
    const PERIOD: Duration = Duration::from_millis(100);
    const EAGER: bool = true;

    fn new(context: Arc<Context>, myself: ActorRef<Message>) -> Self {
        let (queue, subscription) = context.replica.read_and_subscribe(Queue::new);
        Self {
            context,
            myself,
            queue,
            subscription,
            stale: true,
            changed: None,
            releases: Vec::new(),
            wake: None,
            is_in_pass: false,
            term: None,
        }
    }

    async fn tick(&mut self) {
        self.schedule();
    }

    async fn answer(&mut self, envelope: Envelope) -> Result<Reply, RpcError> {
        self.follow();
        self.context.replica.read(|ledger| match envelope {
            Envelope::Reasons(Reasons(jobs)) => {
                Ok(Reply::Reasons(jobs.into_iter().map(|job| self.queue.reason(ledger, job)).collect()))
            }
            Envelope::JobsAhead(JobsAhead(job)) => {
                Ok(Reply::JobsAhead(self.queue.ahead_of(ledger, &job, berth_net::now())))
            }
            _ => Err(misdelivered()),
        })
    }

    fn decided(&mut self, pending_reasons: Result<PendingReasons, RpcError>) {
        match pending_reasons {
            Ok(pending_reasons) => {
                self.wake = pending_reasons.wake;
                self.stale |= self.context.replica.read(|ledger| self.queue.note(ledger, pending_reasons));
            }
            Err(_) => self.stale = true,
        }
        self.is_in_pass = false;
        self.schedule();
    }
}

#[test]
fn a_pass_counts_each_of_its_starts_and_each_release_that_led_to_one() {
    let now = Instant::now();
    let mut measurements = Measurements::default();
    observe_starts(&mut measurements, 0, now, &[now; 3]);
    observe_starts(&mut measurements, 900, now, &[now; 2]);
    assert_eq!((measurements.start.count(), measurements.next_start.count()), (900, 2));
}
