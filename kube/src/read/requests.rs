//! Adds up a pod's resource requests in the same way as the kubelet.

use std::collections::BTreeMap;

use berth_sched::pods::PodRequests;
use k8s_openapi::api::core::v1::{Container, PodSpec, PodStatus, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::quantity;

/// Reads a Kubernetes resource list. The API server accepts no malformed quantity, so one that cannot be
/// parsed has too many digits, and counts as `u64::MAX`.
pub(super) fn amounts(list: Option<&BTreeMap<String, Quantity>>) -> PodRequests {
    let amount = |(name, Quantity(text)): (&String, &Quantity)| {
        (name.clone(), quantity::parse(text, if name == "cpu" { 3 } else { 0 }).unwrap_or(u64::MAX))
    };
    list.into_iter().flatten().map(amount).collect()
}

fn requests(resources: Option<&ResourceRequirements>) -> PodRequests {
    amounts(resources.and_then(|resources| resources.requests.as_ref()))
}

/// Combines `other` into `into`, resource by resource.
fn merge(into: &mut PodRequests, other: &PodRequests, how: fn(u64, u64) -> u64) {
    for (name, &amount) in other {
        into.entry(name.clone()).and_modify(|total| *total = how(*total, amount)).or_insert(amount);
    }
}

/// Whether an init container is a sidecar, which keeps running beside the main containers.
pub(super) fn is_sidecar(container: &Container) -> bool {
    container.restart_policy.as_deref() == Some("Always")
}

/// The most of each resource that a pod needs at any moment of its life, plus its overhead and one of the
/// node's `pods`.
///
/// Init containers run one at a time, each beside the sidecars that started before it. Then the main
/// containers run beside all the sidecars. A request at the level of the pod replaces the sum for that
/// resource. `of_whole` has the lists of resources that the pod's status gives for the pod as a whole.
pub(super) fn of_pod(
    spec: &PodSpec,
    status: &PodStatus,
    of_whole: [Option<BTreeMap<String, Quantity>>; 2],
) -> PodRequests {
    let mut conditions = status.conditions.iter().flatten();
    let is_infeasible = conditions.any(|condition| {
        condition.type_ == "PodResizePending" && condition.reason.as_deref() == Some("Infeasible")
    });
    // During a resize the old amounts or the new may be in use, so count the larger. A resize that the
    // kubelet has refused will never happen.
    let with_status = |asked: PodRequests, [actual, allocated]: [Option<&BTreeMap<String, Quantity>>; 2]| {
        let mut needs = if is_infeasible && actual.is_some() { PodRequests::new() } else { asked };
        merge(&mut needs, &amounts(actual), u64::max);
        merge(&mut needs, &amounts(allocated), u64::max);
        needs
    };
    let largest = |container: &Container| {
        let mut statuses = status.container_statuses.iter().chain(&status.init_container_statuses).flatten();
        let own = statuses.find(|container_status| container_status.name == container.name);
        let actual = own.and_then(|own| own.resources.as_ref()?.requests.as_ref());
        with_status(
            requests(container.resources.as_ref()),
            [actual, own.and_then(|own| own.allocated_resources.as_ref())],
        )
    };
    let mut running = PodRequests::new();
    let mut peak = PodRequests::new();
    for container in spec.init_containers.iter().flatten() {
        let mut needs = largest(container);
        merge(&mut needs, &running, u64::saturating_add);
        merge(&mut peak, &needs, u64::max);
        if is_sidecar(container) {
            running = needs;
        }
    }
    for container in spec.containers.iter() {
        merge(&mut running, &largest(container), u64::saturating_add);
    }
    merge(&mut peak, &running, u64::max);
    let asked = requests(spec.resources.as_ref());
    let mut whole = with_status(asked.clone(), of_whole.each_ref().map(Option::as_ref));
    whole.retain(|name, _| asked.contains_key(name));
    peak.extend(whole);
    merge(&mut peak, &amounts(spec.overhead.as_ref()), u64::saturating_add);
    peak.retain(|_, amount| *amount > 0);
    peak.insert("pods".into(), 1);
    peak
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    fn cpu(spec: Value, status: Value) -> u64 {
        let of_whole = [&status["resources"]["requests"], &status["allocatedResources"]]
            .map(|list| from_value(list.clone()).unwrap());
        super::of_pod(&from_value(spec).unwrap(), &from_value(status).unwrap(), of_whole)["cpu"]
    }

    fn container(cpu: &str, policy: Option<&str>) -> Value {
        json!({ "name": cpu, "resources": { "requests": { "cpu": cpu } }, "restartPolicy": policy })
    }

    #[test]
    fn a_request_is_the_peak_over_the_pods_life() {
        let sidecar = container("100m", Some("Always"));
        let main = [container("1", None), container("2", None)];
        let spec = |init: Value| json!({ "containers": main, "initContainers": init });
        assert_eq!(cpu(spec(json!([sidecar, container("2500m", None)])), json!({})), 3100);
        assert_eq!(cpu(spec(json!([sidecar, container("4", None)])), json!({})), 4100);
        assert_eq!(cpu(spec(json!([container("4", None), sidecar])), json!({})), 4000);

        let shrinking =
            json!({ "containerStatuses": [{ "name": "2", "allocatedResources": { "cpu": "5" } }] });
        assert_eq!(cpu(spec(json!([])), shrinking), 6000);
        let whole = json!({ "containers": main, "resources": { "requests": { "cpu": "7" } }, "overhead": { "cpu": "1m" } });
        assert_eq!(cpu(whole, json!({})), 7001);
    }

    #[test]
    fn a_refused_resize_counts_for_nothing() {
        let has = json!({ "requests": { "cpu": "1" } });
        let of_container = json!({ "containers": [container("100", None)] });
        let of_pod = json!({ "containers": [], "resources": { "requests": { "cpu": "100" } } });
        for (reason, millicores) in [("Infeasible", 1000), ("Deferred", 100_000)] {
            let conditions = json!([{ "type": "PodResizePending", "status": "True", "reason": reason }]);
            let status = json!({ "conditions": conditions, "containerStatuses": [{ "name": "100", "resources": has }] });
            assert_eq!(cpu(of_container.clone(), status), millicores);
            assert_eq!(
                cpu(of_pod.clone(), json!({ "conditions": conditions, "resources": has })),
                millicores
            );
        }
    }
}
