//! What each queue and user holds now, and what that leaves them.

use std::collections::BTreeMap;

use super::{Limit, QueueConfig, Queues, ancestors};
use crate::graph::{Amounts, Graph};
use crate::job::{QueuedJob, Uid};

/// A job counts in its queue and in all above it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RunningTotals(BTreeMap<String, BTreeMap<Option<Uid>, Totals>>);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub jobs: u64,
    pub amounts: Amounts,
}

impl RunningTotals {
    pub(crate) fn add(&mut self, queue: &str, user: Uid, amounts: &Amounts) {
        for name in ancestors(queue) {
            let tallies = self.0.entry(name.to_owned()).or_default();
            for whose in [None, Some(user)] {
                let tally = tallies.entry(whose).or_default();
                tally.jobs += 1;
                tally.amounts.add(amounts);
            }
        }
    }

    pub(crate) fn remove(&mut self, queue: &str, user: Uid, amounts: &Amounts) {
        for name in ancestors(queue) {
            let Some(tallies) = self.0.get_mut(name) else { continue };
            for whose in [None, Some(user)] {
                match tallies.get_mut(&whose) {
                    Some(tally) if tally.jobs > 1 => {
                        tally.jobs -= 1;
                        tally.amounts.subtract(amounts);
                    }
                    _ => _ = tallies.remove(&whose),
                }
            }
            if tallies.is_empty() {
                self.0.remove(name);
            }
        }
    }

    /// One user's, or everyone's.
    pub fn tally(&self, queue: &str, user: Option<Uid>) -> Totals {
        self.0.get(queue).and_then(|tallies| tallies.get(&user)).cloned().unwrap_or_default()
    }

    /// The queue, and the user if it is per user, of a maximum that a job of this size would pass.
    pub(crate) fn reached<'a>(
        &self,
        queues: &'a Queues,
        (queue, user): (&'a str, Uid),
        size: &Amounts,
    ) -> Option<(&'a str, Option<Uid>)> {
        self.all_reached(queues, (queue, user), size).next()
    }

    pub(crate) fn all_reached<'a>(
        &self,
        queues: &'a Queues,
        job: (&'a str, Uid),
        size: &Amounts,
    ) -> impl Iterator<Item = (&'a str, Option<Uid>)> {
        let passed = caps(queues, job).filter(|&(name, whose, cap)| {
            let tally = self.tally(name, whose);
            cap.jobs.is_some_and(|most| tally.jobs >= most)
                || cap.amounts.passed_by(&tally.amounts, size).is_some()
        });
        passed.map(|(name, whose, _)| (name, whose))
    }

    /// Whether some maximum that binds two jobs has no room for both.
    pub(crate) fn is_short_for_both(&self, queues: &Queues, one: &QueuedJob, other: &QueuedJob) -> bool {
        let binds_other = |name: &str, whose: Option<Uid>| {
            whose.is_none_or(|user| user == other.user) && ancestors(&other.spec.queue).any(|own| own == name)
        };
        caps(queues, (&one.spec.queue, one.user)).any(|(name, whose, cap)| {
            let mut tally = self.tally(name, whose);
            tally.amounts.add(&other.spec.size);
            let is_short = cap.jobs.is_some_and(|most| tally.jobs + 1 >= most)
                || cap.amounts.passed_by(&tally.amounts, &one.spec.size).is_some();
            is_short && binds_other(name, whose)
        })
    }

    /// The rule that keeps a job of this size from starting now, if one does.
    pub(crate) fn obstacle(
        &self,
        graph: &Graph,
        queues: &Queues,
        job: (&str, Uid),
        size: &Amounts,
    ) -> Option<String> {
        if let Some((name, _)) = queues.over(job.0).find(|(_, rules)| rules.stopped) {
            return Some(format!("queue `{name}` is stopped"));
        }
        for (name, rules) in queues.over(job.0) {
            if let Some((kind, most)) = rules.max_per_job.passed_by(&Amounts::default(), size) {
                return Some(format!(
                    "over a limit: queue `{name}` allows {} per job",
                    graph.describe(kind, most)
                ));
            }
        }
        let (name, whose) = self.reached(queues, job, size)?;
        let cap = queues.get(name).ok()?.cap(whose);
        let tally = self.tally(name, whose);
        let (most, used) = match (cap.amounts.passed_by(&tally.amounts, size), cap.jobs.unwrap_or(0)) {
            (Some((kind, most)), _) => {
                (graph.describe(kind, most), graph.quantity(kind, tally.amounts.get(kind)))
            }
            (None, 1) => ("1 running job".into(), tally.jobs.to_string()),
            (None, most) => (format!("{most} running jobs"), tally.jobs.to_string()),
        };
        let per = if whose.is_some() { " per user" } else { "" };
        Some(format!("over a limit: queue `{name}` allows {most}{per}, with {used} in use"))
    }

    /// Whether a job is owed room by its queue, and kept from it only by the maximum of a queue around that.
    pub(crate) fn may_reclaim(&self, queues: &Queues, job: (&str, Uid), size: &Amounts) -> bool {
        let is_inside = |outer: &str| self.owed(queues, job.0, size).any(|owed| owed.len() > outer.len());
        self.reached(queues, job, size).is_some_and(|(outer, user)| user.is_none() && is_inside(outer))
            && queues.over(job.0).all(|(_, rules)| !rules.stopped)
    }

    /// The queues, from this one outwards, whose guarantees have room for a job of this size.
    pub(crate) fn owed<'a>(
        &self,
        queues: &'a Queues,
        queue: &'a str,
        size: &Amounts,
    ) -> impl Iterator<Item = &'a str> {
        let covered = queues.over(queue).filter(|(name, rules)| {
            rules.guaranteed.iter().any(|(kind, _)| size.get(kind) > 0)
                && rules.guaranteed.passed_by(&self.tally(name, None).amounts, size).is_none()
        });
        covered.map(|(name, _)| name)
    }
}

/// Each maximum that binds a user's jobs in a queue, with its queue, and the user if it is per user.
fn caps<'a>(
    queues: &'a Queues,
    (queue, user): (&'a str, Uid),
) -> impl Iterator<Item = (&'a str, Option<Uid>, &'a Limit)> {
    let both = move |(name, rules): (&'a str, &'a QueueConfig)| {
        [None, Some(user)].map(|whose| (name, whose, rules.cap(whose)))
    };
    queues.over(queue).flat_map(both).filter(|(.., cap)| **cap != Limit::default())
}
