//! Lays out the lines that `squeue`, `sacct` and `sinfo` print, following Slurm's format strings.

use anyhow::{Context, Result};

use crate::cli::common::print;
use crate::cli::common::print::plain;

/// One field of a line, with the text that comes before it.
pub(super) struct Column {
    pub(super) before: String,
    /// The letter that names the field in a format string, as `T` does in `%T`.
    pub(super) letter: char,
    /// The width to pad the value to, or zero for no padding. A value is never cut short.
    pub(super) width: usize,
    /// Whether the value is aligned to the right.
    pub(super) is_right: bool,
}

impl Column {
    /// Parses a format such as `%.18i|%T`. Returns its columns, and the text that follows the last one.
    pub(super) fn parse(format: &str) -> Result<(Vec<Self>, String)> {
        let mut pieces = format.split('%');
        let mut before = pieces.next().unwrap_or_default().to_owned();
        let mut columns = Vec::new();
        for piece in pieces {
            let (size, rest) =
                piece.split_at(piece.find(|c: char| c != '.' && !c.is_ascii_digit()).unwrap_or(piece.len()));
            let mut rest = rest.chars();
            let letter = rest.next().context("a `%` in the format names no field")?;
            let width = size.trim_start_matches('.');
            let before = std::mem::replace(&mut before, rest.collect());
            columns.push(Self {
                before,
                letter,
                width: width.parse::<u16>().unwrap_or(0).into(),
                is_right: size.starts_with('.'),
            });
        }
        Ok((columns, before))
    }

    /// The columns' headers. It is an error if `known` has no header for a column's letter.
    pub(super) fn headers(
        columns: &[Self],
        known: impl Fn(char) -> Option<&'static str>,
    ) -> Result<Vec<String>> {
        let header = |&Self { letter, .. }: &Self| {
            known(letter)
                .map(str::to_owned)
                .with_context(|| format!("the field `%{letter}` is not supported"))
        };
        columns.iter().map(header).collect()
    }

    /// Prints one line, with a value for each column and then `after`.
    pub(super) fn line(
        columns: &[Self],
        after: &str,
        values: impl Iterator<Item = String>,
    ) -> std::io::Result<()> {
        let cell =
            |(Self { before, width, is_right, .. }, value): (&Self, String)| match (is_right, plain(value)) {
                (true, value) => format!("{before}{value:>width$}"),
                (false, value) => format!("{before}{value:<width$}"),
            };
        print::line(columns.iter().zip(values).map(cell).collect::<String>() + after)
    }
}
