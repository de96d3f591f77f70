//! `berth submit` and `berth run`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use berth_net::api::{Action, DryRun, Moment, Resources, Submission, Submit};
use berth_net::{Client, Fault};
use berth_sched::job::{
    Company, Dependencies, Environment, Indices, JobRef, Output, Warning, Wishes, parse_label,
};
use berth_sched::ledger::{Selection, Verb};
use berth_sched::request::{Constraint, Flags, Jobspec};
use berth_sched::text::units::{parse_duration, parse_size};
use clap::{Args, value_parser};
use uuid::Uuid;

use super::{
    Format, MAX_JOBSPEC_MIB, control, exit_code, jobs, logs, print, read_file, say, user, why, words,
};
use crate::daemon::StopSignals;

const LAST_CHANCE: Duration = Duration::from_secs(1);

#[derive(Args)]
pub(super) struct JobOptions {
    #[command(flatten)]
    resources: ResourceOptions,
    /// Take the resources and tasks from a Flux jobspec, in YAML or JSON
    #[arg(long, value_name = "FILE", conflicts_with = "ResourceOptions")]
    jobspec: Option<PathBuf>,
    /// Take the resources from a Flux shape, such as `node=2/slot=4/core=8`; each slot runs one task
    #[arg(long, value_name = "SHAPE", conflicts_with_all = ["ResourceOptions", "jobspec"])]
    shape: Option<String>,
    /// Time limit, such as 90s, 2h or 1:30:00; a bare number is minutes [default: none]
    #[arg(short, long, visible_alias = "time-limit", value_name = "DURATION", value_parser = parse_duration)]
    time: Option<Duration>,
    /// Send this signal before the time limit, as in USR2@90s [default time: 1m]
    #[arg(long, value_name = "SIGNAL[@DURATION]")]
    signal: Option<Warning>,
    #[command(flatten)]
    turn: TurnOptions,
    #[command(flatten)]
    wishes: WishOptions,
    /// Run the job again if it is preempted, or one of its nodes is lost
    #[arg(long)]
    requeue: bool,
    /// The job's name [default: the command's]
    #[arg(long)]
    name: Option<String>,
    /// Write the output to this file, with %j for the job's id, %A for its array's and %a for its index [default: kept for `berth logs`]
    #[arg(short, long, value_name = "FILE")]
    output: Option<String>,
    /// Makes a retry safe: for a day, the same id gets the same job
    #[arg(long, value_name = "UUID")]
    request_id: Option<Uuid>,
    /// Only show where and when the job would start, and whom it would preempt
    #[arg(long)]
    dry_run: bool,
    /// With --dry-run, print JSON
    #[arg(long, requires = "dry_run")]
    json: bool,
    /// The program and its arguments; with --jobspec, they replace its commands
    #[arg(trailing_var_arg = true, required_unless_present = "jobspec")]
    command: Vec<String>,
}

#[derive(Args)]
struct TurnOptions {
    /// The queue [default: the cluster's default one]
    #[arg(short, long, value_name = "NAME")]
    queue: Option<String>,
    /// A more urgent job goes first [default: the queue's, or 16]
    #[arg(long, value_name = "0-31", value_parser = value_parser!(u8).range(0..=31))]
    urgency: Option<u8>,
    /// Keep it from starting until `berth release`
    #[arg(long)]
    hold: bool,
    /// Wait for other jobs: after, afterok, afternotok or afterany, as in afterok:7:8
    #[arg(short, long, value_name = "KIND:ID")]
    dependency: Vec<Dependencies>,
    /// Start no sooner than this, such as +2h, 18:00 or 2030-01-31T18:00
    #[arg(long, visible_alias = "begin-time", value_name = "TIME", value_parser = words::moment)]
    begin: Option<Moment>,
    /// Run once for each index, as in 0-99, 1,5,7 or 0-99:2; %10 lets ten run at once
    #[arg(short, long, value_name = "INDICES", value_parser = |text: &str| text.parse::<Indices>().map(|_| text.to_owned()))]
    array: Option<String>,
    /// Run on the nodes of a reservation that names you, once it starts
    #[arg(long, value_name = "NAME")]
    reservation: Option<String>,
}

