//! What each user has used in each queue: in all, and recently.

use std::collections::BTreeMap;
use std::f64::consts::LN_2;

use serde::{Deserialize, Serialize};

use super::Ledger;
use crate::graph::{Amounts, Graph, ResourceType, VertexId};
use crate::job::{JobId, Uid};
use crate::time::Timestamp;

/// The whole machine, in [`UserUsage::recent`].
const WHOLE: f64 = (1u64 << 52) as f64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct UserUsage {
    /// Attempts that have started, and what those that have not finished were granted.
    pub runs: u64,
    pub held: Amounts,
    /// Steps times milliseconds.
    pub used: BTreeMap<ResourceType, u128>,
    /// A decaying average of its largest part of any kind of resource.
    recent: u64,
    at: Timestamp,
}

impl UserUsage {
    /// As a fraction of the machine.
    pub fn recent(&self) -> f64 {
        self.recent as f64 / WHOLE
    }

    fn advanced(&self, graph: &Graph, half_life: f64, now: Timestamp) -> Self {
        let mut account = self.clone();
        let elapsed = now.0.saturating_sub(self.at.0);
        for (kind, amount) in self.held.iter() {
            let used = account.used.entry(kind).or_default();
            *used = used.saturating_add(u128::from(amount) * u128::from(elapsed));
        }
        // A node may be shared, so being on one says nothing about how much of it is used.
        let leaves = self.held.iter().filter(|(kind, _)| !graph.facts(*kind).only_branches);
        let part = |(kind, amount): (ResourceType, u64)| {
            amount as f64 / graph.totals(VertexId::ROOT)[kind.index()].max(amount) as f64
        };
        let held = WHOLE * leaves.map(part).fold(0.0, f64::max);
        account.recent = (held + (self.recent as f64 - held) * halved(elapsed as f64 / half_life)) as u64;
        Self { at: self.at.max(now), ..account }
    }
}

/// `2^-times`. The library's `exp2` may differ between replicas' platforms; sums and products do not.
fn halved(times: f64) -> f64 {
    let whole = times.min(63.0) as u32;
    let power = -times.fract() * LN_2;
    (1..20).rev().fold(1.0, |sum, n| 1.0 + sum * power / f64::from(n)) / (1u64 << whole) as f64
}

impl Ledger {
    fn account(&self, queue: &str, user: Uid, now: Timestamp) -> Option<UserUsage> {
        let half_life = self.settings.half_life.as_millis() as f64;
        Some(self.user_usage.get(queue)?.get(&user)?.advanced(self.graph().ok()?, half_life, now))
    }

    pub fn accounts(&self, now: Timestamp) -> impl Iterator<Item = (&str, Uid, UserUsage)> {
        let keys =
            self.user_usage.iter().flat_map(|(queue, users)| users.keys().map(move |&user| (&**queue, user)));
        keys.filter_map(move |(queue, user)| Some((queue, user, self.account(queue, user, now)?)))
    }

    pub(crate) fn recent_use(&self, queue: &str, user: Uid, now: Timestamp) -> f64 {
        self.account(queue, user, now).map_or(0.0, |account| account.recent())
    }

    /// No use would be counted until the clock had caught up with the accounts.
    pub(super) fn set_accounts_back(&mut self) {
        for account in self.user_usage.values_mut().flat_map(BTreeMap::values_mut) {
            account.at = account.at.min(self.now);
        }
    }

    /// Starts or stops charging for a job's attempt.
    pub(super) fn charge(&mut self, id: JobId, size: &Amounts, on: bool) {
        let Some(job) = self.active.get(&id) else { return };
        let fresh = || UserUsage { at: self.now, ..UserUsage::default() };
        let mut account = self.account(&job.spec.queue, job.user, self.now).unwrap_or_else(fresh);
        if on {
            account.held.add(size)
        } else {
            account.held.subtract(size)
        }
        account.runs += u64::from(on);
        self.user_usage.entry(job.spec.queue.clone()).or_default().insert(job.user, account);
    }

    /// Counts a job, or no longer, against the limits of its queues and its array.
    pub(super) fn count(&mut self, id: JobId, size: &Amounts, on: bool) {
        let Some(job) = self.active.get(&id) else { return };
        let queue = &job.spec.queue;
        let user = job.user;
        if on {
            self.running_totals.add(queue, user, size)
        } else {
            self.running_totals.remove(queue, user, size)
        }
        if let Some(array) = self.array_mut(job.element) {
            array.running = array.running.saturating_add_signed(if on { 1 } else { -1 });
        }
    }
}
