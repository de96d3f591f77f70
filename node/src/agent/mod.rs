//! The agent daemon: carries out what `berth_sched::agent` decides, on one node.

mod attempt;
mod custody;
mod fences;
pub(crate) mod hardware;
mod hooks;
mod membership;
mod output;
mod record;
mod simulated;
pub(crate) mod spool;
pub(crate) mod ssd;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use berth_net::api::{Inspect, Meet, Nudge, ReadOutput, StepCall, Welcome};
use berth_net::config::Config;
use berth_net::joining::Declare;
use berth_net::{Call, Client, Endpoint, Fault, Incoming, Link, Responded, Role};
use berth_sched::agent::{Agent, Effect, Input, Inspection};
use berth_sched::job::Attempt;
use berth_sched::ledger::Members;
use tokio::sync::{mpsc, watch};

use self::attempt::Worker;
use self::custody::Supervisors;
use self::fences::Hub;
use self::hardware::Machine;
#[cfg(test)]
pub(crate) use self::record::Record;
use self::spool::Spool;
use crate::daemon::{Daemon, StopSignals, allow_many_files, announce_readiness};
use crate::rights::check_member;
use crate::supervisor::Hierarchies;
use crate::supervisor::wire::{Control, Opening};

const TEARDOWN_RETRY: Duration = Duration::from_secs(10);
/// How long an agent that is told to stop waits for its attempts to start, where that matters.
const CLOSING_PATIENCE: Duration = Duration::from_secs(8);
const OUTPUT_SWEEP: Duration = Duration::from_secs(3600);

/// What the agent's tasks share.
struct Node {
    name: String,
    config: Config,
    endpoint: Endpoint,
    link: Arc<Link>,
    hub: Hub,
    spool: Spool,
    supervisors: Supervisors,
    hierarchies: Hierarchies,
    machine: Machine,
    members: watch::Sender<Members>,
    /// Bounded by the work in hand: each effect sends a few inputs at most.
    inputs: mpsc::UnboundedSender<Input>,
    attempts: watch::Sender<Vec<Attempt>>,
}

pub(crate) fn run(daemon: &Daemon) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let is_simulator = *daemon.credentials.role() == Role::Simulator;
    let result = runtime.block_on(async {
        let mut signals = StopSignals::listen()?;
        let closing = watch::Sender::new(());
        let told_to_stop = async {
            signals.next().await;
            // It has a receiver once the agent takes on attempts.
            if closing.send(()).is_ok() {
                let _ = tokio::time::timeout(CLOSING_PATIENCE, signals.next()).await;
            }
        };
        tokio::select! {
            result = serve(daemon, &closing), if !is_simulator => result,
            result = simulated::serve(daemon), if is_simulator => result,
            () = told_to_stop => Ok(()),
        }
    });
    // Dropping the workers kills their hooks, but not their jobs. A stuck disk must not hold up the exit.
    runtime.shutdown_timeout(Duration::from_secs(1));
    // The ledger has given its jobs up, and no later agent will come to end them.
    if result.as_ref().is_err_and(|error| matches!(error.downcast_ref(), Some(Fault::Removed(_)))) {
        crate::cli::block_on(reap(daemon))?;
    }
    result
}

/// Kills the jobs of an agent that has gone for good.
pub(crate) async fn reap(daemon: &Daemon) -> Result<()> {
    let supervisors = Supervisors::of(&daemon.dir);
    let control = watch::Sender::new(Control { stop: Some(Some(Duration::ZERO)), ..Control::default() });
    for (attempt, mut record, _) in Spool::open(&daemon.dir)?.recover(daemon.config.jobs.kill_timeout).await?
    {
        for id in supervisors.all() {
            let Ok(connection) = supervisors.connect(&id).await else { continue };
            let _ = custody::attend(connection, Opening::Attend(attempt, None), control.subscribe(), |_| {})
                .await;
        }
        record.kill(daemon.config.jobs.kill_timeout).await;
    }
    Ok(())
}

/// Says once what this node cannot enforce.
fn find_cgroups(config: &Config, has_gpus: bool) -> Hierarchies {
    let found = if config.jobs.cgroups { Hierarchies::find(has_gpus) } else { Hierarchies::default() };
    found.enable_controllers();
    if !found.are_any() {
        tracing::warn!(
            "no cgroups: jobs are not held to their cores or memory, and a process that hides may outlive one"
        );
    } else if let lacking @ [_, ..] = &found.lacking(has_gpus)[..] {
        tracing::warn!("jobs have no {} limits, for want of those cgroup controllers", lacking.join(" or "));
    }
    found
}

