//! Makes jobs of the pods that are in none.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use berth_sched::job::{JobId, State};
use berth_sched::ledger::PodChange;
use berth_sched::pods;
use berth_sched::pods::{Fingerprint, Gang};

use super::{Bridge, RETRY, Topic, ledger_sync};
use crate::cluster::GroupKey;
use crate::read::{GROUP_SIZE, Notice, Pod, SchedulingSpec, Unschedulable, fingerprint};

/// It must fit one entry of the log.
const LARGEST_GANG: usize = 8 << 20;

/// A unit's pods that have not ended, by what has become of them.
#[derive(Default)]
pub(super) struct PodsByState<'a> {
    /// Bound or granted.
    pub(super) placed: usize,
    /// Each one's job.
    queued: Vec<JobId>,
    /// In no job, oldest first.
    loose: Vec<(&'a Pod, &'a SchedulingSpec)>,
    flawed: Vec<(&'a Pod, &'a String)>,
    pub(super) size: Option<usize>,
}

impl Bridge {
    /// Submits the most important of all that is ready. The rest stays stale.
    pub(super) fn review_units(&mut self, most: usize, most_bytes: usize) -> Vec<(Topic, PodChange)> {
        let mut ready = Vec::new();
        let mut changes = Vec::new();
        let mut bytes = 0;
        for topic in std::mem::take(&mut self.active.stale) {
            let Topic::Unit(unit) = topic else { continue };
            let (gangs, stragglers) = self.review_unit(&unit);
            ready.extend(gangs.into_iter().map(|(gang, queue)| (unit.clone(), gang, queue)));
            let withdraw = |job| PodChange::Withdraw { job, reason: "its pods wait in a new group".into() };
            changes.extend(stragglers.into_iter().map(|job| (Topic::Job(job), withdraw(job))));
        }
        ready.sort_by_cached_key(|(_, gang, _)| {
            (
                Reverse(gang.priority),
                gang.created,
                gang.group.clone().or_else(|| Some(gang.pods.first()?.name.clone())),
            )
        });
        for (unit, gang, queue) in ready {
            if changes.len() >= most || bytes >= most_bytes {
                self.active.mark([Topic::Unit(unit)]);
                continue;
            }
            let change = PodChange::Submit { gang, queue };
            if let size @ ..=LARGEST_GANG = ledger_sync::size(&change) {
                bytes += size;
                changes.push((Topic::Unit(unit), change));
            } else {
                let why = format!("its group takes over {} MiB to describe; split it", LARGEST_GANG >> 20);
                self.active.snub(unit.clone(), self.now + 60 * RETRY, Some(why));
                self.active.mark([Topic::Unit(unit)]);
            }
        }
        changes
    }

    /// Gives each new job with its queue, and those to withdraw. It tells the other loose pods why they wait.
    fn review_unit(&mut self, unit: &GroupKey) -> (Vec<(Gang, Option<String>)>, BTreeSet<JobId>) {
        if self.active.backoff.get(unit).is_some_and(|(until, _)| *until <= self.now) {
            self.active.backoff.remove(unit);
        }
        let by_state = self.muster(unit);
        let (taken, each, why) = match self.active.backoff.get(unit) {
            Some((_, reason)) => (0, 1, reason.clone()),
            None => by_state.divide(),
        };
        let (taken, left) = by_state.loose.split_at(taken);
        let gangs = taken.chunks(each).map(|pods| self.gang(unit, pods)).collect();
        let stragglers = by_state.stragglers();
        let notices = left.iter().filter_map(|(pod, _)| Some((*pod, why.as_ref()?))).chain(by_state.flawed);
        for (uid, message) in Vec::from_iter(notices.map(|(pod, why)| (pod.id.uid.clone(), why.clone()))) {
            let notice = Notice { message, nominated: None };
            self.cluster.pod(&uid).inspect(|pod| self.active.api_queue.post(pod, notice, self.now));
        }
        (gangs, stragglers)
    }

