//! Before a job starts: submitted, held, waiting for other jobs or a time, and pending.

use std::borrow::Cow;
use std::sync::Arc;

use super::{Array, Job, Ledger, Refusal, Reply, Response, StateChange, Subject};
use crate::job::{
    Attempt, Conditions, DependencyKind, Environment, Indices, JobId, JobRef, Outcome, QueuedJob, Spec,
    State, Uid,
};

const MAX_ACTIVE_JOBS: usize = 2_000_000;
const MAX_DEPENDENCIES: usize = 10_000;

impl Ledger {
    /// The record that a submission would make.
    pub fn draft(&self, user: Uid, spec: &Arc<Spec>, conditions: &Conditions) -> Result<Job, Refusal> {
        let Conditions { hold: units, dependencies, begin, array } = conditions;
        if self.active.len() >= MAX_ACTIVE_JOBS {
            return Err(Refusal::QueueFull(self.active.len() as u64));
        }
        if dependencies.0.len() > MAX_DEPENDENCIES {
            return Err(
                format!("a job may have {MAX_DEPENDENCIES} dependencies; an array counts as one").into()
            );
        }
        spec.check()?;
        self.queues.accept(self.graph()?, user, spec)?;
        let id = JobId(self.last_job + 1);
        let array = array.as_deref().map(str::parse::<Indices>).transpose()?;
        let mut awaits = Vec::new();
        for &(after, name) in &dependencies.0 {
            let other = self.resolve(name)?;
            if self.is_met(after, other) != Some(true) {
                awaits.push((after, other));
            }
        }
        let mut job = Job {
            array: array.map(|indices| Box::new(Array::new(id, indices))),
            awaits: awaits.into_iter().collect(),
            begin: begin.filter(|&begin| begin > self.now),
            ..Job::new(id, user, spec.clone(), 0, self.now)
        };
        job.state = if *units { State::Held } else { job.unheld_state() };
        Ok(job)
    }

    pub(super) fn submit(&mut self, draft: Job, environment: &Arc<Environment>) -> Response {
        let id = draft.id;
        let environment = self.environments.intern(environment, draft.id.0);
        let doomed = draft.awaits.iter().find(|&(after, other)| self.is_met(after, other) == Some(false));
        self.job_updates.extend(doomed.map(|(_, other)| other..=other));
        self.last_job = draft.ids().end().0;
        self.insert_job(Job { environment, ..draft });
        self.event_log.record(Subject::Job(id), "submitted");
        self.update_pending(id);
        Ok(Reply::Submitted(id))
    }

    /// Adds an active job, and all that is derived from one that has not started.
    pub(super) fn insert_job(&mut self, job: Job) {
        self.environments.hold(job.environment);
        self.dependents.extend(job.awaits.iter().map(|(_, other)| (other, job.id)));
        self.backlogs.add(&job, self.environment_bytes(&job));
        self.begins.extend(job.begin.map(|begin| (begin, job.id)));
        self.arrays.extend(job.array.is_some().then_some(job.id));
        self.with_clients.extend(job.spec.needs_client.then_some(job.id));
        self.allocations.insert_job(&job);
        self.enrol_gang(&job);
        self.active.insert(job);
    }

    /// Brings the state of a job that has not started up to date, and tells the queue.
    pub(super) fn update_pending(&mut self, id: JobId) {
        self.drop_claim(id);
        let Some(job) = self.active.get_mut(&id).filter(|job| job.state <= State::Pending) else { return };
        if (job.state, job.unheld_state()) == (State::Waiting, State::Pending) {
            self.event_log.record(Subject::Job(id), "stopped waiting");
        }
        if job.state != State::Held {
            job.state = job.unheld_state();
        }
        self.events.push(if job.is_in_line() {
            StateChange::Queued(job.queued_job())
        } else {
            StateChange::Dequeued(id)
        });
    }

