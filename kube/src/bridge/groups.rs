//! Submits waiting pods to the ledger as jobs.
//!
//! A lone pod becomes one job. The first `size` pods of a PodGroup become one job, once that many exist. When
//! that many are placed, each further pod becomes a job of its own.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use berth_sched::job::{JobId, State};
use berth_sched::ledger::PodChange;
use berth_sched::pods;
use berth_sched::pods::{Fingerprint, Gang, Mapping};

use super::{Bridge, RETRY, Topic, ledger_sync};
use crate::cluster::GroupKey;
use crate::read::{
    ACCOUNT, GROUP_SIZE, PendingStatus, Pod, QUEUE, SAME, SchedulingSpec, Unschedulable, fingerprint,
};

/// The largest size of one submitted gang, in encoded bytes. A gang must fit in one entry of the Raft log.
const MAX_GANG_BYTES: usize = 8 << 20;

/// The live pods of one PodGroup, or one lone pod, sorted by how far they have got.
#[derive(Default)]
pub(super) struct PodsByState<'a> {
    /// How many pods are bound or granted.
    pub(super) placed: usize,
    /// For each pod that is in a pending job, that job's id.
    queued: Vec<JobId>,
    /// The pods that can be scheduled but are in no job, oldest first.
    unsubmitted: Vec<(&'a Pod, &'a SchedulingSpec)>,
    /// The pods that cannot be scheduled as they are, each with the reason.
    invalid: Vec<(&'a Pod, &'a String)>,
    /// How many pods must start together; `None` if nothing gives the PodGroup a size.
    pub(super) size: Option<usize>,
}

impl Bridge {
    /// Reviews every stale PodGroup and lone pod, and submits the gangs that are ready, by priority and then
    /// by age. Those beyond the limits on changes and bytes stay stale for the next call.
    pub(super) fn review_groups(&mut self, max_changes: usize, max_bytes: usize) -> Vec<(Topic, PodChange)> {
        let mut ready = Vec::new();
        let mut changes = Vec::new();
        let mut bytes = 0;
        for topic in std::mem::take(&mut self.active.stale) {
            let Topic::Group(key) = topic else { continue };
            let (gangs, jobs_to_regroup) = self.review_group(&key);
            ready.extend(gangs.into_iter().map(|(gang, queue)| (key.clone(), gang, queue)));
            let withdraw = |job| PodChange::Withdraw { job, reason: "its pods wait in a new group".into() };
            changes.extend(jobs_to_regroup.into_iter().map(|job| (Topic::Job(job), withdraw(job))));
        }
        ready.sort_by_cached_key(|(_, gang, _)| {
            let name = gang.group.clone().or_else(|| Some(gang.pods.first()?.name.clone()));
            (Reverse(gang.priority), gang.created, name)
        });
        for (key, gang, queue) in ready {
            if changes.len() >= max_changes || bytes >= max_bytes {
                self.active.mark_stale([Topic::Group(key)]);
                continue;
            }
            let change = PodChange::Submit { gang, queue };
            let size = ledger_sync::size(&change);
            if size <= MAX_GANG_BYTES {
                bytes += size;
                changes.push((Topic::Group(key), change));
            } else {
                let why = format!("its group takes over {} MiB to describe; split it", MAX_GANG_BYTES >> 20);
                self.active.back_off(key.clone(), self.now + 60 * RETRY, Some(why));
                self.active.mark_stale([Topic::Group(key)]);
            }
        }
        changes
    }

