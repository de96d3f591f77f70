use super::*;

fn after(world: &World, position: Position) -> Option<Vec<&ClusterEvent>> {
    world.ledger.event_log().after(position).map(Iterator::collect)
}

fn end(world: &World) -> Position {
    Position::end_of(world.ledger.index())
}

#[test]
fn a_jobs_life_is_told_in_order_and_can_be_read_from_any_point() {
    let mut world = World::new(uniform(1, 1));
    let start = end(&world);
    let job = world.submit(&nodes(1), None);
    world.launch();
    lose(&mut world, "node0");
    world.commit(Command::Undrain(vec!["node9".into()])).unwrap_err();

    let all = after(&world, start).unwrap();
    let told = Vec::from_iter(all.iter().map(|own| (&own.subject, &*own.text, own.job.map(|job| job.1))));
    let job = &Subject::Job(job);
    let node = &Subject::Node("node0".into());
    let expected = [
        (job, "submitted", Some(State::Pending)),
        (job, "attempt 1 granted node0", Some(State::Running)),
        (node, "down", None),
        (job, "node-lost: node0 stopped answering", Some(State::Finished)),
        (job, "finished", Some(State::Finished)),
    ];
    assert_eq!(told, expected);
    for (count, event) in all.iter().enumerate() {
        let written = event.position.to_string();
        assert_eq!(after(&world, written.parse().unwrap()).unwrap(), all[count + 1..]);
    }
}

#[test]
fn what_is_not_kept_is_never_passed_over() {
    let mut world = World::new(uniform(1, 1));
    let start = end(&world);
    world.submit(&nodes(1), None);
    world.fail_over();
    assert_eq!((after(&world, start), after(&world, end(&world))), (None, Some(Vec::new())));

    let start = end(&world);
    let index = world.ledger.index() + 1;
    for told in 0..=crate::ledger::event_log::KEPT {
        assert!(world.ledger.event_log().after(start).is_some_and(|rest| rest.len() == told));
        let command = Command::Drain { nodes: vec!["node0".into()], reason: format!("{told}{:é<200}", "") };
        world.ledger.apply(index, &Entry { at: minute(1), request: None, command }).0.unwrap();
    }
    assert_eq!(after(&world, start), None);
    let kept = after(&world, world.ledger.event_log().min_index()).unwrap();
    assert_eq!(kept[0].position.to_string(), format!("{index}.1"));
    assert!(kept.iter().all(|event| event.text.len() < 300));
}
