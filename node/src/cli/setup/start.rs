//! `berth start`: runs a real cluster on this host for as long as one command or shell takes.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use berth_agent::supervisor::shell_code;
use berth_chaos::{ClusterSpec, LocalCluster};
use berth_net::Client;
use berth_net::api::control::Action;
use berth_net::api::view::Job;
use berth_net::config::Setting;
use berth_sched::formats::graph::{ReadOptions, Uniform};
use berth_sched::graph::Inventory;
use berth_sched::job::{ReasonCode, State};
use berth_sched::ledger::{JobAction, Selection};
use berth_sched::text::units::parse_size;
use clap::{Args, value_parser};
use rustix::process::{Pid, kill_process};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use crate::cli::common::client::control;
use crate::cli::common::exit_code;
use crate::cli::common::files::{MAX_GRAPH_MIB, read_file};
use crate::cli::common::print::say;
use crate::cli::common::slurm_links;
use crate::cli::jobs::list;
use crate::daemon::StopSignals;

/// How long to wait for a leader to list the jobs, before giving up on them.
const QUORUM_TIMEOUT: Duration = Duration::from_secs(30);
/// How long canceled jobs and an interrupted command get to clean up. It is also how long pending jobs that
/// might still start are waited for, once the command has ended and nothing runs.
const WIND_DOWN: Duration = Duration::from_secs(8);
const POLL_INTERVAL: Duration = Duration::from_millis(25);

#[derive(Args)]
pub(crate) struct Start {
    /// Number of servers
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u64).range(1..=9))]
    servers: u64,
    #[command(flatten)]
    machine: Machine,
    /// Take the machine from a graph file (JGF, GRUG, R, hwloc or TOML) and start an agent for each node
    #[arg(long, value_name = "FILE", conflicts_with = "Machine")]
    resources: Option<PathBuf>,
    /// Simulate all the agents in one process. They start no tasks: `sleep N` takes N seconds, and any other
    /// command takes no time
    #[arg(long)]
    simulated: bool,
    /// Override a config key, as in queue.policy=fcfs
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<Setting>,
    /// Keep the cluster's state in this directory, and resume from any state that is already there
    #[arg(long)]
    dir: Option<PathBuf>,
    /// What to run, with BERTH_CONFIG, BERTH_DIR and BERTH_URL set [default: your shell]
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// The flags that describe a machine of identical nodes.
#[derive(Args, Clone, Copy, PartialEq)]
pub(crate) struct Machine {
    /// Number of nodes, each with an agent
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u32).range(..=1 << 20))]
    agents: u32,
    /// Number of racks
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u32).range(..=1 << 16))]
    racks: u32,
    /// Cores per node
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u32).range(1..=4096))]
    cores: u32,
    /// GPUs per node
    #[arg(long, default_value_t = 0, value_parser = value_parser!(u32).range(..=4096))]
    gpus: u32,
    /// Memory per node
    #[arg(long, value_name = "SIZE", default_value = "16G", value_parser = parse_size)]
    mem: u64,
    /// SSD per rack
    #[arg(long, value_name = "SIZE", default_value = "100G", value_parser = parse_size)]
    ssd: u64,
}

impl Machine {
    /// Whether every flag has its default value.
    pub(crate) fn is_default(self) -> bool {
        let no_flags = Self::augment_args(clap::Command::new("berth")).get_matches_from(["berth"]);
        <Self as clap::FromArgMatches>::from_arg_matches(&no_flags).is_ok_and(|default| default == self)
    }

    pub(crate) fn uniform(self) -> Uniform {
        let Self { agents: nodes, racks, cores, gpus, mem: memory, ssd } = self;
        Uniform { racks, nodes, cores, gpus, memory, ssd }
    }
}

