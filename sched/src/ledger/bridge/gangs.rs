//! A job of pods: submitted, granted whole, and released a pod at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::graph::{Amounts, Graph, ResourceUnits, VertexId};
use crate::job::{Conditions, JobId, JobKind, Outcome, Spec, State, Uid};
use crate::ledger::records::{NodeAllocation, RequeuePolicy};
use crate::ledger::{Grant, Job, Ledger, PodOutcome, Refusal, StateChange};
use crate::matcher::Change;
use crate::pods::{Gang, Pod};

impl Ledger {
    pub(super) fn submit_gang(&mut self, user: Uid, gang: &Gang, queue: Option<&str>) -> Result<(), Refusal> {
        let uids = BTreeSet::from_iter(gang.pods.iter().map(|pod| &pod.uid));
        let name = gang.name().filter(|_| uids.len() == gang.pods.len() && uids.len() <= Gang::MAX_PODS);
        let name = name.ok_or_else(|| format!("a group has 1 to {} different pods", Gang::MAX_PODS))?;
        if uids.iter().any(|uid| self.kubernetes.owners.contains_key(*uid)) {
            return Ok(());
        }
        let graph = self.graph()?;
        let mut size = Amounts::default();
        for pod in &gang.pods {
            size.add(&graph.pod_amounts(&pod.info.requests).0);
            size.add(&graph.pod_amounts(&[("ssd".into(), pod.constraints.ssd)].into()).0);
        }
        let lead = JobKind::Pods(Arc::new(gang.clone()));
        let queue = queue.unwrap_or_default().to_owned();
        let mut spec = Spec { name, queue, size, kind: lead, urgency: Spec::URGENCY, ..Spec::default() };
        self.queues.fill_in(&mut spec)?;
        let mut draft = self.draft(user, &Arc::new(spec), &Conditions::default())?;
        // Kubernetes decides how long a pod lives.
        Arc::make_mut(&mut draft.spec).limit = None;
        self.submit(draft, &Arc::default()).map(drop)
    }

    /// Derives what follows from an active job, and from its seating if it has one.
    pub(in crate::ledger) fn enrol_gang(&mut self, job: &Job) {
        let Some(gang) = job.spec.gang() else { return };
        let seating = self.kubernetes.seatings.get(&job.id);
        let open = |(position, _): &(usize, &Pod)| seating.is_none_or(|own| own.get(*position) > Some(&None));
        let owned = gang.pods.iter().enumerate().filter(open);
        self.kubernetes.owners.extend(owned.map(|(position, pod)| (pod.uid.clone(), (job.id, position))));
        self.kubernetes.jobs.insert(job.id);
    }

    pub(in crate::ledger) fn retire_gang(&mut self, job: &Job) {
        let Some(gang) = job.spec.gang() else { return };
        for pod in &gang.pods {
            if self.kubernetes.owners.get(&pod.uid).is_some_and(|(owner, _)| *owner == job.id) {
                self.kubernetes.owners.remove(&pod.uid);
            }
        }
        self.kubernetes.seatings.remove(&job.id);
        self.kubernetes.jobs.remove(&job.id);
    }

    /// Checks that pods, and only pods, get Kubernetes nodes, and there exactly what they need.
    pub(in crate::ledger) fn vet_seating(
        &self,
        spec: &Spec,
        grant: &Grant,
        members: &BTreeMap<VertexId, NodeAllocation>,
    ) -> Result<(), String> {
        if members.keys().any(|&node| self.host(node).is_some() != spec.gang().is_some()) {
            return Err("only pods run on Kubernetes nodes, and only there".into());
        }
        let (Some(gang), Ok(graph)) = (spec.gang(), self.graph()) else { return Ok(()) };
        let mut wanted = BTreeMap::<VertexId, Amounts>::new();
        for (pod, seat) in gang.pods.iter().zip(&grant.task_slots) {
            wanted.entry(seat.node).or_default().add(&graph.pod_amounts(&pod.info.requests).0);
        }
        let granted = members.iter().map(|(node, member)| (node, Ok(member.resources.clone())));
        let is_exact =
            wanted.iter().map(|(node, amounts)| (node, graph.pod_holds(*node, amounts))).eq(granted);
        if is_exact && grant.task_slots.len() == gang.pods.len() {
            Ok(())
        } else {
            Err("it does not give each pod what it needs".into())
        }
    }

    pub(in crate::ledger) fn seat_gang(&mut self, grant: &Grant) {
        if self.kubernetes.jobs.contains(&grant.attempt.job) {
            let seating = grant.task_slots.iter().map(|seat| Some(seat.node)).collect();
            self.kubernetes.seatings.insert(grant.attempt.job, seating);
        }
    }

