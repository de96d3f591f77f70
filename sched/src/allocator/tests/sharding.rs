//! Sharding is invisible.

use proptest::prelude::*;

use super::*;
use crate::allocator::pass_state::Scene;
use crate::graph::{Graph, Hold};
use crate::job::{Attempt, Ticket};
use crate::matcher::{Change, Machine};
use crate::sim::Shards;
use crate::time::{Term, Timestamp, When};

#[derive(Clone, Debug)]
enum Step {
    Submit(Wish, Option<u64>),
    End(prop::sample::Index),
    Flip(prop::sample::Index),
    Wait(u64),
    Pass,
}

fn any_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        6 => (any_wish(), prop::option::weighted(0.8, 1..60u64)).prop_map(|(wish, minutes)| Step::Submit(wish, minutes)),
        2 => any::<prop::sample::Index>().prop_map(Step::End),
        1 => any::<prop::sample::Index>().prop_map(Step::Flip),
        1 => (1..30u64).prop_map(Step::Wait),
        2 => Just(Step::Pass),
    ]
}

/// A machine with its allocator, given holds in any order.
struct Side(Machine, Shards, Allocator);

impl Side {
    fn new(graph: Graph) -> Self {
        let machine = Machine::new(Arc::new(graph));
        let shards = Shards::new(&machine);
        Self(machine, shards, Allocator::default())
    }

    fn pass(&mut self, settings: &Settings, jobs: &[Ticket], now: Timestamp) -> Verdicts {
        let Self(machine, shards, allocator) = self;
        let scene = Scene::new(machine.clone(), settings.clone(), now);
        let jobs = allocator.compile(&scene, jobs.to_vec());
        let mut plan = Plan::new(scene, jobs, std::mem::take(&mut allocator.memory));
        let verdicts = shards.carry_out(&mut plan).unwrap();
        allocator.learn(plan);
        verdicts
    }

    fn apply(&mut self, mut change: Change) {
        if let Change::Booked(holds, _) | Change::Released(holds, _) = &mut change {
            self.0.graph().tidy(holds);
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
        policy in prop_oneof![any_queue_policy(), Just(Policy::Easy)],
        matching in any_policy(),
    ) {
        let mut sides = [Graph::new(inventory.clone()), Graph::unsharded(inventory)].map(|graph| Side::new(graph.unwrap()));
        let graph = sides[0].0.graph().clone();
        let (mut pending, mut running, mut now) = (Vec::<Ticket>::new(), Vec::<(Vec<Hold>, Term)>::new(), Timestamp(0));
        for (number, step) in (1..).zip(steps.into_iter().chain([Step::Pass])) {
            let mut changes = Vec::new();
            match step {
                Step::Submit(wish, minutes) => pending.extend(wish.spec(&graph, minutes).map(|spec| {
                    Ticket { attempt: Attempt { job: JobId(number), number: 1 }, user: Uid(1), spec: Arc::new(spec), submitted: now, array: None }
                })),
                Step::End(_) if running.is_empty() => {}
                Step::End(which) => {
                    let (holds, term) = running.remove(which.index(running.len()));
                    changes.push(Change::Released(holds, term));
                }
                Step::Flip(which) => {
                    let vertex = *which.get(graph.hosts());
                    changes.push(Change::Marked { what: Hold { vertex, share: 1 }, down: sides[0].0.down(vertex) == 0 });
                }
                Step::Wait(minutes) => now.0 += 60_000 * minutes,
                Step::Pass => {
                    let mut settings = Settings::default();
                    (settings.policy, settings.matching, settings.reservation_depth) = (policy, matching, 2);
                    let [sharded, mut whole] = sides.each_mut().map(|side| side.pass(&settings, &pending, now));
                    whole.grants.iter_mut().for_each(|grant| graph.tidy(&mut grant.holds));
                    prop_assert_eq!(&sharded, &whole);
                    for grant in sharded.grants {
                        let job = pending.remove(pending.iter().position(|job| job.attempt == grant.attempt).unwrap());
                        let term = Term::held_until(now.after(job.spec.limit));
                        prop_assert_eq!(sides[0].0.check(&grant.holds, When::Now { until: term.end }), Ok(()));
                        sides.iter_mut().for_each(|side| side.apply(Change::Booked(grant.holds.clone(), term)));
                        running.push((grant.holds, term));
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
