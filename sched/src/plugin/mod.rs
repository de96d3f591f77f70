//! Placement rules that depend on other jobs, after kube-scheduler's: precompute, filter, score.
//!
//! Implement [`Plugin`], add it to a [`Plugins`], and give that to the allocator.

mod affinity;
mod judge;
mod spread;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::affinity::Affinity;
use self::judge::Enrolled;
pub(crate) use self::judge::Judge;
pub use self::spread::Spread;
use crate::graph::{Graph, VertexId};
use crate::job::{JobId, Spec};

/// A node, with its rack. A node outside any rack is its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    pub node: VertexId,
    pub rack: VertexId,
}

/// A job and where it is. The one being placed is nowhere yet.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Allocation {
    /// The job's id, or its array's.
    pub family: JobId,
    pub spec: Arc<Spec>,
    pub sites: Vec<Site>,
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
pub struct Plugins(Vec<Arc<dyn Enrolled>>);

impl Default for Plugins {
    fn default() -> Self {
        Self::none().with(Affinity).with(Spread)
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
}

impl Site {
    pub(crate) fn of(graph: &Graph, node: VertexId) -> Self {
        Self { node, rack: graph.rack_of(node).unwrap_or(node) }
    }
}

/// How many nodes of some jobs lie on each node and in each rack.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Presence(BTreeMap<VertexId, i64>);

impl Presence {
    fn count(&mut self, places: impl IntoIterator<Item = VertexId>, step: i64) {
        for place in places {
            let count = self.0.entry(place).or_default();
            *count += step;
            if *count == 0 {
                self.0.remove(&place);
            }
        }
    }

    fn count_sites(&mut self, sites: &[Site], step: i64) {
        self.count(sites.iter().flat_map(|site| [site.node, site.rack]), step);
    }

    fn at(&self, place: VertexId) -> i64 {
        self.0.get(&place).copied().unwrap_or(0)
    }
}
