//! Parses resources written on one line, which Flux calls a shape (RFC 46): `node=2/slot=4/[core=8;gpu]`.
//!
//! The text is parsed into the same tree as a jobspec's `resources`, and then read by the same code.

use std::borrow::Cow;

use super::resources::{Resources, slot_bundle};
use super::tree::{Budget, Entry, Node, Value};
use super::{Jobspec, json};
use crate::request::{PartKind, Task, TaskCount};
use crate::text::{ParseError, SyntaxError};

const DEFAULT_LABEL: &str = "default";

impl Jobspec {
    /// Makes a jobspec that runs `command` once in each slot of a shape. If slots are nested, it runs in the
    /// innermost.
    pub fn from_shape(text: &str, command: Vec<String>) -> Result<Self, ParseError> {
        read(text, command).map_err(|error| error.in_text(text))
    }
}

fn read(text: &str, command: Vec<String>) -> Result<Jobspec, SyntaxError> {
    let mut parser = Parser { text, at: 0, budget: Budget::default(), slots: 0, unlabelled: None };
    let list = parser.list(1)?;
    match (parser.rest().chars().next(), parser.unlabelled) {
        (Some(';'), _) => return Err(parser.error("siblings need brackets, as in `[core;gpu]`")),
        (Some(c), _) => return Err(parser.error(format!("unexpected `{c}`"))),
        (None, Some(at)) if parser.slots > 1 => {
            return Err(SyntaxError::new(at, "with several slots each needs a label, as in `slot{name}`"));
        }
        _ => {}
    }
    let Resources { mut request, slots } = Resources::read(&list)?;
    // Every slot gets the first slot's name, so that one task entry works whichever alternative the job gets.
    let &(slot_name, _) = slots.first().ok_or_else(|| {
        SyntaxError::new(
            0,
            "the shape has no slot; put `slot/` before what one task gets, as in `slot=4/node`",
        )
    })?;
    for (_, span) in &slots {
        if let [slot, inside @ ..] = &mut request.parts[span.clone()]
            && inside.iter().all(|part| matches!(part.kind, PartKind::Resource(_)))
        {
            slot.slot = Some(slot_name.into());
        }
    }
    let tasks = vec![Task { command, slot: slot_name.into(), count: TaskCount::PerSlot(1) }];
    Ok(Jobspec { request, tasks, ..Jobspec::default() })
}

/// A recursive-descent parser for a shape.
struct Parser<'a> {
    text: &'a str,
    /// The byte offset of the first unread character.
    at: usize,
    budget: Budget,
    /// How many slots have been read.
    slots: usize,
    /// The byte offset of the first slot without a label. A label is optional only if the shape has one slot.
    unlabelled: Option<usize>,
}

fn entry<'a>(key: &'static str, at: usize, value: Value<'a>) -> Entry<'a> {
    Entry { at, key: key.into(), node: Node { at, value } }
}

