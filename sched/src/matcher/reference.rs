//! A slow, simple matcher, and a property test that the real matcher agrees with it.
//!
//! The reference has one record for each resource and one list of bookings. It looks at every candidate, and
//! uses no bitmaps, free counts, bounds or shards.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::{Value, json};

use super::{ResourceState, Shape};
use crate::graph::{Graph, ResourceUnits, VertexId};
use crate::request::{Part, PartKind, Request};
use crate::testing::*;
use crate::time::{Interval, StartTime, Timestamp};

/// One resource. Resources refer to each other by their positions in `Reference::resources`.
struct Resource {
    path: String,
    kind: String,
    id: i64,
    size: u64,
    parent: Option<usize>,
    children: Vec<usize>,
    down: bool,
}

/// A candidate for a part of a request, with the resources that it takes.
#[derive(Clone, Default)]
struct Choice {
    score: i64,
    amount: u64,
    taken: BTreeSet<usize>,
}

/// The reference matcher: the machine, its policy and its bookings.
struct Reference {
    resources: Vec<Resource>,
    policy: &'static str,
    /// The resources of each job, with its start and end in seconds.
    bookings: Vec<(BTreeSet<usize>, u64, u64)>,
}

/// One attempt to match a request at one start time.
struct Trial<'a> {
    reference: &'a Reference,
    parts: &'a [Part],
    /// The resources that other jobs have at some time during the request's period.
    booked: BTreeSet<usize>,
}

impl Reference {
    fn new(graph: &Graph, policy: &'static str) -> Self {
        let mut reference = Self { resources: Vec::new(), policy, bookings: Vec::new() };
        reference.copy(graph, VertexId::ROOT, None);
        reference
    }

    /// Adds the resources of a vertex and of everything beneath it.
    fn copy(&mut self, graph: &Graph, id: VertexId, parent: Option<usize>) {
        let vertex = &graph[id];
        for offset in vertex.offsets(vertex.everything()) {
            let path = graph.path_at(id, offset);
            let kind = graph.type_name(vertex.kind).to_owned();
            let position = self.resources.len();
            let number = vertex.id + i64::from(offset);
            let size = vertex.size;
            self.resources.push(Resource {
                path,
                kind,
                id: number,
                size,
                parent,
                children: Vec::new(),
                down: false,
            });
            if let Some(parent) = parent {
                self.resources[parent].children.push(position);
            }
            for &child in graph.children(id).iter() {
                self.copy(graph, child, Some(position));
            }
        }
    }

    fn node_around(&self, at: usize) -> Option<usize> {
        std::iter::successors(self.resources[at].parent, |&above| self.resources[above].parent)
            .find(|&above| self.resources[above].kind == "node")
    }

    fn score(&self, at: usize) -> i64 {
        let node = if self.policy.contains("node") { self.node_around(at) } else { None };
        let rank = node.map_or(0, |node| 10_000 * (self.resources[node].id + 2)) + self.resources[at].id + 1;
        match &self.policy[..2] {
            "lo" => rank,
            "hi" => -rank,
            _ => 0,
        }
    }

    fn place(&self, request: &Request, start: u64, seconds: u64) -> Option<BTreeSet<usize>> {
        let overlapping =
            self.bookings.iter().filter(|(_, from, until)| *from < start + seconds && start < *until);
        let trial = Trial {
            reference: self,
            parts: &request.parts,
            booked: overlapping.flat_map(|(taken, ..)| taken).copied().collect(),
        };
        let mut taken = trial.choose(0, trial.anywhere(0, 0))?.taken;
        if self.policy.ends_with('x') {
            let nodes: Vec<usize> = taken
                .iter()
                .filter_map(
                    |&at| if self.resources[at].kind == "node" { Some(at) } else { self.node_around(at) },
                )
                .collect();
            for node in nodes {
                taken.extend(trial.all_up(node));
            }
        }
        Some(taken)
    }

