//! What users do to their jobs: cancel, hold, release, requeue, update and signal.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::records::RequeuePolicy;
use super::{Job, JobAction, Ledger, Refusal, Selection, StateChange, Update};
use crate::job::{JobId, JobKind, Outcome, Signal, SignalTarget, Spec, State, Uid};
use crate::text::units::format_duration;
use crate::time::StartTime;
use crate::version::Version;

const MAX_SIGNALS: usize = 10_000;

/// Who has asked. Format version 1 does not tell an admin from a user.
#[derive(Clone, Copy)]
pub(super) enum By {
    User(Uid),
    Admin(Uid),
}

impl Ledger {
    /// It changes every job or none. Of an array, or of all jobs, it passes over those that are past it.
    pub(super) fn control(
        &mut self,
        caller: By,
        jobs: &Selection,
        action: &JobAction,
    ) -> Result<(), Refusal> {
        let (By::User(user) | By::Admin(user)) = caller;
        let is_bound = matches!(caller, By::User(_)) && self.version >= Version(2);
        let mut ids = self.select(user, jobs, action)?;
        if is_bound && *action == JobAction::Release {
            self.pass_over_admins_holds(jobs, &mut ids)?;
        }
        let specs = match action {
            JobAction::Update(update) => self.updated(&ids, update, is_bound)?,
            _ => Vec::new(),
        };
        let by = format!("by user {}", user.0);
        let mut specs = specs.into_iter();
        for id in ids {
            self.bear(id);
            if let (By::Admin(_), Some(job)) = (caller, self.active.get_mut(&id)) {
                job.imposed.record(action);
            }
            match action {
                JobAction::Cancel => self.cancel(id, format!("canceled {by}")),
                JobAction::Hold => self.set_held(id, true, format!("held {by}")),
                JobAction::Release => self.set_held(id, false, format!("released {by}")),
                JobAction::Requeue => self.requeue(id, format!("requeued {by}")),
                JobAction::Signal(signal, audience) => {
                    self.signal(id, (*signal, *audience), format!("sent {signal} {by}"))
                }
                JobAction::End(code) => self.end(id, *code),
                JobAction::Update(update) => {
                    if let Some(spec) = specs.next() {
                        self.replace_spec(id, spec);
                    }
                    self.note(id, format!("updated {by}: {}", update.describe()));
                }
            }
        }
        Ok(())
    }

    /// Only an admin lifts an admin's hold. Naming such a job is refused.
    fn pass_over_admins_holds(&self, jobs: &Selection, ids: &mut Vec<JobId>) -> Result<(), String> {
        let is_held = |id: &JobId| self.find(*id).is_ok_and(|job| job.imposed.hold);
        if let Selection::These(names) = jobs
            && let Some(name) = names.iter().find(|&&name| self.resolve(name).is_ok_and(|id| is_held(&id)))
        {
            return Err(format!("job {name} is held by an admin, and only an admin can release it"));
        }
        ids.retain(|id| !is_held(id));
        Ok(())
    }

    /// The jobs that a command is for, each array before its elements.
    pub fn select(&self, user: Uid, jobs: &Selection, action: &JobAction) -> Result<Vec<JobId>, Refusal> {
        let applies = |job: &&Job| action.objection(job).is_none();
        let names = match jobs {
            Selection::All => {
                return Ok(self
                    .active
                    .values()
                    .filter(|job| job.user == user)
                    .filter(applies)
                    .map(|job| job.id)
                    .collect());
            }
            Selection::These(names) if names.is_empty() => {
                return Err(Refusal::Invalid("no job was named".into()));
            }
            Selection::These(names) => names,
        };
        let mut ids = Vec::new();
        for &name in names {
            let job = self.find(self.resolve(name)?)?;
            let count = ids.len();
            match job.array {
                Some(_) => ids.extend(self.active.range(job.ids()).filter(applies).map(|job| job.id)),
                None => ids.extend(applies(&&*job).then_some(job.id)),
            }
            if let Some(why) = action.objection(&job).filter(|_| ids.len() == count) {
                return Err(format!("job {name} is {}; {why}", job.shown_state()).into());
            }
        }
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }

    /// The jobs that end if their client falls silent.
    pub fn jobs_with_clients(&self) -> &BTreeSet<JobId> {
        &self.with_clients
    }

    pub(super) fn lose_clients(&mut self, jobs: &[JobId]) {
        for &id in jobs {
            if self.with_clients.contains(&id) {
                self.cancel(id, "its client stopped answering".into());
            }
        }
    }

    pub(super) fn cancel(&mut self, id: JobId, reason: String) {
        self.stop(id, reason, RequeuePolicy::Never);
    }

    pub(super) fn stop(&mut self, id: JobId, reason: String, again: RequeuePolicy) {
        self.drop_claim(id);
        let Some(job) = self.active.get_mut(&id) else { return };
        if job.array.is_some() {
            return self.close_array(id, Outcome::Canceled, Some(reason));
        }
        job.again = again;
        let attempt = job.attempt();
        let unstarted = job.active.is_none();
        self.set_outcome(attempt, Outcome::Canceled, Some(reason));
        if unstarted {
            self.events.push(StateChange::Dequeued(id));
            self.finish(id);
        }
        self.vacate(attempt);
    }

    pub(super) fn set_held(&mut self, id: JobId, held: bool, text: String) {
        let changes = |job: &&mut Job| job.state <= State::Pending && (job.state == State::Held) != held;
        if let Some(job) = self.active.get_mut(&id).filter(changes) {
            job.state = if held { State::Held } else { State::Pending };
            self.update_pending(id);
            self.note(id, text);
        }
    }

