//! Tests of `berth kube` against a real Kubernetes control plane. They need `etcd`, `kubectl`,
//! `kube-apiserver`, `kube-controller-manager` and `kube-scheduler` on the path.

mod native;
mod objects;
mod plane;
mod verdicts;
mod workloads;

use std::collections::BTreeMap;

use self::plane::{NODES, PODS, Plane, Process, pod};
use crate::harness::*;

const EVENTS: &str = "/api/v1/namespaces/default/events";

struct Site {
    cluster: Cluster,
    plane: Plane,
}

impl Drop for Site {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!(
                "{}\n{}",
                self.cluster.lines("bridge.log").join("\n"),
                self.cluster.sh("berth jobs -a").out
            );
        }
    }
}

impl Site {
    /// Starts berth's servers and a control plane. Each Kubernetes node has four CPUs, and each rack has two
    /// nodes.
    fn start(servers: u64, nodes: usize) -> Self {
        let plane = Plane::start();
        plane.add_nodes(0..nodes, 2, 4);
        let kubectl = |line| plane.shell.sh(&format!("HOME=. kubectl --kubeconfig kubeconfig {line}")).ok();
        kubectl("apply --warnings-as-errors --filename $REPO/deploy/kubernetes");
        plane.write_kubeconfig("bridge", kubectl("create token berth-kube --namespace berth").trim());
        let nothing = berth_sched::formats::graph::Uniform { nodes: 0, racks: 0, ..FOUR_NODES };
        Self { cluster: Cluster::start_with(servers, nothing.to_toml(), &[]), plane }
    }

    /// Starts a bridge that has only the Kubernetes rights which the manifests in `deploy/` give it.
    fn bridge(&self, options: &str) -> Process {
        let line = format!("berth kube --kubeconfig {} {options}", self.plane.shell.path("bridge").display());
        Process::start(&self.cluster, "bridge.log", &line)
    }

    fn add(&self, pod: Value) {
        self.plane.create(PODS, pod);
    }

    /// Creates a PriorityClass, and waits until pods may name it. The API server checks that against a cache.
    fn add_priority_class(&self, name: &str, value: i32) {
        let class = json!({"metadata": {"name": name}, "value": value});
        self.plane.create("/apis/scheduling.k8s.io/v1/priorityclasses", class);
        let trial = with(pod("trial", "none", "1"), json!({"priorityClassName": name}));
        until("the priority class is known", || self.plane.try_create(PODS, &trial).is_ok());
        self.plane.delete(PODS, "trial");
    }

