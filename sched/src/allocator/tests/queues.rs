//! Tests of queue limits, queue weights and the record of each user's use.

use super::*;
use crate::agent::{Agent, Progress};
use crate::ledger::Command;

#[test]
fn a_limit_below_what_is_in_use_refuses_only_new_placements() {
    let mut world = World::new(uniform(1, 2));
    let mut jobs = Vec::from([(); 3].map(|()| world.submit(&cores(2), None)));
    world.launch();
    jobs.push(world.submit(&cores(2), None));
    let stale = world.plan().grants;
    world.edit_queue("default", "max=core=4").unwrap();
    world.fail_over();
    let Ok(Reply::Granted { refused }) = world.commit(Command::Grant(stale)) else { panic!() };
    assert_eq!(refused[0].1, "over a limit: queue `default` allows 4 cores, with 6 in use");
    world.end(jobs[0]);
    assert_eq!(world.job(jobs[3]).state, State::Pending);
    world.end(jobs[1]);
    assert_eq!(world.job(jobs[3]).state, State::Running);
}

#[test]
fn jobs_above_a_lowered_limit_stay_on_record_in_whatever_order_their_agents_return() {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let mut world = World::new(uniform(1, 4));
        let running = [(); 3].map(|()| world.submit(&cores(4), None));
        world.launch();
        world.edit_queue("default", "max=core=4").unwrap();
        world.fail_over();
        for (node, job) in order.map(|node| (format!("node{node}"), running[node])) {
            let mut agent =
                Agent::new(format!("{node}:2"), false, world.ledger.index(), world.ledger.version());
            agent.recover(world.job(job).attempt(), Progress::default(), crate::agent::Started::Yes);
            world.agents.insert(node.clone(), agent);
            assert!(world.sync(&node));
        }
        let next = world.submit(&cores(1), None);
        world.launch();
        assert_eq!(world.statuses(&running), ["node0", "node1", "node2"]);
        assert_eq!(world.statuses(&[next]), ["over a limit: queue `default` allows 4 cores, with 12 in use"]);
    }
}

#[test]
fn a_job_that_would_spread_past_a_node_limit_takes_idle_nodes_or_waits_without_blocking() {
    for rule in ["max-per-job=node=1", "max=node=1"] {
        let mut world = World::new(uniform(1, 3));
        world.configure("depth=3");
        world.edit_queue("one", rule).unwrap();
        let tasks = Flags { tasks: Some(4), ..Flags::default() };
        let pinned = |node: &str| Flags { requires: format!("host:{node}").parse().unwrap(), ..cores(1) };
        for node in ["node0", "node1"] {
            world.submit(&pinned(node), None);
        }
        let blocker = world.submit(&pinned("node2"), None);
        let spec = Spec { queue: "one".into(), ..spec(&world.graph, &tasks, None) };
        let array = world
            .submit_as(1, spec, Conditions { array: Some("1-9".into()), ..Conditions::default() })
            .unwrap();
        let last = world.submit(&cores(1), None);
        world.launch();
        assert_eq!(world.statuses(&[last]), ["node0"], "{rule}");
        assert!(world.statuses(&[array])[0].starts_with("over a limit: queue `one` allows 1 node"));
        world.end(blocker);
        assert_eq!(world.statuses(&[JobId(array.0 + 1)]), ["node2"], "{rule}");
    }
}

#[test]
fn busy_queues_share_the_cluster_by_weight() {
    let mut world = World::new(uniform(1, 1));
    world.edit_queue("big", "weight=3").unwrap();
    let arrays = ["big", "default"].map(|queue| {
        let spec = Spec { queue: queue.into(), ..spec(&world.graph, &whole_nodes(1), None) };
        world.submit_as(1, spec, Conditions { array: Some("1-99".into()), ..Conditions::default() }).unwrap()
    });
    world.launch();
    for _ in 1..40 {
        world.pass_minutes(10);
        let running = world.ledger.allocated_jobs().next().unwrap().queued.attempt.job;
        world.end(running);
    }
    assert_eq!(arrays.map(|id| 99 - world.job(id).array.as_ref().unwrap().unstarted_count()), [30, 10]);
}

#[test]
fn a_users_usage_adds_up_and_its_recent_part_decays() {
    let mut world = World::new(uniform(1, 1));
    world.configure("half_life=1h");
    let job = world.submit(&cores(2), None);
    world.launch();
    world.pass_minutes(60);
    world.end(job);
    let (_, _, account) = world.ledger.user_usages(minute(150)).next().unwrap();
    assert_eq!(
        (account.attempts, account.used[&world.graph.type_named("core").unwrap()]),
        (1, 2 * 3_600_000)
    );
    assert!((account.recent() - 0.25 * 0.5f64.powf(1.5)).abs() < 1e-12, "{}", account.recent());
}
