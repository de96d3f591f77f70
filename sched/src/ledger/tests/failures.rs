//! Tests of launches and cleanups that fail, of server restarts in the middle of them, and of resources
//! marked down.

use super::*;
use crate::agent::Failure;
use crate::graph::Inventory;

#[test]
fn after_a_restart_of_every_server_cleanup_waits_for_the_agents_and_then_happens() {
    let mut world = World::new(uniform(2, 4));
    let idle = world.ledger.usage();
    let jobs = [(); 2].map(|()| world.submit(&Flags { ssd: 20 * GIB, ..nodes(4) }, None));
    world.launch();
    let busy = world.ledger.usage();
    world.cut_off.extend(world.agents.keys().cloned());
    world.fail_over();
    world.commit(cancel(jobs[1])).unwrap();
    world.run_all();
    assert_eq!(jobs.map(|job| world.job(job).state), [State::Running, State::Completing]);
    assert_eq!(world.ledger.usage(), busy);

    world.cut_off.clear();
    world.run_all();
    assert_eq!(world.statuses(&jobs), ["completed", "canceled"]);
    assert_eq!((world.ledger.usage(), world.ledger.ssd_shares().len()), (idle, 0));
}

#[test]
fn a_refused_launch_frees_its_cores_and_gpus_in_the_entry_that_fails_or_requeues_the_job() {
    for (failure, state) in [
        (Failure::Job("no user".into()), State::Finished),
        (Failure::Launch("no spool".into()), State::Pending),
    ] {
        let mut world = World::new(uniform(1, 2));
        let job = world.submit(&Flags { gpus: 1, ..nodes(1) }, None);
        world.run(|_, _| false);
        let held = |world: &World| ["core", "gpu"].map(|kind| world.usage(kind).allocated);
        world.busy.clear();
        world.send("node0", Input::Prepared(world.job(job).attempt(), Err(failure)));
        world.sync_all();
        assert_eq!((world.job(job).state, held(&world)), (State::Completing, [1, 1]));
        world.complete(0, true);
        world.sync("node0");
        assert_eq!((world.job(job).state, held(&world)), (state, [0, 0]));

        world.launch();
        let expected = if state == State::Pending { "node1" } else { "failed" };
        assert_eq!((world.statuses(&[job]), world.job(job).losses), (vec![expected.into()], 0));
    }
}

#[test]
fn seven_nodes_return_at_once_and_the_one_that_never_confirms_is_drained() {
    let mut world = World::new(uniform(2, 8));
    let job = world.submit(&whole_nodes(8), None);
    world.launch();
    world.commit(cancel(job)).unwrap();
    world.run(|node, _| node != "node5");
    assert_eq!((world.job(job).state, world.usage("core").free()), (State::Completing, 28));

    // An agent reports these results once `jobs.kill_timeout` has passed and a process is still there.
    let attempt = world.job(job).attempt();
    world.send("node5", Input::Ended(attempt, None, None));
    world.send("node5", Input::Cleaned(attempt, Err("still there".into())));
    world.sync_all();
    let stuck = &world.ledger.nodes()[&world.graph.node("node5").unwrap()];
    assert_eq!((stuck.drained.as_deref(), world.usage("core").free()), (Some("job 1: still there"), 28));
    assert_eq!(ending(&world, job), (State::Finished, Some(Outcome::Canceled)));
}

/// An inventory of two racks, each with a node and an SSD. `marks` adds JGF metadata to the vertices that it
/// names.
fn marked(marks: &[(&str, serde_json::Value)]) -> Inventory {
    let mut jgf = Jgf::default();
    let cluster = jgf.add(None, "cluster", 0, 1);
    for id in 0..2 {
        let rack = jgf.add(Some(cluster), "rack", id, 1);
        let [ssd, node] = [("ssd", 40), ("node", 1)].map(|(kind, size)| jgf.add(Some(rack), kind, id, size));
        jgf.add_many(node, "core", 4, 1);
        for (vertex, name) in [(ssd, format!("ssd{id}")), (node, format!("node{id}"))] {
            for (_, more) in marks.iter().filter(|(marked, _)| *marked == name) {
                jgf.annotate(vertex, more);
            }
        }
    }
    jgf.inventory()
}

#[test]
fn no_job_goes_to_an_excluded_node_or_to_one_whose_agent_has_never_reported() {
    let mut world = World::unattended(marked(&[("node0", serde_json::json!({ "status": 1 }))]));
    world.cut_off.insert("node1".into());
    let jobs = [(); 2].map(|()| world.submit(&whole_nodes(1), None));
    for _ in 0..2 {
        world.launch();
        assert_eq!(
            (jobs.map(|job| world.job(job).state), world.usage("core").free()),
            ([State::Pending; 2], 0)
        );
        world.fail_over();
    }
    world.cut_off.clear();
    world.launch();
    assert_eq!(world.statuses(&jobs), ["node1", "waiting for resources"]);
}

#[test]
fn ssds_that_are_marked_down_and_the_properties_of_nodes_survive_a_snapshot() {
    let down = serde_json::json!({ "status": 1 });
    let tag = serde_json::json!({ "properties": { "suspect": "" } });
    let mut world = World::new(marked(&[("ssd0", down), ("node0", tag)]));
    world.fail_over();
    assert_eq!(world.usage("ssd"), Usage { total: 80, unavailable: 40, ..Usage::default() });
    let needing = |property: &str| Flags { requires: property.parse().unwrap(), ..nodes(1) };
    let jobs = [Flags { ssd: GIB, ..nodes(1) }, needing("suspect"), needing("not suspect")]
        .map(|flags| world.submit(&flags, None));
    world.launch();
    assert_eq!(world.statuses(&jobs), ["node1", "node0", "node1"]);
}