    /// The resources and the start of the earliest match. Without `reserve`, only a start now is tried.
    fn earliest(&self, request: &Request, seconds: u64, reserve: bool) -> Option<(BTreeSet<usize>, u64)> {
        let mut starts = BTreeSet::from([0]);
        if reserve {
            starts.extend(self.bookings.iter().map(|(.., until)| *until));
        }
        starts.into_iter().find_map(|start| Some((self.place(request, start, seconds)?, start)))
    }
}

impl Trial<'_> {
    /// A resource's children, in the order in which the policy visits them.
    fn children(&self, at: usize) -> Vec<usize> {
        let mut children = self.reference.resources[at].children.clone();
        if self.reference.policy.starts_with("hi") {
            children.reverse();
        }
        children
    }

    fn child_parts(&self, part: usize) -> Vec<usize> {
        (0..self.parts.len())
            .filter(|&child_part| self.parts[child_part].parent == Some(part as u16))
            .collect()
    }

    fn is_exclusive(&self, part: usize) -> bool {
        let Part { kind, exclusive, parent, .. } = &self.parts[part];
        *exclusive == Some(true)
            || matches!(kind, PartKind::Bundle(_))
            || parent.is_some_and(|parent| self.is_exclusive(parent.into()))
    }

    fn is_idle(&self, at: usize) -> bool {
        !self.booked.contains(&at) && self.children(at).into_iter().all(|child| self.is_idle(child))
    }

    fn is_open(&self, at: usize) -> bool {
        let resource = &self.reference.resources[at];
        !resource.down
            && !self.booked.contains(&at)
            && (resource.kind != "node" || !self.reference.policy.ends_with('x') || self.is_idle(at))
    }

    /// A resource and everything beneath it, without the subtrees that are down.
    fn all_up(&self, at: usize) -> Vec<usize> {
        if self.reference.resources[at].down {
            Vec::new()
        } else {
            self.children(at).into_iter().flat_map(|child| self.all_up(child)).chain([at]).collect()
        }
    }

    /// Whether a resource has the type that a part asks for.
    fn is_of_type(&self, at: usize, part: usize) -> bool {
        matches!(&self.parts[part].kind, PartKind::Resource(kind) if *kind == self.reference.resources[at].kind)
    }

    /// Whether a part is a bundle, and the resource has a child of the type of each of its child parts.
    fn can_form_bundle(&self, at: usize, part: usize) -> bool {
        let has = |child_part| self.children(at).into_iter().any(|child| self.is_of_type(child, child_part));
        matches!(self.parts[part].kind, PartKind::Bundle(_)) && self.child_parts(part).into_iter().all(has)
    }

    /// The candidates for a part at any depth, at or beneath a resource.
    fn anywhere(&self, at: usize, part: usize) -> Vec<Choice> {
        if self.is_of_type(at, part) {
            return Vec::from_iter(self.instance(at, part));
        }
        if !self.is_open(at) {
            return Vec::new();
        }
        let can_form_bundle = self.can_form_bundle(at, part);
        let bundled = |child: &usize| {
            can_form_bundle
                && self.child_parts(part).into_iter().any(|child_part| self.is_of_type(*child, child_part))
        };
        let below = self
            .children(at)
            .into_iter()
            .filter(|child| !bundled(child))
            .flat_map(|child| self.anywhere(child, part));
        (if can_form_bundle { self.slots(at, part) } else { Vec::new() }).into_iter().chain(below).collect()
    }

    /// The candidates for a part beneath the resource that its parent part matched. They are directly beneath
    /// it, except that a bundle in a node that is taken whole may be at any depth, if the node's own children
    /// cannot form it.
    fn beneath(&self, at: usize, part: usize) -> Vec<Choice> {
        if self.can_form_bundle(at, part) {
            return self.slots(at, part);
        }
        let parent = self.parts[part].parent.map(|parent| &self.parts[usize::from(parent)]);
        let is_whole = self.reference.policy.ends_with('x')
            || parent.is_some_and(|parent| parent.exclusive == Some(true));
        if is_whole
            && self.reference.resources[at].kind == "node"
            && matches!(self.parts[part].kind, PartKind::Bundle(_))
        {
            return self.anywhere(at, part);
        }
        self.children(at)
            .into_iter()
            .filter(|&child| self.is_of_type(child, part))
            .filter_map(|child| self.instance(child, part))
            .collect()
    }

    /// The candidate that one resource makes for a part, if the resource is usable and has all that the
    /// part's children need.
    fn instance(&self, at: usize, part: usize) -> Option<Choice> {
        let exclusive = self.is_exclusive(part);
        if !self.is_open(at) || (exclusive && !self.is_idle(at)) {
            return None;
        }
        let mut taken = BTreeSet::new();
        if exclusive {
            taken.insert(at);
        }
        for child_part in self.child_parts(part) {
            taken.extend(self.choose(child_part, self.beneath(at, child_part))?.taken);
        }
        if self.parts[part].exclusive == Some(true) {
            taken.extend(self.all_up(at));
        }
        Some(Choice { score: self.reference.score(at), amount: self.reference.resources[at].size, taken })
    }

    /// Every slot that can be made from the children of a resource, best first.
    fn slots(&self, at: usize, part: usize) -> Vec<Choice> {
        let ranked = |child_part| {
            let mut candidates = self.beneath(at, child_part);
            candidates.sort_by_key(|candidate| candidate.score);
            let each = self.parts[child_part]
                .count
                .largest_within(candidates.iter().map(|candidate| candidate.amount).sum());
            (candidates.into_iter(), each)
        };
        let mut supplies: Vec<_> = self.child_parts(part).into_iter().map(ranked).collect();
        let one_more = || {
            let portions = supplies
                .iter_mut()
                .map(|(candidates, each)| take(candidates, (*each)?))
                .collect::<Option<Vec<_>>>()?;
            Some(Choice {
                amount: 1,
                ..take(&mut portions.iter().cloned(), portions.iter().map(|units| units.amount).sum())?
            })
        };
        std::iter::from_fn(one_more).collect()
    }

    /// The best candidates that make up the largest count which the part accepts.
    fn choose(&self, part: usize, mut candidates: Vec<Choice>) -> Option<Choice> {
        candidates.sort_by_key(|candidate| candidate.score);
        let amount = self.parts[part]
            .count
            .largest_within(candidates.iter().map(|candidate| candidate.amount).sum())?;
        take(&mut candidates.into_iter(), amount)
    }
}

