//! The bridge's calls to the ledger. Each call carries the changes from the latest reviews, and its reply
//! brings the jobs that have changed.
//!
//! Nothing is reviewed while a call with changes is in flight, so no change is made twice.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use berth_net::api::bridge::{BridgeSync, BridgeSyncReply};
use berth_net::codec::Format;
use berth_sched::job::{JobId, State};
use berth_sched::ledger::{BridgeUpdate, Fingerprints, PodChange, PodJob, PodOutcome, PodPlacement};

use super::{ActiveState, Bridge, Job, RETRY, TICK, Topic};
use crate::cluster::GroupKey;
use crate::read::{PendingStatus, Pod};

/// The number of changes at which a call is full. Small calls let the first pods be bound while the rest are
/// still being submitted.
const MAX_CHANGES: usize = 500;
/// About the most devices that are tested against a filter for one call, so that the bridge's lease does not
/// run out.
const MAX_EVALUATIONS: usize = 2000;
/// The encoded size of its changes at which a call is full, in bytes.
const MAX_BYTES: usize = 2 << 20;
/// The most jobs whose pending reasons one call asks for.
const MAX_JOBS_TO_EXPLAIN: usize = 500;
/// The least time between two calls that ask for pending reasons.
const EXPLAIN_INTERVAL: Duration = Duration::from_millis(500);

/// What the bridge remembers about its call that is in flight.
pub(super) struct Call {
    sent: Instant,
    /// Whether the call only waits for job updates. Such a call may be dropped in favour of one with work in
    /// it.
    is_idle: bool,
    /// The topic of each change in the call, by position, so that a refusal can be traced to its topic.
    topics: Vec<Topic>,
}

/// The encoded size of a change in bytes; `usize::MAX` if it cannot be encoded.
pub(super) fn size(change: &PodChange) -> usize {
    Format::new("change").size(change).unwrap_or(usize::MAX)
}

impl Bridge {
    /// The next call to make to the ledger, which replaces any call in flight. `None` if there is no call to
    /// make now.
    pub(crate) fn next_sync(&mut self) -> Option<BridgeSync> {
        // A bridge that cannot see Kubernetes stops calling, so that its lease runs out and another bridge
        // can take over.
        if self.are_watches_behind()
            || self.standby_until > Some(self.now)
            || self.call.as_ref().is_some_and(|call| !call.is_idle)
        {
            return None;
        }
        let (topics, changes) = self.review();
        let explain = self.jobs_to_explain();
        let is_idle = changes.is_empty() && explain.is_empty();
        if is_idle && self.call.is_some() {
            return None;
        }
        self.call = Some(Call { sent: self.now, is_idle, topics });
        self.calls += 1;
        let dispatch = BridgeUpdate {
            bridge: self.id,
            number: self.calls,
            user: self.user,
            rack_ssd: self.rack_ssd,
            changes,
        };
        Some(BridgeSync { update: dispatch, since: self.active.last_sync.map(|(index, _)| index), explain })
    }

    /// Reviews stale topics until there are none left or the call is full. Returns the topic of each change,
    /// and the changes.
    fn review(&mut self) -> (Vec<Topic>, Vec<PodChange>) {
        let mut all = Vec::new();
        let mut bytes = 0;
        if std::mem::take(&mut self.cluster.has_new_filter) {
            self.mark_slices();
        }
        self.cluster.devices.evaluations = 0;
        while self.cluster.devices.evaluations < MAX_EVALUATIONS
            && all.len() < MAX_CHANGES
            && bytes < MAX_BYTES
            && let Some(topic) = self.active.stale.pop_first()
        {
            let changes = match &topic {
                Topic::Host(name) => Vec::from_iter(self.review_host(name)),
                Topic::Budget(name) => Vec::from_iter(self.review_budget(name)),
                Topic::ResourceSlice(name) => Vec::from_iter(self.review_resource_slice(name)),
                Topic::Volume(name) => Vec::from_iter(self.review_volume(name)),
                Topic::ForeignPod(uid) => [self.review_foreign_pod(uid), self.review_nominated_pod(uid)]
                    .into_iter()
                    .flatten()
                    .collect(),
                Topic::Job(id) => self.review_job(*id),
                // Groups sort last, so only groups are left. They are reviewed together, to submit them by
                // priority.
                Topic::Group(_) => {
                    self.active.stale.insert(topic);
                    all.extend(self.review_groups(MAX_CHANGES - all.len(), MAX_BYTES - bytes));
                    break;
                }
            };
            bytes += changes.iter().map(size).sum::<usize>();
            all.extend(changes.into_iter().map(|change| (topic.clone(), change)));
        }
        all.into_iter().unzip()
    }

