//! Queues every request to Kubernetes other than Bindings: evictions, lookups, status updates and events.
//!
//! Evictions and lookups go first. Status updates and events only inform users, so they are delayed and
//! limited to leave the API server's time to Bindings.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use berth_sched::job;
use berth_sched::ledger::{PodJob, PodOutcome};

use super::{Bridge, RETRY, pop_due};
use crate::api::{ApiRequest, Eviction, Outcome};
use crate::read::{PendingStatus, Pod, PodRef};

/// How long a pod's new status waits before it is written. Most pods are bound sooner, which saves the write.
const STATUS_DELAY: Duration = Duration::from_millis(300);
/// The least time between two status updates of one pod, since the counts in a pending reason keep changing.
const STATUS_INTERVAL: Duration = Duration::from_secs(3);
/// The most status updates and `Scheduled` events that are in flight at once. The limit leaves the API
/// server's time to Bindings.
const MAX_REPORTS_IN_FLIGHT: usize = 4;
/// The most `Scheduled` events that wait to be sent. Further events are dropped.
const MAX_SCHEDULED_EVENTS: usize = 10_000;

/// The requests that wait to be sent to Kubernetes. Pods are keyed by UID.
#[derive(Default)]
pub(super) struct ApiQueue {
    /// Evictions and lookups, which are sent before anything else.
    urgent: VecDeque<ApiRequest>,
    /// When to try each failed eviction again.
    retries: BTreeSet<(Instant, String)>,
    /// The pods that are being evicted, until the watch shows them terminating or gone.
    evicting: HashMap<String, Eviction>,
    /// The pods with a lookup that is queued or in flight.
    looking_up: HashSet<String>,
    /// The status that each pod should get next.
    statuses: HashMap<String, PendingStatus>,
    /// When to write the status of each pod.
    due: BTreeSet<(Instant, String)>,
    /// When the status of each waiting pod was last written.
    last_written: HashMap<String, Instant>,
    /// The `Scheduled` events that wait to be recorded.
    scheduled_events: VecDeque<ApiRequest>,
    /// How many status updates and `Scheduled` events are in flight.
    reports_in_flight: usize,
}

impl ApiQueue {
    pub(super) fn push(&mut self, request: ApiRequest) {
        self.urgent.push_back(request);
    }

    /// Queues a request for whether a pod still exists, unless one is under way.
    pub(super) fn look_up(&mut self, pod: PodRef) {
        if self.looking_up.insert(pod.uid.clone()) {
            self.push(ApiRequest::LookUp(pod));
        }
    }

    pub(super) fn is_evicting(&self, uid: &str) -> bool {
        self.evicting.contains_key(uid)
    }

    /// Queues a pod's eviction, unless that is under way.
    fn evict(&mut self, pod: &Pod, eviction: &Eviction) {
        if !self.is_evicting(&pod.id.uid) {
            self.evicting.insert(pod.id.uid.clone(), eviction.clone());
            self.push(ApiRequest::Evict(pod.id.clone(), eviction.clone()));
        }
    }

    /// Schedules a write of a pod's status, unless the pod has that status already. A change of the nominated
    /// node is due at once.
    pub(super) fn update_status(&mut self, pod: &Pod, pending_status: PendingStatus, now: Instant) {
        let uid = &pod.id.uid;
        let due = match self.last_written.get(uid) {
            _ if pending_status.nominated != pod.pending_status.nominated => now,
            Some(last) => (*last + STATUS_INTERVAL).max(now + STATUS_DELAY),
            None => now + STATUS_DELAY,
        };
        if pending_status == pod.pending_status {
            self.cancel_status(uid);
        } else if self.statuses.insert(uid.clone(), pending_status).is_none() || due == now {
            self.due.insert((due, uid.clone()));
        }
    }

    /// Cancels any status update that a pod is waiting for.
    pub(super) fn cancel_status(&mut self, uid: &str) {
        self.statuses.remove(uid);
    }

    /// Queues the `Scheduled` event of a pod that has been bound.
    pub(super) fn record_scheduled(&mut self, pod: PodRef, node: String) {
        if self.scheduled_events.len() < MAX_SCHEDULED_EVENTS {
            self.scheduled_events.push_back(ApiRequest::RecordScheduled { pod, node });
        }
    }

    /// Drops the work that a change to a pod has made needless. `pod` is `None` if the pod was deleted.
    pub(super) fn pod_changed(&mut self, uid: &str, pod: Option<&Pod>) {
        if !pod.is_some_and(Pod::is_waiting) {
            self.cancel_status(uid);
            self.last_written.remove(uid);
        }
        if !pod.is_some_and(Pod::is_alive) {
            self.evicting.remove(uid);
        }
    }
}

