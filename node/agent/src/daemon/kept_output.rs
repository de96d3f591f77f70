//! The job output that an agent keeps for `berth logs`, in one file for each attempt and stream. This file
//! reads that output for clients, and removes it when it is old or the disk is nearly full.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io::{ErrorKind, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use berth_net::RpcError;
use berth_net::api::permissions::check_owner;
use berth_net::api::steps::{ReadOutput, Stream};
use berth_sched::job::{Attempt, Uid};
use serde_bytes::ByteBuf;

/// The most bytes that one read returns.
const MAX_READ: u64 = 256 << 10;

/// The text that replaces a finished job's output when that is removed to free disk space.
const REMOVED: &str = "berth: this output was removed, because the node's disk was nearly full\n";

/// Output is removed to free space only when less than one part in this many of the disk is free.
const LOW_SPACE_DIVISOR: u64 = 4;

/// The directory of kept output.
pub(super) struct KeptOutput {
    dir: PathBuf,
    /// The spool's directory of records. An attempt's output must stay for as long as it has a record there.
    attempts: PathBuf,
}

impl KeptOutput {
    pub(super) fn open(agent_dir: &Path) -> io::Result<Self> {
        let kept = Self { dir: agent_dir.join("output"), attempts: agent_dir.join("attempts") };
        fs::create_dir_all(&kept.dir)?;
        Ok(kept)
    }

    pub(super) fn path(&self, attempt: Attempt, stream: Stream) -> PathBuf {
        self.dir.join(format!("{attempt}.{}", if stream == Stream::Out { "out" } else { "err" }))
    }

    /// Creates a temporary file without a name, for a hook's output.
    pub(super) fn scratch(&self) -> io::Result<File> {
        tempfile::tempfile_in(&self.dir)
    }

    /// Reads some of an attempt's output, if `caller` is the job's user or an admin (`None`). The reply is
    /// empty if there is no more output.
    ///
    /// The file's owner is the job's user, so the check works even after the agent has forgotten the job.
    pub(super) fn read(&self, call: &ReadOutput, caller: Option<Uid>) -> Result<ByteBuf, RpcError> {
        let mut file = match File::open(self.path(call.attempt, call.stream)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(ByteBuf::new()),
            opened => opened.map_err(RpcError::unavailable)?,
        };
        let found = file.metadata().map_err(RpcError::unavailable)?;
        // A new file briefly belongs to the agent, but only while it is empty.
        if found.len() == 0 {
            return Ok(ByteBuf::new());
        }
        check_owner(call.attempt.job, Uid(found.uid()), caller)?;
        let mut bytes = Vec::new();
        file.seek(io::SeekFrom::Start(call.offset)).map_err(RpcError::unavailable)?;
        file.take(MAX_READ).read_to_end(&mut bytes).map_err(RpcError::unavailable)?;
        Ok(bytes.into())
    }

    /// The output files of the attempts that no longer have a record.
    fn finished(&self) -> impl Iterator<Item = (PathBuf, Metadata)> {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let files = entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)));
        files.filter(|(path, _)| path.file_stem().is_none_or(|attempt| !self.attempts.join(attempt).exists()))
    }

    /// Removes finished output that was last written over `keep_for` ago. The cluster forgets jobs after the
    /// same time.
    pub(super) fn sweep(&self, keep_for: Duration) {
        for (path, file) in self.finished() {
            if file.modified().ok().and_then(|at| at.elapsed().ok()) > Some(keep_for) {
                let _ = fs::remove_file(path);
            }
        }
    }

    /// If the disk is nearly full, removes finished jobs' output until it takes no more space than is free.
    pub(super) fn make_room(&self) {
        let Ok(disk) = rustix::fs::statvfs(&self.dir) else { return };
        if disk.f_bavail >= disk.f_blocks / LOW_SPACE_DIVISOR {
            return;
        }
        let files = self.finished().map(|(path, file)| (file.uid(), file.len(), path));
        for path in to_remove(files, disk.f_bavail.saturating_mul(disk.f_frsize)) {
            tracing::warn!(path = %path.display(), "the disk is nearly full, so this output is removed");
            let _ = fs::write(path, REMOVED);
        }
    }
}

/// Chooses files to remove until the rest take no more than the free space. Each item is a file's uid, its
/// size in bytes and its name. In each round, the user with the most output loses their largest file.
fn to_remove<T: Ord>(files: impl Iterator<Item = (u32, u64, T)>, mut free: u64) -> Vec<T> {
    let mut by_user = BTreeMap::<u32, (u64, Vec<(u64, T)>)>::new();
    for (user, size, file) in files.filter(|(_, size, _)| *size > REMOVED.len() as u64) {
        let (total, user_files) = by_user.entry(user).or_default();
        *total += size;
        user_files.push((size, file));
    }
    for (_, user_files) in by_user.values_mut() {
        user_files.sort_unstable();
    }
    let mut kept: u64 = by_user.values().map(|(total, _)| total).sum();
    let mut removed = Vec::new();
    while kept > free {
        let Some((total, user_files)) = by_user.values_mut().max_by_key(|(total, _)| *total) else { break };
        let Some((size, file)) = user_files.pop() else { break };
        *total -= size;
        kept -= size;
        free += size;
        removed.push(file);
    }
    removed
}

#[test]
fn the_user_with_the_most_output_makes_room() {
    let files = [(1, 5000, "a"), (1, 4000, "b"), (1, 3000, "c"), (2, 6000, "other")];
    assert_eq!(to_remove(files.into_iter(), 1000), ["a", "b"]);
    assert_eq!(to_remove(files.into_iter(), 18_000), [""; 0]);
}
