//! The four policies, and advance reservations.

use proptest::prelude::*;

use super::*;
use crate::ledger::{Command, Reservation, Selection};
use crate::matcher::{ResourceState, Shape};
use crate::time::{StartTime, Timestamp};

fn four_jobs(policy: QueuePolicy) -> Vec<String> {
    let mut world = under(policy, uniform(2, 4));
    let jobs = [(3, 60), (4, 30), (1, 90), (1, 45)]
        .map(|(count, minutes)| world.submit(&whole_nodes(count), Some(minutes)));
    world.schedule();
    world.standings(&jobs)
}

#[test]
fn fcfs_lets_nothing_pass_a_waiting_job() {
    assert_eq!(
        four_jobs(QueuePolicy::Fcfs),
        ["node[0-2]", "waiting for resources", "waiting behind job 2", "waiting behind job 2"]
    );
}

#[test]
fn easy_backfills_only_what_ends_before_the_reservation() {
    assert_eq!(
        four_jobs(QueuePolicy::Easy),
        ["node[0-2]", "waiting for resources", "would delay job 2", "node3"]
    );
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
    assert_eq!(world.standings(&jobs), ["waiting for resources", "node0", "would delay job 3"]);
}

#[test]
fn backfill_steps_aside_from_a_node_that_the_waiting_job_must_have() {
    let mut world = World::new(uniform(1, 2));
    world.submit(&nodes(1), Some(10));
    let pinned = Flags { requires: "host:node0".parse().unwrap(), ..whole_nodes(1) };
    let jobs = [world.submit(&pinned, None), world.submit(&nodes(1), Some(60))];
    world.schedule();
    assert_eq!(world.standings(&jobs), ["waiting for resources", "node1"]);
}

#[test]
fn endless_small_jobs_do_not_starve_a_wide_one() {
    let mut world = World::new(uniform(2, 4));
    let first = world.submit(&whole_nodes(2), None);
    let wide = world.submit(&whole_nodes(3), None);
    let small = [(); 3].map(|()| world.submit(&whole_nodes(1), None));
    world.launch();
    assert_eq!(world.standings(&small), ["node3", "would delay job 2", "would delay job 2"]);
    world.end(first);
    assert_eq!(world.standings(&[wide]), ["node[0-2]"]);
}

#[test]
fn a_planned_end_frees_nothing() {
    let mut world = World::new(uniform(1, 1));
    let late = world.submit(&whole_nodes(1), Some(1));
    let next = world.submit(&whole_nodes(1), Some(1));
    world.launch();
    world.pass_minutes(10);
    world.launch();
    assert_eq!(world.job(next).state, State::Pending);
    world.end(late);
    assert_eq!(world.job(next).state, State::Running);
}

#[test]
fn a_cleanup_that_outlasts_the_limit_keeps_the_next_job_waiting() {
    for policy in QueuePolicy::ALL {
        let mut world = under(policy, uniform(1, 1));
        let jobs = [(); 2].map(|()| world.submit(&whole_nodes(1), Some(1)));
        for _ in 0..3 {
            world.run(|_, effect| !matches!(effect, Effect::Clean(..)));
            assert_eq!(jobs.map(|job| world.job(job).state), [State::Completing, State::Pending], "{policy}");
            world.pass_minutes(5);
        }
        world.launch();
        assert_eq!(world.job(jobs[1]).started, Some(minute(15)), "{policy}");
    }
}

#[test]
fn the_hundredth_job_with_ssd_starts_with_no_more_work_than_the_first() {
    let mut world = World::new(uniform(2, 4));
    let rounds = (0..100).map(|_| {
        let exchanges = world.local.shards.exchanges;
        let job = world.submit(&Flags { ssd: 50 * GIB, ..nodes(4) }, None);
        world.schedule();
        assert_eq!(world.job(job).state, State::Running);
        let work = world.local.shards.exchanges - exchanges;
        world.run_all();
        (work, world.local.shards.contents(), world.ledger.resource_state().unwrap().ends.len())
    });
    let rounds = Vec::from_iter(rounds);
    assert!(rounds.iter().all(|pass_jobs| *pass_jobs == rounds[0]));
}

