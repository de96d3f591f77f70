//! Writes answers on a thread of its own, so that matching goes on while a reader takes them in.

use std::fs::File;
use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, SyncSender};

/// The most that an unprivileged process may ask for by default.
const PIPE_BYTES: usize = 1 << 20;
/// Bounds the memory that a slow reader ties up.
const IN_FLIGHT: usize = 2;

pub(super) struct Printer {
    full: SyncSender<Vec<u8>>,
    emptied: Receiver<io::Result<Vec<u8>>>,
    in_flight: usize,
    spare: Vec<Vec<u8>>,
}

impl Printer {
    pub(super) fn new(mut file: File) -> io::Result<Self> {
        // It fails for anything but a pipe.
        let _ = rustix::pipe::fcntl_setpipe_size(&file, PIPE_BYTES);
        let ((full, to_write), (written, emptied)) =
            (mpsc::sync_channel::<Vec<u8>>(IN_FLIGHT), mpsc::channel());
        std::thread::Builder::new().spawn(move || {
            to_write.into_iter().try_for_each(|buffer| written.send(file.write_all(&buffer).map(|()| buffer)))
        })?;
        Ok(Self { full, emptied, in_flight: 0, spare: Vec::new() })
    }

    /// Starts writing a buffer, and leaves an empty one in its place.
    pub(super) fn start(&mut self, buffer: &mut Vec<u8>) -> io::Result<()> {
        if buffer.is_empty() {
            return Ok(());
        }
        self.full.send(std::mem::take(buffer)).map_err(io::Error::other)?;
        self.in_flight += 1;
        self.wait_until(IN_FLIGHT)?;
        *buffer = self.spare.pop().unwrap_or_default();
        Ok(())
    }

    /// Returns once everything is written.
    pub(super) fn finish(&mut self) -> io::Result<()> {
        self.wait_until(0)
    }

    fn wait_until(&mut self, in_flight: usize) -> io::Result<()> {
        while self.in_flight > in_flight {
            let mut buffer = self.emptied.recv().map_err(io::Error::other)??;
            buffer.clear();
            self.spare.push(buffer);
            self.in_flight -= 1;
        }
        Ok(())
    }
}
