//! The ledger's side of [leases](crate::agent::lease): who the witnesses are, and which jobs wait for a lease to run out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Job, Ledger, Node, Refusal};
use crate::agent::Stage;
use crate::agent::lease::{USUAL_GRACE, Witnesses};
use crate::graph::VertexId;
use crate::job::{Attempt, JobId, Spec};
use crate::version::Version;

const MOST_WITNESSES: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Leases {
    /// Of the attempts that start from now on.
    grace: Duration,
    /// Each set of witnesses that some node may still know, oldest first.
    sets: Vec<Vec<VertexId>>,
    /// The log index at which the last was named.
    named_at: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LeaseChange {
    SetGrace(Duration),
    NameWitnesses(Vec<VertexId>),
    /// Every node with a lease knows the witnesses that were named at this log index.
    ForgetOlderWitnesses(u64),
    /// These attempts' leases have run out on these nodes.
    Expired(Vec<(Attempt, VertexId)>),
}

/// An attempt that may still run on a lost node. Its job's next attempt waits for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CutOff {
    pub attempt: Attempt,
    pub node: VertexId,
    /// The data directory of the agent that has it.
    pub disk: Option<Uuid>,
    /// `None` if it has no lease. Then only its node or an admin can tell that it has stopped.
    pub grace: Option<Duration>,
    /// The sets that its node may know.
    pub witnesses: Vec<Vec<VertexId>>,
}

impl Default for Leases {
    fn default() -> Self {
        Self { grace: USUAL_GRACE, sets: Vec::new(), named_at: 0 }
    }
}

impl Leases {
    fn witnesses(&self) -> &[VertexId] {
        self.sets.last().map_or(&[], Vec::as_slice)
    }

    pub(super) fn nodes(&self) -> Vec<VertexId> {
        self.sets.concat()
    }
}

impl Ledger {
    pub fn grace(&self) -> Duration {
        self.leases.grace
    }

    /// How long a new attempt's lease lasts, if it needs one.
    pub(super) fn lease_for(&self, spec: &Spec) -> Option<Duration> {
        let is_needed = self.version >= Version(2) && spec.requeue && !spec.is_external();
        is_needed.then_some(self.leases.grace)
    }

    fn shortest_lease(&self, node: &Node) -> Option<Duration> {
        let lease = |attempt: &Attempt| self.active.get(&attempt.job)?.active.as_ref()?.lease;
        node.attempts.iter().filter_map(lease).min()
    }

    /// The nodes that have an attempt with a lease.
    pub fn nodes_with_leases(&self) -> impl Iterator<Item = VertexId> {
        let nodes = self.nodes.iter().filter(|(_, node)| self.shortest_lease(node).is_some());
        nodes.map(|(&id, _)| id)
    }

    /// A node that has been lost has no attempts, and so never learns of a later set.
    pub(super) fn witnesses_for(&self, node: &Node) -> Witnesses {
        let Some(grace) = self.shortest_lease(node) else { return Witnesses::default() };
        let member = |id: &VertexId| (self.name(*id), self.nodes.get(id).and_then(|own| own.address.clone()));
        Witnesses { grace, members: self.leases.witnesses().iter().map(member).collect() }
    }

    /// While there is an older set of witnesses: the log index at which the newest was named.
    pub fn witnesses_changed_at(&self) -> Option<u64> {
        (self.leases.sets.len() > 1).then_some(self.leases.named_at)
    }

    /// A better set of witnesses than the present one, if there is any.
    pub fn better_witnesses(&self) -> Option<Vec<VertexId>> {
        let graph = self.graph().ok()?;
        let present = self.leases.witnesses();
        let up = self.nodes.keys().filter(|id| !present.contains(id));
        let mut by_rack = BTreeMap::<_, Vec<VertexId>>::new();
        for &id in present.iter().chain(up).filter(|&&id| self.has_joined(id)) {
            let members = by_rack.entry(graph.rack_of(id)).or_default();
            if members.len() < MOST_WITNESSES {
                members.push(id);
            }
        }
        let mut racks = Vec::from_iter(by_rack.into_values());
        racks.sort_by_key(|members| !present.contains(&members[0]));
        let turns = (0..MOST_WITNESSES).flat_map(|turn| racks.iter().filter_map(move |own| own.get(turn)));
        let mut chosen = Vec::from_iter(turns.take(MOST_WITNESSES).copied());
        // Half of them must outlast the loss of either rack.
        if racks.len() == 2 && chosen.len() % 2 == 1 {
            chosen.pop();
        }
        chosen.sort_unstable();
        (!chosen.is_empty() && chosen != present).then_some(chosen)
    }

