//! Small text formats, and what all file readers share.

pub mod hostlist;
pub mod idset;
pub(crate) mod spelling;
mod syntax_error;
pub mod units;

use std::borrow::Cow;
use std::fmt;
use std::io::Read;

use flate2::read::MultiGzDecoder;

pub(crate) use self::syntax_error::{MAX_DEPTH, SyntaxError};

pub(crate) const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
pub(crate) const BAD_UTF8: &str = "this is not UTF-8 text; save it as UTF-8";
pub(crate) const BAD_UTF16: &str = "the UTF-16 text is damaged";
/// The most that [`decode`] unpacks from gzip.
const MAX_UNPACKED: usize = 64 << 20;

/// A mistake in a file. The caller knows the file's name and adds it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct ParseError {
    /// Line and column, from 1.
    pub at: Option<(usize, usize)>,
    pub message: String,
}

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((line, column)) = self.at {
            write!(f, "line {line}, column {column}: ")?;
        }
        f.write_str(&self.message)
    }
}

impl ParseError {
    pub(crate) fn at_offset(text: &str, offset: usize, message: impl Into<String>) -> Self {
        let before = text.get(..offset).unwrap_or(text);
        let line = before.rsplit('\n').next().unwrap_or_default();
        let at = (before.matches('\n').count() + 1, line.chars().count() + 1);
        Self { at: Some(at), message: message.into() }
    }
}

impl From<String> for ParseError {
    fn from(message: String) -> Self {
        Self { at: None, message }
    }
}

impl From<serde_json::Error> for ParseError {
    fn from(error: serde_json::Error) -> Self {
        let line = error.line();
        let column = error.column();
        let text = error.to_string();
        let message = text.strip_suffix(&format!(" at line {line} column {column}")).unwrap_or(&text);
        Self { at: (line > 0).then_some((line, column.max(1))), message: message.to_owned() }
    }
}

/// How the characters of a file are stored.
#[derive(Clone, Copy)]
pub(crate) enum Encoding {
    Utf8,
    Utf16(fn([u8; 2]) -> u16),
}

impl Encoding {
    /// Tells the encoding from a file's first bytes, and returns them less any byte order mark.
    pub(crate) fn of(bytes: &[u8]) -> (Self, &[u8]) {
        match bytes {
            [0xff, 0xfe, rest @ ..] | rest @ [1..0x80, 0, ..] => (Self::Utf16(u16::from_le_bytes), rest),
            [0xfe, 0xff, rest @ ..] | rest @ [0, 1..0x80, ..] => (Self::Utf16(u16::from_be_bytes), rest),
            [0xef, 0xbb, 0xbf, rest @ ..] | rest => (Self::Utf8, rest),
        }
    }
}

/// Reads UTF-8 or, as Windows saves it, UTF-16, gzipped or not, and drops a byte order mark.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, ParseError> {
    decode_up_to(bytes, MAX_UNPACKED)
}

pub(crate) fn decode_up_to(bytes: &[u8], most: usize) -> Result<Cow<'_, str>, ParseError> {
    if !bytes.starts_with(&GZIP_MAGIC) {
        return characters(bytes);
    }
    let mut plain = Vec::new();
    let unpacked = MultiGzDecoder::new(bytes).take(most as u64 + 1).read_to_end(&mut plain);
    if unpacked.map_err(|error| format!("cannot unpack the gzip data: {error}"))? > most {
        return Err(format!("the gzip data unpacks to more than the limit of {} MiB", most >> 20).into());
    }
    Ok(characters(&plain)?.into_owned().into())
}

fn characters(bytes: &[u8]) -> Result<Cow<'_, str>, ParseError> {
    match Encoding::of(bytes) {
        (Encoding::Utf8, rest) => utf8(rest).map(Cow::Borrowed),
        (Encoding::Utf16(unit), rest) => {
            let mut text = String::new();
            for c in char::decode_utf16(rest.as_chunks().0.iter().copied().map(unit)) {
                text.push(c.map_err(|_| ParseError::at_offset(&text, text.len(), BAD_UTF16))?);
            }
            Ok(text.into())
        }
    }
}

pub(crate) fn utf8(bytes: &[u8]) -> Result<&str, ParseError> {
    str::from_utf8(bytes).map_err(|error| {
        ParseError::at_offset(&String::from_utf8_lossy(bytes), error.valid_up_to(), BAD_UTF8)
    })
}

/// Reads a TOML document, keeping the position of a mistake.
pub fn from_toml<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, ParseError> {
    toml::from_str(text).map_err(|error| {
        let message = suggestion(error.message()).unwrap_or_else(|| error.message().to_owned());
        match error.span() {
            Some(span) => ParseError::at_offset(text, span.start, message),
            None => message.into(),
        }
    })
}

/// Narrows serde's list of the keys or values it expected to the one that was meant.
fn suggestion(message: &str) -> Option<String> {
    let (unknown, expected) = message.strip_prefix("unknown ")?.rsplit_once("`, expected ")?;
    let meant =
        spelling::meant(unknown.split_once('`')?.1, &Vec::from_iter(expected.split('`').skip(1).step_by(2)))?;
    Some(format!("unknown {unknown}`; did you mean `{meant}`?"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marked_and_wide_text_reads_like_plain_text() {
        for bytes in [&b"a\n"[..], b"\xef\xbb\xbfa\n", b"\xff\xfea\0\n\0", b"\xfe\xff\0a\0\n"] {
            assert_eq!(decode(bytes).unwrap(), "a\n");
        }
        assert_eq!(decode(b"a\nbc\xe9").unwrap_err().at, Some((2, 3)));
        assert_eq!(decode(b"a\0\n\0").unwrap(), "a\n");
        assert_eq!(decode(b"\xff\xfea\0\0\xdc").unwrap_err().at, Some((1, 2)));
    }

    #[test]
    fn gzip_is_unpacked_up_to_a_limit() {
        let gzip = |bytes: &[u8]| {
            let mut packed = Vec::new();
            flate2::read::GzEncoder::new(bytes, flate2::Compression::fast())
                .read_to_end(&mut packed)
                .unwrap();
            packed
        };
        let packed = gzip(b"\xff\xfea\0\n\0");
        assert_eq!(decode(&packed).unwrap(), "a\n");
        assert!(decode(&packed[..packed.len() - 4]).unwrap_err().message.contains("gzip"));
        assert!(decode(&gzip(&[b' '; 1 << 20]).repeat(65)).unwrap_err().message.contains("limit of 64 MiB"));
    }

    #[test]
    fn only_close_words_are_suggested() {
        let meant = |word| spelling::meant(word, &["cores", "count", "memory", "id"]);
        assert_eq!(
            ["cuont", "core", "MEMORY", "ids"].map(meant),
            ["count", "cores", "memory", "id"].map(Some)
        );
        assert_eq!(["colour", "", "x"].map(meant), [None; 3]);
    }
}
