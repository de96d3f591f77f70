//! An attempt's life: granted, concluded, released node by node, finished.

use std::collections::BTreeMap;

use super::records::{ActiveAttempt, NodeAllocation, RequeuePolicy};
use super::{Grant, Job, Ledger, SsdShareId, StateChange, Subject};
use crate::agent::{Progress, Stage};
use crate::graph::{Amounts, Graph, ResourceUnits, VertexId};
use crate::job::{Abort, Attempt, JobId, JobKind, Outcome, ResourceUse, State};
use crate::matcher::{Change, ResourceState};
use crate::policy::RunningTotals;
use crate::text::hostlist;
use crate::time::{Interval, StartTime, Timestamp};
use crate::version::Version;

/// A job that keeps losing nodes is probably what kills them.
const MAX_LOSSES: u8 = 10;
const MAX_EVENTS: usize = 100;

impl Ledger {
    pub(super) fn note(&mut self, id: JobId, text: String) {
        self.event_log.record(Subject::Job(id), text.clone());
        let job = self.active.get_mut(&id).or_else(|| self.finished.get_mut(&id));
        if let Some(job) = job.filter(|job| job.events.len() < MAX_EVENTS) {
            job.events.push((self.now, text));
        }
    }

    /// The job, if this is its current attempt.
    pub(super) fn current(&mut self, attempt: Attempt) -> Option<&mut Job> {
        self.active.get_mut(&attempt.job).filter(|job| job.attempt == attempt.number)
    }

    pub(super) fn run(&mut self, attempt: Attempt) -> Option<&mut ActiveAttempt> {
        self.current(attempt)?.active.as_deref_mut()
    }

    /// Whether it is a job that agents have no part in.
    pub(super) fn is_external(&self, attempt: Attempt) -> bool {
        self.active.get(&attempt.job).is_some_and(|job| job.spec.is_external())
    }

    /// What a grant would start, if it can be had on a machine. The allocator's view may have gone stale.
    pub(super) fn validate_grant(
        &self,
        grant: &Grant,
        machine: &ResourceState,
        load: &RunningTotals,
    ) -> Result<ActiveAttempt, String> {
        let job = self.grantable(grant.attempt).ok_or("it is not pending")?;
        let graph = machine.graph();
        let interval = Interval::held_until(self.now.after(job.spec.limit));
        machine.check(&grant.resources, StartTime::Now { until: interval.end })?;
        let (mut members, brokerless) = by_node(graph, &grant.resources);
        let size = Amounts::of(graph, &grant.resources);
        self.check_reservations(job.user, members.keys().copied(), StartTime::Now { until: interval.end })?;
        self.limit(&job, &size, load).map_or(Ok(()), Err)?;
        self.vet_seating(&job.spec, grant, &members)?;
        for (node, ranks) in job.spec.lay_out(&grant.task_slots)? {
            members.get_mut(&node).ok_or("it has tasks on a node that it does not hold")?.ranks.push(ranks);
        }
        let tasks = members.values().flat_map(|member| &member.ranks).map(|ranks| ranks.count).sum();
        // A lone node waits for nobody.
        Ok(ActiveAttempt {
            interval,
            launched: members.len() == 1,
            nodes: members,
            brokerless,
            size,
            stopped: None,
            grace: None,
            signals: Vec::new(),
            tasks,
            nodelist: String::new(),
            lease: self.lease_for(&job.spec),
            has_ended_node: false,
        })
    }

    pub(super) fn grant(&mut self, grant: &Grant) -> Result<(), String> {
        let machine = self.resource_state().map_err(|refusal| refusal.to_string())?;
        let mut run = self.validate_grant(grant, machine, &self.running_totals)?;
        let graph = machine.graph().clone();
        let attempt @ Attempt { job: id, number } = grant.attempt;
        self.bear(id);
        self.change(Change::Booked(grant.resources.clone(), run.interval));
        let nodes: Vec<VertexId> = run.nodes.keys().copied().collect();
        // No agent makes a directory for a job without processes.
        if self.active.get(&id).is_some_and(|job| !job.spec.is_external()) {
            run.brokerless = self.open_shares(&graph, attempt, &nodes, run.brokerless, run.interval);
        }
        self.seat_gang(grant);
        for &node in &nodes {
            self.touch(node, |node| node.attempts.insert(attempt));
        }
        run.nodelist = self.nodelist(&nodes);
        self.note(id, format!("attempt {number} granted {}", run.nodelist));
        self.count(id, &run.size, true);
        self.charge(id, &run.size, true);
        let counts_slots = self.version() >= Version(2);
        let Some(job) = self.active.get_mut(&id) else { return Ok(()) };
        job.granted.clone_from(&grant.resources);
        if counts_slots {
            job.slots = grant.task_slots.iter().fold(0, |slots, seat| seat.count.saturating_add(slots));
        }
        (job.state, job.nodes, job.started, job.active) =
            (State::Running, nodes, Some(self.now), Some(Box::new(run)));
        self.holding.insert((job.spec.urgency, id));
        self.allocations.insert_job(job);
        self.events.extend([StateChange::Dequeued(id), StateChange::Job(id)]);
        self.job_updates.push(id..=id);
        if let Some(element) = job.element.filter(|_| number == 1) {
            self.element_started(element);
        }
        Ok(())
    }

