//! The bridge with a real ledger and scheduler. The test plays Kubernetes, and so can stage each race.

mod fingerprints;

use berth_net::api::bridge::BridgeSyncReply;
use berth_sched::formats::graph::Uniform;
use berth_sched::graph::Inventory;
use berth_sched::job::State;
use berth_sched::ledger::{Command, Entry, Ledger, Reply, Response};
use berth_sched::plugin::Plugins;
use berth_sched::queue::Queue;
use berth_sched::sim::Local;
use berth_sched::time::Timestamp;
use serde_json::{Value, from_value, json};

use super::*;
use crate::read;
use crate::watch::{Update, WatchEvent};

struct Stage {
    bridge: Bridge,
    ledger: Ledger,
    local: Local,
    objects: BTreeMap<String, Value>,
    nodes: usize,
    log: Vec<Entry>,
}

impl Drop for Stage {
    /// Writes its log for `tests/formats`, if that is being recorded.
    fn drop(&mut self) {
        let Some(folder) = std::env::var_os("BERTH_LOGS") else { return };
        let test = std::thread::current().name().unwrap_or_default().replace("::", "-");
        let entries = Vec::from_iter((1_u64..).zip(&self.log));
        std::fs::write(format!("{}/{test}.json", folder.display()), json!(entries).to_string()).unwrap();
    }
}

fn entry(command: Command) -> Entry {
    Entry { at: Timestamp(1), request: None, command }
}

fn new_bridge(now: Instant) -> Bridge {
    let mut bridge = Bridge::new(&Options::new("berth".into(), "rack".into(), Uid(1)), now);
    for kind in Kind::ALL {
        bridge.see(WatchEvent::Listed(kind));
    }
    bridge
}

impl Stage {
    /// Each node has four processors.
    fn new(nodes: usize) -> Self {
        let nothing = Uniform { racks: 0, nodes: 0, cores: 1, gpus: 0, memory: 0, ssd: 0 };
        let install = entry(Command::Install(Inventory::parse(nothing.to_toml().as_bytes()).unwrap()));
        let mut ledger = Ledger::default();
        ledger.apply(1, &install).0.unwrap();
        let local = Local::new(&ledger, Plugins::default()).unwrap();
        let bridge = new_bridge(Instant::now());
        let mut stage = Self { bridge, ledger, local, objects: BTreeMap::new(), nodes, log: vec![install] };
        stage.replace_bridge();
        stage
    }

    /// The new one sees only what exists now, and the leader has only a snapshot.
    fn replace_bridge(&mut self) {
        self.ledger = Ledger::restore(self.ledger.records()).unwrap();
        self.local = Local::new(&self.ledger, Plugins::default()).unwrap();
        self.bridge = new_bridge(self.bridge.now);
        let node = json!({"status": {"allocatable": {"cpu": "4", "pods": "9"}}});
        let host = |number| (format!("n{number}"), read::host(from_value(node.clone()).unwrap(), "rack"));
        self.bridge.see(WatchEvent::Nodes(Update::All((0..self.nodes).map(host).collect())));
        for name in self.objects.clone().keys() {
            self.edit(name, |_| {});
        }
        self.commit(Command::ElectBridge { old: self.ledger.bridge(), new: self.bridge.id }).unwrap();
    }

    fn commit(&mut self, command: Command) -> Response {
        let entry = self.log.push_mut(entry(command));
        let (response, events) = self.ledger.apply(self.ledger.index() + 1, entry);
        self.local.follow(&self.ledger, &events);
        assert_eq!(self.ledger.audit(), [""; 0]);
        response
    }

    fn edit(&mut self, name: &str, edit: impl FnOnce(&mut Value)) {
        let object = self.objects.entry(name.into()).or_default();
        edit(object);
        let pod = read::pod(from_value(object.clone()).unwrap(), "berth");
        self.bridge.see(WatchEvent::Pods(Update::One(name.into(), Some(pod.into()))));
    }

