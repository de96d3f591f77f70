//! The calls that operate the group of servers.

use berth_sched::version::{NewIn, Version};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Role::Admin;
use crate::{ServerId, call};

/// Asks the leader to hand over, unless that has happened already. The reply says who leads.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum StepDown {
    /// From this server to the most up-to-date of the other voters.
    From(ServerId),
    To(ServerId),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WhoLeads;

call!(WhoLeads, "who-leads" -> ServerId, by Admin);
call!(StepDown, "step-down" -> ServerId, by Admin);

/// Asks the leader to raise the cluster's format version to the newest that it knows.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Upgrade(#[serde(with = "NewIn::<2>")] ());

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Upgraded {
    pub from: Version,
    pub to: Version,
}

call!(Upgrade, "upgrade" -> Upgraded, by Admin);

/// Asks the leader for a piece of a copy of its ledger, which it makes when it first hears the id.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Backup {
    pub id: Uuid,
    pub offset: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Piece {
    /// The copy is still being made.
    NotYet,
    /// This server does not have it, so start again with another id.
    Gone,
    /// There are none at the end, and the copy is then dropped.
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
}

call!(Backup, "backup" -> Piece, by Admin);
