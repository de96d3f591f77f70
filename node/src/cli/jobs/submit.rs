//! A job's options, and `berth submit`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use berth_agent::supervisor::own_inheritance;
use berth_net::Client;
use berth_net::api::jobs::{Resources, Submission, Submit};
use berth_net::api::time_spec::{TimeSpec, parse_time};
use berth_sched::formats::jobspec::Jobspec;
use berth_sched::job::{
    Dependencies, Environment, Indices, LabelTarget, Output, PlacementRules, TimeLimitSignal, parse_label,
};
use berth_sched::request::{Constraint, Flags};
use berth_sched::text::units::{parse_duration, parse_size};
use clap::{Args, value_parser};
use rustix::fs::Mode;
use uuid::Uuid;

use super::job_call::JobCall;
use super::step::{Step, enclosing_job};
use crate::cli::common::client::user;
use crate::cli::common::files::{MAX_JOBSPEC_MIB, read_file};
use crate::cli::common::sink::Sink;
use crate::cli::common::{Format, words};
use crate::cli::say;

/// What a job keeps of the environment even under `--export NONE`, since it has no login shell to set them.
const ESSENTIAL: [&str; 4] = ["PATH", "HOME", "USER", "BERTH_CONFIG"];

#[derive(Args)]
pub(crate) struct JobOptions {
    #[command(flatten)]
    request: RequestOptions,
    /// Time limit, such as 90s, 2h or 1:30:00; a bare number is minutes [default: none]
    #[arg(short, long, visible_alias = "time-limit", value_name = "DURATION", value_parser = parse_duration)]
    time: Option<Duration>,
    /// Send this signal before the time limit, as in USR2@90s [default time: 1m]
    #[arg(long, value_name = "SIGNAL[@DURATION]")]
    signal: Option<TimeLimitSignal>,
    #[command(flatten)]
    turn: QueueOptions,
    #[command(flatten)]
    placement_rules: PlacementOptions,
    /// Run the job again if it is preempted, or one of its nodes is lost
    #[arg(long)]
    requeue: bool,
    /// The job's name [default: the command's]
    #[arg(long)]
    name: Option<String>,
    /// Keep this text with the job
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    comment: Option<String>,
    /// What Slurm's --comment becomes
    #[arg(long, hide = true)]
    slurm_comment: Option<String>,
    /// Write the output to this file, with %j for the job's id, %A for its array's and %a for its index [default: kept for `berth logs`]
    #[arg(short, long, value_name = "FILE")]
    output: Option<String>,
    /// Write standard error to this file, apart from the output
    #[arg(short, long, value_name = "FILE")]
    error: Option<String>,
    /// Add to those files, and do not empty them first
    #[arg(long)]
    append: bool,
    /// Start in this directory, which those files are then relative to
    #[arg(short = 'D', long, value_name = "DIR")]
    chdir: Option<String>,
    /// What the job gets of this environment, as in NONE, LANG,TZ or ALL,DEBUG=1 [default: ALL]
    #[arg(long, value_name = "LIST", value_parser = words::export)]
    export: Option<String>,
    /// For `run`: join the tasks to this command by pipes, so that their output is not kept for `berth logs`
    #[arg(long, short_alias = 'i', alias = "stdin")]
    pipe: bool,
    /// For `run`: the same, and give the first task a terminal
    #[arg(long, conflicts_with_all = ["rank_lines", "output", "error"])]
    pty: bool,
    /// For `run`: the same, and put each line's rank before it
    #[arg(short = 'l', long)]
    rank_lines: bool,
    /// Give the tasks Slurm's variables too
    #[arg(long)]
    slurm: bool,
    /// Makes a retry safe: for a day, the same id gets the same job
    #[arg(long, value_name = "UUID")]
    request_id: Option<Uuid>,
    /// Only show where and when the job would start, and whom it would preempt
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// With --dry-run, print JSON
    #[arg(long, requires = "dry_run")]
    json: bool,
    /// The program and its arguments; with --jobspec, they replace its commands
    #[arg(trailing_var_arg = true, required_unless_present = "jobspec")]
    pub(crate) command: Vec<String>,
}

