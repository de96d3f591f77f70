//! A drill's report, and its text form. `html.rs` renders it as a page.
//!
//! These types are also the drill's JSON output, so their fields must never be removed or renamed.

mod html;

use std::fmt;

use serde::Serialize;

pub use self::html::page;
use crate::checker::Check;

/// The most violations of one promise that the text and the page show. The JSON has them all.
const SHOWN_VIOLATIONS: usize = 10;

/// What one drill found. Each `time` in it is in seconds from the drill's start.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub name: &'static str,
    pub(super) summary: &'static str,
    /// `None` for the drill on a live cluster, which makes no random choices.
    pub(super) seed: Option<u64>,
    pub passed: bool,
    /// How long the drill took.
    pub seconds: f64,
    /// The distribution of the rounds' outages, in milliseconds. `None` if no round was measured.
    pub without_service: Option<Percentiles>,
    /// The longest outage of each round.
    pub(super) outages: Vec<Outage>,
    pub(super) timeline: Vec<Event>,
    pub(super) checks: Vec<Check>,
    /// The directory in which a failed drill has left its cluster's logs and its tasks' journal.
    pub(super) kept: Option<String>,
    /// What the conclusion calls the time without service, such as "takeover".
    #[serde(skip)]
    pub(super) outage_name: &'static str,
    /// When each of the probe's writes was acknowledged, for the chart.
    #[serde(skip)]
    pub(super) writes: Vec<f64>,
}

/// One line of a drill's timeline.
#[derive(Debug, Serialize)]
pub(super) struct Event {
    pub(super) time: f64,
    pub(super) kind: EventKind,
    pub(super) text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum EventKind {
    Fault,
    /// An observation which shows that a fault took effect, or that the cluster coped.
    Seen,
    Repair,
    Note,
}

/// A gap between two acknowledged writes, during which the cluster counts as without service.
#[derive(Debug, Serialize)]
pub(super) struct Outage {
    pub(super) time: f64,
    pub(super) millis: u64,
}

/// A summary of some measurements. The percentiles use the nearest-rank method.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Percentiles {
    min: u64,
    median: u64,
    p90: u64,
    p99: u64,
    pub max: u64,
}

impl Percentiles {
    fn of(mut values: Vec<u64>) -> Option<Self> {
        values.sort_unstable();
        let at = |percent: usize| values[(values.len() * percent).div_ceil(100) - 1];
        Some(Self { min: *values.first()?, median: at(50), p90: at(90), p99: at(99), max: at(100) })
    }
}

impl Report {
    pub(super) fn new(
        name: &'static str,
        summary: &'static str,
        outage_name: &'static str,
        seed: Option<u64>,
    ) -> Self {
        Self { name, summary, outage_name, seed, ..Self::default() }
    }

    /// Sets `passed` and `without_service` from the checks and outages.
    pub(super) fn sum_up(&mut self) {
        self.passed = self.checks.iter().all(|check| check.violations.is_empty());
        self.without_service = Percentiles::of(self.outages.iter().map(|outage| outage.millis).collect());
    }

    pub fn verdict(&self) -> &'static str {
        if self.passed { "PASS" } else { "FAIL" }
    }

    /// The text after the verdict: the time without service if the drill passed, or else how many checks
    /// failed.
    fn conclusion(&self) -> String {
        let outage_name = self.outage_name;
        let rounds = self.outages.len();
        match &self.without_service {
            Some(Percentiles { max, .. }) if self.passed && rounds == 1 => {
                format!("{outage_name} took {max} ms")
            }
            Some(Percentiles { min, median, p90, p99, max }) if self.passed => format!(
                "{outage_name} took {min} to {max} ms in {rounds} rounds: median {median}, 90th percentile {p90}, 99th {p99}"
            ),
            _ => {
                let broken = self.checks.iter().filter(|check| !check.violations.is_empty()).count();
                let kept = self.kept.as_ref().map(|dir| format!("; the logs and the journal are in {dir}"));
                format!("{broken} of {} checks failed{}", self.checks.len(), kept.unwrap_or_default())
            }
        }
    }
}

impl Check {
    fn word(&self) -> &'static str {
        if self.violations.is_empty() { "ok" } else { "BROKEN" }
    }

    /// The first few violations, followed by a count of the rest if there are more.
    fn shown_violations(&self) -> Vec<String> {
        let mut shown = Vec::from_iter(self.violations.iter().take(SHOWN_VIOLATIONS).cloned());
        let rest = self.violations.len() - shown.len();
        if rest > 0 {
            shown.push(format!("and {rest} more"));
        }
        shown
    }
}

impl EventKind {
    fn word(self) -> &'static str {
        match self {
            Self::Fault => "fault",
            Self::Seen => "seen",
            Self::Repair => "repair",
            Self::Note => "",
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:7.3} s  {:6}  {}", self.time, self.kind.word(), self.text)
    }
}

impl fmt::Display for Report {
    /// Writes the checks and the verdict. It leaves out the timeline, which the listener has already
    /// received.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for check in &self.checks {
            writeln!(f, "{:>9}  {}", check.word(), check.promise)?;
            for violation in check.shown_violations() {
                writeln!(f, "{:13}{violation}", "")?;
            }
        }
        write!(f, "\n{}: {}", self.verdict(), self.conclusion())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_go_by_nearest_rank() {
        let percentiles = Percentiles { min: 1, median: 100, p90: 180, p99: 198, max: 200 };
        assert_eq!(Percentiles::of((1..=200).rev().collect()), Some(percentiles));
        assert_eq!(Percentiles::of(vec![7]), Some(Percentiles { min: 7, median: 7, p90: 7, p99: 7, max: 7 }));
        assert_eq!(Percentiles::of(Vec::new()), None);
    }

    #[test]
    fn one_violation_fails_a_drill_and_is_shown_as_text() {
        let mut report = Report::new("name", "summary", "takeover", None);
        report.checks.push(Check { promise: "holds", violations: vec!["a <b>".into()] });
        report.sum_up();
        assert_eq!(report.to_string(), "   BROKEN  holds\n             a <b>\n\nFAIL: 1 of 1 checks failed");
        assert!(page(&[report]).contains("a &lt;b>"));
    }
}
