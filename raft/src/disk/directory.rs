//! A server's data directory, as a [`Disk`].
//!
//! | Name | Holds |
//! | --- | --- |
//! | `owner` | the server and the cluster that the data belongs to |
//! | `log/` | sled's files, with the log's records |
//! | `synced` | how many writes to the log have been synced |
//! | `snapshot` | the latest snapshot |
//! | `draft-*` | temporary files, which are deleted at the next start |
//! | `damaged/` | the last damaged log and snapshot that a repair replaced |
//! | `repairing` | nothing; it exists while the log is being replaced |

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use berth_net::{ServerId, lock};
use uuid::Uuid;

use super::records::Records;
use super::{Blob, Disk, Edit, Record, Synced, about, damage, is_damage, segments};

/// After a disk failure, the log is reopened only if there is room for a second snapshot and this many more
/// bytes. With less, the server would fail again at once.
const HEADROOM: u64 = 4 << 20;
/// The start of the name of every temporary file.
const DRAFT: &str = "draft-";
/// The subdirectory of a server's data directory that keeps the last damaged log and snapshot that were
/// replaced.
pub const DAMAGED: &str = "damaged";
/// A marker file that exists while the log is being replaced. A log beside it may lack its vote, and so
/// counts as damaged.
const REPAIRING: &str = "repairing";

/// An open data directory. sled's lock keeps a second process from opening its log.
pub(crate) struct Directory {
    path: PathBuf,
    /// The open log. It is `None` if the log is damaged, or is closed after a failure.
    records: Mutex<Option<Arc<Records>>>,
    /// Why the log could not be opened, if it is damaged. Such a log can only be replaced.
    log_damage: Mutex<Option<String>>,
    /// How many drafts have been made, which gives each its name.
    drafts: AtomicU64,
    /// The offset of the first unreadable message in sled's file, for error messages. It is found before sled
    /// opens the file, because sled erases whatever follows.
    first_break: AtomicU64,
}

impl Directory {
    pub(crate) fn has_log(path: &Path) -> bool {
        path.join("log/db").exists() || path.join(REPAIRING).exists()
    }

    /// Opens the directory for one server of one cluster. It fails if the `owner` file names another, and
    /// writes that file if there is none.
    pub(crate) fn claim(path: &Path, server: ServerId, cluster: Uuid) -> io::Result<Self> {
        let file = path.join("owner");
        let expected = format!("server {server} of cluster {cluster}");
        match fs::read(&file) {
            Ok(owner) if owner.trim_ascii() == expected.as_bytes() => {}
            Ok(owner) => {
                let owner = String::from_utf8_lossy(owner.trim_ascii());
                return Err(io::Error::other(format!(
                    "{} says that the data belongs to {owner:.80}, but the credentials are for {expected}; \
                     correct `data_dir` or `credentials`",
                    file.display()
                )));
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let draft = path.join(format!("{DRAFT}owner"));
                fs::create_dir_all(path)?;
                fs::write(&draft, expected + "\n")?;
                File::open(&draft)?.sync_data()?;
                fs::rename(draft, file)?;
            }
            Err(error) => return Err(about(file)(error)),
        }
        Self::open(path)
    }

    /// Opens or creates the directory without checking its owner, and deletes any drafts that a crash has
    /// left.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let directory = Self {
            path: path.into(),
            records: Mutex::default(),
            log_damage: Mutex::default(),
            drafts: AtomicU64::new(0),
            first_break: AtomicU64::new(0),
        };
        fs::create_dir_all(path)?;
        directory.open_log()?;
        for entry in path.read_dir()?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(DRAFT) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(directory)
    }

    /// Opens the log. Damage is not an error here, because a repair needs the open directory; each later use
    /// of the log reports it instead.
    fn open_log(&self) -> io::Result<()> {
        let opened = if self.path.join(REPAIRING).exists() {
            Err(about(self.path.join("log"))(damage("its repair was cut short")))
        } else {
            self.open_records()
        };
        *lock(&self.log_damage) = match opened {
            Ok(()) => None,
            Err(error) if is_damage(&error) => Some(error.to_string()),
            Err(error) => return Err(error),
        };
        Ok(())
    }

    fn open_records(&self) -> io::Result<()> {
        self.first_break.store(segments::first_break(&self.path.join("log/db")), Ordering::Relaxed);
        let records = Records::open(&self.path.join("log"), &self.path.join("synced"));
        *lock(&self.records) = Some(Arc::new(records.map_err(|error| self.blame_log(error))?));
        Ok(())
    }

    /// The open log, or else the reason why it is not open.
    fn records(&self) -> io::Result<Arc<Records>> {
        if let Some(records) = &*lock(&self.records) {
            return Ok(records.clone());
        }
        match &*lock(&self.log_damage) {
            Some(why) => Err(damage(why)),
            None => Err(io::Error::other("the log is closed")),
        }
    }

    fn close_log(&self) {
        let closing = lock(&self.records).take();
        drop(closing);
    }

    /// Syncs the directory itself, so that files' creations, renames and removals survive a power cut.
    fn sync_names(&self) -> io::Result<()> {
        File::open(&self.path)?.sync_all()
    }

    /// Moves a file or a directory into [`DAMAGED`], if it exists, replacing any earlier one there.
    fn set_aside(&self, name: &str) -> io::Result<()> {
        let from = self.path.join(name);
        let to = self.path.join(DAMAGED).join(name);
        if !from.exists() {
            return Ok(());
        }
        fs::create_dir_all(self.path.join(DAMAGED))?;
        if to.is_dir() {
            fs::remove_dir_all(&to)?;
        }
        fs::rename(from, to)
    }

    fn new_draft(&self) -> io::Result<Arc<SnapshotFile>> {
        let path = self.path.join(format!("{DRAFT}{}", self.drafts.fetch_add(1, Ordering::Relaxed)));
        let file = File::options().read(true).write(true).create_new(true).open(&path)?;
        Ok(Arc::new(SnapshotFile { file, draft: Some(path) }))
    }

    /// Fails unless a file of the snapshot's size plus [`HEADROOM`] can be written and synced.
    fn check_room(&self) -> io::Result<()> {
        let snapshot = self.path.join("snapshot").metadata().map_or(0, |snapshot| snapshot.len());
        let probe = self.new_draft()?;
        io::copy(&mut io::repeat(0).take(snapshot + HEADROOM), &mut &probe.file)?;
        probe.file.sync_data()
    }
}

