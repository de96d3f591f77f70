//! Reads the files that describe a cluster's hardware into an [`Inventory`].
//!
//! `source.rs` opens a file as UTF-8, and `read` in this file chooses a reader by the file's first character:
//!
//! - JSON goes to `document.rs`, which uses the parser in `json/`, and calls `jgf/` or `rv1.rs`.
//! - XML goes to `xml.rs`, which calls `grug/` or `hwloc/`. Those two share `xml_elements.rs`.
//! - Anything else goes to `toml_inventory.rs`.
//!
//! # Adding a format
//!
//! 1. Write a module here with a function that returns an [`Inventory`] or a [`ParseError`]. If the format
//!    lists parents before children, call `Inventory::push`, as `toml_inventory.rs` does. If resources and
//!    edges come in any order, use the `GraphBuilder` of `builder.rs`, as `jgf/` does. If the format has no
//!    subsystems, call `ReadOptions::ensure_containment`.
//! 2. In this file, add a variant to [`Format`], its name to `ReadOptions::ensure_among`, and an arm to
//!    `read`. For JSON or XML, also add the variant to the list in `read_json` or `read_xml`.
//! 3. Call the reader from the place that can recognize the format: `document.rs` for a top-level JSON key,
//!    `xml.rs` for an XML root element, or `read` for any other syntax.
//! 4. Add its name for `berth query -f` to the table in `node/src/cli/tools/query/mod.rs`, and name it in
//!    the help of `--resources`, in `node/src/cli/setup/start.rs`.
//! 5. Add a sample to `tests/mod.rs`, use it in the other files of `tests/`, and describe the format in
//!    `docs/graphs.md`.

mod builder;
mod document;
mod grug;
mod hwloc;
mod jgf;
mod json;
mod rv1;
mod source;
#[cfg(test)]
mod tests;
mod toml_inventory;
mod xml;
mod xml_elements;

use std::io::Read;

use self::source::Source;
pub use self::toml_inventory::Uniform;
use crate::graph::Inventory;
use crate::text;
use crate::text::ParseError;

/// The subsystem whose edges say what is inside what. It is the only subsystem that most graphs have.
const CONTAINMENT: &str = "containment";
/// The most resources that a graph file may describe. Each leaf of a bitmap vertex counts as one.
const MAX_RESOURCES: u32 = 1 << 25;

/// The format of a graph file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Fluxion's recipes for generating a graph, in GraphML.
    Grug,
    /// The JSON Graph Format, alone or under the `scheduling` key of an R document.
    Jgf,
    /// The `execution` key of a Flux R document.
    Rv1,
    /// The XML that hwloc's `lstopo` writes for one node.
    Hwloc,
    /// berth's inventory of racks and nodes.
    Toml,
}

/// How to read a graph file. The default detects the format from the content, and reads the whole containment
/// tree.
#[derive(Clone, Debug, Default)]
pub struct ReadOptions {
    /// The format that the file must have. `None` detects it from the content.
    pub format: Option<Format>,
    /// The subsystem whose edges make the tree, such as `power`. `None` means containment.
    pub subsystem: Option<String>,
    /// The resource types to keep from an hwloc file. An empty list keeps every type.
    pub allowlist: Vec<String>,
    /// Whether to read an hwloc file as an agent would describe the node's hardware. If false, it is read as
    /// Fluxion reads it.
    pub is_for_cluster: bool,
}

impl ReadOptions {
    pub fn for_cluster() -> Self {
        Self { is_for_cluster: true, ..Self::default() }
    }

    /// The name of the subsystem whose edges make the tree.
    fn subsystem_name(&self) -> &str {
        self.subsystem.as_deref().unwrap_or(CONTAINMENT)
    }

    /// Fails if a subsystem other than containment was asked for. Formats that have no subsystems call this.
    fn ensure_containment(&self) -> Result<(), String> {
        match self.subsystem_name() {
            CONTAINMENT => Ok(()),
            other => Err(format!("the graph has no `{other}` subsystem; only GRUG and JGF can describe one")),
        }
    }

    /// Fails if a format was asked for and it is not among `formats`, those that the file's content allows.
    /// `found` describes the content in the error message.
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
    /// Reads a graph file in any format. `input` is read in large blocks, so it need not be buffered.
    pub fn read(mut input: impl Read, options: &ReadOptions) -> Result<Self, ParseError> {
        read(Source::open(&mut input)?, options)
    }

    /// Reads a graph file from memory, with the default options.
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        Self::read(bytes, &ReadOptions::default())
    }
}

/// Chooses the reader by the file's first character, or by `options.format` if that character does not
/// decide.
fn read(source: Source<'_>, options: &ReadOptions) -> Result<Inventory, ParseError> {
    match (source.first_significant_byte(), options.format) {
        // A JSON file may also start with a `//` or `/*` comment.
        (Some(b'{' | b'/'), _) => read_json(source, options),
        (Some(b'<'), _) => read_xml(source, options),
        (_, Some(Format::Jgf | Format::Rv1)) => read_json(source, options),
        (_, Some(Format::Grug | Format::Hwloc)) => read_xml(source, options),
        (_, Some(Format::Toml) | None) => {
            options.ensure_containment()?;
            toml_inventory::parse(&source.into_string()?)
        }
    }
}

fn read_json(source: Source<'_>, options: &ReadOptions) -> Result<Inventory, ParseError> {
    options.ensure_among(&[Format::Jgf, Format::Rv1], "JSON")?;
    document::read(source, options)
}

fn read_xml(source: Source<'_>, options: &ReadOptions) -> Result<Inventory, ParseError> {
    options.ensure_among(&[Format::Grug, Format::Hwloc], "XML")?;
    xml::read(&source.into_string()?, options)
}

/// Parses a whole number written as `1024`, `1024.0` or `1e3`.
fn whole_number(text: &str) -> Option<i64> {
    let exact = |number: &f64| number.fract() == 0.0 && number.abs() <= (1u64 << 53) as f64;
    let text = text.trim();
    text.parse().ok().or_else(|| text.parse().ok().filter(exact).map(|number: f64| number as i64))
}

/// The number that a host's name ends in, which Fluxion uses as the host's id.
fn host_number(name: &str) -> Option<i64> {
    name[name.trim_end_matches(|c: char| c.is_ascii_digit()).len()..].parse().ok()
}

fn too_many_resources() -> String {
    format!("a graph may have {MAX_RESOURCES} resources")
}

/// "; did you mean `x`?" for the end of an error message, or an empty string if no known word is close to
/// `word`.
fn hint<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    text::spelling::closest(word, &Vec::from_iter(known))
        .map(|meant| format!("; did you mean `{meant}`?"))
        .unwrap_or_default()
}
