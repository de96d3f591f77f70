//! The log's records in sled, and the extra work that makes sled durable. Only this folder uses sled.
//!
//! Each record is stored as chunks, under keys that sort by its index. One thread syncs and another purges.
//! `opening` guards against sled's failures as it opens and closes.

mod opening;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};

use berth_net::lock;
use rustix::fs::{Advice, fadvise};
use serde::{Deserialize, Serialize};

use super::{Edit, Record, Synced, damage, encoding};

/// Records are cut into chunks of this many bytes. sled puts large pages in files under `blobs/`, which it
/// never syncs, and values this small make no such page.
const CHUNK: usize = 4096;
/// The key of the [`Head`]. It sorts after the key of every record.
const HEAD: &[u8] = &[1];

/// The log's summary, which is rewritten in the same atomic batch as every edit.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Head {
    /// How many edits there have been.
    writes: u64,
    /// The index after the last record.
    end: u64,
    settings: BTreeMap<String, Vec<u8>>,
}

/// An open log.
pub(super) struct Records {
    db: Arc<opening::Db>,
    /// The head as it was last written. Its lock also keeps writes in order.
    head: Arc<Mutex<Head>>,
    /// Requests to the sync thread.
    syncs: mpsc::Sender<Synced>,
    /// Requests to the purge thread, each with the first index to keep.
    purges: mpsc::Sender<u64>,
}

impl Records {
    /// Opens or creates the log in `dir`, and starts its threads.
    ///
    /// sled takes any damage for the end of its file, and silently drops all that follows. To notice that,
    /// the separate file `synced_path` counts the writes that have been synced, and a log with fewer writes
    /// counts as damaged.
    pub(super) fn open(dir: &Path, synced_path: &Path) -> io::Result<Self> {
        if let Ok(file) = File::open(dir.join("db")) {
            // After a failed sync, the kernel's cache has pages that it will never write. Drop them, so that
            // only what is really on the disk is read.
            file.sync_data()?;
            fadvise(&file, 0, None, Advice::DontNeed)?;
        }
        let db = Arc::new(opening::open(dir)?);
        let head: Head = match db.get(HEAD).map_err(to_io_error)? {
            Some(bytes) => encoding::decode(&bytes)?,
            None => Head::default(),
        };
        let synced_file =
            File::options().read(true).write(true).create(true).truncate(false).open(synced_path)?;
        let synced_count = SyncedCount(synced_file);
        let lost = synced_count.read().saturating_sub(head.writes);
        if lost > 0 {
            return Err(damage(format!("{lost} synced writes are lost, from entry {} on", head.end)));
        }
        let file = File::open(dir.join("db"))?;
        db.flush().map_err(to_io_error)?;
        synced_count.write(head.writes)?;
        // sled syncs neither its own files nor the directories that name them.
        for entry in dir.read_dir()? {
            File::open(entry?.path())?.sync_all()?;
        }
        File::open(dir)?.sync_all()?;
        if let Some(parent) = dir.parent() {
            File::open(parent)?.sync_all()?;
        }

        let (syncs, sync_requests) = mpsc::channel();
        let (purges, purge_requests) = mpsc::channel();
        let head = Arc::new(Mutex::new(head));
        let syncer = Syncer { db: db.clone(), file, head: head.clone(), synced_count };
        let purged = db.clone();
        std::thread::Builder::new().name("log-sync".into()).spawn(move || syncer.serve(&sync_requests))?;
        std::thread::Builder::new()
            .name("log-purge".into())
            .spawn(move || purge(&purged, &purge_requests))?;
        Ok(Self { db, head, syncs, purges })
    }

    pub(super) fn write(&self, edit: Edit) -> io::Result<()> {
        let mut current = lock(&self.head);
        let mut head = current.clone();
        let mut batch = sled::Batch::default();
        head.writes += 1;
        match edit {
            Edit::Append(records) => {
                for (index, record) in records {
                    for (number, chunk) in (0..).zip(record.chunks(CHUNK)) {
                        batch.insert(&key(index, number), chunk);
                    }
                    head.end = head.end.max(index + 1);
                }
            }
            Edit::Truncate(from) => {
                for key in self.db.range(&key(from, 0)[..]..HEAD).keys() {
                    batch.remove(key.map_err(to_io_error)?);
                }
                head.end = head.end.min(from);
            }
            Edit::Set(name, value) => _ = head.settings.insert(name.into(), value),
        }
        batch.insert(HEAD, encoding::encode(&head)?);
        self.db.apply_batch(batch).map_err(to_io_error)?;
        *current = head;
        Ok(())
    }

