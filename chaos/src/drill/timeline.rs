//! Records a drill's events as they happen, measures the time without service, and builds the report.

use std::cell::RefCell;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::report::{Event, EventKind, Outage};
use super::workload::Workload;
use super::{Listener, Report};
use crate::checker::Check;

/// A report that is being written. Each event also goes to the listener at once.
pub(super) struct Timeline {
    began: Instant,
    listener: Listener,
    report: RefCell<Report>,
    /// From the moment when the leader was killed until the next leader was seen. Only the upgrade drill sets
    /// it, since its other restarts are planned and must be quicker.
    takeover: RefCell<Option<Range<Instant>>>,
}

impl Timeline {
    pub(super) fn new(report: Report, listener: Listener) -> Self {
        Self { began: Instant::now(), listener, report: RefCell::new(report), takeover: RefCell::default() }
    }

    /// The seconds from the drill's start until `at`, to the millisecond.
    fn time(&self, at: Instant) -> f64 {
        (at - self.began).as_millis() as f64 / 1000.0
    }

    fn add(&self, kind: EventKind, text: String) {
        let event = Event { time: self.time(Instant::now()), kind, text };
        (self.listener)(&event);
        self.report.borrow_mut().timeline.push(event);
    }

    pub(super) fn fault(&self, text: impl Into<String>) {
        self.add(EventKind::Fault, text.into());
    }

    /// Records an observation which shows that a fault took effect, or that the cluster coped.
    pub(super) fn seen(&self, text: impl Into<String>) {
        self.add(EventKind::Seen, text.into());
    }

    pub(super) fn repair(&self, text: impl Into<String>) {
        self.add(EventKind::Repair, text.into());
    }

    pub(super) fn note(&self, text: impl Into<String>) {
        self.add(EventKind::Note, text.into());
    }

    /// Marks the time of a takeover. No other gap between writes in this round may be longer than the
    /// takeover's.
    pub(super) fn mark_takeover(&self, span: Range<Instant>) {
        self.takeover.replace(Some(span));
    }

    /// Adds the check that no gap between `writes` was longer than the longest gap that overlaps `span`.
    fn compare_with_takeover(&self, writes: &[Instant], span: &Range<Instant>) {
        let mut takeover = Duration::ZERO;
        let mut longest_other = Duration::ZERO;
        for pair in writes.windows(2) {
            let is_takeover = pair[0] < span.end && span.start < pair[1];
            let longest = if is_takeover { &mut takeover } else { &mut longest_other };
            *longest = (pair[1] - pair[0]).max(*longest);
        }
        let takeover = takeover.as_millis();
        let other = longest_other.as_millis();
        let figures = format!("the takeover took {takeover} ms, and the slowest other write {other} ms");
        self.note(&figures);
        let violations = if other > takeover { vec![figures] } else { Vec::new() };
        self.add_checks([Check { promise: "no write waited longer than the takeover", violations }]);
    }

    /// Runs one round of a fault, and records its outage: the longest gap between the probe's writes, from
    /// just before the round until just after it.
    pub(super) async fn measure(
        &self,
        workload: &Workload,
        round: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let before = workload.next_write().await?;
        round.await?;
        workload.next_write().await?;
        let writes = workload.writes().clone();
        let during = &writes[writes.partition_point(|&write| write < before)..];
        if let Some(span) = self.takeover.take() {
            self.compare_with_takeover(during, &span);
        }
        if let Some(&[from, to]) = during.windows(2).max_by_key(|pair| pair[1] - pair[0]) {
            let outage = Outage { time: self.time(from), millis: (to - from).as_millis() as u64 };
            self.note(format!("{} ms without service", outage.millis));
            let mut report = self.report.borrow_mut();
            report.outages.push(outage);
            report.writes = writes.iter().map(|&write| self.time(write)).collect();
        }
        Ok(())
    }

    pub(super) fn add_checks(&self, checks: impl IntoIterator<Item = Check>) {
        self.report.borrow_mut().checks.extend(checks);
    }

    /// Completes the report. `result` is an error if the drill did not get to its end, which counts as a
    /// failed check.
    pub(super) fn close(self, result: Result<()>) -> Report {
        let seconds = self.time(Instant::now());
        let mut report = self.report.into_inner();
        let violations = match result {
            Ok(()) => Vec::new(),
            Err(error) => vec![format!("{error:#}")],
        };
        let promise = "each fault took effect, and the cluster came through it";
        report.checks.insert(0, Check { promise, violations });
        report.seconds = seconds;
        report.sum_up();
        report
    }
}
