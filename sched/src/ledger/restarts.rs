//! Restarts: a running job gets its next attempt on the resources that it has, and never enters the queue.
//!
//! A fault or a resize begins a [`Restart`], which orders the attempt's nodes to stop. They stay the job's when they
//! have cleaned up. `places.rs` fills the places of lost nodes meanwhile. Once nothing of the attempt can run
//! any more and every place has a node, one entry swaps the nodes and begins the next attempt.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::attempts::MAX_LOSSES;
use super::places::Place;
use super::records::NodeAllocation;
use super::timeline::{AttemptTimes, YOUNG};
use super::{Job, Ledger, StateChange};
use crate::agent::{Progress, Stage};
use crate::graph::VertexId;
use crate::job::{Abort, Attempt, Cause, JobId, Outcome, StartCause, State};

use crate::time::Timestamp;

/// A restart that is under way. Its job is still running.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Restart {
    cause: StartCause,
    pub(super) reason: String,
    /// How the job ends if it has no restart left. A lost node clears it, because tasks often fail only because
    /// another node has died, and before that is known.
    failure: Option<Abort>,
    /// The nodes of the next attempt, in the order of their ranks.
    pub(super) places: Vec<Place>,
    /// When the job stops waiting for a lost node's replacement or lease.
    deadline: Timestamp,
    /// Whether the allocator has found no node for the vacant places, so that the job goes on without them.
    pub(super) shrinks: bool,
}

impl Job {
    pub(super) fn restart(&self) -> Option<&Restart> {
        self.active.as_ref()?.restart.as_deref()
    }

    pub fn is_restarting(&self) -> bool {
        self.restart().is_some()
    }

    pub(super) fn restart_mut(&mut self) -> Option<&mut Restart> {
        self.active.as_mut()?.restart.as_deref_mut()
    }

    fn has_restarts_left(&self) -> bool {
        self.timeline.as_ref().map_or(0, |timeline| timeline.restarts) < self.spec.recovery.restarts
    }

    /// Whether the job's restart waits for something that may never come: a node, or the end of a lease.
    fn may_wait_for_ever(&self, restart: &Restart) -> bool {
        !self.cut_offs.is_empty() || (restart.has_vacancy() && !restart.shrinks)
    }
}

impl Restart {
    pub(super) fn has_vacancy(&self) -> bool {
        self.places.iter().any(|place| place.node.is_none())
    }
}

impl Ledger {
    /// The job of `attempt` if that is running, and may be restarted. One from a backup may have been already.
    pub(super) fn restartable(&self, attempt: Attempt) -> Option<&Job> {
        let job = self.active.get(&attempt.job).filter(|job| job.attempt() == attempt)?;
        let is_running = job.state == State::Running && job.active.is_some();
        Some(job).filter(|_| is_running && !self.incarnation.inherited.contains(&attempt))
    }

    /// Begins a restart, unless one is under way.
    pub(super) fn begin_restart(&mut self, attempt: Attempt, cause: StartCause, reason: String) {
        let Some(job) = self.restartable(attempt).filter(|job| !job.is_restarting()) else { return };
        let places = self.places_of(job);
        self.note_interruption(attempt, Duration::ZERO);
        self.add_job_event(attempt.job, format!("stopping attempt {}: {reason}", attempt.number));
        let deadline = Timestamp::NEVER;
        if let Some(active) = self.active_attempt_mut(attempt) {
            active.restart =
                Some(Box::new(Restart { cause, reason, failure: None, places, deadline, shrinks: false }));
        }
        self.restarting.insert(attempt.job);
        self.set_watchdog_wait(attempt, None);
        self.notify_agents(attempt);
        self.changes.push(StateChange::Job(attempt.job));
    }

    /// Restarts a job that replaces lost nodes, and vacates the place of the node `lost`, if there is one. Returns
    /// false if the attempt must end as `node-lost` instead.
    pub(super) fn restart_after_loss(
        &mut self,
        attempt: Attempt,
        lost: Option<VertexId>,
        reason: &str,
    ) -> bool {
        let now = self.now;
        let Some(job) = self.restartable(attempt).filter(|job| job.spec.replaces_nodes()) else {
            return false;
        };
        let is_young = job.active.as_ref().is_some_and(|active| active.ran(now) < YOUNG);
        // A lost node could go on staging in, over what later attempts write.
        let is_staging_in = lost.is_some_and(|node| self.is_staging_in(job, node));
        if (is_young && job.losses + 1 >= MAX_LOSSES) || is_staging_in {
            return false;
        }

        if job.is_restarting() {
            self.add_job_event(attempt.job, reason.to_owned());
        }
        self.begin_restart(attempt, StartCause::NodeLost, reason.to_owned());
        if let Some(restart) = self.current_job_mut(attempt).and_then(Job::restart_mut)
            && restart.cause != StartCause::NodeLost
        {
            restart.cause = StartCause::NodeLost;
            restart.reason = reason.to_owned();
            restart.failure = None;
        }
        if let Some(node) = lost {
            self.vacate(attempt, node);
        }
        true
    }

