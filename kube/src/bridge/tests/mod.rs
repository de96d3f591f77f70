//! Tests the bridge with a real ledger and scheduler. The tests play the part of Kubernetes, so they can set
//! up each race exactly.

mod claims;
mod fingerprints;
mod placement;

use berth_net::api::bridge::BridgeSyncReply;
use berth_sched::formats::graph::Uniform;
use berth_sched::graph::Inventory;
use berth_sched::job::State;
use berth_sched::ledger::{Command, Entry, Ledger, Reply, Response};
use berth_sched::plugin::Plugins;
use berth_sched::queue::Queue;
use berth_sched::sim::Local;
use berth_sched::time::Timestamp;
use berth_sched::version::Version;
use serde_json::{Value, from_value, json};

use super::*;
use crate::cluster::ObjectKey;
use crate::read;
use crate::watch::{Update, WatchEvent};

/// A bridge, a ledger with its scheduler, and a stand-in for Kubernetes.
struct World {
    bridge: Bridge,
    ledger: Ledger,
    local: Local,
    /// The pods that exist in Kubernetes, by name. A pod's UID is its name.
    objects: BTreeMap<String, Value>,
    /// The other objects that exist there.
    others: BTreeMap<ObjectKey, Value>,
    /// The ledger's time.
    now: Timestamp,
    /// The last resource version that one of those has been given.
    version: u64,
    log: Vec<Entry>,
}

impl Drop for World {
    /// Writes the ledger's log to the folder that `BERTH_LOGS` names, if it is set. `tests/formats` replays
    /// such logs.
    fn drop(&mut self) {
        let Some(folder) = std::env::var_os("BERTH_LOGS") else { return };
        let test = std::thread::current().name().unwrap_or_default().replace("::", "-");
        let entries = Vec::from_iter((1_u64..).zip(&self.log));
        std::fs::write(format!("{}/{test}.json", folder.display()), json!(entries).to_string()).unwrap();
    }
}

/// Applies a JSON merge patch.
fn merge(object: &mut Value, patch: &Value) {
    let Some(keys) = patch.as_object() else { return object.clone_from(patch) };
    if !object.is_object() {
        *object = json!({});
    }
    for (key, value) in keys {
        if value.is_null() {
            object.as_object_mut().unwrap().remove(key);
        } else {
            merge(&mut object[key], value);
        }
    }
}

fn entry(command: Command) -> Entry {
    Entry { admin: None, at: Timestamp(1), request: None, command }
}

/// A bridge whose watches have all delivered their first list.
fn new_bridge(now: Instant) -> Bridge {
    let mut bridge = Bridge::new(&Options::new("berth".into(), "rack".into(), Uid(1)), now);
    for kind in Kind::all() {
        bridge.handle_watch_event(WatchEvent::Listed(kind));
    }
    bridge
}

impl World {
    /// A cluster of nodes `n0`, `n1` and so on, each with four CPUs.
    fn new(nodes: usize) -> Self {
        let mut world = Self::of_first_version(nodes);
        world.commit(Command::Upgrade(Version::NEWEST)).unwrap();
        world
    }

    fn of_first_version(nodes: usize) -> Self {
        let nothing = Uniform { racks: 0, nodes: 0, cores: 1, gpus: 0, memory: 0, ssd: 0 };
        let install = entry(Command::Install(Inventory::parse(nothing.to_toml().as_bytes()).unwrap()));
        let mut ledger = Ledger::default();
        ledger.apply(1, &install).0.unwrap();
        let local = Local::new(&ledger, Plugins::default()).unwrap();
        let bridge = new_bridge(Instant::now());
        let mut world = Self {
            bridge,
            ledger,
            local,
            objects: BTreeMap::new(),
            others: BTreeMap::new(),
            now: Timestamp(1),
            version: 0,
            log: vec![install],
        };
        world.set(Kind::Namespaces, "x", json!({}));
        for number in 0..nodes {
            world.set(
                Kind::Nodes,
                &format!("n{number}"),
                json!({"status": {"allocatable": {"cpu": "4", "pods": "9"}}}),
            );
        }
        world.replace_bridge();
        world
    }

    /// Replaces the bridge with a new one, which sees only the objects that exist now. The ledger is also
    /// restored from a snapshot.
    fn replace_bridge(&mut self) {
        self.ledger = Ledger::restore(self.ledger.records()).unwrap();
        self.local = Local::new(&self.ledger, Plugins::default()).unwrap();
        self.bridge = new_bridge(self.bridge.now);
        for key in self.others.clone().into_keys() {
            self.deliver(key);
        }
        for name in self.objects.clone().keys() {
            self.edit(name, |_| {});
        }
        self.commit(Command::ElectBridge { old: self.ledger.bridge(), new: self.bridge.id }).unwrap();
    }

