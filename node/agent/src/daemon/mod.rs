//! The agent daemon: carries out what `berth_sched::agent` decides, on one node.

mod attempt;
mod barriers;
mod gpus;
pub(crate) mod hardware;
mod hooks;
mod kept;
mod leases;
mod membership;
mod output;
mod record;
mod simulated;
pub(crate) mod spool;
pub(crate) mod ssd;
mod supervisor_client;
mod watchdog;

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use berth_net::api::agents::{AskWitness, Inspect, ShowWitness, WakeAgent, Welcome};
use berth_net::api::joining::ShowIssuer;
use berth_net::api::permissions::check_member;
use berth_net::api::steps::{JoinBarrier, ReadOutput, StepCall};
use berth_net::config::{AGENT_PORT, Config};
use berth_net::daemon::{DaemonContext, permanent, resolve};
use berth_net::{AgentLink, Call, EncodedReply, Endpoint, Incoming, Leases, Role, RpcError};
use berth_sched::agent::{Agent, Effect, Identity, Input, Inspection};
use berth_sched::job::Attempt;
use berth_sched::ledger::Revocations;
use tokio::sync::{mpsc, watch};

use self::attempt::Worker;
use self::barriers::BarrierServer;
pub use self::hardware::LocalHardware;
use self::kept::Kept;
use self::leases::NodeLeases;
pub use self::record::Record;
use self::spool::Spool;
pub use self::spool::UNREADABLE;
pub use self::ssd::check_storage;
use self::supervisor_client::SupervisorClient;
use crate::supervisor::Hierarchies;
use crate::supervisor::wire::{Control, FirstMessage};

const TEARDOWN_RETRY: Duration = Duration::from_secs(10);

/// What the agent's tasks share.
struct AgentContext {
    name: String,
    config: Config,
    endpoint: Endpoint,
    link: Arc<AgentLink>,
    barriers: BarrierServer,
    identity: Identity,
    holder: Arc<NodeLeases>,
    leases: Arc<Leases>,
    spool: Spool,
    kept: Kept,
    supervisors: SupervisorClient,
    hierarchies: Hierarchies,
    machine: LocalHardware,
    members: watch::Sender<Revocations>,
    /// Bounded by the work in hand: each effect sends a few inputs at most.
    inputs: mpsc::UnboundedSender<Input>,
    attempts: watch::Sender<Vec<Attempt>>,
    /// Whether the cluster has admitted this agent. Until then it is only a witness.
    has_started: AtomicBool,
}

/// The cause of an agent's exit once the cluster has refused it in the middle of its work.
#[derive(Debug)]
struct Replaced;

impl fmt::Display for Replaced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("this agent is no longer its node's")
    }
}

/// Runs an agent, or the simulated agents of all nodes if the credentials are a simulator's.
///
/// After a message on `stop`, it returns as soon as it can leave its attempts to the next agent.
pub async fn serve(daemon: &DaemonContext, stop: &watch::Sender<()>) -> Result<()> {
    if *daemon.credentials.role() == Role::Simulator {
        return simulated::serve(daemon).await;
    }
    serve_node(daemon, stop).await
}

/// Whether an agent ended because its node was removed or has another agent.
///
/// The ledger has then given its jobs up, and no later agent will end them, so the caller must [`reap`] them.
pub fn is_dismissal(error: &anyhow::Error) -> bool {
    error.is::<Replaced>() || matches!(error.downcast_ref(), Some(RpcError::Removed(_)))
}

/// Kills the jobs of an agent that has gone for good.
pub async fn reap(daemon: &DaemonContext) -> Result<()> {
    let supervisors = SupervisorClient::of(&daemon.dir);
    let control = watch::Sender::new(Control { stop: Some(Some(Duration::ZERO)), ..Control::default() });
    for (attempt, mut record, _) in Spool::open(&daemon.dir)?.recover(daemon.config.jobs.kill_timeout).await?
    {
        for id in supervisors.all() {
            let Ok(connection) = supervisors.connect(&id).await else { continue };
            let _ = supervisor_client::attach(
                connection,
                FirstMessage::Attach(attempt, None),
                control.subscribe(),
                |_| {},
            )
            .await;
        }
        record.kill(daemon.config.jobs.kill_timeout).await;
    }
    Ok(())
}

/// Says once what this node cannot enforce.
fn find_cgroups(config: &Config, has_gpus: bool) -> Result<Hierarchies> {
    let mut found = Hierarchies::default();
    if config.jobs.cgroups {
        found = Hierarchies::find(config.job_cgroup.as_deref())?;
    }
    found.enable_controllers();
    if LocalHardware::has_mig_instances() {
        tracing::warn!("a GPU is split by MIG; berth grants whole GPUs, and counts it as one");
    }
    if !found.are_any() {
        tracing::warn!(
            "no cgroups: jobs are not held to their cores or memory, and a process that hides may outlive one"
        );
    } else if let lacking @ [_, ..] = &found.lacking(has_gpus)[..] {
        tracing::warn!("jobs have no {} limits, for want of those cgroup controllers", lacking.join(" or "));
    }
    Ok(found)
}

