//! The life of an attempt: it is granted, its nodes report progress, it gets an outcome, and its resources
//! are released node by node. The job is then requeued or finished.

use std::collections::BTreeMap;

use super::records::{ActiveAttempt, Details, NodeAllocation, RequeuePolicy};
use super::timeline::{AttemptTimes, YOUNG};
use super::{AccountingRecord, Grant, Job, Ledger, StateChange, Subject};
use crate::agent::{Progress, Stage};
use crate::graph::{Amounts, Graph, ResourceUnits, VertexId};
use crate::job::Cause;
use crate::job::Repeats;
use crate::job::{Abort, Attempt, JobId, JobKind, OnNodeLoss, Outcome, Spec, StartCause, State};
use crate::matcher::{Change, ResourceState};
use crate::policy::RunningTotals;
use crate::text::hostlist;
use crate::text::units::format_duration;
use crate::time::{Interval, StartTime, Timestamp};
use crate::version::Version;

/// A job is given up once this many of its attempts in a row have lost a node while they were young, because the
/// job is probably what kills them.
pub(super) const MAX_LOSSES: u8 = 10;
/// The most events that a job's record keeps. Later events go only to the cluster's event log.
const MAX_EVENTS: usize = 100;

impl Ledger {
    /// Adds an event to a job's history and to the cluster's event log.
    pub(super) fn add_job_event(&mut self, id: JobId, text: String) {
        self.event_log.record(Subject::Job(id), text.clone());
        let job = self.active.get_mut(&id).or_else(|| self.finished.get_mut(&id));
        if let Some(job) = job.filter(|job| job.events.len() < MAX_EVENTS) {
            job.events.push((self.now, text));
        }
    }

    /// Returns the active job that `attempt` belongs to, or `None` if `attempt` is not the job's current
    /// attempt.
    pub(super) fn current_job_mut(&mut self, attempt: Attempt) -> Option<&mut Job> {
        self.active.get_mut(&attempt.job).filter(|job| job.attempt == attempt.number)
    }

    /// Returns the state of `attempt`, or `None` if it has not started or has released all of its resources.
    pub(super) fn active_attempt_mut(&mut self, attempt: Attempt) -> Option<&mut ActiveAttempt> {
        self.current_job_mut(attempt)?.active.as_deref_mut()
    }

    /// Whether `attempt` belongs to an active job that agents do not run: an allocation without processes, or
    /// pods.
    pub(super) fn is_external(&self, attempt: Attempt) -> bool {
        self.active.get(&attempt.job).is_some_and(|job| job.spec.is_external())
    }

    /// Checks a grant against the given resource state and running totals, and returns the attempt that it
    /// would start. The check is needed because the allocator may have decided on a view that is now out of
    /// date.
    pub(super) fn validate_grant(
        &self,
        grant: &Grant,
        resource_state: &ResourceState,
        totals: &RunningTotals,
    ) -> Result<ActiveAttempt, String> {
        let job = self.grantable(grant.attempt).ok_or("it is not pending")?;
        let graph = resource_state.graph();
        let interval = Interval::allocated_until(self.now.after(job.spec.limit));
        resource_state.check(&grant.resources, StartTime::Now { until: interval.end })?;
        let (mut allocations, outside_nodes) = by_node(graph, &grant.resources);
        let size = Amounts::of(graph, &grant.resources);
        self.check_reservations(
            job.user,
            allocations.keys().copied(),
            StartTime::Now { until: interval.end },
        )?;
        if let Some(why) = self.limit_reached(&job, &size, totals) {
            return Err(why);
        }
        self.validate_pod_nodes(&job.spec, grant, &allocations)?;
        let mut task_slots = grant.task_slots.clone();
        task_slots.sort_by_key(|slots| self.rank_order(slots.node));
        for (node, ranks) in job.spec.lay_out(&task_slots)? {
            let allocation =
                allocations.get_mut(&node).ok_or("it has tasks on a node that it does not hold")?;
            allocation.ranks.push(ranks);
        }
        let tasks =
            allocations.values().flat_map(|allocation| &allocation.ranks).map(|ranks| ranks.count).sum();
        let is_spare = |_: &VertexId, allocation: &mut NodeAllocation| {
            job.spec.spares() > 0 && allocation.ranks.is_empty()
        };
        let spares = allocations
            .extract_if(.., is_spare)
            .map(|(node, allocation)| (node, allocation.resources))
            .collect();
        Ok(ActiveAttempt {
            interval,
            launched: job.spec.is_alone_on(allocations.len()),
            nodes: allocations,
            outside_nodes,
            size,
            stopped: None,
            grace: None,
            signals: Vec::new(),
            tasks,
            nodelist: String::new(),
            lease: self.lease_for(&job.spec),
            has_ended_node: false,
            tasks_per_node: Repeats::default(),
            cores_per_node: Repeats::default(),
            spares,
            restart: None,
            target_nodes: None,
            times: AttemptTimes::default(),
        })
    }

