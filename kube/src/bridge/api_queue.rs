//! Every request but a Binding: evictions, questions, and what users are told.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use berth_sched::job;
use berth_sched::ledger::{Fate, PodJob};

use super::{Bridge, RETRY};
use crate::api::{Act, Outcome, Sentence};
use crate::read::{Notice, Pod, PodRef};

/// Most waits are over before this, and not worth a write.
const FIRST_NOTICE: Duration = Duration::from_millis(300);
/// Between two notices to one pod, since the counts in a reason keep changing.
const NEXT_NOTICE: Duration = Duration::from_secs(3);
/// Notices and announcements at once. They leave the API server's time to Bindings.
const MOST_TALK: usize = 4;
const MOST_ANNOUNCEMENTS: usize = 10_000;

#[derive(Default)]
pub(super) struct Errands {
    urgent: VecDeque<Act>,
    /// Evictions that are tried again at some time.
    retries: BTreeSet<(Instant, String)>,
    condemned: HashMap<String, Sentence>,
    looked_for: HashSet<String>,
    notices: HashMap<String, Notice>,
    due: BTreeSet<(Instant, String)>,
    /// When each waiting pod was last told.
    told: HashMap<String, Instant>,
    announcements: VecDeque<Act>,
    talking: usize,
}

impl Errands {
    pub(super) fn push(&mut self, act: Act) {
        self.urgent.push_back(act);
    }

    pub(super) fn look_up(&mut self, pod: PodRef) {
        if self.looked_for.insert(pod.uid.clone()) {
            self.push(Act::LookUp(pod));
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
            self.announcements.push_back(Act::Announce { pod, node });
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
    pub(super) fn condemn(&mut self, uid: &str, job: &PodJob) {
        let errands = &mut self.duty.errands;
        let Some(pod) = self.cluster.pod(uid).filter(|pod| pod.is_alive() && !errands.is_condemned(uid))
        else {
            return;
        };
        let message =
            format!("berth ends job {}: {}", job.id, job.reason.as_deref().unwrap_or("it was stopped"));
        let sentence = Sentence { is_preemption: job.outcome == Some(job::Outcome::Preempted), message };
        errands.condemned.insert(uid.into(), sentence.clone());
        errands.push(Act::Evict(pod.id.clone(), sentence));
    }

    pub(super) fn condemn_if_unbound(&mut self, uid: &str, job: &PodJob) {
        if self.cluster.pod(uid).is_some_and(Pod::is_waiting) {
            self.condemn(uid, job);
        }
    }

    pub(super) fn next_errand(&mut self) -> Option<Act> {
        let errands = &mut self.duty.errands;
        while let Some(uid) = pop_due(&mut errands.retries, self.now) {
            let again = self.cluster.pod(&uid).zip(errands.condemned.get(&uid));
            errands.urgent.extend(again.map(|(pod, sentence)| Act::Evict(pod.id.clone(), sentence.clone())));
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
                return Some(Act::Tell { pod: pod.id.clone(), version: pod.version.clone(), notice });
            }
        }
        errands.urgent.pop_front()
    }

    /// They wait for a lull.
    pub(super) fn next_announcement(&mut self) -> Option<Act> {
        let errands = &mut self.duty.errands;
        let is_free = errands.talking < MOST_TALK && self.duty.bindings.is_idle();
        is_free.then(|| errands.announcements.pop_front())?.inspect(|_| errands.talking += 1)
    }

    pub(super) fn ran(&mut self, errand: Act, outcome: Outcome) {
        let errands = &mut self.duty.errands;
        if matches!(errand, Act::Tell { .. } | Act::Announce { .. }) {
            errands.talking = errands.talking.saturating_sub(1);
        }
        match (errand, outcome) {
            (Act::LookUp(PodRef { uid, .. }), found) => {
                errands.looked_for.remove(&uid);
                if found.is_ok_and(|uids| !uids.contains(&uid))
                    && let Some(job) = self.duty.job_of(&uid)
                {
                    self.duty.departed.insert(uid, Fate::Deleted);
                    self.duty.mark([job]);
                }
            }
            (Act::Evict(pod, _), Err(_)) => _ = errands.retries.insert((self.now + RETRY, pod.uid)),
            (Act::Tell { pod, notice, .. }, Err(_)) if !errands.notices.contains_key(&pod.uid) => {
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