impl Start {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let resources = match &self.resources {
            Some(path) => {
                let bytes = read_file(path, MAX_GRAPH_MIB)?;
                Inventory::read(&bytes[..], &ReadOptions::for_cluster())
                    .with_context(|| path.display().to_string())?;
                bytes
            }
            None => self.machine.uniform().to_toml().into_bytes(),
        };
        let mut settings = Setting::of_environment().map_err(anyhow::Error::msg)?;
        settings.extend(self.settings);
        // A resumed cluster takes these settings from its ledger and not from its config, so they are also
        // sent to the leader.
        let changes: Vec<_> = settings.iter().filter_map(Setting::for_ledger).collect();
        let cluster_spec =
            ClusterSpec { servers: self.servers, resources, settings, is_simulated: self.simulated };
        let mut signals = StopSignals::listen()?;
        let cluster = LocalCluster::start(&std::env::current_exe()?, self.dir.as_deref(), &cluster_spec)?;
        let nodes = tokio::select! {
            ready = cluster.ready() => ready?,
            signal = signals.next() => return Ok(exit_code(128 + signal.as_raw())),
        };
        let start_added_nodes = async {
            let Err(error) = cluster.start_added_nodes(nodes).await;
            say(format_args!("added nodes get no agents any more: {error:#}"));
            std::future::pending().await
        };
        let client = cluster.client()?;
        if !changes.is_empty() && self.dir.is_some() {
            control(&client, Action::Configure(changes)).await?;
        }
        let url = client.status().await?.servers.into_iter().find_map(|server| server.url);
        let mut child = launch(&cluster, url, &self.command)?;
        let work = async {
            let code = shell_code(child.wait().await?);
            if code == 0 {
                for job in &settle(&client).await? {
                    say(format_args!(
                        "job {} is left {}: {}",
                        list::whole(job),
                        job.state,
                        job.reason.as_deref().unwrap_or("queued")
                    ))
                }
            }
            anyhow::Ok(code)
        };
        let code = tokio::select! {
            code = work => code?,
            never = start_added_nodes => never,
            signal = signals.next() => {
                if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
                    // Ctrl-C signals the command too, but `kill` signals only this process. So the signal is
                    // passed on if the command does not end promptly.
                    if timeout(4 * POLL_INTERVAL, child.wait()).await.is_err() {
                        let _ = kill_process(pid, signal);
                        let _ = timeout(WIND_DOWN, child.wait()).await;
                    }
                }
                128 + signal.as_raw()
            }
        };
        if code != 0 {
            tokio::select! {
                _ = timeout(WIND_DOWN, cancel_all(&client)) => {}
                _ = signals.next() => {}
            }
        }
        Ok(exit_code(code))
    }
}

/// Starts the user's command, or a shell, with the cluster's variables set and this program on its `PATH` as
/// `berth` and as Slurm's commands.
fn launch(cluster: &LocalCluster, url: Option<String>, command: &[OsString]) -> Result<Child> {
    let bin = cluster.dir().join(".bin");
    std::fs::create_dir_all(&bin)?;
    let link = bin.join("berth");
    if link.is_symlink() {
        std::fs::remove_file(&link)?;
    }
    std::os::unix::fs::symlink(std::env::current_exe()?, &link)
        .with_context(|| format!("cannot create {}", link.display()))?;
    slurm_links::install(&bin)?;
    let inherited = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    let path = std::env::join_paths([bin].into_iter().chain(std::env::split_paths(&inherited)))?;

    let shell = std::env::var_os("SHELL").unwrap_or_else(|| "/bin/sh".into());
    let (program, arguments) = command.split_first().unwrap_or((&shell, &[]));
    if command.is_empty() && std::io::stdin().is_terminal() {
        say(format_args!(
            "the cluster is up in {}; try `berth run -N2 hostname`, and `exit` to stop it",
            cluster.dir().display()
        ));
    }
    Command::new(program)
        .args(arguments)
        .env("PATH", path)
        .env("BERTH_CONFIG", cluster.config_path())
        .env("BERTH_DIR", cluster.dir())
        .env("BERTH_URL", url.unwrap_or_default())
        // If this process runs inside a job of another cluster, that job's id means nothing in this one.
        .env_remove("BERTH_JOB_ID")
        .kill_on_drop(true)
        .spawn()
        .with_context(|| format!("cannot run {}", program.display()))
}

async fn active_jobs(client: &Client) -> Result<Vec<Job>> {
    let listing = list::list(list::active(), async |page| client.call_without_timeout(page).await);
    match timeout(QUORUM_TIMEOUT, listing).await {
        // Pods and allocations are left out, because they end only when their orchestrator says so.
        Ok(jobs) => Ok(jobs?.into_iter().filter(|job| !job.is_external()).collect()),
        Err(_) => bail!("no quorum for {} seconds; giving up on the jobs", QUORUM_TIMEOUT.as_secs()),
    }
}

/// Waits until nothing runs and nothing more will start, and returns the jobs that are left.
async fn settle(client: &Client) -> Result<Vec<Job>> {
    let mut last_activity = Instant::now();
    loop {
        let jobs = active_jobs(client).await?;
        if jobs.iter().any(|job| job.state > State::Pending) {
            last_activity = Instant::now();
        }
        // Jobs that all wait for something other than resources will not start, so a short wait is enough.
        // There must be some wait, because a reason can be one pass out of date. A job beyond the queue's
        // depth has no reason at all.
        let explained =
            jobs.iter().all(|job| job.reason_code.is_some_and(|code| code != ReasonCode::Resources));
        let max_idle = if explained { 20 * POLL_INTERVAL } else { WIND_DOWN };
        if jobs.is_empty() || last_activity.elapsed() > max_idle {
            return Ok(jobs);
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Cancels every job, and waits until all have finished.
async fn cancel_all(client: &Client) -> Result<()> {
    loop {
        let jobs = active_jobs(client).await?;
        if jobs.is_empty() {
            return Ok(());
        }
        let live: Vec<_> = jobs.iter().filter(|job| job.outcome.is_none()).map(list::whole).collect();
        if !live.is_empty() {
            control(client, Action::Jobs(Selection::These(live), JobAction::Cancel)).await?;
        }
        sleep(POLL_INTERVAL).await;
    }
}
