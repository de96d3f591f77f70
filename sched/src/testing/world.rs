//! A whole cluster in memory, for tests: the real ledger, queue manager, allocator, rack shards and agents.
//!
//! There is no I/O. A test decides when time passes, when each agent syncs with the ledger, and when and how
//! each of the agents' effects finishes. The ledger's audit runs after every entry.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crate::agent::{Agent, Effect, Input, TornDown};
use crate::allocator::{Admission, Decisions, Forecast};
use crate::graph::{Graph, Inventory, Usage};
use crate::job::{Attempt, Conditions, JobId, JobRef, Spec, Uid};
use crate::ledger::{Command, Entry, Job, JobAction, Ledger, Reply, Response, Selection, StateChange};
use crate::plugin::Plugins;
use crate::policy::RulesEdit;
use crate::request::Flags;
use crate::sim::Local;
use crate::text::hostlist;
use crate::time::Timestamp;
use crate::version::Version;

/// Splits text such as `key=value key=value` into keys and values.
pub(crate) fn pairs(text: &str) -> Vec<(String, String)> {
    let pairs = text.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.map(|(key, value)| (key.into(), value.into())).collect()
}

/// A cluster with one server, and an agent for each node.
pub(crate) struct World {
    pub(crate) ledger: Ledger,
    pub(crate) graph: Arc<Graph>,
    pub(crate) now: Timestamp,
    pub(crate) local: Local,
    pub(crate) agents: BTreeMap<String, Agent>,
    /// The effects that agents have begun, each with its node. An effect finishes when the test completes it.
    pub(crate) busy: Vec<(String, Effect)>,
    /// The nodes whose agents can neither receive orders nor send reports.
    pub(crate) cut_off: BTreeSet<String>,
    /// Every attempt whose tasks have started, with the node. No attempt may start twice on a node.
    pub(crate) started: BTreeSet<(String, Attempt)>,
    /// Every entry that has been applied to the ledger.
    pub(crate) log: Vec<Entry>,
}

impl World {
    /// A cluster whose agents have all joined.
    pub(crate) fn new(inventory: Inventory) -> Self {
        let mut world = Self::unattended(inventory);
        world.sync_all();
        world
    }

    /// A cluster in which no agent has reported yet, so every node is down.
    pub(crate) fn unattended(inventory: Inventory) -> Self {
        Self::in_version(Version::NEWEST, inventory)
    }

    /// A cluster of the given format version, in which no agent has reported yet.
    pub(crate) fn in_version(version: Version, inventory: Inventory) -> Self {
        let mut ledger = Ledger::default();
        let commands = [Command::Upgrade(version), Command::Install(inventory)];
        let log = Vec::from(commands.map(|command| Entry {
            admin: None,
            at: Timestamp(0),
            request: None,
            command,
        }));
        for (index, entry) in (1..).zip(&log) {
            ledger.apply(index, entry).0.unwrap();
        }
        let graph = ledger.graph().unwrap().clone();
        let agents = graph
            .nodes()
            .map(|node| (graph[node].name(), Agent::new(graph[node].name(), false, 0, version)))
            .collect();
        let local = Local::new(&ledger, Plugins::default()).unwrap();
        Self {
            ledger,
            graph,
            now: Timestamp(0),
            local,
            agents,
            busy: Vec::new(),
            cut_off: BTreeSet::new(),
            started: BTreeSet::new(),
            log,
        }
    }

    /// Applies an entry to the ledger and the scheduler, and panics if the ledger's audit then finds a
    /// problem.
    pub(crate) fn commit_entry(&mut self, entry: Entry) -> Response {
        let (response, events) = self.ledger.apply(self.ledger.index() + 1, &entry);
        self.log.push(entry);
        self.local.follow(&self.ledger, &events);
        if events.contains(&StateChange::GraphReplaced) {
            self.graph = self.ledger.graph().unwrap().clone();
            self.agents.retain(|name, _| self.graph.node(name).is_some());
            for name in self.graph.nodes().map(|node| self.graph[node].name()) {
                self.agents
                    .entry(name.clone())
                    .or_insert_with(|| Agent::new(name, false, self.ledger.index(), self.ledger.version()));
            }
        }
        assert_eq!(self.ledger.audit(), [""; 0]);
        response
    }

