//! A disk in memory, on tokio's clock. It outlives the servers that use it, and can be slow, fail, lose power or be damaged.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_net::{ServerId, lock};
use berth_sched::ledger::Entry;
use berth_sched::version::Version;
use openraft::EntryPayload;

use super::{Blob, Disk, Edit, Record, Synced};
use crate::proposer::Proposal;
use crate::{LogEntry, stored};

#[derive(Clone, Default)]
pub struct ModelDisk(Arc<Mutex<Platter>>);

#[derive(Default)]
struct Platter {
    visible: Contents,
    durable: Contents,
    /// What `visible` has beyond `durable`, and the syncs that wait among it, by number.
    queue: VecDeque<(u64, Pending)>,
    queued: u64,
    snapshot: Option<Arc<Mutex<Vec<u8>>>>,
    delay: Duration,
    failing: bool,
    /// From a failed sync until it is reopened.
    broken: bool,
    watcher: Option<Arc<Watcher>>,
}

struct Watcher {
    logged: Box<dyn Fn(&Entry) + Send + Sync>,
    keeping: Box<dyn Fn() + Send + Sync>,
}

enum Pending {
    Edit(Edit),
    Sync(Synced),
}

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

impl Platter {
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

    fn surviving(&self, spared: usize) -> Contents {
        // A log is read up to its first gap, so nothing behind a failed write counts.
        let mut contents = self.durable.clone();
        let spared = if self.broken { 0 } else { spared };
        for edit in self.unsynced().take(spared) {
            contents.apply(edit.clone());
        }
        contents
    }
}

