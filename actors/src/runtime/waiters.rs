//! Wakes the calls that wait for news of one job or one node.

use std::time::Duration;

use berth_raft::Replica;
use berth_sched::graph::VertexId;
use berth_sched::job::JobId;
use berth_sched::ledger::StateChange;
use tokio::sync::Notify;

/// Jobs and nodes share bells, so that nothing needs cleaning up. A needless ring costs one check.
const BELLS: usize = 4099;

pub(crate) struct Waiters(Vec<Notify>);

#[derive(Clone, Copy)]
pub(crate) enum Topic {
    Job(JobId),
    Node(VertexId),
}

impl Default for Waiters {
    fn default() -> Self {
        Self(std::iter::repeat_with(Notify::new).take(BELLS).collect())
    }
}

impl Waiters {
    fn bell(&self, topic: Topic) -> &Notify {
        let number = match topic {
            Topic::Job(job) => job.0 as usize,
            Topic::Node(node) => node.index(),
        };
        &self.0[number % BELLS]
    }

    /// Waits for a condition that only news of the topic can make true, and tells whether it came in time.
    pub(crate) async fn wait(&self, topic: Topic, timeout: Duration, condition: impl Fn() -> bool) -> bool {
        let reason = async {
            loop {
                let rung = self.bell(topic).notified();
                if condition() {
                    return;
                }
                rung.await;
            }
        };
        tokio::time::timeout(timeout, reason).await.is_ok()
    }

    /// Follows the ledger for as long as it runs.
    pub(crate) async fn ring_for(&self, replica: &Replica) {
        let mut applied = replica.applied();
        let ((), mut feed) = replica.follow(|_| ());
        while applied.changed().await.is_ok() {
            let Some(updates) = feed.drain(u64::MAX) else {
                ((), feed) = replica.follow(|_| ());
                self.0.iter().for_each(Notify::notify_waiters);
                continue;
            };
            for event in updates.iter().flat_map(|update| &update.events) {
                match *event {
                    StateChange::Job(job) => self.bell(Topic::Job(job)).notify_waiters(),
                    StateChange::Orders(node) => self.bell(Topic::Node(node)).notify_waiters(),
                    _ => {}
                }
            }
        }
    }
}
