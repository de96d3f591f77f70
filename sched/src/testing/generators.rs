//! Random clusters, requests and policies for property tests.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::{Jgf, jobspec, nodes, placement_rules, spec, uniform, want};
use crate::formats::jobspec::Jobspec;
use crate::graph::{Graph, Inventory};
use crate::job::{PlacementRules, Spec};
use crate::request::{Flags, Request};
use crate::text::units::GIB;

/// A proptest configuration that runs the same cases every time. Set `PROPTEST_RNG_SEED` or `PROPTEST_CASES`
/// to run other cases.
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

/// Uneven clusters, with optional rows and sockets, nodes outside any rack, and node ids out of order.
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
                    for core in 0..2 {
                        jgf.add(Some(parent), "core", 2 * socket + core, 1);
                    }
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

/// Clusters of at most 15 nodes, uniform or uneven.
pub(crate) fn any_small_inventory() -> impl Strategy<Value = Inventory> {
    prop_oneof![1 => (1..4u32, 1..9u32).prop_map(|(racks, nodes)| uniform(racks, nodes)), 2 => any_fluxion_inventory()]
}

/// Small clusters, and sometimes a cluster with too many nodes or racks for one shard or for one word of a
/// bitmap.
pub(crate) fn any_inventory() -> impl Strategy<Value = Inventory> {
    prop_oneof![6 => any_small_inventory(), 1 => Just(uniform(0, 70)), 1 => Just(uniform(70, 70))]
}

/// Requests as the command line makes them, for up to three nodes or six tasks.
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

/// Requests that only a jobspec can make, and flags cannot. Each has a slot for tasks.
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

/// A request for resources in either form, before it is resolved against a graph.
#[derive(Clone, Debug)]
pub(crate) enum SampleRequest {
    Flags(Flags),
    Jobspec(Jobspec),
}

impl SampleRequest {
    /// A job with this request and a time limit in minutes. `None` if the flags do not suit the graph.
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

pub(crate) fn any_match_policy() -> impl Strategy<Value = crate::matcher::MatchPolicy> {
    let names = ["first", "firstnodex", "low", "high", "lonode", "hinode", "lonodex", "hinodex", "variation"];
    prop::sample::select(names.to_vec()).prop_map(|name| name.parse().unwrap())
}

pub(crate) fn any_queue_policy() -> impl Strategy<Value = crate::policy::QueuePolicy> {
    prop::sample::select(crate::policy::QueuePolicy::ALL.to_vec())
}

/// Placement rules. None of them can keep a job waiting on an empty cluster.
pub(crate) fn any_placement_rules() -> impl Strategy<Value = PlacementRules> {
    let texts =
        ["", "", "", "label=a", "label=b spread=", "avoid=a", "label=a avoid=rack:b", "label=b near=b"];
    prop::sample::select(texts.to_vec()).prop_map(placement_rules)
}
