//! Every node's agent in one process. Each has the real logic and the real protocol, but starts nothing.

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
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;
use uuid::Uuid;

use crate::supervisor::uptime;

const MACHINE_POLL: Duration = Duration::from_millis(500);
/// One process cannot make every rack's handshake at once, as real hosts would.
const STARTING_AT_ONCE: usize = 512;
const TERMINATED: i32 = 128 + 15;

/// What a rack's agents share: a connection to each server that they use, and storage.
struct Rack {
    endpoint: Endpoint,
    servers: Mutex<BTreeMap<String, Peer>>,
    shares: Mutex<BTreeSet<Attempt>>,
}

struct Node {
    rack: Arc<Rack>,
    link: Arc<AgentLink>,
    identity: Identity,
    leases: Arc<Leases>,
    attempts: watch::Sender<Vec<Attempt>>,
}

/// Nothing runs on a simulated node, so no lease can run out on one.
struct NoLeases;

impl LeaseHolder for NoLeases {
    fn now(&self) -> Uptime {
        uptime()
    }

    fn renew(&self, _: Renewal) {}

    fn store(&self, _: &Witnesses) {}
}

type Nodes = Arc<Mutex<BTreeMap<String, Arc<Node>>>>;

impl Dialer for Rack {
    fn server(&self, address: &str) -> Peer {
        lock(&self.servers).entry(address.into()).or_insert_with(|| self.endpoint.server(address)).clone()
    }

    fn agent(&self, address: &str) -> Peer {
        self.endpoint.agent(address)
    }
}

pub(super) async fn serve(daemon: &DaemonContext) -> Result<()> {
    let endpoint = Endpoint::listen(&daemon.credentials, daemon.listen_address("127.0.0.1:0")?)?;
    let address = endpoint.address()?.to_string();
    let nodes = Nodes::default();
    let answering = nodes.clone();
    tokio::spawn(endpoint.clone().serve(move |incoming| answer(answering.clone(), incoming)));
    let client = Client::over(endpoint.clone(), &daemon.config);
    let mut racks = BTreeMap::new();
    let mut machine = None;
    let identity = Identity { process: Uuid::new_v4(), ..Identity::default() };
    let starting = Arc::new(Semaphore::new(STARTING_AT_ONCE));
    loop {
        let now = Some(client.call_patiently(&CountJobs).await?.machine);
        if std::mem::replace(&mut machine, now) == now {
            tokio::time::sleep(MACHINE_POLL).await;
            continue;
        }
        for listed in client.call_patiently(&ListNodes).await? {
            let name = listed.name;
            let place = listed.rack.unwrap_or_default();
            let new_rack = || {
                Arc::new(Rack {
                    endpoint: endpoint.clone(),
                    servers: Mutex::default(),
                    shares: Mutex::default(),
                })
            };
            let rack: &Arc<Rack> = racks.entry(place.clone()).or_insert_with(new_rack);
            lock(&nodes).entry(name).or_insert_with_key(|name| {
                let inputs = mpsc::unbounded_channel();
                let link =
                    AgentLink::new(&**rack, &daemon.config, name, inputs.0.clone()).placed_by(&place).into();
                let leases = Arc::new(Leases::new(name, Arc::new(NoLeases), Witnesses::default()));
                let node = Arc::new(Node {
                    rack: rack.clone(),
                    link,
                    identity,
                    leases,
                    attempts: watch::Sender::default(),
                });
                tokio::spawn(play(node.clone(), address.clone(), starting.clone(), inputs));
                node
            });
        }
    }
}

