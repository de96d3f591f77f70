mod commands;
mod control;
mod foreign;
mod growth;
mod histories;
mod imposed;
mod journal;
mod leases;
mod mishaps;
mod restore;
mod scale;
mod tokens;
mod upgrade;

use crate::time::Interval;
use std::sync::Arc;

use uuid::Uuid;

use super::*;
use crate::agent::{Agent, Effect, Input, Inspection, Orders};
use crate::formats::write::{Format, Writer};
use crate::graph::Usage;
use crate::job::{Attempt, Conditions, Environment, Outcome, Spec, State};
use crate::request::Flags;
use crate::testing::*;
use crate::text::units::GIB;

fn all_ssd() -> Flags {
    Flags { ssd: 50 * GIB, ..nodes(4) }
}

fn cancel(job: JobId) -> Command {
    Command::Control { user: Uid(1), jobs: Selection::These(vec![job.into()]), verb: JobAction::Cancel }
}

fn lose(world: &mut World, node: &str) {
    world.cut_off.insert(node.into());
    world.commit(Command::NodesLost(vec![node.into()])).unwrap();
}

fn ending(world: &World, job: JobId) -> (State, Option<Outcome>) {
    (world.job(job).state, world.job(job).outcome)
}

/// A job's grant as a Flux R document.
fn grant_as_rv1(world: &World, job: JobId) -> String {
    let job = world.ledger.job(job).unwrap();
    let interval = Interval { start: job.started, end: Timestamp::SOME_DAY };
    let mut text = Vec::new();
    Writer::for_job(Format::Rv1Nosched, job.slots).write(
        world.ledger.graph().unwrap(),
        &job.granted,
        Some(interval),
        &mut text,
    );
    String::from_utf8(text).unwrap()
}

fn admitted(world: &World) -> Arc<Spec> {
    let spec = spec(&world.graph, &nodes(1), None);
    Arc::new(
        crate::allocator::Admission::new(world.ledger.graph().unwrap().clone())
            .admit(spec, world.ledger.queues())
            .unwrap(),
    )
}

/// Each job brings its own copy of the environment, as it would over the wire.
fn submit_sharing(world: &mut World, jobs: usize, environment: &Environment) {
    for _ in 0..jobs {
        let spec = admitted(world);
        let conditions = Conditions::default();
        let environment = Arc::new(environment.clone());
        world.commit(Command::Submit { user: Uid(1), spec, conditions, environment }).unwrap();
    }
}

#[test]
fn nodes_return_one_by_one_and_ssd_only_after_the_last_a_hundred_times() {
    let mut world = World::new(uniform(2, 4));
    let idle = world.ledger.usage();
    for round in 0..100 {
        let job = world.submit(&all_ssd(), None);
        world.run(|_, effect| !matches!(effect, Effect::Clean(..)));
        for left in (0..4).rev() {
            assert_eq!(
                (ending(&world, job), world.usage("ssd").allocated),
                ((State::Completing, Some(Outcome::Completed)), 200)
            );
            world.complete(round % world.busy.len(), true);
            world.talk_all();
            assert_eq!(world.usage("core").allocated, left);
            world.fail_over();
        }
        assert_eq!(world.usage("ssd").allocated, 200, "held until teardown is confirmed");
        world.run_all();
        assert_eq!((world.job(job).state, world.ledger.usage()), (State::Finished, idle.clone()));
    }
}

#[test]
fn no_task_starts_until_every_node_has_prepared() {
    let mut world = World::new(uniform(2, 4));
    world.submit(&nodes(4), None);
    world.run(|node, effect| node != "node3" && matches!(effect, Effect::Prepare(..)));
    assert!(world.started.is_empty());
    world.launch();
    assert_eq!(world.started.len(), 4);
}

#[test]
fn cleanup_never_overwrites_the_outcome() {
    let mut world = World::new(uniform(2, 4));
    let job = world.submit(&all_ssd(), None);
    world.launch();
    world.tell(
        "node2",
        Input::Abort(world.job(job).attempt(), crate::job::Abort::new(Outcome::Timeout, "too long")),
    );
    world.talk_all();
    world.commit(cancel(job)).unwrap();
    lose(&mut world, "node0");
    while !world.busy.is_empty() {
        world.complete(0, false);
        world.talk_all();
    }
    assert_eq!(ending(&world, job), (State::Finished, Some(Outcome::Timeout)));
    assert_eq!(world.job(job).reason.as_deref(), Some("node2: too long"));
}

