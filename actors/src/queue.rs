//! The queue manager: keeps the order, and starts a pass whenever one could decide something new.

use std::sync::Arc;
use std::time::Duration;

use berth_net::Fault;
use berth_raft::Feed;
use berth_sched::job::JobId;
use berth_sched::queue::{Queue, Round, Wait};
use ractor::ActorRef;

use crate::Context;
use crate::envelope::{Envelope, Reasons, Reply, Schedule, misdelivered};
use crate::shell::{Mail, Worker};

const RETRY_DELAY: Duration = Duration::from_millis(10);

pub(crate) struct QueueManager {
    context: Arc<Context>,
    myself: ActorRef<Mail>,
    queue: Queue,
    feed: Feed,
    /// Whether anything has changed since the last pass began.
    stale: bool,
    /// One pass at a time, so a burst of events costs one more.
    passing: bool,
}

impl QueueManager {
    fn follow(&mut self) {
        match self.feed.drain(u64::MAX) {
            Some(updates) => {
                for event in updates.iter().flat_map(|update| &update.events) {
                    self.stale |= self.queue.apply(event);
                }
            }
            None => ((self.queue, self.feed), self.stale) = (self.context.replica.follow(Queue::new), true),
        }
    }

    fn schedule(&mut self) {
        self.follow();
        if self.passing || !std::mem::take(&mut self.stale) {
            return;
        }
        let config = &self.context.config;
        let jobs = self.queue.front(config.queue.depth);
        if jobs.is_empty() {
            return;
        }
        let round = Round { policy: config.queue.policy, matching: config.matching.policy, jobs };
        let (context, myself) = (self.context.clone(), self.myself.clone());
        self.passing = true;
        tokio::spawn(async move {
            let waits = context.send_here(Schedule(round)).await;
            if let Err(fault) = &waits {
                tracing::debug!(%fault, "a pass will be repeated");
                tokio::time::sleep(RETRY_DELAY).await;
            }
            let _ = myself.cast(Mail::Decided(waits));
        });
    }
}

impl Worker for QueueManager {
    const PERIOD: Duration = Duration::from_secs(1);
    const EAGER: bool = true;

    fn new(context: Arc<Context>, myself: ActorRef<Mail>) -> Self {
        let (queue, feed) = context.replica.follow(Queue::new);
        Self { context, myself, queue, feed, stale: true, passing: false }
    }

    async fn tick(&mut self) {
        self.schedule();
    }

    async fn answer(&mut self, envelope: Envelope) -> Result<Reply, Fault> {
        let Envelope::Reasons(Reasons(jobs)) = envelope else { return Err(misdelivered()) };
        Ok(Reply::Reasons(jobs.into_iter().map(|job| self.queue.reason(job)).collect()))
    }

    fn decided(&mut self, waits: Result<Vec<(JobId, Wait)>, Fault>) {
        match waits {
            Ok(waits) => self.queue.note(&waits),
            Err(_) => self.stale = true,
        }
        self.passing = false;
        self.schedule();
    }
}
