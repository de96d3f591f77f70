//! The output that an agent keeps for `berth logs`, in one file for each attempt and stream.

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

const CHUNK: u64 = 256 << 10;

/// What a finished job's file says once it has had to go.
const REMOVED: &str = "berth: this output was removed, because the node's disk was nearly full\n";

/// Output makes way only once less than this part of the disk is free.
const LOW_SPACE: u64 = 4;

pub(super) struct Kept {
    dir: PathBuf,
    /// It has a file for each attempt that has not been released.
    attempts: PathBuf,
}

impl Kept {
    pub(super) fn open(agents: &Path) -> io::Result<Self> {
        let kept = Self { dir: agents.join("output"), attempts: agents.join("attempts") };
        fs::create_dir_all(&kept.dir)?;
        Ok(kept)
    }

    pub(super) fn path(&self, attempt: Attempt, stream: Stream) -> PathBuf {
        self.dir.join(format!("{attempt}.{}", if stream == Stream::Out { "out" } else { "err" }))
    }

    /// A file without a name, for a hook's output.
    pub(super) fn scratch(&self) -> io::Result<File> {
        tempfile::tempfile_in(&self.dir)
    }

    /// A file of output belongs to its job's user, so that is known for as long as the file is there.
    pub(super) fn read(&self, call: &ReadOutput, caller: Option<Uid>) -> Result<ByteBuf, RpcError> {
        let mut file = match File::open(self.path(call.attempt, call.stream)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(ByteBuf::new()),
            opened => opened.map_err(RpcError::unavailable)?,
        };
        let found = file.metadata().map_err(RpcError::unavailable)?;
        // It is handed over while it is empty.
        if found.len() == 0 {
            return Ok(ByteBuf::new());
        }
        check_owner(call.attempt.job, Uid(found.uid()), caller)?;
        let mut bytes = Vec::new();
        file.seek(io::SeekFrom::Start(call.offset)).map_err(RpcError::unavailable)?;
        file.take(CHUNK).read_to_end(&mut bytes).map_err(RpcError::unavailable)?;
        Ok(bytes.into())
    }

    /// The files of the attempts that have been released.
    fn finished(&self) -> impl Iterator<Item = (PathBuf, Metadata)> {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let files = entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)));
        files.filter(|(path, _)| path.file_stem().is_none_or(|attempt| !self.attempts.join(attempt).exists()))
    }

    /// Removes the output of jobs that the cluster has forgotten.
    pub(super) fn sweep(&self, keep_for: Duration) {
        for (path, file) in self.finished() {
            if file.modified().ok().and_then(|at| at.elapsed().ok()) > Some(keep_for) {
                let _ = fs::remove_file(path);
            }
        }
    }

    /// On a disk that is getting full, keeps finished jobs' output from taking more than is left free.
    pub(super) fn make_room(&self) {
        let Ok(disk) = rustix::fs::statvfs(&self.dir) else { return };
        if disk.f_bavail >= disk.f_blocks / LOW_SPACE {
            return;
        }
        let files = self.finished().map(|(path, file)| (file.uid(), file.len(), path));
        for path in to_remove(files, disk.f_bavail.saturating_mul(disk.f_frsize)) {
            tracing::warn!(path = %path.display(), "the disk is nearly full, so this output is removed");
            let _ = fs::write(path, REMOVED);
        }
    }
}

/// Takes each file's user and size. The user who has the most loses their largest file, and so on.
fn to_remove<T: Ord>(files: impl Iterator<Item = (u32, u64, T)>, mut free: u64) -> Vec<T> {
    let mut by_user = BTreeMap::<u32, (u64, Vec<(u64, T)>)>::new();
    for (user, size, file) in files.filter(|(_, size, _)| *size > REMOVED.len() as u64) {
        let (total, own) = by_user.entry(user).or_default();
        *total += size;
        own.push((size, file));
    }
    for (_, own) in by_user.values_mut() {
        own.sort_unstable();
    }
    let mut kept: u64 = by_user.values().map(|(total, _)| total).sum();
    let mut removed = Vec::new();
    while kept > free {
        let Some((total, own)) = by_user.values_mut().max_by_key(|(total, _)| *total) else { break };
        let Some((size, file)) = own.pop() else { break };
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
