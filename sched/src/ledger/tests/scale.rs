//! Tests of what keeps a large ledger small in memory, and its listings short.

use super::*;
use crate::ledger::retry_cache::MAX_PER_USER;
use crate::ledger::snapshot::NUMBERED_SPECS;

/// Submits jobs directly to the ledger. `World` would audit after each one, which takes quadratic time.
fn submit_all(ledger: &mut Ledger, jobs: impl Iterator<Item = (u32, Spec)>) {
    for (user, spec) in jobs {
        let command = Command::Submit {
            user: Uid(user),
            spec: Arc::new(spec),
            conditions: Conditions::default(),
            environment: Arc::default(),
        };
        ledger
            .apply(ledger.index() + 1, &Entry { admin: None, at: Timestamp(0), request: None, command })
            .0
            .unwrap();
    }
}

#[test]
fn a_flood_of_requests_forgets_only_that_users_oldest() {
    let mut ledger = Ledger::default();
    let key =
        |user, id: usize| RequestKey { user: Uid(user), id: Uuid::from_u128(id as u128), digest: [0; 16] };
    for key in [key(2, 0)].into_iter().chain((0..MAX_PER_USER + 2).rev().map(|id| key(1, id))) {
        ledger
            .apply(1, &Entry { admin: None, at: Timestamp(0), request: Some(key), command: Command::Tick })
            .0
            .unwrap();
    }
    let mut restored = Ledger::restore(ledger.records()).unwrap();
    for ledger in [&mut ledger, &mut restored] {
        let entry = Entry {
            admin: None,
            at: Timestamp(0),
            request: Some(key(1, usize::MAX)),
            command: Command::Tick,
        };
        ledger.apply(2, &entry).0.unwrap();
        let asked = [key(2, 0), key(1, 0), key(1, MAX_PER_USER - 2), key(1, MAX_PER_USER - 1)];
        assert_eq!(asked.map(|key| ledger.recall(key).is_some()), [true, true, true, false]);
    }
}

#[test]
fn equal_jobs_point_to_one_spec_and_a_snapshot_keeps_every_spec() {
    let mut world = World::new(uniform(1, 1));
    let usual = admitted(&world);
    let named = |name: usize| (1, Spec { name: name.to_string(), ..Spec::clone(&usual) });
    submit_all(
        &mut world.ledger,
        [0, 1, 0, 1].into_iter().chain(0..NUMBERED_SPECS + 9).chain([0, NUMBERED_SPECS]).map(named),
    );
    let specs = |ledger: &Ledger| Vec::from_iter(ledger.active_jobs(None).map(|job| job.spec.clone()));
    let before = specs(&world.ledger);
    world.fail_over();
    let after = specs(&world.ledger);
    assert!(before == after);
    assert!(Arc::ptr_eq(&before[0], &before[NUMBERED_SPECS + 13]), "however many other specs came between");
    for specs in [before, after] {
        assert!(Arc::ptr_eq(&specs[0], &specs[2]) && Arc::ptr_eq(&specs[0].request, &specs[9].request));
    }
}

#[test]
fn a_filtered_listing_finds_every_match_however_far_apart() {
    let mut world = World::new(uniform(1, 1));
    let usual = admitted(&world);
    let array = Conditions { array: Some("1-3".into()), ..Conditions::default() };
    world.submit_as(2, Spec::clone(&usual), array.clone()).unwrap();
    world.submit_as(1, Spec::clone(&usual), array).unwrap();
    world.control(JobId(3), JobAction::Cancel).unwrap();
    submit_all(
        &mut world.ledger,
        (9..=45_000).map(|id| (1 + u32::from(id % 22_500 == 0), Spec::clone(&usual))),
    );
    let pages = |mut listing: Listing| {
        let mut pages = Vec::new();
        loop {
            let (jobs, next) = world.ledger.page(&listing, 2);
            pages.push(Vec::from_iter(jobs.iter().map(|job| job.id.0)));
            listing.after = next;
            if next.is_none() {
                return pages;
            }
        }
    };
    let theirs = Listing { users: vec![Uid(2)], finished_too: true, ..Listing::default() };
    assert_eq!(pages(theirs.clone()).concat(), [2, 3, 4, 22_500, 45_000]);
    assert!(pages(theirs.clone()).len() > 3, "no page goes through them all");
    assert_eq!(pages(Listing { through: Some(JobId(4)), ..theirs.clone() }), [vec![2, 3], vec![4]]);
    assert_eq!(pages(Listing { states: vec![State::Finished], ..theirs }).concat(), [3]);
}