    /// Installs the definition of the scheduler plugins' PodGroups.
    fn install_pod_groups(&self) {
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let spec = json!({
            "group": "scheduling.x-k8s.io", "scope": "Namespaced", "names": {"plural": "podgroups", "kind": "PodGroup"},
            "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": schema}],
        });
        let definition = json!({"metadata": {"name": "podgroups.scheduling.x-k8s.io"}, "spec": spec});
        self.plane.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition);
    }

    fn add_pod_group(&self, name: &str, size: usize) {
        let mut group = objects::named(name, json!({"minMember": size}));
        group["apiVersion"] = json!("scheduling.x-k8s.io/v1alpha1");
        group["kind"] = json!("PodGroup");
        let path = "/apis/scheduling.x-k8s.io/v1alpha1/namespaces/default/podgroups";
        until("there are PodGroups", || self.plane.try_create(path, &group).is_ok());
    }

    fn pod(&self, name: &str) -> Value {
        self.plane.get(&format!("{PODS}/{name}"))
    }

    /// The node of each bound pod whose name starts with `prefix`, by the pod's name.
    fn bound(&self, prefix: &str) -> BTreeMap<String, String> {
        let place = |pod: &Value| {
            Some((pod["metadata"]["name"].as_str()?.to_owned(), pod["spec"]["nodeName"].as_str()?.to_owned()))
        };
        self.plane.list(PODS).iter().filter_map(place).filter(|(name, _)| name.starts_with(prefix)).collect()
    }

    /// Waits until `count` pods whose names start with `prefix` are bound, and returns their nodes, sorted.
    #[track_caller]
    fn await_bound(&self, prefix: &str, count: usize) -> Vec<String> {
        until(&format!("{count} of {prefix} are bound"), || self.bound(prefix).len() >= count);
        sorted(self.bound(prefix).into_values().collect())
    }

    fn events(&self, reason: &str) -> Vec<(String, String)> {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let events = self.plane.list(EVENTS).into_iter().filter(|event| event["reason"] == reason);
        events.map(|event| (text(&event["involvedObject"]["name"]), text(&event["message"]))).collect()
    }

    /// Waits until an unbound pod's `PodScheduled` condition and one of its Events both contain these words.
    /// Returns the condition's whole message.
    #[track_caller]
    fn await_reason(&self, name: &str, words: &str) -> String {
        let mut message = String::new();
        until(&format!("{name} is told `{words}`"), || {
            let pod = self.pod(name);
            assert_eq!(pod["spec"]["nodeName"], Value::Null, "{name}");
            let condition = condition(&pod, "PodScheduled");
            message = condition["message"].as_str().unwrap_or_default().to_owned();
            condition["status"] == "False"
                && message.contains(words)
                && self.events("FailedScheduling").contains(&(name.into(), message.clone()))
        });
        message
    }

    fn finish(&self, name: &str) {
        self.plane.patch(PODS, &format!("{name}/status"), json!({"status": {"phase": "Succeeded"}}));
    }

    fn terminating(&self) -> Vec<String> {
        let pods =
            self.plane.list(PODS).into_iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_string());
        pods.map(|pod| pod["metadata"]["name"].as_str().unwrap().to_owned()).collect()
    }

    #[track_caller]
    fn await_total(&self, kind: &str, column: &str, amount: f64) {
        let now = || self.cluster.json("resources")["totals"][kind][column].as_f64();
        until(&format!("{amount} of {kind} is {column}"), || now() == Some(amount));
    }

    #[track_caller]
    fn clear(&self) {
        for pod in self.plane.list(PODS).iter() {
            self.plane.delete(PODS, pod["metadata"]["name"].as_str().unwrap());
        }
        until("nothing is left", || {
            json!([self.cluster.json("jobs"), self.cluster.json("foreign list")]) == json!([[], []])
        });
        for (kind, pool) in self.cluster.json("resources")["totals"].as_object().unwrap() {
            assert_eq!(pool["free"], pool["total"], "{kind}");
        }
        assert!(self.cluster.sh("berth audit").ok().starts_with("clean"));
    }
}

/// Serves HTTP on loopback until the returned runtime is dropped, and returns the URL too.
fn serve(routes: axum::Router) -> (String, tokio::runtime::Runtime) {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    runtime.spawn(axum::serve(listener, routes).into_future());
    (url, runtime)
}

fn condition(pod: &Value, kind: &str) -> Value {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|object| object["type"] == kind).cloned().unwrap_or_default()
}

/// Adds keys to a pod. Labels, annotations and owner references go in its metadata, and all other keys in its
/// spec.
fn with(mut pod: Value, keys: Value) -> Value {
    for (key, value) in keys.as_object().unwrap() {
        let part =
            if ["labels", "annotations", "ownerReferences"].contains(&&**key) { "metadata" } else { "spec" };
        pod[part][key] = value.clone();
    }
    pod
}

fn member(group: &str, number: usize, size: usize, cpu: &str) -> Value {
    let labels = json!({"scheduling.x-k8s.io/pod-group": group, "fluence.group-size": size.to_string()});
    with(pod(&format!("{group}{number}"), "berth", cpu), json!({"labels": labels}))
}

