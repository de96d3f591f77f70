//! hwloc's XML, versions 1 and 2: one machine, as Fluxion models it.

mod bitmap;
mod topology;

use roxmltree::Node;

use self::topology::{Object, Topology, Type, info, number};
use super::forest::{Flaw, Forest, Traits};
use super::xml::mistake;
use super::{CONTAINMENT, host_number, whole_number};
use crate::graph::Inventory;
use crate::graph::inventory::split_name;
use crate::text::ParseError;

/// Values of `osdev_type`.
const DISK: i64 = 0;
const DISPLAY: i64 = 1;
const COPROCESSOR: i64 = 5;

pub(super) fn read<'a>(root: Node<'a, 'a>, allowlist: &[String]) -> Result<Inventory, ParseError> {
    let topology = Topology::read(root)?;
    let mut forest = Forest::default();
    let cluster = forest.add(&plain("cluster"), 0, -1, 1)?;
    let mut places = vec![root];
    let mut stack = vec![(0, cluster)];
    while let Some((object, mut parent)) = stack.pop() {
        let object = &topology.objects[object];
        // Caches share a type, and are listed by name.
        let listed = |traits: &Traits| {
            let word = if traits.kind == "cache" { &traits.stem } else { &traits.kind };
            allowlist.is_empty() || allowlist.contains(word)
        };
        if let Some((traits, id)) = resource(object).filter(|(traits, _)| traits.size > 0 && listed(traits)) {
            let position = forest.add(&traits, id, if object.kind == Type::Machine { 0 } else { -1 }, 1)?;
            forest.link(parent, position)?;
            places.push(object.element);
            parent = position;
        }
        stack.extend(object.children.iter().rev().map(|&child| (child, parent)));
    }
    forest
        .inventory(CONTAINMENT)
        .map_err(|Flaw(position, why)| mistake(places[position.unwrap_or(0) as usize], why))
}

fn plain(kind: &str) -> Traits {
    Traits {
        kind: kind.into(),
        stem: kind.into(),
        numbered: true,
        size: 1,
        required: true,
        ..Traits::default()
    }
}

/// What an object stands for, if anything, and its id.
fn resource(object: &Object<'_>) -> Option<(Traits, i64)> {
    let traits = match object.kind {
        Type::Machine => {
            let name = info(object.element, "HostName")?;
            let id = host_number(name).unwrap_or(-1);
            let (stem, numbered) = split_name(name, id);
            return Some((Traits { stem: stem.into(), numbered, ..plain("node") }, id));
        }
        Type::Group(..) => plain("group"),
        Type::Numa => plain("numanode"),
        Type::Package => plain("socket"),
        Type::Core => plain("core"),
        Type::Pu => plain("pu"),
        Type::Cache { level: level @ 1..=3, instruction: false } => {
            let size = u64::try_from(number(object.element, "cache_size")?).ok()? / 1024;
            Traits { stem: format!("L{level}cache"), size, ..plain("cache") }
        }
        Type::Device => return device(object),
        _ => return None,
    };
    Some((traits, object.index))
}

fn device(object: &Object<'_>) -> Option<(Traits, i64)> {
    let name = object.element.attribute("name").unwrap_or_default();
    match number(object.element, "osdev_type")? {
        DISK => {
            // From kB to GB.
            let size = u64::try_from(whole_number(info(object.element, "Size")?)?).ok()? / 1_000_000;
            let device = info(object.element, "LinuxDeviceID").unwrap_or("-1");
            let properties = vec![("LinuxDeviceID".into(), device.into())];
            Some((Traits { size, properties, ..plain("storage") }, object.index))
        }
        kind if kind == COPROCESSOR || (kind == DISPLAY && name.starts_with("rsmi")) => {
            // The number in `cuda1`, `rsmi1` or `opencl0d1` is the one that a job's runtime knows.
            let named = ["cuda", "rsmi", "opencl"].iter().any(|driver| name.starts_with(driver));
            Some((plain("gpu"), host_number(name).filter(|_| named).unwrap_or(object.index)))
        }
        _ => None,
    }
}
