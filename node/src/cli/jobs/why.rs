//! `berth why`, and the printing of forecasts, which `--dry-run` and `berth allocation match` use too.

use anyhow::Result;
use berth_net::api::view::{Forecast, Number, Shortage};
use berth_net::{Client, api};
use berth_sched::job::{JobRef, ReasonCode, State};
use berth_sched::text::hostlist::compress;
use clap::Args;

use crate::cli::common::print::{amount, amounts, duration, joined, local_second, or_blank};
use crate::cli::common::{Format, print};

#[derive(Args)]
pub(crate) struct Why {
    id: JobRef,
    #[command(flatten)]
    format: Format,
}

impl Why {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        Ok(show(&self.id.to_string(), client.call(&api::jobs::Why(self.id)).await?, self.format)?)
    }
}

/// Prints why a job waits, and when and where it should start. `job` is its id, or is empty for a dry run.
pub(crate) fn show(job: &str, forecast: Forecast, format: Format) -> std::io::Result<()> {
    if format.json {
        return print::json(&forecast);
    }
    let short = |Shortage { kind, needed, free }: &Shortage| {
        format!("needs {}, and the machine has {} free", amount(kind, *needed), amount(kind, *free))
    };
    let mut shortage = forecast.shortages.iter().map(short).collect::<Vec<_>>().join("; ");
    if shortage.is_empty() && forecast.reason_code == Some(ReasonCode::Resources) {
        shortage = "enough is free in all, but not where the job needs it together".into();
    }
    print::facts([
        ("job", job.to_owned()),
        ("state", if job.is_empty() { String::new() } else { forecast.state.to_string() }),
        ("reason", or_blank(forecast.reason.as_ref())),
        ("short of", shortage),
        ("held by", jobs(&forecast.blocked_by)),
        ("after", jobs(&forecast.ahead)),
        ("preempts", jobs(&forecast.victims)),
        ("start", start(&forecast)),
        ("likely start", likely_start(&forecast)),
        ("nodes", compress(&forecast.nodes)),
        ("resources", amounts(&forecast.resources)),
    ])
}

/// Names some jobs, and only counts those beyond the first 20.
fn jobs(ids: &[impl ToString]) -> String {
    match ids.len() {
        0 => String::new(),
        1 => format!("job {}", joined(ids)),
        2..=20 => format!("jobs {}", joined(ids)),
        count => format!("jobs {} and {} more", joined(&ids[..20]), count - 20),
    }
}

/// When a waiting job will probably start, in words. It is empty if the policy has no such estimate.
fn likely_start(forecast: &Forecast) -> String {
    let is_waiting = forecast.state <= State::Pending && forecast.reason.is_some();
    or_blank(forecast.likely_start.filter(|_| is_waiting).map(|start| future_start(forecast, start)))
}

fn future_start(forecast: &Forecast, start: Number) -> String {
    let now = berth_net::now().0 as f64 / 1000.0;
    let wait = duration(Number((start.0 - now).round().max(0.0)));
    let caveat = if forecast.start_is_earliest { " at the earliest" } else { "" };
    format!("{}, in {wait}{caveat}", local_second(start))
}

/// When the job started or should start, in words.
fn start(forecast: &Forecast) -> String {
    match forecast.start {
        Some(start) if forecast.state > State::Pending => local_second(start),
        Some(_) if forecast.reason.is_none() && forecast.victims.is_empty() => "now".into(),
        Some(start) => future_start(forecast, start),
        None if forecast.state > State::Pending => String::new(),
        None if forecast.nodes.is_empty() => "unknown".into(),
        None => "unknown: a job in its way has no time limit".into(),
    }
}