    pub(super) fn nodelist(&self, nodes: &[VertexId]) -> String {
        hostlist::compress(&nodes.iter().map(|&node| self.name(node)).collect::<Vec<_>>())
    }

    /// Books what an attempt holds until another time.
    pub(super) fn move_end(&mut self, attempt: Attempt, end: Timestamp) {
        let Some(holder) = self.active.get(&attempt.job).and_then(|job| self.holder(job)) else { return };
        let interval = Interval::held_until(end);
        self.release(holder.resources.clone(), holder.interval);
        self.change(Change::Booked(holder.resources, interval));
        if let Some(run) = self.run(attempt) {
            run.interval = interval;
        }
        let shares = self.ssd_shares.range_mut(SsdShareId { attempt, rack: VertexId::ROOT }..);
        let own = shares.take_while(|(id, _)| id.attempt == attempt).filter(|(_, share)| share.is_the_jobs());
        own.for_each(|(_, share)| share.interval = interval);
    }

    /// Records why an attempt ends, unless it has a cause already, and tells its nodes to stop.
    pub(super) fn set_outcome(&mut self, attempt: Attempt, outcome: Outcome, reason: Option<String>) {
        let now = self.now;
        let Some(job) = self.current(attempt).filter(|job| job.outcome.is_none()) else { return };
        for run in job.active.iter_mut() {
            run.stopped = Some(now);
        }
        let text =
            reason.as_ref().map_or_else(|| outcome.to_string(), |reason| format!("{outcome}: {reason}"));
        (job.state, job.outcome, job.reason) = (State::Completing, Some(outcome), reason);
        if job.active.is_some() {
            self.stopping.insert(attempt.job);
        }
        self.note(attempt.job, text);
        self.touch_members(attempt);
        self.events.push(StateChange::Job(attempt.job));
    }

    pub(super) fn touch_members(&mut self, attempt: Attempt) {
        let nodes: Vec<VertexId> = self.current(attempt).iter().flat_map(|job| job.held_nodes()).collect();
        for node in nodes {
            self.touch(node, |_| true);
        }
    }

    /// Takes in a node's news of an attempt. Repeats, and news of older attempts, change nothing.
    pub(super) fn progress(&mut self, node: VertexId, attempt: Attempt, progress: &Progress) {
        if self.is_external(attempt) {
            return;
        }
        let Some(member) = self.run(attempt).and_then(|run| run.nodes.get_mut(&node)) else { return };
        let used = progress.used.filter(|_| member.stage < Stage::Ended && progress.stage >= Stage::Ended);
        member.stage = member.stage.max(progress.stage);
        if let Some(job) = self.current(attempt) {
            job.used = job.used.into_iter().chain(used).reduce(ResourceUse::and);
            if progress.is_blameless && job.outcome.is_none() {
                job.again = RequeuePolicy::Once;
            }
        }
        if let Some(Abort { outcome, reason, cause }) = &progress.abort {
            if let Some(job) = self.current(attempt).filter(|job| job.outcome.is_none()) {
                job.cause = *cause;
            }
            self.set_outcome(attempt, *outcome, Some(format!("{}: {reason}", self.name(node))));
        }
        let tells_of_ends = self.version >= Version(2);
        let Some(job) = self.current(attempt) else { return };
        job.exit_code = job.exit_code.max(progress.exit_code);
        let running = job.state == State::Running;
        let failed = job.exit_code.is_some_and(|code| code != 0);
        let ends_script = matches!(job.spec.kind, JobKind::Script { .. })
            && job.nodes.first() == Some(&node)
            && progress.has_ended();
        let Some(run) = job.active.as_deref_mut() else { return };
        // From the last, since nodes tend to report in order.
        let all_reached = |stage| run.nodes.values().rev().all(|member| member.stage >= stage);
        if running && (ends_script || all_reached(Stage::Ended)) {
            self.set_outcome(attempt, if failed { Outcome::Failed } else { Outcome::Completed }, None);
        } else if running && !run.launched && all_reached(Stage::Prepared) {
            run.launched = true;
            self.touch_members(attempt);
        } else if running && tells_of_ends && progress.has_ended() && !run.has_ended_node {
            // The other nodes' tasks may be waiting for these at an MPI barrier.
            run.has_ended_node = true;
            self.touch_members(attempt);
        }
        if progress.stage == Stage::Cleaned {
            if let Some(fault) = &progress.node_error {
                self.note(attempt.job, format!("{} drained: {fault}", self.name(node)));
                self.drain_for_fault(node, format!("job {}: {fault}", attempt.job));
            }
            // Only an agent that is out of step cleans up under a job that is still running.
            self.set_outcome(
                attempt,
                Outcome::NodeLost,
                Some(format!("{} left the job early", self.name(node))),
            );
            self.release_member(attempt, node);
        }
    }