    /// The node of each of a job's pods: granted, or else kept for it while its victims stop.
    pub(crate) fn seating(&self, job: &Job) -> Vec<Option<VertexId>> {
        let claimed = || {
            job.pending_grant
                .iter()
                .flat_map(|pending_grant| &pending_grant.grant.task_slots)
                .map(|seat| Some(seat.node))
                .collect()
        };
        self.kubernetes.seatings.get(&job.id).cloned().unwrap_or_else(claimed)
    }

    /// The active jobs of pods.
    pub(crate) fn gangs(&self) -> impl Iterator<Item = (&Job, &Gang)> {
        let jobs = self.kubernetes.jobs.iter().filter_map(|id| self.active.get(id));
        jobs.filter_map(|job| Some((job, job.spec.gang()?)))
    }

    /// What belongs to no node goes with the last pod.
    pub(super) fn release_pod(&mut self, id: JobId, position: usize, outcome: PodOutcome) {
        let (Ok(graph), Some(job)) = (self.graph().cloned(), self.active.get(&id)) else { return };
        let attempt = job.attempt();
        let spec = job.spec.clone();
        let (Some(gang), Some(seating)) = (spec.gang(), self.kubernetes.seatings.get_mut(&id)) else {
            return;
        };
        let Some((pod, node)) = gang.pods.get(position).zip(seating.get_mut(position).and_then(Option::take))
        else {
            return;
        };
        let is_last = seating.iter().all(Option::is_none);
        let is_last_there = !seating.contains(&Some(node));
        self.kubernetes.owners.remove(&pod.uid);
        self.record_fate(id, pod, outcome, is_last);
        if is_last_there {
            self.release_member(attempt, node);
        } else if let Some(run) = self.run(attempt)
            && let Some(member) = run.nodes.get_mut(&node)
        {
            let rest = without(&graph, node, &member.resources, pod);
            let interval = run.interval;
            let before = std::mem::replace(&mut member.resources, rest.clone());
            self.release(before, interval);
            self.change(Change::Booked(rest, interval));
        }
        self.count_resident(&pod.uid);
        self.events.push(StateChange::Job(id));
    }

    /// The job runs on until its last pod has ended. It has failed if any did.
    fn record_fate(&mut self, id: JobId, pod: &Pod, fate: PodOutcome, is_last: bool) {
        let (outcome, what) = match fate {
            PodOutcome::Succeeded => (Outcome::Completed, "succeeded"),
            PodOutcome::Failed => (Outcome::Failed, "failed"),
            PodOutcome::Deleted => (Outcome::Canceled, "was deleted"),
            PodOutcome::Unplaced => (Outcome::Canceled, "was not bound to the node that it was granted"),
            PodOutcome::NodeGone => (Outcome::NodeLost, "lost its node"),
        };
        let (Some(job), text) = (self.active.get_mut(&id), format!("pod {} {what}", pod.name)) else {
            return;
        };
        if matches!(fate, PodOutcome::Succeeded | PodOutcome::Failed) {
            job.exit_code = job.exit_code.max(Some((fate == PodOutcome::Failed).into()));
        }
        let attempt = job.attempt();
        let outcome = if job.exit_code == Some(1) { Outcome::Failed } else { outcome };
        if is_last && job.outcome.is_none() {
            self.set_outcome(attempt, outcome, (fate != PodOutcome::Succeeded).then_some(text))
        } else {
            self.note(id, text)
        }
    }

    pub(super) fn withdraw_gang(&mut self, id: JobId, reason: &str) {
        let is_live = |job: &&Job| job.spec.gang().is_some() && job.state <= State::Running;
        if self.active.get(&id).filter(is_live).is_some() {
            self.stop(id, reason.to_owned(), RequeuePolicy::AsAsked);
        }
    }

    /// Where the seatings and the grants disagree.
    pub(in crate::ledger) fn misseated(&self) -> impl Iterator<Item = String> {
        let is_wrong = |(job, _): &(&Job, &Gang)| {
            let seated = self.kubernetes.seatings.get(&job.id).into_iter().flatten().flatten();
            !BTreeSet::from_iter(seated.copied()).into_iter().eq(job.held_nodes())
        };
        self.gangs()
            .filter(is_wrong)
            .map(|(job, _)| format!("job {} holds other nodes than its pods are on", job.id))
    }
}

/// Some holds on a node, less one pod's.
fn without(graph: &Graph, node: VertexId, resources: &[ResourceUnits], pod: &Pod) -> Vec<ResourceUnits> {
    let own = graph.pod_holds(node, &graph.pod_amounts(&pod.info.requests).0).unwrap_or_default();
    let share = |vertex| own.iter().find(|units| units.vertex == vertex).map_or(0, |units| units.units);
    let rest = resources
        .iter()
        .map(|units| ResourceUnits { units: units.units.saturating_sub(share(units.vertex)), ..*units });
    rest.filter(|units| units.units > 0).collect()
}
