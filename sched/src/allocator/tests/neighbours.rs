//! No job blocks or starves another, or uses what another holds.

use std::cell::Cell;
use std::time::Duration;

use super::*;
use crate::job::{JobKind, Outcome};

fn submit_as(world: &mut World, user: u32, flags: &Flags, text: &str) -> JobId {
    let spec = Spec { placement_rules: placement_rules(text), ..spec(&world.graph, flags, Some(10)) };
    world.submit_as(user, spec, Conditions::default()).unwrap()
}

fn submit_without_memory(world: &mut World, flags: &Flags) -> JobId {
    world.submit_with(flags, None, |spec| Arc::make_mut(&mut spec.request).add_default_memory())
}

#[test]
fn a_job_that_names_no_memory_holds_its_cores_share_and_waits_for_it() {
    let mut world = World::new(uniform(1, 1));
    submit_without_memory(&mut world, &cores(2));
    world.launch();
    assert_eq!(world.usage("memory").allocated, 4);
    let greedy = submit_without_memory(&mut world, &Flags { memory: 3 * GIB, ..cores(1) });
    let last = submit_without_memory(&mut world, &cores(1));
    world.launch();
    assert_eq!(world.standings(&[greedy, last]), ["node0", "waiting for resources"]);
    assert_eq!(world.usage("memory").allocated, 7);
}

#[test]
fn jobs_that_wait_for_gpus_do_not_use_up_the_depth() {
    let mut world = under(QueuePolicy::Easy, uniform(1, 1));
    world.configure("depth=4");
    let on_gpus = [(); 10].map(|()| world.submit(&Flags { gpus: 1, ..cores(1) }, Some(10)));
    let on_cores = world.submit(&cores(1), Some(10));
    world.launch();
    assert_eq!(world.standings(&[on_cores]), ["node0"]);
    assert_eq!(world.standings(&on_gpus[9..]), ["waiting behind job 2"]);
}

/// Replaces each small job that ends by another, and tells whether a large one starts all the same.
fn starts_among_small_jobs(world: &mut World, small: &str, large: (&Flags, &str)) -> bool {
    let mut jobs = Vec::new();
    let mut submit_small = |world: &mut World| {
        jobs.push(submit_as(world, 1, &cores(1), small));
        world.launch();
        world.pass_minutes(3);
        end_overdue(world, &jobs);
    };
    for _ in 0..3 {
        submit_small(world);
    }
    let large = submit_as(world, 1, large.0, large.1);
    for _ in 0..8 {
        submit_small(world);
    }
    world.job(large).started.is_some()
}

#[test]
fn a_large_job_under_a_limit_or_with_avoid_starts_in_the_end() {
    for policy in QueuePolicy::ALL {
        let mut limited = under(policy, uniform(1, 4));
        limited.edit_queue("default", "max-per-user=core=4").unwrap();
        assert!(starts_among_small_jobs(&mut limited, "", (&cores(4), "")), "{policy}");
        let mut small = under(policy, uniform(1, 2));
        assert!(starts_among_small_jobs(&mut small, "label=a", (&nodes(2), "avoid=a")), "{policy}");
    }
}

#[test]
fn labels_are_each_users_own() {
    let mut world = World::new(uniform(1, 1));
    submit_as(&mut world, 1, &cores(1), "label=db avoid=web");
    let jobs = [2, 1].map(|user| submit_as(&mut world, user, &cores(1), "label=web avoid=db"));
    world.launch();
    assert_eq!(jobs.map(|job| world.job(job).state), [State::Running, State::Pending]);
}

#[test]
fn an_allocation_is_preempted_after_the_grace() {
    let mut world = World::new(uniform(1, 1));
    world.configure("preempt=true preempt_grace=1m");
    let allocation = world.submit_with(&whole_nodes(1), None, |spec| {
        spec.kind = JobKind::Allocation { key: "mine".into(), digest: [0; 16] };
        spec.tasks.clear();
    });
    world.launch();
    let urgent = world.submit_with(&whole_nodes(1), None, |spec| spec.urgency = 20);
    world.launch();
    assert_eq!(world.standings(&[urgent]), ["preempting job 1"]);
    world.pass_minutes(1);
    world.launch();
    assert_eq!(world.job(allocation).outcome, Some(Outcome::Preempted));
    assert_eq!(world.standings(&[urgent]), ["node0"]);
}

#[test]
fn jobs_past_the_depth_wait_for_their_labels_too() {
    let mut world = World::new(uniform(1, 1));
    world.configure("depth=2");
    let jobs = [(); 8].map(|()| submit_as(&mut world, 1, &cores(1), "label=a avoid=a"));
    world.launch();
    assert_eq!(world.standings(&jobs[7..]), world.standings(&jobs[1..2]));
}

thread_local! {
    static READINGS: Cell<u64> = const { Cell::new(0) };
}

/// By this clock, each search takes a second.
fn slow_clock() -> Duration {
    Duration::from_secs(READINGS.replace(READINGS.get() + 1))
}

#[test]
fn a_pass_searches_for_only_a_few_of_one_users_costly_jobs_and_the_rest_take_turns() {
    for policy in [QueuePolicy::Easy, QueuePolicy::Hybrid, QueuePolicy::Conservative] {
        let mut world = under(policy, uniform(1, 2));
        world.local.allocator = Allocator::default().with_clock(slow_clock);
        submit_as(&mut world, 1, &whole_nodes(1), "");
        world.launch();
        let wide = [(); 40].map(|()| submit_as(&mut world, 1, &whole_nodes(2), ""));
        let small = [1, 2].map(|user| submit_as(&mut world, user, &cores(1), ""));
        let before = READINGS.get();
        assert!(world.schedule());
        assert!(READINGS.get() - before < 30, "{policy}");
        assert_eq!(small.map(|job| world.job(job).state), [State::Pending, State::Running], "{policy}");
        world.launch();
        assert_eq!(world.job(small[0]).state, State::Running, "{policy}");
        assert!(
            world.standings(&wide).iter().all(|reason| reason.starts_with("waiting for resources")),
            "{policy}"
        );
        world.run_all();
        assert_eq!(world.standings(&wide), ["completed"; 40]);
    }
}

#[test]
fn separate_jobs_that_share_a_label_spread_and_a_slow_pass_ends_early() {
    let mut world = World::new(uniform(2, 4));
    world.local.allocator = Allocator::default().with_clock(slow_clock);
    let jobs = [(); 4].map(|()| submit_as(&mut world, 1, &cores(1), "label=a spread="));
    assert!(world.schedule());
    assert_eq!(world.ledger.holding_jobs().count(), 2);
    world.launch();
    assert_eq!(world.standings(&jobs), ["node0", "node2", "node1", "node3"]);
}

#[test]
fn no_job_past_the_depth_overtakes_the_first_in_line() {
    let mut world = under(QueuePolicy::Fcfs, uniform(1, 1));
    world.configure("depth=2 fair_share=0");
    let jobs = [1, 1, 1, 1, 2].map(|count| world.submit(&cores(count), Some(10)));
    world.launch();
    assert_eq!(world.standings(&jobs), ["node0", "node0", "node0", "node0", "waiting for resources"]);
}