    /// Takes a node out of its place in a restart, and starts the wait for another.
    pub(super) fn vacate(&mut self, attempt: Attempt, node: VertexId) {
        let deadline = self.now.after(Some(self.settings.replace_wait()));
        let Some(active) = self.active_attempt_mut(attempt) else { return };
        let Some(restart) = &mut active.restart else { return };
        for place in restart.places.iter_mut().filter(|place| place.node == Some(node)) {
            place.node = None;
            restart.shrinks = false;
        }
        restart.deadline = restart.deadline.min(deadline).min(active.interval.end);
        self.changes.push(StateChange::RulesChanged);
    }

    /// Ends an attempt whose tasks have failed or hung. A job that restarts in place first only stops them, since
    /// its nodes' health decides what follows.
    pub(super) fn fail_tasks(&mut self, attempt: Attempt, failure: Abort) {
        if self.restartable(attempt).is_none_or(|job| !job.spec.restarts_in_place()) {
            return self.end_with(attempt, failure);
        }
        let is_hung = failure.cause == Some(Cause::Watchdog);
        let cause = if is_hung { StartCause::Watchdog } else { StartCause::TaskFailed };
        self.begin_restart(attempt, cause, failure.reason.clone());
        if let Some(restart) = self.current_job_mut(attempt).and_then(Job::restart_mut) {
            restart.failure = Some(failure);
        }
    }

    fn end_with(&mut self, attempt: Attempt, Abort { outcome, reason, cause, exit_code }: Abort) {
        if let Some(job) = self.current_job_mut(attempt).filter(|job| job.outcome.is_none()) {
            job.cause = cause;
            job.exit_code = exit_code.or(job.exit_code);
        }
        self.set_outcome(attempt, outcome, Some(reason));
    }

    /// Acts on a node's request to end an attempt.
    pub(super) fn apply_abort(
        &mut self,
        attempt: Attempt,
        node: VertexId,
        abort: &Abort,
        is_blameless: bool,
    ) {
        let abort = Abort { reason: format!("{}: {}", self.name(node), abort.reason), ..abort.clone() };
        let is_restarting = self.restartable(attempt).is_some_and(|job| job.is_restarting());
        let is_failure_of_tasks = matches!(abort.cause, None | Some(Cause::OutOfMemory | Cause::RankLeft));
        match abort.outcome {
            Outcome::NodeLost if self.restart_after_loss(attempt, None, &abort.reason) => {}
            _ if is_blameless && self.restart_after_loss(attempt, Some(node), &abort.reason) => {}
            // Tasks that are being stopped fail in many ways.
            Outcome::Failed if is_restarting && !is_blameless => {}
            Outcome::Failed if is_failure_of_tasks && !is_blameless => self.fail_tasks(attempt, abort),
            _ => {
                self.requeue_if(attempt, is_blameless);
                self.end_with(attempt, abort);
            }
        }
    }

    /// Keeps a node that has cleaned up for a restart, unless it has no place in the next attempt.
    pub(super) fn keep_cleaned_node(&mut self, attempt: Attempt, node: VertexId, progress: &Progress) {
        let Some(job) = self.active.get(&attempt.job) else { return };
        if let Some(error) = &progress.node_error {
            if !job.spec.replaces_nodes() {
                let reason = format!("it cannot restart on {}: {error}", self.name(node));
                return self.set_outcome(attempt, Outcome::Failed, Some(reason));
            }
            self.vacate(attempt, node);
        }
        self.release_unplaced_nodes(attempt);
    }

    /// Releases the nodes that have cleaned up, and that have no place in the next attempt.
    pub(super) fn release_unplaced_nodes(&mut self, attempt: Attempt) {
        let is_external = self.is_external(attempt);
        let Some(active) = self.active_attempt_mut(attempt) else { return };
        let Some(restart) = &active.restart else { return };
        let placed = BTreeSet::from_iter(restart.places.iter().filter_map(|place| place.node));
        let is_done = |allocation: &NodeAllocation| is_external || allocation.stage == Stage::Cleaned;
        let unplaced =
            active.nodes.iter().filter(|(node, allocation)| is_done(allocation) && !placed.contains(node));
        for node in Vec::from_iter(unplaced.map(|(&node, _)| node)) {
            self.release_node(attempt, node);
        }
    }