    pub(super) fn release_member(&mut self, attempt: Attempt, node: VertexId) {
        let Some(run) = self.run(attempt) else { return };
        let Some(member) = run.nodes.remove(&node) else { return };
        let interval = run.interval;
        let last = run.nodes.is_empty();
        self.release(member.resources, interval);
        self.touch(node, |node| node.attempts.remove(&attempt));
        if last {
            self.close_shares(attempt);
            self.finish_if_released(attempt);
        }
    }

    /// Ends an attempt once its nodes and shares are gone, by freeing whatever it still holds.
    pub(super) fn finish_if_released(&mut self, attempt: Attempt) {
        if self.shares_of(attempt).any(|(_, share)| share.is_the_jobs()) {
            return;
        }
        let Some(run) = self.current(attempt).and_then(|job| job.active.take_if(|run| run.nodes.is_empty()))
        else {
            return;
        };
        self.release(run.brokerless, run.interval);
        self.count(attempt.job, &run.size, false);
        self.charge(attempt.job, &run.size, false);
        self.finish(attempt.job);
    }

    /// Requeues a job that holds nothing any more, or makes it history.
    pub(super) fn finish(&mut self, id: JobId) {
        let Some(mut job) = self.active.remove(&id) else { return };
        self.holding.remove(&(job.spec.urgency, id));
        self.stopping.remove(&id);
        self.retire_gang(&job);
        self.events.push(StateChange::Job(id));
        job.losses += u8::from(job.outcome == Some(Outcome::NodeLost) && job.losses < MAX_LOSSES);
        let was_cut_off = matches!(job.outcome, Some(Outcome::NodeLost | Outcome::Preempted));
        let runs_again = match job.again {
            RequeuePolicy::AsAsked => {
                job.spec.requeue && was_cut_off && job.losses < MAX_LOSSES && job.array.is_none()
            }
            again => again == RequeuePolicy::Once,
        };
        let is_inherited = self.incarnation.inherited.remove(&job.attempt());
        if runs_again {
            let Job { attempt, losses, element, events, imposed, cut_offs, .. } = job;
            let fresh = Job::new(id, job.user, job.spec, job.environment, job.submitted);
            self.active.insert(Job {
                attempt: attempt + 1,
                losses,
                element,
                events,
                imposed,
                cut_offs,
                ..fresh
            });
            self.update_pending(id);
            self.note(id, format!("requeued as attempt {}", attempt + 1));
            if is_inherited {
                self.hold_in_doubt(id);
            }
            return;
        }
        job.state = State::Finished;
        // The clock may have been set back since it started.
        job.ended = job.started.max(Some(self.now));
        self.with_clients.remove(&id);
        job.cut_offs.clear();
        self.cut_off_jobs.remove(&id);
        self.backlogs.remove(&job, self.environment_bytes(&job));
        for (_, other) in std::mem::take(&mut job.awaits).iter() {
            self.dependents.remove(&(other, id));
        }
        job.begin.take().into_iter().for_each(|begin| _ = self.begins.remove(&(begin, id)));
        self.environments.release(job.environment);
        self.history.insert((job.ended, id));
        self.event_log.record(Subject::Job(id), "finished");
        self.job_updates.push(id..=id);
        let element = job.element;
        let outcome = job.outcome;
        let exit_code = job.exit_code;
        self.finished.insert(job);
        if let Some(element) = element {
            self.element_finished(element, outcome, exit_code);
        }
    }
}

/// Splits holds into each node's own and the brokerless rest.
fn by_node(
    graph: &Graph,
    resources: &[ResourceUnits],
) -> (BTreeMap<VertexId, NodeAllocation>, Vec<ResourceUnits>) {
    let mut members = BTreeMap::<VertexId, NodeAllocation>::new();
    let mut brokerless = Vec::new();
    for &units in resources {
        match graph.node_of(units.vertex) {
            Some(node) => members.entry(node).or_default().resources.push(units),
            None => brokerless.push(units),
        }
    }
    (members, brokerless)
}
