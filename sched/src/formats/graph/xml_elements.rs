//! Functions that the GRUG and hwloc readers share, to find elements and attributes and to report errors at
//! them.

use roxmltree::Node;

use crate::text;
use crate::text::ParseError;

/// An error at the line and column where `node` starts.
pub(super) fn error_at(node: Node<'_, '_>, message: impl Into<String>) -> ParseError {
    ParseError::at_offset(node.document().input_text(), node.range().start, message)
}

/// The child elements of `parent` that have this tag, in any namespace.
pub(super) fn elements<'a>(parent: Node<'a, 'a>, tag: &'a str) -> impl Iterator<Item = Node<'a, 'a>> {
    parent.children().filter(move |child| child.tag_name().name() == tag)
}

/// The value of an attribute that must be present. If it is missing, the error points out a likely
/// misspelling.
pub(super) fn required<'a>(node: Node<'a, 'a>, name: &str) -> Result<&'a str, ParseError> {
    if let Some(value) = node.attribute(name) {
        return Ok(value);
    }
    let mut names = node.attributes().map(|attribute| attribute.name());
    let message = match names.find(|other| text::spelling::closest(other, &[name]).is_some()) {
        Some(misspelt) => format!("unknown attribute `{misspelt}`; did you mean `{name}`?"),
        None => format!("this <{}> has no `{name}`", node.tag_name().name()),
    };
    Err(error_at(node, message))
}
