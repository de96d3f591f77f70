//! An error at a byte offset in some text, and the limit on nesting that all readers share.

use super::ParseError;

/// How deep a jobspec, a shape or a constraint may nest. The limit also bounds the recursion of all code that
/// builds, walks or drops the parsed tree.
pub(crate) const MAX_DEPTH: usize = 128;

/// An error at a byte offset in some text. It is cheaper to make than a [`ParseError`], because lines are not
/// counted until [`Self::in_text`] is called.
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

    /// Turns the byte offset into a line and a column of `text`, and shortens a very long message.
    pub(crate) fn in_text(self, text: &str) -> ParseError {
        // A message may quote megabytes of input, so only this many bytes at each end of a long one are kept.
        const KEPT_BYTES: usize = 160;
        let mut message = self.message;
        if message.len() > 3 * KEPT_BYTES {
            let middle = message.floor_char_boundary(KEPT_BYTES)
                ..message.floor_char_boundary(message.len() - KEPT_BYTES);
            message.replace_range(middle, "...");
        }
        ParseError::at_offset(text, self.at, message)
    }
}
