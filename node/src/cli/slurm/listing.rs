//! `squeue` and `sacct`.

use std::collections::BTreeMap;
use std::io;

use anyhow::{Context, Result};
use berth_net::api::jobs::ShowJob;
use berth_net::api::time_spec::{TimeSpec, parse_time};
use berth_net::api::view::{Job, Number};
use berth_net::{Client, RpcError};
use berth_sched::job::{JobId, JobRef, Outcome, State, Uid};
use berth_sched::ledger::Listing;
use berth_sched::text::hostlist::compress;
use clap::Args;

use super::columns::Column;
use crate::cli::common::print::or_blank;
use crate::cli::common::{print, words};
use crate::cli::jobs::list;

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
    /// Each element always has its own line
    #[arg(short = 'r', long)]
    array: bool,
    #[arg(long)]
    me: bool,
    #[command(flatten)]
    filter: Filter,
}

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
    /// Steps are never listed
    #[arg(short = 'X', long)]
    allocations: bool,
    /// Every user's jobs are listed unless one is named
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
    filter: Filter,
}

#[derive(Args)]
struct Filter {
    /// A step, as in 7.0, stands for its job
    #[arg(short, long, value_delimiter = ',', value_parser = |text: &str| text.split('.').next().unwrap_or(text).parse::<JobRef>())]
    jobs: Vec<JobRef>,
    #[arg(short, long, value_delimiter = ',', value_parser = words::user)]
    user: Vec<Uid>,
    #[arg(short = 'M', long, value_parser = ["all"])]
    clusters: Option<String>,
}

/// The letter that `squeue -o` knows a field by, its header there, and its names for `squeue -O` and `sacct`.
const FIELDS: [(char, &str, &[&str]); 25] = [
    ('i', "JOBID", &["jobid", "jobarrayid"]),
    ('A', "JOBID", &["jobidraw"]),
    ('F', "ARRAY_JOB_ID", &["arrayjobid"]),
    ('K', "ARRAY_TASK_ID", &["arraytaskid"]),
    ('j', "NAME", &["jobname", "name"]),
    ('P', "PARTITION", &["partition"]),
    ('u', "USER", &["user", "username"]),
    ('U', "UID", &["uid", "userid"]),
    ('a', "ACCOUNT", &["account"]),
    ('k', "COMMENT", &["comment"]),
    ('T', "STATE", &["state"]),
    ('t', "ST", &["statecompact"]),
    ('r', "REASON", &["reason"]),
    ('R', "NODELIST(REASON)", &["reasonlist"]),
    ('N', "NODELIST", &["nodelist"]),
    ('D', "NODES", &["nnodes", "numnodes", "allocnodes"]),
    ('C', "CPUS", &["ncpus", "numcpus", "alloccpus"]),
    ('M', "TIME", &["elapsed", "timeused"]),
    ('l', "TIME_LIMIT", &["timelimit"]),
    ('V', "SUBMIT_TIME", &["submit", "submittime"]),
    ('S', "START_TIME", &["start", "starttime"]),
    ('e', "END_TIME", &["end", "endtime"]),
    ('Z', "WORK_DIR", &["workdir"]),
    ('=', "EXIT_CODE", &["exitcode", "exit_code"]),
    ('+', "TOTAL_CPU", &["totalcpu"]),
];

fn letter_of(name: &str) -> Result<char> {
    let known = FIELDS.iter().find(|(.., names)| names.contains(&&*name.trim().to_ascii_lowercase()));
    known.map(|(letter, ..)| *letter).with_context(|| format!("the field `{name}` is not supported"))
}

/// Its name and its abbreviation.
fn state(job: &Job) -> [&'static str; 2] {
    match (job.state, job.outcome) {
        (State::Held | State::Waiting | State::Pending, _) => ["PENDING", "PD"],
        (State::Running, _) | (_, None) => ["RUNNING", "R"],
        (State::Completing, _) => ["COMPLETING", "CG"],
        (_, Some(Outcome::Completed)) => ["COMPLETED", "CD"],
        (_, Some(Outcome::Failed)) if job.ran_out_of_memory() => ["OUT_OF_MEMORY", "OOM"],
        (_, Some(Outcome::Failed)) => ["FAILED", "F"],
        (_, Some(Outcome::Canceled)) => ["CANCELLED", "CA"],
        (_, Some(Outcome::Timeout)) => ["TIMEOUT", "TO"],
        (_, Some(Outcome::NodeLost)) => ["NODE_FAIL", "NF"],
        (_, Some(Outcome::Preempted)) => ["PREEMPTED", "PR"],
    }
}

