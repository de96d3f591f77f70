//! The call that reads the cluster's recent events.

use berth_sched::ledger::Position;
use serde::{Deserialize, Serialize};

use super::view;
use crate::Role::{Admin, User};
use crate::call;

/// Lists one page of events, oldest first.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListEvents {
    pub start: Start,
    /// Whether the server waits a short while for an event if there is none yet.
    pub waits: bool,
}

/// Where a listing of events starts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Start {
    /// At the oldest event that is still kept.
    Oldest,
    /// After the latest event, so that only new events are listed.
    Now,
    /// After this position. The call is refused if any later event is no longer kept.
    After(Position),
}

/// The reply to [`ListEvents`].
#[derive(Debug, Serialize, Deserialize)]
pub struct EventPage {
    pub events: Vec<view::Event>,
    /// The position after which the next page starts. It advances even when there are no events, so that it
    /// stays within the range that is kept.
    pub next: Position,
    /// Whether more events could be fetched at once.
    pub has_more: bool,
}

call!(ListEvents, "events" -> EventPage, by Admin | User(_));