    /// The next batch of pending jobs whose reasons to ask for, going round all of them in turn. It is empty
    /// if the last batch was too recent.
    fn jobs_to_explain(&mut self) -> Vec<JobId> {
        let (due, from) = *self.active.next_explain.get_or_insert((self.now + EXPLAIN_INTERVAL, JobId(0)));
        if self.now < due {
            return Vec::new();
        }
        let waiting = self.active.jobs.range(from..).filter(|(_, job)| job.record.state <= State::Pending);
        let mut waiting = waiting.map(|(id, _)| *id);
        let asked = waiting.by_ref().take(MAX_JOBS_TO_EXPLAIN).collect();
        self.active.next_explain = Some((self.now + EXPLAIN_INTERVAL, waiting.next().unwrap_or(JobId(0))));
        asked
    }

    /// Handles the ledger's reply to the call in flight. `None` means that another bridge is active, so this
    /// one stands by.
    pub(crate) fn receive(&mut self, reply: Option<BridgeSyncReply>) {
        let Some(Call { sent, topics, .. }) = self.call.take() else { return };
        let Some(BridgeSyncReply { refused, job_updates, reasons }) = reply else {
            if self.standby_until.replace(self.now + TICK).is_none() {
                tracing::info!("standing by, since another bridge is active");
            }
            self.active = ActiveState::default();
            return;
        };
        self.standby_until = None;
        if self.active.last_sync.replace((job_updates.index, sent)).is_none() {
            tracing::info!(
                nodes = self.cluster.hosts.len(),
                pods = self.cluster.pods().len(),
                "this bridge is active"
            );
        }
        if std::mem::replace(&mut self.cluster.version, job_updates.version) != job_updates.version {
            self.resolve_pods(|_| true);
            self.active.mark_stale(self.cluster.hosts.keys().cloned().map(Topic::Host));
        }
        if self.cluster.default_queue != job_updates.default_queue {
            self.cluster.default_queue = job_updates.default_queue;
            self.resolve_pods(Pod::is_waiting);
        }
        for (position, why) in refused {
            if let Some(topic) = topics.get(position as usize) {
                self.handle_refusal(topic.clone(), why);
            }
        }
        if let Some(fingerprints) = job_updates.all {
            self.resync(fingerprints, &job_updates.jobs);
        }
        for job in job_updates.jobs {
            self.update_job(job);
        }
        for (id, message) in reasons {
            let Some(job) = self.active.jobs.get(&id) else { continue };
            if job.record.state > State::Pending {
                continue;
            }
            for placement in &job.record.pods {
                if let Some(pod) = self.cluster.pod(&placement.uid) {
                    let pending_status =
                        PendingStatus { message: message.clone(), nominated: placement.node.clone() };
                    self.active.api_queue.update_status(pod, pending_status, self.now);
                }
            }
        }
    }

    /// Schedules another review of a topic whose change the ledger refused. It forgets the fingerprint of a
    /// node or a foreign pod, so that the review sends the object again.
    fn handle_refusal(&mut self, topic: Topic, why: String) {
        let again = self.now + 5 * RETRY;
        let fingerprints = &mut self.active.fingerprints;
        match &topic {
            Topic::Group(key) => {
                self.active.back_off(key.clone(), again, Some(why));
                return self.active.mark_stale([topic]);
            }
            Topic::Host(name) => _ = fingerprints.hosts.remove(name),
            Topic::ForeignPod(uid) => _ = fingerprints.foreign_pods.remove(uid),
            Topic::Budget(_) | Topic::ResourceSlice(_) | Topic::Volume(_) | Topic::Job(_) => {}
        }
        tracing::warn!(?topic, why, "berth refused a change");
        self.active.later.insert((again, topic));
    }

