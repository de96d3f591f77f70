//! The plugin for `--near` and `--avoid`, which place a job with or apart from its user's jobs that have a
//! label.

use std::sync::Arc;

use super::{Allocation, Plugin, Presence, Site, Updater};
use crate::graph::{Graph, VertexId};
use crate::job::{LabelTarget, Scope, Spec, Uid};

/// The plugin for `--near LABEL` and `--avoid LABEL`.
///
/// By default, `--near` requires a rack that has a job with the label, and prefers that job's node. `--avoid`
/// requires a node that has no such job, and prefers another rack. It also keeps later jobs with the label
/// away from this job.
#[derive(Debug)]
pub struct Affinity;

/// Where the jobs are that matter to one job's `--near` and `--avoid`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AffinityState {
    user: Option<Uid>,
    spec: Arc<Spec>,
    /// For each of the job's `--near` rules, where the jobs with that label run.
    near: Vec<Presence>,
    /// For each of the job's `--avoid` rules, where the jobs with that label run.
    avoid: Vec<Presence>,
    /// The nodes and racks that this job must stay out of, because a job there avoids one of its labels.
    forbidden: Presence,
}

impl LabelTarget {
    /// The site's node or its rack, whichever the rule is about. `default_scope` applies if the rule names no
    /// scope.
    fn place(&self, site: Site, default_scope: Scope) -> VertexId {
        if self.scope.unwrap_or(default_scope) == Scope::Node { site.node } else { site.rack }
    }
}

impl AffinityState {
    /// Counts a running job in (`delta` is 1) or out (`delta` is -1).
    fn count(&mut self, other: &Allocation, delta: i64) {
        if other.user != self.user {
            return;
        }
        let ours = &self.spec.placement_rules;
        let theirs = &other.spec.placement_rules;
        let near = ours.near.iter().zip(&mut self.near);
        let avoid = ours.avoid.iter().zip(&mut self.avoid);
        for (target, presence) in near.chain(avoid) {
            if theirs.labels.contains(&target.label) {
                presence.count_sites(&other.sites, delta);
            }
        }
        for target in theirs.avoid.iter().filter(|target| ours.labels.contains(&target.label)) {
            self.forbidden.count(other.sites.iter().map(|&site| target.place(site, Scope::Node)), delta);
        }
    }
}

impl Plugin for Affinity {
    type State = AffinityState;

    fn concerns(&self, Spec { placement_rules, .. }: &Spec) -> bool {
        !(placement_rules.labels.is_empty()
            && placement_rules.near.is_empty()
            && placement_rules.avoid.is_empty())
    }

    fn rule(&self, Spec { placement_rules, .. }: &Spec) -> String {
        let near = placement_rules.near.iter().map(|target| format!("--near {target}"));
        let avoid = placement_rules.avoid.iter().map(|target| format!("--avoid {target}"));
        let mut rules: Vec<String> = near.chain(avoid).collect();
        if !placement_rules.labels.is_empty() {
            rules.push("other jobs' --avoid".into());
        }
        rules.join(" and ")
    }

    fn precompute<'a>(
        &self,
        _: &Graph,
        job: &Allocation,
        running: impl Iterator<Item = &'a Allocation>,
    ) -> AffinityState {
        let rules = &job.spec.placement_rules;
        let mut state = AffinityState {
            user: job.user,
            spec: job.spec.clone(),
            near: vec![Presence::default(); rules.near.len()],
            avoid: vec![Presence::default(); rules.avoid.len()],
            forbidden: Presence::default(),
        };
        for other in running {
            state.count(other, 1);
        }
        state
    }

    fn are_alike(&self, one: &Allocation, other: &Allocation) -> bool {
        one.user == other.user && one.spec.placement_rules == other.spec.placement_rules
    }

    fn filter(&self, AffinityState { spec, near, avoid, forbidden, .. }: &AffinityState, site: Site) -> bool {
        // If the job has the label that it wants to be near, and no running job has, it may go anywhere.
        // Otherwise the first of several such jobs could never start.
        let is_near = |(target, presence): (&LabelTarget, &Presence)| {
            presence.at(target.place(site, Scope::Rack)) > 0
                || (presence.0.is_empty() && spec.placement_rules.labels.contains(&target.label))
        };
        let is_apart =
            |(target, presence): (&LabelTarget, &Presence)| presence.at(target.place(site, Scope::Node)) == 0;
        forbidden.at(site.node) + forbidden.at(site.rack) == 0
            && spec.placement_rules.near.iter().zip(near).all(is_near)
            && spec.placement_rules.avoid.iter().zip(avoid).all(is_apart)
    }

    fn score(&self, state: &AffinityState, site: Site) -> i64 {
        let met =
            |all: &[Presence], place| all.iter().filter(|presence| presence.at(place) > 0).count() as i64;
        met(&state.near, site.node) - met(&state.avoid, site.rack)
    }

    fn updater(&self) -> Option<&dyn Updater<AffinityState>> {
        Some(self)
    }
}

impl Updater<AffinityState> for Affinity {
    fn add(&self, state: &mut AffinityState, allocation: &Allocation) {
        state.count(allocation, 1);
    }

    fn remove(&self, state: &mut AffinityState, allocation: &Allocation) {
        state.count(allocation, -1);
    }
}
