//! Gangs, the jobs that consist of Kubernetes pods. A gang is granted as a whole, and released one pod at a
//! time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::graph::{Amounts, Graph, ResourceUnits, VertexId};
use crate::job::{Conditions, JobId, JobKind, Outcome, Spec, State, Uid};
use crate::ledger::records::{NodeAllocation, RequeuePolicy};
use crate::ledger::{Grant, Job, Ledger, PodOutcome, Refusal, StateChange};
use crate::matcher::Change;
use crate::pods::{Gang, Mapping, Pod};

impl Ledger {
    /// Submits a job for a gang of pods. It does nothing if one of the pods is already in an active job.
    pub(super) fn submit_gang(&mut self, user: Uid, gang: &Gang, queue: Option<&str>) -> Result<(), Refusal> {
        let uids = BTreeSet::from_iter(gang.pods.iter().map(|pod| &pod.uid));
        let is_valid = uids.len() == gang.pods.len() && uids.len() <= Gang::MAX_PODS;
        let name = match gang.name() {
            Some(name) if is_valid => name,
            _ => return Err(format!("a group has 1 to {} different pods", Gang::MAX_PODS).into()),
        };
        if uids.iter().any(|uid| self.kubernetes.owners.contains_key(*uid)) {
            return Ok(());
        }
        let graph = self.graph()?;
        let mut size = Amounts::default();
        for pod in &gang.pods {
            size.add(&graph.pod_amounts(&pod.info).0);
            size.add(&graph.ssd_amounts(pod.constraints.ssd));
        }
        let kind = JobKind::Pods(Arc::new(gang.clone()));
        let queue = queue.unwrap_or_default().to_owned();
        let mut spec = Spec { name, queue, size, kind, urgency: Spec::URGENCY, ..Spec::default() };
        let Mapping { user: mapped_user, account, deadline } = gang.mapping.clone().unwrap_or_default();
        let user = mapped_user.map_or(user, Uid);
        spec.account = account;
        spec.limit = deadline;
        self.queues.assign(user, &mut spec)?;
        self.queues.fill_in(graph, &mut spec)?;
        let mut draft = self.draft(user, &Arc::new(spec), &Conditions::default())?;
        // Unless an admin has mapped the namespace, Kubernetes alone decides how long a pod lives.
        if gang.mapping.is_none() {
            Arc::make_mut(&mut draft.spec).limit = None;
        }
        self.check_room(user, &draft.spec, 1, None)?;
        self.submit(draft, &Arc::default()).map(drop)
    }

    /// Adds an active job to the indexes of gangs and pods, leaving out pods that have been released. It does
    /// nothing for a job that is not a gang.
    pub(in crate::ledger) fn index_gang(&mut self, job: &Job) {
        let Some(gang) = job.spec.gang() else { return };
        let pod_nodes = self.kubernetes.pod_nodes.get(&job.id);
        for (position, pod) in gang.pods.iter().enumerate() {
            let is_released = pod_nodes.is_some_and(|nodes| !matches!(nodes.get(position), Some(Some(_))));
            if !is_released {
                self.kubernetes.owners.insert(pod.uid.clone(), (job.id, position));
            }
        }
        self.kubernetes.jobs.insert(job.id);
        if job.spec.limit.is_some() {
            self.kubernetes.timed_jobs.insert(job.id);
        }
    }

    /// Removes a gang from the indexes of gangs and pods, and forgets its pods' nodes, when its attempt has
    /// finished.
    pub(in crate::ledger) fn unindex_gang(&mut self, job: &Job) {
        let Some(gang) = job.spec.gang() else { return };
        for pod in &gang.pods {
            if self.kubernetes.owners.get(&pod.uid).is_some_and(|(owner, _)| *owner == job.id) {
                self.kubernetes.owners.remove(&pod.uid);
            }
        }
        self.kubernetes.pod_nodes.remove(&job.id);
        self.kubernetes.claims.release(job.id, |_| true);
        self.kubernetes.timed_jobs.remove(&job.id);
        self.kubernetes.jobs.remove(&job.id);
    }

