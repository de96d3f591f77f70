//! A job before it starts: how it is submitted, and how it moves between held, waiting and pending.

use std::borrow::Cow;
use std::sync::Arc;

use super::{Array, Job, Ledger, Refusal, Reply, Response, StateChange, Subject};
use crate::job::{Attempt, Conditions, Environment, Indices, JobId, JobRef, QueuedJob, Spec, State, Uid};
use crate::time::Timestamp;

const MAX_ACTIVE_JOBS: usize = 2_000_000;

impl Ledger {
    /// Checks a submission, and returns the record that it would create, without changing the ledger.
    pub fn draft(&self, user: Uid, spec: &Arc<Spec>, conditions: &Conditions) -> Result<Job, Refusal> {
        let Conditions { hold, dependencies, begin, array } = conditions;
        if self.active.len() >= MAX_ACTIVE_JOBS {
            return Err(Refusal::QueueFull(self.active.len() as u64));
        }

        spec.check()?;
        spec.check_storage(self.graph()?)?;
        self.check_volumes(user, spec)?;
        self.check_node_grace(spec)?;
        self.queues.accept(self.graph()?, user, spec)?;
        let id = JobId(self.last_job + 1);
        let array = array.as_deref().map(str::parse::<Indices>).transpose()?;

        let mut job = Job::new(id, user, spec.clone(), 0, self.now);
        job.array = array.map(|indices| Box::new(Array::new(id, indices)));
        job.begin = begin.filter(|&begin| begin > self.now);
        self.check_room(user, spec, job.array.as_ref().map_or(1, |array| array.unstarted_count()), None)?;
        self.set_dependencies(&mut job, dependencies)?;
        job.state = if *hold { State::Held } else { job.unheld_state() };
        job.details.shrink();
        Ok(job)
    }

    /// Adds the job that [`Ledger::draft`] has made, and gives out its id and its elements' ids.
    pub(super) fn submit(&mut self, draft: Job, environment: &Arc<Environment>) -> Response {
        let id = draft.id;
        let environment = self.environments.intern(environment, draft.id.0);
        self.trigger_decided_dependencies(&draft);
        self.last_job = draft.ids().end().0;
        self.insert_job(Job { environment, ..draft });
        self.event_log.record(Subject::Job(id), "submitted");
        self.update_pending(id);
        Ok(Reply::Submitted(id))
    }

    /// Adds a job to the active table and to the derived indexes, except those that are only for jobs with
    /// resources.
    pub(super) fn insert_job(&mut self, job: Job) {
        self.environments.acquire(job.environment);
        self.dependents.extend(job.dependencies.iter().map(|(_, other)| (other, job.id)));
        self.backlogs.add(&job, self.environment_bytes(&job));
        if let Some(begin) = job.begin {
            self.begins.insert((begin, job.id));
        }
        if job.array.is_some() {
            self.arrays.insert(job.id);
        }
        if job.spec.needs_client {
            self.with_clients.insert(job.id);
        }
        if !job.spec.queues.is_empty() {
            self.with_queues.insert(job.id);
        }
        self.index_name(&job);
        self.index_volume_user(&job);
        self.allocations.insert_job(&job);
        self.index_gang(&job);
        self.active.insert(job);
    }

    /// Recomputes whether a job that has not started is waiting or pending, and tells the queue manager
    /// whether it is in the queue. Any pending grant of the job is dropped.
    pub(super) fn update_pending(&mut self, id: JobId) {
        self.drop_pending_grant(id);
        let Some(job) = self.active.get_mut(&id).filter(|job| job.state <= State::Pending) else { return };
        if (job.state, job.unheld_state()) == (State::Waiting, State::Pending) {
            self.event_log.record(Subject::Job(id), "stopped waiting");
        }
        if job.state != State::Held {
            job.state = job.unheld_state();
        }
        self.changes.push(if job.is_queued() {
            StateChange::Queued(job.queued_job())
        } else {
            StateChange::Dequeued(id)
        });
    }

