//! The Standard Workload Format: a header of `;` comments, then one row of 18 numbers for each job.

use std::fmt::Write;

use crate::job::Uid;
use crate::text;
use crate::text::ParseError;

const MAX_UNPACKED: usize = 2 << 30;
/// No column is larger, so no sum of times overflows.
const MAX_NUMBER: f64 = 1e12;
const COLUMNS: usize = 18;
/// A replay reads up to this column. Later ones may be missing.
const NEEDED: usize = 9;

#[derive(Debug, Default)]
pub struct Trace {
    /// From the header.
    pub processors: Option<u32>,
    lines: Vec<Line>,
}

/// The columns that a replay uses, as they stand.
#[derive(Clone, Copy, Debug)]
struct Line {
    job: f64,
    submit: f64,
    run: f64,
    given: f64,
    asked: f64,
    limit: f64,
    user: f64,
}

/// A job that can be replayed. Times are in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub job: i64,
    pub user: Uid,
    pub submit: u64,
    pub run: u64,
    pub limit: u64,
    pub size: u32,
}

impl Trace {
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let text = text::decode_up_to(bytes, MAX_UNPACKED)?;
        let mut trace = Self::default();
        let mut nodes = None;
        let lines = text.split('\n').flat_map(|line| line.strip_suffix('\r').unwrap_or(line).split('\r'));
        for (number, line) in (1..).zip(lines) {
            let (data, comment) = line.split_once(';').unwrap_or((line, ""));
            trace.processors = trace.processors.or_else(|| header(comment, "MaxProcs"));
            nodes = nodes.or_else(|| header(comment, "MaxNodes"));
            if !data.trim().is_empty() {
                let mistake = |(column, message)| ParseError { at: Some((number, column)), message };
                trace.lines.push(Line::parse(data).map_err(mistake)?);
            }
        }
        if trace.lines.is_empty() {
            Err("the trace has no jobs".to_owned().into())
        } else {
            Ok(Self { processors: trace.processors.or(nodes), ..trace })
        }
    }

    /// How many rows ask for no time. Each is taken to ask for the time that it took.
    pub fn without_limit(&self) -> usize {
        self.lines.iter().filter(|line| line.limit <= 0.0 && line.run > 0.0).count()
    }

    /// The jobs that a machine of this size can replay, in order of submission, and how many it cannot.
    /// If `exact`, each asks for just the time that it takes.
    pub fn rows(&self, processors: u64, exact: bool) -> (Vec<Row>, usize) {
        let millis = |seconds: f64| (seconds * 1000.0).round() as u64;
        let row = |&Line { job, submit, run, given, asked, limit, user }: &Line| {
            let limit = if limit > 0.0 { limit } else { run };
            let size = if asked > 0.0 { asked } else { given }.ceil();
            let run = millis(run.min(limit));
            (size > 0.0 && run > 0 && submit >= 0.0 && given.max(asked) <= processors as f64).then(|| Row {
                job: job as i64,
                user: Uid(user as u32),
                submit: millis(submit),
                run,
                limit: if exact { run } else { millis(limit) },
                size: size as u32,
            })
        };
        let mut rows: Vec<Row> = self.lines.iter().filter_map(row).collect();
        rows.sort_by_key(|row| (row.submit, row.job));
        let skipped = self.lines.len() - rows.len();
        (rows, skipped)
    }
}

fn header(comment: &str, name: &str) -> Option<u32> {
    let (key, value) = comment.split_once(':')?;
    key.trim_start_matches(';').trim().eq_ignore_ascii_case(name).then_some(())?;
    value.split_whitespace().next()?.parse().ok().filter(|&count| count > 0)
}

impl Line {
    /// A mistake comes with its position in the line.
    fn parse(data: &str) -> Result<Self, (usize, String)> {
        let mut numbers = [-1.0; COLUMNS];
        let mut count = 0;
        for field in data.split_whitespace() {
            let at = || data[..field.as_ptr().addr() - data.as_ptr().addr()].chars().count() + 1;
            let slot = numbers
                .get_mut(count)
                .ok_or_else(|| (at(), format!("a row has {COLUMNS} fields, and this has more")))?;
            count += 1;
            match field.parse::<f64>().ok().filter(|number| number.abs() < MAX_NUMBER) {
                Some(number) => *slot = number,
                // Some sites leave names in the columns for the user, the group and the program.
                None if count > NEEDED => {}
                None => {
                    let field: String = field.chars().take(40).collect();
                    return Err((
                        at(),
                        format!("field {count}, {field:?}, is not a number below {MAX_NUMBER:e}"),
                    ));
                }
            }
        }
        if count < NEEDED {
            let message =
                format!("a row needs at least {NEEDED} of its {COLUMNS} fields, and this has {count}");
            return Err((data.trim_end().chars().count() + 1, message));
        }
        let [job, submit, _, run, given, _, _, asked, limit, _, _, user, ..] = numbers;
        Ok(Self { job, submit, run, given, asked, limit, user })
    }
}

/// A job of a cluster's own history.
#[derive(Clone, Copy, Debug)]
pub struct Past<'a> {
    pub row: Row,
    pub wait: u64,
    /// The format's code: 1 completed, 0 failed, 5 canceled.
    pub status: u8,
    pub queue: &'a str,
}

/// Times count from the first submission, in whole seconds, and every job takes at least one.
pub fn write(jobs: &[Past<'_>], processors: u64) -> String {
    let epoch = jobs.iter().map(|job| job.row.submit).min().unwrap_or(0) / 1000;
    let mut queues: Vec<&str> = jobs.iter().map(|job| job.queue).collect();
    queues.sort_unstable();
    queues.dedup();
    let mut text =
        format!("; Version: 2.2\n; Computer: berth\n; UnixStartTime: {epoch}\n; MaxJobs: {}\n", jobs.len());
    let _ = writeln!(text, "; MaxProcs: {processors}");
    (1..).zip(&queues).for_each(|(number, name): (u32, _)| _ = writeln!(text, "; Queue: {number} {name}"));
    for &Past { row: Row { job, user: Uid(user), submit, run, limit, size }, wait, status, queue } in jobs {
        let [run, limit] = [run, limit].map(|millis| millis.div_ceil(1000).max(1));
        let submit = submit / 1000 - epoch;
        let wait = wait / 1000;
        let queue = queues.partition_point(|name| *name < queue) + 1;
        let _ = writeln!(
            text,
            "{job} {submit} {wait} {run} {size} -1 -1 {size} {limit} -1 {status} {user} -1 -1 {queue} -1 -1 -1"
        );
    }
    text
}
