//! Cuts a stream of JSON into tokens, and tracks lines and columns. Most operations have a fast path for
//! plain ASCII that is already in the buffer, and a slow path for everything else. `fast_path.rs` has more of
//! the former.

mod fast_path;

use std::io::{ErrorKind, Read};

use self::fast_path::plain_bytes;
use super::FilePosition;
use crate::formats::graph::source::Source;
use crate::text::{BAD_UTF8, ParseError};

/// How many bytes are read from the input at a time.
const BLOCK_BYTES: usize = 1 << 16;
/// The most bytes in one token together with the whitespace and comments after it, all of which stay in the
/// buffer.
const MAX_TOKEN_BYTES: usize = 16 << 20;
/// The most bytes of text without a vertex or an edge. It keeps a small gzip file from filling memory with
/// other values, which the limits on vertices and edges do not count.
const MAX_BYTES_WITHOUT_PROGRESS: u64 = 64 << 20;
/// The most bytes in a file, after unpacking.
const MAX_BYTES: u64 = 16 << 30;

/// A stream of JSON, and the reader's position in it.
pub(in crate::formats::graph) struct Json<'a> {
    input: Source<'a>,
    /// The input that has been read. Each refill drops the bytes before the current token.
    buffer: Vec<u8>,
    /// How many bytes have been dropped, which is the offset in the file of the start of `buffer`.
    dropped: u64,
    /// The value of `dropped` at the last call of [`Self::note_progress`].
    pub(super) last_progress: u64,
    /// The index in `buffer` of the first unread byte.
    next: usize,
    /// The index in `buffer` of the current token's text, which has no quotes and has its escapes decoded.
    start: usize,
    /// The length of the current token's text, in bytes.
    length: usize,
    line: u32,
    /// The offset in the file at which the current line would start if each character read on it were one
    /// byte. Subtracting it from an offset gives a column in characters.
    line_start: u64,
    /// Where the last key that was read starts.
    key_at: FilePosition,
    /// Whether an opening bracket was the last thing read, so that no comma is expected.
    opened: bool,
}

impl<'a> Json<'a> {
    pub(in crate::formats::graph) fn new(input: Source<'a>) -> Self {
        Self {
            input,
            buffer: Vec::new(),
            dropped: 0,
            last_progress: 0,
            next: 0,
            start: 0,
            length: 0,
            line: 1,
            line_start: 0,
            key_at: FilePosition::default(),
            opened: false,
        }
    }

    /// The key or scalar that was read last.
    #[inline]
    pub(in crate::formats::graph) fn token(&self) -> &[u8] {
        &self.buffer[self.start..][..self.length]
    }

    /// The key or scalar that was read last, as a string.
    pub(in crate::formats::graph) fn text(&self) -> &str {
        // The scanner has already checked that the token is UTF-8.
        str::from_utf8(self.token()).unwrap_or_default()
    }

    /// Skips whitespace and comments, and returns the position of the next value.
    #[inline]
    pub(in crate::formats::graph) fn at(&mut self) -> Result<FilePosition, ParseError> {
        self.peek()?;
        Ok(self.here())
    }

    /// Records that a vertex or an edge was reached, which restarts the count toward
    /// [`MAX_BYTES_WITHOUT_PROGRESS`].
    pub(in crate::formats::graph) fn note_progress(&mut self) {
        self.last_progress = self.dropped;
    }

    pub(super) fn key_at(&self) -> FilePosition {
        self.key_at
    }

    #[inline]
    fn here(&self) -> FilePosition {
        self.position_of(self.next)
    }

    /// The position of the byte at `index` in the buffer, which must be on the current line.
    #[inline]
    fn position_of(&self, index: usize) -> FilePosition {
        let column = self.dropped + index as u64 - self.line_start + 1;
        FilePosition { line: self.line, column: column.try_into().unwrap_or(u32::MAX) }
    }

    /// Skips whitespace and comments, and returns the next byte without consuming it. Returns 0 at the end of
    /// the file.
    #[inline(always)]
    pub(in crate::formats::graph) fn peek(&mut self) -> Result<u8, ParseError> {
        loop {
            match self.buffer.get(self.next) {
                Some(b' ') => self.next += 1,
                Some(b'\n') => self.advance(),
                Some(&byte @ (b'"' | b','..=b'.' | b'0'..)) => return Ok(byte),
                _ => return self.peek_slowly(),
            }
        }
    }

    fn peek_slowly(&mut self) -> Result<u8, ParseError> {
        loop {
            match self.byte()? {
                Some(b' ' | b'\t' | b'\r' | b'\n') => self.advance(),
                Some(b'/' | b'#') => self.skip_comment()?,
                other => return Ok(other.unwrap_or(0)),
            }
        }
    }

