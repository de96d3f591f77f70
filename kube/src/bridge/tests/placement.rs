//! Tests of where pods go, in which order, and what their namespaces let them use.

use berth_sched::policy::RulesEdit;

use super::*;

impl World {
    /// Adds a pod that names this scheduler. `patch` is merged into it.
    pub(super) fn add_with(&mut self, name: &str, cpu: u32, patch: Value) {
        let container = json!({"name": "main", "resources": {"requests": {"cpu": cpu.to_string()}}});
        let created = format!("2030-01-01T00:00:{:02}Z", self.objects.len().min(59));
        let mut pod = json!({
            "metadata": {"name": name, "uid": name, "namespace": "x", "creationTimestamp": created},
            "spec": {"schedulerName": "berth", "containers": [container]},
        });
        merge(&mut pod, &patch);
        self.edit(name, |object| *object = pod);
    }

    /// Adds the pods of a group that is named after their prefix.
    pub(super) fn add_gang(&mut self, prefix: &str, size: usize, cpu: u32, patch: impl Fn(usize) -> Value) {
        for number in 0..size {
            let mut pod = json!({"metadata": {"labels": {"scheduling.x-k8s.io/pod-group": prefix, "fluence.group-size": size.to_string()}}});
            merge(&mut pod, &patch(number));
            self.add_with(&format!("{prefix}{number}"), cpu, pod);
        }
    }

    fn label_nodes(&mut self, label: &str, values: &[&str]) {
        for (number, value) in values.iter().enumerate() {
            self.set(Kind::Nodes, &format!("n{number}"), json!({"metadata": {"labels": {label: value}}}));
        }
    }

    fn edit_queue(&mut self, name: &str, rules: &[(&str, &str)]) {
        let rules = rules.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        self.commit(Command::EditQueue { name: name.into(), edit: RulesEdit::Create(rules) }).unwrap();
    }
}

