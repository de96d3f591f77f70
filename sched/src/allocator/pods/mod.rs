//! The part of a pass that places Kubernetes pods. It comes after the batch jobs, and works on the pass's own
//! copy of the cluster.
//!
//! A job of pods is a gang: all of its pods get a node, or none does. `search` finds the nodes, and `preempt`
//! chooses victims if there is no room.

mod preempt;
mod search;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use self::search::Search;
use super::Decisions;
use super::pass_state::PassState;
use super::preempt::MAX_TRIALS_PER_PASS;
use crate::graph::{Amounts, Graph, VertexId};
use crate::job::{JobId, QueuedJob, Spec, State};
use crate::ledger::{AllocatedJob, Grant, Ledger};
use crate::plugin::{Allocation, Site};
use crate::pods::{DisruptionBudget, Gang, Hosts, PodInfo};
use crate::queue::PendingReason;

/// What a pass knows about Kubernetes' nodes, pods and disruption budgets.
#[derive(Default)]
pub(super) struct PodState {
    hosts: Arc<Hosts>,
    budgets: Arc<BTreeMap<String, DisruptionBudget>>,
    /// Every pod that is bound, granted a node, or nominated for one.
    pods: Vec<Allocation>,
    /// The running jobs of pods that have a lower priority than some preemptor in this pass, and the jobs of
    /// pods that are already ending.
    possible_victims: Vec<PodVictim>,
    /// The nodes that foreign use overcommits, sorted. Whatever comes free on them goes to the foreign use.
    overcommitted: Vec<VertexId>,
}

/// A job of pods that preemption may evict, or whose end it may wait for.
struct PodVictim {
    allocated: AllocatedJob,
    priority: i32,
    /// The positions of the job's pods in [`PodState::pods`].
    pods: Range<usize>,
}

/// Describes one pod of `job` on `node` in the form that plugins take.
fn allocation(graph: &Graph, job: (JobId, &Arc<Spec>), info: &Arc<PodInfo>, node: VertexId) -> Allocation {
    let mut allocation = Allocation::new(job.0, job.1.clone(), vec![Site::of(graph, node)]);
    allocation.pod = Some(info.clone());
    allocation
}

impl PodState {
    /// Copies from the ledger what is needed to place `queued_jobs`. It copies nothing if there are none.
    pub(super) fn of(ledger: &Ledger, graph: &Graph, queued_jobs: &[QueuedJob]) -> Self {
        if queued_jobs.is_empty() {
            return Self::default();
        }
        let hosts = ledger.hosts().clone();
        let budgets = ledger.budgets().clone();
        let no_spec = Arc::default();
        let foreign = ledger
            .ungranted_pods()
            .map(|(pod, node)| allocation(graph, (JobId(0), &no_spec), &pod.info, node));
        let pods = foreign.collect();
        let overcommitted = ledger.overcommitted().collect();
        let mut pod_state = Self { hosts, budgets, pods, possible_victims: Vec::new(), overcommitted };
        let preemptors =
            queued_jobs.iter().filter_map(|queued| queued.spec.gang()).filter(|gang| gang.may_preempt);
        let top = preemptors.map(|gang| gang.priority).max();
        for (job, gang) in ledger.gangs() {
            let first = pod_state.pods.len();
            for (pod, node) in gang.pods.iter().zip(ledger.pod_nodes(job)) {
                let info = ledger.foreign_pod(&pod.uid).map_or(&pod.info, |changed| &changed.info);
                if let Some(node) = node {
                    pod_state.pods.push(allocation(graph, (job.id, &job.spec), info, node));
                }
            }
            if job.state == State::Completing || (job.state == State::Running && Some(gang.priority) < top) {
                let priority = gang.priority;
                let pods = first..pod_state.pods.len();
                if let Some(allocated) = ledger.allocated_job(job) {
                    pod_state.possible_victims.push(PodVictim { allocated, priority, pods });
                }
            }
        }
        pod_state
    }

    /// Decides about each job in order. It stops at the first preemption, after [`MAX_TRIALS_PER_PASS`]
    /// trials, or once its grants have `max_units` `ResourceUnits` entries. The next pass takes the remaining
    /// jobs.
    pub(super) fn decide(
        mut self,
        state: &mut PassState,
        queued_jobs: &[QueuedJob],
        decisions: &mut Decisions,
        max_units: usize,
    ) {
        let mut trials = 0;
        let mut granted_units = 0;
        let mut last = None::<(&QueuedJob, PendingReason)>;
        for (queued, gang) in queued_jobs.iter().filter_map(|queued| Some((queued, queued.spec.gang()?))) {
            if granted_units >= max_units || trials == MAX_TRIALS_PER_PASS || decisions.preemption.is_some() {
                return;
            }
            state.catch_up();
            let repeated =
                last.take().filter(|(other, _)| are_alike(queued, other)).map(|(_, reason)| reason);
            let decision = match repeated.or_else(|| state.limit(queued, &queued.spec.size)) {
                Some(reason) => Err(reason),
                None => {
                    let mut search = Search::new(state, &self, queued, gang);
                    match search.place() {
                        Ok(found) => Ok(search.grant(&found)),
                        Err(why) => {
                            let mut others = self.possible_victims.iter();
                            if gang.may_preempt && others.any(|victim| victim.priority < gang.priority) {
                                trials += 1;
                                decisions.preemption = preempt::choose(search);
                            }
                            Err(PendingReason::Pods(why))
                        }
                    }
                }
            };
            match decision.and_then(|grant| self.grant(state, queued, gang, grant)) {
                Ok(grant) => {
                    granted_units += grant.resources.len();
                    decisions.grants.push(grant);
                }
                Err(reason) => {
                    decisions.pending_reasons.reasons.push((queued.attempt.job, reason.clone()));
                    last = Some((queued, reason));
                }
            }
        }
    }

    /// Records a grant so that later jobs see it, unless its actual size would exceed a queue's limit.
    fn grant(
        &mut self,
        state: &mut PassState,
        queued: &QueuedJob,
        gang: &Gang,
        grant: Grant,
    ) -> Result<Grant, PendingReason> {
        let size = Amounts::of(state.graph(), &grant.resources);
        if let Some(limit) = state.limit(queued, &size) {
            return Err(limit);
        }
        state.grant(queued, &grant.resources, &size);
        let job = (queued.attempt.job, &queued.spec);
        for (pod, slots) in gang.pods.iter().zip(&grant.task_slots) {
            self.pods.push(allocation(state.graph(), job, &pod.info, slots.node));
        }
        Ok(grant)
    }
}

/// Whether two jobs each have a single pod and would get the same decision, as the replicas of one template
/// do.
fn are_alike(one: &QueuedJob, other: &QueuedJob) -> bool {
    let [ours, theirs] = [one, other].map(|QueuedJob { user, spec, .. }| {
        let Gang { priority, may_preempt, pods, .. } = spec.gang()?;
        let [pod] = &pods[..] else { return None };
        Some((user, &spec.queue, priority, may_preempt, &pod.info, &pod.constraints))
    });
    ours.is_some() && ours == theirs
}
