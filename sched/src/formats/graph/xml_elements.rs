//! Helpers for the XML readers: finding elements and attributes, and errors that know their position.

use roxmltree::Node;

use crate::text;
use crate::text::ParseError;

pub(super) fn mistake(node: Node<'_, '_>, message: impl Into<String>) -> ParseError {
    ParseError::at_offset(node.document().input_text(), node.range().start, message)
}

/// The children with this tag, in any namespace.
pub(super) fn elements<'a>(parent: Node<'a, 'a>, tag: &'a str) -> impl Iterator<Item = Node<'a, 'a>> {
    parent.children().filter(move |child| child.tag_name().name() == tag)
}

pub(super) fn required<'a>(node: Node<'a, 'a>, name: &str) -> Result<&'a str, ParseError> {
    node.attribute(name).ok_or_else(|| {
        match node
            .attributes()
            .map(|other| other.name())
            .find(|other| text::spelling::meant(other, &[name]).is_some())
        {
            Some(slip) => mistake(node, format!("unknown attribute `{slip}`; did you mean `{name}`?")),
            None => mistake(node, format!("this <{}> has no `{name}`", node.tag_name().name())),
        }
    })
}