/// Merges the next candidates until they make up an amount; `None` if they run out first.
fn take(candidates: &mut impl Iterator<Item = Choice>, amount: u64) -> Option<Choice> {
    let mut sum = Choice::default();
    while sum.amount < amount {
        let next = candidates.next()?;
        sum.score += next.score;
        sum.amount += next.amount;
        sum.taken.extend(next.taken);
    }
    Some(sum)
}

fn any_count() -> impl Strategy<Value = Value> {
    prop_oneof![
        5 => (1..4u64).prop_map(Value::from),
        1 => (1..3u64, 0..4u64).prop_map(|(min, more)| json!({ "min": min, "max": min + more })),
        1 => Just(json!({ "min": 1, "max": 8, "operator": "*", "operand": 2 })),
    ]
}

/// A random jobspec resource: a slot of leaves, perhaps inside nodes and racks, and perhaps with an SSD
/// beside the nodes.
fn any_resource() -> impl Strategy<Value = Value> {
    let flags = prop::collection::vec(prop::bool::weighted(0.25), 8);
    (prop::collection::vec(any_count(), 6), flags, 0..3usize, 1..9u64).prop_map(
        |(counts, flags, height, memory)| {
            let whole = |kind: &str, flag: bool| if flag { format!("!{kind}") } else { kind.to_owned() };
            let cores = want("core", counts[0].clone(), &[]);
            let mut leaves = vec![if flags[0] { want("socket", 1, &[cores]) } else { cores }];
            if flags[1] {
                leaves.push(want("memory", memory, &[]));
            }
            if flags[2] {
                leaves.push(want("gpu", 1, &[]));
            }
            let slot = want("slot", counts[1].clone(), &leaves);
            if height == 0 {
                return slot;
            }
            let node = want(
                &whole("node", flags[3]),
                counts[2].clone(),
                if flags[7] { &leaves } else { std::slice::from_ref(&slot) },
            );
            let mut level = vec![node];
            if flags[4] {
                level.push(want("!ssd", 10 * memory, &[]));
            }
            if flags[5] || (height == 1 && flags[4]) {
                level = vec![want("slot", counts[3].clone(), &level)];
            }
            if height == 1 {
                level.remove(0)
            } else {
                want(&whole("rack", flags[6]), counts[4].clone(), &level)
            }
        },
    )
}

