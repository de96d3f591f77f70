//! The calls that operate the group of servers.

use serde::{Deserialize, Serialize};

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