    pub(super) fn sync(&self, then: Synced) {
        if let Err(mpsc::SendError(then)) = self.syncs.send(then) {
            then(Err(io::Error::other("the log's sync thread has stopped")));
        }
    }

    pub(super) fn setting(&self, name: &str) -> Option<Vec<u8>> {
        lock(&self.head).settings.get(name).cloned()
    }

    pub(super) fn end(&self) -> u64 {
        lock(&self.head).end
    }

    pub(super) fn read(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Record>> {
        let mut records = Vec::<Record>::new();
        let mut bytes = 0;
        for item in self.db.range(key(range.start, 0)..key(range.end.max(range.start), 0)) {
            let (key, chunk) = item.map_err(to_io_error)?;
            match records.last_mut() {
                Some((index, record)) if *index == index_of(&key) => record.extend_from_slice(&chunk),
                _ if bytes > max_bytes => break,
                _ => records.push((index_of(&key), chunk.to_vec())),
            }
            bytes += chunk.len();
        }
        Ok(records)
    }

    pub(super) fn purge(&self, before: u64) {
        let _ = self.purges.send(before);
    }
}

/// The key of one chunk of a record: a zero byte, the record's index and the chunk's number, in big-endian so
/// that keys sort in order.
fn key(index: u64, chunk: u32) -> [u8; 13] {
    let mut key = [0; 13];
    key[1..9].copy_from_slice(&index.to_be_bytes());
    key[9..].copy_from_slice(&chunk.to_be_bytes());
    key
}

/// The record's index in a key that [`key`] made.
fn index_of(key: &[u8]) -> u64 {
    key.iter().skip(1).take(8).fold(0, |index, &byte| index << 8 | u64::from(byte))
}

/// Converts sled's error. Anything but a failed system call counts as damage, and so does a file that ends
/// too soon.
fn to_io_error(error: sled::Error) -> io::Error {
    match error {
        sled::Error::Io(error) if error.kind() != io::ErrorKind::UnexpectedEof => error,
        sled::Error::Corruption { .. } => damage("a page of it, or of a file beside it, fails sled's checks"),
        other => damage(other),
    }
}

/// The file that counts the log's synced writes. It is written after each sync, but is not synced then
/// itself, so it costs no time. After a crash it may be too low, but never too high.
struct SyncedCount(File);

impl SyncedCount {
    /// Returns 0 if the file is empty or damaged, so that it proves no loss.
    fn read(&self) -> u64 {
        // A version byte, eight bytes of count, and a checksum of four.
        let mut bytes = [0; 13];
        if self.0.read_exact_at(&mut bytes, 0).is_err() {
            return 0;
        }
        encoding::decode(&bytes).map_or(0, u64::from_le_bytes)
    }

    fn write(&self, writes: u64) -> io::Result<()> {
        self.0.write_all_at(&encoding::encode(&writes.to_le_bytes())?, 0)
    }
}

/// The state of the thread that syncs the log.
struct Syncer {
    db: Arc<opening::Db>,
    /// sled's main file, opened a second time so that it can be synced.
    file: File,
    head: Arc<Mutex<Head>>,
    synced_count: SyncedCount,
}

impl Syncer {
    /// Syncs on request until the log is closed. One sync serves all the requests that came during the
    /// previous one.
    fn serve(self, requests: &mpsc::Receiver<Synced>) {
        let mut result = Ok(());
        while let Ok(first) = requests.recv() {
            let waiting: Vec<Synced> = std::iter::once(first).chain(requests.try_iter()).collect();
            // After one failure, every later sync fails too. The kernel reports a lost write only once, so a
            // later success would not mean that the data is safe.
            result = result.and_then(|()| self.sync());
            for then in waiting {
                then(result.as_ref().copied().map_err(|why| io::Error::new(why.kind(), why.to_string())));
            }
        }
    }

    fn sync(&self) -> io::Result<()> {
        let writes = lock(&self.head).writes;
        // sled's `flush` only calls `sync_file_range`, which does not survive a power cut, so `fdatasync`
        // follows.
        self.db.flush().map_err(to_io_error)?;
        self.file.sync_data()?;
        self.synced_count.write(writes)
    }
}

/// The purge thread: removes the records before each index that it is sent, until the log is closed.
fn purge(db: &sled::Db, requests: &mpsc::Receiver<u64>) {
    for before in requests {
        // Keys are removed one at a time, because a batch would keep every removed page in memory.
        if let Err(error) = db.range(..key(before, 0)).keys().try_for_each(|key| db.remove(key?).map(drop)) {
            tracing::warn!(%error, "could not remove old log entries");
        }
    }
}
