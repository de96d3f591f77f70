//! Tests of an attempt's life: its grant, its launch, its outcome and the release of its resources.

use super::*;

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
    world.send(
        "node2",
        Input::Abort(world.job(job).attempt(), crate::job::Abort::new(Outcome::Timeout, "too long")),
    );
    world.sync_all();
    world.commit(cancel(job)).unwrap();
    lose(&mut world, "node0");
    while !world.busy.is_empty() {
        world.complete(0, false);
        world.sync_all();
    }
    assert_eq!(ending(&world, job), (State::Finished, Some(Outcome::Timeout)));
    assert_eq!(world.job(job).reason.as_deref(), Some("node2: too long"));
}

#[test]
fn a_requeued_job_ignores_reports_about_its_old_attempt() {
    let mut world = World::new(uniform(1, 2));
    let job = world.submit_spec(Spec { requeue: true, ..spec(&world.graph, &nodes(1), None) }).unwrap();
    world.launch();
    lose(&mut world, "node0");
    world.commit(Command::Nodes(NodeChange::Dead(vec!["node0".into()]))).unwrap();
    world.launch();
    // The lost node finishes the old attempt, and sends its report before it has fetched new orders.
    world.settle(|node, _| node == "node0");
    let report = world.agents["node0"].report().unwrap();
    world.commit(Command::Report { node: "node0".into(), report }).unwrap();
    assert_eq!((ending(&world, job), world.job(job).attempt().number), ((State::Running, None), 2));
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
fn a_pool_above_the_racks_is_held_until_the_last_node_is_released() {
    let mut world = World::new(uniform(2, 4));
    world.commit(attach("resources.licence = 3")).unwrap();
    let request = SampleRequest::Jobspec(jobspec(
        &[want("slot", 2, &[want("node", 1, &[])]), want("licence", 2, &[])],
        0,
    ));
    let jobs = [(); 2].map(|()| world.submit_spec(request.spec(&world.graph, None).unwrap()).unwrap());
    world.run(|node, effect| node == "node0" || !matches!(effect, Effect::Clean(..)));
    assert_eq!((world.usage("licence").allocated, world.job(jobs[1]).state), (2, State::Pending));
    world.run_all();
    assert_eq!((world.usage("licence").free(), world.job(jobs[1]).state), (3, State::Finished));
}