    fn commit(&mut self, command: Command) -> Response {
        let entry = self.log.push_mut(Entry { at: self.now, ..entry(command) });
        let (response, events) = self.ledger.apply(self.ledger.index() + 1, entry);
        self.local.follow(&self.ledger, &events);
        assert_eq!(self.ledger.audit(), [""; 0]);
        response
    }

    /// Creates an object other than a pod, or changes it by a merge patch, and delivers its watch event. Its
    /// UID comes from its key.
    fn set(&mut self, kind: Kind, key: &str, patch: Value) {
        self.version += 1;
        let (namespace, name) =
            key.split_once('/').map_or((None, key), |(namespace, name)| (Some(namespace), name));
        let uid = if kind == Kind::ResourceClaims { format!("devices of {key}") } else { key.to_owned() };
        let metadata = json!({"name": name, "namespace": namespace, "uid": uid, "resourceVersion": self.version.to_string()});
        let object = self.others.entry((kind, key.into())).or_default();
        merge(object, &patch);
        merge(object, &json!({"metadata": metadata}));
        self.deliver((kind, key.into()));
    }

    fn get(&self, kind: Kind, key: &str) -> &Value {
        &self.others[&(kind, key.to_owned())]
    }

    fn deliver(&mut self, (kind, key): ObjectKey) {
        fn one<K: serde::de::DeserializeOwned, T>(
            key: String,
            object: Value,
            read: impl Fn(K) -> T,
        ) -> Update<T> {
            Update::One(key, Some(read(from_value(object).unwrap())))
        }
        let object = self.get(kind, &key).clone();
        self.bridge.handle_watch_event(match kind {
            Kind::Nodes => WatchEvent::Nodes(one(key, object, |node| read::host(node, "rack"))),
            Kind::Namespaces => WatchEvent::Namespaces(one(key, object["metadata"].clone(), read::namespace)),
            Kind::VolumeClaims => WatchEvent::VolumeClaims(one(key, object, read::volume_claim)),
            Kind::Volumes => WatchEvent::Volumes(one(key, object, read::volume)),
            Kind::StorageClasses => WatchEvent::StorageClasses(one(key, object, read::storage_class)),
            Kind::ResourceClaims => WatchEvent::ResourceClaims(one(key, object, read::resource_claim)),
            Kind::ResourceSlices => WatchEvent::ResourceSlices(one(key, object, read::resource_slice)),
            Kind::DeviceClasses => WatchEvent::DeviceClasses(one(key, object, read::device_class)),
            Kind::NativeGroups => WatchEvent::NativeGroups(one(key, object, read::native_group)),
            _ => unreachable!("no test has {kind:?}"),
        });
    }

    /// The reason that a waiting pod's status gives.
    fn reason(&self, name: &str) -> &str {
        self.objects[name]["status"]["conditions"][0]["message"].as_str().unwrap_or_default()
    }

    /// Creates or changes a pod, and delivers its watch event.
    fn edit(&mut self, name: &str, edit: impl FnOnce(&mut Value)) {
        let object = self.objects.entry(name.into()).or_default();
        edit(object);
        let pod = read::pod(from_value(object.clone()).unwrap(), "berth");
        self.bridge.handle_watch_event(WatchEvent::Pods(Update::One(name.into(), Some(pod.into()))));
    }

    fn add(&mut self, name: &str, cpu: u32, labels: Value, mut spec: Value) {
        spec["containers"] = json!([{"name": "main", "resources": {"requests": {"cpu": cpu.to_string()}}}]);
        let metadata = json!({"name": name, "uid": name, "namespace": "x", "labels": labels});
        self.edit(name, |pod| *pod = json!({"metadata": metadata, "spec": spec}));
    }

    /// Adds a lone pod that names this scheduler.
    fn add_lone_pod(&mut self, name: &str, cpu: u32, priority: i32) {
        self.add(name, cpu, json!({"app": name}), json!({"schedulerName": "berth", "priority": priority}));
    }

    /// Adds pods `g0`, `g1` and so on to the PodGroup `g` of this size. Each pod fills a node.
    fn add_group_pods(&mut self, numbers: std::ops::Range<usize>, size: usize) {
        let labels = json!({"scheduling.x-k8s.io/pod-group": "g", "fluence.group-size": size.to_string()});
        for number in numbers {
            self.add(&format!("g{number}"), 4, labels.clone(), json!({"schedulerName": "berth"}));
        }
    }