#[test]
#[ignore = "it needs a Kubernetes control plane"]
fn interleaved_groups_run_in_turn_and_only_a_group_that_would_fit_evicts() {
    let site = Site::start(1, 4);
    let _bridge = site.bridge("--rack-ssd 100G");
    let ssd = json!({"annotations": {"berth/ssd": "40Gi"}});
    for number in 0..4 {
        for group in ["a", "b"] {
            site.add(with(member(group, number, 4, "4"), ssd.clone()));
        }
        if number == 1 {
            site.await_reason("a0", "2 of 4 pods");
        }
    }
    assert_eq!(site.await_bound("a", 4), ["n0", "n1", "n2", "n3"]);
    let reason = site.await_reason("b3", "4 short of core");
    assert_eq!(site.cluster.json("why 2")["reason"], reason);
    assert_eq!(
        json!([site.cluster.job(1)["name"], site.cluster.job(1)["pods"]]),
        json!(["default/a", ["a0", "a1", "a2", "a3"]])
    );
    assert_eq!(site.cluster.json("queue list")[0]["used"]["core"], 16);

    for name in ["a0", "a1", "a2"] {
        site.finish(name);
    }
    site.await_total("core", "allocated", 4.0);
    assert_eq!((site.cluster.pool("ssd"), site.bound("b").len()), ([40, 160, 0], 0));
    site.finish("a3");
    assert_eq!(site.await_bound("b", 4), ["n0", "n1", "n2", "n3"]);
    assert_eq!(site.cluster.ending(1), json!(["finished", "completed", 0]));

    site.add_priority_class("high", 9);
    let urgent = |pod| site.add(with(pod, json!({"priorityClassName": "high"})));
    for number in 0..4 {
        urgent(member("vast", number, 4, if number == 3 { "5" } else { "1" }));
    }
    site.await_reason("vast0", "no node suits vast3");
    assert_eq!((site.terminating(), &site.cluster.job(2)["state"]), (vec![], &json!("running")));

    for number in 0..2 {
        urgent(member("c", number, 2, if number == 0 { "500m" } else { "3" }));
    }
    until("the whole group is evicted", || site.terminating() == ["b0", "b1", "b2", "b3"]);
    until("a node is nominated", || site.pod("c1")["status"]["nominatedNodeName"].is_string());
    let nominated = site.pod("c1")["status"]["nominatedNodeName"].clone();
    assert_eq!(condition(&site.pod("b2"), "DisruptionTarget")["reason"], "PreemptionByScheduler");
    assert_eq!(site.bound("c").len(), 0);
    for name in site.terminating().iter() {
        site.plane.delete(PODS, name);
    }
    site.await_bound("c", 2);
    assert_eq!(
        (nominated, &site.cluster.job(2)["outcome"]),
        (json!(site.bound("c")["c1"]), &json!("preempted"))
    );
    site.clear();
}

