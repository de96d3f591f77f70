//! Who is evicted, and what becomes of what they free.

use proptest::prelude::*;

use super::*;
use crate::agent::Input;
use crate::job::{Attempt, Outcome};
use crate::ledger::{AllocatedJob, Command, Preemption};
use crate::matcher::Shape;
use crate::plugin::{Allocation, PluginRunner, Plugins, Site};
use crate::time::{StartTime, Timestamp};

fn preempting(inventory: Inventory) -> World {
    let mut world = World::new(inventory);
    world.configure("preempt=true preempt_grace=1m preempt_wait=4m");
    world
}

fn urgent(world: &mut World, flags: &Flags, urgency: u8) -> JobId {
    world.submit_with(flags, None, |spec| spec.urgency = urgency)
}

fn start(world: &mut World, flags: &Flags, urgency: u8) -> JobId {
    let job = urgent(world, flags, urgency);
    world.launch();
    world.pass_minutes(1);
    job
}

fn evicted(world: &World) -> Vec<u64> {
    let all = crate::ledger::Listing { finished_too: true, folded: true, ..Default::default() };
    let (jobs, _) = world.ledger.page(&all, usize::MAX);
    jobs.iter().filter(|job| job.outcome == Some(Outcome::Preempted)).map(|job| job.id.0).collect()
}

/// Runs everything but the tasks, and leaves those of one job deaf to signals.
fn launch_but(world: &mut World, deaf: JobId) {
    world.run(|_, effect| match effect {
        Effect::Stop(attempt, _) => attempt.job != deaf,
        other => !matches!(other, Effect::Start(_)),
    });
}

#[test]
fn nobody_is_preempted_by_default_nor_by_an_equal() {
    for (settings, urgency) in [("", 31), ("preempt=true", 16)] {
        let mut world = World::new(uniform(1, 1));
        world.configure(settings);
        let jobs = [16, urgency].map(|urgency| start(&mut world, &whole_nodes(1), urgency));
        assert_eq!(world.standings(&jobs), ["node0", "waiting for resources"]);
    }
}

#[test]
fn freed_nodes_are_kept_for_the_preemptor_across_a_failover_while_a_victim_lingers() {
    for policy in QueuePolicy::ALL {
        let mut world = preempting(uniform(2, 2));
        world.configure(&format!("policy={policy}"));
        let with_ssd = |count| Flags { ssd: 80 * GIB, ..whole_nodes(count) };
        let victims =
            [true, false].map(|again| world.submit_with(&with_ssd(1), None, |spec| spec.requeue = again));
        world.launch();
        let preemptor = urgent(&mut world, &with_ssd(2), 20);
        launch_but(&mut world, victims[1]);
        world.fail_over();
        let victim = urgent(&mut world, &cores(1), 31);
        launch_but(&mut world, victims[1]);
        assert_eq!(world.standings(&[preemptor]), ["preempting job 1, 2"]);
        assert_eq!([victims[0], victim].map(|job| world.job(job).state), [State::Pending; 2], "{policy}");
        assert!(
            world
                .busy
                .iter()
                .any(|(_, effect)| matches!(effect, Effect::Stop(_, stop) if stop.grace.is_some_and(|grace| grace.as_secs() == 60)))
        );

        world.control(victim, JobAction::Cancel).unwrap();
        world.settle(|_, effect| !matches!(effect, Effect::Start(_)));
        assert_eq!(world.standings(&[preemptor, victims[1]]), ["node[0-1]", "preempted"]);
        world.end(preemptor);
        assert_eq!(
            (world.job(victims[0]).state, world.job(victims[0]).attempt().number),
            (State::Running, 2)
        );
    }
}

#[test]
fn nobody_is_evicted_unless_the_whole_job_will_fit() {
    let foreign = |cores| Command::AddForeign {
        key: "pod".into(),
        node: "node1".into(),
        is_static: false,
        amounts: format!("core={cores}"),
    };
    for obstacle in [foreign(1), foreign(4), maintenance("fans", "node1", 30, 5), Command::Checkpoint] {
        let mut world = preempting(uniform(1, 2));
        start(&mut world, &whole_nodes(1), 10);
        start(&mut world, &cores(1), if obstacle == Command::Checkpoint { 25 } else { 10 });
        world.commit(obstacle).unwrap();
        urgent(&mut world, &whole_nodes(2), 20);
        let before: Vec<_> = world.ledger.records().collect();
        world.launch();
        assert!(world.ledger.records().eq(before));
    }
}

