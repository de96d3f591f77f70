//! The pipes and terminals that join a task to a client. They belong to its user, who may reopen /dev/stdout.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use berth_net::api::steps::{StepReply, Window};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::sync::Mutex;

use super::Owner;

/// How long a client's call waits for something to happen.
pub(super) const HOLD: Duration = Duration::from_secs(1);
/// Ctrl-D twice, since the first only ends a line that has begun.
const END_OF_INPUT: &[u8] = b"\x04\x04";

/// The supervisor's end, and the task's.
pub(super) fn input(owner: &Owner) -> io::Result<(Sender, OwnedFd)> {
    let (theirs, ours) = pipe_with(PipeFlags::CLOEXEC)?;
    owner.give(&theirs)?;
    Ok((Sender::from_owned_fd(ours)?, theirs))
}

pub(super) fn nowhere() -> io::Result<OwnedFd> {
    std::fs::File::options().read(true).write(true).open("/dev/null").map(Into::into)
}

pub(super) fn output(owner: &Owner) -> io::Result<(Receiver, OwnedFd)> {
    let (ours, theirs) = pipe_with(PipeFlags::CLOEXEC)?;
    owner.give(&theirs)?;
    Ok((Receiver::from_owned_fd(ours)?, theirs))
}

pub(super) struct Terminal(OwnedFd);

impl Terminal {
    /// With the task's end.
    pub(super) fn open(owner: &Owner, window: Window) -> io::Result<(Self, OwnedFd)> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = Self(openpt(flags)?);
        unlockpt(&ours.0)?;
        rustix::io::ioctl_fionbio(&ours.0, true)?;
        let theirs = ioctl_tiocgptpeer(&ours.0, flags)?;
        owner.give(&theirs)?;
        ours.resize(window);
        Ok((ours, theirs))
    }

    pub(super) fn ends(&self) -> io::Result<(Sender, Receiver)> {
        let keys = self.0.try_clone()?;
        let screen = self.0.try_clone()?;
        Ok((Sender::from_owned_fd_unchecked(keys)?, Receiver::from_owned_fd_unchecked(screen)?))
    }

    pub(super) fn resize(&self, Window { rows, columns }: Window) {
        let _ = tcsetwinsize(&self.0, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 });
    }
}

/// The first task's standard input, with how much it has been given.
#[derive(Default)]
pub(super) struct Feed(Mutex<(u64, Option<Sender>)>);

impl Feed {
    pub(super) async fn attach(&self, end: Option<Sender>) {
        self.0.lock().await.1 = end;
    }

    /// Only bytes that come next are taken, so a call is safe to repeat. No bytes end the input.
    pub(super) async fn write(&self, offset: u64, bytes: &[u8]) -> StepReply {
        let (taken, end) = &mut *self.0.lock().await;
        if let Some(mut end) = end.take_if(|_| bytes.is_empty()).filter(|end| rustix::termios::isatty(end)) {
            let _ = tokio::time::timeout(HOLD, end.write(END_OF_INPUT)).await;
        }
        if let Some(open) = end.as_mut().filter(|_| offset == *taken) {
            match tokio::time::timeout(HOLD, open.write(bytes)).await {
                Ok(Ok(count)) => *taken += count as u64,
                Ok(Err(_)) => *end = None,
                Err(_) => {}
            }
        }
        StepReply::Taken(end.is_some().then_some(*taken))
    }
}
