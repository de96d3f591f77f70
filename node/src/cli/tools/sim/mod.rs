//! `berth sim`: replays a job log under one queue policy or several, and prints the waits and the
//! utilisation. The replay itself is in `sched/src/sim`.

mod plot;
mod report;

use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use berth_sched::formats::swf::Trace;
use berth_sched::job::OnNodeLoss;
use berth_sched::policy::{QueuePolicy, Settings};
use berth_sched::sim::{Faults, Replay, ReplayCluster, ReplayedJob, parse_fault_log, replay};
use berth_server::graph_file::read_cluster_graph;
use clap::{Args, value_parser};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::cli::common::files::read_file;
use crate::cli::common::print::say;
use crate::cli::common::{Format, print, words};

const MAX_TRACE_MIB: u64 = 2048;
const MAX_PROCESSORS: u32 = 1 << 20;

#[derive(Args)]
#[command(
    after_help = "Example:\n  berth sim log.swf.gz --policy fcfs,easy,conservative --report report.html"
)]
pub(crate) struct Sim {
    /// A job log in Standard Workload Format, gzipped or not
    trace: PathBuf,
    /// fcfs, easy, hybrid, conservative or adaptive; several are compared
    #[arg(long = "policy", value_name = "POLICY,...", value_delimiter = ',', default_value = "easy")]
    policies: Vec<QueuePolicy>,
    /// The number of one-core nodes [default: the trace's MaxProcs]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_PROCESSORS.into()))]
    procs: Option<u32>,
    /// Replay on this machine instead; a job gets its cores wherever they are free
    #[arg(long, value_name = "FILE", conflicts_with = "procs")]
    resources: Option<PathBuf>,
    /// Let each job ask for exactly the time that it takes
    #[arg(long)]
    exact: bool,
    /// Replay node faults too, from a CSV file with the columns time, node and state (down or up)
    #[arg(long, value_name = "FILE")]
    faults: Option<PathBuf>,
    /// What every job does when it loses a node: fail, requeue or replace [default: fail, or replace with --spares]
    #[arg(long, value_name = "MODE", requires = "faults")]
    on_node_loss: Option<OnNodeLoss>,
    /// How many spare nodes every job holds
    #[arg(long, value_name = "NODES", requires = "faults")]
    spares: Option<u32>,
    /// Change a queue setting, as in queue.fair_share=1d
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = setting)]
    settings: Vec<(String, String)>,
    /// Write `JOB START` lines here; for one policy only
    #[arg(long, value_name = "FILE")]
    starts: Option<PathBuf>,
    /// Write a page with plots here
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

fn setting(text: &str) -> Result<(String, String), String> {
    let pair = words::pair(text)?;
    if ["policy", "queue.policy"].contains(&pair.0.trim()) {
        return Err("give the policy with --policy".into());
    }
    Settings::default().with(std::slice::from_ref(&pair)).map(|_| pair)
}

/// The result of the replay under one policy. Times are in seconds.
#[derive(Serialize)]
struct Outcome {
    policy: QueuePolicy,
    jobs: usize,
    skipped: usize,
    processors: u64,
    mean_wait: f64,
    median_wait: f64,
    p95_wait: f64,
    max_wait: f64,
    mean_bounded_slowdown: f64,
    /// The time from the first submission until the last job ended.
    makespan: f64,
    utilisation: f64,
    /// The number of times that a job lost at least one node.
    interruptions: u64,
    /// How many jobs ended for a lost node, with work left.
    given_up: usize,
    /// For how long the other jobs waited for nodes after their interruptions, in all.
    time_lost: f64,
    /// The fraction of the starts for which the rack shards found the resources.
    placed_by_shards: f64,
    /// The replayed jobs, in order of submission.
    #[serde(skip)]
    runs: Vec<ReplayedJob>,
}

const COLUMNS: [&str; 7] = [
    "POLICY",
    "MEAN WAIT (s)",
    "MEDIAN (s)",
    "95% (s)",
    "LONGEST (s)",
    "MEAN BOUNDED SLOWDOWN",
    "UTILISATION",
];

impl Outcome {
    /// Sums up a replay, which must have some jobs.
    fn new(policy: QueuePolicy, replay: Replay, skipped: usize, processors: u64) -> Self {
        let Replay { jobs: runs, placed_by_shards } = replay;
        let mut waits: Vec<u64> = runs.iter().map(ReplayedJob::wait).collect();
        waits.sort_unstable();
        let wait_at =
            |part: f64| waits[((waits.len() as f64 * part).ceil() as usize).max(1) - 1] as f64 / 1000.0;
        let sum = |each: fn(&ReplayedJob) -> f64| runs.iter().map(each).sum::<f64>();
        let span = (runs.iter().map(ReplayedJob::end).max().unwrap_or(0) - runs[0].row.submit) as f64;
        Self {
            policy,
            jobs: runs.len(),
            placed_by_shards,
            skipped,
            processors,
            mean_wait: sum(|run| run.wait() as f64) / 1000.0 / runs.len() as f64,
            median_wait: wait_at(0.5),
            p95_wait: wait_at(0.95),
            max_wait: wait_at(1.0),
            mean_bounded_slowdown: sum(ReplayedJob::bounded_slowdown) / runs.len() as f64,
            makespan: span / 1000.0,
            interruptions: runs.iter().map(|run| u64::from(run.interruptions)).sum(),
            given_up: runs.iter().filter(|run| run.is_given_up).count(),
            time_lost: sum(|run| (run.end - run.start).saturating_sub(run.row.runtime) as f64) / 1000.0,
            utilisation: sum(|run| run.row.runtime.min(run.end - run.start) as f64 * f64::from(run.row.size))
                / span
                / processors as f64,
            runs,
        }
    }

