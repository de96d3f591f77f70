//! The report of `berth sim`: one HTML page, with no scripts and nothing to fetch.

use std::collections::{BTreeMap, BTreeSet};

use berth_sched::sim::ReplayedJob;

use super::plot::{Axis, Plot};
use super::{COLUMNS, Outcome};

/// How many points each line plot has.
const STEPS: usize = 160;
/// The plots of the schedule show only the shortest period in which this many jobs arrive.
const SHOWN_JOBS: usize = 400;
/// The colour classes of jobs in the schedule: the wait in seconds below which each applies, and its label.
const WAIT_CLASSES: [(f64, &str); 4] = [
    (60.0, "under a minute"),
    (3600.0, "under an hour"),
    (86_400.0, "under a day"),
    (f64::INFINITY, "longer"),
];

pub(super) fn page(title: &str, outcomes: &[Outcome]) -> String {
    let title = html_escape::encode_text_minimal(title);
    let cells = |tag: &str, cells: [String; 7]| {
        format!("<tr>{}</tr>", cells.map(|cell| format!("<{tag}>{cell}</{tag}>")).concat())
    };
    let header = cells("th", COLUMNS.map(str::to_lowercase));
    let rows: String = outcomes.iter().map(|outcome| cells("td", outcome.cells())).collect();
    let key = |class: String, name: &str| format!(r#"<span class="{class}"><i></i>{name}</span>"#);
    let policies: String = outcomes
        .iter()
        .map(|outcome| outcome.policy.to_string())
        .map(|name| key(name.clone(), &name))
        .collect();
    let waits: String = (0..)
        .zip(WAIT_CLASSES)
        .map(|(class, (_, name)): (u8, _)| key(format!("wait{class}"), name))
        .collect();
    let period = busiest_period(&outcomes[0].runs);
    let schedules: String = outcomes
        .iter()
        .map(|outcome| format!("<h3>{}</h3>{}", outcome.policy, schedule(outcome, period)))
        .collect();
    format!(
        include_str!("report.html"),
        style = include_str!("report.css"),
        title = title,
        headline = outcomes[0].headline(),
        table = header + &rows,
        policies = policies,
        utilisation = utilisation(outcomes),
        wait_over_time = wait_over_time(outcomes),
        wait_distribution = wait_distribution(outcomes),
        waits = waits,
        schedules = schedules,
    )
}

/// A time of the replay, in seconds since the first submission.
fn since_first(runs: &[ReplayedJob], time: u64) -> f64 {
    (time - runs[0].row.submit) as f64 / 1000.0
}

fn span(outcomes: &[Outcome]) -> f64 {
    outcomes.iter().map(|outcome| outcome.makespan).fold(0.0, f64::max)
}

fn utilisation(outcomes: &[Outcome]) -> String {
    let step = span(outcomes) / STEPS as f64;
    let mut plot = Plot::new(Axis::time(0.0, span(outcomes)), Axis::linear(0.0, 100.0, 1.0, "%"));
    for Outcome { policy, runs, processors, .. } in outcomes {
        let mut busy = [0.0; STEPS];
        for run in runs {
            let [start, end] = [run.start, run.end()].map(|time| since_first(runs, time) / step);
            for (position, busy) in busy.iter_mut().enumerate().take(end.ceil() as usize).skip(start as usize)
            {
                *busy +=
                    f64::from(run.row.size) * (end.min(position as f64 + 1.0) - start.max(position as f64));
            }
        }
        let points = (0..)
            .zip(busy)
            .map(|(at, busy)| ((f64::from(at) + 0.5) * step, 100.0 * busy / *processors as f64));
        plot.line(&policy.to_string(), points);
    }
    plot.svg("Utilisation over time")
}

/// Waits range from nothing to weeks, so they are plotted as `log10(1 + seconds)`.
fn wait_scale(seconds: f64) -> f64 {
    (1.0 + seconds).log10()
}

fn wait_axis(outcomes: &[Outcome]) -> Axis {
    let longest = outcomes.iter().map(|outcome| outcome.max_wait).fold(60.0, f64::max);
    let marks =
        [(0.0, "0"), (10.0, "10 s"), (60.0, "1 min"), (600.0, "10 min"), (3600.0, "1 h"), (21_600.0, "6 h")];
    let marks = marks.into_iter().chain([(86_400.0, "1 d"), (604_800.0, "7 d"), (2_592_000.0, "30 d")]);
    let ticks =
        marks.filter(|(wait, _)| *wait <= longest).map(|(wait, text)| (wait_scale(wait), text.to_owned()));
    Axis { from: 0.0, to: wait_scale(longest), ticks: ticks.collect() }
}

fn wait_over_time(outcomes: &[Outcome]) -> String {
    let step = span(outcomes) / STEPS as f64;
    let mut plot = Plot::new(Axis::time(0.0, span(outcomes)), wait_axis(outcomes));
    for Outcome { policy, runs, .. } in outcomes {
        let position = |run: &ReplayedJob| (since_first(runs, run.row.submit) / step).floor();
        let point = |alike: &[ReplayedJob]| {
            let mean = alike.iter().map(|run| run.wait() as f64 / 1000.0).sum::<f64>() / alike.len() as f64;
            ((position(&alike[0]) + 0.5) * step, wait_scale(mean))
        };
        plot.line(&policy.to_string(), runs.chunk_by(|a, b| position(a) == position(b)).map(point));
    }
    plot.svg("Mean wait by time of submission")
}

fn wait_distribution(outcomes: &[Outcome]) -> String {
    let widest = wait_axis(outcomes).to;
    let mut plot = Plot::new(wait_axis(outcomes), Axis::linear(0.0, 100.0, 1.0, "%"));
    for Outcome { policy, runs, .. } in outcomes {
        let mut waits: Vec<f64> = runs.iter().map(|run| wait_scale(run.wait() as f64 / 1000.0)).collect();
        waits.sort_by(f64::total_cmp);
        let point = |at: usize| {
            let most = widest * at as f64 / STEPS as f64;
            (most, 100.0 * waits.partition_point(|&wait| wait <= most) as f64 / waits.len() as f64)
        };
        plot.line(&policy.to_string(), (0..=STEPS).map(point));
    }
    plot.svg("Share of jobs that waited at most a given time")
}

/// The start and end of the period that the schedule plots show, or `None` if there are so few jobs that they
/// show everything. The period is lengthened if need be, so that most of its jobs would fit in it.
fn busiest_period(runs: &[ReplayedJob]) -> Option<(u64, u64)> {
    let length = |jobs: &&[ReplayedJob]| jobs[SHOWN_JOBS].row.submit - jobs[0].row.submit;
    let jobs = runs.windows(SHOWN_JOBS + 1).min_by_key(length)?;
    let work: u64 = jobs.iter().map(|run| run.row.runtime).sum();
    Some((jobs[0].row.submit, jobs[0].row.submit + length(&jobs).max(work / 40)))
}

/// Plots which processors each job had when. A job is drawn on the lowest processors that are free at its
/// start, whichever ones it really got.
fn schedule(
    Outcome { policy, runs, processors, makespan, .. }: &Outcome,
    period: Option<(u64, u64)>,
) -> String {
    let (from, to) = period.unwrap_or((runs[0].row.submit, runs[0].row.submit + (makespan * 1000.0) as u64));
    let x = Axis::time(since_first(runs, from), since_first(runs, to));
    let mut plot = Plot::new(x, Axis::linear(0.0, *processors as f64, 1.0, ""));
    let mut shown: Vec<&ReplayedJob> = runs.iter().filter(|run| run.start < to && run.end() > from).collect();
    shown.sort_by_key(|run| run.start);
    // Ranges of processors. `free` maps the first processor of each free range to its end, and `taken` has
    // each used range, ordered by when it comes free.
    let mut free = BTreeMap::from([(0, *processors)]);
    let mut taken = BTreeSet::<(u64, u64, u64)>::new();
    for run in shown {
        while let Some(&(_, first, end)) = taken.first().filter(|(until, ..)| *until <= run.start) {
            taken.pop_first();
            free.insert(first, end);
        }
        let mut wanted = u64::from(run.row.size);
        let mut ranges = Vec::<(u64, u64)>::new();
        while wanted > 0
            && let Some((first, end)) = free.pop_first()
        {
            let cut = end.min(first + wanted);
            if cut < end {
                free.insert(cut, end);
            }
            wanted -= cut - first;
            match ranges.last_mut().filter(|(_, end)| *end == first) {
                Some((_, end)) => *end = cut,
                None => ranges.push((first, cut)),
            }
        }
        taken.extend(ranges.iter().map(|&(first, end)| (run.end(), first, end)));
        let wait = run.wait() as f64 / 1000.0;
        let [start, end] = [run.start, run.end()].map(|time| since_first(runs, time));
        let class = WAIT_CLASSES.iter().take_while(|(below, _)| wait >= *below).count();
        let tip = format!(
            "job {}: {} processors, waited {wait:.0} s, ran {:.0} s",
            run.row.job,
            run.row.size,
            end - start
        );
        let corners = ranges.into_iter().map(|(low, high)| [(start, low as f64), (end, high as f64)]);
        plot.boxes(&format!("job wait{class}"), &tip, corners);
    }
    plot.svg(&format!("The schedule under {policy}"))
}
