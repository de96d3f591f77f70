//! A ledger restored from an old copy, and how it comes to agree with agents that have gone on since.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::bookings::FOR_GOOD;
use super::{EventLog, Job, Ledger, Refusal, SsdShare, SsdShareId, SsdShareState};
use crate::agent::{Progress, Stage};
use crate::graph::VertexId;
use crate::job::{Attempt, JobId, Outcome, State};
use crate::time::Timestamp;

/// Scripts read job ids as JSON numbers, which are exact up to twice this.
const MAX_FIRST_JOB: u64 = 1 << 52;

/// The last restore, and what is still in doubt after it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Incarnation {
    since: Timestamp,
    /// An agent that has seen only earlier orders knows nothing of the restore.
    pub(super) index: u64,
    /// Nodes that count as up, but may still run what the ledger never heard of.
    pub(super) unheard: BTreeSet<VertexId>,
    /// Racks whose storage may have such jobs' directories.
    unswept: BTreeSet<VertexId>,
    /// Attempts that may have ended since the copy was made, and so are never launched.
    pub(super) inherited: BTreeSet<Attempt>,
}

/// An admin's choices for a restore.
#[derive(Clone, Copy, Debug, Default)]
pub struct Restore {
    /// In place of the time in microseconds.
    pub next_job: Option<JobId>,
    /// Whether jobs that had not started may start, although they may have run since.
    pub run_pending: bool,
}

#[derive(Debug)]
pub struct Restored {
    pub next_job: JobId,
    pub held: Vec<JobId>,
    /// How many jobs held resources.
    pub running: usize,
}

impl Ledger {
    /// When the cluster was last restored; zero if it never was.
    pub fn incarnation(&self) -> Timestamp {
        self.incarnation.since
    }

    /// Makes an old copy the start of a new incarnation.
    ///
    /// Nothing here tells how far job ids and log indexes had got, nor whether this copy was restored before.
    /// So both go on from the time in microseconds, which they cannot have outrun.
    pub fn reincarnate(
        &mut self,
        now: Timestamp,
        last_server: u64,
        choices: Restore,
    ) -> Result<Restored, String> {
        let graph = self.graph().map_err(|_| "it is from before the cluster had an inventory")?.clone();
        let fresh = now.0.saturating_mul(1000);
        let next_job = choices.next_job.unwrap_or(JobId(fresh));
        if fresh <= self.index.max(self.last_job) || fresh > MAX_FIRST_JOB {
            return Err("this host's clock is far ahead, or behind an earlier restore; set it right".into());
        }
        if !(self.last_job + 1..=MAX_FIRST_JOB).contains(&next_job.0) {
            return Err(format!("the next job id must be between {} and {MAX_FIRST_JOB}", self.last_job + 1));
        }
        (self.index, self.last_job, self.now) = (fresh, next_job.0 - 1, self.now.max(now));
        self.revocations.skip_to(fresh, last_server);
        // Any of them may have been revoked since.
        self.tokens.revoke_all();
        let running = self.active.values().filter(|job| job.active.is_some() && !job.spec.is_external());
        self.incarnation = Incarnation {
            since: now,
            index: fresh,
            unheard: self.nodes.iter().filter(|(_, node)| node.is_up()).map(|(&id, _)| id).collect(),
            unswept: self.nodes.keys().filter_map(|&node| graph.rack_of(node)).collect(),
            inherited: running.map(Job::attempt).collect(),
        };
        for id in Vec::from_iter(self.nodes.keys().copied()) {
            self.touch(id, |_| true);
            self.mark(id);
        }
        // Kubernetes knows which pods have run.
        let is_due = |job: &&Job| {
            matches!(job.state, State::Waiting | State::Pending)
                && !choices.run_pending
                && job.spec.gang().is_none()
        };
        let held: Vec<_> = self.active.values().filter(is_due).map(|job| job.id).collect();
        for &id in held.iter() {
            self.hold_in_doubt(id);
        }
        self.settle();
        self.reset_journal();
        self.events.clear();
        self.event_log = EventLog::starting_after(fresh);
        Ok(Restored { next_job, held, running: self.incarnation.inherited.len() })
    }

