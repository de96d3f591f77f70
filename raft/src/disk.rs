//! The one place that knows sled, and what it takes to make sled durable.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::mpsc;

/// sled keeps large pages in `blobs/` files that it never syncs. Values this small make none.
const CHUNK: usize = 4096;
const CACHE_BYTES: u64 = 64 << 20;

/// Sorts after every record's key.
const SETTING: u8 = 1;
const RECORD: u8 = 0;

type Synced = Box<dyn FnOnce(io::Result<()>) + Send>;

/// Numbered records and a few named settings. Writes show at once, and are durable after [`Self::sync`].
#[derive(Clone)]
pub(crate) struct Disk {
    db: sled::Db,
    syncs: mpsc::Sender<Synced>,
    purges: mpsc::Sender<u64>,
}

impl Disk {
    pub(crate) fn open(dir: &Path) -> io::Result<Self> {
        let db = sled::Config::new().path(dir).cache_capacity(CACHE_BYTES).flush_every_ms(None).open()?;
        let file = File::open(dir.join("db"))?;
        // sled syncs neither its settings file nor the names of new files.
        for path in [&dir.join("conf"), dir].into_iter().chain(dir.parent()) {
            File::open(path)?.sync_all()?;
        }
        let (syncs, purges) = (mpsc::channel(), mpsc::channel());
        let (flushed, purged) = (db.clone(), db.clone());
        std::thread::Builder::new()
            .name("log-sync".into())
            .spawn(move || sync_in_groups(&flushed, &file, &syncs.1))?;
        std::thread::Builder::new().name("log-purge".into()).spawn(move || purge(&purged, &purges.1))?;
        Ok(Self { db, syncs: syncs.0, purges: purges.0 })
    }

    /// Calls back once everything written so far would survive a power cut.
    pub(crate) fn sync(&self, then: impl FnOnce(io::Result<()>) + Send + 'static) {
        if let Err(mpsc::SendError(then)) = self.syncs.send(Box::new(then)) {
            then(Err(io::Error::other("the log's sync thread has stopped")));
        }
    }

    pub(crate) async fn synced(&self) -> io::Result<()> {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        self.sync(|result| _ = sender.send(result));
        receiver.await.map_err(io::Error::other)?
    }

    pub(crate) fn setting(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.db.get([&[SETTING], name.as_bytes()].concat())?.map(|value| value.to_vec()))
    }

    pub(crate) fn set(&self, name: &str, value: Vec<u8>) -> io::Result<()> {
        Ok(self.db.insert([&[SETTING], name.as_bytes()].concat(), value).map(drop)?)
    }

    /// Writes all of the records or none.
    pub(crate) fn append(&self, records: &[(u64, Vec<u8>)]) -> io::Result<()> {
        let mut batch = sled::Batch::default();
        for (index, record) in records {
            for (number, chunk) in (0..).zip(record.chunks(CHUNK)) {
                batch.insert(&key(*index, number), chunk);
            }
        }
        Ok(self.db.apply_batch(batch)?)
    }

    /// The records in a range, stopping at the first to bring their size past `max_bytes`.
    pub(crate) fn read(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<(u64, Vec<u8>)>> {
        let (mut records, mut bytes) = (Vec::<(u64, Vec<u8>)>::new(), 0);
        for item in self.db.range(key(range.start, 0)..key(range.end.max(range.start), 0)) {
            let (key, chunk) = item?;
            match records.last_mut() {
                Some((index, record)) if *index == index_of(&key) => record.extend_from_slice(&chunk),
                _ if bytes > max_bytes => break,
                _ => records.push((index_of(&key), chunk.to_vec())),
            }
            bytes += chunk.len();
        }
        Ok(records)
    }

    pub(crate) fn last_index(&self) -> io::Result<Option<u64>> {
        Ok(self.db.range(..[SETTING]).keys().next_back().transpose()?.map(|key| index_of(&key)))
    }

    /// Removes the records from an index on, all or none.
    pub(crate) fn truncate(&self, from: u64) -> io::Result<()> {
        let mut batch = sled::Batch::default();
        for key in self.db.range(&key(from, 0)[..]..&[SETTING][..]).keys() {
            batch.remove(key?);
        }
        Ok(self.db.apply_batch(batch)?)
    }

    /// Removes the records before an index, in the background.
    pub(crate) fn purge(&self, before: u64) {
        let _ = self.purges.send(before);
    }
}

fn key(index: u64, chunk: u32) -> [u8; 13] {
    let mut key = [RECORD; 13];
    key[1..9].copy_from_slice(&index.to_be_bytes());
    key[9..].copy_from_slice(&chunk.to_be_bytes());
    key
}

fn index_of(key: &[u8]) -> u64 {
    key.iter().skip(1).take(8).fold(0, |index, &byte| index << 8 | u64::from(byte))
}

/// One sync serves everyone who asked while the last was under way.
fn sync_in_groups(db: &sled::Db, file: &File, requests: &mpsc::Receiver<Synced>) {
    while let Ok(first) = requests.recv() {
        let waiting: Vec<Synced> = std::iter::once(first).chain(requests.try_iter()).collect();
        // `flush` only calls `sync_file_range`, which a power cut undoes.
        let result = db.flush().map_err(io::Error::from).and_then(|_| file.sync_data());
        for then in waiting {
            then(result.as_ref().copied().map_err(|error| io::Error::new(error.kind(), error.to_string())));
        }
    }
}

fn purge(db: &sled::Db, requests: &mpsc::Receiver<u64>) {
    for before in requests {
        // One key at a time: a batch would hold every removed page in memory.
        if let Err(error) = db.range(..key(before, 0)).keys().try_for_each(|key| db.remove(key?).map(drop)) {
            tracing::warn!(%error, "could not remove old log entries");
        }
    }
}

/// Replaces a file so that a power cut leaves the old contents or the new.
pub(crate) fn write_durably(path: &Path, contents: &[u8]) -> io::Result<()> {
    let temporary = path.with_added_extension("new");
    let mut file = File::create(&temporary)?;
    file.write_all(contents)?;
    file.sync_data()?;
    std::fs::rename(&temporary, path)?;
    path.parent().map_or(Ok(()), |dir| File::open(dir)?.sync_all())
}
