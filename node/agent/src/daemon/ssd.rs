//! A job's directory on the rack's storage. Any agent of the rack may repeat either step.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use berth_sched::agent::{Teardown, TornDown};
use berth_sched::job::Attempt;
use berth_sched::text::hostlist;
use rustix::process::Pid;

use super::hooks::Hook;
use super::{AgentContext, hooks};
use crate::supervisor::Owner;

/// The unit of `st_blocks`.
const STAT_BLOCK: u64 = 512;

pub(super) struct SsdDir(PathBuf);

/// A user could plant a link where root is about to write.
pub fn check_storage(storage: &Path) -> Result<(), String> {
    let is_open = |dir: fs::Metadata| dir.mode() & 0o002 != 0 || (dir.mode() & 0o020 != 0 && dir.gid() != 0);
    if rustix::process::geteuid().is_root() && storage.metadata().is_ok_and(is_open) {
        return Err(format!(
            "users can write to {}; only root may, since it is the `ssd_dir`",
            storage.display()
        ));
    }
    Ok(())
}

impl SsdDir {
    pub(super) fn of(node: &AgentContext, attempt: Attempt) -> Result<Self, String> {
        let storage = node.config.ssd_dir.as_ref().ok_or("the agent's config has no `ssd_dir`")?;
        check_storage(storage)?;
        Ok(Self(storage.join(attempt.to_string())))
    }

    pub(super) fn variables(&self, bytes: u64) -> [(&'static str, String); 2] {
        [("SSD", self.0.display().to_string()), ("SSD_BYTES", bytes.to_string())]
    }

    /// The bytes of its files that have no name any more, and that these processes keep open. It may block.
    pub(super) fn unlinked(&self, processes: &[Pid]) -> u64 {
        let Ok(dir) = self.0.canonicalize() else { return 0 };
        let mut files = BTreeMap::new();
        for pid in processes {
            for open in fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten() {
                if fs::read_link(open.path()).is_ok_and(|target| target.starts_with(&dir))
                    && let Ok(file) = fs::metadata(open.path())
                    && file.nlink() == 0
                {
                    files.insert(file.ino(), file.blocks() * STAT_BLOCK);
                }
            }
        }
        files.values().sum()
    }

    /// The bytes of storage that its named files take. It may block.
    pub(super) fn used(&self) -> u64 {
        let mut used = 0;
        let mut linked = BTreeSet::new();
        let mut pending = vec![self.0.clone()];
        while let Some(dir) = pending.pop() {
            for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
                let Ok(file) = entry.metadata() else { continue };
                if file.is_dir() {
                    pending.push(entry.path());
                } else if file.nlink() > 1 && !linked.insert((file.dev(), file.ino())) {
                    continue;
                }
                used += file.blocks() * STAT_BLOCK;
            }
        }
        used
    }

    /// Left by a teardown that did not wait for a lost node, whose setup may still come.
    fn tombstone(&self) -> PathBuf {
        self.0.with_added_extension("gone")
    }

    pub(super) fn check_not_gone(&self) -> Result<(), String> {
        if self.tombstone().exists() {
            Err(format!("{} has been torn down already", self.0.display()))
        } else {
            Ok(())
        }
    }

    /// Makes the directory, unless a hook has, and gives it to the job's user.
    pub(super) fn create(&self, owner: &Owner) -> Result<(), String> {
        // The hook may have taken long enough for this node to be given up.
        self.check_not_gone()?;
        match fs::DirBuilder::new().mode(0o700).create(&self.0) {
            Err(error) if !self.0.is_dir() => Err(format!("cannot create {}: {error}", self.0.display())),
            _ => fs::File::options()
                .read(true)
                .custom_flags(libc::O_NOFOLLOW | libc::O_DIRECTORY)
                .open(&self.0)
                .and_then(|dir| owner.give(&dir))
                .map_err(|error| format!("cannot hand over {}: {error}", self.0.display())),
        }
    }
}

pub(super) async fn tear_down(node: &AgentContext, order: &Teardown) -> TornDown {
    let remove = async {
        let share = SsdDir::of(node, order.attempt)?;
        let failed = |error: io::Error| format!("cannot remove {}: {error}", share.0.display());
        // A share that an admin freed has no bytes left, and may have had lost nodes too.
        if !order.suspects.is_empty() || order.bytes == 0 {
            fs::write(share.tombstone(), "").map_err(failed)?;
        }
        if let Some(program) = &node.config.hooks.ssd_teardown {
            let more = share
                .variables(order.bytes)
                .into_iter()
                .chain([("LOST_NODES", hostlist::compress(&order.suspects))]);
            let variables = hooks::variables(node, order.attempt, more);
            let hook = Hook::start(node, "ssd_teardown", program, &variables)?;
            // The note only lets a restarted agent stop this run before it starts another.
            let _ = node.spool.note_teardown(order.attempt, hook.mark());
            let result = hook.finish(std::future::pending()).await;
            let _ = node.spool.note_teardown(order.attempt, None);
            // An admin who has freed a share may have cleared it away by hand.
            if order.bytes > 0 || share.0.symlink_metadata().is_ok() {
                result?;
            }
        }
        let path = share.0.clone();
        let removed = tokio::time::timeout(
            node.config.hooks.timeout,
            tokio::task::spawn_blocking(move || remove(&path)),
        );
        removed.await.map_err(io::Error::from).and_then(|joined| joined?).map_err(failed)
    };
    match remove.await {
        Ok(()) if node.config.hooks.ssd_teardown_revokes => TornDown::Revoked,
        Ok(()) => TornDown::Removed,
        Err(why) => {
            tracing::warn!(job = %order.attempt.job, why, "SSD teardown failed");
            TornDown::Failed(why)
        }
    }
}

/// `remove_dir_all` follows no symlink.
fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path).map_err(|error| (error.kind(), error)) {
        Err((ErrorKind::NotFound, _)) => Ok(()),
        Err((ErrorKind::NotADirectory, _)) => fs::remove_file(path),
        // Root is never denied, so only a directory's own user gets here.
        Err((ErrorKind::PermissionDenied, _)) if !rustix::process::geteuid().is_root() => {
            unlock(path)?;
            fs::remove_dir_all(path)
        }
        result => result.map_err(|(_, error)| error),
    }
}

/// Jobs leave read-only directories behind, as Go's module cache does.
fn unlock(root: &Path) -> io::Result<()> {
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        if path.symlink_metadata()?.is_dir() {
            fs::set_permissions(&path, fs::Permissions::from_mode(0o700))?;
            pending.extend(fs::read_dir(&path)?.flatten().map(|entry| entry.path()));
        }
    }
    Ok(())
}
