//! A node and its agent. The agent's decisions come from the real `Agent`, `AgentLink` and `Leases`, which
//! this file joins as the real daemon does. `attempt.rs` carries out the agent's effects.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_net::api::agents::{AskWitness, Inspect, ShowWitness, WakeAgent, Welcome};
use berth_net::{AgentLink, Call, EncodedReply, Incoming, Leases, Role, lock};
use berth_sched::agent::{Agent, Effect, Identity, Input, Inspection, Started};
use berth_sched::graph::{Graph, VertexId};
use berth_sched::job::Attempt;
use tokio::sync::{mpsc, watch};
use uuid::Uuid;

use super::attempt::{Daemon, Worker};
use super::ground_truth::AttemptRecord;
use super::leases::NodeLeases;
use super::network::Socket;
use super::{GroundTruth, Host, Mishap, TaskEnd};
use crate::checks::Check;
use crate::executor::ProcessRun;
use crate::world::World;
use crate::{dice, trace};

/// How often an agent retries the teardowns that have failed.
const TEARDOWN_RETRY: Duration = Duration::from_secs(1);
/// How long a cloned agent waits to be admitted before it gives up.
const CLONE_TIMEOUT: Duration = Duration::from_secs(1);

/// One compute node, with the agent that runs on it.
pub(crate) struct Node {
    pub(crate) id: VertexId,
    pub(crate) name: String,
    /// `None` while the agent is down.
    agent: Mutex<Option<ProcessRun>>,
    /// `None` until the agent has started to answer calls.
    listener: Mutex<Option<Arc<Listener>>>,
    /// How often the node has lost power. Its boot id is made from this.
    boots: AtomicU64,
}

/// Answers the calls that servers and other agents make to one agent process.
pub(super) struct Listener {
    pub(super) socket: Socket,
    address: String,
    identity: Identity,
    leases: Arc<Leases>,
    link: Arc<AgentLink>,
    /// The attempts that the agent knows of, which it shows to an audit.
    attempts: watch::Receiver<Vec<Attempt>>,
}

impl Listener {
    pub(super) async fn answer(&self, incoming: Incoming) -> EncodedReply {
        match incoming.method() {
            AskWitness::METHOD => incoming.answer(async |call| self.leases.ask(&call)).await,
            ShowWitness::METHOD => incoming.answer(async |call| self.leases.show(&call)).await,
            Inspect::METHOD => {
                let attempts = self.attempts.borrow().clone();
                let seen = Inspection { attempts, ssd_shares: None, process: Some(self.identity.process) };
                incoming.answer(async |_: Inspect| Ok(seen)).await
            }
            WakeAgent::METHOD => {
                let wake = async |call| {
                    self.link.wake(call);
                    Ok(())
                };
                incoming.answer(wake).await
            }
            _ => incoming.unknown(),
        }
    }
}

impl Node {
    pub(crate) fn new(graph: &Graph, id: VertexId) -> Self {
        Self {
            id,
            name: graph[id].name(),
            agent: Mutex::default(),
            listener: Mutex::default(),
            boots: AtomicU64::new(0),
        }
    }

    /// Returns the agent that listens at `address`. After a restart, it may be at another port than the
    /// caller knows.
    pub(super) fn listener(&self, address: &str) -> Option<Arc<Listener>> {
        lock(&self.listener).clone().filter(|listener| listener.address == address)
    }

    /// Starts a second agent with this node's name, as on a host that was cloned from this one. The clone
    /// only says hello, and gives up after [`CLONE_TIMEOUT`].
    pub(crate) fn start_clone(&self, world: &Arc<World>) {
        trace::event(format!("{}: a clone of its agent starts", self.name));
        let socket = self.socket(world, world.environment.clone());
        let link =
            AgentLink::new(&socket, &world.setup.client_config, &self.name, mpsc::unbounded_channel().0);
        let identity =
            Identity { disk: dice::uuid(), boot: dice::uuid(), process: dice::uuid(), is_new: true };
        world.environment.spawn(async move {
            if let Ok(Err(_)) = tokio::time::timeout(CLONE_TIMEOUT, link.hello(identity)).await {
                trace::count("clones refused");
            }
        });
    }

    fn socket(&self, world: &Arc<World>, process: ProcessRun) -> Socket {
        Socket::new(world, Host::Node(self.id), Role::Agent(self.name.clone()).into(), process)
    }

    /// Starts the node's agent, unless it runs already.
    pub(crate) fn start_agent(&self, world: &Arc<World>) {
        let mut agent = lock(&self.agent);
        if agent.is_some() {
            return;
        }
        trace::event(format!("{}: its agent starts", self.name));
        let process = agent.insert(ProcessRun::start());
        let boot = Uuid::from_u64_pair(0, self.boots.load(Ordering::Relaxed));
        let identity = Identity { disk: Uuid::max(), boot, process: dice::uuid(), is_new: false };
        process.spawn(run_agent(self.socket(world, process.clone()), self.id, self.name.clone(), identity));
    }

    /// Kills the node's agent and its hooks. The jobs' tasks run on. Returns whether the agent was running.
    pub(crate) fn kill_agent(&self) -> bool {
        let Some(process) = lock(&self.agent).take() else { return false };
        process.kill();
        *lock(&self.listener) = None;
        trace::event(format!("{}: its agent is killed", self.name));
        trace::count("agent crashes");
        true
    }

    /// Replaces the node's agent with a new process. An agent that is down stays down.
    pub(super) fn restart_agent(&self, world: &Arc<World>) {
        if self.kill_agent() {
            self.start_agent(world);
        }
    }