    /// Skips the comment that starts at the next byte.
    fn skip_comment(&mut self) -> Result<(), ParseError> {
        let at = self.here();
        let block = match self.take()? {
            Some(b'#') => false,
            _ => match self.take()? {
                Some(second @ (b'/' | b'*')) => second == b'*',
                _ => return Err(at.error("a comment starts with `//`, `/*` or `#`")),
            },
        };
        let mut star = false;
        loop {
            match self.take()? {
                None if block => return Err(at.error("this comment is never closed")),
                None | Some(b'\n') if !block => return Ok(()),
                Some(b'/') if block && star => return Ok(()),
                byte => star = byte == Some(b'*'),
            }
        }
    }

    /// Consumes an opening bracket, and returns its position. `what` describes the expected value in an
    /// error.
    #[inline]
    pub(super) fn open(&mut self, bracket: u8, what: &str) -> Result<FilePosition, ParseError> {
        if self.peek()? != bracket {
            return Err(self.expected(what));
        }
        let at = self.here();
        self.next += 1;
        self.start = self.next;
        self.length = 0;
        self.opened = true;
        Ok(at)
    }

    /// Consumes the comma before the next item and returns true, or consumes the bracket `close` and returns
    /// false.
    #[inline(always)]
    pub(super) fn has_next_item(&mut self, close: u8) -> Result<bool, ParseError> {
        let mut byte = self.peek()?;
        if !std::mem::take(&mut self.opened) && byte != close {
            if byte != b',' {
                return Err(self.expected(if close == b'}' { "`,` or `}`" } else { "`,` or `]`" }));
            }
            self.next += 1;
            byte = self.peek()?;
        }
        self.next += usize::from(byte == close);
        Ok(byte != close)
    }

    /// Reads a key, which becomes the current token, and the colon after it.
    #[inline(always)]
    pub(super) fn key_and_colon(&mut self) -> Result<(), ParseError> {
        if self.peek()? != b'"' {
            return Err(self.expected("a key in double quotes"));
        }
        self.key_at = self.here();
        self.quoted()?;
        if self.peek()? != b':' {
            return Err(self.expected("`:`"));
        }
        self.next += 1;
        Ok(())
    }

    /// Reads a string, a number, `true`, `false` or `null`.
    #[inline(always)]
    pub(in crate::formats::graph) fn scalar(&mut self) -> Result<&[u8], ParseError> {
        match self.peek()? {
            b'"' => self.quoted()?,
            _ => self.bare()?,
        }
        Ok(self.token())
    }

    /// Checks that nothing but whitespace and comments is left.
    pub(in crate::formats::graph) fn end(&mut self) -> Result<(), ParseError> {
        self.peek()?;
        if self.byte()?.is_some() {
            return Err(self.expected("the end of the file"));
        }
        Ok(())
    }

