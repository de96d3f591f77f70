//! The bridge's decisions: what to change in the ledger, and what to ask of Kubernetes. It does no I/O, and
//! is given the time.
//!
//! It works like a Kubernetes controller. An event from either side only marks a [`Topic`], such as a node or
//! a job, as stale. A *review* of a stale topic compares Kubernetes with the ledger and acts on the
//! difference, so a review is safe to repeat.
//!
//! | File | Contents |
//! | --- | --- |
//! | `watch_events.rs` | Applies watch events, and marks topics as stale |
//! | `ledger_sync.rs` | Runs the reviews, sends their changes to the ledger, and handles its replies |
//! | `node_sync.rs` | Reviews nodes, slices, disruption budgets and other schedulers' pods |
//! | `groups.rs` | Reviews PodGroups and lone pods, and submits them as jobs |
//! | `jobs.rs` | Reviews jobs, from the queue to the release of the last pod |
//! | `claims.rs` | Gives the claims of granted pods their devices and volumes |
//! | `binding.rs` | Binds granted pods |
//! | `api_queue.rs` | Queues every other request to Kubernetes |

mod api_queue;
mod binding;
mod claims;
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
use self::claims::{Rejections, Writes};
use self::ledger_sync::Call;
use crate::Options;
use crate::api::{ApiRequest, Failure, Outcome};
use crate::cluster::{Cluster, GroupKey};
use crate::watch::Kind;

/// The longest that the event loop waits before it gives the bridge the time again.
pub(crate) const TICK: Duration = Duration::from_millis(100);
/// How long to wait before trying again something that failed. The longer waits are multiples of it.
const RETRY: Duration = Duration::from_secs(1);

/// The state of one bridge. The event loop feeds it events, replies and the time, and polls it for the next
/// call to the ledger and the next request to Kubernetes.
pub(crate) struct Bridge {
    /// Identifies this process to the ledger, which accepts changes from one bridge at a time.
    id: Uuid,
    user: Uid,
    rack_ssd: u64,
    now: Instant,
    cluster: Cluster,
    /// The kinds of object whose watch has yet to deliver a complete list.
    unlisted: BTreeSet<Kind>,
    /// Until this time the watches may be behind, because one has failed or the process has stalled.
    watches_behind_until: Instant,
    /// When another scheduler last had cause to bind a pod: one of its pods began or stopped waiting, or room
    /// was freed while one was waiting.
    last_other_activity: Option<Instant>,
    rejections: Rejections,
    /// The call to the ledger that is in flight.
    call: Option<Call>,
    /// How many calls have been made to the ledger. It numbers each update.
    calls: u64,
    /// While another bridge is active, when to call again and try to take over.
    standby_until: Option<Instant>,
    /// The state that exists only while this bridge is the active one. It is reset when another bridge takes
    /// over.
    active: ActiveState,
}

/// What the active bridge knows about the ledger, and the work that it has in hand.
#[derive(Default)]
struct ActiveState {
    /// The log index of the ledger's last reply, and when that call was sent. `None` until this bridge is
    /// active.
    last_sync: Option<(u64, Instant)>,
    /// The fingerprints of the nodes, budgets and foreign pods that the ledger has or is being sent.
    fingerprints: Fingerprints,
    /// The ledger's unfinished jobs of pods.
    jobs: BTreeMap<JobId, Job>,
    /// By UID, the job of each pod that is queued in a job or has resources in one, and the pod's position in
    /// that job.
    owners: HashMap<String, (JobId, usize)>,
    /// The pods in `owners` that are known to have been deleted, each with its outcome.
    deleted: HashMap<String, PodOutcome>,
    /// The topics that need a review.
    stale: BTreeSet<Topic>,
    /// The topics that become stale at a later time.
    later: BTreeSet<(Instant, Topic)>,
    /// The PodGroups and lone pods that may not be submitted until some time, each with any reason to show in
    /// the pods' status.
    backoff: HashMap<GroupKey, (Instant, Option<String>)>,
    /// When to ask next for the reasons of pending jobs, and the job id to go on from.
    next_explain: Option<(Instant, JobId)>,
    bindings: Bindings,
    writes: Writes,
    api_queue: ApiQueue,
}

/// Something that can be stale and need a review. Topics are reviewed in the order of these variants, so that
/// the ledger knows what is in use before it gets new pods to place.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Topic {
    /// A node, by its name.
    Host(String),
    /// A PodDisruptionBudget, by its full name.
    Budget(String),
    /// A ResourceSlice or a volume, by its name.
    ResourceSlice(String),
    Volume(String),
    /// A pod that may count as foreign use, or be nominated for a node, by its UID.
    ForeignPod(String),
    Job(JobId),
    Group(GroupKey),
}

