//! Which nodes a job may use (Flux RFC 31).

use serde::{Deserialize, Serialize};

use crate::graph::{Graph, VertexId};
use crate::text::hostlist::{Hostlist, MAX_NAMES};
use crate::text::idset;

const MAX_TERMS: usize = 1024;

/// An expression in postfix order. Empty means any node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Constraint(Vec<ConstraintOp>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum ConstraintOp {
    Property(String),
    Hosts(String),
    Ranks(String),
    Not,
    /// Joins this many values from the stack.
    All(u32),
    Any(u32),
}

/// Checks terms as they are read, so that a mistake is found where it was written.
#[derive(Default)]
pub(crate) struct ConstraintBuilder {
    terms: Vec<ConstraintOp>,
    names: u64,
}

impl ConstraintBuilder {
    pub(crate) fn push(&mut self, interval: ConstraintOp) -> Result<(), String> {
        if !matches!(interval, ConstraintOp::All(1) | ConstraintOp::Any(1)) {
            self.terms.push(interval);
        }
        within_limits(self.terms.len(), self.names)
    }

    /// A leading `^` asks for nodes without it.
    pub(crate) fn property(&mut self, property: &str) -> Result<(), String> {
        let name = property.strip_prefix('^').unwrap_or(property);
        if name.is_empty() {
            return Err("a property needs a name".into());
        }
        if let Some(c) = name.chars().find(|&c| "!&'\"^`|()".contains(c)) {
            return Err(format!("`{property}` is not a valid property name: it may not contain {c:?}"));
        }
        self.push(ConstraintOp::Property(name.to_owned()))?;
        if name == property { Ok(()) } else { self.push(ConstraintOp::Not) }
    }

    pub(crate) fn count_hosts(&mut self, list: &str) -> Result<(), String> {
        self.names += Hostlist::parse(list)?.names;
        within_limits(self.terms.len(), self.names)
    }

    pub(crate) fn finish(self) -> Constraint {
        // `{}` allows everything, and need not cost a set of hosts.
        Constraint(if self.terms == [ConstraintOp::All(0)] { Vec::new() } else { self.terms })
    }
}

fn within_limits(terms: usize, names: u64) -> Result<(), String> {
    if terms > MAX_TERMS {
        return Err(format!("a constraint may have {MAX_TERMS} terms"));
    }
    if names > MAX_NAMES {
        return Err(format!("a constraint may name {MAX_NAMES} hosts"));
    }
    Ok(())
}

/// One bit per vertex. Only the bits of hosts mean anything.
#[derive(Clone, Debug)]
pub(crate) struct HostSet(Vec<u64>);

impl HostSet {
    pub(crate) fn new(graph: &Graph, full: bool) -> Self {
        Self(vec![if full { u64::MAX } else { 0 }; graph.vertices().len().div_ceil(64)])
    }

    fn of(graph: &Graph, hosts: impl IntoIterator<Item = VertexId>) -> Self {
        let mut set = Self::new(graph, false);
        for host in hosts {
            set.insert(host);
        }
        set
    }

    fn insert(&mut self, host: VertexId) {
        self.0[host.index() / 64] |= 1 << (host.index() % 64);
    }

    pub(crate) fn remove(&mut self, host: VertexId) {
        self.0[host.index() / 64] &= !(1 << (host.index() % 64));
    }

    pub(crate) fn iter(&self, graph: &Graph) -> impl Iterator<Item = VertexId> {
        let bits = |(word, &bits): (u32, &u64)| {
            let rest = std::iter::successors(Some(bits), |bits| Some(bits & bits.wrapping_sub(1)))
                .take_while(|&bits| bits != 0);
            rest.map(move |bits| VertexId(64 * word + bits.trailing_zeros()))
        };
        (0..).zip(&self.0).flat_map(bits).filter(|&id| graph.contains(id) && graph.link(id).host == Some(id))
    }

    pub(crate) fn contains(&self, host: VertexId) -> bool {
        self.0[host.index() / 64] >> (host.index() % 64) & 1 == 1
    }
}

impl Constraint {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn and(&mut self, other: &Self) {
        let both = (!self.is_empty() && !other.is_empty()).then_some(ConstraintOp::All(2));
        self.0.extend(other.0.iter().cloned().chain(both));
    }

    /// A property that it names and no node has.
    pub(crate) fn unknown_property(&self, graph: &Graph) -> Option<&str> {
        let has = |host: VertexId, name: &str| graph[host].has_property(name);
        self.0.iter().find_map(|interval| match interval {
            ConstraintOp::Property(name) if !graph.hosts().iter().any(|&host| has(host, name)) => {
                Some(&**name)
            }
            _ => None,
        })
    }

    /// Checks everything again, because a constraint also arrives over the network.
    pub(crate) fn hosts(&self, graph: &Graph) -> Result<HostSet, String> {
        within_limits(self.0.len(), 0)?;
        let malformed = || "the constraint is malformed".to_owned();
        let mut stack = Vec::<HostSet>::new();
        let mut names = 0;
        for interval in &self.0 {
            let set = match interval {
                ConstraintOp::Property(name) => {
                    let has = |host: &VertexId| graph[*host].has_property(name);
                    HostSet::of(graph, graph.hosts().iter().copied().filter(has))
                }
                ConstraintOp::Hosts(list) => {
                    let list = Hostlist::parse(list)?;
                    let mut set = HostSet::new(graph, false);
                    names += list.names;
                    within_limits(0, names)?;
                    list.for_each(|name| graph.hosts_named(name).iter().for_each(|&host| set.insert(host)));
                    set
                }
                ConstraintOp::Ranks(set) => HostSet::of(
                    graph,
                    idset::ranges(set)?.into_iter().flat_map(|ranks| graph.hosts_ranked(ranks)),
                ),
                ConstraintOp::Not => {
                    HostSet(stack.pop().ok_or_else(malformed)?.0.into_iter().map(|word| !word).collect())
                }
                ConstraintOp::All(count) | ConstraintOp::Any(count) => {
                    let all = matches!(interval, ConstraintOp::All(_));
                    let first = stack.len().checked_sub(*count as usize).ok_or_else(malformed)?;
                    let join = |mut joined: HostSet, operand: HostSet| {
                        for (word, other) in joined.0.iter_mut().zip(operand.0) {
                            *word = if all { *word & other } else { *word | other };
                        }
                        joined
                    };
                    stack.drain(first..).reduce(join).unwrap_or_else(|| HostSet::new(graph, all))
                }
            };
            stack.push(set);
        }
        Ok(stack.pop().unwrap_or_else(|| HostSet::new(graph, true)))
    }
}
