//! The ledger: the cluster's replicated state machine.
//!
//! Raft delivers the same [`Entry`]s to every server, and each server passes them to [`Ledger::apply`]. All
//! servers must reach the same state, so this code reads no clock and never iterates over a hash map. Bad
//! input gets a [`Refusal`], because a panic would recur on every server and on every replay of the log.
//!
//! # What is where
//!
//! Most files add methods to [`Ledger`]. Start with `command.rs`, `records.rs` and `apply.rs`.
//!
//! | File | Contents |
//! | --- | --- |
//! | **Core** | |
//! | `command.rs` | the commands in the log, and their replies |
//! | `records.rs` | the records of jobs, nodes and SSD shares |
//! | `apply.rs` | applying an entry: the dispatch on each command, ticks and expiry |
//! | `snapshot.rs` | writing the ledger as a snapshot, and reading it back |
//! | `audit.rs` | checks of the ledger's invariants |
//! | `retry_cache.rs` | the replies to recent requests, for retries |
//! | `upgrade.rs` | the cluster's format version |
//! | `incarnation.rs` | restoring from a backup while the agents keep running |
//! | **Jobs** | |
//! | `pending.rs` | submission, and the states before a job starts |
//! | `dependencies.rs`, `open_dependencies.rs` | jobs that wait for other jobs |
//! | `slurm_variables.rs` | the `SLURM_*` variables that describe a running job |
//! | `arrays.rs` | job arrays |
//! | `attempts.rs` | grants, the agents' progress, release and requeueing |
//! | `pending_grants.rs` | preemption |
//! | `restarts.rs`, `places.rs` | the next attempt of a job that keeps its resources, and its spares |
//! | `amendments.rs` | more or fewer nodes for a running job |
//! | `timeline.rs` | why each of a job's attempts was started, and for how long it ran |
//! | `control.rs` | cancel, hold, release, requeue, update and signal |
//! | `admin_overrides.rs` | an admin's changes to a job, which its user cannot undo |
//! | `allocations.rs` | allocations without processes, for outside orchestrators |
//! | `stored_job.rs` | a job's record as snapshots store it |
//! | `table.rs`, `job_details.rs`, `environments.rs` | how jobs and their environments are stored in memory |
//! | **Nodes and resources** | |
//! | `nodes.rs` | nodes joining, being lost and being drained |
//! | `health.rs`, `faults.rs` | health checks and reboots, and each node's recent faults |
//! | `orders.rs` | the orders for each node's agent |
//! | `leases.rs` | witnesses, and attempts that may still run on a lost node |
//! | `ssd_shares.rs` | SSD shares, their teardown and quarantine |
//! | `volumes.rs`, `staging.rs` | SSD space that outlives jobs, and copying a share before its teardown |
//! | `resize.rs` | installing, adding and removing resources |
//! | `reservations.rs` | advance reservations |
//! | `foreign.rs` | use of nodes that berth did not place |
//! | `bookings.rs` | everything that the records say is booked |
//! | `bridge/` | Kubernetes nodes and pods |
//! | **Access** | |
//! | `revocations.rs` | removed members, and which certificates are valid |
//! | `tokens.rs` | the tokens of the HTTP API |
//! | **Queries and accounting** | |
//! | `accounts.rs` | accounts, QOS, users' groups and budgets |
//! | `unarchived.rs`, `admin_log.rs` | accounting records on their way to the servers' databases |
//! | `mail.rs` | the mail that has yet to be sent |
//! | `listing.rs` | pages of jobs |
//! | `pending_reasons.rs` | why a job has not started |
//! | `event_log.rs` | recent events, for `berth events` |
//! | `usage.rs`, `user_usage.rs` | current use of each resource, and past use by each user |
//! | `run_times.rs` | how long each user's jobs really take, for the policy `adaptive` |
//! | `backlog.rs` | the memory that each user's jobs take on a server |
//!
//! # Adding a command
//!
//! 1. In `command.rs`, add a variant at the end of [`Command`], and mark its field with the format version
//!    that introduces it: `SetQos(#[serde(with = "NewIn::<2>")] Qos)`. Put typed values in it, not text to
//!    parse.
//! 2. In `apply.rs`, add an arm to `execute`, which calls a method in the file for that subject. Check first
//!    and change afterwards, because a refused command must change nothing. Push a [`StateChange`] for
//!    anything that the actors must know about. Record an event for `berth events`, in that method or in
//!    `record_command`, in `event_log.rs`.
//! 3. If the command has new state, add a field to [`Ledger`]. In `snapshot.rs`, add a marked variant at the
//!    end of `Item`, and handle it in `restore_item` and `Item::vertices`. Push it in `items_before_jobs` or
//!    `items_after_jobs` only when the state is not its default, as for `Item::Leases`, or older versions'
//!    snapshots cannot be written. Decide what a restore does to the state, in `incarnation.rs`.
//! 4. In `audit.rs`, check the invariants of the new state. Add a test in `tests/`.
//! 5. Propose the command. An admin's command usually needs a marked `Action` in `net/src/api/control.rs`, an
//!    arm in `node/server/src/handlers/control.rs`, and a subcommand in `node/src/cli/admin/`. A command that
//!    the leader issues by itself is proposed in `actors/`. Word an admin's command in `admin_log.rs`.
//! 6. Have the simulation send it, from `user.rs`, `admin.rs` or `restrictions.rs` in `chaos/sim/model/`, and
//!    compare any new state in `require_equal`, in `chaos/sim/checks/history.rs`.
//!
//! # Changing a command
//!
//! Servers of different releases apply the same log. Guard any change to a released command's effect with a
//! check such as `self.version >= Version(2)`, and keep the old branch. That includes bug fixes, stored
//! wording and the order of events. `cargo test -p berth-formats --test replay` checks this against recorded
//! logs, and `docs/contributing.md` has the full rules.

