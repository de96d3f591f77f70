//! What a drill found. This is also its JSON, so keys are never removed.

mod html;

use std::fmt;

use serde::Serialize;

pub use self::html::page;
use crate::checker::Check;

/// Of one broken promise, in the text.
const SHOWN_VIOLATIONS: usize = 10;

/// Times are in seconds from its start.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub name: &'static str,
    pub(super) summary: &'static str,
    pub(super) seed: Option<u64>,
    pub passed: bool,
    pub seconds: f64,
    /// Over all rounds, in milliseconds.
    pub without_service: Option<Spread>,
    /// The longest of each round.
    pub(super) outages: Vec<Outage>,
    pub(super) timeline: Vec<Event>,
    pub(super) checks: Vec<Check>,
    /// Where a failed drill has left its cluster's logs and its tasks' journal.
    pub(super) kept: Option<String>,
    #[serde(skip)]
    pub(super) gap: &'static str,
    /// When the probe's writes were acknowledged.
    #[serde(skip)]
    pub(super) writes: Vec<f64>,
}

#[derive(Debug, Serialize)]
pub(super) struct Event {
    pub(super) time: f64,
    pub(super) kind: Kind,
    pub(super) text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    Fault,
    Seen,
    Repair,
    Note,
}

/// A gap between two acknowledged writes.
#[derive(Debug, Serialize)]
pub(super) struct Outage {
    pub(super) time: f64,
    pub(super) millis: u64,
}

/// Percentiles are by nearest rank.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Spread {
    min: u64,
    median: u64,
    p90: u64,
    p99: u64,
    pub max: u64,
}

impl Spread {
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
        gap: &'static str,
        seed: Option<u64>,
    ) -> Self {
        Self { name, summary, gap, seed, ..Self::default() }
    }

    pub(super) fn sum_up(&mut self) {
        self.passed = self.checks.iter().all(|check| check.violations.is_empty());
        self.without_service = Spread::of(self.outages.iter().map(|outage| outage.millis).collect());
    }

    pub fn verdict(&self) -> &'static str {
        if self.passed { "PASS" } else { "FAIL" }
    }

    fn conclusion(&self) -> String {
        let gap = self.gap;
        let rounds = self.outages.len();
        match self.without_service.as_ref().filter(|_| self.passed) {
            Some(Spread { max, .. }) if rounds == 1 => format!("{gap} took {max} ms"),
            Some(Spread { min, median, p90, p99, max }) => format!(
                "{gap} took {min} to {max} ms in {rounds} rounds: median {median}, 90th percentile {p90}, 99th {p99}"
            ),
            None => {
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

    fn some_violations(&self) -> impl Iterator<Item = String> {
        let rest = self.violations.len().saturating_sub(SHOWN_VIOLATIONS);
        let more = (rest > 0).then(|| format!("and {rest} more"));
        self.violations.iter().take(SHOWN_VIOLATIONS).cloned().chain(more)
    }
}

impl Kind {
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
    /// The checks and the verdict. The timeline has been told already.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for check in &self.checks {
            writeln!(f, "{:>9}  {}", check.word(), check.promise)?;
            for violation in check.some_violations() {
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
        let spread = Spread { min: 1, median: 100, p90: 180, p99: 198, max: 200 };
        assert_eq!(Spread::of((1..=200).rev().collect()), Some(spread));
        assert_eq!(Spread::of(vec![7]), Some(Spread { min: 7, median: 7, p90: 7, p99: 7, max: 7 }));
        assert_eq!(Spread::of(Vec::new()), None);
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
