//! Small text formats, and what all file readers share.

pub mod hostlist;
pub mod idset;
pub mod units;

use std::borrow::Cow;
use std::fmt;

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
        let (line, column) = (error.line(), error.column());
        let text = error.to_string();
        let message = text.strip_suffix(&format!(" at line {line} column {column}")).unwrap_or(&text);
        Self { at: (line > 0).then_some((line, column.max(1))), message: message.to_owned() }
    }
}

/// Reads UTF-8 or, as Windows saves it, UTF-16, and drops a byte order mark.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, ParseError> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).map(Cow::Owned).map_err(|_| "the UTF-16 text is damaged".to_owned().into())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).map(Cow::Borrowed).map_err(|error| {
            let text = String::from_utf8_lossy(rest);
            ParseError::at_offset(&text, error.valid_up_to(), "this is not UTF-8 text; save it as UTF-8")
        }),
    }
}

/// Reads a TOML document, keeping the position of a mistake.
pub fn from_toml<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, ParseError> {
    toml::from_str(text).map_err(|error| match error.span() {
        Some(span) => ParseError::at_offset(text, span.start, error.message()),
        None => error.message().to_owned().into(),
    })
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
    }
}
