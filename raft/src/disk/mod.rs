//! A replica's storage, as bytes. Nothing here knows Raft's types, or imports the rest of this crate.
//!
//! This file has the [`Disk`] trait, which lets a model stand in for real files.
//!
//! | File | Holds |
//! | --- | --- |
//! | `directory` | the real disk: a server's data directory |
//! | `records/` | the log's records, kept in sled |
//! | `segments` | a reader of sled's file that finds where it is damaged |
//! | `encoding` | the format version and checksum around every stored record |
//! | `model` | a disk in memory, for tests and the simulation |

mod directory;
pub(crate) mod encoding;
#[cfg(any(test, feature = "simulation"))]
mod model;
mod records;
mod segments;

use std::io;
use std::io::{Read, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::oneshot;

pub use self::directory::DAMAGED;
pub(crate) use self::directory::Directory;
#[cfg(any(test, feature = "simulation"))]
pub use self::model::ModelDisk;
#[cfg(any(test, feature = "simulation"))]
pub(crate) use self::model::Watcher;
#[cfg(test)]
pub(crate) use self::records::Head;

/// A callback that is given the result of a sync.
pub(crate) type Synced = Box<dyn FnOnce(io::Result<()>) + Send>;
/// A log index, and the encoded entry at that index.
pub(crate) type Record = (u64, Vec<u8>);

/// One write to the log. A crash keeps all of the write or none of it.
#[derive(Clone)]
pub(crate) enum Edit {
    Append(Vec<Record>),
    /// Removes the record at this index, and all later ones.
    Truncate(u64),
    /// Sets a named value, such as the vote.
    Set(&'static str, Vec<u8>),
}

/// A server's durable storage: a log of numbered records, a few named settings that are written in order with
/// them, and one snapshot file.
pub(crate) trait Disk: Send + Sync {
    /// The storage's path, for error messages.
    fn path(&self) -> PathBuf;

    /// Adds to an error the path of the log, and for damage the offset at which it lies if that is known.
    fn blame_log(&self, error: io::Error) -> io::Error {
        about(self.path())(error)
    }

    /// Makes an edit. Reads see it at once, but it is durable only after [`Self::sync`].
    fn write(&self, edit: Edit) -> io::Result<()>;

    /// Calls `then` once everything written so far would survive a power cut, or once that has failed.
    fn sync(&self, then: Synced);

    /// The value that [`Edit::Set`] last gave this name, if any.
    fn setting(&self, name: &str) -> io::Result<Option<Vec<u8>>>;

    /// Reads the records in a range of indexes. It stops after the first record that brings their total size
    /// past `max_bytes`.
    fn read(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Record>>;

    /// The index after the last record written.
    fn end(&self) -> io::Result<u64>;

    /// Removes the records before an index. The removal may happen later, in the background.
    fn purge(&self, before: u64);

    /// Opens the current snapshot, or returns `None` if there is none.
    fn snapshot(&self) -> io::Result<Option<Arc<dyn Blob>>>;

    /// Creates an empty temporary file. It is deleted when its last handle is dropped, unless [`Blob::keep`]
    /// has made it the snapshot.
    fn draft(&self) -> io::Result<Arc<dyn Blob>>;

    /// Closes the log and opens it again from what is durable. After a failed write, no write succeeds until
    /// this has been done.
    fn reopen(&self) -> io::Result<()>;

    /// Sets a damaged log aside, and starts a new log that has only these edits. A crash leaves either the
    /// whole new log or one that counts as damaged.
    fn replace_log(&self, edits: Vec<Edit>) -> io::Result<()>;

    /// Keeps a copy of a damaged snapshot that is about to be replaced, so that an admin can look at it.
    fn set_snapshot_aside(&self) {}

    /// Starts work that blocks, away from the async threads.
    fn run(&self, work: Box<dyn FnOnce() + Send>);
}

impl dyn Disk {
    /// Waits until everything written so far would survive a power cut.
    pub(crate) async fn synced(&self) -> io::Result<()> {
        let (sender, receiver) = oneshot::channel();
        self.sync(Box::new(|result| _ = sender.send(result)));
        receiver.await.map_err(io::Error::other)?
    }

    /// Does work that blocks by way of [`Disk::run`], and waits for its result.
    pub(crate) async fn offload<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (sender, receiver) = oneshot::channel();
        self.run(Box::new(|| _ = sender.send(work())));
        receiver.await.map_err(io::Error::other)?
    }
}

/// An open file with a snapshot or a draft of one. It stays readable even after a later snapshot has replaced
/// it.
pub(crate) trait Blob: Send + Sync {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    /// Makes this draft the current snapshot. A power cut leaves either the old snapshot or this one.
    fn keep(&self) -> io::Result<()>;
}

impl dyn Blob {
    pub(crate) fn at(&self, offset: u64) -> Cursor<'_> {
        Cursor { blob: self, offset }
    }
}

/// Reads or writes a [`Blob`] in sequence, from some offset on.
pub(crate) struct Cursor<'a> {
    blob: &'a dyn Blob,
    offset: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.blob.read_at(buffer, self.offset).inspect(|&count| self.offset += count as u64)
    }
}

impl Write for Cursor<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.blob.write_at(bytes, self.offset)?;
        self.offset += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// An error which says that stored data differs from what was written. Only such an error starts a repair.
pub(crate) fn damage(what: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.to_string())
}

/// Whether an error is of the kind that [`damage`] makes.
pub(crate) fn is_damage(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::InvalidData
}

/// Returns a function that puts a path in front of an error's message, for use with `map_err`.
pub(crate) fn about(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> io::Error {
    |error| io::Error::new(error.kind(), format!("{}: {error}", path.into().display()))
}