/// A job of pods, with the bridge's own progress on it.
struct Job {
    /// The job as the ledger last reported it.
    record: PodJob,
    /// When the bridge first found that another scheduler could take the job's room.
    contested: Option<Instant>,
    /// The contested nodes whose pods are being listed (false), or whose list showed no unknown pod (true).
    node_listings: BTreeMap<String, bool>,
    /// When the job was first found with a pod that lost its node and is still waiting for another.
    partly_bound_since: Option<Instant>,
    /// When the job was first found with claims that were not ready.
    claims_since: Option<Instant>,
    /// The time of the job's entry in `ActiveState::later`, so that a new entry can replace it.
    next_review: Option<Instant>,
}

impl Bridge {
    pub(crate) fn new(options: &Options, now: Instant) -> Self {
        Self {
            id: Uuid::new_v4(),
            user: options.user,
            rack_ssd: options.rack_ssd,
            now,
            cluster: Cluster::default(),
            unlisted: Kind::all().collect(),
            watches_behind_until: now,
            last_other_activity: None,
            rejections: Rejections::new(),
            call: None,
            calls: 0,
            standby_until: None,
            active: ActiveState::default(),
        }
    }

    /// Advances the bridge's clock, and marks the topics that are due as stale. Call it at least every
    /// [`TICK`].
    pub(crate) fn set_time(&mut self, now: Instant) {
        // The process has stalled, so watch events may have piled up. Give them time to arrive.
        if now > self.now + BridgeSync::LEASE {
            self.watches_behind_until = self.watches_behind_until.max(now + 3 * TICK);
        }
        self.now = now;
        self.expire_rejections();
        while let Some(topic) = pop_due(&mut self.active.later, now) {
            self.active.stale.insert(topic);
        }
    }

    /// Whether the bridge's view of Kubernetes may be out of date. If so, it neither calls the ledger nor
    /// sends requests.
    fn are_watches_behind(&self) -> bool {
        !self.unlisted.is_empty() || self.now < self.watches_behind_until
    }

    /// The next request to send to Kubernetes, if any is due. There is none while the watches are behind, or
    /// once the lease has run out, since another bridge may have taken over.
    pub(crate) fn next_request(&mut self) -> Option<ApiRequest> {
        let (_, sent) = self.active.last_sync?;
        if self.now >= sent + BridgeSync::LEASE || self.are_watches_behind() {
            return None;
        }
        while let Some(request) = self.next_queued_request() {
            match &request {
                ApiRequest::Write(write) if self.is_overtaken(write) => {
                    self.handle_outcome(request, Err(Failure::Conflict))
                }
                _ => return Some(request),
            }
        }
        self.next_binding().or_else(|| self.next_scheduled_event())
    }

    /// Handles the result of a request to Kubernetes.
    pub(crate) fn handle_outcome(&mut self, request: ApiRequest, outcome: Outcome) {
        if let Err(Failure::Refused(why) | Failure::Unsure(why)) = &outcome {
            tracing::warn!(?request, why, "a request to Kubernetes failed");
        }
        match request {
            ApiRequest::Bind { pod, node } => self.handle_bind_outcome(pod, node, outcome),
            ApiRequest::ListPodsOnNode { job, node } => self.handle_node_listing(job, node, outcome),
            ApiRequest::Write(write) => self.handle_write_outcome(*write, outcome),
            other => self.handle_queued_outcome(other, outcome),
        }
    }
}

impl ActiveState {
    /// Marks topics as needing a review. A standby bridge marks nothing, since it reviews everything when it
    /// takes over.
    fn mark_stale(&mut self, topics: impl IntoIterator<Item = Topic>) {
        if self.last_sync.is_some() {
            self.stale.extend(topics);
        }
    }

    /// The job that a pod is in, and the job's entry for that pod.
    fn placement_of(&self, uid: &str) -> Option<(&PodJob, &PodPlacement)> {
        let (job, position) = self.owners.get(uid)?;
        let record = &self.jobs.get(job)?.record;
        Some((record, record.pods.get(*position)?))
    }

    /// The topic of the job that a pod is in.
    fn job_of(&self, uid: &str) -> Option<Topic> {
        self.owners.get(uid).map(|(job, _)| Topic::Job(*job))
    }

    /// Schedules the next review of a job, in place of any that was scheduled before.
    fn review_later(&mut self, id: JobId, at: Instant) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if let Some(old) = job.next_review.replace(at) {
            self.later.remove(&(old, Topic::Job(id)));
        }
        self.later.insert((at, Topic::Job(id)));
    }

    /// Keeps a PodGroup or a lone pod from being submitted until a time, and schedules its review for then.
    fn back_off(&mut self, key: GroupKey, until: Instant, reason: Option<String>) {
        self.backoff.insert(key.clone(), (until, reason));
        self.later.insert((until, Topic::Group(key)));
    }
}

/// Removes and returns the earliest entry of a set of timers, if its time has come.
fn pop_due<T: Ord>(timers: &mut BTreeSet<(Instant, T)>, now: Instant) -> Option<T> {
    let (due, _) = timers.first()?;
    if *due > now {
        return None;
    }
    timers.pop_first().map(|(_, entry)| entry)
}
