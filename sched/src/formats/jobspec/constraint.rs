//! A jobspec's `constraints`, in the JSON form of Flux RFC 31.

use super::tree::Node;
use crate::request::Constraint;
use crate::request::constraint::{ConstraintBuilder, ConstraintOp};
use crate::text::{SyntaxError, idset};

pub(super) fn read(node: &Node<'_>) -> Result<Constraint, SyntaxError> {
    let mut builder = ConstraintBuilder::default();
    read_object(&mut builder, node)?;
    Ok(builder.finish())
}

/// Reads the RFC's JSON form. Several operators in one object must all hold.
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

fn read_operator(builder: &mut ConstraintBuilder, name: &str, node: &Node<'_>) -> Result<(), SyntaxError> {
    let values = node.list(name)?;
    let count = values.len() as u32;
    let interval = match name {
        "properties" => {
            values.iter().try_for_each(|value| value.locate(builder.property(value.text(name)?)))?;
            ConstraintOp::All(count)
        }
        // However many lists or sets there are, they make one term.
        "hostlist" => {
            values.iter().try_for_each(|value| value.locate(builder.count_hosts(value.text(name)?)))?;
            let lists: Vec<_> = values.iter().map(|value| value.text(name)).collect::<Result<_, _>>()?;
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
            for value in values.iter() {
                read_object(builder, value)?;
            }
            // The RFC makes an empty `or` true, like an empty `and`.
            if name == "or" && count > 0 { ConstraintOp::Any(count) } else { ConstraintOp::All(count) }
        }
    };
    node.locate(builder.push(interval))?;
    if name == "not" { node.locate(builder.push(ConstraintOp::Not)) } else { Ok(()) }
}
