//! The one place that knows sled, and what it takes to make sled durable.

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

use super::{Edit, Record, Synced, damage};
use crate::stored;

/// sled keeps large pages in `blobs/` files that it never syncs. Values this small make none.
const CHUNK: usize = 4096;
/// Sorts after every record's key.
const HEAD: &[u8] = &[1];

/// Part of every write.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Head {
    /// How many writes there have been.
    writes: u64,
    end: u64,
    settings: BTreeMap<String, Vec<u8>>,
}

pub(super) struct Records {
    db: Arc<opening::Db>,
    head: Arc<Mutex<Head>>,
    syncs: mpsc::Sender<Synced>,
    purges: mpsc::Sender<u64>,
}

impl Records {
    /// sled takes any damage for the end of its file, and drops what follows without a word. So `mark`,
    /// a file of its own, counts the writes that have been synced.
    pub(super) fn open(dir: &Path, mark: &Path) -> io::Result<Self> {
        if let Ok(file) = File::open(dir.join("db")) {
            // After a failed sync, the kernel's cache holds pages that it will never write.
            file.sync_data()?;
            fadvise(&file, 0, None, Advice::DontNeed)?;
        }
        let db = Arc::new(opening::open(dir)?);
        let head: Head =
            db.get(HEAD).map_err(plain)?.map_or(Ok(Head::default()), |at| stored::decode(&at))?;
        let mark = Mark(File::options().read(true).write(true).create(true).truncate(false).open(mark)?);
        if let lost @ 1.. = mark.read().saturating_sub(head.writes) {
            let whole = head.end;
            return Err(damage(format!("{lost} synced writes are lost, from entry {whole} on")));
        }
        let file = File::open(dir.join("db"))?;
        db.flush().map_err(plain)?;
        mark.write(head.writes)?;
        // sled syncs neither its own files nor their names.
        for path in dir.read_dir()?.map(|entry| Ok(entry?.path())).chain([io::Result::Ok(dir.into())]) {
            File::open(path?)?.sync_all()?;
        }
        dir.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())?;

        let syncs = mpsc::channel();
        let purges = mpsc::channel();
        let head = Arc::new(Mutex::new(head));
        let syncer = Syncer { db: db.clone(), file, head: head.clone(), mark };
        let purged = db.clone();
        std::thread::Builder::new().name("log-sync".into()).spawn(move || syncer.serve(&syncs.1))?;
        std::thread::Builder::new().name("log-purge".into()).spawn(move || purge(&purged, &purges.1))?;
        Ok(Self { db, head, syncs: syncs.0, purges: purges.0 })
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
                    batch.remove(key.map_err(plain)?);
                }
                head.end = head.end.min(from);
            }
            Edit::Set(name, value) => _ = head.settings.insert(name.into(), value),
        }
        batch.insert(HEAD, stored::encode(&head)?);
        self.db.apply_batch(batch).map_err(plain)?;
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
            let (key, chunk) = item.map_err(plain)?;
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

fn key(index: u64, chunk: u32) -> [u8; 13] {
    let mut key = [0; 13];
    key[1..9].copy_from_slice(&index.to_be_bytes());
    key[9..].copy_from_slice(&chunk.to_be_bytes());
    key
}

fn index_of(key: &[u8]) -> u64 {
    key.iter().skip(1).take(8).fold(0, |index, &byte| index << 8 | u64::from(byte))
}

fn plain(error: sled::Error) -> io::Error {
    match error {
        sled::Error::Io(error) if error.kind() != io::ErrorKind::UnexpectedEof => error,
        sled::Error::Corruption { .. } => damage("a page of it, or of a file beside it, fails sled's checks"),
        other => damage(other),
    }
}

/// Written after each sync and never synced itself: it costs no time, and may lag but cannot lead.
struct Mark(File);

impl Mark {
    /// One that cannot be read vouches for nothing.
    fn read(&self) -> u64 {
        let mut bytes = [0; 13];
        let whole = self.0.read_exact_at(&mut bytes, 0).ok();
        whole.and_then(|()| stored::decode(&bytes).ok()).map_or(0, u64::from_le_bytes)
    }

    fn write(&self, writes: u64) -> io::Result<()> {
        self.0.write_all_at(&stored::encode(&writes.to_le_bytes())?, 0)
    }
}

struct Syncer {
    db: Arc<opening::Db>,
    file: File,
    head: Arc<Mutex<Head>>,
    mark: Mark,
}

impl Syncer {
    /// One sync serves everyone who asked while the last was under way.
    fn serve(self, requests: &mpsc::Receiver<Synced>) {
        let mut result = Ok(());
        while let Ok(first) = requests.recv() {
            let waiting: Vec<Synced> = std::iter::once(first).chain(requests.try_iter()).collect();
            // The kernel reports a lost write once, so a later success would be a lie.
            result = result.and_then(|()| self.sync());
            for then in waiting {
                then(result.as_ref().copied().map_err(|why| io::Error::new(why.kind(), why.to_string())));
            }
        }
    }

    fn sync(&self) -> io::Result<()> {
        let writes = lock(&self.head).writes;
        // `flush` only calls `sync_file_range`, which a power cut undoes.
        self.db.flush().map_err(plain)?;
        self.file.sync_data()?;
        self.mark.write(writes)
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
