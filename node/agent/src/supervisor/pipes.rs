//! The pipes and terminals for a task's standard streams. The task's user is made their owner, so that the
//! task can reopen `/dev/stdout`.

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

/// How long a client's call to read or write waits for progress before it is answered anyway.
pub(super) const POLL_TIMEOUT: Duration = Duration::from_secs(1);
/// What ends the input of a terminal: Ctrl-D twice, since the first only flushes a line that has begun.
const END_OF_INPUT: &[u8] = b"\x04\x04";

/// Creates a pipe for a task's standard input. Returns the supervisor's end and the task's end.
pub(super) fn input(owner: &Owner) -> io::Result<(Sender, OwnedFd)> {
    let (task_end, supervisor_end) = pipe_with(PipeFlags::CLOEXEC)?;
    owner.chown(&task_end)?;
    Ok((Sender::from_owned_fd(supervisor_end)?, task_end))
}

/// Opens `/dev/null`, for a stream that is not used.
pub(super) fn dev_null() -> io::Result<OwnedFd> {
    std::fs::File::options().read(true).write(true).open("/dev/null").map(Into::into)
}

/// Creates a pipe for a task's output. Returns the supervisor's end and the task's end.
pub(super) fn output(owner: &Owner) -> io::Result<(Receiver, OwnedFd)> {
    let (supervisor_end, task_end) = pipe_with(PipeFlags::CLOEXEC)?;
    owner.chown(&task_end)?;
    Ok((Receiver::from_owned_fd(supervisor_end)?, task_end))
}

/// The supervisor's end of a pseudo-terminal, for an interactive step.
pub(super) struct Terminal(OwnedFd);

impl Terminal {
    /// Creates a terminal of the given size. Returns the supervisor's end and the task's end.
    pub(super) fn open(owner: &Owner, window: Window) -> io::Result<(Self, OwnedFd)> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let supervisor_end = Self(openpt(flags)?);
        unlockpt(&supervisor_end.0)?;
        rustix::io::ioctl_fionbio(&supervisor_end.0, true)?;
        let task_end = ioctl_tiocgptpeer(&supervisor_end.0, flags)?;
        owner.chown(&task_end)?;
        supervisor_end.resize(window);
        Ok((supervisor_end, task_end))
    }

    /// Returns a handle that writes the task's keyboard input, and a handle that reads its screen output.
    pub(super) fn ends(&self) -> io::Result<(Sender, Receiver)> {
        let keys = self.0.try_clone()?;
        let screen = self.0.try_clone()?;
        Ok((Sender::from_owned_fd_unchecked(keys)?, Receiver::from_owned_fd_unchecked(screen)?))
    }

    pub(super) fn resize(&self, Window { rows, columns }: Window) {
        let _ = tcsetwinsize(&self.0, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 });
    }
}

/// Writes a client's input to the standard input of the task with rank 0.
#[derive(Default)]
pub(super) struct TaskInput(Mutex<InputState>);

#[derive(Default)]
struct InputState {
    /// The number of bytes written to the task so far.
    written: u64,
    /// `None` if the task has no input pipe or terminal, or if its input has been closed.
    pipe: Option<Sender>,
}

impl TaskInput {
    /// Sets the pipe or terminal to write to. `None` closes the current one.
    pub(super) async fn attach(&self, pipe: Option<Sender>) {
        self.0.lock().await.pipe = pipe;
    }

    /// Writes `bytes`, which start at `offset` in the whole input. Empty `bytes` close the input.
    ///
    /// Nothing is written unless `offset` is the number of bytes written so far, so a call is safe to repeat.
    /// The reply has the new number, or `None` if the input is closed.
    pub(super) async fn write(&self, offset: u64, bytes: &[u8]) -> StepReply {
        let InputState { written, pipe } = &mut *self.0.lock().await;
        if bytes.is_empty()
            && let Some(mut closing) = pipe.take()
            && rustix::termios::isatty(&closing)
        {
            let _ = tokio::time::timeout(POLL_TIMEOUT, closing.write(END_OF_INPUT)).await;
        }
        if offset == *written
            && let Some(open) = pipe
        {
            match tokio::time::timeout(POLL_TIMEOUT, open.write(bytes)).await {
                Ok(Ok(count)) => *written += count as u64,
                Ok(Err(_)) => *pipe = None,
                Err(_) => {}
            }
        }
        StepReply::Taken(if pipe.is_some() { Some(*written) } else { None })
    }
}
