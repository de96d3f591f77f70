//! The plugins' views of the jobs in one pass.

use std::sync::Arc;

use super::pass_state::{PassJob, PassState, allocation};
use crate::graph::{Graph, ResourceUnits};
use crate::matcher::Placement;
use crate::plugin::{Allocation, PluginRunner, Plugins};

/// What a [`PassPlugins`] borrows. It is apart from the scene, which a pass changes.
pub(super) struct Basis {
    plugins: Plugins,
    graph: Arc<Graph>,
    running: Arc<[Allocation]>,
}

/// Keeps the last job's view for the next that is like it, since making one costs a look at every running job.
pub(super) struct PassPlugins<'a> {
    basis: &'a Basis,
    /// With how many of the pass's grants it has taken in.
    last: Option<(PluginRunner<'a>, usize)>,
}

impl Basis {
    pub(super) fn of(state: &PassState) -> Self {
        Self {
            plugins: state.plugins.clone(),
            graph: state.graph().clone(),
            running: state.allocations.clone(),
        }
    }
}

impl<'a> PassPlugins<'a> {
    pub(super) fn new(basis: &'a Basis) -> Self {
        Self { basis, last: None }
    }

    pub(super) fn of(&mut self, state: &PassState, job: &PassJob) -> &mut PluginRunner<'a> {
        let Basis { plugins, graph, running } = self.basis;
        let own = allocation(graph, &job.queued, &[]);
        self.last.take_if(|(runner, _)| !runner.switch_to(plugins, &own));
        let (runner, seen) =
            self.last.get_or_insert_with(|| (PluginRunner::new(plugins, graph, own, running), 0));
        for granted in &state.granted[*seen..] {
            runner.push(granted.clone());
        }
        *seen = state.granted.len();
        runner
    }

    /// Places a job to start now, where the plugins' scores are highest.
    pub(super) fn place(
        &mut self,
        state: &PassState,
        job: &PassJob,
        avoid: &[ResourceUnits],
    ) -> Option<Placement> {
        let when = job.starting(state.now);
        let any = state.place(job, when, avoid)?;
        if !state.plugins.concern(&job.queued.spec) {
            return Some(any);
        }
        let fence = state.windows.fence(job, when, avoid);
        let runner = self.of(state, job);
        let picks = runner.picks();
        let best = state.machine.place_scored(&job.shape, state.settings.matching, when, &fence, runner);
        while runner.picks() > picks {
            runner.pop();
        }
        best.or(Some(any))
    }
}
