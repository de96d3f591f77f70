//! Files that list some of a machine's resources: parts of JGF graphs, and R documents.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::Deserialize;

use crate::graph::{Graph, ResourceUnits, Sharing, VertexId};
use crate::text;
use crate::text::{ParseError, idset};

type Ids = Vec<RangeInclusive<u64>>;

#[derive(Debug)]
pub struct Listing(Contents);

#[derive(Debug)]
enum Contents {
    /// In shorthand, an exclusive vertex stands for all that is in it.
    Vertices { listed: Vec<Metadata>, shorthand: bool },
    /// Ranks, each with its children's ids by kind.
    Ranks(Vec<(Ids, BTreeMap<String, String>)>),
}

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

#[derive(Debug, Deserialize)]
struct Metadata {
    paths: BTreeMap<String, String>,
    rank: Option<i64>,
    #[serde(default)]
    exclusive: bool,
}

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

/// Joins neighbours, which some writers list one by one.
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
        let ranked = document.execution.entries.into_iter().filter(|entry| entry.rank != "-1");
        Ok(Self(Contents::Ranks(
            ranked
                .map(|entry| Ok((joined(idset::ranges(&entry.rank)?), entry.children)))
                .collect::<Result<_, String>>()?,
        )))
    }

    /// Whether it describes its resources from this graph's root.
    pub(super) fn is_rooted(&self, graph: &Graph, subsystem: &str) -> bool {
        let Contents::Vertices { listed, .. } = &self.0 else { return true };
        let root = graph.path(VertexId::ROOT);
        listed.iter().any(|vertex| vertex.paths.get(subsystem) == Some(&root))
    }

    /// What a job that was given this listing holds.
    pub(super) fn resources(&self, graph: &Graph, subsystem: &str) -> Result<Vec<ResourceUnits>, String> {
        let mut resources = Vec::new();
        match &self.0 {
            Contents::Vertices { listed, shorthand } => {
                for (units, _) in
                    find_all(graph, listed, subsystem)?.into_iter().filter(|(_, exclusive)| *exclusive)
                {
                    resources.push(units);
                    resources.extend(
                        graph
                            .subtree(units.vertex)
                            .skip(1)
                            .take_while(|_| *shorthand)
                            .map(|below| graph.all_of(below)),
                    );
                }
            }
            Contents::Ranks(entries) => {
                for (range, children) in entries
                    .iter()
                    .flat_map(|(ranks, children)| ranks.iter().map(move |range| (range, children)))
                {
                    hosts(graph, range)?
                        .try_for_each(|host| take_children(graph, host, children, &mut resources))?;
                }
            }
        }
        graph.normalize(&mut resources);
        Ok(resources)
    }

    /// The share of each vertex that releasing this listing gives up. A rank goes whole, whatever children are listed.
    pub(super) fn leaving<'a>(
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

fn hosts(graph: &Graph, ranks: &RangeInclusive<u64>) -> Result<impl Iterator<Item = VertexId>, String> {
    if graph.has_ranks(ranks.clone()) {
        Ok(graph.hosts_ranked(ranks.clone()))
    } else {
        Err(format!("the graph lacks some of the ranks {} to {}", ranks.start(), ranks.end()))
    }
}

/// Each listed vertex, and whether it is exclusive. It must have the rank that it is listed with.
fn find_all(
    graph: &Graph,
    listed: &[Metadata],
    subsystem: &str,
) -> Result<Vec<(ResourceUnits, bool)>, String> {
    let find = |vertex: &Metadata, path: &String| {
        let found = graph
            .lookup_all(path)
            .into_iter()
            .find(|units| vertex.rank.is_none_or(|rank| rank == graph[units.vertex].rank));
        Ok((
            found.ok_or_else(|| format!("the graph has no {path} of rank {}", vertex.rank.unwrap_or(-1)))?,
            vertex.exclusive,
        ))
    };
    listed.iter().filter_map(|vertex| Some(find(vertex, vertex.paths.get(subsystem)?))).collect()
}

/// A rank with all of its leaves listed is held whole.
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
        for &id in leaves.iter().filter(|&&id| graph.kind_name(graph[id].kind) == kind) {
            let vertex = &graph[id];
            let is_listed = |member: &u32| {
                u64::try_from(vertex.id).is_ok_and(|first| contains(&ids, first + u64::from(*member)))
            };
            let members = vertex
                .members(vertex.everything())
                .filter(is_listed)
                .fold(0u64, |share, member| share | 1 << member);
            let share =
                if vertex.sharing == Sharing::Pool && members != 0 { vertex.everything() } else { members };
            found += u128::from(members.count_ones());
            whole += usize::from(share == vertex.everything());
            resources.extend((share != 0).then_some(ResourceUnits { vertex: id, units: share }));
        }
        if found < ids.iter().map(|range| u128::from(range.end() - range.start()) + 1).sum() {
            return Err(format!("{} lacks some of {kind} {text}", graph[host].name()));
        }
    }
    resources.extend((whole == leaves.len()).then(|| graph.all_of(host)));
    Ok(())
}
