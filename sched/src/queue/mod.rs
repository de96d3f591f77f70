//! Whose turn it is: the order of the queue, and one scheduling pass over it.
//!
//! The queue manager keeps a [`Queue`] and hands a [`Round`] to the [`Allocator`], which plans it
//! by sending [`Script`]s to each [`Rack`].

mod admission;
mod allocator;
mod backfill;
mod budgets;
mod fair;
mod forecast;
mod judges;
mod load;
mod local;
mod order;
mod plan;
mod pods;
mod preempt;
mod promises;
mod rack;
mod remote;
mod rules;
mod scene;
mod settings;
#[cfg(test)]
mod tests;
mod trials;
mod walk;
mod windows;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::admission::Admission;
pub use self::allocator::Allocator;
pub use self::budgets::Clock;
pub use self::forecast::{Forecast, Shortage};
pub use self::load::{Load, Tally};
pub use self::local::Local;
pub use self::order::{Queue, Ticket};
pub use self::plan::Plan;
pub use self::rack::{Answers, Rack, Script};
pub(crate) use self::rules::lineage;
pub use self::rules::{Cap, QueueEdit, Queues, Rules};
pub use self::settings::{Policy, Settings};
use crate::job::{Attempt, JobId, ReasonCode};
use crate::ledger::{Command, Grant, Preemption};
use crate::time::Timestamp;
use crate::version::ShownSince;

/// The jobs of one pass, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Round {
    jobs: Vec<Attempt>,
    /// Those that may not start, for a reason that the queue manager has found.
    #[serde(with = "ShownSince::<2>")]
    held_back: Vec<(JobId, Wait)>,
}

impl Round {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty() && self.held_back.is_empty()
    }
}

/// The output of one pass.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdicts {
    pub(crate) grants: Vec<Grant>,
    /// It ends the pass, because later jobs must plan around it.
    pub(crate) preemption: Option<Preemption>,
    pub waits: Waits,
}

impl Verdicts {
    /// What to commit, in order.
    pub fn take_commands(&mut self) -> impl Iterator<Item = Command> + use<> {
        let grants = Some(std::mem::take(&mut self.grants)).filter(|grants| !grants.is_empty());
        grants.map(Command::Grant).into_iter().chain(self.preemption.take().map(Command::Preempt))
    }
}

/// What a pass tells the queue manager.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waits {
    pub(crate) reasons: Vec<(JobId, Wait)>,
    /// When promises or trials need another pass, even if nothing happens until then.
    pub wake: Option<Timestamp>,
}

impl Waits {
    pub(crate) fn promises(&self) -> impl Iterator<Item = (JobId, Timestamp)> {
        self.reasons.iter().filter_map(|(job, wait)| Some((*job, wait.start()?)))
    }
}

/// Why a job did not start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wait {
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

impl Wait {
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

impl fmt::Display for Wait {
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
