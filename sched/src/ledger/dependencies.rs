//! Dependencies between jobs: whether they are met, and what happens when they are or can never be.

use std::collections::btree_map::Entry;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Job, Ledger, Refusal};
use crate::job::{Dependencies, DependencyKind, Element, JobId, JobRef, Outcome, State, Uid};
use crate::time::Timestamp;
use crate::version::Version;

const MAX_DEPENDENCIES: usize = 10_000;
/// The most dependencies that [`Ledger::describe_dependencies`] lists.
const MAX_DESCRIBED: usize = 64;

/// How a job's dependencies combine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct DependencyRules {
    /// Whether one met dependency is enough.
    is_any: bool,
    /// Whether the job's begin time comes from a dependency with a delay.
    pub(super) has_delay: bool,
}

/// The key of a job in the index of names. The index is never stored, so the hash may differ between builds.
fn name_key(job: &Job) -> (Uid, u64) {
    let mut hasher = DefaultHasher::new();
    job.spec.name.hash(&mut hasher);
    (job.user, hasher.finish())
}

impl Ledger {
    pub(super) fn index_name(&mut self, job: &Job) {
        if job.element.is_none() {
            self.by_name.entry(name_key(job)).or_default().insert(job.id);
        }
    }

    pub(super) fn unindex_name(&mut self, job: &Job) {
        let Entry::Occupied(mut ids) = self.by_name.entry(name_key(job)) else { return };
        ids.get_mut().remove(&job.id);
        if ids.get().is_empty() {
            ids.remove();
        }
    }

    /// The latest active job before `job`, or before its array, that has the same user and name.
    fn earlier_namesake(&self, job: &Job) -> Option<JobId> {
        let before = job.array_id().unwrap_or(job.id);
        let candidates = self.by_name.get(&name_key(job))?.range(..before);
        let has_name = |id: &JobId| self.active.get(id).is_some_and(|other| other.spec.name == job.spec.name);
        candidates.rev().copied().find(has_name)
    }

    /// Gives a job that is not in the active table the dependencies that are not met yet.
    pub(super) fn set_dependencies(&self, job: &mut Job, dependencies: &Dependencies) -> Result<(), Refusal> {
        if dependencies.on.len() > MAX_DEPENDENCIES {
            return Err(
                format!("a job may have {MAX_DEPENDENCIES} dependencies; an array counts as one").into()
            );
        }
        job.dependency_rules = DependencyRules { is_any: dependencies.is_any, has_delay: false };
        let mut open = Vec::new();
        let mut is_any_met = false;
        for &(kind, name) in &dependencies.on {
            let other = self.resolve(name)?;
            if other == job.id || Some(other) == job.array_id() {
                return Err("a job cannot depend on itself".to_owned().into());
            }
            if self.is_met(kind, other) != Some(true) {
                open.push((kind, other));
                continue;
            }
            is_any_met = true;
            if let Some(begin) = self.end_of_delay(kind, other) {
                job.begin = job.begin.max(Some(begin));
                job.dependency_rules.has_delay = true;
            }
        }
        if dependencies.is_singleton {
            let namesake = self.earlier_namesake(job);
            is_any_met |= namesake.is_none();
            open.extend(namesake.map(|other| (DependencyKind::Singleton(()), other)));
        }
        if dependencies.is_any && is_any_met {
            open.clear();
        }
        job.dependencies = open.into_iter().collect();
        Ok(())
    }

    /// Has a job's new dependencies checked at the end of this entry, if some are already decided.
    pub(super) fn trigger_decided_dependencies(&mut self, job: &Job) {
        for (kind, other) in job.dependencies.iter() {
            if let (DependencyKind::Corresponding(()), Ok(array)) = (kind, self.job(other)) {
                let finished = Vec::from_iter(self.finished.range(array.ids()).map(|element| element.id));
                self.finished_elements.extend(finished);
            }
            if self.is_met(kind, other) == Some(false) {
                self.dependency_triggers.push(other..=other);
                // Format version 1 checks only the first, which decides the reason for the cancellation.
                if self.version < Version(2) {
                    return;
                }
            }
        }
    }

