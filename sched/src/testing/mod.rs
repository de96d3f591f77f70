//! Builders and generators that the tests share.

mod scenario;
mod world;

use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

pub(crate) use self::world::{World, pairs};
use crate::formats::graph::Uniform;
use crate::formats::jobspec::Jobspec;
use crate::graph::{Graph, Inventory};
use crate::job::{PlacementRules, Spec};
use crate::ledger::{Command, Reservation};
use crate::request::{Flags, Request};
use crate::text::hostlist;
use crate::text::units::GIB;
use crate::time::Timestamp;

/// The same cases on every run. `PROPTEST_RNG_SEED` and `PROPTEST_CASES` choose others.
pub(crate) fn seeded(cases: u32) -> Config {
    let chosen = Config::default();
    let unset = |name| std::env::var_os(name).is_none();
    Config {
        cases: if unset("PROPTEST_CASES") { cases } else { chosen.cases },
        rng_seed: if unset("PROPTEST_RNG_SEED") { RngSeed::Fixed(1) } else { chosen.rng_seed },
        failure_persistence: None,
        ..chosen
    }
}

/// Nodes of 4 cores, 1 GPU and 8 GiB, in racks with 100 GiB of SSD.
pub(crate) fn uniform(racks: u32, nodes: u32) -> Inventory {
    let machine = Uniform { racks, nodes, cores: 4, gpus: 1, memory: 8 * GIB, ssd: 100 * GIB };
    Inventory::parse(machine.to_toml().as_bytes()).unwrap()
}

pub(crate) fn nodes(count: u32) -> Flags {
    Flags { nodes: Some(count), ..Flags::default() }
}

pub(crate) fn whole_nodes(count: u32) -> Flags {
    Flags { exclusive: true, ..nodes(count) }
}

pub(crate) fn spec(graph: &Graph, flags: &Flags, minutes: Option<u64>) -> Spec {
    Spec {
        name: "test".into(),
        request: Arc::new(flags.request(graph).unwrap()),
        limit: minutes.map(|minutes| Duration::from_secs(60 * minutes)),
        urgency: 16,
        tasks: vec![flags.task(vec!["true".into()])],
        cwd: "/".into(),
        ..Spec::default()
    }
}

/// One entry of a jobspec's `resources`. A leading `!` makes it exclusive.
pub(crate) fn want(kind: &str, count: impl Into<Value>, with: &[Value]) -> Value {
    let name = kind.trim_start_matches('!');
    let mut entry = json!({ "type": name, "count": count.into(), "label": "task", "with": with });
    if name != kind {
        entry["exclusive"] = true.into();
    }
    entry
}

pub(crate) fn jobspec(resources: &[Value], seconds: u64) -> Jobspec {
    let tasks = [json!({ "command": ["app"], "slot": "task", "count": { "per_slot": 1 } })];
    let attributes = json!({ "system": { "duration": seconds } });
    let text =
        json!({ "version": 1, "resources": resources, "tasks": tasks, "attributes": attributes }).to_string();
    Jobspec::parse(text.as_bytes()).unwrap()
}

/// Writes JGF a vertex at a time.
#[derive(Default)]
pub(crate) struct Jgf {
    nodes: Vec<Value>,
    edges: Vec<Value>,
}

impl Jgf {
    pub(crate) fn add(&mut self, parent: Option<usize>, kind: &str, id: usize, size: u64) -> usize {
        let key = self.nodes.len();
        let rank = if kind == "node" { id as i64 } else { -1 };
        self.nodes.push(json!({ "id": key.to_string(), "metadata": { "type": kind, "id": id, "rank": rank, "size": size } }));
        self.edges
            .extend(parent.map(|parent| json!({ "source": parent.to_string(), "target": key.to_string() })));
        key
    }

    pub(crate) fn add_many(&mut self, parent: usize, kind: &str, count: usize, size: u64) {
        (0..count).for_each(|id| _ = self.add(Some(parent), kind, id, size));
    }

    /// Adds keys to a vertex's metadata.
    pub(crate) fn annotate(&mut self, vertex: usize, more: &Value) {
        self.nodes[vertex]["metadata"].as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    }

