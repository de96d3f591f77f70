//! The ledger's side of [leases](crate::agent::lease): which nodes are the witnesses, and which jobs wait for
//! a previous attempt's lease to run out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Job, Ledger, Node, Refusal};
use crate::agent::Stage;
use crate::agent::lease::{DEFAULT_GRACE, Witnesses};
use crate::graph::VertexId;
use crate::job::{Attempt, JobId, OnNodeLoss, Spec};
use crate::version::Version;

const MAX_WITNESSES: usize = 5;

/// The cluster's lease duration and its witnesses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Leases {
    /// The lease duration that new attempts get.
    grace: Duration,
    /// Each set of witnesses that some node may still know, oldest first. The last one is the current set.
    sets: Vec<Vec<VertexId>>,
    /// The log index at which the current set was named.
    named_at: u64,
}

/// A change to the lease settings, or to what is known about leases.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LeaseChange {
    /// Sets the lease duration for attempts that start from now on.
    SetGrace(Duration),
    /// Makes these nodes the current set of witnesses.
    NameWitnesses(Vec<VertexId>),
    /// Drops the older sets, because every node with a lease knows the set that was named at this log index.
    /// It is ignored if a newer set has been named since.
    ForgetOlderWitnesses(u64),
    /// The leader is sure that each of these attempts' leases has run out on the given node.
    Expired(Vec<(Attempt, VertexId)>),
}

/// An attempt that may still be running on a lost node. The job's next attempt waits until it has surely
/// stopped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CutOff {
    pub attempt: Attempt,
    pub node: VertexId,
    /// The id of the data directory of the agent that has the attempt, if that agent is known.
    pub disk: Option<Uuid>,
    /// The duration of the attempt's lease. `None` if it has no lease, in which case only the node's return
    /// or an admin can confirm that the attempt has stopped.
    pub grace: Option<Duration>,
    /// The sets of witnesses that the lost node may know.
    pub witnesses: Vec<Vec<VertexId>>,
}

impl Default for Leases {
    fn default() -> Self {
        Self { grace: DEFAULT_GRACE, sets: Vec::new(), named_at: 0 }
    }
}

impl Leases {
    /// The current set of witnesses, which is empty until one has been named.
    fn witnesses(&self) -> &[VertexId] {
        self.sets.last().map_or(&[], Vec::as_slice)
    }

    /// The nodes of every set of witnesses. A node may appear more than once.
    pub(super) fn nodes(&self) -> Vec<VertexId> {
        self.sets.concat()
    }
}

impl Ledger {
    /// The lease duration that new attempts get.
    pub fn grace(&self) -> Duration {
        self.leases.grace
    }

    /// The lease duration for a new attempt of this spec, or `None` if it needs no lease. Only jobs that
    /// agents run, and that may run again after a loss or a preemption, need one.
    pub(super) fn lease_for(&self, spec: &Spec) -> Option<Duration> {
        let may_run_again = spec.requeue || spec.on_node_loss() != OnNodeLoss::Fail;
        let is_needed = self.version >= Version(2) && may_run_again && !spec.is_external();
        if is_needed { Some(self.grace_of(spec)) } else { None }
    }

    /// Refuses a `--node-grace` that could have no effect.
    pub(super) fn check_node_grace(&self, spec: &Spec) -> Result<(), String> {
        if spec.recovery.node_grace.is_some_and(|grace| grace > self.leases.grace) {
            let most = crate::text::units::format_duration(self.leases.grace);
            return Err(format!("--node-grace can only shorten the cluster's nodes.grace, which is {most}"));
        }
        Ok(())
    }

    /// How long a node may be silent before a job with this spec wants it declared lost.
    fn grace_of(&self, spec: &Spec) -> Duration {
        spec.recovery.node_grace.map_or(self.leases.grace, |grace| grace.min(self.leases.grace))
    }

    /// How long a node may be silent before it is lost, if all of its jobs want less than `nodes.grace`. No job can
    /// shorten the grace of another that shares the node.
    pub fn short_grace(&self, id: VertexId) -> Option<Duration> {
        let jobs = self.nodes.get(&id)?.attempts.iter().filter_map(|attempt| self.active.get(&attempt.job));
        jobs.map(|job| self.grace_of(&job.spec)).max().filter(|&grace| grace < self.leases.grace)
    }

    /// Every node that has a [`Self::short_grace`], with that grace.
    pub fn short_graces(&self) -> BTreeMap<VertexId, Duration> {
        let jobs = self.amendable.iter().filter_map(|id| self.active.get(id));
        let nodes = jobs.filter(|job| job.spec.recovery.node_grace.is_some()).flat_map(Job::allocated_nodes);
        nodes.filter_map(|node| Some((node, self.short_grace(node)?))).collect()
    }