    /// Reviews one PodGroup or lone pod. Returns the gangs to submit, each with its queue, and the jobs to
    /// withdraw. Pods that are not submitted get a status that says why.
    fn review_group(&mut self, key: &GroupKey) -> (Vec<(Gang, Option<String>)>, BTreeSet<JobId>) {
        if self.active.backoff.get(key).is_some_and(|(until, _)| *until <= self.now) {
            self.active.backoff.remove(key);
        }
        self.deallocate(key);

        let by_state = self.pods_by_state(key);
        let Division { to_submit, gang_size, why_waiting } = match self.active.backoff.get(key) {
            Some((_, reason)) => Division::none(reason.clone()),
            None => by_state.divide(),
        };
        let (submitted, left) = by_state.unsubmitted.split_at(to_submit);
        let gangs = submitted.chunks(gang_size).map(|pods| self.gang(key, pods)).collect();
        let jobs_to_regroup = by_state.jobs_to_regroup();
        let waiting = left.iter().filter_map(|(pod, _)| Some((*pod, why_waiting.as_ref()?)));
        let messages: Vec<_> =
            waiting.chain(by_state.invalid).map(|(pod, why)| (pod.id.uid.clone(), why.clone())).collect();
        for (uid, message) in messages {
            if let Some(pod) = self.cluster.pod(&uid) {
                self.active.api_queue.update_status(
                    pod,
                    PendingStatus { message, nominated: None },
                    self.now,
                );
            }
        }
        (gangs, jobs_to_regroup)
    }

    /// Sorts the pods of a PodGroup, or a lone pod, by state. Pods that have ended or are being deleted are
    /// left out.
    pub(super) fn pods_by_state(&self, key: &GroupKey) -> PodsByState<'_> {
        let mut by_state = PodsByState::default();
        let pods = self.cluster.pods_by_group.of(key).filter_map(|uid| self.cluster.pod(uid));
        for pod in pods.filter(|pod| pod.is_alive() && !self.active.api_queue.is_evicting(&pod.id.uid)) {
            let Some(spec) = &pod.scheduling else { continue };
            by_state.size = by_state.size.max(self.size_for(pod));
            let job = self.active.placement_of(&pod.id.uid).map(|(job, _)| (job.id, job.state));
            match (job, &spec.unschedulable) {
                (Some((_, State::Completing)), _) => {}
                (Some((_, State::Running)), _) => by_state.placed += 1,
                _ if pod.node.is_some() => by_state.placed += 1,
                (Some((id, _)), _) => by_state.queued.push(id),
                (None, _) if self.abandoned_claims(pod).next().is_some() => {}
                (None, None) => by_state.unsubmitted.push((pod, spec)),
                (None, Some(Unschedulable::Invalid(why))) => by_state.invalid.push((pod, why)),
                (None, Some(Unschedulable::Gated)) => {}
            }
        }
        by_state.unsubmitted.sort_by_key(|&(pod, spec)| (spec.created, &pod.id.name));
        by_state
    }

    /// How many pods must start together with this one, counting itself. The PodGroup object decides, or else
    /// the pod's label; `None` if neither does.
    fn size_for(&self, pod: &Pod) -> Option<usize> {
        match GroupKey::of(pod)? {
            GroupKey::Group(name) => {
                self.cluster.groups.get(&name).map(|group| group.size).or(pod.scheduling.as_ref()?.group_size)
            }
            GroupKey::Lone(_) => Some(1),
        }
    }

    /// The two fingerprints that the ledger stores for a submitted pod: of its `info` alone, and of
    /// everything that it is submitted with.
    pub(super) fn fingerprints_of(&self, pod: &Pod) -> [Fingerprint; 2] {
        let of_info = fingerprint(&pod.info);
        [of_info, fingerprint((of_info, &pod.scheduling, self.size_for(pod)))]
    }

    /// Builds the gang of some pods, and returns it with the first queue that one of them names, or else the
    /// first of their namespace's.
    fn gang(&self, key: &GroupKey, pods: &[(&Pod, &SchedulingSpec)]) -> (Gang, Option<String>) {
        let for_ledger = |(pod, spec): &(&Pod, &SchedulingSpec)| pods::Pod {
            uid: pod.id.uid.clone(),
            name: pod.id.name.clone(),
            info: pod.info.clone(),
            constraints: spec.constraints.clone(),
            fingerprints: self.fingerprints_of(pod),
            claims: spec.claims.clone(),
        };
        let all = || pods.iter().map(|(_, spec)| *spec);
        let group = if let GroupKey::Group(name) = key { self.cluster.groups.get(name) } else { None };
        let namespace = all().find_map(|spec| spec.mapping.as_deref());
        let mapping = namespace.map(|namespace| Mapping {
            user: namespace.user.map(|user| user.0),
            account: all().find_map(|spec| spec.account.as_ref()).or(namespace.accounts.first()).cloned(),
            deadline: all().map(|spec| spec.deadline).reduce(|one, other| Some(one?.max(other?))).flatten(),
        });
        let queue = all()
            .find_map(|spec| spec.queue.as_ref())
            .or(namespace.and_then(|namespace| namespace.queues.first()));
        let gang = Gang {
            mapping,
            same: all().find_map(|spec| spec.same.clone()),
            group: all().find_map(|spec| spec.group.clone()),
            // The gang gets the least that any of its pods is allowed, so that one pod cannot lend its
            // priority or its right to preempt to the others.
            priority: all().map(|spec| spec.priority).min().unwrap_or_default(),
            may_preempt: all().all(|spec| spec.may_preempt),
            created: group
                .map(|group| group.created)
                .or(all().map(|spec| spec.created).min())
                .unwrap_or_default(),
            grace: all().map(|spec| spec.grace).max().unwrap_or_default(),
            pods: pods.iter().map(for_ledger).collect(),
        };
        (gang, queue.cloned())
    }
}