mod accounts;
mod admin_log;
mod admin_overrides;
mod allocations;
mod amendments;
mod apply;
mod arrays;
mod attempts;
mod audit;
mod backlog;
mod bookings;
mod bridge;
mod command;
mod control;
mod dependencies;
mod environments;
mod event_log;
mod faults;
mod foreign;
mod health;
mod incarnation;
mod job_details;
mod leases;
mod listing;
mod mail;
mod nodes;
mod open_dependencies;
mod orders;
mod pending;
mod pending_grants;
mod pending_reasons;
mod places;
mod records;
mod reservations;
mod resize;
mod restarts;
mod retry_cache;
mod revocations;
mod run_times;
mod slurm_variables;
mod snapshot;
mod ssd_shares;
mod staging;
mod stored_job;
mod table;
#[cfg(test)]
mod tests;
mod timeline;
mod tokens;
mod unarchived;
mod upgrade;
mod usage;
mod user_usage;
mod volumes;
mod watchdog;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

pub use self::accounts::AccountChange;
use self::allocations::Allocations;
pub use self::allocations::Released;
pub use self::amendments::{Amendment, Purpose, Resize};
pub(crate) use self::amendments::{IfNoneIsFree, NodeSearch, Shortage};
pub use self::apply::CLOCK_STEP;
pub use self::arrays::Array;
pub use self::backlog::Backlog;
use self::backlog::Backlogs;
use self::bridge::Kubernetes;
pub use self::bridge::{BridgeUpdate, Fingerprints, JobUpdates, PodChange, PodJob, PodOutcome, PodPlacement};
pub use self::command::{
    Command, Entry, Grant, JobAction, Preemption, Refusal, Reply, RequestKey, Response, Selection, Update,
};
use self::environments::Environments;
pub use self::event_log::{ClusterEvent, EventLog, Position, Subject};
pub use self::faults::Fault;
pub use self::foreign::Foreign;
pub use self::health::{Health, Reboot};
use self::incarnation::Incarnation;
pub use self::incarnation::{Restore, Restored};
use self::leases::Leases;
pub use self::leases::{CutOff, LeaseChange};
pub use self::listing::Listing;
pub use self::mail::Notice;
use self::mail::Outbox;
pub use self::nodes::NodeChange;
use self::pending_grants::Blocked;
pub(crate) use self::pending_grants::{AllocatedJob, AllocationPhase};
pub use self::records::{Details, Job, Node, SsdShare, SsdShareId, SsdShareState};
pub use self::reservations::Reservation;
use self::retry_cache::RetryCache;
pub use self::revocations::{MemberChange, Revocations};
use self::run_times::RunTimes;
pub use self::snapshot::Record;
use self::table::JobTable;
pub use self::timeline::AttemptSummary;
pub use self::tokens::{ApiToken, ApiTokens, TokenChange, TokenHash};
pub use self::unarchived::{AccountingRecord, Unarchived};
pub use self::user_usage::UserUsage;
use self::volumes::Volumes;
pub use self::volumes::{NewVolume, Volume, VolumeChange};
use crate::graph::{Graph, ResourceUnits, VertexId};
use crate::job::dedup::Specs;
use crate::job::{JobId, QueuedJob, Uid};
use crate::matcher::{Change, ResourceState};
use crate::policy::{Queues, RunningTotals, Settings};
use crate::time::{Interval, Timestamp};
use crate::version::Version;