    pub(crate) fn text(&self) -> String {
        json!({ "graph": { "nodes": self.nodes, "edges": self.edges } }).to_string()
    }

    pub(crate) fn inventory(&self) -> Inventory {
        Inventory::parse(self.text().as_bytes()).unwrap()
    }
}

/// Uneven machines with rows, sockets, stray nodes and shuffled ids.
pub(crate) fn any_fluxion_inventory() -> impl Strategy<Value = Inventory> {
    let rack = (0..3usize, 0..4usize, any::<bool>());
    (prop::collection::vec(rack, 1..5), 0..3usize, any::<bool>(), 1..12usize).prop_map(
        |(racks, strays, rows, stride)| {
            let mut jgf = Jgf::default();
            let mut count = 0;
            let mut node = |jgf: &mut Jgf, parent, sockets: bool| {
                count += 1;
                let node = jgf.add(Some(parent), "node", count * stride % 23, 1);
                jgf.add_many(node, "memory", 2, 4);
                jgf.add_many(node, "gpu", count % 2, 1);
                for socket in 0..2 {
                    let parent = if sockets { jgf.add(Some(node), "socket", socket, 1) } else { node };
                    (0..2).for_each(|core| _ = jgf.add(Some(parent), "core", 2 * socket + core, 1));
                }
            };
            let cluster = jgf.add(None, "cluster", 0, 1);
            jgf.add_many(cluster, "licence", 3, 1);
            let rows: Vec<_> =
                (0..2).map(|id| if rows { jgf.add(Some(cluster), "row", id, 1) } else { cluster }).collect();
            for (id, (ssds, nodes, sockets)) in racks.into_iter().enumerate() {
                let rack = jgf.add(Some(rows[id % 2]), "rack", id, 1);
                jgf.add_many(rack, "ssd", ssds + usize::from(id == 0), 40);
                for _ in 0..nodes + usize::from(id == 0) {
                    node(&mut jgf, rack, sockets);
                }
            }
            for _ in 0..strays {
                node(&mut jgf, cluster, false);
            }
            jgf.inventory()
        },
    )
}

pub(crate) fn any_small_inventory() -> impl Strategy<Value = Inventory> {
    prop_oneof![1 => (1..4u32, 1..9u32).prop_map(|(racks, nodes)| uniform(racks, nodes)), 2 => any_fluxion_inventory()]
}

/// Also machines whose nodes, or racks, are too many for one shard, or one word of a bitmap.
pub(crate) fn any_inventory() -> impl Strategy<Value = Inventory> {
    prop_oneof![6 => any_small_inventory(), 1 => Just(uniform(0, 70)), 1 => Just(uniform(70, 70))]
}

pub(crate) fn any_flags() -> impl Strategy<Value = Flags> {
    let counts = (prop::option::weighted(0.7, 1..4u32), prop::option::of(3..7u32), 1..3u32, 0..6u32);
    let sizes = (prop::sample::select(vec![0, 0, 3, 5]), prop::sample::select(vec![0, 0, 20, 50]));
    (counts, sizes, 0..5u32, 0..6u32, 0..12u32).prop_map(
        |((nodes, tasks, cores, gpus), (memory, ssd), exclusive, same_rack, pin)| Flags {
            nodes,
            tasks,
            cores,
            gpus: u32::from(gpus == 0),
            memory: memory * GIB,
            ssd: ssd * GIB,
            exclusive: exclusive == 0,
            same_rack: same_rack == 0,
            requires: if pin < 3 {
                format!("not rank:{pin}-{}", 2 * pin).parse().unwrap()
            } else {
                Default::default()
            },
            ..Flags::default()
        },
    )
}