    fn add(&mut self, name: &str, cpu: u32, labels: Value, mut spec: Value) {
        spec["containers"] = json!([{"name": "main", "resources": {"requests": {"cpu": cpu.to_string()}}}]);
        let metadata = json!({"name": name, "uid": name, "namespace": "x", "labels": labels});
        self.edit(name, |pod| *pod = json!({"metadata": metadata, "spec": spec}));
    }

    fn add_own(&mut self, name: &str, cpu: u32, priority: i32) {
        self.add(name, cpu, json!({"app": name}), json!({"schedulerName": "berth", "priority": priority}));
    }

    /// Pods of group `g` that each fill a node.
    fn add_members(&mut self, numbers: std::ops::Range<usize>, size: usize) {
        let labels = json!({"scheduling.x-k8s.io/pod-group": "g", "fluence.group-size": size.to_string()});
        numbers.for_each(|number| {
            self.add(&format!("g{number}"), 4, labels.clone(), json!({"schedulerName": "berth"}))
        });
    }

    fn intrude(&mut self, node: &str) {
        self.add(&format!("on-{node}"), 1, json!({}), json!({"nodeName": node}));
    }

    fn delete(&mut self, name: &str) {
        self.objects.remove(name);
        self.bridge.see(WatchEvent::Pods(Update::One(name.into(), None)));
    }

