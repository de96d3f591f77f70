//! Tests of API tokens: who may revoke them, and how many a user may have.

use super::*;

fn create(world: &mut World, hash: u8, is_admin: bool, expires: Timestamp) -> Response {
    let token =
        ApiToken { name: String::new(), user: Uid(1), is_admin, created: minute(0), expires, maker: None };
    world.commit(Command::Tokens(TokenChange::Create([hash; 16], token)))
}

fn works(world: &World, hash: u8) -> bool {
    world.ledger.tokens().find(&[hash; 16], world.ledger.now()).is_some()
}

#[test]
fn only_its_owner_or_an_admin_revokes_a_token_and_no_snapshot_or_restore_brings_it_back() {
    let mut world = World::new(uniform(1, 1));
    for hash in 1..=3 {
        assert_eq!(create(&mut world, hash, hash == 2, Timestamp::NEVER), Ok(Reply::Numbered(hash.into())));
    }
    create(&mut world, 1, true, Timestamp::NEVER).unwrap_err();
    let tries =
        [(1, Some(2), false), (2, Some(1), false), (1, Some(1), true), (2, None, true), (2, None, false)];
    for (id, caller, may) in tries {
        world.fail_over();
        let revoke = TokenChange::Revoke { id, caller: caller.map(Uid) };
        assert_eq!(world.commit(Command::Tokens(revoke)).is_ok(), may, "{id} by {caller:?}");
    }
    assert_eq!([1, 2, 3].map(|hash| works(&world, hash)), [false, false, true]);
    world.ledger.reincarnate(Timestamp(1_800_000_000_000), 1, Restore::default()).unwrap();
    assert!(!works(&world, 3));
}

#[test]
fn a_user_has_a_hundred_tokens_at_most_and_expired_ones_do_not_count() {
    let mut world = World::new(uniform(1, 1));
    let soon = world.ledger.now().after(Some(std::time::Duration::from_secs(60)));
    for hash in 0..100 {
        create(&mut world, hash, false, soon).unwrap();
    }
    let refusal = create(&mut world, 100, false, Timestamp::NEVER).unwrap_err();
    assert_eq!(refusal.to_string(), "user 1 has 100 tokens; revoke one first");
    world.pass_minutes(2);
    assert_eq!(create(&mut world, 100, false, Timestamp::NEVER), Ok(Reply::Numbered(101)));
    assert_eq!([0, 100].map(|hash| works(&world, hash)), [false, true]);
}
