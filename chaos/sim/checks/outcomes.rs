//! Every attempt ends for a true cause, with its true exit code, and runs again only for one.

use std::collections::{BTreeMap, BTreeSet};

use berth_raft::Applied;
use berth_sched::graph::{ResourceUnits, VertexId};
use berth_sched::job::{Attempt, JobId, Outcome, State};
use berth_sched::ledger::{Command, Job, JobAction, LeaseChange, NodeChange, Selection, StateChange};
use berth_sched::version::Version;
use uuid::Uuid;

use super::require;
use crate::model::{End, GroundTruth, Mishap};
use crate::trace;

#[derive(Default)]
pub(super) struct Outcomes {
    may_lose_nodes: bool,
    /// What the log has done to attempts.
    lost: BTreeSet<Attempt>,
    /// What a later attempt may run beside: it was lost in format version 1, or an admin called its node dead.
    pub(super) unguarded: BTreeSet<(VertexId, Attempt)>,
    /// Every attempt that has been lost with each node.
    lost_with: BTreeMap<VertexId, Vec<Attempt>>,
    /// The data directory of each node's agent.
    disks: BTreeMap<VertexId, Uuid>,
    pub(super) preempted: BTreeSet<Attempt>,
    canceled: BTreeSet<Attempt>,
    requeued: BTreeSet<Attempt>,
    /// Those that the ledger has given an outcome.
    pub(super) concluded: BTreeSet<Attempt>,
    /// Each job's latest attempt, until it has finished.
    pub(super) active: BTreeMap<JobId, Attempt>,
    pub(super) finished: BTreeSet<JobId>,
}

impl Outcomes {
    pub(super) fn new(may_lose_nodes: bool) -> Self {
        Self { may_lose_nodes, ..Self::default() }
    }

    /// Returns the nodes that the entry declares lost.
    pub(super) fn note_command(
        &mut self,
        applied: &Applied<'_>,
        held: &BTreeMap<Attempt, BTreeMap<VertexId, Vec<ResourceUnits>>>,
    ) -> Vec<VertexId> {
        let ledger = applied.ledger;
        let mut lost = Vec::new();
        let on_node =
            |node| held.iter().filter(move |(_, nodes)| nodes.contains_key(&node)).map(|(&id, _)| id);
        match applied.entry.filter(|_| applied.response.is_ok()).map(|entry| &entry.command) {
            Some(Command::Nodes(NodeChange::Admit(name, agent))) => {
                let node = ledger.node_id(name).unwrap();
                let old = self.disks.insert(node, agent.disk);
                let is_another = old.map_or(agent.is_new, |old| old != agent.disk);
                require!(
                    OneAgent,
                    !is_another || on_node(node).next().is_none(),
                    "{name} has jobs, and a new agent"
                );
                trace::add("agents replaced on an idle node", u64::from(is_another));
            }
            Some(Command::Nodes(NodeChange::Dead(names))) => {
                for node in names.iter().map(|name| ledger.node_id(name).unwrap()) {
                    trace::count("nodes declared dead");
                    self.lose(node, on_node(node));
                    self.unguarded.extend(self.lost_with[&node].iter().map(|&attempt| (node, attempt)));
                    lost.push(node);
                }
            }
            Some(Command::Leases(LeaseChange::NameWitnesses(_)))
                if ledger.witnesses_changed_at().is_some() =>
            {
                trace::count("changes of witnesses");
            }
            Some(Command::Leases(LeaseChange::Expired(_))) => trace::count("leases that ran out"),
            _ if applied.events.is_empty() => {}
            Some(Command::ClientsLost(jobs)) => {
                trace::count("clients lost");
                self.canceled.extend(held.keys().filter(|attempt| jobs.contains(&attempt.job)));
            }
            Some(Command::NodesLost(names)) => {
                for (name, node) in names.iter().map(|name| (name, ledger.node_id(name).unwrap())) {
                    trace::count("nodes lost");
                    require!(
                        Outlives,
                        self.may_lose_nodes,
                        "{name} is lost, and only servers have had faults"
                    );
                    self.lose(node, on_node(node));
                    if ledger.version() == Version::FIRST {
                        self.unguarded.extend(on_node(node).map(|attempt| (node, attempt)));
                    }
                    lost.push(node);
                }
            }
            Some(
                Command::Control { jobs: Selection::These(named), verb, .. }
                | Command::AdminControl { jobs: Selection::These(named), verb, .. },
            ) => {
                let is_named = |attempt: &&Attempt| {
                    let array = ledger.job(attempt.job).ok().and_then(|job| Some(job.element?.array));
                    named.iter().any(|name| name.id == attempt.job || Some(name.id) == array)
                };
                match verb {
                    JobAction::Cancel => self.canceled.extend(held.keys().filter(is_named)),
                    JobAction::Requeue => self.requeued.extend(held.keys().filter(is_named)),
                    _ => {}
                }
            }
            _ => {}
        }
        lost
    }

