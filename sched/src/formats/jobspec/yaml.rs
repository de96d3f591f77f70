//! Parses a YAML jobspec into a tree of [`Node`]s, expanding anchors, aliases and `<<` merges.

use std::collections::{HashMap, HashSet};

use serde_saphyr::granit_parser::{ErrorKind, Event, Marker, Parser, ScalarStyle, StrInput};

use super::tree::{Budget, Entry, Node, Value};
use crate::text::{MAX_DEPTH, SyntaxError};

/// The most that anchors and aliases may copy in one jobspec, so that a small file cannot expand to fill
/// memory.
const MAX_COPIED_MIB: usize = 16;
/// What each copied value counts toward [`MAX_COPIED_MIB`], in addition to its text.
const VALUE_BYTES: usize = 64;

pub(super) fn parse(text: &str) -> Result<Node<'_>, SyntaxError> {
    let mut reader = Reader {
        text,
        events: Parser::new_from_str(text),
        budget: Budget::default(),
        anchors: HashMap::new(),
        copied: 0,
    };
    let mut document = None;
    // Skip empty documents, which a stray `---` makes.
    while let Some(node) = reader.node(1)? {
        if node.is_null() {
            continue;
        }
        if document.is_some() {
            return Err(node.error("a second document starts here; a file holds one jobspec"));
        }
        document = Some(node);
    }
    document.ok_or_else(|| SyntaxError::new(0, "the jobspec is empty"))
}

/// Builds the tree from the YAML parser's events.
struct Reader<'a> {
    text: &'a str,
    events: Parser<'a, StrInput<'a>>,
    budget: Budget,
    /// The value of each anchor so far, by the parser's anchor id.
    anchors: HashMap<usize, Node<'a>>,
    /// The bytes counted toward [`MAX_COPIED_MIB`] so far.
    copied: usize,
}

impl<'a> Reader<'a> {
    /// The byte offset of a position that the parser gave.
    fn offset(&self, marker: &Marker) -> usize {
        let counted = || self.text.chars().take(marker.index()).map(char::len_utf8).sum();
        marker.byte_offset().unwrap_or_else(counted)
    }

    /// Reads the next value. Returns `None` at the end of the enclosing list or mapping, or of the file.
    fn node(&mut self, depth: usize) -> Result<Option<Node<'a>>, SyntaxError> {
        loop {
            let Some(next) = self.events.next_event() else { return Ok(None) };
            let (event, span) = next.map_err(|error| match error.kind() {
                // The scanner looks ahead, so it can reach the library's nesting limit before `budget`
                // reaches berth's.
                ErrorKind::RecursionLimitExceeded => SyntaxError::too_deep(self.offset(error.marker())),
                _ => SyntaxError::new(self.offset(error.marker()), error.info()),
            })?;
            let at = self.offset(&span.start);
            let (value, anchor) = match event {
                Event::SequenceEnd { .. } | Event::MappingEnd { .. } | Event::StreamEnd { .. } => {
                    return Ok(None);
                }
                Event::Scalar { value, style, anchor_id, tag, .. } => {
                    self.budget.admit(at, depth)?;
                    let string = tag.is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                    let plain = matches!(style, ScalarStyle::Plain { .. }) && !string;
                    // The parser may report a missing value as `~`. Such a value takes up no text.
                    let value =
                        if plain && span.start.index() == span.end.index() { "".into() } else { value };
                    (if plain { Value::Plain(value) } else { Value::Quoted(value) }, anchor_id)
                }
                Event::SequenceStart { anchor_id, .. } => {
                    self.budget.admit(at, depth)?;
                    let items = std::iter::from_fn(|| self.node(depth + 1).transpose());
                    (Value::List(items.collect::<Result<_, _>>()?), anchor_id)
                }
                Event::MappingStart { anchor_id, .. } => {
                    self.budget.admit(at, depth)?;
                    (Value::Map(self.entries(depth + 1)?), anchor_id)
                }
                Event::Alias { anchor_id, .. } => {
                    let node = self.anchors.get(&anchor_id);
                    let node =
                        node.ok_or_else(|| SyntaxError::new(at, "an alias cannot be inside its own anchor"))?;
                    count_copy(&mut self.copied, node, at, depth)?;
                    (node.value.clone(), 0)
                }
                _ => continue,
            };
            let node = Node { at, value };
            // The parser gives the id 0 to a value that has no anchor.
            if anchor != 0 {
                count_copy(&mut self.copied, &node, at, depth)?;
                self.anchors.insert(anchor, node.clone());
            }
            return Ok(Some(node));
        }
    }

    /// Reads the entries of a mapping. A key written in the mapping overrides one that `<<` merges in.
    fn entries(&mut self, depth: usize) -> Result<Vec<Entry<'a>>, SyntaxError> {
        let mut entries = Vec::new();
        let mut merged = Vec::new();
        while let Some(Node { at, value: key }) = self.node(depth)? {
            let mut node = self.node(depth)?.ok_or_else(|| SyntaxError::new(at, "this key has no value"))?;
            // A missing value has no position, so errors about a null value point at its key.
            if node.is_null() {
                node.at = at;
            }
            match key {
                Value::Plain(key) if key == "<<" => merge(node, &mut merged)?,
                Value::Plain(key) | Value::Quoted(key) => entries.push(Entry { at, key, node }),
                Value::List(_) | Value::Map(_) => return Err(SyntaxError::new(at, "a key must be a string")),
            }
        }
        if !merged.is_empty() {
            let mut taken: HashSet<_> = entries.iter().map(|entry| entry.key.clone()).collect();
            for entry in merged {
                if taken.insert(entry.key.clone()) {
                    entries.push(entry);
                }
            }
        }
        Ok(entries)
    }
}

/// Appends the entries that a `<<` key brings in. Its value is a mapping, or a list of mappings.
fn merge<'a>(node: Node<'a>, merged: &mut Vec<Entry<'a>>) -> Result<(), SyntaxError> {
    match node.value {
        Value::Map(entries) => merged.extend(entries),
        Value::List(items) => {
            for item in items {
                merge(item, merged)?;
            }
        }
        _ => return Err(node.expected("<<", "a mapping")),
    }
    Ok(())
}

/// Adds the size of `node` to `copied` before the node is copied to byte offset `at` and nesting `depth`.
/// Fails if the copy would pass the limit on size or on nesting.
fn count_copy(copied: &mut usize, node: &Node<'_>, at: usize, depth: usize) -> Result<(), SyntaxError> {
    *copied += VALUE_BYTES + node.scalar().map_or(0, str::len);
    if *copied > MAX_COPIED_MIB << 20 {
        return Err(SyntaxError::new(at, format!("anchors and aliases may expand to {MAX_COPIED_MIB} MiB")));
    }
    if depth > MAX_DEPTH {
        return Err(SyntaxError::too_deep(at));
    }
    match &node.value {
        Value::Plain(_) | Value::Quoted(_) => {}
        Value::List(items) => {
            for item in items {
                count_copy(copied, item, at, depth + 1)?;
            }
        }
        Value::Map(entries) => {
            for entry in entries {
                *copied += entry.key.len();
                count_copy(copied, &entry.node, at, depth + 1)?;
            }
        }
    }
    Ok(())
}
