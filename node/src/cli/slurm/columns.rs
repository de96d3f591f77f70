//! The lines that `squeue`, `sacct` and `sinfo` print.

use anyhow::{Context, Result};

use crate::cli::common::print;
use crate::cli::common::print::plain;

/// One field of a line, and what comes before it.
pub(super) struct Column {
    pub(super) before: String,
    pub(super) letter: char,
    /// Zero for as much as it takes. A value is never cut short.
    pub(super) width: usize,
    pub(super) is_right: bool,
}

impl Column {
    /// Reads a format such as `%.18i|%T`, and returns what follows the last field too.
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

    /// Refuses a letter that `known` has no header for.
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
