//! Runs every plugin for one job, and keeps their states right while the allocator tries out placements and
//! preemptions.

use super::{Allocation, Plugin, Plugins, Site};
use crate::graph::{Graph, ResourceUnits, VertexId};
use crate::job::Spec;
use crate::matcher::NodeScorer;

type Running<'a, 'b> = &'a mut dyn Iterator<Item = &'b Allocation>;

/// A [`Plugin`] with its state type erased, so that different plugins fit in one list.
pub(super) trait DynPlugin: Send + Sync {
    fn concerns(&self, job: &Spec) -> bool;
    fn are_alike(&self, one: &Allocation, other: &Allocation) -> bool;

    /// Calls [`Plugin::precompute`], and boxes the result together with the plugin.
    fn compute_state(
        &self,
        graph: &Graph,
        job: &Allocation,
        running: Running<'_, '_>,
    ) -> Box<dyn PluginState + '_>;
}

/// A plugin together with the state that it computed for one job.
pub(super) trait PluginState {
    fn rule(&self, job: &Spec) -> String;

    fn filter(&self, site: Site) -> bool;

    fn score(&self, site: Site) -> i64;

    /// Adds an allocation to the state if `present`, or else removes it. Returns false, and changes nothing,
    /// if the plugin has no updater.
    fn adjust(&mut self, allocation: &Allocation, present: bool) -> bool;

    fn copy<'a>(&self) -> Box<dyn PluginState + 'a>
    where
        Self: 'a;
}

impl<P: Plugin> DynPlugin for P {
    fn concerns(&self, job: &Spec) -> bool {
        Plugin::concerns(self, job)
    }

    fn are_alike(&self, one: &Allocation, other: &Allocation) -> bool {
        Plugin::are_alike(self, one, other)
    }

    fn compute_state(
        &self,
        graph: &Graph,
        job: &Allocation,
        running: Running<'_, '_>,
    ) -> Box<dyn PluginState + '_> {
        Box::new((self, self.precompute(graph, job, running)))
    }
}

impl<P: Plugin> PluginState for (&P, P::State) {
    fn rule(&self, job: &Spec) -> String {
        self.0.rule(job)
    }

    fn filter(&self, site: Site) -> bool {
        self.0.filter(&self.1, site)
    }

    fn score(&self, site: Site) -> i64 {
        self.0.score(&self.1, site)
    }

    fn adjust(&mut self, allocation: &Allocation, present: bool) -> bool {
        match self.0.updater() {
            Some(updater) if present => updater.add(&mut self.1, allocation),
            Some(updater) => updater.remove(&mut self.1, allocation),
            None => return false,
        }
        true
    }

    fn copy<'a>(&self) -> Box<dyn PluginState + 'a>
    where
        Self: 'a,
    {
        Box::new((self.0, self.1.clone()))
    }
}

/// The plugins that apply to one job, each with its state for that job.
pub(crate) struct PluginRunner<'a> {
    graph: &'a Graph,
    job: Allocation,
    running: &'a [Allocation],
    /// For each of the running jobs, whether a preemption trial has removed it.
    absent: Vec<bool>,
    /// What the job itself has been given so far. Plugins count these like running jobs.
    picks: Vec<Allocation>,
    slots: Vec<PluginSlot<'a>>,
}

/// A plugin and its state. The state is `None` when it is out of date, and is computed again when it is next
/// needed.
type PluginSlot<'a> = (&'a dyn DynPlugin, Option<Box<dyn PluginState + 'a>>);

impl Clone for PluginRunner<'_> {
    fn clone(&self) -> Self {
        let slots = self
            .slots
            .iter()
            .map(|(plugin, state)| (*plugin, state.as_ref().map(|state| state.copy())))
            .collect();
        let job = self.job.clone();
        let absent = self.absent.clone();
        let picks = self.picks.clone();
        Self { job, absent, picks, slots, ..*self }
    }
}

