//! Cuts a stream of JSON into tokens. Each step has a quick way for plain, buffered text and a slow
//! way for everything else.

mod quick;

use std::io::{ErrorKind, Read};

use self::quick::plain_bytes;
use super::At;
use crate::formats::graph::source::Source;
use crate::text::{BAD_UTF8, ParseError};

const BLOCK: usize = 1 << 16;
/// A token together with the blanks and comments that follow it.
const MAX_TOKEN: usize = 16 << 20;
/// Of text without a vertex or an edge, so that a small gzip file cannot fill memory with anything else.
const MAX_STRETCH: u64 = 64 << 20;
const MAX_BYTES: u64 = 16 << 30;

pub(in crate::formats::graph) struct Json<'a> {
    input: Source<'a>,
    /// What has been read, from the current token on.
    buffer: Vec<u8>,
    /// The bytes that have left the buffer.
    dropped: u64,
    /// Where the current stretch began.
    pub(super) stretch: u64,
    next: usize,
    /// The current token, without quotes or escapes.
    start: usize,
    length: usize,
    line: u32,
    /// The offset at which this line would start if each of its characters were one byte.
    line_start: u64,
    key_at: At,
    /// Nothing has been read since a bracket opened, so no comma is due.
    opened: bool,
}

impl<'a> Json<'a> {
    pub(in crate::formats::graph) fn new(input: Source<'a>) -> Self {
        Self {
            input,
            buffer: Vec::new(),
            dropped: 0,
            stretch: 0,
            next: 0,
            start: 0,
            length: 0,
            line: 1,
            line_start: 0,
            key_at: At::default(),
            opened: false,
        }
    }

    #[inline]
    pub(in crate::formats::graph) fn token(&self) -> &[u8] {
        &self.buffer[self.start..][..self.length]
    }

    pub(in crate::formats::graph) fn text(&self) -> &str {
        // Scanning has checked every character.
        str::from_utf8(self.token()).unwrap_or_default()
    }

    /// Where the next value starts.
    #[inline]
    pub(in crate::formats::graph) fn at(&mut self) -> Result<At, ParseError> {
        self.peek()?;
        Ok(self.here())
    }

    /// Notes that the file is getting somewhere.
    pub(in crate::formats::graph) fn progress(&mut self) {
        self.stretch = self.dropped;
    }

    pub(super) fn key_at(&self) -> At {
        self.key_at
    }

    #[inline]
    fn here(&self) -> At {
        self.place(self.next)
    }

    #[inline]
    fn place(&self, index: usize) -> At {
        let column = self.dropped + index as u64 - self.line_start + 1;
        At(self.line, column.try_into().unwrap_or(u32::MAX))
    }

