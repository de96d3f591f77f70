//! Compares berth with kube-scheduler on seeded random clusters: on which nodes does a pod fit?
//!
//! `BERTH_KUBE_SEEDS=0..500` chooses the clusters. Several share one control plane, each with nodes of its
//! own, and one pod to place. Neither scheduler may change anything. kube-scheduler shows its nodes to an
//! extender, which refuses them. berth's bridge may not write, and the nodes are offered to it one at a time,
//! by draining the others.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use axum::Json;
use fastrand::Rng;

use super::objects::*;
use super::*;

const NODES_EACH: usize = 4;
const CLUSTERS_IN_A_PLANE: u64 = 50;
const HOSTNAME: &str = "kubernetes.io/hostname";
const ZONE: &str = "topology.kubernetes.io/zone";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

/// The nodes on which the pod of each cluster fits, by the cluster's name.
type Verdicts = BTreeMap<String, BTreeSet<String>>;

/// The objects of some clusters, by the path under which to create them, and the merge patches to apply after
/// that.
#[derive(Default)]
struct Objects {
    created: BTreeMap<&'static str, Vec<Value>>,
    patches: Vec<(&'static str, String, Value)>,
    /// The pod to place in each cluster.
    probes: Vec<Value>,
}

/// Draws one cluster. The names of its objects begin with its own.
struct Draw<'a> {
    rng: Rng,
    name: String,
    objects: &'a mut Objects,
    count: usize,
}

