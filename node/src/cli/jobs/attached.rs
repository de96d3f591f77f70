//! Jobs that a command stays with: `berth run` and `berth alloc`.

use std::convert::Infallible;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use berth_agent::supervisor::shell_code;
use berth_net::Client;
use berth_net::api::control::{Action, Control};
use berth_net::api::jobs::{KeepAlive, ShowJob};
use berth_net::api::view::Job;
use berth_sched::job::{JobId, JobKind, Output, State};
use berth_sched::ledger::{JobAction, Selection};
use berth_sched::text::hostlist;
use uuid::Uuid;

use super::step::{Step, enclosing_job, feed};
use super::submit::{self, JobCall, pipe_option};
use super::{list, logs};
use crate::cli::common::client::user;
use crate::cli::common::{exit_code, input};
use crate::cli::say;
use crate::daemon::StopSignals;
use berth_net::api::job_options::JobOptions;

const LAST_CHANCE: Duration = Duration::from_secs(1);

/// Between calls to a cluster that refuses `KeepAlive`, as it does until it is upgraded.
const KEEP_ALIVE_RETRY: Duration = Duration::from_secs(5);

/// Tells the leader that this client is still there, for ever. Without that, it ends the job after the grace.
async fn keep_alive(client: Client, job: JobId) -> Infallible {
    loop {
        let pause = client.call_patiently(&KeepAlive(job)).await.unwrap_or(KEEP_ALIVE_RETRY);
        tokio::time::sleep(pause).await;
    }
}

/// It keeps trying, or the job would be left running.
async fn tell(client: &Client, job: JobId, verb: JobAction) -> Result<()> {
    let action = Action::Jobs(Selection::These(vec![job.into()]), verb);
    Ok(client.call_patiently(&Control { id: Uuid::new_v4(), user: user(), action }).await?)
}

/// Also tells whether a signal came meanwhile.
async fn submit(client: &Client, call: &JobCall, signals: &mut StopSignals) -> Result<(JobId, bool)> {
    ensure!(
        call.submit.job.array.is_none(),
        "an array cannot run attached; submit it, then use `berth logs -f`"
    );
    let mut interrupted = false;
    // After a signal the id is still worth a short wait, so that the job does not run unseen.
    let given_up = async {
        signals.next().await;
        interrupted = true;
        tokio::time::sleep(LAST_CHANCE).await;
    };
    let id = tokio::select! {
        id = call.send(async |submit| client.call_patiently(submit).await) => id?,
        () = given_up => return Err(anyhow!("interrupted with no leader. {}", call.retry_advice())),
    };
    if call.submit.job.needs_client {
        tokio::spawn(keep_alive(client.clone(), id));
    }
    Ok((id, interrupted))
}

pub(crate) async fn run(client: &Client, options: JobOptions) -> Result<ExitCode> {
    if options.client.dry_run {
        return submit::run(client, options).await.map(|()| ExitCode::SUCCESS);
    }
    let mut signals = StopSignals::listen()?;
    if let Some(job) = enclosing_job() {
        Step::check_options(&options)?;
        return Step::from_options(&options)?.run(client, job, &mut signals).await.map(exit_code);
    }
    if pipe_option(&options).is_none() {
        return follow(client, JobCall::new(options)?, signals).await;
    }
    let step = Step::from_options(&options)?;
    hold(client, options, &mut signals, async |job, signals| step.run(client, job.id, signals).await).await
}

/// Runs a job whose nodes keep its output.
async fn follow(client: &Client, mut call: JobCall, mut signals: StopSignals) -> Result<ExitCode> {
    if call.submit.job.output == Output::Merged {
        call.submit.job.output = Output::Split;
    }
    call.submit.job.has_input = input::is_open();
    // Its first task could otherwise wait for input for ever.
    call.submit.job.needs_client = call.submit.job.has_input;
    let (id, early) = submit(client, &call, &mut signals).await?;
    let attached = async {
        let job = match call.submit.job.output {
            Output::File(_) => list::finished(client, id.into()).await?,
            _ => logs::follow(client, id.into()).await?,
        };
        anyhow::Ok(exit_code(list::status(&job)))
    };
    let attached = async {
        tokio::select! {
            result = attached => result,
            Err(error) = feed(client, id), if call.submit.job.has_input => Err(error),
        }
    };
    let interrupted = async {
        if !early {
            signals.next().await;
        }
        say(format_args!("canceling job {id}; signal again to leave without waiting"));
        let canceled = async { tell(client, id, JobAction::Cancel).await.map_err(say) };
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
                let _ = tokio::time::timeout(10 * LAST_CHANCE, tell(client, id, JobAction::Cancel)).await;
            }
            result
        }
    }
}

pub(crate) async fn alloc(client: &Client, mut options: JobOptions) -> Result<ExitCode> {
    if options.command.is_empty() {
        options.command.push(std::env::var("SHELL").unwrap_or_else(|_| "/bin/sh".into()));
    }
    if options.client.dry_run {
        return submit::run(client, options).await.map(|()| ExitCode::SUCCESS);
    }
    let command = options.command.clone();
    let shell = async |job: &Job, signals: &mut StopSignals| {
        let nodes = hostlist::compress(&job.nodes);
        say(format_args!("job {} has {nodes} until this ends; `berth run` runs there", job.id));
        let mut child = tokio::process::Command::new(&command[0]);
        let child = child
            .args(&command[1..])
            .env("BERTH_JOB_ID", job.id.to_string())
            .env("BERTH_ATTEMPT", job.attempt.to_string())
            .env("BERTH_NODELIST", nodes);
        let mut child =
            child.kill_on_drop(true).spawn().with_context(|| format!("cannot run {}", command[0]))?;
        loop {
            tokio::select! {
                status = child.wait() => return Ok(shell_code(status?)),
                // Ctrl-C is for the shell.
                signal = signals.next() => if signal != rustix::process::Signal::INT { return Ok(128 + signal.as_raw()) },
            }
        }
    };
    hold(client, options, &mut StopSignals::listen()?, shell).await
}

/// Holds resources for as long as some work takes, and ends the job with its exit code.
async fn hold(
    client: &Client,
    options: JobOptions,
    signals: &mut StopSignals,
    work: impl AsyncFnOnce(&Job, &mut StopSignals) -> Result<i32>,
) -> Result<ExitCode> {
    let mut call = JobCall::new(options)?;
    let job = &mut call.submit.job;
    (job.kind, job.output, job.error, job.requeue) = (JobKind::Client, Output::Merged, None, false);
    job.needs_client = true;
    let (id, early) = submit(client, &call, signals).await?;
    let started = async {
        loop {
            let job =
                client.call_patiently(&ShowJob { id: id.into(), awaiting: Some(State::Running) }).await?.job;
            if job.state >= State::Running {
                return anyhow::Ok(job);
            }
        }
    };
    let job = tokio::select! {
        job = started, if !early => Some(job?),
        _ = signals.next(), if !early => None,
        else => None,
    };
    let result = match job.filter(|job| job.state == State::Running) {
        Some(job) => Some(work(&job, signals).await),
        None => None,
    };
    let action = if let Some(Ok(code)) = result { JobAction::End(code) } else { JobAction::Cancel };
    let ended = async {
        tell(client, id, action).await?;
        anyhow::Ok(list::finished(client, id.into()).await?)
    };
    let left = || format!("job {id} may still hold its resources; see `berth jobs`");
    let status = list::status(&signals.unless_stopped(ended).await.with_context(left)??);
    result.transpose().map(|code| exit_code(code.filter(|&code| code != 0).unwrap_or(status)))
}