    pub(crate) fn commit(&mut self, command: Command) -> Response {
        self.commit_entry(Entry { admin: None, at: self.now, request: None, command })
    }

    /// Replaces the leader with a server that has only a snapshot. Checks that the snapshot has lost nothing.
    pub(crate) fn fail_over(&mut self) {
        let restored = Ledger::restore(self.ledger.records()).unwrap();
        assert!(restored.records().eq(self.ledger.records()));
        assert_eq!(restored.usage(), self.ledger.usage());
        self.local = Local::new(&restored, Plugins::default()).unwrap();
        self.ledger = restored;
    }

    /// Advances the clock, and commits a tick if something in the ledger has fallen due. It runs no
    /// scheduling pass.
    pub(crate) fn pass_minutes(&mut self, minutes: u64) {
        self.now = self.now.after(Some(Duration::from_secs(60 * minutes)));
        if self.ledger.next_due().is_some_and(|due| due <= self.now) {
            self.commit(Command::Tick).unwrap();
        }
    }

    /// Changes scheduling settings, given as `key=value key=value`.
    pub(crate) fn configure(&mut self, changes: &str) {
        self.commit(Command::Configure(pairs(changes))).unwrap();
    }

    /// Sets a queue's rules, given as `key=value key=value`. It creates the queue if that does not exist.
    pub(crate) fn edit_queue(&mut self, name: &str, rules: &str) -> Result<(), String> {
        let edit =
            if self.ledger.queues().configs.contains_key(name) { RulesEdit::Set } else { RulesEdit::Create };
        let command = Command::EditQueue { name: name.into(), edit: edit(pairs(rules)) };
        self.commit(command).map(drop).map_err(|why| why.to_string())
    }

    pub(crate) fn control_as_admin(
        &mut self,
        job: impl Into<JobRef>,
        action: JobAction,
    ) -> Result<(), String> {
        let command =
            Command::AdminControl { user: Uid(0), jobs: Selection::These(vec![job.into()]), action };
        self.commit(command).map(drop).map_err(|why| why.to_string())
    }

    /// Acts on a job as user 1.
    pub(crate) fn control(&mut self, job: impl Into<JobRef>, action: JobAction) -> Result<(), String> {
        let command = Command::Control { user: Uid(1), jobs: Selection::These(vec![job.into()]), action };
        self.commit(command).map(drop).map_err(|why| why.to_string())
    }

    /// Admits and submits a job. The error is the message that the user would get.
    pub(crate) fn submit_as(
        &mut self,
        user: u32,
        mut spec: Spec,
        conditions: Conditions,
    ) -> Result<JobId, String> {
        self.ledger.queues().assign(Uid(user), &mut spec)?;
        let admission = Admission::new(self.ledger.graph().unwrap().clone());
        let spec = Arc::new(admission.admit(spec, self.ledger.queues())?);
        let submit = Command::Submit { user: Uid(user), spec, conditions, environment: Arc::default() };
        match self.commit(submit) {
            Ok(Reply::Submitted(id)) => Ok(id),
            other => Err(other.unwrap_err().to_string()),
        }
    }

    /// Submits a job as user 1. Returns `None` if the job is refused.
    pub(crate) fn submit_spec(&mut self, spec: Spec) -> Option<JobId> {
        self.submit_as(1, spec, Conditions::default()).ok()
    }

    /// Submits a job as user 1, with a time limit in minutes.
    pub(crate) fn submit(&mut self, flags: &Flags, minutes: Option<u64>) -> JobId {
        self.submit_spec(super::spec(&self.graph, flags, minutes)).unwrap()
    }

    /// Does as [`Self::submit`], but lets `edit` change the spec first.
    pub(crate) fn submit_with(
        &mut self,
        flags: &Flags,
        minutes: Option<u64>,
        edit: impl FnOnce(&mut Spec),
    ) -> JobId {
        let mut spec = super::spec(&self.graph, flags, minutes);
        edit(&mut spec);
        self.submit_as(1, spec, Conditions::default()).unwrap()
    }

