//! The dependencies of one job that are still open.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::job::{DependencyKind, JobId};

/// It is stored as a list, in the order in which they were given. An array's elements share theirs.
#[derive(Clone, Debug, Default)]
pub(super) struct Awaits(Option<Arc<Open>>);

#[derive(Clone, Debug, Default)]
struct Open {
    by_position: BTreeMap<usize, (DependencyKind, JobId)>,
    /// Lets one job's end cost the same however many others are awaited.
    by_job: BTreeSet<(JobId, usize)>,
}

impl Awaits {
    pub(super) fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |open| open.by_position.len())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (DependencyKind, JobId)> {
        self.0.iter().flat_map(|open| open.by_position.values().copied())
    }

    /// Those on one job, each with its position.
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

impl FromIterator<(DependencyKind, JobId)> for Awaits {
    fn from_iter<I: IntoIterator<Item = (DependencyKind, JobId)>>(all: I) -> Self {
        let by_position = BTreeMap::from_iter(all.into_iter().enumerate());
        let by_job = by_position.iter().map(|(&position, &(_, job))| (job, position)).collect();
        Self((!by_position.is_empty()).then(|| Arc::new(Open { by_position, by_job })))
    }
}

impl PartialEq for Awaits {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Eq for Awaits {}

impl Serialize for Awaits {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        Vec::from_iter(self.iter()).serialize(to)
    }
}

impl<'de> Deserialize<'de> for Awaits {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Vec::<(DependencyKind, JobId)>::deserialize(from).map(Self::from_iter)
    }
}
