//! The part of a pass that places pods. It comes last, and works on the scene's copy of the machine.

mod preempt;
mod search;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use self::search::Search;
use super::Decisions;
use super::pass_state::PassState;
use crate::graph::{Amounts, Graph, VertexId};
use crate::job::{JobId, QueuedJob, Spec, State};
use crate::ledger::{AllocatedJob, Grant, Ledger};
use crate::plugin::{Allocation, Site};
use crate::pods::{DisruptionBudget, Gang, Hosts, PodInfo};
use crate::queue::PendingReason;

/// The next pass goes on from there.
const TRIALS_PER_PASS: usize = 16;

/// What a pass knows of Kubernetes.
#[derive(Default)]
pub(super) struct PodState {
    hosts: Arc<Hosts>,
    budgets: Arc<BTreeMap<String, DisruptionBudget>>,
    /// Every pod that is bound, granted a node, or nominated for one.
    pods: Vec<Allocation>,
    /// The jobs that some job of this pass outranks, and those that are ending.
    rivals: Vec<PodVictim>,
    /// In order. Whatever comes free on these goes to foreign use.
    overcommitted: Vec<VertexId>,
}

struct PodVictim {
    holder: AllocatedJob,
    priority: i32,
    /// Its positions in [`PodState::pods`].
    pods: Range<usize>,
}

fn allocation(graph: &Graph, job: (JobId, &Arc<Spec>), traits: &Arc<PodInfo>, node: VertexId) -> Allocation {
    let mut allocation = Allocation::new(job.0, job.1.clone(), vec![Site::of(graph, node)]);
    allocation.pod = Some(traits.clone());
    allocation
}

impl PodState {
    pub(super) fn survey(ledger: &Ledger, graph: &Graph, tickets: &[QueuedJob]) -> Self {
        if tickets.is_empty() {
            return Self::default();
        }
        let hosts = ledger.hosts().clone();
        let budgets = ledger.budgets().clone();
        let nobody = Arc::default();
        let foreign =
            ledger.strangers().map(|(pod, node)| allocation(graph, (JobId(0), &nobody), &pod.info, node));
        let pods = foreign.collect();
        let overcommitted = ledger.overcommitted().collect();
        let mut pod_state = Self { hosts, budgets, pods, rivals: Vec::new(), overcommitted };
        let preemptors =
            tickets.iter().filter_map(|queued| queued.spec.gang()).filter(|gang| gang.may_preempt);
        let top = preemptors.map(|gang| gang.priority).max();
        for (job, gang) in ledger.gangs() {
            let first = pod_state.pods.len();
            for (pod, node) in gang.pods.iter().zip(ledger.seating(job)) {
                let traits = ledger.resident(&pod.uid).map_or(&pod.info, |changed| &changed.info);
                pod_state.pods.extend(node.map(|node| allocation(graph, (job.id, &job.spec), traits, node)));
            }
            if job.state == State::Completing || (job.state == State::Running && Some(gang.priority) < top) {
                let priority = gang.priority;
                let pods = first..pod_state.pods.len();
                pod_state.rivals.extend(ledger.holder(job).map(|holder| PodVictim {
                    holder,
                    priority,
                    pods,
                }));
            }
        }
        pod_state
    }

    /// Decides about jobs in turn, until one preempts or the grants have `most` holds.
    pub(super) fn decide(
        mut self,
        state: &mut PassState,
        tickets: &[QueuedJob],
        decisions: &mut Decisions,
        most: usize,
    ) {
        let mut trials = 0;
        let mut resources = 0;
        let mut last = None::<(&QueuedJob, PendingReason)>;
        for (queued, gang) in tickets.iter().filter_map(|queued| Some((queued, queued.spec.gang()?))) {
            if resources >= most || trials == TRIALS_PER_PASS || decisions.preemption.is_some() {
                return;
            }
            state.catch_up();
            let repeated =
                last.take().filter(|(other, _)| are_alike(queued, other)).map(|(_, reason)| reason);
            let verdict = match repeated.or_else(|| state.limit(queued, &queued.spec.size)) {
                Some(reason) => Err(reason),
                None => {
                    let mut search = Search::new(state, &self, queued, gang);
                    search.place().map(|found| search.grant(&found)).map_err(|why| {
                        if gang.may_preempt
                            && self.rivals.iter().any(|victim| victim.priority < gang.priority)
                        {
                            (trials, decisions.preemption) = (trials + 1, preempt::choose(search));
                        }
                        PendingReason::Pods(why)
                    })
                }
            };
            match verdict.and_then(|grant| self.grant(state, queued, gang, grant)) {
                Ok(grant) => {
                    resources += grant.resources.len();
                    decisions.grants.push(grant);
                }
                Err(reason) => {
                    decisions.pending_reasons.reasons.push((queued.attempt.job, reason.clone()));
                    last = Some((queued, reason));
                }
            }
        }
    }

    fn grant(
        &mut self,
        state: &mut PassState,
        queued: &QueuedJob,
        gang: &Gang,
        grant: Grant,
    ) -> Result<Grant, PendingReason> {
        let size = Amounts::of(state.graph(), &grant.resources);
        state.limit(queued, &size).map_or(Ok(()), Err)?;
        state.grant(queued, &grant.resources, &size);
        let job = (queued.attempt.job, &queued.spec);
        let seats = gang.pods.iter().zip(&grant.task_slots);
        self.pods.extend(seats.map(|(pod, seat)| allocation(state.graph(), job, &pod.info, seat.node)));
        Ok(grant)
    }
}

/// Whether two lone pods would fare the same, as the replicas of one template do.
fn are_alike(one: &QueuedJob, other: &QueuedJob) -> bool {
    let [ours, theirs] = [one, other].map(|QueuedJob { user, spec, .. }| {
        let Gang { priority, may_preempt, pods, .. } = spec.gang()?;
        let [pod] = &pods[..] else { return None };
        Some((user, &spec.queue, priority, may_preempt, &pod.info, &pod.constraints))
    });
    ours.is_some() && ours == theirs
}
