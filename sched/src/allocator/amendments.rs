//! Finds nodes for running jobs that lack them.
//!
//! The replacement of a lost node goes before every pending job. Growth and new spares go after them all, and
//! keep off whatever has been promised to a pending job.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Pass;
use super::head::HeadReservation;
use super::pass_state::{PassJob, PassState, allocation};
use crate::graph::{Amounts, ResourceUnits, VertexId};
use crate::job::{QueuedJob, Spec};
use crate::ledger::{Amendment, IfNoneIsFree, Ledger, NodeSearch, Purpose, Shortage};
use crate::matcher::{Shape, Shapes};
use crate::plugin::PluginRunner;
use crate::policy::QueuePolicy;
use crate::time::{Interval, StartTime, Timestamp};

/// The running jobs that lack nodes, and what a pass needs in order to choose among nodes for them.
#[derive(Default)]
pub(super) struct Shortages {
    /// Each job, with the compiled request of each of its searches.
    jobs: Vec<(Shortage, Vec<Arc<Shape>>)>,
    /// Every node, starting with the one that has been healthy longest.
    nodes: Vec<VertexId>,
}

fn is_for_replacements(shortage: &Shortage) -> bool {
    shortage.searches.iter().any(|search| matches!(search.purpose, Purpose::Replace(_)))
}

impl Shortages {
    pub(super) fn of(ledger: &Ledger, state: &PassState, shapes: &mut Shapes) -> Self {
        let mut jobs = Vec::new();
        for shortage in ledger.shortages() {
            let compiled = shortage.searches.iter().map(|search| shapes.get(&search.request));
            let Ok(compiled) = compiled.collect::<Result<Vec<_>, _>>() else { continue };
            // On a full machine, a job may lack a spare for days. This quick test spares each pass the full search.
            let when = StartTime::Now { until: shortage.end };
            let may_fit = |shape| state.resource_state.place_least(shape, when).is_some();
            if is_for_replacements(&shortage) || compiled.iter().all(may_fit) {
                jobs.push((shortage, compiled));
            }
        }
        if jobs.is_empty() {
            return Self::default();
        }
        let mut nodes = Vec::from_iter(ledger.nodes().iter().map(|(&id, node)| (node.healthy_since, id)));
        nodes.sort_unstable();
        Self { jobs, nodes: nodes.into_iter().map(|(_, id)| id).collect() }
    }

    pub(super) fn specs(&self) -> impl Iterator<Item = &Spec> {
        self.jobs.iter().map(|(shortage, _)| &*shortage.queued.spec)
    }
}

impl Pass {
    /// Replaces lost nodes. For a node that cannot be replaced now, it reserves the one that will be free first.
    pub(super) fn replace_lost_nodes(&mut self) {
        let jobs =
            Vec::from_iter(self.shortages.jobs.extract_if(.., |(shortage, _)| is_for_replacements(shortage)));
        for (mut shortage, shapes) in jobs {
            self.has_booked_locally = true;
            let mut has_failed = false;
            for (search, shape) in std::mem::take(&mut shortage.searches).into_iter().zip(shapes) {
                let job = self.job_for(&shortage, &search, shape);
                if self.add_nodes(&mut shortage, &search, &job, &[]) {
                    continue;
                }
                has_failed = true;
                if shortage.if_none_is_free == IfNoneIsFree::Reserve {
                    self.reserve_nodes(&mut shortage, &job);
                }
            }
            if has_failed && shortage.if_none_is_free == IfNoneIsFree::Shrink {
                let attempt = shortage.queued.attempt;
                self.decisions.amendments.push(Amendment {
                    attempt,
                    purpose: Purpose::Shrink,
                    resources: Vec::new(),
                });
            }
        }
    }

    /// Finds the nodes that jobs are to grow by, and their missing spares, among what the pending jobs have left.
    pub(super) fn add_further_nodes(&mut self) {
        if self.state.settings.policy == QueuePolicy::Fcfs && self.backfill.has_head() {
            return;
        }
        for (mut shortage, shapes) in std::mem::take(&mut self.shortages.jobs) {
            self.state.catch_up();
            for (search, shape) in std::mem::take(&mut shortage.searches).into_iter().zip(shapes) {
                let job = self.job_for(&shortage, &search, shape);
                let promised = self.backfill.reserved_for_head(&self.state, &job, shortage.end).to_vec();
                self.add_nodes(&mut shortage, &search, &job, &promised);
            }
        }
    }