    /// The running gangs that have a time limit. One that reaches it stops, and the bridge then deletes its
    /// pods.
    pub(in crate::ledger) fn timed_gangs(&self) -> impl Iterator<Item = &Job> {
        let jobs = self.kubernetes.timed_jobs.iter().filter_map(|id| self.active.get(id));
        jobs.filter(|job| job.state == State::Running)
    }

    /// Checks that a grant gives Kubernetes nodes to pods and to nothing else, and that on each node it gives
    /// exactly what the pods there request.
    pub(in crate::ledger) fn validate_pod_nodes(
        &self,
        spec: &Spec,
        grant: &Grant,
        allocations: &BTreeMap<VertexId, NodeAllocation>,
    ) -> Result<(), String> {
        if allocations.keys().any(|&node| self.host(node).is_some() != spec.gang().is_some()) {
            return Err("only pods run on Kubernetes nodes, and only there".into());
        }
        let Some(gang) = spec.gang() else { return Ok(()) };
        self.validate_claims(gang, grant)?;
        let Ok(graph) = self.graph() else { return Ok(()) };
        let mut wanted = BTreeMap::<VertexId, Amounts>::new();
        for (pod, slots) in gang.pods.iter().zip(&grant.task_slots) {
            wanted.entry(slots.node).or_default().add(&graph.pod_amounts(&pod.info).0);
        }
        let granted = allocations.iter().map(|(node, allocation)| (node, Ok(allocation.resources.clone())));
        let is_exact =
            wanted.iter().map(|(node, amounts)| (node, graph.pod_resources(*node, amounts))).eq(granted);
        if is_exact && grant.task_slots.len() == gang.pods.len() {
            Ok(())
        } else {
            Err("it does not give each pod what it needs".into())
        }
    }

    /// Stores the node that a grant gives each pod, and its claims. It does nothing for a job that is not a
    /// gang.
    pub(in crate::ledger) fn record_pod_nodes(&mut self, grant: &Grant) {
        if self.kubernetes.jobs.contains(&grant.attempt.job) {
            let pod_nodes = grant.task_slots.iter().map(|slots| Some(slots.node)).collect();
            self.kubernetes.pod_nodes.insert(grant.attempt.job, pod_nodes);
            self.kubernetes.claims.insert(grant.attempt.job, grant.claims.clone());
        }
    }

    /// The node of each of a job's pods, which is `None` once the pod has been released. While the job waits
    /// for the victims of its preemption, these are the nodes reserved for it. The list is empty if the job
    /// has no nodes.
    pub(crate) fn pod_nodes(&self, job: &Job) -> Vec<Option<VertexId>> {
        if let Some(pod_nodes) = self.kubernetes.pod_nodes.get(&job.id) {
            return pod_nodes.clone();
        }
        let Some(pending_grant) = &job.pending_grant else { return Vec::new() };
        pending_grant.grant.task_slots.iter().map(|slots| Some(slots.node)).collect()
    }

    /// Every active job that consists of pods, with its gang.
    pub(crate) fn gangs(&self) -> impl Iterator<Item = (&Job, &Gang)> {
        let jobs = self.kubernetes.jobs.iter().filter_map(|id| self.active.get(id));
        jobs.filter_map(|job| Some((job, job.spec.gang()?)))
    }

