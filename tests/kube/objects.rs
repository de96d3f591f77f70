//! Kubernetes objects for volumes and devices, and the paths under which to create them.

use crate::harness::*;

pub(crate) const VOLUMES: &str = "/api/v1/persistentvolumes";
pub(crate) const VOLUME_CLAIMS: &str = "/api/v1/namespaces/default/persistentvolumeclaims";
pub(crate) const STORAGE_CLASSES: &str = "/apis/storage.k8s.io/v1/storageclasses";
pub(crate) const DEVICE_CLASSES: &str = "/apis/resource.k8s.io/v1/deviceclasses";
pub(crate) const SLICES: &str = "/apis/resource.k8s.io/v1/resourceslices";
pub(crate) const RESOURCE_CLAIMS: &str = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims";

pub(crate) const DRIVER: &str = "gpu.example.com";

pub(crate) fn named(name: &str, spec: Value) -> Value {
    json!({"metadata": {"name": name}, "spec": spec})
}

/// A class whose claims wait for their first pod.
pub(crate) fn storage_class(name: &str, provisioner: &str) -> Value {
    json!({"metadata": {"name": name}, "provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"})
}

/// A node selector for the nodes whose label has this value.
pub(crate) fn nodes_with(label: &str, value: &str) -> Value {
    json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": label, "operator": "In", "values": [value]}]}]})
}

pub(crate) fn volume(name: &str, class: &str, gibibytes: u32, nodes: Option<Value>) -> Value {
    let spec = json!({
        "storageClassName": class,
        "capacity": {"storage": format!("{gibibytes}Gi")},
        "accessModes": ["ReadWriteOnce"],
        "csi": {"driver": "disk.example.com", "volumeHandle": name},
        "nodeAffinity": nodes.map(|nodes| json!({"required": nodes})),
    });
    named(name, spec)
}

pub(crate) fn volume_claim_spec(class: &str, gibibytes: u32) -> Value {
    let requests = json!({"storage": format!("{gibibytes}Gi")});
    json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": requests}})
}

/// The class `gpu`, which has every device of [`DRIVER`].
pub(crate) fn gpu_class() -> Value {
    let config = json!([{"opaque": {"driver": DRIVER, "parameters": {"sharing": "none"}}}]);
    named(
        "gpu",
        json!({"selectors": [{"cel": {"expression": format!("device.driver == '{DRIVER}'")}}], "config": config}),
    )
}

/// The slice of one node's GPUs, of which each two are on one NUMA node.
pub(crate) fn gpu_slice(node: &str, gpus: u32) -> Value {
    let gpu = |number: u32| {
        let attributes = json!({"numa": {"int": number / 2}, "model": {"string": "h100"}});
        json!({"name": format!("gpu{number}"), "attributes": attributes, "capacity": {"memory": {"value": "80Gi"}}})
    };
    let pool = json!({"name": node, "generation": 1, "resourceSliceCount": 1});
    named(
        node,
        json!({"driver": DRIVER, "nodeName": node, "pool": pool, "devices": Vec::from_iter((0..gpus).map(gpu))}),
    )
}

/// The spec of a claim for GPUs with at least 40 GiB of memory each.
pub(crate) fn gpu_claim_spec(count: u32) -> Value {
    let expression = format!("device.capacity['{DRIVER}'].memory.compareTo(quantity('40Gi')) >= 0");
    let exactly =
        json!({"deviceClassName": "gpu", "count": count, "selectors": [{"cel": {"expression": expression}}]});
    json!({"devices": {"requests": [{"name": "gpus", "exactly": exactly}]}})
}