    /// A search as if it were a pending job, for the rest of the running job's time limit.
    fn job_for(&self, shortage: &Shortage, search: &NodeSearch, shape: Arc<Shape>) -> PassJob {
        let state = &self.state;
        let graph = state.graph();
        let limit = Some(shortage.end.since(state.now)).filter(|_| shortage.end < Timestamp::SOME_DAY);
        let spec = Arc::new(Spec { limit, ..Spec::clone(&shortage.queued.spec) });
        let queued = QueuedJob { spec, ..shortage.queued.clone() };

        let is_outside = |node: &VertexId| {
            !search.areas.is_empty() && !graph.ancestors(*node).any(|above| search.areas.contains(&above))
        };
        let unsuitable = graph.nodes().filter(is_outside).chain(shortage.excluded.iter().copied());
        let mut rejected = Vec::from_iter(unsuitable.map(|node| graph.all_of(node)));
        if state.plugins.concern(&queued.spec) {
            let all = state.allocated_jobs.iter().zip(state.allocations.iter());
            let others =
                all.filter(|(other, _)| other.queued.attempt != queued.attempt).map(|(_, other)| other);
            let others = Vec::from_iter(others.chain(&state.granted).cloned());
            let candidate = allocation(graph, &queued, &[]);
            rejected.extend(PluginRunner::new(&state.plugins, graph, candidate, &others).forbidden_nodes());
        }
        graph.normalize(&mut rejected);
        PassJob { rejected_nodes: rejected.into(), ..PassJob::new(queued, shape, &state.plugins) }
    }

    /// Decides on an amendment if the search finds nodes off `avoid` within the job's limits, and returns whether
    /// it did. Nodes in the search's racks go first, and then those that have been healthy longest.
    fn add_nodes(
        &mut self,
        shortage: &mut Shortage,
        search: &NodeSearch,
        job: &PassJob,
        avoid: &[ResourceUnits],
    ) -> bool {
        let state = &mut self.state;
        let graph = state.graph().clone();
        let when = StartTime::Now { until: shortage.end };
        let excluded = state.advance_reservations.excluded(job, when, avoid);
        let is_near = |node: &VertexId| graph.rack_of(*node).is_some_and(|rack| search.racks.contains(&rack));
        let nodes = self.shortages.nodes.iter().copied();
        let nodes = nodes.clone().filter(is_near).chain(nodes.filter(|node| !is_near(node)));
        let policy = state.settings.matching;
        let Some(placement) = state.resource_state.place_totals(&job.shape, policy, when, &excluded, nodes)
        else {
            return false;
        };

        let QueuedJob { attempt, user, spec, .. } = &shortage.queued;
        let owner = (&**spec, *user);
        let more = Amounts::of(&graph, &placement.resources);
        let totals = &mut state.running_totals;
        if totals
            .obstacle_to_growth(&graph, &state.queues, owner, [&shortage.size, &more], shortage.unpaid)
            .is_some()
        {
            return false;
        }
        totals.remove(owner, &shortage.size);
        shortage.size.add(&more);
        totals.add(owner, &shortage.size);
        state.resource_state.book(&placement.resources, Interval::allocated_until(shortage.end));
        state.granted.push(allocation(&graph, &shortage.queued, &placement.resources));

        let mut resources = placement.resources;
        resources.retain(|units| graph.node_of(units.vertex).is_some());
        shortage.excluded.extend(graph.nodes_of(resources.iter().copied()));
        self.decisions.amendments.push(Amendment {
            attempt: *attempt,
            purpose: search.purpose.clone(),
            resources,
        });
        true
    }

    /// Keeps this pass's jobs from delaying the nodes that a search could have soonest.
    fn reserve_nodes(&mut self, shortage: &mut Shortage, job: &PassJob) {
        let HeadReservation { start, resources } = self.backfill.cache.reserve(&self.state, job);
        let nodes = BTreeSet::from_iter(self.state.graph().nodes_of(resources.iter().copied()));
        shortage.excluded.extend(nodes);
        // If nobody knows when the nodes come free, any other job could delay them.
        let start = if start < Timestamp::SOME_DAY { start } else { self.state.now };
        if start < shortage.end {
            self.state.reserves_replacements = true;
            self.state.resource_state.book(&resources, Interval { start: Some(start), end: shortage.end });
        }
    }
}
