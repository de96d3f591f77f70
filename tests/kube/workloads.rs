//! Runs training jobs with volumes and claimed GPUs, beside Kubernetes's own controllers.

use std::collections::BTreeSet;

use super::objects::*;
use super::*;

const JOBS: &str = "/apis/batch/v1/namespaces/default/jobs";

/// A site whose nodes each have four GPUs and some local volumes. Every claim of the class `made` gets a new
/// volume.
struct Lab {
    _controllers: Process,
    site: Site,
}

impl Lab {
    fn start(servers: u64, nodes: usize, volumes_each: usize) -> Self {
        let site = Site::start(servers, nodes);
        let plane = &site.plane;
        plane.create(DEVICE_CLASSES, gpu_class());
        plane.create(STORAGE_CLASSES, storage_class("local", "kubernetes.io/no-provisioner"));
        plane.create(STORAGE_CLASSES, storage_class("made", "disk.example.com"));
        let mut claim = gpu_claim_spec(2);
        claim["devices"]["constraints"] = json!([{"matchAttribute": format!("{DRIVER}/numa")}]);
        plane.create(
            &RESOURCE_CLAIMS.replace("claims", "claimtemplates"),
            named("pair", json!({"spec": claim})),
        );
        for node in (0..nodes).map(|number| format!("n{number}")) {
            plane.create(SLICES, gpu_slice(&node, 4));
            let local = |number| {
                volume(
                    &format!("{node}-{number}"),
                    "local",
                    10,
                    Some(nodes_with("kubernetes.io/hostname", &node)),
                )
            };
            plane.create_all(VOLUMES, (0..volumes_each).map(local));
        }
        Self { _controllers: plane.start_controllers(), site }
    }

    /// Does the work of a provisioner.
    fn provision(&self) {
        for claim in
            self.site.plane.list(VOLUME_CLAIMS).iter().filter(|claim| claim["spec"]["volumeName"].is_null())
        {
            let metadata = &claim["metadata"];
            let Some(node) = metadata["annotations"]["volume.kubernetes.io/selected-node"].as_str() else {
                continue;
            };
            let is_shared = claim["spec"]["accessModes"][0] == "ReadWriteMany";
            let nodes = (!is_shared).then(|| nodes_with("kubernetes.io/hostname", node));
            let mut made = volume(&format!("made-{}", metadata["uid"].as_str().unwrap()), "made", 10, nodes);
            made["spec"]["accessModes"] = claim["spec"]["accessModes"].clone();
            made["spec"]["claimRef"] =
                json!({"namespace": "default", "name": metadata["name"], "uid": metadata["uid"]});
            // This fails if an earlier call has made the volume.
            let _ = self.site.plane.try_create(VOLUMES, &made);
        }
    }

    /// Waits until this many pods with a prefix are bound, and checks their claims.
    #[track_caller]
    fn await_running(&self, prefix: &str, count: usize) {
        until(&format!("{count} of {prefix} are bound"), || {
            self.provision();
            self.site.bound(prefix).len() >= count
        });
        let plane = &self.site.plane;
        let mut devices = BTreeSet::new();
        for claim in plane.list(RESOURCE_CLAIMS) {
            for result in claim["status"]["allocation"]["devices"]["results"].as_array().into_iter().flatten()
            {
                assert!(
                    devices.insert(format!("{}/{}", result["pool"], result["device"])),
                    "two claims have {result}"
                );
            }
        }
        for (name, node) in self.site.bound(prefix) {
            let pod = self.site.pod(&name);
            let claim = pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"].as_str().unwrap();
            let status = &plane.get(&format!("{RESOURCE_CLAIMS}/{claim}"))["status"];
            let allocated = &status["allocation"]["devices"];
            let gpus = [0, 1].map(|position| &allocated["results"][position]["device"]);
            assert!(gpus == ["gpu0", "gpu1"] || gpus == ["gpu2", "gpu3"], "{status}");
            assert_eq!(
                json!([allocated["results"][0]["pool"], allocated["config"][0]["source"]]),
                json!([node, "FromClass"])
            );
            assert_eq!(status["reservedFor"][0]["uid"], pod["metadata"]["uid"]);
            let claim = plane.get(&format!("{VOLUME_CLAIMS}/{name}-scratch"));
            let volume = plane.get(&format!("{VOLUMES}/{}", claim["spec"]["volumeName"].as_str().unwrap()));
            assert_eq!(
                volume["spec"]["nodeAffinity"]["required"],
                nodes_with("kubernetes.io/hostname", &node)
            );
        }
    }

