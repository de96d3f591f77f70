//! A slow, plain matcher to hold the fast one to. It has a record per resource and a list of
//! bookings, looks at every candidate, and knows nothing of bitmaps, counts, bounds or shards.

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

struct Resource {
    path: String,
    kind: String,
    id: i64,
    size: u64,
    parent: Option<usize>,
    children: Vec<usize>,
    down: bool,
}

#[derive(Clone, Default)]
struct Choice {
    score: i64,
    amount: u64,
    held: BTreeSet<usize>,
}

struct Reference {
    resources: Vec<Resource>,
    policy: &'static str,
    /// What each job holds, from when and until when.
    bookings: Vec<(BTreeSet<usize>, u64, u64)>,
}

/// One match at one time.
struct Trial<'a> {
    of: &'a Reference,
    parts: &'a [Part],
    booked: BTreeSet<usize>,
}

impl Reference {
    fn new(graph: &Graph, policy: &'static str) -> Self {
        let mut reference = Self { resources: Vec::new(), policy, bookings: Vec::new() };
        reference.copy(graph, VertexId::ROOT, None);
        reference
    }

    fn copy(&mut self, graph: &Graph, id: VertexId, parent: Option<usize>) {
        let vertex = &graph[id];
        for member in vertex.members(vertex.everything()) {
            let path = graph.member_path(id, member);
            let kind = graph.kind_name(vertex.kind).to_owned();
            let own = self.resources.len();
            let number = vertex.id + i64::from(member);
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
                self.resources[parent].children.push(own);
            }
            for &child in graph.children(id).iter() {
                self.copy(graph, child, Some(own));
            }
        }
    }

    fn node_around(&self, at: usize) -> Option<usize> {
        std::iter::successors(self.resources[at].parent, |&above| self.resources[above].parent)
            .find(|&above| self.resources[above].kind == "node")
    }

    fn score(&self, at: usize) -> i64 {
        let node = self.node_around(at).filter(|_| self.policy.contains("node"));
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
            of: self,
            parts: &request.parts,
            booked: overlapping.flat_map(|(held, ..)| held).copied().collect(),
        };
        let mut held = trial.choose(0, trial.anywhere(0, 0))?.held;
        if self.policy.ends_with('x') {
            let nodes = held
                .iter()
                .filter_map(|&at| self.node_around(at).or((self.resources[at].kind == "node").then_some(at)));
            held.extend(nodes.flat_map(|node| trial.all_up(node)).collect::<Vec<_>>());
        }
        Some(held)
    }

    fn earliest(&self, request: &Request, seconds: u64, reserve: bool) -> Option<(BTreeSet<usize>, u64)> {
        let ends = self.bookings.iter().map(|(.., until)| *until).filter(|_| reserve);
        BTreeSet::from_iter(ends.chain([0]))
            .into_iter()
            .find_map(|start| Some((self.place(request, start, seconds)?, start)))
    }
}

