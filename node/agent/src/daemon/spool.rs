//! The agent's directory: a record of each attempt that it has taken on.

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
use crate::supervisor::{BOOT_ID, ProcessGroupId, wire};

/// It holds the records and results that could not be decoded, for an admin to look at.
pub const UNREADABLE: &str = "unreadable";

pub(super) struct Spool {
    attempts: PathBuf,
    teardowns: PathBuf,
    results: PathBuf,
    unreadable: PathBuf,
    /// It has the id of the boot in which an agent last went through the records.
    boot: PathBuf,
    /// A link whose target is a random name for this directory.
    id: PathBuf,
    /// A link that is there until an agent with this directory has been admitted.
    new: PathBuf,
    syncs: SharedRun<Result<(), String>>,
}

/// The entries of a directory that are named for an attempt.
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
        // A link takes no block, so even a full disk has room for it.
        if !spool.attempts.exists() && spool.new.symlink_metadata().is_err() {
            std::os::unix::fs::symlink("id", &spool.new)?;
        }
        [&spool.attempts, &spool.teardowns, &spool.results].into_iter().try_for_each(fs::create_dir_all)?;
        if spool.id.symlink_metadata().is_err() {
            std::os::unix::fs::symlink(Uuid::new_v4().to_string(), &spool.id)?;
        }
        File::open(dir)?.sync_all()?;
        Ok(spool)
    }

    /// For a new agent. A copy of the directory has other inodes, and so is not taken for the original.
    pub(super) fn identity(&self) -> io::Result<Identity> {
        let name = fs::read_link(&self.id)?;
        let inode = self.id.symlink_metadata()?.ino();
        let uuid = |text: &str| Uuid::from_bytes(codec::digest(text.as_bytes()));
        let disk = uuid(&format!("{} {inode}", name.display()));
        let is_new = self.new.symlink_metadata().is_ok();
        Ok(Identity { disk, boot: uuid(&BOOT_ID), process: Uuid::new_v4(), is_new })
    }

    pub(super) fn note_admission(&self) {
        let _ = fs::remove_file(&self.new);
    }

    /// The records of an earlier agent, once the hooks that it left running are dead.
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
        // A full disk must not keep the agent from starting. Without this file, times tell of a reboot.
        if fs::write(&self.boot, &*BOOT_ID).is_err() {
            let _ = fs::remove_file(&self.boot);
        }
        Ok(records)
    }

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
        // The reboot may have lost the word that its tasks had started. No later agent may prepare it again either.
        if is_from_earlier_boot && started == Started::No && !record.progress.has_ended() {
            record.progress = Progress::aborted(Abort::new(Outcome::NodeLost, "it rebooted"));
            self.save(attempt, &record)?;
        }
        Ok((record, Found { unreadable, is_from_earlier_boot, started }))
    }

    /// An agent of the first release notes no boot, so the file's time has to tell.
    fn is_from_earlier_boot(&self, path: &Path) -> io::Result<bool> {
        if let Ok(noted) = fs::read_to_string(&self.boot) {
            return Ok(noted != *BOOT_ID);
        }
        let uptime = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        let booted = SystemTime::now() - Duration::from_secs(uptime.tv_sec.unsigned_abs());
        Ok(path.metadata()?.modified()? < booted)
    }

    fn set_aside(&self, path: &Path, attempt: Attempt, kind: &str) -> io::Result<()> {
        fs::create_dir_all(&self.unreadable)?;
        fs::rename(path, self.unreadable.join(format!("{attempt}.{kind}")))
    }

    /// Records the hook that is tearing a share down, or that there is none any more.
    pub(super) fn note_teardown(&self, attempt: Attempt, hook: Option<ProcessGroupId>) -> io::Result<()> {
        let path = self.teardowns.join(attempt.to_string());
        match hook {
            Some(mark) => fs::write(path, Record { groups: vec![mark], ..Record::default() }.encode()?),
            None => fs::remove_file(path),
        }
    }

    fn record_path(&self, attempt: Attempt) -> PathBuf {
        self.attempts.join(attempt.to_string())
    }

    /// It appends, because making a file costs a short job more than all else that the agent does.
    pub(super) fn save(&self, attempt: Attempt, record: &Record) -> io::Result<()> {
        let bytes = record.encode()?;
        let mut file = File::options().append(true).create(true).open(self.record_path(attempt))?;
        let whole = file.metadata()?.len();
        // Nothing that came after a torn end could be read.
        file.write_all(&bytes).inspect_err(|_| _ = file.set_len(whole))
    }

    /// Makes the records saved so far outlast a power cut.
    pub(super) async fn sync(&self) -> io::Result<()> {
        let dir = self.attempts.clone();
        let sync = async { tokio::task::spawn_blocking(|| File::open(dir)?.sync_all()).await? };
        self.syncs
            .join(async { sync.await.map_err(|error| error.to_string()) })
            .await
            .map_err(io::Error::other)
    }

    /// Removes an attempt's files, but keeps any that cannot be decoded.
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

    /// How an attempt's tasks ended, if the supervisor has left word.
    pub(super) fn result(&self, attempt: Attempt) -> io::Result<Option<Status>> {
        match fs::read(self.result_path(attempt)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            bytes => Ok(Some(wire::FORMAT.next_checked(&mut &bytes?[..])?)),
        }
    }
}