#[test]
fn no_start_is_promised_behind_a_job_that_may_never_end() {
    for (policy, limit) in
        QueuePolicy::ALL.into_iter().flat_map(|own| [(own, None), (own, Some(u64::MAX / 60))])
    {
        let mut world = under(policy, uniform(1, 2));
        world.pass_minutes(1);
        let jobs = [(1, limit), (1, Some(10)), (1, Some(5)), (2, Some(5))]
            .map(|(count, minutes)| world.submit(&whole_nodes(count), minutes));
        world.launch();
        let starts = [jobs[2], jobs[3]].map(|job| world.forecast(&world.job(job).clone()).start);
        assert_eq!(
            (starts, promised(&world, jobs[3])),
            ([Some(minute(11)), None], None),
            "{policy} {limit:?}"
        );
    }
}

#[test]
fn the_longest_limit_does_not_wrap_around() {
    let mut world = World::new(uniform(1, 3));
    let limits = [None, Some(u64::MAX / 60)].map(|limit| world.submit(&whole_nodes(1), limit));
    let behind = [world.submit(&whole_nodes(3), Some(5)), world.submit(&whole_nodes(1), Some(5))];
    world.schedule();
    assert_eq!(
        world.standings(&[limits, behind].concat()),
        ["node0", "node1", "waiting for resources", "node2"]
    );
}

#[test]
fn a_job_that_needs_a_drained_node_blocks_nobody_and_can_be_canceled() {
    for policy in QueuePolicy::ALL {
        let mut world = under(policy, uniform(1, 2));
        world.commit(Command::Drain { nodes: vec!["node1".into()], reason: "fan".into() }).unwrap();
        let parked = world.submit(&nodes(2), None);
        let other = world.submit(&whole_nodes(1), None);
        world.schedule();
        assert_eq!(world.standings(&[parked, other]), [&*PendingReason::Unavailable.to_string(), "node0"]);
        world.control(parked, JobAction::Cancel).unwrap();
        assert_eq!((world.local.queue.pending(), world.local.queue.reason(&world.ledger, parked)), (0, None));
    }
}

#[test]
fn a_job_whose_node_returns_during_its_pass_starts_in_the_next() {
    let mut world = World::new(uniform(1, 2));
    world.commit(Command::Drain { nodes: vec!["node1".into()], reason: "fan".into() }).unwrap();
    let job = world.submit(&nodes(2), None);
    let decisions = world.plan();
    world.commit(Command::Undrain(vec!["node1".into()])).unwrap();
    assert!(world.local.queue.note(&world.ledger, decisions.pending_reasons));
    assert_eq!(Vec::from_iter(world.plan().take_commands()).len(), 1, "job {job} is granted");
}

#[test]
fn a_more_urgent_job_goes_first() {
    let mut world = World::new(uniform(1, 1));
    let plain = world.submit(&whole_nodes(1), None);
    let urgent = Spec { urgency: 20, ..spec(&world.graph, &whole_nodes(1), None) };
    let urgent = world.submit_spec(urgent).unwrap();
    world.schedule();
    assert_eq!(world.standings(&[plain, urgent]), ["waiting for resources", "node0"]);
}

#[test]
fn many_jobs_share_one_exchange_and_a_known_misfit_needs_none() {
    let mut world = World::new(uniform(8, 16));
    let jobs = [(); 60].map(|()| world.submit(&Flags { ssd: GIB, ..nodes(1) }, None));
    world.schedule();
    assert!(jobs.iter().all(|&job| world.job(job).state == State::Running));
    assert_eq!(world.local.shards.exchanges, 1);

    // Each rack keeps two cores free, but on different nodes, which its summary cannot show.
    let mut world = World::new(uniform(8, 16));
    world.submit(&Flags { cores: 3, ..nodes(16) }, None);
    world.submit(&whole_nodes(1), None);
    world.submit(&Flags { cores: 2, ..nodes(1) }, None);
    world.schedule();
    let before = world.local.shards.exchanges;
    world.schedule();
    assert_eq!(world.local.shards.exchanges, before);
}

