//! Follows a job from the queue to the release of its last pod.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use berth_sched::job::{JobId, Outcome, State};
use berth_sched::ledger::{PodChange, PodJob, PodOutcome, PodPlacement};

use super::{Bridge, RETRY};
use crate::cluster::GroupKey;
use crate::read::{Pod, PodRef};
use crate::watch::full_name;

/// How long some of a group may stay bound while the rest, having lost their room, find no other.
const TORN_PATIENCE: Duration = Duration::from_secs(30);

impl Bridge {
    pub(super) fn review_job(&mut self, id: JobId) -> Vec<PodChange> {
        let Some(job) = self.active.jobs.get(&id).map(|job| job.record.clone()) else { return Vec::new() };
        if job.state <= State::Pending {
            let reason = job.pods.iter().find_map(|seat| self.outdated(seat));
            return Vec::from_iter(reason.map(|reason| PodChange::Withdraw { job: id, reason }));
        }
        let mut released = Vec::new();
        let mut unbound = Vec::new();
        let mut is_whole = true;
        for (position, seat) in job.pods.iter().enumerate() {
            let (Some(node), pod) = (&seat.node, self.cluster.pod(&seat.uid)) else {
                is_whole = false;
                continue;
            };
            match (pod, self.active.departed.get(&seat.uid)) {
                (None, Some(&outcome)) | (Some(&Pod { fate: Some(outcome), .. }), _) => {
                    released.push((position, outcome))
                }
                (None, None) => {
                    // The bridge that submitted it may have seen more than this one has.
                    self.active.api_queue.look_up(PodRef {
                        uid: seat.uid.clone(),
                        namespace: job.namespace.clone(),
                        name: seat.name.clone(),
                    });
                    self.active.look_again(id, self.now + RETRY);
                    return Vec::new();
                }
                (Some(pod), _) if pod.is_waiting() => unbound.push(position),
                (Some(pod), _) if pod.node.as_ref() != Some(node) => {
                    released.push((position, PodOutcome::Unplaced))
                }
                (Some(_), _) if job.state == State::Completing => self.evict(&seat.uid, &job),
                (Some(_), _) => {}
            }
        }
        let unplaced = self.plan_bindings(&job, &unbound, is_whole && released.is_empty());
        released.extend(unplaced.into_iter().map(|position| (position, PodOutcome::Unplaced)));
        let release = |(pod, outcome): (usize, PodOutcome)| PodChange::Release {
            job: id,
            pod: pod as u32,
            fate: outcome,
        };
        released.into_iter().map(release).chain(self.undo_remnants(&job)).collect()
    }

    /// Why a waiting job no longer describes one of its pods.
    fn outdated(&self, seat: &PodPlacement) -> Option<String> {
        let what = match self.cluster.pod(&seat.uid) {
            Some(pod) if pod.node.is_some() => "was bound by another",
            Some(pod) if pod.is_alive() && self.stamps_of(pod) == seat.fingerprints => return None,
            Some(pod) if pod.is_alive() => "has changed, and waits in a new job",
            _ => "was deleted",
        };
        Some(format!("pod {} {what}", seat.name))
    }

    /// Ends what is left of a group that cannot be whole.
    fn undo_remnants(&mut self, job: &PodJob) -> Vec<PodChange> {
        let Some(group) = &job.group else { return Vec::new() };
        let reason = match job.outcome {
            Some(Outcome::Preempted) => "the rest of its group was preempted",
            None if self.has_been_torn_too_long(job) => {
                "the rest of its group lost its room, and found no other"
            }
            _ => return Vec::new(),
        };
        let unit = GroupKey::Group(full_name(Some(&job.namespace), group));
        let by_state = self.muster(&unit);
        let Some(size) = by_state.size.filter(|size| by_state.placed < *size) else { return Vec::new() };
        let jobs = self.cluster.members.of(&unit).filter_map(|uid| self.active.seat(uid)).map(|(own, _)| own);
        let jobs = BTreeMap::from_iter(jobs.map(|own| (own.id, own)));
        // Pods that lost their room went on in a later job, so the earlier one is not whole without it.
        let uids = BTreeSet::from_iter(job.pods.iter().map(|seat| &seat.uid));
        let is_origin =
            |own: &PodJob| own.id <= job.id && own.pods.iter().any(|seat| uids.contains(&seat.uid));
        let remnants = jobs
            .into_values()
            .filter(|&own| own.state <= State::Running && (own.pods.len() < size || is_origin(own)));
        remnants.map(|own| PodChange::Withdraw { job: own.id, reason: reason.into() }).collect()
    }

    fn has_been_torn_too_long(&mut self, job: &PodJob) -> bool {
        let is_stranded = |seat: &PodPlacement| {
            seat.node.is_none() && self.cluster.pod(&seat.uid).is_some_and(Pod::is_waiting)
        };
        let (is_torn, Some(own)) = (job.pods.iter().any(is_stranded), self.active.jobs.get_mut(&job.id))
        else {
            return false;
        };
        own.torn = own.torn.or(Some(self.now)).filter(|_| is_torn);
        let Some(since) = own.torn else { return false };
        self.active.look_again(job.id, self.now + RETRY);
        self.now >= since + TORN_PATIENCE
    }
}
