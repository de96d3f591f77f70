//! A node, and its daemon: the real `Agent` and `AgentLink`, joined as the binary joins them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_net::api::agents::{AskWitness, Inspect, ShowWitness, WakeAgent, Welcome};
use berth_net::{AgentLink, Call, EncodedReply, Incoming, Leases, lock};
use berth_sched::agent::{Agent, Effect, Identity, Input, Inspection, Started};
use berth_sched::graph::{Graph, VertexId};
use berth_sched::job::Attempt;
use tokio::sync::{mpsc, watch};
use uuid::Uuid;

use super::attempt::{Daemon, Worker};
use super::ground_truth::Record;
use super::leases::Holder;
use super::network::Socket;
use super::process_run::ProcessRun;
use super::{End, GroundTruth, Host, Mishap};
use crate::checks::Check;
use crate::world::World;
use crate::{dice, trace};

const TEARDOWN_RETRY: Duration = Duration::from_secs(1);
const CLONE_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Node {
    pub(crate) id: VertexId,
    pub(crate) name: String,
    agent: Mutex<Option<ProcessRun>>,
    /// Its agent's, from when that starts.
    listener: Mutex<Option<Arc<Listener>>>,
    boots: AtomicU64,
}

/// What an agent answers.
pub(super) struct Listener {
    pub(super) socket: Socket,
    address: String,
    identity: Identity,
    leases: Arc<Leases>,
    link: Arc<AgentLink>,
}

impl Listener {
    pub(super) async fn answer(&self, incoming: Incoming) -> EncodedReply {
        match incoming.method() {
            AskWitness::METHOD => incoming.answer(async |call| self.leases.ask(&call)).await,
            ShowWitness::METHOD => incoming.answer(async |call| self.leases.show(&call)).await,
            Inspect::METHOD => {
                let seen =
                    Inspection { attempts: Vec::new(), shares: None, process: Some(self.identity.process) };
                incoming.answer(async |_: Inspect| Ok(seen)).await
            }
            WakeAgent::METHOD => {
                let nudge = async |nudge| {
                    self.link.nudge(nudge);
                    Ok(())
                };
                incoming.answer(nudge).await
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

    pub(super) fn listener(&self, address: &str) -> Option<Arc<Listener>> {
        lock(&self.listener).clone().filter(|listener| listener.address == address)
    }

    /// Starts a second agent with this node's name, as on a host that was cloned from it. It gives up soon.
    pub(crate) fn start_clone(&self, world: &Arc<World>) {
        trace::event(format!("{}: a clone of its agent starts", self.name));
        let socket = Socket::new(world, Host::Node(self.id), ProcessRun::default());
        let link = AgentLink::new(&socket, &world.setup.outside, &self.name, mpsc::unbounded_channel().0);
        let identity =
            Identity { disk: dice::uuid(), boot: dice::uuid(), process: dice::uuid(), is_new: true };
        tokio::spawn(async move {
            if let Ok(Err(_)) = tokio::time::timeout(CLONE_PATIENCE, link.hello(identity)).await {
                trace::count("clones refused");
            }
        });
    }

    /// Unless it runs already.
    pub(crate) fn start_agent(&self, world: &Arc<World>) {
        lock(&self.agent).get_or_insert_with(|| {
            trace::event(format!("{}: its agent starts", self.name));
            let socket = Socket::new(world, Host::Node(self.id), ProcessRun::default());
            let boot = Uuid::from_u64_pair(0, self.boots.load(Ordering::Relaxed));
            let identity = Identity { disk: Uuid::max(), boot, process: dice::uuid(), is_new: false };
            socket.life.spawn(serve(socket.clone(), self.id, self.name.clone(), identity));
            socket.life
        });
    }

    /// Its hooks die with it, and its tasks do not. Tells whether it was running.
    pub(crate) fn kill_agent(&self) -> bool {
        let Some(process_run) = lock(&self.agent).take() else { return false };
        process_run.end();
        *lock(&self.listener) = None;
        trace::event(format!("{}: its agent is killed", self.name));
        trace::count("agent crashes");
        true
    }

    /// Only the existence of each record is sure to outlast it.
    pub(crate) fn cut_power(&self, world: &World) -> bool {
        let was_running = self.kill_agent();
        trace::event(format!("{}: it loses power", self.name));
        self.boots.fetch_add(1, Ordering::Relaxed);
        let GroundTruth { tasks, records, mishaps, .. } = &mut *lock(&world.ground_truth);
        for (_, task) in tasks.iter_mut().filter(|((node, _), _)| *node == self.id) {
            task.is_forgotten |= dice::one_in(2);
            task.end.send_modify(|end| _ = end.get_or_insert(End::PowerCut));
        }
        for (&(_, attempt), record) in records.iter_mut().filter(|((node, _), _)| *node == self.id) {
            mishaps.insert((attempt, Mishap::Interrupted));
            if dice::one_in(2) {
                *record = Record::default();
            }
            // The next agent notices the reboot, and so doubts a record that says no task has started.
            if record.started == Started::No {
                record.started = Started::Unknown;
            }
        }
        was_running
    }
}

async fn serve(socket: Socket, node: VertexId, name: String, identity: Identity) {
    let world = &socket.world;
    let process_run = &socket.life;
    let (inputs, mut received) = mpsc::unbounded_channel();
    let link = Arc::new(AgentLink::new(&socket, &world.setup.outside, &name, inputs.clone()));
    let address = format!("{name}:{}", dice::pick([1, 1, 1, 2]));
    let holder = Arc::new(Holder::new(world, node));
    let stored = lock(&world.ground_truth).witnesses.get(&node).cloned().unwrap_or_default();
    let leases = Arc::new(Leases::new(&name, holder.clone(), stored));
    let listener = Listener {
        socket: socket.clone(),
        address: address.clone(),
        identity,
        leases: leases.clone(),
        link: link.clone(),
    };
    *lock(&world.node(node).listener) = Some(Arc::new(listener));
    process_run.spawn(leases.clone().renew_by_witnesses(socket.clone()));
    let Welcome { min_index: ground_truth, version, .. } = match link.hello(identity).await {
        Ok(welcome) => welcome,
        // An upgrade does not wait for a node that is down. Its admin has to replace the agent.
        Err(_) if socket.newest < lock(&world.checker).history.version => return,
        Err(fault) => return trace::fail(Check::Running, format!("the agent of {name} exits: {fault}")),
    };
    let mut agent = Agent::new(address, world.setup.config.hooks.ssd_teardown_revokes, ground_truth, version);
    let daemon = Daemon {
        world: world.clone(),
        life: process_run.clone(),
        node,
        name: name.clone(),
        inputs,
        holder,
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
    let attempts = watch::Sender::new(agent.attempts());
    let reports = watch::Sender::new(None);
    let watching = link.clone().watch(identity, leases, ground_truth, attempts.subscribe());
    process_run.spawn(async move {
        trace::fail(Check::Running, format!("the agent of {name} is put out: {}", watching.await))
    });
    process_run.spawn(link.report(reports.subscribe()));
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

fn dispatch(daemon: &Daemon, workers: &mut BTreeMap<Attempt, Worker>, effect: Effect) {
    match effect {
        Effect::TearDown(order) => daemon.life.spawn(daemon.clone().tear_down(order)),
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