    /// Freezes the node's agent and its hooks for `span`, as SIGSTOP and SIGCONT do. The jobs' tasks run on.
    pub(crate) fn freeze_agent(&self, span: Duration) {
        if let Some(process) = &*lock(&self.agent) {
            trace::event(format!("{}: its agent is frozen for {span:?}", self.name));
            trace::count("agents frozen");
            process.freeze(span);
        }
    }

    pub(crate) fn is_agent_frozen(&self) -> bool {
        lock(&self.agent).as_ref().is_some_and(ProcessRun::is_frozen)
    }

    /// Kills the agent and all tasks. Each attempt record still exists afterwards, but may have lost what was
    /// written to it. Returns whether the agent was running.
    pub(crate) fn cut_power(&self, world: &World) -> bool {
        let was_running = self.kill_agent();
        trace::event(format!("{}: it loses power", self.name));
        self.boots.fetch_add(1, Ordering::Relaxed);
        let GroundTruth { tasks, records, mishaps, .. } = &mut *lock(&world.ground_truth);
        for (_, task) in tasks.iter_mut().filter(|((node, _), _)| *node == self.id) {
            task.is_forgotten |= dice::one_in(2);
            task.end.send_modify(|end| _ = end.get_or_insert(TaskEnd::PowerCut));
        }
        for (&(_, attempt), record) in records.iter_mut().filter(|((node, _), _)| *node == self.id) {
            mishaps.insert((attempt, Mishap::Interrupted));
            if dice::one_in(2) {
                *record = AttemptRecord::default();
            }
            // The next agent notices the reboot, and so doubts a record that says no task has started.
            if record.started == Started::No {
                record.started = Started::Unknown;
            }
        }
        was_running
    }
}

/// The main task of an agent process. It says hello to the cluster, takes over the attempts recorded on its
/// node, and then feeds each input to the real [`Agent`].
async fn run_agent(socket: Socket, node: VertexId, name: String, identity: Identity) {
    let world = &socket.world;
    let process = &socket.process;
    let (inputs, mut received) = mpsc::unbounded_channel();
    let link = Arc::new(AgentLink::new(&socket, &world.setup.client_config, &name, inputs.clone()));
    // One agent in four listens on another port, so that a restart may change a node's address.
    let address = format!("{name}:{}", dice::pick([1, 1, 1, 2]));
    let node_leases = Arc::new(NodeLeases::new(world, node));
    let stored = lock(&world.ground_truth).witnesses.get(&node).cloned().unwrap_or_default();
    let leases = Arc::new(Leases::new(&name, node_leases.clone(), stored));
    let attempts = watch::Sender::new(Vec::new());
    let listener = Listener {
        socket: socket.clone(),
        address: address.clone(),
        identity,
        leases: leases.clone(),
        link: link.clone(),
        attempts: attempts.subscribe(),
    };
    *lock(&world.node(node).listener) = Some(Arc::new(listener));
    process.spawn(leases.clone().renew_by_witnesses(socket.clone()));
    let Welcome { min_index, version, .. } = match link.hello(identity).await {
        Ok(welcome) => welcome,
        // An upgrade does not wait for a node that is down, so an old agent may be refused. An admin must
        // replace it.
        Err(_) if socket.newest_version < lock(&world.checker).history.version => return,
        Err(error) => return trace::fail(Check::Running, format!("the agent of {name} exits: {error}")),
    };
    let mut agent = Agent::new(address, world.setup.config.hooks.ssd_teardown_revokes, min_index, version);
    let daemon = Daemon {
        world: world.clone(),
        process: process.clone(),
        node,
        name: name.clone(),
        inputs,
        node_leases,
        leases: leases.clone(),
    };
    let mut workers = BTreeMap::new();
    let records = lock(&world.ground_truth).records.clone();
    for ((_, attempt), record) in records.into_iter().filter(|((at, _), _)| *at == node) {
        let take_over = agent.recover(attempt, record.progress, record.started);
        if let Some(effect) = take_over {
            dispatch(&daemon, &mut workers, effect);
        }
    }
    attempts.send_replace(agent.attempts());
    let reports = watch::Sender::new(None);
    let watching = link.clone().watch(identity, leases, min_index, attempts.subscribe());
    process.spawn(async move {
        trace::fail(Check::Running, format!("the agent of {name} is put out: {}", watching.await))
    });
    process.spawn(link.report(reports.subscribe()));
    let mut retry = tokio::time::interval(TEARDOWN_RETRY);
    loop {
        let input = tokio::select! {
            Some(input) = received.recv() => input,
            _ = retry.tick() => Input::Retry,
        };
        for effect in agent.handle(input) {
            dispatch(&daemon, &mut workers, effect);
        }
        attempts.send_replace(agent.attempts());
        reports.send_replace(agent.report());
    }
}

/// Carries out one of the agent's effects, or passes it to the worker of its attempt.
fn dispatch(daemon: &Daemon, workers: &mut BTreeMap<Attempt, Worker>, effect: Effect) {
    match effect {
        Effect::TearDown(order) => _ = daemon.process.spawn(daemon.clone().tear_down(order)),
        Effect::Control(..) => {}
        Effect::Forget(attempt) => {
            workers.remove(&attempt);
            lock(&daemon.world.ground_truth).records.remove(&(daemon.node, attempt));
        }
        Effect::Prepare(attempt, _)
        | Effect::Start(attempt)
        | Effect::Stop(attempt, _)
        | Effect::Clean(attempt, _)
        | Effect::Record(attempt, _) => {
            workers.entry(attempt).or_insert_with(|| Worker::spawn(daemon.clone(), attempt)).push(effect)
        }
    }
}
