//! What each user has used in each queue and each account: the total for accounting, and a decaying
//! average for fair share.

use std::collections::BTreeMap;
use std::f64::consts::LN_2;

use serde::{Deserialize, Serialize};

use super::Ledger;
use crate::graph::{Amounts, Graph, ResourceType, VertexId};
use crate::job::{JobId, Uid};
use crate::policy::ancestors;
use crate::time::Timestamp;

/// The value of `UserUsage::recent` that stands for the whole machine. The average is stored in fixed point.
const WHOLE_MACHINE: f64 = (1u64 << 52) as f64;

/// One user's use of resources in one queue.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct UserUsage {
    /// How many of the user's attempts have started.
    pub attempts: u64,
    /// The amounts granted to the attempts that have not finished.
    pub allocated: Amounts,
    /// The total use of each resource type, in its base units multiplied by milliseconds.
    pub used: BTreeMap<ResourceType, u128>,
    /// A decaying average of the user's dominant share: the largest fraction that the user has of any
    /// resource type.
    recent: u64,
    /// The time up to which `used` and `recent` have been computed.
    at: Timestamp,
}

impl UserUsage {
    /// The user's recent use as a fraction of the machine, from 0 to 1.
    pub fn recent(&self) -> f64 {
        self.recent as f64 / WHOLE_MACHINE
    }

    /// Counts an attempt that starts with `size`, or that ends if `is_starting` is false.
    fn count(&mut self, size: &Amounts, is_starting: bool) {
        if is_starting {
            self.allocated.add(size);
            self.attempts += 1;
        } else {
            self.allocated.subtract(size);
        }
    }

    /// Brings this usage forward to `now`. `half_life` is in milliseconds.
    fn advance(&mut self, graph: &Graph, half_life: f64, now: Timestamp) {
        let elapsed = now.0.saturating_sub(self.at.0);
        for (kind, amount) in self.allocated.iter() {
            let used = self.used.entry(kind).or_default();
            *used = used.saturating_add(u128::from(amount) * u128::from(elapsed));
        }
        self.recent = self.recent_at(graph, half_life, now);
        self.at = self.at.max(now);
    }

    /// The value of `recent` as of `now`.
    fn recent_at(&self, graph: &Graph, half_life: f64, now: Timestamp) -> u64 {
        let elapsed = now.0.saturating_sub(self.at.0);
        let current = WHOLE_MACHINE * dominant_share(graph, &self.allocated);
        let decay = halved(elapsed as f64 / half_life);
        (current + (self.recent as f64 - current) * decay) as u64
    }
}

/// The largest fraction that some amounts are of any of the cluster's resource types. Only leaf resources
/// count. Nodes may be shared, so being on a node does not show how much of it a job uses.
pub(super) fn dominant_share(graph: &Graph, amounts: &Amounts) -> f64 {
    let leaves = amounts.iter().filter(|(kind, _)| !graph.facts(*kind).only_branches);
    let fraction = |(kind, amount): (ResourceType, u64)| {
        amount as f64 / graph.totals(VertexId::ROOT)[kind.index()].max(amount) as f64
    };
    leaves.map(fraction).fold(0.0, f64::max)
}

/// Computes `2^-times` with a Taylor series. The standard library's `exp2` may give different results on
/// different servers' platforms, whereas sums and products do not.
pub(super) fn halved(times: f64) -> f64 {
    if times == 0.0 {
        return 1.0;
    }
    let whole = times.min(63.0) as u32;
    let power = -times.fract() * LN_2;
    let mut series = 1.0;
    for n in (1..20).rev() {
        series = 1.0 + series * power / f64::from(n);
    }
    series / (1u64 << whole) as f64
}

impl Ledger {
    /// Brings a usage record forward to `now`.
    fn brought_forward(&self, usage: Option<&UserUsage>, now: Timestamp) -> Option<UserUsage> {
        let mut usage = usage?.clone();
        usage.advance(self.graph().ok()?, self.half_life_millis(), now);
        Some(usage)
    }

    fn half_life_millis(&self) -> f64 {
        self.settings.half_life.as_millis() as f64
    }

