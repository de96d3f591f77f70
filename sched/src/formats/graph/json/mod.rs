//! A streaming JSON parser for graph files. The caller pulls one token at a time, so a file of any size takes
//! little memory. Comments and trailing commas are accepted.
//!
//! This file reads objects, lists and numbers, and `scanner/` cuts the bytes into tokens.
//!
//! `serde_json` does not suit graphs. It reads a stream one byte at a time, so that merely skipping a large
//! graph takes most of the time allowed for loading one. It also refuses comments, and gives no positions for
//! errors that are found after parsing.

mod scanner;

pub(super) use self::scanner::Json;
use super::whole_number;
use crate::text;
use crate::text::ParseError;

const MAX_NESTING: u32 = 128;
/// How many unknown keys of an object are remembered, in case one is a misspelling of a key that is missing.
const MAX_UNKNOWN_KEYS: usize = 16;

/// A line and a column, both counted from 1. The default, line 0, means that the position is unknown.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct FilePosition {
    line: u32,
    column: u32,
}

impl FilePosition {
    pub(super) fn error(self, message: impl Into<String>) -> ParseError {
        let at = if self.line > 0 { Some((self.line as usize, self.column as usize)) } else { None };
        ParseError { at, message: message.into() }
    }
}

/// An object that is being read: where it starts, and the unknown keys seen in it so far.
#[derive(Default)]
pub(super) struct Object {
    pub(super) at: FilePosition,
    unknown_keys: Vec<(FilePosition, String)>,
}

impl Object {
    /// Skips the value of the current key, which the reader does not know, and remembers the key.
    pub(super) fn skip(&mut self, json: &mut Json<'_>) -> Result<(), ParseError> {
        if self.unknown_keys.len() < MAX_UNKNOWN_KEYS && json.token().len() < 32 {
            self.unknown_keys.push((json.key_at(), json.text().to_owned()));
        }
        json.skip()
    }

    /// If one of the object's unknown keys looks like a misspelling of `key`, returns an error that says so.
    pub(super) fn misspelling(&self, key: &str) -> Option<ParseError> {
        let (at, unknown) = self
            .unknown_keys
            .iter()
            .find(|(_, unknown)| text::spelling::closest(unknown, &[key]).is_some())?;
        Some(at.error(format!("unknown key `{unknown}`; did you mean `{key}`?")))
    }

    /// The error for a required key that is missing. `what` names the object in the message.
    pub(super) fn missing_key(&self, what: &str, key: &str) -> ParseError {
        self.misspelling(key).unwrap_or_else(|| self.at.error(format!("{what} has no `{key}`")))
    }
}

impl Json<'_> {
    /// Consumes the `{` of an object. Call [`Self::key`] to read each of its keys.
    #[inline]
    pub(super) fn object(&mut self) -> Result<Object, ParseError> {
        Ok(Object { at: self.open(b'{', "an object in braces")?, unknown_keys: Vec::new() })
    }

    /// Reads the object's next key into [`Self::token`] and returns true, or consumes the closing `}` and
    /// returns false. A key whose value is `null` is skipped, as if it were absent.
    #[inline(always)]
    pub(super) fn key(&mut self) -> Result<bool, ParseError> {
        self.fast_key().map_or_else(|| self.any_key(), Ok)
    }

    /// The general case of [`Self::key`].
    fn any_key(&mut self) -> Result<bool, ParseError> {
        while self.has_next_item(b'}')? {
            self.key_and_colon()?;
            if self.peek()? != b'n' {
                return Ok(true);
            }
            self.scalar()?;
        }
        Ok(false)
    }

    /// Reads a list, calling `item` to read each element.
    pub(super) fn list(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<(), ParseError>,
    ) -> Result<(), ParseError> {
        self.open(b'[', "a list in brackets")?;
        while self.has_next_item(b']')? {
            item(self)?;
        }
        Ok(())
    }

    /// Reads any scalar as text: a string without its quotes, or a number as it was written.
    pub(super) fn string(&mut self) -> Result<&str, ParseError> {
        self.scalar()?;
        Ok(self.text())
    }

    /// Reads a whole number, with or without quotes.
    #[inline(always)]
    pub(super) fn integer(&mut self) -> Result<i64, ParseError> {
        self.fast_number().map_or_else(|| self.any_integer(), |number| Ok(number.into()))
    }

    /// The general case of [`Self::integer`], which also reads `-1`, `1024.0` and `1e3`.
    fn any_integer(&mut self) -> Result<i64, ParseError> {
        let at = self.at()?;
        if let Some(number) = digits(self.scalar()?) {
            return Ok(number);
        }
        let text = self.text();
        whole_number(text).ok_or_else(|| at.error(format!("`{text:.40}` is not a whole number in range")))
    }

    /// Skips one value of any type.
    pub(super) fn skip(&mut self) -> Result<(), ParseError> {
        self.skip_within(MAX_NESTING)
    }

    /// Skips a value that may be as long as a whole graph, so the limit on text without a vertex or an edge
    /// does not apply within it.
    pub(super) fn skip_large(&mut self) -> Result<(), ParseError> {
        self.last_progress = u64::MAX;
        self.skip()?;
        self.note_progress();
        Ok(())
    }

    fn skip_within(&mut self, levels: u32) -> Result<(), ParseError> {
        match self.peek()? {
            b'{' | b'[' if levels == 0 => {
                Err(self.at()?.error(format!("values may be nested {MAX_NESTING} deep")))
            }
            b'[' => self.list(|json| json.skip_within(levels - 1)),
            b'{' => {
                self.object()?;
                while self.key()? {
                    self.skip_within(levels - 1)?;
                }
                Ok(())
            }
            _ => self.scalar().map(drop),
        }
    }
}

/// The value of 1 to 18 decimal digits, which cannot overflow, or `None` for any other text.
#[inline]
pub(super) fn digits(text: &[u8]) -> Option<i64> {
    if !(1..=18).contains(&text.len()) {
        return None;
    }
    let mut number = 0;
    for byte in text {
        if !byte.is_ascii_digit() {
            return None;
        }
        number = number * 10 + i64::from(byte - b'0');
    }
    Some(number)
}
