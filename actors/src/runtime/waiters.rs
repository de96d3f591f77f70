//! Wakes the calls that wait for one job or one node to change.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_net::lock;
use berth_raft::Replica;
use berth_sched::graph::VertexId;
use berth_sched::job::JobId;
use berth_sched::ledger::StateChange;
use tokio::sync::Notify;

/// The topics that some call waits for, each with the number of those calls.
#[derive(Default)]
pub(crate) struct Waiters(Mutex<HashMap<Topic, (Arc<Notify>, usize)>>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Topic {
    Job(JobId),
    Node(VertexId),
}

/// Counts one call that waits for a topic, until it is dropped.
struct Waiter<'a> {
    waiters: &'a Waiters,
    topic: Topic,
    notify: Arc<Notify>,
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut topics = lock(&self.waiters.0);
        let Some((_, calls)) = topics.get_mut(&self.topic) else { return };
        *calls -= 1;
        if *calls == 0 {
            topics.remove(&self.topic);
        }
    }
}

impl Waiters {
    fn add(&self, topic: Topic) -> Waiter<'_> {
        let mut topics = lock(&self.0);
        let (notify, calls) = topics.entry(topic).or_default();
        *calls += 1;
        Waiter { waiters: self, topic, notify: notify.clone() }
    }

    /// Waits until `condition` is true, checking it whenever the topic's job or node changes. Returns false
    /// if the timeout came first.
    pub(crate) async fn wait(&self, topic: Topic, timeout: Duration, condition: impl Fn() -> bool) -> bool {
        let waiter = self.add(topic);
        let wait = async {
            loop {
                let notified = waiter.notify.notified();
                if condition() {
                    return;
                }
                notified.await;
            }
        };
        tokio::time::timeout(timeout, wait).await.is_ok()
    }

    /// Wakes every waiter, in order of topic, so that the simulation replays exactly.
    fn wake_all(&self) {
        let topics = lock(&self.0);
        let mut sorted = Vec::from_iter(topics.iter());
        sorted.sort_unstable_by_key(|(topic, _)| **topic);
        for (_, (notify, _)) in sorted {
            notify.notify_waiters();
        }
    }

    /// Follows the ledger for as long as the replica runs, and wakes the waiters of each job and node that
    /// changes.
    pub(crate) async fn follow_ledger(&self, replica: &Replica) {
        let mut applied = replica.applied();
        let ((), mut subscription) = replica.read_and_subscribe(|_| ());
        while applied.changed().await.is_ok() {
            let Some(updates) = subscription.drain(u64::MAX) else {
                ((), subscription) = replica.read_and_subscribe(|_| ());
                self.wake_all();
                continue;
            };
            let topics = lock(&self.0);
            for event in updates.iter().flat_map(|update| &update.events) {
                let topic = match *event {
                    StateChange::Job(job) => Topic::Job(job),
                    StateChange::Orders(node) => Topic::Node(node),
                    _ => continue,
                };
                if let Some((notify, _)) = topics.get(&topic) {
                    notify.notify_waiters();
                }
            }
        }
    }
}
