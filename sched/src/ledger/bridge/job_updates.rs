//! What the ledger sends to the Kubernetes bridge: the gangs that have changed since the bridge last asked,
//! or the whole state if the bridge is too far behind.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::job::{JobId, Outcome, State};
use crate::ledger::records::RequeuePolicy;
use crate::ledger::{Job, Ledger, StateChange};
use crate::pods::{ClaimGrant, Fingerprint};
use crate::version::{ShownSince, Version};

/// How many changes to gangs are remembered. A bridge that is further behind gets the whole state.
const MAX_KEPT: usize = 1 << 16;

/// A list of recent changes to gangs. It is not stored in snapshots.
#[derive(Debug, Default)]
pub(super) struct ChangedJobs {
    /// The log index and the job of each change, oldest first.
    entries: VecDeque<(u64, JobId)>,
    /// `entries` has every change after this log index.
    min_index: u64,
}

/// The ledger's answer to a bridge that asks what has changed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobUpdates {
    /// The log index that this answer reflects. The bridge passes it with its next request.
    pub index: u64,
    /// Set if this is the whole state, in which case `jobs` has all active gangs and not only the changed
    /// ones.
    pub all: Option<Fingerprints>,
    pub jobs: Vec<PodJob>,
    /// The cluster's format version, which decides what the bridge may send.
    #[serde(with = "ShownSince::<2>")]
    pub version: Version,
    /// The queue for the gangs that name none.
    #[serde(with = "ShownSince::<2>")]
    pub default_queue: Option<String>,
}

/// A fingerprint of each Kubernetes object that the ledger has, so that the bridge can send only those that
/// differ.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Fingerprints {
    pub hosts: BTreeMap<String, Fingerprint>,
    pub foreign_pods: BTreeMap<String, Fingerprint>,
    pub budgets: BTreeMap<String, Fingerprint>,
    #[serde(with = "ShownSince::<2>")]
    pub slices: BTreeMap<String, Fingerprint>,
    #[serde(with = "ShownSince::<2>")]
    pub nominated_pods: BTreeMap<String, Fingerprint>,
}

/// A gang's job, as the bridge sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodJob {
    pub id: JobId,
    pub namespace: String,
    pub group: Option<String>,
    pub state: State,
    pub outcome: Option<Outcome>,
    pub reason: Option<String>,
    /// Whether someone other than the bridge canceled the job.
    pub is_canceled: bool,
    pub pods: Vec<PodPlacement>,
    /// What the job has been granted for its claims, in the order of their UIDs.
    #[serde(with = "ShownSince::<2>")]
    pub claims: Vec<ClaimGrant>,
}

/// One pod of a [`PodJob`], and where it is placed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodPlacement {
    pub uid: String,
    pub name: String,
    /// The fingerprints that the pod was submitted with.
    pub fingerprints: [Fingerprint; 2],
    /// The node that the pod is granted, or is nominated for while its job preempts others. `None` before
    /// that, and once the pod has been released.
    pub node: Option<String>,
}

impl Ledger {
    /// Remembers which gangs the current entry has changed. It does nothing unless the cluster has a bridge.
    pub(in crate::ledger) fn record_changed_gangs(&mut self) {
        if self.bridge().is_none() {
            return;
        }
        let changed = self.changes.iter().filter_map(|event| match event {
            StateChange::Job(id) | StateChange::Dequeued(id) => Some(*id),
            StateChange::Queued(queued) => Some(queued.attempt.job),
            _ => None,
        });
        let changed: BTreeSet<_> =
            changed.filter(|id| self.job(*id).is_ok_and(|job| job.spec.gang().is_some())).collect();
        let ChangedJobs { entries, min_index } = &mut self.kubernetes.changed_jobs;
        entries.extend(changed.into_iter().map(|id| (self.index, id)));
        for (index, _) in entries.drain(..entries.len().saturating_sub(MAX_KEPT)) {
            *min_index = index;
        }
    }

    /// Makes the bridge fetch the whole state again, after a change that the list of changed gangs cannot
    /// show.
    pub(in crate::ledger) fn reset_changed_gangs(&mut self) {
        self.kubernetes.changed_jobs = ChangedJobs { entries: VecDeque::new(), min_index: self.index };
    }

    /// Whether [`Ledger::job_updates`] has anything for a bridge that is up to date as of log index `since`.
    pub fn has_job_updates(&self, since: Option<u64>) -> bool {
        let ChangedJobs { entries, min_index } = &self.kubernetes.changed_jobs;
        since < Some(entries.back().map_or(*min_index, |(index, _)| *index))
    }

    /// The gangs that have changed after log index `since`. It returns the whole state if `since` is `None`,
    /// or if the changes since then are no longer all known.
    pub fn job_updates(&self, since: Option<u64>) -> JobUpdates {
        let (jobs, all) = match self.gangs_changed_since(since) {
            Some(changed) => (changed, None),
            None => (self.gangs().map(|(job, _)| job).collect(), Some(self.fingerprints())),
        };
        JobUpdates {
            index: self.index,
            version: self.version,
            default_queue: Some(self.queues.default.clone()),
            all,
            jobs: jobs.into_iter().filter_map(|job| self.pod_job(job)).collect(),
        }
    }

    /// The gangs that have changed after log index `since`, or `None` if the list would be incomplete: the
    /// changes are no longer remembered, or a changed job has expired from the history.
    fn gangs_changed_since(&self, since: Option<u64>) -> Option<Vec<&Job>> {
        let ChangedJobs { entries, min_index } = &self.kubernetes.changed_jobs;
        let since = since.filter(|since| since >= min_index)?;
        let recent = entries.iter().rev().take_while(|(index, _)| *index > since);
        let ids = BTreeSet::from_iter(recent.map(|(_, id)| *id));
        ids.into_iter().map(|id| self.job(id).ok()).collect()
    }

    fn fingerprints(&self) -> Fingerprints {
        Fingerprints {
            hosts: self.hosts().iter().map(|(&node, host)| (self.name(node), host.fingerprint)).collect(),
            foreign_pods: self
                .kubernetes
                .foreign_pods
                .iter()
                .map(|(uid, pod)| (uid.clone(), pod.fingerprint))
                .collect(),
            budgets: self.budgets().iter().map(|(key, budget)| (key.clone(), budget.fingerprint)).collect(),
            slices: self.slices().iter().map(|(key, slice)| (key.clone(), slice.fingerprint)).collect(),
            nominated_pods: self
                .kubernetes
                .nominated_pods
                .iter()
                .map(|(uid, nominated)| (uid.clone(), nominated.pod.fingerprint))
                .collect(),
        }
    }

    fn pod_job(&self, job: &Job) -> Option<PodJob> {
        let gang = job.spec.gang()?;
        let nodes = self.pod_nodes(job).into_iter().chain(std::iter::repeat(None));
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
            is_canceled: job.requeue_policy == RequeuePolicy::Never,
            pods: pods.collect(),
            claims: self.claims_of(job).to_vec(),
        })
    }
}
