//! The snapshot file's format, and the store that keeps the latest snapshot.
//!
//! A snapshot is a format version byte, followed by blocks. The first block has the header, the next have the
//! ledger's records, and an empty block ends the file. Each block is its length, its bytes, and a CRC-32 of
//! all the blocks so far.

use std::io;
use std::io::{ErrorKind, Read, Write};
use std::sync::{Arc, Mutex};

use berth_net::codec::Format;
use berth_net::lock;
use berth_sched::ledger::{Ledger, Record};
use berth_sched::version::Version;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::disk::{Blob, Disk, about, damage};
use crate::stored::{Position, StoredMembership};
use crate::{LogId, Members, Snapshot, SnapshotMeta};

const SNAPSHOT: Format = Format::new("snapshot");
/// The target size of a block, in bytes. A block ends with the first record that brings it to this size.
const BLOCK: usize = 256 << 10;
const VERSION_DAMAGED: &str = "the format version at offset 0 is damaged";

/// Raft's part of a snapshot.
#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    /// The last log entry that the snapshot covers.
    last: Option<Position>,
    /// The log entry that set `members`.
    members_since: Option<Position>,
    members: StoredMembership,
}

/// A cheap copy of a ledger's records. Entries can go on being applied while the copy is encoded and written.
pub(crate) struct Contents {
    /// The cluster's format version, in which the snapshot is written.
    version: Version,
    records: Box<dyn Iterator<Item = Record> + Send + Sync>,
}

impl Contents {
    pub(crate) fn of(ledger: &Ledger) -> Self {
        Self { version: ledger.version(), records: Box::new(ledger.records()) }
    }
}

/// Writes a whole snapshot.
pub(crate) fn write(mut file: impl Write, meta: &SnapshotMeta, contents: Contents) -> io::Result<()> {
    let format = SNAPSHOT.at(contents.version);
    let header = Header {
        last: meta.last_log_id.map(Position::from),
        members_since: meta.last_membership.log_id().map(Position::from),
        members: meta.last_membership.membership().into(),
    };
    let mut records = contents.records.fuse();
    let mut block = Vec::new();
    let mut sum = crc32fast::Hasher::new();
    file.write_all(&[contents.version.0])?;
    format.append(&mut block, &header)?;
    loop {
        let length = u32::try_from(block.len()).map_err(io::Error::other)?.to_le_bytes();
        sum.update(&length);
        sum.update(&block);
        for part in [&length[..], &block, &sum.clone().finalize().to_le_bytes()] {
            file.write_all(part)?;
        }
        if block.is_empty() {
            return Ok(());
        }
        block.clear();
        while block.len() < BLOCK
            && let Some(record) = records.next()
        {
            format.append(&mut block, &record)?;
        }
    }
}

/// Reads a snapshot block by block, and verifies each block's checksum.
struct Blocks<R> {
    file: R,
    /// The format version that the file is in.
    format: Format,
    /// How many bytes have been read, for error messages.
    offset: u64,
    /// The checksum of all the blocks so far.
    sum: crc32fast::Hasher,
}

impl<R: Read> Blocks<R> {
    /// Reads the version and the header. Returns the header's contents, and a reader at the first block of
    /// records.
    fn open(file: R) -> io::Result<(SnapshotMeta, Self)> {
        let mut blocks = Self { file, format: SNAPSHOT, offset: 0, sum: crc32fast::Hasher::new() };
        blocks.format = match &blocks.take(1)?[..] {
            [0] => return Err(damage("the block at offset 0 is damaged or cut short")),
            version => SNAPSHOT.open(version)?.0,
        };
        let header: Header = blocks.next()?.pop().ok_or_else(|| damage("the snapshot has no header"))?;
        let last_membership = Members::new(header.members_since.map(LogId::from), header.members.try_into()?);
        Ok((SnapshotMeta { last_log_id: header.last.map(LogId::from), last_membership }, blocks))
    }

    /// Reads `count` bytes, or fewer at the end of the file. The buffer grows as it is filled, so a damaged
    /// length cannot claim more memory than the file has bytes.
    fn take(&mut self, count: u32) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.offset += self.file.by_ref().take(count.into()).read_to_end(&mut bytes)? as u64;
        Ok(bytes)
    }

    fn next_block(&mut self) -> io::Result<Vec<u8>> {
        let start = self.offset;
        let length = self.take(4)?;
        let block = self.take(length.first_chunk().map_or(0, |length| u32::from_le_bytes(*length)))?;
        self.sum.update(&length);
        self.sum.update(&block);
        if self.take(4)? != self.sum.clone().finalize().to_le_bytes() {
            return Err(damage(format!("the block at offset {start} is damaged or cut short")));
        }
        Ok(block)
    }

    /// Decodes the values in the next block. There are none in the block that ends the file.
    fn next<T: DeserializeOwned>(&mut self) -> io::Result<Vec<T>> {
        let block = self.next_block()?;
        let mut rest = &block[..];
        let mut values = Vec::new();
        while !rest.is_empty() {
            values.push(self.format.next(&mut rest)?);
        }
        Ok(values)
    }
}

/// The first log index that a snapshot does not cover.
pub(crate) fn next_index(meta: &SnapshotMeta) -> u64 {
    meta.last_log_id.map_or(0, |last| last.index + 1)
}

/// Reads only a snapshot's header.
pub(crate) fn read_meta(file: impl Read) -> io::Result<SnapshotMeta> {
    Ok(Blocks::open(file)?.0)
}