#[test]
#[ignore = "it needs a Kubernetes control plane"]
fn beside_kube_scheduler_no_pod_is_bound_onto_room_that_another_holds() {
    let site = Site::start(1, 12);
    let owner = json!([{"apiVersion": "v1", "kind": "Node", "name": "n0", "uid": "1"}]);
    site.add(with(
        pod("static", "default-scheduler", "1"),
        json!({"nodeName": "n0", "ownerReferences": owner}),
    ));
    let _theirs = site.plane.start_kube_scheduler();
    let bridge = site.bridge("");
    site.add(pod("their-first", "default-scheduler", "1"));
    site.await_total("core", "foreign", 2.0);
    let kinds = site
        .cluster
        .json("foreign list")
        .as_array()
        .unwrap()
        .iter()
        .map(|object| object["kind"].to_string())
        .collect();
    assert_eq!(sorted(kinds), [r#""default""#, r#""static""#]);

    // The pods of the two schedulers together want twice as many CPUs as the nodes have.
    let both = |number| {
        [pod(&format!("their{number}"), "default-scheduler", "1"), pod(&format!("our{number}"), "berth", "1")]
    };
    for number in 0..8 {
        site.add(pod(&format!("our-early{number}"), "berth", "1"));
    }
    site.await_bound("our", 8);
    site.plane.create_all(PODS, (0..40).flat_map(both));
    let is_settled = |pod: &Value| {
        pod["spec"]["nodeName"].is_string() || condition(pod, "PodScheduled")["status"] == "False"
    };
    until("all is settled", || site.bound("").len() >= 48 && site.plane.list(PODS).iter().all(is_settled));

    // Nothing writes to a pod after its Binding, so the pods' resource versions give the order of the
    // Bindings.
    let mut pods = site.plane.list(PODS);
    let mut used = BTreeMap::<_, u32>::new();
    pods.retain(|pod| pod["spec"]["nodeName"].is_string());
    pods.sort_by_key(|pod| pod["metadata"]["resourceVersion"].as_str().unwrap().parse::<u64>().unwrap());
    for pod in &pods {
        let there = used.entry(pod["spec"]["nodeName"].as_str()).or_default();
        *there += 1;
        assert!(
            *there <= 4 || pod["spec"]["schedulerName"] != "berth",
            "{} was bound to a full node",
            pod["metadata"]["name"]
        );
    }

    drop(bridge);
    for pod in site.plane.list(PODS).iter().filter(|pod| pod["spec"]["nodeName"].is_null()) {
        site.plane.delete(PODS, pod["metadata"]["name"].as_str().unwrap());
    }
    site.plane.delete(PODS, "their-first");
    let _bridge = site.bridge("");
    until("each is counted once", || {
        let counted = site.cluster.json("foreign list").as_array().unwrap().len();
        (counted, site.cluster.pool("core")[1] as usize)
            == (site.bound("their").len() + 1, site.bound("our").len())
    });
    site.clear();
}

#[test]
#[ignore = "it needs a Kubernetes control plane"]
fn a_group_of_64_is_bound_once_though_the_bridge_and_then_the_leader_are_killed_midway() {
    let site = Site::start(3, 16);
    let first = site.bridge("--qps 4 --rack-ssd 1T");
    site.await_total("core", "free", 64.0);
    let second = site.bridge("--qps 4");
    until("one stands by", || site.cluster.lines("bridge.log").concat().contains("standing by"));
    let ssd = json!({"annotations": {"berth/ssd": "1Gi"}});
    site.plane.create_all(PODS, (0..64).map(|number| with(member("g", number, 64, "1"), ssd.clone())));
    site.await_bound("g", 3);
    drop(first);
    let before = site.bound("g");
    site.await_bound("g", before.len() + 3);
    let leader = site.cluster.kill_leader();
    let at_the_kill = site.bound("g").len();
    assert!(at_the_kill < 64);
    site.await_bound("g", (at_the_kill + 8).min(64));
    drop(second);
    let _third = site.bridge("");

    let nodes = site.await_bound("g", 64);
    assert_eq!(nodes, sorted((0..64).map(|number| format!("n{}", number / 4)).collect()));
    assert!(before.iter().all(|(name, node)| site.bound(name)[name] == *node));
    let announced = sorted(site.events("Scheduled").into_iter().map(|(name, _)| name).collect());
    assert!(announced.windows(2).all(|pair| pair[0] != pair[1]));
    let jobs = site.cluster.json("jobs -a");
    assert_eq!(json!([jobs[0]["attempt"], jobs[0]["resources"]["ssd"], jobs[1]]), json!([1, 64, null]));
    assert_eq!(site.cluster.json("foreign list"), json!([]));
    site.cluster.local.spawn(&leader).unwrap();
    site.clear();
}

#[test]
#[ignore = "it needs a Kubernetes control plane"]
fn each_hard_requirement_is_kept_or_named_in_an_event() {
    let site = Site::start(1, 4);
    let _bridge = site.bridge("");
    let add = |name: &str, keys: Value| site.add(with(pod(name, "berth", "100m"), keys));
    add("disk", json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}));
    add("device", json!({"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}));
    add("typo", json!({"annotations": {"berth/ssd": "lots"}}));
    add("lost", json!({"annotations": {"berth/queue": "none"}}));
    add("gated", json!({"schedulingGates": [{"name": "later"}]}));
    site.await_reason("disk", "its volume claim `default/data` does not exist");
    site.await_reason("device", "its resource claim `default/gpu` does not exist");
    site.await_reason("typo", "must be a size");
    site.await_reason("lost", "`none`");
    assert_eq!((&site.pod("disk")["status"]["phase"], site.bound("").len()), (&json!("Pending"), 0));
    site.plane.patch(PODS, "gated", json!({"spec": {"schedulingGates": null}}));
    site.await_bound("gated", 1);

    let term = |app, key| json!({"requiredDuringSchedulingIgnoredDuringExecution": [{"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key}]});
    let rack = "topology.kubernetes.io/rack";
    let host = "kubernetes.io/hostname";
    let by_name = json!({"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n2"]}]}]});
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": by_name}, "podAntiAffinity": term("noisy", host)});
    add("base", json!({"labels": {"app": "base"}, "affinity": affinity}));
    assert_eq!(site.await_bound("base", 1), ["n2"]);
    add("noisy", json!({"labels": {"app": "noisy"}, "affinity": {"podAffinity": term("base", rack)}}));
    assert_eq!(site.await_bound("noisy", 1), ["n3"]);
    let rule = json!([{"maxSkew": 1, "topologyKey": rack, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": "even"}}}]);
    for number in 0..4 {
        add(&format!("even{number}"), json!({"labels": {"app": "even"}, "topologySpreadConstraints": rule}))
    }
    assert_eq!(site.await_bound("even", 4), ["n0", "n0", "n2", "n2"]);
    let web = json!([{"name": "main", "image": "none", "ports": [{"containerPort": 80, "hostPort": 80}]}]);
    for number in 0..3 {
        add(&format!("web{number}"), json!({"containers": web, "nodeSelector": {rack: "r0"}}))
    }
    assert_eq!(site.await_bound("web", 2), ["n0", "n1"]);
    site.await_reason("web2", "2 ruled out by host ports");

    site.plane.patch(NODES, "n1", json!({"spec": {"taints": [{"key": "own", "effect": "NoSchedule"}]}}));
    site.plane.patch(NODES, "n0", json!({"spec": {"unschedulable": true}}));
    site.await_reason("web2", "1 cordoned, 1 with the untolerated taint own:NoSchedule");
    add(
        "owner",
        json!({"nodeSelector": {rack: "r0"}, "tolerations": [{"key": "own", "operator": "Exists"}]}),
    );
    assert_eq!(site.await_bound("owner", 1), ["n1"]);
    site.cluster
        .sh(&format!(
            "berth cancel {}",
            site.cluster
                .json("jobs")
                .as_array()
                .unwrap()
                .iter()
                .find(|job| job["name"] == "default/owner")
                .unwrap()["id"]
        ))
        .ok();
    until("a canceled job's pod is deleted", || site.terminating() == ["owner"]);
    site.plane.patch(NODES, "n0", json!({"spec": {"unschedulable": null}}));
    site.clear();
}

#[test]
#[ignore = "it needs a Kubernetes control plane"]
fn nodes_and_pod_groups_are_followed_through_an_outage_of_the_api_server() {
    let mut site = Site::start(1, 2);
    let _bridge = site.bridge("");
    let grouped = |number| {
        with(
            pod(&format!("g{number}"), "berth", "4"),
            json!({"labels": {"scheduling.x-k8s.io/pod-group": "g"}}),
        )
    };
    for number in 0..3 {
        site.add(grouped(number));
    }
    site.await_reason("g0", "its group has no size");
    site.install_pod_groups();
    site.add_pod_group("g", 3);
    site.await_reason("g0", "only 2 of its 3 pods fit");

    site.plane.api_server = None;
    until("the bridge says so", || {
        site.cluster.lines("bridge.log").concat().contains("cannot follow Kubernetes")
    });
    site.plane.start_api_server();
    site.plane.add_nodes(2..4, 2, 4);
    assert_eq!(site.await_bound("g", 3), ["n0", "n1", "n2"]);

    let racks = || {
        Vec::from_iter(
            site.cluster
                .json("node list")
                .as_array()
                .unwrap()
                .iter()
                .map(|node| json!([node["name"], node["rack"]]).to_string()),
        )
    };
    site.plane.patch(NODES, "n3", json!({"metadata": {"labels": {"topology.kubernetes.io/rack": "r7"}}}));
    site.plane.delete(NODES, "n0");
    until("the graph follows", || sorted(racks()) == [r#"["n1","r0"]"#, r#"["n2","r1"]"#, r#"["n3","r7"]"#]);
    site.await_total("core", "allocated", 8.0);
    site.clear();
}

#[test]
#[ignore = "it needs a Kubernetes control plane"]
fn a_local_cluster_starts_no_agents_for_the_nodes_of_kubernetes() {
    let plane = Plane::start();
    plane.add_nodes(0..2, 2, 4);
    let script = format!(
        "berth kube --kubeconfig {} & bridge=$!
        until berth node list | grep -q n1; do sleep 0.1; done
        berth resources add late.toml
        berth run -w late true
        kill $bridge
        ls \"$(dirname \"$BERTH_CONFIG\")\"",
        plane.kubeconfig()
    );
    plane.shell.write("late.toml", "[[nodes]]\nnames = 'late'\ncores = 1");
    plane.shell.script("try", &script);
    let files = plane.shell.sh("berth start --servers 1 --agents 0 --racks 0 -- ./try").ok();
    assert!(files.contains("late.toml") && !files.contains("n0.toml"), "{files}");
}
