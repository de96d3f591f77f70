//! Raft's log and vote: openraft's storage traits, implemented on a [`Disk`].

use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use berth_net::lock;
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogState, RaftLogReader};
use serde::de::DeserializeOwned;

use crate::disk::{Disk, Edit, about, damage, encoding};
use crate::recent_entries::RecentEntries;
use crate::stored::{Position, StoredVote};
use crate::{LogEntry, LogId, Types, Vote, stored};

/// The name of the setting that stores the vote.
const VOTE: &str = "vote";
/// The name of the setting that stores the id of the last purged entry.
const PURGED: &str = "purged";
/// Roughly the most bytes of entries in one AppendEntries call. openraft limits a call only by its number of
/// entries, which would not ensure that it fits a frame.
const MAX_APPEND_BYTES: usize = 1 << 20;

/// A handle to the log. Clones refer to the same log.
#[derive(Clone)]
pub(crate) struct Log {
    disk: Arc<dyn Disk>,
    /// The first index that is not purged. Earlier entries may still be on the disk, but are never read.
    first: Arc<AtomicU64>,
    recent: Arc<Mutex<RecentEntries>>,
}

impl Log {
    fn on(disk: Arc<dyn Disk>) -> Self {
        Self { disk, first: Arc::default(), recent: Arc::default() }
    }

    /// Opens the log and reads every record, so that any damage is found at once.
    ///
    /// `needed` is the first index that the snapshot lacks, and it is an error if that entry has been purged.
    /// Pass `u64::MAX` to check the log alone.
    pub(crate) fn open(disk: Arc<dyn Disk>, needed: u64) -> io::Result<Self> {
        let log = Self::on(disk);
        let first = log.setting::<Position>(PURGED)?.map_or(0, |purged| purged.index + 1);
        if first > needed {
            let gap = format!("it is missing or old: nothing holds entries {needed} to {}", first - 1);
            return Err(about(log.disk.path().join("snapshot"))(damage(gap)));
        }
        log.check(first).map_err(|error| log.disk.blame_log(error))?;
        log.drop_before(first);
        Ok(log)
    }

    /// Returns the vote, and the index after the last entry. This reads no entry, so it works even if some
    /// are damaged.
    pub(crate) fn head(disk: &Arc<dyn Disk>) -> io::Result<(Option<Vote>, u64)> {
        let log = Self::on(disk.clone());
        Ok((log.setting::<StoredVote>(VOTE)?.map(Vote::from), disk.end()?))
    }

    /// Replaces the log by an empty one that has this vote, and that goes on after `last`, the snapshot's
    /// last entry. This blocks.
    pub(crate) fn replace(disk: &dyn Disk, vote: Option<Vote>, last: Option<LogId>) -> io::Result<()> {
        let mut edits = Vec::new();
        if let Some(vote) = vote {
            edits.push(Edit::Set(VOTE, encoding::encode(&StoredVote::from(&vote))?));
        }
        if let Some(last) = last {
            edits.push(Edit::Set(PURGED, encoding::encode(&Position::from(last))?));
        }
        disk.replace_log(edits)
    }

    /// Checks that the vote and every entry from index `next` on can be read, with none missing.
    fn check(&self, mut next: u64) -> io::Result<()> {
        self.setting::<StoredVote>(VOTE)?;
        let end = self.disk.end()?;
        while next < end {
            let entries = self.read(next..end, MAX_APPEND_BYTES)?;
            let whole =
                entries.iter().zip(next..).take_while(|(entry, due)| entry.log_id.index == *due).count();
            if whole == 0 {
                return Err(damage(format!("entry {next} is missing")));
            }
            next += whole as u64;
        }
        Ok(())
    }

    fn setting<T: DeserializeOwned>(&self, name: &str) -> io::Result<Option<T>> {
        let decode = |bytes: Vec<u8>| encoding::decode(&bytes).map_err(|error| about(name)(error.into()));
        self.disk.setting(name)?.map(decode).transpose()
    }

    fn drop_before(&self, index: u64) {
        self.first.store(index, Ordering::SeqCst);
        self.disk.purge(index);
    }

    fn read(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<LogEntry>> {
        let range = range.start.max(self.first.load(Ordering::SeqCst))..range.end;
        if let Some(entries) = lock(&self.recent).read(range.clone(), max_bytes) {
            return Ok(entries);
        }
        let mut records = self.disk.read(range, max_bytes)?;
        // A purge that began during the read may have removed some of a record's chunks, so drop purged
        // records.
        records.retain(|(index, _)| *index >= self.first.load(Ordering::SeqCst));
        let decode = |(index, record): (u64, Vec<u8>)| {
            stored::decode_entry(&record).map_err(|error| about(format!("entry {index}"))(error.into()))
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
        Ok(self.setting::<StoredVote>(VOTE)?.map(Vote::from))
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let last_purged_log_id = self.setting::<Position>(PURGED)?.map(LogId::from);
        let end = self.disk.end()?;
        let last = self.read(end.saturating_sub(1)..end, usize::MAX)?;
        let last_log_id = last.first().map(|entry| entry.log_id).or(last_purged_log_id);
        Ok(LogState { last_purged_log_id, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.disk.write(Edit::Set(VOTE, encoding::encode(&StoredVote::from(vote))?))?;
        self.disk.synced().await
    }

    async fn append<I: IntoIterator<Item = LogEntry>>(
        &mut self,
        entries: I,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()> {
        let entries = Vec::from_iter(entries);
        let encode = |entry: &LogEntry| Ok((entry.log_id.index, stored::encode_entry(entry)?));
        let records: Vec<_> = entries.iter().map(encode).collect::<io::Result<_>>()?;
        let sizes = Vec::from_iter(records.iter().map(|(_, record)| record.len()));
        self.disk.write(Edit::Append(records))?;
        for (entry, bytes) in entries.into_iter().zip(sizes) {
            lock(&self.recent).push(entry, bytes);
        }
        self.disk.sync(Box::new(|result| flushed.io_completed(result)));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        lock(&self.recent).clear();
        self.disk.write(Edit::Truncate(last.map_or(0, |last| last.index + 1)))?;
        self.disk.synced().await
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        self.disk.write(Edit::Set(PURGED, encoding::encode(&Position::from(last))?))?;
        self.disk.synced().await?;
        self.drop_before(last.index + 1);
        Ok(())
    }
}
