//! The environments of the active jobs. Each is stored once, however many jobs have it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::records::EnvironmentId;
use crate::job::Environment;

/// A reference-counted set of environments.
#[derive(Debug, Default)]
pub(super) struct Environments {
    /// Each environment, with the number of active jobs that use it.
    by_id: BTreeMap<EnvironmentId, (Arc<Environment>, u64)>,
    by_content: BTreeMap<Arc<Environment>, EnvironmentId>,
}

impl Environments {
    /// Returns the id of an environment. A new one is stored under the id `fresh`, with no references yet.
    pub(super) fn intern(&mut self, environment: &Arc<Environment>, fresh: EnvironmentId) -> EnvironmentId {
        // The jobs of one log entry point to one copy, which need not be compared.
        if let Some((&id, (latest, _))) = self.by_id.last_key_value()
            && Arc::ptr_eq(latest, environment)
        {
            return id;
        }
        let id = *self.by_content.entry(environment.clone()).or_insert(fresh);
        self.by_id.entry(id).or_insert_with(|| (environment.clone(), 0));
        id
    }

    /// Adds a reference to an environment.
    pub(super) fn acquire(&mut self, id: EnvironmentId) {
        if let Some((_, references)) = self.by_id.get_mut(&id) {
            *references += 1;
        }
    }

    /// Drops a reference to an environment, and deletes the environment if that was the last.
    pub(super) fn release(&mut self, id: EnvironmentId) {
        match self.by_id.get_mut(&id) {
            Some((_, references @ 2..)) => *references -= 1,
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
