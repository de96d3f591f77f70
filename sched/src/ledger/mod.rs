//! The replicated state: a pure function from a state and a command to a state and events.
//!
//! Every replica runs this on the same log, so it reads no clock and iterates no hash map. Bad
//! input gets a refusal: a panic here would recur on every replica and every replay.

mod allocations;
mod arrays;
mod audit;
mod awaits;
mod backlog;
mod bookings;
mod bridge;
mod command;
mod control;
mod environments;
mod event_log;
mod foreign;
mod imposed;
mod incarnation;
mod jobs;
mod leases;
mod listing;
mod nodes;
mod orders;
mod pending;
mod pending_grants;
mod pending_reasons;
mod records;
mod reservations;
mod resize;
mod retry_cache;
mod revocations;
mod snapshot;
mod ssd_shares;
mod table;
#[cfg(test)]
mod tests;
mod tokens;
mod upgrade;
mod usage;
mod user_usage;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use self::allocations::Allocations;
pub use self::allocations::Released;
pub use self::arrays::Array;
pub use self::backlog::Backlog;
use self::backlog::Backlogs;
use self::bridge::Kubernetes;
pub use self::bridge::{BridgeUpdate, Fingerprints, JobUpdates, PodChange, PodJob, PodOutcome, PodPlacement};
pub use self::command::{
    Command, Entry, Grant, JobAction, Preemption, Refusal, Reply, RequestKey, Response, Selection, Update,
};
use self::control::By;
use self::environments::Environments;
pub use self::event_log::{ClusterEvent, EventLog, Position, Subject};
pub use self::foreign::Foreign;
use self::incarnation::Incarnation;
pub use self::incarnation::{Restore, Restored};
use self::leases::Leases;
pub use self::leases::{CutOff, LeaseChange};
pub use self::listing::Listing;
pub use self::nodes::NodeChange;
use self::pending_grants::Blocked;
pub(crate) use self::pending_grants::{AllocatedJob, AllocationPhase};
pub use self::records::{Job, Node, SsdShare, SsdShareId, SsdShareState};
pub use self::reservations::Reservation;
use self::retry_cache::{Answer, RetryCache};
pub use self::revocations::{MemberChange, Revocations};
pub use self::snapshot::Record;
use self::table::Table;
pub use self::tokens::{ApiToken, ApiTokens, TokenChange, TokenHash};
pub use self::user_usage::UserUsage;
use crate::graph::{Graph, ResourceUnits, VertexId};
use crate::job::dedup::Specs;
use crate::job::{JobId, JobKind, QueuedJob, Uid};
use crate::matcher::{Change, ResourceState};
use crate::policy::{QueueEdit, Queues, RunningTotals, Settings};
use crate::time::{Interval, Timestamp};
use crate::version::Version;

/// An entry that is this much older than the last shows that a clock has been set back.
pub const CLOCK_STEP: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Ledger {
    /// The log index and the time of the last entry.
    index: u64,
    now: Timestamp,
    /// The cluster's format version. What a command does depends on this, and never on the release that applies it.
    version: Version,
    last_job: u64,
    resource_state: Option<ResourceState>,
    active: Table,
    finished: Table,
    environments: Environments,
    nodes: BTreeMap<VertexId, Node>,
    ssd_shares: BTreeMap<SsdShareId, SsdShare>,
    retry_cache: RetryCache,
    settings: Settings,
    queues: Arc<Queues>,
    user_usage: BTreeMap<String, BTreeMap<Uid, UserUsage>>,
    reservations: BTreeMap<String, Arc<Reservation>>,
    foreign: BTreeMap<String, Foreign>,
    revocations: Revocations,
    incarnation: Incarnation,
    kubernetes: Kubernetes,
    tokens: ApiTokens,
    leases: Leases,

    // The rest is derived, and left out of snapshots.
    specs: Specs,
    allocations: Allocations,
    /// The finished jobs, oldest first.
    history: BTreeSet<(Option<Timestamp>, JobId)>,
    arrays: BTreeSet<JobId>,
    /// Each awaited job with each job that awaits it.
    dependents: BTreeSet<(JobId, JobId)>,
    begins: BTreeSet<(Timestamp, JobId)>,
    /// The running and completing jobs by urgency, and the preemptors that wait for their victims.
    holding: BTreeSet<(u8, JobId)>,
    pending_grants: BTreeSet<JobId>,
    blocked: BTreeMap<JobId, Blocked>,
    /// The completing jobs that still hold resources.
    stopping: BTreeSet<JobId>,
    /// The jobs that have an attempt on a lost node.
    cut_off_jobs: BTreeSet<JobId>,
    backlogs: Backlogs,
    /// The active jobs that end if their client falls silent.
    with_clients: BTreeSet<JobId>,
    running_totals: RunningTotals,
    overcommitted: BTreeSet<VertexId>,
    /// The jobs that have started or finished in this entry.
    job_updates: Vec<RangeInclusive<JobId>>,
    events: Vec<StateChange>,
    event_log: EventLog,
}

