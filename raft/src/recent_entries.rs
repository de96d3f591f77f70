//! The latest log entries, decoded. openraft reads each entry back just after it has appended it, once for each
//! follower and once to apply it.

use std::collections::VecDeque;
use std::ops::Range;

use crate::LogEntry;

/// The most entries that are kept, and the most bytes that their records may have. The leader has one entry under
/// way at a time, and a decoded entry can take thirty times the memory of its record.
const MAX_ENTRIES: usize = 4;
const MAX_BYTES: usize = 2 << 20;

/// Consecutive entries from the end of the log, oldest first, each with the size of its record.
#[derive(Default)]
pub(crate) struct RecentEntries(VecDeque<(LogEntry, usize)>);

impl RecentEntries {
    /// Keeps an entry that has been appended, and forgets the oldest ones beyond the limits.
    pub(crate) fn push(&mut self, entry: LogEntry, bytes: usize) {
        if self.0.back().is_some_and(|(last, _)| last.log_id.index + 1 != entry.log_id.index) {
            self.clear();
        }
        self.0.push_back((entry, bytes));
        while self.0.len() > MAX_ENTRIES || self.0.iter().map(|(_, bytes)| bytes).sum::<usize>() > MAX_BYTES {
            self.0.pop_front();
        }
    }

    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    /// The entries of a range, up to the first that brings their records beyond `max_bytes`. `None` unless the
    /// whole range is kept.
    pub(crate) fn read(&self, range: Range<u64>, max_bytes: usize) -> Option<Vec<LogEntry>> {
        let (oldest, _) = self.0.front()?;
        let first = range.start.checked_sub(oldest.log_id.index)?;
        let end = range.end.checked_sub(oldest.log_id.index)?;
        if first > end || end > self.0.len() as u64 {
            return None;
        }
        let mut entries = Vec::new();
        let mut total_bytes = 0;
        for (entry, bytes) in self.0.range(first as usize..end as usize) {
            if total_bytes > max_bytes {
                break;
            }
            entries.push(entry.clone());
            total_bytes += bytes;
        }
        Some(entries)
    }
}
