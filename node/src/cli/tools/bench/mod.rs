//! `berth bench`: measures how fast a cluster is, beside how fast the same host starts processes without a
//! scheduler.
//!
//! `measures`, `strain`, `busy` and `orders` take the measurements, `workload` makes their jobs, and
//! `figures` prints the results.

mod busy;
mod figures;
mod measures;
mod orders;
mod strain;
mod workload;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use berth_chaos::{ClusterSpec, LocalCluster};
use berth_net::Client;
use berth_net::config::{Config, Setting};
use berth_sched::policy::QueuePolicy;
use berth_sched::text::units::parse_duration;
use clap::{Args, ValueEnum, value_parser};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use self::figures::Figures;
use self::measures::Benchmark;
use crate::cli::common::client::config_path;
use crate::cli::common::{Format, print};
use crate::cli::setup::start::Machine;
use crate::daemon::{StopSignals, block_on};

/// The default number of servers.
const SERVERS: u64 = 3;

/// Measure rates, latencies, failover time and memory, on a fresh local cluster or on your own
#[derive(Args)]
#[command(after_help = "Examples:\n  berth bench --cores 16\n  \
    berth bench cycle --simulated --agents 11264 --racks 704 --cores 64 --gpus 4 --pending 1000000")]
pub(crate) struct Bench {
    /// What to measure [default: xargs, idle, array, cycle and, if the cluster allows it, failover]
    measures: Vec<Measure>,
    /// Use the configured cluster. It runs real /bin/true jobs there, and kills nothing
    #[arg(long, conflicts_with_all = ["Machine", "simulated", "servers", "settings"])]
    live: bool,
    /// With --live: the queue for the benchmark's jobs
    #[arg(long, value_name = "NAME", requires = "live")]
    queue: Option<String>,
    /// Number of servers
    #[arg(long, default_value_t = SERVERS, value_parser = value_parser!(u64).range(1..=9))]
    servers: u64,
    #[command(flatten)]
    machine: Machine,
    /// Use agents that start no processes
    #[arg(long)]
    simulated: bool,
    /// Override a config key
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<Setting>,
    /// The policies under which `busy` runs, each on a cluster of its own [default: all]
    #[arg(long = "policy", value_name = "POLICY,...", value_delimiter = ',')]
    policies: Vec<QueuePolicy>,
    #[command(flatten)]
    given: GivenSizes,
    #[command(flatten)]
    format: Format,
}

#[derive(Args, Clone, Copy)]
struct GivenSizes {
    /// Elements in the array, and processes that xargs starts [default: 5000]
    #[arg(long, value_parser = value_parser!(u64).range(1..=10_000_000))]
    jobs: Option<u64>,
    /// The backlog: jobs kept unfinished in `cycle`, and waiting in `failover`, `planning` and `busy`
    /// [default: 1000]
    #[arg(long, value_parser = value_parser!(u64).range(..=1_900_000))]
    pending: Option<u64>,
    /// Whole-node jobs that run in `failover` and `orders`; the nodes of the job in `replace` [default: 0]
    #[arg(long)]
    running: Option<u32>,
    /// How long `cycle`, `planning` and `busy` last, once their backlog is there [default: 10s]
    #[arg(long, value_parser = parse_duration)]
    duration: Option<Duration>,
    /// How many leaders to kill in `failover` and `orders`, and nodes to lose in `replace`; `idle` runs
    /// twenty times as many jobs [default: 5]
    #[arg(long, value_parser = value_parser!(u32).range(1..=1000))]
    rounds: Option<u32>,
}

/// The values of [`GivenSizes`], with the defaults filled in.
#[derive(Clone, Copy)]
struct Sizes {
    jobs: u64,
    pending: u64,
    running: u32,
    duration: Duration,
    rounds: u32,
}

impl GivenSizes {
    fn or_defaults(self) -> Sizes {
        Sizes {
            jobs: self.jobs.unwrap_or(5000),
            pending: self.pending.unwrap_or(1000),
            running: self.running.unwrap_or(0),
            duration: self.duration.unwrap_or(Duration::from_secs(10)),
            rounds: self.rounds.unwrap_or(5),
        }
    }

