//! Counts what each queue, account, QOS and user has running, and checks a job against the limits, budgets and
//! guarantees that bind it.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::{Cost, Limit, LimitOwner, Limits, Queues, Scope, Unit};
use crate::graph::{Amounts, Graph};
use crate::job::{QueuedJob, Spec, Uid};

/// The use that counts against limits and budgets. A job counts for each of [`LimitOwner::all_of`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RunningTotals {
    /// By [`Scope`], then by name, and then by user. The user `None` has the totals of all users. Each pass takes
    /// a copy, and most change nothing, so it is copied on write.
    running: Arc<[BTreeMap<String, TotalsByUser>; 3]>,
    /// What the finished attempts of each account with a budget have cost in its current period. This alone is
    /// stored, and not derived from the jobs.
    spent: Arc<BTreeMap<String, Cost>>,
}

type TotalsByUser = BTreeMap<Option<Uid>, Totals>;

/// A number of jobs, and the sum of their resources.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub jobs: u64,
    pub amounts: Amounts,
    /// In the totals of a whole account, what its jobs would cost if they all ran to their time limits.
    pub committed: Cost,
}

/// A budget that cannot cover a job.
pub(crate) struct Shortfall<'a> {
    pub(crate) account: &'a str,
    unit: Unit,
    /// What the job may cost, or `None` if it has no time limit.
    cost: Option<u128>,
    budget: u128,
    spent: u128,
    committed: u128,
}

impl RunningTotals {
    pub(crate) fn add(&mut self, job: (&Spec, Uid), size: &Amounts) {
        self.add_as(1, job, size);
    }

    pub(crate) fn remove(&mut self, job: (&Spec, Uid), size: &Amounts) {
        self.remove_as(1, job, size);
    }

    /// Adds amounts that count as this many jobs. A volume counts as none.
    pub(crate) fn add_as(&mut self, jobs: u64, (spec, user): (&Spec, Uid), size: &Amounts) {
        for owner in LimitOwner::all_of(spec) {
            let by_name = &mut Arc::make_mut(&mut self.running)[owner.scope as usize];
            let by_user = by_name.entry(owner.name.to_owned()).or_default();
            for whose in [None, Some(user)] {
                let totals = by_user.entry(whose).or_default();
                totals.jobs += jobs;
                totals.amounts.add(size);
                totals.committed.add(&commitment(owner, whose, spec, size));
            }
        }
    }

    pub(crate) fn remove_as(&mut self, jobs: u64, (spec, user): (&Spec, Uid), size: &Amounts) {
        for owner in LimitOwner::all_of(spec) {
            let by_name = &mut Arc::make_mut(&mut self.running)[owner.scope as usize];
            let Some(by_user) = by_name.get_mut(owner.name) else { continue };
            for whose in [None, Some(user)] {
                let Some(totals) = by_user.get_mut(&whose) else { continue };
                totals.jobs = totals.jobs.saturating_sub(jobs);
                totals.amounts.subtract(size);
                totals.committed.subtract(&commitment(owner, whose, spec, size));
                if totals.jobs == 0 && totals.amounts.is_empty() {
                    by_user.remove(&whose);
                }
            }
            if by_user.is_empty() {
                by_name.remove(owner.name);
            }
        }
    }

    /// The totals of one user under an owner, or of all users if `user` is `None`.
    pub fn totals(&self, owner: LimitOwner<'_>, user: Option<Uid>) -> &Totals {
        static NONE: LazyLock<Totals> = LazyLock::new(Totals::default);
        let by_user = self.running[owner.scope as usize].get(owner.name);
        by_user.and_then(|by_user| by_user.get(&user)).unwrap_or_else(|| &NONE)
    }

    /// These totals as they would be if no job were running.
    pub(crate) fn idle(&self) -> Self {
        Self { spent: self.spent.clone(), ..Self::default() }
    }

    /// What each account with a budget has spent in its current period.
    pub fn spent(&self) -> &BTreeMap<String, Cost> {
        &self.spent
    }