    fn cells(&self) -> [String; 7] {
        let [median, p95, longest] =
            [self.median_wait, self.p95_wait, self.max_wait].map(|wait| format!("{wait:.0}"));
        let [mean, slowdown] = [self.mean_wait, self.mean_bounded_slowdown].map(|mean| format!("{mean:.2}"));
        [
            self.policy.to_string(),
            mean,
            median,
            p95,
            longest,
            slowdown,
            format!("{:.1}%", 100.0 * self.utilisation),
        ]
    }

    fn headline(&self) -> String {
        format!("{} jobs on {} processors; {} skipped", self.jobs, self.processors, self.skipped)
    }

    fn starts(&self) -> String {
        let mut starts: Vec<_> = self.runs.iter().map(|run| (run.row.job, run.start)).collect();
        starts.sort_unstable();
        starts.into_iter().fold(String::new(), |mut text, (job, start)| {
            let _ = writeln!(text, "{job} {}", start as f64 / 1000.0);
            text
        })
    }
}

impl Sim {
    fn read_faults(&self) -> Result<Option<Faults>> {
        let Some(path) = &self.faults else { return Ok(None) };
        let events = parse_fault_log(&read_file(path, MAX_TRACE_MIB)?)
            .map_err(|why| anyhow!("{}: {why}", path.display()))?;
        let spares = self.spares.unwrap_or(0);
        let on_node_loss =
            self.on_node_loss.unwrap_or(if spares > 0 { OnNodeLoss::Replace } else { OnNodeLoss::Fail });
        ensure!(spares == 0 || on_node_loss == OnNodeLoss::Replace, "--spares needs --on-node-loss replace");
        Ok(Some(Faults { events, on_node_loss, spares }))
    }

    pub(crate) fn run(self) -> Result<()> {
        ensure!(
            self.starts.is_none() || self.policies.len() == 1,
            "--starts writes one schedule; give one --policy"
        );
        let name = self.trace.display().to_string();
        let trace = Trace::parse(&read_file(&self.trace, MAX_TRACE_MIB)?).with_context(|| name.clone())?;
        // Check the output files first, so that a long replay neither ends in a mistyped path nor overwrites
        // its own input.
        for path in self.starts.iter().chain(&self.report) {
            let is_input = |input: &PathBuf| {
                path.canonicalize().is_ok_and(|path| input.canonicalize().ok() == Some(path))
            };
            ensure!(
                !self.resources.iter().chain(&self.faults).chain([&self.trace]).any(is_input),
                "{} is an input; write elsewhere",
                path.display()
            );
            written(path, std::fs::File::options().create(true).append(true).open(path).map(drop))?;
        }
        let faults = self.read_faults()?;
        let bench = match (&self.resources, self.procs.or(trace.processors)) {
            (Some(path), _) => ReplayCluster::of(read_cluster_graph(path)?),
            (None, Some(nodes @ ..=MAX_PROCESSORS)) => {
                ReplayCluster::flat(nodes).map_err(|why| anyhow!(why))?
            }
            (None, Some(_)) => {
                bail!("a replay may have {MAX_PROCESSORS} processors; give --procs or --resources")
            }
            (None, None) => bail!("{name} has no `; MaxProcs:` line; give --procs or --resources"),
        };
        let (rows, skipped) = trace.jobs(bench.cores, self.exact);
        ensure!(
            !rows.is_empty(),
            "none of the {skipped} jobs in {name} can be replayed on {} processors",
            bench.cores
        );
        if let count @ 1.. = trace.without_limit() {
            say(format_args!("rows with no time asked, which are taken to ask for their run time: {count}"));
        }

        let style = ProgressStyle::with_template("{msg:12} {wide_bar} {pos}/{len} jobs, {eta} left")?;
        let mut outcomes = Vec::new();
        for &policy in &self.policies {
            let bar = ProgressBar::new(rows.len() as u64)
                .with_style(style.clone())
                .with_message(policy.to_string());
            let runs = replay(&rows, &bench, policy, &self.settings, faults.as_ref(), |started| {
                bar.set_position(started as u64)
            });
            bar.finish_and_clear();
            outcomes.push(Outcome::new(policy, runs.map_err(|why| anyhow!(why))?, skipped, bench.cores));
        }
        if let Some(path) = &self.starts {
            written(path, std::fs::write(path, outcomes[0].starts()))?;
        }
        if let Some(path) = &self.report {
            let title = self.trace.file_name().unwrap_or_default().to_string_lossy();
            written(path, std::fs::write(path, report::page(&title, &outcomes)))?;
        }
        if self.format.json {
            return Ok(print::json(&outcomes)?);
        }
        print::line(outcomes[0].headline())?;
        print::table(COLUMNS, outcomes.iter().map(Outcome::cells))?;
        if faults.is_some() {
            let row = |outcome: &Outcome| {
                [
                    outcome.policy.to_string(),
                    outcome.interruptions.to_string(),
                    outcome.given_up.to_string(),
                    format!("{:.0}", outcome.time_lost),
                ]
            };
            print::line("")?;
            print::table(
                ["POLICY", "INTERRUPTIONS", "JOBS GIVEN UP", "WAITED FOR NODES (s)"],
                outcomes.iter().map(row),
            )?;
        }
        Ok(())
    }
}

fn written(path: &Path, result: std::io::Result<()>) -> Result<()> {
    result.with_context(|| format!("cannot write {}", path.display()))
}
