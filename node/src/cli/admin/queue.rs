//! `berth queue`: named queues, and the settings that hold for all of them.

use anyhow::Result;
use berth_net::Client;
use berth_net::api::control::Action;
use berth_net::api::queues::{ListQueues, ShowSettings};
use berth_net::api::view::Queue;
use berth_sched::policy::QueueEdit;
use clap::{Args, Subcommand};

use crate::cli::common::client::control;
use crate::cli::common::print::{amounts, duration, or_blank};
use crate::cli::common::{Format, print, words};

#[derive(Subcommand)]
pub(crate) enum QueueCommand {
    /// Show each queue's state, use and shares
    List(Format),
    /// Show all of one queue's rules
    Show {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Add a queue; `lab.ml` lies in `lab`, whose rules bind it too
    #[command(visible_alias = "add")]
    Create(Box<Rules>),
    /// Change a queue's rules; the value `none` clears one
    #[command(visible_alias = "update")]
    Set(Box<Rules>),
    /// Remove an empty queue
    #[command(visible_alias = "delete")]
    Remove { name: String },
    /// Let queues start jobs again
    Start(Names),
    /// Start no more jobs from queues; they still accept them
    Stop(Names),
    /// Let queues accept jobs again
    Enable(Names),
    /// Accept no more jobs in queues; those in them still run
    Disable(Names),
    /// Show or change how the cluster schedules, as in `policy=conservative preempt=true`
    Config {
        #[arg(value_name = "KEY=VALUE", value_parser = words::pair, conflicts_with = "json")]
        changes: Vec<(String, String)>,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub(crate) struct Names {
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Every queue
    #[arg(long)]
    all: bool,
}

/// The ledger reads the values, because only it knows the machine's kinds of resource.
#[derive(Args)]
#[command(after_help = "AMOUNTS are like core=64,gpu=8,memory=1T,node=4.")]
pub(crate) struct Rules {
    name: String,
    /// Send jobs that name no queue here
    #[arg(long)]
    default: bool,
    /// Use only such nodes, as in `host:node[0-3]` or `gpu and not old`
    #[arg(long, value_name = "CONSTRAINT", allow_hyphen_values = true)]
    requires: Option<String>,
    /// Accept jobs only from these users
    #[arg(long, value_name = "USER,...", value_parser = uids)]
    users: Option<String>,
    /// For jobs that give no time limit
    #[arg(long, value_name = "DURATION")]
    default_time: Option<String>,
    /// For jobs that give no urgency
    #[arg(long, value_name = "0-31")]
    default_urgency: Option<String>,
    /// The highest urgency that a user may ask for [default: 16, or its default urgency if that is higher]
    #[arg(long, value_name = "0-31")]
    max_urgency: Option<String>,
    /// The longest time limit
    #[arg(long, value_name = "DURATION")]
    max_time: Option<String>,
    /// The largest job
    #[arg(long, value_name = "AMOUNTS")]
    max_per_job: Option<String>,
    /// Its jobs go first until they hold this much, and may preempt to get it
    #[arg(long, value_name = "AMOUNTS")]
    guaranteed: Option<String>,
    /// The most that its jobs may hold together
    #[arg(long, value_name = "AMOUNTS")]
    max: Option<String>,
    /// The most jobs that may run at once
    #[arg(long, value_name = "N")]
    max_jobs: Option<String>,
    /// The most that one user's jobs may hold together
    #[arg(long, value_name = "AMOUNTS")]
    max_per_user: Option<String>,
    /// The most jobs that one user may run at once
    #[arg(long, value_name = "N")]
    max_jobs_per_user: Option<String>,
    /// Its fair share, against its siblings' weights [default: 1]
    #[arg(long, value_name = "N")]
    weight: Option<String>,
}

fn uids(list: &str) -> Result<String, String> {
    if list.eq_ignore_ascii_case("none") {
        return Ok(list.to_owned());
    }
    let uids = list.split(',').map(|user| words::user(user).map(|uid| uid.0.to_string()));
    Ok(uids.collect::<Result<Vec<_>, _>>()?.join(","))
}

impl Rules {
    fn into_action(self, edit: fn(Vec<(String, String)>) -> QueueEdit) -> Action {
        let given = [
            ("default", self.default.then(String::new)),
            ("requires", self.requires),
            ("users", self.users),
            ("default-time", self.default_time),
            ("default-urgency", self.default_urgency),
            ("max-urgency", self.max_urgency),
            ("max-time", self.max_time),
            ("max-per-job", self.max_per_job),
            ("guaranteed", self.guaranteed),
            ("max", self.max),
            ("max-jobs", self.max_jobs),
            ("max-per-user", self.max_per_user),
            ("max-jobs-per-user", self.max_jobs_per_user),
            ("weight", self.weight),
        ];
        let changes = given.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?)));
        Action::EditQueue(self.name, edit(changes.collect()))
    }
}

