//! Who holds what. It takes holds from the log's grants, and lets the ledger give them up only when it truly may.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_raft::Applied;
use berth_sched::graph::{Graph, ResourceUnits, VertexId};
use berth_sched::job::{Attempt, JobId, State};
use berth_sched::ledger::{Command, Grant, Job, Ledger, Reply, SsdShareId, SsdShareState};
use serde::Deserialize;

use super::outcomes::Outcomes;
use super::{Steps, require};
use crate::faults::TriggerPoint;
use crate::model::GroundTruth;
use crate::setup::Setup;
use crate::trace;

pub(crate) struct ExpectedAllocations {
    pub(super) graph: Arc<Graph>,
    /// Since which index each attempt that has yet to start has been pending.
    pub(super) pending: BTreeMap<Attempt, u64>,
    /// Grants that wait for their victims.
    claims: BTreeMap<Attempt, Grant>,
    /// The nodes of every attempt that was ever granted.
    pub(super) granted: BTreeMap<Attempt, BTreeSet<VertexId>>,
    /// What is still held on each node, by each attempt that has not finished.
    pub(super) held: BTreeMap<Attempt, BTreeMap<VertexId, Vec<ResourceUnits>>>,
    pub(super) shares: BTreeMap<SsdShareId, (SsdShareState, Vec<ResourceUnits>)>,
    /// The shares that an admin has vouched for, rightly or not.
    pub(super) freed: BTreeSet<SsdShareId>,
    pub(super) outcomes: Outcomes,
}

/// The ledger keeps these fields to itself, so they are read as the log has them.
#[derive(Deserialize)]
struct Preemption {
    grant: Grant,
    victims: Vec<Attempt>,
}

/// The grants of an entry that the ledger took.
pub(super) fn grants<'a>(applied: &Applied<'a>) -> Vec<&'a Grant> {
    match (applied.entry.map(|entry| &entry.command), applied.response) {
        (Some(Command::Grant(grants)), Ok(Reply::Granted { refused })) => grants
            .iter()
            .filter(|grant| refused.iter().all(|(attempt, _)| *attempt != grant.attempt))
            .collect(),
        _ => Vec::new(),
    }
}

fn preemption(applied: &Applied<'_>) -> Option<Preemption> {
    let Command::Preempt(preemption) = &applied.entry?.command else { return None };
    let is_taken = matches!(applied.response, Ok(Reply::Granted { refused }) if refused.is_empty());
    is_taken.then(|| serde_json::to_value(preemption).and_then(serde_json::from_value).unwrap())
}

fn holds_resources(job: &&Job) -> bool {
    matches!(job.state, State::Running | State::Completing) && job.array.is_none()
}

impl ExpectedAllocations {
    pub(super) fn new(setup: &Setup) -> Self {
        let (pending, claims, granted, held, shares, freed) = Default::default();
        let graph = setup.graph.clone();
        let outcomes = Outcomes::new(setup.harms_nodes);
        Self { graph, pending, claims, granted, held, shares, freed, outcomes }
    }

    pub(crate) fn quarantined(&self) -> impl Iterator<Item = JobId> {
        let shares =
            self.shares.iter().filter(|(_, (state, _))| matches!(state, SsdShareState::Quarantined(_)));
        shares.map(|(id, _)| id.attempt.job)
    }

    pub(crate) fn has_finished(&self, job: JobId) -> bool {
        self.outcomes.finished.contains(&job)
    }

    /// Since when an attempt has been pending. An array's elements wait as the array.
    pub(super) fn pending_since(&self, job: &Job) -> Option<u64> {
        let array = job.element.filter(|_| job.attempt().number == 1).map(|element| element.array);
        let as_array = || self.pending.get(&Attempt { job: array?, number: 1 });
        self.pending.get(&job.attempt()).or_else(as_array).copied()
    }

    pub(super) fn follow(&mut self, applied: &Applied<'_>, ground_truth: &GroundTruth) -> Steps {
        let ledger = applied.ledger;
        let mut steps = Steps::new();
        let lost = self.outcomes.note_command(applied, &self.held);
        if let Some(Preemption { grant, victims }) = preemption(applied) {
            let node = victims.first().and_then(|victim| self.held.get(victim)?.keys().next().copied());
            steps.push((TriggerPoint::Preemption, node));
            self.outcomes.note_victims(victims);
            self.claims.insert(grant.attempt, grant);
        }
        let mut offered =
            BTreeMap::from_iter(grants(applied).into_iter().map(|grant| (grant.attempt, grant)));
        for job in ledger.active_jobs(None).filter(holds_resources) {
            let attempt = job.attempt();
            if self.held.contains_key(&attempt) {
                continue;
            }
            match offered.remove(&attempt).cloned().or(self.claims.remove(&attempt)) {
                Some(grant) => self.open(ledger, job, &grant.resources),
                None => require!(OneRecord, false, "{attempt} runs, and no entry has granted it"),
            }
            steps.push((TriggerPoint::Grant, job.nodes.first().copied()));
        }
        require!(OneRecord, offered.is_empty(), "{:?} were granted, and did not start", offered.keys());
        self.release_nodes(ledger, &lost, ground_truth, &mut steps);
        self.release_shares(ledger, ground_truth, &mut steps);
        self.outcomes.judge(applied, &self.granted, ground_truth);

        let pending = ledger.active_jobs(None).filter(|job| job.state == State::Pending);
        let since = |job: &Job| (job.attempt(), self.pending_since(job).unwrap_or(applied.index));
        self.pending = pending.map(since).collect();
        steps
    }

