//! What users and admins do to jobs: cancel, hold, release, requeue, update and signal.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::records::RequeuePolicy;
use super::{Job, JobAction, Ledger, Refusal, Selection, StateChange, Update};
use crate::job::{JobId, JobKind, Outcome, Signal, SignalTarget, Spec, State, Uid};
use crate::text::units::format_duration;
use crate::time::StartTime;
use crate::version::Version;

/// The most signals that one attempt can be sent. The ledger keeps them all, and sends the list in every
/// order.
const MAX_SIGNALS: usize = 10_000;

/// Who sent a control command. In format version 1, an admin's commands also arrive as `User`.
#[derive(Clone, Copy)]
pub(super) enum Caller {
    User(Uid),
    Admin(Uid),
}

impl Ledger {
    /// Applies an action to the selected jobs. If it is refused, no job is changed. When a whole array or all
    /// of a user's jobs are selected, the jobs that the action does not apply to are skipped.
    pub(super) fn control(
        &mut self,
        caller: Caller,
        jobs: &Selection,
        action: &JobAction,
    ) -> Result<(), Refusal> {
        let (Caller::User(user) | Caller::Admin(user)) = caller;
        // From format version 2, a user is restricted by what admins have decided and by the queues' limits.
        let is_restricted = matches!(caller, Caller::User(_)) && self.version >= Version(2);
        let mut ids = self.select(user, jobs, action)?;
        if is_restricted && *action == JobAction::Release {
            self.skip_admin_holds(jobs, &mut ids)?;
        }
        let specs = match action {
            JobAction::Update(update) => self.updated_specs(&ids, update, is_restricted)?,
            _ => Vec::new(),
        };
        if let JobAction::Resize(resize) = action {
            for &id in &ids {
                self.allow_resize(id, resize, is_restricted)
                    .map_err(|why| format!("job {}: {why}", self.name_of(id)))?;
            }
        }
        let by = format!("by user {}", user.0);
        let mut specs = specs.into_iter();
        for id in ids {
            self.split_element(id);
            if matches!(caller, Caller::Admin(_))
                && let Some(job) = self.active.get_mut(&id)
            {
                let nodes = job.allocated_nodes().count() as u32;
                job.admin_overrides.record(action, nodes);
            }
            match action {
                JobAction::Cancel => {
                    self.note_canceler(id, user);
                    self.cancel(id, format!("canceled {by}"));
                }
                JobAction::Hold => self.set_held(id, true, format!("held {by}")),
                JobAction::Release => self.set_held(id, false, format!("released {by}")),
                JobAction::Requeue => self.requeue(id, format!("requeued {by}")),
                JobAction::Signal(signal, target) => {
                    self.signal(id, (*signal, *target), format!("sent {signal} {by}"))
                }
                JobAction::End(code) => self.end(id, *code),
                JobAction::Resize(resize) => self.resize_job(id, resize, &by),
                JobAction::Update(update) => {
                    self.update_conditions(id, update);
                    if let Some(spec) = specs.next() {
                        self.replace_spec(id, spec);
                    }
                    self.add_job_event(id, format!("updated {by}: {}", update.describe()));
                }
            }
        }
        Ok(())
    }

    /// Records who cancels a job, unless the job has an outcome already.
    fn note_canceler(&mut self, id: JobId, user: Uid) {
        if self.version >= Version(2)
            && let Some(job) = self.active.get_mut(&id).filter(|job| job.outcome.is_none())
        {
            job.canceled_by = Some(user);
        }
    }

    /// Applies the parts of an update that are not in the spec: the throttle, the begin time and dependencies.
    fn update_conditions(&mut self, id: JobId, update: &Update) {
        let Some(job) = self.active.get_mut(&id) else { return };
        if let (Some(array), Some(throttle)) = (&mut job.array, update.throttle) {
            array.set_throttle(Some(throttle).filter(|&throttle| throttle > 0));
        }
        if update.begin.is_some() && job.state <= State::Pending {
            self.set_begin(id, update.begin);
        }
        if let Some(dependencies) = &update.dependencies {
            self.update_dependencies(id, dependencies);
        }
    }

