//! Placement rules that depend on other jobs. As in kube-scheduler, a plugin precomputes some state for a
//! job, and then uses it to filter and to score nodes.
//!
//! To add a rule, implement [`Plugin`], add it to a [`Plugins`], and give that to the allocator.
//!
//! | File | Contents |
//! | --- | --- |
//! | `mod.rs` | The traits and types that a plugin uses |
//! | `affinity.rs` | `--near` and `--avoid` |
//! | `spread.rs` | `--spread` |
//! | `pods.rs` | Kubernetes's pod affinity, anti-affinity, topology spread and host ports |
//! | `runner.rs` | Runs all the plugins for one job, on behalf of the allocator |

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

/// A node and its rack. For a node outside any rack, `rack` is the node itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    pub node: VertexId,
    pub rack: VertexId,
}

/// A job, or one pod of a job, and the nodes that it runs on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Allocation {
    /// The job's id, or the id of its array if it is an element of one.
    pub family: JobId,
    /// The job's owner; `None` for a pod. Labels count only among the jobs of one user.
    pub user: Option<Uid>,
    pub spec: Arc<Spec>,
    /// The job's nodes. The list is empty for the job that is being placed.
    pub sites: Vec<Site>,
    /// The pod, if this allocation is one.
    pub(crate) pod: Option<Arc<PodInfo>>,
    /// Set only on the pod that is being placed.
    pub(crate) pod_to_place: Option<Arc<PodToPlace>>,
}

/// A rule that filters or scores the nodes for a job, according to where other jobs run.
pub trait Plugin: Send + Sync + 'static {
    /// What the plugin computes once for a job, and then uses to filter and score every node.
    type State: Clone;

    /// Whether the plugin applies to a job. A job that no plugin applies to is placed faster.
    fn concerns(&self, job: &Spec) -> bool;

    /// Names the rule for the pending reason of a job that the plugin keeps waiting, such as `--near db`.
    fn rule(&self, job: &Spec) -> String;

    /// Computes the state for `job` from the jobs that are running.
    fn precompute<'a>(
        &self,
        graph: &Graph,
        job: &Allocation,
        running: impl Iterator<Item = &'a Allocation>,
    ) -> Self::State;

    /// Whether the state that was computed for one job is also right for another. Reusing a state saves going
    /// through every running job again.
    fn are_alike(&self, one: &Allocation, other: &Allocation) -> bool {
        one.family == other.family && one.spec == other.spec
    }

    /// Whether the job may use a node.
    fn filter(&self, _: &Self::State, _: Site) -> bool {
        true
    }

    /// The score of a node. Higher is better. The scores of all plugins are added up, and the match policy
    /// breaks ties.
    fn score(&self, _: &Self::State, _: Site) -> i64 {
        0
    }

    /// A way to update the state as jobs are added and removed, as they are when the allocator tries out
    /// preemptions. Without an updater, the state is computed again after every such change.
    fn updater(&self) -> Option<&dyn Updater<Self::State>> {
        None
    }
}

/// Updates a plugin's state when the running jobs change. Each method must leave the state that
/// [`Plugin::precompute`] would compute for the new set of jobs.
pub trait Updater<State> {
    fn add(&self, state: &mut State, allocation: &Allocation);

    fn remove(&self, state: &mut State, allocation: &Allocation);
}

/// The set of plugins that the allocator runs. The default has the plugins that berth ships with.
#[derive(Clone)]
pub struct Plugins(Arc<Vec<Arc<dyn DynPlugin>>>);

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
        Self(Arc::default())
    }

    pub fn with(mut self, plugin: impl Plugin) -> Self {
        Arc::make_mut(&mut self.0).push(Arc::new(plugin));
        self
    }

    /// Whether any plugin applies to a job.
    pub(crate) fn concern(&self, job: &Spec) -> bool {
        self.0.iter().any(|plugin| plugin.concerns(job))
    }

    /// Whether the same plugins apply to two jobs, and each could use one job's state for the other.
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

/// A count for each of some places, without the places whose count is zero. By default a place is a node or a
/// rack, and its count is how many nodes of certain jobs lie in it.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Presence<Place = VertexId>(BTreeMap<Place, i64>);

impl<Place> Default for Presence<Place> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<Place: Ord> Presence<Place> {
    /// Adds `delta` to the count of each place.
    fn count(&mut self, places: impl IntoIterator<Item = Place>, delta: i64) {
        for place in places {
            match self.0.entry(place) {
                Entry::Occupied(count) if *count.get() == -delta => _ = count.remove(),
                entry => *entry.or_default() += delta,
            }
        }
    }
}

impl Presence {
    /// Adds `delta` to the counts of each site's node and rack.
    fn count_sites(&mut self, sites: &[Site], delta: i64) {
        self.count(sites.iter().flat_map(|site| [site.node, site.rack]), delta);
    }

    fn at(&self, place: VertexId) -> i64 {
        self.0.get(&place).copied().unwrap_or(0)
    }
}
