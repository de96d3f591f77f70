//! Tests `--near`, `--avoid` and `--spread` on a simulated cluster, and that updaters agree with
//! `precompute`.

use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::job::{Conditions, State};
use crate::request::Flags;
use crate::sim::Local;
use crate::testing::*;

/// Submits a job with the placement rules in `text`, and schedules. Returns the job's nodes, or why it waits.
fn place(world: &mut World, flags: &Flags, text: &str) -> String {
    let job = world.submit_with(flags, None, |spec| spec.placement_rules = placement_rules(text));
    world.launch();
    world.statuses(&[job]).remove(0)
}

#[test]
fn spread_distributes_nodes_tasks_and_elements_over_the_racks_that_have_room() {
    let mut world = World::new(uniform(3, 9));
    assert_eq!(place(&mut world, &whole_nodes(2), ""), "node[0-1]");
    assert_eq!(place(&mut world, &nodes(3), "spread="), "node[2-3,6]");
    assert_eq!(place(&mut world, &Flags { tasks: Some(4), ..Flags::default() }, "spread="), "node[2-4,6]");
    assert_eq!(
        [(); 3].map(|()| place(&mut world, &whole_nodes(1), "spread= label=web")),
        ["node5", "node7", "node8"]
    );

    let mut world = World::new(uniform(2, 4));
    let spec = Spec { placement_rules: placement_rules("spread="), ..spec(&world.graph, &nodes(1), None) };
    world.submit_as(1, spec, Conditions { array: Some("1-4".into()), ..Conditions::default() }).unwrap();
    world.schedule();
    assert_eq!(world.statuses(&[2, 3, 4, 5].map(JobId)), ["node0", "node2", "node1", "node3"]);
}

#[test]
fn near_needs_the_rack_and_prefers_the_node() {
    let mut world = World::new(uniform(2, 4));
    let pinned = Flags { cores: 3, requires: "host:node3".parse().unwrap(), ..nodes(1) };
    assert_eq!(place(&mut world, &nodes(1), "near=db"), "too few nodes suit --near db");
    assert_eq!(place(&mut world, &pinned, "label=db"), "node3");
    assert_eq!(world.statuses(&[JobId(1)]), ["node3"]);
    assert_eq!(place(&mut world, &nodes(1), "near=db"), "node2");
    assert_eq!(place(&mut world, &nodes(1), "near=node:db"), "waiting for resources");
    assert_eq!(place(&mut world, &nodes(1), "label=first near=first"), "node0");
}

#[test]
fn avoid_applies_in_both_directions_and_within_one_pass() {
    let mut world = World::new(uniform(2, 4));
    let jobs = [(); 5].map(|()| {
        world.submit_with(&nodes(1), None, |spec| spec.placement_rules = placement_rules("label=a avoid=a"))
    });
    world.schedule();
    assert_eq!(world.statuses(&jobs[..4]), ["node0", "node2", "node1", "node3"]);
    assert_eq!(place(&mut world, &nodes(1), "label=a"), "too few nodes suit other jobs' --avoid");
    assert_eq!(place(&mut world, &nodes(1), ""), "node0");
    world.end(jobs[1]);
    assert_eq!(world.statuses(&jobs[4..]), ["node2"]);
    assert_eq!(place(&mut world, &nodes(1), "avoid=rack:a"), "too few nodes suit --avoid rack:a");
}

/// A plugin that allows only one job in each rack. It has no updater.
struct OneJobPerRack;

impl Plugin for OneJobPerRack {
    type State = Vec<VertexId>;

    fn concerns(&self, _: &Spec) -> bool {
        true
    }

    fn rule(&self, _: &Spec) -> String {
        "one job to a rack".into()
    }

    fn precompute<'a>(
        &self,
        _: &Graph,
        _: &Allocation,
        running: impl Iterator<Item = &'a Allocation>,
    ) -> Vec<VertexId> {
        running.flat_map(|other| &other.sites).map(|site| site.rack).collect()
    }

    fn filter(&self, taken: &Vec<VertexId>, site: Site) -> bool {
        !taken.contains(&site.rack)
    }
}

#[test]
fn a_custom_plugin_without_an_updater_is_recomputed_in_preemption_trials() {
    let mut world = World::new(uniform(2, 4));
    world.local = Local::new(&world.ledger, Plugins::none().with(OneJobPerRack)).unwrap();
    world.configure("preempt=true");
    let jobs = [18, 16, 16].map(|urgency| world.submit_with(&nodes(1), None, |spec| spec.urgency = urgency));
    world.launch();
    assert_eq!(world.statuses(&jobs), ["node0", "node2", "too few nodes suit one job to a rack"]);
    let urgent = world.submit_with(&nodes(1), None, |spec| spec.urgency = 20);
    world.launch();
    assert_eq!(world.statuses(&[jobs[0], jobs[1], urgent]), ["node0", "preempted", "node2"]);
    assert_eq!(world.job(jobs[2]).state, State::Pending);
}

/// What the test makes an allocation from: its family, its placement rules and its nodes.
type AllocationRecipe = (u64, crate::job::PlacementRules, Vec<Index>);

fn any_recipe() -> impl Strategy<Value = AllocationRecipe> {
    let texts = ["label=a", "label=b", "near=a", "near=node:b", "avoid=a", "avoid=rack:b", "spread="];
    let rules =
        prop::sample::subsequence(texts.to_vec(), 0..5).prop_map(|texts| placement_rules(&texts.join(" ")));
    (0..4u64, rules, prop::collection::vec(any::<Index>(), 1..4))
}

/// Removes and adds jobs at random, and checks each time that the updated state equals a recomputed one. The
/// first allocation is the job that is being placed.
fn check_updater<P: Plugin<State: PartialEq + std::fmt::Debug>>(
    plugin: P,
    graph: &Graph,
    all: &[Allocation],
    flips: &[Index],
) {
    let (job, others) = all.split_first().unwrap();
    let mut state = plugin.precompute(graph, job, others.iter());
    let mut present = vec![true; others.len()];
    for one in flips.iter().map(|flip| flip.index(others.len())) {
        present[one] ^= true;
        if present[one] {
            plugin.updater().unwrap().add(&mut state, &others[one])
        } else {
            plugin.updater().unwrap().remove(&mut state, &others[one])
        }
        let left = others.iter().zip(&present).filter(|(_, present)| **present).map(|(other, _)| other);
        assert_eq!(state, plugin.precompute(graph, job, left));
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn updated_state_equals_recomputed_state(
        inventory in any_small_inventory(),
        recipes in prop::collection::vec(any_recipe(), 2..12),
        flips in prop::collection::vec(any::<Index>(), 1..30),
    ) {
        let graph = Graph::new(inventory).unwrap();
        let nodes: Vec<VertexId> = graph.nodes().collect();
        let allocation = |(family, placement_rules, places): AllocationRecipe| Allocation {
            user: None,
            pod: None,
            pod_to_place: None,
            family: JobId(family),
            spec: Arc::new(Spec { placement_rules, ..Spec::default() }),
            sites: places.iter().map(|place| Site::of(&graph, *place.get(&nodes))).collect(),
        };
        let all: Vec<Allocation> = recipes.into_iter().map(allocation).collect();
        check_updater(Affinity, &graph, &all, &flips);
        check_updater(Spread, &graph, &all, &flips);
    }
}