    /// Adds a one-CPU pod that something else has bound to a node.
    fn add_foreign_pod(&mut self, node: &str) {
        self.add(&format!("on-{node}"), 1, json!({}), json!({"nodeName": node}));
    }

    fn delete(&mut self, name: &str) {
        self.objects.remove(name);
        self.bridge.handle_watch_event(WatchEvent::Pods(Update::One(name.into(), None)));
    }

    /// Runs the bridge's calls to the ledger, and the scheduler, for some ticks. No request is sent to
    /// Kubernetes.
    fn sync(&mut self, ticks: u32) {
        for _ in 0..ticks {
            self.bridge.set_time(self.bridge.now + TICK);
            let Some(BridgeSync { update: dispatch, since, explain }) = self.bridge.next_sync() else {
                continue;
            };
            let Ok(Reply::BridgeUpdated { refused }) = self.commit(Command::BridgeUpdate(dispatch)) else {
                panic!()
            };
            let mut decisions = self.local.pass(&self.ledger, self.now).unwrap();
            for command in decisions.take_commands() {
                assert_eq!(self.commit(command), Ok(Reply::Granted { refused: Vec::new() }));
            }
            let mut queue = Queue::new(&self.ledger);
            queue.note(&self.ledger, decisions.pending_reasons);
            let reasons =
                explain.into_iter().filter_map(|id| Some((id, queue.reason(&self.ledger, id)?.to_string())));
            self.bridge.receive(Some(BridgeSyncReply {
                refused,
                job_updates: self.ledger.job_updates(since),
                reasons: reasons.collect(),
            }));
        }
    }

    /// Carries out a request as Kubernetes would, and tells the bridge that it succeeded.
    fn carry_out(&mut self, request: ApiRequest) {
        let mut found = Vec::new();
        match &request {
            ApiRequest::Bind { pod, node } => self.edit(&pod.name, |pod| {
                assert_eq!(std::mem::replace(&mut pod["spec"]["nodeName"], json!(node)), Value::Null)
            }),
            ApiRequest::Evict(pod, _) => self
                .edit(&pod.name, |pod| pod["metadata"]["deletionTimestamp"] = json!("2030-01-01T00:00:00Z")),
            ApiRequest::UpdateStatus { pod, pending_status, .. } => self.edit(&pod.name, |pod| {
                let condition =
                    json!({"type": "PodScheduled", "status": "False", "message": pending_status.message});
                pod["status"] =
                    json!({"conditions": [condition], "nominatedNodeName": pending_status.nominated});
            }),
            ApiRequest::ListPodsOnNode { node, .. } => {
                found.extend(
                    self.objects
                        .iter()
                        .filter(|(_, pod)| pod["spec"]["nodeName"] == **node)
                        .map(|(uid, _)| uid.clone()),
                );
            }
            ApiRequest::LookUp(pod) => {
                if self.objects.contains_key(&pod.name) {
                    found.push(pod.uid.clone());
                }
            }
            ApiRequest::RecordScheduled { .. } => {}
            ApiRequest::Write(write) => {
                let (kind, key) = &write.object;
                if self.get(*kind, key)["metadata"]["resourceVersion"] != write.version {
                    return self.bridge.handle_outcome(request, Err(Failure::Conflict));
                }
                for patch in [&write.patch, &write.status].into_iter().filter(|patch| !patch.is_null()) {
                    found.push(
                        self.get(*kind, key)["metadata"]["resourceVersion"].as_str().unwrap().to_owned(),
                    );
                    self.set(*kind, key, patch.clone());
                }
            }
        }
        self.bridge.handle_outcome(request, Ok(found));
    }

    /// Runs everything for some ticks, including the requests to Kubernetes.
    fn run(&mut self, ticks: u32) {
        for _ in 0..ticks {
            self.sync(1);
            while let Some(request) = self.bridge.next_request() {
                self.carry_out(request);
            }
        }
    }

    /// Runs until the next Binding, and returns it without carrying it out.
    fn next_binding(&mut self) -> ApiRequest {
        self.sync(4);
        std::iter::from_fn(|| self.bridge.next_request())
            .find(|request| matches!(request, ApiRequest::Bind { .. }))
            .unwrap()
    }

    /// Describes the pods, such as `a@n0 b@n1! c`, where `a` is bound to `n0`, `b` is terminating and `c` is
    /// not bound.
    fn summary(&self) -> String {
        let each = self.objects.iter().map(|(name, pod)| {
            let node = pod["spec"]["nodeName"].as_str().map_or_else(String::new, |node| format!("@{node}"));
            format!("{name}{node}{}", if pod["metadata"]["deletionTimestamp"].is_null() { "" } else { "!" })
        });
        Vec::from_iter(each).join(" ")
    }

