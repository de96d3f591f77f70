//! Combines what a pod says with the objects that it names: its namespace, its native group and its claims.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_sched::pods::{Fingerprint, PodClaims, Preferences, has_partial_size};
use berth_sched::policy::is_within;
use berth_sched::version::Version;

use super::devices::DeviceFilter;
use super::volumes::VolumeFilter;
use super::{Cluster, ObjectKey};
use crate::read::{
    ACCOUNTS, ClaimName, Metadata, NativeGroupName, Pod, QUEUES, SchedulingSpec, Unschedulable,
};
use crate::watch::{Kind, full_name};

/// What a request wants of a device or a volume, whichever node it is on.
#[derive(Clone)]
pub(super) enum Filter {
    Devices(Arc<DeviceFilter>),
    Volumes(Arc<VolumeFilter>),
}

/// What a pod was resolved with.
#[derive(Default)]
pub(super) struct References {
    /// The objects that were looked up, whether or not they exist.
    pub(super) objects: BTreeSet<ObjectKey>,
    pub(super) filters: BTreeMap<Fingerprint, Filter>,
}

impl References {
    /// Looks an object up, and notes that the pod depends on it.
    pub(super) fn get<'a, T>(
        &mut self,
        kind: Kind,
        all: &'a std::collections::HashMap<String, T>,
        key: &str,
    ) -> Option<&'a T> {
        self.objects.insert((kind, key.to_owned()));
        all.get(key)
    }
}

/// Checks that a claim exists and may be used by a pod. `what` is `volume claim` or `resource claim`.
pub(super) fn check_claim(
    what: &str,
    pod: &Pod,
    name: &ClaimName,
    metadata: Option<&Metadata>,
) -> Result<(), String> {
    if let (None, Some(template)) = (metadata, &name.template) {
        return Err(format!(
            "Kubernetes has not made its {what} `{}` from the template `{template}`",
            name.in_pod
        ));
    }
    let problem = match metadata {
        None if name.is_generated => "has not been made from its template yet",
        None => "does not exist",
        Some(metadata) if metadata.is_terminating => "is being deleted",
        Some(metadata) if name.is_generated && metadata.controller.as_ref() != Some(&pod.id.uid) => {
            "belongs to another pod"
        }
        Some(_) => return Ok(()),
    };
    Err(format!("its {what} `{}` {problem}", name.key.as_ref().unwrap_or(&name.in_pod)))
}

impl Cluster {
    /// Sets the parts of a pod that depend on other objects, and returns what it has looked up.
    pub(super) fn resolve(&self, pod: &mut Pod) -> References {
        let mut references = References::default();
        let is_first_version = self.version < Version(2);
        let namespace = self.namespaces.get(&pod.id.namespace);
        let info = Arc::make_mut(&mut pod.info);
        info.namespace_labels = namespace.map(|namespace| namespace.labels.clone()).unwrap_or_default();
        info.counts_bytes = !is_first_version && has_partial_size(&info.requests);
        pod.volumes = if is_first_version || pod.outcome.is_some() {
            Vec::new()
        } else {
            self.pod_volumes(pod, &mut references)
        };
        let Some(mut spec) = pod.declared.scheduling.clone() else { return references };

        let problems = [
            self.apply_native_group(pod, &mut spec, &mut references),
            self.apply_mapping(pod, &mut spec),
            if is_first_version {
                fit_first_version(pod, &mut spec)
            } else {
                self.apply_claims(pod, &mut spec, &mut references)
            },
        ];
        spec.unschedulable =
            spec.unschedulable.or(problems.into_iter().find_map(Result::err).map(Unschedulable::Invalid));
        pod.scheduling = Some(spec);
        references
    }

    /// Refuses a pod that needs any of these kinds, if the bridge cannot read it.
    pub(super) fn check_readable(&self, kinds: &[Kind]) -> Result<(), String> {
        match kinds.iter().find(|kind| self.absent.contains(kind)) {
            Some(kind) => Err(format!(
                "berth cannot read {}; the cluster must serve them, and its role allow that",
                kind.plural()
            )),
            None => Ok(()),
        }
    }

    fn apply_claims(
        &self,
        pod: &Pod,
        spec: &mut SchedulingSpec,
        references: &mut References,
    ) -> Result<(), String> {
        if !pod.is_waiting() || !pod.declared.has_claims() {
            return Ok(());
        }
        let mut claims = PodClaims { volumes: pod.volumes.clone(), ..PodClaims::default() };
        let of_volumes = self.add_volume_claims(pod, &mut claims, references);
        of_volumes.and(self.add_resource_claims(pod, &mut claims, references))?;
        // A pod may name one claim twice.
        let mut seen = BTreeSet::new();
        claims.unallocated.retain(|claim| seen.insert(claim.uid.clone()));
        if claims.unallocated.len() > PodClaims::MAX_CLAIMS {
            return Err(format!("berth allocates at most {} claims for one pod", PodClaims::MAX_CLAIMS));
        }
        spec.claims = Arc::new(claims);
        Ok(())
    }

