//! A jobspec's `constraints`, in the JSON form of Flux RFC 31.

use super::tree::Node;
use crate::request::Constraint;
use crate::request::constraint::{Builder, Term};
use crate::text::{Mistake, idset};

pub(super) fn read(node: &Node<'_>) -> Result<Constraint, Mistake> {
    let mut builder = Builder::default();
    read_object(&mut builder, node)?;
    Ok(builder.finish())
}

/// Reads the RFC's JSON form. Several operators in one object must all hold.
fn read_object(builder: &mut Builder, node: &Node<'_>) -> Result<(), Mistake> {
    let operators = ["properties", "hostlist", "ranks", "and", "or", "not"];
    let mut operands = 0;
    for field in node.fields("a constraint", operators)? {
        if let Some(values) = field.node {
            read_operator(builder, field.name, values)?;
            operands += 1;
        }
    }
    node.locate(builder.push(Term::All(operands)))
}

fn read_operator(builder: &mut Builder, name: &str, node: &Node<'_>) -> Result<(), Mistake> {
    let values = node.list(name)?;
    let count = values.len() as u32;
    let term = match name {
        "properties" => {
            values.iter().try_for_each(|value| value.locate(builder.property(value.text(name)?)))?;
            Term::All(count)
        }
        // However many lists or sets there are, they make one term.
        "hostlist" => {
            values.iter().try_for_each(|value| value.locate(builder.count_hosts(value.text(name)?)))?;
            let lists: Vec<_> = values.iter().map(|value| value.text(name)).collect::<Result<_, _>>()?;
            Term::Hosts(lists.join(","))
        }
        "ranks" => {
            let mut ranges = Vec::new();
            for value in values {
                ranges.append(&mut value.locate(idset::ranges(value.text(name)?))?);
            }
            ranges.sort_unstable_by_key(|range| *range.start());
            Term::Ranks(idset::compress_ranges(ranges))
        }
        _ => {
            values.iter().try_for_each(|value| read_object(builder, value))?;
            // The RFC makes an empty `or` true, like an empty `and`.
            if name == "or" && count > 0 { Term::Any(count) } else { Term::All(count) }
        }
    };
    node.locate(builder.push(term))?;
    if name == "not" { node.locate(builder.push(Term::Not)) } else { Ok(()) }
}
