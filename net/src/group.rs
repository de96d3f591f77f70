//! The calls that operate the group of servers.

use serde::{Deserialize, Serialize};

use crate::Role::Admin;
use crate::{ServerId, call};

/// Asks the leader to hand over to a server. The reply means that it leads.
#[derive(Debug, Serialize, Deserialize)]
pub struct StepDown {
    pub to: ServerId,
}

call!(StepDown, "step-down" -> (), by Admin);
