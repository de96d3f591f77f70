//! The plugins' views of the jobs in one pass.

use std::sync::Arc;

use super::pass_state::{Scene, Wanted, allocation};
use crate::graph::{Graph, Hold};
use crate::matcher::Placement;
use crate::plugin::{Allocation, Judge, Plugins};

/// What a [`Judges`] borrows. It is apart from the scene, which a pass changes.
pub(super) struct Basis {
    plugins: Plugins,
    graph: Arc<Graph>,
    running: Arc<[Allocation]>,
}

/// Keeps the last job's view for the next that is like it, since making one costs a look at every running job.
pub(super) struct Judges<'a> {
    basis: &'a Basis,
    /// With how many of the pass's grants it has taken in.
    last: Option<(Judge<'a>, usize)>,
}

impl Basis {
    pub(super) fn of(scene: &Scene) -> Self {
        Self {
            plugins: scene.plugins.clone(),
            graph: scene.graph().clone(),
            running: scene.allocations.clone(),
        }
    }
}

impl<'a> Judges<'a> {
    pub(super) fn new(basis: &'a Basis) -> Self {
        Self { basis, last: None }
    }

    pub(super) fn of(&mut self, scene: &Scene, job: &Wanted) -> &mut Judge<'a> {
        let Basis { plugins, graph, running } = self.basis;
        let own = allocation(graph, &job.ticket, &[]);
        self.last.take_if(|(judge, _)| !judge.switch_to(plugins, &own));
        let (judge, seen) = self.last.get_or_insert_with(|| (Judge::new(plugins, graph, own, running), 0));
        for granted in &scene.granted[*seen..] {
            judge.push(granted.clone());
        }
        *seen = scene.granted.len();
        judge
    }

    /// Places a job to start now, where the plugins' scores are highest.
    pub(super) fn place(&mut self, scene: &Scene, job: &Wanted, avoid: &[Hold]) -> Option<Placement> {
        let when = job.starting(scene.now);
        let any = scene.place(job, when, avoid)?;
        if !scene.plugins.concern(&job.ticket.spec) {
            return Some(any);
        }
        let fence = scene.windows.fence(job, when, avoid);
        let judge = self.of(scene, job);
        let picks = judge.picks();
        let best = scene.machine.place_to_taste(&job.shape, scene.settings.matching, when, &fence, judge);
        while judge.picks() > picks {
            judge.pop();
        }
        best.or(Some(any))
    }
}
