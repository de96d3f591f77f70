//! Tests of volume claims and resource claims. The last is a seeded simulation with crashes and a rival
//! scheduler.

use std::collections::BTreeSet;

use super::*;
use crate::cluster::FINALIZER;
use crate::read::SELECTED_NODE;

impl World {
    /// A cluster in which each node has four GPUs on two NUMA nodes, and a local volume of 10 GiB and one of
    /// 20.
    fn with_devices(nodes: usize) -> Self {
        let mut world = Self::new(nodes);
        world.set(
            Kind::DeviceClasses,
            "gpu",
            json!({"spec": {"selectors": [{"cel": {"expression": "device.driver == 'gpu.io'"}}]}}),
        );
        for (class, provisioner) in [("local", "kubernetes.io/no-provisioner"), ("made", "disk.io")] {
            world.set(
                Kind::StorageClasses,
                class,
                json!({"provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"}),
            );
        }
        for node in (0..nodes).map(|number| format!("n{number}")) {
            let devices =
                Vec::from_iter((0..4).map(
                    |gpu| json!({"name": format!("gpu{gpu}"), "attributes": {"numa": {"int": gpu / 2}}}),
                ));
            let pool = json!({"name": node, "generation": 1, "resourceSliceCount": 1});
            world.set(
                Kind::ResourceSlices,
                &node,
                json!({"spec": {"driver": "gpu.io", "nodeName": node, "pool": pool, "devices": devices}}),
            );
            for size in [20, 10] {
                world.add_volume(&format!("{node}-{size}"), "local", size, &node);
            }
        }
        world
    }

    fn add_volume(&mut self, name: &str, class: &str, size: u32, node: &str) {
        let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        let spec = json!({
            "storageClassName": class,
            "capacity": {"storage": format!("{size}Gi")},
            "accessModes": ["ReadWriteOnce"],
            "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
        });
        self.set(Kind::Volumes, name, json!({"spec": spec, "status": {"phase": "Available"}}));
    }

    /// Makes a volume claim of this class, and a resource claim for GPUs, both with this name. Returns the
    /// part of a pod that names them.
    fn add_claims(&mut self, name: &str, class: &str, gpus: u32) -> Value {
        let spec = json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "5Gi"}}});
        self.set(Kind::VolumeClaims, &format!("x/{name}"), json!({"spec": spec}));
        let mut pod = self.add_gpu_claim(name, json!({"count": gpus}));
        pod["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
        pod
    }

    /// Makes a resource claim with one request. Returns the part of a pod that names it.
    fn add_gpu_claim(&mut self, name: &str, mut exactly: Value) -> Value {
        exactly["deviceClassName"] = json!("gpu");
        self.set(
            Kind::ResourceClaims,
            &format!("x/{name}"),
            json!({"spec": {"devices": {"requests": [{"name": "r", "exactly": exactly}]}}}),
        );
        json!({"spec": {"resourceClaims": [{"name": "gpus", "resourceClaimName": name}]}})
    }

    /// Allocates a device for a pod of another scheduler.
    fn allocate_for_rival(&mut self, node: &str, gpu: u32) {
        let result = json!({"request": "r", "driver": "gpu.io", "pool": node, "device": format!("gpu{gpu}")});
        self.set(
            Kind::ResourceClaims,
            &format!("x/rival-{node}-{gpu}"),
            json!({"status": {"allocation": {"devices": {"results": [result]}}}}),
        );
    }

    fn all(&self, wanted: Kind) -> Vec<(String, Value)> {
        self.others
            .iter()
            .filter(|((kind, _), _)| *kind == wanted)
            .map(|((_, key), object)| (key.clone(), object.clone()))
            .collect()
    }

    /// Does the work of a provisioner, and of Kubernetes's controllers of volumes and of resource claims.
    fn run_controllers(&mut self) {
        for (key, claim) in self
            .all(Kind::VolumeClaims)
            .into_iter()
            .filter(|(_, claim)| claim["spec"]["volumeName"].is_null())
        {
            if let Some(node) = claim["metadata"]["annotations"][SELECTED_NODE].as_str() {
                let name = key.replace('/', "-");
                self.add_volume(&name, "made", 5, node);
                self.set(Kind::Volumes, &name, json!({"spec": {"claimRef": {"namespace": "x", "name": claim["metadata"]["name"], "uid": key}}}));
            }
            if let Some((name, _)) =
                self.all(Kind::Volumes).iter().find(|(_, volume)| volume["spec"]["claimRef"]["uid"] == key)
            {
                let annotations = json!({"pv.kubernetes.io/bind-completed": "yes"});
                self.set(
                    Kind::VolumeClaims,
                    &key,
                    json!({"metadata": {"annotations": annotations}, "spec": {"volumeName": name}}),
                );
            }
        }
        for (key, claim) in self
            .all(Kind::ResourceClaims)
            .into_iter()
            .filter(|(_, claim)| claim["metadata"]["finalizers"] == json!([FINALIZER]))
        {
            let mut consumers = claim["status"]["reservedFor"].as_array().into_iter().flatten();
            if claim["status"]["allocation"].is_object()
                && !consumers.any(|pod| self.objects.contains_key(pod["uid"].as_str().unwrap()))
            {
                self.set(
                    Kind::ResourceClaims,
                    &key,
                    json!({"metadata": {"finalizers": null}, "status": null}),
                );
            }
        }
    }

    fn settle(&mut self) {
        for _ in 0..60 {
            self.run(1);
            self.run_controllers();
        }
    }

    /// The devices of a claim, such as `n0/gpu1`.
    fn devices(&self, name: &str) -> Vec<String> {
        let results = &self.get(Kind::ResourceClaims, &format!("x/{name}"))["status"]["allocation"]["devices"]
            ["results"];
        let id = |result: &Value| {
            format!("{}/{}", result["pool"].as_str().unwrap(), result["device"].as_str().unwrap())
        };
        results.as_array().into_iter().flatten().map(id).collect()
    }

    fn volume(&self, name: &str) -> &Value {
        &self.get(Kind::VolumeClaims, &format!("x/{name}"))["spec"]["volumeName"]
    }
}