impl Draw<'_> {
    fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    fn pick<T, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices.into_iter().nth(self.rng.usize(..N)).unwrap()
    }

    fn new_name(&mut self) -> String {
        self.count += 1;
        format!("{}-x{}", self.name, self.count)
    }

    fn node(&mut self) -> String {
        format!("{}-n{}", self.name, self.rng.usize(..NODES_EACH))
    }

    fn zone(&mut self) -> String {
        format!("{}-z{}", self.name, self.rng.usize(..2))
    }

    fn add(&mut self, path: &'static str, object: Value) {
        self.objects.created.entry(path).or_default().push(object);
    }

    fn set_status(&mut self, path: &'static str, name: &str, status: Value) {
        self.objects.patches.push((path, format!("{name}/status"), json!({"status": status})));
    }

    fn some_nodes(&mut self) -> Option<Value> {
        let node = self.node();
        let zone = self.zone();
        self.pick([
            None,
            Some(nodes_with(HOSTNAME, &node)),
            Some(nodes_with(ZONE, &zone)),
            Some(nodes_with(ZONE, &zone)),
        ])
    }

    fn add_node(&mut self, name: &str) {
        let mut labels =
            json!({HOSTNAME: name, "cluster": self.name, "generation": self.rng.u32(1..4).to_string()});
        if !self.one_in(8) {
            labels[ZONE] = json!(self.zone());
        }
        let has = json!({"cpu": self.pick(["3", "4", "7500m"]), "memory": self.pick(["4G", "8Gi", "3906251Ki"]), "pods": self.pick(["3", "9", "9"])});
        self.add(NODES, json!({"metadata": {"name": name, "labels": labels}, "status": {"capacity": has, "allocatable": has}}));
        let taint = json!({"key": "pool", "value": self.pick(["a", "b"]), "effect": self.pick(["NoSchedule", "NoExecute", "PreferNoSchedule"])});
        let spec = json!({"taints": self.one_in(4).then_some([taint]), "unschedulable": self.one_in(20)});
        self.objects.patches.push((NODES, name.into(), json!({"spec": spec})));
        if self.one_in(2) {
            let driver = json!({"name": "disk.example.com", "nodeID": name, "allocatable": {"count": self.rng.u32(1..3)}});
            self.add("/apis/storage.k8s.io/v1/csinodes", named(name, json!({"drivers": [driver]})));
        }
        let mut slice = gpu_slice(name, self.rng.u32(1..6));
        for device in slice["spec"]["devices"].as_array_mut().unwrap() {
            device["attributes"]["model"]["string"] = json!(self.pick(["a100", "h100", "h100"]));
            device["attributes"]["driverVersion"] = json!({"version": self.pick(["535.1.0", "550.54.15"])});
            device["capacity"]["memory"]["value"] = json!(self.pick(["24Gi", "40Gi", "80G"]));
            if self.one_in(8) {
                device["attributes"].as_object_mut().unwrap().remove("numa");
            }
        }
        self.add(SLICES, slice);
        if self.one_in(3) {
            self.add_allocated_claim(name, 0);
        }
    }

    /// Adds a claim that has one of a node's GPUs, and returns its name.
    fn add_allocated_claim(&mut self, node: &str, gpu: u32) -> String {
        let name = self.new_name();
        self.add(RESOURCE_CLAIMS, named(&name, gpu_claim_spec(1)));
        let result =
            json!({"request": "gpus", "driver": DRIVER, "pool": node, "device": format!("gpu{gpu}")});
        let allocation =
            json!({"devices": {"results": [result]}, "nodeSelector": nodes_with(HOSTNAME, node)});
        self.set_status(RESOURCE_CLAIMS, &name, json!({"allocation": allocation, "reservedFor": [{"resource": "pods", "name": "other", "uid": name}]}));
        name
    }

    fn add_unallocated_claim(&mut self) -> String {
        let of = |field: &str, name: &str| format!("device.{field}['{DRIVER}'].{name}");
        let selectors = [
            "true".to_owned(),
            format!("{} == 'h100'", of("attributes", "model")),
            format!("{}.compareTo(quantity('40Gi')) >= 0", of("capacity", "memory")),
            format!("{}.isGreaterThan(semver('540.0.0'))", of("attributes", "driverVersion")),
            format!("has({}) && !has(device.attributes['other.example.com'].numa)", of("attributes", "numa")),
        ];
        let mut requests = Vec::new();
        for name in &["a", "b"][..self.pick([1, 1, 2])] {
            let mut exactly = json!({"deviceClassName": "gpu", "selectors": [{"cel": {"expression": self.pick(selectors.clone())}}]});
            match self.pick([0, 1, 1, 1, 2, 2]) {
                0 => exactly["allocationMode"] = json!("All"),
                count => exactly["count"] = json!(count),
            }
            requests.push(json!({"name": name, "exactly": exactly}));
        }
        let attribute = self.pick([None, None, Some("numa"), Some("model")]);
        let constraints =
            attribute.map(|attribute| json!([{"matchAttribute": format!("{DRIVER}/{attribute}")}]));
        let name = self.new_name();
        self.add(
            RESOURCE_CLAIMS,
            named(&name, json!({"devices": {"requests": requests, "constraints": constraints}})),
        );
        name
    }

    fn add_bound_claim(&mut self) -> String {
        let name = self.new_name();
        let modes = json!([self.pick(["ReadWriteOnce", "ReadWriteOnce", "ReadWriteOncePod"])]);
        let mut volume = volume(&name, "", 1, self.some_nodes());
        volume["spec"]["accessModes"] = modes.clone();
        volume["spec"]["claimRef"] = json!({"namespace": "default", "name": name});
        if self.one_in(4) {
            let label = self.pick([ZONE, "failure-domain.beta.kubernetes.io/zone"]);
            volume["metadata"]["labels"] = json!({label: format!("{}__elsewhere", self.zone())});
        }
        self.add(VOLUMES, volume);
        let mut claim = named(&name, volume_claim_spec("", 1));
        claim["metadata"]["annotations"] = json!({"pv.kubernetes.io/bind-completed": "yes"});
        claim["spec"]["volumeName"] = json!(name);
        claim["spec"]["accessModes"] = modes;
        self.add(VOLUME_CLAIMS, claim);
        name
    }

    /// Adds a storage class and some free volumes of it, and returns the class's name.
    fn add_storage(&mut self) -> String {
        let name = self.new_name();
        let mut class = storage_class(
            &name,
            self.pick(["kubernetes.io/no-provisioner", "disk.example.com", "lvm.example.com"]),
        );
        if self.one_in(2) {
            class["allowedTopologies"] =
                json!([{"matchLabelExpressions": [{"key": ZONE, "values": [self.zone()]}]}]);
        }
        if self.one_in(15) {
            class["volumeBindingMode"] = json!("Immediate");
        }
        self.add(STORAGE_CLASSES, class);
        for _ in 0..2 {
            let topology = json!({"matchLabels": {HOSTNAME: self.node()}});
            let capacity = json!({"metadata": {"name": self.new_name()}, "storageClassName": name, "nodeTopology": topology, "capacity": self.pick(["3Gi", "9Gi"])});
            self.add("/apis/storage.k8s.io/v1/namespaces/default/csistoragecapacities", capacity);
        }
        for _ in 0..self.rng.u32(..6) {
            let volume_name = self.new_name();
            let mut free = volume(&volume_name, &name, self.rng.u32(1..9), self.some_nodes());
            free["metadata"]["labels"] = json!({"speed": self.pick(["fast", "fast", "slow"])});
            free["spec"]["volumeMode"] = json!(if self.one_in(8) { "Block" } else { "Filesystem" });
            self.add(VOLUMES, free);
            let phase = if self.one_in(8) { "Released" } else { "Available" };
            self.set_status(VOLUMES, &volume_name, json!({"phase": phase}));
        }
        name
    }

    fn add_unbound_claim(&mut self, class: &str) -> String {
        let name = self.new_name();
        let mut claim = named(&name, volume_claim_spec(class, self.rng.u32(1..6)));
        if self.one_in(4) {
            claim["spec"]["selector"] = json!({"matchLabels": {"speed": "fast"}});
        }
        if self.one_in(10) {
            claim["metadata"]["annotations"] = json!({"volume.kubernetes.io/selected-node": self.node()});
        }
        self.add(VOLUME_CLAIMS, claim);
        name
    }

    fn peers(&mut self) -> Value {
        let labels = json!({"cluster": self.name, "app": self.pick(["a", "b"])});
        json!({REQUIRED: [{"topologyKey": self.pick([HOSTNAME, ZONE]), "labelSelector": {"matchLabels": labels}}]})
    }

    fn pod(&mut self, name: &str, volume_claims: &[String]) -> Value {
        let mut pod = pod(name, "default-scheduler", self.pick(["250m", "1", "1500m"]));
        pod["metadata"]["labels"] = json!({"cluster": self.name, "app": self.pick(["a", "b"])});
        let spec = &mut pod["spec"];
        spec["containers"][0]["resources"]["requests"]["memory"] =
            json!(self.pick(["1G", "1G", "2G", "1Gi", "100Mi"]));
        if self.one_in(5) {
            spec["containers"][0]["ports"] = json!([{"containerPort": 80, "hostPort": 80}]);
        }
        if self.one_in(8) {
            spec["affinity"]["podAntiAffinity"] = self.peers();
        }
        spec["priorityClassName"] = json!(self.one_in(2).then_some("high"));
        let volume = |(number, claim)| json!({"name": format!("v{number}"), "persistentVolumeClaim": {"claimName": claim}});
        spec["volumes"] = volume_claims.iter().enumerate().map(volume).collect();
        pod
    }

    fn add_cluster(&mut self) {
        (0..NODES_EACH).for_each(|number| self.add_node(&format!("{}-n{number}", self.name)));
        let mut in_use = Vec::new();
        for _ in 0..self.rng.u32(..7) {
            let claims = Vec::from_iter(self.one_in(2).then(|| self.add_bound_claim()));
            let name = self.new_name();
            let mut bound = self.pod(&name, &claims);
            bound["spec"]["nodeName"] = json!(self.node());
            self.add(PODS, bound);
            in_use.extend(claims);
        }
        for _ in 0..self.rng.u32(..3) {
            let name = self.new_name();
            let node = self.node();
            let nominated = self.pod(&name, &[]);
            self.add(PODS, nominated);
            self.set_status(PODS, &name, json!({"nominatedNodeName": node}));
        }
        self.add_probe(in_use);
    }

    /// Draws the pod to place. `in_use` has the volume claims of bound pods.
    fn add_probe(&mut self, mut in_use: Vec<String>) {
        let class = self.add_storage();
        let mut claims = Vec::new();
        for _ in 0..self.pick([0, 0, 1, 1, 2]) {
            match self.rng.u32(..6) {
                0 => claims.extend(in_use.pop()),
                1 | 2 => claims.push(self.add_bound_claim()),
                _ => claims.push(self.add_unbound_claim(&class)),
            }
        }
        let mut probe = self.pod(&self.name.clone(), &claims);
        let spec = &mut probe["spec"];
        spec["nodeSelector"] = json!({"cluster": self.name});
        let node = self.node();
        let claim = match self.rng.u32(..12) {
            0 => Some(self.add_allocated_claim(&node, 9)),
            1..6 => Some(self.add_unallocated_claim()),
            _ => None,
        };
        spec["resourceClaims"] =
            json!(claim.map(|claim| [json!({"name": "gpus", "resourceClaimName": claim})]));
        spec["tolerations"] =
            self.pick([json!([]), json!([{"operator": "Exists"}]), json!([{"key": "pool", "value": "a"}])]);
        if self.one_in(5) {
            let requirement = json!({"key": "generation", "operator": self.pick(["Gt", "Lt", "NotIn"]), "values": [self.pick(["1", "3"])]});
            spec["affinity"]["nodeAffinity"] =
                json!({REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [requirement]}]}});
        }
        if self.one_in(6) {
            spec["affinity"]["podAffinity"] = self.peers();
        }
        if self.one_in(4) {
            spec["topologySpreadConstraints"] = json!([{
                "topologyKey": self.pick([HOSTNAME, ZONE]),
                "maxSkew": self.rng.u32(1..3),
                "whenUnsatisfiable": "DoNotSchedule",
                "nodeTaintsPolicy": self.pick(["Honor", "Ignore"]),
                "labelSelector": {"matchLabels": {"cluster": self.name}},
            }]);
        }
        self.objects.probes.push(probe);
    }
}

