//! Reads the objects that make pods a gang: the PodGroups of the scheduler plugins (`scheduling.x-k8s.io`),
//! and Kubernetes's own Workloads and PodGroups (`scheduling.k8s.io`).

use std::collections::BTreeMap;

use berth_sched::time::Timestamp;
use kube::api::DynamicObject;
use serde_json::Value;

use super::{created, items, text, unknown_field};

/// A PodGroup of the scheduler plugins.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Group {
    /// How many pods must start together (`minMember`).
    pub(crate) size: usize,
    pub(crate) created: Timestamp,
}

/// One of Kubernetes's own PodGroups, or one group of a Workload.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct NativeGroup {
    /// How many pods must start together. `None` for the policy `basic`, whose pods start one by one.
    pub(crate) size: Option<usize>,
    pub(crate) created: Timestamp,
    /// The node label for which all of the group's nodes must have one value.
    pub(crate) topology: Option<String>,
    pub(crate) priority: Option<i32>,
    pub(crate) never_preempts: bool,
    /// Whether preempting any of the group's pods must evict them all.
    pub(crate) is_disrupted_whole: bool,
    /// The name of a field that berth does not implement.
    pub(crate) unsupported: Option<String>,
}

/// How a pod names its native group.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum NativeGroupName {
    /// `spec.schedulingGroup`, from Kubernetes 1.36 on.
    PodGroup(String),
    /// `spec.workloadRef`, in Kubernetes 1.35. The pods with each replica key are a gang of their own.
    Workload { name: String, group: String, replica: String },
}

impl NativeGroupName {
    /// Reads the name from a pod's spec. The error is the name of a field that berth does not implement.
    pub(super) fn of(spec: &Value) -> Option<Result<Self, String>> {
        let group = &spec["schedulingGroup"];
        let workload = &spec["workloadRef"];
        let (name, unknown) = if group.is_object() {
            (Self::PodGroup(text(&group["podGroupName"])), unknown_field(group, &["podGroupName"]))
        } else {
            workload.as_object()?;
            let keys = ["name", "podGroup", "podGroupReplicaKey"];
            let [name, group, replica] = keys.map(|key| text(&workload[key]));
            (Self::Workload { name, group, replica }, unknown_field(workload, &keys))
        };
        Some(unknown.map_or(Ok(name), Err))
    }
}

pub(crate) fn group(object: DynamicObject) -> Group {
    let size = object.data["spec"]["minMember"].as_u64().unwrap_or(1).max(1) as usize;
    Group { size, created: created(&object.metadata) }
}

fn with_policy(policy: &Value, created: Timestamp) -> NativeGroup {
    NativeGroup {
        size: policy["gang"]["minCount"].as_u64().map(|size| size.max(1) as usize),
        unsupported: unknown_field(policy, &["basic", "gang"])
            .or_else(|| unknown_field(&policy["gang"], &["minCount"])),
        created,
        ..NativeGroup::default()
    }
}

pub(crate) fn native_group(DynamicObject { metadata, data, .. }: DynamicObject) -> NativeGroup {
    let spec = &data["spec"];
    let known = [
        "schedulingPolicy",
        "schedulingConstraints",
        "priority",
        "priorityClassName",
        "preemptionPolicy",
        "disruptionMode",
        "podGroupTemplateRef",
        "workloadRef",
    ];
    let constraints = &spec["schedulingConstraints"];
    let topology = items(&constraints["topology"]);
    let group = with_policy(&spec["schedulingPolicy"], created(&metadata));
    let unsupported = [
        group.unsupported,
        unknown_field(spec, &known),
        unknown_field(constraints, &["topology"]),
        topology.iter().find_map(|level| unknown_field(level, &["key"])),
        (topology.len() > 1).then(|| "several topology constraints".to_owned()),
    ];
    NativeGroup {
        topology: topology.first().map(|level| text(&level["key"])),
        priority: spec["priority"].as_i64().and_then(|priority| priority.try_into().ok()),
        never_preempts: spec["preemptionPolicy"] == "Never",
        // Kubernetes 1.36 has a word for the mode, and later versions an object.
        is_disrupted_whole: spec["disruptionMode"] == "PodGroup" || spec["disruptionMode"]["all"].is_object(),
        unsupported: unsupported.into_iter().flatten().next(),
        ..group
    }
}

/// The groups of a Workload, by name.
pub(crate) fn workload(DynamicObject { metadata, data, .. }: DynamicObject) -> BTreeMap<String, NativeGroup> {
    let groups = items(&data["spec"]["podGroups"]).iter();
    groups.map(|group| (text(&group["name"]), with_policy(&group["policy"], created(&metadata)))).collect()
}