    /// Whether a dependency is met. `None` while that is open.
    pub(super) fn is_met(&self, after: DependencyKind, other: JobId) -> Option<bool> {
        let job = self.find(other).ok()?;
        let finished = job.state == State::Finished;
        let began = job.started.is_some() || job.attempt > 1;
        let completed = job.outcome == Some(Outcome::Completed);
        match after {
            DependencyKind::Start
                if began && job.array.as_ref().is_none_or(|array| array.started == array.size()) =>
            {
                Some(true)
            }
            DependencyKind::Start => finished.then_some(false),
            DependencyKind::Success => finished.then_some(completed),
            DependencyKind::Failure => finished.then_some(!completed),
            DependencyKind::End => finished.then_some(true),
        }
    }

    /// Tells the jobs that wait for those in `news`. A cancel makes more news, so a chain needs no recursion.
    pub(super) fn resolve_dependencies(&mut self) {
        while let Some(ids) = self.job_updates.pop() {
            let pairs = self.dependents.range((*ids.start(), JobId(0))..=(*ids.end(), JobId(u64::MAX)));
            for (other, id) in pairs.copied().collect::<Vec<_>>() {
                self.review_dependency(id, other);
            }
        }
    }

    fn review_dependency(&mut self, id: JobId, other: JobId) {
        // An array that was canceled stays active until its last element has finished.
        let Some(job) = self.active.get(&id).filter(|job| job.state <= State::Pending) else { return };
        let fate = |(position, after)| (position, after, self.is_met(after, other));
        let fates = Vec::from_iter(job.awaits.on(other).into_iter().map(fate));
        if let Some((_, after, _)) = fates.iter().find(|(.., met)| *met == Some(false)) {
            let name = self.name_of(other);
            let ending = self.find(other).ok().and_then(|job| job.outcome);
            let ending = ending.map_or("ended".into(), |outcome| format!("ended as {outcome}"));
            return self
                .cancel(id, format!("its dependency {after}:{name} can never be met: job {name} {ending}"));
        }
        if fates.iter().all(|(.., met)| met.is_some()) {
            self.dependents.remove(&(other, id));
        }
        let Some(job) = self.active.get_mut(&id) else { return };
        for (position, ..) in fates.into_iter().filter(|(.., met)| met.is_some()) {
            job.awaits.remove(position);
            self.backlogs.remove_dependency(job.user);
        }
        self.update_pending(id);
    }

    /// Lets in the jobs whose time has come.
    pub(super) fn let_begin(&mut self) {
        while let Some(&(_, id)) = self.begins.first().filter(|(begin, _)| *begin <= self.now) {
            self.begins.pop_first();
            if let Some(job) = self.active.get_mut(&id) {
                job.begin = None;
            }
            self.update_pending(id);
        }
    }

    /// How people name a job.
    pub(crate) fn name_of(&self, id: JobId) -> JobRef {
        let element = self.find(id).ok().and_then(|job| job.element);
        element.map_or(id.into(), |element| JobRef { id: element.array, index: Some(element.index) })
    }

    /// An attempt's job, if it could be granted now.
    pub(super) fn grantable(&self, attempt: Attempt) -> Option<Cow<'_, Job>> {
        let job = self.find(attempt.job).ok();
        job.filter(|job| job.is_in_line() && job.attempt() == attempt && job.array.is_none())
    }

    pub(crate) fn queued_job(&self, attempt: Attempt) -> Option<QueuedJob> {
        self.grantable(attempt).map(|job| job.queued_job())
    }
}

impl Job {
    fn unheld_state(&self) -> State {
        let is_free = self.awaits.is_empty() && self.begin.is_none() && self.cut_offs.is_empty();
        if is_free { State::Pending } else { State::Waiting }
    }

    pub(crate) fn is_in_line(&self) -> bool {
        self.state == State::Pending && self.pending_grant.is_none()
    }

    pub(super) fn ticket_array(&self) -> Option<JobId> {
        self.element.map(|element| element.array).or(self.array.is_some().then_some(self.id))
    }

    pub fn queued_job(&self) -> QueuedJob {
        let attempt = self.attempt();
        let spec = self.spec.clone();
        let array = self.ticket_array();
        QueuedJob { attempt, user: self.user, spec, submitted: self.submitted, array }
    }
}