    fn open(&mut self, ledger: &Ledger, job: &Job, resources: &[ResourceUnits]) {
        let attempt = job.attempt();
        let graph = &self.graph;
        trace::count("attempts granted");
        require!(
            HeldOnce,
            self.pending_since(job).is_some(),
            "{attempt} was granted while it was not pending"
        );
        let mut nodes = BTreeMap::<_, Vec<_>>::new();
        for &units in resources {
            match graph.ancestors(units.vertex).find(|vertex| ledger.nodes().contains_key(vertex)) {
                Some(node) => nodes.entry(node).or_default().push(units),
                None => {
                    let id =
                        SsdShareId { attempt, rack: graph.rack_of(units.vertex).expect("SSDs are in racks") };
                    self.shares.entry(id).or_insert((SsdShareState::InUse, Vec::new())).1.push(units);
                }
            }
        }
        for (id, node) in nodes.keys().map(|id| (id, &ledger.nodes()[id])) {
            let name = graph[*id].name();
            let is_usable = node.is_up() && node.drained.is_none() && !node.is_suspect;
            require!(HeldOnce, is_usable, "{attempt} was granted {name}, which is down, suspect or drained");
            require!(OneRecord, node.attempts().contains(&attempt), "{attempt} lacks {name} of its grant");
        }
        let is_whole = job.held_nodes().eq(nodes.keys().copied()) && job.nodes.iter().eq(nodes.keys());
        require!(
            OneRecord,
            is_whole,
            "{attempt} has the nodes {:?}, and was granted {resources:?}",
            job.nodes
        );
        let is_first = self.granted.insert(attempt, nodes.keys().copied().collect()).is_none();
        require!(HeldOnce, is_first, "{attempt} was granted twice");
        self.held.insert(attempt, nodes);
    }

    fn release_nodes(
        &mut self,
        ledger: &Ledger,
        lost: &[VertexId],
        ground_truth: &GroundTruth,
        steps: &mut Steps,
    ) {
        self.held.retain(|&attempt, nodes| {
            let job = ledger.job(attempt.job).ok().filter(|job| job.attempt() == attempt);
            let kept = BTreeSet::from_iter(job.iter().flat_map(|job| job.held_nodes()));
            let is_active = job.filter(holds_resources).is_some();
            require!(NoLeak, is_active || kept.is_empty(), "{attempt} has finished, and holds {kept:?}");
            require!(
                OneRecord,
                kept.iter().all(|node| nodes.contains_key(node)),
                "{attempt} has gained a node"
            );
            for (node, _) in nodes.extract_if(.., |node, _| !kept.contains(node)) {
                let runs = ground_truth.tasks.get(&(node, attempt)).is_some_and(|task| task.end().is_none());
                let name = self.graph[node].name();
                require!(HeldOnce, !runs || lost.contains(&node), "{attempt} gave up {name}, and runs there");
                steps.extend(kept.first().map(|&other| (TriggerPoint::PartialRelease, Some(other))));
            }
            is_active
        });
    }

    fn release_shares(&mut self, ledger: &Ledger, ground_truth: &GroundTruth, steps: &mut Steps) {
        self.shares.retain(|id @ SsdShareId { attempt, .. }, (state, resources)| {
            let now = ledger.ssd_shares().get(id).map(|share| &share.state);
            let nodes = self.held.get(attempt);
            let is_needed = nodes.is_some_and(|nodes| !nodes.is_empty());
            require!(
                NoLeak,
                is_needed == (now == Some(&SsdShareState::InUse)),
                "the SSD of {attempt} is {now:?}"
            );
            match now {
                None => {
                    let is_there = ground_truth.directories.contains(id);
                    require!(NoLeak, !is_there, "the SSD of {attempt} was released with its directory on it");
                    steps.push((TriggerPoint::Teardown, None));
                }
                Some(SsdShareState::TearingDown) => {
                    require!(NoLeak, nodes.is_some(), "{attempt} has finished, and still holds SSD")
                }
                Some(SsdShareState::Quarantined(_)) if !matches!(state, SsdShareState::Quarantined(_)) => {
                    trace::count("shares quarantined")
                }
                Some(SsdShareState::Freed) => {
                    self.freed.insert(*id);
                    resources.clear();
                }
                Some(_) => {}
            }
            now.inspect(|now| state.clone_from(now)).is_some()
        });
        require!(
            NoLeak,
            self.shares.keys().eq(ledger.ssd_shares().keys()),
            "the ledger has a share that no grant made"
        );
    }
}
