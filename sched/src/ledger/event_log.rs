//! The cluster's recent events, for people and programs that follow what happens.
//!
//! Events are derived while the Raft log is applied, so every server gives them the same ids. Snapshots leave
//! them out.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Command, Ledger};
use crate::job::{JobId, Outcome, State, Uid};

use crate::time::Timestamp;

/// How many events are kept. The oldest event is dropped to make room for a new one.
pub(super) const MAX_KEPT: usize = 100_000;
/// An event's text is cut off after this many bytes.
const MAX_TEXT: usize = 256;

/// A place in the event log, which is also an event's id. `12.3` is event number 3, counting from 0, of Raft
/// log index 12. A plain `12` is the place after all events of that index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    index: u64,
    part: u32,
}

/// What an event is about. Nodes, queues and reservations are given by name, and foreign use by key.
#[derive(Debug, PartialEq, Eq)]
pub enum Subject {
    Job(JobId),
    Node(String),
    Queue(String),
    Reservation(String),
    Foreign(String),
    Cluster,
}

/// One event in the [`EventLog`].
#[derive(Debug, PartialEq, Eq)]
pub struct ClusterEvent {
    pub position: Position,
    pub at: Timestamp,
    pub subject: Subject,
    pub text: Cow<'static, str>,
    /// For an event about a job: the job's user, state and outcome after the whole command was applied.
    pub job: Option<(Uid, State, Option<Outcome>)>,
    /// The user whose request caused the event, or `None` if the command had no request key.
    pub by: Option<Uid>,
}

/// The most recent events, oldest first.
#[derive(Debug, Default)]
pub struct EventLog {
    kept: VecDeque<ClusterEvent>,
    /// Every event after this position is still in `kept`.
    kept_after: Position,
    /// The events of the command that is being applied, which have no position yet.
    fresh: Vec<(Subject, Cow<'static, str>)>,
}

impl Position {
    /// The position after all events of a Raft log index.
    pub fn end_of(index: u64) -> Self {
        Self { index, part: u32::MAX }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.part {
            u32::MAX => self.index.fmt(f),
            part => write!(f, "{}.{part}", self.index),
        }
    }
}

impl std::str::FromStr for Position {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = match text.split_once('.') {
            Some((index, part)) => index.parse().and_then(|index| Ok(Self { index, part: part.parse()? })),
            None => text.parse().map(Self::end_of),
        };
        parsed.map_err(|_| "an event's id looks like 12.0, or is a log index".into())
    }
}

impl EventLog {
    /// Makes an empty log for a ledger whose events up to log index `index` are unknown.
    pub(super) fn starting_after(index: u64) -> Self {
        Self { kept_after: Position::end_of(index), ..Self::default() }
    }

    /// The earliest position from which [`EventLog::after`] can list events without a gap.
    pub fn kept_after(&self) -> Position {
        self.kept_after
    }

    /// The events after `position`, or `None` if some of them are no longer kept.
    pub fn after(&self, position: Position) -> Option<impl ExactSizeIterator<Item = &ClusterEvent>> {
        if position < self.kept_after {
            return None;
        }
        let first = self.kept.partition_point(|event| event.position <= position);
        Some(self.kept.range(first..))
    }

    /// Adds an event to those of the command that is being applied.
    pub(super) fn record(&mut self, subject: Subject, text: impl Into<Cow<'static, str>>) {
        let mut text = text.into();
        if text.len() > MAX_TEXT {
            text = format!("{}...", &text[..text.floor_char_boundary(MAX_TEXT)]).into();
        }
        self.fresh.push((subject, text));
    }

    /// Records the event of a command that has a single, fixed effect. Events about jobs and nodes are
    /// recorded where they happen instead, because many commands can cause them.
    pub(super) fn record_command(&mut self, command: &Command) {
        let (subject, text) = match command {
            Command::Install(_) | Command::Attach(_) => (Subject::Cluster, "resources added"),
            Command::Remove(_) => (Subject::Cluster, "resources removed"),
            Command::Configure(_) => (Subject::Cluster, "settings changed"),
            Command::EditQueue { name, edit } => (Subject::Queue(name.clone()), edit.past_tense()),
            Command::Reserve(reservation) => (Subject::Reservation(reservation.name.clone()), "created"),
            Command::Unreserve(name) => (Subject::Reservation(name.clone()), "removed"),
            Command::AddForeign { key, .. } => (Subject::Foreign(key.clone()), "recorded"),
            _ => return,
        };
        self.record(subject, text);
    }

    fn next_position(&self, index: u64) -> Position {
        let last = self.kept.back().map(|last| last.position).filter(|last| last.index == index);
        Position { index, part: last.map_or(0, |last| last.part.saturating_add(1)) }
    }

    fn keep(&mut self, event: ClusterEvent) {
        if self.kept.len() == MAX_KEPT
            && let Some(oldest) = self.kept.pop_front()
        {
            self.kept_after = oldest.position;
        }
        self.kept.push_back(event);
    }
}

impl Ledger {
    pub fn event_log(&self) -> &EventLog {
        &self.event_log
    }

    /// Gives the current command's events their positions, and moves them into the log. `by` is the user who
    /// sent the command.
    pub(super) fn publish_events(&mut self, by: Option<Uid>) {
        if self.is_replay {
            return self.event_log.fresh.clear();
        }
        let mut fresh = std::mem::take(&mut self.event_log.fresh);
        for (subject, text) in fresh.drain(..) {
            let job = match subject {
                Subject::Job(id) => self.job(id).ok(),
                _ => None,
            };
            let job = job.map(|job| {
                let state = job.shown_state();
                let outcome = if state > State::Running { job.outcome } else { None };
                (job.user, state, outcome)
            });
            let position = self.event_log.next_position(self.index);
            self.event_log.keep(ClusterEvent { position, at: self.now, subject, text, job, by });
        }
        self.event_log.fresh = fresh;
    }
}