    /// Handles a reply that has the ledger's complete state, as the first reply to a newly active bridge
    /// does. It forgets the jobs that are not listed, and marks every object that either side knows as stale.
    fn resync(&mut self, fingerprints: Fingerprints, jobs: &[PodJob]) {
        let listed = BTreeSet::from_iter(jobs.iter().map(|job| job.id));
        for id in Vec::from_iter(self.active.jobs.keys().copied().filter(|id| !listed.contains(id))) {
            self.forget(id);
        }
        let cluster = &self.cluster;
        let active = &mut self.active;
        active.mark_stale(cluster.hosts.keys().chain(fingerprints.hosts.keys()).cloned().map(Topic::Host));
        active.mark_stale(
            cluster.budgets.keys().chain(fingerprints.budgets.keys()).cloned().map(Topic::Budget),
        );
        active.mark_stale(
            cluster.pods().keys().chain(fingerprints.foreign_pods.keys()).cloned().map(Topic::ForeignPod),
        );
        active.mark_stale(cluster.pods_by_group.keys().cloned().map(Topic::Group));
        active.mark_stale(fingerprints.nominated_pods.keys().cloned().map(Topic::ForeignPod));
        active.mark_stale(fingerprints.slices.keys().filter_map(|key| Topic::of_slice(key)));
        active.fingerprints = fingerprints;
        self.mark_slices();
    }

    /// Stores the ledger's latest record of a job, and marks the job and its pods as stale.
    fn update_job(&mut self, record: PodJob) {
        let id = record.id;
        let (old, mut gone) = self.forget(record.id);
        if record.is_canceled {
            // Delete the unbound pods of a canceled job. They would otherwise be submitted again as a new
            // job.
            for placement in record.pods.iter() {
                self.evict_if_unbound(&placement.uid, &record);
            }
        }
        if record.state == State::Finished {
            return;
        }
        let is_in_job = |placement: &PodPlacement| record.state <= State::Pending || placement.node.is_some();
        for (position, placement) in
            record.pods.iter().enumerate().filter(|(_, placement)| is_in_job(placement))
        {
            self.active.owners.insert(placement.uid.clone(), (id, position));
            if let Some((uid, outcome)) = gone.remove_entry(&placement.uid) {
                self.active.deleted.insert(uid, outcome);
            }
            if record.state > State::Pending {
                self.active.api_queue.cancel_status(&placement.uid);
            }
        }
        self.mark_pods(&record);
        let job = match old {
            Some(old) => Job { record, ..old },
            None => Job {
                record,
                contested: None,
                node_listings: BTreeMap::new(),
                partly_bound_since: None,
                claims_since: None,
                next_review: None,
            },
        };
        self.active.jobs.insert(id, job);
        self.active.mark_stale([Topic::Job(id)]);
    }

    /// Removes a job and its pods' entries. Returns the job, and the outcomes of its pods that are known to
    /// be deleted.
    fn forget(&mut self, id: JobId) -> (Option<Job>, HashMap<String, PodOutcome>) {
        let active = &mut self.active;
        let mut gone = HashMap::new();
        let Some(job) = active.jobs.remove(&id) else { return (None, gone) };
        for placement in &job.record.pods {
            if active.owners.get(&placement.uid).is_some_and(|(owner, _)| *owner == id) {
                active.owners.remove(&placement.uid);
                if let Some((uid, outcome)) = active.deleted.remove_entry(&placement.uid) {
                    gone.insert(uid, outcome);
                }
            }
        }
        self.mark_pods(&job.record);
        (Some(job), gone)
    }

    /// Marks the topics of a job's pods as stale: their groups, and whether each counts as foreign use.
    fn mark_pods(&mut self, job: &PodJob) {
        for pod in job.pods.iter().filter_map(|placement| self.cluster.pod(&placement.uid)) {
            if let Some(key) = GroupKey::of(pod) {
                self.active.mark_stale([Topic::Group(key)]);
            }
            self.active.mark_stale([Topic::ForeignPod(pod.id.uid.clone())]);
        }
    }
}
