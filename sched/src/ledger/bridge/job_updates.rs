//! What the ledger tells the bridge: the jobs that have changed since it last asked, or everything.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::job::{JobId, Outcome, State};
use crate::ledger::records::RequeuePolicy;
use crate::ledger::{Job, Ledger, StateChange};
use crate::pods::Fingerprint;

/// A bridge that is further behind is told everything.
const KEPT: usize = 1 << 16;

/// The jobs of pods that have changed, each with a log index.
#[derive(Debug, Default)]
pub(super) struct ChangedJobs {
    entries: VecDeque<(u64, JobId)>,
    /// It has every change after this index.
    min_index: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobUpdates {
    pub index: u64,
    /// Set if `jobs` has all the active ones, and not only those that have changed.
    pub all: Option<Fingerprints>,
    pub jobs: Vec<PodJob>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Fingerprints {
    pub hosts: BTreeMap<String, Fingerprint>,
    pub foreign_pods: BTreeMap<String, Fingerprint>,
    pub budgets: BTreeMap<String, Fingerprint>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodJob {
    pub id: JobId,
    pub namespace: String,
    pub group: Option<String>,
    pub state: State,
    pub outcome: Option<Outcome>,
    pub reason: Option<String>,
    /// Whether someone canceled it, other than the bridge.
    pub is_canceled: bool,
    pub pods: Vec<PodPlacement>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodPlacement {
    pub uid: String,
    pub name: String,
    pub fingerprints: [Fingerprint; 2],
    /// Until it is released, the node that it is granted. Before the grant, one that is nominated.
    pub node: Option<String>,
}

impl Ledger {
    /// Records the jobs of pods that this entry has changed.
    pub(in crate::ledger) fn keep_journal(&mut self) {
        if self.bridge().is_none() {
            return;
        }
        let changed = self.events.iter().filter_map(|event| match event {
            StateChange::Job(id) | StateChange::Dequeued(id) => Some(*id),
            StateChange::Queued(queued) => Some(queued.attempt.job),
            _ => None,
        });
        let changed: BTreeSet<_> =
            changed.filter(|id| self.job(*id).is_ok_and(|job| job.spec.gang().is_some())).collect();
        let ChangedJobs { entries, min_index: floor } = &mut self.kubernetes.changed_jobs;
        entries.extend(changed.into_iter().map(|id| (self.index, id)));
        for (index, _) in entries.drain(..entries.len().saturating_sub(KEPT)) {
            *floor = index;
        }
    }

    /// Has the bridge told everything again, after a change that the journal does not show.
    pub(in crate::ledger) fn reset_journal(&mut self) {
        self.kubernetes.changed_jobs = ChangedJobs { entries: VecDeque::new(), min_index: self.index };
    }

    pub fn has_news(&self, since: Option<u64>) -> bool {
        let ChangedJobs { entries, min_index: floor } = &self.kubernetes.changed_jobs;
        since < Some(entries.back().map_or(*floor, |(index, _)| *index))
    }

    pub fn job_updates(&self, since: Option<u64>) -> JobUpdates {
        let ChangedJobs { entries, min_index: floor } = &self.kubernetes.changed_jobs;
        let recent = entries.iter().rev().take_while(|(index, _)| Some(*index) > since);
        let changed = BTreeSet::from_iter(recent.map(|(_, id)| *id)).into_iter().map(|id| self.job(id).ok());
        // One that has already expired from history cannot be told of.
        let changed = (since >= Some(*floor)).then(|| changed.collect::<Option<Vec<_>>>()).flatten();
        let all = changed.is_none().then(|| self.fingerprints());
        let jobs = changed.unwrap_or_else(|| self.gangs().map(|(job, _)| job).collect());
        JobUpdates {
            index: self.index,
            all,
            jobs: jobs.into_iter().filter_map(|job| self.pod_job(job)).collect(),
        }
    }

    fn fingerprints(&self) -> Fingerprints {
        Fingerprints {
            hosts: self.hosts().iter().map(|(&node, host)| (self.name(node), host.fingerprint)).collect(),
            foreign_pods: self
                .kubernetes
                .foreign_pods
                .iter()
                .map(|(uid, own)| (uid.clone(), own.fingerprint))
                .collect(),
            budgets: self.budgets().iter().map(|(key, budget)| (key.clone(), budget.fingerprint)).collect(),
        }
    }

    fn pod_job(&self, job: &Job) -> Option<PodJob> {
        let gang = job.spec.gang()?;
        let nodes = self.seating(job).into_iter().chain(std::iter::repeat(None));
        let pods = gang.pods.iter().zip(nodes).map(|(pod, node)| PodPlacement {
            uid: pod.uid.clone(),
            name: pod.name.clone(),
            fingerprints: pod.fingerprints,
            node: node.map(|node| self.name(node)),
        });
        Some(PodJob {
            id: job.id,
            namespace: gang.pods.first()?.info.namespace.clone(),
            group: gang.group.clone(),
            state: job.state,
            outcome: job.outcome,
            reason: job.reason.clone(),
            is_canceled: job.again == RequeuePolicy::Never,
            pods: pods.collect(),
        })
    }
}
