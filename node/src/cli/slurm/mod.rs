//! Slurm's commands, as other names for this program. They make the same calls as berth's own.

mod cluster;
mod columns;
mod listing;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use berth_net::api::control::Action;
use berth_net::api::jobs::ShowJob;
use berth_net::{Client, RpcError};
use berth_sched::job::{JobRef, Output, Signal, SignalTarget, State, Uid};
use berth_sched::ledger::{JobAction, Listing, Selection};
use clap::{Args, CommandFactory, Parser, Subcommand};

use super::common::{exit_code, print, words};
use super::jobs::batch::{Script, complaint, parse_options};
use super::jobs::slurm_options::Options;
use super::jobs::{attached, list};
use crate::cli::common::client::control;

#[derive(Parser)]
#[command(multicall = true)]
pub(crate) enum Slurm {
    /// Queue a script
    Sbatch(Box<Sbatch>),
    /// Run tasks, in the enclosing job if there is one
    Srun(Box<Srun>),
    /// List active jobs
    Squeue(listing::Squeue),
    /// List jobs, finished ones too
    Sacct(listing::Sacct),
    /// Cancel or signal jobs
    Scancel(Scancel),
    /// List queues and nodes
    Sinfo(cluster::Sinfo),
    /// Show settings and jobs; hold, release and requeue
    Scontrol(cluster::Scontrol),
}

#[derive(Subcommand)]
pub(super) enum SlurmCommand {
    /// Put sbatch, srun, squeue, sacct, scancel, sinfo and scontrol in a directory, as links to this program
    Install { dir: PathBuf },
}

#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true)]
pub(crate) struct Sbatch {
    #[command(flatten)]
    options: Options,
    /// Print only the job's id
    #[arg(long)]
    parsable: bool,
    /// Run this shell command in place of a script
    #[arg(long, value_name = "COMMAND", conflicts_with = "script")]
    wrap: Option<String>,
    /// Exit with the job's status, once it has finished
    #[arg(short = 'W', long)]
    wait: bool,
    /// The script and its arguments [default: standard input]
    #[arg(trailing_var_arg = true)]
    script: Vec<String>,
}

#[derive(Args)]
#[command(args_override_self = true)]
pub(crate) struct Srun {
    #[command(flatten)]
    options: Options,
    /// Put each line's rank before it
    #[arg(short, long)]
    label: bool,
    /// Give the first task a terminal
    #[arg(long)]
    pty: bool,
    /// Output is never held back
    #[arg(short, long)]
    unbuffered: bool,
    /// Steps always share all that their job holds
    #[arg(long)]
    overlap: bool,
    /// Tasks may use all of their job's cores
    #[arg(long, alias = "cpu_bind", value_parser = ["q", "quiet", "none", "no"])]
    cpu_bind: Option<String>,
    #[arg(trailing_var_arg = true, required = true)]
    command: Vec<String>,
}

#[derive(Args)]
pub(crate) struct Scancel {
    #[arg(value_name = "ID", value_delimiter = ',', required_unless_present_any = ["user", "me", "name"])]
    ids: Vec<JobRef>,
    /// Send this to the job's steps instead
    #[arg(short, long)]
    signal: Option<Signal>,
    /// Signal only the batch script
    #[arg(short, long)]
    batch: bool,
    /// Signal the batch script too
    #[arg(short, long)]
    full: bool,
    /// Say nothing of jobs that are unknown or have ended
    #[arg(short = 'Q', long)]
    quiet: bool,
    #[arg(short, long, value_parser = words::user)]
    user: Option<Uid>,
    #[arg(long)]
    me: bool,
    #[arg(short, long, alias = "jobname")]
    name: Option<String>,
    #[arg(short = 'M', long, value_parser = ["all"])]
    clusters: Option<String>,
}

pub(super) fn check_directive(words: &[String]) -> Result<()> {
    match Sbatch::try_parse_from(words).map_err(complaint)?.script.first() {
        Some(word) => bail!("`{word}` is not an option"),
        None => Ok(()),
    }
}

/// berth's options for those of some `#SBATCH` lines.
pub(super) fn translate(words: &[String]) -> Result<Vec<String>> {
    let translated = || Sbatch::try_parse_from(words).map_err(complaint)?.options.translate("batch");
    Ok(if words.is_empty() {
        Vec::new()
    } else {
        translated()?.iter().map(|word| without_rank(word)).collect()
    })
}

/// A script is one task, so `%t` in its paths is zero.
fn without_rank(word: &str) -> String {
    let is_path = word.starts_with("--output=") || word.starts_with("--error=");
    if is_path { word.replace("%t", "0") } else { word.to_owned() }
}

impl SlurmCommand {
    pub(super) fn run(self) -> Result<()> {
        let Self::Install { dir } = self;
        let program = std::env::current_exe()?;
        let links: Vec<_> =
            Slurm::command().get_subcommands().map(|command| dir.join(command.get_name())).collect();
        let is_ours =
            |link: &Path| link.read_link().is_ok_and(|target| target.file_name() == program.file_name());
        for link in &links {
            ensure!(
                link.symlink_metadata().is_err() || is_ours(link),
                "{} is in the way; choose another directory",
                link.display()
            );
        }
        std::fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        links.iter().try_for_each(|link| {
            let _ = std::fs::remove_file(link);
            std::os::unix::fs::symlink(&program, link)
                .with_context(|| format!("cannot create {}", link.display()))
        })
    }
}