    /// The key by which a new attempt's nodes are ranked. From format version 2, it follows the topology even for
    /// nodes that were added later.
    fn rank_order(&self, node: VertexId) -> u32 {
        match self.graph() {
            Ok(graph) if self.version >= Version(2) && graph.contains(node) => graph.link(node).postorder,
            _ => node.0,
        }
    }

    /// Starts an attempt: books its resources, and gives its nodes new orders. An error changes nothing.
    pub(super) fn grant(&mut self, grant: &Grant) -> Result<(), String> {
        let resource_state = self.resource_state().map_err(|refusal| refusal.to_string())?;
        let mut active = self.validate_grant(grant, resource_state, &self.running_totals)?;
        let graph = resource_state.graph().clone();
        let attempt @ Attempt { job: id, number } = grant.attempt;
        if active.lease.is_some() {
            self.name_first_witnesses();
        }
        self.split_element(id);
        self.change_resources(Change::Booked(grant.resources.clone(), active.interval));
        let mut nodes: Vec<VertexId> = active.nodes.keys().copied().collect();
        nodes.sort_by_key(|&node| self.rank_order(node));
        // Only agents make SSD directories, so a job that they do not run gets no SSD share.
        if self.active.get(&id).is_some_and(|job| !job.spec.is_external()) {
            active.outside_nodes =
                self.add_to_ssd_shares(&graph, attempt, &nodes, active.outside_nodes, active.interval);
        }
        self.record_pod_nodes(grant);
        for &node in &nodes {
            self.edit_node(node, |node| node.attempts.insert(attempt));
        }
        for spare in active.spares.keys() {
            self.nodes.entry(*spare).and_modify(|node| _ = node.spare_for.insert(id));
        }
        let nodelist = self.nodelist(&nodes);
        self.add_job_event(id, format!("attempt {number} granted {nodelist}"));
        self.count_toward_limits(id, &active.size, true);
        self.charge(id, &active.size, true);
        let counts_slots = self.version() >= Version(2);
        let Some(job) = self.active.get_mut(&id) else { return Ok(()) };
        job.granted.clone_from(&grant.resources);
        if counts_slots {
            job.slots = grant.task_slots.iter().map(|slots| slots.count).fold(0, u32::saturating_add);
        }
        job.state = State::Running;
        job.nodes = nodes;
        job.started = Some(self.now);
        let is_launched = active.launched || job.spec.is_external();
        job.active = Some(Box::new(active));
        if job.spec.restarts_in_place() {
            job.timeline_mut();
        }
        if job.is_amendable() {
            self.amendable.insert(id);
        }
        self.allocated.insert((job.spec.urgency, id), job.user);
        self.allocations.insert_job(job);
        self.changes.extend([StateChange::Dequeued(id), StateChange::Job(id)]);
        self.dependency_triggers.push(id..=id);
        let submitted = job.submitted;
        if number == 1 {
            if let Some(element) = job.element {
                self.element_started(element);
            }
            self.record_wait(submitted);
        }
        self.describe_nodes(id, nodelist);
        if is_launched {
            self.note_launch(attempt);
        }
        self.post(self.active.get(&id).and_then(|job| self.begin_notice(job)));
        Ok(())
    }

