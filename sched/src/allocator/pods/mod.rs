//! The part of a pass that places Kubernetes pods. It comes after the batch jobs, and works on the pass's own
//! copy of the cluster. A job of pods is a gang: all of its pods get a node, or none does.
//!
//! | File | Subject |
//! | --- | --- |
//! | `search` | finding a node for each pod |
//! | `fit`, `devices` | whether one node suits one pod, and what the pod's claims get there |
//! | `occupancy` | what pods use beside the resources of the graph |
//! | `packing`, `scores` | choosing among the placements that fit |
//! | `kept_room` | the room that is kept for the first job that waits |
//! | `preempt` | choosing victims if there is no room |

mod devices;
mod fit;
mod kept_room;
mod occupancy;
mod packing;
mod preempt;
mod scores;
mod search;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

pub(super) use self::kept_room::KeptNodes;
use self::occupancy::{Occupancy, Occupant};
use self::search::{FROM_NOW_ON, Search};
use super::Decisions;
use super::pass_state::PassState;
use super::preempt::MAX_TRIALS_PER_PASS;
use crate::graph::{Amounts, Graph, VertexId};
use crate::job::{JobId, QueuedJob, Spec, State};
use crate::ledger::{AllocatedJob, Grant, Ledger};
use crate::plugin::{Allocation, Site};
use crate::pods::{DisruptionBudget, ForeignPod, Gang, Hosts, PodInfo, Slices};
use crate::queue::{Contender, PendingReason};

/// What a pass knows about Kubernetes' nodes, pods, devices and disruption budgets.
#[derive(Default)]
pub(super) struct PodState {
    hosts: Arc<Hosts>,
    budgets: Arc<BTreeMap<String, DisruptionBudget>>,
    slices: Arc<Slices>,
    /// Every pod that is bound, granted a node, or waiting for its victims to leave one.
    occupants: Vec<Occupant>,
    /// The same pods in the form that plugins take.
    pods: Vec<Allocation>,
    /// How many of the first of those pods are foreign.
    foreign_pods: usize,
    /// What those pods use. [`Self::decide`] takes it out, so that searches can change it.
    occupancy: Occupancy,
    /// The jobs whose pods have been resized beyond their grants, each with its granted size and what it has
    /// on top.
    growth: Vec<(QueuedJob, Amounts, Amounts)>,
    /// The waiting pods for which each node keeps room.
    nominees: BTreeMap<VertexId, Vec<Nominee>>,
    /// The SSD that each rack keeps for the first waiting job.
    kept_ssd: BTreeMap<VertexId, Amounts>,
    /// By the name of each group that wants one rack or switch, a node that one of its pods has.
    anchors: BTreeMap<String, VertexId>,
    /// The running jobs of pods that have a lower priority than some preemptor in this pass, and the jobs of
    /// pods that are already ending.
    possible_victims: Vec<PodVictim>,
    /// The nodes that foreign use overcommits, sorted. Whatever comes free on them goes to the foreign use.
    overcommitted: Vec<VertexId>,
}

