//! Gives the claims of granted pods their devices and volumes, before any of those pods is bound.
//!
//! Each step follows from the grant and from what the watches show, so another bridge can go on from any
//! point. A pod is bound only once the watch shows its claims complete. By then the watch has also shown
//! every earlier allocation by another scheduler.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use berth_sched::ledger::PodJob;
use berth_sched::pods::ClaimGrant;
use serde_json::{Value, json};

use super::{Bridge, RETRY, Topic, pop_due};
use crate::api::{ApiRequest, Failure, Outcome, Write};
use crate::cluster::{FINALIZER, GroupKey, ObjectKey};
use crate::read::{PendingStatus, Pod, ResourceClaim, SELECTED_NODE, VolumeClaim};
use crate::watch::Kind;

/// How long a granted job waits for its claims before it gives its nodes up. kube-scheduler waits as long.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(600);
/// For how long a claim avoids the nodes for which its volume could not be provisioned.
const REJECTION_PERIOD: Duration = Duration::from_secs(300);
/// The annotation that tells Kubernetes that no user chose a volume's claim.
const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";

/// The last write to each claim and volume, so that none is sent twice.
#[derive(Default)]
pub(super) struct Writes {
    states: HashMap<ObjectKey, WriteState>,
}

/// When to forget the rejected nodes of each volume claim, which is given by its full name and its UID.
pub(super) type Rejections = BTreeSet<(Instant, (String, String))>;

enum WriteState {
    /// The write is queued or under way.
    Sent,
    /// The write has replaced these versions of the object, which the watch may still show.
    Done(Vec<String>),
    /// The write to this version has failed, and may be tried again at this time.
    Failed(String, Instant),
    /// The API server has rejected the write, with this message.
    Refused(String),
}

/// What one claim needs next, if its pod can still be bound.
enum Step {
    Ready,
    /// Something other than the bridge must act. The text is for the pod's status.
    Wait(String),
    Write(Write),
}

/// How far the claims of a job's unbound pods have got.
#[derive(Default)]
pub(super) struct ClaimProgress {
    /// The positions of the pods that must give up their grants, each with the reason.
    pub(super) lost: Vec<(usize, String)>,
    writes: BTreeMap<ObjectKey, Write>,
    /// The UIDs of the pods that wait for something other than the bridge, each with words for its status.
    waiting: Vec<(String, String)>,
}

impl ClaimProgress {
    pub(super) fn is_ready(&self) -> bool {
        self.lost.is_empty() && self.writes.is_empty() && self.waiting.is_empty()
    }
}

impl Writes {
    /// Forgets an object that has been deleted.
    pub(super) fn forget(&mut self, object: &ObjectKey) {
        self.states.remove(object);
    }
}

fn grant_for<'a>(job: &'a PodJob, uid: &str) -> Option<&'a ClaimGrant> {
    job.claims
        .binary_search_by(|grant| grant.claim.as_str().cmp(uid))
        .ok()
        .map(|position| &job.claims[position])
}

fn write(object: ObjectKey, version: &str, patch: Value) -> Write {
    Write { object, version: version.to_owned(), patch, status: Value::Null, devices: Vec::new() }
}

impl Bridge {
    /// Works out what the claims of the pods at these positions of a job need next.
    pub(super) fn claim_progress(
        &self,
        job: &PodJob,
        positions: impl IntoIterator<Item = usize>,
    ) -> ClaimProgress {
        let mut progress = ClaimProgress::default();
        for position in positions {
            let Some(pod) = self.cluster.pod(&job.pods[position].uid) else { continue };
            if let Err(why) = self.add_steps(job, pod, &mut progress) {
                progress.lost.push((position, why));
            }
        }
        progress
    }

