//! The command line. This file lists berth's commands, and passes each to the folder that carries it out.
//!
//! | Folder    | Holds                                                         | May import          |
//! | --------- | ------------------------------------------------------------- | ------------------- |
//! | `common/` | printing, parsing values, and reaching the cluster            | no other            |
//! | `jobs/`   | submitting, running, listing and controlling jobs             | common              |
//! | `admin/`  | showing and changing a running cluster's nodes and queues     | common, jobs        |
//! | `setup/`  | founding a cluster, its members and backups, and `doctor`     | common, jobs        |
//! | `slurm/`  | Slurm's commands, such as `sbatch` and `squeue`               | common, jobs        |
//! | `tools/`  | `query`, `sim`, `bench`, `drill`, and the man pages           | common, jobs, setup |
//!
//! No folder imports this file. A doc comment on a command or a flag is its `--help` text.

mod admin;
mod common;
mod jobs;
mod setup;
mod slurm;
mod tools;

use self::jobs::typed_flags;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use berth_agent::supervisor;
use berth_net::Client;
use berth_net::api::job_options::JobOptions;
use berth_sched::ledger::JobAction;
use berth_server::http;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use rustix::process::getppid;

use self::admin::{
    account, audit, dashboard, events, foreign, node, qos, quarantine, queue, reservation, resources, status,
    token, top, usage, volume,
};
use self::common::client::{config_path, with_client};
pub(crate) use self::common::print::say;
use self::common::{Format, print};
use self::jobs::{allocation, attached, batch, control, list, logs, show, submit, wait, why};
use self::setup::daemon_options::DaemonOptions;
use self::setup::{cluster, doctor, joining, kube, start};
use self::slurm::Slurm;
use self::tools::{bench, drill, manual, query, sim};
use crate::daemon::block_on;

/// A highly available batch scheduler for HPC and AI clusters
#[derive(Parser)]
#[command(
    name = "berth",
    version,
    after_help = "Try it on this machine:\n  berth start -- berth run -N2 hostname\n  berth drill"
)]
struct Cli {
    /// The config file [default: /etc/berth/berth.toml]
    #[arg(long, global = true, env = "BERTH_CONFIG", value_name = "FILE", hide_env_values = true)]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a cluster on this machine, and run a command or a shell in it
    Start(start::Start),
    #[command(flatten)]
    Client(ClientCommand),
    /// Set up a cluster, add and remove its members, and back it up
    #[command(subcommand)]
    Cluster(cluster::ClusterCommand),
    Drill(drill::Drill),
    Bench(bench::Bench),
    /// Check this host's configs, certificates, disks and cgroups, and the cluster; say how to fix what is
    /// wrong
    Doctor(Format),
    /// Match jobspecs against a graph without a cluster, as Fluxion's resource-query does
    Query(query::Query),
    /// Replay a job log under one queue policy or several, without a cluster
    Sim(sim::Sim),
    /// Stand in for Slurm's commands
    #[command(subcommand)]
    Slurm(slurm::SlurmCommand),
    /// Print the OpenAPI document of the HTTP API
    Openapi,
    /// Print a script that completes berth's commands in a shell
    Completions {
        shell: clap_complete::Shell,
    },
    /// Write the man pages to a directory
    Manual {
        dir: PathBuf,
    },
    /// Run a server
    Server(DaemonOptions),
    /// Run a node's agent
    Agent {
        #[command(flatten)]
        options: DaemonOptions,
        #[command(flatten)]
        node: joining::NodeOptions,
        /// Only kill the tasks that a dead agent left running
        #[arg(long, hide = true)]
        reap: bool,
    },
    Kube(kube::Kube),
    /// Run the supervisor, which is the parent of a node's tasks; only an agent starts this
    #[command(hide = true)]
    Supervisor,
    /// Serve PMIx to one set of tasks; only a supervisor starts this
    #[command(hide = true)]
    PmixServer,
}

