//! Splits the input of `berth query` into lines, and lines into words.

use std::io;
use std::io::{BufRead, BufReader, Read};

const INPUT_BYTES: usize = 1 << 16;

pub(super) struct LineReader<R> {
    input: BufReader<R>,
    /// The bytes that have arrived since the end of the last complete line.
    pending: Vec<u8>,
}

impl<R: Read> LineReader<R> {
    pub(super) fn new(input: R) -> Self {
        Self { input: BufReader::with_capacity(INPUT_BYTES, input), pending: Vec::new() }
    }

    /// Waits for more input, and returns the lines that are now complete, or `None` at the end of the input.
    /// A CR ends a line too, and is replaced by an LF.
    pub(super) fn next_lines(&mut self) -> io::Result<Option<String>> {
        let old = self.pending.len();
        let fresh = self.input.fill_buf()?;
        self.pending.extend(fresh.iter().map(|&byte| if byte == b'\r' { b'\n' } else { byte }));
        self.input.consume(self.pending.len() - old);
        let complete = match &self.pending[old..] {
            [] if old == 0 => return Ok(None),
            [] => old,
            fresh => fresh.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| old + end + 1),
        };
        Ok(Some(String::from_utf8_lossy(self.pending.drain(..complete).as_slice()).into_owned()))
    }
}

/// The words of a line, up to any `#` comment. A word in single or double quotes may contain spaces.
pub(super) fn words(line: &str) -> impl Iterator<Item = &str> {
    let mut rest = line.trim_start_matches('\u{feff}');
    std::iter::from_fn(move || {
        let text = rest.trim_ascii_start();
        let plain =
            || text.split_at(text.bytes().position(|byte| byte.is_ascii_whitespace()).unwrap_or(text.len()));
        let word;
        (word, rest) = match text.chars().next()? {
            '#' => return None,
            quote @ ('"' | '\'') => text[1..].split_once(quote).unwrap_or_else(plain),
            _ => plain(),
        };
        Some(word)
    })
}
