//! Why a job did not start in a pass.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::job::{JobId, ReasonCode};
use crate::time::Timestamp;

/// What a pass tells the queue manager.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingReasons {
    pub(crate) reasons: Vec<(JobId, PendingReason)>,
    /// When promises or trials need another pass, even if nothing happens until then.
    pub wake: Option<Timestamp>,
}

impl PendingReasons {
    pub(crate) fn promises(&self) -> impl Iterator<Item = (JobId, Timestamp)> {
        self.reasons.iter().filter_map(|(job, reason)| Some((*job, reason.start()?)))
    }
}

/// Why a job did not start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PendingReason {
    Resources,
    /// The same, with a start that later jobs will not delay.
    Promised(Timestamp),
    Behind(JobId),
    WouldDelay(JobId),
    /// This and the rest are the job's own reasons, with which it holds nobody up.
    Unavailable,
    Limit(String),
    /// By name.
    Reserved(String),
    /// With the rule.
    Plugin(String),
    /// With why no node suits some pod.
    Pods(String),
}

impl PendingReason {
    pub fn code(&self) -> ReasonCode {
        match self {
            Self::Resources | Self::Promised(_) => ReasonCode::Resources,
            Self::Behind(_) | Self::WouldDelay(_) => ReasonCode::Priority,
            Self::Unavailable => ReasonCode::Unavailable,
            Self::Limit(_) => ReasonCode::Limit,
            Self::Reserved(_) => ReasonCode::Reservation,
            Self::Plugin(_) | Self::Pods(_) => ReasonCode::Placement,
        }
    }

    pub fn start(&self) -> Option<Timestamp> {
        if let Self::Promised(start) = self { Some(*start) } else { None }
    }
}

impl fmt::Display for PendingReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Resources | Self::Promised(_) => write!(f, "waiting for resources"),
            Self::Behind(job) => write!(f, "waiting behind job {job}"),
            Self::WouldDelay(job) => write!(f, "would delay job {job}"),
            Self::Unavailable => {
                write!(f, "needs resources that are down, drained, quarantined or in foreign use")
            }
            Self::Limit(limit) => f.write_str(limit),
            Self::Reserved(name) => write!(f, "would run into reservation `{name}`"),
            Self::Plugin(rule) => write!(f, "too few nodes suit {rule}"),
            Self::Pods(why) => write!(f, "{}: {why}", Self::Resources),
        }
    }
}