#[derive(Args)]
struct WishOptions {
    /// A name for other jobs' --near, --avoid and --spread to go by
    #[arg(long = "label", value_name = "LABEL", value_delimiter = ',', value_parser = parse_label)]
    labels: Vec<String>,
    /// Spread over racks, apart from the job's array and from jobs that share a label with it
    #[arg(long, conflicts_with = "same_rack")]
    spread: bool,
    /// Run only in a rack where a job with this label runs; node:LABEL for its node
    #[arg(long, value_name = "LABEL", value_delimiter = ',')]
    near: Vec<Company>,
    /// Share no node with a job that has this label; rack:LABEL for no rack
    #[arg(long, value_name = "LABEL", value_delimiter = ',')]
    avoid: Vec<Company>,
}

#[derive(Args)]
struct ResourceOptions {
    /// Number of nodes
    #[arg(short = 'N', long, value_parser = value_parser!(u32).range(1..))]
    nodes: Option<u32>,
    /// Number of tasks [default: one per node]
    #[arg(short = 'n', long, visible_alias = "ntasks", value_parser = value_parser!(u32).range(1..))]
    tasks: Option<u32>,
    /// Cores per task [default: 1]
    #[arg(short, long, visible_alias = "cores-per-task", value_parser = value_parser!(u32).range(1..))]
    cores: Option<u32>,
    /// GPUs per task
    #[arg(short, long, visible_alias = "gpus-per-task")]
    gpus: Option<u32>,
    /// Memory per node, such as 512M or 10G
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    mem: Option<u64>,
    /// SSD per node, from that node's rack; the job finds it in $BERTH_SSD
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    ssd: Option<u64>,
    /// Take whole nodes
    #[arg(long)]
    exclusive: bool,
    /// Keep the job within one rack
    #[arg(long)]
    same_rack: bool,
    /// Use only such nodes, as in `host:node[0-3]` or `fast and not rank:7`
    #[arg(long, value_name = "CONSTRAINT", allow_hyphen_values = true)]
    requires: Option<Constraint>,
}

impl ResourceOptions {
    fn jobspec(self, command: Vec<String>) -> (Resources, Jobspec) {
        let flags = Flags {
            nodes: self.nodes,
            tasks: self.tasks,
            cores: self.cores.unwrap_or(1),
            gpus: self.gpus.unwrap_or(0),
            memory: self.mem.unwrap_or(0),
            ssd: self.ssd.unwrap_or(0),
            exclusive: self.exclusive,
            same_rack: self.same_rack,
            requires: self.requires.unwrap_or_default(),
        };
        let rest = Jobspec { tasks: vec![flags.task(command)], ..Jobspec::default() };
        (Resources::Flags(flags), rest)
    }
}

fn read_jobspec(path: &Path, command: &[String]) -> Result<Jobspec> {
    let (jobspec, warnings) = Jobspec::parse_to_run(&read_file(path, MAX_JOBSPEC_MIB)?, command)
        .with_context(|| path.display().to_string())?;
    for warning in warnings {
        say(format_args!("{}: {warning}", path.display()));
    }
    Ok(jobspec)
}

fn split_request(mut jobspec: Jobspec) -> (Resources, Jobspec) {
    (Resources::Request(std::mem::take(&mut jobspec.request)), jobspec)
}

/// This process's environment, with a jobspec's changes.
fn environment(changes: &BTreeMap<String, Option<String>>) -> Environment {
    let mut environment = Environment::default();
    for (name, value) in
        std::env::vars_os().filter(|(name, _)| !name.to_str().is_some_and(|name| changes.contains_key(name)))
    {
        environment.push(name.as_encoded_bytes(), value.as_encoded_bytes());
    }
    for (name, value) in changes.iter().filter_map(|(name, value)| Some((name, value.as_ref()?))) {
        environment.push(name.as_bytes(), value.as_bytes());
    }
    environment
}

fn retry_advice(call: &Submit) -> String {
    format!("To try again without risking a second job, add --request-id {}", call.id)
}

