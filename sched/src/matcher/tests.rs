//! Tests how much of a machine a search looks at. `reference.rs` tests what the search finds.

use std::sync::Arc;

use super::{Candidate, LaterSearch, MatchPolicy, RackQuery, Racks, ResourceState, Shape, place};
use crate::formats::graph::Uniform;
use crate::graph::{Graph, Inventory, ShardId};
use crate::request::{Flags, PartId};
use crate::text::units::GIB;
use crate::time::{Interval, StartTime, Timestamp};

/// Racks that count the queries that they are sent.
struct CountingRacks<'a> {
    machine: &'a ResourceState,
    queries: usize,
}

impl Racks for CountingRacks<'_> {
    fn may_offer(&self, shard: ShardId, shape: &Arc<Shape>, part: PartId, when: StartTime) -> bool {
        self.machine.may_offer(shard, shape, part, when)
    }

    fn candidates(&mut self, shard: ShardId, shape: &Arc<Shape>, query: RackQuery) -> Vec<Candidate> {
        self.queries += 1;
        self.machine.candidates(shard, shape, query)
    }
}

#[test]
fn a_job_with_ssd_asks_only_the_racks_that_it_takes() {
    let uniform = Uniform { racks: 20, nodes: 80, cores: 2, gpus: 0, memory: GIB, ssd: 400 * GIB };
    let graph = Arc::new(Graph::new(Inventory::parse(uniform.to_toml().as_bytes()).unwrap()).unwrap());
    let flags = Flags { nodes: Some(8), ssd: 100 * GIB, ..Flags::default() };
    let shape = Arc::new(Shape::runnable(&graph, Arc::new(flags.request(&graph).unwrap())).unwrap());
    let machine = ResourceState::new(graph);
    for policy in ["first", "low", "high", "lonode", "hinode"] {
        let trunk = machine.shard(ShardId::TRUNK);
        let mut racks = CountingRacks { machine: &machine, queries: 0 };
        assert!(place(trunk, &mut racks, &shape, policy.parse().unwrap(), StartTime::Ever, &[]).is_some());
        assert_eq!(racks.queries, 2, "{policy}");
    }
}

#[test]
fn a_later_start_searches_only_the_racks_in_which_a_booking_has_ended() {
    let uniform = Uniform { racks: 20, nodes: 80, cores: 2, gpus: 0, memory: GIB, ssd: 0 };
    let graph = Arc::new(Graph::new(Inventory::parse(uniform.to_toml().as_bytes()).unwrap()).unwrap());
    let shape_of = |cores| {
        let flags = Flags { nodes: Some(1), cores, ..Flags::default() };
        Arc::new(Shape::runnable(&graph, Arc::new(flags.request(&graph).unwrap())).unwrap())
    };
    let one_core = shape_of(1);
    let two_cores = shape_of(2);
    let mut machine = ResourceState::new(graph);
    // One core of each node comes free at a time from 1 to 80, and the other a thousand later.
    for end in (1..=80).flat_map(|node| [Timestamp(node), Timestamp(1000 + node)]) {
        let placement = machine.place(&one_core, MatchPolicy::FIRST, StartTime::Now { until: end }).unwrap();
        machine.book(&placement.resources, Interval::allocated_until(end));
    }

    let mut search = LaterSearch::new(&machine, &two_cores, MatchPolicy::FIRST, None);
    let start = machine.ends.keys().find(|&&start| search.place(start, &[]).is_some());
    assert_eq!(start, Some(&Timestamp(1001)));
    // The first start searches all 20 racks, and each of the 80 further starts searches one.
    assert_eq!(search.rack_searches, 100);
}
