//! What a replica needs of its storage, so that a model can stand in for a directory.

mod directory;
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
#[cfg(test)]
pub(crate) use self::records::Head;

pub(crate) type Synced = Box<dyn FnOnce(io::Result<()>) + Send>;
pub(crate) type Record = (u64, Vec<u8>);

/// One write to the log, which a crash keeps whole or not at all.
#[derive(Clone)]
pub(crate) enum Edit {
    Append(Vec<Record>),
    /// Removes the records from an index on.
    Truncate(u64),
    Set(&'static str, Vec<u8>),
}

/// Numbered records, a few named settings, and a snapshot.
pub(crate) trait Disk: Send + Sync {
    /// Where it is, for messages.
    fn path(&self) -> PathBuf;

    /// Says where in the log an error lies.
    fn blame_log(&self, error: io::Error) -> io::Error {
        about(self.path())(error)
    }

    /// The edit shows at once, and is durable after [`Self::sync`].
    fn write(&self, edit: Edit) -> io::Result<()>;

    /// Calls back once everything written so far would survive a power cut.
    fn sync(&self, then: Synced);

    fn setting(&self, name: &str) -> io::Result<Option<Vec<u8>>>;

    /// The records in a range, stopping at the first to bring their size past `max_bytes`.
    fn read(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Record>>;

    /// The index after the last record written.
    fn end(&self) -> io::Result<u64>;

    /// Removes the records before an index, sooner or later.
    fn purge(&self, before: u64);

    fn snapshot(&self) -> io::Result<Option<Arc<dyn Blob>>>;

    /// An empty file, which vanishes with its last handle unless it is kept.
    fn draft(&self) -> io::Result<Arc<dyn Blob>>;

    /// Starts again from what is durable. After a failed write, nothing works until this has.
    fn reopen(&self) -> io::Result<()>;

    /// Sets a damaged log aside, and starts one that has only these edits. A crash leaves that one or a damaged one.
    fn replace_log(&self, edits: Vec<Edit>) -> io::Result<()>;

    /// Keeps a damaged snapshot for an admin to look at, since it is about to be replaced.
    fn set_snapshot_aside(&self) {}

    /// Runs work that blocks.
    fn run(&self, work: Box<dyn FnOnce() + Send>);
}

impl dyn Disk {
    pub(crate) async fn synced(&self) -> io::Result<()> {
        let (sender, receiver) = oneshot::channel();
        self.sync(Box::new(|result| _ = sender.send(result)));
        receiver.await.map_err(io::Error::other)?
    }

    pub(crate) async fn offload<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (sender, receiver) = oneshot::channel();
        self.run(Box::new(|| _ = sender.send(work())));
        receiver.await.map_err(io::Error::other)?
    }
}

/// A file that holds a snapshot. It stays readable when a later one replaces it.
pub(crate) trait Blob: Send + Sync {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    /// Makes a draft the snapshot, so that a power cut leaves the old one or this.
    fn keep(&self) -> io::Result<()>;
}

impl dyn Blob {
    pub(crate) fn at(&self, offset: u64) -> Cursor<'_> {
        Cursor { blob: self, offset }
    }
}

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

/// Stored data that is not what was written.
pub(crate) fn damage(what: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.to_string())
}

pub(crate) fn is_damage(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::InvalidData
}

/// Says which file an error is about.
pub(crate) fn about(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> io::Error {
    |error| io::Error::new(error.kind(), format!("{}: {error}", path.into().display()))
}