/// Starts a control plane with the clusters of these seeds, and returns it with their pods to place.
fn plane_with(seeds: std::ops::Range<u64>) -> (Site, Vec<Value>) {
    let mut objects = Objects::default();
    for seed in seeds {
        Draw { rng: Rng::with_seed(seed), name: format!("c{seed}"), objects: &mut objects, count: 0 }
            .add_cluster();
    }
    let site = Site::start(1, 0);
    let plane = &site.plane;
    plane.create(DEVICE_CLASSES, gpu_class());
    plane.create(
        "/apis/storage.k8s.io/v1/csidrivers",
        named("lvm.example.com", json!({"storageCapacity": true})),
    );
    site.add_priority_class("high", 100);
    for (path, created) in objects.created {
        plane.create_all(path, created);
    }
    for (path, name, patch) in objects.patches {
        plane.patch(path, &name, patch);
    }
    (site, objects.probes)
}

/// Waits until each pod to place has a `PodScheduled` condition, and returns their messages by the pods'
/// names. The pods are then deleted.
fn await_messages(plane: &Plane, count: usize) -> BTreeMap<String, String> {
    let mut messages = BTreeMap::new();
    until("each pod has been tried", || {
        for pod in plane.list(PODS).iter().filter(|pod| pod["spec"]["nodeSelector"].is_object()) {
            if let Some(message) = condition(pod, "PodScheduled")["message"].as_str() {
                messages.insert(pod["metadata"]["name"].as_str().unwrap().to_owned(), message.to_owned());
            }
        }
        messages.len() == count
    });
    messages.keys().for_each(|name| plane.delete(PODS, name));
    messages
}

