//! Wakes the calls that wait for one job or one node to change.

use std::time::Duration;

use berth_raft::Replica;
use berth_sched::graph::VertexId;
use berth_sched::job::JobId;
use berth_sched::ledger::StateChange;
use tokio::sync::Notify;

/// Job and node ids map onto this many `Notify` slots, so there are no entries to remove. A waiter that is
/// woken for another id checks its condition and sleeps again.
const SLOTS: usize = 4099;

pub(crate) struct Waiters(Vec<Notify>);

#[derive(Clone, Copy)]
pub(crate) enum Topic {
    Job(JobId),
    Node(VertexId),
}

impl Default for Waiters {
    fn default() -> Self {
        Self(std::iter::repeat_with(Notify::new).take(SLOTS).collect())
    }
}

impl Waiters {
    fn slot(&self, topic: Topic) -> &Notify {
        let number = match topic {
            Topic::Job(job) => job.0 as usize,
            Topic::Node(node) => node.index(),
        };
        &self.0[number % SLOTS]
    }

    /// Waits until `condition` is true, checking it whenever the topic's job or node changes. Returns false
    /// if the timeout came first.
    pub(crate) async fn wait(&self, topic: Topic, timeout: Duration, condition: impl Fn() -> bool) -> bool {
        let wait = async {
            loop {
                let notified = self.slot(topic).notified();
                if condition() {
                    return;
                }
                notified.await;
            }
        };
        tokio::time::timeout(timeout, wait).await.is_ok()
    }

    /// Follows the ledger for as long as the replica runs, and wakes the waiters of each job and node that
    /// changes.
    pub(crate) async fn follow_ledger(&self, replica: &Replica) {
        let mut applied = replica.applied();
        let ((), mut subscription) = replica.read_and_subscribe(|_| ());
        while applied.changed().await.is_ok() {
            let Some(updates) = subscription.drain(u64::MAX) else {
                ((), subscription) = replica.read_and_subscribe(|_| ());
                self.0.iter().for_each(Notify::notify_waiters);
                continue;
            };
            for event in updates.iter().flat_map(|update| &update.events) {
                match *event {
                    StateChange::Job(job) => self.slot(Topic::Job(job)).notify_waiters(),
                    StateChange::Orders(node) => self.slot(Topic::Node(node)).notify_waiters(),
                    _ => {}
                }
            }
        }
    }
}