async fn answer(nodes: Nodes, incoming: Incoming) -> berth_net::EncodedReply {
    let find =
        |node| lock(&nodes).get(&node).cloned().ok_or_else(|| RpcError::unavailable("it has not started"));
    let inspect = async |Inspect { node }| {
        let node = find(node)?;
        let shares = lock(&node.rack.shares).iter().copied().collect();
        Ok(Inspection {
            attempts: node.attempts.borrow().clone(),
            shares: Some(shares),
            process: Some(node.identity.process),
        })
    };
    match incoming.method() {
        Inspect::METHOD => incoming.answer(inspect).await,
        WakeAgent::METHOD => {
            incoming
                .answer(async |call: WakeAgent| find(call.node.clone()).map(|own| own.link.nudge(call)))
                .await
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

type Channel = (mpsc::UnboundedSender<Input>, mpsc::UnboundedReceiver<Input>);

async fn play(node: Arc<Node>, address: String, starting: Arc<Semaphore>, (inputs, mut received): Channel) {
    let link = node.link.clone();
    let mut turn = starting.acquire().await.ok();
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
    let mut stage = Stage { rack: node.rack.clone(), inputs, tasks: BTreeMap::new() };
    while let Some(input) = received.recv().await {
        let mut due = VecDeque::from([input]);
        while let Some(input) = due.pop_front().or_else(|| received.try_recv().ok()) {
            if let Input::Ended(attempt, ..) = input
                && stage.tasks.remove(&attempt).is_none()
            {
                // Its timer and a stop have crossed.
                continue;
            }
            due.extend(agent.handle(input).into_iter().filter_map(|effect| stage.perform(effect)));
        }
        node.attempts.send_replace(agent.attempts());
        reports.send_replace(agent.report());
        turn.take_if(|_| reports.borrow().is_none());
    }
}

struct Stage {
    rack: Arc<Rack>,
    inputs: mpsc::UnboundedSender<Input>,
    tasks: BTreeMap<Attempt, Task>,
}

struct Task {
    /// `None` until it is stopped.
    lasts: Option<Duration>,
    exit_code: i32,
    limit: Option<Duration>,
    has_started: bool,
    /// Dropping it stops the clock.
    timer: JoinSet<()>,
}

impl Task {
    /// `sleep SECONDS` takes that long, `false` fails, and any other command succeeds at once.
    fn of(Launch { spec, node_index, .. }: &Launch) -> Self {
        let words = spec.tasks.first().map_or(&[][..], |task| &task.command);
        let (lasts, exit_code) = match words.first().and_then(|program| program.rsplit('/').next()) {
            _ if spec.kind == JobKind::Client || (spec.kind != JobKind::Tasks && *node_index > 0) => {
                (None, 0)
            }
            Some("sleep") => {
                (words.get(1).and_then(|span| Duration::try_from_secs_f64(span.parse().ok()?).ok()), 0)
            }
            program => (Some(Duration::ZERO), i32::from(program == Some("false"))),
        };
        Self { lasts, exit_code, limit: spec.limit, has_started: false, timer: JoinSet::new() }
    }
}

impl Stage {
    fn perform(&mut self, effect: Effect) -> Option<Input> {
        match effect {
            Effect::Prepare(attempt, launch) => {
                lock(&self.rack.shares).extend(launch.ssd.filter(|ssd| ssd.is_setup_node).map(|_| attempt));
                self.tasks.insert(attempt, Task::of(&launch));
                Some(Input::Prepared(attempt, Ok(())))
            }
            Effect::Start(attempt) => self.start(attempt),
            Effect::Stop(attempt, _) => {
                let has_started = self.tasks.get(&attempt)?.has_started;
                has_started.then_some(Input::Ended(attempt, Some(TERMINATED), None))
            }
            Effect::Clean(attempt, _) => {
                self.tasks.remove(&attempt);
                Some(Input::Cleaned(attempt, Ok(())))
            }
            Effect::TearDown(order) => {
                lock(&self.rack.shares).remove(&order.attempt);
                Some(Input::TornDown(order.attempt, TornDown::Removed))
            }
            Effect::Control(..) | Effect::Record(..) | Effect::Forget(_) => None,
        }
    }

    fn start(&mut self, attempt: Attempt) -> Option<Input> {
        let task = self.tasks.get_mut(&attempt)?;
        let inputs = self.inputs.clone();
        task.has_started = true;
        let ended = task.lasts.map(|lasts| (lasts, Input::Ended(attempt, Some(task.exit_code), None)));
        let timed_out = task.limit.map(|limit| {
            let why = format!("the time limit of {} has passed", format_duration(limit));
            (limit, Input::Abort(attempt, Abort::new(Outcome::Timeout, why)))
        });
        let (after, input) = ended.into_iter().chain(timed_out).min_by_key(|(after, _)| *after)?;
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
