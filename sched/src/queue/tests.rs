use std::sync::Arc;

use proptest::prelude::*;

use super::{Candidate, Policy, Round, Wait};
use crate::graph::{Graph, Hold};
use crate::job::{Attempt, JobId, State};
use crate::ledger::{Command, Selection};
use crate::machine::Machine;
use crate::request::Flags;
use crate::shard::Change;
use crate::testing::*;
use crate::text::hostlist;
use crate::text::units::GIB;
use crate::time::{Term, Timestamp, When};

/// Where each job runs, or why it waits.
fn standings(world: &World, jobs: &[JobId]) -> Vec<String> {
    let standing = |&id: &JobId| match world.queue.reason(id) {
        Some(wait) => wait.to_string(),
        None => hostlist::compress(
            &world.job(id).nodes.iter().map(|&node| world.graph[node].name()).collect::<Vec<_>>(),
        ),
    };
    jobs.iter().map(standing).collect()
}

fn four_jobs(policy: Policy) -> Vec<String> {
    let mut world = World { policy, ..World::new(uniform(2, 4)) };
    let jobs = [(3, 60), (4, 30), (1, 90), (1, 45)]
        .map(|(count, minutes)| world.submit(&whole_nodes(count), Some(minutes)));
    world.schedule();
    standings(&world, &jobs)
}

#[test]
fn fcfs_lets_nothing_pass_a_waiting_job() {
    assert_eq!(
        four_jobs(Policy::Fcfs),
        ["node[0-2]", "waiting for resources", "waiting behind job 2", "waiting behind job 2"]
    );
}

#[test]
fn easy_backfills_only_what_ends_before_the_reservation() {
    assert_eq!(four_jobs(Policy::Easy), ["node[0-2]", "waiting for resources", "would delay job 2", "node3"]);
}

#[test]
fn easy_reserves_a_time_and_not_particular_nodes() {
    let mut world = World::new(uniform(2, 4));
    let (short, _) = (world.submit(&whole_nodes(2), Some(10)), world.submit(&whole_nodes(2), Some(60)));
    world.launch();
    world.end(short);
    // A reservation pinned to node[0-2] would leave the first long job nowhere to run.
    let jobs = [(3, 30), (1, 500), (1, 500)]
        .map(|(count, minutes)| world.submit(&whole_nodes(count), Some(minutes)));
    world.schedule();
    assert_eq!(standings(&world, &jobs), ["waiting for resources", "node0", "would delay job 3"]);
}

#[test]
fn backfill_steps_aside_from_a_node_that_the_waiting_job_must_have() {
    let mut world = World::new(uniform(1, 2));
    world.submit(&nodes(1), Some(10));
    let pinned = Flags { requires: "host:node0".parse().unwrap(), ..whole_nodes(1) };
    let jobs = [world.submit(&pinned, None), world.submit(&nodes(1), Some(60))];
    world.schedule();
    assert_eq!(standings(&world, &jobs), ["waiting for resources", "node1"]);
}

#[test]
fn endless_small_jobs_do_not_starve_a_wide_one() {
    let mut world = World::new(uniform(2, 4));
    let first = world.submit(&whole_nodes(2), None);
    let wide = world.submit(&whole_nodes(3), None);
    let small = [(); 3].map(|()| world.submit(&whole_nodes(1), None));
    world.launch();
    assert_eq!(standings(&world, &small), ["node3", "would delay job 2", "would delay job 2"]);
    world.end(first);
    assert_eq!(standings(&world, &[wide]), ["node[0-2]"]);
}

#[test]
fn a_planned_end_frees_nothing() {
    let mut world = World::new(uniform(1, 1));
    let (late, next) = (world.submit(&whole_nodes(1), Some(1)), world.submit(&whole_nodes(1), Some(1)));
    world.launch();
    world.pass_minutes(10);
    world.launch();
    assert_eq!(world.job(next).state, State::Pending);
    world.end(late);
    assert_eq!(world.job(next).state, State::Running);
}

#[test]
fn the_longest_limit_does_not_wrap_around() {
    let mut world = World::new(uniform(1, 3));
    let limits = [None, Some(u64::MAX / 60)].map(|limit| world.submit(&whole_nodes(1), limit));
    let behind = [world.submit(&whole_nodes(3), Some(5)), world.submit(&whole_nodes(1), Some(5))];
    world.schedule();
    assert_eq!(
        standings(&world, &[limits, behind].concat()),
        ["node0", "node1", "waiting for resources", "node2"]
    );
}

#[test]
fn a_job_that_needs_a_drained_node_blocks_nobody_and_can_be_canceled() {
    for policy in [Policy::Fcfs, Policy::Easy] {
        let mut world = World { policy, ..World::new(uniform(1, 2)) };
        world.commit(Command::Drain { nodes: vec!["node1".into()], reason: "fan".into() }).unwrap();
        let (parked, other) = (world.submit(&nodes(2), None), world.submit(&whole_nodes(1), None));
        world.schedule();
        assert_eq!(
            (world.queue.reason(parked), world.job(other).state),
            (Some(Wait::Unavailable), State::Running)
        );
        world
            .commit(Command::Cancel { user: crate::job::Uid(1), jobs: Selection::These(vec![parked]) })
            .unwrap();
        assert!(world.queue.front(10).is_empty());
    }
}

