//! Binds granted pods to their nodes.
//!
//! The API server does not check that a Binding fits, and the ledger's view may be behind. So the bridge
//! checks each pod against its own view of the node, once when it queues the Binding and again just before it
//! sends it.
//!
//! Room is *contested* if a pod that waits for another scheduler could take it. The bridge then lets the
//! other schedulers go first, and lists the node's pods to make sure that its watch has caught up.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use berth_sched::job::{JobId, State};
use berth_sched::ledger::{PodJob, PodPlacement};

use super::{Bridge, RETRY, TICK, Topic};
use crate::api::{ApiRequest, Failure, Outcome};
use crate::cluster::{GroupKey, Index, Room};
use crate::read::{Pod, PodRef};

/// Contested room is left to other schedulers until they have shown no activity for this long.
const QUIET_PERIOD: Duration = Duration::from_millis(300);
/// The longest that a job leaves contested room to other schedulers.
const MAX_CONTESTED_WAIT: Duration = Duration::from_secs(3);

/// The Bindings that are queued or under way. Pods are keyed by UID.
#[derive(Default)]
pub(super) struct Bindings {
    /// The node of each pod's Binding, and the Binding's state.
    states: HashMap<String, (String, BindingState)>,
    /// The pods of `states` by node, so that a check of a node's room can count them.
    by_node: Index<String>,
    /// The pods in the order in which to bind them. An entry whose state is no longer `Queued` is skipped.
    queue: VecDeque<String>,
}

/// How far one pod's Binding has got.
#[derive(Clone, PartialEq)]
enum BindingState {
    Queued,
    Sent,
    /// The request failed without being rejected, so the pod may have been bound. It is tried again at this
    /// time.
    Uncertain(Instant),
    /// The API server rejected the Binding, with this message.
    Refused(String),
}

impl Bindings {
    pub(super) fn is_idle(&self) -> bool {
        self.states.is_empty()
    }

    pub(super) fn remove(&mut self, uid: &str) {
        if let Some((node, _)) = self.states.remove(uid) {
            self.by_node.remove(&node, uid);
        }
    }

    fn state_of(&self, uid: &str) -> Option<&BindingState> {
        self.states.get(uid).map(|(_, state)| state)
    }

    fn set(&mut self, uid: &str, node: &str, state: BindingState) {
        self.remove(uid);
        self.by_node.insert(node.into(), uid);
        self.states.insert(uid.into(), (node.into(), state));
    }

    /// Cancels the Bindings of a job that are queued and have not been sent.
    fn cancel_queued(&mut self, job: &PodJob) {
        for placement in &job.pods {
            if self.state_of(&placement.uid) == Some(&BindingState::Queued) {
                self.remove(&placement.uid);
            }
        }
    }
}

impl Bridge {
    /// Queues Bindings for the pods at the `unbound` positions of a granted job. Returns the positions of the
    /// pods that must give up their grants.
    ///
    /// `is_whole` says whether every pod of the job still has its grant. Until the first Binding is sent, the
    /// job is all or nothing: if one pod has lost its room, every unbound pod gives up its grant.
    pub(super) fn plan_bindings(&mut self, job: &PodJob, unbound: &[usize], is_whole: bool) -> Vec<usize> {
        let has_begun = self.has_begun(job);
        let may_go_on = job.state == State::Running && (has_begun || is_whole);
        let mut lost = Vec::new();
        let mut added = Vec::new();
        let mut contested = BTreeSet::new();
        for &position in unbound {
            let placement = &job.pods[position];
            let Some((pod, node)) = self.cluster.pod(&placement.uid).zip(placement.node.as_ref()) else {
                continue;
            };
            match self.active.bindings.state_of(&placement.uid).cloned() {
                Some(BindingState::Sent) => continue,
                Some(BindingState::Queued) if may_go_on => continue,
                Some(BindingState::Uncertain(due)) if self.now < due => {
                    self.active.review_later(job.id, due);
                    continue;
                }
                Some(BindingState::Refused(why)) => {
                    let why = format!("Kubernetes refused to bind {}: {why}", placement.name);
                    if let Some(key) = GroupKey::of(pod) {
                        self.active.back_off(key, self.now + 10 * RETRY, Some(why.clone()));
                    }
                    lost.push(position);
                    continue;
                }
                _ => {}
            }
            let room = self.cluster.room(pod, node, &self.active.bindings.by_node);
            if !may_go_on || room == Room::Lacking {
                lost.push(position);
                continue;
            }
            if room == Room::Contested {
                contested.insert(node);
            }
            self.active.bindings.set(&placement.uid, node, BindingState::Queued);
            added.push((position, placement.uid.clone()));
        }
        let positions = added.iter().map(|(position, _)| *position);
        let mut progress = self.claim_progress(job, positions.clone());
        if !progress.is_ready() && self.have_claims_timed_out(job) {
            progress.lost =
                positions.map(|position| (position, "its claims were not ready in time".into())).collect();
        }
        for (position, why) in &progress.lost {
            if let Some(key) = self.cluster.pod(&job.pods[*position].uid).and_then(GroupKey::of) {
                self.active.back_off(key, self.now + 2 * RETRY, Some(why.clone()));
            }
            lost.push(*position);
        }
        if !progress.lost.is_empty() {
            self.forget_refusals();
        }
        let is_ready = progress.is_ready();
        let mut may_bind = false;
        if !has_begun && !lost.is_empty() {
            lost = unbound.to_vec();
        } else if progress.lost.is_empty() && self.may_bind_contested(job.id, contested) {
            self.advance_claims(job, progress);
            may_bind = is_ready;
        }
        for (_, uid) in added {
            if may_bind {
                self.active.bindings.queue.push_back(uid);
            } else {
                self.active.bindings.remove(&uid);
            }
        }

        for placement in lost.iter().map(|&position| &job.pods[position]) {
            self.active.bindings.remove(&placement.uid);
            // Wait before submitting the pod again, so that a lasting disagreement with the ledger cannot
            // become a busy loop.
            let key = self.cluster.pod(&placement.uid).and_then(GroupKey::of);
            if let Some(key) = key
                && !self.active.backoff.contains_key(&key)
            {
                self.active.back_off(key, self.now + TICK, None);
            }
        }
        lost
    }

