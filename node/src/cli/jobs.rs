//! `berth jobs`, `show`, `wait` and `cancel`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use berth_net::api::{Action, ListJobs, ShowGrant, ShowJob};
use berth_net::view::{Job, JobDetail, JobEvent, Number};
use berth_net::{Client, Fault};
use berth_sched::job::{JobId, Outcome, State};
use berth_sched::ledger::Selection;
use berth_sched::text::hostlist::compress;
use berth_sched::text::units::format_duration;
use berth_sched::write;
use clap::Args;
use serde::Serialize;

use super::print::{self, or_blank};
use super::query::named;
use super::{Format, control, exit_code, say, success_if};

#[derive(Args)]
pub(super) struct List {
    /// Finished jobs too
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
pub(super) struct Show {
    id: JobId,
    /// Print only the resources that it was granted, in one of Fluxion's formats
    #[arg(long = "format", value_name = "FORMAT", conflicts_with = "json", value_parser = named(&write::Format::NAMES))]
    grant: Option<write::Format>,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub(super) struct Which {
    #[arg(value_name = "ID")]
    ids: Vec<JobId>,
    /// Every job that is active now
    #[arg(long)]
    all: bool,
}

/// Gathers every page.
pub(super) async fn list(
    finished_too: bool,
    page: impl AsyncFn(&ListJobs) -> Result<Vec<Job>, Fault>,
) -> Result<Vec<Job>, Fault> {
    let mut jobs: Vec<Job> = Vec::new();
    loop {
        match page(&ListJobs { finished_too, after: jobs.last().map(|job| job.id) }).await? {
            page if page.is_empty() => return Ok(jobs),
            page => jobs.extend(page),
        }
    }
}

pub(super) fn print_table(jobs: &[Job]) -> std::io::Result<()> {
    let row = |job: &Job| {
        let (id, state, nodes) = (job.id.to_string(), job.state.to_string(), compress(&job.nodes));
        let (outcome, code) = (or_blank(job.outcome), or_blank(job.exit_code));
        [
            id,
            job.name.clone(),
            state,
            outcome,
            code,
            or_blank(run_time(job)),
            nodes,
            or_blank(job.reason.as_ref()),
        ]
    };
    print::table(["ID", "NAME", "STATE", "OUTCOME", "EXIT", "TIME", "NODES", "REASON"], jobs.iter().map(row))
}

fn duration(seconds: f64) -> String {
    format_duration(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

fn run_time(job: &Job) -> Option<String> {
    let Number(end) = job.ended.unwrap_or(Number(berth_net::now().0 as f64 / 1000.0));
    Some(duration(end - job.started?.0))
}

impl List {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let jobs = list(self.all, async |page| client.call(page).await).await?;
        Ok(if self.format.json { print::json(&jobs) } else { print_table(&jobs) }?)
    }
}

impl Show {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        #[derive(Serialize)]
        struct Shown {
            #[serde(flatten)]
            job: Job,
            events: Vec<JobEvent>,
        }
        if let Some(format) = self.grant {
            return Ok(print::line(client.call(&ShowGrant(self.id, format)).await?.trim_end())?);
        }
        let JobDetail { job, events, .. } = client.call(&ShowJob { id: self.id, awaiting: None }).await?;
        if self.format.json {
            return Ok(print::json(&Shown { job, events })?);
        }
        let amount = |(kind, amount): (&String, &Number)| {
            format!(
                "{kind} {}{}",
                print::number(*amount),
                if ["memory", "ssd"].contains(&&**kind) { " GiB" } else { "" }
            )
        };
        let holding = if job.state == State::Completing { compress(&job.held_nodes) } else { String::new() };
        let facts = [
            ("job", job.id.to_string()),
            ("name", job.name.clone()),
            ("state", job.state.to_string()),
            ("outcome", or_blank(job.outcome)),
            ("exit code", or_blank(job.exit_code)),
            ("reason", or_blank(job.reason.as_ref())),
            ("attempt", job.attempt.to_string()),
            ("nodes", compress(&job.nodes)),
            ("not released", holding),
            ("holds", job.resources.iter().map(amount).collect::<Vec<_>>().join(", ")),
            ("time", or_blank(run_time(&job))),
            ("time limit", or_blank(job.time_limit.map(|limit| duration(limit.0)))),
            ("command", job.command.join(" ")),
            ("directory", job.cwd),
            ("output", or_blank(job.output)),
        ];
        let known = facts.into_iter().filter(|(_, value)| !value.is_empty());
        print::table(["", ""], known.map(|(name, value)| [name.to_owned(), value]))?;
        print::line("")?;
        Ok(print::table(
            ["TIME", "EVENT"],
            events.into_iter().map(|event| [print::local_time(event.time), event.event]),
        )?)
    }
}

impl Which {
    pub(super) async fn cancel(self, client: &Client) -> Result<()> {
        control(client, Action::Cancel(if self.all { Selection::All } else { Selection::These(self.ids) }))
            .await
    }

    pub(super) async fn wait(mut self, client: &Client) -> Result<ExitCode> {
        if self.all {
            self.ids = list(false, async |page| client.call_patiently(page).await)
                .await?
                .iter()
                .map(|job| job.id)
                .collect();
        } else {
            // A mistyped id is reported now, not after the jobs before it.
            for &id in self.ids.iter().skip(1) {
                client.call_patiently(&ShowJob { id, awaiting: None }).await?;
            }
        }
        let mut highest = 0;
        for id in self.ids {
            highest = highest.max(status(&finished(client, id).await?));
        }
        Ok(if self.all { success_if(highest == 0) } else { exit_code(highest) })
    }
}

pub(super) async fn finished(client: &Client, id: JobId) -> Result<Job, Fault> {
    loop {
        let job = client.call_patiently(&ShowJob { id, awaiting: Some(State::Finished) }).await?.job;
        if job.state == State::Finished {
            return Ok(job);
        }
    }
}

/// The job's own exit code, but never 0 unless it completed. Says why, if the code does not.
pub(super) fn status(job: &Job) -> i32 {
    if let Some(reason) = &job.reason {
        say(format_args!("job {} {}: {reason}", job.id, or_blank(job.outcome)));
    }
    match job.exit_code {
        _ if job.outcome == Some(Outcome::Completed) => 0,
        None | Some(0) => 1,
        Some(code) => code,
    }
}