#[test]
fn jobs_that_wait_for_reasons_of_their_own_use_no_depth() {
    for policy in QueuePolicy::ALL {
        let mut world = under(policy, uniform(1, 3));
        world.configure("depth=2");
        world.edit_queue("full", "max-jobs=0").unwrap();
        world.commit(Command::Drain { nodes: vec!["node2".into()], reason: "fan".into() }).unwrap();
        let pinned = Flags { requires: "host:node2".parse().unwrap(), ..nodes(1) };
        let mut parked = Vec::new();
        for _ in 0..5 {
            let held = world.submit(&nodes(1), None);
            world.control(held, JobAction::Hold).unwrap();
            world.submit_with(&nodes(1), None, |spec| spec.queue = "full".into());
            world.submit_with(&nodes(1), None, |spec| spec.placement_rules = placement_rules("near=nobody"));
            parked.push(world.submit(&pinned, None));
        }
        let last = world.submit(&whole_nodes(2), None);
        world.launch();
        assert_eq!(world.standings(&[last]), ["node[0-1]"], "{policy}");
        world.commit(Command::Undrain(vec!["node2".into()])).unwrap();
        world.launch();
        assert_eq!(world.standings(&parked[3..]), ["node2", "waiting for resources"], "{policy}");
    }
}

#[test]
fn a_whole_machine_job_starts_when_the_limits_allow_though_small_jobs_keep_coming() {
    for policy in QueuePolicy::ALL {
        let mut world = under(policy, uniform(2, 4));
        let mut small = Vec::from_iter((1..=4).map(|turn| world.submit(&whole_nodes(1), Some(5 * turn))));
        world.launch();
        let wide = world.submit(&whole_nodes(4), Some(5));
        for _ in 0..20 {
            small.push(world.submit(&whole_nodes(1), Some(3)));
            world.launch();
            world.pass_minutes(1);
            end_overdue(&mut world, &small);
        }
        assert_eq!(world.job(wide).started, Some(minute(20)), "{policy}");
    }
}

/// The third job is promised nodes that the fourth could have now, without delaying the second.
#[test]
fn each_policy_protects_as_many_waiting_jobs_as_its_depth() {
    for (settings, last) in [
        ("policy=easy", "node3"),
        ("policy=hybrid reservation_depth=1", "node3"),
        ("policy=hybrid reservation_depth=2", "waiting for resources"),
        ("policy=conservative reservation_depth=1", "waiting for resources"),
    ] {
        let mut world = World::new(uniform(1, 4));
        world.configure(settings);
        let jobs = [(3, 10), (2, 10), (4, 10), (1, 60)]
            .map(|(count, minutes)| world.submit(&whole_nodes(count), Some(minutes)));
        world.schedule();
        assert_eq!(world.standings(&jobs[3..]), [last], "{settings}");
    }
}

fn promised(world: &World, job: JobId) -> Option<Timestamp> {
    world.local.queue.reason(&world.ledger, job)?.start()
}

#[test]
fn a_more_urgent_job_takes_the_promise_and_the_displaced_one_gets_a_new_estimate() {
    for policy in QueuePolicy::ALL {
        let mut world = under(policy, uniform(1, 1));
        // `fcfs` and `easy` may have no promise to show, but never an old one.
        let expect = |world: &mut World, job, at| {
            let at = Some(minute(at));
            let reservation = promised(world, job);
            assert!(
                reservation == at || (reservation.is_none() && policy != QueuePolicy::Conservative),
                "{policy}"
            );
            assert_eq!(world.forecast(&world.job(job).clone()).start, at, "{policy}");
        };
        let [_, head] = [10, 20].map(|minutes| world.submit(&whole_nodes(1), Some(minutes)));
        world.launch();
        expect(&mut world, head, 10);
        let urgent = world.submit_with(&whole_nodes(1), Some(5), |spec| spec.urgency = 20);
        world.launch();
        expect(&mut world, urgent, 10);
        expect(&mut world, head, 15);
    }
}

