//! Resources on one line, which Flux calls a shape (RFC 46): `node=2/slot=4/[core=8;gpu]`.
//!
//! The text expands to the tree that a jobspec's `resources` would give, and is checked as that.

use std::borrow::Cow;

use super::resources::{Resources, slot_group};
use super::tree::{Budget, Entry, Value};
use super::{Jobspec, Node, json};
use crate::request::{PartKind, Task, TaskCount};
use crate::text::{ParseError, SyntaxError};

const DEFAULT_LABEL: &str = "default";

impl Jobspec {
    /// A job that runs `command` once in each slot of a shape. Of nested slots, the innermost count.
    pub fn from_shape(text: &str, command: Vec<String>) -> Result<Self, ParseError> {
        read(text, command).map_err(|mistake| mistake.in_text(text))
    }
}

fn read(text: &str, command: Vec<String>) -> Result<Jobspec, SyntaxError> {
    let mut parser = Parser { text, at: 0, budget: Budget::default(), slots: 0, unlabelled: None };
    let list = parser.list(1)?;
    match (parser.rest().chars().next(), parser.unlabelled) {
        (Some(';'), _) => return Err(parser.mistake("siblings need brackets, as in `[core;gpu]`")),
        (Some(c), _) => return Err(parser.mistake(format!("unexpected `{c}`"))),
        (None, Some(at)) if parser.slots > 1 => {
            return Err(SyntaxError::new(at, "with several slots each needs a label, as in `slot{name}`"));
        }
        _ => {}
    }
    let Resources { mut request, slots } = Resources::read(&list)?;
    // One seat for all, so that it does not matter which of several alternatives the job gets.
    let &(seat, _) = slots.first().ok_or_else(|| {
        SyntaxError::new(
            0,
            "the shape has no slot; put `slot/` before what one task gets, as in `slot=4/node`",
        )
    })?;
    for (_, span) in &slots {
        if let [slot, inside @ ..] = &mut request.parts[span.clone()]
            && inside.iter().all(|part| matches!(part.kind, PartKind::Resource(_)))
        {
            slot.slot = Some(seat.into());
        }
    }
    let tasks = vec![Task { command, slot: seat.into(), count: TaskCount::PerSlot(1) }];
    Ok(Jobspec { request, tasks, ..Jobspec::default() })
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    budget: Budget,
    slots: usize,
    /// Where a slot's label was left out, which only a lone slot may do.
    unlabelled: Option<usize>,
}

fn entry<'a>(key: &'static str, at: usize, value: Value<'a>) -> Entry<'a> {
    Entry { at, key: key.into(), node: Node { at, value } }
}

impl<'a> Parser<'a> {
    /// Moves to the next token.
    fn rest(&mut self) -> &'a str {
        let rest = self.text[self.at..].trim_start();
        self.at = self.text.len() - rest.len();
        rest
    }

    fn eat(&mut self, sign: char) -> bool {
        let found = self.rest().starts_with(sign);
        self.at += usize::from(found);
        found
    }

    fn mistake(&self, message: impl Into<String>) -> SyntaxError {
        SyntaxError::new(self.at, message)
    }

    /// Moves to the next value, and counts it.
    fn start(&mut self, depth: usize) -> Result<usize, SyntaxError> {
        self.rest();
        self.budget.admit(self.at, depth).map(|()| self.at)
    }

    /// The items after an opening bracket that was just read.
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
                return Err(self.mistake(format!("expected `{separator}` or `{close}`")));
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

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

    fn vertex(&mut self, depth: usize) -> Result<Node<'a>, SyntaxError> {
        let at = self.start(depth)?;
        let kind = self.string("a type of resource, such as `node`")?;
        let mut needs_label = slot_group(&kind).is_some();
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

    fn count(&mut self) -> Result<Entry<'a>, SyntaxError> {
        if !self.eat('=') {
            return Ok(entry("count", self.at, Value::Plain("1".into())));
        }
        let rest = self.rest();
        let at = self.at;
        let length = if rest.starts_with('[') {
            rest.find(']').ok_or_else(|| self.mistake("`[` is never closed"))? + 1
        } else {
            rest.find(['{', '}', '/', ';', ']']).unwrap_or(rest.len())
        };
        self.at += length;
        Ok(entry("count", at, Value::Quoted(rest[..length].into())))
    }

    fn label(&mut self) -> Result<Entry<'a>, SyntaxError> {
        let signed = self.rest().starts_with(['+', '-']);
        let at = self.at;
        let label = self.string("the slot's label")?;
        if signed || self.eat(':') {
            return Err(SyntaxError::new(at, "a slot's braces start with its label, as in `slot{name,-x}`"));
        }
        Ok(entry("label", at, Value::Quoted(label)))
    }

    /// `key:value`, or a boolean as `key`, `+key` or `-key`.
    fn item(&mut self, depth: usize) -> Result<Entry<'a>, SyntaxError> {
        let at = self.start(depth)?;
        let sign = if self.eat('-') { Some("false") } else { self.eat('+').then_some("true") };
        let key = self.string("a key")?;
        let node = match sign.is_none() && self.eat(':') {
            true => self.value(depth)?,
            false if matches!(&*key, "unit" | "label") => {
                return Err(SyntaxError::new(at, format!("`{key}` needs a value, after a `:`")));
            }
            false => Node { at, value: Value::Plain(sign.unwrap_or("true").into()) },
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

    fn string(&mut self, wanted: &str) -> Result<Cow<'a, str>, SyntaxError> {
        let rest = self.rest();
        if rest.starts_with('"') {
            return json::string(self.text, &mut self.at);
        }
        let length =
            rest.find(|c: char| c.is_whitespace() || "[]{}=/;:,\"".contains(c)).unwrap_or(rest.len());
        self.at += length;
        if length == 0 { Err(self.mistake(format!("expected {wanted}"))) } else { Ok(rest[..length].into()) }
    }
}