    /// Works out the figures about a new attempt's nodes that all of their orders contain. `nodelist` names
    /// those nodes.
    pub(super) fn describe_nodes(&mut self, id: JobId, nodelist: String) {
        let (Some(job), Ok(graph)) = (self.active.get(&id), self.graph()) else { return };
        let tasks = job.slots();
        let cores = job.allocations().map(|(_, allocation)| allocation.cores(graph));
        let cores = (self.version >= Version(2)).then(|| Repeats::from_iter(cores));
        let Some(active) = self.active_attempt_mut(job.attempt()) else { return };
        active.nodelist = nodelist;
        active.tasks = tasks.iter().sum();
        if let Some(cores) = cores {
            active.tasks_per_node = tasks.into_iter().collect();
            active.cores_per_node = cores;
        }
    }

    /// Notes that an attempt's tasks have been told to start.
    fn note_launch(&mut self, attempt: Attempt) {
        if self.version < Version(2) {
            return;
        }
        let now = self.now;
        if let Some(active) = self.active_attempt_mut(attempt) {
            active.times.launched = Some(now);
        }
        for share in self.ssd_shares_of_mut(attempt.job) {
            share.is_ready = true;
        }
    }

    /// Adds a job's `size` to the totals that the limits of its queues and its array are checked against. If
    /// `is_added` is false, it subtracts the size instead.
    pub(super) fn count_toward_limits(&mut self, id: JobId, size: &Amounts, is_added: bool) {
        let Some(job) = self.active.get(&id) else { return };
        if is_added {
            self.running_totals.add((&job.spec, job.user), size);
        } else {
            self.running_totals.remove((&job.spec, job.user), size);
        }
        if let Some(array) = self.array_mut(job.element) {
            array.running = array.running.saturating_add_signed(if is_added { 1 } else { -1 });
        }
    }

    /// The names of `nodes` as a hostlist, such as `node[0-3]`.
    pub(super) fn nodelist(&self, nodes: &[VertexId]) -> String {
        hostlist::compress(&nodes.iter().map(|&node| self.name(node)).collect::<Vec<_>>())
    }

    /// Rebooks all of an attempt's resources, including its SSD shares, so that they are planned to be free
    /// at `end`.
    pub(super) fn move_end(&mut self, attempt: Attempt, end: Timestamp) {
        let Some(job) = self.active.get(&attempt.job) else { return };
        let Some(allocated) = self.allocated_job(job) else { return };
        let interval = Interval::allocated_until(end);
        self.release(allocated.resources.clone(), allocated.interval);
        self.change_resources(Change::Booked(allocated.resources, interval));
        if let Some(active) = self.active_attempt_mut(attempt) {
            active.interval = interval;
        }
        for share in self.ssd_shares_of_mut(attempt.job) {
            share.interval = interval;
        }
    }

    /// Gives an attempt its outcome, makes the job completing, and orders its nodes to stop. It does nothing
    /// if the attempt already has an outcome, so the first cause wins.
    pub(super) fn set_outcome(&mut self, attempt: Attempt, outcome: Outcome, reason: Option<String>) {
        let now = self.now;
        let Some(job) = self.current_job_mut(attempt).filter(|job| job.outcome.is_none()) else { return };
        if let Some(active) = &mut job.active {
            active.stopped = Some(now);
        }
        let text = match &reason {
            Some(reason) => format!("{outcome}: {reason}"),
            None => outcome.to_string(),
        };
        job.state = State::Completing;
        job.outcome = Some(outcome);
        job.reason = reason;
        if job.active.is_some() {
            self.stopping.insert(attempt.job);
        }
        self.add_job_event(attempt.job, text);
        self.notify_agents(attempt);
        self.changes.push(StateChange::Job(attempt.job));
        self.abandon_restart(attempt);
    }

    /// Has a job that is still running requeued after this attempt, if `is_requeued` is true.
    pub(super) fn requeue_if(&mut self, attempt: Attempt, is_requeued: bool) {
        if let Some(job) = self.current_job_mut(attempt).filter(|job| is_requeued && job.outcome.is_none()) {
            job.requeue_policy = RequeuePolicy::Once;
        }
    }

    /// Announces new orders for every node that `attempt` has not yet released.
    pub(super) fn notify_agents(&mut self, attempt: Attempt) {
        let Some(job) = self.current_job_mut(attempt) else { return };
        let nodes: Vec<VertexId> = job.allocated_nodes().collect();
        for node in nodes {
            self.notify_agent(node);
        }
    }