/// On loopback any port will do. Beyond it, a firewall must be able to name the port.
fn listen_address(config: &Config) -> Result<SocketAddr> {
    if let Some(listen) = &config.listen {
        return resolve(listen);
    }
    let Some(host) = &config.address else { return resolve("127.0.0.1:0") };
    let own = resolve(&format!("{host}:0"))?;
    if own.ip().is_loopback() {
        return Ok(own);
    }
    let any: IpAddr = if own.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    Ok((any, AGENT_PORT).into())
}

async fn serve_node(daemon: &DaemonContext, closing: &watch::Sender<()>) -> Result<()> {
    let config = daemon.config.clone();
    let identity = daemon.credentials.identity();
    let path = config.credentials.display();
    let role = &identity.role;
    let Some(name) = role.host().map(str::to_owned) else {
        return Err(permanent(anyhow!("{path} belongs to {role}; an agent needs its node's")));
    };
    if identity.has_expired() {
        return Err(permanent(anyhow!("the certificate in {path} has expired; join again with a new token")));
    }
    let is_login = matches!(role, Role::Login(_));
    let endpoint = if is_login {
        Endpoint::outgoing(&daemon.credentials)?
    } else {
        Endpoint::listen(&daemon.credentials, listen_address(&config)?)?
    };
    let (inputs, received) = mpsc::unbounded_channel();
    let members = watch::Sender::default();
    let link = Arc::new(AgentLink::new(&endpoint, &config, &name, inputs.clone()));
    (daemon.on_ready)();
    let work = async {
        if is_login {
            tracing::info!(host = name, "agent started, for users only");
            return std::future::pending().await;
        }
        let machine = LocalHardware::find(config.nodes.gpu_devices.clone());
        let unusable = || format!("cannot use {}", daemon.dir.display());
        let spool = Spool::open(&daemon.dir).with_context(unusable)?;
        let (holder, witnesses) = NodeLeases::open(&daemon.dir);
        let holder = Arc::new(holder);
        let node = AgentContext {
            identity: spool.identity().with_context(unusable)?,
            leases: Arc::new(Leases::new(&name, holder.clone(), witnesses)),
            holder,
            spool,
            kept: Kept::open(&daemon.dir).with_context(unusable)?,
            supervisors: SupervisorClient::of(&daemon.dir),
            hierarchies: find_cgroups(&config, machine.hardware().gpus > 0)?,
            endpoint: endpoint.clone(),
            link: link.clone(),
            members: members.clone(),
            barriers: BarrierServer::default(),
            attempts: watch::Sender::default(),
            has_started: AtomicBool::new(false),
            name,
            config,
            machine,
            inputs,
        };
        run_jobs(Arc::new(node), received, closing).await
    };
    tokio::select! {
        result = work => result,
        Err(refusal) = membership::keep(daemon, &endpoint, &link, &members) => Err(refusal),
    }
}