    /// Removes from `ids` the jobs that an admin has held, since only an admin may release them. It returns
    /// an error if the user named such a job explicitly.
    fn skip_admin_holds(&self, jobs: &Selection, ids: &mut Vec<JobId>) -> Result<(), String> {
        let is_held = |id: &JobId| self.find(*id).is_ok_and(|job| job.admin_overrides.hold);
        if let Selection::These(names) = jobs
            && let Some(name) = names.iter().find(|&&name| self.resolve(name).is_ok_and(|id| is_held(&id)))
        {
            return Err(format!("job {name} is held by an admin, and only an admin can release it"));
        }
        ids.retain(|id| !is_held(id));
        Ok(())
    }

    /// Returns the ids of the selected jobs that `action` applies to, in ascending order, so that an array
    /// comes before its elements. Naming a job or an array in which the action applies to nothing is refused.
    pub fn select(&self, user: Uid, jobs: &Selection, action: &JobAction) -> Result<Vec<JobId>, Refusal> {
        let applies = |job: &&Job| action.objection(job).is_none();
        let names = match jobs {
            Selection::All => {
                let users_jobs = self.active.values().filter(|job| job.user == user);
                return Ok(users_jobs.filter(applies).map(|job| job.id).collect());
            }
            Selection::These(names) if names.is_empty() => {
                return Err(Refusal::Invalid("no job was named".into()));
            }
            Selection::These(names) => names,
        };
        let mut ids = Vec::new();
        for &name in names {
            let job = self.find(self.resolve(name)?)?;
            let count_before = ids.len();
            if job.array.is_some() {
                ids.extend(self.active.range(job.ids()).filter(applies).map(|job| job.id));
            } else if action.objection(&job).is_none() {
                ids.push(job.id);
            }
            if ids.len() == count_before
                && let Some(why) = action.objection(&job)
            {
                return Err(format!("job {name} is {}; {why}", job.shown_state()).into());
            }
        }
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }

    /// The active jobs that are canceled if their client stops sending heartbeats.
    pub fn jobs_with_clients(&self) -> &BTreeSet<JobId> {
        &self.with_clients
    }

    /// Cancels each of `jobs` that still depends on its client's heartbeats.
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

    /// Ends a job with the outcome `canceled`, unless it has an outcome already. A job without resources
    /// finishes at once. For an array, this cancels only the elements that have no record of their own.
    pub(super) fn stop(&mut self, id: JobId, reason: String, requeue_policy: RequeuePolicy) {
        self.drop_pending_grant(id);
        let Some(job) = self.active.get_mut(&id) else { return };
        if job.array.is_some() {
            return self.close_array(id, Outcome::Canceled, Some(reason));
        }
        job.requeue_policy = requeue_policy;
        let attempt = job.attempt();
        let unstarted = job.active.is_none();
        self.set_outcome(attempt, Outcome::Canceled, Some(reason));
        if unstarted {
            self.changes.push(StateChange::Dequeued(id));
            self.finish(id, None);
        }
        self.free_allocation(attempt);
    }

    /// Holds or releases a job that has not started. If that changes its state, `text` is added to its
    /// events.
    pub(super) fn set_held(&mut self, id: JobId, held: bool, text: String) {
        let changes = |job: &&mut Job| job.state <= State::Pending && (job.state == State::Held) != held;
        if let Some(job) = self.active.get_mut(&id).filter(changes) {
            job.state = if held { State::Held } else { State::Pending };
            self.update_pending(id);
            self.add_job_event(id, text);
        }
    }

    /// Stops a job's current attempt, so that the job runs again. It does nothing if the job has not started.
    fn requeue(&mut self, id: JobId, reason: String) {
        if let Some(job) = self.active.get_mut(&id).filter(|job| job.active.is_some()) {
            job.requeue_policy = RequeuePolicy::Once;
            let attempt = job.attempt();
            self.set_outcome(attempt, Outcome::Canceled, Some(reason));
        }
    }

    /// Ends a running job on its client's request, with the client's exit code.
    fn end(&mut self, id: JobId, code: i32) {
        if let Some(job) = self.active.get_mut(&id).filter(|job| job.state == State::Running) {
            job.exit_code = Some(code);
            let attempt = job.attempt();
            self.set_outcome(attempt, if code == 0 { Outcome::Completed } else { Outcome::Failed }, None);
        }
    }

    /// Adds a signal to a job's current attempt, and sends its nodes new orders.
    fn signal(&mut self, id: JobId, signal: (Signal, SignalTarget), text: String) {
        let Some(attempt) = self.active.get(&id).map(Job::attempt) else { return };
        if let Some(active) = self.active_attempt_mut(attempt) {
            active.signals.push(signal);
        }
        self.notify_agents(attempt);
        self.add_job_event(id, text);
    }

