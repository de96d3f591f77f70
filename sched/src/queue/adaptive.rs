//! The order under the policy `adaptive`: a job waits as if it had been submitted later, and the more so the
//! longer it is likely to run. That delay is bounded, so every job comes first in the end.

use std::time::Duration;

use crate::job::{Spec, Uid};
use crate::ledger::Ledger;
use crate::policy::QueuePolicy;
use crate::time::Timestamp;

/// A job is delayed by this many times its likely run time.
const DELAY_FACTOR: u32 = 10;
/// The bounds of the longest delay. Between them it is the longest recent wait, so that the delay adds little
/// to the worst wait of a cluster whose waits are short.
const MAX_DELAY_AT_LEAST: Duration = Duration::from_secs(12 * 3600);
const MAX_DELAY_AT_MOST: Duration = Duration::from_secs(36 * 3600);

/// The longest delay, in milliseconds.
pub(super) fn max_delay(ledger: &Ledger, now: Timestamp) -> u64 {
    ledger.longest_recent_wait(now).clamp(MAX_DELAY_AT_LEAST, MAX_DELAY_AT_MOST).as_millis() as u64
}

/// A job's delay in milliseconds, before it is bounded by [`max_delay`].
pub(super) fn delay(ledger: &Ledger, user: Uid, spec: &Spec) -> u64 {
    let likely = ledger.likely_run_time(user, spec).unwrap_or(Duration::MAX);
    likely.saturating_mul(DELAY_FACTOR).as_millis().try_into().unwrap_or(u64::MAX)
}

/// The delay that a pending job has in the order. `None` under other policies, and for pods.
pub fn bounded_delay(ledger: &Ledger, user: Uid, spec: &Spec, now: Timestamp) -> Option<Duration> {
    if ledger.settings().policy != QueuePolicy::Adaptive || spec.gang().is_some() {
        return None;
    }
    Some(Duration::from_millis(delay(ledger, user, spec).min(max_delay(ledger, now))))
}
