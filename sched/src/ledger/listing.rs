//! Jobs a page at a time, with arrays as their elements.

use std::borrow::Cow;
use std::ops::Bound;

use serde::{Deserialize, Serialize};

use super::{Job, Ledger};
use crate::job::{JobId, Outcome, State, Uid};
use crate::time::Timestamp;
use crate::version::ShownSince;

/// A page looks at no more records than this, however few of them are wanted.
const MOST_SCANNED: usize = 20_000;

/// Which jobs to list, in order of id. An empty list allows any.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Listing {
    pub finished_too: bool,
    /// Whether one element stands for all those of its array that never started.
    pub folded: bool,
    pub after: Option<JobId>,
    pub through: Option<JobId>,
    pub users: Vec<Uid>,
    pub names: Vec<String>,
    pub queues: Vec<String>,
    pub states: Vec<State>,
    /// Of the jobs that have finished. A server of the first release ignores this and the times.
    #[serde(with = "ShownSince::<2>")]
    pub outcomes: Vec<Outcome>,
    /// Leaves out the jobs that had ended before the first, or were submitted after the second.
    #[serde(with = "ShownSince::<2>")]
    pub since: Option<Timestamp>,
    #[serde(with = "ShownSince::<2>")]
    pub until: Option<Timestamp>,
}

impl Listing {
    fn wants(&self, job: &Job) -> bool {
        fn allows<T: PartialEq>(list: &[T], own: &T) -> bool {
            list.is_empty() || list.contains(own)
        }
        let outcome = job.outcome.filter(|_| job.state == State::Finished);
        allows(&self.users, &job.user)
            && outcome.is_none_or(|own| allows(&self.outcomes, &own))
            && job.ended.zip(self.since).is_none_or(|(ended, since)| ended >= since)
            && self.until.is_none_or(|until| job.submitted <= until)
            && allows(&self.states, &job.state)
            && allows(&self.names, &job.spec.name)
            && allows(&self.queues, &job.spec.queue)
    }
}

impl Ledger {
    /// The running and completing jobs, the most urgent first.
    pub fn holding_jobs(&self) -> impl Iterator<Item = &Job> {
        self.holding.iter().rev().filter_map(|(_, id)| self.active.get(id))
    }

    /// How many jobs have yet to start, with each array as its elements.
    pub fn waiting_count(&self) -> u64 {
        let arrays = self.arrays.iter().filter_map(|id| self.active.get(id));
        let unborn = |job: &Job| {
            job.array.as_ref().filter(|_| job.state < State::Completing).map_or(0, |own| own.unborn_count())
        };
        let records = (self.active.len() - self.holding.len()) as u64;
        arrays.fold(records, |count, job| count.saturating_add(unborn(job)) - 1)
    }

    /// The last to finish comes first.
    pub fn latest_jobs(&self) -> impl Iterator<Item = &Job> {
        self.history.iter().rev().filter_map(|(_, id)| self.finished.get(id))
    }

    /// The first jobs of a listing, and the `after` of its next page if it may have one.
    pub fn page(&self, listing: &Listing, most: usize) -> (Vec<Cow<'_, Job>>, Option<JobId>) {
        let &Listing { finished_too, folded, after, through, .. } = listing;
        let last = through.unwrap_or(JobId(u64::MAX));
        let mut jobs = Vec::new();
        // Each of the three sources is complete up to here.
        let mut horizon = last;
        for table in [&self.active].into_iter().chain(finished_too.then_some(&self.finished)) {
            let records = table.after(after);
            let enough = jobs.len().saturating_add(most);
            for (job, scanned) in records.take_while(|job| job.id <= last).zip(1..) {
                jobs.extend((job.array.is_none() && listing.wants(job)).then_some(Cow::Borrowed(job)));
                if jobs.len() >= enough || scanned == MOST_SCANNED {
                    horizon = horizon.min(job.id);
                    break;
                }
            }
        }

        let from = after.map(|after| self.array_of(after).map_or(after, |array| array.id));
        let arrays = self.arrays.range((from.map_or(Bound::Unbounded, Bound::Included), Bound::Unbounded));
        let arrays = arrays
            .take_while(|&&id| id <= horizon)
            .filter_map(|&id| self.job(id).ok())
            .filter(|job| finished_too || job.state < State::Completing);
        let unborn = arrays.flat_map(|job| {
            let ids = job.array.iter().flat_map(move |array| array.unstarted(after.filter(|_| !folded)));
            let ids = ids.take(if folded { 1 } else { most }).filter(move |&id| Some(id) > after);
            // They are all alike.
            ids.filter_map(|id| job.unstarted(id)).take_while(|element| listing.wants(element))
        });
        jobs.extend(unborn.take(most).map(Cow::Owned));
        jobs.retain(|job| job.id <= horizon);
        jobs.sort_unstable_by_key(|job| job.id);
        jobs.truncate(most);
        let horizon = jobs.last().filter(|_| jobs.len() == most).map_or(horizon, |job| job.id);
        (jobs, Some(horizon).filter(|&horizon| horizon < last))
    }
}
