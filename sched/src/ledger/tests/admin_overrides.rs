//! Tests that users cannot undo an admin's decisions or get ahead of other users, and of the backlog count
//! and a clock that is set back.

use std::time::Duration;

use super::*;

fn limit(minutes: u64) -> JobAction {
    JobAction::Update(Update { limit: Some(Some(Duration::from_secs(60 * minutes))), ..Update::default() })
}

fn urgency(urgency: u8) -> JobAction {
    JobAction::Update(Update { urgency: Some(urgency), ..Update::default() })
}

fn queue(name: &str) -> JobAction {
    JobAction::Update(Update { queue: Some(name.into()), ..Update::default() })
}

#[test]
fn a_user_cannot_undo_what_an_admin_did() {
    let undoings = [
        (JobAction::Hold, JobAction::Release),
        (urgency(3), urgency(4)),
        (limit(5), limit(6)),
        (queue("slow"), queue("default")),
    ];
    for (decision, undoing) in undoings {
        let mut world = World::new(uniform(1, 1));
        world.edit_queue("slow", "").unwrap();
        let job = world.submit(&nodes(1), Some(60));
        world.control_as_admin(job, decision).unwrap();
        world.fail_over();
        let refusal = world.control(job, undoing.clone()).unwrap_err();
        assert!(refusal.contains("admin"), "{refusal}");
        world.control_as_admin(job, undoing).unwrap();
    }
}

#[test]
fn an_admins_hold_binds_an_arrays_elements_and_outlasts_the_users_own() {
    let mut world = World::new(uniform(1, 1));
    let conditions = Conditions { array: Some("0-3".into()), ..Conditions::default() };
    let array = world.submit_as(1, spec(&world.graph, &nodes(1), None), conditions).unwrap();
    world.control_as_admin(array, JobAction::Hold).unwrap();
    world.control(array, JobAction::Hold).unwrap();
    world.control(array, JobAction::Release).unwrap_err();
    world.control(crate::job::JobRef { id: array, index: Some(2) }, JobAction::Release).unwrap_err();
    world.launch();
    assert!(world.started.is_empty());
}

#[test]
fn a_running_jobs_limit_grows_only_while_no_job_waits() {
    let mut world = World::new(uniform(1, 1));
    let job = world.submit(&whole_nodes(1), Some(10));
    world.launch();
    world.control(job, limit(20)).unwrap();
    world.submit(&whole_nodes(1), Some(10));
    assert!(world.control(job, limit(30)).unwrap_err().contains("could delay job 2"));
    world.control(job, limit(15)).unwrap();
}

#[test]
fn urgency_stays_in_the_queue_that_allows_it() {
    let mut world = World::new(uniform(1, 1));
    world.edit_queue("rush", "max-urgency=25").unwrap();
    let job = world.submit_with(&nodes(1), None, |spec| spec.queue = "rush".into());
    world.control(job, urgency(26)).unwrap_err();
    world.control(job, urgency(25)).unwrap();
    world.control(job, queue("default")).unwrap();
    assert_eq!(world.job(job).spec.urgency, 16);
}

#[test]
fn a_failed_epilog_leaves_an_admins_reason_for_a_drain() {
    let mut world = World::new(uniform(1, 1));
    world.submit(&nodes(1), None);
    world.run(|_, effect| !matches!(effect, Effect::Clean(..)));
    world.commit(Command::Drain { nodes: vec!["node0".into()], reason: "fan".into() }).unwrap();
    world.complete(0, false);
    world.run_all();
    assert_eq!(world.ledger.nodes().values().next().unwrap().drained.as_deref(), Some("fan"));
}

#[test]
fn a_users_backlog_is_counted_until_its_jobs_finish() {
    let mut world = World::new(uniform(1, 1));
    let mut environment = Environment::default();
    environment.push(b"BULK", &[b'x'; 10_000]);
    submit_sharing(&mut world, 3, &environment);
    world.fail_over();
    let backlog = world.ledger.backlog(Uid(1));
    assert_eq!(backlog.jobs, 3);
    assert!((10_000..20_000).contains(&backlog.bytes), "{backlog:?}");
    assert_eq!(world.ledger.backlog(Uid(2)), Backlog::default());
    world.run_all();
    assert_eq!(world.ledger.backlog(Uid(1)), Backlog::default());
}

#[test]
fn a_begin_time_holds_once_a_clock_that_was_far_ahead_is_set_right() {
    let mut world = World::new(uniform(1, 1));
    world.now = minute(10_000);
    world.commit(Command::Tick).unwrap();
    world.now = minute(1);
    let conditions = Conditions { begin: Some(minute(60)), ..Conditions::default() };
    let job = world.submit_as(1, spec(&world.graph, &nodes(1), None), conditions).unwrap();
    assert_eq!(world.job(job).state, State::Waiting);
}