    /// Gives up the spares and the restart of an attempt that has got an outcome. Nodes that have cleaned up will
    /// report nothing more, so they are released here.
    pub(super) fn abandon_restart(&mut self, attempt: Attempt) {
        self.restarting.remove(&attempt.job);
        self.amendable.remove(&attempt.job);
        self.set_watchdog_wait(attempt, None);
        let Some(active) = self.active_attempt_mut(attempt) else { return };
        let was_restarting = active.restart.take().is_some();
        let spares = Vec::from_iter(active.spares.keys().copied());
        let has_no_nodes = active.nodes.is_empty();
        let cleaned = active.nodes.iter().filter(|(_, allocation)| allocation.stage == Stage::Cleaned);
        let cleaned = Vec::from_iter(cleaned.map(|(&node, _)| node).filter(|_| was_restarting));
        for spare in spares {
            self.release_spare(attempt, spare);
        }
        for node in cleaned {
            self.release_node(attempt, node);
        }
        if was_restarting && has_no_nodes {
            self.tear_down_ssd_shares(attempt.job);
            self.finish_if_released(attempt.job);
        }
    }

    pub fn is_any_job_restarting(&self) -> bool {
        !self.restarting.is_empty()
    }

    /// The earliest time at which a restart stops waiting.
    pub(super) fn next_restart_deadline(&self) -> Option<Timestamp> {
        let jobs = self.restarting.iter().filter_map(|id| self.active.get(id));
        let waiting = jobs.filter_map(|job| job.restart().filter(|restart| job.may_wait_for_ever(restart)));
        waiting.map(|restart| restart.deadline).min()
    }

    /// Takes each restart as far as it can go.
    pub(super) fn review_restarts(&mut self) {
        for id in self.restarting.clone() {
            self.fill_places_with_spares(id);
            self.review_restart(id);
        }
    }

    fn review_restart(&mut self, id: JobId) {
        let Some(job) = self.active.get(&id) else { return };
        let (Some(active), Some(restart)) = (&job.active, job.restart()) else { return };
        let attempt = job.attempt();
        if self.restartable(attempt).is_none() {
            let reason = "it was restarting when the backup was made".into();
            return self.set_outcome(attempt, Outcome::NodeLost, Some(reason));
        }
        if job.may_wait_for_ever(restart) {
            if self.now >= restart.deadline {
                let outcome =
                    if self.now >= active.interval.end { Outcome::Timeout } else { Outcome::NodeLost };
                let reason = format!("{}, and it could not be replaced in time", restart.reason);
                self.set_outcome(attempt, outcome, Some(reason));
            }
            return;
        }
        let has_stopped = active.nodes.values().rev().all(|allocation| allocation.stage == Stage::Cleaned);
        if !has_stopped && !job.spec.is_external() {
            return;
        }
        if let Some(failure) = self.final_failure(job, restart) {
            return self.end_with(attempt, failure);
        }
        // A silent newcomer is waited for, until it answers again or is lost.
        let newcomers = restart.places.iter().filter_map(|place| place.node);
        if newcomers.filter(|node| active.spares.contains_key(node)).all(|node| self.is_usable(node)) {
            self.begin_next_attempt(attempt);
        }
    }

    /// How a job ends whose tasks have failed, if it cannot be restarted.
    fn final_failure(&self, job: &Job, restart: &Restart) -> Option<Abort> {
        let mut failure = restart.failure.clone()?;
        let is_unhealthy = |id: &VertexId| self.nodes.get(id).is_some_and(|node| node.has_failed_health());
        if !job.has_restarts_left() {
            if job.spec.recovery.restarts > 0 {
                failure.reason += &format!("; it has used its {} restarts", job.spec.recovery.restarts);
            }
        } else {
            let node = job.allocated_nodes().find(is_unhealthy)?;
            failure.reason += &format!("; {} has failed its health check", self.name(node));
        }
        Some(failure)
    }

