//! A disk in memory, for tests and the simulation. It runs on tokio's clock, and outlives the servers that
//! use it. It can be made slow, fail, lose power or be damaged.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_net::lock;
use berth_sched::version::Version;

use super::{Blob, Disk, Edit, Record, Synced};

/// A handle to a disk in memory. Clones refer to the same disk.
#[derive(Clone, Default)]
pub struct ModelDisk(Arc<Mutex<ModelState>>);

/// Everything on a [`ModelDisk`], and the faults that are set on it.
#[derive(Default)]
struct ModelState {
    /// The log as reads see it, with every write so far.
    visible: Contents,
    /// The log as it would be after a power cut that lost every unsynced write.
    durable: Contents,
    /// The edits that are not durable yet and the syncs that wait for them, in order, each with a serial
    /// number.
    queue: VecDeque<(u64, Pending)>,
    /// The last serial number that was given out in `queue`.
    queued: u64,
    snapshot: Option<Arc<Mutex<Vec<u8>>>>,
    /// How long each sync and each piece of blocking work takes.
    delay: Duration,
    /// Whether syncs and writes of snapshots are made to fail.
    failing: bool,
    /// Whether a sync has failed since the disk was last reopened. While so, every write to the log fails.
    broken: bool,
    watcher: Option<Arc<Watcher>>,
}

/// Callbacks with which a simulation injects a fault at an exact moment.
pub(crate) struct Watcher {
    /// Called with each record once it has been appended, and before it is synced.
    pub(crate) on_append: RecordCallback,
    /// Called just before a draft becomes the snapshot.
    pub(crate) on_keep: Box<dyn Fn() + Send + Sync>,
}

type RecordCallback = Box<dyn Fn(&[u8]) + Send + Sync>;

/// An edit that is not durable yet, or a sync that has not completed.
enum Pending {
    Edit(Edit),
    Sync(Synced),
}

/// A log: its records by index, and its settings by name.
#[derive(Clone, Default)]
struct Contents {
    records: BTreeMap<u64, Vec<u8>>,
    settings: BTreeMap<&'static str, Vec<u8>>,
}

impl Contents {
    fn apply(&mut self, edit: Edit) {
        match edit {
            Edit::Append(records) => self.records.extend(records),
            Edit::Truncate(from) => _ = self.records.split_off(&from),
            Edit::Set(name, value) => _ = self.settings.insert(name, value),
        }
    }
}

impl ModelState {
    /// Queues an edit or a sync, and returns its serial number.
    fn push(&mut self, pending: Pending) -> u64 {
        self.queued += 1;
        self.queue.push_back((self.queued, pending));
        self.queued
    }

    fn unsynced(&self) -> impl Iterator<Item = &Edit> {
        self.queue.iter().filter_map(|(_, pending)| match pending {
            Pending::Edit(edit) => Some(edit),
            Pending::Sync(_) => None,
        })
    }

    /// The log after a power cut that spares the first `spared` unsynced writes.
    fn surviving(&self, spared: usize) -> Contents {
        let mut contents = self.durable.clone();
        // A real log is read only up to its first gap, so no write that follows a failed one survives.
        let spared = if self.broken { 0 } else { spared };
        for edit in self.unsynced().take(spared) {
            contents.apply(edit.clone());
        }
        contents
    }
}

