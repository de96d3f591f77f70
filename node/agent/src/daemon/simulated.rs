//! Simulates the agents of all nodes in one process, for trying large clusters on one host. Each simulated
//! agent runs the real state machine and speaks the real protocol over connections of its own, but starts no
//! process.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use berth_net::api::agents::{Inspect, ShowWitness, WakeAgent, Welcome};
use berth_net::api::resources::ListNodes;
use berth_net::api::servers::CountJobs;
use berth_net::api::steps::{ReadOutput, StepCall};
use berth_net::daemon::DaemonContext;
use berth_net::{
    AgentLink, Call, Client, Dialer, Endpoint, Incoming, LeaseHolder, Leases, Peer, RpcError, lock,
};
use berth_sched::agent::lease::{Renewal, Uptime, Witnesses};
use berth_sched::agent::{Agent, Effect, Identity, Input, Inspection, Launch, TornDown};
use berth_sched::job::{Abort, Attempt, JobKind, Outcome};
use berth_sched::text::units::format_duration;
use tokio::runtime::{Builder, Handle};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;
use uuid::Uuid;

use crate::supervisor::uptime;

/// How often to ask whether the cluster has new nodes.
const NODE_POLL: Duration = Duration::from_millis(500);
/// The most agents that may be joining the cluster at once. One process cannot make every agent's TLS
/// handshake at the same time, as real hosts would.
const MAX_STARTING: usize = 128;
/// The agents' connections are spread over this many sockets, since one socket's buffer would overflow.
const SOCKETS: usize = 64;
/// How long the first node of a job that runs `break-node` works, before it fails.
const BREAK_AFTER: Duration = Duration::from_secs(1);

/// The exit code of a process that SIGTERM has ended.
const TERMINATED: i32 = 128 + 15;

/// What the simulated agents of one rack have in common.
#[derive(Default)]
struct Rack {
    /// The attempts that have an SSD share on the rack's storage.
    shares: Mutex<BTreeSet<Attempt>>,
}

/// The part of a simulated agent that incoming calls need.
struct Node {
    rack: Arc<Rack>,
    link: Arc<AgentLink>,
    identity: Identity,
    leases: Arc<Leases>,
    attempts: watch::Sender<Vec<Attempt>>,
}

/// Ignores renewals. No process runs on a simulated node, so there is nothing to freeze when a lease expires.
struct NoLeases;

impl LeaseHolder for NoLeases {
    fn now(&self) -> Uptime {
        uptime()
    }

    fn renew(&self, _: Renewal) {}

    fn store(&self, _: &Witnesses) {}
}

/// The connections of one simulated agent, or of all those that share them.
struct Connections {
    socket: Endpoint,
    /// The servers by address.
    servers: Mutex<BTreeMap<String, Peer>>,
}

impl Dialer for Connections {
    fn server(&self, address: &str) -> Peer {
        let mut servers = lock(&self.servers);
        servers.entry(address.to_owned()).or_insert_with(|| self.socket.polled_server(address)).clone()
    }

    fn agent(&self, address: &str) -> Peer {
        self.socket.agent(address)
    }
}

/// The simulated agents, by node name.
type Nodes = Arc<Mutex<BTreeMap<String, Arc<Node>>>>;

/// Starts a simulated agent for each of the cluster's nodes, and for each node that is added later.
pub(super) async fn serve(daemon: &DaemonContext) -> Result<()> {
    let endpoint = Endpoint::listen(&daemon.credentials, daemon.listen_address("127.0.0.1:0")?)?;
    let address = endpoint.address()?.to_string();
    let nodes = Nodes::default();
    let answering = nodes.clone();
    tokio::spawn(endpoint.clone().serve(move |incoming| answer(answering.clone(), incoming)));
    let client = Client::over(endpoint.clone(), &daemon.config);
    let mut racks = BTreeMap::<_, Arc<Rack>>::new();
    let mut sockets = Vec::new();
    let reader = start_reader()?;
    let sharing = daemon.config.nodes.simulated_per_connection as usize;
    let mut last_connections = None;
    let mut known_size = None;
    let identity = Identity { process: Uuid::new_v4(), ..Identity::default() };
    let starting = Arc::new(Semaphore::new(MAX_STARTING));
    loop {
        // Listing the nodes is slow, so it is done only when the counts of vertices or nodes have changed.
        let size = Some(client.call_without_timeout(&CountJobs).await?.machine);
        if size == known_size {
            tokio::time::sleep(NODE_POLL).await;
            continue;
        }
        known_size = size;
        for listed in client.call_without_timeout(&ListNodes).await? {
            let name = listed.name.clone();
            if listed.is_kubernetes() || lock(&nodes).contains_key(&name) {
                continue;
            }
            let rack = racks.entry(listed.rack).or_default();
            let number = lock(&nodes).len();
            let socket = number / sharing % SOCKETS;
            if socket == sockets.len() {
                let any_port = (endpoint.address()?.ip(), 0).into();
                sockets.push(Endpoint::listen_with_reader(&daemon.credentials, any_port, &reader)?);
            }
            let (inputs, received) = mpsc::unbounded_channel();
            last_connections.take_if(|_| number % sharing == 0);
            let connections = last_connections.get_or_insert_with(|| Connections {
                socket: sockets[socket].clone(),
                servers: Mutex::default(),
            });
            let link = AgentLink::new(connections, &daemon.config, &name, inputs.clone());
            let node = Arc::new(Node {
                rack: rack.clone(),
                link: Arc::new(link),
                identity,
                leases: Arc::new(Leases::new(&name, Arc::new(NoLeases), Witnesses::default())),
                attempts: watch::Sender::default(),
            });
            lock(&nodes).insert(name, node.clone());
            tokio::spawn(run_agent(node, address.clone(), starting.clone(), inputs, received));
        }
    }
}

