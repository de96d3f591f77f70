//! Tests of raising the format version, and of replacing an agent while it has attempts.

use super::*;
use crate::agent::Started;
use crate::job::{Abort, Cause};
use crate::version::Version;

fn in_first_version(nodes: u32) -> World {
    let mut world = World::in_version(Version::FIRST, uniform(1, nodes));
    world.sync_all();
    world
}

/// Runs a job that its node aborts. Returns the cause in the job's record, and the cause that users are
/// shown.
fn causes(world: &mut World, abort: Abort) -> [Option<Cause>; 2] {
    let job = world.submit(&nodes(1), None);
    world.launch();
    world.send("node0", Input::Abort(world.job(job).attempt(), abort));
    world.run_all();
    world.fail_over();
    assert_eq!(ending(world, job), (State::Finished, Some(Outcome::Failed)));
    [world.job(job).cause, world.job(job).cause()]
}

#[test]
fn the_version_only_rises_and_reaches_snapshots_and_idle_agents() {
    let mut world = in_first_version(1);
    let upgraded_at = world.ledger.index() + 1;
    for version in [Version(2), Version(2), Version::FIRST] {
        world.commit(Command::Upgrade(version)).unwrap();
        world.fail_over();
        assert_eq!(world.ledger.version(), Version(2));
    }
    assert_eq!(world.ledger.nodes().values().next().unwrap().version(), upgraded_at);
    world.sync_all();
    assert_eq!(world.agents["node0"].version(), Version(2));
}

#[test]
fn a_cause_is_stored_only_after_the_upgrade_and_is_never_taken_from_a_users_text() {
    let mut world = in_first_version(1);
    let memory = || Abort::out_of_memory("it passed its 1 GiB");
    let launch = || Abort::failed(Cause::LaunchFailed, "command not found: x: out of memory: no");
    assert_eq!(causes(&mut world, memory()), [None, Some(Cause::OutOfMemory)]);
    assert_eq!(causes(&mut world, launch()), [None, None]);
    world.commit(Command::Upgrade(Version(2))).unwrap();
    assert_eq!(causes(&mut world, memory()), [Some(Cause::OutOfMemory); 2]);
    assert_eq!(causes(&mut world, launch()), [Some(Cause::LaunchFailed); 2]);
}

/// Replaces the agent of `node0` with a new one while it is preparing the job's attempt.
fn restart_in_the_prolog(world: &mut World, job: JobId, started: Started) {
    world.run(|node, _| node != "node0");
    world.busy.clear();
    let mut agent = Agent::new("node0".into(), false, world.ledger.index(), world.ledger.version());
    let take_over = agent.recover(world.job(job).attempt(), Default::default(), started);
    assert_eq!(take_over.is_some(), started != Started::No);
    world.agents.insert("node0".into(), agent);
}

#[test]
fn an_attempt_that_had_not_started_goes_on_under_the_next_agent() {
    let mut world = World::new(uniform(1, 2));
    let job = world.submit(&nodes(2), None);
    restart_in_the_prolog(&mut world, job, Started::No);
    world.run_all();
    assert_eq!(ending(&world, job), (State::Finished, Some(Outcome::Completed)));
    assert_eq!(world.started.len(), 2);
}

#[test]
fn an_attempt_whose_record_is_lost_lets_no_other_node_start() {
    let mut world = World::new(uniform(1, 2));
    let job = world.submit(&nodes(2), None);
    restart_in_the_prolog(&mut world, job, Started::Unknown);
    world.run_all();
    assert!(world.started.is_empty());
}

#[test]
fn an_attempt_that_was_canceled_during_an_agents_restart_is_cleaned_up() {
    let mut world = World::new(uniform(1, 2));
    let job = world.submit(&nodes(2), None);
    restart_in_the_prolog(&mut world, job, Started::No);
    world.commit(cancel(job)).unwrap();
    world.sync("node0");
    assert!(matches!(world.busy[..], [(_, Effect::Clean(..))]), "{:?}", world.busy);
    world.run_all();
    assert_eq!(ending(&world, job), (State::Finished, Some(Outcome::Canceled)));
    assert!(world.started.is_empty());
}

#[test]
fn before_the_upgrade_an_agent_starts_what_it_has_taken_on_before_it_exits() {
    let mut world = in_first_version(1);
    world.submit(&nodes(1), None);
    world.run(|_, _| false);
    world.send("node0", Input::Close);
    assert!(!world.agents["node0"].may_exit());
    world.submit(&nodes(1), None);
    world.launch();
    assert!(world.agents["node0"].may_exit());
    assert_eq!(world.started.len(), 1);
}