    /// Ends a restart: records the attempt that has stopped, and begins the next one on the nodes of the places.
    fn begin_next_attempt(&mut self, last: Attempt) {
        let id = last.job;
        self.drop_vacant_places(last);
        self.release_unplaced_nodes(last);
        self.restarting.remove(&id);
        let Some(restart) = self.active_attempt_mut(last).and_then(|active| active.restart.take()) else {
            return;
        };
        let swaps = self.describe_swaps(&restart.places);
        self.record_restarted_attempt(id, &restart);

        let now = self.now;
        let Some(job) = self.active.get_mut(&id) else { return };
        job.attempt += 1;
        job.exit_code = None;
        job.used = None;
        job.steps.clear();
        job.timeline_mut().cause = (restart.cause, restart.reason + &swaps);
        job.nodes = restart.places.iter().filter_map(|place| place.node).collect();
        job.slots = restart.places.iter().map(|place| place.tasks).sum();
        let next = job.attempt();
        let nodes = job.nodes.clone();
        let Some(active) = &mut job.active else { return };
        let mut allocations = BTreeMap::new();
        for (node, place) in nodes.iter().zip(restart.places) {
            let survivor = active.nodes.remove(node).map(|allocation| allocation.resources);
            let resources = survivor.or_else(|| active.spares.remove(node)).unwrap_or_default();
            allocations
                .insert(*node, NodeAllocation { resources, ranks: place.ranks, ..NodeAllocation::default() });
        }
        active.nodes = allocations;
        active.launched = false;
        active.has_ended_node = false;
        active.signals.clear();
        let used = active.times.launched.map_or(Duration::ZERO, |launched| now.since(launched));
        active.times = AttemptTimes {
            restarted: Some(now),
            launched: job.spec.is_external().then_some(now),
            interrupted: None,
            elapsed: active.times.elapsed + used,
            ..active.times
        };

        for &node in &nodes {
            self.edit_node(node, |node| {
                node.attempts.remove(&last);
                node.spare_for.remove(&id);
                node.attempts.insert(next)
            });
        }
        self.describe_nodes(id, self.nodelist(&nodes));
        self.pass_on_ssd_shares(id, &nodes);
        self.update_size(id);
        self.update_granted(id);
        self.add_job_event(id, format!("attempt {} granted {}{swaps}", next.number, self.nodelist(&nodes)));
        self.changes.extend([StateChange::Job(id), StateChange::RulesChanged]);
    }

    /// Puts an attempt that a restart has stopped in the accounting records and in its job's timeline.
    fn record_restarted_attempt(&mut self, id: JobId, restart: &Restart) {
        let now = self.now;
        let Some(job) = self.active.get_mut(&id) else { return };
        let Some(active) = job.active.take() else { return };
        let outcome = match restart.cause {
            StartCause::NodeLost => Outcome::NodeLost,
            StartCause::Resized => Outcome::Completed,
            _ => Outcome::Failed,
        };
        let cause = restart.failure.as_ref().and_then(|failure| failure.cause);
        let exit_code = restart.failure.as_ref().and_then(|failure| failure.exit_code.or(job.exit_code));
        let mut ended = job.clone();
        ended.outcome = Some(outcome);
        ended.reason = Some(restart.reason.clone());
        ended.cause = cause;
        ended.exit_code = exit_code;

        job.add_to_timeline(&active, now);
        if active.ran(now) >= YOUNG {
            job.losses = 0;
        }
        job.losses += u8::from(restart.cause == StartCause::NodeLost);
        job.timeline_mut().restarts += u32::from(restart.failure.is_some());
        let restarted = active.times.restarted;
        job.active = Some(active);
        self.record_attempt(&ended, restarted, false);
    }

    /// Says which nodes take the places of which, as in `; node4 replaces node1`. It is empty if none do.
    fn describe_swaps(&self, places: &[Place]) -> String {
        let swaps = places.iter().filter_map(|place| place.node.zip(place.previous));
        let (new, old): (Vec<_>, Vec<_>) = swaps.filter(|(new, old)| new != old).unzip();
        if new.is_empty() {
            return String::new();
        }
        format!("; {} in place of {}", self.nodelist(&new), self.nodelist(&old))
    }

    /// Says what a job's restart is waiting for, or returns `None` if the job is not restarting.
    pub fn describe_restart(&self, job: &Job) -> Option<String> {
        let restart = job.restart()?;
        let vacant = restart.places.iter().filter(|place| place.node.is_none()).count();
        let waits_for = if vacant > 0 && !restart.shrinks {
            format!("it waits for {vacant} of its nodes to be replaced")
        } else if !job.cut_offs.is_empty() {
            self.describe_cut_offs(job)
        } else {
            "its tasks are being stopped".to_owned()
        };
        Some(format!("restarting: {}; {waits_for}", restart.reason))
    }

    /// Checks the places of restarts, and the indexes of spares and restarts.
    pub(super) fn audit_restarts(&self) -> Vec<String> {
        let mut found = Vec::new();
        let mut restarting = BTreeSet::new();
        let mut spares = BTreeSet::new();
        for job in self.running_jobs() {
            let Some(active) = &job.active else { continue };
            spares.extend(active.spares.keys().map(|&node| (node, job.id)));
            let Some(restart) = job.restart() else { continue };
            restarting.insert(job.id);
            let mut placed = BTreeSet::new();
            let is_held = |node| active.nodes.contains_key(&node) != active.spares.contains_key(&node);
            let mut nodes = restart.places.iter().filter_map(|place| place.node);
            if job.state != State::Running || !nodes.all(|node| is_held(node) && placed.insert(node)) {
                found.push(format!("job {} would restart on a node that it does not hold once", job.id));
            }
        }
        let listed =
            self.nodes.iter().flat_map(|(&id, node)| node.spare_for.iter().map(move |&job| (id, job)));
        if restarting != self.restarting || spares != listed.collect() {
            found.push("the jobs that restart or have spares are not the ones that are watched".into());
        }
        found
    }
}