#[test]
fn a_late_job_pushes_promises_back_in_their_order() {
    let mut world = under(QueuePolicy::Conservative, uniform(1, 1));
    let jobs = [10, 10, 10].map(|minutes| world.submit(&whole_nodes(1), Some(minutes)));
    world.launch();
    world.pass_minutes(13);
    world.launch();
    world.end(jobs[0]);
    assert_eq!((world.job(jobs[1]).started, promised(&world, jobs[2])), (Some(minute(13)), Some(minute(23))));
}

#[test]
fn backfill_plans_around_maintenance() {
    for policy in QueuePolicy::ALL {
        let mut world = under(policy, uniform(1, 2));
        world.commit(maintenance("fans", "node[0-1]", 60, 30)).unwrap();
        let jobs = [None, Some(61), Some(60)].map(|minutes| world.submit(&whole_nodes(1), minutes));
        world.launch();
        let barred = "would run into reservation `fans`";
        assert_eq!(world.standings(&jobs), [barred, barred, "node0"], "{policy}");
        world.fail_over();
        world.pass_minutes(60);
        world.end(jobs[2]);
        assert_eq!(world.standings(&jobs[..2]), [barred, barred]);
        world.pass_minutes(30);
        world.launch();
        assert_eq!(world.standings(&jobs[..2]), ["node0", "node1"], "{policy}");
    }
}

#[test]
fn a_job_whose_turn_would_come_too_close_to_maintenance_is_planned_after_it() {
    for policy in [QueuePolicy::Easy, QueuePolicy::Conservative] {
        let mut world = under(policy, uniform(1, 2));
        world.commit(maintenance("fans", "node1", 60, 30)).unwrap();
        let jobs = [(1, 40), (2, 30), (1, 55)]
            .map(|(count, minutes)| world.submit(&whole_nodes(count), Some(minutes)));
        world.launch();
        assert_eq!(world.standings(&jobs), ["node0", "waiting for resources", "node1"], "{policy}");
        assert_eq!(world.forecast(&world.job(jobs[1]).clone()).start, Some(minute(90)));
    }
}

#[test]
fn only_its_users_run_in_a_reservation_whoever_proposes_the_grant() {
    let mut world = World::new(uniform(1, 1));
    let [other, named] = [1, 2].map(|user| {
        world.submit_as(user, spec(&world.graph, &whole_nodes(1), None), Conditions::default()).unwrap()
    });
    let stale = world.plan().grants;
    let Command::Reserve(window) = maintenance("course", "node0", 0, 60) else { unreachable!() };
    world.commit(Command::Reserve(Reservation { users: [Uid(2)].into(), ..window })).unwrap();
    let refused = vec![(world.job(other).attempt(), "it would run into reservation `course`".to_owned())];
    assert_eq!(world.commit(Command::Grant(stale)), Ok(Reply::Granted { refused }));
    world.local.allocator.invalidate();
    world.launch();
    assert_eq!(world.standings(&[other, named]), ["would run into reservation `course`", "node0"]);
}

#[test]
fn a_forecast_names_what_is_short_who_holds_it_and_who_is_ahead() {
    for policy in QueuePolicy::ALL {
        let mut world = under(policy, uniform(2, 4));
        let jobs = [(3, 60), (1, 10), (4, 30), (2, 90)]
            .map(|(count, minutes)| world.submit(&whole_nodes(count), Some(minutes)));
        world.launch();
        let before: Vec<_> = world.ledger.records().collect();
        let Forecast { start, shortages, holders, ahead, .. } = world.forecast(&world.job(jobs[3]).clone());
        let short = shortages.iter().map(|own| (world.graph.kind_name(own.kind), own.needed, own.free));
        assert_eq!(Vec::from_iter(short), [("node", 2, 0), ("core", 2, 0)]);
        assert_eq!((start, holders, ahead), (Some(minute(90)), vec![jobs[0]], vec![jobs[2]]), "{policy}");
        assert!(world.ledger.records().eq(before));
    }
}

