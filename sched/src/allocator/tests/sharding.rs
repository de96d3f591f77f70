//! Sharding is invisible.

use proptest::prelude::*;

use super::*;
use crate::allocator::pass_state::PassState;
use crate::graph::{Graph, ResourceUnits};
use crate::job::{Attempt, QueuedJob};
use crate::matcher::{Change, ResourceState};
use crate::sim::Shards;
use crate::time::{Interval, StartTime, Timestamp};

#[derive(Clone, Debug)]
enum Step {
    Submit(SampleRequest, Option<u64>),
    End(prop::sample::Index),
    Flip(prop::sample::Index),
    Wait(u64),
    Pass,
}

fn any_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        6 => (any_request(), prop::option::weighted(0.8, 1..60u64)).prop_map(|(wish, minutes)| Step::Submit(wish, minutes)),
        2 => any::<prop::sample::Index>().prop_map(Step::End),
        1 => any::<prop::sample::Index>().prop_map(Step::Flip),
        1 => (1..30u64).prop_map(Step::Wait),
        2 => Just(Step::Pass),
    ]
}

/// A machine with its allocator, given holds in any order.
struct Side(ResourceState, Shards, Allocator);

impl Side {
    fn new(graph: Graph) -> Self {
        let machine = ResourceState::new(Arc::new(graph));
        let shards = Shards::new(&machine);
        Self(machine, shards, Allocator::default())
    }

    fn pass(&mut self, settings: &Settings, jobs: &[QueuedJob], now: Timestamp) -> Decisions {
        let Self(machine, shards, allocator) = self;
        let state = PassState::new(machine.clone(), settings.clone(), now);
        let jobs = allocator.compile(&state, jobs.to_vec());
        let mut pass = Pass::new(state, jobs, std::mem::take(&mut allocator.caches));
        let decisions = shards.carry_out(&mut pass).unwrap();
        allocator.learn(pass);
        decisions
    }

    fn apply(&mut self, mut change: Change) {
        if let Change::Booked(resources, _) | Change::Released(resources, _) = &mut change {
            self.0.graph().normalize(resources);
        }
        self.0.apply(&change);
        self.1.apply(&change);
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn sharded_placement_equals_unsharded_placement(
        inventory in any_inventory(),
        steps in prop::collection::vec(any_step(), 1..60),
        policy in prop_oneof![any_queue_policy(), Just(QueuePolicy::Easy)],
        matching in any_policy(),
    ) {
        let mut sides = [Graph::new(inventory.clone()), Graph::unsharded(inventory)].map(|graph| Side::new(graph.unwrap()));
        let graph = sides[0].0.graph().clone();
        let (mut pending, mut running, mut now) = (Vec::<QueuedJob>::new(), Vec::<(Vec<ResourceUnits>, Interval)>::new(), Timestamp(0));
        for (number, step) in (1..).zip(steps.into_iter().chain([Step::Pass])) {
            let mut changes = Vec::new();
            match step {
                Step::Submit(wish, minutes) => pending.extend(wish.spec(&graph, minutes).map(|spec| {
                    QueuedJob { attempt: Attempt { job: JobId(number), number: 1 }, user: Uid(1), spec: Arc::new(spec), submitted: now, array: None }
                })),
                Step::End(_) if running.is_empty() => {}
                Step::End(which) => {
                    let (holds, term) = running.remove(which.index(running.len()));
                    changes.push(Change::Released(holds, term));
                }
                Step::Flip(which) => {
                    let vertex = *which.get(graph.hosts());
                    changes.push(Change::Marked { what: ResourceUnits { vertex, units: 1 }, down: sides[0].0.down(vertex) == 0 });
                }
                Step::Wait(minutes) => now.0 += 60_000 * minutes,
                Step::Pass => {
                    let mut settings = Settings::default();
                    (settings.policy, settings.matching, settings.reservation_depth) = (policy, matching, 2);
                    let [sharded, mut whole] = sides.each_mut().map(|side| side.pass(&settings, &pending, now));
                    whole.grants.iter_mut().for_each(|grant| graph.normalize(&mut grant.resources));
                    prop_assert_eq!(&sharded, &whole);
                    for grant in sharded.grants {
                        let job = pending.remove(pending.iter().position(|job| job.attempt == grant.attempt).unwrap());
                        let term = Interval::held_until(now.after(job.spec.limit));
                        prop_assert_eq!(sides[0].0.check(&grant.resources, StartTime::Now { until: term.end }), Ok(()));
                        sides.iter_mut().for_each(|side| side.apply(Change::Booked(grant.resources.clone(), term)));
                        running.push((grant.resources, term));
                    }
                }
            }
            for change in changes {
                sides.iter_mut().for_each(|side| side.apply(change.clone()));
            }
        }
        prop_assert_eq!(sides[1].1.exchanges, 0);
    }
}
