//! Tests how much of a machine a search looks at. `reference.rs` tests what the search finds.

use std::sync::Arc;

use super::{Candidate, RackQuery, Racks, ResourceState, Shape, place};
use crate::formats::graph::Uniform;
use crate::graph::{Graph, Inventory, ShardId};
use crate::request::{Flags, PartId};
use crate::text::units::GIB;
use crate::time::StartTime;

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
