//! Runs the filter and score plugins for the jobs of one pass.

use std::sync::Arc;

use super::pass_state::{PassJob, PassState, allocation};
use crate::graph::{Graph, ResourceUnits};
use crate::matcher::Placement;
use crate::plugin::{Allocation, PluginRunner, Plugins};

/// The data that [`PassPlugins`] borrows. It is separate from [`PassState`], so that the pass can change that
/// meanwhile.
pub(super) struct PluginInputs {
    plugins: Plugins,
    graph: Arc<Graph>,
    running: Arc<[Allocation]>,
}

/// Keeps the last job's [`PluginRunner`] for the next job that can use the same plugin state. Making a new
/// runner takes a look at every running job.
pub(super) struct PassPlugins<'a> {
    inputs: &'a PluginInputs,
    /// The last job's runner, and how many of this pass's grants that runner has seen.
    last: Option<(PluginRunner<'a>, usize)>,
}

impl PluginInputs {
    pub(super) fn of(state: &PassState) -> Self {
        Self {
            plugins: state.plugins.clone(),
            graph: state.graph().clone(),
            running: state.allocations.clone(),
        }
    }
}

impl<'a> PassPlugins<'a> {
    pub(super) fn new(inputs: &'a PluginInputs) -> Self {
        Self { inputs, last: None }
    }

    /// Returns a runner for `job` that has seen all of this pass's grants.
    pub(super) fn of(&mut self, state: &PassState, job: &PassJob) -> &mut PluginRunner<'a> {
        let PluginInputs { plugins, graph, running } = self.inputs;
        let candidate = allocation(graph, &job.queued, &[]);
        self.last.take_if(|(runner, _)| !runner.switch_to(plugins, &candidate));
        let (runner, seen) =
            self.last.get_or_insert_with(|| (PluginRunner::new(plugins, graph, candidate, running), 0));
        for granted in &state.granted[*seen..] {
            runner.push(granted.clone());
        }
        *seen = state.granted.len();
        runner
    }

    /// Places a job to start now, keeping off `avoid`, on the nodes that the plugins score highest.
    pub(super) fn place(
        &mut self,
        state: &PassState,
        job: &PassJob,
        avoid: &[ResourceUnits],
    ) -> Option<Placement> {
        let when = job.starting(state.now);
        let any = state.place(job, when, avoid)?;
        if !job.concerns_plugins {
            return Some(any);
        }
        let excluded = state.advance_reservations.excluded(job, when, avoid);
        let runner = self.of(state, job);
        let picks = runner.picks();
        let best =
            state.resource_state.place_scored(&job.shape, state.settings.matching, when, &excluded, runner);
        // The search has told the plugins about the nodes that it picked. Undo that, since the runner is
        // reused.
        while runner.picks() > picks {
            runner.pop();
        }
        best.or(Some(any))
    }
}