impl<'a> PluginRunner<'a> {
    pub(crate) fn new(
        plugins: &'a Plugins,
        graph: &'a Graph,
        job: Allocation,
        running: &'a [Allocation],
    ) -> Self {
        let concerned = plugins.0.iter().filter(|plugin| plugin.concerns(&job.spec));
        let slots = concerned.map(|plugin| (&**plugin, None)).collect();
        let mut runner =
            Self { graph, job, running, absent: vec![false; running.len()], picks: Vec::new(), slots };
        // Compute every state before anything changes, so that clones of the runner need not.
        for _ in runner.states() {}
        runner
    }

    /// Each plugin's state, which is computed first if it is out of date.
    fn states(&mut self) -> impl Iterator<Item = &(dyn PluginState + 'a)> {
        self.slots.iter_mut().map(|(plugin, state)| {
            let present = self.running.iter().zip(&self.absent).filter(|(_, absent)| !**absent);
            let mut all = present.map(|(allocation, _)| allocation).chain(&self.picks);
            &**state.get_or_insert_with(|| plugin.compute_state(self.graph, &self.job, &mut all))
        })
    }

    /// Tells every state that an allocation was added or removed. A state that cannot be updated is dropped.
    fn adjust(&mut self, allocation: &Allocation, present: bool) {
        for (_, slot) in &mut self.slots {
            if let Some(state) = slot
                && !state.adjust(allocation, present)
            {
                *slot = None;
            }
        }
    }

    /// Reuses the runner for another job, if every plugin's state is right for that job too. Returns whether
    /// it did.
    pub(crate) fn switch_to(&mut self, plugins: &Plugins, job: &Allocation) -> bool {
        let is_alike = plugins.are_alike(&self.job, job);
        if is_alike {
            self.job = job.clone();
        }
        is_alike
    }

    /// Removes the running job at a position from the plugins' view, or puts it back.
    pub(crate) fn set_present(&mut self, position: usize, present: bool) {
        self.absent[position] = !present;
        self.adjust(&self.running[position], present);
    }

    /// Records something that the job has been given, so that the plugins take it into account.
    pub(crate) fn push(&mut self, pick: Allocation) {
        self.adjust(&pick, true);
        self.picks.push(pick);
    }

    /// How many allocations have been pushed and not popped.
    pub(crate) fn picks(&self) -> usize {
        self.picks.len()
    }

    /// Whether any plugin applies to the job.
    pub(crate) fn has_plugins(&self) -> bool {
        !self.slots.is_empty()
    }

    /// Undoes the last [`Self::push`].
    pub(crate) fn pop(&mut self) {
        if let Some(pick) = self.picks.pop() {
            self.adjust(&pick, false);
        }
    }

    /// Whether every plugin lets the job use a node.
    pub(crate) fn allows(&mut self, node: VertexId) -> bool {
        let site = Site::of(self.graph, node);
        self.states().all(|state| state.filter(site))
    }

    /// The nodes that some plugin forbids to the job, as a normalized list of resources.
    pub(crate) fn forbidden_nodes(&mut self) -> Vec<ResourceUnits> {
        let graph = self.graph;
        if !self.has_plugins() {
            return Vec::new();
        }
        let mut resources =
            graph.nodes().filter(|&node| !self.allows(node)).map(|node| graph.all_of(node)).collect();
        graph.normalize(&mut resources);
        resources
    }

    /// Names the rules that forbid the job any of these nodes, for its pending reason.
    pub(crate) fn blocking_rules(&mut self, barred: &[ResourceUnits]) -> String {
        let graph = self.graph;
        let spec = self.job.spec.clone();
        let mut rules = Vec::new();
        for state in self.states() {
            if barred.iter().any(|units| !state.filter(Site::of(graph, units.vertex))) {
                rules.push(state.rule(&spec));
            }
        }
        rules.join(" and ")
    }
}

impl NodeScorer for PluginRunner<'_> {
    fn score(&mut self, node: VertexId) -> i64 {
        let site = Site::of(self.graph, node);
        self.states().fold(0, |sum, state| sum.saturating_add(state.score(site)))
    }

    fn take(&mut self, nodes: &[VertexId]) {
        let sites = nodes.iter().map(|&node| Site::of(self.graph, node)).collect();
        self.push(Allocation { sites, ..self.job.clone() });
    }
}