    /// Whether a job's dependencies can no longer be met.
    pub(super) fn is_never_met(&self, job: &Job) -> bool {
        let mut are_lost =
            job.dependencies.iter().map(|(kind, other)| self.is_met(kind, other) == Some(false));
        if job.dependency_rules.is_any {
            !job.dependencies.is_empty() && are_lost.all(|is_lost| is_lost)
        } else {
            are_lost.any(|is_lost| is_lost)
        }
    }

    /// Whether a dependency on job `other` is met. `Some(false)` means that it can never be met, and `None`
    /// that it is still undecided.
    fn is_met(&self, kind: DependencyKind, other: JobId) -> Option<bool> {
        let job = self.find(other).ok()?;
        let has_started = job.started.is_some() || job.attempt > 1;
        let has_all_started =
            has_started && job.array.as_ref().is_none_or(|array| array.started == array.size());
        let completed = job.outcome == Some(Outcome::Completed);
        match kind {
            DependencyKind::Start | DependencyKind::StartPlus(_) if has_all_started => Some(true),
            _ if job.state != State::Finished => None,
            // As in Slurm, a job that was canceled before it started counts as having started.
            DependencyKind::Start | DependencyKind::StartPlus(_) => Some(self.version >= Version(2)),
            DependencyKind::Success | DependencyKind::Corresponding(()) => Some(completed),
            DependencyKind::Failure => Some(!completed),
            DependencyKind::End | DependencyKind::Singleton(()) => Some(true),
        }
    }

    /// For a met dependency with a delay that has not passed yet, the time at which it passes.
    fn end_of_delay(&self, kind: DependencyKind, other: JobId) -> Option<Timestamp> {
        let DependencyKind::StartPlus(minutes) = kind else { return None };
        let other = self.find(other).ok()?;
        let from = other.started.or(other.ended).unwrap_or(self.now);
        Some(from.after(Some(Duration::from_secs(60 * u64::from(minutes))))).filter(|&end| end > self.now)
    }

    /// A job's open dependencies, as its user would write them.
    pub fn describe_dependencies(&self, job: &Job) -> Option<String> {
        let open =
            job.dependencies.iter().take(MAX_DESCRIBED).map(|(kind, other)| kind.on(self.name_of(other)));
        let separator = if job.dependency_rules.is_any { "?" } else { "," };
        Some(Vec::from_iter(open).join(separator)).filter(|text| !text.is_empty())
    }

    /// Checks the dependencies on every job in `finished_elements` and `dependency_triggers`. Canceling a
    /// dependent job adds it to those lists, so a long chain of dependencies needs no recursion.
    pub(super) fn resolve_dependencies(&mut self) {
        loop {
            // An element goes before its array, whose failure would cancel every element that still waits.
            if let Some(element) = self.finished_elements.pop() {
                self.review_corresponding(element);
            } else if let Some(ids) = self.dependency_triggers.pop() {
                let pairs = self.dependents.range((*ids.start(), JobId(0))..=(*ids.end(), JobId(u64::MAX)));
                for (other, id) in pairs.copied().collect::<Vec<_>>() {
                    self.review_dependency(id, other, other);
                }
            } else {
                return;
            }
        }
    }

    /// Decides the `aftercorr` dependencies of the elements that have the same index as a finished element.
    fn review_corresponding(&mut self, finished: JobId) {
        let Some(Element { array, index }) = self.job(finished).ok().and_then(|job| job.element) else {
            return;
        };
        let pairs = self.dependents.range((array, JobId(0))..=(array, JobId(u64::MAX)));
        for (_, id) in pairs.copied().collect::<Vec<_>>() {
            let Some(job) = self.active.get(&id) else { continue };
            let corresponds =
                job.dependencies.on(array).iter().any(|(_, kind)| *kind == DependencyKind::Corresponding(()));
            let Some(own_array) = job.array_id().filter(|_| corresponds) else { continue };
            let Ok(element) = self.resolve(JobRef { id: own_array, index: Some(index) }) else { continue };
            if id == own_array || id == element {
                self.split_element(element);
                self.review_dependency(element, array, finished);
            }
        }
    }

