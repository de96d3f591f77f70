//! Job arrays. One record stands for all elements that have yet to start, so a large array costs no more than
//! a small one.
//!
//! The elements have the ids that follow the array's own id. As in Slurm, an element is split off into an
//! ordinary job record when it is granted, or when a command names it individually.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::{Job, Ledger, Refusal, StateChange, Subject};
use crate::job::{Element, Indices, JobId, JobRef, Outcome, State};

/// The part of a job record that only an array has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Array {
    indices: Indices,
    /// The ids of the elements that have no record of their own, as a map from each range's first id to its
    /// last.
    unstarted: BTreeMap<JobId, JobId>,
    /// How many elements have been split off and have not finished.
    pub active: u64,
    /// How many elements have resources or a pending grant. The throttle limits this number.
    pub running: u64,
    /// How many elements have ever started.
    pub(super) started: u64,
    /// The outcome of the first element that finished without completing. It becomes the array's outcome.
    failure: Option<Outcome>,
}

impl Array {
    pub(super) fn new(id: JobId, indices: Indices) -> Self {
        let unstarted = [(JobId(id.0 + 1), JobId(id.0 + indices.len()))].into();
        Self { indices, unstarted, active: 0, running: 0, started: 0, failure: None }
    }

    /// The total number of elements.
    pub fn size(&self) -> u64 {
        self.indices.len()
    }

    /// The most elements that may run at once, or `None` for no limit.
    pub fn throttle(&self) -> Option<u32> {
        self.indices.throttle
    }

    /// The number of elements that have no record of their own.
    pub fn unstarted_count(&self) -> u64 {
        self.unstarted.iter().map(|(first, last)| last.0 - first.0 + 1).sum()
    }

    /// The indices of the elements that have no record of their own, written as in `--array`. `id` is the
    /// array's. A long list ends in `...`.
    pub fn describe_unstarted(&self, id: JobId) -> String {
        const MAX_RANGES: usize = 1000;
        let position = |element: &JobId| element.0 - id.0 - 1;
        let ranges = self
            .unstarted
            .iter()
            .flat_map(|(first, last)| self.indices.describe(position(first)..=position(last)));
        let mut ranges = Vec::from_iter(ranges.take(MAX_RANGES + 1));
        if let Some(beyond) = ranges.get_mut(MAX_RANGES) {
            *beyond = "...".to_owned();
        }
        ranges.join(",")
    }

    pub(super) fn set_throttle(&mut self, throttle: Option<u32>) {
        self.indices.throttle = throttle;
    }

    /// How many more elements the throttle allows to start now.
    pub(crate) fn throttle_room(&self) -> usize {
        self.throttle()
            .map_or(usize::MAX, |throttle| u64::from(throttle).saturating_sub(self.running) as usize)
    }

    /// The ids of the elements that have no record of their own, in order, starting after `after` if it is
    /// given.
    pub(crate) fn unstarted(&self, after: Option<JobId>) -> impl Iterator<Item = JobId> {
        let from = after.map_or(0, |after| after.0.saturating_add(1));
        self.unstarted.iter().flat_map(move |(first, last)| (first.0.max(from)..=last.0).map(JobId))
    }

    /// The range in `unstarted` that contains `id`, or `None` if that element has been split off or does not
    /// exist.
    fn unstarted_range_of(&self, id: JobId) -> Option<(JobId, JobId)> {
        let (&first, &last) = self.unstarted.range(..=id).next_back()?;
        if id <= last { Some((first, last)) } else { None }
    }
}

impl Job {
    /// The state that users see. It differs from `state` only for an array, which is shown as running while
    /// any element runs, and as pending while it only waits for elements that were split off.
    pub fn shown_state(&self) -> State {
        match &self.array {
            Some(array) if array.running > 0 => State::Running,
            Some(_) if self.state == State::Completing => State::Pending,
            _ => self.state,
        }
    }

    /// The job's id and, if the job is an array, the ids of all its elements.
    pub(super) fn ids(&self) -> RangeInclusive<JobId> {
        self.id..=JobId(self.id.0 + self.array.as_ref().map_or(0, |array| array.size()))
    }

    /// Builds the record that element `id` of this array would have if it were split off now. Returns `None`
    /// if this job is not an array, or if the element is not among those without a record.
    pub(super) fn unstarted_element(&self, id: JobId) -> Option<Self> {
        let array = self.array.as_ref().filter(|array| array.unstarted_range_of(id).is_some())?;
        let element = Some(Element { array: self.id, index: array.indices.at(id.0 - self.id.0 - 1) });
        let mut job = Self::new(id, self.user, self.spec.clone(), self.environment, self.submitted);
        job.element = element;
        if self.state < State::Completing {
            job.state = self.state;
            job.dependencies = self.dependencies.clone();
            job.begin = self.begin;
            job.admin_overrides = self.admin_overrides;
            job.dependency_rules = self.dependency_rules;
        } else {
            // The array was canceled before this element started.
            job.state = State::Finished;
            job.outcome = Some(Outcome::Canceled);
            job.reason = self.reason.clone();
            job.ended = self.events.last().map(|(at, _)| *at);
            job.canceled_by = self.canceled_by;
        }
        Some(job)
    }

    /// Whether this job is an array, and `id` is one of its elements that have no record of their own.
    pub(super) fn has_unstarted_element(&self, id: JobId) -> bool {
        self.array.as_ref().is_some_and(|array| array.unstarted_range_of(id).is_some())
    }
}

