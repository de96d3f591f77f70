//! Tests of SSD shares: their teardown after the last node, and quarantine.

use super::*;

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
            world.sync_all();
            assert_eq!(world.usage("core").allocated, left);
            world.fail_over();
        }
        assert_eq!(world.usage("ssd").allocated, 200, "held until teardown is confirmed");
        world.run_all();
        assert_eq!((world.job(job).state, world.ledger.usage()), (State::Finished, idle.clone()));
    }
}

#[test]
fn a_revoking_hook_or_an_admin_frees_a_share_while_its_node_is_still_lost() {
    for by_hook in [true, false] {
        let mut world = World::new(uniform(1, 2));
        world.agents.insert("node1".into(), Agent::new("node1".into(), by_hook, 0, world.ledger.version()));
        let job = world.submit(&Flags { ssd: 50 * GIB, ..nodes(1) }, None);
        world.launch();
        lose(&mut world, "node0");
        world.sync_all();
        assert_eq!(world.usage("ssd").unavailable, 50);
        if by_hook {
            world.send("node1", Input::TornDown(world.job(job).attempt(), crate::agent::TornDown::Revoked));
        } else {
            world.commit(Command::FreeQuarantined { user: Uid(0), job }).unwrap();
        }
        world.sync_all();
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
