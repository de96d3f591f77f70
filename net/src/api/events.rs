//! The call that reads what has happened lately.

use berth_sched::ledger::Position;
use serde::{Deserialize, Serialize};

use super::view;
use crate::Role::{Admin, User};
use crate::call;

#[derive(Debug, Serialize, Deserialize)]
pub struct ListEvents {
    pub start: Start,
    /// Whether the server waits a while if there are none yet.
    pub waits: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Start {
    Oldest,
    Now,
    /// Refused if any event since is no longer kept.
    After(Position),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct EventPage {
    pub events: Vec<view::Event>,
    /// Where to go on. It moves even without events, and so stays among the positions that are kept.
    pub next: Position,
    pub has_more: bool,
}

call!(ListEvents, "events" -> EventPage, by Admin | User(_));
