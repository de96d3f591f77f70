//! `sinfo`: lists the queues, which Slurm calls partitions, and the states of their nodes.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow};
use berth_net::Client;
use berth_net::api::queues::ListQueues;
use berth_net::api::resources::ListNodes;
use berth_net::api::view::{Node, NodeState, Queue};
use berth_sched::text::hostlist;
use clap::Args;

use super::columns::Column;
use super::job_fields::clock;

/// The letters that `sinfo -o` accepts, with their headers.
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

/// A node's state in Slurm's words.
fn state(node: &Node) -> &'static str {
    match node.state {
        NodeState::Down | NodeState::Suspect => "down",
        NodeState::Drained => "drain",
        NodeState::Up if node.jobs.is_empty() => "idle",
        NodeState::Up => "mix",
    }
}

/// A queue's state in the words that Slurm has for a partition's.
fn availability(queue: &Queue) -> &'static str {
    match (queue.started, queue.enabled) {
        (true, true) => "up",
        (true, false) => "drain",
        (false, true) => "down",
        (false, false) => "inact",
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
            // A queue that names no nodes has all of them.
            let queue_nodes =
                queue.nodes.as_deref().map(hostlist::expand).transpose().map_err(|why| anyhow!(why))?;
            let queue_nodes = queue_nodes.map(BTreeSet::from_iter);
            // A queue has a line for each state of its nodes if states are shown, and otherwise exactly one.
            let mut lines = BTreeMap::<_, Vec<&str>>::new();
            if !by_state {
                lines.insert("", Vec::new());
            }
            for node in &nodes {
                if queue_nodes.as_ref().is_none_or(|names| names.contains(&node.name)) {
                    let state = if by_state { state(node) } else { "" };
                    lines.entry(state).or_default().push(&node.name);
                }
            }
            for (state, names) in lines {
                let value = |column: &Column| match column.letter {
                    'P' if queue.default => format!("{}*", queue.name),
                    'P' | 'R' => queue.name.clone(),
                    'a' => availability(queue).into(),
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