fn annotated(key: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

fn with_memory(memory: &str) -> Value {
    json!({"spec": {"containers": [{"name": "main", "resources": {"requests": {"memory": memory}}}]}})
}

#[test]
fn a_nominated_pod_keeps_its_room_from_pods_of_no_higher_priority() {
    let mut world = World::new(1);
    let nominated =
        json!({"spec": {"schedulerName": "other", "priority": 5}, "status": {"nominatedNodeName": "n0"}});
    world.add_with("theirs", 3, nominated);
    world.add_with("equal", 2, json!({"spec": {"priority": 5}}));
    world.run(20);
    assert!(
        world.reason("equal").ends_with("(1 with room kept for a nominated pod)"),
        "{}",
        world.reason("equal")
    );
    world.add_with("higher", 2, json!({"spec": {"priority": 6}}));
    world.run(20);
    assert_eq!(world.summary(), "equal higher@n0 theirs");
    world.delete("theirs");
    world.run(20);
    assert_eq!(world.summary(), "equal@n0 higher@n0");
}

#[test]
fn memory_is_counted_to_the_byte() {
    for (sizes, summary) in [
        (&["1G", "1G", "1G", "1G", "1"][..], "p0@n0 p1@n0 p2@n0 p3@n0 p4"),
        (&["4G"], "p0@n0"),
        (&["4000000001"], "p0"),
        (&["3815Mi"], "p0"),
    ] {
        let mut world = World::new(1);
        world.set(Kind::Nodes, "n0", json!({"status": {"allocatable": {"memory": "4G"}}}));
        for (number, size) in sizes.iter().enumerate() {
            world.add_with(&format!("p{number}"), 0, with_memory(size));
        }
        world.run(10);
        assert_eq!(world.summary(), summary);
    }
}

#[test]
fn an_upgrade_keeps_running_pods_and_lets_the_waiting_ones_use_what_is_new() {
    let mut world = World::of_first_version(1);
    world.set(Kind::Nodes, "n0", json!({"status": {"allocatable": {"memory": "4G"}}}));
    world.add_with("old", 0, with_memory("1G"));
    world.add_with("racked", 0, annotated("berth/same", "rack"));
    world.run(10);
    assert!(world.reason("racked").contains("berth cluster upgrade"));
    world.commit(Command::Upgrade(Version::NEWEST)).unwrap();
    world.delete("racked");
    world.run(10);
    world.delete("old");
    world.add_with("whole", 0, with_memory("4G"));
    world.run(10);
    assert_eq!((&*world.summary(), world.states()), ("whole@n0", vec![State::Finished, State::Running]));
}

#[test]
fn tolerations_compare_numbers() {
    for (operator, bound, summary) in
        [("Gt", "949", "p@n0"), ("Gt", "950", "p"), ("Lt", "951", "p@n0"), ("Lt", "950", "p")]
    {
        let mut world = World::new(1);
        world.set(
            Kind::Nodes,
            "n0",
            json!({"spec": {"taints": [{"key": "sla", "value": "950", "effect": "NoSchedule"}]}}),
        );
        world.add_with(
            "p",
            1,
            json!({"spec": {"tolerations": [{"key": "sla", "operator": operator, "value": bound}]}}),
        );
        world.run(10);
        assert_eq!(world.summary(), summary, "{operator} {bound}");
    }
}

#[test]
fn later_pods_use_only_what_the_first_waiting_group_leaves() {
    let mut world = World::new(2);
    world.add_with("a", 2, json!({}));
    world.run(5);
    world.add_gang("impossible", 3, 4, |_| json!({}));
    world.add_gang("g", 2, 3, |_| json!({}));
    world.add_with("large", 2, json!({}));
    world.add_with("small", 1, json!({}));
    world.run(20);
    assert_eq!(world.summary(), "a@n0 g0 g1 impossible0 impossible1 impossible2 large small@n1");
    assert!(world.reason("large").ends_with("(2 with room kept for job 3)"), "{}", world.reason("large"));
    world.replace_bridge();
    world.delete("a");
    world.run(20);
    assert_eq!(world.summary(), "g0@n0 g1@n1 impossible0 impossible1 impossible2 large small@n1");
}

#[test]
fn a_group_at_its_queues_limit_is_not_overtaken_there() {
    let mut world = World::new(4);
    world.run(2);
    world.edit_queue("lab", &[("max", "core=8")]);
    world.add_with("a", 1, annotated("berth/queue", "lab"));
    world.run(5);
    world.add_gang("g", 2, 4, |_| annotated("berth/queue", "lab"));
    world.add_with("late", 1, annotated("berth/queue", "lab"));
    world.add_with("other", 1, json!({}));
    world.run(20);
    assert_eq!((&*world.summary(), world.reason("late")), ("a@n0 g0 g1 late other@n0", "would delay job 2"));
}

#[test]
fn a_namespace_may_use_only_its_own_queues_and_accounts() {
    let mut world = World::new(1);
    world.run(2);
    for queue in ["vision", "speech", "open"] {
        world.edit_queue(queue, &[("default-time", "1h")]);
    }
    world.set(
        Kind::Namespaces,
        "x",
        json!({"metadata": {"annotations": {"berth/queues": "vision", "berth/user": "1234"}}}),
    );
    world.set(Kind::Namespaces, "y", json!({}));
    let in_y = |queue| json!({"metadata": {"namespace": "y", "annotations": {"berth/queue": queue}}});
    world.add_with("plain", 1, json!({}));
    world.add_with("strays", 1, annotated("berth/queue", "speech"));
    world.add_with("steals", 1, annotated("berth/account", "rich"));
    world.add_with("intrudes", 1, in_y("vision"));
    world.add_with("visits", 1, in_y("open"));
    world.run(20);
    assert_eq!(world.summary(), "intrudes plain@n0 steals strays visits@n0");
    for (pod, what) in
        [("strays", "queue `speech`"), ("steals", "account `rich`"), ("intrudes", "queue `vision`")]
    {
        assert!(
            world.reason(pod).starts_with(&format!("its namespace may not use {what}")),
            "{}",
            world.reason(pod)
        );
    }
    let [plain, visits] = [1, 2].map(|id| world.ledger.job(JobId(id)).unwrap());
    assert_eq!(
        (plain.user, &*plain.spec.queue, plain.spec.limit),
        (Uid(1234), "vision", Some(Duration::from_secs(3600)))
    );
    assert_eq!((visits.user, visits.spec.limit), (Uid(1), None));

    world.now = Timestamp(3_601_000);
    world.commit(Command::Tick).unwrap();
    world.run(5);
    assert_eq!(world.summary(), "intrudes plain@n0! steals strays visits@n0");
}

#[test]
fn a_pod_cannot_get_around_queues_by_naming_none_or_a_second_or_by_growing() {
    let mut world = World::new(3);
    world.run(2);
    world.edit_queue("lab", &[("max", "core=4")]);
    world.set(Kind::Namespaces, "x", annotated("berth/queues", "lab,default"));
    world.set(Kind::Namespaces, "y", json!({}));
    world.add_with("silent", 1, json!({"metadata": {"namespace": "y"}}));
    world.set(Kind::Namespaces, "z", annotated("berth/queue", "lab"));
    world.add_with("unmapped", 1, json!({"metadata": {"namespace": "z"}}));
    world.add_with("typo", 1, annotated("berth/queu", "lab"));
    world.add_gang("g", 2, 1, |number| annotated("berth/queue", ["lab", "default"][number]));
    world.add_with("grows", 1, json!({}));
    world.run(10);
    world.edit("grows", |pod| pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] = json!("4"));
    world.add_with("late", 1, json!({}));
    world.run(20);
    for (pod, words) in [
        ("silent", "may not use queue `default`"),
        ("typo", "the annotation berth/queu"),
        ("unmapped", "its namespace has the annotation berth/queue,"),
        ("g0", "different values for berth/queue"),
        ("late", "with 4 in use"),
    ] {
        assert!(world.reason(pod).contains(words), "{pod}: {}", world.reason(pod));
    }
}

