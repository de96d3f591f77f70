//! The error that every file reader returns, and its conversion from the JSON and TOML libraries' errors.

use std::fmt;

use super::spelling;

/// An error in a file. It does not have the file's name, which the caller adds.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct ParseError {
    /// The line and the column, both counted from 1. `None` if the error has no one position.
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
    /// Makes an error at a byte offset in `text`. The column counts characters, not bytes.
    pub(crate) fn at_offset(text: &str, offset: usize, message: impl Into<String>) -> Self {
        let before = text.get(..offset).unwrap_or(text);
        let line = before.matches('\n').count() + 1;
        let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
        Self { at: Some((line, column)), message: message.into() }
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
        let at = if line > 0 { Some((line, column.max(1))) } else { None };
        Self { at, message: message.to_owned() }
    }
}

/// Parses a TOML document. An error has its position, and suggests the right spelling of a misspelt key.
pub fn from_toml<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, ParseError> {
    toml::from_str(text).map_err(|error| {
        let message = with_suggestion(error.message()).unwrap_or_else(|| error.message().to_owned());
        match error.span() {
            Some(span) => ParseError::at_offset(text, span.start, message),
            None => message.into(),
        }
    })
}

/// Rewrites serde's message for an unknown field or variant, so that it suggests the closest expected word
/// instead of listing them all. Returns `None` for any other message, or if no expected word is close.
fn with_suggestion(message: &str) -> Option<String> {
    let (unknown, expected) = message.strip_prefix("unknown ")?.rsplit_once("`, expected ")?;
    let (_, word) = unknown.split_once('`')?;
    let known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
    let meant = spelling::closest(word, &known)?;
    Some(format!("unknown {unknown}`; did you mean `{meant}`?"))
}