#[derive(Args)]
pub(crate) struct RequestOptions {
    #[command(flatten)]
    resources: ResourceOptions,
    /// Take the resources and tasks from a Flux jobspec, in YAML or JSON
    #[arg(long, value_name = "FILE", conflicts_with = "ResourceOptions")]
    jobspec: Option<PathBuf>,
    /// Take the resources from a Flux shape, such as `node=2/slot=4/core=8`; each slot runs one task
    #[arg(long, value_name = "SHAPE", conflicts_with_all = ["ResourceOptions", "jobspec"])]
    shape: Option<String>,
}

#[derive(Args)]
struct QueueOptions {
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
    #[arg(long, visible_alias = "begin-time", value_name = "TIME", value_parser = parse_time)]
    begin: Option<TimeSpec>,
    /// Run once for each index, as in 0-99, 1,5,7 or 0-99:2; %10 lets ten run at once
    #[arg(short, long, value_name = "INDICES", value_parser = |text: &str| text.parse::<Indices>().map(|_| text.to_owned()))]
    array: Option<String>,
    /// Run on the nodes of a reservation that names you, once it starts
    #[arg(long, value_name = "NAME")]
    reservation: Option<String>,
}

#[derive(Args)]
struct PlacementOptions {
    /// A name for other jobs' --near, --avoid and --spread to go by
    #[arg(long = "label", value_name = "LABEL", value_delimiter = ',', value_parser = parse_label)]
    labels: Vec<String>,
    /// Spread over racks, apart from the job's array and from jobs that share a label with it
    #[arg(long, conflicts_with = "same_rack")]
    spread: bool,
    /// Run only in a rack where a job with this label runs; node:LABEL for its node
    #[arg(long, value_name = "LABEL", value_delimiter = ',')]
    near: Vec<LabelTarget>,
    /// Share no node with a job that has this label; rack:LABEL for no rack
    #[arg(long, value_name = "LABEL", value_delimiter = ',')]
    avoid: Vec<LabelTarget>,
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
    /// GPUs per node
    #[arg(long, value_name = "GPUS", conflicts_with = "gpus")]
    gpus_per_node: Option<u32>,
    /// Memory per task
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "mem")]
    mem_per_task: Option<u64>,
    /// What Slurm's --mem-per-cpu becomes
    #[arg(long, hide = true, value_parser = parse_size, conflicts_with_all = ["mem", "mem_per_task"])]
    slurm_mem_per_cpu: Option<u64>,
    /// Memory per node, such as 512M or 10G [default: the node's memory per core, for each core]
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

impl RequestOptions {
    /// The resources, and all else that a jobspec may say.
    pub(crate) fn read(&self, command: &[String]) -> Result<(Resources, Jobspec)> {
        Ok(match (&self.jobspec, &self.shape) {
            (Some(path), _) => split_request(read_jobspec(path, command)?),
            (None, Some(shape)) => {
                split_request(Jobspec::from_shape(shape, command.to_vec()).context("--shape")?)
            }
            (None, None) => self.resources.jobspec(command.to_vec()),
        })
    }
}

