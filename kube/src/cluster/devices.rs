//! What a pod's resource claims need of its node, which devices could satisfy them, and how an allocation is
//! written.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};

use berth_sched::pods::{
    Claim, ClaimGrant, ClaimNeeds, Device, DeviceRequest, DeviceState, Fingerprint, NodeRule, PodClaims,
    Slice,
};
use serde_json::{Value, json};

use super::resolve::{Filter, References, check_claim};
use super::{Cluster, Index};
use crate::expression::Expression;
use crate::read::{DeviceClass, DraDevice, Pod, ResourceClaim, ResourceSlice, fingerprint};
use crate::watch::Kind;

/// The finalizer by which Kubernetes knows that a scheduler has allocated a claim, and that it must be
/// deallocated once no pod uses it.
pub(crate) const FINALIZER: &str = "resource.kubernetes.io/delete-protection";
/// The most pods that Kubernetes lets use one claim.
const MAX_CONSUMERS: usize = 256;

/// Which devices of a slice pass a filter, or why that cannot be told.
type Verdicts = Result<Vec<bool>, String>;

/// The objects that describe devices, by their full names.
#[derive(Default)]
pub(crate) struct Devices {
    pub(crate) classes: HashMap<String, DeviceClass>,
    pub(crate) slices: HashMap<String, ResourceSlice>,
    pub(crate) slices_by_pool: Index<String>,
    pub(crate) claims: HashMap<String, ResourceClaim>,
    /// The claims that have each device. There is more than one only if two schedulers have raced.
    pub(crate) claims_by_device: Index<String>,
    /// The results of the filters for each slice, until that slice changes.
    pub(crate) verdicts: HashMap<String, BTreeMap<Fingerprint, Verdicts>>,
    /// How many devices have been tested against a filter since this was last set to zero.
    pub(crate) evaluations: usize,
}

/// What a request wants of a device.
pub(super) struct DeviceFilter {
    /// The selectors of the class, and then those of the request.
    selectors: Vec<String>,
    /// The attributes that the request's devices must match.
    attributes: Vec<String>,
    wants_all: bool,
    compiled: OnceLock<Result<Vec<Expression>, String>>,
}

impl DeviceFilter {
    fn apply(&self, slice: &ResourceSlice) -> Verdicts {
        let compiled = self
            .compiled
            .get_or_init(|| self.selectors.iter().map(|text| Expression::compile(text)).collect());
        let passes = |device: &DraDevice| {
            let mut results =
                compiled.as_ref()?.iter().map(|expression| expression.selects(&slice.driver, device));
            results.find(|result| *result != Ok(true)).unwrap_or(Ok(true))
        };
        slice.devices.iter().map(passes).collect()
    }
}

impl Devices {
    /// The slices of a pool's newest generation. The older ones are about to be deleted.
    fn current_slices(&self, pool: &String) -> Vec<&ResourceSlice> {
        let mut slices =
            Vec::from_iter(self.slices_by_pool.of(pool).filter_map(|name| self.slices.get(name)));
        let newest = slices.iter().map(|slice| slice.generation).max();
        slices.retain(|slice| Some(slice.generation) == newest);
        slices
    }

    /// The names of the slices of a device's pool.
    pub(crate) fn slices_near(&self, device: &str) -> impl Iterator<Item = &String> + use<'_> {
        self.slices_by_pool.of(&device.rsplit_once('/').unwrap_or_default().0.to_owned())
    }

    /// The `status.allocation` that gives a claim the devices of its grant. The error says what is gone or
    /// taken.
    pub(crate) fn allocation(&self, claim: &ResourceClaim, grant: &ClaimGrant) -> Result<Value, String> {
        let spec = claim.spec.as_ref()?;
        let mut results = Vec::new();
        let mut slices = Vec::new();
        for (request, id) in &grant.devices {
            let (pool, device) = id.rsplit_once('/').unwrap_or_default();
            let has_it = |slice: &&ResourceSlice| {
                slice.devices.iter().any(|device| device.id == *id && device.unsupported.is_none())
            };
            let slice = self.current_slices(&pool.to_owned()).into_iter().find(has_it);
            let (slice, request) = slice
                .zip(spec.requests.get(*request as usize))
                .ok_or_else(|| format!("device {id} is gone"))?;
            if self.claims_by_device.of(id).next().is_some() {
                return Err(format!("another claim has device {id}"));
            }
            let (driver, pool) = pool.split_once('/').unwrap_or_default();
            results
                .push(json!({ "request": request.name, "driver": driver, "pool": pool, "device": device }));
            slices.push(slice);
        }
        let mut config = Vec::new();
        for request in &spec.requests {
            let class = self
                .classes
                .get(&request.class)
                .ok_or_else(|| format!("device class `{}` is gone", request.class))?;
            config.extend(
                class
                    .config
                    .iter()
                    .map(|entry| merged(entry, json!({ "source": "FromClass", "requests": [request.name] }))),
            );
        }
        config.extend(spec.config.iter().map(|entry| merged(entry, json!({ "source": "FromClaim" }))));
        Ok(
            json!({ "devices": { "results": results, "config": config }, "nodeSelector": node_selector(&slices, &grant.node) }),
        )
    }
}