#[test]
fn a_victim_that_never_exits_is_given_up_on_for_another() {
    let mut world = preempting(uniform(1, 2));
    let [usable, stuck] = [(); 2].map(|()| start(&mut world, &whole_nodes(1), 10));
    let preemptor = urgent(&mut world, &whole_nodes(1), 20);
    for (minutes, expected) in [(0, "preempting job 2"), (4, "preempting job 2"), (1, "node0")] {
        world.pass_minutes(minutes);
        launch_but(&mut world, stuck);
        assert_eq!(world.standings(&[preemptor]), [expected]);
    }
    assert_eq!([usable, stuck].map(|job| world.job(job).state), [State::Finished, State::Completing]);
}

#[test]
fn a_victims_late_timer_and_exit_leave_its_next_run_on_the_same_node_alone() {
    let mut world = preempting(uniform(1, 1));
    let victim = world.submit_with(&whole_nodes(1), None, |spec| spec.requeue = true);
    world.launch();
    let first = world.job(victim).attempt();
    let preemptor = start(&mut world, &whole_nodes(1), 20);
    world.end(preemptor);
    let second = world.job(victim).attempt();
    let reports = world.log.clone();
    assert_eq!(second.number, 2);

    world.tell("node0", Input::Abort(first, crate::job::Abort::new(Outcome::Timeout, "too long")));
    world.tell("node0", Input::Ended(first, Some(137), None));
    for entry in reports.into_iter().filter(|entry| matches!(entry.command, Command::Report { .. })) {
        world.commit(entry.command).unwrap();
    }
    world.talk_all();
    assert_eq!(world.busy, [("node0".into(), Effect::Start(second))]);
    assert_eq!((world.job(victim).state, world.job(victim).exit_code), (State::Running, None));
    world.end(victim);
    assert_eq!(world.standings(&[victim]), ["completed"]);
}

#[test]
fn canceling_a_preemptor_frees_what_was_kept_for_it() {
    let mut world = preempting(uniform(1, 2));
    let (victim, _) = (start(&mut world, &whole_nodes(1), 10), start(&mut world, &whole_nodes(1), 10));
    let preemptor = urgent(&mut world, &whole_nodes(2), 20);
    let next = urgent(&mut world, &whole_nodes(1), 5);
    launch_but(&mut world, victim);
    world.control(preemptor, JobAction::Cancel).unwrap();
    launch_but(&mut world, victim);
    assert_eq!(world.standings(&[next]), ["node1"]);
}

#[test]
fn the_least_urgent_then_the_fewest_then_the_youngest_go() {
    for (running, expected) in [
        (vec![(4, 10), (2, 9), (2, 9)], vec![2, 3]),
        (vec![(4, 10), (2, 10), (2, 10)], vec![1]),
        (vec![(4, 10), (4, 10)], vec![2]),
    ] {
        let mut world = preempting(uniform(1, 2));
        running.into_iter().for_each(|(count, urgency)| _ = start(&mut world, &cores(count), urgency));
        start(&mut world, &cores(4), 20);
        assert_eq!(evicted(&world), expected);
    }
}

#[test]
fn a_job_on_another_node_is_evicted_for_its_ssd() {
    let mut world = preempting(uniform(1, 3));
    [0, 70]
        .into_iter()
        .for_each(|ssd| _ = start(&mut world, &Flags { ssd: ssd * GIB, ..whole_nodes(1) }, 10));
    let pinned = Flags { ssd: 50 * GIB, requires: "host:node2".parse().unwrap(), ..nodes(1) };
    let preemptor = start(&mut world, &pinned, 20);
    assert_eq!((evicted(&world), world.job(preemptor).state), (vec![2], State::Running));
}

