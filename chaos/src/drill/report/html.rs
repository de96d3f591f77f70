//! Renders drills' reports as one HTML page, which has no scripts and loads no other files.

use html_escape::encode_text_minimal;

use super::{Event, EventKind};
use crate::checker::Check;
use crate::drill::Report;

/// The width of the chart's time axis, in SVG units.
const WIDTH: f64 = 900.0;
const MAX_TICKS: f64 = 12.0;

/// The page for these reports: a table with a row for each drill, and then a section for each.
pub fn page(reports: &[Report]) -> String {
    let passed = reports.iter().filter(|report| report.passed).count();
    format!(
        include_str!("page.html"),
        style = include_str!("page.css"),
        headline = format!("{passed} of {} passed", reports.len()),
        rows = reports.iter().map(row).collect::<String>(),
        sections = reports.iter().map(section).collect::<String>(),
    )
}

/// A word in bold, coloured as good or bad.
fn coloured(word: &str, is_good: bool) -> String {
    format!(r#"<b class="{}">{word}</b>"#, if is_good { "good" } else { "bad" })
}

fn row(report @ Report { name, summary, .. }: &Report) -> String {
    let verdict = coloured(report.verdict(), report.passed);
    let longest = report
        .without_service
        .as_ref()
        .map(|percentiles| format!("{} ms", percentiles.max))
        .unwrap_or_default();
    format!(r##"<tr><td><a href="#{name}">{name}</a><td>{summary}<td class="number">{longest}<td>{verdict}"##)
}

fn section(report @ Report { name, summary, .. }: &Report) -> String {
    let check = |check: &Check| {
        let violations: String = check
            .shown_violations()
            .iter()
            .map(|text| format!("<li>{}", encode_text_minimal(text)))
            .collect();
        format!(
            "<tr><td>{}<td>{}<ul>{violations}</ul>",
            coloured(check.word(), violations.is_empty()),
            check.promise
        )
    };
    let event = |Event { time, kind, text }: &Event| {
        format!(
            r#"<tr><td class="number">{time:.3} s<td class="{0}">{0}<td>{1}"#,
            kind.word(),
            encode_text_minimal(text)
        )
    };
    format!(
        r#"<h2 id="{name}">{name}</h2><p>{summary}{seed}</p><div>{verdict}: {conclusion}</div>{chart}
<details{open}><summary>Timeline and checks</summary><table>{timeline}</table><table>{checks}</table></details>
"#,
        seed = report.seed.map(|seed| format!("; seed {seed}")).unwrap_or_default(),
        verdict = coloured(report.verdict(), report.passed),
        conclusion = encode_text_minimal(&report.conclusion()),
        chart = chart(report),
        open = if report.passed && report.outages.len() > 1 { "" } else { " open" },
        timeline = report.timeline.iter().map(event).collect::<String>(),
        checks = report.checks.iter().map(check).collect::<String>(),
    )
}

/// An SVG chart with a stroke for each acknowledged write, the faults and repairs above, and the seconds
/// below.
fn chart(report: &Report) -> String {
    let span = report.seconds.max(1.0);
    let x = |time: f64| (time / span * WIDTH * 10.0).round() / 10.0;
    let writes: String = report.writes.iter().map(|&time| format!("M{} 16v28", x(time))).collect();
    let mut shapes = String::new();
    for outage in &report.outages {
        let left = x(outage.time);
        let millis = outage.millis;
        let width = x(millis as f64 / 1000.0);
        shapes += &format!(
            r#"<rect class="outage" x="{left}" y="16" width="{width}" height="28"><title>{millis} ms</title></rect>"#
        );
    }
    for event in
        report.timeline.iter().filter(|event| matches!(event.kind, EventKind::Fault | EventKind::Repair))
    {
        let class = event.kind.word();
        let at = x(event.time);
        let text = encode_text_minimal(&event.text);
        shapes += &format!(r#"<path class="{class}" d="M{at} 14l-5-11h10z"><title>{text}</title></path>"#);
    }
    // The ticks are 1, 2, 5, 10, 20, 50 or more seconds apart: the smallest interval that gives few enough.
    let mut intervals = (0..).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)));
    let interval = intervals.find(|interval| span / interval <= MAX_TICKS).unwrap_or(span);
    for time in (0..).map(|tick| f64::from(tick) * interval).take_while(|&time| time <= span) {
        shapes += &format!(r#"<text x="{}" y="60">{time} s</text>"#, x(time));
    }
    format!(
        r#"<svg viewBox="-15 0 {} 66" role="img" aria-label="Writes over time"><path class="write" d="{writes}"/>{shapes}</svg>"#,
        WIDTH + 30.0
    )
}
