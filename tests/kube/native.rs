//! Tests Kubernetes's own gangs, which need a newer API server than the other tests have. A small server
//! stands in for it, with objects in the published form of each version.

use std::sync::{Arc, Mutex};

use axum::Json;
use axum::http::{Method, StatusCode, Uri};

use super::*;

/// Answers as an API server that has these objects, by the path of their collection, and that records
/// Bindings.
async fn answer(
    objects: &Value,
    bound: &Mutex<Vec<String>>,
    method: Method,
    uri: Uri,
) -> (StatusCode, Json<Value>) {
    if uri.query().is_some_and(|query| query.contains("watch=true")) {
        std::future::pending::<()>().await;
    }
    if let Some(pod) = uri.path().strip_suffix("/binding") {
        bound.lock().unwrap().push(pod.rsplit('/').next().unwrap().into());
    }
    match &objects[uri.path()] {
        _ if method != Method::GET => (StatusCode::OK, Json(json!({}))),
        Value::Null => {
            (StatusCode::NOT_FOUND, Json(json!({"kind": "Status", "status": "Failure", "code": 404})))
        }
        Value::Array(items) => {
            (StatusCode::OK, Json(json!({"metadata": {"resourceVersion": "1"}, "items": items})))
        }
        document => (StatusCode::OK, Json(document.clone())),
    }
}

/// The objects of a cluster with three CPUs, whose groups are served in this version. Each pod needs one CPU.
/// Both pods of the gang `pair` fit, only one of the gang `wide` would, and the pods of `loose` are no gang.
fn objects(version: &str) -> Value {
    let policies = [
        ("pair", json!({"gang": {"minCount": 2}})),
        ("wide", json!({"gang": {"minCount": 4}})),
        ("loose", json!({"basic": {}})),
    ];
    let metadata =
        |name: &str| json!({"name": name, "namespace": "default", "uid": name, "resourceVersion": "1"});
    let (kind, plural, groups) = if version == "v1alpha1" {
        let groups = policies.each_ref().map(|(name, policy)| json!({"name": name, "policy": policy}));
        ("Workload", "workloads", json!([{"metadata": metadata("work"), "spec": {"podGroups": groups}}]))
    } else {
        let groups = policies
            .each_ref()
            .map(|(name, policy)| json!({"metadata": metadata(name), "spec": {"schedulingPolicy": policy}}));
        ("PodGroup", "podgroups", json!(groups))
    };
    let member = |(group, number, priority): (&str, usize, i32)| {
        let mut pod = with(pod("", "berth", "1"), json!({"priority": priority}));
        pod["metadata"] = metadata(&format!("{group}{number}"));
        match kind {
            "Workload" => pod["spec"]["workloadRef"] = json!({"name": "work", "podGroup": group}),
            _ => pod["spec"]["schedulingGroup"] = json!({"podGroupName": group}),
        }
        pod
    };
    let members = [("wide", 4, 3), ("missing", 1, 3), ("pair", 2, 2), ("loose", 2, 1)];
    let pods = members
        .into_iter()
        .flat_map(|(group, pods, priority)| (0..pods).map(move |number| (group, number, priority)));
    let versions = ["v1", version]
        .map(|version| json!({"groupVersion": format!("scheduling.k8s.io/{version}"), "version": version}));
    let resource = json!({"name": plural, "singularName": "", "kind": kind, "namespaced": true, "verbs": ["list", "watch"]});
    let served = format!("/apis/scheduling.k8s.io/{version}");
    json!({
        "/apis": {"groups": [{"name": "scheduling.k8s.io", "versions": versions}]},
        "/apis/scheduling.k8s.io/v1": {"groupVersion": "scheduling.k8s.io/v1", "resources": []},
        &served: {"groupVersion": format!("scheduling.k8s.io/{version}"), "resources": [resource]},
        format!("{served}/{plural}"): groups,
        "/api/v1/pods": Vec::from_iter(pods.map(member)),
        "/api/v1/nodes": [{"metadata": {"name": "n0"}, "status": {"allocatable": {"cpu": "3", "pods": "9"}}}],
        "/api/v1/namespaces": [{"metadata": {"name": "default"}}],
        "/apis/policy/v1/poddisruptionbudgets": [],
    })
}

#[test]
fn native_gangs_are_found_by_discovery_in_each_published_version() {
    for version in ["v1alpha1", "v1alpha2", "v1alpha3", "v1beta1"] {
        let bound = Arc::new(Mutex::new(Vec::new()));
        let shared = Arc::new((objects(version), bound.clone()));
        let handler = async move |method, uri| answer(&shared.0, &shared.1, method, uri).await;
        let (url, _server) = serve(axum::Router::new().fallback(handler));
        let nothing = berth_sched::formats::graph::Uniform { nodes: 0, racks: 0, ..FOUR_NODES };
        let cluster = Cluster::start_with(1, nothing.to_toml(), &[]);
        let config = json!({
            "current-context": "own",
            "contexts": [{"name": "own", "context": {"cluster": "own"}}],
            "clusters": [{"name": "own", "cluster": {"server": url}}],
        });
        cluster.write("kubeconfig", config.to_string());
        let _bridge = Process::start(&cluster, "bridge.log", "berth kube --kubeconfig kubeconfig");
        until(&format!("three pods are bound under {version}"), || bound.lock().unwrap().len() >= 3);
        assert_eq!(sorted(bound.lock().unwrap().clone()), ["loose0", "pair0", "pair1"], "{version}");
        let jobs = cluster.json("jobs");
        let sizes = jobs.as_array().unwrap().iter().map(|job| job["pods"].as_array().unwrap().len());
        assert_eq!(Vec::from_iter(sizes), [4, 2, 1, 1], "{version}");
    }
}