    /// Runs one pass, and returns its decisions without committing them.
    pub(crate) fn plan(&mut self) -> Decisions {
        self.local.pass(&self.ledger, self.now).unwrap()
    }

    /// Runs one pass and commits its decisions. Returns whether another pass could decide something new.
    pub(crate) fn schedule(&mut self) -> bool {
        let mut decisions = self.plan();
        let index = self.ledger.index();
        for command in decisions.take_commands() {
            assert_eq!(self.commit(command), Ok(Reply::Granted { refused: Vec::new() }));
        }
        let is_due = decisions.pending_reasons.wake == Some(self.now);
        self.local.queue.note(&self.ledger, decisions.pending_reasons)
            || is_due
            || self.ledger.index() > index
    }

    /// Gives a node's agent one input, and adds the effects that take time to `busy`.
    pub(crate) fn send(&mut self, node: &str, input: Input) {
        for effect in self.agents.get_mut(node).unwrap().handle(input) {
            match effect {
                Effect::Start(attempt) => {
                    assert!(self.started.insert((node.into(), attempt)), "{attempt} started twice")
                }
                Effect::Prepare(..) | Effect::Clean(..) | Effect::TearDown(_) | Effect::Stop(..) => {}
                Effect::Control(..) | Effect::Record(..) | Effect::Forget(_) => continue,
            }
            self.busy.push((node.into(), effect));
        }
    }

    /// Gives a node's agent its current orders from the ledger.
    pub(crate) fn fetch_orders(&mut self, node: &str) {
        let orders =
            self.ledger.orders(self.graph.node(node).unwrap(), &self.agents[node].attempts()).unwrap();
        self.send(node, Input::Orders(orders));
    }

    /// Gives a node's agent its orders, and commits its report. Returns whether the agent had anything to
    /// report. It does nothing for a node that is cut off.
    pub(crate) fn sync(&mut self, node: &str) -> bool {
        if self.cut_off.contains(node) {
            return false;
        }
        self.fetch_orders(node);
        let Some(report) = self.agents[node].report() else { return false };
        self.commit(Command::Report { node: node.into(), report: report.clone() }).unwrap();
        self.send(node, Input::Acknowledged(report));
        true
    }

    /// Syncs every agent with the ledger until no agent has anything to report.
    pub(crate) fn sync_all(&mut self) {
        let nodes: Vec<String> = self.agents.keys().cloned().collect();
        while nodes.iter().filter(|node| self.sync(node)).count() > 0 {}
    }

    /// Finishes the effect at `position` in `busy`, with success or with failure. Finishing a `Stop` ends the
    /// job's tasks on that node with exit code 1.
    pub(crate) fn complete(&mut self, position: usize, succeeds: bool) {
        let (node, effect) = self.busy.remove(position);
        let result = if succeeds { Ok(()) } else { Err("it broke".to_owned()) };
        let input = match effect {
            Effect::Prepare(attempt, _) => {
                Input::Prepared(attempt, result.map_err(crate::agent::Failure::Job))
            }
            Effect::Start(attempt) => Input::Ended(attempt, Some((!succeeds).into()), None),
            Effect::Clean(attempt, _) => Input::Cleaned(attempt, result),
            Effect::TearDown(order) if order.stage_out.is_some() => {
                Input::TornDown(order.attempt, TornDown::StagedOut(result))
            }
            Effect::TearDown(order) => {
                Input::TornDown(order.attempt, result.map_or_else(TornDown::Failed, |()| TornDown::Removed))
            }
            Effect::Stop(attempt, _) => {
                let running =
                    self.busy.iter().position(|busy| *busy == (node.clone(), Effect::Start(attempt)));
                if let Some(position) = running {
                    self.complete(position, false);
                }
                return;
            }
            Effect::Control(..) | Effect::Record(..) | Effect::Forget(_) => unreachable!(),
        };
        self.send(&node, input);
    }

    /// Syncs the agents, and finishes with success every effect that `ends` selects, until nothing more
    /// happens. It runs no scheduling pass.
    pub(crate) fn settle(&mut self, ends: impl Fn(&str, &Effect) -> bool) {
        self.sync_all();
        while let Some(position) = self.busy.iter().position(|(node, effect)| ends(node, effect)) {
            self.complete(position, true);
            self.sync_all();
        }
    }