    /// Ends the pods with a prefix, and waits until Kubernetes has their devices back.
    #[track_caller]
    fn finish(&self, prefix: &str) {
        self.site.bound(prefix).keys().for_each(|name| self.site.finish(name));
        until("the devices are free", || {
            let claims = self.site.plane.list(RESOURCE_CLAIMS);
            let mut own =
                claims.iter().filter(|claim| claim["metadata"]["name"].as_str().unwrap().starts_with(prefix));
            own.all(|claim| claim["status"]["allocation"].is_null())
        });
    }
}

/// The template of a pod with one CPU, two GPUs and a scratch volume of this class.
fn worker(labels: Value, class: &str) -> Value {
    let resources = json!({"requests": {"cpu": "1"}, "claims": [{"name": "gpus"}]});
    let spec = json!({
        "schedulerName": "berth",
        "restartPolicy": "Never",
        "containers": [{"name": "node", "image": "none", "resources": resources}],
        "resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": "pair"}],
        "volumes": [{"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": volume_claim_spec(class, 5)}}}],
    });
    json!({"metadata": {"labels": labels}, "spec": spec})
}

fn group_labels(group: &str, size: usize) -> Value {
    json!({"scheduling.x-k8s.io/pod-group": group, "fluence.group-size": size.to_string()})
}

fn indexed_job(name: &str, pods: usize, template: Value) -> Value {
    named(
        name,
        json!({"completionMode": "Indexed", "completions": pods, "parallelism": pods, "template": template}),
    )
}

/// The Job that a JobSet makes for one replica of one of its replicated jobs.
fn job_of_set(set: &str, replicated: &str, index: usize, pods: usize, mut template: Value) -> Value {
    let name = format!("{set}-{replicated}-{index}");
    let marks = [
        ("jobset-name", set),
        ("replicatedjob-name", replicated),
        ("job-index", &index.to_string()),
        ("job-key", &name),
    ];
    for (key, value) in marks {
        template["metadata"]["labels"][format!("jobset.sigs.k8s.io/{key}")] = json!(value);
        template["metadata"]["annotations"][format!("jobset.sigs.k8s.io/{key}")] = json!(value);
    }
    template["spec"]["subdomain"] = json!(set);
    indexed_job(&name, pods, template)
}

#[test]
#[ignore = "it needs a Kubernetes control plane"]
fn a_job_a_jobset_and_a_kubeflow_job_run_as_gangs_with_volumes_and_gpus() {
    let lab = Lab::start(1, 4, 4);
    let Site { plane, cluster } = &lab.site;
    let _bridge = lab.site.bridge("");
    let mut in_one_rack = worker(group_labels("job", 4), "local");
    in_one_rack["metadata"]["annotations"] = json!({"berth/same": "rack"});
    plane.create(JOBS, indexed_job("job", 4, in_one_rack));
    lab.await_running("job", 4);
    assert_eq!(lab.site.await_bound("job", 4), ["n0", "n0", "n1", "n1"]);

    // The Jobs of a JobSet are one gang, which needs more GPUs than are left.
    let template = worker(group_labels("set", 6), "made");
    plane.create(JOBS, job_of_set("set", "leader", 0, 2, template.clone()));
    plane.create_all(JOBS, (0..2).map(|index| job_of_set("set", "workers", index, 2, template.clone())));
    until("it waits for GPUs", || {
        lab.site.events("FailedScheduling").iter().any(|(_, why)| why.contains("only 4 of its 6 pods fit"))
    });
    assert!(lab.site.bound("set").is_empty());
    lab.finish("job");
    lab.await_running("set", 6);
    lab.finish("set");

    // Kubeflow's Trainer makes a JobSet, and a PodGroup with the size. Here all its pods share a new volume
    // too.
    lab.site.install_pod_groups();
    let mut shared = volume_claim_spec("made", 10);
    shared["accessModes"] = json!(["ReadWriteMany"]);
    plane.create(VOLUME_CLAIMS, named("train", shared));
    let mut template = worker(
        json!({"scheduling.x-k8s.io/pod-group": "train", "trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}),
        "made",
    );
    template["spec"]["volumes"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "initializer", "persistentVolumeClaim": {"claimName": "train"}}));
    plane.create(JOBS, job_of_set("train", "node", 0, 8, template));
    lab.site.add_pod_group("train", 8);
    lab.await_running("train", 8);
    lab.finish("train");
    until("the jobs have ended", || cluster.json("jobs") == json!([]));
    let jobs = cluster.json("jobs -a");
    let completed = jobs.as_array().unwrap().iter().filter(|job| job["outcome"] == "completed");
    assert_eq!(Vec::from_iter(completed.map(|job| job["pods"].as_array().unwrap().len())), [4, 6, 8]);
    assert!(cluster.sh("berth audit").ok().starts_with("clean"));
}