#[test]
fn a_job_that_is_only_in_the_way_of_an_avoid_is_evicted() {
    let mut world = preempting(uniform(1, 1));
    for text in ["", "label=noisy"] {
        _ = world.submit_with(&cores(1), None, |spec| spec.placement_rules = placement_rules(text))
    }
    world.launch();
    let preemptor = world.submit_with(&cores(1), None, |spec| {
        (spec.urgency, spec.placement_rules) = (20, placement_rules("avoid=noisy"))
    });
    launch_but(&mut world, JobId(2));
    assert_eq!(world.standings(&[preemptor]), ["preempting job 2"]);
    world.launch();
    assert_eq!((evicted(&world), world.job(preemptor).state), (vec![2], State::Running));
}

#[test]
fn a_queue_takes_back_its_guarantee_but_no_more_and_nobody_elses() {
    let mut world = preempting(uniform(1, 4));
    world.edit_queue("a", "guaranteed=core=8").and(world.edit_queue("b", "guaranteed=core=8")).unwrap();
    let submit = |world: &mut World, queue: &str, urgency| {
        let job = world.submit_with(&whole_nodes(1), None, |spec| {
            (spec.queue, spec.urgency, spec.requeue) = (queue.into(), urgency, true)
        });
        world.launch();
        world.pass_minutes(1);
        job
    };
    let jobs = [("a", 16), ("a", 16), ("a", 16), ("a", 16), ("b", 16), ("b", 16), ("b", 16), ("default", 31)]
        .map(|(queue, urgency)| submit(&mut world, queue, urgency));
    assert_eq!(
        jobs.map(|job| world.job(job).state == State::Running),
        [true, true, false, false, true, true, false, false]
    );
    assert_eq!(jobs.map(|job| world.job(job).attempt().number), [1, 1, 2, 2, 1, 1, 1, 1]);
}

#[test]
fn a_guarantee_is_restored_under_a_parents_maximum_though_nodes_are_idle() {
    let mut world = preempting(uniform(1, 4));
    for (name, rules) in
        [("lab", "max=core=8"), ("lab.a", "guaranteed=core=4"), ("lab.b", "guaranteed=core=4")]
    {
        world.edit_queue(name, rules).unwrap();
    }
    let jobs = ["lab.b", "lab.b", "lab.a", "lab.a"].map(|queue| {
        let job = world.submit_with(&cores(4), None, |spec| spec.queue = queue.into());
        world.launch();
        world.pass_minutes(1);
        job
    });
    let over = "over a limit: queue `lab` allows 8 cores, with 8 in use";
    assert_eq!(world.standings(&jobs), ["node0", "preempted", "node1", over]);
}

#[test]
fn a_queue_far_past_its_guarantee_of_cores_is_not_saved_by_one_of_memory() {
    let mut world = preempting(uniform(1, 2));
    world.edit_queue("a", "guaranteed=core=4,memory=16G").unwrap();
    for _ in 0..2 {
        _ = world.submit_with(&Flags { memory: GIB, ..cores(4) }, None, |spec| spec.queue = "a".into())
    }
    world.launch();
    let jobs = [(); 2].map(|()| start(&mut world, &cores(4), 20));
    assert_eq!(jobs.map(|job| world.job(job).state), [State::Running, State::Pending]);
}

#[test]
fn any_number_of_hopeless_jobs_leave_a_later_one_its_trial() {
    let mut world = preempting(uniform(1, 2));
    [31, 1]
        .into_iter()
        .for_each(|urgency| _ = world.submit_with(&whole_nodes(1), Some(999), |spec| spec.urgency = urgency));
    world.launch();
    (1..40)
        .for_each(|minutes| _ = world.submit_with(&whole_nodes(2), Some(minutes), |spec| spec.urgency = 25));
    let last = world.submit_with(&whole_nodes(1), Some(1), |spec| spec.urgency = 20);
    world.launch();
    assert_eq!(world.standings(&[last]), ["node1"]);
}