/// Requests of any kind, each with a limit and a time that it really takes.
fn any_workload() -> impl Strategy<Value = Vec<(Flags, u64, u64, u64)>> {
    prop::collection::vec((any_flags(), 1..40u64, 1..40u64, 0..6u64), 1..25)
}

/// Plays jobs minute by minute, and shows the world to `watch` after every pass.
fn play(
    mut world: World,
    workload: Vec<(Flags, u64, u64, u64)>,
    mut watch: impl FnMut(&mut World, &[JobId]),
) {
    let mut jobs = Vec::new();
    let mut runs = Vec::new();
    let mut gap = 0u64;
    let mut arrivals = workload.into_iter().peekable();
    while arrivals.peek().is_some() || world.ledger.active_jobs(None).next().is_some() {
        for (&job, &run) in jobs.iter().zip(&runs) {
            if world.job(job).started.is_some_and(|at| at.0 + minute(run).0 == world.now.0) {
                world.control(job, JobAction::Cancel).unwrap();
            }
        }
        world.settle(|_, effect| !matches!(effect, Effect::Start(_)));
        while let Some((flags, limit, run, next)) = arrivals.next_if(|_| gap == 0) {
            let job = SampleRequest::Flags(flags)
                .spec(&world.graph, Some(limit))
                .and_then(|spec| world.submit_spec(spec));
            jobs.extend(job);
            runs.extend(job.map(|_| run.min(limit)));
            gap = next;
        }
        world.schedule();
        watch(&mut world, &jobs);
        world.pass_minutes(1);
        gap = gap.saturating_sub(1);
        assert!(world.now < minute(2000), "a job never started");
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn under_conservative_no_job_starts_later_than_first_promised(inventory in any_small_inventory(), workload in any_workload()) {
        let mut first = std::collections::BTreeMap::new();
        play(under(QueuePolicy::Conservative, inventory), workload, |world, jobs| {
            for &job in jobs {
                let start = world.job(job).started.or(promised(world, job)).expect("every waiting job has a promise");
                assert!(start <= *first.entry(job).or_insert(start), "job {job} has slipped to {start:?}");
            }
        });
    }

    /// The reserved time is worked out apart from the pass: by trying each minute on the ledger's own machine.
    #[test]
    fn under_easy_backfill_never_delays_the_reserved_job(inventory in any_small_inventory(), workload in any_workload()) {
        play(World::new(inventory), workload, |world, jobs| {
            let Some(&head) = jobs.iter().find(|&&job| world.job(job).state == State::Pending) else { return };
            let (spec, machine) = (&world.job(head).spec, world.ledger.resource_state().unwrap());
            let shape = Arc::new(Shape::runnable(&world.graph, spec.request.clone()).unwrap());
            let earliest = |machine: &ResourceState| {
                let mut starts = (1..).map(|later| Timestamp(world.now.0 + minute(later).0));
                starts.find(|&start| machine.place(&shape, Default::default(), StartTime::later(start, spec.limit)).is_some())
            };
            let mut without = machine.clone();
            let backfilled = world.ledger.holders().filter(|own| own.queued.attempt.job > head && own.started == Some(world.now));
            backfilled.for_each(|own| without.release(&own.resources, own.interval));
            assert_eq!(earliest(machine), earliest(&without));
        });
    }
}

proptest! {
    #![proptest_config(seeded(400))]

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
            let ended = running.extract_if(.., |run| end(run) == next).map(|(job, _)| ids[job].into()).collect();
            world.commit(Command::Control { user: Uid(1), jobs: Selection::These(ended), verb: JobAction::Cancel }).unwrap();
            world.settle(|_, effect| !matches!(effect, crate::agent::Effect::Start(_)));
        }
    }
}