    /// Checks the dependencies of job `id` on job `other`. It removes the ones that are decided, and cancels
    /// job `id` if it can never run. An `aftercorr` dependency is judged by the job `corresponding`.
    fn review_dependency(&mut self, id: JobId, other: JobId, corresponding: JobId) {
        // The state must be checked, because a canceled array stays active until its last element has
        // finished.
        let Some(job) = self.active.get(&id).filter(|job| job.state <= State::Pending) else { return };
        let is_any = job.dependency_rules.is_any;
        let mut open = job.dependencies.len();
        let mut decided = Vec::new();
        let mut is_any_met = false;
        let mut is_any_undecided = false;
        let mut delay = None;
        let mut namesake = None;
        for (position, kind) in job.dependencies.on(other) {
            let judged = if kind == DependencyKind::Corresponding(()) { corresponding } else { other };
            match self.is_met(kind, judged) {
                None => is_any_undecided = true,
                Some(false) if !is_any || open == 1 => return self.cancel_for_dependency(id, kind, judged),
                Some(false) => {
                    open -= 1;
                    decided.push(position);
                }
                Some(true) => {
                    let next =
                        if kind == DependencyKind::Singleton(()) { self.earlier_namesake(job) } else { None };
                    is_any_met |= next.is_none();
                    namesake = namesake.or(next);
                    delay = delay.max(self.end_of_delay(kind, other));
                    decided.push(position);
                }
            }
        }
        if !is_any_undecided {
            self.dependents.remove(&(other, id));
        }
        let Some(job) = self.active.get_mut(&id) else { return };
        for position in decided {
            job.dependencies.remove(position);
            self.backlogs.remove_dependency(job.user);
        }
        if is_any && is_any_met {
            self.replace_dependencies(id, Vec::new());
        } else if let Some(namesake) = namesake {
            let open = job.dependencies.iter().chain([(DependencyKind::Singleton(()), namesake)]).collect();
            self.replace_dependencies(id, open);
        }
        if let Some(begin) = delay {
            self.delay(id, begin);
        }
        self.update_pending(id);
    }

    /// Replaces the open dependencies of an active job, and updates the indexes.
    fn replace_dependencies(&mut self, id: JobId, open: Vec<(DependencyKind, JobId)>) {
        let Some(job) = self.active.get_mut(&id) else { return };
        for (_, other) in job.dependencies.iter() {
            self.dependents.remove(&(other, id));
            self.backlogs.remove_dependency(job.user);
        }
        for &(_, other) in &open {
            self.dependents.insert((other, id));
            self.backlogs.add_dependency(job.user);
        }
        job.dependencies = open.into_iter().collect();
    }

    /// Gives an active job that has not started other dependencies, which the caller has checked.
    pub(super) fn update_dependencies(&mut self, id: JobId, dependencies: &Dependencies) {
        let Some(mut job) = self.active.get(&id).filter(|job| job.state <= State::Pending).cloned() else {
            return;
        };
        if self.set_dependencies(&mut job, dependencies).is_err() {
            return;
        }
        self.replace_dependencies(id, job.dependencies.iter().collect());
        if let Some(record) = self.active.get_mut(&id) {
            record.dependency_rules = job.dependency_rules;
        }
        self.set_begin(id, job.begin);
        self.trigger_decided_dependencies(&job);
    }

    /// Keeps a job from starting before `begin`, for a dependency with a delay.
    fn delay(&mut self, id: JobId, begin: Timestamp) {
        let Some(job) = self.active.get_mut(&id) else { return };
        job.dependency_rules.has_delay = true;
        let begin = job.begin.max(Some(begin));
        self.set_begin(id, begin);
    }

    /// Cancels job `id`, because its dependency on job `other` can never be met.
    fn cancel_for_dependency(&mut self, id: JobId, kind: DependencyKind, other: JobId) {
        let name = self.name_of(other);
        let outcome = self.find(other).ok().and_then(|job| job.outcome);
        let ending = outcome.map_or("ended".into(), |outcome| format!("ended as {outcome}"));
        self.cancel(id, format!("its dependency {} can never be met: job {name} {ending}", kind.on(name)));
    }
}
