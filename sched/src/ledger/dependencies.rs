//! Dependencies between jobs: which ones a job still waits for, and what happens when they are met or can
//! never be.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Ledger;
use crate::job::{DependencyKind, JobId, Outcome, State};

/// The dependencies of one job that have not been met. They are stored as a list, in the order in which the
/// user gave them. The elements of an array point to one copy until they differ.
#[derive(Clone, Debug, Default)]
pub(super) struct OpenDependencies(Option<Arc<Indexed>>);

/// A job's open dependencies, indexed in two ways. A position is the dependency's place in the original list.
#[derive(Clone, Debug, Default)]
struct Indexed {
    by_position: BTreeMap<usize, (DependencyKind, JobId)>,
    /// The positions for each job that is waited for, so that one job's end needs no scan of all
    /// dependencies.
    by_job: BTreeSet<(JobId, usize)>,
}

impl OpenDependencies {
    pub(super) fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |open| open.by_position.len())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (DependencyKind, JobId)> {
        self.0.iter().flat_map(|open| open.by_position.values().copied())
    }

    /// The position and the kind of each open dependency on `job`.
    pub(super) fn on(&self, job: JobId) -> Vec<(usize, DependencyKind)> {
        let Some(open) = &self.0 else { return Vec::new() };
        let positions = open.by_job.range((job, 0)..=(job, usize::MAX));
        positions.map(|(_, position)| (*position, open.by_position[position].0)).collect()
    }

    pub(super) fn remove(&mut self, position: usize) {
        let Some(open) = self.0.as_mut().map(Arc::make_mut) else { return };
        if let Some((_, job)) = open.by_position.remove(&position) {
            open.by_job.remove(&(job, position));
        }
    }
}

impl FromIterator<(DependencyKind, JobId)> for OpenDependencies {
    fn from_iter<I: IntoIterator<Item = (DependencyKind, JobId)>>(all: I) -> Self {
        let by_position = BTreeMap::from_iter(all.into_iter().enumerate());
        let by_job = by_position.iter().map(|(&position, &(_, job))| (job, position)).collect();
        if by_position.is_empty() {
            return Self(None);
        }
        Self(Some(Arc::new(Indexed { by_position, by_job })))
    }
}

impl PartialEq for OpenDependencies {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Eq for OpenDependencies {}

impl Serialize for OpenDependencies {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        Vec::from_iter(self.iter()).serialize(to)
    }
}

impl<'de> Deserialize<'de> for OpenDependencies {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Vec::<(DependencyKind, JobId)>::deserialize(from).map(Self::from_iter)
    }
}

impl Ledger {
    /// Whether a dependency on job `other` is met. `Some(false)` means that it can never be met, and `None`
    /// that it is still undecided.
    pub(super) fn is_met(&self, kind: DependencyKind, other: JobId) -> Option<bool> {
        let job = self.find(other).ok()?;
        let has_started = job.started.is_some() || job.attempt > 1;
        let has_all_started =
            has_started && job.array.as_ref().is_none_or(|array| array.started == array.size());
        let completed = job.outcome == Some(Outcome::Completed);
        match kind {
            DependencyKind::Start if has_all_started => Some(true),
            _ if job.state != State::Finished => None,
            DependencyKind::Start => Some(false),
            DependencyKind::Success => Some(completed),
            DependencyKind::Failure => Some(!completed),
            DependencyKind::End => Some(true),
        }
    }

    /// Checks the dependencies on every job in `dependency_triggers`. Canceling a dependent job adds it to
    /// that list, so a long chain of dependencies needs no recursion.
    pub(super) fn resolve_dependencies(&mut self) {
        while let Some(ids) = self.dependency_triggers.pop() {
            let pairs = self.dependents.range((*ids.start(), JobId(0))..=(*ids.end(), JobId(u64::MAX)));
            for (other, id) in pairs.copied().collect::<Vec<_>>() {
                self.review_dependency(id, other);
            }
        }
    }

    /// Checks the dependencies of job `id` on job `other`. It removes the ones that are met, and cancels job
    /// `id` if one can never be met.
    fn review_dependency(&mut self, id: JobId, other: JobId) {
        // The state must be checked, because a canceled array stays active until its last element has
        // finished.
        let Some(job) = self.active.get(&id).filter(|job| job.state <= State::Pending) else { return };
        let mut met = Vec::new();
        let mut is_any_undecided = false;
        for (position, kind) in job.dependencies.on(other) {
            match self.is_met(kind, other) {
                Some(true) => met.push(position),
                Some(false) => return self.cancel_for_dependency(id, kind, other),
                None => is_any_undecided = true,
            }
        }
        if !is_any_undecided {
            self.dependents.remove(&(other, id));
        }
        let Some(job) = self.active.get_mut(&id) else { return };
        for position in met {
            job.dependencies.remove(position);
            self.backlogs.remove_dependency(job.user);
        }
        self.update_pending(id);
    }

    /// Cancels job `id`, because its dependency on job `other` can never be met.
    fn cancel_for_dependency(&mut self, id: JobId, kind: DependencyKind, other: JobId) {
        let name = self.name_of(other);
        let outcome = self.find(other).ok().and_then(|job| job.outcome);
        let ending = outcome.map_or("ended".into(), |outcome| format!("ended as {outcome}"));
        self.cancel(id, format!("its dependency {kind}:{name} can never be met: job {name} {ending}"));
    }
}
