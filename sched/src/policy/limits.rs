//! Counts what each queue and each user has running, and checks a job against the limits and guarantees of
//! its queues.

use std::collections::BTreeMap;

use super::{Limit, QueueConfig, Queues, ancestors, is_within};
use crate::graph::{Amounts, Graph};
use crate::job::{QueuedJob, Uid};

/// The use that counts against limits, by queue and then by user. The user `None` has the whole queue's
/// totals. A job counts in its own queue and in every queue that encloses it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RunningTotals(BTreeMap<String, BTreeMap<Option<Uid>, Totals>>);

/// A number of jobs, and the sum of their resources.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub jobs: u64,
    pub amounts: Amounts,
}

impl RunningTotals {
    pub(crate) fn add(&mut self, queue: &str, user: Uid, amounts: &Amounts) {
        for name in ancestors(queue) {
            let by_user = self.0.entry(name.to_owned()).or_default();
            for whose in [None, Some(user)] {
                let totals = by_user.entry(whose).or_default();
                totals.jobs += 1;
                totals.amounts.add(amounts);
            }
        }
    }

    pub(crate) fn remove(&mut self, queue: &str, user: Uid, amounts: &Amounts) {
        for name in ancestors(queue) {
            let Some(by_user) = self.0.get_mut(name) else { continue };
            for whose in [None, Some(user)] {
                match by_user.get_mut(&whose) {
                    Some(totals) if totals.jobs > 1 => {
                        totals.jobs -= 1;
                        totals.amounts.subtract(amounts);
                    }
                    _ => _ = by_user.remove(&whose),
                }
            }
            if by_user.is_empty() {
                self.0.remove(name);
            }
        }
    }

    /// The totals of one user in a queue, or of the whole queue if `user` is `None`.
    pub fn totals(&self, queue: &str, user: Option<Uid>) -> Totals {
        self.0.get(queue).and_then(|by_user| by_user.get(&user)).cloned().unwrap_or_default()
    }

    /// The first of [`Self::all_reached`], which is the innermost.
    pub(crate) fn reached<'a>(
        &self,
        queues: &'a Queues,
        (queue, user): (&'a str, Uid),
        size: &Amounts,
    ) -> Option<(&'a str, Option<Uid>)> {
        self.all_reached(queues, (queue, user), size).next()
    }

    /// Each limit that one more job of this size would exceed, from the innermost queue outwards. A limit is
    /// named by its queue, and by the job's user if it is per user.
    pub(crate) fn all_reached<'a>(
        &self,
        queues: &'a Queues,
        job: (&'a str, Uid),
        size: &Amounts,
    ) -> impl Iterator<Item = (&'a str, Option<Uid>)> {
        limits(queues, job)
            .filter(|&(name, whose, limit)| limit.is_exceeded_by(&self.totals(name, whose), size))
            .map(|(name, whose, _)| (name, whose))
    }

    /// Whether, once `later` has started, some limit that binds both jobs would have no room for `first`.
    pub(crate) fn is_short_for_both(&self, queues: &Queues, first: &QueuedJob, later: &QueuedJob) -> bool {
        limits(queues, (&first.spec.queue, first.user)).any(|(name, whose, limit)| {
            let binds_later =
                whose.is_none_or(|user| user == later.user) && is_within(&later.spec.queue, name);
            let mut totals = self.totals(name, whose);
            totals.jobs += 1;
            totals.amounts.add(&later.spec.size);
            binds_later && limit.is_exceeded_by(&totals, &first.spec.size)
        })
    }

    /// A message for the user that names the rule which keeps a job of this size from starting now, or `None`
    /// if no rule does. `job` is the job's queue and user.
    pub(crate) fn obstacle(
        &self,
        graph: &Graph,
        queues: &Queues,
        job: (&str, Uid),
        size: &Amounts,
    ) -> Option<String> {
        if let Some((name, _)) = queues.over(job.0).find(|(_, config)| config.stopped) {
            return Some(format!("queue `{name}` is stopped"));
        }
        for (name, config) in queues.over(job.0) {
            if let Some((kind, max)) = config.max_per_job.exceeded_by(&Amounts::default(), size) {
                return Some(format!(
                    "over a limit: queue `{name}` allows {} per job",
                    graph.describe(kind, max)
                ));
            }
        }
        let (name, whose) = self.reached(queues, job, size)?;
        let limit = queues.get(name).ok()?.limit(whose);
        let totals = self.totals(name, whose);
        let (max, used) = match (limit.amounts.exceeded_by(&totals.amounts, size), limit.jobs.unwrap_or(0)) {
            (Some((kind, max)), _) => {
                (graph.describe(kind, max), graph.quantity(kind, totals.amounts.get(kind)))
            }
            (None, 1) => ("1 running job".into(), totals.jobs.to_string()),
            (None, max) => (format!("{max} running jobs"), totals.jobs.to_string()),
        };
        let per = if whose.is_some() { " per user" } else { "" };
        Some(format!("over a limit: queue `{name}` allows {max}{per}, with {used} in use"))
    }

    /// Whether a job at a limit may preempt its way in. That is so if the limit is the overall maximum of a
    /// queue, and the job fits within the guarantee of a queue inside that one.
    pub(crate) fn may_reclaim(&self, queues: &Queues, job: (&str, Uid), size: &Amounts) -> bool {
        let Some((outer, None)) = self.reached(queues, job, size) else { return false };
        // Both are ancestors of the job's queue, so the longer name is the inner queue.
        let is_guaranteed_inside =
            self.guarantees_with_room(queues, job.0, size).any(|inner| inner.len() > outer.len());
        is_guaranteed_inside && queues.over(job.0).all(|(_, config)| !config.stopped)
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
                && config.guaranteed.exceeded_by(&self.totals(name, None).amounts, size).is_none()
        });
        covered.map(|(name, _)| name)
    }
}

impl Limit {
    /// Whether as many jobs are running as this limit allows.
    pub(crate) fn is_at_max_jobs(&self, running: &Totals) -> bool {
        self.jobs.is_some_and(|max| running.jobs >= max)
    }

    /// Whether one more job of this size would exceed this limit.
    fn is_exceeded_by(&self, running: &Totals, size: &Amounts) -> bool {
        self.is_at_max_jobs(running) || self.amounts.exceeded_by(&running.amounts, size).is_some()
    }
}

/// Each limit that binds a user's jobs in a queue, from the innermost queue outwards. It comes with the name
/// of the queue that sets it, and with the user if it is per user.
fn limits<'a>(
    queues: &'a Queues,
    (queue, user): (&'a str, Uid),
) -> impl Iterator<Item = (&'a str, Option<Uid>, &'a Limit)> {
    let both = move |(name, config): (&'a str, &'a QueueConfig)| {
        [None, Some(user)].map(|whose| (name, whose, config.limit(whose)))
    };
    queues.over(queue).flat_map(both).filter(|(.., limit)| **limit != Limit::default())
}