#[test]
fn a_group_gets_all_its_devices_and_volumes_before_any_pod_is_bound_or_else_none() {
    let mut world = World::with_devices(2);
    world.allocate_for_rival("n1", 0);
    let pods = ["a", "b", "c"].map(|name| world.add_claims(name, "local", 3));
    world.add_gang("wide", 3, 1, |number| pods[number].clone());
    world.settle();
    assert!(
        world.reason("wide0").ends_with("(2 short of devices for its claim `gpus`)"),
        "{}",
        world.reason("wide0")
    );
    assert!(world.devices("a").is_empty() && world.volume("a").is_null());

    world.add_gang("g", 2, 1, |number| pods[number].clone());
    world.run(20);
    assert_eq!(world.summary(), "g0 g1 wide0 wide1 wide2");
    assert_eq!(world.reason("g0"), "waiting for Kubernetes to bind its volume claim `x/a`");
    world.settle();
    assert_eq!(world.summary(), "g0@n0 g1@n1 wide0 wide1 wide2");
    assert_eq!(
        [world.devices("a"), world.devices("b")],
        [["n0/gpu0", "n0/gpu1", "n0/gpu2"], ["n1/gpu1", "n1/gpu2", "n1/gpu3"]]
    );
    assert_eq!([world.volume("a"), world.volume("b")], ["n0-10", "n1-10"]);
}

#[test]
fn pods_that_share_a_claim_share_its_devices_which_match_in_an_attribute() {
    let mut world = World::with_devices(2);
    world.allocate_for_rival("n0", 0);
    let pod = world.add_gpu_claim("shared", json!({"count": 2}));
    world.set(
        Kind::ResourceClaims,
        "x/shared",
        json!({"spec": {"devices": {"constraints": [{"matchAttribute": "gpu.io/numa"}]}}}),
    );
    world.add_gang("g", 2, 1, |_| pod.clone());
    world.add_with("lone", 1, pod.clone());
    world.add_with("too-large", 2, pod);
    world.settle();
    assert_eq!(
        (&*world.summary(), world.devices("shared")),
        ("g0@n0 g1@n0 lone@n0 too-large", vec!["n0/gpu2".into(), "n0/gpu3".into()])
    );
    assert_eq!(
        world.get(Kind::ResourceClaims, "x/shared")["status"]["reservedFor"].as_array().unwrap().len(),
        3
    );
}

