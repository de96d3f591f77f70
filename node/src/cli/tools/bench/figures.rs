//! The figures that one measure of `berth bench` found, as a table or as JSON.

use std::io;
use std::time::Duration;

use berth_net::api::measurements::Histogram;
use berth_sched::policy::QueuePolicy;
use serde::Serialize;

use super::Measure;
use crate::cli::common::print;
use crate::cli::common::print::{or_blank, word};

/// One measure's results. A field is `None` if it does not apply to that measure.
#[derive(Serialize)]
pub(super) struct Figures {
    pub(super) measure: Measure,
    pub(super) simulated: bool,
    pub(super) jobs: u64,
    /// `rate` is jobs finished per second, `against_xargs` is that rate divided by the rate of `xargs`, and
    /// `submit_rate` is jobs submitted per second.
    pub(super) rate: Option<f64>,
    pub(super) against_xargs: Option<f64>,
    pub(super) submit_rate: Option<f64>,
    /// The time of one job in `idle`, of one submission in `cycle`, of one takeover in `failover`, from a
    /// release to the next start in `busy`, and from the kill until 99% of the jobs have finished in `orders`.
    pub(super) latency_ms: Option<Percentiles>,
    /// The memory of the server that used the most, at the end and at its peak.
    pub(super) memory_mib: Option<Memory>,
    /// The processor time of all servers together, divided by the number of jobs.
    pub(super) server_cpu_us_per_job: Option<f64>,
    pub(super) elections: Option<u64>,
    /// In `orders`, the time from the kill until the new leader has committed a command.
    pub(super) takeover_ms: Option<Percentiles>,
    #[serde(flatten)]
    pub(super) busy: Option<Busy>,
}

/// The figures that only `busy` has.
#[derive(Serialize)]
pub(super) struct Busy {
    pub(super) policy: QueuePolicy,
    pub(super) leader_cpu_us_per_start: Option<f64>,
    /// The mean fraction of the cores that were allocated.
    pub(super) utilisation: f64,
    /// The fraction of the starts for which the rack shards found the resources.
    pub(super) placed_by_shards: Option<f64>,
    /// For each job that started, the time since the first change that its pass took in. The end of a wide job counts
    /// here once for each of the many jobs that take its place.
    pub(super) each_start_ms: Option<Percentiles>,
    pub(super) pass_ms: Option<Percentiles>,
}

#[derive(Serialize)]
pub(super) struct Percentiles {
    p50: f64,
    p90: f64,
    p99: f64,
    max: f64,
}

#[derive(Serialize)]
pub(super) struct Memory {
    pub(super) last: u64,
    pub(super) peak: u64,
}

impl Figures {
    pub(super) fn new(measure: Measure, jobs: u64) -> Self {
        Self {
            measure,
            simulated: false,
            jobs,
            rate: None,
            against_xargs: None,
            submit_rate: None,
            latency_ms: None,
            memory_mib: None,
            server_cpu_us_per_job: None,
            elections: None,
            takeover_ms: None,
            busy: None,
        }
    }
}

impl Percentiles {
    pub(super) fn of(mut times: Vec<Duration>) -> Option<Self> {
        times.sort_unstable();
        let at = |percent: usize| {
            Some(times.get((times.len() * percent).div_ceil(100).checked_sub(1)?)?.as_secs_f64() * 1e3)
        };
        Some(Self { p50: at(50)?, p90: at(90)?, p99: at(99)?, max: at(100)? })
    }

    /// Each figure is the upper bound of its bucket.
    pub(super) fn of_histogram(histogram: &Histogram) -> Option<Self> {
        let at = |percent| Some(histogram.percentile(percent)? * 1e3);
        Some(Self { p50: at(50)?, p90: at(90)?, p99: at(99)?, max: at(100)? })
    }
}

fn cell(percentiles: Option<&Percentiles>) -> String {
    or_blank(
        percentiles.map(|Percentiles { p50, p90, p99, max }| format!("{p50:.1}/{p90:.1}/{p99:.1}/{max:.1}")),
    )
}

fn whole(value: Option<f64>) -> String {
    or_blank(value.map(f64::round))
}

pub(super) fn table(all: &[Figures]) -> io::Result<()> {
    let rows = all.iter().map(|figures| {
        [
            figures
                .busy
                .as_ref()
                .map_or_else(|| word(figures.measure), |busy| format!("busy, {}", busy.policy)),
            figures.jobs.to_string(),
            whole(figures.rate),
            or_blank(figures.against_xargs.map(|ratio| format!("{ratio:.2}x"))),
            whole(figures.submit_rate),
            cell(figures.latency_ms.as_ref()),
            or_blank(figures.memory_mib.as_ref().map(|Memory { last, peak }| format!("{last}/{peak}"))),
            whole(figures.server_cpu_us_per_job),
            or_blank(figures.elections),
        ]
    });
    let header = [
        "MEASURE",
        "JOBS",
        "JOBS/S",
        "OF XARGS",
        "SUBMITS/S",
        "MS P50/P90/P99/MAX",
        "MiB LAST/PEAK",
        "CPU µS/JOB",
        "ELECTIONS",
    ];
    print::table(header, rows)?;
    for takeover in all.iter().filter_map(|figures| figures.takeover_ms.as_ref()) {
        print::line(format_args!("\nThe takeover in `orders` took {} ms.", cell(Some(takeover))))?;
    }
    busy_table(all)
}

/// Prints what only `busy` has, with a row for each policy.
fn busy_table(all: &[Figures]) -> io::Result<()> {
    let percent = |fraction: f64| format!("{:.1}%", 100.0 * fraction);
    let mut rows = Vec::new();
    for (figures, busy) in all.iter().filter_map(|figures| Some((figures, figures.busy.as_ref()?))) {
        rows.push([
            busy.policy.to_string(),
            cell(figures.latency_ms.as_ref()),
            cell(busy.each_start_ms.as_ref()),
            cell(busy.pass_ms.as_ref()),
            whole(busy.leader_cpu_us_per_start),
            percent(busy.utilisation),
            or_blank(busy.placed_by_shards.map(percent)),
        ]);
    }
    if rows.is_empty() {
        return Ok(());
    }
    print::line("")?;
    print::table(
        [
            "POLICY",
            "RELEASE TO NEXT START, MS",
            "TO EACH START, MS",
            "PASS, MS",
            "LEADER µS/START",
            "UTILISATION",
            "BY SHARDS",
        ],
        rows,
    )
}