    pub(super) fn hold_in_doubt(&mut self, id: JobId) {
        self.set_held(id, true, "held by a restore, because it may have run already".into());
    }

    /// An agent that is told to stop an attempt which it does not have reports it clean, and nothing else.
    pub(super) fn end_if_forgotten(&mut self, node: VertexId, attempt: Attempt, progress: &Progress) {
        let is_blank = *progress == Progress { stage: Stage::Cleaned, ..Progress::default() };
        if is_blank && self.incarnation.inherited.contains(&attempt) {
            let reason =
                format!("{} did not have it after a restore, so its result is lost", self.name(node));
            self.set_outcome(attempt, Outcome::NodeLost, Some(reason));
        }
    }

    /// A node has joined. An attempt that all its nodes still run is an ordinary one again.
    pub(super) fn receive_report(&mut self, id: VertexId) {
        if !self.incarnation.unheard.remove(&id) {
            return;
        }
        self.touch(id, |_| true);
        let Incarnation { unheard, inherited, .. } = &mut self.incarnation;
        let jobs = self.nodes.get(&id).into_iter().flat_map(|node| &node.attempts);
        for job in jobs.filter_map(|attempt| self.active.get(&attempt.job)) {
            if job.state == State::Running && job.held_nodes().all(|node| !unheard.contains(&node)) {
                inherited.remove(&job.attempt());
            }
        }
    }

    /// Whether a node's agent has joined this incarnation, and is not lost.
    pub fn has_joined(&self, id: VertexId) -> bool {
        self.nodes.get(&id).is_some_and(|node| node.is_up()) && !self.incarnation.unheard.contains(&id)
    }

    /// For each rack whose storage has yet to be looked at, the name and address of a node that could look.
    pub fn sweepers(&self) -> Vec<(String, String)> {
        let (Ok(graph), false) = (self.graph(), self.incarnation.unswept.is_empty()) else {
            return Vec::new();
        };
        let joined = self.nodes.keys().copied().filter(|&id| self.has_joined(id));
        let by_rack: BTreeMap<_, _> = joined.filter_map(|id| Some((graph.rack_of(id)?, id))).collect();
        let nodes = self.incarnation.unswept.iter().filter_map(|rack| by_rack.get(rack));
        nodes.filter_map(|&id| Some((self.name(id), self.nodes.get(&id)?.address.clone()?))).collect()
    }

    /// Quarantines the directories on a node's rack that no job holds, until the whole rack has joined.
    pub(super) fn sweep(&mut self, node: VertexId, found: &[Attempt]) -> Result<(), Refusal> {
        let graph = self.graph()?.clone();
        let Some(rack) = graph.rack_of(node).filter(|rack| self.incarnation.unswept.remove(rack)) else {
            return Ok(());
        };
        let near = self.nodes.keys().copied().filter(|&id| graph.rack_of(id) == Some(rack));
        let suspects: BTreeSet<_> = near.filter(|&id| !self.has_joined(id)).collect();
        for &attempt in found {
            if let Entry::Vacant(stray) = self.ssd_shares.entry(SsdShareId { attempt, rack }) {
                let state = SsdShareState::Quarantined("it was left by a job from before a restore".into());
                let suspects = suspects.clone();
                stray.insert(SsdShare {
                    state,
                    resources: Vec::new(),
                    interval: FOR_GOOD,
                    setup_node: None,
                    suspects,
                });
                self.pass_over(attempt);
            }
        }
        self.review_shares_near(node);
        Ok(())
    }

    /// An attempt is known to have started, so its job's next one needs another number.
    fn pass_over(&mut self, Attempt { job: id, number }: Attempt) {
        self.bear(id);
        let waits =
            |job: &&mut Job| job.state <= State::Pending && job.array.is_none() && job.attempt <= number;
        let Some(job) = self.active.get_mut(&id).filter(waits) else { return };
        let is_first = std::mem::replace(&mut job.attempt, number.saturating_add(1)) == 1;
        if let Some(element) = job.element.filter(|_| is_first) {
            self.element_started(element);
        }
        self.note(id, format!("attempt {number} was started before the restore"));
        self.update_pending(id);
    }
}
