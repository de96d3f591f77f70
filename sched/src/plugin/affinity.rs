//! `--near` and `--avoid`.

use std::sync::Arc;

use super::{Allocation, Plugin, Presence, Site, Updater};
use crate::graph::{Graph, VertexId};
use crate::job::{LabelTarget, Scope, Spec, Uid};

/// `--near` needs the rack of a job with the label, and prefers its node. `--avoid` needs another node,
/// prefers another rack, and binds later jobs that have the label too.
#[derive(Debug)]
pub struct Affinity;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Neighbours {
    user: Option<Uid>,
    spec: Arc<Spec>,
    /// One for each of the job's wishes.
    near: Vec<Presence>,
    avoid: Vec<Presence>,
    /// The nodes and racks that running jobs keep it from.
    shunned: Presence,
}

impl LabelTarget {
    fn place(&self, site: Site, usual: Scope) -> VertexId {
        if self.scope.unwrap_or(usual) == Scope::Node { site.node } else { site.rack }
    }
}

impl Neighbours {
    fn count(&mut self, other: &Allocation, step: i64) {
        if other.user != self.user {
            return;
        }
        let ours = &self.spec.placement_rules;
        let theirs = &other.spec.placement_rules;
        for (company, presence) in
            ours.near.iter().zip(&mut self.near).chain(ours.avoid.iter().zip(&mut self.avoid))
        {
            if theirs.labels.contains(&company.label) {
                presence.count_sites(&other.sites, step);
            }
        }
        for company in theirs.avoid.iter().filter(|company| ours.labels.contains(&company.label)) {
            self.shunned.count(other.sites.iter().map(|&site| company.place(site, Scope::Node)), step);
        }
    }
}

impl Plugin for Affinity {
    type State = Neighbours;

    fn concerns(&self, Spec { placement_rules, .. }: &Spec) -> bool {
        !(placement_rules.labels.is_empty()
            && placement_rules.near.is_empty()
            && placement_rules.avoid.is_empty())
    }

    fn rule(&self, Spec { placement_rules, .. }: &Spec) -> String {
        let near = placement_rules.near.iter().map(|company| format!("--near {company}"));
        let avoid = placement_rules.avoid.iter().map(|company| format!("--avoid {company}"));
        let shunned = (!placement_rules.labels.is_empty()).then(|| "other jobs' --avoid".to_owned());
        near.chain(avoid).chain(shunned).collect::<Vec<_>>().join(" and ")
    }

    fn precompute<'a>(
        &self,
        _: &Graph,
        job: &Allocation,
        running: impl Iterator<Item = &'a Allocation>,
    ) -> Neighbours {
        let [near, avoid] = [&job.spec.placement_rules.near, &job.spec.placement_rules.avoid]
            .map(|all| vec![Presence::default(); all.len()]);
        let mut state =
            Neighbours { user: job.user, spec: job.spec.clone(), near, avoid, shunned: Presence::default() };
        running.for_each(|other| state.count(other, 1));
        state
    }

    fn are_alike(&self, one: &Allocation, other: &Allocation) -> bool {
        one.user == other.user && one.spec.placement_rules == other.spec.placement_rules
    }

    fn filter(&self, Neighbours { spec, near, avoid, shunned, .. }: &Neighbours, site: Site) -> bool {
        // The first of a group that wants to be near itself may go anywhere.
        let is_near = |(company, presence): (&LabelTarget, &Presence)| {
            presence.at(company.place(site, Scope::Rack)) > 0
                || (presence.0.is_empty() && spec.placement_rules.labels.contains(&company.label))
        };
        let is_apart = |(company, presence): (&LabelTarget, &Presence)| {
            presence.at(company.place(site, Scope::Node)) == 0
        };
        shunned.at(site.node) + shunned.at(site.rack) == 0
            && spec.placement_rules.near.iter().zip(near).all(is_near)
            && spec.placement_rules.avoid.iter().zip(avoid).all(is_apart)
    }

    fn score(&self, state: &Neighbours, site: Site) -> i64 {
        let met =
            |all: &[Presence], place| all.iter().filter(|presence| presence.at(place) > 0).count() as i64;
        met(&state.near, site.node) - met(&state.avoid, site.rack)
    }

    fn updater(&self) -> Option<&dyn Updater<Neighbours>> {
        Some(self)
    }
}

impl Updater<Neighbours> for Affinity {
    fn add(&self, state: &mut Neighbours, allocation: &Allocation) {
        state.count(allocation, 1);
    }

    fn remove(&self, state: &mut Neighbours, allocation: &Allocation) {
        state.count(allocation, -1);
    }
}
