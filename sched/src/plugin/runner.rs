//! Every plugin's view of one job, kept right while allocations come and go in a trial.

use super::{Allocation, Plugin, Plugins, Site};
use crate::graph::{Graph, ResourceUnits, VertexId};
use crate::job::Spec;
use crate::matcher::NodeScorer;

type Running<'a, 'b> = &'a mut dyn Iterator<Item = &'b Allocation>;

/// A plugin without its type.
pub(super) trait DynPlugin: Send + Sync {
    fn concerns(&self, job: &Spec) -> bool;
    fn are_alike(&self, one: &Allocation, other: &Allocation) -> bool;

    fn study(&self, graph: &Graph, job: &Allocation, running: Running<'_, '_>) -> Box<dyn PluginState + '_>;
}

/// A plugin with its state.
pub(super) trait PluginState {
    fn rule(&self, job: &Spec) -> String;

    fn filter(&self, site: Site) -> bool;

    fn score(&self, site: Site) -> i64;

    /// False if it has no updater.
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

    fn study(&self, graph: &Graph, job: &Allocation, running: Running<'_, '_>) -> Box<dyn PluginState + '_> {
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

pub(crate) struct PluginRunner<'a> {
    graph: &'a Graph,
    job: Allocation,
    running: &'a [Allocation],
    /// Which of those a trial has removed, and what the job itself has been given so far.
    absent: Vec<bool>,
    picks: Vec<Allocation>,
    panel: Vec<PluginSlot<'a>>,
}

/// The opinion is `None` until it is needed, and again once it is out of date.
type PluginSlot<'a> = (&'a dyn DynPlugin, Option<Box<dyn PluginState + 'a>>);

impl Clone for PluginRunner<'_> {
    fn clone(&self) -> Self {
        let copies = self.panel.iter().map(|(plugin, state)| (*plugin, state.as_ref().map(|own| own.copy())));
        let job = self.job.clone();
        let absent = self.absent.clone();
        let picks = self.picks.clone();
        Self { job, absent, picks, panel: copies.collect(), ..*self }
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
        let panel = concerned.map(|plugin| (&**plugin, None)).collect();
        let mut runner =
            Self { graph, job, running, absent: vec![false; running.len()], picks: Vec::new(), panel };
        runner.opinions().for_each(drop);
        runner
    }

    fn opinions(&mut self) -> impl Iterator<Item = &(dyn PluginState + 'a)> {
        self.panel.iter_mut().map(|(plugin, state)| {
            let present = self.running.iter().zip(&self.absent).filter(|(_, absent)| !**absent);
            let mut all = present.map(|(allocation, _)| allocation).chain(&self.picks);
            &**state.get_or_insert_with(|| plugin.study(self.graph, &self.job, &mut all))
        })
    }

    fn adjust(&mut self, allocation: &Allocation, present: bool) {
        self.panel
            .iter_mut()
            .for_each(|(_, state)| _ = state.take_if(|own| !own.adjust(allocation, present)));
    }

    /// Goes on with another job, if every plugin sees that alike. Tells whether it did.
    pub(crate) fn switch_to(&mut self, plugins: &Plugins, job: &Allocation) -> bool {
        let is_alike = plugins.are_alike(&self.job, job);
        if is_alike {
            self.job = job.clone();
        }
        is_alike
    }

    /// Takes one of the running jobs away, or puts it back.
    pub(crate) fn set_present(&mut self, position: usize, present: bool) {
        self.absent[position] = !present;
        self.adjust(&self.running[position], present);
    }

    /// Adds something that the job has been given.
    pub(crate) fn push(&mut self, pick: Allocation) {
        self.adjust(&pick, true);
        self.picks.push(pick);
    }

    /// How many of those there are.
    pub(crate) fn picks(&self) -> usize {
        self.picks.len()
    }

    /// Whether any plugin has a say about the job.
    pub(crate) fn has_plugins(&self) -> bool {
        !self.panel.is_empty()
    }

    /// Takes the last of those back.
    pub(crate) fn pop(&mut self) {
        if let Some(pick) = self.picks.pop() {
            self.adjust(&pick, false);
        }
    }

    pub(crate) fn allows(&mut self, node: VertexId) -> bool {
        let site = Site::of(self.graph, node);
        self.opinions().all(|state| state.filter(site))
    }

    /// Tidy holds on the nodes that the job may not use.
    pub(crate) fn barred(&mut self) -> Vec<ResourceUnits> {
        let graph = self.graph;
        if !self.has_plugins() {
            return Vec::new();
        }
        let mut resources =
            graph.nodes().filter(|&node| !self.allows(node)).map(|node| graph.all_of(node)).collect();
        graph.normalize(&mut resources);
        resources
    }

    /// Why the job may not use these nodes.
    pub(crate) fn objection(&mut self, barred: &[ResourceUnits]) -> String {
        let graph = self.graph;
        let spec = self.job.spec.clone();
        let objects = |state: &&dyn PluginState| {
            barred.iter().any(|units| !state.filter(Site::of(graph, units.vertex)))
        };
        let rules: Vec<_> = self
            .opinions()
            .map(|own| own as &dyn PluginState)
            .filter(objects)
            .map(|own| own.rule(&spec))
            .collect();
        rules.join(" and ")
    }
}

impl NodeScorer for PluginRunner<'_> {
    fn score(&mut self, node: VertexId) -> i64 {
        let site = Site::of(self.graph, node);
        self.opinions().fold(0, |sum, state| sum.saturating_add(state.score(site)))
    }

    fn take(&mut self, nodes: &[VertexId]) {
        let sites = nodes.iter().map(|&node| Site::of(self.graph, node)).collect();
        self.push(Allocation { sites, ..self.job.clone() });
    }
}
