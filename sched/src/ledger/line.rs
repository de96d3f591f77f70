//! Before a job starts: submitted, held, waiting for other jobs or a time, and pending.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Array, Event, Job, Ledger, Refusal, Reply, Response, Subject};
use crate::amounts::Amounts;
use crate::job::{
    After, Attempt, Conditions, Environment, Indices, JobId, JobRef, Outcome, Spec, State, Uid,
};
use crate::queue::{Load, Ticket, lineage};
use crate::time::Timestamp;

const MAX_ACTIVE_JOBS: usize = 2_000_000;
const MAX_DEPENDENCIES: usize = 10_000;

impl Ledger {
    /// The record that a submission would make.
    pub fn draft(&self, user: Uid, spec: &Arc<Spec>, conditions: &Conditions) -> Result<Job, Refusal> {
        let Conditions { hold, dependencies, begin, array } = conditions;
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
        let awaits = dependencies.0.iter().map(|&(after, job)| Ok((after, self.resolve(job)?)));
        let mut job = Job {
            array: array.map(|indices| Box::new(Array::new(id, indices))),
            awaits: awaits.collect::<Result<_, Refusal>>()?,
            begin: begin.filter(|&begin| begin > self.now),
            ..Job::new(id, user, spec.clone(), 0, self.now)
        };
        job.awaits.retain(|&(after, other)| self.is_met(after, other) != Some(true));
        job.state = if *hold { State::Held } else { job.unheld_state() };
        Ok(job)
    }

    pub(super) fn submit(&mut self, draft: Job, environment: &Arc<Environment>) -> Response {
        let (id, environment) = (draft.id, self.environments.intern(environment, draft.id.0));
        let doomed = draft.awaits.iter().find(|&&(after, other)| self.is_met(after, other) == Some(false));
        self.news.extend(doomed.map(|&(_, other)| other..=other));
        self.last_job = draft.ids().end().0;
        self.enrol(Job { environment, ..draft });
        self.journal.tell(Subject::Job(id), "submitted");
        self.line_up(id);
        Ok(Reply::Submitted(id))
    }

    /// Adds an active job, and all that is derived from one that has not started.
    pub(super) fn enrol(&mut self, job: Job) {
        self.environments.hold(job.environment);
        self.dependents.extend(job.awaits.iter().map(|&(_, other)| (other, job.id)));
        self.begins.extend(job.begin.map(|begin| (begin, job.id)));
        self.arrays.extend(job.array.is_some().then_some(job.id));
        self.allocations.enrol(&job);
        self.enrol_gang(&job);
        self.active.insert(job);
    }

    /// Brings the state of a job that has not started up to date, and tells the queue.
    pub(super) fn line_up(&mut self, id: JobId) {
        self.drop_claim(id);
        let Some(job) = self.active.get_mut(&id).filter(|job| job.state <= State::Pending) else { return };
        if (job.state, job.unheld_state()) == (State::Waiting, State::Pending) {
            self.journal.tell(Subject::Job(id), "stopped waiting");
        }
        if job.state != State::Held {
            job.state = job.unheld_state();
        }
        self.events.push(if job.is_in_line() { Event::Queued(job.ticket()) } else { Event::Dequeued(id) });
    }

    /// Whether a dependency is met. `None` while that is open.
    fn is_met(&self, after: After, other: JobId) -> Option<bool> {
        let job = self.find(other).ok()?;
        let (finished, began) = (job.state == State::Finished, job.started.is_some() || job.attempt > 1);
        let completed = job.outcome == Some(Outcome::Completed);
        match after {
            After::Start if began && job.array.as_ref().is_none_or(|array| array.started == array.size()) => {
                Some(true)
            }
            After::Start => finished.then_some(false),
            After::Success => finished.then_some(completed),
            After::Failure => finished.then_some(!completed),
            After::End => finished.then_some(true),
        }
    }

    /// Tells the jobs that wait for those in `news`. A cancel makes more news, so a chain needs no recursion.
    pub(super) fn spread_news(&mut self) {
        while let Some(ids) = self.news.pop() {
            let pairs = self.dependents.range((*ids.start(), JobId(0))..=(*ids.end(), JobId(u64::MAX)));
            for (other, id) in pairs.copied().collect::<Vec<_>>() {
                self.review_dependency(id, other);
            }
        }
    }

    fn review_dependency(&mut self, id: JobId, other: JobId) {
        // An array that was canceled stays active until its last element has finished.
        let Some(job) = self.active.get(&id).filter(|job| job.state <= State::Pending) else { return };
        let own = job.awaits.iter().filter(|(_, on)| *on == other);
        let fates: Vec<_> = own.map(|&(after, _)| (after, self.is_met(after, other))).collect();
        if let Some((after, _)) = fates.iter().find(|(_, met)| *met == Some(false)) {
            let (name, ending) = (self.name_of(other), self.find(other).ok().and_then(|job| job.outcome));
            let ending = ending.map_or("ended".into(), |outcome| format!("ended as {outcome}"));
            return self
                .cancel(id, format!("its dependency {after}:{name} can never be met: job {name} {ending}"));
        }
        if fates.iter().all(|(_, met)| met.is_some()) {
            self.dependents.remove(&(other, id));
        }
        let is_open = |&(after, on): &(After, JobId)| on != other || fates.contains(&(after, None));
        self.active.get_mut(&id).into_iter().for_each(|job| job.awaits.retain(is_open));
        self.line_up(id);
    }

