//! Sets of integers written as `0-3,7` (Flux RFC 22).

use std::ops::RangeInclusive;

/// The ranges of an idset, as written. They are never expanded, so their size does not matter.
pub fn ranges(text: &str) -> Result<Vec<RangeInclusive<u64>>, String> {
    let text = text.trim();
    let inner = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    if inner.is_empty() {
        return Ok(Vec::new());
    }
    inner.split(',').map(range).collect()
}

fn range(text: &str) -> Result<RangeInclusive<u64>, String> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    match (low.trim().parse(), high.trim().parse()) {
        (Ok(low), Ok(high)) if low <= high => Ok(low..=high),
        _ => Err(format!("`{text}` is neither a number nor a rising range such as 0-3")),
    }
}