    /// Notes for each attempt on a node that is about to be lost that the node has been silent for its grace.
    pub(super) fn note_silence(&mut self, id: VertexId) {
        let grace = self.short_grace(id).unwrap_or(self.leases.grace);
        let attempts = self.nodes.get(&id).filter(|node| node.is_up()).map(|node| node.attempts.clone());
        for attempt in attempts.unwrap_or_default() {
            if !self.is_external(attempt) {
                self.note_interruption(attempt, grace);
            }
        }
    }

    /// The duration of the shortest lease on a node, or `None` if it has none.
    pub fn shortest_lease(&self, node: &Node) -> Option<Duration> {
        let lease = |attempt: &Attempt| self.active.get(&attempt.job)?.active.as_ref()?.lease;
        node.attempts.iter().filter_map(lease).min()
    }

    /// The nodes that have an attempt with a lease.
    pub fn nodes_with_leases(&self) -> impl Iterator<Item = VertexId> {
        let nodes = self.nodes.iter().filter(|(_, node)| self.shortest_lease(node).is_some());
        nodes.map(|(&id, _)| id)
    }

    /// The witnesses to put in a node's orders. A node without leases gets none. A lost node has no attempts,
    /// so it never learns of a set that is named later.
    pub(super) fn witnesses_for(&self, node: &Node) -> Witnesses {
        let Some(grace) = self.shortest_lease(node) else { return Witnesses::default() };
        let witness =
            |id: &VertexId| (self.name(*id), self.nodes.get(id).and_then(|node| node.address.clone()));
        Witnesses { grace, nodes: self.leases.witnesses().iter().map(witness).collect() }
    }

    /// The log index at which the current witnesses were named, or `None` if no older set is still on record.
    pub fn witnesses_changed_at(&self) -> Option<u64> {
        if self.leases.sets.len() > 1 { Some(self.leases.named_at) } else { None }
    }

    /// Chooses a set of witnesses among the nodes that are up, spread over the racks and keeping current
    /// witnesses where it can. Returns `None` if the choice is the current set, or if no node is up.
    pub fn better_witnesses(&self) -> Option<Vec<VertexId>> {
        let graph = self.graph().ok()?;
        let current = self.leases.witnesses();
        // No choice is better than a full set on as many racks, so the other nodes need not be looked at.
        let joined = current.iter().filter(|&&id| self.has_joined(id));
        if BTreeSet::from_iter(joined.map(|&id| graph.rack_of(id))).len() == MAX_WITNESSES {
            return None;
        }
        let others = self.nodes.keys().filter(|id| !current.contains(id));
        let mut by_rack = BTreeMap::<_, Vec<VertexId>>::new();
        for &id in current.iter().chain(others).filter(|&&id| self.has_joined(id)) {
            let candidates = by_rack.entry(graph.rack_of(id)).or_default();
            if candidates.len() < MAX_WITNESSES {
                candidates.push(id);
            }
        }
        // Take one candidate from each rack in turn, starting with the racks that have a current witness.
        let mut racks = Vec::from_iter(by_rack.into_values());
        racks.sort_by_key(|candidates| !current.contains(&candidates[0]));
        let in_turns = (0..MAX_WITNESSES)
            .flat_map(|turn| racks.iter().filter_map(move |candidates| candidates.get(turn)));
        let mut chosen = Vec::from_iter(in_turns.take(MAX_WITNESSES).copied());
        // With two racks, keep the number even, so that half of the witnesses survive the loss of either
        // rack.
        if racks.len() == 2 && chosen.len() % 2 == 1 {
            chosen.pop();
        }
        chosen.sort_unstable();
        if chosen.is_empty() || chosen == current { None } else { Some(chosen) }
    }

    /// Brings the witnesses up to date before a lease is granted, if no node has a lease yet. The leader may have named
    /// them when only one node was up, and the end of a lease could then not be proved without that node.
    pub(super) fn name_first_witnesses(&mut self) {
        let is_settled = self.leases.sets.len() == 1 && self.leases.witnesses().len() >= MAX_WITNESSES - 1;
        if is_settled || self.nodes_with_leases().next().is_some() {
            return;
        }
        if let Some(witnesses) = self.better_witnesses() {
            self.name_witnesses(witnesses);
        }
        self.leases.sets.drain(..self.leases.sets.len().saturating_sub(1));
    }

    /// Makes these nodes the current set of witnesses.
    fn name_witnesses(&mut self, nodes: Vec<VertexId>) {
        self.leases.sets.push(nodes);
        self.leases.named_at = self.index;
    }

