//! How to choose among resources that fit: Fluxion's policies, with its scores.

use serde::{Deserialize, Serialize};

use crate::graph::{Graph, Link, TypeFacts, VertexId, id_key};

/// Lower is better. A slot scores the sum of its members.
pub(crate) type Score = i64;

/// Under a node-centric policy, a node's id counts this many times for everything in the node.
const NODE_WEIGHT: i64 = 10_000;
const WORST_CLASS: i64 = 9999;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MatchPolicy {
    order: Order,
    node_centric: bool,
    /// Whether a job gets all of every node that it touches.
    pub(crate) whole_nodes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Order {
    /// Whatever is found first.
    Any,
    Low,
    High,
    /// The lowest `perf_class` property.
    Class,
}

impl Default for MatchPolicy {
    /// `lonode`, which packs.
    fn default() -> Self {
        Self { order: Order::Low, node_centric: true, whole_nodes: false }
    }
}

impl std::str::FromStr for MatchPolicy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (order, node_centric, whole_nodes) = match text.trim() {
            "first" => (Order::Any, true, false),
            "firstnodex" => (Order::Any, true, true),
            "low" => (Order::Low, false, false),
            // Fluxion's `locality` takes the highest run of ids, in any order within it.
            "high" | "locality" => (Order::High, false, false),
            "lonode" => (Order::Low, true, false),
            "hinode" => (Order::High, true, false),
            "lonodex" => (Order::Low, true, true),
            "hinodex" => (Order::High, true, true),
            "variation" => (Order::Class, false, false),
            options => return Self::custom(options),
        };
        Ok(Self { order, node_centric, whole_nodes })
    }
}

impl MatchPolicy {
    pub(crate) const FIRST: Self = Self { order: Order::Any, node_centric: true, whole_nodes: false };

    fn custom(options: &str) -> Result<Self, String> {
        let unknown = |what: &str| {
            format!(
                "`{what}` is not a match policy; use first, firstnodex, low, high, lonode, hinode, lonodex, hinodex, \
                 locality, variation, or `policy=low|high` with node_centric, node_exclusive or stop_on_1_matches =true"
            )
        };
        let mut order = None;
        let mut node_centric = false;
        let mut whole_nodes = false;
        let mut first = false;
        for option in options.split_whitespace() {
            match option.split_once('=').map(|(name, value)| (name, value, value.parse::<bool>())) {
                Some(("policy", "low", _)) => order = Some(Order::Low),
                Some(("policy", "high", _)) => order = Some(Order::High),
                Some(("node_centric", _, Ok(on))) => node_centric = on,
                Some(("node_exclusive", _, Ok(on))) => whole_nodes = on,
                Some(("stop_on_1_matches", _, Ok(on))) => first = on,
                _ => return Err(unknown(option)),
            }
        }
        let order = order.ok_or_else(|| unknown(options))?;
        Ok(Self { order: if first { Order::Any } else { order }, node_centric, whole_nodes })
    }

    /// Whether to visit siblings and members from the last to the first.
    pub(crate) fn prefers_high(self) -> bool {
        self.order == Order::High
    }

    pub(crate) fn score(self, graph: &Graph, id: VertexId, member: u32) -> Score {
        let vertex = &graph[id];
        let rank = || {
            let host = graph.link(id).host.filter(|&host| self.node_centric && host != id);
            let around = host.map_or(0, |host| NODE_WEIGHT * (i64::from(id_key(graph[host].id)) + 2));
            around + i64::from(id_key(vertex.id.saturating_add(member.into()))) + 1
        };
        match self.order {
            Order::Any => 0,
            Order::Low => rank(),
            Order::High => -rank(),
            Order::Class => {
                let class = vertex.properties.iter().find(|(name, _)| name == "perf_class");
                class
                    .and_then(|(_, class)| class.parse().ok())
                    .filter(|class| (0..WORST_CLASS).contains(class))
                    .unwrap_or(WORST_CLASS)
            }
        }
    }

    /// A score that no instance can beat at or beneath a vertex, or any sibling that is visited after it.
    pub(crate) fn bound(self, weights: &Weights, link: &Link) -> Score {
        let rank = |side: &Side, host: u32| {
            let around = if self.node_centric {
                side.inside.saturating_mul(NODE_WEIGHT * (i64::from(host) + 2))
            } else {
                0
            };
            around.saturating_add(side.hosts.saturating_mul(host.into())).saturating_add(side.ids)
        };
        match self.order {
            Order::Any | Order::Class => 0,
            Order::Low => rank(&weights.least, link.lowest_host),
            Order::High => -rank(&weights.most, link.highest_host),
        }
    }
}

/// Bounds on the sum of ids in one instance, as a function of its nodes' ids. They let a search stop early.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Weights {
    least: Side,
    most: Side,
}

#[derive(Clone, Copy, Debug, Default)]
struct Side {
    /// How many members are nodes, and how many lie inside one.
    hosts: i64,
    inside: i64,
    /// The rest of the sum.
    ids: i64,
}

impl Side {
    fn combine(self, other: Self, with: impl Fn(i64, i64) -> i64) -> Self {
        Self {
            hosts: with(self.hosts, other.hosts),
            inside: with(self.inside, other.inside),
            ids: with(self.ids, other.ids),
        }
    }
}

impl Weights {
    pub(crate) fn of_kind(facts: TypeFacts) -> Self {
        let side = |inside: bool, id: u32| {
            if facts.is_host && !facts.hosts_nest {
                Side { hosts: 1, inside: 0, ids: 1 }
            } else {
                Side { hosts: 0, inside: inside.into(), ids: i64::from(id) + 1 }
            }
        };
        Self {
            least: side(facts.only_in_hosts && !facts.is_host, facts.lowest_id),
            most: side(facts.any_in_hosts, facts.highest_id),
        }
    }

    /// For a slot, from each member and the fewest and most instances of it.
    pub(crate) fn of_all<'a>(members: impl Iterator<Item = (&'a Self, (u64, u64))>) -> Self {
        let add = |sum: Side, side: Side, times: u64| {
            sum.combine(side, |sum, each| {
                sum.saturating_add(each.saturating_mul(times.try_into().unwrap_or(i64::MAX)))
            })
        };
        members.fold(Self::default(), |sum, (member, (fewest, most))| Self {
            least: add(sum.least, member.least, fewest),
            most: add(sum.most, member.most, most),
        })
    }

    pub(crate) fn of_any<'a>(options: impl Iterator<Item = &'a Self>) -> Self {
        let either = |a: Self, b: Self| Self {
            least: a.least.combine(b.least, i64::min),
            most: a.most.combine(b.most, i64::max),
        };
        options.copied().reduce(either).unwrap_or_default()
    }
}