    fn add_steps(&self, job: &PodJob, pod: &Pod, progress: &mut ClaimProgress) -> Result<(), String> {
        let mut steps = Vec::new();
        for key in pod.declared.volume_claims.iter().filter_map(|name| name.key.as_ref()) {
            let claim = self
                .cluster
                .storage
                .claims
                .get(key)
                .filter(|claim| !claim.metadata.is_terminating && !claim.is_lost);
            let claim = claim.ok_or_else(|| format!("its volume claim `{key}` is gone"))?;
            steps.push(self.volume_step(key, claim, grant_for(job, &claim.metadata.uid))?);
        }
        for key in pod.declared.resource_claims.iter().filter_map(|name| name.key.as_ref()) {
            let claim = self.cluster.devices.claims.get(key).filter(|claim| !claim.metadata.is_terminating);
            let claim = claim.ok_or_else(|| format!("its resource claim `{key}` is gone"))?;
            steps.push(self.device_step(key, claim, pod, grant_for(job, &claim.metadata.uid))?);
        }
        for step in steps {
            match step {
                Step::Ready => {}
                Step::Wait(what) => progress.waiting.push((pod.id.uid.clone(), what)),
                Step::Write(new) => {
                    if let Some(WriteState::Refused(why)) = self.active.writes.states.get(&new.object) {
                        return Err(format!("Kubernetes refused to change `{}`: {why}", new.object.1));
                    }
                    // The pods that share a resource claim are added to it in one write.
                    let write = progress.writes.entry(new.object.clone()).or_insert(new);
                    let consumer = json!({ "resource": "pods", "name": pod.id.name, "uid": pod.id.uid });
                    if let Some(Value::Array(consumers)) = write.status.pointer_mut("/status/reservedFor")
                        && !consumers.contains(&consumer)
                    {
                        consumers.push(consumer);
                    }
                }
            }
        }
        Ok(())
    }

    fn volume_step(
        &self,
        key: &String,
        claim: &VolumeClaim,
        grant: Option<&ClaimGrant>,
    ) -> Result<Step, String> {
        let storage = &self.cluster.storage;
        if claim.is_bound && claim.volume.as_ref().is_some_and(|volume| storage.volumes.contains_key(volume))
        {
            return Ok(Step::Ready);
        }
        if claim.volume.is_some() || storage.prebound_volume(key, claim).is_some() {
            return Ok(Step::Wait(format!("waiting for Kubernetes to bind its volume claim `{key}`")));
        }
        let grant = grant.ok_or_else(|| format!("its volume claim `{key}` has changed"))?;
        let Some((_, name)) = grant.devices.first() else {
            if claim.selected_node.is_some() {
                return Ok(Step::Wait(format!(
                    "waiting for a volume to be provisioned for its claim `{key}`"
                )));
            }
            if storage
                .rejected_nodes
                .get(&claim.metadata.uid)
                .is_some_and(|nodes| nodes.contains(&grant.node))
            {
                return Err(format!(
                    "no volume could be provisioned for its claim `{key}` on {}",
                    grant.node
                ));
            }
            let patch = json!({ "metadata": { "annotations": { SELECTED_NODE: grant.node } } });
            return Ok(Step::Write(write((Kind::VolumeClaims, key.clone()), &claim.metadata.version, patch)));
        };
        let volume = storage
            .volumes
            .get(name)
            .filter(|volume| volume.claim.is_none() && !volume.metadata.is_terminating);
        let volume = volume.ok_or_else(|| format!("volume `{name}` is no longer free"))?;
        let (namespace, claim_name) = key.split_once('/').unwrap_or_default();
        let reference = json!({
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "namespace": namespace,
            "name": claim_name,
            "uid": claim.metadata.uid,
        });
        let patch = json!({ "metadata": { "annotations": { BOUND_BY_CONTROLLER: "yes" } }, "spec": { "claimRef": reference } });
        Ok(Step::Write(write((Kind::Volumes, name.clone()), &volume.metadata.version, patch)))
    }