impl Names {
    async fn switch(self, client: &Client, key: &str, on: bool) -> Result<()> {
        let names = if self.all {
            client.call(&ListQueues).await?.into_iter().map(|queue| queue.name).collect()
        } else {
            self.names
        };
        for name in names {
            control(client, Action::EditQueue(name, QueueEdit::Set(vec![(key.into(), on.to_string())])))
                .await?;
        }
        Ok(())
    }
}

impl QueueCommand {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create(rules) => control(client, rules.into_action(QueueEdit::Create)).await,
            Self::Set(rules) => control(client, rules.into_action(QueueEdit::Set)).await,
            Self::Remove { name } => control(client, Action::EditQueue(name, QueueEdit::Remove)).await,
            Self::Start(names) => names.switch(client, "stopped", false).await,
            Self::Stop(names) => names.switch(client, "stopped", true).await,
            Self::Enable(names) => names.switch(client, "disabled", false).await,
            Self::Disable(names) => names.switch(client, "disabled", true).await,
            Self::Config { changes, format } if changes.is_empty() => {
                let settings = client.call(&ShowSettings).await?;
                Ok(match format.json {
                    true => print::json(&std::collections::BTreeMap::from_iter(settings)),
                    false => print::table(["KEY", "VALUE"], settings.into_iter().map(<[_; 2]>::from)),
                }?)
            }
            Self::Config { changes, .. } => control(client, Action::Configure(changes)).await,
            Self::List(format) => {
                let queues = client.call(&ListQueues).await?;
                Ok(if format.json { print::json(&queues) } else { list(queues) }?)
            }
            Self::Show { name, format } => {
                let queue = client.call(&ListQueues).await?.into_iter().find(|queue| queue.name == name);
                let queue = queue.ok_or_else(|| {
                    anyhow::anyhow!("there is no queue `{name}`; `berth queue list` lists them")
                })?;
                Ok(if format.json { print::json(&queue) } else { show(queue) }?)
            }
        }
    }
}

fn state(queue: &Queue) -> String {
    let words =
        [(!queue.enabled, "disabled"), (!queue.started, "stopped"), (queue.enabled && queue.started, "open")];
    let words = words.into_iter().chain([(queue.default, "default")]);
    words.filter_map(|(holds, word)| holds.then_some(word)).collect::<Vec<_>>().join(", ")
}

fn list(queues: Vec<Queue>) -> std::io::Result<()> {
    let rows = queues.iter().map(|queue| {
        let [used, guaranteed, max] = [&queue.used, &queue.guaranteed, &queue.max].map(amounts);
        let running = queue.running.to_string();
        let waiting = queue.waiting.to_string();
        [
            queue.name.clone(),
            state(queue),
            running,
            waiting,
            used,
            guaranteed,
            max,
            or_blank(queue.max_time.map(duration)),
        ]
    });
    print::table(["QUEUE", "STATE", "RUNNING", "WAITING", "USED", "GUARANTEED", "MAX", "MAX TIME"], rows)
}

fn show(queue: Queue) -> std::io::Result<()> {
    print::facts([
        ("queue", queue.name.clone()),
        ("state", state(&queue)),
        ("running", queue.running.to_string()),
        ("waiting", queue.waiting.to_string()),
        ("used", amounts(&queue.used)),
        ("requires", or_blank(queue.requires)),
        ("users", or_blank(queue.users.as_deref().map(words::user_names))),
        ("default time", or_blank(queue.default_time.map(duration))),
        ("default urgency", or_blank(queue.default_urgency)),
        ("max urgency", or_blank(queue.max_urgency)),
        ("max time", or_blank(queue.max_time.map(duration))),
        ("max per job", amounts(&queue.max_per_job)),
        ("guaranteed", amounts(&queue.guaranteed)),
        ("max", amounts(&queue.max)),
        ("max jobs", or_blank(queue.max_jobs)),
        ("max per user", amounts(&queue.max_per_user)),
        ("max jobs per user", or_blank(queue.max_jobs_per_user)),
        ("weight", queue.weight.to_string()),
    ])
}
