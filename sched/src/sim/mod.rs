//! Replays a workload trace for `berth sim`, through the real queue manager, allocator, rack shards and
//! ledger, on a virtual clock.
//!
//! `local` joins those parts by plain calls. This file submits the trace's jobs, and reports for the agents
//! when each job ends. `faults` adds a log of node faults.

mod faults;
mod local;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub use self::faults::{Faults, NodeEvent, parse_fault_log};
pub use self::local::Local;
#[cfg(test)]
pub(crate) use self::local::Shards;
use crate::agent::{Join, Progress, Report, Stage};
use crate::allocator::Admission;
use crate::formats::graph::Uniform;
use crate::formats::swf::TraceJob;
use crate::graph::{Graph, Inventory, VertexId};
use crate::job::{Conditions, Environment, JobId, JobKind, Recovery, Spec};
use crate::ledger::{Command, Entry, Ledger, Reply};
use crate::matcher::ResourceState;
use crate::plugin::Plugins;
use crate::policy::QueuePolicy;
use crate::request::Flags;
use crate::time::{StartTime, Timestamp};
use crate::version::Version;

/// The queue depth of a replay under `fcfs`. No job behind a waiting job can start, so short passes give the
/// same schedule sooner.
const FCFS_DEPTH: usize = 8;
/// In milliseconds. A job that runs for less counts as running this long in its bounded slowdown.
const SLOWDOWN_BOUND: f64 = 10_000.0;

/// The cluster that a trace is replayed on. A job's size in the trace is its number of cores.
pub struct ReplayCluster {
    inventory: Inventory,
    /// Whether each node has one core, so that jobs ask for whole nodes.
    is_flat: bool,
    /// The number of cores on the nodes that are up.
    pub cores: u64,
}

impl ReplayCluster {
    /// A cluster of one-core nodes, without racks.
    pub fn flat(nodes: u32) -> Result<Self, String> {
        let toml = Uniform { racks: 0, nodes, cores: 1, gpus: 0, memory: 0, ssd: 0 }.to_toml();
        let inventory = Inventory::parse(toml.as_bytes()).map_err(|error| error.message)?;
        Ok(Self { inventory, is_flat: true, cores: nodes.into() })
    }

    /// The cluster that `graph` describes. A job's cores may be on any of its nodes.
    pub fn of(graph: Graph) -> Self {
        let inventory = graph.inventory().clone();
        let resource_state = ResourceState::new(Arc::new(graph));
        let graph = resource_state.graph();
        let cores =
            |node| Some(resource_state.shard_of(node).free_beneath(node)[graph.type_named("core")?.index()]);
        let is_up = |&node: &VertexId| {
            resource_state.obstacle(&[graph.all_of(node)], StartTime::later(Timestamp(0), None)).is_none()
        };
        Self { inventory, is_flat: false, cores: graph.nodes().filter(is_up).filter_map(cores).sum() }
    }
}

/// One job of a trace, and when the replay started it. Times are in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplayedJob {
    pub row: TraceJob,
    pub start: u64,
    /// The start of the job's first backfill reservation, if it ever had one.
    pub promised: Option<u64>,
    pub end: u64,
    /// At how many instants the job lost at least one node.
    pub interruptions: u32,
    /// Whether the job ended for a lost node, with work left.
    pub is_given_up: bool,
}