    /// The state of every job, in order of id.
    fn states(&self) -> Vec<State> {
        (1..).map_while(|id| Some(self.ledger.job(JobId(id)).ok()?.state)).collect()
    }
}

#[test]
fn room_that_is_taken_between_grant_and_binding_has_the_whole_group_planned_again() {
    for (taken, summary) in [("n0", "g0@n1 g1@n2 on-n0@n0"), ("n1", "g0@n0 g1@n2 on-n1@n1")] {
        let mut world = World::new(3);
        world.add_group_pods(0..2, 2);
        world.sync(4);
        assert_eq!(world.states(), [State::Running]);
        world.add_foreign_pod(taken);
        assert_eq!(world.bridge.next_request(), None);
        world.run(10);
        assert_eq!((&*world.summary(), world.states()), (summary, vec![State::Finished, State::Running]));
    }
}

#[test]
fn a_group_that_loses_room_midway_is_finished_elsewhere_or_else_undone() {
    for (nodes, summary) in [(3, "g0@n0 g1@n2 on-n1@n1"), (2, "g0@n0! g1 on-n1@n1")] {
        let mut world = World::new(nodes);
        world.add_group_pods(0..2, 2);
        let first = world.next_binding();
        world.carry_out(first);
        world.add_foreign_pod("n1");
        world.replace_bridge();
        world.run(100);
        assert!(!world.summary().contains('!'));
        world.run(250);
        assert_eq!(world.summary(), summary);
    }
}

#[test]
fn a_group_that_was_finished_elsewhere_is_preempted_whole() {
    let mut world = World::new(3);
    world.add_group_pods(0..2, 2);
    let first = world.next_binding();
    world.carry_out(first);
    world.add_foreign_pod("n1");
    world.run(20);
    assert_eq!(world.summary(), "g0@n0 g1@n2 on-n1@n1");
    let by_name = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n2"]}]});
    let nodes = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [by_name]}});
    let spec = json!({"schedulerName": "berth", "priority": 1, "affinity": {"nodeAffinity": nodes}});
    world.add("urgent", 4, json!({}), spec);
    world.run(20);
    assert_eq!(world.summary(), "g0@n0! g1@n2! on-n1@n1 urgent");
}

#[test]
fn a_native_group_loses_its_further_pods_with_a_preempted_one_only_if_its_mode_says_so() {
    let gang = json!({"gang": {"minCount": 2}});
    for (policy, mode, evicted) in [
        (&gang, json!({"single": {}}), 1),
        (&gang, json!({"all": {}}), 3),
        (&gang, json!("PodGroup"), 3),
        (&json!({"basic": {}}), json!({"all": {}}), 3),
    ] {
        let mut world = World::new(3);
        let group = json!({"spec": {"schedulingPolicy": policy, "disruptionMode": mode}});
        world.set(Kind::NativeGroups, "x/g", group);
        for name in ["g0", "g1", "g2"] {
            let spec = json!({"schedulerName": "berth", "schedulingGroup": {"podGroupName": "g"}});
            world.add(name, 4, json!({}), spec);
        }
        world.run(20);
        world.add_lone_pod("urgent", 4, 1);
        world.run(20);
        assert_eq!(world.summary().matches('!').count(), evicted, "{mode}: {}", world.summary());
    }
}

#[test]
fn a_new_bridge_releases_deleted_pods_but_not_pods_that_its_watch_has_yet_to_see() {
    let mut world = World::new(2);
    for name in ["gone", "unseen"] {
        world.add_lone_pod(name, 1, 0);
    }
    world.run(5);
    world.objects.remove("gone");
    let unseen = world.objects.remove("unseen").unwrap();
    world.replace_bridge();
    world.objects.insert("unseen".into(), unseen);
    world.run(30);
    assert_eq!(world.states(), [State::Finished, State::Running]);
}

#[test]
fn a_binding_is_tried_again_unless_it_is_refused_or_the_pod_is_bound_elsewhere() {
    for failure in [Failure::Throttled(RETRY), Failure::Unsure(String::new()), Failure::Conflict] {
        let mut world = World::new(1);
        world.add_lone_pod("a", 1, 0);
        let request = world.next_binding();
        world.bridge.handle_outcome(request, Err(failure));
        world.run(15);
        assert_eq!((&*world.summary(), world.states()), ("a@n0", vec![State::Running]));
    }
    let mut world = World::new(2);
    for name in ["a", "b"] {
        world.add_lone_pod(name, 1, 0);
    }
    let [a, b] = [(); 2].map(|()| world.next_binding());
    world.bridge.handle_outcome(a, Err(Failure::Conflict));
    world.bridge.handle_outcome(b, Err(Failure::Refused("no".into())));
    world.edit("a", |pod| pod["spec"]["nodeName"] = json!("n1"));
    world.run(15);
    assert_eq!(world.states(), [State::Finished; 2]);
    assert_eq!(Vec::from_iter(world.ledger.job_updates(None).all.unwrap().foreign_pods.into_keys()), ["a"]);
    assert_eq!(world.objects["b"]["status"]["conditions"][0]["message"], "Kubernetes refused to bind b: no");
}

