//! The calls with which an admin operates the servers: leadership transfer, upgrades and backups.

use berth_sched::version::{NewIn, Version};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Role::Admin;
use crate::{ServerId, call};

/// Asks the leader to transfer leadership, unless that has happened already. The reply is the id of the
/// server that leads afterwards.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum StepDown {
    /// Transfer from this server to the most up-to-date of the other voters.
    From(ServerId),
    /// Transfer to this server, from whichever leads.
    To(ServerId),
}

/// Asks for the leader's id. The leader confirms with a quorum that it still leads before it replies.
#[derive(Debug, Serialize, Deserialize)]
pub struct WhoLeads;

call!(WhoLeads, "who-leads" -> ServerId, by Admin);
call!(StepDown, "step-down" -> ServerId, by Admin);

/// Asks the leader to raise the cluster's format version to the newest that the leader's release knows.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Upgrade(#[serde(with = "NewIn::<2>")] ());

/// The cluster's format version before and after an [`Upgrade`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Upgraded {
    pub from: Version,
    pub to: Version,
}

call!(Upgrade, "upgrade" -> Upgraded, by Admin);

/// Asks the leader for one chunk of a backup. The leader starts to write a copy of its ledger when it first
/// gets a new `id` with offset 0.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Backup {
    /// The caller's name for this backup, the same for all of its chunks.
    pub id: Uuid,
    /// How many bytes of the backup the caller already has.
    pub offset: u64,
}

/// The reply to a [`Backup`] call.
#[derive(Debug, Serialize, Deserialize)]
pub enum BackupChunk {
    /// The copy is still being written, so ask again.
    NotYet,
    /// This server has no copy with that id, so start again with another id.
    Gone,
    /// The bytes at the offset. An empty chunk marks the end, and the server then deletes the copy.
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
}

call!(Backup, "backup" -> BackupChunk, by Admin);