fn ask_kube_scheduler(plane: &Plane, probes: &[Value]) -> (Verdicts, BTreeMap<String, String>) {
    let verdicts = Arc::new(Mutex::new(Verdicts::new()));
    let shown = verdicts.clone();
    let filter = async move |Json(asked): Json<Value>| {
        if asked["Pod"]["spec"]["nodeSelector"].is_object() {
            let name = asked["Pod"]["metadata"]["name"].as_str().unwrap().to_owned();
            shown
                .lock()
                .unwrap()
                .entry(name)
                .or_insert(serde_json::from_value(asked["NodeNames"].clone()).unwrap());
        }
        Json(json!({"NodeNames": []}))
    };
    let (url, _extender) = serve(axum::Router::new().route("/filter", axum::routing::post(filter)));
    let config = json!({
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": plane.kubeconfig(), "qps": 5000, "burst": 5000},
        "leaderElection": {"leaderElect": false},
        "profiles": [{"schedulerName": "default-scheduler", "plugins": {"multiPoint": {"disabled": [{"name": "DefaultPreemption"}]}}}],
        "extenders": [{"urlPrefix": url, "filterVerb": "filter", "nodeCacheCapable": true}],
    });
    plane.shell.write("scheduler.json", config.to_string());
    let nominated =
        || plane.list(PODS).iter().filter(|pod| pod["status"]["nominatedNodeName"].is_string()).count();
    let before = nominated();
    plane.create_all(PODS, probes.to_vec());
    let scheduler = Process::start(
        &plane.shell,
        "scheduler.log",
        "kube-scheduler --config scheduler.json --secure-port 0",
    );
    let messages = await_messages(plane, probes.len());
    drop(scheduler);
    assert_eq!(nominated(), before);
    (verdicts.lock().unwrap().clone(), messages)
}

