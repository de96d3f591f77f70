//! A job's life: submitted, granted, concluded, released node by node, finished.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::records::{Member, Run};
use super::{Event, Grant, Job, Ledger, Refusal, Reply, Response, Selection};
use crate::agent::{Progress, Stage};
use crate::graph::{Graph, Hold, VertexId};
use crate::job::{Attempt, Environment, JobId, Outcome, Spec, State, Uid};
use crate::shard::Change;
use crate::text::hostlist;
use crate::time::{Term, When};

const MAX_ACTIVE_JOBS: usize = 2_000_000;
/// A job that keeps losing nodes is probably what kills them.
const MAX_ATTEMPTS: u32 = 10;
const MAX_EVENTS: usize = 100;

impl Ledger {
    pub(super) fn submit(&mut self, user: Uid, spec: &Arc<Spec>, environment: &Arc<Environment>) -> Response {
        self.machine()?;
        if self.active.len() >= MAX_ACTIVE_JOBS {
            return Err(Refusal::QueueFull(self.active.len() as u64));
        }
        self.last_job += 1;
        let id = JobId(self.last_job);
        let environment = self.environments.intern(environment, id.0);
        self.environments.hold(environment);
        let job = Job {
            id,
            user,
            spec: spec.clone(),
            environment,
            state: State::Pending,
            outcome: None,
            exit_code: None,
            reason: None,
            attempt: 1,
            may_requeue: spec.requeue,
            nodes: Vec::new(),
            granted: Vec::new(),
            submitted: self.now,
            started: None,
            ended: None,
            events: Vec::new(),
            run: None,
        };
        self.enqueue(job);
        Ok(Reply::Submitted(id))
    }

    fn enqueue(&mut self, job: Job) {
        self.events.push(Event::Queued { job: job.candidate(), urgency: job.spec.urgency });
        self.active.insert(job.id, job);
    }

    pub(super) fn note(&mut self, id: JobId, text: String) {
        let job = self.active.get_mut(&id).or_else(|| self.finished.get_mut(&id).map(Arc::make_mut));
        if let Some(job) = job.filter(|job| job.events.len() < MAX_EVENTS) {
            job.events.push((self.now, text));
        }
    }

    /// The job, if this is its current attempt.
    pub(super) fn current(&mut self, attempt: Attempt) -> Option<&mut Job> {
        self.active.get_mut(&attempt.job).filter(|job| job.attempt == attempt.number)
    }

    pub(super) fn run(&mut self, attempt: Attempt) -> Option<&mut Run> {
        self.current(attempt)?.run.as_deref_mut()
    }

    pub(super) fn grant(&mut self, grant: &Grant) -> Result<(), String> {
        let attempt = grant.attempt;
        let job =
            self.current(attempt).filter(|job| job.state == State::Pending).ok_or("it is not pending")?;
        let spec = job.spec.clone();
        let term = Term::held_until(self.now.after(spec.limit));
        let machine = self.machine().map_err(|refusal| refusal.to_string())?;
        let graph = machine.graph().clone();
        // The allocator's view may have gone stale while this waited in the log.
        machine.check(&grant.holds, When::Now { until: term.end })?;
        let (mut members, brokerless) = by_node(&graph, &grant.holds);
        for (node, ranks) in spec.lay_out(&grant.seats)? {
            members.get_mut(&node).ok_or("it has tasks on a node that it does not hold")?.ranks.push(ranks);
        }

        self.change(Change::Booked(grant.holds.clone(), term));
        let nodes: Vec<VertexId> = members.keys().copied().collect();
        let brokerless = self.open_shares(&graph, attempt, &nodes, brokerless, term);
        for &node in &nodes {
            self.touch(node, |node| node.attempts.insert(attempt));
        }
        let names = hostlist::compress(&nodes.iter().map(|&node| graph[node].name()).collect::<Vec<_>>());
        self.note(attempt.job, format!("attempt {} granted {names}", attempt.number));
        if let Some(job) = self.active.get_mut(&attempt.job) {
            // A lone node waits for nobody.
            let launched = nodes.len() == 1;
            job.run = Some(Box::new(Run { term, members, brokerless, launched }));
            job.granted.clone_from(&grant.holds);
            (job.state, job.nodes, job.started) = (State::Running, nodes, Some(self.now));
        }
        self.events.extend([Event::Dequeued(attempt.job), Event::Job(attempt.job)]);
        Ok(())
    }

    pub(super) fn cancel(&mut self, user: Uid, jobs: &Selection) -> Result<(), Refusal> {
        let attempts: Vec<Attempt> = match jobs {
            Selection::All => self.active.values().filter(|job| job.user == user).map(Job::attempt).collect(),
            Selection::These(ids) if ids.is_empty() => {
                return Err(Refusal::Invalid("no job was named".into()));
            }
            Selection::These(ids) => {
                ids.iter().map(|&id| self.job(id).map(Job::attempt)).collect::<Result<_, _>>()?
            }
        };
        for attempt in attempts {
            let Some(job) = self.current(attempt) else { continue };
            job.may_requeue = false;
            let pending = job.state == State::Pending;
            self.conclude(attempt, Outcome::Canceled, Some(format!("canceled by user {}", user.0)));
            if pending {
                self.events.push(Event::Dequeued(attempt.job));
                self.finish(attempt.job);
            }
        }
        Ok(())
    }