    /// Applies one node's report of its progress with an attempt. A repeated report, or a report about an
    /// earlier attempt, changes nothing.
    pub(super) fn apply_progress(&mut self, node: VertexId, attempt: Attempt, progress: &Progress) {
        if self.is_external(attempt) {
            return;
        }
        let Some(allocation) =
            self.active_attempt_mut(attempt).and_then(|active| active.nodes.get_mut(&node))
        else {
            return;
        };
        let has_just_ended = allocation.stage < Stage::Ended && progress.has_ended();
        allocation.stage = allocation.stage.max(progress.stage);
        allocation.is_silent = progress.is_silent;
        if let Some(job) = self.current_job_mut(attempt) {
            // A node's use is added only once, although later reports repeat it.
            if has_just_ended && let Some(used) = progress.used {
                job.used = Some(job.used.map_or(used, |total| total.and(used)));
            }
            job.record_steps(&progress.steps);
        }
        if let Some(abort) = &progress.abort {
            if abort.outcome == Outcome::NodeLost && has_just_ended {
                self.add_reboot_fault(node);
            }
            self.apply_abort(attempt, node, abort, progress.is_blameless);
        } else {
            self.requeue_if(attempt, progress.is_blameless);
        }
        self.follow_tasks(node, attempt, progress);
        if has_just_ended {
            self.delay_watchdog(attempt);
        } else if progress.is_silent {
            self.check_watchdog(attempt);
        }
        if progress.stage == Stage::Cleaned {
            self.apply_cleanup(node, attempt, progress);
        }
    }

    /// Starts an attempt's tasks once every node has prepared, and ends the attempt once they have ended.
    fn follow_tasks(&mut self, node: VertexId, attempt: Attempt, progress: &Progress) {
        let announces_ended_nodes = self.version >= Version(2);
        let Some(job) = self.current_job_mut(attempt) else { return };
        // The job has the exit code of an MPI rank that broke it, and not that of the ranks that were then killed.
        if job.cause != Some(Cause::RankLeft) || job.exit_code.is_none() {
            job.exit_code = job.exit_code.max(progress.exit_code);
        }
        if job.state != State::Running || job.is_restarting() {
            return;
        }

        let failure = job.exit_code.filter(|&code| code != 0);
        let ends_script = matches!(job.spec.kind, JobKind::Script { .. })
            && job.nodes.first() == Some(&node)
            && progress.has_ended();
        let Some(active) = job.active.as_deref_mut() else { return };
        // Nodes tend to report in order, so checking from the last node finds a straggler soonest.
        let all_reached = |stage| active.nodes.values().rev().all(|allocation| allocation.stage >= stage);
        let has_ended = ends_script || all_reached(Stage::Ended);
        if let Some(code) = failure
            && job.spec.restarts_in_place()
            && (has_ended || job.spec.recovery.restarts > 0)
        {
            let reason = format!("{}: a task exited with {code}", self.name(node));
            self.fail_tasks(attempt, Abort { exit_code: failure, ..Abort::new(Outcome::Failed, reason) });
        } else if has_ended {
            self.set_outcome(
                attempt,
                if failure.is_some() { Outcome::Failed } else { Outcome::Completed },
                None,
            );
        } else if !active.launched && all_reached(Stage::Prepared) {
            active.launched = true;
            self.note_launch(attempt);
            self.notify_agents(attempt);
        } else if announces_ended_nodes && progress.has_ended() && !active.has_ended_node {
            // Tell the other nodes, because their tasks may be waiting for this node's tasks at an MPI barrier.
            active.has_ended_node = true;
            self.notify_agents(attempt);
        }
    }

    /// Releases a node that has cleaned up after an attempt, unless the job restarts there.
    fn apply_cleanup(&mut self, node: VertexId, attempt: Attempt, progress: &Progress) {
        if let Some(error) = &progress.node_error {
            self.add_job_event(attempt.job, format!("{} drained: {error}", self.name(node)));
            self.drain_for_error(node, format!("job {}: {error}", attempt.job));
        }
        let Some(job) = self.current_job_mut(attempt) else { return };
        if job.is_restarting() {
            return self.keep_cleaned_node(attempt, node, progress);
        }
        // An agent cleans up a job that is still running only if the agent disagrees with the ledger.
        if job.outcome.is_none() {
            let reason = format!("{} left the job early", self.name(node));
            self.set_outcome(attempt, Outcome::NodeLost, Some(reason));
        }
        self.release_node(attempt, node);
    }