/// Reads a whole snapshot, and rebuilds its ledger.
pub(crate) fn read(file: impl Read) -> io::Result<(SnapshotMeta, Ledger)> {
    let (meta, mut blocks) = Blocks::open(file)?;
    let mut failure = None;
    let next_records = || match blocks.next() {
        Ok(records) if records.is_empty() => None,
        Ok(records) => Some(records),
        Err(error) => {
            failure = Some(error);
            None
        }
    };
    let ledger = Ledger::restore(std::iter::from_fn(next_records).flatten());
    if let Some(error) = failure {
        return Err(error);
    }
    let ledger = ledger.map_err(|why| SNAPSHOT.malformed(why))?;
    // No checksum covers the version byte, so compare it with the version that the ledger itself records.
    if ledger.version() != blocks.format.version() {
        return Err(damage(VERSION_DAMAGED));
    }
    Ok((meta, ledger))
}

/// Reads this server's own snapshot. If its first byte names an unknown version but the rest is valid in a
/// known one, the error says that the byte is damaged, and not that a later release wrote the file.
fn read_own(file: &Arc<dyn Blob>) -> io::Result<(SnapshotMeta, Ledger)> {
    let is_whole_in = |version: u8| read([version].chain(file.at(1))).is_ok();
    match read(file.at(0)) {
        Err(error)
            if error.kind() == ErrorKind::Unsupported
                && (Version::FIRST.0..=Version::NEWEST.0).any(is_whole_in) =>
        {
            Err(damage(VERSION_DAMAGED))
        }
        result => result,
    }
}

/// Verifies every block's checksum, and returns the header's contents. Only the first block of records is
/// decoded.
fn verify(file: impl Read) -> io::Result<SnapshotMeta> {
    let (meta, mut blocks) = Blocks::open(file)?;
    blocks.next::<Record>()?;
    while !blocks.next_block()?.is_empty() {}
    Ok(meta)
}

/// A snapshot's data, as openraft passes it around.
pub(crate) enum SnapshotData {
    /// This server's current snapshot file.
    Kept(Arc<dyn Blob>),
    /// A draft that has arrived from the leader, with the ledger that was read from it in checking it.
    Arrived(Arc<dyn Blob>, Box<Ledger>),
}

/// Keeps the latest snapshot on a disk. Its methods block.
#[derive(Clone)]
pub(crate) struct SnapshotStore {
    pub(crate) disk: Arc<dyn Disk>,
    /// The last log entry that the current snapshot covers. It keeps a slow local snapshot from overwriting a
    /// later one from the leader.
    covers: Arc<Mutex<Option<LogId>>>,
}

impl SnapshotStore {
    pub(crate) fn new(disk: Arc<dyn Disk>) -> Self {
        Self { disk, covers: Arc::default() }
    }

    /// Applies `read` to the snapshot file, and adds the file's path to any error. Returns `None` if there is
    /// no snapshot.
    fn open<T>(&self, read: impl FnOnce(Arc<dyn Blob>) -> io::Result<T>) -> io::Result<Option<T>> {
        let opened = self.disk.snapshot().and_then(|file| file.map(read).transpose());
        opened.map_err(about(self.disk.path().join("snapshot")))
    }

    /// Reads the snapshot. If there is none, this returns an empty ledger.
    pub(crate) fn load(&self) -> io::Result<(SnapshotMeta, Ledger)> {
        let (meta, ledger) = self.open(|file| read_own(&file))?.unwrap_or_default();
        let mut covers = lock(&self.covers);
        *covers = meta.last_log_id.max(*covers);
        Ok((meta, ledger))
    }

    /// Opens the snapshot, and reads only its header.
    pub(crate) fn current(&self) -> io::Result<Option<Snapshot>> {
        self.open(|file| Ok(Snapshot { meta: read_meta(file.at(0))?, snapshot: SnapshotData::Kept(file) }))
    }

    /// Fails if the snapshot file is damaged, or if it is missing or older than one that this store has had.
    pub(crate) fn verify(&self) -> io::Result<()> {
        let kept = *lock(&self.covers);
        let found = self.open(|file| verify(file.at(0)))?.unwrap_or_default();
        if found.last_log_id < kept {
            return Err(about(self.disk.path().join("snapshot"))(damage("it is missing or old")));
        }
        Ok(())
    }

    /// Writes a snapshot, and makes it the current one unless a later one is there already.
    pub(crate) fn save(&self, meta: SnapshotMeta, contents: Contents) -> io::Result<Snapshot> {
        let draft = self.disk.draft()?;
        write(draft.at(0), &meta, contents)?;
        self.keep(&meta, &*draft)?;
        Ok(Snapshot { meta, snapshot: SnapshotData::Kept(draft) })
    }

    /// Makes a snapshot that openraft has accepted the current one, and returns its ledger.
    pub(crate) fn install(&self, meta: &SnapshotMeta, data: SnapshotData) -> io::Result<Ledger> {
        match data {
            SnapshotData::Arrived(draft, ledger) => self.keep(meta, &*draft).map(|()| *ledger),
            SnapshotData::Kept(file) => {
                let (_, ledger) = read(file.at(0))?;
                self.save(meta.clone(), Contents::of(&ledger)).map(|_| ledger)
            }
        }
    }

    /// Makes a draft the current snapshot, unless the current one covers more of the log.
    pub(crate) fn keep(&self, meta: &SnapshotMeta, draft: &dyn Blob) -> io::Result<()> {
        let mut covers = lock(&self.covers);
        if *covers <= meta.last_log_id {
            draft.keep()?;
            *covers = meta.last_log_id;
        }
        Ok(())
    }
}
