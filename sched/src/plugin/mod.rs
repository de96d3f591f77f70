//! Placement rules that depend on other jobs, after kube-scheduler's: precompute, filter, score.
//!
//! Implement [`Plugin`], add it to a [`Plugins`], and give that to the allocator.

mod affinity;
mod pods;
mod runner;
mod spread;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

pub use self::affinity::Affinity;
pub(crate) use self::pods::PodToPlace;
use self::pods::{PodAffinity, PodAntiAffinity, Ports, Rule, TopologySpread};
use self::runner::DynPlugin;
pub(crate) use self::runner::PluginRunner;
pub use self::spread::Spread;
use crate::graph::{Graph, VertexId};
use crate::job::{JobId, Spec, Uid};
use crate::pods::PodInfo;

/// A node, with its rack. A node outside any rack is its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    pub node: VertexId,
    pub rack: VertexId,
}

/// A job, or one pod of a job, and where it is. The one being placed is nowhere yet.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Allocation {
    /// The job's id, or its array's.
    pub family: JobId,
    /// `None` for a pod. Labels count only among one user's jobs.
    pub user: Option<Uid>,
    pub spec: Arc<Spec>,
    pub sites: Vec<Site>,
    pub(crate) pod: Option<Arc<PodInfo>>,
    pub(crate) pod_to_place: Option<Arc<PodToPlace>>,
}

pub trait Plugin: Send + Sync + 'static {
    /// What it works out once for one job.
    type State: Clone;

    /// Whether it has a say about a job. Jobs that concern no plugin are placed faster.
    fn concerns(&self, job: &Spec) -> bool;

    /// Names the rule in the reason of a job that it keeps waiting.
    fn rule(&self, job: &Spec) -> String;

    fn precompute<'a>(
        &self,
        graph: &Graph,
        job: &Allocation,
        running: impl Iterator<Item = &'a Allocation>,
    ) -> Self::State;

    /// Whether one job's state does for another too, which saves a look at every running job.
    fn are_alike(&self, one: &Allocation, other: &Allocation) -> bool {
        one.family == other.family && one.spec == other.spec
    }

    /// Whether the job may use a node.
    fn filter(&self, _: &Self::State, _: Site) -> bool {
        true
    }

    /// Higher is better. Plugins' scores add up, and the match policy breaks ties.
    fn score(&self, _: &Self::State, _: Site) -> i64 {
        0
    }

    /// Without one, the state is computed again after every change in a what-if trial.
    fn updater(&self) -> Option<&dyn Updater<Self::State>> {
        None
    }
}

/// Each method must leave the state as [`Plugin::precompute`] would give it.
pub trait Updater<State> {
    fn add(&self, state: &mut State, allocation: &Allocation);

    fn remove(&self, state: &mut State, allocation: &Allocation);
}

/// The default is those that berth ships.
#[derive(Clone)]
pub struct Plugins(Vec<Arc<dyn DynPlugin>>);

impl Default for Plugins {
    fn default() -> Self {
        let for_jobs = Self::none().with(Affinity).with(Spread);
        for_jobs
            .with(Rule::<Ports>::default())
            .with(Rule::<PodAffinity>::default())
            .with(Rule::<PodAntiAffinity>::default())
            .with(Rule::<TopologySpread>::default())
    }
}

impl Plugins {
    pub fn none() -> Self {
        Self(Vec::new())
    }

    pub fn with(mut self, plugin: impl Plugin) -> Self {
        self.0.push(Arc::new(plugin));
        self
    }

    pub(crate) fn concern(&self, job: &Spec) -> bool {
        self.0.iter().any(|plugin| plugin.concerns(job))
    }

    /// Whether every plugin sees two jobs alike.
    pub(crate) fn are_alike(&self, one: &Allocation, other: &Allocation) -> bool {
        self.0.iter().all(|plugin| match (plugin.concerns(&one.spec), plugin.concerns(&other.spec)) {
            (true, true) => plugin.are_alike(one, other),
            (first, second) => first == second,
        })
    }
}

impl Allocation {
    pub(crate) fn new(family: JobId, spec: Arc<Spec>, sites: Vec<Site>) -> Self {
        Self { family, user: None, spec, sites, pod: None, pod_to_place: None }
    }
}

impl Site {
    pub(crate) fn of(graph: &Graph, node: VertexId) -> Self {
        Self { node, rack: graph.rack_of(node).unwrap_or(node) }
    }
}

/// How many of something there are in each place: by default, nodes of some jobs on each node and in each rack.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Presence<Place = VertexId>(BTreeMap<Place, i64>);

impl<Place> Default for Presence<Place> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<Place: Ord> Presence<Place> {
    fn count(&mut self, places: impl IntoIterator<Item = Place>, step: i64) {
        for place in places {
            match self.0.entry(place) {
                Entry::Occupied(count) if *count.get() == -step => _ = count.remove(),
                entry => *entry.or_default() += step,
            }
        }
    }
}

impl Presence {
    fn count_sites(&mut self, sites: &[Site], step: i64) {
        self.count(sites.iter().flat_map(|site| [site.node, site.rack]), step);
    }

    fn at(&self, place: VertexId) -> i64 {
        self.0.get(&place).copied().unwrap_or(0)
    }
}