    /// Returns the updated spec of each job in `ids`, in the same order, or an error if any job may not be
    /// updated.
    fn updated_specs(
        &self,
        ids: &[JobId],
        update: &Update,
        is_restricted: bool,
    ) -> Result<Vec<Arc<Spec>>, Refusal> {
        let jobs = ids.iter().map(|&id| self.find(id)).collect::<Result<Vec<_>, _>>()?;
        let mut specs: Vec<Arc<Spec>> = Vec::new();
        for job in &jobs {
            let blame = |why| format!("job {}: {why}", self.name_of(job.id));
            let mut spec = self.validate_update(job, update.apply(&job.spec), update).map_err(blame)?;
            if is_restricted {
                self.restrict_update(job, &mut spec, update).map_err(blame)?;
            }
            // Reuse the previous spec if it is equal, so that the elements of an array keep pointing to one
            // copy.
            let shared = specs.last().filter(|last| ***last == spec).cloned();
            specs.push(shared.unwrap_or_else(|| Arc::new(spec)));
        }
        let changes = Vec::from_iter(jobs.iter().zip(&specs).map(|(job, spec)| (&**job, &**spec)));
        if is_restricted {
            self.check_extension(&changes)?;
        }
        if update.limit.is_some() {
            self.check_budgets_cover(&changes)?;
        }
        if update.is_move() {
            self.check_room_for_moves(&changes)?;
        }
        Ok(specs)
    }

    /// Checks a job's updated spec against its queue's rules and the advance reservations. Returns the spec,
    /// with the new queue's defaults filled in if the job changes queue.
    fn validate_update(&self, job: &Job, mut spec: Spec, update: &Update) -> Result<Spec, String> {
        spec.check()?;
        if let Some(dependencies) = &update.dependencies {
            self.set_dependencies(&mut job.clone(), dependencies).map_err(|refusal| refusal.to_string())?;
        }
        spec.limit = self.payable_limit(job, spec.limit);
        if update.is_move() {
            let graph = self.graph().map_err(|refusal| refusal.to_string())?;
            self.queues.assign(job.user, &mut spec)?;
            if spec.qos != job.spec.qos
                && update.urgency.is_none()
                && !job.has_admins_urgency()
                && !self.queues.qos.configs.is_empty()
            {
                spec.urgency = self.queues.default_urgency(&spec.queue, spec.qos.as_deref());
            }
            self.queues.fill_in(graph, &mut spec)?;
            self.queues.accept(graph, job.user, &spec)?;
        } else if update.limit.is_some() {
            self.queues.check_time(&spec)?;
        }
        if let Some((active, started)) = job.active.as_ref().zip(job.started)
            && started.after(spec.limit) > active.interval.end
        {
            let until = started.after(spec.limit);
            self.check_reservations(job.user, job.allocated_nodes(), StartTime::Now { until })?;
        }
        Ok(spec)
    }

    /// Gives a job a new spec. A running job is rebooked until its new time limit.
    fn replace_spec(&mut self, id: JobId, spec: Arc<Spec>) {
        self.drop_pending_grant(id);
        if let Some(job) = self
            .active
            .get(&id)
            .filter(|job| job.spec.text_bytes() != spec.text_bytes() || job.spec.name != spec.name)
            .cloned()
        {
            let renamed = Job { spec: spec.clone(), ..job.clone() };
            self.unindex_name(&job);
            self.index_name(&renamed);
            self.backlogs.remove(&job, self.environment_bytes(&job));
            self.backlogs.add(&renamed, self.environment_bytes(&job));
        }
        let Some(job) = self.active.get_mut(&id) else { return };
        let old = std::mem::replace(&mut job.spec, spec.clone());
        let attempt = job.attempt();
        if let (Some(active), Some(started)) = (&job.active, job.started) {
            self.running_totals.remove((&old, job.user), &active.size);
            self.running_totals.add((&spec, job.user), &active.size);
            let user = job.user;
            self.note_new_limit(user, &old, &spec);
            self.allocated.remove(&(old.urgency, id));
            self.allocated.insert((spec.urgency, id), user);
            self.move_end(attempt, started.after(spec.limit));
            self.notify_agents(attempt);
        }
        self.update_pending(id);
        // What earlier scheduling passes concluded about the job may no longer be true.
        self.changes.push(StateChange::RulesChanged);
    }
}