    /// Reads a scalar that has no quotes: a number, `true`, `false` or `null`.
    fn bare(&mut self) -> Result<(), ParseError> {
        let at = self.here();
        self.start = self.next;
        self.length = 0;
        let mut plain = true;
        while let Some(byte @ (b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' | b'+' | b'-' | b'.')) = self.byte()? {
            plain &= byte.is_ascii_digit();
            self.next += 1;
        }
        self.length = self.next - self.start;
        match self.token() {
            [] => Err(self.expected("a string or a number")),
            _ if plain => Ok(()),
            b"true" | b"false" | b"null" | b"-1" => Ok(()),
            [.., b'0'..=b'9' | b'.'] if self.text().parse::<f64>().is_ok() => Ok(()),
            _ => {
                let message = format!("`{:.40}` is not a JSON value; put text in double quotes", self.text());
                Err(at.error(message))
            }
        }
    }

    /// Reads a string. The fast path looks for the closing quote eight bytes at a time.
    #[inline(always)]
    fn quoted(&mut self) -> Result<(), ParseError> {
        let mut end = self.next + 1;
        while let Some(word) = self.buffer.get(end..).and_then(<[u8]>::first_chunk) {
            let plain = plain_bytes(u64::from_le_bytes(*word));
            end += plain;
            if plain < 8 {
                if self.buffer[end] != b'"' {
                    break;
                }
                self.start = self.next + 1;
                self.length = end - self.start;
                self.next = end + 1;
                return Ok(());
            }
        }
        self.quoted_slowly()
    }

    /// Reads a string that has escapes or non-ASCII characters, or that runs past the buffer. Escapes are
    /// decoded in place, which is safe because no escape is shorter than the character that it stands for.
    #[cold]
    fn quoted_slowly(&mut self) -> Result<(), ParseError> {
        let at = self.here();
        self.next += 1;
        self.start = self.next;
        self.length = 0;
        loop {
            let here = self.here();
            let mut bytes = [0; 4];
            let length = match self.take()? {
                Some(b'"') => break,
                None | Some(b'\n') => return Err(at.error("this string is never closed")),
                Some(b'\\') => {
                    let escaped = self.escape()?.ok_or_else(|| here.error("this is not a JSON escape"))?;
                    escaped.encode_utf8(&mut bytes).len()
                }
                Some(byte) => {
                    bytes[0] = byte;
                    1
                }
            };
            self.buffer[self.start + self.length..][..length].copy_from_slice(&bytes[..length]);
            self.length += length;
        }
        str::from_utf8(self.token()).map(drop).map_err(|_| at.error(BAD_UTF8))
    }

    /// Reads the rest of an escape after its backslash. Returns `None` if the escape is invalid.
    fn escape(&mut self) -> Result<Option<char>, ParseError> {
        Ok(match self.take()? {
            Some(byte @ (b'"' | b'\\' | b'/')) => Some(byte.into()),
            Some(b'b') => Some('\x08'),
            Some(b'f') => Some('\x0c'),
            Some(b'n') => Some('\n'),
            Some(b'r') => Some('\r'),
            Some(b't') => Some('\t'),
            Some(b'u') => match self.hex_digits()? {
                Some(high @ 0xd800..0xdc00) if [self.take()?, self.take()?] == [Some(b'\\'), Some(b'u')] => {
                    self.hex_digits()?.and_then(|low| char::decode_utf16([high, low]).next()?.ok())
                }
                unit => unit.and_then(|unit| char::from_u32(unit.into())),
            },
            _ => None,
        })
    }

    /// Reads the four digits of a `\u` escape. Returns `None` if they are not hexadecimal.
    fn hex_digits(&mut self) -> Result<Option<u16>, ParseError> {
        let digits = [self.take()?, self.take()?, self.take()?, self.take()?];
        Ok(digits
            .into_iter()
            .try_fold(0, |sum, digit| Some(sum * 16 + char::from(digit?).to_digit(16)? as u16)))
    }

    #[cold]
    fn expected(&self, what: &str) -> ParseError {
        self.here().error(match self.buffer.get(self.next) {
            Some(byte) => format!("expected {what}, not `{}`", byte.escape_ascii()).replace("\\\"", "\""),
            None => format!("expected {what}, but the file ends here"),
        })
    }

    /// The next byte, without consuming it, or `None` at the end of the file.
    #[inline]
    fn byte(&mut self) -> Result<Option<u8>, ParseError> {
        if self.next == self.buffer.len() {
            self.refill()?;
        }
        Ok(self.buffer.get(self.next).copied())
    }

    /// Consumes and returns the next byte, or returns `None` at the end of the file.
    fn take(&mut self) -> Result<Option<u8>, ParseError> {
        let byte = self.byte()?;
        if byte.is_some() {
            self.advance();
        }
        Ok(byte)
    }

    /// Consumes one byte, which must be in the buffer, and keeps count of lines and columns.
    #[inline]
    fn advance(&mut self) {
        self.next += 1;
        match self.buffer[self.next - 1] {
            b'\n' => {
                self.line = self.line.saturating_add(1);
                self.line_start = self.dropped + self.next as u64;
            }
            // A UTF-8 continuation byte does not start a new column.
            0x80..0xc0 => self.line_start += 1,
            _ => {}
        }
    }

    /// Drops the bytes before the current token, checks the limits, and reads another block.
    #[cold]
    fn refill(&mut self) -> Result<(), ParseError> {
        self.buffer.drain(..self.start);
        self.dropped += self.start as u64;
        self.next -= self.start;
        self.start = 0;
        if self.next > MAX_TOKEN_BYTES {
            let limit = MAX_TOKEN_BYTES >> 20;
            return Err(self.here().error(format!("a string, a comment or a gap may be {limit} MiB long")));
        }
        if self.dropped.saturating_sub(self.last_progress) > MAX_BYTES_WITHOUT_PROGRESS {
            let message = format!(
                "a file may run for {} MiB without a vertex or an edge",
                MAX_BYTES_WITHOUT_PROGRESS >> 20
            );
            return Err(self.here().error(message));
        }
        if self.dropped > MAX_BYTES {
            return Err(format!("the file is larger than the limit of {} GiB", MAX_BYTES >> 30).into());
        }
        self.buffer.resize(self.next + BLOCK_BYTES, 0);
        loop {
            match self.input.read(&mut self.buffer[self.next..]) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(self.here().error(error.to_string())),
                Ok(count) => {
                    self.buffer.truncate(self.next + count);
                    return Ok(());
                }
            }
        }
    }
}