    /// Lets in the jobs whose time has come.
    pub(super) fn let_begin(&mut self) {
        while let Some(&(_, id)) = self.begins.first().filter(|(begin, _)| *begin <= self.now) {
            self.begins.pop_first();
            self.active.get_mut(&id).into_iter().for_each(|job| job.begin = None);
            self.line_up(id);
        }
    }

    /// How people name a job.
    pub fn name_of(&self, id: JobId) -> JobRef {
        let element = self.find(id).ok().and_then(|job| job.element);
        element.map_or(id.into(), |element| JobRef { id: element.array, index: Some(element.index) })
    }

    /// An attempt, if it could be granted now.
    pub(crate) fn ticket(&self, attempt: Attempt) -> Option<Ticket> {
        let job = self.find(attempt.job).ok()?;
        (job.is_in_line() && job.attempt() == attempt && job.array.is_none()).then(|| job.ticket())
    }

    fn throttled(&self, job: &Job) -> Option<&Array> {
        self.job(job.ticket_array()?).ok()?.array.as_deref().filter(|array| array.slots() == 0)
    }

    /// The limit that keeps a job of this size from starting now, if one does.
    pub(super) fn limit(&self, job: &Job, size: &Amounts, load: &Load) -> Option<String> {
        match self.throttled(job) {
            Some(array) => Some(format!("over a limit: its array may run {} at once", array.running)),
            None => load.obstacle(self.graph().ok()?, &self.queues, (&job.spec.queue, job.user), size),
        }
    }

    /// Whether a user's job in a queue is within the limits, or may preempt its way there.
    pub(crate) fn is_worth_a_look(&self, job: (&str, Uid), size: &Amounts) -> bool {
        self.graph().is_ok_and(|graph| self.load.obstacle(graph, &self.queues, job, size).is_none())
            || (self.settings.preempt && self.load.may_reclaim(&self.queues, job, size))
    }

    /// When a job could start if there were room, unless that depends on a person, a limit or another job.
    pub fn eligible_from(&self, job: &Job) -> Option<Timestamp> {
        let is_due = matches!(job.state, State::Waiting | State::Pending) && job.awaits.is_empty();
        (is_due
            && job.claim.is_none()
            && self.throttled(job).is_none()
            && self.is_worth_a_look((&job.spec.queue, job.user), &job.spec.size))
        .then_some(job.begin.unwrap_or_default())
    }

    /// How many jobs have yet to start in each queue and those in it.
    pub fn waiting_by_queue(&self) -> BTreeMap<&str, u64> {
        let mut counts = BTreeMap::new();
        for job in self.active.values().filter(|job| job.state <= State::Pending) {
            let count = job.array.as_ref().map_or(1, |array| array.unborn_count());
            lineage(&job.spec.queue).for_each(|name| *counts.entry(name).or_default() += count);
        }
        counts
    }

    /// The running jobs that count against a limit that holds a job back.
    pub fn rivals(&self, job: &Job) -> Vec<JobId> {
        let others = self.holding.iter().filter_map(|(_, id)| self.active.get(id));
        let reached = self.load.reached(&self.queues, (&job.spec.queue, job.user), &job.spec.size);
        let counts = |other: &&Job| match reached {
            _ if self.throttled(job).is_some() => other.ticket_array() == job.ticket_array(),
            Some((queue, user)) => {
                lineage(&other.spec.queue).any(|name| name == queue)
                    && user.is_none_or(|user| user == other.user)
            }
            None => false,
        };
        let mut ids: Vec<JobId> = others.filter(counts).map(|other| other.id).collect();
        ids.sort_unstable();
        ids
    }

    /// Why a job waits, if the ledger alone can tell.
    pub fn obstacle(&self, job: &Job) -> Option<String> {
        let list = |names: Vec<String>| match names.len() {
            ..=8 => names.join(", "),
            count => format!("{} and {} more", names[..8].join(", "), count - 8),
        };
        match (job.state, &job.claim) {
            (State::Held, _) => Some("held; `berth release` lets it run".into()),
            (State::Waiting, _) if job.awaits.is_empty() => Some("waiting for its begin time".into()),
            // Only a draft can be in this state.
            (State::Waiting, _)
                if job.awaits.iter().any(|&(after, other)| self.is_met(after, other) == Some(false)) =>
            {
                Some("it would be canceled: a dependency can never be met".into())
            }
            (State::Waiting, _) => {
                let names =
                    job.awaits.iter().map(|&(after, other)| format!("{after}:{}", self.name_of(other)));
                Some(format!("waiting for {}", list(names.collect())))
            }
            (State::Pending, Some(claim)) if claim.victims.is_empty() => {
                Some("waiting for jobs to clean up".into())
            }
            (State::Pending, Some(claim)) => {
                let names = claim.victims.iter().map(|victim| self.name_of(victim.job).to_string());
                Some(format!("preempting job {}", list(names.collect())))
            }
            (State::Pending, None) => self.limit(job, &job.spec.size, &self.load),
            _ => None,
        }
    }
}

impl Job {
    fn unheld_state(&self) -> State {
        if self.awaits.is_empty() && self.begin.is_none() { State::Pending } else { State::Waiting }
    }

    pub(crate) fn is_in_line(&self) -> bool {
        self.state == State::Pending && self.claim.is_none()
    }

    fn ticket_array(&self) -> Option<JobId> {
        self.element.map(|element| element.array).or(self.array.is_some().then_some(self.id))
    }

    pub fn ticket(&self) -> Ticket {
        let (attempt, spec, array) = (self.attempt(), self.spec.clone(), self.ticket_array());
        Ticket { attempt, user: self.user, spec, submitted: self.submitted, array }
    }
}
