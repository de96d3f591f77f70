//! Random histories with faults in them.

use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::job::{Dependencies, DependencyKind, PlacementRules};

#[derive(Clone, Debug)]
enum Step {
    Submit(SampleRequest, Box<Extras>),
    Control(Index, JobAction),
    /// Up to some cores of a node, under one of a few keys.
    Foreign(u8, Index, u8),
    Reserve(Index, u64),
    Wait(u64),
    Schedule,
    /// Commits a plan only after other commands have got in first.
    PlanLate,
    Talk(Index),
    Complete(Index, bool),
    Cancel(Index),
    Lose(Index),
    Reconnect,
    Drain(Index),
    Free(Index),
    Repeat(Index),
    FailOver,
    /// Removes something, if it can, and puts it back.
    Replace(Index),
}

#[derive(Clone, Debug)]
struct Extras {
    requeue: bool,
    urgency: u8,
    minutes: Option<u64>,
    queue: &'static str,
    placement_rules: PlacementRules,
    array: Option<&'static str>,
    after: Option<(DependencyKind, Index)>,
}

fn any_extras() -> impl Strategy<Value = Box<Extras>> {
    use prop::option::weighted;
    use prop::sample::select;
    let after = (
        select(vec![
            DependencyKind::Start,
            DependencyKind::Success,
            DependencyKind::Failure,
            DependencyKind::End,
        ]),
        any::<Index>(),
    );
    let turn = (weighted(0.2, select(vec!["0-2", "1-4%2"])), weighted(0.2, after));
    (
        any::<bool>(),
        15..18u8,
        weighted(0.6, 1..30u64),
        select(vec!["default", "a", "a.b"]),
        any_wishes(),
        turn,
    )
        .prop_map(|(requeue, urgency, minutes, queue, placement_rules, (array, after))| {
            Box::new(Extras { requeue, urgency, minutes, queue, placement_rules, array, after })
        })
}

fn any_verb() -> impl Strategy<Value = JobAction> {
    let limit = |minutes: u64| Update {
        limit: Some(Some(std::time::Duration::from_secs(60 * minutes))),
        ..Update::default()
    };
    let updates =
        [limit(2), limit(50), Update { urgency: Some(20), ..Update::default() }].map(JobAction::Update);
    prop::sample::select([&[JobAction::Hold, JobAction::Release, JobAction::Requeue][..], &updates].concat())
}

fn any_step() -> impl Strategy<Value = Step> {
    let index = any::<Index>;
    prop_oneof![
        4 => (any_request(), any_extras()).prop_map(|(wish, extras)| Step::Submit(wish, extras)),
        2 => (index(), any_verb()).prop_map(|(which, action)| Step::Control(which, action)),
        1 => (0..3u8, index(), 0..6u8).prop_map(|(key, node, cores)| Step::Foreign(key, node, cores)),
        1 => (index(), 0..20u64).prop_map(|(node, minutes)| Step::Reserve(node, minutes)),
        1 => (1..10u64).prop_map(Step::Wait),
        4 => Just(Step::Schedule),
        1 => Just(Step::PlanLate),
        14 => index().prop_map(Step::Talk),
        12 => (index(), prop::bool::weighted(0.85)).prop_map(|(which, well)| Step::Complete(which, well)),
        1 => index().prop_map(Step::Cancel),
        1 => index().prop_map(Step::Lose),
        1 => Just(Step::Reconnect),
        1 => index().prop_map(Step::Drain),
        1 => index().prop_map(Step::Free),
        3 => index().prop_map(Step::Repeat),
        1 => Just(Step::FailOver),
        1 => index().prop_map(Step::Replace),
    ]
}

