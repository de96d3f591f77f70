//! Tests that fingerprints never change. The ledger stores them, so after a change running pods would be
//! counted twice, and waiting pods would get new jobs.

use super::*;

fn expressions() -> Value {
    json!([
        {"key": "a", "operator": "In", "values": ["1", "2"]},
        {"key": "b", "operator": "NotIn", "values": ["3"]},
        {"key": "c", "operator": "Exists"},
        {"key": "d", "operator": "DoesNotExist"},
        {"key": "e", "operator": "Gt", "values": ["4"]},
        {"key": "f", "operator": "Lt", "values": ["-5"]},
    ])
}

/// A pod that has a value in every field that goes into a fingerprint.
fn full_pod(name: &str) -> Value {
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let selector = json!({"matchLabels": {"app": "é"}, "matchExpressions": expressions()});
    let peers = json!([{"topologyKey": "zone", "labelSelector": selector, "namespaces": ["y", "z"]}]);
    let fields = json!([{"key": "metadata.name", "operator": "In", "values": ["n0"]}]);
    let node_selector =
        json!({"nodeSelectorTerms": [{"matchExpressions": expressions(), "matchFields": fields}]});
    let ports =
        json!([{"containerPort": 1, "hostPort": 80}, {"containerPort": 2, "hostPort": 81, "hostIP": "::1"}]);
    json!({
        "metadata": {
            "name": name,
            "uid": name,
            "namespace": "x",
            "creationTimestamp": "2026-01-02T03:04:05Z",
            "labels": {"scheduling.x-k8s.io/pod-group": "g", "fluence.group-size": "3"},
            "annotations": {"berth/ssd": "1Gi", "berth/queue": "q"},
        },
        "spec": {
            "schedulerName": "berth",
            "priority": -7,
            "terminationGracePeriodSeconds": 11,
            "containers": [{"name": "main", "ports": ports, "resources": {"requests": {"cpu": "1", "memory": "2Gi"}}}],
            "tolerations": [{"key": "k", "value": "v", "effect": "NoSchedule"}, {"operator": "Exists"}],
            "affinity": {
                "nodeAffinity": {required: node_selector},
                "podAffinity": {required: peers},
                "podAntiAffinity": {required: peers},
            },
            "topologySpreadConstraints": [{
                "topologyKey": "zone",
                "maxSkew": 2,
                "minDomains": 3,
                "whenUnsatisfiable": "DoNotSchedule",
                "labelSelector": selector,
            }],
        },
    })
}

#[test]
fn the_fingerprints_of_nodes_and_budgets_never_change() {
    let node = json!({
        "metadata": {"labels": {"rack": "r1", "zone": "z"}},
        "spec": {"unschedulable": true, "taints": [{"key": "k", "value": "v", "effect": "NoExecute"}]},
        "status": {"allocatable": {"cpu": "4", "memory": "8Gi"}},
    });
    let budget = json!({
        "metadata": {"namespace": "x"},
        "spec": {"selector": {"matchExpressions": expressions()}},
        "status": {"disruptionsAllowed": 2, "currentHealthy": 0, "desiredHealthy": 0, "expectedPods": 0},
    });
    let fingerprints = [
        read::host_for_ledger(&read::host(from_value(node).unwrap(), "rack"), Version::FIRST).fingerprint,
        read::host_for_ledger(&read::host(from_value(json!({})).unwrap(), "rack"), Version::NEWEST)
            .fingerprint,
        read::budget(from_value(budget).unwrap()).fingerprint,
    ];
    assert_eq!(fingerprints, [18066626216988159467, 9947701623212590258, 7537859059009853980]);
}

#[test]
fn the_fingerprints_of_pods_never_change() {
    let mut world = World::new(1);
    let mut gated = full_pod("gated");
    gated["spec"]["schedulingGates"] = json!([{"name": "gate"}]);
    let mut flawed = full_pod("flawed");
    flawed["metadata"]["annotations"]["berth/ssd"] = json!("much");
    let mut foreign = full_pod("foreign");
    foreign["spec"]["schedulerName"] = json!("other");
    foreign["spec"]["nodeName"] = json!("n0");
    for (name, pod) in
        [("full", full_pod("full")), ("gated", gated), ("flawed", flawed), ("foreign", foreign)]
    {
        world.edit(name, |object| *object = pod);
    }
    world.add_lone_pod("plain", 1, 0);
    let fingerprints_of = |name| world.bridge.fingerprints_of(world.bridge.cluster.pod(name).unwrap());
    let recorded = [
        ("full", [8004483394108656338, 11728333485535329043]),
        ("gated", [8004483394108656338, 7449297391829852358]),
        ("flawed", [8004483394108656338, 17217749154643434085]),
        ("foreign", [8004483394108656338, 871231373804867674]),
        ("plain", [8517048265878288498, 16953974749519747858]),
    ];
    for (name, fingerprints) in recorded {
        assert_eq!(fingerprints_of(name), fingerprints, "{name}");
    }
    world.sync(2);
    assert_eq!(world.ledger.job_updates(None).all.unwrap().foreign_pods["foreign"], 9956928231690846397);
}
