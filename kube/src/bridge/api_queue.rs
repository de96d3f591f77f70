//! Every request but a Binding: evictions, questions, and what users are told.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use berth_sched::job;
use berth_sched::ledger::{PodJob, PodOutcome};

use super::{Bridge, RETRY};
use crate::api::{ApiRequest, Eviction, Outcome};
use crate::read::{Notice, Pod, PodRef};

/// Most waits are over before this, and not worth a write.
const FIRST_NOTICE: Duration = Duration::from_millis(300);
/// Between two notices to one pod, since the counts in a reason keep changing.
const NEXT_NOTICE: Duration = Duration::from_secs(3);
/// Notices and announcements at once. They leave the API server's time to Bindings.
const MOST_TALK: usize = 4;
const MOST_ANNOUNCEMENTS: usize = 10_000;

#[derive(Default)]
pub(super) struct ApiQueue {
    urgent: VecDeque<ApiRequest>,
    /// Evictions that are tried again at some time.
    retries: BTreeSet<(Instant, String)>,
    condemned: HashMap<String, Eviction>,
    looked_for: HashSet<String>,
    notices: HashMap<String, Notice>,
    due: BTreeSet<(Instant, String)>,
    /// When each waiting pod was last told.
    told: HashMap<String, Instant>,
    announcements: VecDeque<ApiRequest>,
    talking: usize,
}

impl ApiQueue {
    pub(super) fn push(&mut self, request: ApiRequest) {
        self.urgent.push_back(request);
    }

    pub(super) fn look_up(&mut self, pod: PodRef) {
        if self.looked_for.insert(pod.uid.clone()) {
            self.push(ApiRequest::LookUp(pod));
        }
    }

    pub(super) fn is_condemned(&self, uid: &str) -> bool {
        self.condemned.contains_key(uid)
    }

    /// Sees to it that a pod's status comes to say this.
    pub(super) fn post(&mut self, pod: &Pod, notice: Notice, now: Instant) {
        let uid = &pod.id.uid;
        let due = match self.told.get(uid) {
            _ if notice.nominated != pod.notice.nominated => now,
            Some(last) => (*last + NEXT_NOTICE).max(now + FIRST_NOTICE),
            None => now + FIRST_NOTICE,
        };
        if notice == pod.notice {
            self.retract(uid);
        } else if self.notices.insert(uid.clone(), notice).is_none() || due == now {
            self.due.insert((due, uid.clone()));
        }
    }

    pub(super) fn retract(&mut self, uid: &str) {
        self.notices.remove(uid);
    }

    pub(super) fn announce(&mut self, pod: PodRef, node: String) {
        if self.announcements.len() < MOST_ANNOUNCEMENTS {
            self.announcements.push_back(ApiRequest::Announce { pod, node });
        }
    }

    pub(super) fn notice_change(&mut self, uid: &str, pod: Option<&Pod>) {
        if !pod.is_some_and(Pod::is_waiting) {
            self.retract(uid);
            self.told.remove(uid);
        }
        if !pod.is_some_and(Pod::is_alive) {
            self.condemned.remove(uid);
        }
    }
}

impl Bridge {
    /// Has a pod deleted, because its job is ending.
    pub(super) fn evict(&mut self, uid: &str, job: &PodJob) {
        let errands = &mut self.active.api_queue;
        let Some(pod) = self.cluster.pod(uid).filter(|pod| pod.is_alive() && !errands.is_condemned(uid))
        else {
            return;
        };
        let message =
            format!("berth ends job {}: {}", job.id, job.reason.as_deref().unwrap_or("it was stopped"));
        let eviction = Eviction { is_preemption: job.outcome == Some(job::Outcome::Preempted), message };
        errands.condemned.insert(uid.into(), eviction.clone());
        errands.push(ApiRequest::Evict(pod.id.clone(), eviction));
    }

    pub(super) fn condemn_if_unbound(&mut self, uid: &str, job: &PodJob) {
        if self.cluster.pod(uid).is_some_and(Pod::is_waiting) {
            self.evict(uid, job);
        }
    }

    pub(super) fn next_errand(&mut self) -> Option<ApiRequest> {
        let errands = &mut self.active.api_queue;
        while let Some(uid) = pop_due(&mut errands.retries, self.now) {
            let again = self.cluster.pod(&uid).zip(errands.condemned.get(&uid));
            errands
                .urgent
                .extend(again.map(|(pod, eviction)| ApiRequest::Evict(pod.id.clone(), eviction.clone())));
        }
        while errands.urgent.is_empty()
            && errands.talking < MOST_TALK
            && let Some(uid) = pop_due(&mut errands.due, self.now)
        {
            if let Some((notice, pod)) = errands.notices.remove(&uid).zip(self.cluster.pod(&uid))
                && notice != pod.notice
            {
                errands.told.insert(uid, self.now);
                errands.talking += 1;
                return Some(ApiRequest::Tell { pod: pod.id.clone(), version: pod.version.clone(), notice });
            }
        }
        errands.urgent.pop_front()
    }

    /// They wait for a lull.
    pub(super) fn next_announcement(&mut self) -> Option<ApiRequest> {
        let errands = &mut self.active.api_queue;
        let is_free = errands.talking < MOST_TALK && self.active.bindings.is_idle();
        is_free.then(|| errands.announcements.pop_front())?.inspect(|_| errands.talking += 1)
    }

    pub(super) fn ran(&mut self, errand: ApiRequest, outcome: Outcome) {
        let errands = &mut self.active.api_queue;
        if matches!(errand, ApiRequest::Tell { .. } | ApiRequest::Announce { .. }) {
            errands.talking = errands.talking.saturating_sub(1);
        }
        match (errand, outcome) {
            (ApiRequest::LookUp(PodRef { uid, .. }), found) => {
                errands.looked_for.remove(&uid);
                if found.is_ok_and(|uids| !uids.contains(&uid))
                    && let Some(job) = self.active.job_of(&uid)
                {
                    self.active.departed.insert(uid, PodOutcome::Deleted);
                    self.active.mark([job]);
                }
            }
            (ApiRequest::Evict(pod, _), Err(_)) => _ = errands.retries.insert((self.now + RETRY, pod.uid)),
            (ApiRequest::Tell { pod, notice, .. }, Err(_)) if !errands.notices.contains_key(&pod.uid) => {
                let waiting = self.cluster.pod(&pod.uid).filter(|pod| pod.is_waiting());
                waiting.inspect(|pod| errands.post(pod, notice, self.now + RETRY));
            }
            _ => {}
        }
    }
}

fn pop_due(timers: &mut BTreeSet<(Instant, String)>, now: Instant) -> Option<String> {
    timers.first().filter(|(due, _)| *due <= now)?;
    timers.pop_first().map(|(_, uid)| uid)
}