impl ReplayedJob {
    pub fn wait(&self) -> u64 {
        self.start - self.row.submit
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    /// The job's wait plus run time, divided by its run time or by 10 seconds if that is longer. It is at
    /// least 1.
    pub fn bounded_slowdown(&self) -> f64 {
        ((self.wait() + self.row.runtime) as f64 / (self.row.runtime as f64).max(SLOWDOWN_BOUND)).max(1.0)
    }
}

/// The state of a replay in progress.
struct Cluster {
    ledger: Ledger,
    local: Local,
    now: Timestamp,
    /// When the allocator wants its next pass, as for a backfill reservation that falls due.
    wake: Option<Timestamp>,
    /// When each running job will end.
    ends: BTreeSet<(Timestamp, JobId)>,
    /// The jobs that a fault has interrupted, each with the work that it has left.
    stopped: BTreeMap<JobId, Duration>,
    /// How many grants there have been, and for how many of them the rack shards found the resources.
    grants: usize,
    placed_by_shards: usize,
}

/// The result of a replay.
#[derive(Debug, PartialEq)]
pub struct Replay {
    /// The jobs, in order of submission.
    pub jobs: Vec<ReplayedJob>,
    /// The fraction of the starts for which the rack shards found the resources.
    pub placed_by_shards: f64,
}

/// A job's position in the trace. Job ids count from 1, in order of submission.
fn position(job: JobId) -> usize {
    job.0 as usize - 1
}

/// Replays `rows`, and returns each job's start, in the same order. The rows must be in order of submission,
/// and must fit the cluster. `progress` receives the number of jobs that have started so far.
///
/// With `faults`, an interrupted job loses no work, and goes on at once when it has its nodes again.
pub fn replay(
    rows: &[TraceJob],
    bench: &ReplayCluster,
    policy: QueuePolicy,
    settings: &[(String, String)],
    faults: Option<&Faults>,
    mut progress: impl FnMut(usize),
) -> Result<Replay, String> {
    let mut cluster = Cluster::start(bench, policy, settings, faults.is_some())?;
    let admission = Admission::new(cluster.ledger.graph().map_err(|why| why.to_string())?.clone());
    let unstarted =
        |&row| ReplayedJob { row, start: 0, promised: None, end: 0, interruptions: 0, is_given_up: false };
    let mut jobs = Vec::from_iter(rows.iter().map(unstarted));
    let mut arrivals = rows.iter().peekable();
    let events = faults.map_or(&[][..], |faults| &faults.events);
    let mut instants = events.chunk_by(|a, b| a.at == b.at).peekable();
    let mut specs = BTreeMap::new();
    let environment = Arc::<Environment>::default();
    let mut started = 0;
    while started < rows.len()
        || !cluster.stopped.is_empty()
        || (instants.peek().is_some() && !cluster.ends.is_empty())
    {
        let end = cluster.ends.first().map(|(end, _)| *end);
        let arrival = arrivals.peek().map(|row| Timestamp(row.submit));
        let fault = instants.peek().map(|events| events[0].at);
        let due = faults.and_then(|_| cluster.ledger.next_due());
        let next = [end, arrival, fault, due, cluster.wake.take()].into_iter().flatten().min();
        cluster.now = next.ok_or("some jobs can never start on this machine")?;
        cluster.end_jobs()?;
        if let Some(events) = instants.next_if(|events| events[0].at <= cluster.now) {
            cluster.apply_faults(events, &mut jobs)?;
        }
        if due.is_some_and(|due| due <= cluster.now) {
            cluster.commit(Command::Tick)?;
        }
        while let Some(row) = arrivals.next_if(|row| row.submit <= cluster.now.0) {
            let template = specs
                .entry(row.size)
                .or_insert_with(|| spec(&admission, &cluster.ledger, bench, row.size, faults));
            let spec = Arc::new(Spec { limit: Some(Duration::from_millis(row.limit)), ..template.clone()? });
            let conditions = Conditions::default();
            let environment = environment.clone();
            cluster.commit(Command::Submit { user: row.user, spec, conditions, environment })?;
        }
        started += cluster.schedule(&mut jobs)?;
        cluster.resume_jobs(&mut jobs)?;
        progress(started);
    }
    Ok(Replay { jobs, placed_by_shards: cluster.placed_by_shards as f64 / cluster.grants.max(1) as f64 })
}

/// The admitted spec of a job of `size` cores, without a time limit.
fn spec(
    admission: &Admission,
    ledger: &Ledger,
    bench: &ReplayCluster,
    size: u32,
    faults: Option<&Faults>,
) -> Result<Spec, String> {
    let mut flags = if bench.is_flat {
        Flags { nodes: Some(size), exclusive: true, ..Flags::default() }
    } else {
        Flags { tasks: Some(size), ..Flags::default() }
    };
    flags.spares = faults.map_or(0, |faults| faults.spares);
    let spec = Spec {
        name: "job".into(),
        cwd: "/".into(),
        request: Arc::new(flags.request(admission.graph())?),
        tasks: vec![flags.task(vec!["job".into()])],
        kind: JobKind::Script { interpreter: Vec::new() },
        urgency: Spec::URGENCY,
        recovery: Recovery { on_node_loss: faults.map(|faults| faults.on_node_loss), ..Recovery::default() },
        flags: faults.map(|_| Arc::new(flags)),
        ..Spec::default()
    };
    admission.admit(spec, ledger.queues())
}

impl Cluster {
    fn start(
        bench: &ReplayCluster,
        policy: QueuePolicy,
        settings: &[(String, String)],
        has_faults: bool,
    ) -> Result<Self, String> {
        let depth = if policy == QueuePolicy::Fcfs { FCFS_DEPTH } else { usize::MAX };
        let mut ledger = Ledger::simulated(depth);
        let install = Entry {
            admin: None,
            at: Timestamp(0),
            request: None,
            command: Command::Install(bench.inventory.clone()),
        };
        ledger.apply(1, &install).0.map_err(|why| why.to_string())?;
        let local = Local::new(&ledger, Plugins::default()).map_err(|why| why.to_string())?;
        let mut cluster = Self {
            ledger,
            local,
            now: Timestamp(0),
            wake: None,
            ends: BTreeSet::new(),
            stopped: BTreeMap::new(),
            grants: 0,
            placed_by_shards: 0,
        };
        if has_faults || policy == QueuePolicy::Adaptive {
            cluster.commit(Command::Upgrade(Version::NEWEST))?;
        }
        cluster.commit(Command::Configure([settings, &[("policy".into(), policy.to_string())]].concat()))?;
        let join = Some(Join { seen: 0, address: "simulated".into(), node_error: None });
        let nodes: Vec<VertexId> = cluster.ledger.nodes().keys().copied().collect();
        cluster.report(&nodes, Report { join, ..Report::default() })?;
        Ok(cluster)
    }