impl Ledger {
    /// The array whose elements include `id`, if there is one.
    pub(crate) fn array_of(&self, id: JobId) -> Option<&Job> {
        self.job(*self.arrays.range(..id).next_back()?).ok().filter(|array| array.ids().contains(&id))
    }

    /// The array that has `id` among its elements without a record. `last` is the result of the previous call, and
    /// saves a search, since a pass has an array's elements side by side.
    pub(crate) fn array_of_unstarted<'a>(&'a self, id: JobId, last: &mut Option<&'a Job>) -> Option<&'a Job> {
        let has_element = |array: &&Job| array.has_unstarted_element(id);
        *last = last.filter(has_element).or_else(|| self.array_of(id).filter(has_element));
        *last
    }

    /// Looks up any job, array or array element. For an element without a record, it builds a temporary one.
    pub fn find(&self, id: JobId) -> Result<Cow<'_, Job>, Refusal> {
        if let Ok(job) = self.job(id) {
            return Ok(Cow::Borrowed(job));
        }
        let element = self.array_of(id).and_then(|array| array.unstarted_element(id));
        element.map(Cow::Owned).ok_or(Refusal::UnknownJob(id))
    }

    /// Converts a name such as `7` or `7_3` to the id of that job or array element.
    pub fn resolve(&self, JobRef { id, index }: JobRef) -> Result<JobId, Refusal> {
        let job = self.find(id)?;
        let Some(index) = index else { return Ok(id) };
        let position = job.array.as_ref().and_then(|array| array.indices.position(index));
        let position = position.ok_or(Refusal::UnknownElement(id, index))?;
        self.find(JobId(id.0 + 1 + position)).map(|element| element.id)
    }

    /// The array of `element`, if the element is given and its array is active.
    pub(super) fn array_mut(&mut self, element: Option<Element>) -> Option<&mut Array> {
        self.active.get_mut(&element?.array)?.array.as_deref_mut()
    }

    /// Gives an array element a record of its own. It does nothing if `id` already has a record, or if the
    /// element's array was canceled.
    pub(super) fn split_element(&mut self, id: JobId) {
        let Ok(Cow::Owned(job)) = self.find(id) else { return };
        let Some(element) = job.element else { return };
        if job.state == State::Finished {
            return;
        }
        let Some(array) = self.array_mut(job.element) else { return };
        let Some((first, last)) = array.unstarted_range_of(id) else { return };
        array.unstarted.remove(&first);
        let sides = [(first, JobId(id.0 - 1)), (JobId(id.0 + 1), last)];
        array.unstarted.extend(sides.into_iter().filter(|(first, last)| first <= last));
        array.active += 1;
        let is_last = array.unstarted.is_empty();
        self.insert_job(job);
        self.update_pending(id);
        if is_last {
            self.close_array(element.array, Outcome::Completed, None);
        }
    }

    /// Marks an array as having no more elements to split off, because none are left or because it was
    /// canceled. The array finishes once the elements that were split off have finished.
    pub(super) fn close_array(&mut self, id: JobId, outcome: Outcome, reason: Option<String>) {
        let Some(job) = self.active.get_mut(&id).filter(|job| job.state < State::Completing) else { return };
        let ids = job.ids();
        let text = reason.as_ref().map(|reason| format!("{outcome}: {reason}"));
        job.state = State::Completing;
        job.outcome = Some(outcome);
        job.reason = reason;
        if let Some(text) = text {
            self.event_log.record(Subject::Job(id), text.clone());
            job.events.push((self.now, text));
        }
        self.changes.extend([StateChange::Dequeued(id), StateChange::Job(id)]);
        self.dependency_triggers.push(ids);
        self.finish_array_if_done(id);
    }

    /// Updates an array when the first attempt of one of its elements starts.
    pub(super) fn element_started(&mut self, element: Element) {
        let Some(job) = self.active.get_mut(&element.array) else { return };
        let is_first = job.started.is_none();
        job.started.get_or_insert(self.now);
        if let Some(array) = &mut job.array {
            array.started += 1;
        }
        self.dependency_triggers.push(job.id..=job.id);
        if is_first {
            self.post(self.active.get(&element.array).and_then(|job| self.begin_notice(job)));
        }
    }

    /// Updates an array when one of its elements finishes. An array ends with the highest exit code of its
    /// elements, and its outcome is `completed` only if that of every element is.
    pub(super) fn element_finished(
        &mut self,
        element: Element,
        outcome: Option<Outcome>,
        exit_code: Option<i32>,
    ) {
        let Some(job) = self.active.get_mut(&element.array) else { return };
        job.exit_code = job.exit_code.max(exit_code);
        if let Some(array) = &mut job.array {
            array.active -= 1;
            array.failure = array.failure.or(outcome.filter(|&outcome| outcome != Outcome::Completed));
        }
        self.finish_array_if_done(element.array);
    }

    fn finish_array_if_done(&mut self, id: JobId) {
        let Some(job) = self.active.get_mut(&id).filter(|job| job.state == State::Completing) else { return };
        if let Some(array) = job.array.as_ref().filter(|array| array.active == 0) {
            job.outcome = array.failure.or(job.outcome);
            self.finish(id, None);
        }
    }
}