#[test]
fn a_lost_nodes_share_is_quarantined_until_it_returns_clean() {
    let mut world = World::new(uniform(2, 4));
    let job = world.submit(&all_ssd(), None);
    world.launch();
    lose(&mut world, "node0");
    world.launch();
    world.fail_over();
    assert_eq!(ending(&world, job), (State::Finished, Some(Outcome::NodeLost)));
    assert_eq!(world.usage("ssd"), Usage { total: 200, allocated: 0, unavailable: 100, ..Usage::default() });

    world.cut_off.clear();
    world.talk_all();
    assert_eq!(world.usage("core").unavailable, 4, "its old task still runs");
    world.run_all();
    assert_eq!((world.usage("core").free(), world.usage("ssd").free()), (16, 200));
}

#[test]
fn a_revoking_hook_or_an_admin_frees_a_share_while_its_node_is_still_lost() {
    for by_hook in [true, false] {
        let mut world = World::new(uniform(1, 2));
        world.agents.insert("node1".into(), Agent::new("node1".into(), by_hook, 0, world.ledger.version()));
        let job = world.submit(&Flags { ssd: 50 * GIB, ..nodes(1) }, None);
        world.launch();
        lose(&mut world, "node0");
        world.talk_all();
        assert_eq!(world.usage("ssd").unavailable, 50);
        if by_hook {
            world.tell("node1", Input::TornDown(world.job(job).attempt(), crate::agent::TornDown::Revoked));
        } else {
            world.commit(Command::FreeQuarantined { user: Uid(0), job }).unwrap();
        }
        world.talk_all();
        assert_eq!(world.usage("ssd").free(), 100);
        let is_recorded =
            world.job(job).events.iter().any(|(_, text)| text.ends_with("quarantine by user 0"));
        assert_eq!(is_recorded, !by_hook);
        assert_eq!(
            world.commit(Command::FreeQuarantined { user: Uid(0), job }),
            Err(Refusal::NotQuarantined(job))
        );
    }
}

#[test]
fn a_freed_share_stays_on_record_until_its_directory_has_gone() {
    let mut world = World::new(uniform(1, 1));
    let job = world.submit(&Flags { ssd: 30 * GIB, ..nodes(1) }, None);
    world.run(|_, effect| !matches!(effect, Effect::TearDown(_)));
    world.complete(0, false);
    world.run_all();
    world.commit(Command::FreeQuarantined { user: Uid(0), job }).unwrap();
    world.talk_all();
    world.complete(0, false);
    world.run_all();
    assert_eq!((world.usage("ssd").free(), world.ledger.ssd_shares().len()), (100, 1));
    world.tell("node0", Input::Retry);
    world.run_all();
    assert!(world.ledger.ssd_shares().is_empty());
}

#[test]
fn a_failed_teardown_quarantines_the_share_until_a_retry_succeeds() {
    let mut world = World::new(uniform(1, 1));
    let job = world.submit(&Flags { ssd: 30 * GIB, ..nodes(1) }, None);
    world.run(|_, effect| !matches!(effect, Effect::TearDown(_)));
    world.complete(0, false);
    world.run_all();
    assert_eq!(
        (ending(&world, job), world.usage("ssd").unavailable),
        ((State::Finished, Some(Outcome::Completed)), 30)
    );
    world.tell("node0", Input::Retry);
    world.run_all();
    assert_eq!(world.usage("ssd").free(), 100);
}

#[test]
fn a_requeued_job_is_untouched_by_news_of_its_old_attempt() {
    let mut world = World::new(uniform(1, 2));
    let job = world.submit_spec(Spec { requeue: true, ..spec(&world.graph, &nodes(1), None) }).unwrap();
    world.launch();
    lose(&mut world, "node0");
    world.commit(Command::Nodes(NodeChange::Dead(vec!["node0".into()]))).unwrap();
    world.launch();
    // The cut-off node finishes, and speaks before it listens.
    world.settle(|node, _| node == "node0");
    let report = world.agents["node0"].report().unwrap();
    world.commit(Command::Report { node: "node0".into(), report }).unwrap();
    assert_eq!((ending(&world, job), world.job(job).attempt().number), ((State::Running, None), 2));
}

