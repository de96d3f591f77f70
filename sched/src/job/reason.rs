//! Why a job has not started.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The text is for people, and the code for programs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reason {
    pub code: ReasonCode,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ReasonCode {
    Held,
    BeginTime,
    Dependency,
    DependencyNeverSatisfied,
    /// Its queue is stopped, or its queue or its array has reached a limit.
    Limit,
    Resources,
    /// An earlier job comes first.
    Priority,
    /// It waits for its victims to stop and clean up.
    Preempting,
    /// It needs resources that are down, drained, quarantined or in foreign use.
    Unavailable,
    Reservation,
    /// Too few nodes suit its rules of placement.
    Placement,
    /// Its last attempt may still run on a lost node.
    LastAttempt,
}

impl ReasonCode {
    pub const ALL: [Self; 12] = [
        Self::Held,
        Self::BeginTime,
        Self::Dependency,
        Self::DependencyNeverSatisfied,
        Self::Limit,
        Self::Resources,
        Self::Priority,
        Self::Preempting,
        Self::Unavailable,
        Self::Reservation,
        Self::Placement,
        Self::LastAttempt,
    ];

    pub(crate) fn with(self, text: impl Into<String>) -> Reason {
        Reason { code: self, text: text.into() }
    }
}

impl fmt::Display for ReasonCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
