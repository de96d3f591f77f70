//! Tests that the audit finds each kind of damage to a ledger, and each difference from an agent.

use super::*;

#[test]
fn the_audit_names_each_way_that_a_state_can_be_broken() {
    let broken = |damage: fn(&mut Ledger)| {
        let mut world = World::new(uniform(1, 2));
        for size in [1, 2] {
            world.submit(&Flags { ssd: size * GIB, ..nodes(1) }, None);
        }
        world.launch();
        damage(&mut world.ledger);
        world.ledger.audit()
    };
    assert_eq!(
        broken(|ledger| _ = ledger.ssd_shares.pop_first()),
        ["/cluster0/rack0/ssd0 is booked, but no job holds it"]
    );
    let twice = broken(|ledger| {
        ledger.active.get_mut(&JobId(2)).unwrap().active = ledger.job(JobId(1)).unwrap().active.clone()
    });
    assert_eq!(twice[0], "/cluster0/rack0/node0/core0 is held twice, by job 1 and job 2");
    let leaked = broken(|ledger| _ = ledger.active.remove(&JobId(1)));
    assert!(leaked.contains(&"the SSD share of job 1 on rack0 has leaked".into()), "{leaked:?}");
    assert!(
        leaked.contains(&"/cluster0/rack0/node0/core0 is booked, but no job holds it".into()),
        "{leaked:?}"
    );
    let marks = broken(|ledger| ledger.nodes.values_mut().next_back().unwrap().drained = Some(String::new()));
    assert_eq!(marks, ["/cluster0/rack0/node1 is marked up or down wrongly"]);
}

#[test]
fn the_audit_compares_an_agent_with_the_ledger() {
    let mut world = World::new(uniform(1, 2));
    let job = world.submit(&Flags { ssd: GIB, ..nodes(2) }, None);
    world.launch();
    let node = world.graph.node("node0").unwrap();
    let real = world.job(job).attempt();
    let stray = Attempt { job: JobId(9), number: 1 };
    let audit = |attempt| {
        world.ledger.audit_node(
            node,
            &Inspection { attempts: vec![attempt], ssd_shares: Some(vec![attempt]), process: None },
        )
    };
    assert_eq!(audit(real), [""; 0]);
    let expected = [
        "node0 runs job 9 (attempt 1), which the ledger does not list there",
        "the ledger has job 1 on node0, whose agent does not know it",
        "the SSD directory of job 1 is missing on node0",
        "rack0 has an SSD directory `9.1` that no job holds",
    ];
    assert_eq!(audit(stray), expected);
}
