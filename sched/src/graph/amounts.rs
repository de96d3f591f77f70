//! Amounts of resources by type: the measure of job sizes, limits and fair share.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Graph, ResourceType, ResourceUnits, Sharing, VertexId};
use crate::text::{spelling, units};

/// An amount, in base units, for each of some resource types, sorted by type. When it is used as a limit, it
/// bounds only the types that it lists.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Amounts(SmallVec<[(ResourceType, u64); 3]>);

type Vertices = SmallVec<[VertexId; 16]>;

impl Amounts {
    /// Measures a normalized list of granted resources: the leaves that they keep from other jobs, and the
    /// number of nodes that they touch. A branch counts with all the leaves and nodes beneath it.
    pub(crate) fn of(graph: &Graph, resources: &[ResourceUnits]) -> Self {
        let is_branch = |vertex: &VertexId| graph[*vertex].sharing == Sharing::Branch;
        let mut branches = Vertices::from_iter(resources.iter().map(|units| units.vertex).filter(is_branch));
        branches.sort_unstable();
        let mut totals = SmallVec::<[u64; 8]>::from_elem(0, graph.resource_types().len());
        let mut amounts = Self::default();
        let mut nodes = Vertices::new();
        let mut last_branch = None;
        for &ResourceUnits { vertex, units } in resources {
            // A vertex beneath a granted branch is counted in that branch's totals. It mostly follows its parent.
            let is_granted = |above| Some(above) == last_branch || branches.binary_search(&above).is_ok();
            if graph.ancestors(vertex).skip(1).any(is_granted) {
                continue;
            }
            if let Some(node) = graph.node_of(vertex) {
                nodes.push(node);
            }
            if is_branch(&vertex) {
                last_branch = Some(vertex);
                for (total, amount) in totals.iter_mut().zip(graph.totals(vertex)) {
                    *total = total.saturating_add(*amount);
                }
            } else {
                amounts.put_units(graph, ResourceUnits { vertex, units });
            }
        }
        for (kind, &total) in graph.resource_types().zip(&totals).filter(|(_, total)| **total > 0) {
            if !graph.facts(kind).only_branches || Some(kind) == graph.node_type || graph.is_gpu_type(kind) {
                amounts.put(kind, total);
            }
        }
        nodes.sort_unstable();
        nodes.dedup();
        if let Some(kind) = graph.node_type {
            amounts.put(kind, nodes.len() as u64);
        }
        amounts
    }

    pub(crate) fn one(kind: ResourceType, amount: u64) -> Self {
        Self(smallvec::smallvec![(kind, amount)])
    }

    /// Parses a list such as `core=64,gpu=8,memory=1T`.
    pub(crate) fn parse(graph: &Graph, text: &str) -> Result<Self, String> {
        let mut amounts = Self::default();
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let (name, amount) = item
                .split_once('=')
                .ok_or_else(|| format!("`{item}` is not an amount; write it like core=64,gpu=8,memory=1T"))?;
            let kind = graph.type_as_typed(name.trim())?;
            let Err(position) = amounts.find(kind) else { return Err(format!("`{name}` is given twice")) };
            amounts.0.insert(position, (kind, base_units(graph, kind, amount.trim())?));
        }
        Ok(amounts)
    }

    /// The position of a type in the list, or else the position at which to insert it.
    fn find(&self, kind: ResourceType) -> Result<usize, usize> {
        self.0.binary_search_by_key(&kind, |(kind, _)| *kind)
    }

    pub fn get(&self, kind: ResourceType) -> u64 {
        self.find(kind).map_or(0, |position| self.0[position].1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (ResourceType, u64)> {
        self.0.iter().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds to the amount of one type.
    pub(crate) fn put(&mut self, kind: ResourceType, amount: u64) {
        match self.find(kind) {
            Ok(position) => self.0[position].1 = self.0[position].1.saturating_add(amount),
            Err(position) if amount > 0 => self.0.insert(position, (kind, amount)),
            Err(_) => {}
        }
    }

    /// Adds some leaves, or part of a pool. GPUs are counted under their type too.
    pub(crate) fn put_units(&mut self, graph: &Graph, ResourceUnits { vertex, units }: ResourceUnits) {
        let amount = graph[vertex].amount(units);
        self.put(graph[vertex].kind, amount);
        if let Some(gpu_type) = graph.gpu_type(vertex) {
            self.put(gpu_type, amount);
        }
    }

    /// The amounts of everything beneath a branch.
    pub fn beneath(graph: &Graph, branch: VertexId) -> Self {
        let mut amounts = Self::default();
        for kind in graph.resource_types() {
            amounts.put(kind, graph.totals(branch)[kind.index()]);
        }
        amounts
    }

    pub(crate) fn retain(&mut self, keep: impl Fn(ResourceType) -> bool) {
        self.0.retain(|(kind, _)| keep(*kind));
    }

    pub(crate) fn add(&mut self, other: &Self) {
        for (kind, amount) in other.iter() {
            self.put(kind, amount);
        }
    }

    /// Subtracts type by type, stopping at zero. A type that reaches zero leaves the list.
    pub(crate) fn subtract(&mut self, other: &Self) {
        self.0.retain(|(kind, amount)| {
            *amount = amount.saturating_sub(other.get(*kind));
            *amount > 0
        });
    }

    /// Treats `self` as a limit, and finds a resource type in which `more` on top of `used` would exceed it.
    /// Returns the type and its limit.
    pub(crate) fn exceeded_by(&self, used: &Self, more: &Self) -> Option<(ResourceType, u64)> {
        self.iter().find(|&(kind, limit)| more.get(kind) > limit.saturating_sub(used.get(kind)))
    }
}

impl Graph {
    /// Looks up a resource type as a user writes it, allowing plurals, upper case, `cpu` and `mem`.
    pub(crate) fn type_as_typed(&self, name: &str) -> Result<ResourceType, String> {
        let lower = name.to_ascii_lowercase();
        let usual = match lower.strip_suffix('s').unwrap_or(&lower) {
            "cpu" => "core",
            "mem" => "memory",
            singular => singular,
        };
        self.type_named(name)
            .or_else(|| self.type_named(&lower))
            .or_else(|| self.type_named(usual))
            .ok_or_else(|| {
                spelling::unknown_word(
                    "resource",
                    name,
                    &Vec::from_iter(self.resource_types().map(|kind| self.type_name(kind))),
                )
            })
    }
}

/// Parses an amount of one resource type, rounding it up to whole base units.
fn base_units(graph: &Graph, kind: ResourceType, text: &str) -> Result<u64, String> {
    if let Some(base_unit_bytes) = graph.base_unit_bytes(kind) {
        return Ok(units::parse_size(text)?.div_ceil(base_unit_bytes));
    }
    let count = text.parse::<f64>().ok().filter(|count| (0.0..1e15).contains(count));
    let count = count.ok_or_else(|| format!("`{text}` is not a number of {}s", graph.type_name(kind)))?;
    Ok((count * graph.base_units_per_unit(kind) as f64).ceil() as u64)
}