/// What an entry changed, for those who keep state derived from the ledger.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StateChange {
    /// The machine has a new graph.
    Installed,
    /// Settings, queues or reservations have changed.
    Rules,
    /// It replaces any ticket that the job has.
    Queued(QueuedJob),
    Dequeued(JobId),
    Resources(Change),
    /// The job's state moved.
    Job(JobId),
    /// The node has new orders.
    Orders(VertexId),
    /// The bridge has spoken, so pods may suit other nodes.
    Pods,
}

impl Ledger {
    /// For a replay: with no fair shares, and a depth that no cluster may have.
    pub(crate) fn simulated(depth: usize) -> Self {
        let mut ledger = Self::default();
        (ledger.settings.depth, ledger.settings.fair_share) = (depth, Default::default());
        ledger
    }

    /// The entries of one log record share its index.
    pub fn apply(&mut self, index: u64, entry: &Entry) -> (Response, Vec<StateChange>) {
        self.advance(index);
        self.set_time(entry.at);
        if let Some(first) = entry.request.and_then(|key| self.recall(key)) {
            return (first, Vec::new());
        }
        let response = self.execute(&entry.command);
        if response.is_ok() {
            self.event_log.tell_of(&entry.command);
            self.settle();
        }
        self.write_journal(entry.request.map(|key| key.user));
        // A refusal changed nothing, so its retry may as well be judged afresh.
        if let (Some(key), Ok(reply)) = (entry.request, &response) {
            self.retry_cache.remember(Answer { key, at: self.now, reply: reply.clone() });
        }
        (response, std::mem::take(&mut self.events))
    }

    /// Time does not go back for the small differences between servers' clocks, but does once a wrong one is set right.
    fn set_time(&mut self, at: Timestamp) {
        if at >= self.now {
            self.now = at;
        } else if self.version >= Version(2) && at < self.now.before(CLOCK_STEP) {
            self.now = at;
            self.set_accounts_back();
        }
    }

    /// Passes over a log entry that holds no command.
    pub fn advance(&mut self, index: u64) {
        self.index = index;
    }

    /// The answer to a request that was carried out before.
    pub fn recall(&self, key: RequestKey) -> Option<Response> {
        self.retry_cache.recall(key)
    }

    fn execute(&mut self, command: &Command) -> Response {
        match command {
            Command::Install(inventory) => self.install(inventory)?,
            Command::Submit { user, spec, conditions, environment } => {
                if let JobKind::Allocation { key, digest } = &spec.kind
                    && let Some(earlier) = self.earlier_allocation(*user, key, *digest)?
                {
                    return Ok(Reply::Submitted(earlier));
                }
                let spec = self.specs.intern(spec);
                return self.submit(self.draft(*user, &spec, conditions)?, environment);
            }
            Command::Grant(grants) => {
                let refused =
                    grants.iter().filter_map(|grant| Some((grant.attempt, self.grant(grant).err()?)));
                return Ok(Reply::Granted { refused: refused.collect() });
            }
            Command::Control { user, jobs, verb: action } => self.control(By::User(*user), jobs, action)?,
            Command::AdminControl { user, jobs, verb: action } => {
                self.control(By::Admin(*user), jobs, action)?
            }
            Command::Nodes(change) => self.change_nodes(change)?,
            Command::ClientsLost(jobs) => self.lose_clients(jobs),
            Command::Leases(change) => self.change_leases(change)?,
            Command::Report { node, report } => self.report(self.node_id(node)?, report),
            Command::NodesLost(names) => self.node_ids(names)?.into_iter().for_each(|node| self.lose(node)),
            Command::Drain { nodes, reason } => {
                for node in self.node_ids(nodes)? {
                    self.set_drained(node, Some(reason.clone()));
                }
            }
            Command::Undrain(nodes) => {
                self.node_ids(nodes)?.into_iter().for_each(|node| self.set_drained(node, None))
            }
            Command::FreeQuarantined { user, job } => self.free_quarantined(*user, *job)?,
            Command::Expire { requests_before, jobs_before, keep_jobs } => {
                self.expire(*requests_before, *jobs_before, *keep_jobs);
            }
            Command::Checkpoint => {}
            Command::Attach(inventory) => self.attach(inventory)?,
            Command::Remove(names) => self.remove(names)?,
            Command::Preempt(preemption) => {
                let refused = self.preempt(preemption).err().map(|why| (preemption.grant.attempt, why));
                return Ok(Reply::Granted { refused: refused.into_iter().collect() });
            }
            Command::Tick => self.tick(),
            Command::Configure(changes) => {
                self.settings = self.settings.clone().with(changes)?;
                self.events.push(StateChange::Rules);
            }
            Command::EditQueue { name, edit } => self.edit_queue(name, edit)?,
            Command::Reserve(reservation) => self.reserve(reservation)?,
            Command::Unreserve(name) => {
                self.reservation(name)?;
                self.drop_reservations(|own| own.name == *name);
            }
            Command::AddForeign { key, node, is_static, amounts } => {
                self.check_is_no_pod(key)?;
                self.add_foreign(key, node, *is_static, amounts)?;
            }
            Command::RemoveForeign(key) => {
                self.check_is_no_pod(key)?;
                self.remove_foreign(key);
            }
            Command::Members(change) => return self.change_members(change),
            Command::Sweep { node, found } => self.sweep(self.node_id(node)?, found)?,
            Command::Release { user, key, nodes } => {
                return self.release_allocation(*user, key, nodes.as_deref()).map(Reply::Released);
            }
            Command::ElectBridge { old, new } => self.elect_bridge(*old, *new),
            Command::Dispatch(update) => return self.dispatch(update),
            Command::Tokens(change) => return self.change_tokens(change),
            Command::Upgrade(version) => self.upgrade(*version),
        }
        Ok(Reply::Done)
    }

