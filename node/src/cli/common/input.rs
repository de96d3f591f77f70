//! This process's standard input, on its way to a task, and its terminal when the task has one too.

use std::io;
use std::io::Read;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::Duration;

use berth_net::api::steps::Window;
use rustix::termios;
use rustix::termios::{OptionalActions, Termios};
use tokio::sync::mpsc;

const PIECE_BYTES: usize = 64 << 10;
const BACKGROUND_POLL: Duration = Duration::from_millis(200);

/// Nothing is read until it is asked for.
#[derive(Default)]
pub(crate) struct Input {
    pieces: Option<mpsc::Receiver<Vec<u8>>>,
    /// Read, but not yet taken by a task.
    pub(crate) held: Vec<u8>,
}

/// Whether there could be anything to read.
pub(crate) fn is_open() -> bool {
    let null = std::fs::metadata("/dev/null").map(|null| null.rdev()).ok();
    let own = std::fs::metadata("/dev/stdin");
    !own.is_ok_and(|own| own.file_type().is_char_device() && Some(own.rdev()) == null)
}

/// A read of the terminal from the background would stop this process.
fn is_in_background() -> bool {
    termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group != rustix::process::getpgrp())
}

impl Input {
    /// Waits until it holds something. False at the end.
    pub(crate) async fn fill(&mut self) -> bool {
        let pieces = self.pieces.get_or_insert_with(|| {
            let (sender, pieces) = mpsc::channel(1);
            // A thread of its own, because a read of standard input cannot be canceled.
            std::thread::spawn(move || {
                let mut buffer = vec![0; PIECE_BYTES];
                loop {
                    while is_in_background() {
                        std::thread::sleep(BACKGROUND_POLL);
                    }
                    let Ok(count @ 1..) = io::stdin().read(&mut buffer) else { return };
                    let Ok(()) = sender.blocking_send(buffer[..count].to_vec()) else { return };
                }
            });
            pieces
        });
        if self.held.is_empty() {
            self.held = pieces.recv().await.unwrap_or_default();
        }
        !self.held.is_empty()
    }
}

pub(crate) fn window() -> Window {
    let size = termios::tcgetwinsize(io::stdin()).ok().filter(|size| size.ws_row > 0);
    size.map_or(Window { rows: 24, columns: 80 }, |size| Window { rows: size.ws_row, columns: size.ws_col })
}

/// While it lives, every key goes to the task as it is typed, Ctrl-C too.
pub(crate) struct RawMode(Termios);

impl RawMode {
    pub(crate) fn enter() -> Option<Self> {
        let usual = termios::tcgetattr(io::stdin()).ok()?;
        let mut raw = usual.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(usual))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}