    /// An option that has been given although none of these measures uses it.
    fn unused(self, measures: &[Measure]) -> Option<&'static str> {
        use Measure::*;
        let options: [(_, _, &[Measure]); 5] = [
            ("--jobs", self.jobs.is_some(), &[Xargs, Array]),
            ("--pending", self.pending.is_some(), &[Cycle, Failover, Planning, Busy]),
            ("--running", self.running.is_some(), &[Failover, Replace, Orders]),
            ("--duration", self.duration.is_some(), &[Cycle, Planning, Busy]),
            ("--rounds", self.rounds.is_some(), &[Idle, Failover, Replace, Orders]),
        ];
        let is_unused = |users: &[Measure]| !users.iter().any(|user| measures.contains(user));
        options.into_iter().find(|(_, is_given, users)| *is_given && is_unused(users)).map(|(name, ..)| name)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Measure {
    /// Processes a second from xargs, with no scheduler
    Xargs,
    /// One job at a time, from submission until it has finished
    Idle,
    /// Elements of one array a second
    Array,
    /// Whole life cycles a second, of separate submissions with mixed shapes
    Cycle,
    /// From a kill of the leader until the next job has run
    Failover,
    /// Cancels a second of one job pinned to each node, and how long other jobs take meanwhile
    Pinned,
    /// How long a submission and a listing take during long scheduling passes
    Planning,
    /// From the loss of one of a job's nodes until the tasks of its next attempt have run on all of them
    Replace,
    /// A full machine under a deep queue: from a release to the next start, the leader's cost, and
    /// utilisation. It needs --simulated
    Busy,
    /// From a kill of the leader until 99% of the --running jobs, which are then canceled, have ended
    Orders,
}

impl Measure {
    const USUAL: [Self; 5] = [Self::Xargs, Self::Idle, Self::Array, Self::Cycle, Self::Failover];
}

impl Bench {
    pub(crate) fn run(mut self, config: Option<&Path>) -> Result<()> {
        self.check()?;
        if self.policies.is_empty() {
            self.policies = QueuePolicy::ALL.to_vec();
        }
        if self.measures.is_empty() {
            let is_possible = |&measure: &Measure| self.may_kill() || measure != Measure::Failover;
            self.measures = Measure::USUAL.into_iter().filter(is_possible).collect();
        }
        if let Some(option) = self.given.unused(&self.measures) {
            bail!("none of these measures uses {option}");
        }
        // `BERTH_CONFIG` may be set for other commands, so only the option itself is a mistake.
        ensure!(
            self.live
                || config.is_none()
                || config.map(Path::as_os_str) == std::env::var_os("BERTH_CONFIG").as_deref(),
            "without --live, the benchmark starts a cluster of its own; use --set in place of --config"
        );
        let mut site = None;
        if self.live {
            let path = config_path(config)
                .ok()
                .context("--live needs a cluster; name one with --config or BERTH_CONFIG")?;
            site = Some(Config::load(path)?);
        }
        let all = block_on(async { StopSignals::listen()?.unless_stopped(self.measure_all(site)).await? })?;
        Ok(if self.format.json { print::json(&all) } else { figures::table(&all) }?)
    }

    /// Whether the cluster outlives the death of its leader, and is the benchmark's own.
    fn may_kill(&self) -> bool {
        !self.live && self.servers >= 3
    }