    /// Gives a pod the size and the rules of its native group.
    fn apply_native_group(
        &self,
        pod: &Pod,
        spec: &mut SchedulingSpec,
        references: &mut References,
    ) -> Result<(), String> {
        let Some(native) = &pod.declared.native_group else { return Ok(()) };
        let key = |name| full_name(Some(&pod.id.namespace), name);
        let (kind, name, group) =
            match native.as_ref().map_err(|field| format!("berth does not implement {field}"))? {
                NativeGroupName::PodGroup(name) => (
                    Kind::NativeGroups,
                    name.clone(),
                    references.get(Kind::NativeGroups, &self.native_groups, &key(name)),
                ),
                NativeGroupName::Workload { name, group, replica } => {
                    let workload = references.get(Kind::Workloads, &self.workloads, &key(name));
                    let full = format!("{name}/{group}/{replica}").trim_end_matches('/').to_owned();
                    (Kind::Workloads, full, workload.and_then(|groups| groups.get(group)))
                }
            };
        self.check_readable(&[kind])?;
        let group = group.ok_or_else(|| format!("its group `{name}` does not exist"))?;
        if let Some(field) = &group.unsupported {
            return Err(format!("berth does not implement {field}, which its group `{name}` has"));
        }
        spec.priority = group.priority.unwrap_or(spec.priority);
        spec.may_preempt &= !group.never_preempts;
        if group.size.is_some() || group.topology.is_some() || group.is_disrupted_whole {
            spec.group = Some(name);
            spec.group_size = Some(group.size.unwrap_or(1));
            spec.created = group.created;
            spec.same = group.topology.clone().or(spec.same.take());
        }
        Ok(())
    }

    /// Checks that a pod's namespace may use the queue and the account that the pod names.
    fn apply_mapping(&self, pod: &Pod, spec: &mut SchedulingSpec) -> Result<(), String> {
        let namespace = self.namespaces.get(&pod.id.namespace);
        let namespace = namespace.ok_or("berth has not seen its namespace yet")?;
        spec.mapping = namespace.mapping.clone().transpose()?;
        spec.deadline = spec.deadline.filter(|_| spec.mapping.is_some());
        let mapping = spec.mapping.clone().unwrap_or_default();
        let may_not_use = |what, name, annotation| {
            Err(format!(
                "its namespace may not use {what} `{name}`; an admin can add that to the namespace's {annotation}"
            ))
        };
        if let Some(queue) = spec.queue.as_ref().or(mapping.queues.first()).or(self.default_queue.as_ref()) {
            let is_in = |outer: &String| is_within(queue, outer);
            // A namespace that lists no queues may use those that no other namespace lists.
            let is_allowed = if mapping.queues.is_empty() {
                !self.mapped_queues.iter().any(is_in)
            } else {
                mapping.queues.iter().any(is_in)
            };
            if !is_allowed {
                return may_not_use("queue", queue, QUEUES);
            }
        }
        match &spec.account {
            Some(account) if !mapping.accounts.iter().any(|outer| is_within(account, outer)) => {
                may_not_use("account", account, ACCOUNTS)
            }
            _ => Ok(()),
        }
    }
}

/// Leaves out of a pod what the first format version cannot store, or refuses the pod if it cannot do without
/// that.
fn fit_first_version(pod: &Pod, spec: &mut SchedulingSpec) -> Result<(), String> {
    let compares = spec.constraints.tolerations.iter().any(|toleration| toleration.comparison.is_some());
    if compares || spec.constraints.preferences != Preferences::default() {
        let constraints = Arc::make_mut(&mut spec.constraints);
        constraints.preferences = Preferences::default();
        constraints.tolerations.retain(|toleration| toleration.comparison.is_none());
    }
    let features = [
        ("claims need", pod.declared.has_claims()),
        ("a group in one rack or switch needs", spec.same.is_some()),
        ("a mapped namespace needs", spec.mapping.is_some()),
    ];
    match features.into_iter().find(|(_, is_used)| *is_used) {
        Some((what, _)) => Err(format!("{what} format version 2; an admin must run `berth cluster upgrade`")),
        None => Ok(()),
    }
}
