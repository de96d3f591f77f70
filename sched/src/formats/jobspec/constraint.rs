//! Reads a jobspec's `constraints`, which are nested objects of operators (Flux RFC 31).

use super::tree::Node;
use crate::request::Constraint;
use crate::request::constraint::{ConstraintBuilder, ConstraintOp};
use crate::text::{SyntaxError, idset};

pub(super) fn read(node: &Node<'_>) -> Result<Constraint, SyntaxError> {
    let mut builder = ConstraintBuilder::default();
    read_object(&mut builder, node)?;
    Ok(builder.finish())
}

/// Reads one constraint object. If it has several operators, a node must meet them all.
fn read_object(builder: &mut ConstraintBuilder, node: &Node<'_>) -> Result<(), SyntaxError> {
    let operators = ["properties", "hostlist", "ranks", "and", "or", "not"];
    let mut operands = 0;
    for field in node.fields("a constraint", operators)? {
        if let Some(values) = field.node {
            read_operator(builder, field.name, values)?;
            operands += 1;
        }
    }
    node.locate(builder.push(ConstraintOp::All(operands)))
}

/// Reads one operator and its list of values, and appends the operations for it to `builder`.
fn read_operator(builder: &mut ConstraintBuilder, name: &str, node: &Node<'_>) -> Result<(), SyntaxError> {
    let values = node.list(name)?;
    let count = values.len() as u32;
    let op = match name {
        "properties" => {
            for value in values {
                value.locate(builder.property(value.text(name)?))?;
            }
            ConstraintOp::All(count)
        }
        // The hostlists are joined into one operation, so a long list of them counts once toward the limit.
        "hostlist" => {
            let mut lists = Vec::new();
            for value in values {
                let list = value.text(name)?;
                value.locate(builder.count_hosts(list))?;
                lists.push(list);
            }
            ConstraintOp::Hosts(lists.join(","))
        }
        "ranks" => {
            let mut ranges = Vec::new();
            for value in values {
                ranges.append(&mut value.locate(idset::ranges(value.text(name)?))?);
            }
            ranges.sort_unstable_by_key(|range| *range.start());
            ConstraintOp::Ranks(idset::compress_ranges(ranges))
        }
        _ => {
            for value in values {
                read_object(builder, value)?;
            }
            // RFC 31 makes an empty `or` true, like an empty `and`.
            if name == "or" && count > 0 { ConstraintOp::Any(count) } else { ConstraintOp::All(count) }
        }
    };
    node.locate(builder.push(op))?;
    if name == "not" { node.locate(builder.push(ConstraintOp::Not)) } else { Ok(()) }
}
