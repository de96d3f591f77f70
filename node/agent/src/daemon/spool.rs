//! The agent's data directory. It has a record of each attempt that the agent has accepted, from which the
//! next agent recovers after a restart or a reboot.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use berth_net::{SharedRun, codec};
use berth_sched::agent::{Identity, Progress, Started};
use berth_sched::job::{Abort, Attempt, Outcome};
use uuid::Uuid;

use super::Record;
use super::record::Found;
use crate::supervisor::wire::Status;
use crate::supervisor::{BOOT_ID, ProcessGroupId, uptime, wire};

/// The subdirectory that keeps the records and results that could not be decoded, for an admin to examine.
pub const UNREADABLE: &str = "unreadable";

/// The paths in the agent's data directory.
pub(super) struct Spool {
    /// A directory with a [`Record`] for each attempt.
    attempts: PathBuf,
    /// A directory with a [`Record`] for each `ssd_teardown` hook that is running.
    teardowns: PathBuf,
    /// A directory in which supervisors leave the results that no agent has recorded.
    results: PathBuf,
    unreadable: PathBuf,
    /// A file with the id of the boot in which an agent last recovered the records.
    boot: PathBuf,
    /// A symbolic link whose target is a random name for this directory.
    id: PathBuf,
    /// A symbolic link that exists until the cluster has admitted an agent with this directory.
    new: PathBuf,
    /// Lets the attempts that are prepared at the same time use a single sync of `attempts`.
    syncs: SharedRun<Result<(), String>>,
}