    /// Whether any of a job's pods is bound, or has a Binding that may have taken effect.
    fn has_begun(&self, job: &PodJob) -> bool {
        job.pods.iter().any(|placement| {
            matches!(
                self.active.bindings.state_of(&placement.uid),
                Some(BindingState::Sent | BindingState::Uncertain(_))
            ) || self.cluster.pod(&placement.uid).is_some_and(|pod| pod.node.is_some())
        })
    }

    /// Whether a pod is still waiting, and its granted node still has room for it.
    fn can_bind(&self, placement: &PodPlacement) -> bool {
        self.cluster.pod(&placement.uid).zip(placement.node.as_ref()).is_some_and(|(pod, node)| {
            pod.is_waiting() && self.cluster.room(pod, node, &self.active.bindings.by_node) != Room::Lacking
        })
    }

    /// Whether a job may bind its pods now, given the nodes on which its room is contested. It first waits
    /// for other schedulers to be quiet, and then for a list of each contested node's pods. If the answer is
    /// no, the job is reviewed again after a tick.
    fn may_bind_contested(&mut self, id: JobId, contested: BTreeSet<&String>) -> bool {
        if contested.is_empty() {
            return true;
        }
        let Some(job) = self.active.jobs.get_mut(&id) else { return true };
        let since = *job.contested.get_or_insert(self.now);
        if self.last_other_activity.is_some_and(|last| self.now < last + QUIET_PERIOD)
            && self.now < since + MAX_CONTESTED_WAIT
        {
            job.node_listings.clear();
        } else if contested.iter().all(|node| job.node_listings.get(*node) == Some(&true)) {
            return true;
        } else {
            for node in contested {
                if !job.node_listings.contains_key(node) {
                    job.node_listings.insert(node.clone(), false);
                    self.active.api_queue.push(ApiRequest::ListPodsOnNode { job: id, node: node.clone() });
                }
            }
        }
        self.active.review_later(id, self.now + TICK);
        false
    }

    /// Handles the list of a contested node's pods. The node passes if the bridge knows of every pod on it.
    /// Otherwise the watch is behind, and the node is listed again at the job's next review.
    pub(super) fn handle_node_listing(&mut self, id: JobId, node: String, found: Outcome) {
        let Some(job) = self.active.jobs.get_mut(&id) else { return };
        let is_known = |uid: &String| {
            self.cluster.pod(uid).is_some_and(|pod| pod.node.is_some())
                || self.active.bindings.state_of(uid).is_some()
        };
        if job.node_listings.remove(&node).is_some() && found.is_ok_and(|uids| uids.iter().all(is_known)) {
            job.node_listings.insert(node, true);
            self.active.mark_stale([Topic::Job(id)]);
        }
    }

    /// Returns the next queued Binding that is still valid, and records it as sent.
    pub(super) fn next_binding(&mut self) -> Option<ApiRequest> {
        loop {
            let uid = self.active.bindings.queue.pop_front()?;
            let Some((node, BindingState::Queued)) = self.active.bindings.states.get(&uid).cloned() else {
                continue;
            };
            let Some(((job, placement), pod)) = self.active.placement_of(&uid).zip(self.cluster.pod(&uid))
            else {
                self.active.bindings.remove(&uid);
                continue;
            };
            let is_granted = job.state == State::Running && placement.node.as_ref() == Some(&node);
            // The first Binding commits the whole job, so every pod must fit before it is sent.
            let at_stake = if self.has_begun(job) { std::slice::from_ref(placement) } else { &job.pods[..] };
            let position = self.active.owners.get(&uid).map(|&(_, position)| position);
            let has_claims = self.claim_progress(job, position).is_ready();
            if is_granted && has_claims && at_stake.iter().all(|placement| self.can_bind(placement)) {
                self.active.bindings.set(&uid, &node, BindingState::Sent);
                return Some(ApiRequest::Bind { pod: pod.id.clone(), node });
            }
            // Something has changed since the Binding was queued, so review the whole job again.
            let job = job.clone();
            self.active.bindings.cancel_queued(&job);
            self.active.mark_stale([Topic::Job(job.id)]);
        }
    }

    /// Handles the result of a Binding. After a success the pod counts as bound at once, without waiting for
    /// the watch.
    pub(super) fn handle_bind_outcome(&mut self, id: PodRef, node: String, outcome: Outcome) {
        let state = match outcome {
            Ok(_) => {
                if let Some(pod) = self.cluster.pod(&id.uid).filter(|pod| pod.node.is_none()) {
                    self.update_pod(&id.uid, Some(Box::new(Pod { node: Some(node.clone()), ..pod.clone() })));
                }
                return self.active.api_queue.record_scheduled(id, node);
            }
            Err(Failure::Refused(why)) => BindingState::Refused(why),
            Err(_) => BindingState::Uncertain(self.now + RETRY),
        };
        if self.active.bindings.state_of(&id.uid) == Some(&BindingState::Sent) {
            match self.active.placement_of(&id.uid) {
                Some(_) => self.active.bindings.set(&id.uid, &node, state),
                None => self.active.bindings.remove(&id.uid),
            }
            self.active.mark_stale(self.active.job_of(&id.uid));
        }
    }
}