    pub(crate) fn spent_mut(&mut self) -> &mut BTreeMap<String, Cost> {
        Arc::make_mut(&mut self.spent)
    }

    /// The first of [`Self::all_reached`].
    pub(crate) fn reached<'a>(
        &self,
        queues: &'a Queues,
        job: (&'a Spec, Uid),
        size: &Amounts,
    ) -> Option<(LimitOwner<'a>, Option<Uid>, &'a Limit)> {
        self.all_reached(queues, job, size).next()
    }

    /// Each limit that one more job of this size would exceed, with its owner, and with the job's user if it is
    /// per user.
    pub(crate) fn all_reached<'a>(
        &self,
        queues: &'a Queues,
        job: (&'a Spec, Uid),
        size: &Amounts,
    ) -> impl Iterator<Item = (LimitOwner<'a>, Option<Uid>, &'a Limit)> {
        limits(queues, job)
            .filter(|&(owner, whose, limit)| limit.is_exceeded_by(self.totals(owner, whose), size))
    }

    /// Whether, once `later` has started, some limit that binds both jobs would have no room for `first`.
    pub(crate) fn is_short_for_both(&self, queues: &Queues, first: &QueuedJob, later: &QueuedJob) -> bool {
        limits(queues, (&first.spec, first.user)).any(|(owner, whose, limit)| {
            let binds_later = whose.is_none_or(|user| user == later.user) && owner.binds(&later.spec);
            let mut totals = self.totals(owner, whose).clone();
            totals.jobs += 1;
            totals.amounts.add(&later.spec.size);
            binds_later && limit.is_exceeded_by(&totals, &first.spec.size)
        })
    }

    /// Charges an account as much of a cost as its budget has left, beside what its running jobs may still cost.
    pub(crate) fn spend_within(&mut self, account: &str, budget: &Cost, cost: &Cost) {
        let mut left = budget.clone();
        left.subtract(&self.totals(Scope::Account.named(account), None).committed);
        let spent = self.spent_mut().entry(account.to_owned()).or_default();
        left.subtract(spent);
        spent.add(&cost.at_most(&left));
    }

