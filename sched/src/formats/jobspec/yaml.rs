//! YAML, with anchors, aliases and `<<` merges.

use std::collections::{HashMap, HashSet};

use serde_saphyr::granit_parser::{ErrorKind, Event, Marker, Parser, ScalarStyle, StrInput};

use super::Node;
use super::tree::{Budget, Entry, Value};
use crate::text::{MAX_DEPTH, SyntaxError};

/// What anchors and aliases may copy in all. A value counts as its text and `VALUE_BYTES`.
const MAX_COPIED_MIB: usize = 16;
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
    // A stray `---` makes an empty document, which does no harm.
    while let Some(node) = reader.node(1)? {
        if node.is_null() {
            continue;
        }
        if document.is_some() {
            return Err(node.mistake("a second document starts here; a file holds one jobspec"));
        }
        document = Some(node);
    }
    document.ok_or_else(|| SyntaxError::new(0, "the jobspec is empty"))
}

struct Reader<'a> {
    text: &'a str,
    events: Parser<'a, StrInput<'a>>,
    budget: Budget,
    anchors: HashMap<usize, Node<'a>>,
    copied: usize,
}

impl<'a> Reader<'a> {
    fn offset(&self, marker: &Marker) -> usize {
        let counted = || self.text.chars().take(marker.index()).map(char::len_utf8).sum();
        marker.byte_offset().unwrap_or_else(counted)
    }

    /// `None` ends a list, a mapping or the file.
    fn node(&mut self, depth: usize) -> Result<Option<Node<'a>>, SyntaxError> {
        loop {
            let Some(next) = self.events.next_event() else { return Ok(None) };
            let (event, span) = next.map_err(|error| match error.kind() {
                // The scanner looks ahead, so it can reach its own limit first.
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
                    // The parser may spell a missing value `~`.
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
                    charge(&mut self.copied, node, at, depth)?;
                    (node.value.clone(), 0)
                }
                _ => continue,
            };
            let node = Node { at, value };
            if anchor != 0 {
                charge(&mut self.copied, &node, at, depth)?;
                self.anchors.insert(anchor, node.clone());
            }
            return Ok(Some(node));
        }
    }

    fn entries(&mut self, depth: usize) -> Result<Vec<Entry<'a>>, SyntaxError> {
        let mut entries = Vec::new();
        let mut merged = Vec::new();
        while let Some(Node { at, value: key }) = self.node(depth)? {
            let mut node = self.node(depth)?.ok_or_else(|| SyntaxError::new(at, "this key has no value"))?;
            // A missing value has no place of its own.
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
            entries.extend(merged.into_iter().filter(|entry| taken.insert(entry.key.clone())));
        }
        Ok(entries)
    }
}

fn merge<'a>(node: Node<'a>, merged: &mut Vec<Entry<'a>>) -> Result<(), SyntaxError> {
    match node.value {
        Value::Map(entries) => merged.extend(entries),
        Value::List(items) => items.into_iter().try_for_each(|item| merge(item, merged))?,
        _ => return Err(node.expected("<<", "a mapping")),
    }
    Ok(())
}

/// Pays for a copy before it is made.
fn charge(copied: &mut usize, node: &Node<'_>, at: usize, depth: usize) -> Result<(), SyntaxError> {
    *copied += VALUE_BYTES + node.scalar().map_or(0, str::len);
    if *copied > MAX_COPIED_MIB << 20 {
        return Err(SyntaxError::new(at, format!("anchors and aliases may expand to {MAX_COPIED_MIB} MiB")));
    }
    match &node.value {
        _ if depth > MAX_DEPTH => Err(SyntaxError::too_deep(at)),
        Value::Plain(_) | Value::Quoted(_) => Ok(()),
        Value::List(items) => items.iter().try_for_each(|item| charge(copied, item, at, depth + 1)),
        Value::Map(entries) => entries.iter().try_for_each(|entry| {
            *copied += entry.key.len();
            charge(copied, &entry.node, at, depth + 1)
        }),
    }
}
