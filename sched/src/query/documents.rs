//! Reads the files that list some of a machine's resources, for the commands that book or release them. Such
//! a file is part of a JGF graph, or an R document (Flux's RFC 20).

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::Deserialize;

use crate::graph::{Graph, ResourceUnits, Sharing, VertexId};
use crate::text;
use crate::text::{ParseError, idset};

/// A set of ranks or of resource ids, as ranges.
type Ids = Vec<RangeInclusive<u64>>;

/// The resources that a JGF or R file lists, before they are looked up in a graph.
#[derive(Debug)]
pub struct Listing(Contents);

#[derive(Debug)]
enum Contents {
    /// The vertices of a JGF file. If `shorthand` is set, an exclusive vertex also stands for everything
    /// beneath it.
    Vertices { listed: Vec<Metadata>, shorthand: bool },
    /// The entries of an R document. Each has some ranks, and an idset of their children for each resource
    /// type.
    Ranks(Vec<(Ids, BTreeMap<String, String>)>),
}

/// The part of a JGF file that is read. The graph may also be inside the `scheduling` key of an R document.
#[derive(Deserialize)]
struct Jgf {
    graph: Option<Nodes>,
    scheduling: Option<Box<Jgf>>,
    writer: Option<String>,
}

#[derive(Deserialize)]
struct Nodes {
    nodes: Vec<Node>,
}

#[derive(Deserialize)]
struct Node {
    metadata: Metadata,
}

/// What a JGF file says about one vertex.
#[derive(Debug, Deserialize)]
struct Metadata {
    /// The vertex's path in each subsystem.
    paths: BTreeMap<String, String>,
    rank: Option<i64>,
    #[serde(default)]
    exclusive: bool,
}

/// The part of an R document that is read.
#[derive(Deserialize)]
struct R {
    execution: Execution,
}

#[derive(Deserialize)]
struct Execution {
    #[serde(rename = "R_lite")]
    entries: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    rank: String,
    #[serde(default)]
    children: BTreeMap<String, String>,
}

fn contains(ids: &Ids, id: u64) -> bool {
    ids.iter().any(|range| range.contains(&id))
}

/// Merges adjacent ranges, since some programs list consecutive ids one by one.
fn joined(mut ids: Ids) -> Ids {
    ids.dedup_by(|next, kept| {
        let adjoins = *next.start() == kept.end() + 1;
        if adjoins {
            *kept = *kept.start()..=*next.end();
        }
        adjoins
    });
    ids
}

impl Listing {
    pub fn from_jgf(bytes: &[u8], shorthand: bool) -> Result<Self, ParseError> {
        let mut jgf: Jgf = serde_json::from_str(&text::decode(bytes)?)?;
        jgf = jgf.scheduling.take().map_or(jgf, |inner| *inner);
        let nodes = jgf.graph.ok_or_else(|| "there is no `graph` key".to_owned())?.nodes;
        let shorthand = shorthand || jgf.writer.is_some_and(|writer| writer.ends_with("shorthand"));
        Ok(Self(Contents::Vertices {
            listed: nodes.into_iter().map(|node| node.metadata).collect(),
            shorthand,
        }))
    }

    pub fn from_rv1(bytes: &[u8]) -> Result<Self, ParseError> {
        let document: R = serde_json::from_str(&text::decode(bytes)?)?;
        let mut entries = Vec::new();
        for entry in document.execution.entries {
            if entry.rank != "-1" {
                entries.push((joined(idset::ranges(&entry.rank)?), entry.children));
            }
        }
        Ok(Self(Contents::Ranks(entries)))
    }

    /// Whether the listing includes this graph's root in a subsystem. It is always true of an R document.
    pub(super) fn is_rooted(&self, graph: &Graph, subsystem: &str) -> bool {
        let Contents::Vertices { listed, .. } = &self.0 else { return true };
        let root = graph.path(VertexId::ROOT);
        listed.iter().any(|vertex| vertex.paths.get(subsystem) == Some(&root))
    }

    /// The normalized resources that a job with this listing is granted.
    pub(super) fn resources(&self, graph: &Graph, subsystem: &str) -> Result<Vec<ResourceUnits>, String> {
        let mut resources = Vec::new();
        match &self.0 {
            Contents::Vertices { listed, shorthand } => {
                for (units, is_exclusive) in find_all(graph, listed, subsystem)? {
                    if !is_exclusive {
                        continue;
                    }
                    resources.push(units);
                    if *shorthand {
                        resources
                            .extend(graph.subtree(units.vertex).skip(1).map(|below| graph.all_of(below)));
                    }
                }
            }
            Contents::Ranks(entries) => {
                for (ranks, children) in entries {
                    for range in ranks {
                        for host in hosts(graph, range)? {
                            take_children(graph, host, children, &mut resources)?;
                        }
                    }
                }
            }
        }
        graph.normalize(&mut resources);
        Ok(resources)
    }

