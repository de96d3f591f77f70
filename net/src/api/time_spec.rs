//! A time as a user gives it: absolute, or relative to now.

use std::time::Duration;

use berth_sched::text::units::parse_duration;
use berth_sched::time::Timestamp;
use jiff::civil::{DateTime, Time};
use jiff::{ToSpan, Zoned};
use serde::{Deserialize, Serialize};

/// A time that may be relative. The server resolves it, so that a client's retry is the same request as its
/// first try.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum TimeSpec {
    /// This long after the server handles the request.
    In(Duration),
    At(Timestamp),
}

impl TimeSpec {
    /// Returns the absolute time, with a relative time counted from `now`.
    pub fn resolve(self, now: Timestamp) -> Timestamp {
        match self {
            Self::In(span) => now.after(Some(span)),
            Self::At(time) => time.min(Timestamp::SOME_DAY),
        }
    }
}

/// Parses `now`, `+2h`, `now+2h`, a time of day such as `18:00`, or a date and time such as
/// `2030-01-31 18:00`. A time without a UTC offset is in the local time zone.
pub fn parse_time(text: &str) -> Result<TimeSpec, String> {
    let text = text.trim();
    if text == "now" {
        return Ok(TimeSpec::In(Duration::ZERO));
    }
    if let Some(delay) = text.strip_prefix("now").unwrap_or(text).strip_prefix('+') {
        return parse_duration(delay).map(TimeSpec::In);
    }
    let time = parse_absolute(text).ok_or_else(|| {
        format!("`{text}` is not a time; write it like now, +2h, 18:00 or 2030-01-31T18:00")
    })?;
    Ok(TimeSpec::At(Timestamp(time.as_millisecond().max(0) as u64)))
}

fn parse_absolute(text: &str) -> Option<jiff::Timestamp> {
    if let Ok(with_offset) = text.parse::<jiff::Timestamp>() {
        return Some(with_offset);
    }
    let now = Zoned::now();
    if let Ok(date_time) = text.parse::<DateTime>()
        && let Ok(local) = date_time.to_zoned(now.time_zone().clone())
    {
        return Some(local.timestamp());
    }
    next_time_of_day(text, &now).map(|local| local.timestamp())
}

/// The next time after `now` at which the clock shows `text`: today, or else tomorrow.
fn next_time_of_day(text: &str, now: &Zoned) -> Option<Zoned> {
    // jiff would also parse `1800` and `18` as times of day, but people may mean those as durations.
    if !text.contains(':') {
        return None;
    }
    let time = text.parse::<Time>().ok()?;
    let today = now.with().time(time).build().ok()?;
    if today > *now { Some(today) } else { today.checked_add(1.day()).ok() }
}