    /// The next byte that is neither blank nor in a comment; 0 at the end.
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
                Some(b'/' | b'#') => self.comment()?,
                other => return Ok(other.unwrap_or(0)),
            }
        }
    }

    fn comment(&mut self) -> Result<(), ParseError> {
        let at = self.here();
        let block = match self.take()? {
            Some(b'#') => false,
            _ => match self.take()? {
                Some(second @ (b'/' | b'*')) => second == b'*',
                _ => return Err(at.mistake("a comment starts with `//`, `/*` or `#`")),
            },
        };
        let mut star = false;
        loop {
            match self.take()? {
                None if block => return Err(at.mistake("this comment is never closed")),
                None | Some(b'\n') if !block => return Ok(()),
                Some(b'/') if block && star => return Ok(()),
                byte => star = byte == Some(b'*'),
            }
        }
    }

    #[inline]
    pub(super) fn open(&mut self, bracket: u8, what: &str) -> Result<At, ParseError> {
        if self.peek()? != bracket {
            return Err(self.expected(what));
        }
        let at = self.here();
        self.next += 1;
        (self.start, self.length, self.opened) = (self.next, 0, true);
        Ok(at)
    }

    /// Steps to the next entry, or past the closing bracket.
    #[inline(always)]
    pub(super) fn more(&mut self, close: u8) -> Result<bool, ParseError> {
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

    /// Reads a key and its colon.
    #[inline(always)]
    pub(super) fn name(&mut self) -> Result<(), ParseError> {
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

    pub(in crate::formats::graph) fn end(&mut self) -> Result<(), ParseError> {
        self.peek()?;
        self.byte()?.map_or(Ok(()), |_| Err(self.expected("the end of the file")))
    }

    fn bare(&mut self) -> Result<(), ParseError> {
        let at = self.here();
        (self.start, self.length) = (self.next, 0);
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
                Err(at
                    .mistake(format!("`{:.40}` is not a JSON value; put text in double quotes", self.text())))
            }
        }
    }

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
                (self.start, self.length, self.next) = (self.next + 1, end - self.next - 1, end + 1);
                return Ok(());
            }
        }
        self.quoted_slowly()
    }

    /// Undoes escapes in place: none is shorter than what it stands for.
    #[cold]
    fn quoted_slowly(&mut self) -> Result<(), ParseError> {
        let at = self.here();
        self.next += 1;
        (self.start, self.length) = (self.next, 0);
        loop {
            let here = self.here();
            let mut bytes = [0; 4];
            let length = match self.take()? {
                Some(b'"') => break,
                None | Some(b'\n') => return Err(at.mistake("this string is never closed")),
                Some(b'\\') => {
                    let escaped = self.escape()?.ok_or_else(|| here.mistake("this is not a JSON escape"))?;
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
        str::from_utf8(self.token()).map(drop).map_err(|_| at.mistake(BAD_UTF8))
    }

    fn escape(&mut self) -> Result<Option<char>, ParseError> {
        Ok(match self.take()? {
            Some(byte @ (b'"' | b'\\' | b'/')) => Some(byte.into()),
            Some(b'b') => Some('\x08'),
            Some(b'f') => Some('\x0c'),
            Some(b'n') => Some('\n'),
            Some(b'r') => Some('\r'),
            Some(b't') => Some('\t'),
            Some(b'u') => match self.hex()? {
                Some(high @ 0xd800..0xdc00) if [self.take()?, self.take()?] == [Some(b'\\'), Some(b'u')] => {
                    self.hex()?.and_then(|low| char::decode_utf16([high, low]).next()?.ok())
                }
                unit => unit.and_then(|unit| char::from_u32(unit.into())),
            },
            _ => None,
        })
    }

    fn hex(&mut self) -> Result<Option<u16>, ParseError> {
        let digits = [self.take()?, self.take()?, self.take()?, self.take()?];
        Ok(digits
            .into_iter()
            .try_fold(0, |sum, digit| Some(sum * 16 + char::from(digit?).to_digit(16)? as u16)))
    }

    #[cold]
    fn expected(&self, what: &str) -> ParseError {
        self.here().mistake(match self.buffer.get(self.next) {
            Some(byte) => format!("expected {what}, not `{}`", byte.escape_ascii()).replace("\\\"", "\""),
            None => format!("expected {what}, but the file ends here"),
        })
    }

    #[inline]
    fn byte(&mut self) -> Result<Option<u8>, ParseError> {
        if self.next == self.buffer.len() {
            self.refill()?;
        }
        Ok(self.buffer.get(self.next).copied())
    }

    fn take(&mut self) -> Result<Option<u8>, ParseError> {
        Ok(self.byte()?.inspect(|_| self.advance()))
    }

    /// Steps over a buffered byte, keeping count of lines and columns.
    #[inline]
    fn advance(&mut self) {
        self.next += 1;
        match self.buffer[self.next - 1] {
            b'\n' => {
                (self.line, self.line_start) = (self.line.saturating_add(1), self.dropped + self.next as u64)
            }
            0x80..0xc0 => self.line_start += 1,
            _ => {}
        }
    }

    #[cold]
    fn refill(&mut self) -> Result<(), ParseError> {
        self.buffer.drain(..self.start);
        self.dropped += self.start as u64;
        (self.next, self.start) = (self.next - self.start, 0);
        if self.next > MAX_TOKEN {
            let limit = MAX_TOKEN >> 20;
            return Err(self.here().mistake(format!("a string, a comment or a gap may be {limit} MiB long")));
        }
        if self.dropped.saturating_sub(self.stretch) > MAX_STRETCH {
            let message = format!("a file may run for {} MiB without a vertex or an edge", MAX_STRETCH >> 20);
            return Err(self.here().mistake(message));
        }
        if self.dropped > MAX_BYTES {
            return Err(format!("the file is larger than the limit of {} GiB", MAX_BYTES >> 30).into());
        }
        self.buffer.resize(self.next + BLOCK, 0);
        loop {
            match self.input.read(&mut self.buffer[self.next..]) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(self.here().mistake(error.to_string())),
                Ok(count) => {
                    self.buffer.truncate(self.next + count);
                    return Ok(());
                }
            }
        }
    }
}
