//! The figures that one measure of `berth bench` found, as a table or as JSON.

use std::io;
use std::time::Duration;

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
    /// The time of one job in `idle`, of one submission in `cycle`, and of one takeover in `failover`.
    pub(super) latency_ms: Option<Percentiles>,
    /// The memory of the server that used the most, at the end and at its peak.
    pub(super) memory_mib: Option<Memory>,
    /// The processor time of all servers together, divided by the number of jobs.
    pub(super) server_cpu_us_per_job: Option<f64>,
    pub(super) elections: Option<u64>,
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
}

pub(super) fn table(all: &[Figures]) -> io::Result<()> {
    let whole = |value: Option<f64>| or_blank(value.map(f64::round));
    let rows = all.iter().map(|figures| {
        let latency = figures.latency_ms.as_ref();
        [
            word(figures.measure),
            figures.jobs.to_string(),
            whole(figures.rate),
            or_blank(figures.against_xargs.map(|ratio| format!("{ratio:.2}x"))),
            whole(figures.submit_rate),
            or_blank(
                latency
                    .map(|Percentiles { p50, p90, p99, max }| format!("{p50:.1}/{p90:.1}/{p99:.1}/{max:.1}")),
            ),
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
    print::table(header, rows)
}