    fn device_step(
        &self,
        key: &String,
        claim: &ResourceClaim,
        pod: &Pod,
        grant: Option<&ClaimGrant>,
    ) -> Result<Step, String> {
        let devices = &self.cluster.devices;
        let mut granted =
            Vec::from_iter(grant.iter().flat_map(|grant| &grant.devices).map(|(_, device)| device.clone()));
        granted.sort_unstable();
        let mut write = write((Kind::ResourceClaims, key.clone()), &claim.metadata.version, Value::Null);
        write.status = json!({ "status": { "reservedFor": claim.consumers } });
        match (&claim.allocation, grant) {
            (None, Some(grant)) => {
                write.status["status"]["allocation"] = devices.allocation(claim, grant)?;
                write.devices = granted;
                if !claim.finalizers.iter().any(|name| name == FINALIZER) {
                    let finalizers = [&claim.finalizers[..], &[FINALIZER.to_owned()]].concat();
                    write.patch = json!({ "metadata": { "finalizers": finalizers } });
                }
            }
            (Some(allocation), _) if grant.is_none() || allocation.devices == granted => {
                if let Some(shared) = granted
                    .iter()
                    .find(|device| devices.claims_by_device.of(device).any(|other| other != key))
                {
                    return Err(format!("another claim has device {shared}"));
                }
                if claim.is_reserved_for(pod) {
                    return Ok(Step::Ready);
                }
            }
            _ => return Err(format!("its resource claim `{key}` has changed")),
        }
        Ok(Step::Write(write))
    }

    /// Whether a job has waited for its claims for too long. This schedules a review for when that will be
    /// so.
    pub(super) fn have_claims_timed_out(&mut self, job: &PodJob) -> bool {
        let Some(tracked) = self.active.jobs.get_mut(&job.id) else { return false };
        let deadline = *tracked.claims_since.get_or_insert(self.now) + CLAIM_TIMEOUT;
        self.active.review_later(job.id, deadline);
        self.now >= deadline
    }

    /// Sends the writes that a job's claims need, and tells the pods that wait for others why.
    pub(super) fn advance_claims(&mut self, job: &PodJob, progress: ClaimProgress) {
        for write in progress.writes.into_values() {
            if let Some(due) = self.send_write(write) {
                self.active.review_later(job.id, due);
            }
        }
        for (uid, message) in progress.waiting {
            if let Some(pod) = self.cluster.pod(&uid) {
                self.active.api_queue.update_status(
                    pod,
                    PendingStatus { message, nominated: None },
                    self.now,
                );
            }
        }
    }

    /// Notices when a provisioner takes a claim's selected node away, which asks for another choice. `new` is
    /// the claim as it is about to be stored.
    pub(super) fn note_rejection(&mut self, key: &str, new: Option<&VolumeClaim>) {
        let storage = &mut self.cluster.storage;
        let Some(new) = new.filter(|new| new.selected_node.is_none() && new.volume.is_none()) else { return };
        let old = storage.claims.get(key).filter(|old| old.metadata.uid == new.metadata.uid);
        let Some(node) = old.and_then(|old| old.selected_node.clone()) else { return };
        storage.rejected_nodes.entry(new.metadata.uid.clone()).or_default().push(node);
        self.rejections.insert((self.now + REJECTION_PERIOD, (key.to_owned(), new.metadata.uid.clone())));
    }

    /// Lets claims try the nodes again that a provisioner has rejected long enough ago.
    pub(super) fn expire_rejections(&mut self) {
        while let Some((key, uid)) = pop_due(&mut self.rejections, self.now) {
            self.cluster.storage.rejected_nodes.remove(&uid);
            self.resolve_dependents((Kind::VolumeClaims, key));
        }
    }

    /// Lets the writes that Kubernetes has refused be tried again, for the pods' next grants.
    pub(super) fn forget_refusals(&mut self) {
        self.active.writes.states.retain(|_, state| !matches!(state, WriteState::Refused(_)));
    }