    /// Refuses options that do not suit the named measures, before any of them has run.
    fn check(&self) -> Result<()> {
        let has = |measure| self.measures.contains(&measure);
        let sets = |key: &str| self.settings.iter().any(|setting| setting.key() == key);
        let sizes = self.given.or_defaults();
        let nodes = self.machine.uniform().nodes;
        ensure!(self.live || self.queue.is_none(), "--queue is for --live");
        ensure!(nodes > 0, "the benchmark needs --agents above zero");
        ensure!(self.live || sizes.running <= nodes, "--running is more than the {nodes} nodes");
        ensure!(
            self.simulated || !sets("nodes.simulated_per_connection"),
            "nodes.simulated_per_connection is for --simulated"
        );
        if has(Measure::Xargs) && self.measures.iter().all(|&measure| measure == Measure::Xargs) {
            let has_flags = self.live || self.simulated || self.servers != SERVERS;
            ensure!(
                !has_flags && self.settings.is_empty() && self.machine.is_default(),
                "`xargs` uses no cluster, so by itself it takes no options for one"
            );
        }
        if has(Measure::Busy) {
            ensure!(self.simulated, "`busy` runs the jobs of made-up users, so it needs --simulated");
            ensure!(
                !sets("queue.policy"),
                "`busy` takes its policies from --policy, and not from --set queue.policy="
            );
            // In less time, it would measure the filling of the machine.
            ensure!(
                sizes.pending > 0 && sizes.duration >= Duration::from_secs(1),
                "`busy` needs --pending above zero, and a --duration of at least a second"
            );
        } else {
            ensure!(
                self.policies.is_empty(),
                "--policy is for `busy`; for the others, use --set queue.policy="
            );
        }
        if has(Measure::Orders) {
            ensure!(self.may_kill(), "`orders` needs a local cluster of three servers or more");
            ensure!(sizes.running > 0, "`orders` needs --running, from 1 to the {nodes} nodes");
        }
        ensure!(
            self.may_kill() || !has(Measure::Failover),
            "`failover` needs a local cluster of three servers or more; on your own, use `berth drill --live`"
        );
        ensure!(
            !self.live || !(has(Measure::Pinned) || has(Measure::Planning)),
            "`pinned` and `planning` take a whole cluster, so they run only on a local one"
        );
        ensure!(
            !has(Measure::Replace) || (self.simulated && sizes.running > 0),
            "`replace` breaks nodes, so it needs --simulated, and --running for the size of its job"
        );
        Ok(())
    }

    async fn measure_all(&self, site: Option<Config>) -> Result<Vec<Figures>> {
        let style = ProgressStyle::with_template("{prefix}: {msg} {wide_bar} {pos}/{len}")?;
        let mut all = Vec::<Figures>::new();
        let mut runs = Vec::new();
        for &measure in &self.measures {
            let policies = if measure == Measure::Busy { &self.policies[..] } else { &self.policies[..1] };
            runs.extend(policies.iter().map(|&policy| (measure, policy)));
        }
        for (measure, policy) in runs {
            let bar = ProgressBar::new(0).with_style(style.clone()).with_prefix(print::word(measure));
            let mut figures = match (measure, &site) {
                (Measure::Xargs, _) => measures::xargs(self.given.or_defaults().jobs).await?,
                (_, Some(site)) => self.measure(measure, policy, Client::new(site)?, None, &bar).await?,
                (_, None) => {
                    bar.set_message("starting a cluster");
                    let cluster = self.start()?;
                    cluster.ready().await?;
                    self.measure(measure, policy, cluster.client()?, Some(&cluster), &bar).await?
                }
            };
            bar.finish_and_clear();
            let baseline =
                all.iter().find(|other| other.measure == Measure::Xargs).and_then(|xargs| xargs.rate);
            let baseline = baseline.filter(|_| measure != Measure::Busy);
            figures.against_xargs = figures.rate.zip(baseline).map(|(rate, xargs)| rate / xargs);
            all.push(figures);
        }
        Ok(all)
    }

    fn start(&self) -> Result<LocalCluster> {
        let resources = self.machine.uniform().to_toml().into_bytes();
        let settings = self.settings.clone();
        let cluster_spec =
            ClusterSpec { servers: self.servers, resources, settings, is_simulated: self.simulated };
        LocalCluster::start(&std::env::current_exe()?, None, &cluster_spec)
    }

    async fn measure(
        &self,
        measure: Measure,
        policy: QueuePolicy,
        client: Client,
        local: Option<&LocalCluster>,
        bar: &ProgressBar,
    ) -> Result<Figures> {
        let run =
            Benchmark { client, local, bar, sizes: self.given.or_defaults(), queue: self.queue.clone() };
        if local.is_some() {
            // Agents that are still connecting would take processor time from the measure.
            run.await_standbys(run.count_jobs().await?.machine.1).await?;
        }
        let figures = run.measure(measure, policy).await.with_context(|| print::word(measure))?;
        Ok(Figures { simulated: self.simulated, ..figures })
    }
}
