//! Printing: messages, tables and JSON, and the formats of numbers, amounts and times in them.

use std::fmt::Display;
use std::io;
use std::io::Write;
use std::time::Duration;

use berth_net::api::view::{Amounts, Number};
use berth_sched::text::units::format_duration;
use comfy_table::{ColumnConstraint, Table, Width, presets};
use serde::Serialize;

const COLUMN_GAP: u16 = 2;

/// Prints a message for the user on standard error. A failed write is ignored, since it could not be
/// reported.
pub(crate) fn say(message: impl Display) {
    let _ = writeln!(io::stderr(), "berth: {}", plain(message));
}

/// Prints a line on standard output. Unlike `println!`, it returns an error if the pipe is closed.
pub(crate) fn line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

pub(crate) fn json(value: &impl Serialize) -> io::Result<()> {
    line(plain_json(&serde_json::to_string_pretty(value)?))
}

/// Escapes the characters that JSON allows in a string but that a terminal would act on. Such characters
/// occur only inside strings, so the result is the same JSON value.
pub(crate) fn plain_json(json: &str) -> String {
    let mut plain = String::with_capacity(json.len());
    for character in json.chars() {
        if character != '\n' && is_terminal_command(character) {
            plain.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            plain.push(character);
        }
    }
    plain
}

/// Whether a terminal would act on a character: a control character, or one that reorders the text around it.
fn is_terminal_command(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Prints a table with aligned columns. A header of only empty strings is left out.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    line(tabulate(header, rows))
}

/// The text that `table` would print.
pub(crate) fn tabulate<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    build(header, rows).trim_fmt()
}

fn build<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Table {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    if header != [""; N] {
        table.set_header(header);
    }
    table.add_rows(rows.into_iter().map(|row| row.map(plain)));
    for column in table.column_iter_mut() {
        column.set_padding((0, COLUMN_GAP));
    }
    table
}

/// A table that is printed a page at a time, so that it is never wholly in memory. A column may grow wider
/// from one page to the next, but never narrower.
pub(crate) struct PagedTable<const N: usize> {
    /// `None` once the header has been printed.
    header: Option<[&'static str; N]>,
    /// The widest content of each column so far, in characters.
    widths: [u16; N],
}

impl<const N: usize> PagedTable<N> {
    pub(crate) fn new(header: [&'static str; N]) -> Self {
        Self { header: Some(header), widths: [0; N] }
    }

    pub(crate) fn print(&mut self, rows: Vec<[String; N]>) -> io::Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let mut page = build(self.header.take().unwrap_or([""; N]), rows);
        for (width, needed) in self.widths.iter_mut().zip(page.column_max_content_widths()) {
            *width = needed.max(*width);
        }
        let at_least =
            |width: u16| ColumnConstraint::LowerBoundary(Width::Fixed(width.saturating_add(COLUMN_GAP)));
        page.set_constraints(self.widths.map(at_least));
        line(page.trim_fmt())
    }

    /// Prints the header alone, if there were no rows.
    pub(crate) fn finish(self) -> io::Result<()> {
        self.header.map_or(Ok(()), |header| table(header, []))
    }
}

/// A JSON array that is printed a page at a time.
#[derive(Default)]
pub(crate) struct PagedJson {
    has_begun: bool,
}

impl PagedJson {
    pub(crate) fn print(&mut self, items: &[impl Serialize]) -> io::Result<()> {
        if items.is_empty() {
            return Ok(());
        }
        let array = plain_json(&serde_json::to_string_pretty(items)?);
        let inside = array.trim_start_matches('[').trim_end_matches(']').trim_end();
        let before = if self.has_begun { ',' } else { '[' };
        self.has_begun = true;
        write!(io::stdout(), "{before}{inside}")
    }

    pub(crate) fn finish(self) -> io::Result<()> {
        line(if self.has_begun { "\n]" } else { "[]" })
    }
}

/// Prints names and their values in two columns, leaving out the names whose value is empty.
pub(crate) fn facts<'a>(facts: impl IntoIterator<Item = (&'a str, String)>) -> io::Result<()> {
    let known = facts.into_iter().filter(|(_, value)| !value.is_empty());
    table(["", ""], known.map(|(name, value)| [name.to_owned(), value]))
}

/// Escapes the characters that a terminal would act on. Names and reasons come from other users, and must not
/// be able to control the reader's terminal.
pub(crate) fn plain(text: impl Display) -> String {
    let escape =
        |c: char| if is_terminal_command(c) { c.escape_default().to_string() } else { c.to_string() };
    text.to_string().chars().map(escape).collect()
}

pub(crate) fn or_blank(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// The name that an enum's variant has in JSON, so that tables and JSON use the same words.
pub(crate) fn word(value: impl Serialize) -> String {
    or_blank(serde_json::to_value(value).ok().as_ref().and_then(|value| value.as_str()))
}

/// A number rounded to at most two decimal places.
pub(crate) fn number(Number(value): Number) -> String {
    ((value * 100.0).round() / 100.0).to_string()
}

/// The items with commas between them.
pub(crate) fn joined(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

/// An amount of one resource type, such as `core 4` or `memory 16 GiB`.
pub(crate) fn amount(kind: &str, amount: Number) -> String {
    let is_size = ["memory", "ssd", "ephemeral-storage"].contains(&kind) || kind.starts_with("hugepages-");
    format!("{kind} {}{}", number(amount), if is_size { " GiB" } else { "" })
}

pub(crate) fn amounts(amounts: &Amounts) -> String {
    amounts.iter().map(|(kind, number)| amount(kind, *number)).collect::<Vec<_>>().join(", ")
}

pub(crate) fn duration(Number(seconds): Number) -> String {
    format_duration(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

/// A Unix time in the local time zone, to the millisecond.
pub(crate) fn local_time(time: Number) -> String {
    local(time, "%F %T%.3f")
}

/// A Unix time in the local time zone, to the second.
pub(crate) fn local_second(time: Number) -> String {
    local(time, "%F %T")
}

fn local(Number(seconds): Number, format: &str) -> String {
    let time =
        jiff::Timestamp::from_millisecond((seconds * 1000.0).round() as i64).unwrap_or(jiff::Timestamp::MAX);
    time.to_zoned(jiff::tz::TimeZone::system()).strftime(format).to_string()
}
