//! The commands that the other tests and the simulation seldom commit. Their logs are recorded with each release.

use super::*;
use crate::job::JobKind;

fn allocate(world: &mut World, key: &str, minutes: Option<u64>) -> JobId {
    let lead = JobKind::Allocation { key: key.into(), digest: [0; 16] };
    let job = world.submit_with(&nodes(2), minutes, |spec| spec.kind = lead);
    world.launch();
    job
}

#[test]
fn an_allocation_ends_with_its_last_node_or_at_its_limit() {
    let mut world = World::new(uniform(1, 4));
    let released = allocate(&mut world, "a", None);
    let overdue = allocate(&mut world, "b", Some(1));
    let first = world.graph[world.job(released).nodes[0]].name();
    let releases = [
        (Some(vec![first.clone()]), Released::Released),
        (Some(vec![first]), Released::AlreadyReleased),
        (None, Released::Released),
        (None, Released::AlreadyReleased),
    ];
    for (nodes, found) in releases {
        let release = Command::Release { user: Uid(1), key: "a".into(), nodes };
        assert_eq!(world.commit(release), Ok(Reply::Released(found)));
    }
    world.pass_minutes(2);
    assert_eq!(world.standings(&[released, overdue]), ["completed", "timeout"]);
}

#[test]
fn removed_members_are_not_admitted_and_their_jobs_end() {
    let mut world = World::new(uniform(1, 2));
    let job = world.submit(&nodes(2), None);
    world.launch();
    world.commit(Command::Members(MemberChange::Reserve(3))).unwrap();
    assert_eq!(world.commit(Command::Members(MemberChange::Number(1))), Ok(Reply::Numbered(4)));
    world.commit(Command::Members(MemberChange::Retire(2))).unwrap();
    world.cut_off.insert("node1".into());
    world.commit(Command::Members(MemberChange::Expel("node1".into()))).unwrap();
    world.run_all();
    let members = world.ledger.revocations();
    assert!(!members.admits_server(2) && !members.admits_agent("node1", 0));
    assert_eq!(ending(&world, job), (State::Finished, Some(Outcome::NodeLost)));
}

#[test]
fn a_request_is_answered_once_until_it_expires_with_the_history() {
    let mut world = World::new(uniform(1, 1));
    let key = RequestKey { user: Uid(1), id: Uuid::from_u128(1), digest: [1; 16] };
    let spec = admitted(&world);
    let command = Command::Submit {
        user: Uid(1),
        spec,
        conditions: Conditions::default(),
        environment: Arc::default(),
    };
    let entry = Entry { at: minute(0), request: Some(key), command };
    let reused = Entry { request: Some(RequestKey { digest: [2; 16], ..key }), ..entry.clone() };
    assert_eq!(world.commit_entry(entry.clone()), Ok(Reply::Submitted(JobId(1))));
    assert_eq!(world.commit_entry(entry.clone()), Ok(Reply::Submitted(JobId(1))));
    assert_eq!(world.commit_entry(reused), Err(Refusal::RequestReused(key.id)));
    world.run_all();
    world.commit(Command::Checkpoint).unwrap();
    world.commit(Command::Sweep { node: "node0".into(), found: Vec::new() }).unwrap();
    world
        .commit(Command::Expire { requests_before: minute(1), jobs_before: minute(1), keep_jobs: 9 })
        .unwrap();
    assert_eq!(world.ledger.records_of_jobs(), 0);
    assert_eq!(world.commit_entry(entry), Ok(Reply::Submitted(JobId(2))));
}

#[test]
fn a_reservation_is_removed_once() {
    let mut world = World::new(uniform(1, 1));
    world.commit(maintenance("work", "node0", 0, 10)).unwrap();
    let job = world.submit(&nodes(1), None);
    world.launch();
    assert_eq!(world.job(job).state, State::Pending);
    world.commit(Command::Unreserve("work".into())).unwrap();
    world.commit(Command::Unreserve("work".into())).unwrap_err();
    world.launch();
    assert_eq!(world.job(job).state, State::Running);
}
