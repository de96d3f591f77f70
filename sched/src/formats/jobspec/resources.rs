//! Reads a jobspec's `resources` (Flux RFC 14) into the parts of a [`Request`].

use std::ops::Range;

use super::tree::{Node, Value};
use crate::request::{Bundle, Count, Increment, Part, PartId, PartKind, Request};
use crate::text::SyntaxError;

/// The limit on the product of the minimum counts of a resource and all its ancestors. It is large enough for
/// an exbibyte counted in bytes.
const MAX_PRODUCT: u64 = 1 << 60;
const MAX_LABEL_BYTES: usize = 255;

/// The request that a `resources` section describes, and its slots.
#[derive(Default)]
pub(super) struct Resources<'t> {
    pub(super) request: Request,
    /// Each slot's label, with the range of `request.parts` that has the slot and its descendants. Several
    /// slots may have the same label.
    pub(super) slots: Vec<(&'t str, Range<usize>)>,
}

/// The kind of bundle that a resource type stands for, or `None` if the type is an ordinary resource.
pub(super) fn slot_bundle(kind: &str) -> Option<Bundle> {
    match kind {
        "slot" => Some(Bundle::Slot),
        "xor_slot" => Some(Bundle::XorSlot),
        _ => None,
    }
}

impl<'t> Resources<'t> {
    pub(super) fn read(list: &'t Node<'t>) -> Result<Self, SyntaxError> {
        let mut resources = Self::default();
        for node in list.list("resources")? {
            resources.add(node, None, 1)?;
        }
        if resources.request.parts.is_empty() {
            return Err(list.error("`resources` needs at least one entry"));
        }
        Ok(resources)
    }

    /// Adds one resource and its descendants. `instances` is the product of its ancestors' minimum counts.
    fn add(&mut self, node: &'t Node<'t>, parent: Option<PartId>, instances: u64) -> Result<(), SyntaxError> {
        let [kind, count, unit, exclusive, label, id, with] =
            node.fields("a resource", ["type", "count", "unit", "exclusive", "label", "id", "with"])?;
        let kind = kind.required()?.text("type")?;
        let count_node = count.required()?;
        let count = read_count(count_node)?;
        let instances = instances.saturating_mul(count.min);
        if instances > MAX_PRODUCT {
            return Err(count_node.error("this count and those above it may multiply to 2^60"));
        }
        // Fluxion ignores `id`, and may place the job elsewhere than it asked. Refusing is safer.
        if let Some(id) = id.given() {
            return Err(
                id.error(format!("`id` on `{kind}` is not supported; choose nodes with `constraints`"))
            );
        }
        let children = with.given().map_or(Ok(&[][..]), |with| with.list("with"))?;
        let label = label.text()?;
        let (part_kind, slot_label) = match (slot_bundle(kind), label) {
            (None, _) => (PartKind::Resource(kind.to_owned()), None),
            (Some(_), None) => return Err(node.error("a slot needs a `label`, for tasks to refer to")),
            (Some(_), Some(label)) if label.len() > MAX_LABEL_BYTES => {
                return Err(node.error(format!("a slot's label may have {MAX_LABEL_BYTES} bytes")));
            }
            (Some(_), Some(label)) if children.is_empty() => {
                return Err(node.error(format!("slot `{label}` needs resources under `with`")));
            }
            (Some(bundle), label) => (PartKind::Bundle(bundle), label),
        };
        let part = Part {
            label: label.map(str::to_owned),
            unit: unit.text()?.map(str::to_owned),
            exclusive: exclusive.given().map(|node| node.boolean("exclusive")).transpose()?,
            ..Part::new(parent, part_kind, count)
        };
        let part = node.locate(self.request.push(part))?;
        for child in children {
            self.add(child, Some(part), instances)?;
        }
        if let Some(label) = slot_label {
            self.slots.push((label, part.into()..self.request.parts.len()));
        }
        Ok(())
    }

    /// Marks the parts in which a task runs with the name `slot_name`. These are the slots labelled `label`
    /// or, if `kind` is given, the resources of that type within those slots. Fails if there are none.
    pub(super) fn mark_task_slots(
        &mut self,
        label: &str,
        kind: Option<&str>,
        slot_name: &str,
    ) -> Result<(), String> {
        let mut found = false;
        for (_, span) in self.slots.iter().filter(|slot| slot.0 == label) {
            for (index, part) in self.request.parts[span.clone()].iter_mut().enumerate() {
                let runs_tasks = match kind {
                    Some(kind) => matches!(&part.kind, PartKind::Resource(name) if name == kind),
                    None => index == 0,
                };
                if runs_tasks {
                    if part.slot.get_or_insert_with(|| slot_name.to_owned()) != slot_name {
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

/// Reads a `count`: a number, a string such as `2-8`, or a mapping with `min` and `max`.
fn read_count(node: &Node<'_>) -> Result<Count, SyntaxError> {
    match (&node.value, node.as_whole()) {
        (_, Some(count)) => node.locate(Count::exactly(count).check()),
        _ if node.is_null() => Err(node.expected("count", "a number or a range")),
        (Value::Map(_), _) => read_range(node),
        (Value::Plain(text) | Value::Quoted(text), _) => node.locate(Count::parse(text)),
        (Value::List(_), _) => Err(node.error("`count` cannot be a list; quote it, as in \"[4,9,16]\"")),
    }
}

/// Reads a `count` that is written as a mapping.
fn read_range(node: &Node<'_>) -> Result<Count, SyntaxError> {
    let [min, max, operator, operand] = node.fields("count", ["min", "max", "operator", "operand"])?;
    let min = min.required()?.whole("min")?;
    let max = max.node.map(|max| max.whole("max")).transpose()?;
    let increment = match (operator.node, operand.node) {
        (None, None) => Increment::Add(1),
        // The text of RFC 14 allows an operator without a `max`, but its schema and Fluxion do not.
        (Some(_), Some(_)) if max.is_none() => {
            return Err(node.error("`operator` needs a `max`; for no limit, write a string like \"2+:2:*\""));
        }
        (Some(operator), Some(operand)) => {
            operator.locate(Increment::new(operator.text("operator")?, operand.whole("operand")?))?
        }
        _ => return Err(node.error("`operator` and `operand` go together; give both or neither")),
    };
    node.locate(Count { min, max: max.unwrap_or(u64::MAX), increment }.check())
}