    fn lose(&mut self, node: VertexId, attempts: impl Iterator<Item = Attempt>) {
        let with_node = self.lost_with.entry(node).or_default();
        with_node.extend(attempts);
        self.lost.extend(&*with_node);
    }

    pub(super) fn note_victims(&mut self, victims: Vec<Attempt>) {
        trace::add("attempts preempted", victims.len() as u64);
        self.preempted.extend(victims);
    }

    pub(super) fn judge(
        &mut self,
        applied: &Applied<'_>,
        granted: &BTreeMap<Attempt, BTreeSet<VertexId>>,
        ground_truth: &GroundTruth,
    ) {
        let ledger = applied.ledger;
        let mentioned = applied
            .events
            .iter()
            .filter_map(|event| if let StateChange::Job(id) = event { Some(*id) } else { None });
        let active = ledger.active_jobs(None).map(|job| job.id).chain(self.active.keys().copied());
        for id in BTreeSet::from_iter(active.chain(mentioned)) {
            let before = self.active.remove(&id);
            let Ok(job) = ledger.job(id) else {
                require!(Durable, before.is_none(), "job {id} has vanished without finishing");
                continue;
            };
            let attempt = job.attempt();
            if let Some(last) = before.filter(|last| *last != attempt) {
                self.concluded.insert(last);
                self.judge_rerun(job, last, ground_truth);
            }
            if job.outcome.is_some() && job.array.is_none() && self.concluded.insert(attempt) {
                self.judge_end(job, granted.get(&attempt), ground_truth);
            }
            if job.state != State::Finished {
                require!(
                    StartsOnce,
                    !self.finished.contains(&id),
                    "job {id} had finished, and is {}",
                    job.state
                );
                self.active.insert(id, attempt);
            } else if self.finished.insert(id) {
                trace::count("jobs finished");
            }
        }
    }

    fn was_cut_off(&self, attempt: Attempt, ground_truth: &GroundTruth) -> bool {
        self.lost.contains(&attempt) || ground_truth.mishaps.contains(&(attempt, Mishap::Interrupted))
    }

    fn judge_rerun(&self, job: &Job, last: Attempt, ground_truth: &GroundTruth) {
        trace::count("attempts after the first");
        let has_cause = (job.spec.requeue
            && (self.was_cut_off(last, ground_truth) || self.preempted.contains(&last)))
            || self.requeued.contains(&last)
            || ground_truth.mishaps.contains(&(last, Mishap::LaunchFailed));
        let is_next = job.attempt().number == last.number + 1;
        require!(StartsOnce, has_cause && is_next, "{last} is followed by {} for no cause", job.attempt());
    }

    fn judge_end(&self, job: &Job, nodes: Option<&BTreeSet<VertexId>>, ground_truth: &GroundTruth) {
        let attempt = job.attempt();
        let outcome = job.outcome;
        let code = job.exit_code;
        let Some(nodes) = nodes else {
            return require!(
                Outlives,
                outcome == Some(Outcome::Canceled),
                "{attempt} never ran, and is {outcome:?}"
            );
        };
        let ends = Vec::from_iter(nodes.iter().map(|&node| ground_truth.tasks.get(&(node, attempt))?.end()));
        let exit = |end: &Option<End>| if let Some(End::Exited(code)) = end { Some(*code) } else { None };
        let highest =
            ends.iter().map(exit).collect::<Option<Vec<_>>>().and_then(|codes| codes.into_iter().max());
        let had = |mishap| ground_truth.mishaps.contains(&(attempt, mishap));
        let is_true = match outcome {
            Some(Outcome::Completed) => highest == Some(0) && code == highest,
            Some(Outcome::Failed) if job.reason.is_none() => highest > Some(0) && code == highest,
            Some(Outcome::Failed) => had(Mishap::HookFailed) || had(Mishap::LaunchFailed),
            Some(Outcome::Timeout) => had(Mishap::TimedOut),
            Some(Outcome::NodeLost) => self.was_cut_off(attempt, ground_truth),
            Some(Outcome::Preempted) => self.preempted.contains(&attempt),
            Some(Outcome::Canceled) | None => {
                self.canceled.contains(&attempt) || self.requeued.contains(&attempt)
            }
        };
        let reason = &job.reason;
        require!(
            Outlives,
            is_true,
            "{attempt} is {outcome:?} ({reason:?}) with code {code:?}; its tasks: {ends:?}"
        );
    }
}