/// Starts the thread that reads the agents' sockets. On the agents' own thread, each socket would get one short turn
/// among thousands of agents, which would take their unread replies for lost and fall further behind.
fn start_reader() -> std::io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("sockets".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}

/// Answers a call to any of the simulated agents, which all listen on one address.
async fn answer(nodes: Nodes, incoming: Incoming) -> berth_net::EncodedReply {
    let find =
        |node| lock(&nodes).get(&node).cloned().ok_or_else(|| RpcError::unavailable("it has not started"));
    let inspect = async |Inspect { node }| {
        let node = find(node)?;
        let shares = lock(&node.rack.shares).iter().copied().collect();
        Ok(Inspection {
            attempts: node.attempts.borrow().clone(),
            ssd_shares: Some(shares),
            process: Some(node.identity.process),
        })
    };
    match incoming.method() {
        Inspect::METHOD => incoming.answer(inspect).await,
        WakeAgent::METHOD => {
            let wake = async |call: WakeAgent| find(call.node.clone()).map(|node| node.link.wake(call));
            incoming.answer(wake).await
        }
        ShowWitness::METHOD => {
            incoming.answer(async |call: ShowWitness| find(call.node.clone())?.leases.show(&call)).await
        }
        ReadOutput::METHOD => incoming.answer(async |_: ReadOutput| Ok(Default::default())).await,
        StepCall::METHOD => {
            incoming
                .answer(async |_: StepCall| Err(RpcError::Refused("simulated nodes run no steps".into())))
                .await
        }
        _ => incoming.unknown(),
    }
}

/// The event loop of one simulated agent.
async fn run_agent(
    node: Arc<Node>,
    address: String,
    starting: Arc<Semaphore>,
    inputs: mpsc::UnboundedSender<Input>,
    mut received: mpsc::UnboundedReceiver<Input>,
) {
    let link = node.link.clone();
    let mut starting_permit = starting.acquire().await.ok();
    let Ok(Welcome { min_index, version, .. }) = link.hello(node.identity).await else { return };
    let mut agent = Agent::new(address, false, min_index, version);
    let reports = watch::Sender::new(None);
    tokio::spawn(link.clone().watch(
        node.identity,
        node.leases.clone(),
        min_index,
        node.attempts.subscribe(),
    ));
    tokio::spawn(link.report(reports.subscribe()));
    let mut worker =
        SimulatedWorker { rack: node.rack.clone(), inputs, tasks: BTreeMap::new(), broken: BTreeSet::new() };
    while let Some(input) = received.recv().await {
        let mut due = VecDeque::from([input]);
        while let Some(input) = due.pop_front().or_else(|| received.try_recv().ok()) {
            if let Input::Ended(attempt, ..) = input
                && worker.tasks.remove(&attempt).is_none()
            {
                // The task's timer and a stop have both ended it, and this is the second of the two.
                continue;
            }
            due.extend(agent.handle(input).into_iter().filter_map(|effect| worker.perform(effect)));
        }
        node.attempts.send_replace(agent.attempts());
        reports.send_replace(agent.report());
        // Once the agent has nothing left to report, it has joined, and another may start.
        if starting_permit.is_some() && reports.borrow().is_none() {
            starting_permit = None;
        }
    }
}

