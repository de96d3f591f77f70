//! The plugin for `--spread`, which spreads related jobs over racks and nodes.

use std::sync::Arc;

use super::{Allocation, Plugin, Presence, Site, Updater};
use crate::graph::Graph;
use crate::job::{JobId, Spec, Uid};

/// The weight of a rack's count in a score. It is large so that one more in a rack outweighs any count on a
/// node.
const RACK_WEIGHT: i64 = 1 << 20;

/// The plugin for `--spread`. It prefers the rack, and then the node, that has the least of the related jobs:
/// the job itself, its array, and its user's jobs that have a label in common with it.
#[derive(Debug)]
pub struct Spread;

/// Where the jobs are that one job should be spread away from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpreadState {
    family: JobId,
    user: Option<Uid>,
    spec: Arc<Spec>,
    presence: Presence,
}

impl SpreadState {
    /// Counts a running job in (`delta` is 1) or out (`delta` is -1), if it is related to this job.
    fn count(&mut self, other: &Allocation, delta: i64) {
        let labels = &self.spec.placement_rules.labels;
        let has_common_label =
            || other.spec.placement_rules.labels.iter().any(|label| labels.contains(label));
        if other.family == self.family || (other.user == self.user && has_common_label()) {
            self.presence.count_sites(&other.sites, delta);
        }
    }
}

impl Plugin for Spread {
    type State = SpreadState;

    fn concerns(&self, job: &Spec) -> bool {
        job.placement_rules.spread
    }

    fn rule(&self, _: &Spec) -> String {
        "--spread".into()
    }

    fn precompute<'a>(
        &self,
        _: &Graph,
        job: &Allocation,
        running: impl Iterator<Item = &'a Allocation>,
    ) -> SpreadState {
        let mut state = SpreadState {
            family: job.family,
            user: job.user,
            spec: job.spec.clone(),
            presence: Presence::default(),
        };
        for other in running {
            state.count(other, 1);
        }
        state
    }

    /// Two jobs of one user with the same labels are related to the same jobs, since those labels also cover
    /// each job's array.
    fn are_alike(&self, one: &Allocation, other: &Allocation) -> bool {
        let labels = &one.spec.placement_rules.labels;
        let has_same_related_jobs =
            one.family == other.family || (one.user == other.user && !labels.is_empty());
        has_same_related_jobs && *labels == other.spec.placement_rules.labels
    }

    fn score(&self, SpreadState { presence, .. }: &SpreadState, site: Site) -> i64 {
        -(RACK_WEIGHT * presence.at(site.rack) + presence.at(site.node))
    }

    fn updater(&self) -> Option<&dyn Updater<SpreadState>> {
        Some(self)
    }
}

impl Updater<SpreadState> for Spread {
    fn add(&self, state: &mut SpreadState, allocation: &Allocation) {
        state.count(allocation, 1);
    }

    fn remove(&self, state: &mut SpreadState, allocation: &Allocation) {
        state.count(allocation, -1);
    }
}
