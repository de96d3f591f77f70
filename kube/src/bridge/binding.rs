//! Binds granted pods. The API server checks no Binding, so this checks each against all that is known by then.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use berth_sched::job::{JobId, State};
use berth_sched::ledger::{PodJob, PodPlacement};

use super::{Bridge, RETRY, TICK, Topic};
use crate::api::{ApiRequest, Failure, Outcome};
use crate::cluster::{GroupKey, Index, Room};
use crate::read::{Pod, PodRef};

/// Contested room is left to other schedulers until they have been quiet for the first, but at most for the second.
const QUIET: Duration = Duration::from_millis(300);
const LONGEST_DEFERENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Bindings {
    /// Each pod's node, and how far it has got.
    steps: HashMap<String, (String, BindingState)>,
    headed: Index<String>,
    queue: VecDeque<String>,
}

#[derive(Clone, PartialEq)]
enum BindingState {
    Queued,
    Sent,
    /// It may have been bound. It is tried again at that time.
    Doubtful(Instant),
    Refused(String),
}

impl Bindings {
    pub(super) fn is_idle(&self) -> bool {
        self.steps.is_empty()
    }

    pub(super) fn remove(&mut self, uid: &str) {
        self.steps.remove(uid).inspect(|(node, _)| self.headed.remove(node, uid));
    }

    fn step(&self, uid: &str) -> Option<&BindingState> {
        self.steps.get(uid).map(|(_, step)| step)
    }

    fn set(&mut self, uid: &str, node: &str, step: BindingState) {
        self.remove(uid);
        self.headed.insert(node.into(), uid);
        self.steps.insert(uid.into(), (node.into(), step));
    }

    /// Takes back those of a job's pods that have not been sent.
    fn recall(&mut self, job: &PodJob) {
        for seat in &job.pods {
            if self.step(&seat.uid) == Some(&BindingState::Queued) {
                self.remove(&seat.uid);
            }
        }
    }
}

impl Bridge {
    /// Queues a job's unbound pods, by position. Returns those that must give their grants up.
    pub(super) fn plan_bindings(&mut self, job: &PodJob, unbound: &[usize], is_whole: bool) -> Vec<usize> {
        let has_begun = self.has_begun(job);
        let may_go_on = job.state == State::Running && (has_begun || is_whole);
        let mut lost = Vec::new();
        let mut added = Vec::new();
        let mut contested = BTreeSet::new();
        for &position in unbound {
            let seat = &job.pods[position];
            let Some((pod, node)) = self.cluster.pod(&seat.uid).zip(seat.node.as_ref()) else { continue };
            match self.active.bindings.step(&seat.uid).cloned() {
                Some(BindingState::Sent) => continue,
                Some(BindingState::Queued) if may_go_on => continue,
                Some(BindingState::Doubtful(due)) if self.now < due => {
                    self.active.look_again(job.id, due);
                    continue;
                }
                Some(BindingState::Refused(why)) => {
                    let why = format!("Kubernetes refused to bind {}: {why}", seat.name);
                    if let Some(unit) = GroupKey::of(pod) {
                        self.active.snub(unit, self.now + 10 * RETRY, Some(why.clone()));
                    }
                    lost.push(position);
                    continue;
                }
                _ => {}
            }
            let room = self.cluster.room(pod, node, &self.active.bindings.headed);
            if !may_go_on || room == Room::Lacking {
                lost.push(position);
                continue;
            }
            contested.extend((room == Room::Contested).then_some(node));
            self.active.bindings.set(&seat.uid, node, BindingState::Queued);
            added.push(seat.uid.clone());
        }
        if !has_begun && !lost.is_empty() {
            lost = unbound.to_vec();
        } else if self.is_cleared(job.id, contested) {
            self.active.bindings.queue.extend(added);
        } else {
            for uid in added.iter() {
                self.active.bindings.remove(uid);
            }
        }
        for seat in lost.iter().map(|&position| &job.pods[position]) {
            self.active.bindings.remove(&seat.uid);
            // A pause keeps any lasting disagreement with the ledger from spinning.
            let unit = self.cluster.pod(&seat.uid).and_then(GroupKey::of);
            if let Some(unit) = unit.filter(|unit| !self.active.backoff.contains_key(unit)) {
                self.active.snub(unit, self.now + TICK, None);
            }
        }
        lost
    }