/// The state of the cluster: its resources, nodes, jobs, queues and members. Only [`Ledger::apply`] changes
/// it, apart from a restore.
#[derive(Debug, Default)]
pub struct Ledger {
    /// The log index of the last entry that was applied.
    index: u64,
    /// The ledger's time, which comes from the entries.
    now: Timestamp,
    /// The cluster's format version. What a command does depends on this version, and never on the release of
    /// the server that applies it.
    version: Version,
    /// The highest job id that has been given out.
    last_job: u64,
    /// The resource graph and what is booked in it. `None` until an inventory is installed.
    resource_state: Option<ResourceState>,
    /// The jobs that have not finished.
    active: JobTable,
    /// The finished jobs that have not yet expired.
    finished: JobTable,
    environments: Environments,
    nodes: BTreeMap<VertexId, Node>,
    ssd_shares: BTreeMap<SsdShareId, SsdShare>,
    retry_cache: RetryCache,
    settings: Settings,
    queues: Arc<Queues>,
    /// The accumulated use of resources, by queue name and then by user.
    user_usage: BTreeMap<String, BTreeMap<Uid, UserUsage>>,
    /// The same by account, for fair share. The user `None` has the use of the account and all accounts inside it.
    account_usage: BTreeMap<String, BTreeMap<Option<Uid>, UserUsage>>,
    reservations: BTreeMap<String, Arc<Reservation>>,
    /// The use of nodes that berth did not place, by its key.
    foreign: BTreeMap<String, Foreign>,
    revocations: Revocations,
    incarnation: Incarnation,
    kubernetes: Kubernetes,
    tokens: ApiTokens,
    leases: Leases,
    unarchived: Unarchived,
    outbox: Outbox,
    volumes: Volumes,
    run_times: RunTimes,

    // The fields below are left out of snapshots. They are derived from the fields above, or are temporary.
    specs: Specs,
    /// Whether this ledger only replays a trace, and so keeps no accounting records and no events.
    is_replay: bool,
    allocations: Allocations,
    /// The end time and the id of each finished job, oldest first.
    history: BTreeSet<(Option<Timestamp>, JobId)>,
    /// The ids of all job arrays, active or finished.
    arrays: BTreeSet<JobId>,
    /// A pair for each open dependency: the job that is waited for, then the job that waits.
    dependents: BTreeSet<(JobId, JobId)>,
    /// The begin time and the id of each job whose begin time has not come.
    begins: BTreeSet<(Timestamp, JobId)>,
    /// The user of each running or completing job that has resources, by the job's urgency and id.
    allocated: BTreeMap<(u8, JobId), Uid>,
    /// The jobs that are preempting other jobs, and wait for those victims to leave.
    pending_grants: BTreeSet<JobId>,
    /// For jobs in `pending_grants`, a resource that was still in use at the last check.
    blocked: BTreeMap<JobId, Blocked>,
    /// The completing jobs that still have resources.
    stopping: BTreeSet<JobId>,
    /// The jobs that have an attempt which may still be running on a lost node.
    cut_off_jobs: BTreeSet<JobId>,
    /// The running jobs whose attempt is being stopped for the next one.
    restarting: BTreeSet<JobId>,
    /// The running jobs whose watchdog waits for a certain time.
    waiting_watchdogs: BTreeSet<JobId>,
    /// The running jobs that may come to lack nodes, or that have a grace of their own.
    amendable: BTreeSet<JobId>,
    /// The active jobs that name each volume. A volume that none names is left out.
    volume_users: BTreeMap<String, BTreeSet<JobId>>,
    backlogs: Backlogs,
    /// The active jobs that are canceled if their client stops sending heartbeats.
    with_clients: BTreeSet<JobId>,
    /// The active jobs that named several queues.
    with_queues: BTreeSet<JobId>,
    /// The active jobs, apart from array elements, by user and by a hash of their name, for `singleton`.
    by_name: BTreeMap<(Uid, u64), BTreeSet<JobId>>,
    /// The use that counts toward limits and budgets. Snapshots store only what has been spent.
    running_totals: RunningTotals,
    /// The nodes that have more foreign use than their jobs leave room for.
    overcommitted: BTreeSet<VertexId>,
    /// The ids of the jobs that have started or finished during the current entry. The jobs that depend on
    /// them have yet to be checked.
    dependency_triggers: Vec<RangeInclusive<JobId>>,
    /// The array elements that have finished during the current entry, for `aftercorr`.
    finished_elements: Vec<JobId>,
    /// What the current entry has changed so far. `apply` returns the list and empties it.
    changes: Vec<StateChange>,
    event_log: EventLog,
}

