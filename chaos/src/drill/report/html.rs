//! Reports as one HTML page, with no scripts and nothing to fetch.

use super::{Event, Kind};
use crate::checker::Check;
use crate::drill::Report;

/// Of the chart, in its own units.
const WIDTH: f64 = 900.0;
const MAX_TICKS: f64 = 12.0;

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

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

fn mark(word: &str, is_good: bool) -> String {
    format!(r#"<b class="{}">{word}</b>"#, if is_good { "good" } else { "bad" })
}

fn row(report @ Report { name, summary, .. }: &Report) -> String {
    let verdict = mark(report.verdict(), report.passed);
    let longest =
        report.without_service.as_ref().map(|spread| format!("{} ms", spread.max)).unwrap_or_default();
    format!(r##"<tr><td><a href="#{name}">{name}</a><td>{summary}<td class="number">{longest}<td>{verdict}"##)
}

fn section(report @ Report { name, summary, .. }: &Report) -> String {
    let check = |check: &Check| {
        let violations: String =
            check.some_violations().map(|text| format!("<li>{}", escape(&text))).collect();
        format!(
            "<tr><td>{}<td>{}<ul>{violations}</ul>",
            mark(check.word(), violations.is_empty()),
            check.promise
        )
    };
    let event = |Event { time, kind, text }: &Event| {
        format!(r#"<tr><td class="number">{time:.3} s<td class="{0}">{0}<td>{1}"#, kind.word(), escape(text))
    };
    format!(
        r#"<h2 id="{name}">{name}</h2><p>{summary}{seed}</p><div>{verdict}: {conclusion}</div>{chart}
<details{open}><summary>Timeline and checks</summary><table>{timeline}</table><table>{checks}</table></details>
"#,
        seed = report.seed.map(|seed| format!("; seed {seed}")).unwrap_or_default(),
        verdict = mark(report.verdict(), report.passed),
        conclusion = escape(&report.conclusion()),
        chart = chart(report),
        open = if report.passed && report.outages.len() > 1 { "" } else { " open" },
        timeline = report.timeline.iter().map(event).collect::<String>(),
        checks = report.checks.iter().map(check).collect::<String>(),
    )
}

/// A stroke for each acknowledged write, with the faults and repairs above and seconds below.
fn chart(report: &Report) -> String {
    let span = report.seconds.max(1.0);
    let x = |time: f64| (time / span * WIDTH * 10.0).round() / 10.0;
    let outages = report.outages.iter().map(|outage| {
        let left = x(outage.time);
let width = x(outage.millis as f64 / 1000.0);
let millis = outage.millis;
        format!(r#"<rect class="outage" x="{left}" y="16" width="{width}" height="28"><title>{millis} ms</title></rect>"#)
    });
    let writes: String = report.writes.iter().map(|&time| format!("M{} 16v28", x(time))).collect();
    let pins = report.timeline.iter().filter(|event| matches!(event.kind, Kind::Fault | Kind::Repair)).map(
        |event| {
            let class = event.kind.word();
            let at = x(event.time);
            let text = escape(&event.text);
            format!(r#"<path class="{class}" d="M{at} 14l-5-11h10z"><title>{text}</title></path>"#)
        },
    );
    let mut steps = (0..).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)));
    let step = steps.find(|step| span / step <= MAX_TICKS).unwrap_or(span);
    let ticks = (0..).map(|tick| f64::from(tick) * step).take_while(|&time| time <= span);
    let ticks = ticks.map(|time| format!(r#"<text x="{}" y="60">{time} s</text>"#, x(time)));
    let shapes: String = outages.chain(pins).chain(ticks).collect();
    format!(
        r#"<svg viewBox="-15 0 {} 66" role="img" aria-label="Writes over time"><path class="write" d="{writes}"/>{shapes}</svg>"#,
        WIDTH + 30.0
    )
}