    pub(super) fn change_leases(&mut self, change: &LeaseChange) -> Result<(), Refusal> {
        match change {
            LeaseChange::SetGrace(grace) => self.leases.grace = *grace,
            LeaseChange::NameWitnesses(nodes) => {
                if !nodes.iter().all(|node| self.nodes.contains_key(node)) {
                    return Err(Refusal::Invalid("a witness must be a node".into()));
                }
                self.leases.sets.push(nodes.clone());
                self.leases.named_at = self.index;
                self.tell_of_witnesses();
            }
            LeaseChange::ForgetOlderWitnesses(named_at) => {
                if *named_at == self.leases.named_at {
                    let older = self.leases.sets.len().saturating_sub(1);
                    self.leases.sets.drain(..older);
                }
            }
            LeaseChange::Expired(leases) => {
                for &(attempt, node) in leases {
                    self.end_cut_offs(attempt.job, |own| own.attempt == attempt && own.node == node);
                }
            }
        }
        Ok(())
    }

    /// Passes on a node's new address, if it is a witness.
    pub(super) fn note_new_address(&mut self, node: VertexId) {
        if self.leases.witnesses().contains(&node) {
            self.tell_of_witnesses();
        }
    }

    fn tell_of_witnesses(&mut self) {
        for node in Vec::from_iter(self.nodes_with_leases()) {
            self.touch(node, |_| true);
        }
    }

    /// Notes that an attempt's tasks may run on, on a node that is being lost.
    pub(super) fn cut_off(&mut self, attempt: Attempt, node: VertexId) {
        if self.version < Version(2) {
            return;
        }
        let disk = self.nodes.get(&node).and_then(|own| own.agent).map(|agent| agent.disk);
        let witnesses = self.leases.sets.clone();
        let Some(job) = self.current(attempt) else { return };
        let Some(run) = &job.active else { return };
        let has_ended = run.nodes.get(&node).is_none_or(|member| member.stage >= Stage::Ended);
        if run.launched && !has_ended {
            job.cut_offs.push(CutOff { attempt, node, disk, grace: run.lease, witnesses });
            self.cut_off_jobs.insert(attempt.job);
        }
    }

    /// Those that some job waits for.
    pub fn cut_offs(&self) -> impl Iterator<Item = &CutOff> {
        let jobs = self.cut_off_jobs.iter().filter_map(|id| self.active.get(id));
        jobs.filter(|job| job.active.is_none()).flat_map(|job| &job.cut_offs)
    }

    /// Nothing of these attempts runs any more.
    pub(super) fn end_all_cut_offs(&mut self, has_ended: impl Fn(&CutOff) -> bool) {
        for id in self.cut_off_jobs.clone() {
            self.end_cut_offs(id, &has_ended);
        }
    }

    fn end_cut_offs(&mut self, id: JobId, has_ended: impl Fn(&CutOff) -> bool) {
        let Some(job) = self.active.get_mut(&id) else { return };
        job.cut_offs.retain(|own| !has_ended(own));
        if job.cut_offs.is_empty() && self.cut_off_jobs.remove(&id) {
            self.update_pending(id);
        }
    }

    /// Why a job waits for its last attempt.
    pub(super) fn describe_cut_offs(&self, job: &Job) -> String {
        let nodes = Vec::from_iter(job.cut_offs.iter().map(|own| own.node));
        let has_leases = job.cut_offs.iter().all(|own| own.grace.is_some());
        let lease = if has_leases { "its lease runs out, " } else { "" };
        format!(
            "its last attempt may still run on {}; it waits until {lease}the node is back, \
             or an admin runs `berth node dead`",
            self.nodelist(&nodes)
        )
    }

    /// The jobs that could run beside their own last attempt.
    pub(super) fn audit_leases(&self) -> Vec<String> {
        let mut found = Vec::new();
        let mut waiting = BTreeSet::new();
        for job in self.active.values().filter(|job| !job.cut_offs.is_empty()) {
            waiting.insert(job.id);
            let is_granted = job.is_in_line() || job.counted().is_some();
            if is_granted && job.cut_offs.iter().any(|own| own.attempt != job.attempt()) {
                found.push(format!("job {} may start while its last attempt still runs", job.id));
            }
        }
        if waiting != self.cut_off_jobs {
            found.push("the jobs that wait for a lease are not the ones that are watched".into());
        }
        found
    }
}