impl Bridge {
    /// Queues the deletion of a pod because its job is ending, unless the pod is already being deleted. If the job was
    /// preempted, so are the pods that must be disrupted together with this one.
    pub(super) fn evict(&mut self, uid: &str, job: &PodJob) {
        let api_queue = &mut self.active.api_queue;
        let Some(pod) = self.cluster.pod(uid).filter(|pod| pod.is_alive() && !api_queue.is_evicting(uid))
        else {
            return;
        };
        let message =
            format!("berth ends job {}: {}", job.id, job.reason.as_deref().unwrap_or("it was stopped"));
        let eviction = Eviction { is_preemption: job.outcome == Some(job::Outcome::Preempted), message };
        api_queue.evict(pod, &eviction);
        if eviction.is_preemption {
            for other in self.cluster.disrupted_with(pod) {
                api_queue.evict(other, &eviction);
            }
        }
    }

    /// Evicts a pod if it is still waiting for a node.
    pub(super) fn evict_if_unbound(&mut self, uid: &str, job: &PodJob) {
        if self.cluster.pod(uid).is_some_and(Pod::is_waiting) {
            self.evict(uid, job);
        }
    }

    /// The next eviction or lookup, or else the next status update that is due.
    pub(super) fn next_queued_request(&mut self) -> Option<ApiRequest> {
        let api_queue = &mut self.active.api_queue;
        while let Some(uid) = pop_due(&mut api_queue.retries, self.now) {
            if let Some(pod) = self.cluster.pod(&uid)
                && let Some(eviction) = api_queue.evicting.get(&uid)
            {
                api_queue.urgent.push_back(ApiRequest::Evict(pod.id.clone(), eviction.clone()));
            }
        }
        while api_queue.urgent.is_empty()
            && api_queue.reports_in_flight < MAX_REPORTS_IN_FLIGHT
            && let Some(uid) = pop_due(&mut api_queue.due, self.now)
        {
            if let Some((pending_status, pod)) = api_queue.statuses.remove(&uid).zip(self.cluster.pod(&uid))
                && pending_status != pod.pending_status
            {
                api_queue.last_written.insert(uid, self.now);
                api_queue.reports_in_flight += 1;
                return Some(ApiRequest::UpdateStatus {
                    pod: pod.id.clone(),
                    version: pod.version.clone(),
                    pending_status,
                });
            }
        }
        api_queue.urgent.pop_front()
    }

    /// The next `Scheduled` event. These events wait until no Binding is queued or under way.
    pub(super) fn next_scheduled_event(&mut self) -> Option<ApiRequest> {
        let api_queue = &mut self.active.api_queue;
        if api_queue.reports_in_flight >= MAX_REPORTS_IN_FLIGHT || !self.active.bindings.is_idle() {
            return None;
        }
        let request = api_queue.scheduled_events.pop_front()?;
        api_queue.reports_in_flight += 1;
        Some(request)
    }

    /// Handles the result of an eviction, a lookup, a status update or an event. Failed evictions and status
    /// updates are tried again.
    pub(super) fn handle_queued_outcome(&mut self, request: ApiRequest, outcome: Outcome) {
        let api_queue = &mut self.active.api_queue;
        if matches!(request, ApiRequest::UpdateStatus { .. } | ApiRequest::RecordScheduled { .. }) {
            api_queue.reports_in_flight = api_queue.reports_in_flight.saturating_sub(1);
        }
        match (request, outcome) {
            (ApiRequest::LookUp(PodRef { uid, .. }), found) => {
                api_queue.looking_up.remove(&uid);
                if found.is_ok_and(|uids| !uids.contains(&uid))
                    && let Some(job) = self.active.job_of(&uid)
                {
                    self.active.deleted.insert(uid, PodOutcome::Deleted);
                    self.active.mark_stale([job]);
                }
            }
            (ApiRequest::Evict(pod, _), Err(_)) => _ = api_queue.retries.insert((self.now + RETRY, pod.uid)),
            (ApiRequest::UpdateStatus { pod, pending_status, .. }, Err(_))
                if !api_queue.statuses.contains_key(&pod.uid) =>
            {
                if let Some(pod) = self.cluster.pod(&pod.uid)
                    && pod.is_waiting()
                {
                    api_queue.update_status(pod, pending_status, self.now + RETRY);
                }
            }
            _ => {}
        }
    }
}
