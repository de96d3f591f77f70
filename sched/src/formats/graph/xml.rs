//! What the XML formats share: a guarded parser, and mistakes that know their place.

use roxmltree::{Document, ParsingOptions};

use super::xml_elements::mistake;
use super::{Format, ReadOptions, grug, hint, hwloc};
use crate::graph::Inventory;
use crate::text::ParseError;

/// The parser's time grows with the square of each of these.
const MAX_ATTRIBUTES: usize = 256;
const MAX_NAMESPACES: usize = 64;
const MAX_NODES: u32 = 1 << 21;

pub(super) fn read(text: &str, reading: &ReadOptions) -> Result<Inventory, ParseError> {
    let text = without_remarks(text);
    guard(&text)?;
    // hwloc names a DTD. It is never fetched.
    let options = ParsingOptions { allow_dtd: true, nodes_limit: MAX_NODES, ..ParsingOptions::default() };
    let document = Document::parse_with_options(&text, options).map_err(|error| explain(&text, &error))?;
    let root = document.root_element();
    match root.tag_name().name() {
        "graphml" => {
            reading.ensure_among(&[Format::Grug], "GRUG")?;
            grug::read(root, reading.tree())
        }
        "topology" => {
            reading.ensure_among(&[Format::Hwloc], "hwloc XML")?;
            reading.ensure_containment()?;
            hwloc::read(root, reading)
        }
        other => {
            let hint = hint(other, ["graphml", "topology"]);
            Err(mistake(root, format!("<{other}> is neither GRUG's <graphml> nor hwloc's <topology>{hint}")))
        }
    }
}

/// Blanks out comments and declarations, keeping every position. Strict XML forbids `--` in a comment
/// and anything before the declaration, but Fluxion accepts both, and the encoding is already settled.
fn without_remarks(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(start) = rest.find('<') {
        plain.push_str(&rest[..start]);
        rest = &rest[start..];
        let marks = [("<!--", "-->"), ("<?", "?>"), ("<![CDATA[", "]]>")];
        let (open, close) = marks.into_iter().find(|(open, _)| rest.starts_with(open)).unwrap_or(("<", ""));
        let Some(inside) = rest[open.len()..].find(close) else { break };
        let (part, after) = rest.split_at(open.len() + inside + close.len());
        match open {
            "<!--" | "<?" => plain.extend(part.chars().map(|c| if c == '\n' { c } else { ' ' })),
            _ => plain.push_str(part),
        }
        rest = after;
    }
    plain + rest
}

fn guard(text: &str) -> Result<(), ParseError> {
    if let Some(offset) = text.find("<!ENTITY") {
        return Err(ParseError::at_offset(text, offset, "entities are not supported; write their text out"));
    }
    if let Some((offset, _)) = text.match_indices("xmlns").nth(MAX_NAMESPACES) {
        let message = format!("a file may declare {MAX_NAMESPACES} namespaces");
        return Err(ParseError::at_offset(text, offset, message));
    }
    let mut offset = 0;
    for tag in text.split_inclusive('<') {
        let quoted = tag.split('=').skip(1).filter(|value| value.trim_start().starts_with(['"', '\'']));
        if quoted.count() > MAX_ATTRIBUTES {
            let message = format!("an element may have {MAX_ATTRIBUTES} attributes");
            return Err(ParseError::at_offset(text, offset, message));
        }
        offset += tag.len();
    }
    Ok(())
}

fn explain(text: &str, error: &roxmltree::Error) -> ParseError {
    use roxmltree::Error::{NodesLimitReached, UnclosedRootNode, UnexpectedEndOfStream};
    match error {
        NodesLimitReached => format!("a file may have {MAX_NODES} elements and texts").into(),
        UnclosedRootNode | UnexpectedEndOfStream => {
            ParseError::at_offset(text, text.trim_end().len(), "the file ends before its elements are closed")
        }
        _ => {
            let at = error.pos();
            let message = format!("bad XML: {}", error.to_string().replace(&format!(" at {at}"), ""));
            ParseError { at: Some((at.row as usize, at.col as usize)), message }
        }
    }
}
