//! `berth jobs`, `show` and `wait`.

use std::collections::VecDeque;
use std::process::ExitCode;

use anyhow::Result;
use berth_net::api::jobs::{JobPage, ListJobs, ShowGrant, ShowJob};
use berth_net::api::view::{Job, JobDetail, JobWithEvents, Number};
use berth_net::{Client, RpcError};
use berth_sched::formats::write;
use berth_sched::job::{JobRef, Outcome, State, Uid};
use berth_sched::ledger::Listing;
use berth_sched::text::hostlist::compress;
use berth_sched::text::units::{GIB, format_size};
use clap::Args;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::control::Which;
use crate::cli::common::print::{PagedJson, PagedTable, amounts, duration, local_second, or_blank};
use crate::cli::common::words::named;
use crate::cli::common::{Format, exit_code, print, success_if, words};
use crate::cli::say;

const WATCHED_AT_ONCE: usize = 32;

const STATES: [(&str, State); 6] = [
    ("held", State::Held),
    ("waiting", State::Waiting),
    ("pending", State::Pending),
    ("running", State::Running),
    ("completing", State::Completing),
    ("finished", State::Finished),
];

pub(crate) fn active() -> Listing {
    Listing { folded: true, ..Listing::default() }
}

#[derive(Args)]
pub(crate) struct List {
    /// Finished jobs too
    #[arg(short, long)]
    all: bool,
    /// Only these users' jobs, by name or uid
    #[arg(short, long, value_delimiter = ',', value_parser = words::user)]
    user: Vec<Uid>,
    /// Only jobs in these states: held, waiting, pending, running, completing, finished
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = named(&STATES), hide_possible_values = true)]
    state: Vec<State>,
    /// Only jobs in these queues
    #[arg(long, value_delimiter = ',')]
    queue: Vec<String>,
    /// Only jobs with this name; it may be given again
    #[arg(long)]
    name: Vec<String>,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
pub(crate) struct Show {
    id: JobRef,
    /// Print only the resources that it was granted, in one of Fluxion's formats
    #[arg(long = "format", value_name = "FORMAT", conflicts_with = "json", value_parser = named(&write::Format::NAMES))]
    grant: Option<write::Format>,
    #[command(flatten)]
    format: Format,
}

/// Hands each page of a listing to `take`.
pub(crate) async fn each_page(
    listing: Listing,
    fetch: impl AsyncFn(&ListJobs) -> Result<JobPage, RpcError>,
    mut take: impl FnMut(Vec<Job>) -> std::io::Result<()>,
) -> Result<()> {
    let mut call = ListJobs(listing);
    loop {
        let JobPage { jobs, next } = fetch(&call).await?;
        take(jobs)?;
        let Some(next) = next else { return Ok(()) };
        call.0.after = Some(next);
    }
}

/// Gathers every page.
pub(crate) async fn list(
    listing: Listing,
    fetch: impl AsyncFn(&ListJobs) -> Result<JobPage, RpcError>,
) -> Result<Vec<Job>> {
    let mut all = Vec::new();
    let gather = |jobs| {
        all.extend(jobs);
        Ok(())
    };
    each_page(listing, fetch, gather).await?;
    Ok(all)
}

fn row(job: &Job) -> [String; 9] {
    [
        row_name(job),
        job.name.clone(),
        job.queue.clone(),
        job.state.to_string(),
        or_blank(job.outcome),
        or_blank(job.exit_code),
        or_blank(run_time(job).map(duration)),
        compress(&job.nodes),
        or_blank(job.reason.as_ref()),
    ]
}

fn row_name(job: &Job) -> String {
    match job.array.as_ref().map_or(0, |array| array.unstarted.saturating_sub(1)) {
        0 => job.name_in_commands().to_string(),
        more => format!("{} +{more}", job.name_in_commands()),
    }
}

pub(crate) fn run_time(job: &Job) -> Option<Number> {
    let Number(end) = job.ended.unwrap_or(Number(berth_net::now().0 as f64 / 1000.0));
    Some(Number(end - job.started?.0))
}

impl List {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let listing = Listing {
            finished_too: self.all || self.state.contains(&State::Finished),
            folded: !self.format.json,
            users: self.user,
            names: self.name,
            queues: self.queue,
            states: self.state,
            ..Listing::default()
        };
        let fetch = async |page: &ListJobs| client.call(page).await;
        if self.format.json {
            let mut json = PagedJson::default();
            each_page(listing, fetch, |jobs| json.print(&jobs)).await?;
            return Ok(json.finish()?);
        }
        let mut table =
            PagedTable::new(["ID", "NAME", "QUEUE", "STATE", "OUTCOME", "EXIT", "TIME", "NODES", "REASON"]);
        each_page(listing, fetch, |jobs| table.print(jobs.iter().map(row).collect())).await?;
        Ok(table.finish()?)
    }
}

