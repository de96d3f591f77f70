//! Tests of restoring a ledger from a backup while the agents keep running.

use super::*;

const NOW: Timestamp = Timestamp(1_800_000_000_000);

fn with_ssd(count: u32) -> Flags {
    Flags { ssd: 10 * GIB, ..nodes(count) }
}

fn back_up(world: &World) -> Vec<Record> {
    world.ledger.records().collect()
}

/// Replaces the ledger with one restored from `backup` at time `now`. The agents keep their state.
fn restore(world: &mut World, backup: &[Record], now: Timestamp) -> Restored {
    world.ledger = Ledger::restore(backup.to_vec()).unwrap();
    let restored = world.ledger.reincarnate(now, 3, Restore::default()).unwrap();
    world.fail_over();
    assert_eq!(world.ledger.audit(), [""; 0]);
    restored
}

#[test]
fn a_restore_adopts_what_still_runs_stops_what_it_never_knew_and_starts_nothing_twice() {
    let mut world = World::new(uniform(2, 4));
    let idle = world.ledger.usage();
    let lasting = world.submit(&with_ssd(2), None);
    let brief = world.submit(&with_ssd(1), None);
    let repeatable = world.submit_with(&nodes(1), None, |spec| spec.requeue = true);
    world.launch();
    let pending = world.submit(&nodes(1), None);
    let backup = back_up(&world);
    for job in [brief, repeatable, pending] {
        world.end(job);
    }
    let unknown = world.submit(&nodes(4), None);
    world.launch();

    let restored = restore(&mut world, &backup, NOW);
    assert_eq!((restored.held, restored.running), (vec![pending], 3));
    world.sync_all();
    assert_eq!(world.usage("core").free(), 0, "every node still runs a job that the ledger lacks");
    // `World` fails the test if any attempt starts twice on a node.
    world.launch();
    assert!(world.agents.values().flat_map(Agent::attempts).all(|attempt| attempt.job == lasting));
    assert_eq!(ending(&world, brief), (State::Finished, Some(Outcome::NodeLost)));
    assert_eq!([repeatable, pending].map(|job| world.job(job).state), [State::Held; 2]);
    assert_eq!(world.ledger.job(unknown), Err(Refusal::UnknownJob(unknown)));

    // Once all its nodes have joined, a job from the backup is requeued like any other job, and is not held.
    world.control(lasting, JobAction::Requeue).unwrap();
    world.run_all();
    assert_eq!((world.job(lasting).attempt, world.job(lasting).outcome), (2, Some(Outcome::Completed)));
    assert_eq!(world.ledger.usage(), idle);
}

#[test]
fn agents_repeat_to_a_restored_ledger_the_reports_that_the_backup_lacks() {
    let mut world = World::new(uniform(1, 2));
    let job = world.submit(&nodes(2), None);
    world.launch();
    let backup = back_up(&world);
    world.settle(|node, _| node == "node0");
    restore(&mut world, &backup, NOW);
    world.run_all();
    assert_eq!(ending(&world, job), (State::Finished, Some(Outcome::Completed)));
}

#[test]
fn no_job_id_is_given_twice_even_if_one_backup_is_restored_twice() {
    let mut world = World::new(uniform(1, 2));
    let backup = back_up(&world);
    let mut last = world.submit(&nodes(1), None);
    for now in [NOW, Timestamp(NOW.0 + 1)] {
        let next = restore(&mut world, &backup, now).next_job;
        assert!(next > last && world.submit(&nodes(1), None) == next);
        last = next;
    }
    let mut refusal =
        |now, next_job| world.ledger.reincarnate(now, 3, Restore { next_job, run_pending: false });
    assert!(refusal(NOW, None).unwrap_err().contains("behind an earlier restore"));
    assert!(refusal(Timestamp(NOW.0 + 9), Some(last)).unwrap_err().contains("the next job id must be"));
}

#[test]
fn a_share_that_a_restore_forgot_is_torn_down_once_its_whole_rack_has_joined() {
    let mut world = World::new(uniform(1, 2));
    let job = world.submit(&with_ssd(2), None);
    let backup = back_up(&world);
    let stray = world.job(job).attempt();
    world.launch();
    restore(&mut world, &backup, NOW);
    assert_eq!(world.ledger.sweepers(), []);
    world.cut_off.insert("node1".into());
    world.launch();
    assert_eq!(world.ledger.sweepers(), [("node0".into(), "node0".into())]);
    world.commit(Command::Sweep { node: "node0".into(), found: vec![stray] }).unwrap();
    world.launch();
    assert_eq!((world.ledger.ssd_shares().len(), world.ledger.sweepers()), (1, vec![]));

    world.cut_off.clear();
    world.launch();
    assert!(world.ledger.ssd_shares().is_empty());
    world.control(job, JobAction::Release).unwrap();
    world.run_all();
    assert_eq!((world.job(job).attempt, world.job(job).outcome), (2, Some(Outcome::Completed)));
}