    /// Frees an attempt's resources on one node. After the last node, it starts the teardown of the SSD
    /// shares.
    pub(super) fn release_node(&mut self, attempt: Attempt, node: VertexId) {
        let Some(active) = self.active_attempt_mut(attempt) else { return };
        let Some(allocation) = active.nodes.remove(&node) else { return };
        let interval = active.interval;
        let is_last = active.nodes.is_empty() && active.restart.is_none();
        let is_restarting = active.restart.is_some();
        self.release(allocation.resources, interval);
        self.edit_node(node, |node| node.attempts.remove(&attempt));
        if is_last {
            self.tear_down_ssd_shares(attempt.job);
            self.finish_if_released(attempt.job);
        } else if is_restarting {
            self.update_size(attempt.job);
        }
    }

    /// Finishes an attempt if it has no nodes and no SSD shares left, and frees its resources outside any
    /// node.
    pub(super) fn finish_if_released(&mut self, id: JobId) {
        if self.ssd_shares_of(id).next().is_some() {
            return;
        }
        let now = self.now;
        let Some(job) = self.active.get_mut(&id) else { return };
        let Some(active) = job.active.take_if(|active| active.nodes.is_empty() && active.restart.is_none())
        else {
            return;
        };
        if self.version >= Version(2) {
            if active.ran(now) >= YOUNG {
                job.losses = 0;
            }
            if job.timeline.is_some() || job.asks_to_run_again() {
                job.add_to_timeline(&active, now);
            }
        }
        self.release(active.outside_nodes, active.interval);
        self.count_toward_limits(id, &active.size, false);
        self.charge(id, &active.size, false);
        self.spend(id, &active.size, active.times.charged, active.stopped.unwrap_or(now));
        self.record_run_time(id, active.stopped.unwrap_or(now));
        self.finish(id, active.times.restarted);
    }

    /// Ends the current attempt of a job that has no resources left. The job is either requeued with a new
    /// attempt, or moved to the finished jobs. `restarted` is when a restart began the attempt, if one did.
    pub(super) fn finish(&mut self, id: JobId, restarted: Option<Timestamp>) {
        let Some(mut job) = self.active.remove(&id) else { return };
        self.allocated.remove(&(job.spec.urgency, id));
        self.stopping.remove(&id);
        self.unindex_gang(&job);
        self.changes.push(StateChange::Job(id));
        if job.outcome == Some(Outcome::NodeLost) && job.losses < MAX_LOSSES {
            job.losses += 1;
        }
        let is_given_up = job.requeue_policy == RequeuePolicy::AsAsked && job.losses >= MAX_LOSSES;
        let runs_again = job.asks_to_run_again() && !is_given_up;
        if self.version >= Version(2) && job.asks_to_run_again() && is_given_up {
            let young = format_duration(YOUNG);
            let why = format!("given up, because {MAX_LOSSES} attempts in a row lost a node within {young}");
            job.reason = Some(format!("{}; {why}", job.reason.take().unwrap_or_default()));
        }
        let is_from_backup = self.incarnation.inherited.remove(&job.attempt());
        self.post(self.end_notice(&job, !runs_again));
        if runs_again {
            self.record_attempt(&job, restarted, false);
            self.queue_next_attempt(job);
            if is_from_backup {
                self.hold_after_restore(id);
            }
        } else {
            self.move_to_finished(job, restarted);
        }
    }

