//! The accounting records that too few servers have archived yet.
//!
//! Records must last for years, so they do not stay in the ledger. Each gets the next number here, and waits until
//! a majority of the servers has it in its own database. Until then it is in every snapshot, so none can be lost.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Job, Ledger};
use crate::graph::ResourceType;
use crate::job::{Spec, State, Uid};
use crate::time::Timestamp;
use crate::version::Version;

/// Something that is kept for accounting.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AccountingRecord {
    /// A job as it was when an attempt ended. `is_last` is false if the job runs again. The spec is repeated
    /// because a job is encoded without it.
    Attempt {
        job: Arc<Job>,
        spec: Arc<Spec>,
        is_last: bool,
    },
    AdminAction {
        at: Timestamp,
        by: String,
        action: String,
    },
    /// The use by jobs that had been forgotten when records began, in base units multiplied by milliseconds.
    EarlierUse {
        before: Timestamp,
        queue: String,
        user: Uid,
        runs: u64,
        used: BTreeMap<ResourceType, u128>,
    },
}

/// The waiting records, which have consecutive numbers.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Unarchived {
    /// The number of the last record that has left the ledger. Records are numbered from 1.
    pub(super) archived: u64,
    pub(super) waiting: VecDeque<AccountingRecord>,
}

impl Unarchived {
    pub fn archived(&self) -> u64 {
        self.archived
    }

    /// The number of the latest record.
    pub fn last(&self) -> u64 {
        self.archived + self.waiting.len() as u64
    }

    /// The records after this number, each with its own. There are none if some of them have left the ledger.
    pub fn after(&self, number: u64) -> impl Iterator<Item = (u64, &AccountingRecord)> {
        let first = number.checked_sub(self.archived).map_or(usize::MAX, |first| first as usize);
        (number + 1..).zip(self.waiting.range(first.min(self.waiting.len())..))
    }

    /// Drops the records up to this number, which a majority has archived.
    pub(super) fn forget_through(&mut self, number: u64) {
        let count = number.min(self.last()).saturating_sub(self.archived);
        self.waiting.drain(..count as usize);
        self.archived += count;
    }

    /// Adds a record from a snapshot, and gives its job its spec back.
    pub(super) fn restore(&mut self, mut record: AccountingRecord) {
        if let AccountingRecord::Attempt { job, spec, .. } = &mut record {
            Arc::make_mut(job).spec = spec.clone();
        }
        self.waiting.push_back(record);
    }
}

impl Ledger {
    pub fn unarchived(&self) -> &Unarchived {
        &self.unarchived
    }

    pub(super) fn add_record(&mut self, record: AccountingRecord) {
        if self.version >= Version(2) && !self.is_replay {
            self.unarchived.waiting.push_back(record);
        }
    }

    /// Records a job whose attempt has just ended. `restarted` is when a restart began that attempt, if one did. Only
    /// the last record has the timeline.
    pub(super) fn record_attempt(&mut self, job: &Job, restarted: Option<Timestamp>, is_last: bool) {
        if self.version < Version(2) || self.is_replay {
            return;
        }
        let mut job = job.clone();
        job.state = State::Finished;
        job.started = restarted.or(job.started);
        job.ended = job.ended.or(job.started.max(Some(self.now)));
        job.cut_offs.clear();
        job.timeline.take_if(|_| !is_last);
        self.add_record(AccountingRecord::Attempt { spec: job.spec.clone(), job: Arc::new(job), is_last });
    }

    /// Makes the first records, at the upgrade to format version 2: one for each finished job, and one for the
    /// rest of what each user has used in each queue.
    pub(super) fn record_the_past(&mut self) {
        let Ok(graph) = self.graph().cloned() else { return };
        let usages = self.user_usages(self.now).map(|(queue, user, usage)| ((queue.to_owned(), user), usage));
        let mut unexplained = BTreeMap::from_iter(usages);
        let mut before = self.now;
        for job in self.finished.values().chain(self.active.values()).filter(|job| job.array.is_none()) {
            let Some(started) = job.started else { continue };
            let Some(usage) = unexplained.get_mut(&(job.spec.queue.clone(), job.user)) else { continue };
            let elapsed = job.ended.unwrap_or(self.now).0.saturating_sub(started.0);
            for (kind, amount) in job.size(&graph).iter() {
                let used = usage.used.entry(kind).or_default();
                *used = used.saturating_sub(u128::from(amount) * u128::from(elapsed));
            }
            usage.attempts = usage.attempts.saturating_sub(1);
            before = before.min(started);
        }
        for ((queue, user), usage) in unexplained.into_iter().filter(|(_, usage)| usage.attempts > 0) {
            self.add_record(AccountingRecord::EarlierUse {
                before,
                queue,
                user,
                runs: usage.attempts,
                used: usage.used,
            });
        }
        for job in Vec::from_iter(self.finished.shared()) {
            self.add_record(AccountingRecord::Attempt { spec: job.spec.clone(), job, is_last: true });
        }
    }
}
