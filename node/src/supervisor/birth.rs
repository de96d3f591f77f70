//! What a task's process does between fork and exec: join its cgroup, become its user, and go to its directory.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::Mode;
use rustix::io::{FdFlags, fcntl_setfd};
use tokio::process::Command;

use super::owner::{Ids, USUAL_UMASK};

pub(super) struct Birth {
    /// Writing to one moves the writer into a cgroup, so not even its first child is missed.
    pub(super) doors: Vec<File>,
    pub(super) user: Option<Ids>,
    pub(super) umask: Option<u32>,
    pub(super) cwd: CString,
    /// Whether its standard input is a terminal for it to control.
    pub(super) has_terminal: bool,
}

impl Birth {
    /// Only this process gets `inherited`, whatever other threads start meanwhile.
    pub(super) fn arrange(self, command: &mut Command, inherited: OwnedFd) {
        #[expect(unsafe_code, reason = "the standard library has no other way to act between fork and exec")]
        // SAFETY: `carry_out` makes only system calls, and so neither allocates nor locks.
        unsafe {
            command.pre_exec(move || self.carry_out(&inherited));
        }
    }

    fn carry_out(&self, inherited: &OwnedFd) -> io::Result<()> {
        fcntl_setfd(inherited, FdFlags::empty())?;
        self.doors.iter().try_for_each(|door| rustix::io::write(door, b"0").map(drop))?;
        if self.has_terminal {
            rustix::process::setsid()?;
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        } else {
            rustix::process::setpgid(None, None)?;
        }
        self.user.iter().try_for_each(Ids::assume)?;
        rustix::process::umask(Mode::from_raw_mode(self.umask.unwrap_or(USUAL_UMASK) & 0o777));
        Ok(rustix::process::chdir(&*self.cwd)?)
    }
}
