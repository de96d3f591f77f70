//! `berth submit`, and the making and sending of the `Submit` call for every command that queues a job.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use berth_agent::supervisor::inherited_from_this_process;
use berth_net::api::job_options::{JobOptions, ParsedJob};
use berth_net::api::jobs::{DryRun, Submit};
use berth_net::{Client, RpcError};
use berth_sched::job::JobId;
use uuid::Uuid;

use super::environment::{environment, slurm_variables};
use super::why;
use crate::cli::common::client::user;
use crate::cli::common::files::{MAX_JOBSPEC_MIB, read_file};
use crate::cli::common::print::say;
use crate::cli::common::{Format, print};

/// Queues a job and prints its id.
pub(crate) async fn run(client: &Client, options: JobOptions) -> Result<()> {
    JobCall::detached(options)?.queue_or_dry_run(client).await
}

pub(super) fn current_dir() -> Result<PathBuf> {
    std::env::current_dir().context("the current directory is gone")
}

/// Parses a job's options after reading the jobspec file that they name, and prints the jobspec's warnings.
pub(super) fn parse_job(mut options: JobOptions, current_dir: &Path) -> Result<ParsedJob> {
    if let Some(jobspec) = &mut options.jobspec
        && let Some(path) = &jobspec.path
    {
        let bytes = read_file(path, MAX_JOBSPEC_MIB);
        jobspec.bytes = bytes.map_err(|why| options.names.error_at("jobspec", format_args!("{why:#}")))?;
    }
    let parsed = options.into_submission(Some(current_dir))?;
    for warning in &parsed.warnings {
        say(warning);
    }
    Ok(parsed)
}

/// The key of an option that joins the tasks to this process by pipes, if one was given. Without such an
/// option, the tasks leave their output on their nodes. A dry run has no tasks, and so no pipes.
pub(super) fn pipe_option(options: &JobOptions) -> Option<&'static str> {
    let client = &options.client;
    if client.dry_run {
        return None;
    }
    let switches = [("pipe", client.pipe), ("pty", client.pty), ("rank_lines", client.rank_lines)];
    switches.into_iter().find(|(_, is_on)| *is_on).map(|(key, _)| key)
}

/// A job that is ready to be sent to the leader.
pub(crate) struct JobCall {
    pub(crate) submit: Submit,
    /// Whether the comment came from Slurm's `--comment`. A cluster at format version 1 cannot store
    /// comments, and such a job is then submitted without its comment instead of being refused.
    may_drop_comment: bool,
    /// How to print the forecast, if this is a dry run.
    dry_run: Option<Format>,
}

impl JobCall {
    /// Makes the call for a job that runs as this process's user, with its environment and directory.
    pub(crate) fn new(options: JobOptions) -> Result<Self> {
        let client = options.client.clone();
        let may_drop_comment = options.comment.is_none() && client.slurm_comment.is_some();
        let slurm_variables = slurm_variables(&options);
        let ParsedJob { job, mut variables, .. } = parse_job(options, &current_dir()?)?;
        variables.extend(slurm_variables);
        let submit = Submit {
            id: client.request_id.unwrap_or_else(Uuid::new_v4),
            user: user(),
            job,
            environment: environment(client.export.as_deref(), &variables),
            inherited: inherited_from_this_process(),
        };
        let dry_run = if client.dry_run { Some(Format { json: client.json }) } else { None };
        Ok(Self { submit, may_drop_comment, dry_run })
    }

    /// Makes the call for a job that this process will not stay attached to. It refuses `--pipe`, `--pty` and
    /// `--rank-lines`, except in a dry run.
    pub(super) fn detached(options: JobOptions) -> Result<Self> {
        if let Some(key) = pipe_option(&options) {
            let why = "--pipe, --pty and --rank-lines are for `berth run`";
            return Err(options.names.error_at(key, why).into());
        }
        Self::new(options)
    }

    /// Sends the job with `call`. If the cluster needs an upgrade and the comment may be dropped, this warns
    /// and sends the job again without the comment.
    pub(super) async fn send<T>(
        &self,
        call: impl AsyncFn(&Submit) -> Result<T, RpcError>,
    ) -> Result<T, RpcError> {
        match call(&self.submit).await {
            Err(RpcError::NeedsUpgrade(_)) if self.may_drop_comment => {
                say("--comment is not kept until an admin has run `berth cluster upgrade`");
                let mut without_comment = self.submit.clone();
                without_comment.job.comment = None;
                call(&without_comment).await
            }
            Err(error @ RpcError::NeedsUpgrade(_)) if self.submit.job.comment.is_some() => {
                Err(RpcError::Refused(format!("--comment: {error}")))
            }
            reply => reply,
        }
    }

    /// What to tell a user who cannot know whether the job was queued.
    pub(super) fn retry_advice(&self) -> String {
        format!("To try again without risking a second job, add --request-id {}", self.submit.id)
    }

    pub(crate) async fn queue(&self, client: &Client) -> Result<JobId> {
        match self.send(async |submit| client.call(submit).await).await {
            Err(why) if !why.is_final() => Err(anyhow!("{why}. {}", self.retry_advice())),
            reply => Ok(reply?),
        }
    }

    /// Queues the job and prints its id. A dry run instead prints where and when the job would start.
    pub(super) async fn queue_or_dry_run(&self, client: &Client) -> Result<()> {
        let Some(format) = self.dry_run else { return Ok(print::line(self.queue(client).await?)?) };
        let dry_run =
            async |submit: &Submit| client.call(&DryRun { user: submit.user, job: submit.job.clone() }).await;
        Ok(why::show("", self.send(dry_run).await?, format)?)
    }
}