fn fails_if(failing: bool) -> io::Result<()> {
    if failing { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
}

impl ModelDisk {
    /// How long each sync, and each piece of work on a snapshot, takes from now on.
    pub fn set_delay(&self, delay: Duration) {
        lock(&self.0).delay = delay;
    }

    /// While it is set, syncs and writes of snapshots fail.
    pub fn set_failing(&self, failing: bool) {
        lock(&self.0).failing = failing;
    }

    /// How many writes a power cut could lose now.
    pub fn unsynced(&self) -> usize {
        lock(&self.0).unsynced().count()
    }

    /// Loses the unsynced writes, but for the first `spared` of them. The server must be gone.
    pub fn cut_power(&self, spared: usize) {
        let platter = &mut *lock(&self.0);
        platter.durable = platter.surviving(spared);
        platter.queue.clear();
        (platter.visible, platter.broken) = (platter.durable.clone(), false);
    }

    /// What [`Self::cut_power`] would leave, as another disk, which the server that uses this one cannot touch.
    pub fn after_power_cut(&self, spared: usize) -> Self {
        let platter = lock(&self.0);
        let durable = platter.surviving(spared);
        let visible = durable.clone();
        let snapshot = platter.snapshot.clone();
        Self(Arc::new(Mutex::new(Platter { visible, durable, snapshot, ..Platter::default() })))
    }

    /// Changes the snapshot's last byte, or one in its header. Tells whether there is a snapshot.
    pub fn damage_snapshot(&self, in_header: bool) -> bool {
        let mut platter = lock(&self.0);
        let Some(mut bytes) = platter.snapshot.as_ref().map(|bytes| lock(bytes).clone()) else {
            return false;
        };
        let position = if in_header { 6 } else { bytes.len() - 1 };
        bytes[position] = bytes[position].wrapping_add(1);
        platter.snapshot = Some(Arc::new(Mutex::new(bytes)));
        true
    }

    /// Changes a byte of the last synced entry. Tells whether there is one.
    pub fn damage_log(&self) -> bool {
        let Platter { visible, durable, .. } = &mut *lock(&self.0);
        let Some((&index, record)) = durable.records.iter_mut().next_back() else { return false };
        record[1] = record[1].wrapping_add(1);
        visible.records.entry(index).and_modify(|own| own.clone_from(record));
        true
    }

    /// Whether the snapshot and every synced entry can be read.
    pub fn is_whole(&self) -> bool {
        let snapshot = self.snapshot().ok().flatten();
        snapshot.is_none_or(|file| crate::snapshot::read(file.at(0)).is_ok())
            && lock(&self.0).durable.records.values().all(|record| stored::decode_entry(record).is_ok())
    }

    /// The latest format version among the snapshot and the entries.
    pub fn newest_version(&self) -> Version {
        let platter = lock(&self.0);
        let logged = platter.visible.records.values().map(|record| record[0]);
        let kept = platter.snapshot.as_ref().map(|bytes| lock(bytes)[0]);
        logged.chain(kept).max().map(Version).unwrap_or_default()
    }

    /// Calls back when a ledger entry is written but not yet synced, and when a snapshot is about to be kept.
    pub fn watch(
        &self,
        logged: impl Fn(&Entry) + Send + Sync + 'static,
        keeping: impl Fn() + Send + Sync + 'static,
    ) {
        lock(&self.0).watcher =
            Some(Arc::new(Watcher { logged: Box::new(logged), keeping: Box::new(keeping) }));
    }

    fn watcher(&self) -> Option<Arc<Watcher>> {
        lock(&self.0).watcher.clone()
    }

    /// Whether the entry at an index, from a term, would survive a power cut, in the log or the snapshot.
    /// What has been damaged since counts as holding it.
    pub fn holds(&self, index: u64, term: u64) -> bool {
        let logged = lock(&self.0).durable.records.get(&index).map(|at| stored::decode_entry(at));
        let is_logged = match logged {
            None => false,
            Some(Ok(entry)) => entry.log_id.leader_id.term == term,
            Some(Err(_)) => true,
        };
        let covers = |file: Arc<dyn Blob>| match crate::snapshot::read_meta(file.at(0)) {
            Ok(meta) => crate::snapshot::next_index(&meta) > index,
            Err(_) => true,
        };
        is_logged || self.snapshot().ok().flatten().is_some_and(covers)
    }

    /// The voters that each entry after an index names, whether or not it is synced or committed.
    pub fn voters_after(&self, index: u64) -> Vec<BTreeSet<ServerId>> {
        let mut voters = Vec::new();
        for (_, record) in lock(&self.0).visible.records.range(index + 1..) {
            if let Ok(LogEntry { payload: EntryPayload::Membership(group), .. }) =
                stored::decode_entry(record)
            {
                voters.extend(group.get_joint_config().last().cloned());
            }
        }
        voters
    }

    fn finish_sync(&self, number: u64) {
        let mut platter = lock(&self.0);
        let mut waiting = Vec::new();
        platter.broken |= platter.failing;
        while let Some((_, pending)) = platter.queue.pop_front_if(|(queued, _)| *queued <= number) {
            match pending {
                Pending::Edit(_) if platter.broken => {}
                Pending::Edit(edit) => platter.durable.apply(edit),
                Pending::Sync(then) => waiting.push(then),
            }
        }
        let broken = platter.broken;
        drop(platter);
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
        let mut platter = lock(&self.0);
        fails_if(platter.broken)?;
        platter.visible.apply(edit.clone());
        platter.push(Pending::Edit(edit.clone()));
        drop(platter);
        if let (Some(watcher), Edit::Append(records)) = (self.watcher(), edit) {
            for (_, record) in records {
                if let Ok(LogEntry { payload: EntryPayload::Normal(Proposal(entries)), .. }) =
                    stored::decode_entry(&record)
                {
                    entries.iter().for_each(&watcher.logged);
                }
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
        let platter = lock(&self.0);
        let mut bytes = 0;
        let records = platter.visible.records.range(range.start..range.end.max(range.start));
        let fitting = records.take_while(|(_, record)| {
            bytes += record.len();
            bytes - record.len() <= max_bytes
        });
        Ok(fitting.map(|(&index, record)| (index, record.clone())).collect())
    }

    fn end(&self) -> io::Result<u64> {
        Ok(lock(&self.0).visible.records.last_key_value().map_or(0, |(index, _)| index + 1))
    }

    fn purge(&self, before: u64) {
        let Platter { visible, durable, .. } = &mut *lock(&self.0);
        for contents in [visible, durable] {
            contents.records = contents.records.split_off(&before);
        }
    }

    fn snapshot(&self) -> io::Result<Option<Arc<dyn Blob>>> {
        let bytes = lock(&self.0).snapshot.clone();
        Ok(bytes.map(|bytes| Arc::new(Sheet { disk: self.clone(), bytes }) as _))
    }

    fn draft(&self) -> io::Result<Arc<dyn Blob>> {
        Ok(Arc::new(Sheet { disk: self.clone(), bytes: Arc::default() }))
    }

    fn reopen(&self) -> io::Result<()> {
        fails_if(lock(&self.0).failing)?;
        self.cut_power(0);
        Ok(())
    }

    fn replace_log(&self, edits: Vec<Edit>) -> io::Result<()> {
        let mut platter = lock(&self.0);
        fails_if(platter.failing)?;
        platter.durable = Contents::default();
        for edit in edits {
            platter.durable.apply(edit);
        }
        drop(platter);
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

struct Sheet {
    disk: ModelDisk,
    bytes: Arc<Mutex<Vec<u8>>>,
}

impl Blob for Sheet {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        io::Read::read(&mut lock(&self.bytes).get(offset as usize..).unwrap_or_default(), buffer)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        fails_if(lock(&self.disk.0).failing)?;
        let mut file = lock(&self.bytes);
        let mut cursor = io::Cursor::new(&mut *file);
        cursor.set_position(offset);
        io::Write::write_all(&mut cursor, bytes)
    }

    fn keep(&self) -> io::Result<()> {
        self.disk.watcher().inspect(|watcher| (watcher.keeping)());
        let mut platter = lock(&self.disk.0);
        fails_if(platter.failing).map(|()| platter.snapshot = Some(self.bytes.clone()))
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
        // The first write is number 1, and its sync number 2.
        disk.finish_sync(2);
        assert_eq!((disk.unsynced(), disk.after_power_cut(1).end().unwrap()), (1, 0));
    }
}