/// The commands that only make calls to a running cluster.
#[derive(Subcommand)]
enum ClientCommand {
    /// Queue a job and print its id
    Submit(Box<JobOptions>),
    /// Run a job, show its output and exit with its status; inside a job, run a step in it
    Run(Box<JobOptions>),
    /// Queue a script to run once on the job's first node, with the options of its #BERTH and #SBATCH lines
    Batch(Box<JobOptions>),
    /// Allocate resources while a shell, or a command, runs here
    #[command(mut_arg("command", |command| command.required_unless_present(clap::builder::Resettable::Reset)))]
    Alloc(Box<JobOptions>),
    /// List the active jobs
    Jobs(list::List),
    /// Show one job, with its resources and events
    Show(show::Show),
    /// Print a job's output
    Logs(logs::Logs),
    /// Wait until jobs have finished and their resources are free
    Wait(control::Which),
    /// Cancel jobs
    Cancel(control::Which),
    /// Send a signal to jobs' tasks
    Kill(control::Kill),
    /// Keep jobs from starting
    Hold(control::Which),
    /// Let held jobs start
    Release(control::Which),
    /// Stop running jobs, and queue them again
    Requeue(control::Which),
    /// Change jobs' time limit, urgency, queue, account or QOS
    Update(control::Update),
    /// Give a running job or allocation more or fewer nodes; a job's tasks are restarted
    Resize(control::Resize),
    /// Say why a job waits, and when it should start
    Why(why::Why),
    /// Show what users, accounts and queues have used
    Usage(usage::Usage),
    /// List and change queues, their limits, and the scheduling policy
    #[command(subcommand)]
    Queue(queue::QueueCommand),
    /// List and change accounts: who pays for jobs, with limits and budgets
    #[command(subcommand)]
    Account(account::AccountCommand),
    /// List and change qualities of service
    #[command(subcommand)]
    Qos(qos::QosCommand),
    /// Set nodes aside for maintenance or for some users
    #[command(subcommand)]
    Reservation(reservation::ReservationCommand),
    /// Create, list and remove volumes: rack storage that outlives jobs
    #[command(subcommand)]
    Volume(volume::VolumeCommand),
    /// Allocate resources without processes, for an outside orchestrator
    #[command(subcommand)]
    Allocation(allocation::AllocationCommand),
    /// Record use of nodes that berth did not place
    #[command(subcommand)]
    Foreign(foreign::ForeignCommand),
    /// Show what has happened to jobs, nodes and queues
    Events(events::Events),
    /// Create, list, renew and revoke tokens for the HTTP API
    #[command(subcommand)]
    Token(token::TokenCommand),
    /// Print a link to the dashboard, with a token that lasts twelve hours
    Dashboard(dashboard::Dashboard),
    /// Watch the cluster in this terminal; q quits
    Top(top::Top),
    /// Show the servers, the leader and the shards
    Status(Format),
    /// Show what is free and what is in use; add and remove resources
    Resources(resources::Resources),
    /// List, drain and undrain nodes
    #[command(subcommand)]
    Node(node::NodeCommand),
    /// List and free SSD shares that could not be torn down
    #[command(subcommand)]
    Quarantine(quarantine::QuarantineCommand),
    /// Compare every server's ledger, every shard and what the agents really run
    Audit(Format),
}

/// The definition of the whole command line, with the examples in its help.
fn command() -> clap::Command {
    manual::with_examples(Cli::command())
}

/// Parses this process's arguments, as berth's or as one of Slurm's commands, and runs the command.
pub(crate) fn run() -> Result<ExitCode> {
    let Some(command) = Slurm::parse_if_called()? else {
        let mut command = command();
        let matches = command.try_get_matches_from_mut(std::env::args_os());
        let mut matches =
            matches.unwrap_or_else(|error| typed_flags::respell_job_command(error, &command).exit());
        let parsed = Cli::from_arg_matches_mut(&mut matches);
        return parsed.unwrap_or_else(|error| error.format(&mut command).exit()).run();
    };
    let named = std::env::var_os("BERTH_CONFIG").map(PathBuf::from);
    with_client(config_path(named.as_deref())?, async |client| command.run(client).await)
}

