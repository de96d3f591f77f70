//! Parses and prints sizes, such as `10G`, and durations, such as `1:30:00`, for flags and for files.

use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// The longest duration, a hundred years. It is above any real time limit, and far too small to overflow.
const MAX_SECONDS: f64 = 100.0 * 365.0 * 86_400.0;

/// The number of bytes in a unit such as `G`, `GB` or `GiB`, or `None` if the text is not a unit. All units
/// are powers of 1024, and case does not matter.
pub(crate) fn unit_bytes(unit: &str) -> Option<u64> {
    let unit = unit.to_ascii_lowercase();
    if unit == "b" {
        return Some(1);
    }
    let power = "kmgtp".find(unit.chars().next()?)?;
    match &unit[1..] {
        "" | "b" | "i" | "ib" => Some(1 << (10 * (power + 1))),
        _ => None,
    }
}

/// Parses `512M`, `10GiB` or `1.5T` into bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let (number, unit) = split_number(text);
    let bytes = match (number, unit_bytes(unit)) {
        (Some(0.0), _) if unit.is_empty() => 0.0,
        (Some(number), Some(unit)) => (number * unit as f64).ceil(),
        _ => {
            return Err(format!("`{text}` is not a size; give a number and a unit, as in 512M, 10G or 1.5T"));
        }
    };
    if bytes >= (1u64 << 60) as f64 {
        return Err(format!("`{text}` is too large; sizes must be under 1024P"));
    }
    Ok(bytes as u64)
}

/// Prints bytes in the largest binary unit that fits, with at most two decimals, as in `1.5 GiB`.
pub fn format_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(5);
    let number = (bytes as f64 / (1u64 << (10 * power)) as f64 * 100.0).round() / 100.0;
    format!("{number} {}", ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power as usize])
}

/// Parses `90s`, `1.5h`, `1:30:00` or `2-12:00:00`. A bare number is minutes.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let seconds = if text.contains([':', '-']) { clock_seconds(text.trim()) } else { unit_seconds(text) };
    let seconds = seconds.ok_or_else(|| {
        format!("`{text}` is not a duration; write it like 90s, 30m, 1.5h, 2d, 1:30:00 or 2-12:00:00")
    })?;
    seconds_to_duration(seconds)
}

/// Checks the range of a number of seconds, and rounds it to milliseconds. A positive number gives at least 1
/// ms.
pub(crate) fn seconds_to_duration(seconds: f64) -> Result<Duration, String> {
    if !(0.0..=MAX_SECONDS).contains(&seconds) {
        return Err(format!("a duration must be between zero and 100 years, not {seconds} seconds"));
    }
    let millis = (seconds * 1000.0).round() as u64;
    Ok(Duration::from_millis(if seconds > 0.0 { millis.max(1) } else { 0 }))
}

/// Parses a number with a unit, such as `90s` or `1.5h`, into seconds. A bare number is minutes.
fn unit_seconds(text: &str) -> Option<f64> {
    let (number, unit) = split_number(text);
    let unit = match unit.to_ascii_lowercase().as_str() {
        "ms" => 0.001,
        "s" | "sec" => 1.0,
        "" | "m" | "min" => 60.0,
        "h" => 3600.0,
        "d" => 86_400.0,
        _ => return None,
    };
    Some(number? * unit)
}

/// Parses Slurm's time formats into seconds: `MM:SS`, `HH:MM:SS`, `D-HH`, `D-HH:MM` and `D-HH:MM:SS`.
fn clock_seconds(text: &str) -> Option<f64> {
    let (days, clock) = text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let number = |field: &str| field.parse::<u32>().ok().map(f64::from);
    let fields: Vec<f64> = clock.split(':').map(number).collect::<Option<_>>()?;
    let unused = 3usize.checked_sub(fields.len())?;
    let (units, days) = match days {
        Some(days) => (&[3600.0, 60.0, 1.0][..], number(days)?),
        None => (&[3600.0, 60.0, 1.0][unused..], 0.0),
    };
    Some(days * 86_400.0 + fields.iter().zip(units).map(|(field, unit)| field * unit).sum::<f64>())
}

/// Prints a duration as `12.5s` below a minute, as `H:MM:SS` below a day, and otherwise as `D-HH:MM:SS`.
pub fn format_duration(duration: Duration) -> String {
    match duration.as_secs() {
        0..60 => format!("{}s", (duration.as_secs_f64() * 10.0).round() / 10.0),
        s @ 60..86_400 => format!("{}:{:02}:{:02}", s / 3600, s / 60 % 60, s % 60),
        s => format!("{}-{:02}:{:02}:{:02}", s / 86_400, s / 3600 % 24, s / 60 % 60, s % 60),
    }
}

/// Splits text such as `1.5 GiB` into its leading number, if that is valid, and the unit after it.
fn split_number(text: &str) -> (Option<f64>, &str) {
    let text = text.trim();
    let number_end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(number_end);
    (number.parse().ok(), unit.trim())
}

/// A string, number or boolean from a file, kept as text. It lets users write a value with or without quotes.
#[derive(Clone, Debug)]
pub(crate) struct Scalar(pub(crate) String);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ScalarVisitor)
    }
}

struct ScalarVisitor;

impl de::Visitor<'_> for ScalarVisitor {
    type Value = Scalar;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a number or a string")
    }

    fn visit_str<E>(self, value: &str) -> Result<Scalar, E> {
        Ok(Scalar(value.to_owned()))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Scalar, E> {
        Ok(Scalar(value.to_string()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Scalar, E> {
        Ok(Scalar(value.to_string()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Scalar, E> {
        Ok(Scalar(value.to_string()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Scalar, E> {
        Ok(Scalar(value.to_string()))
    }
}

/// Reads a duration as [`parse_duration`] does. For use with `#[serde(deserialize_with)]`.
pub fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    parse_duration(&Scalar::deserialize(deserializer)?.0).map_err(de::Error::custom)
}

/// Reads a size in bytes as [`parse_size`] does. For use with `#[serde(deserialize_with)]`.
pub fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    parse_size(&Scalar::deserialize(deserializer)?.0).map_err(de::Error::custom)
}

/// Reads a whole number, with or without quotes. For use with `#[serde(deserialize_with)]`.
pub fn whole<'de, D: Deserializer<'de>, T: TryFrom<u64>>(deserializer: D) -> Result<T, D::Error> {
    let Scalar(text) = Scalar::deserialize(deserializer)?;
    let number = text.trim().parse::<u64>().ok().and_then(|number| number.try_into().ok());
    number.ok_or_else(|| de::Error::custom(format!("`{text}` is not a whole number in range")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_and_case_blind() {
        for (text, bytes) in
            [("512M", 512 * MIB), ("10gib", 10 * GIB), ("1.5T", 1536 * GIB), ("2 GB", 2 * GIB), ("0", 0)]
        {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        for text in ["10", "G", "-1G", "1X", "1Gx", "9999P", "1é"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_take_units_and_slurm_forms() {
        let cases =
            [("90s", 90), ("5", 300), ("1.5h", 5400), ("1:30", 90), ("1:30:00", 5400), ("2-12", 216_000)];
        for (text, seconds) in cases {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)));
        }
        for text in ["", "-5", "1:2:3:4", "soon", "999999999d"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
