//! Readers of graph files.

mod builder;
mod document;
mod grug;
mod hwloc;
mod jgf;
mod json;
mod racks;
mod rv1;
mod source;
#[cfg(test)]
mod tests;
mod xml;
mod xml_elements;

use std::io::Read;

pub use self::racks::Uniform;
use self::source::Source;
use crate::graph::Inventory;
use crate::text;
use crate::text::ParseError;

const CONTAINMENT: &str = "containment";
/// Counting every member of a run.
const MAX_RESOURCES: u32 = 1 << 25;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Grug,
    Jgf,
    /// The `execution` key of an R document.
    Rv1,
    Hwloc,
    Toml,
}

/// How to read a graph. The default tells the format from the content, and keeps all of its containment.
#[derive(Clone, Debug, Default)]
pub struct ReadOptions {
    pub format: Option<Format>,
    /// Take the tree from this subsystem's edges, such as `power`, instead.
    pub subsystem: Option<String>,
    /// Keep only these types of an hwloc file.
    pub allowlist: Vec<String>,
    /// Read an hwloc file as a node's agent sees its machine, and not as Fluxion does.
    pub is_for_cluster: bool,
}

impl ReadOptions {
    pub fn for_cluster() -> Self {
        Self { is_for_cluster: true, ..Self::default() }
    }

    fn tree(&self) -> &str {
        self.subsystem.as_deref().unwrap_or(CONTAINMENT)
    }

    /// For the formats that have no other subsystem.
    fn ensure_containment(&self) -> Result<(), String> {
        match self.tree() {
            CONTAINMENT => Ok(()),
            other => Err(format!("the graph has no `{other}` subsystem; only GRUG and JGF can describe one")),
        }
    }

    /// Refuses a file that is plainly not in the format that was asked for.
    fn ensure_among(&self, formats: &[Format], found: &str) -> Result<(), String> {
        let asked = match self.format.filter(|format| !formats.contains(format)) {
            None => return Ok(()),
            Some(Format::Grug) => "GRUG",
            Some(Format::Jgf) => "JGF",
            Some(Format::Rv1) => "RV1",
            Some(Format::Hwloc) => "hwloc XML",
            Some(Format::Toml) => "a TOML inventory",
        };
        Err(format!("this is {found}, not {asked}; name its format, or name none"))
    }
}

impl Inventory {
    /// Reads a graph file. JSON is streamed, so `input` needs no buffer.
    pub fn read(mut input: impl Read, options: &ReadOptions) -> Result<Self, ParseError> {
        read(Source::open(&mut input)?, options)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        Self::read(bytes, &ReadOptions::default())
    }
}

fn read(source: Source<'_>, options: &ReadOptions) -> Result<Inventory, ParseError> {
    match (source.first_sign(), options.format) {
        (Some(b'{' | b'/'), _) | (Some(..b'<' | b'='..) | None, Some(Format::Jgf | Format::Rv1)) => {
            options.ensure_among(&[Format::Jgf, Format::Rv1], "JSON")?;
            document::read(source, options)
        }
        (Some(b'<'), _) | (_, Some(Format::Grug | Format::Hwloc)) => {
            options.ensure_among(&[Format::Grug, Format::Hwloc], "XML")?;
            xml::read(text::utf8(&source.whole()?)?, options)
        }
        _ => {
            options.ensure_containment()?;
            racks::parse(text::utf8(&source.whole()?)?)
        }
    }
}

/// A whole number as people and programs write it: `1024`, `1024.0` or `1e3`.
fn whole_number(text: &str) -> Option<i64> {
    let exact = |number: &f64| number.fract() == 0.0 && number.abs() <= (1u64 << 53) as f64;
    let text = text.trim();
    text.parse().ok().or_else(|| text.parse().ok().filter(exact).map(|number: f64| number as i64))
}

/// The number that a host's name ends in, which Fluxion takes as its id.
fn host_number(name: &str) -> Option<i64> {
    name[name.trim_end_matches(|c: char| c.is_ascii_digit()).len()..].parse().ok()
}

fn too_many_resources() -> String {
    format!("a graph may have {MAX_RESOURCES} resources")
}

/// The end of a message about an unknown word.
fn hint<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    text::spelling::meant(word, &Vec::from_iter(known))
        .map(|meant| format!("; did you mean `{meant}`?"))
        .unwrap_or_default()
}