impl Show {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        if let Some(format) = self.grant {
            return Ok(print::line(client.call(&ShowGrant(self.id, format)).await?.trim_end())?);
        }
        let JobDetail { job, events, .. } = client.call(&ShowJob { id: self.id, awaiting: None }).await?;
        if self.format.json {
            return Ok(print::json(&JobWithEvents { job, events })?);
        }
        let holding = if job.state == State::Completing { compress(&job.held_nodes) } else { String::new() };
        let elements = job.array.as_ref().map(|array| {
            let throttle = or_blank(array.throttle.map(|most| format!(", {most} at a time")));
            format!("{}{throttle}; {} running, {} finished", array.size, array.running, array.finished)
        });
        print::facts([
            ("job", job.id.to_string()),
            ("element", or_blank(job.array_id.map(|_| job.name_in_commands()))),
            ("elements", or_blank(elements)),
            ("name", job.name.clone()),
            ("comment", or_blank(job.comment.as_ref())),
            ("queue", job.queue.clone()),
            ("urgency", job.urgency.to_string()),
            ("labels", job.labels.join(", ")),
            ("state", job.state.to_string()),
            ("outcome", or_blank(job.outcome)),
            ("exit code", or_blank(job.exit_code)),
            ("reason", or_blank(job.reason.as_ref())),
            ("begin time", or_blank(job.begin.map(local_second))),
            ("promised start", or_blank(job.promised_start.map(local_second))),
            ("attempt", job.attempt.to_string()),
            ("nodes", compress(&job.nodes)),
            ("not released", holding),
            ("holds", amounts(&job.resources)),
            ("time", or_blank(run_time(&job).map(duration))),
            ("time limit", or_blank(job.time_limit.map(duration))),
            ("CPU time", or_blank(job.cpu_time.map(duration))),
            (
                "peak memory",
                or_blank(job.peak_memory.map(|Number(gib)| format_size((gib * GIB as f64) as u64))),
            ),
            ("command", job.command.join(" ")),
            ("directory", job.cwd),
            ("output", or_blank(job.output)),
        ])?;
        print::line("")?;
        Ok(print::table(
            ["TIME", "EVENT"],
            events.into_iter().map(|event| [print::local_time(event.time), event.event]),
        )?)
    }
}

pub(crate) async fn wait(client: &Client, Which { mut ids, all }: Which) -> Result<ExitCode> {
    if all {
        ids =
            list(active(), async |page| client.call_patiently(page).await).await?.iter().map(whole).collect();
    } else {
        // A mistyped id is reported now, not after the jobs before it.
        for &id in ids.iter().skip(1) {
            client.call_patiently(&ShowJob { id, awaiting: None }).await?;
        }
    }
    let highest = highest_status(client, ids.into()).await?;
    Ok(if all { success_if(highest == 0) } else { exit_code(highest) })
}

/// Watches jobs side by side and in turn, since one that ends early may be forgotten before the others end.
async fn highest_status(client: &Client, mut waiting: VecDeque<JobRef>) -> Result<i32> {
    let watch =
        async |id| (id, client.call_patiently(&ShowJob { id, awaiting: Some(State::Finished) }).await);
    let mut watched = FuturesUnordered::new();
    let mut highest = 0;
    loop {
        let room = waiting.len().min(WATCHED_AT_ONCE - watched.len());
        watched.extend(waiting.drain(..room).map(&watch));
        let Some((id, reply)) = watched.next().await else { return Ok(highest) };
        let job = reply?.job;
        if job.state == State::Finished {
            highest = highest.max(status(&job));
        } else {
            waiting.push_back(id);
        }
    }
}

/// What a row of a folded listing stands for.
pub(crate) fn whole(job: &Job) -> JobRef {
    job.array_id.filter(|_| job.array.is_some()).unwrap_or(job.id).into()
}

pub(crate) async fn finished(client: &Client, id: JobRef) -> Result<Job, RpcError> {
    loop {
        let job = client.call_patiently(&ShowJob { id, awaiting: Some(State::Finished) }).await?.job;
        if job.state == State::Finished {
            return Ok(job);
        }
    }
}

/// The job's own exit code, but never 0 unless it completed. Says why, if the code does not.
pub(crate) fn status(job: &Job) -> i32 {
    if let Some(reason) = &job.reason {
        say(format_args!("job {} {}: {reason}", job.name_in_commands(), or_blank(job.outcome)));
    }
    match job.exit_code {
        _ if job.outcome == Some(Outcome::Completed) => 0,
        None | Some(0) => 1,
        Some(code) => code,
    }
}
