//! A time as a user gives it: absolute, or relative to now.

use std::time::Duration;

use berth_sched::text::units::parse_duration;
use berth_sched::time::Timestamp;
use jiff::civil::{DateTime, Time};
use jiff::{ToSpan, Zoned};
use serde::{Deserialize, Serialize};

/// A time that the server works out, so that a retry is the same request.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum TimeSpec {
    In(Duration),
    At(Timestamp),
}

impl TimeSpec {
    pub fn resolve(self, now: Timestamp) -> Timestamp {
        match self {
            Self::In(span) => now.after(Some(span)),
            Self::At(time) => time.min(Timestamp::SOME_DAY),
        }
    }
}

/// `now`, `+2h`, `now+2h`, `18:00` (the next one), or `2030-01-31 18:00` with or without an offset.
pub fn parse_time(text: &str) -> Result<TimeSpec, String> {
    let text = text.trim();
    match text.strip_prefix("now").unwrap_or(text) {
        "" if !text.is_empty() => return Ok(TimeSpec::In(Default::default())),
        rest if rest.starts_with('+') => return parse_duration(&rest[1..]).map(TimeSpec::In),
        _ => {}
    }
    let now = Zoned::now();
    let dated = || text.parse::<DateTime>().ok()?.to_zoned(now.time_zone().clone()).ok();
    let next = || {
        // jiff would also take 1800 and 18 for times, which people may mean as durations.
        let today =
            now.with().time(text.parse::<Time>().ok().filter(|_| text.contains(':'))?).build().ok()?;
        if today > now { Some(today) } else { today.checked_add(1.day()).ok() }
    };
    let time = text.parse::<jiff::Timestamp>().ok().or_else(|| Some(dated().or_else(next)?.timestamp()));
    let time = time.ok_or_else(|| {
        format!("`{text}` is not a time; write it like now, +2h, 18:00 or 2030-01-31T18:00")
    })?;
    Ok(TimeSpec::At(Timestamp(time.as_millisecond().max(0) as u64)))
}
