//! A whole cluster in memory: the real ledger, allocator, racks and agents, with the I/O left to the test.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::agent::{Agent, Effect, Input, TornDown};
use crate::allocator::{Decisions, Forecast};
use crate::graph::{Graph, Inventory, Usage};
use crate::job::{Attempt, Conditions, JobId, JobRef, Spec, Uid};
use crate::ledger::{Command, Entry, Job, JobAction, Ledger, Reply, Response, Selection, StateChange};
use crate::plugin::Plugins;
use crate::policy::QueueEdit;
use crate::request::Flags;
use crate::sim::Local;
use crate::text::hostlist;
use crate::time::Timestamp;
use crate::version::Version;

/// Keys and values, from `key=value key=value`.
pub(crate) fn pairs(text: &str) -> Vec<(String, String)> {
    let pairs = text.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.map(|(key, value)| (key.into(), value.into())).collect()
}

pub(crate) struct World {
    pub(crate) ledger: Ledger,
    pub(crate) graph: Arc<Graph>,
    pub(crate) now: Timestamp,
    pub(crate) local: Local,
    pub(crate) agents: BTreeMap<String, Agent>,
    /// Effects that have begun, and end when the test says.
    pub(crate) busy: Vec<(String, Effect)>,
    /// Agents that can neither hear nor be heard.
    pub(crate) cut_off: BTreeSet<String>,
    pub(crate) started: BTreeSet<(String, Attempt)>,
    pub(crate) log: Vec<Entry>,
}

impl World {
    pub(crate) fn new(inventory: Inventory) -> Self {
        let mut world = Self::unattended(inventory);
        world.talk_all();
        world
    }

    /// Before any agent has reported.
    pub(crate) fn unattended(inventory: Inventory) -> Self {
        Self::in_version(Version::NEWEST, inventory)
    }

    /// Before any agent has reported.
    pub(crate) fn in_version(version: Version, inventory: Inventory) -> Self {
        let mut ledger = Ledger::default();
        let commands = [Command::Upgrade(version), Command::Install(inventory)];
        let log = Vec::from(commands.map(|command| Entry { at: Timestamp(0), request: None, command }));
        for (index, entry) in (1..).zip(&log) {
            ledger.apply(index, entry).0.unwrap();
        }
        let graph = ledger.graph().unwrap().clone();
        let agents = graph
            .nodes()
            .map(|node| (graph[node].name(), Agent::new(graph[node].name(), false, 0, version)))
            .collect();
        let local = Local::new(&ledger, Plugins::default()).unwrap();
        let (now, busy, cut_off, started) = Default::default();
        Self { ledger, graph, now, local, agents, busy, cut_off, started, log }
    }