impl Slurm {
    /// Whether this program was started under one of their names.
    pub(super) fn is_called() -> bool {
        let name = std::env::args_os().next().map(PathBuf::from).unwrap_or_default();
        name.file_name().is_some_and(|name| Self::command().find_subcommand(name).is_some())
    }

    pub(super) async fn run(self, client: &Client) -> Result<ExitCode> {
        match self {
            Self::Sbatch(sbatch) => return sbatch.run(client).await,
            Self::Srun(srun) => {
                let Srun { options, label, pty, command, .. } = *srun;
                let mut words = options.translate(command[0].rsplit('/').next().unwrap_or_default())?;
                words.extend(
                    label
                        .then(|| "--rank-lines".into())
                        .into_iter()
                        .chain([if pty { "--pty" } else { "--pipe" }.into(), "--".into()]),
                );
                return attached::run(client, parse_options(words.into_iter().chain(command))?).await;
            }
            Self::Squeue(squeue) => squeue.run(client).await?,
            Self::Sacct(sacct) => sacct.run(client).await?,
            Self::Scancel(scancel) => scancel.run(client).await?,
            Self::Sinfo(sinfo) => sinfo.run(client).await?,
            Self::Scontrol(scontrol) => scontrol.run(client).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Sbatch {
    async fn run(self, client: &Client) -> Result<ExitCode> {
        let (name, script) = match (self.wrap, self.script.first()) {
            (Some(command), _) => ("wrap", Script::new("--wrap", format!("#!/bin/sh\n{command}\n").into())?),
            (None, Some(path)) => (path.rsplit('/').next().unwrap_or_default(), Script::read(path)?),
            (None, None) => ("sbatch", Script::read("/dev/stdin")?),
        };
        let directives = script.directives("#SBATCH", check_directive)?.into_iter().map(Into::into);
        let Self { options, parsable, wait, .. } =
            Self::try_parse_from(directives.chain(std::env::args_os().skip(1))).map_err(complaint)?;

        let usual_output = if options.array.is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" };
        let mut words = vec![format!("--name={name}"), format!("--output={usual_output}")];
        words.extend((!options.no_requeue).then(|| "--requeue".into()));
        words.extend(options.translate(name)?.iter().map(|word| without_rank(word)));
        let command = ["--", name].map(str::to_owned).into_iter().chain(self.script.iter().skip(1).cloned());
        let mut call = parse_options(words.into_iter().chain(command))?.into_call(Output::Merged)?;
        script.lead(&mut call.submit);

        let id = call.queue(client).await?;
        print::line(if parsable { id.to_string() } else { format!("Submitted batch job {id}") })?;
        Ok(if wait {
            exit_code(list::status(&list::finished(client, id.into()).await?))
        } else {
            ExitCode::SUCCESS
        })
    }
}

impl Scancel {
    async fn run(mut self, client: &Client) -> Result<()> {
        // As in Slurm, a name alone means the caller's own jobs, unless that is root.
        let is_by_name =
            self.name.is_some() && self.ids.is_empty() && super::common::client::user() != Uid(0);
        let user = self.user.or((self.me || is_by_name).then(super::common::client::user));
        if user.is_some() || self.name.is_some() {
            let users = user.into_iter().collect();
            let names = self.name.take().into_iter().collect();
            let meant = Listing { users, names, ..list::active() };
            let meant = list::list(meant, async |page| client.call(page).await).await?;
            // A row may stand for many elements, which share their array's user and name.
            if self.ids.is_empty() {
                self.ids = meant.iter().map(list::whole).collect()
            } else {
                self.ids.retain(|name| meant.iter().any(|job| listing::is_named(job, &name.id.into())))
            }
        }
        let audience = if self.full {
            SignalTarget::Both
        } else if self.batch {
            SignalTarget::Script
        } else {
            SignalTarget::Steps
        };
        let signal = self.signal.filter(|&signal| signal != Signal::Kill);
        let action = signal.map_or(JobAction::Cancel, |signal| JobAction::Signal(signal, audience));
        let mut failure = Ok(());
        // As in Slurm, one bad id does not spare the other jobs.
        for id in self.ids {
            let result = control(client, Action::Jobs(Selection::These(vec![id]), action.clone())).await;
            if self.quiet && result.is_err() && is_unknown_or_over(client, id).await {
                continue;
            }
            failure = failure.and(result);
        }
        failure
    }
}

async fn is_unknown_or_over(client: &Client, id: JobRef) -> bool {
    match client.call(&ShowJob { id, awaiting: None }).await {
        Ok(detail) => detail.job.state >= State::Completing,
        Err(error) => matches!(error, RpcError::Refused(_)),
    }
}