impl Trial<'_> {
    fn children(&self, at: usize) -> Vec<usize> {
        let mut children = self.of.resources[at].children.clone();
        if self.of.policy.starts_with("hi") {
            children.reverse();
        }
        children
    }

    fn members(&self, part: usize) -> Vec<usize> {
        (0..self.parts.len()).filter(|&member| self.parts[member].parent == Some(part as u16)).collect()
    }

    fn is_exclusive(&self, part: usize) -> bool {
        let Part { kind: what, exclusive, parent, .. } = &self.parts[part];
        *exclusive == Some(true)
            || matches!(what, PartKind::Bundle(_))
            || parent.is_some_and(|parent| self.is_exclusive(parent.into()))
    }

    fn is_idle(&self, at: usize) -> bool {
        !self.booked.contains(&at) && self.children(at).into_iter().all(|child| self.is_idle(child))
    }

    fn is_open(&self, at: usize) -> bool {
        let resource = &self.of.resources[at];
        !resource.down
            && !self.booked.contains(&at)
            && (resource.kind != "node" || !self.of.policy.ends_with('x') || self.is_idle(at))
    }

    fn all_up(&self, at: usize) -> Vec<usize> {
        if self.of.resources[at].down {
            Vec::new()
        } else {
            self.children(at).into_iter().flat_map(|child| self.all_up(child)).chain([at]).collect()
        }
    }

    fn is(&self, at: usize, part: usize) -> bool {
        matches!(&self.parts[part].kind, PartKind::Resource(kind) if *kind == self.of.resources[at].kind)
    }

    fn hosts(&self, at: usize, part: usize) -> bool {
        let has = |member| self.children(at).into_iter().any(|child| self.is(child, member));
        matches!(self.parts[part].kind, PartKind::Bundle(_)) && self.members(part).into_iter().all(has)
    }

    /// Candidates for the top level, which may lie at any depth.
    fn anywhere(&self, at: usize, part: usize) -> Vec<Choice> {
        if self.is(at, part) {
            return self.instance(at, part).into_iter().collect();
        }
        if !self.is_open(at) {
            return Vec::new();
        }
        let hosts = self.hosts(at, part);
        let bundled =
            |child: &usize| hosts && self.members(part).into_iter().any(|member| self.is(*child, member));
        let below = self
            .children(at)
            .into_iter()
            .filter(|child| !bundled(child))
            .flat_map(|child| self.anywhere(child, part));
        (if hosts { self.slots(at, part) } else { Vec::new() }).into_iter().chain(below).collect()
    }

    fn beneath(&self, at: usize, part: usize) -> Vec<Choice> {
        if self.hosts(at, part) {
            return self.slots(at, part);
        }
        let parent = self.parts[part].parent.map(|parent| &self.parts[usize::from(parent)]);
        let is_whole =
            self.of.policy.ends_with('x') || parent.is_some_and(|parent| parent.exclusive == Some(true));
        if is_whole
            && self.of.resources[at].kind == "node"
            && matches!(self.parts[part].kind, PartKind::Bundle(_))
        {
            return self.anywhere(at, part);
        }
        self.children(at)
            .into_iter()
            .filter(|&child| self.is(child, part))
            .filter_map(|child| self.instance(child, part))
            .collect()
    }

    fn instance(&self, at: usize, part: usize) -> Option<Choice> {
        let exclusive = self.is_exclusive(part);
        if !self.is_open(at) || (exclusive && !self.is_idle(at)) {
            return None;
        }
        let mut held = BTreeSet::from_iter(exclusive.then_some(at));
        for member in self.members(part) {
            held.extend(self.choose(member, self.beneath(at, member))?.held);
        }
        if self.parts[part].exclusive == Some(true) {
            held.extend(self.all_up(at));
        }
        Some(Choice { score: self.of.score(at), amount: self.of.resources[at].size, held })
    }

    fn slots(&self, host: usize, part: usize) -> Vec<Choice> {
        let ranked = |member| {
            let mut candidates = self.beneath(host, member);
            candidates.sort_by_key(|candidate| candidate.score);
            let each = self.parts[member]
                .count
                .largest_within(candidates.iter().map(|candidate| candidate.amount).sum());
            (candidates.into_iter(), each)
        };
        let mut supplies: Vec<_> = self.members(part).into_iter().map(ranked).collect();
        let one_more = || {
            let shares = supplies
                .iter_mut()
                .map(|(candidates, each)| take(candidates, (*each)?))
                .collect::<Option<Vec<_>>>()?;
            Some(Choice {
                amount: 1,
                ..take(&mut shares.iter().cloned(), shares.iter().map(|share| share.amount).sum())?
            })
        };
        std::iter::from_fn(one_more).collect()
    }

    fn choose(&self, part: usize, mut candidates: Vec<Choice>) -> Option<Choice> {
        candidates.sort_by_key(|candidate| candidate.score);
        let amount = self.parts[part]
            .count
            .largest_within(candidates.iter().map(|candidate| candidate.amount).sum())?;
        take(&mut candidates.into_iter(), amount)
    }
}