#[test]
fn contested_room_is_bound_only_once_the_watch_has_caught_up() {
    let mut world = World::new(2);
    world.add("rival", 1, json!({}), json!({}));
    world.add_lone_pod("a", 4, 0);
    world.objects.get_mut("rival").unwrap()["spec"]["nodeName"] = json!("n0");
    world.run(100);
    assert_eq!(world.summary(), "a rival@n0");
    world.edit("rival", |_| {});
    world.run(10);
    assert_eq!(world.summary(), "a@n1 rival@n0");
}

#[test]
fn a_bridge_without_current_watches_or_a_lease_binds_nothing_and_a_replaced_one_changes_nothing() {
    let mut world = World::new(1);
    world.add_lone_pod("a", 1, 0);
    world.sync(4);
    world.bridge.handle_watch_event(WatchEvent::Listing(Kind::Pods));
    assert!(world.bridge.next_request().is_none() && world.bridge.next_sync().is_none());
    world.bridge.handle_watch_event(WatchEvent::Listed(Kind::Pods));
    for _ in 0..13 {
        world.bridge.set_time(world.bridge.now + TICK);
    }
    assert_eq!(world.bridge.next_request(), None);
    world.delete("a");
    let late = world.bridge.next_sync().unwrap().update;
    world.replace_bridge();
    assert!(!late.changes.is_empty() && world.commit(Command::BridgeUpdate(late)).is_err());
}

#[test]
fn pods_beyond_a_groups_size_are_placed_singly_and_its_name_can_be_used_again() {
    let mut world = World::new(3);
    world.add_group_pods(0..4, 2);
    world.run(10);
    assert_eq!(world.summary(), "g0@n0 g1@n1 g2@n2 g3");
    world.add_lone_pod("urgent", 4, 1);
    world.run(10);
    assert_eq!(world.summary(), "g0@n0 g1@n1 g2@n2! g3 urgent");
    for name in world.objects.clone().keys() {
        world.delete(name);
    }
    world.add_group_pods(4..5, 2);
    world.run(10);
    assert_eq!(world.summary(), "g4");
    world.add_group_pods(5..6, 2);
    world.run(10);
    assert_eq!(world.summary(), "g4@n0 g5@n1");
}

#[test]
fn a_queued_pod_that_outlasts_its_group_starts_with_the_groups_next_pods() {
    let mut world = World::new(2);
    world.add_group_pods(0..3, 2);
    world.run(10);
    for node in ["n0", "n1"] {
        world.add_foreign_pod(node);
    }
    for name in ["g0", "g1"] {
        world.delete(name);
    }
    world.add_group_pods(3..4, 2);
    world.run(10);
    world.delete("on-n0");
    world.run(10);
    assert_eq!(world.summary(), "g2 g3 on-n1@n1");
    world.delete("on-n1");
    world.run(10);
    assert_eq!(world.summary(), "g2@n0 g3@n1");
}

#[test]
fn preemption_respects_budgets_and_priorities_and_keeps_the_nominated_room() {
    let mut world = World::new(3);
    for (name, priority) in [("a", 0), ("b", 1), ("c", 5)] {
        world.add_lone_pod(name, 4, priority);
        world.run(5);
    }
    let budget = json!({"metadata": {"namespace": "x"}, "spec": {"selector": {"matchLabels": {"app": "a"}}}});
    world.bridge.handle_watch_event(WatchEvent::Budgets(Update::One(
        "x/a".into(),
        Some(read::budget(from_value(budget).unwrap())),
    )));
    world.add(
        "meek",
        4,
        json!({}),
        json!({"schedulerName": "berth", "priority": 4, "preemptionPolicy": "Never"}),
    );
    world.run(10);
    world.add_lone_pod("urgent", 3, 2);
    world.run(20);
    world.replace_bridge();
    world.run(20);
    assert_eq!(world.summary(), "a@n0 b@n1! c@n2 meek urgent");
    world.delete("b");
    world.run(10);
    assert_eq!(world.summary(), "a@n0 c@n2 meek urgent@n1");
}
