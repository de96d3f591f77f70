//! `squeue`: lists jobs, by default only the active ones, in the columns of Slurm's format strings.

use anyhow::Result;
use berth_net::Client;
use berth_net::api::view::Job;
use berth_sched::ledger::Listing;
use clap::Args;

use super::columns::Column;
use super::job_fields::{FIELDS, Fields, letter_of};
use super::job_filter::JobFilter;
use crate::cli::common::client::user;

#[derive(Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Squeue {
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
    #[arg(short = 'h', long)]
    noheader: bool,
    #[arg(short = 'o', long, default_value = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R")]
    format: String,
    #[arg(short = 'O', long = "Format", value_delimiter = ',')]
    fields: Vec<String>,
    #[arg(short = 't', long, value_delimiter = ',')]
    states: Vec<String>,
    #[arg(short, long, value_delimiter = ',')]
    name: Vec<String>,
    #[arg(short, long, value_delimiter = ',')]
    partition: Vec<String>,
    /// Accepted without effect: each array element always has its own line
    #[arg(short = 'r', long)]
    array: bool,
    #[arg(long)]
    me: bool,
    #[command(flatten)]
    filter: JobFilter,
}

impl Squeue {
    pub(super) async fn run(mut self, client: &Client) -> Result<()> {
        let by_name = |field: &String| {
            let (name, size) = field.split_once(':').unwrap_or((field, "19"));
            Ok(format!("%{size}{} ", letter_of(name)?))
        };
        let format = if self.fields.is_empty() {
            self.format
        } else {
            self.fields.iter().map(by_name).collect::<Result<_>>()?
        };
        let (columns, after) = Column::parse(&format)?;
        let header = |letter: char| FIELDS.iter().find(|field| field.0 == letter).map(|field| field.1);
        let headers = Column::headers(&columns, header)?;
        if self.me {
            self.filter.user.push(user());
        }
        let finished_too = !self.states.is_empty();
        let names = self.name;
        let queues = self.partition;
        let listing = Listing { finished_too, names, queues, ..Listing::default() };
        let print_header = || {
            if self.noheader {
                return Ok(());
            }
            Column::line(&columns, &after, headers.into_iter())
        };
        let mut fields = Fields::default();
        let print_job = |mut job: Job| {
            // For a job without a comment, Slurm's `squeue` prints this, while its `sacct` prints nothing.
            job.comment.get_or_insert_with(|| "(null)".into());
            Column::line(&columns, &after, columns.iter().map(|column| fields.value(&job, column.letter)))
        };
        self.filter.print_jobs(client, listing, &self.states, print_header, print_job).await
    }
}