#[test]
fn an_agent_ignores_orders_from_a_lagging_server() {
    let mut world = World::new(uniform(1, 1));
    world.submit(&nodes(1), None);
    world.schedule();
    let old: Orders = world.ledger.orders(world.graph.node("node0").unwrap(), &[]).unwrap();
    world.run_all();
    world.tell("node0", Input::Orders(old.clone()));
    assert!(world.busy.is_empty());
    let mut restarted = Agent::new("restarted".into(), false, world.ledger.index(), world.ledger.version());
    assert_eq!(restarted.handle(Input::Orders(old)), []);
}

#[test]
fn a_node_is_down_until_its_agent_reports() {
    let mut ledger = Ledger::default();
    ledger
        .apply(1, &Entry { at: Timestamp(0), request: None, command: Command::Install(uniform(0, 2)) })
        .0
        .unwrap();
    assert!(ledger.usage().unwrap().values().all(|usage| usage.unavailable == usage.total));
}

#[test]
fn draining_a_busy_node_survives_a_snapshot_and_keeps_the_counts_right() {
    let mut world = World::new(uniform(1, 1));
    let busy = world.submit(&Flags { cores: 3, ..nodes(1) }, None);
    let next = world.submit(&whole_nodes(1), None);
    world.launch();
    world.commit(Command::Drain { nodes: vec!["node0".into()], reason: "fan".into() }).unwrap();
    world.fail_over();
    assert_eq!(world.usage("core"), Usage { total: 4, allocated: 3, unavailable: 1, ..Usage::default() });
    world.commit(Command::Undrain(vec!["node0".into()])).unwrap();
    world.end(busy);
    assert_eq!(world.job(next).state, State::Running);
}

#[test]
fn the_ledger_refuses_overlapping_unavailable_stale_and_malformed_grants() {
    let mut world = World::new(uniform(1, 2));
    let jobs = [(); 2].map(|()| world.submit(&nodes(1), None));
    let grant = world.plan().grants.remove(0);
    let second = Grant { attempt: world.job(jobs[1]).attempt(), ..grant.clone() };
    let refusal = |world: &mut World, grant: &Grant| match world.commit(Command::Grant(vec![grant.clone()])) {
        Ok(Reply::Granted { mut refused }) => refused.pop().map(|(_, why)| why).unwrap_or_default(),
        other => panic!("{other:?}"),
    };
    world.commit(Command::Drain { nodes: vec!["node0".into()], reason: String::new() }).unwrap();
    assert_eq!(refusal(&mut world, &grant), "/cluster0/rack0/node0/core0 is held or unavailable");
    world.commit(Command::Undrain(vec!["node0".into()])).unwrap();
    assert_eq!(refusal(&mut world, &grant), "");
    assert_eq!(refusal(&mut world, &grant), "it is not pending");
    assert_eq!(refusal(&mut world, &second), "/cluster0/rack0/node0/core0 is held or unavailable");
    let node = world.graph.lookup("/cluster0/rack0/node0").unwrap();
    assert_eq!(
        refusal(&mut world, &Grant { resources: vec![node], ..second.clone() }),
        "/cluster0/rack0/node0 is held or unavailable"
    );
    for units in [
        ResourceUnits { vertex: VertexId(999), units: 1 },
        ResourceUnits { units: 1 << 9, ..grant.resources[0] },
    ] {
        assert_eq!(
            refusal(&mut world, &Grant { resources: vec![units], ..second.clone() }),
            "its list of resources is malformed"
        );
    }
    assert_eq!(world.usage("core").allocated, 1);
}

#[test]
fn a_retry_gets_the_first_answer_until_its_id_expires() {
    let mut world = World::new(uniform(1, 1));
    let command = Command::Submit {
        user: Uid(1),
        spec: admitted(&world),
        conditions: Conditions::default(),
        environment: Arc::default(),
    };
    let key = RequestKey { user: Uid(1), id: Uuid::from_u128(7), digest: [1; 16] };
    let send = |world: &mut World, key| {
        world.commit_entry(Entry { at: world.now, request: Some(key), command: command.clone() })
    };
    assert_eq!(send(&mut world, key), Ok(Reply::Submitted(JobId(1))));
    world.fail_over();
    assert_eq!(send(&mut world, key), Ok(Reply::Submitted(JobId(1))));
    assert_eq!(send(&mut world, RequestKey { digest: [2; 16], ..key }), Err(Refusal::RequestReused(key.id)));
    assert_eq!(send(&mut world, RequestKey { user: Uid(2), ..key }), Ok(Reply::Submitted(JobId(2))));
    world.run_all();
    world
        .commit(Command::Expire { requests_before: Timestamp(1), jobs_before: Timestamp(0), keep_jobs: 1 })
        .unwrap();
    assert_eq!(send(&mut world, key), Ok(Reply::Submitted(JobId(3))));
    assert_eq!(world.ledger.finished_jobs(None).map(|job| job.id).collect::<Vec<_>>(), [JobId(2)]);
}