/// Returns once it has been told to close, and can.
async fn run_jobs(
    node: Arc<AgentContext>,
    mut received: mpsc::UnboundedReceiver<Input>,
    closing: &watch::Sender<()>,
) -> Result<()> {
    let AgentContext { name, config, endpoint, link, .. } = &*node;
    let hardware = node.machine.hardware();
    // Leases and witnesses must work even while all servers are down.
    let answering = node.clone();
    tokio::spawn(endpoint.clone().serve(move |incoming| answering.clone().answer(incoming)));
    tokio::spawn(node.leases.clone().renew_by_witnesses(endpoint.clone()));
    tokio::spawn(watchdog::renew_leases(node.clone()));
    let recovered = node.spool.recover(config.jobs.kill_timeout).await?;
    let address = match (&config.address, endpoint.address()?) {
        (Some(host), own) => format!("{host}:{}", own.port()),
        (None, any) if any.ip().is_unspecified() => format!("{name}:{}", any.port()),
        (None, own) => own.to_string(),
    };
    let Welcome { min_index, version, .. } = link.hello(node.identity).await?;
    node.spool.note_admission();
    if config.nodes.check_hardware {
        watchdog::declare(&node, hardware).await?;
        tokio::spawn(watchdog::watch_hardware(node.clone(), hardware));
    }
    tracing::info!(node = name, address, ?hardware, "agent started");

    let mut agent = Agent::new(address, node.config.hooks.ssd_teardown_revokes, min_index, version);
    let mut workers = BTreeMap::new();
    for (attempt, record, found) in recovered {
        let take_over = agent.recover(attempt, record.progress.clone(), found.started);
        workers.insert(attempt, Worker::spawn(node.clone(), attempt, record, Some(found)));
        if let Some(effect) = take_over {
            dispatch(&node, &mut workers, effect);
        }
    }
    node.attempts.send_replace(agent.attempts());
    let reports = watch::Sender::new(None);
    node.has_started.store(true, Ordering::Relaxed);
    let watch = link.clone().watch(node.identity, node.leases.clone(), min_index, node.attempts.subscribe());
    let mut replaced = tokio::spawn(watch);
    tokio::spawn(link.clone().report(reports.subscribe()));
    tokio::spawn(watchdog::watch_supervisors(node.clone()));
    tokio::spawn(watchdog::watch_disk(node.clone()));
    let mut retry = tokio::time::interval(TEARDOWN_RETRY);
    let mut closing = closing.subscribe();
    loop {
        let input = tokio::select! {
            Some(input) = received.recv() => input,
            _ = closing.changed() => Input::Close,
            _ = retry.tick() => Input::Retry,
            refusal = &mut replaced => return Err(anyhow::Error::from(refusal?).context(Replaced)),
        };
        let mut take_in = |agent: &mut Agent, first: Option<Input>| {
            for input in first.into_iter().chain(std::iter::from_fn(|| received.try_recv().ok())) {
                for effect in agent.handle(input) {
                    dispatch(&node, &mut workers, effect);
                }
            }
            node.supervisors.set_version(agent.version());
            node.attempts.send_replace(agent.attempts());
        };
        take_in(&mut agent, Some(input));
        // Steps that need no waiting, such as a cleanup without an epilog, then go in the same report.
        tokio::task::yield_now().await;
        if agent.may_exit() {
            return Ok(());
        }
        take_in(&mut agent, None);
        reports.send_replace(agent.report());
        // Tasks that it has only now started reach their supervisor in one more turn.
        if agent.may_exit() {
            node.send(Input::Close);
        }
    }
}

fn dispatch(node: &Arc<AgentContext>, workers: &mut BTreeMap<Attempt, Worker>, effect: Effect) {
    match effect {
        Effect::TearDown(order) => {
            let node = node.clone();
            tokio::spawn(async move {
                node.send(Input::TornDown(order.attempt, ssd::tear_down(&node, &order).await))
            });
        }
        Effect::Forget(attempt) => {
            workers.remove(&attempt).inspect(|worker| worker.push(effect));
            node.barriers.close(attempt);
        }
        Effect::Prepare(attempt, _)
        | Effect::Start(attempt)
        | Effect::Stop(attempt, _)
        | Effect::Control(attempt, _)
        | Effect::Clean(attempt, _)
        | Effect::Record(attempt, _) => {
            workers
                .entry(attempt)
                .or_insert_with(|| Worker::spawn(node.clone(), attempt, Default::default(), None))
                .push(effect);
        }
    }
}

impl AgentContext {
    fn send(&self, input: Input) {
        // It fails only while the agent exits.
        let _ = self.inputs.send(input);
    }

    async fn answer(self: Arc<Self>, incoming: Incoming) -> EncodedReply {
        if let Err(error) = check_member(&self.members.borrow(), incoming.identity()) {
            return incoming.refuse(error);
        }
        let caller = incoming.user();
        match incoming.method() {
            AskWitness::METHOD => incoming.answer(async |call| self.leases.ask(&call)).await,
            ShowWitness::METHOD => incoming.answer(async |call| self.leases.show(&call)).await,
            _ if !self.has_started.load(Ordering::Relaxed) => {
                incoming.refuse(RpcError::unavailable("its agent is starting"))
            }
            ShowIssuer::METHOD => incoming.answer(async |ShowIssuer(())| Ok(self.endpoint.issuer())).await,
            ReadOutput::METHOD => incoming.answer(async |call| self.kept.read(&call, caller)).await,
            StepCall::METHOD => incoming.answer(|call| self.supervisors.step(call, caller)).await,
            JoinBarrier::METHOD => incoming.answer(|call| self.barriers.meet(call)).await,
            Inspect::METHOD => incoming.answer(async |call| self.inspect(&call)).await,
            WakeAgent::METHOD => {
                let nudge = async |nudge: WakeAgent| {
                    self.link.nudge(nudge);
                    Ok(())
                };
                incoming.answer(nudge).await
            }
            _ => incoming.unknown(),
        }
    }

    fn inspect(&self, Inspect { node }: &Inspect) -> Result<Inspection, RpcError> {
        if *node != self.name {
            return Err(RpcError::unavailable(format!("the agent of {} is at its address", self.name)));
        }
        let shares = self
            .config
            .ssd_dir
            .as_deref()
            .map(spool::attempts_in)
            .transpose()
            .map_err(RpcError::unavailable)?;
        Ok(Inspection {
            attempts: self.attempts.borrow().clone(),
            shares,
            process: Some(self.identity.process),
        })
    }
}