    /// Frees the resources of the pod at `position` in job `id`, unless they are free already. Resources that
    /// belong to no node are freed with the last pod.
    pub(super) fn release_pod(&mut self, id: JobId, position: usize, outcome: PodOutcome) {
        let Ok(graph) = self.graph().cloned() else { return };
        let Some(job) = self.active.get(&id) else { return };
        let attempt = job.attempt();
        let spec = job.spec.clone();
        let Some(gang) = spec.gang() else { return };
        let Some(pod_nodes) = self.kubernetes.pod_nodes.get_mut(&id) else { return };
        let Some(node) = pod_nodes.get_mut(position).and_then(Option::take) else { return };
        let Some(pod) = gang.pods.get(position) else { return };
        let is_last = pod_nodes.iter().all(Option::is_none);
        let is_last_there = !pod_nodes.contains(&Some(node));
        self.kubernetes.owners.remove(&pod.uid);
        self.release_claims(id, gang, position);
        self.record_pod_outcome(id, pod, outcome, is_last);
        if is_last_there {
            self.release_node(attempt, node);
        } else if let Some(active) = self.active_attempt_mut(attempt)
            && let Some(allocation) = active.nodes.get_mut(&node)
        {
            let rest = without_pod(&graph, node, &allocation.resources, pod);
            let interval = active.interval;
            let before = std::mem::replace(&mut allocation.resources, rest.clone());
            self.release(before, interval);
            self.change_resources(Change::Booked(rest, interval));
        }
        self.count_foreign_pod(&pod.uid);
        self.changes.push(StateChange::Job(id));
    }

    /// Records how one pod ended. The job gets its outcome with its last pod, and has failed if any pod
    /// failed.
    fn record_pod_outcome(&mut self, id: JobId, pod: &Pod, pod_outcome: PodOutcome, is_last: bool) {
        let (outcome, what) = match pod_outcome {
            PodOutcome::Succeeded => (Outcome::Completed, "succeeded"),
            PodOutcome::Failed => (Outcome::Failed, "failed"),
            PodOutcome::Deleted => (Outcome::Canceled, "was deleted"),
            PodOutcome::Unplaced => (Outcome::Canceled, "was not bound to the node that it was granted"),
            PodOutcome::NodeGone => (Outcome::NodeLost, "lost its node"),
        };
        let Some(job) = self.active.get_mut(&id) else { return };
        let text = format!("pod {} {what}", pod.name);
        if matches!(pod_outcome, PodOutcome::Succeeded | PodOutcome::Failed) {
            job.exit_code = job.exit_code.max(Some((pod_outcome == PodOutcome::Failed).into()));
        }
        let attempt = job.attempt();
        let outcome = if job.exit_code == Some(1) { Outcome::Failed } else { outcome };
        if is_last && job.outcome.is_none() {
            let reason = if pod_outcome == PodOutcome::Succeeded { None } else { Some(text) };
            self.set_outcome(attempt, outcome, reason)
        } else {
            self.add_job_event(id, text)
        }
    }

    /// Cancels a gang on the bridge's request. Unlike a user's cancel, this leaves `PodJob::is_canceled`
    /// false.
    pub(super) fn withdraw_gang(&mut self, id: JobId, reason: &str) {
        let is_live = |job: &Job| job.spec.gang().is_some() && job.state <= State::Running;
        if self.active.get(&id).is_some_and(is_live) {
            self.stop(id, reason.to_owned(), RequeuePolicy::AsAsked);
        }
    }

    /// Finds gangs whose allocated nodes differ from the nodes of their pods.
    pub(in crate::ledger) fn audit_pod_nodes(&self) -> Vec<String> {
        let mut found = Vec::new();
        for (job, _) in self.gangs() {
            let mut nodes = BTreeSet::new();
            if let Some(pod_nodes) = self.kubernetes.pod_nodes.get(&job.id) {
                nodes.extend(pod_nodes.iter().flatten().copied());
            }
            if !job.allocated_nodes().eq(nodes) {
                found.push(format!("job {} holds other nodes than its pods are on", job.id));
            }
        }
        found
    }
}

/// Subtracts what `pod` requests from a job's `resources` on `node`.
fn without_pod(graph: &Graph, node: VertexId, resources: &[ResourceUnits], pod: &Pod) -> Vec<ResourceUnits> {
    let amounts = graph.pod_amounts(&pod.info).0;
    let pod_resources = graph.pod_resources(node, &amounts).unwrap_or_default();
    let mut remaining = Vec::new();
    for &ResourceUnits { vertex, units } in resources {
        let of_pod = pod_resources.iter().find(|resource| resource.vertex == vertex);
        let units = units.saturating_sub(of_pod.map_or(0, |resource| resource.units));
        if units > 0 {
            remaining.push(ResourceUnits { vertex, units });
        }
    }
    remaining
}
