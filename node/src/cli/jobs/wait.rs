//! `berth wait`, and the waiting for a job's end and exit status that other commands share.

use std::collections::VecDeque;
use std::process::ExitCode;

use anyhow::Result;
use berth_net::api::jobs::ShowJob;
use berth_net::api::view::Job;
use berth_net::{Client, RpcError};
use berth_sched::job::{JobRef, Outcome, State};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::control::Which;
use super::list::{active, list, whole};
use crate::cli::common::print::{or_blank, say};
use crate::cli::common::{exit_code, success_if};

/// How many jobs `berth wait` has calls open for at one time.
const MAX_WATCHED: usize = 32;

/// Waits for the jobs, and exits with the highest of their statuses. With `--all`, any failure gives 1.
pub(crate) async fn run(client: &Client, Which { mut ids, all }: Which) -> Result<ExitCode> {
    if all {
        let jobs = list(active(), async |page| client.call_without_timeout(page).await).await?;
        ids = jobs.iter().map(whole).collect();
    } else {
        // Every id is looked up first, so that a mistyped one is reported without waiting for the jobs before
        // it.
        for &id in ids.iter().skip(1) {
            client.call_without_timeout(&ShowJob { id, awaiting: None }).await?;
        }
    }
    let highest = highest_status(client, ids.into()).await?;
    Ok(if all { success_if(highest == 0) } else { exit_code(highest) })
}

/// Waits until all the jobs have finished, and returns the highest exit status. It watches several jobs at
/// once and rotates through the others, because the ledger may forget a job that ends early before the rest
/// end.
async fn highest_status(client: &Client, mut waiting: VecDeque<JobRef>) -> Result<i32> {
    let watch =
        async |id| (id, client.call_without_timeout(&ShowJob { id, awaiting: Some(State::Finished) }).await);
    let mut watched = FuturesUnordered::new();
    let mut highest = 0;
    loop {
        let room = waiting.len().min(MAX_WATCHED - watched.len());
        watched.extend(waiting.drain(..room).map(&watch));
        let Some((id, reply)) = watched.next().await else { return Ok(highest) };
        let job = reply?.job;
        if job.state == State::Finished {
            highest = highest.max(exit_status(&job));
        } else {
            waiting.push_back(id);
        }
    }
}

/// Waits until a job has finished, however long there is no leader, and returns it.
pub(crate) async fn finished(client: &Client, id: JobRef) -> Result<Job, RpcError> {
    loop {
        let job = client.call_without_timeout(&ShowJob { id, awaiting: Some(State::Finished) }).await?.job;
        if job.state == State::Finished {
            return Ok(job);
        }
    }
}

/// The exit status for a finished job: its own exit code, but never 0 unless it completed. If the job has a
/// reason for its end, this prints it.
pub(crate) fn exit_status(job: &Job) -> i32 {
    if let Some(reason) = &job.reason {
        say(format_args!("job {} {}: {reason}", job.name_in_commands(), or_blank(job.outcome)));
    }
    match job.exit_code {
        _ if job.outcome == Some(Outcome::Completed) => 0,
        None | Some(0) => 1,
        Some(code) => code,
    }
}
