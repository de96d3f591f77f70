//! Benchmarks of the matcher alone, with no parsing or printing. Run them with `cargo bench -p berth-sched`.

use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use berth_sched::formats::graph::Uniform;
use berth_sched::graph::{Graph, Inventory, ResourceUnits};
use berth_sched::matcher::{MatchPolicy, ResourceState, Shape};
use berth_sched::request::Flags;
use berth_sched::text::units::GIB;
use berth_sched::time::{Interval, StartTime, Timestamp};
use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};

/// The sizes of the machines, in nodes.
const SIZES: [u32; 2] = [1000, 100_000];
const HOUR: Timestamp = Timestamp(3_600_000);

/// An empty machine with about 16 nodes in each rack.
fn machine(nodes: u32) -> ResourceState {
    let machine =
        Uniform { racks: nodes / 16, nodes, cores: 64, gpus: 4, memory: 512 * GIB, ssd: 16_384 * GIB };
    ResourceState::new(Arc::new(Graph::new(Inventory::parse(machine.to_toml().as_bytes()).unwrap()).unwrap()))
}

fn shape(machine: &ResourceState, flags: &Flags) -> Arc<Shape> {
    Arc::new(Shape::runnable(machine.graph(), Arc::new(flags.request(machine.graph()).unwrap())).unwrap())
}

/// A request for this many whole nodes.
fn whole(nodes: u32) -> Flags {
    Flags { nodes: Some(nodes), exclusive: true, ..Flags::default() }
}

/// Measures matching, booking and releasing one job. The half of the machine that the policy prefers is
/// already taken.
fn life_cycle(criterion: &mut Criterion, name: &str, flags: &Flags) {
    let mut group = criterion.benchmark_group(name);
    let when = StartTime::Now { until: HOUR };
    let interval = Interval::allocated_until(HOUR);
    for nodes in SIZES {
        let empty = machine(nodes);
        for name in ["first", "lonode", "high"] {
            let mut machine = empty.clone();
            let policy: MatchPolicy = name.parse().unwrap();
            let half = machine.place(&shape(&machine, &whole(nodes / 2)), policy, when).unwrap();
            machine.book(&half.resources, interval);
            let shape = shape(&machine, flags);
            group.bench_function(BenchmarkId::new(name, nodes), |bencher| {
                bencher.iter(|| {
                    let found = machine.place(black_box(&shape), policy, when).unwrap();
                    machine.book(&found.resources, interval);
                    machine.release(&found.resources, interval);
                });
            });
        }
    }
}

fn small_match(criterion: &mut Criterion) {
    life_cycle(criterion, "small match", &Flags { cores: 4, gpus: 1, ..Flags::default() });
}

fn wide_match(criterion: &mut Criterion) {
    life_cycle(criterion, "128 nodes with SSD", &Flags { ssd: 512 * GIB, ..whole(128) });
}

/// Measures a hundred one-core jobs that require a property which only the last quarter of the racks have.
/// The first ten nodes with the property are drained.
fn constrained_match(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("100 cores with a property");
    let when = StartTime::Now { until: HOUR };
    for nodes in [1024, 16_384] {
        let part = |(name, racks): (&str, u32)| {
            let last_rack = racks - 1;
            let last = 16 * racks - 1;
            format!(
                "[[rack]]\nname = '{name}-rack[0-{last_rack}]'\n[[rack.nodes]]\nnames = '{name}[0-{last}]'\n\
                 cores = 64\ngpus = 4\nproperties = ['{name}']\n"
            )
        };
        let toml = [("red", nodes / 32), ("green", nodes / 64), ("blue", nodes / 64)].map(part).concat();
        let mut machine =
            ResourceState::new(Arc::new(Graph::new(Inventory::parse(toml.as_bytes()).unwrap()).unwrap()));
        for node in 0..10 {
            let vertex = machine.graph().node(&format!("blue{node}")).unwrap();
            machine.mark(ResourceUnits { vertex, units: 1 }, true);
        }
        let shape = shape(&machine, &Flags { requires: "blue".parse().unwrap(), ..Flags::default() });
        group.bench_function(BenchmarkId::from_parameter(nodes), |bencher| {
            bencher.iter(|| {
                let jobs = [(); 100].map(|()| {
                    let found = machine.place(black_box(&shape), MatchPolicy::default(), when).unwrap();
                    machine.book(&found.resources, Interval::allocated_until(HOUR));
                    found
                });
                for found in jobs.iter() {
                    machine.release(&found.resources, Interval::allocated_until(HOUR));
                }
            });
        });
    }
}

/// Measures finding the earliest start for a quarter of the machine, behind a hundred reservations.
fn reservation(criterion: &mut Criterion) {
    let mut machine = machine(SIZES[0]);
    let policy = MatchPolicy::default();
    let all =
        machine.place(&shape(&machine, &whole(SIZES[0])), policy, StartTime::Now { until: HOUR }).unwrap();
    machine.book(&all.resources, Interval::allocated_until(HOUR));
    let minutes = |minutes: u32| Some(Duration::from_secs(60 * u64::from(minutes)));
    for job in 0..100 {
        let shape = shape(&machine, &whole(SIZES[0] >> (1 + job % 7)));
        let (found, interval) =
            machine.earliest(&shape, policy, Timestamp(0), minutes(10 + job * 37 % 200)).unwrap();
        machine.book(&found.resources, interval);
    }
    let quarter = shape(&machine, &whole(SIZES[0] / 4));
    criterion.bench_function("reservation", |bencher| {
        bencher.iter(|| machine.earliest(&quarter, policy, Timestamp(0), minutes(240)))
    });
}

criterion_group!(benches, small_match, constrained_match, wide_match, reservation);
criterion_main!(benches);