/// The sum of the next candidates that make up an amount.
fn take(candidates: &mut impl Iterator<Item = Choice>, amount: u64) -> Option<Choice> {
    let mut sum = Choice::default();
    while sum.amount < amount {
        let next = candidates.next()?;
        (sum.score, sum.amount) = (sum.score + next.score, sum.amount + next.amount);
        sum.held.extend(next.held);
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

/// A chain of levels from some height down to a slot's leaves, with side branches.
fn any_resource() -> impl Strategy<Value = Value> {
    let flags = prop::collection::vec(prop::bool::weighted(0.25), 8);
    (prop::collection::vec(any_count(), 6), flags, 0..3usize, 1..9u64).prop_map(
        |(counts, flags, height, memory)| {
            let whole = |kind: &str, flag: bool| if flag { format!("!{kind}") } else { kind.to_owned() };
            let cores = want("core", counts[0].clone(), &[]);
            let mut leaves = vec![if flags[0] { want("socket", 1, &[cores]) } else { cores }];
            leaves.extend(flags[1].then(|| want("memory", memory, &[])));
            leaves.extend(flags[2].then(|| want("gpu", 1, &[])));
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
            level.extend(flags[4].then(|| want("!ssd", 10 * memory, &[])));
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

#[derive(Clone, Debug)]
enum Operation {
    Match(Value, u64, bool),
    Cancel(Index),
    Flip(Index),
}

fn any_step() -> impl Strategy<Value = Operation> {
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
        steps in prop::collection::vec(any_step(), 1..40),
    ) {
        let graph = Arc::new(Graph::new(inventory).unwrap());
        let (mut machine, mut reference) = (ResourceState::new(graph.clone()), Reference::new(&graph, policy));
        let mut jobs = Vec::<(Vec<ResourceUnits>, Interval)>::new();
        for step in steps {
            match step {
                Operation::Match(resource, seconds, reserve) => {
                    let request = jobspec(&[resource], seconds).request;
                    let expected = reference.earliest(&request, seconds, reserve);
                    let shape = Arc::new(Shape::new(&graph, Arc::new(request), policy.parse().unwrap(), false).unwrap());
                    let (limit, policy) = (Some(Duration::from_secs(seconds)), policy.parse().unwrap());
                    let until = Timestamp(0).after(limit);
                    let now = machine.place(&shape, policy, StartTime::Now { until }).map(|found| (found, Interval::held_until(until)));
                    let found = now.or_else(|| machine.earliest(&shape, policy, Timestamp(0), limit).filter(|_| reserve));

                    let paths = |holds: &[ResourceUnits]| -> BTreeSet<String> {
                        holds.iter().flat_map(|hold| graph[hold.vertex].members(hold.units).map(|member| graph.member_path(hold.vertex, member))).collect()
                    };
                    prop_assert_eq!(
                        found.as_ref().map(|(found, term)| (paths(&found.resources), term.start.map_or(0, |start| start.0 / 1000))),
                        expected.as_ref().map(|(held, start)| (held.iter().map(|&at| reference.resources[at].path.clone()).collect(), *start))
                    );
                    if let Some(((found, term), (held, start))) = found.zip(expected).filter(|(_, (held, _))| !held.is_empty()) {
                        machine.book(&found.resources, term);
                        jobs.push((found.resources, term));
                        reference.bookings.push((held, start, start + seconds));
                    }
                }
                Operation::Cancel(_) if jobs.is_empty() => {}
                Operation::Cancel(which) => {
                    reference.bookings.remove(which.index(jobs.len()));
                    let (holds, term) = jobs.remove(which.index(jobs.len()));
                    machine.release(&holds, term);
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