    pub(super) fn change_leases(&mut self, change: &LeaseChange) -> Result<(), Refusal> {
        match change {
            LeaseChange::SetGrace(grace) => self.leases.grace = *grace,
            LeaseChange::NameWitnesses(nodes) => {
                if !nodes.iter().all(|node| self.nodes.contains_key(node)) {
                    return Err(Refusal::Invalid("a witness must be a node".into()));
                }
                self.name_witnesses(nodes.clone());
                self.send_witnesses();
            }
            LeaseChange::ForgetOlderWitnesses(named_at) => {
                if *named_at == self.leases.named_at {
                    let older = self.leases.sets.len().saturating_sub(1);
                    self.leases.sets.drain(..older);
                }
            }
            LeaseChange::Expired(leases) => {
                for &(attempt, node) in leases {
                    self.end_cut_offs(attempt.job, |cut_off| {
                        cut_off.attempt == attempt && cut_off.node == node
                    });
                }
            }
        }
        Ok(())
    }

    /// If `node` is a witness, sends its new address to every node that has a lease.
    pub(super) fn note_new_address(&mut self, node: VertexId) {
        if self.leases.witnesses().contains(&node) {
            self.send_witnesses();
        }
    }

    /// Announces new orders, which carry the witnesses, for every node that has a lease.
    fn send_witnesses(&mut self) {
        for node in Vec::from_iter(self.nodes_with_leases()) {
            self.notify_agent(node);
        }
    }

    /// Records that an attempt's tasks may keep running on a node that is being declared lost. Nothing is
    /// recorded if the tasks were never ordered to start there, or have already ended.
    pub(super) fn cut_off(&mut self, attempt: Attempt, node: VertexId) {
        if self.version < Version(2) {
            return;
        }
        let disk = self.nodes.get(&node).and_then(|node| node.agent).map(|agent| agent.disk);
        let witnesses = self.leases.sets.clone();
        let Some(job) = self.current_job_mut(attempt) else { return };
        let Some(active) = &job.active else { return };
        let has_ended = active.nodes.get(&node).is_none_or(|allocation| allocation.stage >= Stage::Ended);
        if active.launched && !has_ended {
            let grace = active.lease;
            job.cut_offs.push(CutOff { attempt, node, disk, grace, witnesses });
            self.cut_off_jobs.insert(attempt.job);
        }
    }

    /// The cut-off attempts that a requeued or restarting job is waiting for.
    pub fn cut_offs(&self) -> impl Iterator<Item = &CutOff> {
        let jobs = self.cut_off_jobs.iter().filter_map(|id| self.active.get(id));
        jobs.filter(|job| job.active.is_none() || job.is_restarting()).flat_map(|job| &job.cut_offs)
    }

    /// Drops every cut-off attempt for which `has_ended` is true, because nothing of it runs any more.
    pub(super) fn end_all_cut_offs(&mut self, has_ended: impl Fn(&CutOff) -> bool) {
        for id in self.cut_off_jobs.clone() {
            self.end_cut_offs(id, &has_ended);
        }
    }

    /// Drops one job's cut-off attempts for which `has_ended` is true. The job stops waiting once none is
    /// left.
    fn end_cut_offs(&mut self, id: JobId, has_ended: impl Fn(&CutOff) -> bool) {
        let Some(job) = self.active.get_mut(&id) else { return };
        job.cut_offs.retain(|cut_off| !has_ended(cut_off));
        if job.cut_offs.is_empty() && self.cut_off_jobs.remove(&id) {
            self.update_pending(id);
        }
    }

    /// The pending reason of a job that waits for its previous attempt to stop.
    pub(super) fn describe_cut_offs(&self, job: &Job) -> String {
        let nodes = Vec::from_iter(job.cut_offs.iter().map(|cut_off| cut_off.node));
        let has_leases = job.cut_offs.iter().all(|cut_off| cut_off.grace.is_some());
        let lease = if has_leases { "its lease runs out, " } else { "" };
        format!(
            "its last attempt may still run on {}; it waits until {lease}the node is back, \
             or an admin runs `berth node dead`",
            self.nodelist(&nodes)
        )
    }

    /// Finds jobs that could run at the same time as their previous attempt, and checks the index of waiting
    /// jobs.
    pub(super) fn audit_leases(&self) -> Vec<String> {
        let mut found = Vec::new();
        let mut waiting = BTreeSet::new();
        for job in self.active.values().filter(|job| !job.cut_offs.is_empty()) {
            waiting.insert(job.id);
            let is_granted = job.is_queued() || job.size_for_limits().is_some();
            if is_granted && job.cut_offs.iter().any(|cut_off| cut_off.attempt != job.attempt()) {
                found.push(format!("job {} may start while its last attempt still runs", job.id));
            }
        }
        if waiting != self.cut_off_jobs {
            found.push("the jobs that wait for a lease are not the ones that are watched".into());
        }
        found
    }
}