/// Returns the error of a full disk if `failing` is true.
fn fails_if(failing: bool) -> io::Result<()> {
    if failing { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
}

impl ModelDisk {
    /// Sets how long each sync, and each piece of work on a snapshot, takes from here on.
    pub fn set_delay(&self, delay: Duration) {
        lock(&self.0).delay = delay;
    }

    /// Makes syncs and writes of snapshots fail, or lets them work again.
    pub fn set_failing(&self, failing: bool) {
        lock(&self.0).failing = failing;
    }

    /// How many writes are not durable yet, and so could be lost in a power cut.
    pub fn unsynced(&self) -> usize {
        lock(&self.0).unsynced().count()
    }

    /// Loses the unsynced writes, except for the first `spared` of them. The server that used the disk must
    /// have stopped.
    pub fn cut_power(&self, spared: usize) {
        let state = &mut *lock(&self.0);
        state.durable = state.surviving(spared);
        state.queue.clear();
        state.visible = state.durable.clone();
        state.broken = false;
    }

    /// Returns what [`Self::cut_power`] would leave, as a new disk. A server that still uses this disk cannot
    /// change the new one.
    pub fn after_power_cut(&self, spared: usize) -> Self {
        let state = lock(&self.0);
        let durable = state.surviving(spared);
        let visible = durable.clone();
        let snapshot = state.snapshot.clone();
        Self(Arc::new(Mutex::new(ModelState { visible, durable, snapshot, ..ModelState::default() })))
    }

    /// Changes one byte of the snapshot: in its header, or else its last. Returns `false` if there is no
    /// snapshot.
    pub fn damage_snapshot(&self, in_header: bool) -> bool {
        let mut state = lock(&self.0);
        let Some(mut bytes) = state.snapshot.as_ref().map(|bytes| lock(bytes).clone()) else {
            return false;
        };
        let position = if in_header { 6 } else { bytes.len() - 1 };
        bytes[position] = bytes[position].wrapping_add(1);
        state.snapshot = Some(Arc::new(Mutex::new(bytes)));
        true
    }

    /// Changes one byte of the last synced record. Returns `false` if there is no such record.
    pub fn damage_log(&self) -> bool {
        let ModelState { visible, durable, .. } = &mut *lock(&self.0);
        let Some((&index, record)) = durable.records.iter_mut().next_back() else { return false };
        record[1] = record[1].wrapping_add(1);
        visible.records.entry(index).and_modify(|seen| seen.clone_from(record));
        true
    }

    /// The highest format version among the snapshot and the log's records.
    pub fn newest_version(&self) -> Version {
        let state = lock(&self.0);
        let logged = state.visible.records.values().map(|record| record[0]);
        let kept = state.snapshot.as_ref().map(|bytes| lock(bytes)[0]);
        logged.chain(kept).max().map(Version).unwrap_or_default()
    }

    pub(crate) fn set_watcher(&self, watcher: Watcher) {
        lock(&self.0).watcher = Some(Arc::new(watcher));
    }

    fn watcher(&self) -> Option<Arc<Watcher>> {
        lock(&self.0).watcher.clone()
    }

    /// Reads the records that would survive a power cut, by index.
    pub(crate) fn read_durable<T>(&self, read: impl FnOnce(&BTreeMap<u64, Vec<u8>>) -> T) -> T {
        read(&lock(&self.0).durable.records)
    }

    /// Reads all the records that have been written, synced or not, by index.
    pub(crate) fn read_visible<T>(&self, read: impl FnOnce(&BTreeMap<u64, Vec<u8>>) -> T) -> T {
        read(&lock(&self.0).visible.records)
    }

    /// Completes the sync with this serial number: makes the edits before it durable, unless the disk fails,
    /// and tells the callers who wait.
    fn finish_sync(&self, number: u64) {
        let mut state = lock(&self.0);
        let mut waiting = Vec::new();
        state.broken |= state.failing;
        while let Some((_, pending)) = state.queue.pop_front_if(|(queued, _)| *queued <= number) {
            match pending {
                Pending::Edit(_) if state.broken => {}
                Pending::Edit(edit) => state.durable.apply(edit),
                Pending::Sync(then) => waiting.push(then),
            }
        }
        let broken = state.broken;
        drop(state);
        for then in waiting {
            then(fails_if(broken));
        }
    }
}

impl Disk for ModelDisk {
    fn path(&self) -> PathBuf {
        "model".into()
    }

    fn write(&self, edit: Edit) -> io::Result<()> {
        let mut state = lock(&self.0);
        fails_if(state.broken)?;
        state.visible.apply(edit.clone());
        state.push(Pending::Edit(edit.clone()));
        drop(state);
        if let Some(watcher) = self.watcher()
            && let Edit::Append(records) = edit
        {
            for (_, record) in records {
                (watcher.on_append)(&record);
            }
        }
        Ok(())
    }

    fn sync(&self, then: Synced) {
        let disk = self.clone();
        let number = lock(&self.0).push(Pending::Sync(then));
        self.run(Box::new(move || disk.finish_sync(number)));
    }

    fn setting(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(lock(&self.0).visible.settings.get(name).cloned())
    }

    fn read(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Record>> {
        let state = lock(&self.0);
        let mut records = Vec::new();
        let mut bytes = 0;
        for (&index, record) in state.visible.records.range(range.start..range.end.max(range.start)) {
            if bytes > max_bytes {
                break;
            }
            bytes += record.len();
            records.push((index, record.clone()));
        }
        Ok(records)
    }

    fn end(&self) -> io::Result<u64> {
        Ok(lock(&self.0).visible.records.last_key_value().map_or(0, |(index, _)| index + 1))
    }

    fn purge(&self, before: u64) {
        let ModelState { visible, durable, .. } = &mut *lock(&self.0);
        for contents in [visible, durable] {
            contents.records = contents.records.split_off(&before);
        }
    }

    fn snapshot(&self) -> io::Result<Option<Arc<dyn Blob>>> {
        let bytes = lock(&self.0).snapshot.clone();
        Ok(bytes.map(|bytes| Arc::new(ModelFile { disk: self.clone(), bytes }) as _))
    }

    fn draft(&self) -> io::Result<Arc<dyn Blob>> {
        Ok(Arc::new(ModelFile { disk: self.clone(), bytes: Arc::default() }))
    }

    fn reopen(&self) -> io::Result<()> {
        fails_if(lock(&self.0).failing)?;
        self.cut_power(0);
        Ok(())
    }

    fn replace_log(&self, edits: Vec<Edit>) -> io::Result<()> {
        let mut state = lock(&self.0);
        fails_if(state.failing)?;
        state.durable = Contents::default();
        for edit in edits {
            state.durable.apply(edit);
        }
        drop(state);
        self.cut_power(0);
        Ok(())
    }

    fn run(&self, work: Box<dyn FnOnce() + Send>) {
        let delay = lock(&self.0).delay;
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            work();
        });
    }
}

