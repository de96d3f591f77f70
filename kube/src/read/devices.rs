//! Reads the objects of dynamic resource allocation (`resource.k8s.io/v1`).
//!
//! They are read as plain JSON, because typed structs would drop the fields of later Kubernetes releases in
//! silence. Here a field that berth does not know makes its request or its device unsupported, by name.

use std::collections::BTreeMap;

use berth_sched::pods::{MatchAttribute, NodeSelector, PodClaims};
use kube::api::DynamicObject;
use serde::Deserialize;
use serde_json::Value;

use super::selectors::SelectorReader;
use super::{Metadata, items, text, unknown_field};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DeviceClass {
    /// The CEL expressions, or the name of a field that berth does not implement.
    pub(crate) selectors: Result<Vec<String>, String>,
    pub(crate) config: Vec<Value>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ResourceSlice {
    pub(crate) driver: String,
    /// `driver/pool`.
    pub(crate) pool: String,
    pub(crate) generation: u64,
    /// How many slices the pool has in this generation.
    pub(crate) slices_in_pool: u64,
    /// `None` if every node can reach the devices.
    pub(crate) nodes: Option<NodeSelector>,
    /// Whether the devices are in one node.
    pub(crate) is_local: bool,
    /// The one term of the slice's `nodeSelector`, or null.
    pub(crate) selector_term: Value,
    pub(crate) devices: Vec<DraDevice>,
}

/// A device of a ResourceSlice. The names of its attributes and capacities all have a domain.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct DraDevice {
    /// `driver/pool/device`.
    pub(crate) id: String,
    pub(crate) attributes: BTreeMap<String, Attribute>,
    pub(crate) capacity: BTreeMap<String, String>,
    /// The name of a field that berth does not implement.
    pub(crate) unsupported: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Attribute {
    Bool(bool),
    Int(i64),
    String(String),
    Version(String),
}

impl Attribute {
    /// Text that is equal for two attributes only if their types and their values are.
    pub(crate) fn typed_text(&self) -> String {
        match self {
            Self::Bool(value) => format!("bool {value}"),
            Self::Int(value) => format!("int {value}"),
            Self::String(value) => format!("string {value}"),
            Self::Version(value) => format!("version {value}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ResourceClaim {
    pub(crate) metadata: Metadata,
    pub(crate) finalizers: Vec<String>,
    /// The error is the name of a field that berth does not implement.
    pub(crate) spec: Result<ClaimSpec, String>,
    pub(crate) allocation: Option<Allocation>,
    /// The entries of `reservedFor`.
    pub(crate) consumers: Vec<Value>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ClaimSpec {
    pub(crate) requests: Vec<Request>,
    pub(crate) match_attributes: Vec<MatchAttribute>,
    pub(crate) config: Vec<Value>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Request {
    pub(crate) name: String,
    pub(crate) class: String,
    pub(crate) selectors: Vec<String>,
    /// `None` for the allocation mode `All`.
    pub(crate) count: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Allocation {
    /// The ids of the devices that no other claim may have, sorted.
    pub(crate) devices: Vec<String>,
    pub(crate) nodes: Option<NodeSelector>,
}

fn node_selector(selector: &Value) -> Option<NodeSelector> {
    Some(SelectorReader::default().node_terms(&Deserialize::deserialize(selector).ok()?))
}

fn selectors(list: &Value) -> Result<Vec<String>, String> {
    let expression = |selector: &Value| {
        unknown_field(selector, &["cel"]).map_or(Ok(text(&selector["cel"]["expression"])), Err)
    };
    items(list).iter().map(expression).collect()
}

pub(crate) fn device_class(DynamicObject { data, .. }: DynamicObject) -> DeviceClass {
    DeviceClass {
        selectors: selectors(&data["spec"]["selectors"]),
        config: items(&data["spec"]["config"]).to_vec(),
    }
}

pub(crate) fn resource_slice(DynamicObject { data, .. }: DynamicObject) -> ResourceSlice {
    let spec = &data["spec"];
    let driver = text(&spec["driver"]);
    let pool = format!("{driver}/{}", text(&spec["pool"]["name"]));
    let of_slice =
        unknown_field(spec, &["driver", "pool", "nodeName", "nodeSelector", "allNodes", "devices"]);
    let node = spec["nodeName"].as_str().filter(|name| !name.is_empty());
    let read_device = |object| {
        let device = device(object, &driver, &pool);
        DraDevice { unsupported: device.unsupported.or(of_slice.clone()), ..device }
    };
    ResourceSlice {
        devices: items(&spec["devices"]).iter().map(read_device).collect(),
        generation: spec["pool"]["generation"].as_u64().unwrap_or(0),
        slices_in_pool: spec["pool"]["resourceSliceCount"].as_u64().unwrap_or(0),
        nodes: node.map(NodeSelector::named).or_else(|| node_selector(&spec["nodeSelector"])),
        is_local: node.is_some(),
        selector_term: spec["nodeSelector"]["nodeSelectorTerms"][0].clone(),
        driver,
        pool,
    }
}

fn device(object: &Value, driver: &str, pool: &str) -> DraDevice {
    let with_domain =
        |name: &String| if name.contains('/') { name.clone() } else { format!("{driver}/{name}") };
    let entries = |key: &str| object[key].as_object().into_iter().flatten();
    let mut device = DraDevice {
        id: format!("{pool}/{}", text(&object["name"])),
        capacity: entries("capacity")
            .map(|(name, capacity)| (with_domain(name), text(&capacity["value"])))
            .collect(),
        unsupported: unknown_field(object, &["name", "attributes", "capacity"]),
        ..DraDevice::default()
    };
    for (name, attribute) in entries("attributes") {
        match Attribute::deserialize(attribute) {
            Ok(attribute) => _ = device.attributes.insert(with_domain(name), attribute),
            Err(_) => device.unsupported = Some("attributes that are lists".into()),
        }
    }
    device
}

pub(crate) fn resource_claim(DynamicObject { metadata, data, .. }: DynamicObject) -> ResourceClaim {
    let status = &data["status"];
    ResourceClaim {
        metadata: Metadata::of(&metadata),
        finalizers: metadata.finalizers.unwrap_or_default(),
        spec: claim_spec(&data["spec"]["devices"]),
        allocation: status["allocation"].is_object().then(|| allocation(&status["allocation"])),
        consumers: items(&status["reservedFor"]).to_vec(),
    }
}

fn allocation(object: &Value) -> Allocation {
    // A claim with admin access shares its devices with others.
    let exclusive =
        items(&object["devices"]["results"]).iter().filter(|result| result["adminAccess"] != true);
    let id = |result: &Value| ["driver", "pool", "device"].map(|key| text(&result[key])).join("/");
    let mut devices = Vec::from_iter(exclusive.map(id));
    devices.sort_unstable();
    Allocation { devices, nodes: node_selector(&object["nodeSelector"]) }
}

fn claim_spec(object: &Value) -> Result<ClaimSpec, String> {
    let check = |object, known| unknown_field(object, known).map_or(Ok(()), Err);
    check(object, &["requests", "constraints", "config"])?;
    let mut requests = Vec::new();
    for request in items(&object["requests"]) {
        let exactly = &request["exactly"];
        check(request, &["name", "exactly"])?;
        check(exactly, &["deviceClassName", "selectors", "allocationMode", "count"])?;
        let count = match exactly["allocationMode"].as_str() {
            Some("All") => None,
            Some("ExactCount") | None => {
                Some(exactly["count"].as_u64().unwrap_or(1).min(PodClaims::MAX_DEVICES as u64 + 1) as u32)
            }
            Some(other) => return Err(format!("allocationMode {other}")),
        };
        let selectors = selectors(&exactly["selectors"])?;
        requests.push(Request {
            name: text(&request["name"]),
            class: text(&exactly["deviceClassName"]),
            selectors,
            count,
        });
    }
    let mut match_attributes = Vec::new();
    for constraint in items(&object["constraints"]) {
        check(constraint, &["requests", "matchAttribute"])?;
        let named = items(&constraint["requests"]);
        let bound = (0..)
            .zip(&requests)
            .filter(|(_, request)| named.is_empty() || named.iter().any(|name| *name == request.name));
        let requests = bound.map(|(position, _)| position).collect();
        match_attributes.push(MatchAttribute { attribute: text(&constraint["matchAttribute"]), requests });
    }
    Ok(ClaimSpec { requests, match_attributes, config: items(&object["config"]).to_vec() })
}
