//! The pending jobs in order, and why each waits.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Candidate, Wait};
use crate::job::{JobId, State};
use crate::ledger::{Event, Job, Ledger};

/// Derived from the ledger, and rebuilt from it after a failover.
#[derive(Debug, Default)]
pub struct Queue {
    order: BTreeMap<(Reverse<u8>, JobId), Candidate>,
    known: BTreeMap<JobId, (u8, Option<Wait>)>,
}

impl Queue {
    pub fn new(ledger: &Ledger) -> Self {
        let mut queue = Self::default();
        for job in ledger.active_jobs(None).filter(|job| job.state == State::Pending) {
            queue.insert(job.candidate(), job.spec.urgency);
        }
        queue
    }

    fn insert(&mut self, job: Candidate, urgency: u8) {
        self.known.insert(job.attempt.job, (urgency, None));
        self.order.insert((Reverse(urgency), job.attempt.job), job);
    }

    /// Follows the ledger, and tells whether another pass could now decide differently.
    pub fn apply(&mut self, event: &Event) -> bool {
        match event {
            Event::Queued { job, urgency } => self.insert(job.clone(), *urgency),
            Event::Dequeued(job) => {
                if let Some((urgency, _)) = self.known.remove(job) {
                    self.order.remove(&(Reverse(urgency), *job));
                }
            }
            Event::Resources(_) | Event::Installed => {}
            Event::Job(_) | Event::Orders(_) => return false,
        }
        true
    }

    pub fn front(&self, depth: usize) -> Vec<Candidate> {
        self.order.values().take(depth).cloned().collect()
    }

    pub fn note(&mut self, waits: &[(JobId, Wait)]) {
        for (job, wait) in waits {
            if let Some((_, reason)) = self.known.get_mut(job) {
                *reason = Some(*wait);
            }
        }
    }

    pub fn reason(&self, job: JobId) -> Option<Wait> {
        self.known.get(&job)?.1
    }
}

impl Job {
    pub(crate) fn candidate(&self) -> Candidate {
        Candidate { attempt: self.attempt(), request: self.spec.request.clone(), limit: self.spec.limit }
    }
}