    /// The innermost budget that cannot cover a job of this size for its whole time limit.
    pub(crate) fn shortfall<'a>(
        &self,
        queues: &'a Queues,
        spec: &'a Spec,
        size: &Amounts,
    ) -> Option<Shortfall<'a>> {
        let accounts = queues.accounts.over(spec.account.as_deref()?);
        for (account, config) in accounts.filter(|(_, config)| !config.budget.is_empty()) {
            let costs = Cost::of(spec, size, spec.limit.unwrap_or(Duration::MAX));
            let committed = &self.totals(Scope::Account.named(account), None).committed;
            for (unit, budget) in config.budget.iter() {
                let spent = self.spent.get(account).map_or(0, |spent| spent.get(unit));
                let committed = committed.get(unit);
                if costs.get(unit) > budget.saturating_sub(spent).saturating_sub(committed) {
                    let cost = spec.limit.map(|_| costs.get(unit));
                    return Some(Shortfall { account, unit, cost, budget, spent, committed });
                }
            }
        }
        None
    }

    /// Whether every rule lets a job of this size start now. A pass asks this about each of its jobs, so it looks
    /// each queue up only once, and leaves it to [`Self::obstacle`] to say which rule comes first.
    pub(crate) fn allows(&self, queues: &Queues, (spec, user): (&Spec, Uid), size: &Amounts) -> bool {
        let has_room = |owner, limits: &Limits| {
            let is_reached = |whose| {
                let limit = limits.on_running(whose);
                limit.is_set() && limit.is_exceeded_by(self.totals(owner, whose), size)
            };
            limits.max_per_job.exceeded_by(&Amounts::default(), size).is_none()
                && !is_reached(None)
                && !is_reached(Some(user))
        };
        for (name, config) in queues.over(&spec.queue) {
            if config.stopped || !has_room(Scope::Queue.named(name), &config.limits) {
                return false;
            }
        }
        if spec.account.is_none() && spec.qos.is_none() {
            return true;
        }
        let mut others = queues.limits_over(spec).filter(|(owner, _)| owner.scope != Scope::Queue);
        others.all(|(owner, limits)| has_room(owner, limits)) && self.shortfall(queues, spec, size).is_none()
    }

    /// A message for the user that names the rule which keeps a job of this size from starting now, or `None`
    /// if no rule does.
    pub(crate) fn obstacle(
        &self,
        graph: &Graph,
        queues: &Queues,
        job @ (spec, _): (&Spec, Uid),
        size: &Amounts,
    ) -> Option<String> {
        if self.allows(queues, job, size) {
            return None;
        }
        if let Some((name, _)) = queues.over(&spec.queue).find(|(_, config)| config.stopped) {
            return Some(format!("queue `{name}` is stopped"));
        }
        for (owner, limits) in queues.limits_over(spec) {
            if let Some((kind, max)) = limits.max_per_job.exceeded_by(&Amounts::default(), size) {
                return Some(format!("over a limit: {owner} allows {} per job", graph.describe(kind, max)));
            }
        }
        let Some((owner, whose, limit)) = self.reached(queues, job, size) else {
            return Some(format!("over budget: {}", self.shortfall(queues, spec, size)?.describe(graph)));
        };
        let totals = self.totals(owner, whose);
        let (max, used) = match (limit.amounts.exceeded_by(&totals.amounts, size), limit.jobs.unwrap_or(0)) {
            (Some((kind, max)), _) => {
                (graph.describe(kind, max), graph.quantity(kind, totals.amounts.get(kind)))
            }
            (None, 1) => ("1 running job".into(), totals.jobs.to_string()),
            (None, max) => (format!("{max} running jobs"), totals.jobs.to_string()),
        };
        let per = if whose.is_some() { " per user" } else { "" };
        Some(format!("over a limit: {owner} allows {max}{per}, with {used} in use"))
    }

    /// Like [`Self::obstacle`], for a running job that has `held` and would get `more`. Its budgets must cover
    /// the sum for `unpaid`, the part of its time limit that they have not been charged for yet.
    pub(crate) fn obstacle_to_growth(
        &self,
        graph: &Graph,
        queues: &Queues,
        (spec, user): (&Spec, Uid),
        [held, more]: [&Amounts; 2],
        unpaid: Option<Duration>,
    ) -> Option<String> {
        let mut others = self.clone();
        others.remove((spec, user), held);
        let mut size = held.clone();
        size.add(more);
        let why = others.obstacle(graph, queues, (&Spec { limit: unpaid, ..spec.clone() }, user), &size)?;
        Some(why.replace(" in use", " in use beside this job"))
    }

    /// A message that names the limit on amounts which a new volume of this size would exceed, if there is one.
    pub(crate) fn obstacle_to_volume(
        &self,
        graph: &Graph,
        queues: &Queues,
        volume: (&Spec, Uid),
        size: &Amounts,
    ) -> Option<String> {
        limits(queues, volume).find_map(|(owner, whose, limit)| {
            let used = &self.totals(owner, whose).amounts;
            let (kind, max) = limit.amounts.exceeded_by(used, size)?;
            let per = if whose.is_some() { " per user" } else { "" };
            let used = graph.quantity(kind, used.get(kind));
            Some(format!(
                "over a limit: {owner} allows {}{per}, with {used} in use",
                graph.describe(kind, max)
            ))
        })
    }

    /// Whether a job at a limit may preempt its way in. That is so if the limit is the overall maximum of a
    /// queue, and the job fits within the guarantee of a queue inside that one.
    pub(crate) fn may_reclaim(&self, queues: &Queues, job @ (spec, _): (&Spec, Uid), size: &Amounts) -> bool {
        let Some((LimitOwner { scope: Scope::Queue, name: outer }, None, _)) =
            self.reached(queues, job, size)
        else {
            return false;
        };
        // Both are ancestors of the job's queue, so the longer name is the inner queue.
        let is_guaranteed_inside =
            self.guarantees_with_room(queues, &spec.queue, size).any(|inner| inner.len() > outer.len());
        is_guaranteed_inside
            && queues.over(&spec.queue).all(|(_, config)| !config.stopped)
            && self.shortfall(queues, spec, size).is_none()
    }

    /// Whether a job of this size fits within the guarantee of its queue, or of a queue that encloses it.
    pub(crate) fn is_within_guarantee(&self, queues: &Queues, queue: &str, size: &Amounts) -> bool {
        self.guarantees_with_room(queues, queue, size).next().is_some()
    }

    /// The queues, from `queue` outwards, whose guarantees have room for a job of this size. A guarantee
    /// counts only if it names a resource type that the job uses.
    pub(crate) fn guarantees_with_room<'a>(
        &self,
        queues: &'a Queues,
        queue: &'a str,
        size: &Amounts,
    ) -> impl Iterator<Item = &'a str> {
        let covered = queues.over(queue).filter(|(name, config)| {
            config.guaranteed.iter().any(|(kind, _)| size.get(kind) > 0)
                && config
                    .guaranteed
                    .exceeded_by(&self.totals(Scope::Queue.named(name), None).amounts, size)
                    .is_none()
        });
        covered.map(|(name, _)| name)
    }
}

