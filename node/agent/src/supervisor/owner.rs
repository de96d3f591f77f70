//! The user that a job runs as. A root agent touches a user's paths only with that user's rights.

use std::ffi::CString;
use std::fs::{File, Permissions};
use std::io;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use berth_sched::agent::Failure;
use berth_sched::job::Uid;
use nix::unistd::{User, getgrouplist};
use rustix::fs::{Access, AtFlags, CWD, Gid, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};

pub(super) const USUAL_UMASK: u32 = 0o022;

/// `None` if it is the agent's own user.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Owner(Option<UnixUser>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct UnixUser {
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
}

/// An account, ready for use where nothing may be allocated.
pub(super) struct Ids(rustix::fs::Uid, Gid, Vec<Gid>);

impl Ids {
    /// For good. It is meant for a new process, which has only this thread.
    pub(super) fn assume(&self) -> rustix::io::Result<()> {
        let Self(uid, gid, groups) = self;
        set_thread_groups(groups)?;
        set_thread_res_gid(*gid, *gid, *gid)?;
        set_thread_res_uid(*uid, *uid, *uid)
    }
}

impl Owner {
    /// Unless the job needs another user, or a group that only root could give it.
    pub(crate) fn own(user: Uid, group: Option<u32>) -> Option<Self> {
        let changes_group = geteuid().is_root() && group.is_some_and(|group| group != getegid().as_raw());
        (user.0 == geteuid().as_raw() && !changes_group).then_some(Self(None))
    }

    pub(super) fn group(&self) -> u32 {
        self.0.as_ref().map_or_else(|| getegid().as_raw(), |account| account.gid)
    }

    /// It may block, on a directory service.
    pub(crate) fn other(Uid(uid): Uid, group: Option<u32>) -> Result<Self, Failure> {
        if !geteuid().is_root() {
            let own = geteuid().as_raw();
            return Err(Failure::Job(format!(
                "its agent runs as user {own}, and so runs no job of user {uid}"
            )));
        }
        let failed = |error| Failure::Launch(format!("cannot look up user {uid}: {error}"));
        // To the kernel, the highest uid means "no change".
        let user = User::from_uid(uid.into())
            .map_err(failed)?
            .filter(|user| uid != u32::MAX && user.gid.as_raw() != u32::MAX);
        let user = user.ok_or_else(|| Failure::Job(format!("user {uid} has no account here")))?;
        let groups = getgrouplist(&CString::new(user.name).unwrap_or_default(), user.gid).map_err(failed)?;
        let groups: Vec<u32> = groups.into_iter().map(|group| group.as_raw()).collect();
        // The submitter's word is no proof of membership.
        let allowed = group.filter(|&group| groups.contains(&group) || (uid == 0 && group != u32::MAX));
        Ok(Self(Some(UnixUser { uid, gid: allowed.unwrap_or(user.gid.as_raw()), groups })))
    }

    pub(super) fn ids(&self) -> Option<Ids> {
        let UnixUser { uid, gid, groups } = self.0.as_ref()?;
        let groups = groups.iter().copied().map(Gid::from_raw).collect();
        Some(Ids(rustix::fs::Uid::from_raw(*uid), Gid::from_raw(*gid), groups))
    }

    pub(crate) fn give(&self, file: impl AsFd) -> io::Result<()> {
        self.ids().map_or(Ok(()), |Ids(uid, gid, _)| Ok(rustix::fs::fchown(file, Some(uid), Some(gid))?))
    }

    /// Works on a thread that has the user's rights. Its real uid stays root, or the user could signal it.
    pub(crate) fn act<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        let Some(Ids(uid, gid, groups)) = self.ids() else { return work() };
        let as_user = || {
            set_thread_groups(&groups)?;
            set_thread_res_gid(None, gid, None)?;
            set_thread_res_uid(None, uid, None)?;
            work()
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, as_user)?;
            thread.join().unwrap_or_else(|_| Err(ErrorKind::Other.into()))
        })
    }

    /// Opens or makes a file as the user would. A FIFO that nobody reads is an error, not a wait.
    pub(crate) fn append_to(&self, path: &Path, umask: Option<u32>) -> io::Result<File> {
        let mode = 0o666 & !umask.unwrap_or(USUAL_UMASK);
        self.act(|| {
            let open = |flags| {
                let flags = flags
                    | OFlags::WRONLY
                    | OFlags::APPEND
                    | OFlags::NONBLOCK
                    | OFlags::NOCTTY
                    | OFlags::CLOEXEC;
                // Such a link as /dev/stderr would lead to a file of the agent's.
                match openat2(CWD, path, flags, Mode::from_raw_mode(mode), ResolveFlags::NO_MAGICLINKS) {
                    Err(Errno::NOSYS) => rustix::fs::open(path, flags, Mode::from_raw_mode(mode)),
                    opened => opened,
                }
                .map(File::from)
            };
            let file = match open(OFlags::CREATE | OFlags::EXCL) {
                Err(Errno::EXIST) => open(OFlags::CREATE)?,
                // This process's own umask has had its say too.
                made => made.inspect(|file| _ = file.set_permissions(Permissions::from_mode(mode)))?,
            };
            rustix::io::ioctl_fionbio(&file, false)?;
            Ok(file)
        })
    }

    pub(crate) fn check_directory(&self, path: &str) -> Result<(), String> {
        let entered = self.act(|| {
            Ok(rustix::fs::accessat(CWD, Path::new(path).join("."), Access::EXEC_OK, AtFlags::EACCESS)?)
        });
        entered.map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => format!("no such directory: {path}"),
            _ => format!("cannot enter {path}: {error}"),
        })
    }
}