#[test]
fn preemption_leaves_another_queue_its_guarantee() {
    let mut world = World::new(2);
    world.run(2);
    world.edit_queue("lab", &[("guaranteed", "core=4")]);
    for name in ["a", "b"] {
        world.add_with(name, 4, annotated("berth/queue", "lab"));
    }
    world.run(10);
    world.add_gang("wide", 2, 4, |_| json!({"spec": {"priority": 1}}));
    world.run(10);
    assert_eq!(world.summary(), "a@n0 b@n1 wide0 wide1");
    world.add_with("urgent", 4, json!({"spec": {"priority": 2}}));
    world.run(10);
    assert_eq!(world.summary(), "a@n0 b@n1! urgent wide0 wide1");
}

#[test]
fn a_namespace_that_has_used_much_waits_for_one_that_has_not() {
    let mut world = World::new(1);
    for (namespace, user) in [("x", "1000"), ("y", "2000")] {
        world.set(Kind::Namespaces, namespace, annotated("berth/user", user));
    }
    world.add_with("past", 4, json!({}));
    world.run(5);
    world.now = Timestamp(3_600_000);
    world.delete("past");
    world.add_foreign_pod("n0");
    world.run(5);
    world.add_with("heavy", 4, json!({}));
    world.add_with("light", 4, json!({"metadata": {"namespace": "y"}}));
    world.run(5);
    world.delete("on-n0");
    world.run(10);
    assert_eq!(world.summary(), "heavy light@n0");
}

#[test]
fn preferences_choose_among_the_nodes_that_fit() {
    let preferred = "preferredDuringSchedulingIgnoredDuringExecution";
    let in_zone = |zone: &str, weight| json!({"weight": weight, "preference": {"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]}});
    let with_db = json!({preferred: [{"weight": 1, "podAffinityTerm": {"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": "db"}}}}]});
    let spread = json!([{"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {"matchLabels": {"fluence.group-size": "2"}}}]);
    for (spec, summary) in [
        (json!({}), "db@n1 g0@n1 g1@n1"),
        (
            json!({"affinity": {"nodeAffinity": {preferred: [in_zone("b", 1), in_zone("c", 9)]}}}),
            "db@n1 g0@n2 g1@n2",
        ),
        (json!({"affinity": {"podAntiAffinity": with_db}}), "db@n1 g0@n2 g1@n2"),
        (
            json!({"affinity": {"podAffinity": with_db}, "tolerations": [{"operator": "Exists"}]}),
            "db@n1 g0@n1 g1@n1",
        ),
        (json!({"topologySpreadConstraints": spread}), "db@n1 g0@n1 g1@n2"),
        (json!({"nodeSelector": {"zone": "a"}}), "db@n1 g0@n0 g1@n0"),
    ] {
        let mut world = World::new(3);
        world.label_nodes("zone", &["a", "b", "c"]);
        world.set(
            Kind::Nodes,
            "n0",
            json!({"spec": {"taints": [{"key": "old", "effect": "PreferNoSchedule"}]}}),
        );
        world.add("db", 1, json!({"app": "db"}), json!({"nodeName": "n1"}));
        world.add_gang("g", 2, 1, |_| json!({"spec": spec}));
        world.run(10);
        assert_eq!(world.summary(), summary, "{spec}");
    }
}

#[test]
fn a_group_takes_as_few_racks_as_will_hold_it_and_may_ask_for_one() {
    for (size, same, summary) in [
        (2, "", "g0@n1 g1@n2"),
        (3, "", "g0@n3 g1@n4 g2@n5"),
        (4, "", "g0@n3 g1@n4 g2@n5 g3@n1"),
        (3, "rack", "g0@n3 g1@n4 g2@n5"),
        (4, "rack", "g0 g1 g2 g3"),
        (4, "leaf", "g0@n0 g1@n3 g2@n4 g3@n5"),
    ] {
        let mut world = World::new(6);
        world.label_nodes("rack", &["a", "b", "b", "c", "c", "c"]);
        world.label_nodes("leaf", &["1", "2", "2", "1", "1", "1"]);
        world.add_gang("g", size, 4, |_| annotated("berth/same", same));
        world.run(10);
        assert_eq!(world.summary(), summary, "{size} in one `{same}`");
    }
}

#[test]
fn a_replacement_pod_stays_in_its_groups_rack() {
    let mut world = World::new(3);
    world.label_nodes("rack", &["a", "b", "b"]);
    world.add_gang("g", 2, 4, |_| annotated("berth/same", "rack"));
    world.run(10);
    let mut again = world.objects["g1"].clone();
    world.delete("g1");
    merge(&mut again, &json!({"metadata": {"name": "g2", "uid": "g2"}, "spec": {"nodeName": null}}));
    world.edit("g2", |pod| *pod = again);
    world.run(10);
    assert_eq!(world.summary(), "g0@n1 g2@n2");
}
