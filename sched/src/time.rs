//! Time as the scheduler sees it: always passed in, never read from a clock.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Unix milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Timestamp(pub u64);

impl Timestamp {
    /// When a job without a limit ends: some day, after every job that has one.
    pub const SOME_DAY: Self = Self(u64::MAX - 1);
    /// When something that no plan may count on, such as a quarantined share, comes free.
    pub const NEVER: Self = Self(u64::MAX);

    /// The end of a job that starts at this time.
    pub fn after(self, limit: Option<Duration>) -> Self {
        let millis = limit.map_or(u64::MAX, |limit| limit.as_millis().try_into().unwrap_or(u64::MAX));
        Self(self.0.saturating_add(millis)).min(Self::SOME_DAY)
    }

    pub fn before(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(span.as_millis().try_into().unwrap_or(u64::MAX)))
    }
}

/// The period for which a request needs its resources.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StartTime {
    /// From this moment. Whatever is held is in the way, even past its planned end.
    Now { until: Timestamp },
    /// In the future, trusting planned ends.
    Later { from: Timestamp, until: Timestamp },
    /// On the same machine, empty and healthy.
    Ever,
}

impl StartTime {
    pub(crate) fn later(from: Timestamp, limit: Option<Duration>) -> Self {
        Self::Later { from, until: from.after(limit) }
    }
}

/// The period for which resources are booked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Interval {
    /// `None` if they are held already; otherwise this is a reservation.
    pub start: Option<Timestamp>,
    pub end: Timestamp,
}

impl Interval {
    pub fn held_until(end: Timestamp) -> Self {
        Self { start: None, end }
    }
}