/// A JSON object with further keys.
fn merged(object: &Value, more: Value) -> Value {
    let keys = [object, &more].into_iter().filter_map(Value::as_object).flatten();
    Value::Object(keys.map(|(key, value)| (key.clone(), value.clone())).collect())
}

/// The selector of the nodes that can reach all these slices, or null if every node can.
fn node_selector(slices: &[&ResourceSlice], node: &str) -> Value {
    if slices.iter().any(|slice| slice.is_local) {
        let by_name = json!({ "key": "metadata.name", "operator": "In", "values": [node] });
        return json!({ "nodeSelectorTerms": [{ "matchFields": [by_name] }] });
    }
    let [expressions, fields] = ["matchExpressions", "matchFields"].map(|key| {
        let mut all =
            Vec::from_iter(slices.iter().filter_map(|slice| slice.selector_term[key].as_array()).flatten());
        all.dedup();
        all
    });
    if expressions.is_empty() && fields.is_empty() {
        return Value::Null;
    }
    json!({ "nodeSelectorTerms": [{ "matchExpressions": expressions, "matchFields": fields }] })
}

impl ResourceClaim {
    pub(crate) fn is_reserved_for(&self, pod: &Pod) -> bool {
        self.consumers.iter().any(|consumer| consumer["uid"] == pod.id.uid)
    }
}

impl Cluster {
    /// Adds what a pod's resource claims need to `all`. The error says why the pod must wait.
    pub(super) fn add_resource_claims(
        &self,
        pod: &Pod,
        all: &mut PodClaims,
        references: &mut References,
    ) -> Result<(), String> {
        for name in &pod.declared.resource_claims {
            self.check_readable(&Kind::DEVICES)?;
            let claim = name
                .key
                .as_ref()
                .and_then(|key| references.get(Kind::ResourceClaims, &self.devices.claims, key));
            check_claim("resource claim", pod, name, claim.map(|claim| &claim.metadata))?;
            let Some(claim) = claim else { continue };
            let name = &name.in_pod;
            match &claim.allocation {
                None => {
                    let needs = self.device_needs(name, claim, references)?;
                    all.unallocated.push(Claim { uid: claim.metadata.uid.clone(), needs });
                }
                Some(_) if claim.consumers.len() >= MAX_CONSUMERS && !claim.is_reserved_for(pod) => {
                    return Err(format!(
                        "{MAX_CONSUMERS} pods use its resource claim `{name}`, and Kubernetes allows no more"
                    ));
                }
                Some(allocation) => {
                    let mismatch = format!("out of reach of the devices of its claim `{name}`");
                    all.rules.extend(allocation.nodes.clone().map(|nodes| NodeRule { mismatch, nodes }));
                }
            }
        }
        Ok(())
    }