#[test]
fn a_command_that_names_nothing_or_something_unknown_changes_nothing() {
    let mut world = World::new(uniform(1, 1));
    let job = world.submit(&nodes(1), None);
    let before: Vec<_> = world.ledger.records().skip(1).collect();
    let cancel =
        |ids| Command::Control { user: Uid(1), jobs: Selection::These(ids), verb: JobAction::Cancel };
    let drain = |nodes| Command::Drain { nodes, reason: String::new() };
    for command in [
        cancel(vec![]),
        cancel(vec![job.into(), JobId(9).into()]),
        drain(vec![]),
        drain(vec!["node0".into(), "nope".into()]),
    ] {
        assert!(world.commit(command).is_err());
    }
    assert!(world.ledger.records().skip(1).eq(before));
}

#[test]
fn an_environment_is_stored_once_and_only_while_a_job_needs_it() {
    let mut world = World::new(uniform(1, 1));
    let mut environment = Environment::default();
    environment.push(b"A", b"b=c");
    assert_eq!(environment.iter().collect::<Vec<_>>(), [(&b"A"[..], &b"b=c"[..])]);
    submit_sharing(&mut world, 3, &environment);
    world.fail_over();
    assert_eq!(world.ledger.environments.iter().count(), 1);
    world.run_all();
    assert_eq!((world.started.len(), world.ledger.environments.iter().count()), (3, 0));
}

#[test]
fn the_audit_names_each_way_that_a_state_can_be_broken() {
    let broken = |damage: fn(&mut Ledger)| {
        let mut world = World::new(uniform(1, 2));
        [1, 2].into_iter().for_each(|size| _ = world.submit(&Flags { ssd: size * GIB, ..nodes(1) }, None));
        world.launch();
        damage(&mut world.ledger);
        world.ledger.audit()
    };
    assert_eq!(
        broken(|ledger| _ = ledger.ssd_shares.pop_first()),
        ["/cluster0/rack0/ssd0 is booked, but no job holds it"]
    );
    let twice = broken(|ledger| {
        ledger.active.get_mut(&JobId(2)).unwrap().active = ledger.job(JobId(1)).unwrap().active.clone()
    });
    assert_eq!(twice[0], "/cluster0/rack0/node0/core0 is held twice, by job 1 and job 2");
    let leaked = broken(|ledger| _ = ledger.active.remove(&JobId(1)));
    assert!(leaked.contains(&"the SSD share of job 1 on rack0 has leaked".into()), "{leaked:?}");
    assert!(
        leaked.contains(&"/cluster0/rack0/node0/core0 is booked, but no job holds it".into()),
        "{leaked:?}"
    );
    let marks = broken(|ledger| ledger.nodes.values_mut().next_back().unwrap().drained = Some(String::new()));
    assert_eq!(marks, ["/cluster0/rack0/node1 is marked up or down wrongly"]);
}

#[test]
fn the_audit_compares_an_agent_with_the_ledger() {
    let mut world = World::new(uniform(1, 2));
    let job = world.submit(&Flags { ssd: GIB, ..nodes(2) }, None);
    world.launch();
    let node = world.graph.node("node0").unwrap();
    let real = world.job(job).attempt();
    let stray = Attempt { job: JobId(9), number: 1 };
    let audit = |attempt| {
        world.ledger.audit_node(
            node,
            &Inspection { attempts: vec![attempt], shares: Some(vec![attempt]), process: None },
        )
    };
    assert_eq!(audit(real), [""; 0]);
    let expected = [
        "node0 runs job 9 (attempt 1), which the ledger does not list there",
        "the ledger has job 1 on node0, whose agent does not know it",
        "the SSD directory of job 1 is missing on node0",
        "rack0 has an SSD directory `9.1` that no job holds",
    ];
    assert_eq!(audit(stray), expected);
}

fn attach(toml: &str) -> Command {
    Command::Attach(crate::graph::Inventory::parse(toml.as_bytes()).unwrap())
}