/// A waiting pod that keeps its room on a node from the pods of no higher priority.
struct Nominee {
    priority: i32,
    /// The first waiting job, or `None` if another scheduler has nominated the pod.
    job: Option<JobId>,
    occupant: Occupant,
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

fn foreign_occupant(pod: &ForeignPod, node: VertexId) -> Occupant {
    Occupant { node, info: pod.info.clone(), volumes: pod.volumes.clone() }
}

impl PodState {
    /// Copies from the ledger what is needed to place `queued_jobs`. It copies nothing if there are none.
    pub(super) fn of(ledger: &Ledger, graph: &Graph, queued_jobs: &[QueuedJob]) -> Self {
        if queued_jobs.is_empty() {
            return Self::default();
        }
        let mut pod_state = Self {
            hosts: ledger.hosts().clone(),
            budgets: ledger.budgets().clone(),
            slices: ledger.slices().clone(),
            overcommitted: ledger.overcommitted().collect(),
            ..Self::default()
        };
        let mut occupancy = Occupancy::default();
        let no_spec = Arc::default();
        for (pod, node) in ledger.ungranted_pods() {
            pod_state.add_pod(graph, &mut occupancy, (JobId(0), &no_spec), foreign_occupant(pod, node));
        }
        pod_state.foreign_pods = pod_state.pods.len();
        for (nominated, node) in ledger.nominated_pods() {
            let nominee = Nominee {
                priority: nominated.priority,
                job: None,
                occupant: foreign_occupant(&nominated.pod, node),
            };
            pod_state.nominees.entry(node).or_default().push(nominee);
        }

        let preemptors =
            queued_jobs.iter().filter_map(|queued| queued.spec.gang()).filter(|gang| gang.may_preempt);
        let top = preemptors.map(|gang| gang.priority).max();
        for (job, gang) in ledger.gangs() {
            let first = pod_state.pods.len();
            let mut growth = Amounts::default();
            for (pod, node) in gang.pods.iter().zip(ledger.pod_nodes(job)) {
                let Some(node) = node else { continue };
                let changed = ledger.foreign_pod(&pod.uid).map(|changed| &changed.info);
                if let Some(changed) = changed {
                    let mut more = graph.pod_amounts(changed).0;
                    more.subtract(&graph.pod_amounts(&pod.info).0);
                    growth.add(&more);
                }
                let info = changed.unwrap_or(&pod.info).clone();
                let occupant = Occupant { node, info, volumes: pod.claims.volumes.clone() };
                pod_state.add_pod(graph, &mut occupancy, (job.id, &job.spec), occupant);
            }
            if !growth.is_empty() {
                pod_state.growth.push((job.queued_job(), job.size(graph), growth));
            }
            ledger.claims_of(job).iter().for_each(|claim| occupancy.add_claim(claim));
            if job.state == State::Completing || (job.state == State::Running && Some(gang.priority) < top) {
                let pods = first..pod_state.pods.len();
                if let Some(allocated) = ledger.allocated_job(job) {
                    pod_state.possible_victims.push(PodVictim { allocated, priority: gang.priority, pods });
                }
            }
        }
        Self { occupancy, ..pod_state }
    }

    fn add_pod(
        &mut self,
        graph: &Graph,
        occupancy: &mut Occupancy,
        job: (JobId, &Arc<Spec>),
        occupant: Occupant,
    ) {
        if job.1.gang().is_some_and(|gang| gang.same.is_some() && gang.group.is_some()) {
            self.anchors.insert(job.1.name.clone(), occupant.node);
        }
        occupancy.count_pod(graph, &occupant, 1);
        self.pods.push(allocation(graph, job, &occupant.info, occupant.node));
        self.occupants.push(occupant);
    }

    /// Decides about each job in order. It stops at the first preemption, after [`MAX_TRIALS_PER_PASS`]
    /// trials, or once its grants have `max_units` `ResourceUnits` entries. The next pass takes the remaining
    /// jobs.
    pub(super) fn decide(
        mut self,
        state: &mut PassState,
        queued_jobs: &[QueuedJob],
        decisions: &mut Decisions,
        kept_nodes: &mut KeptNodes,
        max_units: usize,
    ) {
        let mut occupancy = std::mem::take(&mut self.occupancy);
        for (QueuedJob { spec, user, .. }, mut size, more) in std::mem::take(&mut self.growth) {
            state.running_totals.remove((&spec, user), &size);
            size.add(&more);
            state.running_totals.add((&spec, user), &size);
        }
        let mut trials = 0;
        let mut granted_units = 0;
        let mut last = None::<(&QueuedJob, PendingReason)>;
        let mut first = FirstWaiting::default();
        for job @ (queued, gang) in
            queued_jobs.iter().filter_map(|queued| Some((queued, queued.spec.gang()?)))
        {
            if granted_units >= max_units || trials == MAX_TRIALS_PER_PASS || decisions.preemption.is_some() {
                break;
            }
            state.catch_up();
            let id = queued.attempt.job;
            if let Some((_, reason)) = last.as_ref().filter(|(other, _)| are_alike(queued, other, &occupancy))
            {
                decisions.pending_reasons.reasons.push((id, reason.clone()));
                continue;
            }
            let mut decision = first.check_limits(state, queued).and_then(|()| {
                let mut search = Search::new(state, &self, &mut occupancy, job, FROM_NOW_ON);
                let found = search.place();
                let has_lower = || self.possible_victims.iter().any(|victim| victim.priority < gang.priority);
                if found.is_err() && gang.may_preempt && has_lower() {
                    trials += 1;
                    decisions.preemption = preempt::choose(&mut search);
                }
                Ok(search.grant(&found.map_err(PendingReason::Pods)?))
            });
            if let Ok(grant) = &decision
                && let Err(limit) = self.grant(state, &mut occupancy, job, grant)
            {
                decision = Err(limit);
            }
            match decision {
                Ok(grant) => {
                    granted_units += grant.resources.len();
                    decisions.grants.push(grant);
                    last = None;
                }
                Err(reason) => {
                    let lacks_room =
                        matches!(reason, PendingReason::Pods(_)) && decisions.preemption.is_none();
                    if lacks_room
                        && first.for_nodes.is_none()
                        && self.keep_room(state, &mut occupancy, job, kept_nodes)
                    {
                        first.for_nodes = Some(queued);
                    }
                    decisions.pending_reasons.reasons.push((id, reason.clone()));
                    last = Some((queued, reason));
                }
            }
        }
        decisions.pending_reasons.first_gangs = first.all().map(|queued| queued.attempt.job).collect();
    }

