//! Parses an XML graph file within limits, and passes it to the GRUG or the hwloc reader according to its
//! root element.

use roxmltree::{Document, ParsingOptions};

use super::xml_elements::error_at;
use super::{Format, ReadOptions, grug, hint, hwloc};
use crate::graph::Inventory;
use crate::text::ParseError;

/// The most attributes on one element. The parser's time grows with the square of their number.
const MAX_ATTRIBUTES: usize = 256;
/// The most namespace declarations in a file. The parser's time grows with the square of their number.
const MAX_NAMESPACES: usize = 64;
/// The most XML nodes, such as elements and texts, in a file.
const MAX_NODES: u32 = 1 << 21;

pub(super) fn read(text: &str, options: &ReadOptions) -> Result<Inventory, ParseError> {
    let text = without_comments(text);
    check_limits(&text)?;
    // hwloc files name a DTD, so one must be allowed. The parser never fetches it.
    let parsing = ParsingOptions { allow_dtd: true, nodes_limit: MAX_NODES, ..ParsingOptions::default() };
    let document = Document::parse_with_options(&text, parsing).map_err(|error| explain(&text, &error))?;
    let root = document.root_element();
    match root.tag_name().name() {
        "graphml" => {
            options.ensure_among(&[Format::Grug], "GRUG")?;
            grug::read(root, options.subsystem_name())
        }
        "topology" => {
            options.ensure_among(&[Format::Hwloc], "hwloc XML")?;
            options.ensure_containment()?;
            hwloc::read(root, options)
        }
        other => {
            let hint = hint(other, ["graphml", "topology"]);
            Err(error_at(root, format!("<{other}> is neither GRUG's <graphml> nor hwloc's <topology>{hint}")))
        }
    }
}

/// Replaces comments and `<?…?>` declarations with spaces, keeping the line and column of everything else.
///
/// Strict XML forbids `--` in a comment and any text before the declaration, but Fluxion accepts both. The
/// declaration is not needed, because the text has already been decoded.
fn without_comments(text: &str) -> String {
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

/// Refuses text that could make the parser take too much time or memory.
fn check_limits(text: &str) -> Result<(), ParseError> {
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

/// Words the parser's error for a user.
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
