//! The replicated state: a pure function from a state and a command to a state and events.
//!
//! Every replica runs this on the same log, so it reads no clock and iterates no hash map. Bad
//! input gets a refusal: a panic here would recur on every replica and every replay.

mod audit;
mod command;
mod environments;
mod jobs;
mod nodes;
mod orders;
mod records;
mod resize;
mod shares;
mod snapshot;
#[cfg(test)]
mod tests;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use uuid::Uuid;

pub use self::command::{Command, Entry, Grant, Refusal, Reply, RequestKey, Response, Selection};
use self::environments::Environments;
pub use self::records::{Job, Node, Share, ShareId, ShareState};
pub use self::snapshot::Record;
pub use self::usage::Usage;
use crate::graph::{Graph, Hold, VertexId};
use crate::job::{JobId, Uid};
use crate::machine::Machine;
use crate::queue::Candidate;
use crate::shard::Change;
use crate::time::{Term, Timestamp};

#[derive(Debug, Default)]
pub struct Ledger {
    /// The log index and the time of the last entry.
    index: u64,
    now: Timestamp,
    last_job: u64,
    machine: Option<Machine>,
    active: BTreeMap<JobId, Job>,
    finished: BTreeMap<JobId, Arc<Job>>,
    /// The finished jobs, oldest first.
    history: BTreeSet<(Option<Timestamp>, JobId)>,
    environments: Environments,
    nodes: BTreeMap<VertexId, Node>,
    shares: BTreeMap<ShareId, Share>,
    requests: BTreeMap<(Uid, Uuid), (RequestKey, Timestamp, Response)>,
    events: Vec<Event>,
}

/// What an entry changed, for those who keep state derived from the ledger.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The machine has a new graph.
    Installed,
    Queued {
        job: Candidate,
        urgency: u8,
    },
    Dequeued(JobId),
    Resources(Change),
    /// The job's state moved.
    Job(JobId),
    /// The node has new orders.
    Orders(VertexId),
}

impl Ledger {
    pub fn apply(&mut self, index: u64, entry: &Entry) -> (Response, Vec<Event>) {
        self.advance(index);
        self.now = self.now.max(entry.at);
        if let Some(first) = entry.request.and_then(|key| self.recall(key)) {
            return (first, Vec::new());
        }
        let response = self.execute(&entry.command);
        // A refusal changed nothing, so its retry may as well be judged afresh.
        if let (Some(key), Ok(_)) = (entry.request, &response) {
            self.requests.insert((key.user, key.id), (key, self.now, response.clone()));
        }
        (response, std::mem::take(&mut self.events))
    }

    /// Passes over a log entry that holds no command.
    pub fn advance(&mut self, index: u64) {
        self.index = index;
    }

    /// The answer to a request that was carried out before.
    pub fn recall(&self, key: RequestKey) -> Option<Response> {
        let (first, _, response) = self.requests.get(&(key.user, key.id))?;
        Some(if first.digest == key.digest { response.clone() } else { Err(Refusal::RequestReused(key.id)) })
    }

    fn execute(&mut self, command: &Command) -> Response {
        match command {
            Command::Install(inventory) => self.install(inventory)?,
            Command::Submit { user, spec, environment } => return self.submit(*user, spec, environment),
            Command::Grant(grants) => {
                let refused =
                    grants.iter().filter_map(|grant| Some((grant.attempt, self.grant(grant).err()?)));
                return Ok(Reply::Granted { refused: refused.collect() });
            }
            Command::Cancel { user, jobs } => self.cancel(*user, jobs)?,
            Command::Report { node, report } => self.report(self.node_id(node)?, report),
            Command::NodesLost(names) => self.node_ids(names)?.into_iter().for_each(|node| self.lose(node)),
            Command::Drain { nodes, reason } => {
                self.node_ids(nodes)?
                    .into_iter()
                    .for_each(|node| self.set_drained(node, Some(reason.clone())));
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
        }
        Ok(Reply::Done)
    }

    fn expire(&mut self, requests_before: Timestamp, jobs_before: Timestamp, keep_jobs: u64) {
        self.requests.retain(|_, (_, at, _)| *at >= requests_before);
        while let Some(&(ended, id)) = self.history.first()
            && (ended < Some(jobs_before) || self.history.len() as u64 > keep_jobs)
        {
            self.history.pop_first();
            self.finished.remove(&id);
        }
    }

    /// Whether an `Expire` with these arguments would forget anything.
    pub fn has_expired(&self, requests_before: Timestamp, jobs_before: Timestamp, keep_jobs: u64) -> bool {
        self.history.len() as u64 > keep_jobs
            || self.history.first().is_some_and(|(ended, _)| *ended < Some(jobs_before))
            || self.requests.values().any(|(_, at, _)| *at < requests_before)
    }

    fn change(&mut self, change: Change) {
        if let Some(machine) = &mut self.machine {
            machine.apply(&change);
            self.events.push(Event::Resources(change));
        }
    }

    fn release(&mut self, holds: Vec<Hold>, term: Term) {
        if !holds.is_empty() {
            self.change(Change::Released(holds, term));
        }
    }

    pub fn index(&self) -> u64 {
        self.index
    }

    pub fn now(&self) -> Timestamp {
        self.now
    }

    pub fn machine(&self) -> Result<&Machine, Refusal> {
        self.machine.as_ref().ok_or(Refusal::NoInventory)
    }

    pub fn graph(&self) -> Result<&Arc<Graph>, Refusal> {
        self.machine().map(Machine::graph)
    }

    fn name(&self, vertex: VertexId) -> String {
        self.graph().map(|graph| graph[vertex].name()).unwrap_or_default()
    }

    pub fn job(&self, id: JobId) -> Result<&Job, Refusal> {
        self.active
            .get(&id)
            .or_else(|| self.finished.get(&id).map(Arc::as_ref))
            .ok_or(Refusal::UnknownJob(id))
    }

    /// In order of id, from the one after `after`.
    pub fn active_jobs(&self, after: Option<JobId>) -> impl Iterator<Item = &Job> {
        self.active
            .range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
            .map(|(_, job)| job)
    }

    pub fn finished_jobs(&self, after: Option<JobId>) -> impl Iterator<Item = &Job> {
        self.finished
            .range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
            .map(|(_, job)| &**job)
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

    pub fn shares(&self) -> &BTreeMap<ShareId, Share> {
        &self.shares
    }
}