#[test]
fn a_more_urgent_job_goes_first() {
    let mut world = World::new(uniform(1, 1));
    let plain = world.submit(&whole_nodes(1), None);
    let urgent = crate::job::Spec { urgency: 20, ..spec(&world.graph, &whole_nodes(1), None) };
    let urgent = world.submit_spec(urgent).unwrap();
    world.schedule();
    assert_eq!(standings(&world, &[plain, urgent]), ["waiting for resources", "node0"]);
}

#[test]
fn many_jobs_share_one_exchange_and_a_known_misfit_needs_none() {
    let mut world = World::new(uniform(8, 16));
    let jobs = [(); 60].map(|()| world.submit(&Flags { ssd: GIB, ..nodes(1) }, None));
    world.schedule();
    assert!(jobs.iter().all(|&job| world.job(job).state == State::Running));
    assert_eq!(world.sharded.exchanges, 1);

    // Each rack keeps two cores free, but on different nodes, which its summary cannot show.
    let mut world = World::new(uniform(8, 16));
    world.submit(&Flags { cores: 3, ..nodes(16) }, None);
    world.submit(&whole_nodes(1), None);
    world.submit(&Flags { cores: 2, ..nodes(1) }, None);
    world.schedule();
    let before = world.sharded.exchanges;
    world.schedule();
    assert_eq!(
        world.sharded.exchanges - before,
        1,
        "only the first waiting job's future is asked about again"
    );
}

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
struct Side(Machine, Sharded);

impl Side {
    fn new(graph: Graph) -> Self {
        let machine = Machine::new(Arc::new(graph));
        let sharded = Sharded::new(&machine);
        Self(machine, sharded)
    }

    fn apply(&mut self, mut change: Change) {
        if let Change::Booked(holds, _) | Change::Released(holds, _) = &mut change {
            self.0.graph().tidy(holds);
        }
        self.0.apply(&change);
        self.1.apply(self.0.graph(), &change);
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn sharded_placement_equals_unsharded_placement(
        inventory in any_inventory(),
        steps in prop::collection::vec(any_step(), 1..60),
        policy in prop::sample::select(vec![Policy::Fcfs, Policy::Easy, Policy::Easy]),
        matching in any_policy(),
    ) {
        let mut sides = [Graph::new(inventory.clone()), Graph::unsharded(inventory)].map(|graph| Side::new(graph.unwrap()));
        let graph = sides[0].0.graph().clone();
        let (mut pending, mut running, mut now) = (Vec::<Candidate>::new(), Vec::<(Vec<Hold>, Term)>::new(), Timestamp(0));
        for (number, step) in (1..).zip(steps.into_iter().chain([Step::Pass])) {
            let mut changes = Vec::new();
            match step {
                Step::Submit(wish, minutes) => pending.extend(wish.spec(&graph, minutes).map(|spec| {
                    Candidate { attempt: Attempt { job: JobId(number), number: 1 }, request: spec.request, limit: spec.limit }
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
                    let round = Round { policy, matching, jobs: pending.clone() };
                    let [sharded, mut whole] = sides.each_mut().map(|Side(machine, side)| side.pass(machine, round.clone(), now));
                    whole.grants.iter_mut().for_each(|grant| graph.tidy(&mut grant.holds));
                    prop_assert_eq!(&sharded, &whole);
                    for grant in sharded.grants {
                        let job = pending.remove(pending.iter().position(|job| job.attempt == grant.attempt).unwrap());
                        let term = Term::held_until(now.after(job.limit));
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

    /// On whole nodes, EASY is a matter of counting.
    #[test]
    fn easy_agrees_with_counting_nodes(jobs in prop::collection::vec((1..=8u32, 1..50u64, 1..50u64), 1..25)) {
        let mut world = World::new(uniform(3, 8));
        let ids: Vec<JobId> = jobs.iter().map(|&(size, limit, _)| world.submit(&whole_nodes(size), Some(limit))).collect();
        // Each is a job with the minute that it started in.
        let (mut minute, mut running, mut waiting) = (0, Vec::<(usize, u64)>::new(), Vec::from_iter(0..jobs.len()));
        while !waiting.is_empty() {
            let mut head = None;
            for job in std::mem::take(&mut waiting) {
                let free_at = |time: Option<u64>| {
                    let busy = running.iter().filter(|&&(job, start)| time.is_none_or(|time| start + jobs[job].1 > time));
                    8 - busy.map(|&(job, _)| jobs[job].0).sum::<u32>()
                };
                let (size, limit, _) = jobs[job];
                let harmless = head.is_none_or(|(need, at)| minute + limit <= at || free_at(Some(at)) >= need + size);
                if size <= free_at(None) && harmless {
                    running.push((job, minute));
                } else {
                    head = head.or_else(|| (minute..).find(|&at| free_at(Some(at)) >= size).map(|at| (size, at)));
                    waiting.push(job);
                }
            }
            world.launch();
            let pending = (0..jobs.len()).filter(|&job| world.job(ids[job]).state == State::Pending);
            prop_assert_eq!(pending.collect::<Vec<_>>(), waiting.clone());

            let end = |&(job, start): &(usize, u64)| start + jobs[job].1.min(jobs[job].2);
            let next = running.iter().map(end).min().unwrap();
            world.pass_minutes(next - std::mem::replace(&mut minute, next));
            let ended: Vec<JobId> = running.extract_if(.., |run| end(run) == next).map(|(job, _)| ids[job]).collect();
            world.commit(Command::Cancel { user: crate::job::Uid(1), jobs: Selection::These(ended) }).unwrap();
            world.settle(|_, effect| !matches!(effect, crate::agent::Effect::Start(_)));
        }
    }
}