    /// Returns a function that gives, for each vertex, the units that releasing this listing gives up. A rank
    /// is released whole, whichever of its children are listed.
    pub(super) fn released_units<'a>(
        &'a self,
        graph: &'a Graph,
        subsystem: &str,
    ) -> Result<impl Fn(VertexId) -> u64 + use<'a>, String> {
        let mut named = BTreeMap::<VertexId, u64>::new();
        if let Contents::Vertices { listed, .. } = &self.0 {
            for (units, _) in find_all(graph, listed, subsystem)? {
                *named.entry(units.vertex).or_default() |= units.units;
            }
        }
        if let Contents::Ranks(entries) = &self.0 {
            if entries.is_empty() {
                return Err("it names no rank; what has none is released by `cancel`".into());
            }
            for range in entries.iter().flat_map(|(ranks, _)| ranks) {
                hosts(graph, range).map(drop)?;
            }
        }
        Ok(move |vertex| match &self.0 {
            Contents::Vertices { .. } => named.get(&vertex).copied().unwrap_or(0),
            Contents::Ranks(entries) => match graph.rank_of(vertex) {
                Some(rank) if entries.iter().any(|(ranks, _)| contains(ranks, rank)) => u64::MAX,
                _ => 0,
            },
        })
    }
}

/// The hosts that have a range of ranks. It is an error if any of the ranks is missing.
fn hosts(graph: &Graph, ranks: &RangeInclusive<u64>) -> Result<impl Iterator<Item = VertexId>, String> {
    if graph.has_ranks(ranks.clone()) {
        Ok(graph.hosts_ranked(ranks.clone()))
    } else {
        Err(format!("the graph lacks some of the ranks {} to {}", ranks.start(), ranks.end()))
    }
}

/// Looks up each listed vertex that has a path in the subsystem, and returns it with whether it is exclusive.
/// A vertex that is listed with a rank must have that rank in the graph.
fn find_all(
    graph: &Graph,
    listed: &[Metadata],
    subsystem: &str,
) -> Result<Vec<(ResourceUnits, bool)>, String> {
    let mut all = Vec::new();
    for vertex in listed {
        let Some(path) = vertex.paths.get(subsystem) else { continue };
        let has_rank =
            |units: &ResourceUnits| vertex.rank.is_none_or(|rank| rank == graph[units.vertex].rank);
        let Some(units) = graph.lookup_all(path).into_iter().find(has_rank) else {
            return Err(format!("the graph has no {path} of rank {}", vertex.rank.unwrap_or(-1)));
        };
        all.push((units, vertex.exclusive));
    }
    Ok(all)
}

/// Adds the listed children of a host to `resources`. If all of the host's leaves are listed, the host itself
/// is added too.
fn take_children(
    graph: &Graph,
    host: VertexId,
    children: &BTreeMap<String, String>,
    resources: &mut Vec<ResourceUnits>,
) -> Result<(), String> {
    let leaves: Vec<VertexId> =
        graph.subtree(host).filter(|&id| graph[id].sharing != Sharing::Branch).collect();
    let mut whole = 0;
    for (kind, text) in children {
        let ids = idset::ranges(text)?;
        let mut found = 0;
        for &id in leaves.iter().filter(|&&id| graph.type_name(graph[id].kind) == kind) {
            let vertex = &graph[id];
            let is_listed = |offset: &u32| {
                u64::try_from(vertex.id).is_ok_and(|first| contains(&ids, first + u64::from(*offset)))
            };
            let bits = vertex
                .offsets(vertex.everything())
                .filter(is_listed)
                .fold(0u64, |units, offset| units | 1 << offset);
            let units = if vertex.sharing == Sharing::Pool && bits != 0 { vertex.everything() } else { bits };
            found += u128::from(bits.count_ones());
            whole += usize::from(units == vertex.everything());
            if units != 0 {
                resources.push(ResourceUnits { vertex: id, units });
            }
        }
        if found < ids.iter().map(|range| u128::from(range.end() - range.start()) + 1).sum() {
            return Err(format!("{} lacks some of {kind} {text}", graph[host].name()));
        }
    }
    if whole == leaves.len() {
        resources.push(graph.all_of(host));
    }
    Ok(())
}