/// Carries out one simulated agent's effects, with timers in place of processes.
struct SimulatedWorker {
    rack: Arc<Rack>,
    inputs: mpsc::UnboundedSender<Input>,
    tasks: BTreeMap<Attempt, Task>,
    /// The attempts of `break-node` whose cleanup is to fail on this node.
    broken: BTreeSet<Attempt>,
}

/// An attempt's simulated work on one node.
struct Task {
    /// How long the task takes, or `None` if it runs until it is stopped.
    duration: Option<Duration>,
    exit_code: i32,
    limit: Option<Duration>,
    /// Whether the node fails when the task has run for `duration`.
    breaks_node: bool,
    has_started: bool,
    /// The timer that ends the task. Dropping the set cancels it.
    timer: JoinSet<()>,
}

impl Task {
    /// `sleep SECONDS` takes that long, `false` fails, and any other command succeeds at once. `break-node` runs until
    /// its first node fails, and succeeds at once in its next attempt.
    fn of(attempt: Attempt, Launch { spec, node_index, .. }: &Launch) -> Self {
        let words = spec.tasks.first().map_or(&[][..], |task| &task.command);
        let (duration, exit_code) = match words.first().and_then(|program| program.rsplit('/').next()) {
            _ if spec.kind == JobKind::Client || (spec.kind != JobKind::Tasks && *node_index > 0) => {
                (None, 0)
            }
            Some("sleep") => {
                (words.get(1).and_then(|span| Duration::try_from_secs_f64(span.parse().ok()?).ok()), 0)
            }
            Some("break-node") if attempt.number == 1 => (Some(BREAK_AFTER).filter(|_| *node_index == 0), 0),
            program => (Some(Duration::ZERO), i32::from(program == Some("false"))),
        };
        let breaks_node =
            duration == Some(BREAK_AFTER) && words.first().is_some_and(|word| word == "break-node");
        Self {
            duration,
            exit_code,
            limit: spec.limit,
            breaks_node,
            has_started: false,
            timer: JoinSet::new(),
        }
    }
}

impl SimulatedWorker {
    /// Carries out an effect, and returns its outcome if that is known at once.
    fn perform(&mut self, effect: Effect) -> Option<Input> {
        match effect {
            Effect::Prepare(attempt, launch) => {
                if launch.ssd.is_some_and(|ssd| ssd.is_setup_node) {
                    lock(&self.rack.shares).insert(launch.ssd.and_then(|ssd| ssd.made_by).unwrap_or(attempt));
                }
                self.tasks.insert(attempt, Task::of(attempt, &launch));
                Some(Input::Prepared(attempt, Ok(())))
            }
            Effect::Start(attempt) => self.start(attempt),
            Effect::Stop(attempt, _) => {
                let has_started = self.tasks.get(&attempt)?.has_started;
                if has_started { Some(Input::Ended(attempt, Some(TERMINATED), None)) } else { None }
            }
            Effect::Clean(attempt, _) => {
                self.tasks.remove(&attempt);
                let is_broken = self.broken.remove(&attempt);
                Some(Input::Cleaned(attempt, if is_broken { Err("it has broken".into()) } else { Ok(()) }))
            }
            Effect::TearDown(order) => {
                lock(&self.rack.shares).remove(&order.attempt);
                let result =
                    if order.stage_out.is_some() { TornDown::StagedOut(Ok(())) } else { TornDown::Removed };
                Some(Input::TornDown(order.attempt, result))
            }
            Effect::Control(..) | Effect::Record(..) | Effect::Forget(_) => None,
        }
    }

    /// Sets a timer for the task's end or its time limit, whichever is first. Returns the input instead if it
    /// is due at once.
    fn start(&mut self, attempt: Attempt) -> Option<Input> {
        let task = self.tasks.get_mut(&attempt)?;
        let inputs = self.inputs.clone();
        task.has_started = true;
        let end = if task.breaks_node {
            self.broken.insert(attempt);
            Input::Abort(attempt, Abort::new(Outcome::NodeLost, "it has broken"))
        } else {
            Input::Ended(attempt, Some(task.exit_code), None)
        };
        let ended = task.duration.map(|duration| (duration, end));
        let timed_out = task.limit.map(|limit| {
            let why = format!("the time limit of {} has passed", format_duration(limit));
            (limit, Input::Abort(attempt, Abort::new(Outcome::Timeout, why)))
        });
        let (after, input) = [ended, timed_out].into_iter().flatten().min_by_key(|(after, _)| *after)?;
        if after.is_zero() {
            return Some(input);
        }
        task.timer.spawn(async move {
            tokio::time::sleep(after).await;
            let _ = inputs.send(input);
        });
        None
    }
}