async fn serve(daemon: &Daemon, closing: &watch::Sender<()>) -> Result<()> {
    let (config, badge) = (daemon.config.clone(), daemon.credentials.badge());
    let (path, role) = (config.credentials.display(), &badge.role);
    let Some(name) = role.host().map(str::to_owned) else {
        bail!("{path} belongs to {role}; an agent needs its node's");
    };
    ensure!(!badge.has_expired(), "the certificate in {path} has expired; join again with a new token");
    allow_many_files();
    let is_login = matches!(role, Role::Login(_));
    let endpoint = match is_login {
        true => Endpoint::outgoing(&daemon.credentials)?,
        false => Endpoint::listen(&daemon.credentials, daemon.listen_address("127.0.0.1:0")?)?,
    };
    let ((inputs, received), members) = (mpsc::unbounded_channel(), watch::Sender::default());
    let link = Arc::new(Link::new(&endpoint, &config, &name, inputs.clone()));
    announce_readiness();
    let work = async {
        if is_login {
            tracing::info!(host = name, "agent started, for users only");
            return std::future::pending().await;
        }
        let machine = Machine::find(config.nodes.gpu_devices.clone());
        let node = Node {
            spool: Spool::open(&daemon.dir)
                .with_context(|| format!("cannot use {}", daemon.dir.display()))?,
            supervisors: Supervisors::of(&daemon.dir),
            hierarchies: find_cgroups(&config, machine.has_gpus()),
            endpoint: endpoint.clone(),
            link: link.clone(),
            members: members.clone(),
            hub: Hub::default(),
            attempts: watch::Sender::default(),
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
    node: Arc<Node>,
    mut received: mpsc::UnboundedReceiver<Input>,
    closing: &watch::Sender<()>,
) -> Result<()> {
    let (Node { name, config, endpoint, link, .. }, hardware) = (&*node, node.machine.hardware());
    let recovered = node.spool.recover(config.jobs.kill_timeout).await?;
    let address = match (&config.address, endpoint.address()?) {
        (Some(host), own) => format!("{host}:{}", own.port()),
        (None, any) if any.ip().is_unspecified() => format!("{name}:{}", any.port()),
        (None, own) => own.to_string(),
    };
    if config.nodes.check_hardware {
        Client::over(endpoint.clone(), config)
            .call_patiently(&Declare { node: name.clone(), hardware })
            .await?;
    }
    let Welcome { floor, version, .. } = link.hello().await?;
    tracing::info!(node = name, address, ?hardware, "agent started");

    let mut agent = Agent::new(address, node.config.hooks.ssd_teardown_revokes, floor, version);
    let mut workers = BTreeMap::new();
    for (attempt, record, found) in recovered {
        let take_over = agent.recover(attempt, record.progress.clone(), found.started);
        workers.insert(attempt, Worker::spawn(node.clone(), attempt, record, Some(found)));
        take_over.into_iter().for_each(|effect| dispatch(&node, &mut workers, effect));
    }
    node.attempts.send_replace(agent.attempts());
    let reports = watch::Sender::new(None);
    let answering = node.clone();
    tokio::spawn(endpoint.clone().serve(move |incoming| answering.clone().answer(incoming)));
    tokio::spawn(link.clone().watch(floor, node.attempts.subscribe()));
    tokio::spawn(link.clone().report(reports.subscribe()));
    let (mut retry, mut sweep) = (tokio::time::interval(TEARDOWN_RETRY), tokio::time::interval(OUTPUT_SWEEP));
    let mut closing = closing.subscribe();
    loop {
        let input = tokio::select! {
            Some(input) = received.recv() => input,
            _ = closing.changed() => Input::Close,
            _ = retry.tick() => Input::Retry,
            _ = sweep.tick() => {
                let node = node.clone();
                tokio::task::spawn_blocking(move || node.spool.sweep_output(node.config.jobs.keep_for));
                continue;
            }
        };
        let mut take_in = |agent: &mut Agent, first: Option<Input>| {
            for input in first.into_iter().chain(std::iter::from_fn(|| received.try_recv().ok())) {
                agent.handle(input).into_iter().for_each(|effect| dispatch(&node, &mut workers, effect));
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
            node.tell(Input::Close);
        }
    }
}

fn dispatch(node: &Arc<Node>, workers: &mut BTreeMap<Attempt, Worker>, effect: Effect) {
    match effect {
        Effect::TearDown(order) => {
            let node = node.clone();
            tokio::spawn(async move {
                node.tell(Input::TornDown(order.attempt, ssd::tear_down(&node, &order).await))
            });
        }
        Effect::Forget(attempt) => {
            workers.remove(&attempt).inspect(|worker| worker.push(effect));
            node.hub.close(attempt);
        }
        Effect::Prepare(attempt, _)
        | Effect::Start(attempt)
        | Effect::Stop(attempt, _)
        | Effect::Steer(attempt, _)
        | Effect::Clean(attempt, _)
        | Effect::Record(attempt, _) => {
            workers
                .entry(attempt)
                .or_insert_with(|| Worker::spawn(node.clone(), attempt, Default::default(), None))
                .push(effect);
        }
    }
}

impl Node {
    fn tell(&self, input: Input) {
        // It fails only while the agent exits.
        let _ = self.inputs.send(input);
    }

    async fn answer(self: Arc<Self>, incoming: Incoming) -> Responded {
        if let Err(fault) = check_member(&self.members.borrow(), incoming.badge()) {
            return incoming.refuse(fault);
        }
        let asker = incoming.user();
        match incoming.method() {
            ReadOutput::METHOD => incoming.answer(async |call| self.spool.read_output(&call, asker)).await,
            StepCall::METHOD => incoming.answer(|call| self.supervisors.step(call, asker)).await,
            Meet::METHOD => incoming.answer(|call| self.hub.meet(call)).await,
            Inspect::METHOD => incoming.answer(async |_: Inspect| self.inspect()).await,
            Nudge::METHOD => {
                let nudge = async |nudge: Nudge| {
                    self.link.nudge(nudge);
                    Ok(())
                };
                incoming.answer(nudge).await
            }
            _ => incoming.unknown(),
        }
    }

    fn inspect(&self) -> Result<Inspection, Fault> {
        let shares =
            self.config.ssd_dir.as_deref().map(spool::attempts_in).transpose().map_err(Fault::unavailable)?;
        Ok(Inspection { attempts: self.attempts.borrow().clone(), shares })
    }
}
