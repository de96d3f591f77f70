//! A jobspec's `resources` (Flux RFC 14).

use std::ops::Range;

use super::Node;
use super::tree::Value;
use crate::request::{Bundle, Count, Increment, Part, PartId, PartKind, Request};
use crate::text::SyntaxError;

/// For the least counts along a path, multiplied. An exbibyte counted in bytes fits.
const MAX_PRODUCT: u64 = 1 << 60;
const MAX_LABEL: usize = 255;

#[derive(Default)]
pub(super) struct Resources<'t> {
    pub(super) request: Request,
    /// Each slot's label, with the parts that it spans. Slots may share a label.
    pub(super) slots: Vec<(&'t str, Range<usize>)>,
}

pub(super) fn slot_group(kind: &str) -> Option<Bundle> {
    match kind {
        "slot" => Some(Bundle::Slot),
        "xor_slot" => Some(Bundle::Either),
        _ => None,
    }
}

impl<'t> Resources<'t> {
    pub(super) fn read(list: &'t Node<'t>) -> Result<Self, SyntaxError> {
        let mut resources = Self::default();
        for node in list.list("resources")?.iter() {
            resources.add(node, None, 1)?;
        }
        if resources.request.parts.is_empty() {
            return Err(list.mistake("`resources` needs at least one entry"));
        }
        Ok(resources)
    }

    fn add(&mut self, node: &'t Node<'t>, parent: Option<PartId>, instances: u64) -> Result<(), SyntaxError> {
        let [kind, count, unit, exclusive, label, id, with] =
            node.fields("a resource", ["type", "count", "unit", "exclusive", "label", "id", "with"])?;
        let kind = kind.required()?.text("type")?;
        let written = count.required()?;
        let count = read_count(written)?;
        let instances = instances.saturating_mul(count.min);
        if instances > MAX_PRODUCT {
            return Err(written.mistake("this count and those above it may multiply to 2^60"));
        }
        // Fluxion ignores it, and so places the job where it did not ask to be.
        if let Some(id) = id.given() {
            return Err(
                id.mistake(format!("`id` on `{kind}` is not supported; choose nodes with `constraints`"))
            );
        }
        let children = with.given().map_or(Ok(&[][..]), |with| with.list("with"))?;
        let written = label.text()?.map(str::to_owned);
        let (what, label) = match (slot_group(kind), label.text()?) {
            (None, _) => (PartKind::Resource(kind.to_owned()), None),
            (Some(_), None) => return Err(node.mistake("a slot needs a `label`, for tasks to refer to")),
            (Some(_), Some(label)) if label.len() > MAX_LABEL => {
                return Err(node.mistake(format!("a slot's label may have {MAX_LABEL} bytes")));
            }
            (Some(_), Some(label)) if children.is_empty() => {
                return Err(node.mistake(format!("slot `{label}` needs resources under `with`")));
            }
            (Some(group), label) => (PartKind::Bundle(group), label),
        };
        let part = node.locate(self.request.push(Part {
            label: written,
            unit: unit.text()?.map(str::to_owned),
            exclusive: exclusive.given().map(|node| node.boolean("exclusive")).transpose()?,
            ..Part::new(parent, what, count)
        }))?;
        for child in children.iter() {
            self.add(child, Some(part), instances)?;
        }
        self.slots.extend(label.map(|label| (label, part.into()..self.request.parts.len())));
        Ok(())
    }

    /// Marks where tasks run: on the slots with this label, or on each `kind` within them.
    pub(super) fn seat(&mut self, label: &str, kind: Option<&str>, seat: &str) -> Result<(), String> {
        let mut found = false;
        for (_, span) in self.slots.iter().filter(|slot| slot.0 == label) {
            for (index, part) in self.request.parts[span.clone()].iter_mut().enumerate() {
                if kind
                    .map_or(index == 0, |kind| matches!(&part.kind, PartKind::Resource(own) if own == kind))
                {
                    if part.slot.get_or_insert_with(|| seat.to_owned()) != seat {
                        return Err("nested slots cannot both count tasks by the same resource".into());
                    }
                    found = true;
                }
            }
        }
        match kind {
            _ if found => Ok(()),
            Some(kind) => {
                Err(format!("tasks have nowhere to run: there is no slot `{label}` with a `{kind}`"))
            }
            None => Err(format!("tasks have nowhere to run: there is no slot `{label}`")),
        }
    }
}

fn read_count(node: &Node<'_>) -> Result<Count, SyntaxError> {
    match (&node.value, node.as_whole()) {
        (_, Some(count)) => node.locate(Count::exactly(count).check()),
        _ if node.is_null() => Err(node.expected("count", "a number or a range")),
        (Value::Map(_), _) => read_range(node),
        (Value::Plain(text) | Value::Quoted(text), _) => node.locate(Count::parse(text)),
        (Value::List(_), _) => Err(node.mistake("`count` cannot be a list; quote it, as in \"[4,9,16]\"")),
    }
}

fn read_range(node: &Node<'_>) -> Result<Count, SyntaxError> {
    let [min, max, operator, operand] = node.fields("count", ["min", "max", "operator", "operand"])?;
    let min = min.required()?.whole("min")?;
    let max = max.node.map(|max| max.whole("max")).transpose()?;
    let step = match (operator.node, operand.node) {
        (None, None) => Increment::Add(1),
        // The RFC's prose allows this, but its schema and Fluxion do not.
        (Some(_), Some(_)) if max.is_none() => {
            return Err(
                node.mistake("`operator` needs a `max`; for no limit, write a string like \"2+:2:*\"")
            );
        }
        (Some(operator), Some(operand)) => {
            operator.locate(Increment::new(operator.text("operator")?, operand.whole("operand")?))?
        }
        _ => return Err(node.mistake("`operator` and `operand` go together; give both or neither")),
    };
    node.locate(Count { min, max: max.unwrap_or(u64::MAX), step }.check())
}