impl JobAction {
    /// Why this action cannot be applied to `job`, or `None` if it can.
    fn objection(&self, job: &Job) -> Option<&'static str> {
        match self {
            Self::Requeue | Self::Signal(..) if job.spec.is_external() => {
                Some("berth runs no processes for it")
            }
            Self::Update(_) if job.spec.gang().is_some() => Some("change its pods in Kubernetes"),
            Self::Hold if job.state > State::Pending => Some("only a job that has not started can be held"),
            Self::Release if job.state > State::Pending => Some("it is not held"),
            Self::Requeue if job.state > State::Running => Some("submit it again"),
            // This uses the shown state, so that an array's record is updated for as long as its elements can
            // be.
            Self::Update(_) if job.shown_state() > State::Running => Some("there is nothing left to change"),
            Self::Update(Update { queue: Some(_), .. }) if job.state > State::Pending => {
                Some("only a job that has not started can change its queue")
            }
            Self::Update(update) if job.state > State::Pending && update.is_move() => {
                Some("only a job that has not started can change its account or QOS")
            }
            Self::Update(update)
                if job.state > State::Pending
                    && (update.dependencies.is_some() || update.begin.is_some()) =>
            {
                Some("only a job that has not started can change what it waits for")
            }
            Self::Update(Update { throttle: Some(_), .. }) if job.array.is_none() => {
                Some("it is not an array")
            }
            Self::Resize(_)
                if job.state != State::Running || job.array.is_some() || job.spec.gang().is_some() =>
            {
                Some("only a running job or allocation can be resized")
            }
            Self::End(_) if job.spec.kind != JobKind::Client => Some("it ends with its own tasks"),
            Self::Signal(..) => match job.active.as_ref().map(|active| active.signals.len()) {
                None => Some("it has no processes to signal"),
                Some(MAX_SIGNALS..) => Some("it has had as many signals as an attempt may; cancel it"),
                Some(_) => None,
            },
            _ => None,
        }
    }
}

impl Update {
    /// Whether the update gives a job another queue, account or QOS, whose rules must then accept it.
    pub fn is_move(&self) -> bool {
        self.queue.is_some() || self.account.is_some() || self.qos.is_some()
    }

    /// Returns `spec` with this update applied.
    pub fn apply(&self, spec: &Spec) -> Spec {
        let text = |new: &Option<String>, old: &Option<String>| {
            new.as_ref().or(old.as_ref()).filter(|text| !text.is_empty()).cloned()
        };
        // A job that is moved to a queue that it did not name stays there.
        let keeps_queues = self.queue.as_ref().is_none_or(|queue| spec.queues.contains(queue));
        Spec {
            name: self.name.clone().unwrap_or_else(|| spec.name.clone()),
            comment: text(&self.comment, &spec.comment),
            account: text(&self.account, &spec.account),
            qos: text(&self.qos, &spec.qos),
            queues: if keeps_queues { spec.queues.clone() } else { Vec::new() },
            limit: self.limit.unwrap_or(spec.limit),
            urgency: self.urgency.unwrap_or(spec.urgency),
            queue: self.queue.clone().unwrap_or_else(|| spec.queue.clone()),
            ..spec.clone()
        }
    }

    /// The changes as text, for the job's events.
    pub(super) fn describe(&self) -> String {
        let limit =
            self.limit.map(|limit| format!("time limit {}", limit.map_or("none".into(), format_duration)));
        let urgency = self.urgency.map(|urgency| format!("urgency {urgency}"));
        let queue = self.queue.as_ref().map(|name| format!("queue {name}"));
        let throttle = self.throttle.map(|throttle| format!("throttle {throttle}"));
        let account = self.account.as_ref().map(|name| format!("account {name}"));
        let qos = self.qos.as_ref().map(|name| format!("QOS {name}"));
        let others = [
            ("name", self.name.is_some()),
            ("comment", self.comment.is_some()),
            ("dependencies", self.dependencies.is_some()),
            ("begin time", self.begin.is_some()),
        ];
        let others =
            others.into_iter().filter(|(_, is_changed)| *is_changed).map(|(what, _)| what.to_owned());
        [limit, urgency, queue, account, qos, throttle]
            .into_iter()
            .flatten()
            .chain(others)
            .collect::<Vec<_>>()
            .join(", ")
    }
}