    /// Alternates [`Self::settle`] and scheduling passes until nothing more happens.
    pub(crate) fn run(&mut self, ends: impl Fn(&str, &Effect) -> bool) {
        loop {
            self.settle(&ends);
            if !self.schedule() {
                return;
            }
        }
    }

    /// Schedules and starts every job that can start, and finishes every effect except the tasks, which keep
    /// running.
    pub(crate) fn launch(&mut self) {
        self.run(|_, effect| !matches!(effect, Effect::Start(_)));
    }

    /// Runs every job that can start to its end.
    pub(crate) fn run_all(&mut self) {
        self.run(|_, _| true);
    }

    /// Lets one job's tasks exit with code 0, and otherwise does as [`Self::launch`].
    pub(crate) fn end(&mut self, job: JobId) {
        self.run(|_, effect| !matches!(effect, Effect::Start(attempt) if attempt.job != job));
    }

    pub(crate) fn job(&self, id: JobId) -> &Job {
        self.ledger.job(id).unwrap()
    }

    /// Why a job has not started, from the ledger or else from the last pass. `None` if neither has a reason.
    pub(crate) fn pending_reason(&self, job: &Job) -> Option<String> {
        if let Some(reason) = self.ledger.pending_reason(job) {
            return Some(reason.text);
        }
        self.local.queue.reason(&self.ledger, job.id).map(|reason| reason.to_string())
    }

    /// For each job: its outcome if it has ended, or why it waits, or else the nodes that it runs on.
    pub(crate) fn statuses(&self, jobs: &[JobId]) -> Vec<String> {
        let status = |&id: &JobId| {
            let job = self.ledger.find(id).unwrap();
            if let Some(outcome) = job.outcome {
                return outcome.to_string();
            }
            let nodes = Vec::from_iter(job.nodes.iter().map(|&node| self.graph[node].name()));
            self.pending_reason(&job).unwrap_or_else(|| hostlist::compress(&nodes))
        };
        jobs.iter().map(status).collect()
    }

    /// Forecasts a pending job's start, with no bound on the time that the forecast takes.
    pub(crate) fn forecast(&mut self, job: &Job) -> Forecast {
        let Local { queue, allocator, .. } = &mut self.local;
        let ahead = queue.ahead_of(&self.ledger, &job.queued_job(), self.now);
        let pass = allocator.dry_run(&self.ledger, &ahead, job.queued_job(), self.now).unwrap();
        pass.forecast(job.id, self.ledger.eligible_from(job).unwrap(), || || false)
    }

    /// The whole cluster's use of the resource type `name`, in that type's own unit, such as GiB for SSD.
    pub(crate) fn usage(&self, name: &str) -> Usage {
        let kind = self.graph.type_named(name).unwrap();
        let mut sum = Usage::default();
        for (_, usage) in self.ledger.usage().unwrap().into_iter().filter(|((_, of), _)| *of == kind) {
            sum += usage;
        }
        let steps = self.graph.base_units_per_unit(kind);
        Usage {
            total: sum.total / steps,
            allocated: sum.allocated / steps,
            foreign: sum.foreign / steps,
            unavailable: sum.unavailable / steps,
            overcommit: sum.overcommit / steps,
        }
    }
}

impl Drop for World {
    /// If `BERTH_LOGS` names a folder, writes the ledger's log there, for `tests/formats` to record.
    fn drop(&mut self) {
        let Some(folder) = std::env::var_os("BERTH_LOGS") else { return };
        let test = std::thread::current().name().unwrap_or_default().replace("::", "-");
        // One test may make many worlds, as the test of the scenarios does.
        static WORLDS: AtomicUsize = AtomicUsize::new(0);
        let number = WORLDS.fetch_add(1, Ordering::Relaxed);
        let path = std::path::Path::new(&folder).join(format!("{test}-{number}.json"));
        let entries = Vec::from_iter((1_u64..).zip(&self.log));
        std::fs::write(path, serde_json::to_vec(&entries).unwrap()).unwrap();
    }
}