    /// Records a grant so that later jobs see it, unless its actual size would exceed a queue's limit.
    fn grant(
        &mut self,
        state: &mut PassState,
        occupancy: &mut Occupancy,
        (queued, gang): (&QueuedJob, &Gang),
        grant: &Grant,
    ) -> Result<(), PendingReason> {
        let size = Amounts::of(state.graph(), &grant.resources);
        if let Some(limit) = state.limit(queued, &size) {
            return Err(limit);
        }
        state.grant(queued, &grant.resources, &size);
        for (pod, slots) in gang.pods.iter().zip(&grant.task_slots) {
            let occupant =
                Occupant { node: slots.node, info: pod.info.clone(), volumes: pod.claims.volumes.clone() };
            self.add_pod(state.graph(), occupancy, (queued.attempt.job, &queued.spec), occupant);
        }
        grant.claims.iter().for_each(|claim| occupancy.add_claim(claim));
        Ok(())
    }
}

/// The jobs of one pass for which later jobs must leave room.
#[derive(Default)]
struct FirstWaiting<'a> {
    /// The first job that waits for room on nodes.
    for_nodes: Option<&'a QueuedJob>,
    /// For each queue, account and user, the first job that waits for room under a limit.
    for_limits: BTreeMap<Contender<'a>, &'a QueuedJob>,
}

impl<'a> FirstWaiting<'a> {
    fn all(&self) -> impl Iterator<Item = &'a QueuedJob> {
        self.for_nodes.into_iter().chain(self.for_limits.values().copied())
    }

    /// Checks that a job is within its limits, and leaves room under them for the jobs that wait before it.
    fn check_limits(&mut self, state: &PassState, queued: &'a QueuedJob) -> Result<(), PendingReason> {
        let QueuedJob { spec, user, .. } = queued;
        let totals = &state.running_totals;
        if let Some(reason) = state.limit(queued, &spec.size) {
            let is_at_limit = totals.reached(&state.queues, (spec, *user), &spec.size).is_some();
            if is_at_limit
                && totals.idle().obstacle(state.graph(), &state.queues, (spec, *user), &spec.size).is_none()
            {
                self.for_limits.entry(Contender::of(spec, *user)).or_insert(queued);
            }
            return Err(reason);
        }
        match self.all().find(|first| totals.is_short_for_both(&state.queues, first, queued)) {
            Some(first) => Err(PendingReason::WouldDelay(first.attempt.job)),
            None => Ok(()),
        }
    }
}

/// Whether two jobs each have a single pod and would get the same decision, as the replicas of one template
/// do.
fn are_alike(one: &QueuedJob, other: &QueuedJob, occupancy: &Occupancy) -> bool {
    let [ours, theirs] = [one, other].map(|QueuedJob { user, spec, .. }| {
        let Gang { priority, may_preempt, pods, same: None, .. } = spec.gang()? else { return None };
        let [pod] = &pods[..] else { return None };
        let terms = (Contender::of(spec, *user), &spec.qos, spec.limit, priority, may_preempt);
        Some((&pod.claims, (terms, &pod.info, &pod.constraints)))
            .filter(|_| !occupancy.knows_any(&pod.claims))
    });
    ours.zip(theirs).is_some_and(|(ours, theirs)| ours.1 == theirs.1 && ours.0.is_like(theirs.0))
}
