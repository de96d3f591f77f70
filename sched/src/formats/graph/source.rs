//! The text of a graph file as a stream, with a look at its start to tell the format.

use std::io;
use std::io::Read;

use crate::text;
use crate::text::{ParseError, Peeked};

/// How many bytes at the start of a file are searched for the character that tells its format.
const HEAD_BYTES: usize = 1 << 16;
/// The most bytes that an XML or TOML file may have. Unlike JSON, these formats are parsed in memory.
const MAX_IN_MEMORY: usize = 32 << 20;

/// A graph file as a stream of bytes that should be UTF-8, already unpacked from gzip or converted from
/// UTF-16.
pub(super) struct Source<'a>(Peeked<Box<dyn Read + 'a>>);

impl<'a> Source<'a> {
    pub(super) fn open(input: &'a mut dyn Read) -> Result<Self, ParseError> {
        // Gzip needs no limit here, because each format's reader limits the bytes that it takes.
        let decoded: Box<dyn Read> = Box::new(text::utf8_reader(input, u64::MAX)?);
        let peeked = Peeked::new(decoded, HEAD_BYTES).map_err(|error| error.to_string())?;
        Ok(Self(peeked))
    }

    /// The first byte that is neither whitespace nor in a `#` comment, or `None` if the first [`HEAD_BYTES`]
    /// have no such byte.
    pub(super) fn first_significant_byte(&self) -> Option<u8> {
        let lines = self.0.head().split(|&byte| byte == b'\n');
        lines.filter_map(|line| line.trim_ascii_start().first().copied()).find(|&byte| byte != b'#')
    }

    /// Reads the whole file into memory, for the XML and TOML parsers.
    pub(super) fn into_string(self) -> Result<String, ParseError> {
        let mut bytes = Vec::new();
        self.0.take(MAX_IN_MEMORY as u64 + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
        if bytes.len() > MAX_IN_MEMORY {
            let limit = MAX_IN_MEMORY >> 20;
            return Err(format!("the file is larger than the limit of {limit} MiB for XML and TOML").into());
        }
        text::check_utf8(bytes)
    }
}

impl Read for Source<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}