/// A change that an entry made to the ledger. The actors use these changes to update state that they derive
/// from it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StateChange {
    /// The resource graph was replaced, so anything derived from the old graph must be rebuilt.
    GraphReplaced,
    /// Something has changed that affects which jobs may start, such as a setting, a queue or a reservation.
    RulesChanged,
    /// The job is in the queue. This entry replaces any earlier entry for the job.
    Queued(QueuedJob),
    /// The job is not in the queue. It may not have been there before either.
    Dequeued(JobId),
    /// Resources were booked, released, or marked up or down.
    Resources(Change),
    /// The job's state or its resources have changed.
    Job(JobId),
    /// The node has new orders for its agent.
    Orders(VertexId),
    /// The Kubernetes bridge has sent an update, so pending pods may fit on other nodes than before.
    Pods,
}

impl Ledger {
    /// Makes a ledger for replaying a trace. Fair share is off, and `depth` may be beyond what a real
    /// cluster's settings allow.
    pub(crate) fn simulated(depth: usize) -> Self {
        let mut ledger = Self { is_replay: true, ..Self::default() };
        ledger.settings.depth = depth;
        ledger.settings.fair_share = Default::default();
        ledger
    }

    /// Applies a change to the resource state, and passes it on to the actors.
    fn change_resources(&mut self, change: Change) {
        if let Some(resource_state) = &mut self.resource_state {
            resource_state.apply(&change);
            self.changes.push(StateChange::Resources(change));
        }
    }

    /// Frees resources that were booked for `interval`.
    fn release(&mut self, resources: Vec<ResourceUnits>, interval: Interval) {
        if !resources.is_empty() {
            self.change_resources(Change::Released(resources, interval));
        }
    }

    /// The log index of the last entry that was applied.
    pub fn index(&self) -> u64 {
        self.index
    }

    /// The ledger's time, which comes from the entries and never from this server's clock.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// Returns three counts: the highest job id given out, the active job records, and the jobs that have
    /// resources.
    pub fn counts(&self) -> [u64; 3] {
        [self.last_job, self.active.len() as u64, self.allocated.len() as u64]
    }

    /// The number of open dependencies and future begin times. One command may resolve them all, so this
    /// number indicates how long applying a command can take.
    pub fn open_wait_count(&self) -> usize {
        self.dependents.len() + self.begins.len()
    }

    /// The number of job records, both active and finished.
    pub fn job_record_count(&self) -> u64 {
        (self.active.len() + self.finished.len()) as u64
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn queues(&self) -> &Arc<Queues> {
        &self.queues
    }

    pub fn running_totals(&self) -> &RunningTotals {
        &self.running_totals
    }

    pub fn resource_state(&self) -> Result<&ResourceState, Refusal> {
        self.resource_state.as_ref().ok_or(Refusal::NoInventory)
    }

    pub fn graph(&self) -> Result<&Arc<Graph>, Refusal> {
        self.resource_state().map(ResourceState::graph)
    }

    /// The name of a vertex, such as `node3`. It is empty before an inventory is installed.
    fn name(&self, vertex: VertexId) -> String {
        self.graph().map(|graph| graph[vertex].name()).unwrap_or_default()
    }

    /// Returns the record of an active or finished job. An array element that has not started may have no
    /// record; use [`Ledger::find`] to include those.
    pub fn job(&self, id: JobId) -> Result<&Job, Refusal> {
        self.active.get(&id).or_else(|| self.finished.get(&id)).ok_or(Refusal::UnknownJob(id))
    }

    /// The jobs that have not finished, in order of id, starting after the id `after` if it is given.
    pub fn active_jobs(&self, after: Option<JobId>) -> impl Iterator<Item = &Job> {
        self.active.after(after)
    }

    /// The finished jobs that have not expired, in order of id, starting after the id `after` if it is given.
    pub fn finished_jobs(&self, after: Option<JobId>) -> impl Iterator<Item = &Job> {
        self.finished.after(after)
    }

    pub fn nodes(&self) -> &BTreeMap<VertexId, Node> {
        &self.nodes
    }

    pub fn node_id(&self, name: &str) -> Result<VertexId, Refusal> {
        self.graph()?.node(name).ok_or_else(|| Refusal::UnknownNode(name.to_owned()))
    }

    /// Looks up nodes by name. An empty list, or any unknown name, is refused.
    fn node_ids(&self, names: &[String]) -> Result<Vec<VertexId>, Refusal> {
        if names.is_empty() {
            return Err(Refusal::Invalid("no node was named; give a hostlist such as node[0-3]".into()));
        }
        names.iter().map(|name| self.node_id(name)).collect()
    }

    pub fn ssd_shares(&self) -> &BTreeMap<SsdShareId, SsdShare> {
        &self.ssd_shares
    }
}
