//! Tests that nothing runs twice: a node has only one agent, and a requeued job waits while its previous
//! attempt may still run on a lost node.

use std::time::Duration;

use super::*;
use crate::agent::Identity;

/// Returns a cluster and a job that lost `node0`, was requeued, and waits for its previous attempt to stop.
fn requeued_after_loss() -> (World, JobId) {
    let mut world = World::new(uniform(1, 2));
    let job = world.submit_with(&nodes(1), None, |spec| spec.requeue = true);
    world.launch();
    lose(&mut world, "node0");
    world.launch();
    world.fail_over();
    world.launch();
    assert!(world.statuses(&[job])[0].starts_with("its last attempt may still run on node0"));
    (world, job)
}

fn agent(disk: u128, process: u128) -> Identity {
    Identity {
        disk: Uuid::from_u128(disk),
        boot: Uuid::nil(),
        process: Uuid::from_u128(process),
        is_new: false,
    }
}

fn admit(world: &mut World, agent: Identity) -> Response {
    world.commit(Command::Nodes(NodeChange::Admit("node0".into(), agent)))
}

#[test]
fn a_successor_waits_until_the_lease_has_run_out() {
    let (mut world, job) = requeued_after_loss();
    let cut_off = world.ledger.cut_offs().next().unwrap().clone();
    assert_eq!(cut_off.grace, Some(Duration::from_secs(300)));
    world.commit(Command::Leases(LeaseChange::Expired(vec![(cut_off.attempt, cut_off.node)]))).unwrap();
    world.launch();
    assert_eq!(world.statuses(&[job]), ["node1"]);
}

#[test]
fn a_successor_starts_once_the_node_is_back_and_has_killed_its_predecessor() {
    let (mut world, job) = requeued_after_loss();
    world.cut_off.clear();
    world.run(|_, effect| !matches!(effect, Effect::Start(_) | Effect::Stop(..)));
    assert_eq!(world.job(job).state, State::Waiting);
    world.launch();
    assert_eq!(world.job(job).state, State::Running);
}

#[test]
fn witnesses_are_spread_over_the_racks_so_that_half_outlast_any_one() {
    for (racks, expected) in [(1, vec![5]), (2, vec![2, 2]), (3, vec![2, 2, 1])] {
        let world = World::new(uniform(racks, 12));
        let witnesses = world.ledger.better_witnesses().unwrap();
        let by_rack = witnesses.chunk_by(|&a, &b| world.graph.rack_of(a) == world.graph.rack_of(b));
        assert_eq!(Vec::from_iter(by_rack.map(<[_]>::len)), expected);
    }
}

#[test]
fn an_agent_without_the_nodes_records_is_admitted_only_while_the_node_is_idle() {
    let mut world = World::new(uniform(1, 1));
    admit(&mut world, agent(1, 1)).unwrap();
    let job = world.submit(&nodes(1), None);
    world.launch();
    admit(&mut world, agent(1, 2)).unwrap();
    assert!(admit(&mut world, agent(2, 3)).unwrap_err().to_string().contains("another `data_dir`"));
    world.end(job);
    admit(&mut world, agent(2, 3)).unwrap();
}

#[test]
fn just_after_an_upgrade_a_node_with_jobs_admits_no_agent_with_a_new_data_directory() {
    let mut world = World::in_version(Version::FIRST, uniform(1, 1));
    world.submit(&nodes(1), None);
    world.launch();
    world.commit(Command::Upgrade(Version(2))).unwrap();
    admit(&mut world, Identity { is_new: true, ..agent(2, 2) }).unwrap_err();
    admit(&mut world, agent(1, 1)).unwrap();
}

#[test]
fn a_suspect_node_keeps_its_jobs_and_gets_no_new_ones() {
    let mut world = World::new(uniform(1, 1));
    let set = |is_suspect| Command::Nodes(NodeChange::SetSuspect(vec!["node0".into()], is_suspect));
    let first = world.submit(&nodes(1), None);
    world.launch();
    world.commit(set(true)).unwrap();
    let second = world.submit(&nodes(1), None);
    world.launch();
    assert_eq!([first, second].map(|job| world.job(job).state), [State::Running, State::Pending]);
    world.commit(set(false)).unwrap();
    world.launch();
    assert_eq!(world.job(second).state, State::Running);
}

#[test]
fn only_a_job_that_needs_its_client_ends_with_it() {
    let mut world = World::new(uniform(1, 1));
    let jobs =
        [true, false].map(|needs| world.submit_with(&nodes(1), None, |spec| spec.needs_client = needs));
    world.launch();
    world.fail_over();
    world.commit(Command::ClientsLost(jobs.into())).unwrap();
    world.launch();
    assert_eq!(world.statuses(&jobs), ["canceled", "node0"]);
}

#[test]
fn the_first_lease_has_witnesses_before_the_leader_has_named_any() {
    let mut world = World::new(uniform(2, 4));
    let job = world.submit_with(&nodes(1), None, |spec| spec.requeue = true);
    world.launch();
    let node = &world.ledger.nodes()[&world.ledger.job(job).unwrap().nodes[0]];
    assert_eq!(world.ledger.witnesses_for(node).nodes.len(), 4);
}