    /// Records why an attempt ends, unless it has a cause already, and tells its nodes to stop.
    pub(super) fn conclude(&mut self, attempt: Attempt, outcome: Outcome, reason: Option<String>) {
        let Some(job) = self.current(attempt).filter(|job| job.outcome.is_none()) else { return };
        let text =
            reason.as_ref().map_or_else(|| outcome.to_string(), |reason| format!("{outcome}: {reason}"));
        (job.state, job.outcome, job.reason) = (State::Completing, Some(outcome), reason);
        self.note(attempt.job, text);
        self.touch_members(attempt);
        self.events.push(Event::Job(attempt.job));
    }

    fn touch_members(&mut self, attempt: Attempt) {
        let nodes: Vec<VertexId> = self.current(attempt).iter().flat_map(|job| job.held_nodes()).collect();
        nodes.into_iter().for_each(|node| self.touch(node, |_| true));
    }

    /// Takes in a node's news of an attempt. Repeats, and news of older attempts, change nothing.
    pub(super) fn progress(&mut self, node: VertexId, attempt: Attempt, progress: &Progress) {
        let Some(member) = self.run(attempt).and_then(|run| run.members.get_mut(&node)) else { return };
        member.stage = member.stage.max(progress.stage);
        if let Some((outcome, reason)) = &progress.abort {
            self.conclude(attempt, *outcome, Some(format!("{}: {reason}", self.name(node))));
        }
        let Some(job) = self.current(attempt) else { return };
        job.exit_code = job.exit_code.max(progress.exit_code);
        let (running, failed) = (job.state == State::Running, job.exit_code.is_some_and(|code| code != 0));
        let Some(run) = job.run.as_deref_mut() else { return };
        let all_reached = |stage| run.members.values().all(|member| member.stage >= stage);
        if running && all_reached(Stage::Ended) {
            self.conclude(attempt, if failed { Outcome::Failed } else { Outcome::Completed }, None);
        } else if running && !run.launched && all_reached(Stage::Prepared) {
            run.launched = true;
            self.touch_members(attempt);
        }
        if progress.stage == Stage::Cleaned {
            if let Some(fault) = &progress.fault {
                self.note(attempt.job, format!("{} drained: {fault}", self.name(node)));
                self.set_drained(node, Some(format!("job {}: {fault}", attempt.job)));
            }
            // Only an agent that is out of step cleans up under a job that is still running.
            self.conclude(
                attempt,
                Outcome::NodeLost,
                Some(format!("{} left the job early", self.name(node))),
            );
            self.release_member(attempt, node);
        }
    }

    pub(super) fn release_member(&mut self, attempt: Attempt, node: VertexId) {
        let Some(run) = self.run(attempt) else { return };
        let Some(member) = run.members.remove(&node) else { return };
        let (term, last) = (run.term, run.members.is_empty());
        self.release(member.holds, term);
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
        let Some(run) = self.current(attempt).and_then(|job| job.run.take_if(|run| run.members.is_empty()))
        else {
            return;
        };
        self.release(run.brokerless, run.term);
        self.finish(attempt.job);
    }

    fn finish(&mut self, id: JobId) {
        let Some(mut job) = self.active.remove(&id) else { return };
        self.events.push(Event::Job(id));
        if job.may_requeue && job.outcome == Some(Outcome::NodeLost) && job.attempt < MAX_ATTEMPTS {
            let (attempt, nodes) = (job.attempt + 1, Vec::new());
            let (outcome, exit_code, reason, started) = (None, None, None, None);
            self.enqueue(Job {
                state: State::Pending,
                attempt,
                nodes,
                outcome,
                exit_code,
                reason,
                started,
                ..job
            });
            return self.note(id, format!("requeued as attempt {attempt}"));
        }
        (job.state, job.ended) = (State::Finished, Some(self.now));
        self.environments.release(job.environment);
        self.history.insert((job.ended, id));
        self.finished.insert(id, Arc::new(job));
    }
}

/// Splits holds into each node's own and the brokerless rest.
fn by_node(graph: &Graph, holds: &[Hold]) -> (BTreeMap<VertexId, Member>, Vec<Hold>) {
    let (mut members, mut brokerless) = (BTreeMap::<VertexId, Member>::new(), Vec::new());
    for &hold in holds {
        match graph.node_of(hold.vertex) {
            Some(node) => members.entry(node).or_default().holds.push(hold),
            None => brokerless.push(hold),
        }
    }
    (members, brokerless)
}