fn ask_berth(site: &Site, probes: &[Value]) -> (Verdicts, BTreeMap<String, String>) {
    let plane = &site.plane;
    let rules = json!([
        {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"]},
        {"apiGroups": [""], "resources": ["pods/status", "events"], "verbs": ["patch", "create"]},
    ]);
    plane.patch("/apis/rbac.authorization.k8s.io/v1/clusterroles", "berth-kube", json!({"rules": rules}));
    let _bridge = site.bridge("");
    let clusters = Vec::from_iter(probes.iter().map(|probe| probe["metadata"]["name"].as_str().unwrap()));
    until("berth has the nodes", || {
        site.cluster.json("node list").as_array().unwrap().len() == clusters.len() * NODES_EACH
    });
    let nodes =
        |number| Vec::from_iter(clusters.iter().map(|cluster| format!("{cluster}-n{number}"))).join(",");
    site.cluster
        .sh(&format!("berth node drain {}", Vec::from_iter((0..NODES_EACH).map(nodes)).join(",")))
        .ok();
    let mut verdicts = Verdicts::new();
    let mut reasons = BTreeMap::new();
    for number in 0..NODES_EACH {
        site.cluster.sh(&format!("berth node undrain {}", nodes(number))).ok();
        plane.create_all(
            PODS,
            probes.iter().map(|probe| with(probe.clone(), json!({"schedulerName": "berth"}))),
        );
        for (cluster, message) in await_messages(plane, probes.len()) {
            let node = format!("{cluster}-n{number}");
            if message.starts_with("Kubernetes refused") {
                verdicts.entry(cluster).or_default().insert(node.clone());
            }
            reasons.insert(node, message);
        }
        until("the pods are gone", || site.cluster.json("jobs") == json!([]));
        site.cluster.sh(&format!("berth node drain {}", nodes(number))).ok();
    }
    (verdicts, reasons)
}

#[test]
#[ignore = "it needs a Kubernetes control plane"]
fn a_pod_fits_on_the_same_nodes_as_with_kube_scheduler() {
    let seeds = std::env::var("BERTH_KUBE_SEEDS").unwrap_or(format!("0..{CLUSTERS_IN_A_PLANE}"));
    let (start, end) = seeds.split_once("..").unwrap();
    let [start, end] = [start, end].map(|seed| seed.parse::<u64>().unwrap());
    let mut differences = Vec::new();
    let mut explained = 0;
    let mut by_size = [0; NODES_EACH + 1];
    for first in (start..end).step_by(CLUSTERS_IN_A_PLANE as usize) {
        let (site, probes) = plane_with(first..end.min(first + CLUSTERS_IN_A_PLANE));
        let (theirs, their_reasons) = ask_kube_scheduler(&site.plane, &probes);
        let (ours, our_reasons) = ask_berth(&site, &probes);
        for (cluster, their_reason) in their_reasons {
            let [ours, theirs] =
                [&ours, &theirs].map(|verdicts| verdicts.get(&cluster).cloned().unwrap_or_default());
            by_size[theirs.len()] += 1;
            for node in ours.symmetric_difference(&theirs) {
                let is_there = |pod: &&Value| {
                    pod["spec"]["nodeName"] == **node || pod["status"]["nominatedNodeName"] == **node
                };
                let there = Vec::from_iter(site.plane.list(PODS).iter().filter(is_there).cloned());
                // kube-scheduler skips its check of affinity unless the pod or a bound one has any. It then
                // misses the anti-affinity of a nominated pod, which berth keeps.
                let is_avoiding_nominee =
                    |pod: &Value| pod["spec"]["nodeName"].is_null() && pod["spec"]["affinity"].is_object();
                let is_kept = our_reasons[node].contains("kept for a nominated pod")
                    && there.iter().any(is_avoiding_nominee);
                // If all the devices of some other node do not match in an attribute, kube-scheduler gives up
                // the pod.
                let has_given_up = their_reason.contains("because a claim constraint would not be satisfied");
                if is_kept || has_given_up {
                    explained += 1;
                    continue;
                }
                let probe = probes.iter().filter(|probe| probe["metadata"]["name"] == cluster);
                for pod in probe.chain(&there) {
                    println!(
                        "{node}: {} {} {}",
                        pod["metadata"]["labels"], pod["spec"], pod["status"]["nominatedNodeName"]
                    );
                }
                println!("{node}: {}", site.plane.get(&format!("{NODES}/{node}"))["status"]["allocatable"]);
                differences.push(format!(
                    "{node}: berth: {}\n  kube-scheduler: {theirs:?}, {their_reason}",
                    our_reasons[node]
                ));
            }
        }
    }
    println!("clusters by the number of nodes that fit: {by_size:?}; explained differences: {explained}");
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    assert!(by_size[0] > 0 && by_size[1..].iter().sum::<u64>() > (end - start) / 3, "{by_size:?}");
}