impl Limit {
    fn is_set(&self) -> bool {
        self.jobs.is_some() || !self.amounts.is_empty()
    }

    /// Whether as many jobs are running as this limit allows.
    pub(crate) fn is_at_max_jobs(&self, running: &Totals) -> bool {
        self.jobs.is_some_and(|max| running.jobs >= max)
    }

    /// Whether one more job of this size would exceed this limit.
    fn is_exceeded_by(&self, running: &Totals, size: &Amounts) -> bool {
        self.is_at_max_jobs(running) || self.amounts.exceeded_by(&running.amounts, size).is_some()
    }
}

impl Shortfall<'_> {
    /// Whether the budget could cover the job in a later period, or once running jobs have ended early.
    pub(crate) fn may_pass(&self, queues: &Queues) -> bool {
        let is_renewed = queues.accounts.get(self.account).is_ok_and(|config| config.period.is_some());
        let most = if is_renewed { self.budget } else { self.budget.saturating_sub(self.spent) };
        self.cost.is_some_and(|cost| cost <= most)
    }

    pub(crate) fn describe(&self, graph: &Graph) -> String {
        let Self { account, unit, .. } = *self;
        let Some(cost) = self.cost else {
            return format!(
                "account `{account}` has a budget of {}, so the job needs a time limit",
                unit.name(graph)
            );
        };
        let left = self.budget.saturating_sub(self.spent).saturating_sub(self.committed);
        let [cost, left, budget, committed] =
            [cost, left, self.budget, self.committed].map(|amount| unit.describe(graph, amount));
        let running =
            if self.committed > 0 { format!(", beside {committed} for running jobs") } else { String::new() };
        format!(
            "the job may cost {cost}, but account `{account}` has {left} left of its budget of {budget}{running}"
        )
    }
}

/// What a running job adds to [`Totals::committed`]. A job without a time limit adds nothing, since it can only
/// have started before its account had a budget.
fn commitment(owner: LimitOwner<'_>, whose: Option<Uid>, spec: &Spec, size: &Amounts) -> Cost {
    match (owner.scope, whose, spec.limit) {
        (Scope::Account, None, Some(limit)) => Cost::of(spec, size, limit),
        _ => Cost::default(),
    }
}

/// Each limit on running jobs that binds a user's job. It comes with its owner, and with the user if it is per
/// user.
fn limits<'a>(
    queues: &'a Queues,
    (spec, user): (&'a Spec, Uid),
) -> impl Iterator<Item = (LimitOwner<'a>, Option<Uid>, &'a Limit)> {
    let both = move |(owner, limits): (LimitOwner<'a>, &'a Limits)| {
        [None, Some(user)].map(|whose| (owner, whose, limits.on_running(whose)))
    };
    queues.limits_over(spec).flat_map(both).filter(|(.., limit)| limit.is_set())
}
