//! Environments, stored once however many active jobs use them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::records::EnvironmentId;
use crate::job::Environment;

#[derive(Debug, Default)]
pub(super) struct Environments {
    /// With the number of jobs that use each.
    by_id: BTreeMap<EnvironmentId, (Arc<Environment>, u64)>,
    by_content: BTreeMap<Arc<Environment>, EnvironmentId>,
}

impl Environments {
    /// Stores an environment under `fresh` unless it is known, and returns its id.
    pub(super) fn intern(&mut self, environment: &Arc<Environment>, fresh: EnvironmentId) -> EnvironmentId {
        let id = *self.by_content.entry(environment.clone()).or_insert(fresh);
        self.by_id.entry(id).or_insert_with(|| (environment.clone(), 0));
        id
    }

    pub(super) fn hold(&mut self, id: EnvironmentId) {
        self.by_id.entry(id).and_modify(|(_, users)| *users += 1);
    }

    pub(super) fn release(&mut self, id: EnvironmentId) {
        match self.by_id.get_mut(&id) {
            Some((_, users @ 2..)) => *users -= 1,
            Some((environment, _)) => {
                self.by_content.remove(environment);
                self.by_id.remove(&id);
            }
            None => {}
        }
    }

    pub(super) fn get(&self, id: EnvironmentId) -> Option<&Arc<Environment>> {
        self.by_id.get(&id).map(|(environment, _)| environment)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (EnvironmentId, &Arc<Environment>)> {
        self.by_id.iter().map(|(&id, (environment, _))| (id, environment))
    }
}
