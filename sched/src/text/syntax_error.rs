//! An error at a byte offset in some text, and the limit on nesting that all readers share.

use super::ParseError;

/// Also bounds the recursion of everything that builds, walks or drops a tree.
pub(crate) const MAX_DEPTH: usize = 128;

/// What is wrong, at a byte offset. Lines are counted only if it is shown.
#[derive(Debug)]
pub(crate) struct SyntaxError {
    at: usize,
    message: String,
}

impl SyntaxError {
    pub(crate) fn new(at: usize, message: impl Into<String>) -> Self {
        Self { at, message: message.into() }
    }

    pub(crate) fn too_deep(at: usize) -> Self {
        Self::new(at, format!("nesting may be {MAX_DEPTH} levels deep"))
    }

    pub(crate) fn in_text(self, text: &str) -> ParseError {
        // A message quotes the input, which can be megabytes long.
        const KEPT: usize = 160;
        let mut message = self.message;
        if message.len() > 3 * KEPT {
            let middle = message.floor_char_boundary(KEPT)..message.floor_char_boundary(message.len() - KEPT);
            message.replace_range(middle, "...");
        }
        ParseError::at_offset(text, self.at, message)
    }
}
