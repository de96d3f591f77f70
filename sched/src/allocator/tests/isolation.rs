//! Tests that jobs are isolated from one another: no job starves another, takes its memory, or slows its
//! scheduling.

use std::cell::Cell;
use std::time::Duration;

use super::*;

/// Submits a ten-minute job with the placement rules in `text`.
fn submit_as(world: &mut World, user: u32, flags: &Flags, text: &str) -> JobId {
    let spec = Spec { placement_rules: placement_rules(text), ..spec(&world.graph, flags, Some(10)) };
    world.submit_as(user, spec, Conditions::default()).unwrap()
}

/// Submits a job that gets the default amount of memory unless its flags give an amount.
fn submit_without_memory(world: &mut World, flags: &Flags) -> JobId {
    world.submit_with(flags, None, |spec| Arc::make_mut(&mut spec.request).add_default_memory())
}

#[test]
fn a_job_that_names_no_memory_gets_and_waits_for_memory_in_proportion_to_its_cores() {
    let mut world = World::new(uniform(1, 1));
    submit_without_memory(&mut world, &cores(2));
    world.launch();
    assert_eq!(world.usage("memory").allocated, 4);
    let greedy = submit_without_memory(&mut world, &Flags { memory: 3 * GIB, ..cores(1) });
    let last = submit_without_memory(&mut world, &cores(1));
    world.launch();
    assert_eq!(world.statuses(&[greedy, last]), ["node0", "waiting for resources"]);
    assert_eq!(world.usage("memory").allocated, 7);
}

/// Submits a small job every three minutes, and one large job among them. Returns whether the large job
/// starts. The strings are the jobs' placement rules.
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
fn a_label_affects_only_jobs_of_the_same_user() {
    let mut world = World::new(uniform(1, 1));
    submit_as(&mut world, 1, &cores(1), "label=db avoid=web");
    let jobs = [2, 1].map(|user| submit_as(&mut world, user, &cores(1), "label=web avoid=db"));
    world.launch();
    assert_eq!(jobs.map(|job| world.job(job).state), [State::Running, State::Pending]);
}

#[test]
fn a_job_beyond_the_depth_shows_the_same_plugin_reason_as_the_first_of_its_lane() {
    let mut world = World::new(uniform(1, 1));
    world.configure("depth=2");
    let jobs = [(); 8].map(|()| submit_as(&mut world, 1, &cores(1), "label=a avoid=a"));
    world.launch();
    assert_eq!(world.statuses(&jobs[7..]), world.statuses(&jobs[1..2]));
}

thread_local! {
    static READINGS: Cell<u64> = const { Cell::new(0) };
}

/// A clock that advances by a second each time it is read, so that every search seems to take a second.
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
        // Counts of what is free do not rule these jobs out, so each needs a search.
        let on_busy_node = Flags { requires: "host:node0".parse().unwrap(), ..whole_nodes(1) };
        let costly = [(); 40].map(|()| submit_as(&mut world, 1, &on_busy_node, ""));
        let small = [1, 2].map(|user| submit_as(&mut world, user, &cores(1), ""));
        let before = READINGS.get();
        assert!(world.schedule());
        assert!(READINGS.get() - before < 30, "{policy}");
        assert_eq!(small.map(|job| world.job(job).state), [State::Pending, State::Running], "{policy}");
        world.launch();
        assert_eq!(world.job(small[0]).state, State::Running, "{policy}");
        assert!(
            world.statuses(&costly).iter().all(|reason| reason.starts_with("waiting for resources")),
            "{policy}"
        );
        world.run_all();
        assert_eq!(world.statuses(&costly), ["completed"; 40]);
    }
}

#[test]
fn separate_jobs_that_share_a_label_spread_and_a_slow_pass_ends_early() {
    let mut world = World::new(uniform(2, 4));
    world.local.allocator = Allocator::default().with_clock(slow_clock);
    let jobs = [(); 4].map(|()| submit_as(&mut world, 1, &cores(1), "label=a spread="));
    assert!(world.schedule());
    assert_eq!(world.ledger.running_jobs().count(), 2);
    world.launch();
    assert_eq!(world.statuses(&jobs), ["node0", "node2", "node1", "node3"]);
}