    /// Applies a command to the ledger. Fails if the ledger refuses the command or any of its grants.
    fn commit(&mut self, command: Command) -> Result<(), String> {
        self.apply(&self.entry(command))
    }

    fn entry(&self, command: Command) -> Entry {
        Entry { admin: None, at: self.now, request: None, command }
    }

    fn apply(&mut self, entry: &Entry) -> Result<(), String> {
        let (response, events) = self.ledger.apply(self.ledger.index() + 1, entry);
        self.local.follow(&self.ledger, &events);
        match response.map_err(|why| why.to_string())? {
            Reply::Granted { mut refused } => refused.pop().map_or(Ok(()), |(_, why)| Err(why)),
            _ => Ok(()),
        }
    }

    /// Commits the same agent report for each of `nodes`. It goes in order, because the ledger searches from
    /// the last node for one that has not reported.
    fn report(&mut self, nodes: &[VertexId], report: Report) -> Result<(), String> {
        let graph = self.ledger.graph().map_err(|why| why.to_string())?.clone();
        let mut entry = self.entry(Command::Report { node: String::new(), report });
        for &id in nodes {
            if let Command::Report { node, .. } = &mut entry.command {
                *node = graph[id].name();
            }
            self.apply(&entry)?;
        }
        Ok(())
    }

    /// Lets a job's attempt run until `end`. A job that restarts in place starts only once its nodes have prepared.
    fn run_until(&mut self, id: JobId, end: Timestamp) -> Result<(), String> {
        self.ends.insert((end, id));
        let job = self.ledger.job(id).map_err(|why| why.to_string())?;
        if job.spec.recovery == Recovery::default() {
            return Ok(());
        }
        let progress = Progress { stage: Stage::Prepared, ..Progress::default() };
        self.report(
            &job.nodes.clone(),
            Report { attempts: vec![(job.attempt(), progress)], ..Report::default() },
        )
    }

    /// Ends the jobs whose run time is over, and removes them from the ledger.
    fn end_jobs(&mut self) -> Result<(), String> {
        while let Some(&(_, id)) = self.ends.first().filter(|(end, _)| *end <= self.now) {
            self.ends.pop_first();
            let job = self.ledger.job(id).map_err(|why| why.to_string())?;
            let attempt = job.attempt();
            let nodes = job.nodes.clone();
            // The first node's report ends the job's script, and with it the job.
            let progress = Progress { stage: Stage::Cleaned, exit_code: Some(0), ..Progress::default() };
            self.report(&nodes, Report { attempts: vec![(attempt, progress)], ..Report::default() })?;
            self.commit(Command::Expire { requests_before: self.now, jobs_before: self.now, keep_jobs: 0 })?;
        }
        Ok(())
    }

    /// Runs passes until no more jobs can start at this time. Returns how many jobs started.
    fn schedule(&mut self, jobs: &mut [ReplayedJob]) -> Result<usize, String> {
        let mut started = 0;
        loop {
            let mut decisions = self.local.pass(&self.ledger, self.now)?;
            let first_grants =
                decisions.grants.iter().map(|grant| grant.attempt).filter(|attempt| attempt.number == 1);
            let first_grants = Vec::from_iter(first_grants.map(|attempt| attempt.job));
            let is_amended = !decisions.amendments.is_empty();
            for (job, start) in decisions.pending_reasons.reserved_starts() {
                jobs[position(job)].promised.get_or_insert(start.0);
            }
            let granted = decisions.grants.len();
            let waiting = decisions.pending_reasons.reasons.len();
            started += first_grants.len();
            self.grants += granted;
            self.placed_by_shards += decisions.placed_by_shards;
            self.wake = decisions.pending_reasons.wake;
            for command in decisions.take_commands() {
                self.commit(command)?;
            }
            for id in first_grants {
                let job = &mut jobs[position(id)];
                job.start = self.now.0;
                job.end = job.start + job.row.runtime;
                self.run_until(id, Timestamp(job.end))?;
            }
            let is_cut_short =
                granted > 0 && (waiting == 0 || self.ledger.settings().policy != QueuePolicy::Fcfs);
            let pending = self.local.queue.pending();
            let needs_another_pass = self.local.queue.note(&self.ledger, decisions.pending_reasons);
            let has_untried_jobs = is_cut_short && waiting < pending;
            if !needs_another_pass && !has_untried_jobs && !is_amended {
                return Ok(started);
            }
        }
    }
}
