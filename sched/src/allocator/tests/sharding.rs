//! Tests that dividing the graph into rack shards changes no decision.

use proptest::prelude::*;

use super::*;
use crate::allocator::pass_state::PassState;
use crate::graph::{Graph, ResourceUnits};
use crate::job::{Attempt, QueuedJob};
use crate::ledger::Ledger;
use crate::matcher::{Change, ResourceState};
use crate::plugin::Plugins;
use crate::sim::Shards;
use crate::time::{Interval, StartTime, Timestamp};

/// One event of a random history.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "most events are submissions")]
enum Event {
    Submit(SampleRequest, Option<u64>),
    End(prop::sample::Index),
    /// Marks a node down if it is up, and up if it is down.
    Flip(prop::sample::Index),
    Wait(u64),
    Pass,
}

fn any_event() -> impl Strategy<Value = Event> {
    prop_oneof![
        6 => (any_request(), prop::option::weighted(0.8, 1..60u64)).prop_map(|(request, minutes)| Event::Submit(request, minutes)),
        2 => any::<prop::sample::Index>().prop_map(Event::End),
        1 => any::<prop::sample::Index>().prop_map(Event::Flip),
        1 => (1..30u64).prop_map(Event::Wait),
        2 => Just(Event::Pass),
    ]
}

/// A scheduler without a ledger or a queue manager. The test compares a sharded one with an unsharded one.
struct Scheduler {
    resource_state: ResourceState,
    shards: Shards,
    allocator: Allocator,
}

impl Scheduler {
    fn new(graph: Graph) -> Self {
        let resource_state = ResourceState::new(Arc::new(graph));
        let shards = Shards::new(&resource_state);
        Self { resource_state, shards, allocator: Allocator::default() }
    }

    fn pass(&mut self, settings: &Settings, jobs: &[QueuedJob], now: Timestamp) -> Decisions {
        let Self { resource_state, shards, allocator } = self;
        let mut state = PassState::new(resource_state.clone(), &Ledger::default(), Plugins::default(), now);
        state.settings = settings.clone();
        let jobs = allocator.compile(&state, jobs.to_vec());
        let mut pass = Pass::new(state, jobs, std::mem::take(&mut allocator.caches));
        let decisions = shards.carry_out(&mut pass).unwrap();
        allocator.end_pass(pass);
        decisions
    }

    /// Applies a change whose resources may be in any order, since each graph has its own normal order.
    fn apply(&mut self, mut change: Change) {
        if let Change::Booked(resources, _) | Change::Released(resources, _) = &mut change {
            self.resource_state.graph().normalize(resources);
        }
        self.resource_state.apply(&change);
        self.shards.apply(&change);
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn sharded_placement_equals_unsharded_placement(
        inventory in any_inventory(),
        events in prop::collection::vec(any_event(), 1..60),
        policy in prop_oneof![any_queue_policy(), Just(QueuePolicy::Easy)],
        matching in any_match_policy(),
    ) {
        let graphs = [Graph::new(inventory.clone()), Graph::unsharded(inventory)];
        let mut schedulers = graphs.map(|graph| Scheduler::new(graph.unwrap()));
        let graph = schedulers[0].resource_state.graph().clone();
        let mut pending = Vec::<QueuedJob>::new();
        let mut running = Vec::<(Vec<ResourceUnits>, Interval)>::new();
        let mut now = Timestamp(0);
        let apply = |schedulers: &mut [Scheduler; 2], change: Change| {
            for scheduler in schedulers {
                scheduler.apply(change.clone());
            }
        };
        for (number, event) in (1..).zip(events.into_iter().chain([Event::Pass])) {
            match event {
                Event::Submit(request, minutes) => {
                    if let Some(spec) = request.spec(&graph, minutes) {
                        let attempt = Attempt { job: JobId(number), number: 1 };
                        let spec = Arc::new(spec);
                        pending.push(QueuedJob { attempt, user: Uid(1), spec, submitted: now, array: None });
                    }
                }
                Event::End(_) if running.is_empty() => {}
                Event::End(which) => {
                    let (resources, interval) = running.remove(which.index(running.len()));
                    apply(&mut schedulers, Change::Released(resources, interval));
                }
                Event::Flip(which) => {
                    let vertex = *which.get(graph.hosts());
                    let down = schedulers[0].resource_state.down(vertex) == 0;
                    apply(&mut schedulers, Change::Marked { what: ResourceUnits { vertex, units: 1 }, down });
                }
                Event::Wait(minutes) => now.0 += 60_000 * minutes,
                Event::Pass => {
                    let mut settings = Settings::default();
                    settings.policy = policy;
                    settings.matching = matching;
                    settings.reservation_depth = 2;
                    let [sharded, mut unsharded] =
                        schedulers.each_mut().map(|scheduler| scheduler.pass(&settings, &pending, now));
                    for grant in &mut unsharded.grants {
                        graph.normalize(&mut grant.resources);
                    }
                    prop_assert_eq!(&sharded, &unsharded);
                    for grant in sharded.grants {
                        let position = pending.iter().position(|job| job.attempt == grant.attempt).unwrap();
                        let job = pending.remove(position);
                        let interval = Interval::allocated_until(now.after(job.spec.limit));
                        let when = StartTime::Now { until: interval.end };
                        prop_assert_eq!(schedulers[0].resource_state.check(&grant.resources, when), Ok(()));
                        apply(&mut schedulers, Change::Booked(grant.resources.clone(), interval));
                        running.push((grant.resources, interval));
                    }
                }
            }
        }
        prop_assert_eq!(schedulers[1].shards.round_trips, 0);
    }
}