#[test]
#[ignore = "it needs a Kubernetes control plane"]
fn killing_the_bridge_or_the_leader_at_each_step_gives_nothing_twice_and_leaks_nothing() {
    let lab = Lab::start(3, 2, 12);
    let Site { plane, cluster } = &lab.site;
    let count = |path: &str, group: &str, pointer: &str| {
        let is_own = |object: &Value| {
            [&object["metadata"]["name"], &object["spec"]["claimRef"]["name"]]
                .iter()
                .any(|name| name.as_str().is_some_and(|name| name.starts_with(group)))
        };
        plane.list(path).iter().filter(|object| is_own(object) && object.pointer(pointer).is_some()).count()
    };
    let steps = [
        ("granted", "", ""),
        ("claimed", VOLUMES, "/spec/claimRef"),
        ("selected", VOLUME_CLAIMS, "/metadata/annotations/volume.kubernetes.io~1selected-node"),
        ("allocated", RESOURCE_CLAIMS, "/status/allocation"),
        ("bound", PODS, "/spec/nodeName"),
    ];
    // The bridge is slow, so that each step is seen before the next.
    let mut bridge = lab.site.bridge("--qps 10");
    for (victim, (step, path, pointer)) in
        ["bridge", "leader"].into_iter().flat_map(|victim| steps.map(|step| (victim, step)))
    {
        // The gang needs every GPU, so it starts only if the last one has leaked none.
        let group = format!("{victim}-{step}");
        for class in ["local", "made"] {
            plane.create(
                JOBS,
                indexed_job(&format!("{group}-{class}"), 2, worker(group_labels(&group, 4), class)),
            );
        }
        until(&format!("{group} has come to its step"), || {
            if step == "bound" {
                lab.provision();
            }
            match path {
                "" => cluster
                    .json("jobs")
                    .as_array()
                    .unwrap()
                    .iter()
                    .any(|job| job["state"] == "running" && job["name"] == format!("default/{group}")),
                _ => count(path, &group, pointer) > 0,
            }
        });
        if victim == "bridge" {
            drop(bridge);
            bridge = lab.site.bridge("--qps 10");
        } else {
            cluster.local.spawn(&cluster.kill_leader()).unwrap();
        }
        lab.await_running(&group, 4);
        assert_eq!(count(VOLUMES, &group, "/spec/claimRef"), 4, "{group}");
        lab.finish(&group);
    }
    until("the jobs have ended", || cluster.json("jobs") == json!([]));
    assert!(cluster.sh("berth audit").ok().starts_with("clean"));
}

#[test]
#[ignore = "it needs a Kubernetes control plane"]
fn a_group_that_needs_the_whole_cluster_starts_under_a_stream_of_small_pods() {
    let site = Site::start(1, 4);
    let _bridge = site.bridge("");
    let mut made = 0;
    // Each call adds two small pods, and ends the oldest that runs. So the cluster would never be empty by
    // itself.
    let mut ended = BTreeSet::new();
    let mut stream = |count| {
        site.plane.create_all(
            PODS,
            (made..made + count).map(|number| pod(&format!("small{number:04}"), "berth", "1")),
        );
        made += count;
        if let Some(oldest) = site.bound("small").into_keys().find(|name| !ended.contains(name)) {
            site.finish(&oldest);
            ended.insert(oldest);
        }
    };
    stream(20);
    site.await_bound("small", 16);
    site.plane.create_all(PODS, (0..4).map(|number| member("whole", number, 4, "4")));
    until("the group is bound", || {
        stream(2);
        site.bound("whole").len() == 4
    });
    assert!(site.bound("small").len() < made);
    (0..4).for_each(|number| site.finish(&format!("whole{number}")));
    site.await_bound("small", ended.len() + 1);
}
