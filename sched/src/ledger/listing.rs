//! Lists jobs a page at a time. An array is listed as its elements.

use std::borrow::Cow;
use std::ops::Bound;

use serde::{Deserialize, Serialize};

use super::{Job, Ledger};
use crate::job::{JobId, Outcome, State, Uid};
use crate::time::Timestamp;
use crate::version::ShownSince;

/// One page scans at most this many active and this many finished records, however few of them match.
const MAX_SCANNED: usize = 20_000;

/// A filter that selects the jobs to list, in order of id. An empty list of values allows any value.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Listing {
    /// Whether to list finished jobs as well as active ones.
    pub finished_too: bool,
    /// Whether to list only the first of an array's elements that have no record, to stand for all of them.
    pub folded: bool,
    /// List only ids above this one. It is how a client asks for the next page.
    pub after: Option<JobId>,
    /// List only ids up to and including this one.
    pub through: Option<JobId>,
    pub users: Vec<Uid>,
    pub names: Vec<String>,
    pub queues: Vec<String>,
    pub states: Vec<State>,
    /// The allowed outcomes of finished jobs. A server of the first release ignores this field, `since` and
    /// `until`.
    #[serde(with = "ShownSince::<2>")]
    pub outcomes: Vec<Outcome>,
    /// Leaves out the jobs that ended before this time.
    #[serde(with = "ShownSince::<2>")]
    pub since: Option<Timestamp>,
    /// Leaves out the jobs that were submitted after this time.
    #[serde(with = "ShownSince::<2>")]
    pub until: Option<Timestamp>,
    /// Whether each job comes with its finished steps.
    #[serde(with = "ShownSince::<2>")]
    pub with_steps: bool,
    /// Whether the jobs that the ledger has forgotten are listed too, from the accounting records.
    #[serde(with = "ShownSince::<2>")]
    pub with_records: bool,
    /// With `with_records`, whether a job that was requeued is listed once for each attempt.
    #[serde(with = "ShownSince::<2>")]
    pub with_attempts: bool,
}

impl Listing {
    /// The listing of one job with its steps.
    pub fn with_steps_of(job: JobId) -> Self {
        let after = Some(JobId(job.0.saturating_sub(1)));
        Self {
            finished_too: true,
            after,
            through: Some(job),
            with_steps: true,
            with_records: true,
            ..Self::default()
        }
    }
    fn wants(&self, job: &Job) -> bool {
        fn allows<T: PartialEq>(allowed: &[T], value: &T) -> bool {
            allowed.is_empty() || allowed.contains(value)
        }
        let outcome = if job.state == State::Finished { job.outcome } else { None };
        allows(&self.users, &job.user)
            && outcome.is_none_or(|outcome| allows(&self.outcomes, &outcome))
            && job.ended.zip(self.since).is_none_or(|(ended, since)| ended >= since)
            && self.until.is_none_or(|until| job.submitted <= until)
            && allows(&self.states, &job.state)
            && allows(&self.names, &job.spec.name)
            && allows(&self.queues, &job.spec.queue)
    }
}

impl Ledger {
    /// The running and completing jobs, the most urgent first.
    pub fn running_jobs(&self) -> impl Iterator<Item = &Job> {
        self.allocated.keys().rev().filter_map(|(_, id)| self.active.get(id))
    }

    /// How many jobs have yet to start. An array counts as the number of its elements that have yet to start.
    pub fn waiting_count(&self) -> u64 {
        let mut count = (self.active.len() - self.allocated.len()) as u64;
        for job in self.arrays.iter().filter_map(|id| self.active.get(id)) {
            if job.state < State::Completing
                && let Some(array) = &job.array
            {
                count = count.saturating_add(array.unstarted_count());
            }
            // The array's own record is not a job that will start.
            count -= 1;
        }
        count
    }

    /// The finished jobs, the most recently ended first.
    pub fn latest_jobs(&self) -> impl Iterator<Item = &Job> {
        self.history.iter().rev().filter_map(|(_, id)| self.finished.get(id))
    }

    /// Returns up to `max_jobs` jobs that match `listing`, and the value of `after` for the next page. That
    /// value is `None` on the last page. A page may be short or empty and still have a next page, because the
    /// scan is limited.
    pub fn page(&self, listing: &Listing, max_jobs: usize) -> (Vec<Cow<'_, Job>>, Option<JobId>) {
        let last = listing.through.unwrap_or(JobId(u64::MAX));
        let mut jobs = Vec::new();
        // Jobs come from three sources: active records, finished records, and array elements without a
        // record. The page ends at the highest id up to which all three have been read completely.
        let mut page_end = last;
        let tables: &[_] =
            if listing.finished_too { &[&self.active, &self.finished] } else { &[&self.active] };
        for table in tables {
            let records = table.after(listing.after).take_while(|job| job.id <= last);
            let enough = jobs.len().saturating_add(max_jobs);
            for (job, scanned) in records.zip(1..) {
                if job.array.is_none() && listing.wants(job) {
                    jobs.push(Cow::Borrowed(job));
                }
                if jobs.len() >= enough || scanned == MAX_SCANNED {
                    page_end = page_end.min(job.id);
                    break;
                }
            }
        }
        jobs.extend(self.unstarted_elements(listing, page_end, max_jobs).map(Cow::Owned));
        jobs.retain(|job| job.id <= page_end);
        jobs.sort_unstable_by_key(|job| job.id);
        jobs.truncate(max_jobs);
        if jobs.len() == max_jobs
            && let Some(job) = jobs.last()
        {
            page_end = job.id;
        }
        let next = if page_end < last { Some(page_end) } else { None };
        (jobs, next)
    }

    /// Up to `max_jobs` array elements that match `listing` and have no record, from the arrays whose id is
    /// at most `last_array`.
    fn unstarted_elements(
        &self,
        listing: &Listing,
        last_array: JobId,
        max_jobs: usize,
    ) -> impl Iterator<Item = Job> {
        let &Listing { finished_too, folded, after, .. } = listing;
        // If the previous page ended inside an array, continue with that array.
        let from = after.map(|after| self.array_of(after).map_or(after, |array| array.id));
        let arrays = self.arrays.range((from.map_or(Bound::Unbounded, Bound::Included), Bound::Unbounded));
        let arrays = arrays
            .take_while(move |&&id| id <= last_array)
            .filter_map(|&id| self.job(id).ok())
            .filter(move |job| finished_too || job.state < State::Completing);
        // A folded array is shown by its very first unstarted element, so that it appears on only one page.
        let start_after = if folded { None } else { after };
        let per_array = if folded { 1 } else { max_jobs };
        let elements = arrays.flat_map(move |job| {
            let ids = job.array.iter().flat_map(move |array| array.unstarted(start_after));
            let ids = ids.take(per_array).filter(move |&id| Some(id) > after);
            // The unstarted elements of an array are alike, so if one does not match, none does.
            ids.filter_map(|id| job.unstarted_element(id)).take_while(|element| listing.wants(element))
        });
        elements.take(max_jobs)
    }
}