#[test]
fn a_feature_that_is_not_implemented_is_named() {
    let mut world = World::with_devices(1);
    let admin = world.add_gpu_claim("admin", json!({"adminAccess": true}));
    let faulty = world.add_gpu_claim(
        "faulty",
        json!({"selectors": [{"cel": {"expression": "device.attributes['gpu.io'].colour == 1"}}]}),
    );
    let plain = world.add_gpu_claim("plain", json!({}));
    world.set(
        Kind::ResourceSlices,
        "n0",
        json!({"spec": {"devices": [{"name": "mig", "consumesCounters": [{"counterSet": "gpu0"}]}]}}),
    );
    for (name, pod) in [("admin", admin), ("faulty", faulty), ("plain", plain)] {
        world.add_with(name, 1, pod);
    }
    world.settle();
    for (name, words) in [
        ("admin", "does not implement adminAccess"),
        ("faulty", "colour"),
        ("plain", "that use consumesCounters"),
    ] {
        assert!(world.reason(name).contains(words), "{}", world.reason(name));
    }
}

#[test]
fn a_device_that_a_rival_allocates_at_the_same_time_is_given_back() {
    let mut world = World::with_devices(2);
    let pods = ["a", "b"].map(|name| world.add_gpu_claim(name, json!({"count": 2})));
    world.add_gang("g", 2, 1, |number| pods[number].clone());
    world.sync(4);
    while let Some(request) = world.bridge.next_request() {
        world.carry_out(request);
    }
    assert_eq!(world.devices("b"), ["n0/gpu2", "n0/gpu3"]);
    world.allocate_for_rival("n0", 3);
    world.settle();
    assert_eq!(
        (&*world.summary(), world.devices("b")),
        ("g0@n0 g1@n1", vec!["n1/gpu0".into(), "n1/gpu1".into()])
    );
}

#[test]
fn a_provisioner_can_ask_for_another_node() {
    let mut world = World::with_devices(2);
    let pod = world.add_claims("a", "made", 1);
    world.add_with("p", 4, pod);
    world.run(10);
    assert_eq!(world.get(Kind::VolumeClaims, "x/a")["metadata"]["annotations"][SELECTED_NODE], "n0");
    world.set(Kind::VolumeClaims, "x/a", json!({"metadata": {"annotations": null}}));
    world.run(5);
    assert_eq!((world.states(), world.devices("a")), (vec![State::Finished], vec![]));
    world.settle();
    assert_eq!((&*world.summary(), world.devices("a")), ("p@n1", vec!["n1/gpu0".into()]));
}

#[test]
fn a_preemptor_waits_until_its_victim_has_left_the_volume_that_only_one_pod_may_use() {
    let mut world = World::with_devices(1);
    let mut pod = json!({"spec": {"volumes": world.add_claims("a", "made", 1)["spec"]["volumes"]}});
    world.set(Kind::VolumeClaims, "x/a", json!({"spec": {"accessModes": ["ReadWriteOncePod"]}}));
    world.add_with("low", 1, pod.clone());
    world.settle();
    pod["spec"]["priority"] = json!(1);
    world.add_with("high", 1, pod);
    world.settle();
    assert_eq!(
        (&*world.summary(), world.states()),
        ("high low@n0!", vec![State::Completing, State::Pending])
    );
    world.delete("low");
    world.settle();
    assert_eq!(world.summary(), "high@n0");
}

#[test]
fn devices_are_kept_for_the_first_waiting_group() {
    let mut world = World::with_devices(2);
    let mut claim = |name, count| world.add_gpu_claim(name, json!({"count": count}));
    let [first, late, a, b] = [claim("first", 1), claim("late", 1), claim("a", 4), claim("b", 4)];
    world.add_with("first", 1, first);
    world.settle();
    world.add_gang("g", 2, 1, |number| [&a, &b][number].clone());
    world.add_with("late", 1, late);
    world.settle();
    assert_eq!(world.summary(), "first@n0 g0 g1 late");
    assert!(world.reason("late").ends_with("(2 with room kept for job 2)"), "{}", world.reason("late"));
    world.delete("first");
    world.run(20);
    world.settle();
    assert_eq!(world.summary(), "g0@n0 g1@n1 late");
}

