//! `sinfo` and `scontrol`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use berth_net::Client;
use berth_net::api::control::Action;
use berth_net::api::jobs::ShowJob;
use berth_net::api::queues::ListQueues;
use berth_net::api::resources::ListNodes;
use berth_net::api::view::{Node, NodeState};
use berth_sched::job::JobRef;
use berth_sched::ledger::{JobAction, Selection};
use berth_sched::text::hostlist;
use clap::{Args, Subcommand};

use super::columns::Column;
use super::listing::{Fields, clock};
use crate::cli::common::client::control;
use crate::cli::common::print;

/// Finished jobs are kept far longer by default; clients only want to know that polling is safe.
const MIN_JOB_AGE: u32 = 300;
const MAX_ARRAY_SIZE: u32 = 100_000_000;
const COLUMNS: [(char, &str); 7] = [
    ('P', "PARTITION"),
    ('R', "PARTITION"),
    ('a', "AVAIL"),
    ('l', "TIMELIMIT"),
    ('D', "NODES"),
    ('t', "STATE"),
    ('N', "NODELIST"),
];

#[derive(Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Sinfo {
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
    #[arg(short = 'h', long)]
    noheader: bool,
    #[arg(short = 'o', long, default_value = "%9P %.5a %.10l %.6D %.6t %N")]
    format: String,
    #[arg(short, long, value_delimiter = ',')]
    partition: Vec<String>,
}

#[derive(Args)]
pub(crate) struct Scontrol {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(subcommand)]
    Show(Show),
    Hold(Jobs),
    Release(Jobs),
    Requeue(Jobs),
}

#[derive(Args)]
struct Jobs {
    #[arg(value_name = "ID", value_delimiter = ',', required = true)]
    ids: Vec<JobRef>,
}

#[derive(Subcommand)]
enum Show {
    Config,
    #[command(alias = "hostname")]
    Hostnames {
        #[arg(env = "SLURM_JOB_NODELIST", hide_env_values = true)]
        hostlist: Option<String>,
    },
    Job {
        id: JobRef,
    },
}

fn state(node: &Node) -> &'static str {
    match node.state {
        NodeState::Down | NodeState::Suspect => "down",
        NodeState::Drained => "drain",
        NodeState::Up if node.jobs.is_empty() => "idle",
        NodeState::Up => "mix",
    }
}

impl Sinfo {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let (columns, after) = Column::parse(&self.format)?;
        let header = |letter: char| COLUMNS.iter().find(|column| column.0 == letter).map(|column| column.1);
        let headers = Column::headers(&columns, header)?;
        let queues = client.call(&ListQueues).await?;
        let nodes = client.call(&ListNodes).await?;
        if !self.noheader {
            Column::line(&columns, &after, headers.into_iter())?;
        }
        let by_state = columns.iter().any(|column| column.letter == 't');
        for queue in
            queues.iter().filter(|queue| self.partition.is_empty() || self.partition.contains(&queue.name))
        {
            let own = queue.nodes.as_deref().map(hostlist::expand).transpose().map_err(|why| anyhow!(why))?;
            let own = own.map(std::collections::BTreeSet::from_iter);
            let mut groups = BTreeMap::<_, Vec<&str>>::from_iter((!by_state).then_some(("", Vec::new())));
            for node in nodes.iter().filter(|node| own.as_ref().is_none_or(|own| own.contains(&node.name))) {
                groups.entry(if by_state { state(node) } else { "" }).or_default().push(&node.name);
            }
            for (state, names) in groups {
                let value = |column: &Column| match column.letter {
                    'P' if queue.default => format!("{}*", queue.name),
                    'P' | 'R' => queue.name.clone(),
                    'a' => [["inact", "down"], ["drain", "up"]][usize::from(queue.started)]
                        [usize::from(queue.enabled)]
                    .into(),
                    'l' => queue.max_time.map_or("infinite".into(), clock),
                    'D' => names.len().to_string(),
                    't' => state.into(),
                    _ => hostlist::compress(&names),
                };
                Column::line(&columns, &after, columns.iter().map(value))?;
            }
        }
        Ok(())
    }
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
                let keys = "A:JobId j:JobName u:UserId T:JobState r:Reason =:ExitCode M:RunTime l:TimeLimit V:SubmitTime \
                            S:StartTime e:EndTime P:Partition N:NodeList D:NumNodes C:NumCPUs Z:WorkDir";
                let pairs = keys.split(' ').filter_map(|key| Some((key.chars().next()?, key.get(2..)?)));
                let pairs = pairs.chain(job.comment.is_some().then_some(('k', "Comment")));
                pairs
                    .map(|(letter, key)| print::plain(format_args!("{key}={}", fields.value(&job, letter))))
                    .collect()
            }
        };
        Ok(lines.iter().try_for_each(print::line)?)
    }
}
