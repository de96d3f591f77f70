//! A whole cluster in memory: the real ledger, allocator, racks and agents, with the I/O left to the test.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::agent::{Agent, Effect, Input, TornDown};
use crate::graph::{Graph, Inventory, ShardId};
use crate::job::{Attempt, JobId, Spec, Uid};
use crate::ledger::{Command, Entry, Event, Job, Ledger, Reply, Response, Usage};
use crate::matcher;
use crate::queue::{Allocator, Policy, Queue, Rack, Round, Verdicts};
use crate::request::{Flags, Shapes};
use crate::time::Timestamp;

/// Copies of the shards, with an allocator that reaches them only through scripts.
pub(crate) struct Sharded {
    allocator: Allocator,
    racks: BTreeMap<ShardId, Rack>,
    shapes: Shapes,
    pub(crate) exchanges: usize,
}

impl Sharded {
    pub(crate) fn new(machine: &crate::machine::Machine) -> Self {
        let graph = machine.graph();
        let racks = graph.shards().map(|shard| (shard, Rack::new(machine.shard(shard).clone()))).collect();
        Self {
            allocator: Allocator::new(graph.clone()),
            racks,
            shapes: Shapes::new(graph.clone()),
            exchanges: 0,
        }
    }

    pub(crate) fn apply(&mut self, graph: &Graph, change: &crate::shard::Change) {
        for shard in change.shards(graph) {
            self.racks.entry(shard).and_modify(|rack| rack.apply(change));
        }
    }

    /// The caller must book the grants.
    pub(crate) fn pass(
        &mut self,
        machine: &crate::machine::Machine,
        round: Round,
        now: Timestamp,
    ) -> Verdicts {
        let mut plan = self.allocator.plan(machine, round, now);
        while let scripts = plan.advance()
            && !scripts.is_empty()
        {
            self.exchanges += 1;
            for (shard, script) in scripts {
                let shapes: Vec<_> =
                    script.requests().iter().map(|request| self.shapes.get(request).unwrap()).collect();
                plan.absorb(shard, self.racks.get_mut(&shard).unwrap().run(script, &shapes).unwrap())
                    .unwrap();
            }
        }
        let verdicts = plan.take_verdicts();
        self.allocator.learn(plan);
        verdicts
    }
}

pub(crate) struct World {
    pub(crate) ledger: Ledger,
    pub(crate) graph: Arc<Graph>,
    pub(crate) policy: Policy,
    pub(crate) now: Timestamp,
    pub(crate) queue: Queue,
    pub(crate) sharded: Sharded,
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
        let mut ledger = Ledger::default();
        let install = Entry { at: Timestamp(0), request: None, command: Command::Install(inventory) };
        ledger.apply(1, &install).0.unwrap();
        let graph = ledger.graph().unwrap().clone();
        let agents = graph
            .nodes()
            .map(|node| (graph[node].name(), Agent::new(graph[node].name(), false, 0)))
            .collect();
        let (queue, sharded) = (Queue::default(), Sharded::new(ledger.machine().unwrap()));
        let (policy, now, busy, cut_off, started) = Default::default();
        let mut world = Self {
            ledger,
            graph,
            policy,
            now,
            queue,
            sharded,
            agents,
            busy,
            cut_off,
            started,
            log: vec![install],
        };
        world.talk_all();
        world
    }

    /// Applies an entry, and audits the result.
    pub(crate) fn commit_entry(&mut self, entry: Entry) -> Response {
        let (response, events) = self.ledger.apply(self.ledger.index() + 1, &entry);
        self.log.push(entry);
        for event in &events {
            self.queue.apply(event);
            if let Event::Resources(change) = event {
                self.sharded.apply(&self.graph, change);
            }
        }
        if events.contains(&Event::Installed) {
            self.graph = self.ledger.graph().unwrap().clone();
            self.sharded = Sharded::new(self.ledger.machine().unwrap());
            self.agents.retain(|name, _| self.graph.node(name).is_some());
            for name in self.graph.nodes().map(|node| self.graph[node].name()) {
                self.agents
                    .entry(name.clone())
                    .or_insert_with(|| Agent::new(name, false, self.ledger.index()));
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
        (self.queue, self.sharded) = (Queue::new(&restored), Sharded::new(restored.machine().unwrap()));
        self.ledger = restored;
    }

    pub(crate) fn pass_minutes(&mut self, minutes: u64) {
        self.now = self.now.after(Some(Duration::from_secs(60 * minutes)));
    }

    pub(crate) fn submit_spec(&mut self, spec: Spec) -> Option<JobId> {
        self.ledger.machine().unwrap().admit(&spec).ok()?;
        let submit = Command::Submit { user: Uid(1), spec: Arc::new(spec), environment: Arc::default() };
        let Ok(Reply::Submitted(id)) = self.commit(submit) else { panic!("an admitted job was refused") };
        Some(id)
    }

    pub(crate) fn submit(&mut self, flags: &Flags, minutes: Option<u64>) -> JobId {
        self.submit_spec(super::spec(&self.graph, flags, minutes)).unwrap()
    }

    pub(crate) fn plan(&mut self) -> Verdicts {
        let round =
            Round { policy: self.policy, matching: matcher::Policy::default(), jobs: self.queue.front(1000) };
        self.sharded.pass(self.ledger.machine().unwrap(), round, self.now)
    }

    pub(crate) fn schedule(&mut self) {
        let verdicts = self.plan();
        self.queue.note(&verdicts.waits);
        assert_eq!(self.commit(Command::Grant(verdicts.grants)), Ok(Reply::Granted { refused: Vec::new() }));
    }

    pub(crate) fn tell(&mut self, node: &str, input: Input) {
        for effect in self.agents.get_mut(node).unwrap().handle(input) {
            match effect {
                Effect::Start(attempt) => {
                    assert!(self.started.insert((node.into(), attempt)), "{attempt} started twice")
                }
                Effect::Prepare(..) | Effect::Clean(..) | Effect::TearDown(_) | Effect::Stop(_) => {}
                Effect::Record(..) | Effect::Forget(_) => continue,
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
            Effect::Start(attempt) => Input::Ended(attempt, Some((!well).into())),
            Effect::Clean(attempt, _) => Input::Cleaned(attempt, result),
            Effect::TearDown(order) => {
                Input::TornDown(order.attempt, result.map_or_else(TornDown::Failed, |()| TornDown::Removed))
            }
            Effect::Stop(attempt) => {
                let running =
                    self.busy.iter().position(|busy| *busy == (node.clone(), Effect::Start(attempt)));
                return running.into_iter().for_each(|position| self.complete(position, false));
            }
            Effect::Record(..) | Effect::Forget(_) => unreachable!(),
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
            let waiting = self.queue.front(usize::MAX).len();
            self.schedule();
            if waiting == self.queue.front(usize::MAX).len() {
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

    /// The use of a kind over the whole machine, in its own units.
    pub(crate) fn usage(&self, name: &str) -> Usage {
        let (kind, mut sum) = (self.graph.kind(name).unwrap(), Usage::default());
        self.ledger
            .usage()
            .unwrap()
            .into_iter()
            .filter(|((_, of), _)| *of == kind)
            .for_each(|(_, usage)| sum += usage);
        let steps = self.graph.steps_per_unit(kind);
        Usage {
            total: sum.total / steps,
            allocated: sum.allocated / steps,
            unavailable: sum.unavailable / steps,
        }
    }
}
