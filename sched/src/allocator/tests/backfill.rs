//! Tests of the four backfill policies, and of advance reservations.

use proptest::prelude::*;

use super::*;
use crate::ledger::{Command, Reservation, Selection};
use crate::matcher::{ResourceState, Shape};
use crate::time::{StartTime, Timestamp};

#[test]
fn the_hundredth_job_with_ssd_starts_with_no_more_work_than_the_first() {
    let mut world = World::new(uniform(2, 4));
    let rounds = (0..100).map(|_| {
        let round_trips = world.local.shards.round_trips;
        let job = world.submit(&Flags { ssd: 50 * GIB, ..nodes(4) }, None);
        world.schedule();
        assert_eq!(world.job(job).state, State::Running);
        let work = world.local.shards.round_trips - round_trips;
        world.run_all();
        (work, world.local.shards.contents(), world.ledger.resource_state().unwrap().ends.len())
    });
    let rounds = Vec::from_iter(rounds);
    assert!(rounds.iter().all(|round| *round == rounds[0]));
}

#[test]
fn no_start_is_promised_behind_a_job_that_may_never_end() {
    for (policy, limit) in
        in_order_of_submission().flat_map(|policy| [(policy, None), (policy, Some(u64::MAX / 60))])
    {
        let mut world = under(policy, uniform(1, 2));
        world.pass_minutes(1);
        let jobs = [(1, limit), (1, Some(10)), (1, Some(5)), (2, Some(5))]
            .map(|(count, minutes)| world.submit(&whole_nodes(count), minutes));
        world.launch();
        let starts = [jobs[2], jobs[3]].map(|job| world.forecast(&world.job(job).clone()).start);
        assert_eq!(
            (starts, reserved_start(&world, jobs[3])),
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
        world.statuses(&[limits, behind].concat()),
        ["node0", "node1", "waiting for resources", "node2"]
    );
}

#[test]
fn a_job_that_needs_a_drained_node_blocks_nobody_and_can_be_canceled() {
    for policy in QueuePolicy::ALL {
        let mut world = under(policy, uniform(1, 2));
        world.commit(Command::Drain { nodes: vec!["node1".into()], reason: "fan".into() }).unwrap();
        let blocked = world.submit(&nodes(2), None);
        let other = world.submit(&whole_nodes(1), None);
        world.schedule();
        assert_eq!(world.statuses(&[blocked, other]), [&*PendingReason::Unavailable.to_string(), "node0"]);
        world.control(blocked, JobAction::Cancel).unwrap();
        assert_eq!(
            (world.local.queue.pending(), world.local.queue.reason(&world.ledger, blocked)),
            (0, None)
        );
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
fn many_jobs_need_one_round_trip_and_a_job_known_not_to_fit_needs_none() {
    let mut world = World::new(uniform(8, 16));
    let jobs = [(); 60].map(|()| world.submit(&Flags { ssd: GIB, ..nodes(1) }, None));
    world.schedule();
    assert!(jobs.iter().all(|&job| world.job(job).state == State::Running));
    assert_eq!(world.local.shards.round_trips, 1);

    // Each rack keeps two cores free, but on different nodes. The rack's free counts cannot show that, so
    // the two-core job needs a query in the first pass.
    let mut world = World::new(uniform(8, 16));
    world.submit(&Flags { cores: 3, ..nodes(16) }, None);
    world.submit(&whole_nodes(1), None);
    world.submit(&Flags { cores: 2, ..nodes(1) }, None);
    world.schedule();
    let before = world.local.shards.round_trips;
    world.schedule();
    assert_eq!(world.local.shards.round_trips, before);
}

#[test]
fn held_limited_and_unplaceable_jobs_do_not_count_toward_the_depth() {
    for policy in QueuePolicy::ALL {
        let mut world = under(policy, uniform(1, 3));
        world.configure("depth=2");
        world.edit_queue("full", "max-jobs=0").unwrap();
        world.commit(Command::Drain { nodes: vec!["node2".into()], reason: "fan".into() }).unwrap();
        let pinned = Flags { requires: "host:node2".parse().unwrap(), ..nodes(1) };
        let mut blocked = Vec::new();
        for _ in 0..5 {
            let held = world.submit(&nodes(1), None);
            world.control(held, JobAction::Hold).unwrap();
            world.submit_with(&nodes(1), None, |spec| spec.queue = "full".into());
            world.submit_with(&nodes(1), None, |spec| spec.placement_rules = placement_rules("near=nobody"));
            blocked.push(world.submit(&pinned, None));
        }
        let last = world.submit(&whole_nodes(2), None);
        world.launch();
        assert_eq!(world.statuses(&[last]), ["node[0-1]"], "{policy}");
        world.commit(Command::Undrain(vec!["node2".into()])).unwrap();
        world.launch();
        assert_eq!(world.statuses(&blocked[3..]), ["node2", "waiting for resources"], "{policy}");
    }
}

#[test]
fn a_whole_machine_job_starts_when_the_limits_allow_though_small_jobs_keep_coming() {
    for policy in in_order_of_submission() {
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

/// The start of a job's backfill reservation, if it has one.
fn reserved_start(world: &World, job: JobId) -> Option<Timestamp> {
    world.local.queue.reason(&world.ledger, job)?.start()
}

#[test]
fn the_ledger_refuses_a_stale_grant_that_runs_into_another_users_reservation() {
    let mut world = World::new(uniform(1, 1));
    let [other, named] = [1, 2].map(|user| {
        world.submit_as(user, spec(&world.graph, &whole_nodes(1), None), Conditions::default()).unwrap()
    });
    let stale = world.plan().grants;
    let Command::Reserve(reservation) = maintenance("course", "node0", 0, 60) else { unreachable!() };
    world.commit(Command::Reserve(Reservation { users: [Uid(2)].into(), ..reservation })).unwrap();
    let refused = vec![(world.job(other).attempt(), "it would run into reservation `course`".to_owned())];
    assert_eq!(world.commit(Command::Grant(stale)), Ok(Reply::Granted { refused }));
    world.local.allocator.invalidate();
    world.launch();
    assert_eq!(world.statuses(&[other, named]), ["would run into reservation `course`", "node0"]);
}

/// Random jobs. Each has a request, a time limit, a run time and a gap until the next job's arrival, all in
/// minutes.
fn any_workload() -> impl Strategy<Value = Vec<(Flags, u64, u64, u64)>> {
    prop::collection::vec((any_flags(), 1..40u64, 1..40u64, 0..6u64), 1..25)
}

/// Runs a workload to its end, with one pass each minute. After each pass, it calls `watch` with the jobs
/// that have been submitted.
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
            if let Some(job) = job {
                jobs.push(job);
                runs.push(run.min(limit));
            }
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
    fn under_conservative_no_job_starts_later_than_its_first_reservation(inventory in any_small_inventory(), workload in any_workload()) {
        let mut first = std::collections::BTreeMap::new();
        play(under(QueuePolicy::Conservative, inventory), workload, |world, jobs| {
            for &job in jobs {
                let start = world.job(job).started.or(reserved_start(world, job)).expect("every waiting job has a backfill reservation");
                assert!(start <= *first.entry(job).or_insert(start), "job {job} has slipped to {start:?}");
            }
        });
    }

    /// The first waiting job's earliest start must be the same with and without the jobs just backfilled. The
    /// test finds that start without the allocator, by trying each minute on the ledger's own state.
    #[test]
    fn under_easy_backfill_never_delays_the_reserved_job(inventory in any_small_inventory(), workload in any_workload()) {
        play(World::new(inventory), workload, |world, jobs| {
            let Some(&head) = jobs.iter().find(|&&job| world.job(job).state == State::Pending) else { return };
            let spec = &world.job(head).spec;
            let resource_state = world.ledger.resource_state().unwrap();
            let shape = Arc::new(Shape::runnable(&world.graph, spec.request.clone()).unwrap());
            let earliest = |resource_state: &ResourceState| {
                let mut starts = (1..).map(|later| Timestamp(world.now.0 + minute(later).0));
                starts.find(|&start| resource_state.place(&shape, Default::default(), StartTime::later(start, spec.limit)).is_some())
            };
            let mut without = resource_state.clone();
            for job in world.ledger.allocated_jobs() {
                if job.queued.attempt.job > head && job.started == Some(world.now) {
                    without.release(&job.resources, job.interval);
                }
            }
            assert_eq!(earliest(resource_state), earliest(&without));
        });
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    /// If every job takes whole nodes, EASY backfill can be computed by counting free nodes. This compares
    /// the allocator with such a model.
    #[test]
    fn easy_agrees_with_counting_nodes(jobs in prop::collection::vec((1..=8u32, 1..50u64, 1..50u64), 1..25)) {
        let mut world = World::new(uniform(3, 8));
        let ids: Vec<JobId> = jobs.iter().map(|&(size, limit, _)| world.submit(&whole_nodes(size), Some(limit))).collect();
        let mut minute = 0;
        // Each running job's position in `jobs`, and the minute in which it started.
        let mut running = Vec::<(usize, u64)>::new();
        let mut waiting = Vec::from_iter(0..jobs.len());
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
            world.commit(Command::Control { user: Uid(1), jobs: Selection::These(ended), action: JobAction::Cancel }).unwrap();
            world.settle(|_, effect| !matches!(effect, crate::agent::Effect::Start(_)));
        }
    }
}

/// The policies under which a short job does not go before an earlier long one.
fn in_order_of_submission() -> impl Iterator<Item = QueuePolicy> {
    QueuePolicy::ALL.into_iter().filter(|policy| *policy != QueuePolicy::Adaptive)
}

#[test]
fn a_job_with_a_begin_time_waits_only_for_jobs_that_are_due_to_end_after_it() {
    let mut world = World::new(uniform(1, 2));
    world.submit(&whole_nodes(1), Some(10));
    let long = world.submit(&whole_nodes(1), Some(60));
    world.launch();
    let spec = spec(&world.graph, &whole_nodes(2), Some(5));
    let conditions = Conditions { begin: Some(minute(30)), ..Conditions::default() };
    let job = world.submit_as(1, spec, conditions).unwrap();
    let forecast = world.forecast(&world.job(job).clone());
    assert_eq!((forecast.start, forecast.allocated_jobs), (Some(minute(60)), vec![long]));
}