/// Something that the test does to both matchers.
#[derive(Clone, Debug)]
enum Operation {
    /// Matches a resource for this many seconds, and reserves it for later if the flag is set.
    Match(Value, u64, bool),
    Cancel(Index),
    /// Marks a resource as down if it is up, or as up if it is down.
    Flip(Index),
}

fn any_operation() -> impl Strategy<Value = Operation> {
    prop_oneof![
        6 => (any_resource(), 1..6u64, any::<bool>()).prop_map(|(resource, minutes, reserve)| Operation::Match(resource, 60 * minutes, reserve)),
        1 => any::<Index>().prop_map(Operation::Cancel),
        1 => any::<Index>().prop_map(Operation::Flip),
    ]
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn the_fast_matcher_agrees_with_the_plain_one(
        inventory in any_fluxion_inventory(),
        policy in prop::sample::select(vec!["first", "firstnodex", "low", "high", "lonode", "hinode", "lonodex", "hinodex"]),
        operations in prop::collection::vec(any_operation(), 1..40),
    ) {
        let graph = Arc::new(Graph::new(inventory).unwrap());
        let mut machine = ResourceState::new(graph.clone());
        let mut reference = Reference::new(&graph, policy);
        let mut jobs = Vec::<(Vec<ResourceUnits>, Interval)>::new();
        for operation in operations {
            match operation {
                Operation::Match(resource, seconds, reserve) => {
                    let request = jobspec(&[resource], seconds).request;
                    let expected = reference.earliest(&request, seconds, reserve);
                    let shape = Arc::new(Shape::new(&graph, Arc::new(request), policy.parse().unwrap(), false).unwrap());
                    let limit = Some(Duration::from_secs(seconds));
                    let policy = policy.parse().unwrap();
                    let until = Timestamp(0).after(limit);
                    let now = machine.place(&shape, policy, StartTime::Now { until }).map(|found| (found, Interval::allocated_until(until)));
                    let later = || if reserve { machine.earliest(&shape, policy, Timestamp(0), limit) } else { None };
                    let found = now.or_else(later);

                    let paths = |resources: &[ResourceUnits]| -> BTreeSet<String> {
                        resources.iter().flat_map(|entry| graph[entry.vertex].offsets(entry.units).map(|offset| graph.path_at(entry.vertex, offset))).collect()
                    };
                    prop_assert_eq!(
                        found.as_ref().map(|(found, interval)| (paths(&found.resources), interval.start.map_or(0, |start| start.0 / 1000))),
                        expected.as_ref().map(|(taken, start)| (taken.iter().map(|&at| reference.resources[at].path.clone()).collect(), *start))
                    );
                    if let Some(((found, interval), (taken, start))) = found.zip(expected).filter(|(_, (taken, _))| !taken.is_empty()) {
                        machine.book(&found.resources, interval);
                        jobs.push((found.resources, interval));
                        reference.bookings.push((taken, start, start + seconds));
                    }
                }
                Operation::Cancel(_) if jobs.is_empty() => {}
                Operation::Cancel(which) => {
                    reference.bookings.remove(which.index(jobs.len()));
                    let (resources, interval) = jobs.remove(which.index(jobs.len()));
                    machine.release(&resources, interval);
                }
                Operation::Flip(which) => {
                    let resource = which.get_mut(&mut reference.resources);
                    resource.down = !resource.down;
                    machine.mark(graph.lookup(&resource.path).unwrap(), resource.down);
                }
            }
        }
    }
}