impl ResourceOptions {
    fn jobspec(&self, command: Vec<String>) -> (Resources, Jobspec) {
        let cores = self.cores.unwrap_or(1);
        let memory_of_cores = self.slurm_mem_per_cpu.map(|bytes| bytes.saturating_mul(cores.into()));
        let flags = Flags {
            nodes: self.nodes,
            tasks: self.tasks,
            cores,
            gpus: self.gpus.unwrap_or(0),
            task_memory: self.mem_per_task.or(memory_of_cores).unwrap_or(0),
            node_gpus: self.gpus_per_node.unwrap_or(0),
            memory: self.mem.unwrap_or(0),
            ssd: self.ssd.unwrap_or(0),
            exclusive: self.exclusive,
            same_rack: self.same_rack,
            requires: self.requires.clone().unwrap_or_default(),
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

/// This process's environment, or what `--export` names of it, with a jobspec's changes.
pub(crate) fn environment(export: Option<&str>, changes: &BTreeMap<String, Option<String>>) -> Environment {
    let items = Vec::from_iter(export.unwrap_or("ALL").split(','));
    let mut environment = Environment::default();
    let is_kept = |name: &str| {
        items.iter().any(|item| item.eq_ignore_ascii_case("all") || *item == name)
            || ESSENTIAL.contains(&name)
    };
    let set = items.iter().filter_map(|item| item.split_once('=')).map(|(name, value)| (name, Some(value)));
    let set: BTreeMap<_, _> =
        changes.iter().map(|(name, value)| (&**name, value.as_deref())).chain(set).collect();
    for (name, value) in std::env::vars_os() {
        if is_kept(&name.to_string_lossy()) && !set.contains_key(&*name.to_string_lossy()) {
            environment.push(name.as_encoded_bytes(), value.as_encoded_bytes());
        }
    }
    for (name, value) in set.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        environment.push(name.as_bytes(), value.as_bytes());
    }
    // The only way to read it is to set it.
    let umask = rustix::process::umask(Mode::from_raw_mode(0o077));
    rustix::process::umask(umask);
    environment.umask = Some(umask.as_raw_mode());
    environment
}

impl JobOptions {
    pub(crate) fn into_call(self, kept: Output) -> Result<JobCall> {
        let (resources, mut jobspec) = self.request.read(&self.command)?;
        let cwd = self.directory(jobspec.cwd.as_deref())?;
        let pattern = |path: Option<String>| {
            path.map(|path| Output::path_from(&cwd, &path)).transpose().map_err(anyhow::Error::msg)
        };
        jobspec.environment.extend(self.slurm_variables());
        let output = pattern(self.output)?.map_or(kept, Output::File);
        let error = pattern(self.error)?;
        let QueueOptions { queue, urgency, hold, dependency, begin, array, reservation } = self.turn;
        let PlacementOptions { labels, spread, near, avoid } = self.placement_rules;
        let may_drop_comment = self.comment.is_none() && self.slurm_comment.is_some();
        let job = Submission {
            name: self.name.unwrap_or_else(|| jobspec.job_name()),
            resources,
            tasks: jobspec.tasks,
            limit: self.time.or(jobspec.limit).filter(|limit| !limit.is_zero()),
            warning: self.signal,
            requeue: self.requeue,
            cwd,
            output,
            error,
            append: self.append,
            speaks_slurm: self.slurm,
            queue: queue.or(jobspec.queue),
            urgency,
            placement_rules: PlacementRules { labels, spread, near, avoid },
            hold,
            dependencies: Dependencies(dependency.into_iter().flat_map(|given| given.0).collect()),
            begin,
            array,
            reservation,
            comment: self.comment.or(self.slurm_comment).filter(|comment| !comment.is_empty()),
            ..Submission::default()
        };
        let id = self.request_id.unwrap_or_else(Uuid::new_v4);
        let environment = environment(self.export.as_deref(), &jobspec.environment);
        Ok(JobCall {
            submit: Submit { id, user: user(), job, environment, inherited: own_inheritance() },
            may_drop_comment,
        })
    }

    pub(crate) fn dry_run_format(&self) -> Option<Format> {
        self.dry_run.then_some(Format { json: self.json })
    }

    pub(crate) async fn submit(self, client: &Client) -> Result<()> {
        let dry_run = self.dry_run_format();
        self.into_detached_call()?.queue_or_try(client, dry_run).await
    }

    pub(crate) fn into_detached_call(self) -> Result<JobCall> {
        ensure!(!self.is_piped(), "--pipe, --pty and --rank-lines are for `berth run`");
        self.into_call(Output::Merged)
    }

    /// Whether its tasks must be joined to this process by pipes, and not only leave their output on their nodes.
    pub(crate) fn is_piped(&self) -> bool {
        (self.pipe || self.pty || self.rank_lines) && !self.dry_run
    }

    /// Refuses what only a whole job can have.
    pub(crate) fn check_is_step(&self) -> Result<()> {
        let resources = &self.request.resources;
        let turn = &self.turn;
        let placement_rules = &self.placement_rules;
        let sizes = [resources.mem, resources.mem_per_task, resources.slurm_mem_per_cpu, resources.ssd];
        if self.slurm_comment.is_some() {
            say("--comment has no effect on a step");
        }
        let whole = [
            ("--jobspec or --shape", self.request.jobspec.is_some() || self.request.shape.is_some()),
            ("--time or --signal", self.time.is_some() || self.signal.is_some()),
            ("--mem or --ssd", sizes.iter().any(Option::is_some)),
            ("--exclusive or --same-rack", resources.exclusive || resources.same_rack),
            ("a choice of nodes", resources.requires.is_some() || turn.reservation.is_some()),
            ("--queue or --urgency", turn.queue.is_some() || turn.urgency.is_some()),
            (
                "--hold, --dependency or --begin",
                turn.hold || turn.begin.is_some() || !turn.dependency.is_empty(),
            ),
            ("--array", turn.array.is_some()),
            ("--comment", self.comment.is_some()),
            (
                "--spread, --near or --avoid",
                placement_rules.spread
                    || !placement_rules.near.is_empty()
                    || !placement_rules.avoid.is_empty(),
            ),
        ];
        match whole.into_iter().find(|(_, given)| *given) {
            Some((what, _)) => bail!(
                "inside a job this runs a step, which cannot have {what}; use `berth submit` for a new job"
            ),
            None => Ok(()),
        }
    }

    pub(crate) fn step(&self) -> Result<Step> {
        ensure!(!self.command.is_empty(), "name a command");
        let ResourceOptions { nodes, tasks, cores, gpus, gpus_per_node, .. } = &self.request.resources;
        let cwd = self.directory(None)?;
        // A step keeps what it does not set itself, and the directory that its job came from.
        let mut own = self.slurm_variables();
        own.retain(|name, value| {
            value.is_some() && (name != "SLURM_SUBMIT_DIR" || enclosing_job().is_none())
        });
        Ok(Step {
            command: self.command.clone(),
            environment: environment(self.export.as_deref(), &own),
            has_terminal: self.pty,
            nodes: *nodes,
            tasks: *tasks,
            cores: cores.unwrap_or(1),
            gpus: gpus.max(gpus_per_node).unwrap_or(0),
            sink: Sink {
                dir: cwd.clone().into(),
                output: self.output.clone(),
                error: self.error.clone(),
                append: self.append,
                labelled: self.rank_lines,
            },
            cwd,
        })
    }

    /// Those that only the submitter knows. One that is unset is not inherited from an outer job either.
    fn slurm_variables(&self) -> BTreeMap<String, Option<String>> {
        let here = std::env::current_dir().ok().map(|path| path.display().to_string());
        let own = [
            ("SUBMIT_DIR", here),
            ("CPUS_PER_TASK", self.request.resources.cores.map(|cores| cores.to_string())),
        ];
        own.into_iter().filter(|_| self.slurm).map(|(name, value)| (format!("SLURM_{name}"), value)).collect()
    }

    /// Where its tasks start.
    fn directory(&self, usual: Option<&str>) -> Result<String> {
        let mut path = std::env::current_dir().context("the current directory is gone")?;
        path.extend(self.chdir.as_deref().or(usual).filter(|path| !path.is_empty()));
        path.into_os_string()
            .into_string()
            .map_err(|path| anyhow!("{path:?} is not UTF-8; submit from another directory"))
    }
}
