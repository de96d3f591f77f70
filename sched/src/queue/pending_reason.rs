//! Why a job did not start in a pass.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::job::{JobId, ReasonCode};
use crate::time::Timestamp;
use crate::version::ShownSince;

/// What a pass reports to the queue manager: why each job did not start, and when to run the next pass.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingReasons {
    pub(crate) reasons: Vec<(JobId, PendingReason)>,
    /// When another pass is needed even if nothing else happens: a backfill reservation falls due then, or
    /// this pass left work unfinished. `None` if no such pass is needed.
    pub wake: Option<Timestamp>,
    /// The jobs of pods for which the pass kept room, on nodes or under a limit.
    #[serde(with = "ShownSince::<2>")]
    pub(crate) first_gangs: Vec<JobId>,
}

impl PendingReasons {
    /// The jobs that have a backfill reservation, each with its reserved start.
    pub(crate) fn reserved_starts(&self) -> impl Iterator<Item = (JobId, Timestamp)> {
        self.reasons.iter().filter_map(|(job, reason)| Some((*job, reason.start()?)))
    }
}

/// Why a job did not start in a pass. A job with `Unavailable` or any later variant blocks no other job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PendingReason {
    /// Too few resources are free.
    Resources,
    /// Too few resources are free, and the job has a backfill reservation to start at this time.
    Promised(Timestamp),
    /// The job was not tried, because this earlier job is waiting.
    Behind(JobId),
    /// Starting the job would delay this earlier job.
    WouldDelay(JobId),
    /// The job needs resources that are down, drained, quarantined or in foreign use.
    Unavailable,
    /// A rule of the job's queue keeps it from starting. The text is the whole message for the user.
    Limit(String),
    /// The job would overlap the advance reservation of this name.
    Reserved(String),
    /// A plugin leaves the job too few nodes. The text names the placement rule.
    Plugin(String),
    /// No node suits one of the job's pods. The text says why.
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

    /// The start time of the job's backfill reservation, if it has one.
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