impl JobOptions {
    fn into_call(self, kept: Output) -> Result<Submit> {
        let own_stream = |path: &String| {
            ["/dev/std", "/dev/fd/", "/proc/self/"].iter().any(|prefix| path.starts_with(prefix))
        };
        ensure!(
            !self.output.iter().any(own_stream),
            "that --output would be the agent's own; leave it out to see the output here"
        );
        let (resources, jobspec) = match (&self.jobspec, &self.shape) {
            (Some(path), _) => split_request(read_jobspec(path, &self.command)?),
            (None, Some(shape)) => {
                split_request(Jobspec::from_shape(shape, self.command).context("--shape")?)
            }
            (None, None) => self.resources.jobspec(self.command),
        };
        let here = std::env::current_dir().context("the current directory is gone")?;
        let absolute = |path: &str| {
            let path = if path.is_empty() { here.clone() } else { here.join(path) };
            path.into_os_string()
                .into_string()
                .map_err(|path| anyhow!("{path:?} is not UTF-8; submit from another directory"))
        };
        let program = jobspec.tasks.first().and_then(|task| task.command.first()?.rsplit('/').next());
        let TurnOptions { queue, urgency, hold, dependency, begin, array, reservation } = self.turn;
        let WishOptions { labels, spread, near, avoid } = self.wishes;
        let job = Submission {
            name: self
                .name
                .or(jobspec.name)
                .unwrap_or_else(|| program.unwrap_or_default().chars().take(64).collect()),
            resources,
            tasks: jobspec.tasks,
            limit: self.time.or(jobspec.limit).filter(|limit| !limit.is_zero()),
            warning: self.signal,
            requeue: self.requeue,
            cwd: absolute(jobspec.cwd.as_deref().unwrap_or_default())?,
            output: self.output.as_deref().map(absolute).transpose()?.map_or(kept, Output::File),
            queue,
            urgency,
            wishes: Wishes { labels, spread, near, avoid },
            hold,
            dependencies: Dependencies(dependency.into_iter().flat_map(|given| given.0).collect()),
            begin,
            array,
            reservation,
        };
        let id = self.request_id.unwrap_or_else(Uuid::new_v4);
        Ok(Submit { id, user: user(), job, environment: environment(&jobspec.environment) })
    }

    pub(super) async fn submit(self, client: &Client) -> Result<()> {
        let (dry_run, json, call) = (self.dry_run, self.json, self.into_call(Output::Merged)?);
        if dry_run {
            let forecast = client.call(&DryRun { user: call.user, job: call.job }).await?;
            return Ok(why::show("", forecast, Format { json })?);
        }
        match client.call(&call).await {
            Err(Fault::Unavailable(why)) => Err(anyhow!("{why}. {}", retry_advice(&call))),
            reply => Ok(print::line(reply?)?),
        }
    }

    pub(super) async fn run(self, client: &Client) -> Result<ExitCode> {
        if self.dry_run {
            return self.submit(client).await.map(|()| ExitCode::SUCCESS);
        }
        ensure!(
            self.turn.array.is_none(),
            "an array cannot run attached; submit it, then use `berth logs -f`"
        );
        let (mut signals, to_file) = (StopSignals::listen()?, self.output.is_some());
        let call = self.into_call(Output::Split)?;
        let (accepted, mut early) = (client.call_patiently(&call), None);
        // After a signal the id is still worth a short wait, so that the job does not run unseen.
        let given_up = async {
            early = Some(signals.next().await);
            tokio::time::sleep(LAST_CHANCE).await;
        };
        let id = tokio::select! {
            id = accepted => JobRef::from(id?),
            () = given_up => return Err(anyhow!("interrupted with no leader. {}", retry_advice(&call))),
        };
        let cancel = || control(client, Action::Jobs(Selection::These(vec![id]), Verb::Cancel));
        let attached = async {
            let job =
                if to_file { jobs::finished(client, id).await? } else { logs::follow(client, id).await? };
            anyhow::Ok(exit_code(jobs::status(&job)))
        };
        let interrupted = async {
            if early.is_none() {
                signals.next().await;
            }
            say(format_args!("canceling job {id}; signal again to leave without waiting"));
            let canceled = async { cancel().await.map_err(say) };
            let second = async { exit_code(128 + signals.next().await.as_raw()) };
            tokio::pin!(second);
            tokio::select! {
                code = &mut second => code,
                _ = canceled => second.await,
            }
        };
        tokio::select! {
            code = interrupted => Ok(code),
            result = attached => {
                if result.is_err() {
                    // Nobody reads its output any more.
                    let _ = cancel().await;
                }
                result
            }
        }
    }
}