impl Disk for Directory {
    fn path(&self) -> PathBuf {
        self.path.clone()
    }

    fn blame_log(&self, mut error: io::Error) -> io::Error {
        if is_damage(&error) {
            let offset = self.first_break.load(Ordering::Relaxed);
            error = damage(format!("it is damaged or cut short at offset {offset}: {error}"));
        }
        about(self.path.join("log/db"))(error)
    }

    fn write(&self, edit: Edit) -> io::Result<()> {
        self.records()?.write(edit)
    }

    fn sync(&self, then: Synced) {
        match self.records() {
            Ok(records) => records.sync(then),
            Err(closed) => then(Err(closed)),
        }
    }

    fn setting(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.records()?.setting(name))
    }

    fn read(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Record>> {
        self.records()?.read(range, max_bytes)
    }

    fn end(&self) -> io::Result<u64> {
        Ok(self.records()?.end())
    }

    fn purge(&self, before: u64) {
        if let Ok(records) = self.records() {
            records.purge(before);
        }
    }

    fn snapshot(&self) -> io::Result<Option<Arc<dyn Blob>>> {
        match File::open(self.path.join("snapshot")) {
            Ok(file) => Ok(Some(Arc::new(SnapshotFile { file, draft: None }))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn draft(&self) -> io::Result<Arc<dyn Blob>> {
        Ok(self.new_draft()?)
    }

    fn reopen(&self) -> io::Result<()> {
        self.close_log();
        self.check_room().map_err(about(&self.path))?;
        self.open_log()
    }

    fn replace_log(&self, edits: Vec<Edit>) -> io::Result<()> {
        self.close_log();
        File::create(self.path.join(REPAIRING))?;
        self.sync_names()?;
        self.set_aside("log")?;
        self.set_aside("synced")?;
        self.open_records()?;
        let records = self.records()?;
        for edit in edits {
            records.write(edit)?;
        }
        let (sender, synced) = std::sync::mpsc::channel();
        records.sync(Box::new(move |result| _ = sender.send(result)));
        synced.recv().map_err(io::Error::other)??;
        fs::remove_file(self.path.join(REPAIRING))?;
        self.sync_names()
    }

    /// This makes a hard link rather than moving the file, because a snapshot must stay in place until the
    /// next one is complete.
    fn set_snapshot_aside(&self) {
        let to = self.path.join(DAMAGED).join("snapshot");
        let _ = fs::create_dir_all(self.path.join(DAMAGED));
        let _ = fs::remove_file(&to);
        let _ = fs::hard_link(self.path.join("snapshot"), to);
    }

    fn run(&self, work: Box<dyn FnOnce() + Send>) {
        tokio::task::spawn_blocking(work);
    }
}

/// An open snapshot, or a draft of one.
struct SnapshotFile {
    file: File,
    /// The temporary path of a draft. It is `None` for a snapshot that was opened in place.
    draft: Option<PathBuf>,
}

impl Blob for SnapshotFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.file.read_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    fn keep(&self) -> io::Result<()> {
        let Some(draft) = &self.draft else { return Ok(()) };
        self.file.sync_data()?;
        fs::rename(draft, draft.with_file_name("snapshot"))?;
        draft.parent().map_or(Ok(()), |dir| File::open(dir)?.sync_all())
    }
}

impl Drop for SnapshotFile {
    fn drop(&mut self) {
        // A draft that was kept has been renamed, so there is nothing at this path to remove.
        if let Some(draft) = &self.draft {
            let _ = fs::remove_file(draft);
        }
    }
}