    /// The bridge and the ledger talk for some ticks, while Kubernetes is asked nothing.
    fn talk(&mut self, ticks: u32) {
        for _ in 0..ticks {
            self.bridge.set_time(self.bridge.now + TICK);
            let Some(BridgeSync { dispatch, since, explain }) = self.bridge.confer() else { continue };
            let Ok(Reply::Dispatched { refused }) = self.commit(Command::Dispatch(dispatch)) else {
                panic!()
            };
            let mut decisions = self.local.pass(&self.ledger, Timestamp(1)).unwrap();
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

    fn obey(&mut self, request: ApiRequest) {
        let mut found = Vec::new();
        match &request {
            ApiRequest::Bind { pod, node } => self.edit(&pod.name, |pod| {
                assert_eq!(std::mem::replace(&mut pod["spec"]["nodeName"], json!(node)), Value::Null)
            }),
            ApiRequest::Evict(pod, _) => self
                .edit(&pod.name, |pod| pod["metadata"]["deletionTimestamp"] = json!("2030-01-01T00:00:00Z")),
            ApiRequest::Tell { pod, notice, .. } => self.edit(&pod.name, |pod| {
                let condition = json!({"type": "PodScheduled", "status": "False", "message": notice.message});
                pod["status"] = json!({"conditions": [condition], "nominatedNodeName": notice.nominated});
            }),
            ApiRequest::Survey { node, .. } => {
                found.extend(
                    self.objects
                        .iter()
                        .filter(|(_, pod)| pod["spec"]["nodeName"] == **node)
                        .map(|(uid, _)| uid.clone()),
                );
            }
            ApiRequest::LookUp(pod) => found.extend(self.objects.get(&pod.name).map(|_| pod.uid.clone())),
            ApiRequest::Announce { .. } => {}
        }
        self.bridge.learn(request, Ok(found));
    }

    fn run(&mut self, ticks: u32) {
        for _ in 0..ticks {
            self.talk(1);
            while let Some(request) = self.bridge.next_act() {
                self.obey(request);
            }
        }
    }

    fn next_binding(&mut self) -> ApiRequest {
        self.talk(4);
        std::iter::from_fn(|| self.bridge.next_act())
            .find(|request| matches!(request, ApiRequest::Bind { .. }))
            .unwrap()
    }

    /// Such as `a@n0 b@n1! c`, where `b` is terminating and `c` is not bound.
    fn picture(&self) -> String {
        let each = self.objects.iter().map(|(name, pod)| {
            let node = pod["spec"]["nodeName"].as_str().map_or_else(String::new, |node| format!("@{node}"));
            format!("{name}{node}{}", if pod["metadata"]["deletionTimestamp"].is_null() { "" } else { "!" })
        });
        Vec::from_iter(each).join(" ")
    }

    fn states(&self) -> Vec<State> {
        (1..).map_while(|id| Some(self.ledger.job(JobId(id)).ok()?.state)).collect()
    }
}

#[test]
fn room_that_is_taken_between_grant_and_binding_has_the_whole_group_planned_again() {
    for (taken, picture) in [("n0", "g0@n1 g1@n2 on-n0@n0"), ("n1", "g0@n0 g1@n2 on-n1@n1")] {
        let mut stage = Stage::new(3);
        stage.add_members(0..2, 2);
        stage.talk(4);
        assert_eq!(stage.states(), [State::Running]);
        stage.intrude(taken);
        assert_eq!(stage.bridge.next_act(), None);
        stage.run(10);
        assert_eq!((&*stage.picture(), stage.states()), (picture, vec![State::Finished, State::Running]));
    }
}

#[test]
fn a_group_that_loses_room_midway_is_finished_elsewhere_or_else_undone() {
    for (nodes, picture) in [(3, "g0@n0 g1@n2 on-n1@n1"), (2, "g0@n0! g1 on-n1@n1")] {
        let mut stage = Stage::new(nodes);
        stage.add_members(0..2, 2);
        let first = stage.next_binding();
        stage.obey(first);
        stage.intrude("n1");
        stage.replace_bridge();
        stage.run(100);
        assert!(!stage.picture().contains('!'));
        stage.run(250);
        assert_eq!(stage.picture(), picture);
    }
}

#[test]
fn a_group_that_was_finished_elsewhere_is_preempted_whole() {
    let mut stage = Stage::new(3);
    stage.add_members(0..2, 2);
    let first = stage.next_binding();
    stage.obey(first);
    stage.intrude("n1");
    stage.run(20);
    assert_eq!(stage.picture(), "g0@n0 g1@n2 on-n1@n1");
    let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n2"]}]});
    let nodes = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
    let spec = json!({"schedulerName": "berth", "priority": 1, "affinity": {"nodeAffinity": nodes}});
    stage.add("urgent", 4, json!({}), spec);
    stage.run(20);
    assert_eq!(stage.picture(), "g0@n0! g1@n2! on-n1@n1 urgent");
}

#[test]
fn a_new_bridge_releases_pods_that_went_meanwhile_but_not_those_that_it_has_yet_to_see() {
    let mut stage = Stage::new(2);
    for name in ["gone", "unseen"] {
        stage.add_own(name, 1, 0);
    }
    stage.run(5);
    stage.objects.remove("gone");
    let unseen = stage.objects.remove("unseen").unwrap();
    stage.replace_bridge();
    stage.objects.insert("unseen".into(), unseen);
    stage.run(30);
    assert_eq!(stage.states(), [State::Finished, State::Running]);
}

#[test]
fn a_binding_is_tried_again_unless_it_is_refused_or_the_pod_is_bound_elsewhere() {
    for failure in [Failure::Throttled(RETRY), Failure::Unsure(String::new()), Failure::Conflict] {
        let mut stage = Stage::new(1);
        stage.add_own("a", 1, 0);
        let request = stage.next_binding();
        stage.bridge.learn(request, Err(failure));
        stage.run(15);
        assert_eq!((&*stage.picture(), stage.states()), ("a@n0", vec![State::Running]));
    }
    let mut stage = Stage::new(2);
    for name in ["a", "b"] {
        stage.add_own(name, 1, 0);
    }
    let [a, b] = [(); 2].map(|()| stage.next_binding());
    stage.bridge.learn(a, Err(Failure::Conflict));
    stage.bridge.learn(b, Err(Failure::Refused("no".into())));
    stage.edit("a", |pod| pod["spec"]["nodeName"] = json!("n1"));
    stage.run(15);
    assert_eq!(stage.states(), [State::Finished; 2]);
    assert_eq!(Vec::from_iter(stage.ledger.job_updates(None).all.unwrap().foreign_pods.into_keys()), ["a"]);
    assert_eq!(stage.objects["b"]["status"]["conditions"][0]["message"], "Kubernetes refused to bind b: no");
}

#[test]
fn contested_room_is_bound_only_once_the_watch_has_caught_up() {
    let mut stage = Stage::new(2);
    stage.add("rival", 1, json!({}), json!({}));
    stage.add_own("a", 4, 0);
    stage.objects.get_mut("rival").unwrap()["spec"]["nodeName"] = json!("n0");
    stage.run(100);
    assert_eq!(stage.picture(), "a rival@n0");
    stage.edit("rival", |_| {});
    stage.run(10);
    assert_eq!(stage.picture(), "a@n1 rival@n0");
}

#[test]
fn a_bridge_that_is_blind_or_out_of_touch_binds_nothing_and_a_deposed_one_changes_nothing() {
    let mut stage = Stage::new(1);
    stage.add_own("a", 1, 0);
    stage.talk(4);
    stage.bridge.see(WatchEvent::Listing(Kind::Pods));
    assert!(stage.bridge.next_act().is_none() && stage.bridge.confer().is_none());
    stage.bridge.see(WatchEvent::Listed(Kind::Pods));
    for _ in 0..13 {
        stage.bridge.set_time(stage.bridge.now + TICK);
    }
    assert_eq!(stage.bridge.next_act(), None);
    stage.delete("a");
    let late = stage.bridge.confer().unwrap().dispatch;
    stage.replace_bridge();
    assert!(!late.changes.is_empty() && stage.commit(Command::Dispatch(late)).is_err());
}

#[test]
fn members_beyond_a_groups_size_go_singly_and_its_name_can_be_used_again() {
    let mut stage = Stage::new(3);
    stage.add_members(0..4, 2);
    stage.run(10);
    assert_eq!(stage.picture(), "g0@n0 g1@n1 g2@n2 g3");
    stage.add_own("urgent", 4, 1);
    stage.run(10);
    assert_eq!(stage.picture(), "g0@n0 g1@n1 g2@n2! g3 urgent");
    for name in stage.objects.clone().keys() {
        stage.delete(name);
    }
    stage.add_members(4..5, 2);
    stage.run(10);
    assert_eq!(stage.picture(), "g4");
    stage.add_members(5..6, 2);
    stage.run(10);
    assert_eq!(stage.picture(), "g4@n0 g5@n1");
}

#[test]
fn a_member_that_outlasts_its_group_in_the_queue_starts_with_the_next() {
    let mut stage = Stage::new(2);
    stage.add_members(0..3, 2);
    stage.run(10);
    for node in ["n0", "n1"] {
        stage.intrude(node);
    }
    for name in ["g0", "g1"] {
        stage.delete(name);
    }
    stage.add_members(3..4, 2);
    stage.run(10);
    stage.delete("on-n0");
    stage.run(10);
    assert_eq!(stage.picture(), "g2 g3 on-n1@n1");
    stage.delete("on-n1");
    stage.run(10);
    assert_eq!(stage.picture(), "g2@n0 g3@n1");
}

#[test]
fn preemption_spares_budgets_and_equals_and_keeps_the_nominated_room() {
    let mut stage = Stage::new(3);
    for (name, priority) in [("a", 0), ("b", 1), ("c", 5)] {
        stage.add_own(name, 4, priority);
        stage.run(5);
    }
    let budget = json!({"metadata": {"namespace": "x"}, "spec": {"selector": {"matchLabels": {"app": "a"}}}});
    stage
        .bridge
        .see(WatchEvent::Budgets(Update::One("x/a".into(), Some(read::budget(from_value(budget).unwrap())))));
    stage.add(
        "meek",
        4,
        json!({}),
        json!({"schedulerName": "berth", "priority": 4, "preemptionPolicy": "Never"}),
    );
    stage.run(10);
    stage.add_own("urgent", 3, 2);
    stage.run(20);
    stage.replace_bridge();
    stage.run(20);
    assert_eq!(stage.picture(), "a@n0 b@n1! c@n2 meek urgent");
    stage.delete("b");
    stage.run(10);
    assert_eq!(stage.picture(), "a@n0 c@n2 meek urgent@n1");
}