/// Requests that only a jobspec can make. Each has a slot for tasks.
pub(crate) fn any_jobspec() -> impl Strategy<Value = Jobspec> {
    (0..12, 1..4u64, 1..4u64).prop_map(|(kind, a, b)| {
        let cores = |count: Value| want("slot", 1, &[want("core", count, &[])]);
        let node = |kind, count| want(kind, count, &[cores(b.into())]);
        let resources = match kind {
            0 => vec![want("slot", a, &[want("core", b, &[])])],
            1 => vec![want("slot", a, &[want("node", 1, &[]), want("ssd", 30 * b, &[])])],
            2 => vec![want("!rack", 1, &[node("node", 1)])],
            3 => vec![want("rack", a, &[node("!node", 1), want("!ssd", 10, &[])])],
            4 => vec![want("node", json!({ "min": a }), &[cores(json!({ "min": 1, "max": b }))])],
            5 => vec![node("node", a), want("!licence", b, &[])],
            6 => vec![want("!row", 1, &[want("rack", 1, &[node("node", 1)])])],
            7 => vec![want("node", a, &[cores(1.into()), cores(b.into())])],
            10 => vec![want(
                "node",
                a,
                &[want("xor_slot", 1, &[want("gpu", 1, &[])]), want("xor_slot", b, &[want("core", 1, &[])])],
            )],
            11 => vec![want("node", a, &[cores(1.into()), want("!core", b, &[])])],
            8 => vec![want("slot", a, &[want("node", b, &[])])],
            _ => vec![node("!node", 1), node("node", a)],
        };
        jobspec(&resources, 0)
    })
}

/// A way to ask for resources, before it meets a graph.
#[derive(Clone, Debug)]
pub(crate) enum SampleRequest {
    Flags(Flags),
    Jobspec(Jobspec),
}

impl SampleRequest {
    pub(crate) fn spec(&self, graph: &Graph, minutes: Option<u64>) -> Option<Spec> {
        let (request, tasks): (Request, _) = match self {
            Self::Flags(flags) => (flags.request(graph).ok()?, vec![flags.task(vec!["true".into()])]),
            Self::Jobspec(jobspec) => (jobspec.request.clone(), jobspec.tasks.clone()),
        };
        Some(Spec { request: Arc::new(request), tasks, ..spec(graph, &nodes(1), minutes) })
    }
}

pub(crate) fn any_request() -> impl Strategy<Value = SampleRequest> {
    prop_oneof![any_flags().prop_map(SampleRequest::Flags), any_jobspec().prop_map(SampleRequest::Jobspec)]
}

pub(crate) fn any_policy() -> impl Strategy<Value = crate::matcher::MatchPolicy> {
    let names = ["first", "firstnodex", "low", "high", "lonode", "hinode", "lonodex", "hinodex", "variation"];
    prop::sample::select(names.to_vec()).prop_map(|name| name.parse().unwrap())
}

pub(crate) fn any_queue_policy() -> impl Strategy<Value = crate::policy::QueuePolicy> {
    prop::sample::select(crate::policy::QueuePolicy::ALL.to_vec())
}

/// Such as `label=db avoid=rack:db spread=`.
pub(crate) fn placement_rules(text: &str) -> PlacementRules {
    let mut placement_rules = PlacementRules::default();
    for (key, value) in pairs(text) {
        match &*key {
            "label" => placement_rules.labels.push(value),
            "near" => placement_rules.near.push(value.parse().unwrap()),
            "avoid" => placement_rules.avoid.push(value.parse().unwrap()),
            _ => placement_rules.spread = true,
        }
    }
    placement_rules
}

/// None of them can keep a job waiting on an empty machine.
pub(crate) fn any_wishes() -> impl Strategy<Value = PlacementRules> {
    let texts =
        ["", "", "", "label=a", "label=b spread=", "avoid=a", "label=a avoid=rack:b", "label=b near=b"];
    prop::sample::select(texts.to_vec()).prop_map(placement_rules)
}

pub(crate) fn minute(minute: u64) -> Timestamp {
    Timestamp(60_000 * minute)
}

/// A reservation for nobody, from one minute and for some more.
pub(crate) fn maintenance(name: &str, nodes: &str, from: u64, minutes: u64) -> Command {
    let nodes = hostlist::expand(nodes).unwrap();
    let (users, reason) = Default::default();
    Command::Reserve(Reservation {
        name: name.into(),
        nodes,
        from: minute(from),
        until: minute(from + minutes),
        users,
        reason,
    })
}
