//! Match policies: how to choose among resources that fit. The names and the scores are Fluxion's.
//!
//! Each resource gets a score from its id, and the lowest scores win. Under `low`, `core3` scores 4. Under
//! `lonode`, `core3` of `node1` scores 10,000 × (1 + 2) + 4, so the cores of lower nodes come first. The
//! policies that prefer high ids negate the scores.
//!
//! Siblings are sorted by the ids of their hosts. So [`MatchPolicy::bound`] can compute, from a vertex's host
//! ids and a level's [`Weights`], the best score that the rest of a walk could find. A search stops when it
//! already has enough candidates that are at least that good.

use serde::{Deserialize, Serialize};

use crate::graph::{Graph, Link, TypeFacts, VertexId, id_key};

/// The score of a candidate. Lower is better. A bundle scores the sum of the resources in it.
pub(crate) type Score = i64;

/// Under a node-centric policy, the factor by which a node's id counts in the score of each resource inside
/// the node.
const NODE_WEIGHT: i64 = 10_000;
/// The performance class of a resource that has no valid `perf_class` property.
const WORST_CLASS: i64 = 9999;

/// How to choose among resources that fit. It is parsed from a Fluxion policy name, such as `lonode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MatchPolicy {
    order: Order,
    /// Whether a resource is ranked by its node's id first, and by its own id second.
    node_centric: bool,
    /// Whether a job gets the whole of every node that it touches.
    pub(crate) whole_nodes: bool,
}

/// Which resources a policy prefers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Order {
    /// The resources that are found first.
    Any,
    /// The resources with the lowest ids.
    Low,
    /// The resources with the highest ids.
    High,
    /// The resources with the lowest `perf_class` property.
    Class,
}

impl Default for MatchPolicy {
    /// The policy `lonode`, which packs jobs onto the nodes with the lowest ids.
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
            // Fluxion's `locality` takes the highest range of consecutive ids, in any order within that
            // range.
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
    /// The policy `first`, which takes whatever it finds first.
    pub(crate) const FIRST: Self = Self { order: Order::Any, node_centric: true, whole_nodes: false };

    /// Parses Fluxion's custom form, such as `policy=low node_centric=true`.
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

    /// Whether a search visits siblings, and the leaves of a bitmap, from the last to the first.
    pub(crate) fn prefers_high(self) -> bool {
        self.order == Order::High
    }

    /// The score of the resource at an offset in a vertex.
    pub(crate) fn score(self, graph: &Graph, id: VertexId, offset: u32) -> Score {
        let vertex = &graph[id];
        let rank = || {
            let host = graph.link(id).host.filter(|&host| self.node_centric && host != id);
            let host_weight = host.map_or(0, |host| NODE_WEIGHT * (i64::from(id_key(graph[host].id)) + 2));
            host_weight + i64::from(id_key(vertex.id.saturating_add(offset.into()))) + 1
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

    /// A lower bound on the score of any instance of a level that lies at or beneath a vertex, or in a
    /// sibling that the search visits after it. `weights` are the level's, and `link` is the vertex's.
    pub(crate) fn bound(self, weights: &Weights, link: &Link) -> Score {
        let rank = |coefficients: &Coefficients, host: u32| {
            let host_weight = if self.node_centric {
                coefficients.inside.saturating_mul(NODE_WEIGHT * (i64::from(host) + 2))
            } else {
                0
            };
            host_weight
                .saturating_add(coefficients.hosts.saturating_mul(host.into()))
                .saturating_add(coefficients.ids)
        };
        match self.order {
            Order::Any | Order::Class => 0,
            Order::Low => rank(&weights.least, link.lowest_host),
            Order::High => -rank(&weights.most, link.highest_host),
        }
    }
}

/// Bounds on the score of one instance of a level, as functions of the id of the host that it lies on. They
/// are computed once for each level, and let a search stop early.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Weights {
    /// The coefficients of the lower bound, for policies that prefer low ids.
    least: Coefficients,
    /// The coefficients of the upper bound, for policies that prefer high ids.
    most: Coefficients,
}

/// The coefficients of one bound in [`Weights`].
#[derive(Clone, Copy, Debug, Default)]
struct Coefficients {
    /// How many of the instance's resources are hosts. Each adds the host's id to the score.
    hosts: i64,
    /// How many of the instance's resources lie inside a host. Under a node-centric policy, each adds the
    /// host's id weighted by [`NODE_WEIGHT`].
    inside: i64,
    /// The part of the score that does not depend on the host's id.
    ids: i64,
}

impl Coefficients {
    fn combine(self, other: Self, with: impl Fn(i64, i64) -> i64) -> Self {
        Self {
            hosts: with(self.hosts, other.hosts),
            inside: with(self.inside, other.inside),
            ids: with(self.ids, other.ids),
        }
    }
}

impl Weights {
    /// The weights of one resource of a type.
    pub(crate) fn of_type(facts: TypeFacts) -> Self {
        let coefficients = |inside: bool, id: u32| {
            if facts.is_host && !facts.hosts_nest {
                Coefficients { hosts: 1, inside: 0, ids: 1 }
            } else {
                Coefficients { hosts: 0, inside: inside.into(), ids: i64::from(id) + 1 }
            }
        };
        Self {
            least: coefficients(facts.only_in_hosts && !facts.is_host, facts.lowest_id),
            most: coefficients(facts.any_in_hosts, facts.highest_id),
        }
    }

    /// The weights of a bundle, from each child level's weights and its fewest and most instances.
    pub(crate) fn of_all<'a>(children: impl Iterator<Item = (&'a Self, (u64, u64))>) -> Self {
        let add = |sum: Coefficients, coefficients: Coefficients, times: u64| {
            sum.combine(coefficients, |sum, each| {
                sum.saturating_add(each.saturating_mul(times.try_into().unwrap_or(i64::MAX)))
            })
        };
        children.fold(Self::default(), |sum, (child, (fewest, most))| Self {
            least: add(sum.least, child.least, fewest),
            most: add(sum.most, child.most, most),
        })
    }

    /// The weights of an instance that may be any one of several or-slots: the loosest of their bounds.
    pub(crate) fn of_any<'a>(options: impl Iterator<Item = &'a Self>) -> Self {
        let either = |a: Self, b: Self| Self {
            least: a.least.combine(b.least, i64::min),
            most: a.most.combine(b.most, i64::max),
        };
        options.copied().reduce(either).unwrap_or_default()
    }
}