    pub(super) fn muster(&self, unit: &GroupKey) -> PodsByState<'_> {
        let mut by_state = PodsByState::default();
        let pods = self.cluster.members.of(unit).filter_map(|uid| self.cluster.pod(uid));
        for pod in pods.filter(|pod| pod.is_alive() && !self.active.api_queue.is_condemned(&pod.id.uid)) {
            let Some(own) = &pod.own else { continue };
            by_state.size = by_state.size.max(self.size_for(pod));
            let job = self.active.seat(&pod.id.uid).map(|(job, _)| job);
            match (job.map(|job| job.state), &own.hindrance) {
                (Some(State::Completing), _) => {}
                (Some(State::Running), _) => by_state.placed += 1,
                _ if pod.node.is_some() => by_state.placed += 1,
                (Some(_), _) => by_state.queued.extend(job.map(|job| job.id)),
                (None, None) => by_state.loose.push((pod, own)),
                (None, Some(Unschedulable::Flaw(why))) => by_state.flawed.push((pod, why)),
                (None, Some(Unschedulable::Gated)) => {}
            }
        }
        by_state.loose.sort_by_key(|&(pod, own)| (own.created, &pod.id.name));
        by_state
    }

    /// How many pods must start together, if that is known.
    fn size_for(&self, pod: &Pod) -> Option<usize> {
        match GroupKey::of(pod)? {
            GroupKey::Group(name) => {
                self.cluster.groups.get(&name).map(|own| own.size).or(pod.own.as_ref()?.group_size)
            }
            GroupKey::Lone(_) => Some(1),
        }
    }

    pub(super) fn stamps_of(&self, pod: &Pod) -> [Fingerprint; 2] {
        let traits = fingerprint(&pod.info);
        [traits, fingerprint((traits, &pod.own, self.size_for(pod)))]
    }

    fn gang(&self, unit: &GroupKey, members: &[(&Pod, &SchedulingSpec)]) -> (Gang, Option<String>) {
        let member = |(pod, own): &(&Pod, &SchedulingSpec)| pods::Pod {
            uid: pod.id.uid.clone(),
            name: pod.id.name.clone(),
            info: pod.info.clone(),
            constraints: own.constraints.clone(),
            fingerprints: self.stamps_of(pod),
        };
        let all = || members.iter().map(|(_, own)| *own);
        let group = if let GroupKey::Group(name) = unit { self.cluster.groups.get(name) } else { None };
        let gang = Gang {
            group: all().find_map(|own| own.group.clone()),
            // One member cannot lend its rights to the others.
            priority: all().map(|own| own.priority).min().unwrap_or_default(),
            may_preempt: all().all(|own| own.may_preempt),
            created: group.map(|own| own.created).or(all().map(|own| own.created).min()).unwrap_or_default(),
            grace: all().map(|own| own.grace).max().unwrap_or_default(),
            pods: members.iter().map(member).collect(),
        };
        (gang, all().find_map(|own| own.queue.clone()))
    }
}

impl PodsByState<'_> {
    /// Jobs of pods that outlasted their group in the queue, once newcomers can make a new one with them.
    fn stragglers(&self) -> BTreeSet<JobId> {
        let queued = self.queued.len();
        let can_regroup = |size| self.placed == 0 && queued < size && size <= queued + self.loose.len();
        self.queued.iter().copied().filter(|_| self.size.is_some_and(can_regroup)).collect()
    }

    /// How many loose pods to submit, how many to a job, and why the others wait.
    fn divide(&self) -> (usize, usize, Option<String>) {
        let placed = self.placed;
        let queued = self.queued.len();
        let loose = self.loose.len();
        let Some(size) = self.size else {
            return (
                0,
                1,
                Some(format!("its group has no size; create its PodGroup, or give the label {GROUP_SIZE}")),
            );
        };
        let taken = match (placed, queued) {
            _ if placed >= size => return (loose, 1, None),
            (0, 0) if loose < size => {
                return (
                    0,
                    1,
                    Some(format!("waiting for its group: {loose} of {size} pods are ready to be placed")),
                );
            }
            (0, 1..) => 0,
            // These start a group, or fill the gaps in one that runs.
            _ => loose.min(size.saturating_sub(placed + queued)),
        };
        (taken, taken.max(1), Some(format!("waiting for the first {size} pods of its group to be placed")))
    }
}
