//! The fields of a job that `squeue`, `sacct` and `scontrol` print, with Slurm's names and formats.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use berth_net::api::view::{Job, Number};
use berth_sched::job::{Outcome, State};
use berth_sched::text::hostlist::compress;

use crate::cli::common::print::or_blank;
use crate::cli::common::{print, words};
use crate::cli::jobs::list;

/// The fields of a job. Each has its letter for `squeue -o`, its header there, and its names for `squeue -O`
/// and `sacct`. `=` and `+` are not Slurm's letters; they stand in for fields that Slurm knows only by name.
pub(super) const FIELDS: [(char, &str, &[&str]); 25] = [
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

/// The letter of the field with this name.
pub(super) fn letter_of(name: &str) -> Result<char> {
    let known = FIELDS.iter().find(|(.., names)| names.contains(&&*name.trim().to_ascii_lowercase()));
    known.map(|(letter, ..)| *letter).with_context(|| format!("the field `{name}` is not supported"))
}

/// A job's state in Slurm's words: the full name, and its abbreviation.
pub(super) fn state(job: &Job) -> [&'static str; 2] {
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

/// A duration as Slurm prints it: `[DAYS-]HH:MM:SS`.
pub(super) fn clock(Number(seconds): Number) -> String {
    let seconds = seconds as u64;
    let days = if seconds >= 86_400 { format!("{}-", seconds / 86_400) } else { String::new() };
    format!("{days}{:02}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
}

/// Works out the values of jobs' fields. It caches users' names by uid, to look each one up only once.
#[derive(Default)]
pub(super) struct Fields(BTreeMap<u32, String>);

impl Fields {
    pub(super) fn value(&mut self, job: &Job, letter: char) -> String {
        let time = |time: Option<Number>| {
            time.map_or("Unknown".into(), |time| print::local_second(time).replace(' ', "T"))
        };
        let reason = job.reason.as_deref().unwrap_or("None");
        let amount = |kind| or_blank(job.size.get(kind).map(|amount| amount.0));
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
            // Slurm prints `STATUS:SIGNAL`. berth, like a shell, reports a fatal signal as 128 plus its
            // number.
            '=' => match job.exit_code.unwrap_or(0) {
                code @ 129..=192 => format!("0:{}", code - 128),
                code => format!("{code}:0"),
            },
            '+' => clock(job.cpu_time.unwrap_or_default()),
            _ => String::new(),
        }
    }
}