#[test]
fn the_machine_grows_and_shrinks_around_a_running_job() {
    let mut world = World::new(uniform(2, 2));
    let first = world.submit(&Flags { ssd: GIB, ..whole_nodes(2) }, None);
    let second = world.submit(&nodes(1), None);
    world.launch();
    world.commit(attach("[[rack]]\nname = 'rack1'\n[[rack.nodes]]\nnames = 'extra'\ncores = 8")).unwrap();
    world.launch();
    world.fail_over();
    let extra = world.graph.node("extra").unwrap();
    assert_eq!(
        (&world.job(second).nodes, world.graph[extra].rank, world.usage("core").total),
        (&vec![extra], 2, 16)
    );

    let remove = |world: &mut World, name: &str| {
        world.commit(Command::Remove(vec![name.into()])).map_err(|why| why.to_string())
    };
    assert!(remove(&mut world, "/cluster0/rack0").unwrap_err().contains("job 1 holds it"));
    assert_eq!(remove(&mut world, "/cluster0"), Err("the root cannot be removed".into()));
    remove(&mut world, "/cluster0/rack1/extra/core7").unwrap();
    world.end(first);
    remove(&mut world, "/cluster0/rack0").unwrap();
    world.fail_over();
    assert_eq!(
        (world.usage("core"), world.usage("ssd").total),
        (Usage { total: 11, allocated: 1, unavailable: 0, ..Usage::default() }, 100)
    );
    assert!(grant_as_rv1(&world, first).contains(r#""nodelist":["node[0-1]"]"#));
}

#[test]
fn a_pool_above_the_racks_is_held_until_the_last_node_is_released() {
    let mut world = World::new(uniform(2, 4));
    world.commit(attach("resources.licence = 3")).unwrap();
    let wish = SampleRequest::Jobspec(jobspec(
        &[want("slot", 2, &[want("node", 1, &[])]), want("licence", 2, &[])],
        0,
    ));
    let jobs = [(); 2].map(|()| world.submit_spec(wish.spec(&world.graph, None).unwrap()).unwrap());
    world.run(|node, effect| node == "node0" || !matches!(effect, Effect::Clean(..)));
    assert_eq!((world.usage("licence").allocated, world.job(jobs[1]).state), (2, State::Pending));
    world.run_all();
    assert_eq!((world.usage("licence").free(), world.job(jobs[1]).state), (3, State::Finished));
}

#[test]
fn a_failed_epilog_drains_a_returning_node() {
    let mut world = World::new(uniform(1, 1));
    world.submit(&nodes(1), None);
    world.launch();
    lose(&mut world, "node0");
    world.cut_off.clear();
    world.settle(|_, effect| !matches!(effect, Effect::Clean(..)));
    world.complete(0, false);
    world.talk_all();
    let node = world.ledger.nodes().values().next().unwrap();
    assert_eq!((node.is_up(), node.drained.as_deref()), (true, Some("job 1: it broke")));
}

#[test]
fn large_launches_are_handed_out_a_few_at_a_time() {
    let mut world = World::new(uniform(1, 1));
    let mut environment = Environment::default();
    environment.push(b"A", &vec![b'x'; 2 << 20]);
    submit_sharing(&mut world, 4, &environment);
    world.schedule();
    for known in 1..=4 {
        world.fetch_orders("node0");
        assert_eq!(world.agents["node0"].attempts().len(), known);
    }
}

#[test]
fn a_removed_member_stays_out_across_a_snapshot_and_no_server_id_comes_twice() {
    let mut world = World::new(uniform(2, 4));
    let job = world.submit(&nodes(4), None);
    world.launch();
    world.cut_off.insert("node1".into());
    world.commit(Command::Members(MemberChange::Expel("node1".into()))).unwrap();
    world.commit(Command::Members(MemberChange::Retire(7))).unwrap();
    world.fail_over();
    let members = world.ledger.revocations();
    assert_eq!(
        [("node1", 0), ("node1", 1), ("node2", 0)].map(|(name, epoch)| members.admits_agent(name, epoch)),
        [false, true, true]
    );
    assert_eq!([7, 1].map(|id| members.admits_server(id)), [false, true]);
    assert_eq!([1, 2].map(|epoch| members.admits_new_server(epoch)), [false, true]);
    assert_eq!(world.job(job).outcome, Some(Outcome::NodeLost));
    let ids = [3, 3, 20].map(|above| world.commit(Command::Members(MemberChange::Number(above))).unwrap());
    assert_eq!(ids, [8, 9, 21].map(Reply::Numbered));
}
