//! `scontrol`: shows settings, hostlists and jobs, and holds, releases and requeues jobs.

use anyhow::{Context, Result, anyhow};
use berth_net::Client;
use berth_net::api::control::Action;
use berth_net::api::jobs::ShowJob;
use berth_sched::job::JobRef;
use berth_sched::ledger::{JobAction, Selection};
use berth_sched::text::hostlist;
use clap::{Args, Subcommand};

use super::job_fields::Fields;
use crate::cli::common::client::control;
use crate::cli::common::print;

/// The `MinJobAge` to report, in seconds. berth keeps finished jobs far longer by default, and clients only
/// want to know that they can poll for a job's end without missing it.
const MIN_JOB_AGE: u32 = 300;
const MAX_ARRAY_SIZE: u32 = 100_000_000;
/// The keys that `scontrol show job` prints, each after its field's letter in `job_fields.rs`.
const JOB_KEYS: [(char, &str); 16] = [
    ('A', "JobId"),
    ('j', "JobName"),
    ('u', "UserId"),
    ('T', "JobState"),
    ('r', "Reason"),
    ('=', "ExitCode"),
    ('M', "RunTime"),
    ('l', "TimeLimit"),
    ('V', "SubmitTime"),
    ('S', "StartTime"),
    ('e', "EndTime"),
    ('P', "Partition"),
    ('N', "NodeList"),
    ('D', "NumNodes"),
    ('C', "NumCPUs"),
    ('Z', "WorkDir"),
];

#[derive(Args)]
pub(crate) struct Scontrol {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show settings, a job, or the names in a hostlist
    #[command(subcommand)]
    Show(Show),
    /// Keep jobs from starting
    Hold(Jobs),
    /// Let held jobs start
    Release(Jobs),
    /// Stop running jobs, and queue them again
    Requeue(Jobs),
}

#[derive(Args)]
struct Jobs {
    #[arg(value_name = "ID", value_delimiter = ',', required = true)]
    ids: Vec<JobRef>,
}

#[derive(Subcommand)]
enum Show {
    /// Show the settings that Slurm's clients ask for
    Config,
    /// Print each name in a hostlist
    #[command(alias = "hostname")]
    Hostnames {
        #[arg(env = "SLURM_JOB_NODELIST", hide_env_values = true)]
        hostlist: Option<String>,
    },
    /// Show one job
    Job { id: JobRef },
}

impl Scontrol {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let (Jobs { ids }, action) = match self.command {
            Command::Hold(jobs) => (jobs, JobAction::Hold),
            Command::Release(jobs) => (jobs, JobAction::Release),
            Command::Requeue(jobs) => (jobs, JobAction::Requeue),
            Command::Show(show) => return show.run(client).await,
        };
        control(client, Action::Jobs(Selection::These(ids), action)).await
    }
}

impl Show {
    async fn run(self, client: &Client) -> Result<()> {
        let lines = match self {
            Self::Config => vec![
                format!("MaxArraySize            = {MAX_ARRAY_SIZE}"),
                format!("MinJobAge               = {MIN_JOB_AGE} sec"),
            ],
            Self::Hostnames { hostlist } => {
                hostlist::expand(&hostlist.context("give a hostlist")?).map_err(|why| anyhow!(why))?
            }
            Self::Job { id } => {
                let job = client.call(&ShowJob { id, awaiting: None }).await?.job;
                let mut fields = Fields::default();
                let mut keys = JOB_KEYS.to_vec();
                if job.comment.is_some() {
                    keys.push(('k', "Comment"));
                }
                let line = |(letter, key)| print::plain(format_args!("{key}={}", fields.value(&job, letter)));
                keys.into_iter().map(line).collect()
            }
        };
        for line in lines {
            print::line(line)?;
        }
        Ok(())
    }
}
