//! `--spread`.

use std::sync::Arc;

use super::{Allocation, Plugin, Presence, Site, Updater};
use crate::graph::Graph;
use crate::job::{JobId, Spec, Uid};

/// One more in a rack outweighs any number on a node.
const RACK_WEIGHT: i64 = 1 << 20;

/// Prefers the rack, and then the node, with the least of the job, its array, and its user's jobs that share a label.
#[derive(Debug)]
pub struct Spread;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kin {
    family: JobId,
    user: Option<Uid>,
    spec: Arc<Spec>,
    presence: Presence,
}

impl Kin {
    fn count(&mut self, other: &Allocation, step: i64) {
        let shares_label = || {
            other
                .spec
                .placement_rules
                .labels
                .iter()
                .any(|label| self.spec.placement_rules.labels.contains(label))
        };
        if other.family == self.family || (other.user == self.user && shares_label()) {
            self.presence.count_sites(&other.sites, step);
        }
    }
}

impl Plugin for Spread {
    type State = Kin;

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
    ) -> Kin {
        let mut kin =
            Kin { family: job.family, user: job.user, spec: job.spec.clone(), presence: Presence::default() };
        running.for_each(|other| kin.count(other, 1));
        kin
    }

    /// A label of theirs covers each one's own family too.
    fn are_alike(&self, one: &Allocation, other: &Allocation) -> bool {
        let labels = &one.spec.placement_rules.labels;
        let has_same_kin = one.family == other.family || (one.user == other.user && !labels.is_empty());
        has_same_kin && *labels == other.spec.placement_rules.labels
    }

    fn score(&self, Kin { presence, .. }: &Kin, site: Site) -> i64 {
        -(RACK_WEIGHT * presence.at(site.rack) + presence.at(site.node))
    }

    fn updater(&self) -> Option<&dyn Updater<Kin>> {
        Some(self)
    }
}

impl Updater<Kin> for Spread {
    fn add(&self, kin: &mut Kin, allocation: &Allocation) {
        kin.count(allocation, 1);
    }

    fn remove(&self, kin: &mut Kin, allocation: &Allocation) {
        kin.count(allocation, -1);
    }
}