    /// Queues a write unless it is under way or done. If it has just failed, returns the time at which to try
    /// again.
    fn send_write(&mut self, write: Write) -> Option<Instant> {
        match self.active.writes.states.get(&write.object) {
            Some(WriteState::Sent) => {}
            Some(WriteState::Done(replaced)) if replaced.contains(&write.version) => {}
            Some(WriteState::Failed(version, due)) if *version == write.version && self.now < *due => {
                return Some(*due);
            }
            _ => {
                self.active.writes.states.insert(write.object.clone(), WriteState::Sent);
                self.active.api_queue.push(ApiRequest::Write(Box::new(write)));
            }
        }
        None
    }

    /// Whether a queued write would give a claim a device that another claim has got meanwhile.
    pub(super) fn is_overtaken(&self, write: &Write) -> bool {
        write.devices.iter().any(|device| self.cluster.devices.claims_by_device.of(device).next().is_some())
    }

    pub(super) fn handle_write_outcome(&mut self, Write { object, version, .. }: Write, outcome: Outcome) {
        let has_failed = outcome.is_err();
        let state = match outcome {
            Ok(replaced) => WriteState::Done(replaced),
            Err(Failure::Refused(why)) => WriteState::Refused(why),
            Err(_) => WriteState::Failed(version, self.now + RETRY),
        };
        let Some(known) = self.active.writes.states.get_mut(&object) else { return };
        *known = state;
        if has_failed && object.0 == Kind::Volumes {
            // No pod refers to a volume until it is bound.
            let jobs = self.active.jobs.values().filter(|job| job.claims_since.is_some());
            self.active.mark_stale(Vec::from_iter(jobs.map(|job| Topic::Job(job.record.id))));
        }
        for pod in self.cluster.pods_by_reference.of(&object).filter_map(|uid| self.cluster.pod(uid)) {
            self.active.mark_stale(self.active.job_of(&pod.id.uid).or(GroupKey::of(pod).map(Topic::Group)));
        }
    }

    /// The resource claims of a pod that were allocated for grants which have since been given up. While they
    /// have their devices, they would keep those from other pods, and tie this pod to their node.
    pub(super) fn abandoned_claims<'a>(
        &'a self,
        pod: &'a Pod,
    ) -> impl Iterator<Item = (&'a String, &'a ResourceClaim)> {
        let has_no_grant = |consumer: &Value| {
            let pod = consumer["uid"].as_str().and_then(|uid| self.cluster.pod(uid));
            pod.is_some_and(|pod| {
                pod.scheduling.is_some()
                    && pod.node.is_none()
                    && !self.active.owners.contains_key(&pod.id.uid)
            })
        };
        let keys = pod.declared.resource_claims.iter().filter_map(|name| name.key.as_ref());
        keys.filter_map(|key| self.cluster.devices.claims.get_key_value(key)).filter(move |(_, claim)| {
            claim.is_reserved_for(pod)
                && claim.finalizers.iter().any(|name| name == FINALIZER)
                && claim.consumers.iter().all(has_no_grant)
        })
    }

    /// Deallocates the abandoned claims of a group's pods.
    pub(super) fn deallocate(&mut self, group: &GroupKey) {
        let pods = self.cluster.pods_by_group.of(group).filter_map(|uid| self.cluster.pod(uid));
        let mut writes = Vec::new();
        for (key, claim) in pods.filter(|pod| pod.node.is_none()).flat_map(|pod| self.abandoned_claims(pod)) {
            let status = json!({ "status": { "allocation": null, "reservedFor": null, "devices": null } });
            writes.push(Write {
                status,
                ..write((Kind::ResourceClaims, key.clone()), &claim.metadata.version, Value::Null)
            });
        }
        for write in writes {
            if let Some(WriteState::Refused(_)) = self.active.writes.states.get(&write.object) {
                let failed = WriteState::Failed(write.version.clone(), self.now + 10 * RETRY);
                self.active.writes.states.insert(write.object.clone(), failed);
            }
            if let Some(due) = self.send_write(write) {
                self.active.later.insert((due, Topic::Group(group.clone())));
            }
        }
    }
}
