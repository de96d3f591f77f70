//! What has happened lately, for people and programs that follow the cluster.
//!
//! It follows from the log, so every replica numbers it alike. Snapshots leave it out.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Command, Ledger};
use crate::job::{JobId, Outcome, State, Uid};
use crate::policy::QueueEdit;
use crate::time::Timestamp;

pub(super) const KEPT: usize = 100_000;
const MAX_TEXT: usize = 256;

/// As `12.3`, one of the happenings of a log index. As `12`, the end of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    index: u64,
    part: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Subject {
    Job(JobId),
    Node(String),
    Queue(String),
    Reservation(String),
    Foreign(String),
    Cluster,
}

#[derive(Debug, PartialEq, Eq)]
pub struct ClusterEvent {
    pub position: Position,
    pub at: Timestamp,
    pub subject: Subject,
    pub text: Cow<'static, str>,
    /// Its job, as the whole command left it.
    pub job: Option<(Uid, State, Option<Outcome>)>,
    /// Who asked for the command, if anyone did.
    pub by: Option<Uid>,
}

#[derive(Debug, Default)]
pub struct EventLog {
    kept: VecDeque<ClusterEvent>,
    /// All that came after this is kept.
    min_index: Position,
    /// Of the command that is being applied.
    fresh: Vec<(Subject, Cow<'static, str>)>,
}

impl Position {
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
    pub(super) fn starting_after(index: u64) -> Self {
        Self { min_index: Position::end_of(index), ..Self::default() }
    }

    pub fn min_index(&self) -> Position {
        self.min_index
    }

    /// `None` if some of it is not kept.
    pub fn after(&self, position: Position) -> Option<impl ExactSizeIterator<Item = &ClusterEvent>> {
        let first = self.kept.partition_point(|event| event.position <= position);
        (position >= self.min_index).then(|| self.kept.range(first..))
    }

    pub(super) fn record(&mut self, subject: Subject, text: impl Into<Cow<'static, str>>) {
        let mut text = text.into();
        if text.len() > MAX_TEXT {
            text = format!("{}...", &text[..text.floor_char_boundary(MAX_TEXT)]).into();
        }
        self.fresh.push((subject, text));
    }

    /// Jobs and nodes change in many ways, and so tell of themselves.
    pub(super) fn tell_of(&mut self, command: &Command) {
        let (subject, text) = match command {
            Command::Install(_) | Command::Attach(_) => (Subject::Cluster, "resources added"),
            Command::Remove(_) => (Subject::Cluster, "resources removed"),
            Command::Configure(_) => (Subject::Cluster, "settings changed"),
            Command::EditQueue { name, edit: QueueEdit::Create(_) } => {
                (Subject::Queue(name.clone()), "created")
            }
            Command::EditQueue { name, edit: QueueEdit::Set(_) } => (Subject::Queue(name.clone()), "changed"),
            Command::EditQueue { name, edit: QueueEdit::Remove } => (Subject::Queue(name.clone()), "removed"),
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
        if self.kept.len() == KEPT
            && let Some(oldest) = self.kept.pop_front()
        {
            self.min_index = oldest.position;
        }
        self.kept.push_back(event);
    }
}

impl Ledger {
    pub fn event_log(&self) -> &EventLog {
        &self.event_log
    }

    /// Numbers what a command has told of.
    pub(super) fn write_journal(&mut self, by: Option<Uid>) {
        for (subject, text) in std::mem::take(&mut self.event_log.fresh) {
            let job = if let Subject::Job(id) = subject { self.job(id).ok() } else { None };
            let job = job.map(|job| {
                let state = job.shown_state();
                (job.user, state, job.outcome.filter(|_| state > State::Running))
            });
            let position = self.event_log.next_position(self.index);
            self.event_log.keep(ClusterEvent { position, at: self.now, subject, text, job, by });
        }
    }
}