fn take_step(world: &mut World, late: &mut Vec<Command>, step: Step) {
    let nodes: Vec<String> = world.agents.keys().take(8).cloned().collect();
    let job = |which: Index| JobId(1 + which.index(world.ledger.last_job as usize + 1) as u64);
    match step {
        Step::Submit(wish, extras) => {
            let Extras { requeue, urgency, minutes, queue, placement_rules, array, after } = *extras;
            let dependencies =
                Dependencies(Vec::from_iter(after.map(|(after, which)| (after, job(which).into()))));
            let conditions =
                Conditions { dependencies, array: array.map(str::to_owned), ..Conditions::default() };
            let Some(spec) = wish.spec(&world.graph, minutes) else { return };
            _ = world.submit_as(
                urgency.into(),
                Spec { requeue, urgency, queue: queue.into(), placement_rules, ..spec },
                conditions,
            );
        }
        Step::Control(which, action) => _ = world.control(job(which), action),
        Step::Foreign(key, node, cores) => {
            let key = key.to_string();
            let node = node.get(&nodes).clone();
            let amounts = format!("core={cores}");
            _ = world.commit(Command::AddForeign { key, node, is_static: false, amounts });
        }
        Step::Reserve(node, minutes) => {
            let name = world.ledger.index().to_string();
            world
                .commit(maintenance(&name, node.get::<String>(&nodes), world.now.0 / 60_000 + minutes, 5))
                .unwrap();
        }
        Step::Wait(minutes) => world.pass_minutes(minutes),
        Step::Schedule => _ = world.schedule(),
        Step::PlanLate => {
            for stale in std::mem::replace(late, world.plan().take_commands().collect()) {
                world.commit(stale).unwrap();
            }
            world.fail_over();
        }
        Step::Talk(which) => _ = world.talk(which.get::<String>(&nodes)),
        Step::Complete(_, _) if world.busy.is_empty() => {}
        Step::Complete(which, well) => world.complete(which.index(world.busy.len()), well),
        Step::Cancel(which) => _ = world.commit(cancel(job(which))),
        Step::Lose(which) => lose(world, which.get::<String>(&nodes)),
        Step::Reconnect => world.cut_off.clear(),
        Step::Drain(which) => {
            _ = world.commit(Command::Drain { nodes: vec![which.get(&nodes).clone()], reason: String::new() })
        }
        Step::Free(which) => _ = world.commit(Command::FreeQuarantined { user: Uid(0), job: job(which) }),
        Step::Repeat(which) if matches!(which.get(&world.log).command, Command::Remove(_)) => {}
        Step::Repeat(which) => _ = world.commit_entry(which.get(&world.log).clone()),
        Step::FailOver => world.fail_over(),
        Step::Replace(which) => {
            let graph = world.graph.clone();
            let busy = world.busy.clone();
            let vertex = *which.get(&graph.present().collect::<Vec<_>>());
            let is_quiet = |node: VertexId| busy.iter().all(|(name, _)| *name != graph[node].name());
            if graph.subtree(vertex).all(is_quiet)
                && world.commit(Command::Remove(vec![graph.path(vertex)])).is_ok()
            {
                world.commit(Command::Attach(graph.inventory().clone())).unwrap();
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    /// `World` audits the ledger after every entry, and refuses to start an attempt twice.
    #[test]
    fn no_history_double_books_or_leaks(inventory in any_small_inventory(), policy in any_queue_policy(), steps in prop::collection::vec(any_step(), 0..250)) {
        let (mut world, mut late) = (World::new(inventory), Vec::new());
        world.configure(&format!("policy={policy} reservation_depth=2 preempt=true"));
        world.edit_queue("a", "guaranteed=core=4 max-jobs=3").and(world.edit_queue("a.b", "max-jobs-per-user=1")).unwrap();
        let totals = |world: &World| world.graph.kinds().map(|kind| world.usage(world.graph.kind_name(kind))).collect::<Vec<_>>();
        let idle = totals(&world);
        steps.into_iter().for_each(|step| take_step(&mut world, &mut late, step));

        // Once the faults stop, every job must finish and every count return.
        let nodes: Vec<String> = world.agents.keys().cloned().collect();
        world.cut_off.clear();
        world.settle(|_, _| true);
        world.commit(Command::Undrain(nodes.clone())).unwrap();
        nodes.iter().for_each(|node| world.tell(node, Input::Retry));
        (0..3).for_each(|key: u8| _ = world.commit(Command::RemoveForeign(key.to_string())));
        world.commit(Command::Configure(pairs("preempt=false"))).unwrap();
        for user in 15..18 {
            world.commit(Command::Control { user: Uid(user), jobs: Selection::All, verb: JobAction::Release }).unwrap();
        }
        world.pass_minutes(60);
        world.run_all();
        prop_assert_eq!(world.standings(&Vec::from_iter(world.ledger.active_jobs(None).map(|job| job.id))), [""; 0]);
        prop_assert_eq!((totals(&world), world.ledger.ssd_shares().len()), (idle, 0));
        prop_assert!(world.agents.values().all(|agent| agent.attempts().is_empty()));

        let mut replica = Ledger::default();
        (1..).zip(&world.log).for_each(|(index, entry)| _ = replica.apply(index, entry));
        prop_assert!(replica.records().eq(world.ledger.records()), "a replay from the start differs");
    }
}
