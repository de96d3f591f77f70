//! Accounts and QOS in the ledger: edits to them, users' groups, and the charging and renewal of budgets.
//!
//! A running job counts against its budgets for its whole time limit, in the running totals. When it ends, that
//! is replaced by what it really cost. A budget can therefore not be overspent.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::admin_overrides::is_longer;
use super::{Job, Ledger, Refusal, StateChange, Subject};
use crate::graph::Amounts;
use crate::job::{Gid, JobId, Outcome, Spec, Uid};
use crate::policy::{Cost, LimitOwner, RulesEdit, Scope};
use crate::time::Timestamp;

/// The most time that a job pays for after it was told to stop. Any more is due to its nodes, and not to the job.
const MAX_CHARGED_GRACE: Duration = Duration::from_secs(60);

/// A change to who may use the cluster, and under which rules.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AccountChange {
    Account(String, RulesEdit),
    Qos(String, RulesEdit),
    /// Records a user's Unix groups, among those that some rule names.
    Groups(Uid, BTreeSet<Gid>),
}

impl Ledger {
    pub(super) fn change_accounts(&mut self, change: &AccountChange) -> Result<(), Refusal> {
        let graph = self.graph()?;
        let (owner, edit) = match change {
            AccountChange::Account(name, edit) => (Scope::Account.named(name), edit),
            AccountChange::Qos(name, edit) => (Scope::Qos.named(name), edit),
            AccountChange::Groups(user, groups) => {
                self.set_groups(*user, groups);
                return Ok(());
            }
        };
        let mut queues = Arc::unwrap_or_clone(self.queues.clone());
        if owner.scope == Scope::Account {
            Arc::make_mut(&mut queues.accounts).edit((graph, &queues.qos, self.now), owner.name, edit)?;
        } else {
            queues.qos.edit((graph, &queues.accounts), owner.name, edit)?;
        }
        if *edit == RulesEdit::Remove
            && let Some(job) = self.active.values().find(|job| owner.binds(&job.spec))
        {
            return Err(format!("job {} still has {owner}; wait for it, or cancel it", job.id).into());
        }
        self.queues = Arc::new(queues);
        if owner.scope == Scope::Account {
            self.forget_unneeded_use(owner.name);
        }
        self.event_log.record(Subject::Cluster, format!("{owner} {}", edit.past_tense()));
        self.changes.push(StateChange::RulesChanged);
        Ok(())
    }

    /// Forgets what an account has spent if it has no budget, and its recent use if it has been removed.
    fn forget_unneeded_use(&mut self, account: &str) {
        let config = self.queues.accounts.configs.get(account);
        if config.is_none_or(|config| config.budget.is_empty()) {
            self.running_totals.spent_mut().remove(account);
        }
        if config.is_none() {
            self.account_usage.remove(account);
        }
    }

    /// Every Unix group that a queue, an account, a QOS, a reservation or a volume admits.
    pub fn named_groups(&self) -> BTreeSet<Gid> {
        let of_reservations = self.reservations().flat_map(|reservation| reservation.groups.iter().copied());
        let of_volumes = self.volumes().values().filter_map(|volume| volume.group);
        self.queues.named_groups().chain(of_reservations).chain(of_volumes).collect()
    }

    fn set_groups(&mut self, user: Uid, groups: &BTreeSet<Gid>) {
        let memberships = Arc::make_mut(&mut Arc::make_mut(&mut self.queues).memberships);
        if groups.is_empty() {
            memberships.remove(&user);
        } else {
            memberships.insert(user, groups.clone());
        }
        for reservation in self.reservations.values_mut().filter(|reservation| !reservation.groups.is_empty())
        {
            let reservation = Arc::make_mut(reservation);
            if reservation.groups.is_disjoint(groups) {
                reservation.members.remove(&user);
            } else {
                reservation.members.insert(user);
            }
        }
        self.changes.push(StateChange::RulesChanged);
    }

    /// Refuses `count` more jobs with this spec if the user would have too many, or if a budget could never cover
    /// one of them. `before` is the spec that the jobs have now, if they are only moved.
    pub(super) fn check_room(
        &self,
        user: Uid,
        spec: &Spec,
        count: u64,
        before: Option<&Spec>,
    ) -> Result<(), String> {
        for (owner, limits) in self.queues.limits_over(spec) {
            let Some(most) = limits.max_submitted_per_user else { continue };
            if before.is_some_and(|before| owner.binds(before)) {
                continue;
            }
            let has = self.unfinished_count(user, owner);
            if has.saturating_add(count) > most {
                return Err(format!(
                    "{owner} allows each user {most} unfinished jobs, and user {} has {has}; wait for some to finish",
                    user.0
                ));
            }
        }
        match self.running_totals.idle().shortfall(&self.queues, spec, &spec.size) {
            Some(shortfall) if !shortfall.may_pass(&self.queues) => {
                Err(shortfall.describe(self.graph().map_err(|why| why.to_string())?))
            }
            _ => Ok(()),
        }
    }

    /// Does [`Self::check_room`] for jobs that are moved together. Each item of `jobs` is a job and its new spec.
    pub(super) fn check_room_for_moves(&self, jobs: &[(&Job, &Spec)]) -> Result<(), String> {
        let mut moved = BTreeMap::<Uid, u64>::new();
        for &(job, spec) in jobs {
            let count = moved.entry(job.user).or_default();
            *count += job.array.as_ref().map_or(1, |array| array.unstarted_count());
            self.check_room(job.user, spec, *count, Some(&job.spec))?;
        }
        Ok(())
    }

