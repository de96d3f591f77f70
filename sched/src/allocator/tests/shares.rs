//! Queues, their limits, and fair shares.

use std::time::Duration;

use super::*;
use crate::agent::{Agent, Progress};
use crate::ledger::{Command, Update};

fn submit_to(world: &mut World, queue: &str, user: u32, flags: &Flags) -> Result<JobId, String> {
    let spec = Spec { queue: queue.into(), ..spec(&world.graph, flags, None) };
    world.submit_as(user, spec, Conditions::default())
}

#[test]
fn a_queue_refuses_what_its_rules_or_its_parents_forbid() {
    let mut world = World::new(uniform(1, 4));
    world.edit_queue("lab", "users=1,2 max=core=8 max-time=1h").unwrap();
    world.edit_queue("lab.ml", "requires=host:node[2-3] default-time=5 max-per-job=gpu=1").unwrap();
    world.edit_queue("fast", "requires=quick").unwrap();
    world.fail_over();
    for (queue, user, flags, why) in [
        ("lab.nl", 1, nodes(1), "there is no queue `lab.nl`; did you mean `lab.ml`?"),
        ("lab.ml", 3, nodes(1), "user 3 may not submit to queue `lab`"),
        ("lab", 1, whole_nodes(3), "the job needs 12 cores, but queue `lab` allows 8"),
        ("lab.ml", 1, Flags { gpus: 1, ..nodes(2) }, "the job needs 2 gpus, but queue `lab.ml` allows 1"),
        ("lab.ml", 1, nodes(3), "can never run in queue `lab.ml`, which requires `host:node[2-3]`"),
        ("fast", 1, nodes(1), "none has the property `quick`"),
    ] {
        let refusal = submit_to(&mut world, queue, user, &flags).unwrap_err();
        assert!(refusal.contains(why), "{refusal}");
    }
    let jobs = ["lab", "lab.ml"].map(|queue| submit_to(&mut world, queue, 2, &nodes(1)).unwrap());
    world.launch();
    assert_eq!(world.standings(&jobs), ["node0", "node2"]);
    assert_eq!(
        jobs.map(|job| world.job(job).spec.limit),
        [3600, 300].map(|limit| Some(Duration::from_secs(limit)))
    );
    let longer = JobAction::Update(Update { limit: Some(None), ..Update::default() });
    assert_eq!(
        world.control(jobs[1], longer).unwrap_err(),
        "job 2: queue `lab` allows a time limit of 1:00:00; ask for less"
    );
}

#[test]
fn ssd_that_only_the_racks_together_have_is_refused_with_what_one_rack_has() {
    let mut world = World::new(uniform(2, 4));
    for (count, ssd, why) in [
        (
            3,
            60,
            "3 nodes, each with 60 GiB of ssd from its own rack, but the whole machine has room for 2; no rack has more than 100 GiB of ssd",
        ),
        (1, 150, "150 GiB of ssd in one rack, but the largest, rack0, has 100 GiB"),
    ] {
        let refusal =
            submit_to(&mut world, "default", 1, &Flags { ssd: ssd * GIB, ..nodes(count) }).unwrap_err();
        assert!(refusal.contains(why), "{refusal}");
    }
}

