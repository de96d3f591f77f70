//! Job arrays. One record stands for every element that has yet to start, so an array's size costs nothing.
//!
//! The elements' ids follow the array's own. An element is born, as an ordinary job, when it is
//! granted or when a command names it alone.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::{Job, Ledger, Refusal, StateChange, Subject};
use crate::job::{Element, Indices, JobId, JobRef, Outcome, State};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Array {
    indices: Indices,
    /// Runs of ids, from the first to the last.
    unstarted: BTreeMap<JobId, JobId>,
    /// Of the born elements: those not finished, those that hold resources, and those that ever have.
    pub active: u64,
    pub running: u64,
    pub(super) started: u64,
    /// The first outcome of an element that did not complete.
    failure: Option<Outcome>,
}

impl Array {
    pub(super) fn new(id: JobId, indices: Indices) -> Self {
        let unborn = [(JobId(id.0 + 1), JobId(id.0 + indices.len()))].into();
        Self { indices, unstarted: unborn, active: 0, running: 0, started: 0, failure: None }
    }

    pub fn size(&self) -> u64 {
        self.indices.len()
    }

    pub fn throttle(&self) -> Option<u32> {
        self.indices.throttle
    }

    pub fn unborn_count(&self) -> u64 {
        self.unstarted.iter().map(|(first, last)| last.0 - first.0 + 1).sum()
    }

    /// How many more elements may start now.
    pub(crate) fn slots(&self) -> usize {
        self.throttle().map_or(usize::MAX, |most| u64::from(most).saturating_sub(self.running) as usize)
    }

    pub(crate) fn unstarted(&self, after: Option<JobId>) -> impl Iterator<Item = JobId> {
        let from = after.map_or(0, |after| after.0.saturating_add(1));
        self.unstarted.iter().flat_map(move |(first, last)| (first.0.max(from)..=last.0).map(JobId))
    }

    fn run_of(&self, id: JobId) -> Option<(JobId, JobId)> {
        self.unstarted
            .range(..=id)
            .next_back()
            .map(|(&first, &last)| (first, last))
            .filter(|&(_, last)| id <= last)
    }
}

impl Job {
    /// An array runs while any of its elements does.
    pub fn shown_state(&self) -> State {
        match &self.array {
            Some(array) if array.running > 0 => State::Running,
            Some(_) if self.state == State::Completing => State::Pending,
            _ => self.state,
        }
    }

    /// Its own id, and its elements' if it is an array.
    pub(super) fn ids(&self) -> RangeInclusive<JobId> {
        self.id..=JobId(self.id.0 + self.array.as_ref().map_or(0, |array| array.size()))
    }

    /// One of an array's unborn elements.
    pub(super) fn unstarted(&self, id: JobId) -> Option<Self> {
        let array = self.array.as_ref().filter(|array| array.run_of(id).is_some())?;
        let element = Some(Element { array: self.id, index: array.indices.at(id.0 - self.id.0 - 1) });
        let job = Self::new(id, self.user, self.spec.clone(), self.environment, self.submitted);
        Some(if self.state < State::Completing {
            let awaits = self.awaits.clone();
            Self { element, state: self.state, awaits, begin: self.begin, imposed: self.imposed, ..job }
        } else {
            let outcome = Some(Outcome::Canceled);
            let ended = self.events.last().map(|(at, _)| *at);
            Self { element, state: State::Finished, outcome, reason: self.reason.clone(), ended, ..job }
        })
    }
}

impl Ledger {
    /// The array that an id is an element of.
    pub(crate) fn array_of(&self, id: JobId) -> Option<&Job> {
        self.job(*self.arrays.range(..id).next_back()?).ok().filter(|array| array.ids().contains(&id))
    }

    /// A job or an array, or an element as it would be if it were born now.
    pub fn find(&self, id: JobId) -> Result<Cow<'_, Job>, Refusal> {
        self.job(id).map(Cow::Borrowed).or_else(|unknown| {
            self.array_of(id).and_then(|array| array.unstarted(id)).map(Cow::Owned).ok_or(unknown)
        })
    }

    pub fn resolve(&self, JobRef { id, index }: JobRef) -> Result<JobId, Refusal> {
        let job = self.find(id)?;
        let Some(index) = index else { return Ok(id) };
        let position = job.array.as_ref().and_then(|array| array.indices.position(index));
        let position = position.ok_or(Refusal::UnknownElement(id, index))?;
        self.find(JobId(id.0 + 1 + position)).map(|element| element.id)
    }

    pub(super) fn array_mut(&mut self, element: Option<Element>) -> Option<&mut Array> {
        self.active.get_mut(&element?.array)?.array.as_deref_mut()
    }

    /// Gives an element a record of its own, unless it has one or can never start.
    pub(super) fn bear(&mut self, id: JobId) {
        let Ok(Cow::Owned(job)) = self.find(id) else { return };
        let (Some(element), true) = (job.element, job.state < State::Finished) else { return };
        let Some(array) = self.array_mut(job.element) else { return };
        let Some((first, last)) = array.run_of(id) else { return };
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

    /// No more of its elements will be born.
    pub(super) fn close_array(&mut self, id: JobId, outcome: Outcome, reason: Option<String>) {
        let Some(job) = self.active.get_mut(&id).filter(|job| job.state < State::Completing) else { return };
        let ids = job.ids();
        let text = reason.as_ref().map(|reason| format!("{outcome}: {reason}"));
        (job.state, job.outcome, job.reason) = (State::Completing, Some(outcome), reason);
        for text in text.iter() {
            self.event_log.record(Subject::Job(id), text.clone());
        }
        job.events.extend(text.map(|text| (self.now, text)));
        self.events.extend([StateChange::Dequeued(id), StateChange::Job(id)]);
        self.job_updates.push(ids);
        self.finish_array_if_done(id);
    }

    pub(super) fn element_started(&mut self, element: Element) {
        let Some(job) = self.active.get_mut(&element.array) else { return };
        job.started.get_or_insert(self.now);
        for array in job.array.iter_mut() {
            array.started += 1;
        }
        self.job_updates.push(job.id..=job.id);
    }

    /// An array ends with the highest exit code of its elements, and completes only if they all do.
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
            self.finish(id);
        }
    }
}