    /// A user's usage in a queue as of `now`, or `None` if the user has never started a job there.
    fn usage_at(&self, queue: &str, user: Uid, now: Timestamp) -> Option<UserUsage> {
        self.brought_forward(self.user_usage.get(queue)?.get(&user), now)
    }

    /// A user's usage in an account as of `now`. With `None`, it is that of everyone in the account and in the
    /// accounts inside it.
    pub fn account_usage(&self, account: &str, user: Option<Uid>, now: Timestamp) -> UserUsage {
        let usage = self.account_usage.get(account).and_then(|users| users.get(&user));
        self.brought_forward(usage, now).unwrap_or(UserUsage { at: now, ..UserUsage::default() })
    }

    /// The users who have started a job in an account.
    pub fn account_users(&self, account: &str) -> impl Iterator<Item = Uid> {
        self.account_usage.get(account).into_iter().flat_map(|users| users.keys().flatten().copied())
    }

    /// The queue, the user and the usage as of `now`, for every user who has started a job in a queue.
    pub fn user_usages(&self, now: Timestamp) -> impl Iterator<Item = (&str, Uid, UserUsage)> {
        let keys =
            self.user_usage.iter().flat_map(|(queue, users)| users.keys().map(move |&user| (&**queue, user)));
        keys.filter_map(move |(queue, user)| Some((queue, user, self.usage_at(queue, user, now)?)))
    }

    /// A user's recent use in a queue, as a fraction of the machine.
    pub(crate) fn recent_use(&self, queue: &str, user: Uid, now: Timestamp) -> f64 {
        let usage = self.user_usage.get(queue).and_then(|users| users.get(&user));
        let (Some(usage), Ok(graph)) = (usage, self.graph()) else { return 0.0 };
        usage.recent_at(graph, self.half_life_millis(), now) as f64 / WHOLE_MACHINE
    }

    /// Moves each usage record back to the ledger's time, after a wrong clock has been set back. Otherwise no
    /// use would be counted until the clock had caught up with the records.
    pub(super) fn rewind_user_usage(&mut self) {
        let in_accounts = self.account_usage.values_mut().flat_map(BTreeMap::values_mut);
        for usage in self.user_usage.values_mut().flat_map(BTreeMap::values_mut).chain(in_accounts) {
            usage.at = usage.at.min(self.now);
        }
    }

    /// Starts charging a job's user for `size` when an attempt starts, or stops if `is_starting` is false.
    pub(super) fn charge(&mut self, id: JobId, size: &Amounts, is_starting: bool) {
        self.edit_usage(id, |usage| usage.count(size, is_starting));
    }

    /// Charges a running job's user for the size `new` in place of `old` from now on.
    pub(super) fn recharge(&mut self, id: JobId, old: &Amounts, new: &Amounts) {
        self.edit_usage(id, |usage| {
            usage.allocated.subtract(old);
            usage.allocated.add(new);
        });
    }

    /// Brings forward and edits each usage record that a job counts for.
    fn edit_usage(&mut self, id: JobId, edit: impl Fn(&mut UserUsage)) {
        let Some(job) = self.active.get(&id) else { return };
        let Some(resource_state) = &self.resource_state else { return };
        let half_life = self.half_life_millis();
        let users = self.user_usage.entry(job.spec.queue.clone()).or_default();
        let usage = users
            .entry(job.user)
            .and_modify(|usage| usage.advance(resource_state.graph(), half_life, self.now));
        edit(usage.or_insert_with(|| UserUsage { at: self.now, ..UserUsage::default() }));

        // A name that was only recorded gets no usage, since users could fill the ledger with those.
        let Some(account) = job.spec.account.as_deref().filter(|_| job.spec.billing.is_some()) else {
            return;
        };
        for (name, user) in ancestors(account).map(|name| (name, None)).chain([(account, Some(job.user))]) {
            let mut usage = self.account_usage(name, user, self.now);
            edit(&mut usage);
            self.account_usage.entry(name.to_owned()).or_default().insert(user, usage);
        }
    }
}