    /// How many unfinished jobs and array elements a user has under an owner.
    fn unfinished_count(&self, user: Uid, owner: LimitOwner<'_>) -> u64 {
        let ids = self.by_name.range((user, 0)..=(user, u64::MAX)).flat_map(|(_, ids)| ids);
        let jobs = ids.filter_map(|id| self.active.get(id)).filter(|job| owner.binds(&job.spec));
        jobs.map(|job| job.array.as_ref().map_or(1, |array| array.unstarted_count() + array.active)).sum()
    }

    /// The time limit that a running job gets when `limit` is asked for. Under a budget, a limit that has already
    /// passed is raised to the time that the job has run, so that the job still pays for that time.
    pub(super) fn payable_limit(&self, job: &Job, limit: Option<Duration>) -> Option<Duration> {
        let mut accounts = job.spec.account.iter().flat_map(|name| self.queues.accounts.over(name));
        let has_budget = accounts.any(|(_, config)| !config.budget.is_empty());
        let Some(started) = job.started.filter(|_| has_budget && job.active.is_some()) else { return limit };
        let elapsed =
            Duration::from_millis(self.now.min(started.after(job.spec.limit)).0.saturating_sub(started.0));
        limit.map(|limit| limit.max(elapsed))
    }

    /// Refuses longer time limits for running jobs, unless their budgets cover them all together. Each item of
    /// `jobs` is a job and its updated spec.
    pub(super) fn check_budgets_cover(&self, jobs: &[(&Job, &Spec)]) -> Result<(), Refusal> {
        let mut totals = self.running_totals.clone();
        for &(job, spec) in jobs {
            let Some(active) = job.active.as_ref().filter(|_| is_longer(spec.limit, job.spec.limit)) else {
                continue;
            };
            totals.remove((&job.spec, job.user), &active.size);
            if let Some(shortfall) = totals.shortfall(&self.queues, spec, &active.size) {
                return Err(
                    format!("job {}: {}", self.name_of(job.id), shortfall.describe(self.graph()?)).into()
                );
            }
            totals.add((spec, job.user), &active.size);
        }
        Ok(())
    }

    /// Charges each budget of a job for an attempt that had `size`, and that ended or was told to at `stopped`. The
    /// time before a budget's current period is not charged, nor that up to `charged`.
    pub(super) fn spend(
        &mut self,
        id: JobId,
        size: &Amounts,
        charged: Option<Timestamp>,
        stopped: Timestamp,
    ) {
        let Some(job) = self.active.get(&id) else { return };
        let (Some(account), Some(started)) = (&job.spec.account, job.started) else { return };
        let end = stopped.min(started.after(job.spec.limit));
        // A job that ignores SIGTERM runs on until it is killed. If that time were free, many jobs with tiny time
        // limits could use far more than their budget.
        let is_signaled = matches!(job.outcome, Some(Outcome::Timeout | Outcome::Canceled));
        let exited = if is_signaled { self.now.min(stopped.after(Some(MAX_CHARGED_GRACE))) } else { end };
        for (name, config) in
            self.queues.accounts.over(account).filter(|(_, config)| !config.budget.is_empty())
        {
            let between = |from: Timestamp, until: Timestamp| {
                Duration::from_millis(until.0.saturating_sub(from.max(config.period_start).0))
            };
            let time = between(charged.unwrap_or(started), end);
            let spent = self.running_totals.spent_mut().entry(name.to_owned()).or_default();
            spent.add(&Cost::of(&job.spec, size, time));
            let grace = Cost::of(&job.spec, size, between(stopped, exited));
            self.running_totals.spend_within(name, &config.budget, &grace);
        }
    }

    /// The earliest time at which a budget is renewed.
    pub(super) fn next_renewal(&self) -> Option<Timestamp> {
        self.queues.accounts.configs.values().filter_map(|config| config.period_end()).min()
    }

    /// Starts a new period for each budget whose period has ended, and moves back the start of any period that
    /// lies in the future because a wrong clock has been set back.
    pub(super) fn renew_budgets(&mut self) {
        let now = self.now;
        for (name, config) in &self.queues.accounts.clone().configs {
            let start = match (config.period_end(), config.period) {
                (Some(end), Some(period)) if end <= now => {
                    self.running_totals.spent_mut().remove(name);
                    Timestamp(now.0 - (now.0 - end.0) % (period.as_millis() as u64).max(1))
                }
                _ if config.period_start > now => now,
                _ => continue,
            };
            let accounts = Arc::make_mut(&mut Arc::make_mut(&mut self.queues).accounts);
            accounts
                .configs
                .entry(name.clone())
                .and_modify(|config| Arc::make_mut(config).period_start = start);
            self.changes.push(StateChange::RulesChanged);
        }
    }

    /// Finds spending that no budget accounts for.
    pub(super) fn audit_budgets(&self) -> Vec<String> {
        let has_budget =
            |name: &&String| self.queues.accounts.get(name).is_ok_and(|config| !config.budget.is_empty());
        let stray = self.running_totals.spent().keys().filter(|name| !has_budget(name));
        stray.map(|name| format!("account `{name}` has spent a budget that it does not have")).collect()
    }
}