    /// Applies an entry, and audits the result.
    pub(crate) fn commit_entry(&mut self, entry: Entry) -> Response {
        let (response, events) = self.ledger.apply(self.ledger.index() + 1, &entry);
        self.log.push(entry);
        self.local.follow(&self.ledger, &events);
        if events.contains(&StateChange::Installed) {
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
        self.commit_entry(Entry { at: self.now, request: None, command })
    }

    /// A new leader, on a server that has only a snapshot.
    pub(crate) fn fail_over(&mut self) {
        let restored = Ledger::restore(self.ledger.records()).unwrap();
        assert!(restored.records().eq(self.ledger.records()));
        assert_eq!(restored.usage(), self.ledger.usage());
        self.local = Local::new(&restored, Plugins::default()).unwrap();
        self.ledger = restored;
    }

    pub(crate) fn pass_minutes(&mut self, minutes: u64) {
        self.now = self.now.after(Some(Duration::from_secs(60 * minutes)));
        if self.ledger.next_due().is_some_and(|due| due <= self.now) {
            self.commit(Command::Tick).unwrap();
        }
    }

    pub(crate) fn configure(&mut self, changes: &str) {
        self.commit(Command::Configure(pairs(changes))).unwrap();
    }

    /// Creates the queue if need be.
    pub(crate) fn edit_queue(&mut self, name: &str, rules: &str) -> Result<(), String> {
        let edit =
            if self.ledger.queues().rules.contains_key(name) { QueueEdit::Set } else { QueueEdit::Create };
        let command = Command::EditQueue { name: name.into(), edit: edit(pairs(rules)) };
        self.commit(command).map(drop).map_err(|why| why.to_string())
    }

    pub(crate) fn control_as_admin(&mut self, job: impl Into<JobRef>, verb: JobAction) -> Result<(), String> {
        let command = Command::AdminControl { user: Uid(0), jobs: Selection::These(vec![job.into()]), verb };
        self.commit(command).map(drop).map_err(|why| why.to_string())
    }

    pub(crate) fn control(&mut self, job: impl Into<JobRef>, verb: JobAction) -> Result<(), String> {
        let command = Command::Control { user: Uid(1), jobs: Selection::These(vec![job.into()]), verb };
        self.commit(command).map(drop).map_err(|why| why.to_string())
    }

    pub(crate) fn submit_as(
        &mut self,
        user: u32,
        spec: Spec,
        conditions: Conditions,
    ) -> Result<JobId, String> {
        let spec = Arc::new(
            crate::allocator::Admission::new(self.ledger.graph().unwrap().clone())
                .admit(spec, self.ledger.queues())?,
        );
        match self.commit(Command::Submit { user: Uid(user), spec, conditions, environment: Arc::default() })
        {
            Ok(Reply::Submitted(id)) => Ok(id),
            other => Err(other.unwrap_err().to_string()),
        }
    }

    pub(crate) fn submit_spec(&mut self, spec: Spec) -> Option<JobId> {
        self.submit_as(1, spec, Conditions::default()).ok()
    }

    pub(crate) fn submit(&mut self, flags: &Flags, minutes: Option<u64>) -> JobId {
        self.submit_spec(super::spec(&self.graph, flags, minutes)).unwrap()
    }

    /// Submits a job whose spec has been edited.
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

    pub(crate) fn plan(&mut self) -> Decisions {
        self.local.pass(&self.ledger, self.now).unwrap()
    }

    /// One pass. Tells whether another could decide something new.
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

    pub(crate) fn tell(&mut self, node: &str, input: Input) {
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

    pub(crate) fn fetch_orders(&mut self, node: &str) {
        let orders =
            self.ledger.orders(self.graph.node(node).unwrap(), &self.agents[node].attempts()).unwrap();
        self.tell(node, Input::Orders(orders));
    }

    /// One round between an agent and the ledger. Tells whether the agent had news.
    pub(crate) fn talk(&mut self, node: &str) -> bool {
        if self.cut_off.contains(node) {
            return false;
        }
        self.fetch_orders(node);
        let Some(report) = self.agents[node].report() else { return false };
        self.commit(Command::Report { node: node.into(), report: report.clone() }).unwrap();
        self.tell(node, Input::Acknowledged(report));
        true
    }

    pub(crate) fn talk_all(&mut self) {
        let nodes: Vec<String> = self.agents.keys().cloned().collect();
        while nodes.iter().filter(|node| self.talk(node)).count() > 0 {}
    }

    /// Ends one effect, well or badly.
    pub(crate) fn complete(&mut self, position: usize, well: bool) {
        let (node, effect) = self.busy.remove(position);
        let result = if well { Ok(()) } else { Err("it broke".to_owned()) };
        let input = match effect {
            Effect::Prepare(attempt, _) => {
                Input::Prepared(attempt, result.map_err(crate::agent::Failure::Job))
            }
            Effect::Start(attempt) => Input::Ended(attempt, Some((!well).into()), None),
            Effect::Clean(attempt, _) => Input::Cleaned(attempt, result),
            Effect::TearDown(order) => {
                Input::TornDown(order.attempt, result.map_or_else(TornDown::Failed, |()| TornDown::Removed))
            }
            Effect::Stop(attempt, _) => {
                let running =
                    self.busy.iter().position(|busy| *busy == (node.clone(), Effect::Start(attempt)));
                return running.into_iter().for_each(|position| self.complete(position, false));
            }
            Effect::Control(..) | Effect::Record(..) | Effect::Forget(_) => unreachable!(),
        };
        self.tell(&node, input);
    }

    /// Talks, and ends every effect that `ends` picks, until nothing more happens.
    pub(crate) fn settle(&mut self, ends: impl Fn(&str, &Effect) -> bool) {
        self.talk_all();
        while let Some(position) = self.busy.iter().position(|(node, effect)| ends(node, effect)) {
            self.complete(position, true);
            self.talk_all();
        }
    }

    /// The same, with scheduling passes in between.
    pub(crate) fn run(&mut self, ends: impl Fn(&str, &Effect) -> bool) {
        loop {
            self.settle(&ends);
            if !self.schedule() {
                return;
            }
        }
    }

    /// Runs everything but the tasks, which stay running.
    pub(crate) fn launch(&mut self) {
        self.run(|_, effect| !matches!(effect, Effect::Start(_)));
    }

    pub(crate) fn run_all(&mut self) {
        self.run(|_, _| true);
    }

    /// Ends one job's tasks, and leaves the others running.
    pub(crate) fn end(&mut self, job: JobId) {
        self.run(|_, effect| !matches!(effect, Effect::Start(attempt) if attempt.job != job));
    }

    pub(crate) fn job(&self, id: JobId) -> &Job {
        self.ledger.job(id).unwrap()
    }

    /// Why a job has not started, from the ledger or else from the last pass. `None` if neither has a reason.
    pub(crate) fn pending_reason(&self, job: &Job) -> Option<String> {
        if let Some(reason) = self.ledger.obstacle(job) {
            return Some(reason.text);
        }
        self.local.queue.reason(&self.ledger, job.id).map(|reason| reason.to_string())
    }

    /// For each job: its outcome if it has ended, or why it waits, or else the nodes that it runs on.
    pub(crate) fn standings(&self, jobs: &[JobId]) -> Vec<String> {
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

    pub(crate) fn forecast(&mut self, job: &Job) -> Forecast {
        let Local { queue, allocator, .. } = &mut self.local;
        let ahead = queue.ahead_of(&self.ledger, &job.queued_job(), self.now);
        let pass = allocator.dry_run(&self.ledger, &ahead, job.queued_job(), self.now).unwrap();
        pass.forecast(job.id, self.ledger.eligible_from(job).unwrap(), || false)
    }

    /// The use of a kind over the whole machine, in its own units.
    pub(crate) fn usage(&self, name: &str) -> Usage {
        let kind = self.graph.kind(name).unwrap();
        let mut sum = Usage::default();
        for (_, usage) in self.ledger.usage().unwrap().into_iter().filter(|((_, of), _)| *of == kind) {
            sum += usage;
        }
        let steps = self.graph.steps_per_unit(kind);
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
    /// Writes its log for `tests/formats`, if that is being recorded.
    fn drop(&mut self) {
        let Some(folder) = std::env::var_os("BERTH_LOGS") else { return };
        let test = std::thread::current().name().unwrap_or_default().replace("::", "-");
        let path = std::path::Path::new(&folder).join(format!("{test}-{}.json", self.log.len()));
        let entries = Vec::from_iter((1_u64..).zip(&self.log));
        std::fs::write(path, serde_json::to_vec(&entries).unwrap()).unwrap();
    }
}