    /// What an unallocated claim needs. `name` is its name in the pod.
    fn device_needs(
        &self,
        name: &str,
        claim: &ResourceClaim,
        references: &mut References,
    ) -> Result<ClaimNeeds, String> {
        let unsupported = |field: &String| {
            format!("berth does not implement {field}, which its resource claim `{name}` needs")
        };
        let spec = claim.spec.as_ref().map_err(unsupported)?;
        let mut requests = Vec::new();
        for (position, request) in (0..).zip(&spec.requests) {
            let class = references.get(Kind::DeviceClasses, &self.devices.classes, &request.class);
            let class = class.ok_or_else(|| {
                format!("the device class `{}` of its claim `{name}` does not exist", request.class)
            })?;
            let selectors =
                [&class.selectors.as_ref().map_err(unsupported)?[..], &request.selectors].concat();
            let to_match = spec.match_attributes.iter().filter(|rule| rule.requests.contains(&position));
            let attributes = Vec::from_iter(to_match.map(|rule| rule.attribute.clone()));
            let wants_all = request.count.is_none();
            let filter = fingerprint((&selectors, &attributes, wants_all));
            let wanted = DeviceFilter { selectors, attributes, wants_all, compiled: OnceLock::new() };
            references.filters.insert(filter, Filter::Devices(Arc::new(wanted)));
            requests.push(DeviceRequest { filter, count: request.count, min_size: 0 });
        }
        let description = format!("devices for its claim `{name}`");
        Ok(ClaimNeeds {
            description,
            requests,
            match_attributes: spec.match_attributes.clone(),
            provisioning: None,
        })
    }

    /// Applies to a slice each filter that has not been applied to it yet.
    fn update_verdicts(&mut self, name: &String) {
        let Some(slice) = self.devices.slices.get(name) else { return };
        let verdicts = self.devices.verdicts.entry(name.clone()).or_default();
        verdicts.retain(|id, _| self.filters.contains_key(id));
        for (id, (filter, _)) in &self.filters {
            if let (Filter::Devices(filter), false) = (filter, verdicts.contains_key(id)) {
                verdicts.insert(*id, filter.apply(slice));
                self.devices.evaluations += slice.devices.len();
            }
        }
    }

    /// A ResourceSlice as the ledger needs it. `None` if it has nothing that any pod's claim could have.
    pub(crate) fn device_slice(&mut self, name: &String) -> Option<Slice> {
        self.update_verdicts(name);
        let slice = self.devices.slices.get(name)?;
        let pool = self.devices.current_slices(&slice.pool);
        if pool.first()?.generation != slice.generation {
            return None;
        }
        let blank = |device: &DraDevice| Device {
            id: device.id.clone(),
            state: self.state_of(device),
            ..Device::default()
        };
        let mut devices = Vec::from_iter(slice.devices.iter().map(blank));
        let mut errors = BTreeMap::new();
        for (id, verdicts) in self.devices.verdicts.get(name)? {
            let Some((Filter::Devices(filter), _)) = self.filters.get(id) else { continue };
            match verdicts {
                Err(why) => _ = errors.insert(*id, why.clone()),
                Ok(_) if filter.wants_all && pool.len() as u64 != slice.slices_in_pool => {
                    errors.insert(*id, "its driver has not published all of its devices yet".to_owned());
                }
                Ok(verdicts) => {
                    for ((device, described), _) in
                        devices.iter_mut().zip(&slice.devices).zip(verdicts).filter(|(_, passes)| **passes)
                    {
                        let value = |name: &String| {
                            Some((name.clone(), described.attributes.get(name)?.typed_text()))
                        };
                        device.attributes.extend(filter.attributes.iter().filter_map(value));
                        device.filters.push(*id);
                    }
                }
            }
        }
        devices.retain(|device| !device.filters.is_empty());
        let is_needed = !devices.is_empty() || !errors.is_empty();
        is_needed.then(|| Slice { nodes: slice.nodes.clone(), devices, errors, fingerprint: 0 })
    }

    fn state_of(&self, device: &DraDevice) -> DeviceState {
        if let Some(feature) = &device.unsupported {
            return DeviceState::Unsupported(feature.clone());
        }
        let claims = Vec::from_iter(
            self.devices.claims_by_device.of(&device.id).filter_map(|key| self.devices.claims.get(key)),
        );
        let is_foreign = |consumer: &Value| {
            let pod = consumer["uid"].as_str().and_then(|uid| self.pod(uid));
            consumer["resource"] != "pods" || pod.is_some_and(|pod| pod.scheduling.is_none())
        };
        // Without the finalizer, nothing deallocates a claim when its pods end.
        let stays = |claim: &&ResourceClaim| {
            !claim.finalizers.iter().any(|name| name == FINALIZER) || claim.consumers.iter().any(is_foreign)
        };
        match &claims[..] {
            [] => DeviceState::Free,
            claims if claims.iter().any(stays) => DeviceState::Foreign,
            _ => DeviceState::Allocated,
        }
    }
}