    /// What follows from any command: foreign use, and then preemptors, take what came free, and dependents hear.
    fn settle(&mut self) {
        if self.events.iter().any(|event| matches!(event, StateChange::Resources(_) | StateChange::Installed))
        {
            for node in self.overcommitted.clone() {
                self.fit_foreign(node);
            }
            self.review_claims();
        }
        self.resolve_dependencies();
        self.keep_journal();
    }

    fn tick(&mut self) {
        let now = self.now;
        self.drop_reservations(|own| own.until <= now);
        self.let_begin();
        self.end_overdue_allocations();
        self.review_claims();
    }

    /// The next time at which a `Tick` would change something.
    pub fn next_due(&self) -> Option<Timestamp> {
        let claims = self
            .pending_grants
            .iter()
            .filter_map(|id| Some(self.active.get(id)?.pending_grant.as_ref()?.deadline));
        let reservations = self.reservations().map(|own| own.until);
        let limits = self.allocation_ends().map(|(end, _)| end).filter(|&end| end < Timestamp::SOME_DAY);
        self.begins
            .first()
            .map(|(begin, _)| *begin)
            .into_iter()
            .chain(claims)
            .chain(reservations)
            .chain(limits)
            .min()
    }

    fn edit_queue(&mut self, name: &str, edit: &QueueEdit) -> Result<(), Refusal> {
        let mut queues = Queues::clone(&self.queues);
        queues.edit(self.graph()?, self.version, name, edit)?;
        if *edit == QueueEdit::Remove
            && let Some(job) = self.active.values().find(|job| job.spec.queue == name)
        {
            return Err(format!(
                "job {} is still in queue `{name}`; disable it and wait, or move its jobs",
                job.id
            )
            .into());
        }
        self.queues = Arc::new(queues);
        self.events.push(StateChange::Rules);
        Ok(())
    }

    fn expire(&mut self, requests_before: Timestamp, jobs_before: Timestamp, keep_jobs: u64) {
        self.retry_cache.forget_before(requests_before);
        while let Some(&(ended, id)) = self.history.first()
            && (ended < Some(jobs_before) || self.history.len() as u64 > keep_jobs)
        {
            self.history.pop_first();
            self.finished.remove(&id).inspect(|job| self.allocations.forget(job));
            self.arrays.remove(&id);
        }
    }

    /// Whether an `Expire` with these arguments would forget anything.
    pub fn has_expired(&self, requests_before: Timestamp, jobs_before: Timestamp, keep_jobs: u64) -> bool {
        self.history.len() as u64 > keep_jobs
            || self.history.first().is_some_and(|(ended, _)| *ended < Some(jobs_before))
            || self.retry_cache.has_any_before(requests_before)
    }

    fn change(&mut self, change: Change) {
        if let Some(machine) = &mut self.resource_state {
            machine.apply(&change);
            self.events.push(StateChange::Resources(change));
        }
    }

    fn release(&mut self, resources: Vec<ResourceUnits>, interval: Interval) {
        if !resources.is_empty() {
            self.change(Change::Released(resources, interval));
        }
    }

    pub fn index(&self) -> u64 {
        self.index
    }

    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// How many ids have been given out, how many records are active, and how many of those hold resources.
    pub fn counts(&self) -> [u64; 3] {
        [self.last_job, self.active.len() as u64, self.holding.len() as u64]
    }

    /// How many waits for other jobs or for a time there are. One command may end them all.
    pub fn waits(&self) -> usize {
        self.dependents.len() + self.begins.len()
    }

    /// Active and finished.
    pub fn records_of_jobs(&self) -> u64 {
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

    fn name(&self, vertex: VertexId) -> String {
        self.graph().map(|graph| graph[vertex].name()).unwrap_or_default()
    }

    pub fn job(&self, id: JobId) -> Result<&Job, Refusal> {
        self.active.get(&id).or_else(|| self.finished.get(&id)).ok_or(Refusal::UnknownJob(id))
    }

    /// In order of id, from the one after `after`.
    pub fn active_jobs(&self, after: Option<JobId>) -> impl Iterator<Item = &Job> {
        self.active.after(after)
    }

    pub fn finished_jobs(&self, after: Option<JobId>) -> impl Iterator<Item = &Job> {
        self.finished.after(after)
    }

    pub fn nodes(&self) -> &BTreeMap<VertexId, Node> {
        &self.nodes
    }

    pub fn node_id(&self, name: &str) -> Result<VertexId, Refusal> {
        self.graph()?.node(name).ok_or_else(|| Refusal::UnknownNode(name.to_owned()))
    }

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
