//! The agent daemon: carries out what `berth_sched::agent` decides, on one node.

mod attempt;
mod custody;
mod fences;
mod hardware;
mod hooks;
mod spool;
mod ssd;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use berth_net::api::{Inspect, Meet, ReadOutput, StepCall};
use berth_net::config::Config;
use berth_net::{Call, Endpoint, Fault, Incoming, Link, Responded, Role};
use berth_sched::agent::{Agent, Effect, Input, Inspection};
use berth_sched::job::Attempt;
use tokio::sync::{mpsc, watch};

use self::attempt::Worker;
use self::custody::Supervisor;
use self::fences::Hub;
use self::hardware::Cores;
use self::spool::Spool;
use crate::daemon::{Daemon, StopSignals};
use crate::supervisor::Hierarchies;
use crate::supervisor::wire::{Control, Opening};

const TEARDOWN_RETRY: Duration = Duration::from_secs(10);
const OUTPUT_SWEEP: Duration = Duration::from_secs(3600);

/// What the agent's tasks share.
struct Node {
    name: String,
    config: Config,
    endpoint: Endpoint,
    hub: Hub,
    spool: Spool,
    supervisor: Supervisor,
    hierarchies: Hierarchies,
    cores: Cores,
    /// Bounded by the work in hand: each effect sends a few inputs at most.
    inputs: mpsc::UnboundedSender<Input>,
    attempts: watch::Sender<Vec<Attempt>>,
}

pub(crate) fn run(daemon: &Daemon) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        let mut signals = StopSignals::listen()?;
        tokio::select! {
            result = serve(daemon) => result,
            _ = signals.next() => Ok(()),
        }
    });
    // Dropping the workers kills their hooks, but not their jobs. A stuck disk must not hold up the exit.
    runtime.shutdown_timeout(Duration::from_secs(1));
    result
}

/// Kills the jobs of an agent that has gone for good.
pub(crate) async fn reap(daemon: &Daemon) -> Result<()> {
    let supervisor = Supervisor::of(&daemon.dir)?;
    let control = watch::Sender::new(Control { steering: None, stop: Some(Some(Duration::ZERO)) });
    for (attempt, mut record) in Spool::open(&daemon.dir)?.recover().await? {
        if let Ok(stream) = supervisor.connect().await {
            let _ =
                custody::attend(stream, Opening::Attend(attempt, None), control.subscribe(), |_| {}).await;
        }
        record.kill().await;
    }
    Ok(())
}

/// Says once what this node cannot enforce.
fn find_cgroups(config: &Config) -> Hierarchies {
    let found = if config.jobs.cgroups { Hierarchies::find() } else { Hierarchies::default() };
    if !found.are_any() {
        tracing::warn!(
            "no cgroups: jobs are not held to their cores or memory, and a process that hides may outlive one"
        );
    } else if let lacking @ [_, ..] = &found.lacking()[..] {
        tracing::warn!("jobs have no {} limits, for want of those cgroup controllers", lacking.join(" or "));
    }
    found
}

async fn serve(daemon: &Daemon) -> Result<()> {
    let config = daemon.config.clone();
    let Role::Agent(name) = daemon.credentials.role().clone() else {
        bail!(
            "{} belongs to {}; an agent needs its node's",
            config.credentials.display(),
            daemon.credentials.role()
        );
    };
    let spool = Spool::open(&daemon.dir).with_context(|| format!("cannot use {}", daemon.dir.display()))?;
    let recovered = spool.recover().await?;
    let endpoint = Endpoint::listen(&daemon.credentials, daemon.listen_address("127.0.0.1:0")?)?;
    let address = match endpoint.address()? {
        any if any.ip().is_unspecified() => format!("{name}:{}", any.port()),
        address => address.to_string(),
    };
    let (inputs, mut received) = mpsc::unbounded_channel();
    let (supervisor, hierarchies, cores) =
        (Supervisor::of(&daemon.dir)?, find_cgroups(&config), Cores::find());
    let node = Arc::new(Node {
        name,
        config,
        endpoint: endpoint.clone(),
        hub: Hub::default(),
        spool,
        supervisor,
        hierarchies,
        cores,
        inputs,
        attempts: watch::Sender::default(),
    });
    let link = Arc::new(Link::new(&endpoint, &node.config, &node.name, node.inputs.clone()));
    let floor = link.hello().await?;
    tracing::info!(node = node.name, address, "agent started");

    let mut agent = Agent::new(address, node.config.hooks.ssd_teardown_revokes, floor);
    let mut workers = BTreeMap::new();
    for (attempt, record) in recovered {
        let take_over = agent.recover(attempt, record.progress.clone(), record.is_supervised);
        workers.insert(attempt, Worker::spawn(node.clone(), attempt, record));
        take_over.into_iter().for_each(|effect| dispatch(&node, &mut workers, effect));
    }
    node.attempts.send_replace(agent.attempts());
    let reports = watch::Sender::new(None);
    let answering = node.clone();
    tokio::spawn(endpoint.serve(move |incoming| answering.clone().answer(incoming)));
    tokio::spawn(link.clone().watch(floor, node.attempts.subscribe()));
    tokio::spawn(link.report(reports.subscribe()));
    let (mut retry, mut sweep) = (tokio::time::interval(TEARDOWN_RETRY), tokio::time::interval(OUTPUT_SWEEP));
    loop {
        let input = tokio::select! {
            Some(input) = received.recv() => input,
            _ = retry.tick() => Input::Retry,
            _ = sweep.tick() => {
                let node = node.clone();
                tokio::task::spawn_blocking(move || node.spool.sweep_output(node.config.jobs.keep_for));
                continue;
            }
        };
        for effect in agent.handle(input) {
            dispatch(&node, &mut workers, effect);
        }
        node.attempts.send_replace(agent.attempts());
        reports.send_replace(agent.report());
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
            workers.remove(&attempt);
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
                .or_insert_with(|| Worker::spawn(node.clone(), attempt, Default::default()))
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
        match incoming.method() {
            ReadOutput::METHOD => {
                incoming.answer(async |call| self.spool.read_output(&call).map_err(Fault::unavailable)).await
            }
            StepCall::METHOD => incoming.answer(|call| self.supervisor.step(call)).await,
            Meet::METHOD => incoming.answer(|call| self.hub.meet(call)).await,
            Inspect::METHOD => incoming.answer(async |Inspect| self.inspect()).await,
            _ => incoming.unknown(),
        }
    }

    fn inspect(&self) -> Result<Inspection, Fault> {
        let shares =
            self.config.ssd_dir.as_deref().map(spool::attempts_in).transpose().map_err(Fault::unavailable)?;
        Ok(Inspection { attempts: self.attempts.borrow().clone(), shares })
    }
}