#[test]
fn the_end_of_an_overcommit_reopens_its_node_to_trials() {
    let mut world = preempting(uniform(1, 1));
    start(&mut world, &whole_nodes(1), 1);
    let add = Command::AddForeign {
        key: "pod".into(),
        node: "node0".into(),
        is_static: false,
        amounts: "core=1".into(),
    };
    world.commit(add).unwrap();
    let preemptor = start(&mut world, &cores(1), 20);
    assert_eq!(world.job(preemptor).state, State::Pending);
    let remove =
        crate::ledger::Entry { at: world.now, request: None, command: Command::RemoveForeign("pod".into()) };
    let (_, events) = world.ledger.apply(world.ledger.index() + 1, &remove);
    assert!(events.iter().any(|event| world.local.queue.apply(event)));
    world.launch();
    assert_eq!(world.job(preemptor).state, State::Running);
}

/// Whether a job fits once some holders are gone, by plain recomputation.
fn fits_without(world: &World, spec: &Arc<Spec>, gone: &[Attempt]) -> bool {
    let graph = &world.graph;
    let mut machine = world.ledger.resource_state().unwrap().clone();
    let (gone, left): (Vec<AllocatedJob>, _) =
        world.ledger.holders().partition(|own| gone.contains(&own.queued.attempt));
    for own in gone.iter() {
        machine.release(&own.resources, own.interval);
    }
    let allocation = |spec: &Arc<Spec>, resources: &[_]| {
        let sites = graph.nodes_of(resources.iter().copied()).into_iter().map(|node| Site::of(graph, node));
        Allocation::new(JobId(0), spec.clone(), sites.collect())
    };
    let left: Vec<_> = left.iter().map(|own| allocation(&own.queued.spec, &own.resources)).collect();
    let barred = PluginRunner::new(&Plugins::default(), graph, allocation(spec, &[]), &left).barred();
    let shape = Arc::new(Shape::runnable(graph, spec.request.clone()).unwrap());
    machine
        .place_avoiding(&shape, Default::default(), StartTime::Now { until: Timestamp::SOME_DAY }, &barred)
        .is_some()
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn a_trial_leaves_no_trace_and_no_victim_could_have_been_spared(
        inventory in any_small_inventory(),
        running in prop::collection::vec((any_flags(), 0..6u8, any_wishes()), 5..40),
        (flags, placement_rules) in (any_flags(), any_wishes()),
    ) {
        let mut world = World::new(inventory);
        let submit = |world: &mut World, flags, urgency, placement_rules| {
            let spec = SampleRequest::Flags(flags).spec(&world.graph, None)?;
            world.submit_spec(Spec { urgency, placement_rules, ..spec })
        };
        for (flags, urgency, placement_rules) in running {
            let job = submit(&mut world, flags, urgency, placement_rules);
            world.launch();
            job.into_iter().for_each(|job| _ = world.control(job, JobAction::Hold));
        }
        world.configure("preempt=true");
        let Some(job) = submit(&mut world, flags, 5, placement_rules) else { return Ok(()) };
        let spec = world.job(job).spec.clone();

        let state = |world: &mut World| {
            let shards = world.ledger.resource_state().unwrap().shards.iter().map(|shard| shard.contents());
            (Vec::from_iter(world.ledger.records()), Vec::from_iter(shards), world.local.shards.contents())
        };
        let (before, decisions) = (state(&mut world), world.plan());
        prop_assert!(state(&mut world) == before);
        world.local.allocator.invalidate();
        prop_assert_eq!(&world.plan(), &decisions);

        let Some(Preemption { victims, .. }) = &decisions.preemption else {
            let is_needed = |own: &AllocatedJob| spec.placement_rules.near.iter().any(|near| own.queued.spec.placement_rules.labels.contains(&near.label));
            let lower = world.ledger.holders().filter(|own| own.queued.spec.urgency < 5 && !is_needed(own));
            let lower: Vec<_> = lower.map(|own| own.queued.attempt).collect();
            prop_assert!(!decisions.grants.is_empty() || !fits_without(&world, &spec, &lower), "a chance was missed");
            return Ok(());
        };
        prop_assert!(fits_without(&world, &spec, victims));
        for spared in victims {
            prop_assert!(world.job(spared.job).spec.urgency < 5);
            let others: Vec<_> = victims.iter().copied().filter(|victim| victim != spared).collect();
            prop_assert!(!fits_without(&world, &spec, &others), "job {} could have been spared", spared.job);
        }
        world.launch();
        prop_assert_eq!((world.job(job).state, evicted(&world).len()), (State::Running, victims.len()));
    }
}