pub(super) fn clock(Number(seconds): Number) -> String {
    let seconds = seconds as u64;
    let days = if seconds >= 86_400 { format!("{}-", seconds / 86_400) } else { String::new() };
    format!("{days}{:02}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
}

/// Works out fields, and remembers users' names.
#[derive(Default)]
pub(super) struct Fields(BTreeMap<u32, String>);

impl Fields {
    pub(super) fn value(&mut self, job: &Job, letter: char) -> String {
        let time = |time: Option<Number>| {
            time.map_or("Unknown".into(), |time| print::local_second(time).replace(' ', "T"))
        };
        let reason = job.reason.as_deref().unwrap_or("None");
        let amount = |kind| or_blank(job.size.get(kind).map(|own| own.0));
        match letter {
            'i' => job.name_in_commands().to_string(),
            'A' => job.id.to_string(),
            'F' => job.array_id.unwrap_or(job.id).to_string(),
            'K' => job.array_index.map_or("N/A".into(), |index| index.to_string()),
            'j' => job.name.clone(),
            'k' => or_blank(job.comment.as_ref()),
            'P' => job.queue.clone(),
            'u' => self.0.entry(job.user).or_insert_with(|| words::user_name(job.user)).clone(),
            'U' => job.user.to_string(),
            'T' => state(job)[0].into(),
            't' => state(job)[1].into(),
            'r' => reason.into(),
            'R' if job.nodes.is_empty() => format!("({reason})"),
            'R' | 'N' => compress(&job.nodes),
            'D' => amount("node"),
            'C' => amount("core"),
            'M' => clock(list::run_time(job).unwrap_or_default()),
            'l' => job.time_limit.map_or("UNLIMITED".into(), clock),
            'V' => time(Some(job.submitted)),
            'S' => time(job.started.or(job.promised_start)),
            'e' => time(job.ended),
            'Z' => job.cwd.clone(),
            '=' => match job.exit_code.unwrap_or(0) {
                code @ 129..=192 => format!("0:{}", code - 128),
                code => format!("{code}:0"),
            },
            '+' => clock(job.cpu_time.unwrap_or_default()),
            _ => String::new(),
        }
    }
}

pub(super) fn is_named(job: &Job, name: &JobRef) -> bool {
    job.name_in_commands() == *name
        || (name.index.is_none() && (job.id == name.id || job.array_id == Some(name.id)))
}

/// The states of berth's in which a job may have one of Slurm's.
fn states_behind(name: &str) -> &'static [State] {
    match &*name.to_ascii_uppercase() {
        "ALL" => {
            &[State::Held, State::Waiting, State::Pending, State::Running, State::Completing, State::Finished]
        }
        "PENDING" | "PD" => &[State::Held, State::Waiting, State::Pending],
        "RUNNING" | "R" | "COMPLETING" | "CG" => &[State::Running, State::Completing],
        _ if outcomes_behind(name).is_empty() => &[],
        _ => &[State::Finished],
    }
}

/// The outcomes that a finished job may have in one of Slurm's states.
fn outcomes_behind(name: &str) -> &'static [Outcome] {
    match &*name.to_ascii_uppercase() {
        "ALL" => &Outcome::ALL,
        "COMPLETED" | "CD" => &[Outcome::Completed],
        "FAILED" | "F" | "OUT_OF_MEMORY" | "OOM" => &[Outcome::Failed],
        "CANCELLED" | "CA" => &[Outcome::Canceled],
        "TIMEOUT" | "TO" => &[Outcome::Timeout],
        "NODE_FAIL" | "NF" => &[Outcome::NodeLost],
        "PREEMPTED" | "PR" => &[Outcome::Preempted],
        _ => &[],
    }
}

impl Filter {
    /// The runs of ids that the named jobs and their elements have, each as a listing's `after` and `through`.
    async fn id_ranges(&self, client: &Client) -> Result<Vec<(Option<JobId>, Option<JobId>)>> {
        if self.jobs.is_empty() {
            return Ok(vec![(None, None)]);
        }
        let mut ranges = Vec::new();
        for &id in &self.jobs {
            let job = match client.call(&ShowJob { id, awaiting: None }).await {
                Ok(detail) => detail.job,
                // As in Slurm, a job that is not known has no line.
                Err(RpcError::Refused(_)) => continue,
                Err(error) => return Err(error.into()),
            };
            let elements = job.array.filter(|_| job.array_index.is_none()).map_or(0, |array| array.size);
            ranges.push((Some(JobId(job.id.0 - 1)), Some(JobId(job.id.0 + elements))));
        }
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1;
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        Ok(ranges)
    }

    /// Prints the header once the cluster has answered, and then each job as its page arrives.
    async fn print_jobs(
        &self,
        client: &Client,
        listing: Listing,
        states: &[String],
        print_header: impl FnOnce() -> io::Result<()>,
        mut print_job: impl FnMut(Job) -> io::Result<()>,
    ) -> Result<()> {
        let own_states = states.iter().flat_map(|name| states_behind(name)).copied().collect();
        let outcomes = states.iter().flat_map(|name| outcomes_behind(name)).copied().collect();
        let listing = Listing { users: self.user.clone(), states: own_states, outcomes, ..listing };
        // Slurm has states, such as SUSPENDED, that no job here is ever in.
        let can_match = states.is_empty() || !listing.states.is_empty();
        let has_state = |job: &Job, wanted: &String| {
            state(job).iter().chain(&["all"]).any(|name| name.eq_ignore_ascii_case(wanted))
        };
        let is_wanted = |job: &Job| states.is_empty() || states.iter().any(|wanted| has_state(job, wanted));
        let mut print_header = Some(print_header);
        let mut print_page = |jobs: Vec<Job>| {
            if let Some(print_header) = print_header.take() {
                print_header()?;
            }
            jobs.into_iter().filter(is_wanted).try_for_each(&mut print_job)
        };
        for (after, through) in self.id_ranges(client).await?.into_iter().filter(|_| can_match) {
            let range = Listing { after, through, ..listing.clone() };
            list::each_page(range, async |page| client.call(page).await, &mut print_page).await?;
        }
        Ok(print_page(Vec::new())?)
    }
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
        self.filter.user.extend(self.me.then(crate::cli::common::client::user));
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
            // Slurm's `squeue` prints this, and its `sacct` nothing.
            job.comment.get_or_insert_with(|| "(null)".into());
            Column::line(&columns, &after, columns.iter().map(|column| fields.value(&job, column.letter)))
        };
        self.filter.print_jobs(client, listing, &self.states, print_header, print_job).await
    }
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
            // Slurm's accounting has no such state, and clients take one that they do not know for a failure.
            job.state = if job.state == State::Completing { State::Running } else { job.state };
            Column::line(&columns, after, columns.iter().map(|column| fields.value(&job, column.letter)))
        };
        self.filter.print_jobs(client, listing, &self.state, print_header, print_job).await
    }
}
