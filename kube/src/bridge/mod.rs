//! Decides what to tell the ledger and what to ask of Kubernetes. It does no I/O, and is told the time.
//!
//! News marks things as stale. A review compares each stale thing on both sides, and so is safe to repeat.

mod api_queue;
mod binding;
mod groups;
mod jobs;
mod ledger_sync;
mod node_sync;
#[cfg(test)]
mod tests;
mod watch_events;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use berth_net::api::bridge::BridgeSync;
use berth_sched::job::{JobId, Uid};
use berth_sched::ledger::{Fingerprints, PodJob, PodOutcome, PodPlacement};
use uuid::Uuid;

use self::api_queue::ApiQueue;
use self::binding::Bindings;
use self::ledger_sync::Call;
use crate::Options;
use crate::api::{ApiRequest, Failure, Outcome};
use crate::cluster::{Cluster, GroupKey};
use crate::watch::Kind;

pub(crate) const TICK: Duration = Duration::from_millis(100);
/// How soon something that was refused, or has failed, is tried again.
const RETRY: Duration = Duration::from_secs(1);

pub(crate) struct Bridge {
    id: Uuid,
    user: Uid,
    rack_ssd: u64,
    now: Instant,
    cluster: Cluster,
    unlisted: BTreeSet<Kind>,
    /// Until then the watches may be behind.
    blind_until: Instant,
    /// When another scheduler last had cause to bind a pod.
    stirred: Option<Instant>,
    call: Option<Call>,
    calls: u64,
    next_bid: Option<Instant>,
    /// All that it knows only while it is the active bridge.
    active: ActiveState,
}

#[derive(Default)]
struct ActiveState {
    /// The index of the last news, and when that was asked for.
    briefed: Option<(u64, Instant)>,
    fingerprints: Fingerprints,
    jobs: BTreeMap<JobId, Job>,
    /// The job and position of each pod that waits in a job or holds a share of one.
    owners: HashMap<String, (JobId, usize)>,
    /// Those of them that are known to have gone.
    departed: HashMap<String, PodOutcome>,
    stale: BTreeSet<Topic>,
    later: BTreeSet<(Instant, Topic)>,
    /// Units that may not be submitted until some time, with any reason to show.
    backoff: HashMap<GroupKey, (Instant, Option<String>)>,
    /// When reasons are next asked for, and from which job on.
    next_questions: Option<(Instant, JobId)>,
    bindings: Bindings,
    api_queue: ApiQueue,
}

/// They are reviewed in this order, so the ledger knows what is taken before it has anything to place.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Topic {
    Host(String),
    Budget(String),
    Resident(String),
    Job(JobId),
    Unit(GroupKey),
}

struct Job {
    record: PodJob,
    /// When its room was first found contested, and the nodes that have since been asked about, or answered for.
    contested: Option<Instant>,
    surveys: BTreeMap<String, bool>,
    /// When it was first found bound only in part, with no grant for the rest.
    torn: Option<Instant>,
    /// Its one place in [`ActiveState::later`].
    next_look: Option<Instant>,
}

impl Bridge {
    pub(crate) fn new(options: &Options, now: Instant) -> Self {
        Self {
            id: Uuid::new_v4(),
            user: options.user,
            rack_ssd: options.rack_ssd,
            now,
            cluster: Cluster::default(),
            unlisted: Kind::ALL.into(),
            blind_until: now,
            stirred: None,
            call: None,
            calls: 0,
            next_bid: None,
            active: ActiveState::default(),
        }
    }

    /// Call it at least every [`TICK`].
    pub(crate) fn set_time(&mut self, now: Instant) {
        // The process has stalled, and news has piled up.
        if now > self.now + BridgeSync::LEASE {
            self.blind_until = self.blind_until.max(now + 3 * TICK);
        }
        self.now = now;
        while self.active.later.first().is_some_and(|(due, _)| *due <= now) {
            self.active.stale.extend(self.active.later.pop_first().map(|(_, topic)| topic));
        }
    }

    fn is_blind(&self) -> bool {
        !self.unlisted.is_empty() || self.now < self.blind_until
    }

    /// None once another bridge may have taken over.
    pub(crate) fn next_act(&mut self) -> Option<ApiRequest> {
        self.active.briefed.filter(|(_, asked)| self.now < *asked + BridgeSync::LEASE && !self.is_blind())?;
        self.next_errand().or_else(|| self.next_binding()).or_else(|| self.next_announcement())
    }

    pub(crate) fn learn(&mut self, request: ApiRequest, outcome: Outcome) {
        if let Err(Failure::Refused(why) | Failure::Unsure(why)) = &outcome {
            tracing::warn!(?request, why, "a request to Kubernetes failed");
        }
        match request {
            ApiRequest::Bind { pod, node } => self.bound(pod, node, outcome),
            ApiRequest::Survey { job, node } => self.surveyed(job, node, outcome),
            errand => self.ran(errand, outcome),
        }
    }
}

impl ActiveState {
    fn mark(&mut self, topics: impl IntoIterator<Item = Topic>) {
        if self.briefed.is_some() {
            self.stale.extend(topics);
        }
    }

    fn seat(&self, uid: &str) -> Option<(&PodJob, &PodPlacement)> {
        let (job, position) = self.owners.get(uid)?;
        let record = &self.jobs.get(job)?.record;
        Some((record, record.pods.get(*position)?))
    }

    fn job_of(&self, uid: &str) -> Option<Topic> {
        self.owners.get(uid).map(|(job, _)| Topic::Job(*job))
    }

    fn look_again(&mut self, id: JobId, at: Instant) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.next_look.replace(at).inspect(|old| _ = self.later.remove(&(*old, Topic::Job(id))));
        self.later.insert((at, Topic::Job(id)));
    }

    fn snub(&mut self, unit: GroupKey, until: Instant, reason: Option<String>) {
        self.backoff.insert(unit.clone(), (until, reason));
        self.later.insert((until, Topic::Unit(unit)));
    }
}