impl<'a> Parser<'a> {
    /// Skips whitespace, and returns the text that is still unread.
    fn rest(&mut self) -> &'a str {
        let rest = self.text[self.at..].trim_start();
        self.at = self.text.len() - rest.len();
        rest
    }

    /// Consumes the next character if it is `sign`, which must be ASCII, and returns whether it was.
    fn eat(&mut self, sign: char) -> bool {
        let found = self.rest().starts_with(sign);
        self.at += usize::from(found);
        found
    }

    fn error(&self, message: impl Into<String>) -> SyntaxError {
        SyntaxError::new(self.at, message)
    }

    /// Skips to the next value, counts it toward the limits, and returns its byte offset.
    fn start(&mut self, depth: usize) -> Result<usize, SyntaxError> {
        self.rest();
        self.budget.admit(self.at, depth)?;
        Ok(self.at)
    }

    /// Parses separated items up to the closing bracket. The opening bracket must have just been consumed.
    fn items<T>(
        &mut self,
        [open, separator, close]: [char; 3],
        mut item: impl FnMut(&mut Self) -> Result<T, SyntaxError>,
    ) -> Result<Vec<T>, SyntaxError> {
        let opened = self.at - 1;
        let mut items = Vec::new();
        while !self.eat(close) {
            if self.rest().is_empty() {
                return Err(SyntaxError::new(opened, format!("`{open}` is never closed")));
            }
            if !items.is_empty() && !self.eat(separator) {
                return Err(self.error(format!("expected `{separator}` or `{close}`")));
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Parses one resource, or siblings written as `[a;b]`.
    fn list(&mut self, depth: usize) -> Result<Node<'a>, SyntaxError> {
        let at = self.start(depth)?;
        let vertices = if self.eat('[') {
            self.items(['[', ';', ']'], |parser| parser.vertex(depth + 1))?
        } else {
            vec![self.vertex(depth + 1)?]
        };
        if vertices.is_empty() {
            return Err(SyntaxError::new(at, "the brackets need at least one resource"));
        }
        Ok(Node { at, value: Value::List(vertices) })
    }

    /// Parses one resource, written as `type=count{key:value}/children`. All but the type is optional.
    fn vertex(&mut self, depth: usize) -> Result<Node<'a>, SyntaxError> {
        let at = self.start(depth)?;
        let kind = self.string("a type of resource, such as `node`")?;
        let mut needs_label = slot_bundle(&kind).is_some();
        self.slots += usize::from(needs_label);
        let mut entries = vec![entry("type", at, Value::Quoted(kind)), self.count()?];
        if self.eat('{') {
            entries.extend(self.items(['{', ',', '}'], |parser| {
                if std::mem::take(&mut needs_label) { parser.label() } else { parser.item(depth + 1) }
            })?);
        }
        if needs_label {
            self.unlabelled.get_or_insert(at);
            entries.push(entry("label", at, Value::Quoted(DEFAULT_LABEL.into())));
        }
        if self.eat('/') {
            entries.push(Entry { at: self.at - 1, key: "with".into(), node: self.list(depth + 1)? });
        }
        Ok(Node { at, value: Value::Map(entries) })
    }

    /// Parses `=count`. Without it, the count is 1.
    fn count(&mut self) -> Result<Entry<'a>, SyntaxError> {
        if !self.eat('=') {
            return Ok(entry("count", self.at, Value::Plain("1".into())));
        }
        let rest = self.rest();
        let at = self.at;
        let length = if rest.starts_with('[') {
            rest.find(']').ok_or_else(|| self.error("`[` is never closed"))? + 1
        } else {
            rest.find(['{', '}', '/', ';', ']']).unwrap_or(rest.len())
        };
        self.at += length;
        Ok(entry("count", at, Value::Quoted(rest[..length].into())))
    }

    /// Parses the first item in a slot's braces, which is the slot's label.
    fn label(&mut self) -> Result<Entry<'a>, SyntaxError> {
        let signed = self.rest().starts_with(['+', '-']);
        let at = self.at;
        let label = self.string("the slot's label")?;
        if signed || self.eat(':') {
            return Err(SyntaxError::new(at, "a slot's braces start with its label, as in `slot{name,-x}`"));
        }
        Ok(entry("label", at, Value::Quoted(label)))
    }

    /// Parses one item in braces: `key:value`, or a boolean as `key`, `+key` or `-key`. `x` is short for
    /// `exclusive`.
    fn item(&mut self, depth: usize) -> Result<Entry<'a>, SyntaxError> {
        let at = self.start(depth)?;
        let sign = if self.eat('-') {
            Some("false")
        } else if self.eat('+') {
            Some("true")
        } else {
            None
        };
        let key = self.string("a key")?;
        let node = if sign.is_none() && self.eat(':') {
            self.value(depth)?
        } else if matches!(&*key, "unit" | "label") {
            return Err(SyntaxError::new(at, format!("`{key}` needs a value, after a `:`")));
        } else {
            Node { at, value: Value::Plain(sign.unwrap_or("true").into()) }
        };
        Ok(Entry { at, key: if key == "x" { "exclusive".into() } else { key }, node })
    }

    fn value(&mut self, depth: usize) -> Result<Node<'a>, SyntaxError> {
        let at = self.start(depth)?;
        let value = if self.eat('{') {
            Value::Map(self.items(['{', ',', '}'], |parser| parser.item(depth + 1))?)
        } else if self.eat('[') {
            Value::List(self.items(['[', ',', ']'], |parser| parser.value(depth + 1))?)
        } else if self.rest().starts_with('"') {
            Value::Quoted(self.string("a value")?)
        } else {
            Value::Plain(self.string("a value")?)
        };
        Ok(Node { at, value })
    }

    /// Parses a bare word or a JSON string. `wanted` describes it in the error message.
    fn string(&mut self, wanted: &str) -> Result<Cow<'a, str>, SyntaxError> {
        let rest = self.rest();
        if rest.starts_with('"') {
            return json::string(self.text, &mut self.at);
        }
        let length =
            rest.find(|c: char| c.is_whitespace() || "[]{}=/;:,\"".contains(c)).unwrap_or(rest.len());
        self.at += length;
        if length == 0 { Err(self.error(format!("expected {wanted}"))) } else { Ok(rest[..length].into()) }
    }
}