/// A snapshot or a draft on a [`ModelDisk`].
struct ModelFile {
    disk: ModelDisk,
    bytes: Arc<Mutex<Vec<u8>>>,
}

impl Blob for ModelFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let bytes = lock(&self.bytes);
        let mut rest = bytes.get(offset as usize..).unwrap_or_default();
        io::Read::read(&mut rest, buffer)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        fails_if(lock(&self.disk.0).failing)?;
        let mut file = lock(&self.bytes);
        let mut cursor = io::Cursor::new(&mut *file);
        cursor.set_position(offset);
        io::Write::write_all(&mut cursor, bytes)
    }

    fn keep(&self) -> io::Result<()> {
        if let Some(watcher) = self.disk.watcher() {
            (watcher.on_keep)();
        }
        let mut state = lock(&self.disk.0);
        fails_if(state.failing)?;
        state.snapshot = Some(self.bytes.clone());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn no_write_outlasts_an_earlier_one_that_failed() {
        let disk = ModelDisk::default();
        for index in 0..2 {
            disk.write(Edit::Append(vec![(index, Vec::new())])).unwrap();
            disk.sync(Box::new(drop));
        }
        assert_eq!(disk.after_power_cut(2).end().unwrap(), 2);
        disk.set_failing(true);
        // The first write has serial number 1, and its sync has number 2.
        disk.finish_sync(2);
        assert_eq!((disk.unsynced(), disk.after_power_cut(1).end().unwrap()), (1, 0));
    }
}
