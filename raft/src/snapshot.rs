//! A snapshot: a version, a header and the ledger's records, in blocks that are checked one by one.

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
/// A block ends with the first record that brings it to this size.
const BLOCK: usize = 256 << 10;
const VERSION_DAMAGED: &str = "the format version at offset 0 is damaged";

#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    last: Option<Position>,
    members_since: Option<Position>,
    members: StoredMembership,
}

/// A copy of a ledger, so that entries can be applied while it is encoded and written.
pub(crate) struct Contents {
    /// The cluster's, in which it is written.
    version: Version,
    records: Box<dyn Iterator<Item = Record> + Send + Sync>,
}

impl Contents {
    pub(crate) fn of(ledger: &Ledger) -> Self {
        Self { version: ledger.version(), records: Box::new(ledger.records()) }
    }
}

/// A block is its length, its bytes and a checksum of every block so far. An empty one is the last.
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

struct Blocks<R> {
    file: R,
    format: Format,
    offset: u64,
    sum: crc32fast::Hasher,
}

impl<R: Read> Blocks<R> {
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

    /// Fewer at the end of the file. A damaged length claims no more memory than the file has bytes.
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

    fn next<T: DeserializeOwned>(&mut self) -> io::Result<Vec<T>> {
        let block = self.next_block()?;
        let mut rest = &block[..];
        std::iter::from_fn(|| (!rest.is_empty()).then(|| Ok(self.format.next(&mut rest)?))).collect()
    }
}

/// The first log index that a snapshot does not cover.
pub(crate) fn next_index(meta: &SnapshotMeta) -> u64 {
    meta.last_log_id.map_or(0, |last| last.index + 1)
}

pub(crate) fn read_meta(file: impl Read) -> io::Result<SnapshotMeta> {
    Ok(Blocks::open(file)?.0)
}

pub(crate) fn read(file: impl Read) -> io::Result<(SnapshotMeta, Ledger)> {
    let (meta, mut blocks) = Blocks::open(file)?;
    let mut failure = None;
    let next = || blocks.next().map_err(|error| failure = Some(error)).ok().filter(|block| !block.is_empty());
    let ledger = Ledger::restore(std::iter::from_fn(next).flatten());
    failure.map_or(Ok(()), Err)?;
    let ledger = ledger.map_err(|why| SNAPSHOT.malformed(why))?;
    // No checksum covers the first byte.
    if ledger.version() != blocks.format.version() {
        return Err(damage(VERSION_DAMAGED));
    }
    Ok((meta, ledger))
}

/// A snapshot that names an unknown version, and is whole in a known one, is damaged and not from a later release.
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

/// Checks every block, and decodes only the first with records. It returns what the snapshot covers.
fn verify(file: impl Read) -> io::Result<SnapshotMeta> {
    let (meta, mut blocks) = Blocks::open(file)?;
    blocks.next::<Record>()?;
    while !blocks.next_block()?.is_empty() {}
    Ok(meta)
}

/// A snapshot's data, as openraft passes it around.
pub(crate) enum SnapshotData {
    Kept(Arc<dyn Blob>),
    /// A draft from the leader, and the ledger that it proved to hold.
    Arrived(Arc<dyn Blob>, Box<Ledger>),
}

/// Where the latest snapshot is kept.
#[derive(Clone)]
pub(crate) struct SnapshotStore {
    pub(crate) disk: Arc<dyn Disk>,
    /// What the file covers. A slow build must not overwrite a later snapshot from the leader.
    covers: Arc<Mutex<Option<LogId>>>,
}

impl SnapshotStore {
    pub(crate) fn new(disk: Arc<dyn Disk>) -> Self {
        Self { disk, covers: Arc::default() }
    }

    fn open<T>(&self, read: impl FnOnce(Arc<dyn Blob>) -> io::Result<T>) -> io::Result<Option<T>> {
        let opened = self.disk.snapshot().and_then(|file| file.map(read).transpose());
        opened.map_err(about(self.disk.path().join("snapshot")))
    }

    pub(crate) fn load(&self) -> io::Result<(SnapshotMeta, Ledger)> {
        let (meta, ledger) = self.open(|file| read_own(&file))?.unwrap_or_default();
        let mut covers = lock(&self.covers);
        *covers = meta.last_log_id.max(*covers);
        Ok((meta, ledger))
    }

    pub(crate) fn current(&self) -> io::Result<Option<Snapshot>> {
        self.open(|file| Ok(Snapshot { meta: read_meta(file.at(0))?, snapshot: SnapshotData::Kept(file) }))
    }

    /// Fails unless the file is whole, and is there if one has been kept.
    pub(crate) fn verify(&self) -> io::Result<()> {
        let kept = *lock(&self.covers);
        let found = self.open(|file| verify(file.at(0)))?.unwrap_or_default();
        if found.last_log_id < kept {
            return Err(about(self.disk.path().join("snapshot"))(damage("it is missing or old")));
        }
        Ok(())
    }

    pub(crate) fn save(&self, meta: SnapshotMeta, contents: Contents) -> io::Result<Snapshot> {
        let draft = self.disk.draft()?;
        write(draft.at(0), &meta, contents)?;
        self.keep(&meta, &*draft)?;
        Ok(Snapshot { meta, snapshot: SnapshotData::Kept(draft) })
    }

    pub(crate) fn install(&self, meta: &SnapshotMeta, data: SnapshotData) -> io::Result<Ledger> {
        match data {
            SnapshotData::Arrived(draft, ledger) => self.keep(meta, &*draft).map(|()| *ledger),
            SnapshotData::Kept(file) => {
                let (_, ledger) = read(file.at(0))?;
                self.save(meta.clone(), Contents::of(&ledger)).map(|_| ledger)
            }
        }
    }

    pub(crate) fn keep(&self, meta: &SnapshotMeta, draft: &dyn Blob) -> io::Result<()> {
        let mut covers = lock(&self.covers);
        if *covers <= meta.last_log_id {
            draft.keep()?;
            *covers = meta.last_log_id;
        }
        Ok(())
    }
}