    /// Makes a job active again with its next attempt. `job` has been taken out of the active table.
    fn queue_next_attempt(&mut self, job: Job) {
        let Job { id, attempt, .. } = job;
        let Details {
            outcome, reason, losses, element, events, admin_overrides, cut_offs, mut timeline, ..
        } = job.details.into_inner();
        if let Some(timeline) = &mut timeline {
            let cause = match outcome {
                Some(Outcome::NodeLost) => StartCause::NodeLost,
                Some(Outcome::Preempted) => StartCause::Preempted,
                _ => StartCause::Requeued,
            };
            timeline.cause = (cause, reason.unwrap_or_default());
        }
        let kept =
            Details { losses, element, events, admin_overrides, cut_offs, timeline, ..Details::default() };
        let fresh = Job::new(id, job.user, job.spec, job.environment, job.submitted);
        self.active.insert(Job { attempt: attempt + 1, details: kept.into(), ..fresh });
        self.update_pending(id);
        self.add_job_event(id, format!("requeued as attempt {}", attempt + 1));
    }

    /// Stores a job as finished, records its last attempt, and removes it from the indexes of active jobs. `job`
    /// has been taken out of the active table.
    fn move_to_finished(&mut self, mut job: Job, restarted: Option<Timestamp>) {
        let id = job.id;
        // For most jobs the accounting record is the finished job itself, which then needs no copy.
        let is_own_record = restarted.is_none() && job.started.is_some() && job.dependencies.is_empty();
        if !is_own_record {
            self.record_attempt(&job, restarted, true);
        }
        job.state = State::Finished;
        // A job never ends before it started, even if the clock has been set back since then.
        job.ended = job.started.max(Some(self.now));
        self.with_clients.remove(&id);
        self.with_queues.remove(&id);
        self.unindex_name(&job);
        self.unindex_volume_user(&job);
        job.cut_offs.clear();
        self.cut_off_jobs.remove(&id);
        self.backlogs.remove(&job, self.environment_bytes(&job));
        for (_, other) in std::mem::take(&mut job.dependencies).iter() {
            self.dependents.remove(&(other, id));
        }
        if let Some(begin) = job.begin.take() {
            self.begins.remove(&(begin, id));
        }
        self.environments.release(job.environment);
        self.history.insert((job.ended, id));
        self.event_log.record(Subject::Job(id), "finished");
        self.dependency_triggers.push(id..=id);
        let element = job.element;
        let outcome = job.outcome;
        let exit_code = job.exit_code;
        let job = self.finished.insert(job);
        if is_own_record {
            self.add_record(AccountingRecord::Attempt { spec: job.spec.clone(), job, is_last: true });
        }
        if let Some(element) = element {
            self.finished_elements.push(id);
            self.element_finished(element, outcome, exit_code);
        }
    }
}

impl Job {
    /// Whether the job is sure to be requeued once its attempt, which has an outcome, has finished.
    pub(super) fn will_be_requeued(&self) -> bool {
        self.asks_to_run_again() && self.losses + 1 < MAX_LOSSES
    }

    /// Whether the job is to be requeued for the outcome that it has, unless it has had too many losses.
    fn asks_to_run_again(&self) -> bool {
        let is_asked = match self.outcome {
            Some(Outcome::NodeLost) => self.spec.on_node_loss() != OnNodeLoss::Fail,
            Some(Outcome::Preempted) => self.spec.requeue,
            _ => false,
        };
        match self.requeue_policy {
            RequeuePolicy::AsAsked => is_asked && self.array.is_none(),
            RequeuePolicy::Once => true,
            RequeuePolicy::Never => false,
        }
    }
}

impl Spec {
    /// Whether an attempt on this many nodes starts its tasks and cleans up without further orders. The ledger must
    /// follow each stage of a job that restarts or is staged, even on one node.
    pub(super) fn is_alone_on(&self, nodes: usize) -> bool {
        nodes == 1 && !self.restarts_in_place() && !self.storage.is_staged()
    }
}

/// Splits granted resources into each node's part, and the resources that belong to no node.
pub(super) fn by_node(
    graph: &Graph,
    resources: &[ResourceUnits],
) -> (BTreeMap<VertexId, NodeAllocation>, Vec<ResourceUnits>) {
    let mut allocations = BTreeMap::<VertexId, NodeAllocation>::new();
    let mut outside_nodes = Vec::new();
    for run in resources.chunk_by(|one, next| graph.node_of(one.vertex) == graph.node_of(next.vertex)) {
        match graph.node_of(run[0].vertex) {
            Some(node) => allocations.entry(node).or_default().resources.extend_from_slice(run),
            None => outside_nodes.extend_from_slice(run),
        }
    }
    (allocations, outside_nodes)
}