/// How to divide a group's unsubmitted pods into jobs.
struct Division {
    /// How many of the pods to submit, starting with the oldest.
    to_submit: usize,
    /// How many pods go into each job. It is at least 1.
    gang_size: usize,
    /// Why the other pods wait; `None` leaves their status as it is.
    why_waiting: Option<String>,
}

impl Division {
    /// Submits no pod.
    fn none(why_waiting: Option<String>) -> Self {
        Self { to_submit: 0, gang_size: 1, why_waiting }
    }
}

impl PodsByState<'_> {
    /// The pending jobs to withdraw, so that their pods can form a new gang with newer pods. That happens
    /// when none of the group is placed, and the queued pods are too few alone but enough with the
    /// unsubmitted ones.
    fn jobs_to_regroup(&self) -> BTreeSet<JobId> {
        let queued = self.queued.len();
        let can_regroup = |size| self.placed == 0 && queued < size && size <= queued + self.unsubmitted.len();
        if self.size.is_some_and(can_regroup) {
            self.queued.iter().copied().collect()
        } else {
            BTreeSet::new()
        }
    }

    /// An annotation that applies to a whole group, and for which the unsubmitted pods have different values.
    fn disagreement(&self) -> Option<&'static str> {
        let differs = |value: fn(&SchedulingSpec) -> &Option<String>| {
            BTreeSet::from_iter(self.unsubmitted.iter().filter_map(|(_, spec)| value(spec).as_ref())).len()
                > 1
        };
        let all = [
            (QUEUE, differs(|spec| &spec.queue)),
            (ACCOUNT, differs(|spec| &spec.account)),
            (SAME, differs(|spec| &spec.same)),
        ];
        all.into_iter().find(|(_, differs)| *differs).map(|(annotation, _)| annotation)
    }

    /// Decides which of the unsubmitted pods to submit now.
    fn divide(&self) -> Division {
        let placed = self.placed;
        let queued = self.queued.len();
        let unsubmitted = self.unsubmitted.len();
        let Some(size) = self.size else {
            let why = format!("its group has no size; create its PodGroup, or give the label {GROUP_SIZE}");
            return Division::none(Some(why));
        };
        if let Some(annotation) = self.disagreement() {
            return Division::none(Some(format!(
                "the pods of its group have different values for {annotation}"
            )));
        }
        if placed >= size {
            return Division { to_submit: unsubmitted, gang_size: 1, why_waiting: None };
        }
        let to_submit = match (placed, queued) {
            (0, 0) if unsubmitted < size => {
                let why =
                    format!("waiting for its group: {unsubmitted} of {size} pods are ready to be placed");
                return Division::none(Some(why));
            }
            (0, 1..) => 0,
            // These pods start the group, or fill the gaps in a group that is partly placed.
            _ => unsubmitted.min(size.saturating_sub(placed + queued)),
        };
        let why = format!("waiting for the first {size} pods of its group to be placed");
        Division { to_submit, gang_size: to_submit.max(1), why_waiting: Some(why) }
    }
}