    /// Gives an active job another begin time. A time that has passed is the same as none.
    pub(super) fn set_begin(&mut self, id: JobId, begin: Option<Timestamp>) {
        let Some(job) = self.active.get_mut(&id) else { return };
        if let Some(old) = job.begin {
            self.begins.remove(&(old, id));
        }
        job.begin = begin.filter(|&begin| begin > self.now);
        self.begins.extend(job.begin.map(|begin| (begin, id)));
    }

    /// The pending jobs that named several queues and have an id above `after`. An array is listed once.
    pub fn jobs_with_queues(&self, after: JobId) -> impl Iterator<Item = &Job> {
        let jobs =
            self.with_queues.range(JobId(after.0.saturating_add(1))..).filter_map(|id| self.active.get(id));
        jobs.filter(|job| job.is_queued() && !job.admin_overrides.queue)
    }

    /// Clears the begin time of each job whose begin time has come, so that the job can join the queue.
    pub(super) fn pass_begin_times(&mut self) {
        while let Some(&(_, id)) = self.begins.first().filter(|(begin, _)| *begin <= self.now) {
            self.begins.pop_first();
            if let Some(job) = self.active.get_mut(&id) {
                job.begin = None;
            }
            self.update_pending(id);
        }
    }

    /// The name by which users know a job: `7_3` for an array element, and otherwise its id.
    pub(crate) fn name_of(&self, id: JobId) -> JobRef {
        let element = self.find(id).ok().and_then(|job| job.element);
        element.map_or(id.into(), |element| JobRef { id: element.array, index: Some(element.index) })
    }

    /// The job of `attempt` if that attempt could be granted now: the job is in the queue, and is not an
    /// array's own record.
    pub(super) fn grantable(&self, attempt: Attempt) -> Option<Cow<'_, Job>> {
        let job = self.find(attempt.job).ok();
        job.filter(|job| job.is_queued() && job.attempt() == attempt && job.array.is_none())
    }

    /// The queue entry of each of these attempts that could be granted now.
    pub(crate) fn queued_jobs(&self, attempts: &[Attempt]) -> impl Iterator<Item = QueuedJob> {
        let mut last_array = None;
        attempts.iter().filter_map(move |&attempt| {
            if let Some(job) = self.active.get(&attempt.job) {
                let is_grantable = job.is_queued() && job.attempt() == attempt && job.array.is_none();
                return is_grantable.then(|| job.queued_job());
            }
            // An element without a record is like its array, and building a record for it would take far longer.
            let array = self.array_of_unstarted(attempt.job, &mut last_array)?;
            (array.state == State::Pending && attempt.number == 1)
                .then(|| QueuedJob { attempt, ..array.queued_job() })
        })
    }
}

impl Job {
    /// The state that this job has when it is not held: waiting if anything keeps it out of the queue, or
    /// else pending.
    fn unheld_state(&self) -> State {
        let is_free = self.dependencies.is_empty() && self.begin.is_none() && self.cut_offs.is_empty();
        if is_free { State::Pending } else { State::Waiting }
    }

    /// Whether the job is in the queue: it is pending, and has no pending grant.
    pub(crate) fn is_queued(&self) -> bool {
        self.state == State::Pending && self.pending_grant.is_none()
    }

    /// The id of the array that this record is, or is an element of. `None` for a job outside any array.
    pub(super) fn array_id(&self) -> Option<JobId> {
        if self.array.is_some() { Some(self.id) } else { self.element.map(|element| element.array) }
    }

    /// The job as the queue manager and the allocator see it.
    pub fn queued_job(&self) -> QueuedJob {
        let attempt = self.attempt();
        let spec = self.spec.clone();
        let array = self.array_id();
        QueuedJob { attempt, user: self.user, spec, submitted: self.submitted, array }
    }
}
