//! Reads hwloc's XML, versions 1 to 3, which describes the hardware of one node.
//!
//! By default the graph is the one that Fluxion builds. With [`ReadOptions::is_for_cluster`] it differs in
//! three ways: a core is a leaf, the node has a pool with the memory of its NUMA domains, and a card is one
//! GPU however many drivers list it.
//!
//! `topology.rs` loads the objects as the hwloc library would, and this file turns them into resources.
//! `devices.rs` handles disks and GPUs, and `bitmap.rs` parses sets of processors.

mod bitmap;
mod devices;
mod topology;

use roxmltree::Node;

use self::topology::{Object, Topology, Type, number};
use super::builder::{GraphBuilder, GraphError, VertexInfo};
use super::xml_elements::error_at;
use super::{CONTAINMENT, ReadOptions, host_number};
use crate::graph::{Inventory, NewVertex, VertexId, split_name};
use crate::text::ParseError;
use crate::text::units::MIB;

/// The node's vertex, which is the first after the cluster's.
const NODE: VertexId = VertexId(1);

pub(super) fn read<'a>(root: Node<'a, 'a>, options: &ReadOptions) -> Result<Inventory, ParseError> {
    let topology = Topology::read(root)?;
    let allowlist = &options.allowlist;
    let cards = devices::number_cards(&topology);
    let has_cores = topology.objects.iter().any(|object| object.kind == Type::Core);
    let mut memory = 0u64;
    let mut builder = GraphBuilder::default();
    let cluster = builder.add(&named_by_type("cluster"), 0, -1, 1)?;
    // The XML element of each resource, by its position in the builder, for error messages.
    let mut elements = vec![root];
    let mut stack = vec![(0, cluster)];
    while let Some((object, mut parent)) = stack.pop() {
        let object = &topology.objects[object];
        // All caches have the type `cache`, so the allowlist names them by level, as in `L2cache`.
        let listed = |info: &VertexInfo| {
            let word = if info.kind == "cache" { &info.stem } else { &info.kind };
            allowlist.is_empty() || allowlist.contains(word)
        };
        if object.kind == Type::Numa {
            let bytes = number(object.element, "local_memory").and_then(|bytes| u64::try_from(bytes).ok());
            memory = memory.saturating_add(bytes.unwrap_or(0));
        }
        let found = match (object.kind, resource(&topology, object)) {
            (_, found) if !options.is_for_cluster => found,
            // Some virtual machines list hardware threads but no cores. Each thread then counts as a core.
            (Type::Pu, _) if !has_cores => Some((named_by_type("core"), object.index)),
            (Type::Pu, _) => None,
            (Type::Device, found) => match cards.get(&object.element.id().get()) {
                Some(&id) => Some((named_by_type("gpu"), id)),
                None => found.filter(|(info, _)| info.kind != "gpu"),
            },
            (_, found) => found,
        };
        if let Some((info, id)) = found.filter(|(info, _)| info.size > 0 && listed(info)) {
            let rank = if object.kind == Type::Machine { 0 } else { -1 };
            let position = builder.add(&info, id, rank, 1)?;
            builder.link(parent, position)?;
            elements.push(object.element);
            parent = position;
        }
        stack.extend(object.children.iter().rev().map(|&child| (child, parent)));
    }
    let mut inventory = builder
        .inventory(CONTAINMENT)
        .map_err(|GraphError(position, why)| error_at(elements[position.unwrap_or(0) as usize], why))?;
    if options.is_for_cluster && topology.host_name().is_some() && memory >= MIB {
        inventory.push(Some(NODE), NewVertex::pool_of_bytes("memory", memory / MIB * MIB, 0))?;
    }
    Ok(inventory)
}

/// A resource of size 1 that is named by its type and its id, such as `core3`.
fn named_by_type(kind: &str) -> VertexInfo {
    VertexInfo {
        kind: kind.into(),
        stem: kind.into(),
        numbered: true,
        size: 1,
        required: true,
        ..VertexInfo::default()
    }
}

/// The resource that Fluxion makes of an object, with its id, or `None` if Fluxion ignores the object.
fn resource(topology: &Topology<'_>, object: &Object<'_>) -> Option<(VertexInfo, i64)> {
    let info = match object.kind {
        Type::Machine => {
            let name = topology.host_name()?;
            let id = host_number(name).unwrap_or(-1);
            let (stem, numbered) = split_name(name, id);
            return Some((VertexInfo { stem: stem.into(), numbered, ..named_by_type("node") }, id));
        }
        Type::Group(..) => named_by_type("group"),
        Type::Numa => named_by_type("numanode"),
        Type::Package => named_by_type("socket"),
        Type::Core => named_by_type("core"),
        Type::Pu => named_by_type("pu"),
        Type::Cache { level: level @ 1..=3, instruction: false } => {
            let size = u64::try_from(number(object.element, "cache_size")?).ok()? / 1024;
            VertexInfo { stem: format!("L{level}cache"), size, ..named_by_type("cache") }
        }
        Type::Device => return devices::resource(topology, object),
        _ => return None,
    };
    Some((info, object.index))
}