    /// Whether any of a job's pods is bound, or may be.
    fn has_begun(&self, job: &PodJob) -> bool {
        job.pods.iter().any(|seat| {
            matches!(
                self.active.bindings.step(&seat.uid),
                Some(BindingState::Sent | BindingState::Doubtful(_))
            ) || self.cluster.pod(&seat.uid).is_some_and(|pod| pod.node.is_some())
        })
    }

    fn can_bind(&self, seat: &PodPlacement) -> bool {
        self.cluster.pod(&seat.uid).zip(seat.node.as_ref()).is_some_and(|(pod, node)| {
            pod.is_waiting() && self.cluster.room(pod, node, &self.active.bindings.headed) != Room::Lacking
        })
    }

    /// Lets other schedulers finish, and then asks Kubernetes itself what is on the contested nodes.
    fn is_cleared(&mut self, id: JobId, contested: BTreeSet<&String>) -> bool {
        let Some(job) = self.active.jobs.get_mut(&id).filter(|_| !contested.is_empty()) else { return true };
        let since = *job.contested.get_or_insert(self.now);
        if self.stirred.is_some_and(|last| self.now < last + QUIET) && self.now < since + LONGEST_DEFERENCE {
            job.surveys.clear();
        } else if contested.iter().all(|node| job.surveys.get(*node) == Some(&true)) {
            return true;
        } else {
            for node in contested {
                job.surveys.entry(node.clone()).or_insert_with(|| {
                    self.active.api_queue.push(ApiRequest::Survey { job: id, node: node.clone() });
                    false
                });
            }
        }
        self.active.look_again(id, self.now + TICK);
        false
    }

    pub(super) fn surveyed(&mut self, id: JobId, node: String, found: Outcome) {
        let Some(job) = self.active.jobs.get_mut(&id) else { return };
        let is_known = |uid: &String| {
            self.cluster.pod(uid).is_some_and(|pod| pod.node.is_some())
                || self.active.bindings.step(uid).is_some()
        };
        if job.surveys.remove(&node).is_some() && found.is_ok_and(|uids| uids.iter().all(is_known)) {
            job.surveys.insert(node, true);
            self.active.mark([Topic::Job(id)]);
        }
    }

    pub(super) fn next_binding(&mut self) -> Option<ApiRequest> {
        loop {
            let uid = self.active.bindings.queue.pop_front()?;
            let Some((node, BindingState::Queued)) = self.active.bindings.steps.get(&uid).cloned() else {
                continue;
            };
            let Some(((job, seat), pod)) = self.active.seat(&uid).zip(self.cluster.pod(&uid)) else {
                self.active.bindings.remove(&uid);
                continue;
            };
            let is_granted = job.state == State::Running && seat.node.as_ref() == Some(&node);
            // The first Binding commits the whole group.
            let at_stake = if self.has_begun(job) { std::slice::from_ref(seat) } else { &job.pods[..] };
            if is_granted && at_stake.iter().all(|seat| self.can_bind(seat)) {
                self.active.bindings.set(&uid, &node, BindingState::Sent);
                return Some(ApiRequest::Bind { pod: pod.id.clone(), node });
            }
            // The whole job is checked again.
            let job = job.clone();
            self.active.bindings.recall(&job);
            self.active.mark([Topic::Job(job.id)]);
        }
    }

    pub(super) fn bound(&mut self, id: PodRef, node: String, outcome: Outcome) {
        let step = match outcome {
            Ok(_) => {
                if let Some(pod) = self.cluster.pod(&id.uid).filter(|pod| pod.node.is_none()) {
                    self.see_pod(&id.uid, Some(Box::new(Pod { node: Some(node.clone()), ..pod.clone() })));
                }
                return self.active.api_queue.announce(id, node);
            }
            Err(Failure::Refused(why)) => BindingState::Refused(why),
            Err(_) => BindingState::Doubtful(self.now + RETRY),
        };
        if self.active.bindings.step(&id.uid) == Some(&BindingState::Sent) {
            match self.active.seat(&id.uid) {
                Some(_) => self.active.bindings.set(&id.uid, &node, step),
                None => self.active.bindings.remove(&id.uid),
            }
            self.active.mark(self.active.job_of(&id.uid));
        }
    }
}
