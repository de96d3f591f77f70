//! `sshare` and `sprio`: the shares of accounts and users, and what decides the order of pending jobs.

use anyhow::Result;
use berth_net::Client;
use berth_net::api::accounting::{ListAccounts, ListDelays};
use berth_net::api::queues::ShowSettings;
use berth_net::api::view::{Account, Job};
use berth_sched::job::Uid;
use berth_sched::ledger::Listing;
use berth_sched::policy::parent;
use berth_sched::text::units::parse_duration;
use clap::Args;

use super::job_filter::JobFilter;
use super::report::{Column, Layout, Values, allows, last_part};
use super::sacctmgr::{tres_minutes, users_of};
use crate::cli::common::client::user;
use crate::cli::common::print::{self, or_blank};
use crate::cli::common::words;
use crate::cli::jobs::list::row_name;

const COLUMNS: [Column; 9] = [
    ("Account", "Account", -20),
    ("User", "User", 10),
    ("RawShares", "RawShares", 10),
    ("NormShares", "NormShares", 11),
    ("RawUsage", "RawUsage", 11),
    ("EffectvUsage", "EffectvUsage", 13),
    ("FairShare", "FairShare", 10),
    ("GrpTRESMins", "GrpTRESMins", 30),
    ("GrpTRESRaw", "GrpTRESRaw", 30),
];
const DEFAULT: &str = "Account,User,RawShares,NormShares,RawUsage,EffectvUsage,FairShare";

#[derive(Args)]
pub(crate) struct Sshare {
    #[command(flatten)]
    layout: Layout,
    /// List every user [default: only yourself]
    #[arg(short, long)]
    all: bool,
    #[arg(short = 'A', long, value_delimiter = ',')]
    accounts: Vec<String>,
    #[arg(short, long, value_delimiter = ',', value_parser = words::user)]
    users: Vec<Uid>,
    /// Leave out the rows of the accounts themselves
    #[arg(short = 'U', long = "Users")]
    only_users: bool,
    /// Show budgets too
    #[arg(short, long)]
    long: bool,
    #[arg(short = 'o', long, value_delimiter = ',')]
    format: Vec<String>,
}

/// The fraction of the machine that an account is due if all accounts have jobs waiting.
fn due(all: &[Account], account: &Account) -> f64 {
    let above = parent(&account.name);
    let of_siblings: f64 =
        all.iter().filter(|other| parent(&other.name) == above).map(|other| f64::from(other.weight)).sum();
    let of_parent =
        all.iter().find(|other| Some(&*other.name) == above).map_or(1.0, |parent| due(all, parent));
    of_parent * f64::from(account.weight) / of_siblings
}

/// The figures of one row. `RawUsage` is the recent use in millionths of the machine.
fn share_values(weight: u32, due: f64, recent: f64, total: f64) -> Values {
    let used = recent / total.max(f64::MIN_POSITIVE);
    vec![
        ("RawShares", weight.to_string()),
        ("NormShares", format!("{due:.6}")),
        ("RawUsage", format!("{:.0}", recent * 1e6)),
        ("EffectvUsage", format!("{used:.6}")),
        ("FairShare", format!("{:.6}", (-used / due).exp2())),
    ]
}

impl Sshare {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let all = client.call(&ListAccounts(())).await?;
        let total: f64 = all
            .iter()
            .filter(|account| parent(&account.name).is_none())
            .map(|account| account.recent.0)
            .sum();
        let asked = if self.users.is_empty() {
            vec![user().0]
        } else {
            Vec::from_iter(self.users.iter().map(|user| user.0))
        };
        let mut rows = Vec::new();
        for account in all.iter().filter(|account| allows(&self.accounts, &account.name)) {
            let name = |depth: usize| {
                ("Account", " ".repeat(account.name.matches('.').count() + depth) + last_part(&account.name))
            };
            let due = due(&all, account);
            if !self.only_users {
                let mut row = share_values(account.weight, due, account.recent.0, total);
                row.extend([
                    name(0),
                    ("GrpTRESMins", tres_minutes(&account.budget)),
                    ("GrpTRESRaw", tres_minutes(&account.spent)),
                ]);
                rows.push(row);
            }
            let members = users_of(&all, account, &asked);
            for &uid in members.iter().filter(|uid| self.all || asked.contains(uid)) {
                let recent = account
                    .recent_by_user
                    .iter()
                    .find(|recent| recent.user == uid)
                    .map_or(0.0, |recent| recent.recent.0);
                let mut row = share_values(1, due / members.len() as f64, recent, total);
                row.extend([name(usize::from(!self.only_users)), ("User", words::user_name(uid))]);
                rows.push(row);
            }
        }
        let default =
            if self.long { format!("{DEFAULT},GrpTRESMins,GrpTRESRaw") } else { DEFAULT.to_owned() };
        self.layout.print(&COLUMNS, (&self.format, &default), &rows)
    }
}

/// Jobs are ordered by urgency, and then by their age in the queue less their delays for fair share and `adaptive`.
/// `PRIORITY` joins these, so that a higher number goes first.
#[derive(Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Sprio {
    #[arg(short = 'h', long)]
    noheader: bool,
    /// Accepted without effect: every column is shown anyway
    #[arg(short, long)]
    long: bool,
    #[arg(short, long, value_delimiter = ',')]
    partition: Vec<String>,
    #[command(flatten)]
    filter: JobFilter,
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
}

/// What one step of urgency adds to a priority. No job waits for this many seconds.
const URGENCY_WEIGHT: u64 = 100_000_000;

impl Sprio {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let delays = client.call(&ListDelays(())).await?;
        let settings = client.call(&ShowSettings).await?;
        let longest = settings
            .iter()
            .find(|(key, _)| key == "queue.fair_share")
            .and_then(|(_, text)| parse_duration(text).ok());
        let longest = longest.unwrap_or_default().as_secs();
        let line = |[id, queue, user, account, priority, age, share, urgency]: [String; 8]| {
            print::line(print::plain(format!(
                "{id:>15} {queue:<9} {user:>8} {account:>10} {priority:>10} {age:>10} {share:>10} {urgency:>10}"
            )))
        };
        if !self.noheader {
            line(
                ["JOBID", "PARTITION", "USER", "ACCOUNT", "PRIORITY", "AGE", "FAIRSHARE", "QOS"]
                    .map(str::to_owned),
            )?;
        }
        let now = berth_net::now().0 / 1000;
        let take = async |jobs: Vec<Job>| {
            for job in jobs {
                let account = job.account.as_ref().filter(|_| job.billing.is_some());
                let delay = delays.iter().find(|delay| {
                    (delay.user, &delay.queue, delay.account.as_ref()) == (job.user, &job.queue, account)
                });
                let share = longest.saturating_sub(delay.map_or(0, |delay| delay.seconds.0 as u64));
                let age = now.saturating_sub(job.submitted.0 as u64);
                let urgency = u64::from(job.urgency) * URGENCY_WEIGHT;
                let adaptive_delay = job.adaptive_delay.map_or(0, |delay| delay.0 as u64);
                let priority = (urgency + age + share).saturating_sub(adaptive_delay);
                let [priority, age, share, urgency] =
                    [priority, age, share, urgency].map(|number| number.to_string());
                line([
                    row_name(&job),
                    job.queue,
                    words::user_name(job.user),
                    or_blank(job.account),
                    priority,
                    age,
                    share,
                    urgency,
                ])?;
            }
            Ok(())
        };
        let listing = Listing { folded: true, queues: self.partition, ..Listing::default() };
        self.filter.each_page(client, listing, &["PENDING".to_owned()], take).await.map(drop)
    }
}