    fn requeue(&mut self, id: JobId, reason: String) {
        if let Some(job) = self.active.get_mut(&id).filter(|job| job.active.is_some()) {
            job.again = RequeuePolicy::Once;
            let attempt = job.attempt();
            self.set_outcome(attempt, Outcome::Canceled, Some(reason));
        }
    }

    fn end(&mut self, id: JobId, code: i32) {
        if let Some(job) = self.active.get_mut(&id).filter(|job| job.state == State::Running) {
            job.exit_code = Some(code);
            let attempt = job.attempt();
            self.set_outcome(attempt, if code == 0 { Outcome::Completed } else { Outcome::Failed }, None);
        }
    }

    fn signal(&mut self, id: JobId, signal: (Signal, SignalTarget), text: String) {
        let Some(attempt) = self.active.get(&id).map(Job::attempt) else { return };
        if let Some(run) = self.run(attempt) {
            run.signals.push(signal);
        }
        self.touch_members(attempt);
        self.note(id, text);
    }

    /// Each job's spec after an update, if all of them may have it.
    fn updated(&self, ids: &[JobId], update: &Update, is_bound: bool) -> Result<Vec<Arc<Spec>>, Refusal> {
        let jobs = ids.iter().map(|&id| self.find(id)).collect::<Result<Vec<_>, _>>()?;
        let mut specs: Vec<Arc<Spec>> = Vec::new();
        for job in &jobs {
            let blame = |why| format!("job {}: {why}", self.name_of(job.id));
            let mut spec = self.vet_update(job, update.apply(&job.spec), update).map_err(blame)?;
            if is_bound {
                self.bound_update(job, &mut spec, update).map_err(blame)?;
            }
            // An array's elements go on sharing theirs.
            let shared = specs.last().filter(|last| ***last == spec).cloned();
            specs.push(shared.unwrap_or_else(|| Arc::new(spec)));
        }
        if is_bound {
            self.check_extension(&Vec::from_iter(
                jobs.iter().zip(&specs).map(|(job, spec)| (&**job, &**spec)),
            ))?;
        }
        Ok(specs)
    }

    fn vet_update(&self, job: &Job, mut spec: Spec, update: &Update) -> Result<Spec, String> {
        spec.check()?;
        if update.queue.is_some() {
            self.queues.fill_in(&mut spec)?;
            self.queues.accept(self.graph().map_err(|refusal| refusal.to_string())?, job.user, &spec)?;
        } else if update.limit.is_some() {
            self.queues.check_time(&spec)?;
        }
        if let Some((run, started)) = job.active.as_ref().zip(job.started)
            && started.after(spec.limit) > run.interval.end
        {
            self.check_reservations(
                job.user,
                job.held_nodes(),
                StartTime::Now { until: started.after(spec.limit) },
            )?;
        }
        Ok(spec)
    }

    fn replace_spec(&mut self, id: JobId, spec: Arc<Spec>) {
        self.drop_claim(id);
        let Some(job) = self.active.get_mut(&id) else { return };
        let old = std::mem::replace(&mut job.spec, spec.clone());
        let attempt = job.attempt();
        if let Some(started) = job.started.filter(|_| job.active.is_some()) {
            self.holding.remove(&(old.urgency, id));
            self.holding.insert((spec.urgency, id));
            self.move_end(attempt, started.after(spec.limit));
            self.touch_members(attempt);
        }
        self.update_pending(id);
        // Whatever a pass has found out about it may no longer hold.
        self.events.push(StateChange::Rules);
    }
}

impl JobAction {
    /// Why it is too late to do this to a job.
    fn objection(&self, job: &Job) -> Option<&'static str> {
        match self {
            Self::Requeue | Self::Signal(..) if job.spec.is_external() => {
                Some("berth runs no processes for it")
            }
            Self::Update(_) if job.spec.gang().is_some() => Some("change its pods in Kubernetes"),
            Self::Hold if job.state > State::Pending => Some("only a job that has not started can be held"),
            Self::Release if job.state > State::Pending => Some("it is not held"),
            Self::Requeue if job.state > State::Running => Some("submit it again"),
            // An array's record stays in step with its elements.
            Self::Update(_) if job.shown_state() > State::Running => Some("there is nothing left to change"),
            Self::Update(Update { queue: Some(_), .. }) if job.state > State::Pending => {
                Some("only a job that has not started can change its queue")
            }
            Self::End(_) if job.spec.kind != JobKind::Client => Some("it ends with its own tasks"),
            Self::Signal(..) => match job.active.as_ref().map(|run| run.signals.len()) {
                None => Some("it has no processes to signal"),
                Some(MAX_SIGNALS..) => Some("it has had as many signals as an attempt may; cancel it"),
                Some(_) => None,
            },
            _ => None,
        }
    }
}

impl Update {
    pub fn apply(&self, spec: &Spec) -> Spec {
        Spec {
            limit: self.limit.unwrap_or(spec.limit),
            urgency: self.urgency.unwrap_or(spec.urgency),
            queue: self.queue.clone().unwrap_or_else(|| spec.queue.clone()),
            ..spec.clone()
        }
    }

    fn describe(&self) -> String {
        let limit =
            self.limit.map(|limit| format!("time limit {}", limit.map_or("none".into(), format_duration)));
        let urgency = self.urgency.map(|urgency| format!("urgency {urgency}"));
        let queue = self.queue.as_ref().map(|name| format!("queue {name}"));
        [limit, urgency, queue].into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}
