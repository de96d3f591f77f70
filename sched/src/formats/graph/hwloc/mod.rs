//! hwloc's XML, versions 1 to 3: one machine, as Fluxion models it.
//!
//! A cluster differs from Fluxion in three ways: a core is a leaf, the node has its NUMA domains' memory, and a card
//! is one GPU however many drivers list it.

mod bitmap;
mod devices;
mod topology;

use roxmltree::Node;

use self::topology::{Object, Topology, Type, number};
use super::builder::{GraphBuilder, GraphError, VertexInfo};
use super::xml_elements::mistake;
use super::{CONTAINMENT, ReadOptions, host_number};
use crate::graph::{Inventory, NewVertex, VertexId, split_name};
use crate::text::ParseError;
use crate::text::units::MIB;

/// The machine comes right after the cluster.
const NODE: VertexId = VertexId(1);

pub(super) fn read<'a>(root: Node<'a, 'a>, options: &ReadOptions) -> Result<Inventory, ParseError> {
    let topology = Topology::read(root)?;
    let allowlist = &options.allowlist;
    let cards = devices::number_cards(&topology);
    let has_cores = topology.objects.iter().any(|object| object.kind == Type::Core);
    let mut memory = 0u64;
    let mut builder = GraphBuilder::default();
    let cluster = builder.add(&plain("cluster"), 0, -1, 1)?;
    let mut places = vec![root];
    let mut stack = vec![(0, cluster)];
    while let Some((object, mut parent)) = stack.pop() {
        let object = &topology.objects[object];
        // Caches share a type, and are listed by name.
        let listed = |traits: &VertexInfo| {
            let word = if traits.kind == "cache" { &traits.stem } else { &traits.kind };
            allowlist.is_empty() || allowlist.contains(word)
        };
        if object.kind == Type::Numa {
            let bytes = number(object.element, "local_memory").and_then(|bytes| u64::try_from(bytes).ok());
            memory = memory.saturating_add(bytes.unwrap_or(0));
        }
        let found = match (object.kind, resource(&topology, object)) {
            (_, found) if !options.is_for_cluster => found,
            // Some virtual machines show threads and no cores.
            (Type::Pu, _) => (!has_cores).then(|| (plain("core"), object.index)),
            (Type::Device, found) => match cards.get(&object.element.id().get()) {
                Some(&id) => Some((plain("gpu"), id)),
                None => found.filter(|(traits, _)| traits.kind != "gpu"),
            },
            (_, found) => found,
        };
        if let Some((traits, id)) = found.filter(|(traits, _)| traits.size > 0 && listed(traits)) {
            let position = builder.add(&traits, id, if object.kind == Type::Machine { 0 } else { -1 }, 1)?;
            builder.link(parent, position)?;
            places.push(object.element);
            parent = position;
        }
        stack.extend(object.children.iter().rev().map(|&child| (child, parent)));
    }
    let mut inventory = builder
        .inventory(CONTAINMENT)
        .map_err(|GraphError(position, why)| mistake(places[position.unwrap_or(0) as usize], why))?;
    if options.is_for_cluster && topology.host_name().is_some() && memory >= MIB {
        inventory.push(Some(NODE), NewVertex::pool_of_bytes("memory", memory / MIB * MIB, 0))?;
    }
    Ok(inventory)
}

fn plain(kind: &str) -> VertexInfo {
    VertexInfo {
        kind: kind.into(),
        stem: kind.into(),
        numbered: true,
        size: 1,
        required: true,
        ..VertexInfo::default()
    }
}

/// What an object stands for, if anything, and its id.
fn resource(topology: &Topology<'_>, object: &Object<'_>) -> Option<(VertexInfo, i64)> {
    let traits = match object.kind {
        Type::Machine => {
            let name = topology.host_name()?;
            let id = host_number(name).unwrap_or(-1);
            let (stem, numbered) = split_name(name, id);
            return Some((VertexInfo { stem: stem.into(), numbered, ..plain("node") }, id));
        }
        Type::Group(..) => plain("group"),
        Type::Numa => plain("numanode"),
        Type::Package => plain("socket"),
        Type::Core => plain("core"),
        Type::Pu => plain("pu"),
        Type::Cache { level: level @ 1..=3, instruction: false } => {
            let size = u64::try_from(number(object.element, "cache_size")?).ok()? / 1024;
            VertexInfo { stem: format!("L{level}cache"), size, ..plain("cache") }
        }
        Type::Device => return devices::resource(topology, object),
        _ => return None,
    };
    Some((traits, object.index))
}