impl Cli {
    fn run(self) -> Result<ExitCode> {
        let named = self.config.as_deref();
        let config = || config_path(named);
        match self.command {
            Command::Start(start) => return block_on(start.run()),
            Command::Client(command) => {
                // Zeroing huge pages takes a tenth of a short command's time, so they are turned off. `alloc`
                // keeps them, because its shell would inherit the setting.
                if !matches!(command, ClientCommand::Alloc(_)) {
                    let _ = rustix::thread::disable_transparent_huge_pages(true);
                }
                return with_client(config()?, async |client| command.run(client).await);
            }
            Command::Cluster(command) => return command.run(named),
            Command::Drill(drill) => return drill.run(config().ok()),
            Command::Bench(bench) => bench.run(named)?,
            Command::Query(query) => query.run()?,
            Command::Slurm(command) => command.run()?,
            Command::Sim(sim) => sim.run()?,
            Command::Openapi => print::json(http::document())?,
            Command::Completions { shell } => manual::completions(command(), shell)?,
            Command::Manual { dir } => manual::write_pages(command(), &dir)?,
            Command::Doctor(format) => return block_on(doctor::run(named, format)),
            Command::Server(options) => options.start(named, None)?.run_server()?,
            Command::Kube(kube) => block_on(kube.run(config()?))?,
            Command::PmixServer => block_on(async { Ok(supervisor::pmix::run().await?) })?,
            Command::Supervisor => block_on(async { Ok(supervisor::run().await?) })?,
            Command::Agent { options, node, reap: false } => {
                let parent = getppid();
                let daemon = options.start(named, Some(&node))?;
                daemon.run_agent()?;
                // If `berth start` was killed outright, it cannot stop its jobs, so the orphaned agent does.
                if options.end_with_parent && getppid() != parent {
                    daemon.reap_jobs()?;
                }
            }
            Command::Agent { options, node, reap: true } => options.start(named, Some(&node))?.reap_jobs()?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl ClientCommand {
    async fn run(self, client: &Client) -> Result<ExitCode> {
        match self {
            Self::Run(options) => return attached::run(client, *options).await,
            Self::Alloc(options) => {
                return attached::alloc(client, *options, attached::announce_allocation).await;
            }
            Self::Allocation(command) => return command.run(client).await,
            Self::Volume(command) => return command.run(client).await,
            Self::Wait(which) => return wait::run(client, which).await,
            Self::Audit(format) => return audit::run(client, format).await,
            Self::Status(format) => return status::run(client, format).await,
            Self::Submit(options) => submit::run(client, *options).await?,
            Self::Batch(options) => batch::run(client, *options).await?,
            Self::Jobs(list) => list.run(client).await?,
            Self::Show(show) => show.run(client).await?,
            Self::Logs(logs) => logs.run(client).await?,
            Self::Cancel(which) => which.run(client, JobAction::Cancel).await?,
            Self::Kill(kill) => kill.run(client).await?,
            Self::Hold(which) => which.run(client, JobAction::Hold).await?,
            Self::Release(which) => which.run(client, JobAction::Release).await?,
            Self::Requeue(which) => which.run(client, JobAction::Requeue).await?,
            Self::Update(update) => update.run(client).await?,
            Self::Resize(resize) => resize.run(client).await?,
            Self::Why(why) => why.run(client).await?,
            Self::Events(events) => events.run(client).await?,
            Self::Token(command) => command.run(client).await?,
            Self::Dashboard(dashboard) => dashboard.run(client).await?,
            Self::Top(top) => top.run(client).await?,
            Self::Usage(usage) => usage.run(client).await?,
            Self::Queue(command) => command.run(client).await?,
            Self::Account(command) => command.run(client).await?,
            Self::Qos(command) => command.run(client).await?,
            Self::Reservation(command) => command.run(client).await?,
            Self::Foreign(command) => command.run(client).await?,
            Self::Resources(resources) => resources.run(client).await?,
            Self::Node(command) => command.run(client).await?,
            Self::Quarantine(command) => command.run(client).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
