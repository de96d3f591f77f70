//! `sacct`: lists jobs, finished ones included, as Slurm's accounting does.

use anyhow::{Context, Result};
use berth_net::Client;
use berth_net::api::time_spec::{TimeSpec, parse_time};
use berth_net::api::view::Job;
use berth_sched::job::State;
use berth_sched::ledger::Listing;
use clap::Args;

use super::columns::Column;
use super::job_fields::{Fields, letter_of};
use super::job_filter::JobFilter;

#[derive(Args)]
pub(crate) struct Sacct {
    #[arg(short, long)]
    noheader: bool,
    #[arg(
        short = 'o',
        long,
        value_delimiter = ',',
        default_value = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
    )]
    format: Vec<String>,
    /// Separate fields with `|`, and end each line with one
    #[arg(short, long)]
    parsable: bool,
    /// Separate fields with `|`
    #[arg(short = 'P', long)]
    parsable2: bool,
    /// Accepted without effect: steps are never listed
    #[arg(short = 'X', long)]
    allocations: bool,
    /// Accepted without effect: every user's jobs are listed unless -u names some
    #[arg(short, long)]
    allusers: bool,
    #[arg(short, long, value_delimiter = ',')]
    state: Vec<String>,
    #[arg(long, value_delimiter = ',')]
    name: Vec<String>,
    #[arg(short = 'S', long, value_parser = parse_time)]
    starttime: Option<TimeSpec>,
    #[arg(short = 'E', long, value_parser = parse_time)]
    endtime: Option<TimeSpec>,
    #[command(flatten)]
    filter: JobFilter,
}

impl Sacct {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let is_parsable = self.parsable || self.parsable2;
        let mut columns = Vec::new();
        let mut headers = Vec::new();
        for field in &self.format {
            let (name, size) = field.split_once('%').unwrap_or((field, "10"));
            let width = if is_parsable {
                0
            } else {
                size.trim_start_matches('-').parse::<u16>().context("a width is a number")?.into()
            };
            let before = if columns.is_empty() {
                ""
            } else if is_parsable {
                "|"
            } else {
                " "
            };
            columns.push(Column {
                before: before.into(),
                letter: letter_of(name)?,
                width,
                is_right: !size.starts_with('-'),
            });
            headers.push(name.to_owned());
        }
        let [since, until] = [self.starttime, self.endtime].map(|time| Some(time?.resolve(berth_net::now())));
        // A server of the first release ignores these times, so they are applied here too, in Unix seconds.
        let [from, to] = [since, until].map(|time| Some(time?.0 as f64 / 1000.0));
        let listing = Listing { finished_too: true, names: self.name, since, until, ..Listing::default() };
        let after = if self.parsable { "|" } else { "" };
        let print_header = || {
            if !self.noheader {
                Column::line(&columns, after, headers.into_iter())?;
            }
            if !self.noheader && !is_parsable {
                Column::line(&columns, after, columns.iter().map(|column| "-".repeat(column.width)))?;
            }
            Ok(())
        };
        let mut fields = Fields::default();
        let print_job = |mut job: Job| {
            let ended_before = job.ended.zip(from).is_some_and(|(end, from)| end.0 < from);
            if ended_before || to.is_some_and(|to| job.submitted.0 > to) {
                return Ok(());
            }
            // Slurm's accounting has no COMPLETING state, and its clients take a state that they do not know
            // for a failure.
            if job.state == State::Completing {
                job.state = State::Running;
            }
            Column::line(&columns, after, columns.iter().map(|column| fields.value(&job, column.letter)))
        };
        self.filter.print_jobs(client, listing, &self.state, print_header, print_job).await
    }
}