/// Asserts that no two bound pods have one device, and that each bound pod's claims are on its node and
/// reserved for it.
fn check_bound_pods(world: &World) {
    let mut taken = BTreeSet::new();
    for (name, pod) in world.objects.iter().filter(|(_, pod)| pod["spec"]["resourceClaims"].is_array()) {
        let Some(node) = pod["spec"]["nodeName"].as_str() else { continue };
        let devices = world.devices(name);
        assert!(
            devices.len() == 2
                && devices.into_iter().all(|device| device.starts_with(node) && taken.insert(device)),
            "{name}"
        );
        assert_eq!(
            world.get(Kind::ResourceClaims, &format!("x/{name}"))["status"]["reservedFor"][0]["uid"],
            **name
        );
        let volume = world.get(Kind::Volumes, world.volume(name).as_str().unwrap());
        assert_eq!(
            volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"][0]["matchFields"][0]["values"][0],
            node
        );
    }
}

#[test]
fn crashes_and_rivals_at_any_step_leave_nothing_given_twice_and_nothing_leaked() {
    let mut bound = 0;
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut world = World::with_devices(4);
        for group in ["g", "h"] {
            let pods = Vec::from_iter((0..3).map(|number| {
                world.add_claims(&format!("{group}{number}"), ["local", "made"][rng.usize(..2)], 2)
            }));
            world.add_gang(group, 3, 1, |number| pods[number].clone());
        }
        // The requests that have been sent, and that Kubernetes has not carried out yet.
        let mut in_flight = Vec::new();
        for _ in 0..120 {
            match rng.u32(..20) {
                0 => world.replace_bridge(),
                1 => world.run_controllers(),
                2 if seed % 2 == 0 => {
                    let node = format!("n{}", rng.usize(..2));
                    let gpu = rng.u32(..4);
                    if world
                        .objects
                        .keys()
                        .all(|name| !world.devices(name).contains(&format!("{node}/gpu{gpu}")))
                        && in_flight.is_empty()
                    {
                        world.allocate_for_rival(&node, gpu);
                    }
                }
                3..9 => world.sync(1),
                9..14 => in_flight.extend(world.bridge.next_request()),
                _ if in_flight.is_empty() => {}
                _ => match in_flight.swap_remove(rng.usize(..in_flight.len())) {
                    ApiRequest::Bind { pod, .. }
                        if world.objects[&pod.name]["spec"]["nodeName"].is_string() => {}
                    // The bridge dies between a claim's finalizer and its status.
                    ApiRequest::Write(write) if rng.u32(..8) == 0 => {
                        world.carry_out(ApiRequest::Write(Box::new(crate::api::Write {
                            status: Value::Null,
                            ..*write
                        })));
                        world.replace_bridge();
                    }
                    request => world.carry_out(request),
                },
            }
            check_bound_pods(&world);
        }
        world.replace_bridge();
        world.settle();
        check_bound_pods(&world);
        for (name, pod) in &world.objects {
            let is_bound = pod["spec"]["nodeName"].is_string();
            assert!(
                is_bound || (seed % 2 == 0 && world.devices(name).is_empty()),
                "seed {seed}: {name}: {}",
                world.reason(name)
            );
            let volumes = world
                .all(Kind::Volumes)
                .into_iter()
                .filter(|(_, volume)| volume["spec"]["claimRef"]["name"] == **name);
            assert!(volumes.count() <= 1, "seed {seed}: {name} has two volumes");
            bound += usize::from(is_bound);
        }
        for name in world.objects.clone().keys() {
            world.delete(name);
        }
        world.run(5);
        assert!(world.states().iter().all(|state| *state == State::Finished), "seed {seed}");
    }
    assert!(bound > 180);
}