#[test]
fn a_bad_edit_changes_nothing() {
    let mut world = World::new(uniform(1, 4));
    world.edit_queue("a", "guaranteed=core=8").and(world.edit_queue("a.x", "guaranteed=cores=6")).unwrap();
    submit_to(&mut world, "a.x", 1, &nodes(1)).unwrap();
    let before = world.ledger.queues().clone();
    for (name, rules, why) in [
        ("b.x", "", "there is no queue `b`"),
        ("a..x", "", "a queue's name has"),
        ("a.y", "guaranteed=core=3", "the queues in `a` are guaranteed more than its own 8 cores"),
        ("a", "weight=2 max=core=7", "queue `a` is guaranteed more than its maximum, 7 cores"),
        ("a", "default= max=croe=1", "--max: unknown resource `croe`; did you mean `core`?"),
        ("a", "max=memory=8", "--max: `8` is not a size"),
        ("a", "weight=0", "--weight: `0` is not a number from 1"),
    ] {
        let refusal = world.edit_queue(name, rules).unwrap_err();
        assert!(refusal.starts_with(why), "{refusal}");
    }
    for (name, why) in
        [("default", "is the default queue"), ("a", "lies in `a`"), ("a.x", "job 1 is still in")]
    {
        let refusal =
            world.commit(Command::EditQueue { name: name.into(), edit: QueueEdit::Remove }).unwrap_err();
        assert!(refusal.to_string().contains(why), "{refusal}");
    }
    assert_eq!(world.ledger.queues(), &before);
}

#[test]
fn a_stopped_queue_starts_nothing_and_a_disabled_one_accepts_nothing() {
    let mut world = under(QueuePolicy::Fcfs, uniform(1, 1));
    world.edit_queue("a", "stopped=true").and(world.edit_queue("a.x", "")).unwrap();
    let jobs = ["a.x", "default"].map(|queue| submit_to(&mut world, queue, 1, &nodes(1)).unwrap());
    world.launch();
    assert_eq!(world.standings(&jobs), ["queue `a` is stopped", "node0"]);
    world.edit_queue("a", "stopped=false disabled=true").unwrap();
    world.launch();
    assert_eq!(world.standings(&jobs), ["node0", "node0"]);
    assert_eq!(
        submit_to(&mut world, "a.x", 1, &nodes(1)).unwrap_err(),
        "queue `a` is disabled, and accepts no jobs"
    );
}

#[test]
fn maximums_bind_within_one_pass_and_across_nested_queues() {
    let mut world = under(QueuePolicy::Fcfs, uniform(1, 4));
    world.edit_queue("a", "max=core=6").and(world.edit_queue("a.x", "max-jobs-per-user=1")).unwrap();
    let wanted = [("a.x", 1, 2), ("a.x", 1, 1), ("a.x", 2, 2), ("a", 1, 3), ("a", 1, 2), ("default", 1, 4)];
    let jobs = wanted.map(|(queue, user, count)| submit_to(&mut world, queue, user, &cores(count)).unwrap());
    world.schedule();
    let per_user = "over a limit: queue `a.x` allows 1 running job per user, with 1 in use";
    let in_all = "over a limit: queue `a` allows 6 cores, with 6 in use";
    assert_eq!(world.standings(&jobs), ["node0", per_user, "node0", in_all, "node1", "node2"]);
    assert_eq!(
        [1, 3].map(|job| world.ledger.rivals(world.job(jobs[job]))),
        [vec![jobs[0]], vec![jobs[0], jobs[2], jobs[4]]]
    );
}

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
            assert!(world.talk(&node));
        }
        let next = world.submit(&cores(1), None);
        world.launch();
        assert_eq!(world.standings(&running), ["node0", "node1", "node2"]);
        assert_eq!(
            world.standings(&[next]),
            ["over a limit: queue `default` allows 4 cores, with 12 in use"]
        );
    }
}

#[test]
fn a_job_that_would_straggle_past_a_limit_takes_idle_nodes_or_waits_aside() {
    for rule in ["max-per-job=node=1", "max=node=1"] {
        let mut world = World::new(uniform(1, 3));
        world.configure("depth=3");
        world.edit_queue("one", rule).unwrap();
        let tasks = Flags { tasks: Some(4), ..Flags::default() };
        let pinned = |node: &str| Flags { requires: format!("host:{node}").parse().unwrap(), ..cores(1) };
        ["node0", "node1"].into_iter().for_each(|node| _ = world.submit(&pinned(node), None));
        let blocker = world.submit(&pinned("node2"), None);
        let spec = Spec { queue: "one".into(), ..spec(&world.graph, &tasks, None) };
        let array = world
            .submit_as(1, spec, Conditions { array: Some("1-9".into()), ..Conditions::default() })
            .unwrap();
        let last = world.submit(&cores(1), None);
        world.launch();
        assert_eq!(world.standings(&[last]), ["node0"], "{rule}");
        assert!(world.standings(&[array])[0].starts_with("over a limit: queue `one` allows 1 node"));
        world.end(blocker);
        assert_eq!(world.standings(&[JobId(array.0 + 1)]), ["node2"], "{rule}");
    }
}

