//! A file as a stream of UTF-8, however it was saved.

use std::io;
use std::io::{Chain, Cursor, Read};

use flate2::read::MultiGzDecoder;

use crate::text::{BAD_UTF16, Encoding, GZIP_MAGIC};

/// How much is looked at to tell the format, and converted from UTF-16 at a time.
const BLOCK: u64 = 1 << 16;
/// For XML and TOML, which describe a machine briefly and are parsed in memory.
const MAX_WHOLE: usize = 32 << 20;

/// A stream whose first bytes can be looked at before they are read.
pub(super) struct Source<'a>(Chain<Cursor<Vec<u8>>, Box<dyn Read + 'a>>);

impl<'a> Source<'a> {
    pub(super) fn open(input: &'a mut dyn Read) -> Result<Self, String> {
        let mut source = Self::new(input)?;
        if source.head().starts_with(&GZIP_MAGIC) {
            source = Self::new(Gzip(MultiGzDecoder::new(source.0)))?;
        }
        let (encoding, rest) = Encoding::of(source.head());
        let mark = source.head().len() - rest.len();
        source.0.get_mut().0.set_position(mark as u64);
        match encoding {
            Encoding::Utf8 => Ok(source),
            Encoding::Utf16(unit) => Self::new(Utf16 { input: source.0, unit, ready: Cursor::default() }),
        }
    }

    fn new(mut input: impl Read + 'a) -> Result<Self, String> {
        let mut head = Vec::new();
        input.by_ref().take(BLOCK).read_to_end(&mut head).map_err(|error| error.to_string())?;
        Ok(Self(Cursor::new(head).chain(Box::new(input))))
    }

    fn head(&self) -> &[u8] {
        let head = self.0.get_ref().0;
        &head.get_ref()[head.position() as usize..]
    }

    /// The first byte that is neither blank nor in a `#` comment.
    pub(super) fn first_sign(&self) -> Option<u8> {
        let lines = self.head().split(|&byte| byte == b'\n');
        lines.filter_map(|line| line.trim_ascii_start().first().copied()).find(|&sign| sign != b'#')
    }

    pub(super) fn whole(self) -> Result<Vec<u8>, String> {
        let mut bytes = Vec::new();
        self.0.take(MAX_WHOLE as u64 + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
        if bytes.len() > MAX_WHOLE {
            return Err(format!(
                "the file is larger than the limit of {} MiB for XML and TOML",
                MAX_WHOLE >> 20
            ));
        }
        Ok(bytes)
    }
}

impl Read for Source<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

/// Says in its errors that the trouble is with gzip.
struct Gzip<R>(MultiGzDecoder<R>);

impl<R: Read> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let explain =
            |error: io::Error| io::Error::new(error.kind(), format!("cannot unpack the gzip data: {error}"));
        self.0.read(buffer).map_err(explain)
    }
}

struct Utf16<R> {
    input: R,
    unit: fn([u8; 2]) -> u16,
    ready: Cursor<Vec<u8>>,
}

impl<R: Read> Read for Utf16<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.ready.position() == self.ready.get_ref().len() as u64 {
            let mut block = Vec::new();
            self.input.by_ref().take(BLOCK).read_to_end(&mut block)?;
            // Keep the halves of a surrogate pair together.
            if block.last_chunk().is_some_and(|&last| (0xd800..0xdc00).contains(&(self.unit)(last))) {
                self.input.by_ref().take(2).read_to_end(&mut block)?;
            }
            let units = block.as_chunks().0.iter().copied().map(self.unit);
            let text: Result<String, _> = char::decode_utf16(units).collect();
            self.ready = Cursor::new(text.map_err(|_| io::Error::other(BAD_UTF16))?.into_bytes());
        }
        self.ready.read(buffer)
    }
}
