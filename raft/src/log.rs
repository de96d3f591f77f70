//! openraft's log storage.

use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogState, RaftLogReader};
use serde::de::DeserializeOwned;

use crate::disk::Disk;
use crate::stored::{self, Ballot, Position};
use crate::{LogEntry, LogId, Types, Vote};

const VOTE: &str = "vote";
const PURGED: &str = "purged";
/// openraft caps a message by entries alone. With this, it also fits a frame.
const MAX_APPEND_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct Log {
    disk: Disk,
    /// Entries before this index are purged, though they may still be on disk.
    first: Arc<AtomicU64>,
}

impl Log {
    pub(crate) fn open(dir: &Path) -> io::Result<Self> {
        let log = Self { disk: Disk::open(dir)?, first: Arc::default() };
        if let Some(purged) = log.setting::<Position>(PURGED)? {
            log.drop_before(purged.index + 1);
        }
        Ok(log)
    }

    fn setting<T: DeserializeOwned>(&self, name: &str) -> io::Result<Option<T>> {
        Ok(self.disk.setting(name)?.map(|bytes| stored::decode(&bytes)).transpose()?)
    }

    fn drop_before(&self, index: u64) {
        self.first.store(index, Ordering::SeqCst);
        self.disk.purge(index);
    }

    fn read(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<LogEntry>> {
        let mut records =
            self.disk.read(range.start.max(self.first.load(Ordering::SeqCst))..range.end, max_bytes)?;
        // A purge that began meanwhile may have taken some of a record's chunks.
        records.retain(|(index, _)| *index >= self.first.load(Ordering::SeqCst));
        let decode = |(index, record): (u64, Vec<u8>)| {
            stored::decode_entry(&record).map_err(|error| io::Error::other(format!("entry {index}: {error}")))
        };
        records.into_iter().map(decode).collect()
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64>>(&mut self, range: R) -> io::Result<Vec<LogEntry>> {
        let start = match range.start_bound() {
            Bound::Included(&index) => index,
            Bound::Excluded(index) => index.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(index) => index.saturating_add(1),
            Bound::Excluded(&index) => index,
            Bound::Unbounded => u64::MAX,
        };
        self.read(start..end, usize::MAX)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<LogEntry>> {
        self.read(start..end, MAX_APPEND_BYTES)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.setting::<Ballot>(VOTE)?.map(Vote::from))
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let last_purged_log_id = self.setting::<Position>(PURGED)?.map(LogId::from);
        let last =
            self.disk.last_index()?.map(|index| self.read(index..index + 1, usize::MAX)).transpose()?;
        let last_log_id = last.and_then(|entries| Some(entries.first()?.log_id)).or(last_purged_log_id);
        Ok(LogState { last_purged_log_id, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.disk.set(VOTE, stored::encode(&Ballot::from(vote))?)?;
        self.disk.synced().await
    }

    async fn append<I: IntoIterator<Item = LogEntry>>(
        &mut self,
        entries: I,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()> {
        let encode = |entry: LogEntry| Ok((entry.log_id.index, stored::encode_entry(&entry)?));
        self.disk.append(&entries.into_iter().map(encode).collect::<io::Result<Vec<_>>>()?)?;
        self.disk.sync(|result| flushed.io_completed(result));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.disk.truncate(last.map_or(0, |last| last.index + 1))?;
        self.disk.synced().await
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        self.disk.set(PURGED, stored::encode(&Position::from(last))?)?;
        self.disk.synced().await?;
        self.drop_before(last.index + 1);
        Ok(())
    }
}