/// The attempts that the entries of `dir` are named for. Other entries are ignored.
pub(super) fn attempts_in(dir: &Path) -> io::Result<Vec<Attempt>> {
    Ok(fs::read_dir(dir)?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

pub(super) fn report_unreadable(path: &Path, why: &str) {
    tracing::error!(path = %path.display(), why, "cannot decode this file; it will be kept in `{UNREADABLE}`");
}

impl Spool {
    pub(super) fn open(dir: &Path) -> io::Result<Self> {
        let spool = Self {
            attempts: dir.join("attempts"),
            teardowns: dir.join("teardowns"),
            results: dir.join("results"),
            unreadable: dir.join(UNREADABLE),
            boot: dir.join("boot"),
            id: dir.join("id"),
            new: dir.join("new"),
            syncs: SharedRun::default(),
        };
        // A symbolic link takes no data block, so it can be created even on a full disk.
        if !spool.attempts.exists() && spool.new.symlink_metadata().is_err() {
            std::os::unix::fs::symlink("id", &spool.new)?;
        }
        for subdirectory in [&spool.attempts, &spool.teardowns, &spool.results] {
            fs::create_dir_all(subdirectory)?;
        }
        if spool.id.symlink_metadata().is_err() {
            std::os::unix::fs::symlink(Uuid::new_v4().to_string(), &spool.id)?;
        }
        File::open(dir)?.sync_all()?;
        Ok(spool)
    }

    /// The identity of a newly started agent: its data directory, the host's boot, and a random id for the
    /// process.
    ///
    /// The directory's id includes an inode number, so that a copy of the directory is not mistaken for the
    /// original.
    pub(super) fn identity(&self) -> io::Result<Identity> {
        let name = fs::read_link(&self.id)?;
        let inode = self.id.symlink_metadata()?.ino();
        let uuid = |text: &str| Uuid::from_bytes(codec::digest(text.as_bytes()));
        let disk = uuid(&format!("{} {inode}", name.display()));
        let is_new = self.new.symlink_metadata().is_ok();
        Ok(Identity { disk, boot: uuid(&BOOT_ID), process: Uuid::new_v4(), is_new })
    }

    /// Records that the cluster has admitted an agent with this directory.
    pub(super) fn note_admission(&self) {
        let _ = fs::remove_file(&self.new);
    }

    /// Loads the records of an earlier agent. It first kills any hook that the agent left running, and
    /// whatever is left of attempts that have ended. `timeout` limits each wait for processes to die.
    pub(super) async fn recover(&self, timeout: Duration) -> io::Result<Vec<(Attempt, Record, Found)>> {
        let mut records = Vec::new();
        for attempt in attempts_in(&self.attempts)? {
            let (mut record, found) = self.load(attempt)?;
            if record.progress.has_ended() || found.started == Started::No {
                record.kill(timeout).await;
            }
            records.push((attempt, record, found));
        }
        for attempt in attempts_in(&self.teardowns)? {
            let path = self.teardowns.join(attempt.to_string());
            let (record, unreadable) = Record::load(&path)?;
            record.unwrap_or_default().kill(timeout).await;
            match unreadable {
                Some(why) => {
                    report_unreadable(&path, &why);
                    self.set_aside(&path, attempt, "teardown")?;
                }
                None => self.note_teardown(attempt, None)?,
            }
        }
        // A full disk must not keep the agent from starting. Without this file, a reboot is detected from the
        // records' modification times.
        if fs::write(&self.boot, &*BOOT_ID).is_err() {
            let _ = fs::remove_file(&self.boot);
        }
        Ok(records)
    }

    /// Loads one attempt's record, and works out whether its tasks have started.
    fn load(&self, attempt: Attempt) -> io::Result<(Record, Found)> {
        let path = self.record_path(attempt);
        let (last, unreadable) = Record::load(&path)?;
        let is_from_earlier_boot = self.is_from_earlier_boot(&path)?;
        if let Some(why) = &unreadable {
            report_unreadable(&path, why);
        }
        let started = match &last {
            Some(record) if record.is_supervised => Started::Yes,
            Some(_) if unreadable.is_none() => Started::No,
            // A power cut may leave a file without its contents.
            _ => Started::Unknown,
        };
        let mut record = last.unwrap_or_default();
        // The tasks may have started before the reboot without that reaching the disk. Save the attempt as
        // lost, so that no later agent prepares it again.
        if is_from_earlier_boot && started == Started::No && !record.progress.has_ended() {
            record.progress = Progress::aborted(Abort::new(Outcome::NodeLost, "it rebooted"));
            self.save(attempt, &record)?;
        }
        Ok((record, Found { unreadable, is_from_earlier_boot, started }))
    }

    /// Whether the record at `path` was written before the host last booted. If no boot id is stored, as by
    /// an agent of the first release, the file's modification time decides.
    fn is_from_earlier_boot(&self, path: &Path) -> io::Result<bool> {
        if let Ok(noted) = fs::read_to_string(&self.boot) {
            return Ok(noted != *BOOT_ID);
        }
        let booted = SystemTime::now() - Duration::from_secs(uptime().0.as_secs());
        Ok(path.metadata()?.modified()? < booted)
    }

    /// Moves a file that cannot be decoded to the [`UNREADABLE`] directory.
    fn set_aside(&self, path: &Path, attempt: Attempt, kind: &str) -> io::Result<()> {
        fs::create_dir_all(&self.unreadable)?;
        fs::rename(path, self.unreadable.join(format!("{attempt}.{kind}")))
    }

    /// Records the process group of the hook that is tearing down an SSD share. `None` removes that record.
    pub(super) fn note_teardown(&self, attempt: Attempt, hook: Option<ProcessGroupId>) -> io::Result<()> {
        let path = self.teardowns.join(attempt.to_string());
        match hook {
            Some(id) => fs::write(path, Record { process_groups: vec![id], ..Record::default() }.encode()?),
            None => fs::remove_file(path),
        }
    }

    fn record_path(&self, attempt: Attempt) -> PathBuf {
        self.attempts.join(attempt.to_string())
    }

    /// Appends the record's new state to its file. Replacing the file would be slower: for a short job,
    /// creating a file takes longer than everything else that the agent does.
    pub(super) fn save(&self, attempt: Attempt, record: &Record) -> io::Result<()> {
        let bytes = record.encode()?;
        let mut file = File::options().append(true).create(true).open(self.record_path(attempt))?;
        let old_len = file.metadata()?.len();
        // Cut off a partial write, since no state that was appended after it could be read.
        file.write_all(&bytes).inspect_err(|_| _ = file.set_len(old_len))
    }

    /// Makes the existence of the records saved so far survive a power cut. Their contents are not synced.
    pub(super) async fn sync(&self) -> io::Result<()> {
        let dir = self.attempts.clone();
        let sync = async { tokio::task::spawn_blocking(|| File::open(dir)?.sync_all()).await? };
        let synced = self.syncs.join(async { sync.await.map_err(|error| error.to_string()) }).await;
        synced.map_err(io::Error::other)
    }

    /// Removes an attempt's record and result file. A file that cannot be decoded is set aside instead.
    pub(super) fn forget(&self, attempt: Attempt, is_unreadable: bool) -> io::Result<()> {
        match self.result(attempt) {
            Ok(None) => {}
            Ok(Some(_)) => fs::remove_file(self.result_path(attempt))?,
            Err(_) => self.set_aside(&self.result_path(attempt), attempt, "result")?,
        }
        if is_unreadable {
            return self.set_aside(&self.record_path(attempt), attempt, "record");
        }
        fs::remove_file(self.record_path(attempt))
    }

    pub(super) fn result_path(&self, attempt: Attempt) -> PathBuf {
        self.results.join(attempt.to_string())
    }

    /// The last status of an attempt's tasks, or `None` if the supervisor has written no result file.
    pub(super) fn result(&self, attempt: Attempt) -> io::Result<Option<Status>> {
        match fs::read(self.result_path(attempt)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            bytes => Ok(Some(wire::FORMAT.next_checked(&mut &bytes?[..])?)),
        }
    }
}
