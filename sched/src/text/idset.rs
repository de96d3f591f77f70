//! Idsets: sets of integers written as `0-3,7` (Flux RFC 22).

use std::fmt::Write;
use std::ops::RangeInclusive;

/// Parses an idset into its ranges, which must rise. The ranges are not expanded, so a huge one costs no
/// memory.
pub fn ranges(text: &str) -> Result<Vec<RangeInclusive<u64>>, String> {
    let inner = unbracketed(text);
    let mut ranges: Vec<RangeInclusive<u64>> = Vec::new();
    if inner.is_empty() {
        return Ok(ranges);
    }
    for item in inner.split(',') {
        let range = range(item, id).ok_or_else(|| {
            format!("`{item}` is neither a number nor a rising range; write ids like 0-3,7, without padding")
        })?;
        if let Some(before) = ranges.last().map(RangeInclusive::end)
            && before >= range.start()
        {
            return Err(format!("`{item}` follows {before}; list ids in rising order, each once"));
        }
        ranges.push(range);
    }
    Ok(ranges)
}

/// Writes ids, which must be sorted, as `0-3,7`. Repeats are dropped.
pub fn compress(ids: impl IntoIterator<Item = u64>) -> String {
    compress_ranges(ids.into_iter().map(|id| id..=id))
}

/// Writes ranges, which must be sorted by their starts, as an idset. Ranges that touch or overlap are merged.
pub(crate) fn compress_ranges(ranges: impl IntoIterator<Item = RangeInclusive<u64>>) -> String {
    let mut ranges = ranges.into_iter().map(RangeInclusive::into_inner).peekable();
    let mut text = String::new();
    while let Some((first, mut last)) = ranges.next() {
        while let Some((_, end)) = ranges.next_if(|&(start, _)| start <= last.saturating_add(1)) {
            last = last.max(end);
        }
        let _ = write!(text, "{}{first}", if text.is_empty() { "" } else { "," });
        if last != first {
            let _ = write!(text, "-{last}");
        }
    }
    text
}

/// Trims the text, and removes the optional square brackets around an idset or a count.
pub(crate) fn unbracketed(text: &str) -> &str {
    let text = text.trim();
    text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text)
}

/// Parses a decimal number that has no sign and no leading zeros.
pub(crate) fn id(text: &str) -> Option<u64> {
    match text.as_bytes() {
        [b'0'] | [b'1'..=b'9', ..] => text.parse().ok(),
        _ => None,
    }
}

/// Parses `7` or `0-3`, reading each number with `id`. Returns `None` for anything else, or if the range
/// falls.
pub(super) fn range(text: &str, id: fn(&str) -> Option<u64>) -> Option<RangeInclusive<u64>> {
    let (low, high) = match text.split_once('-') {
        Some((low, high)) => (id(low)?, id(high)?),
        None => id(text).map(|id| (id, id))?,
    };
    if low <= high { Some(low..=high) } else { None }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn ids_rise_and_are_plain_decimals() {
        assert_eq!(ranges("[0,2-4,5,90]").unwrap(), [0..=0, 2..=4, 5..=5, 90..=90]);
        assert_eq!(ranges("[]").unwrap(), []);
        for text in ["2,1", "1,1", "0-4,3", "3-1", "01", "1-02", "+1", "-1", "1,", "1, 2", "[1", "1-2-3"] {
            assert!(ranges(text).is_err(), "{text}");
        }
    }

    #[test]
    fn neighbours_compress() {
        assert_eq!(compress([0, 1, 2, 2, 3, 7, 9, 10]), "0-3,7,9-10");
        assert_eq!(compress([u64::MAX, u64::MAX]), u64::MAX.to_string());
        assert_eq!(compress([]), "");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn compressing_loses_nothing(ids in prop::collection::btree_set(0..40u64, 0..30)) {
            let read = ranges(&compress(ids.iter().copied())).unwrap();
            prop_assert!(read.into_iter().flatten().eq(ids));
        }

        #[test]
        fn fuzzed_text_is_refused_or_rises(text in r"\[?([0-9]{1,2}[,-]|[0-9]{19,20},|[ +é,-]){0,5}[0-9]\]?") {
            if let Ok(read) = ranges(&text) {
                prop_assert!(read.is_sorted_by(|a, b| a.end() < b.start()));
            }
        }
    }
}
