//! Writes the answers of `berth query` on a thread of its own, so that matching goes on while the reader
//! takes them in.

use std::fs::File;
use std::io;
use std::io::Write;
use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, mpsc};

/// The size to give an output pipe. It is the most that Linux allows an unprivileged process by default.
const PIPE_BYTES: usize = 1 << 20;
/// Answers are handed to the writing thread in pieces of this size. An answer can have many megabytes, and a
/// piece stays in the processor's cache.
const PIECE_BYTES: usize = 1 << 18;
/// The most pieces that may wait to be written. It bounds the memory that a slow reader can tie up.
const IN_FLIGHT: usize = 8;

pub(super) struct Printer {
    piece: Vec<u8>,
    full: Sender<Vec<u8>>,
    emptied: Receiver<io::Result<Vec<u8>>>,
    in_flight: usize,
    spare: Vec<Vec<u8>>,
    /// The error with which writing a piece failed. Every later flush fails with it too.
    failure: Option<Arc<io::Error>>,
}

impl Printer {
    pub(super) fn new(mut file: File) -> io::Result<Self> {
        // Enlarge the pipe. If the output is not a pipe this fails, which does no harm.
        let _ = rustix::pipe::fcntl_setpipe_size(&file, PIPE_BYTES);
        let (full, to_write) = mpsc::channel::<Vec<u8>>();
        let (written, emptied) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            to_write.into_iter().try_for_each(|piece| written.send(file.write_all(&piece).map(|()| piece)))
        })?;
        Ok(Self { piece: Vec::new(), full, emptied, in_flight: 0, spare: Vec::new(), failure: None })
    }

    /// Hands the buffered output to the writing thread, without waiting for it to be written.
    pub(super) fn start(&mut self) -> io::Result<()> {
        if self.piece.is_empty() {
            return Ok(());
        }
        self.full.send(std::mem::take(&mut self.piece)).map_err(io::Error::other)?;
        self.in_flight += 1;
        self.collect(IN_FLIGHT)?;
        self.piece = self.spare.pop().unwrap_or_else(|| Vec::with_capacity(PIECE_BYTES));
        Ok(())
    }

    /// Takes back the buffers of the pieces that have been written, and waits until at most `in_flight`
    /// pieces are still unwritten.
    fn collect(&mut self, in_flight: usize) -> io::Result<()> {
        while let Some(written) =
            if self.in_flight > in_flight { self.emptied.recv().ok() } else { self.emptied.try_recv().ok() }
        {
            self.in_flight -= 1;
            match written {
                Ok(mut piece) => {
                    piece.clear();
                    self.spare.push(piece);
                }
                Err(error) => self.failure = Some(Arc::new(error)),
            }
        }
        self.failure.clone().map_or(Ok(()), |error| Err(io::Error::new(error.kind(), error)))
    }
}

impl Write for Printer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.piece.len() + bytes.len() > PIECE_BYTES {
            self.start()?;
        }
        self.piece.extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.start()?;
        self.collect(0)
    }
}
