//! The errors with which a call can fail, and how they are expressed to older releases.

use std::fmt::Display;

use berth_sched::ledger::Refusal;
use berth_sched::version::{NewIn, Version};
use serde::{Deserialize, Serialize};

use super::codec::CodecError;

/// Format version 1 has no variants for [`RpcError::Removed`] and [`RpcError::Untrusted`], and tells them
/// apart by these endings of a refusal's text. The words must never change, because agents and clients of
/// release 0.1 act on them.
const REMOVED: &str = " has been removed from the cluster; it can come back only with a new token";
const UNTRUSTED: &str = "; use `credentials` that this cluster issued";

/// Why a call has no result. An error is either final, which means that a retry would get the same answer, or
/// worth a retry; see [`Self::is_final`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum RpcError {
    /// Final: the call is refused, for the reason given.
    #[error("{0}")]
    Refused(String),
    /// Worth a retry at another server.
    #[error("this server is not the leader")]
    NotLeader,
    /// Worth a retry: there was no answer, or no quorum. A write may or may not have taken effect.
    #[error("{0}")]
    Unavailable(String),
    /// Worth a retry at the same server, after a pause. The call has had no effect.
    #[error("{0}; slow down")]
    Busy(String),
    /// Final: a refusal with a kind, from which the HTTP API chooses a status code. Only a call made
    /// [`OnBehalf`](super::OnBehalf) of someone gets this variant; any other gets `Refused` instead.
    #[error("{1}")]
    Declined(RefusalKind, String),
    /// Final: the caller, who is named here, has been removed from the cluster. An agent that gets this error
    /// kills its jobs.
    #[error("{0}{REMOVED}")]
    Removed(#[serde(with = "NewIn::<2>")] String),
    /// Final: the TLS handshake was refused, so the two ends do not trust each other's certificates.
    #[error("{0}{UNTRUSTED}")]
    Untrusted(#[serde(with = "NewIn::<2>")] String),
    /// Worth a retry: a user's call could not reach the agent on the user's own host.
    #[error("this host's agent does not answer at {0}")]
    NoAgent(#[serde(with = "NewIn::<2>")] String),
    /// Final: the call needs this format version, which the cluster does not have yet. The call has had no
    /// effect.
    #[error(
        "this needs format version {0}, which the cluster does not have yet; an admin raises it with \
         `berth cluster upgrade`, once every server and agent runs the new release"
    )]
    NeedsUpgrade(#[serde(with = "NewIn::<2>")] Version),
    /// Worth a retry after another `Hello`: the caller is not the agent that the leader has admitted for its
    /// node.
    #[error("{0}")]
    NotAdmitted(#[serde(with = "NewIn::<2>")] String),
}

/// The kind of a refusal, for programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RefusalKind {
    /// The caller lacks the right to do this.
    Forbidden,
    /// The job or the node does not exist.
    Unknown,
    /// The request id has been used for a different request.
    Conflict,
    /// A queue, or the user's allowance of unfinished jobs, is full.
    Full,
    /// The events that were asked for are no longer kept.
    Forgotten,
}

impl RpcError {
    pub fn unavailable(why: impl Display) -> Self {
        Self::Unavailable(why.to_string())
    }

    /// Whether a retry would get the same answer.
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

    /// Turns `Declined` into a plain `Refused`, and leaves any other error as it is.
    pub(crate) fn without_kind(self) -> Self {
        if let Self::Declined(_, why) = self { Self::Refused(why) } else { self }
    }

    /// The error to send in place of this one in a reply of the given version. Version 1 lacks the later
    /// variants.
    pub(crate) fn written_in(self, version: Version) -> Self {
        match self {
            _ if version > Version::FIRST => self,
            Self::Removed(_) | Self::Untrusted(_) | Self::NeedsUpgrade(_) => Self::Refused(self.to_string()),
            Self::NoAgent(_) | Self::NotAdmitted(_) => Self::unavailable(self),
            _ => self,
        }
    }

    /// The error that a received error stands for. This undoes [`Self::written_in`] for the two errors that
    /// version 1 marks by their wording.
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
            // A new cluster's first leader installs the inventory within moments, so a retry will succeed.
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