#[test]
fn a_queue_goes_first_only_up_to_its_guarantee() {
    let mut world = World::new(uniform(1, 1));
    world.edit_queue("owed", "guaranteed=core=2").unwrap();
    let queues = ["default", "default", "default", "owed", "owed", "owed"];
    let jobs = queues.map(|queue| submit_to(&mut world, queue, 1, &cores(1)).unwrap());
    world.schedule();
    assert_eq!(
        jobs.map(|job| world.job(job).state == State::Running),
        [true, true, false, true, true, false]
    );
}

#[test]
fn recent_use_puts_a_user_back_until_age_or_decay_makes_up_for_it() {
    let first_to_start = |settings: &str, head_start: u64| {
        let mut world = World::new(uniform(1, 1));
        world.configure(settings);
        let past = [(1, 60), (2, 10)].map(|(user, minutes)| {
            let job = submit_to(&mut world, "", user, &whole_nodes(1)).unwrap();
            world.launch();
            world.pass_minutes(minutes);
            if user == 1 {
                world.end(job);
            }
            job
        });
        world.edit_queue("default", "stopped=true").unwrap();
        world.end(past[1]);
        let heavy = submit_to(&mut world, "", 1, &whole_nodes(1)).unwrap();
        world.pass_minutes(head_start);
        submit_to(&mut world, "", 2, &whole_nodes(1)).unwrap();
        world.fail_over();
        world.edit_queue("default", "stopped=false").unwrap();
        world.launch();
        if world.job(heavy).state == State::Running { "heavy" } else { "light" }
    };
    assert_eq!(first_to_start("", 5), "light");
    assert_eq!(first_to_start("fair_share=0", 5), "heavy");
    assert_eq!(first_to_start("", 24 * 60), "heavy");
    assert_eq!(first_to_start("half_life=1m", 5), "heavy");
}

#[test]
fn busy_queues_share_the_machine_by_weight() {
    let mut world = World::new(uniform(1, 1));
    world.edit_queue("big", "weight=3").unwrap();
    let arrays = ["big", "default"].map(|queue| {
        let spec = Spec { queue: queue.into(), ..spec(&world.graph, &whole_nodes(1), None) };
        world.submit_as(1, spec, Conditions { array: Some("1-99".into()), ..Conditions::default() }).unwrap()
    });
    world.launch();
    for _ in 1..40 {
        world.pass_minutes(10);
        let running = world.ledger.holders().next().unwrap().queued.attempt.job;
        world.end(running);
    }
    assert_eq!(arrays.map(|id| 99 - world.job(id).array.as_ref().unwrap().unborn_count()), [30, 10]);
}

#[test]
fn an_account_adds_up_use_and_halves_the_recent_part() {
    let mut world = World::new(uniform(1, 1));
    world.configure("half_life=1h");
    let job = world.submit(&cores(2), None);
    world.launch();
    world.pass_minutes(60);
    world.end(job);
    let (_, _, account) = world.ledger.accounts(minute(150)).next().unwrap();
    assert_eq!((account.runs, account.used[&world.graph.kind("core").unwrap()]), (1, 2 * 3_600_000));
    assert!((account.recent() - 0.25 * 0.5f64.powf(1.5)).abs() < 1e-12, "{}", account.recent());
}
