//! Why a call has no result.

use std::fmt::Display;

use berth_sched::ledger::Refusal;
use berth_sched::version::{NewIn, Version};
use serde::{Deserialize, Serialize};

use super::codec::CodecError;

/// Format version 1 tells two faults apart by these words. They never change, since its agents and clients act on them.
const REMOVED: &str = " has been removed from the cluster; it can come back only with a new token";
const UNTRUSTED: &str = "; use `credentials` that this cluster issued";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum RpcError {
    /// Final: asking again gets the same answer.
    #[error("{0}")]
    Refused(String),
    #[error("this server is not the leader")]
    NotLeader,
    /// Worth a retry. A write may or may not have happened.
    #[error("{0}")]
    Unavailable(String),
    /// Nothing has happened. Worth a retry at the same server, after a pause.
    #[error("{0}; slow down")]
    Busy(String),
    /// Final too. Only a call [`OnBehalf`](crate::OnBehalf) of another is told the ground; any other gets `Refused`.
    #[error("{1}")]
    Declined(RefusalKind, String),
    /// Final: the caller, whom this names, is no longer a member. An agent that hears it kills its jobs.
    #[error("{0}{REMOVED}")]
    Removed(#[serde(with = "NewIn::<2>")] String),
    /// Final: TLS failed, so whoever is at that address belongs to another cluster.
    #[error("{0}{UNTRUSTED}")]
    Untrusted(#[serde(with = "NewIn::<2>")] String),
    /// Worth a retry: a user's call could not reach the agent on its own host.
    #[error("this host's agent does not answer at {0}")]
    NoAgent(#[serde(with = "NewIn::<2>")] String),
    /// Final, until the cluster has this format version. Nothing has happened.
    #[error(
        "this needs format version {0}, which the cluster does not have yet; an admin raises it with \
         `berth cluster upgrade`, once every server and agent runs the new release"
    )]
    NeedsUpgrade(#[serde(with = "NewIn::<2>")] Version),
    /// Worth another hello: the caller is not its node's one agent, for now.
    #[error("{0}")]
    NotAdmitted(#[serde(with = "NewIn::<2>")] String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RefusalKind {
    Forbidden,
    Unknown,
    Conflict,
    Full,
    Forgotten,
}

impl RpcError {
    pub fn unavailable(why: impl Display) -> Self {
        Self::Unavailable(why.to_string())
    }

    /// Whether asking again would get the same answer.
    pub fn is_final(&self) -> bool {
        match self {
            Self::NotLeader
            | Self::Unavailable(_)
            | Self::Busy(_)
            | Self::NoAgent(_)
            | Self::NotAdmitted(_) => false,
            Self::Refused(_)
            | Self::Declined(..)
            | Self::Removed(_)
            | Self::Untrusted(_)
            | Self::NeedsUpgrade(_) => true,
        }
    }

    pub(crate) fn without_kind(self) -> Self {
        if let Self::Declined(_, why) = self { Self::Refused(why) } else { self }
    }

    /// The fault that stands for this one in a reply of some version.
    pub(crate) fn written_in(self, version: Version) -> Self {
        match self {
            _ if version > Version::FIRST => self,
            Self::Removed(_) | Self::Untrusted(_) | Self::NeedsUpgrade(_) => Self::Refused(self.to_string()),
            Self::NoAgent(_) | Self::NotAdmitted(_) => Self::unavailable(self),
            _ => self,
        }
    }

    /// The fault that this one stands for in a reply of some version.
    pub(crate) fn read_in(self, version: Version) -> Self {
        match &self {
            _ if version > Version::FIRST => self,
            Self::Refused(why) if let Some(member) = why.strip_suffix(REMOVED) => {
                Self::Removed(member.into())
            }
            Self::Refused(why) if let Some(detail) = why.strip_suffix(UNTRUSTED) => {
                Self::Untrusted(detail.into())
            }
            _ => self,
        }
    }
}

impl From<Refusal> for RpcError {
    fn from(refusal: Refusal) -> Self {
        let why = refusal.to_string();
        match refusal {
            // A new cluster's first leader installs it within moments.
            Refusal::NoInventory => Self::Unavailable(why),
            Refusal::UnknownJob(_) | Refusal::UnknownElement(..) | Refusal::UnknownNode(_) => {
                Self::Declined(RefusalKind::Unknown, why)
            }
            Refusal::RequestReused(_) => Self::Declined(RefusalKind::Conflict, why),
            Refusal::QueueFull(_) => Self::Declined(RefusalKind::Full, why),
            _ => Self::Refused(why),
        }
    }
}

impl From<CodecError> for RpcError {
    fn from(error: CodecError) -> Self {
        match error {
            CodecError::NeedsVersion { needed, .. } => Self::NeedsUpgrade(needed),
            _ => Self::Refused(error.to_string()),
        }
    }
}
