//! Reviews a job of pods at each stage, from the queue to the release of its last pod.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use berth_sched::job::{JobId, Outcome, State};
use berth_sched::ledger::{PodChange, PodJob, PodOutcome, PodPlacement};

use super::{Bridge, RETRY};
use crate::cluster::GroupKey;
use crate::read::{Pod, PodRef};
use crate::watch::full_name;

/// How long part of a PodGroup may stay bound while its other pods, which lost their room, wait for new
/// nodes. After that the group's jobs are withdrawn.
const PARTLY_BOUND_TIMEOUT: Duration = Duration::from_secs(30);

impl Bridge {
    /// Compares a job with its pods in Kubernetes, and returns the changes for the ledger.
    ///
    /// A pending job is withdrawn if one of its pods has changed. In a granted job, the bridge binds the pods
    /// that are waiting, releases those that have ended or went to another node, and evicts the rest if the
    /// job is ending.
    pub(super) fn review_job(&mut self, id: JobId) -> Vec<PodChange> {
        let Some(job) = self.active.jobs.get(&id).map(|job| job.record.clone()) else { return Vec::new() };
        if job.state <= State::Pending {
            return match job.pods.iter().find_map(|placement| self.outdated(placement)) {
                Some(reason) => vec![PodChange::Withdraw { job: id, reason }],
                None => Vec::new(),
            };
        }
        let mut released = Vec::new();
        let mut unbound = Vec::new();
        let mut is_whole = true;
        for (position, placement) in job.pods.iter().enumerate() {
            let Some(node) = &placement.node else {
                is_whole = false;
                continue;
            };
            match (self.cluster.pod(&placement.uid), self.active.deleted.get(&placement.uid)) {
                (None, Some(&outcome)) | (Some(&Pod { outcome: Some(outcome), .. }), _) => {
                    released.push((position, outcome))
                }
                (None, None) => {
                    // This bridge has never seen the pod. Its watch may be behind that of the bridge which
                    // submitted the pod, so ask Kubernetes before releasing it.
                    self.active.api_queue.look_up(PodRef {
                        uid: placement.uid.clone(),
                        namespace: job.namespace.clone(),
                        name: placement.name.clone(),
                    });
                    self.active.review_later(id, self.now + RETRY);
                    return Vec::new();
                }
                (Some(pod), _) if pod.is_waiting() => unbound.push(position),
                (Some(pod), _) if pod.node.as_ref() != Some(node) => {
                    released.push((position, PodOutcome::Unplaced))
                }
                (Some(_), _) if job.state == State::Completing => self.evict(&placement.uid, &job),
                (Some(_), _) => {}
            }
        }
        let unplaced = self.plan_bindings(&job, &unbound, is_whole && released.is_empty());
        released.extend(unplaced.into_iter().map(|position| (position, PodOutcome::Unplaced)));
        let release =
            |(pod, outcome): (usize, PodOutcome)| PodChange::Release { job: id, pod: pod as u32, outcome };
        released.into_iter().map(release).chain(self.withdraw_incomplete_group(&job)).collect()
    }

    /// Why a pending job no longer describes one of its pods; `None` if it still does.
    fn outdated(&self, placement: &PodPlacement) -> Option<String> {
        let what = match self.cluster.pod(&placement.uid) {
            Some(pod) if pod.node.is_some() => "was bound by another",
            Some(pod) if pod.is_alive() && self.fingerprints_of(pod) == placement.fingerprints => {
                return None;
            }
            Some(pod) if pod.is_alive() => "has changed, and waits in a new job",
            _ => "was deleted",
        };
        Some(format!("pod {} {what}", placement.name))
    }

    /// Withdraws the remaining jobs of a PodGroup that has fallen below its size, because this job was
    /// preempted or has been partly bound for too long.
    fn withdraw_incomplete_group(&mut self, job: &PodJob) -> Vec<PodChange> {
        let Some(group) = &job.group else { return Vec::new() };
        let reason = match job.outcome {
            Some(Outcome::Preempted) => "the rest of its group was preempted",
            None if self.is_partly_bound_too_long(job) => {
                "the rest of its group lost its room, and found no other"
            }
            _ => return Vec::new(),
        };
        let key = GroupKey::Group(full_name(Some(&job.namespace), group));
        let by_state = self.pods_by_state(&key);
        let Some(size) = by_state.size.filter(|size| by_state.placed < *size) else { return Vec::new() };
        let jobs = self.cluster.pods_by_group.of(&key).filter_map(|uid| self.active.placement_of(uid));
        let jobs = BTreeMap::from_iter(jobs.map(|(other, _)| (other.id, other)));
        // Pods that lost their room were submitted again in a later job. The job that they came from is
        // incomplete without that later job, so it is withdrawn too.
        let uids = BTreeSet::from_iter(job.pods.iter().map(|placement| &placement.uid));
        let is_origin = |other: &PodJob| {
            other.id <= job.id && other.pods.iter().any(|placement| uids.contains(&placement.uid))
        };
        let remnants = jobs
            .into_values()
            .filter(|&other| other.state <= State::Running && (other.pods.len() < size || is_origin(other)));
        remnants.map(|other| PodChange::Withdraw { job: other.id, reason: reason.into() }).collect()
    }

    /// Whether the job has had a pod that lost its node, and is still waiting for another, for longer than
    /// the timeout. While it has such a pod, this schedules another review.
    fn is_partly_bound_too_long(&mut self, job: &PodJob) -> bool {
        let is_stranded = |placement: &PodPlacement| {
            placement.node.is_none() && self.cluster.pod(&placement.uid).is_some_and(Pod::is_waiting)
        };
        let is_partly_bound = job.pods.iter().any(is_stranded);
        let Some(tracked) = self.active.jobs.get_mut(&job.id) else { return false };
        if !is_partly_bound {
            tracked.partly_bound_since = None;
            return false;
        }
        let since = *tracked.partly_bound_since.get_or_insert(self.now);
        self.active.review_later(job.id, self.now + RETRY);
        self.now >= since + PARTLY_BOUND_TIMEOUT
    }
}
