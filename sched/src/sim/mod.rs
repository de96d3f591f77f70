//! Replays a trace through the real queue, allocator, shards and ledger, on a virtual clock.

mod local;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub use self::local::Local;
#[cfg(test)]
pub(crate) use self::local::Shards;
use crate::agent::{Join, Progress, Report, Stage};
use crate::allocator::Admission;
use crate::formats::graph::Uniform;
use crate::formats::swf::Row;
use crate::graph::{Graph, Inventory, VertexId};
use crate::job::{Attempt, Conditions, JobId, Spec};
use crate::ledger::{Command, Entry, Ledger, Reply};
use crate::matcher::ResourceState;
use crate::plugin::Plugins;
use crate::policy::QueuePolicy;
use crate::request::Flags;
use crate::time::{StartTime, Timestamp};

/// Under `fcfs` nothing behind a waiting job matters, so short rounds give the same schedule sooner.
const FCFS_DEPTH: usize = 8;
/// Shorter jobs count as this long in a slowdown, in milliseconds.
const SLOWDOWN_BOUND: f64 = 10_000.0;

/// A machine on which a job's size is its number of cores.
pub struct Bench {
    inventory: Inventory,
    /// Whether each node has one core, so that a job can take whole ones.
    is_flat: bool,
    pub cores: u64,
}

impl Bench {
    pub fn flat(nodes: u32) -> Result<Self, String> {
        let machine = Uniform { racks: 0, nodes, cores: 1, gpus: 0, memory: 0, ssd: 0 }.to_toml();
        let inventory = Inventory::parse(machine.as_bytes()).map_err(|error| error.message)?;
        Ok(Self { inventory, is_flat: true, cores: nodes.into() })
    }

    /// A job may have its cores anywhere on it.
    pub fn of(graph: Graph) -> Self {
        let inventory = graph.inventory().clone();
        let machine = ResourceState::new(Arc::new(graph));
        let graph = machine.graph();
        let cores = |node| Some(machine.shard_of(node).free_beneath(node)[graph.kind("core")?.index()]);
        let is_up = |&node: &VertexId| {
            machine.obstacle(&[graph.all_of(node)], StartTime::later(Timestamp(0), None)).is_none()
        };
        Self { inventory, is_flat: false, cores: graph.nodes().filter(is_up).filter_map(cores).sum() }
    }
}

/// One job of a replay. Times are in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplayedJob {
    pub row: Row,
    pub start: u64,
    /// The start that it was first promised, if it was promised one.
    pub promised: Option<u64>,
}

impl ReplayedJob {
    pub fn wait(&self) -> u64 {
        self.start - self.row.submit
    }

    pub fn end(&self) -> u64 {
        self.start + self.row.run
    }

    pub fn bounded_slowdown(&self) -> f64 {
        ((self.wait() + self.row.run) as f64 / (self.row.run as f64).max(SLOWDOWN_BOUND)).max(1.0)
    }
}

struct Cluster {
    ledger: Ledger,
    local: Local,
    now: Timestamp,
    /// When a promise falls due.
    wake: Option<Timestamp>,
    ends: BTreeSet<(Timestamp, Attempt)>,
}

/// Rows must be in order of submission, and fit the machine. `progress` hears how many jobs have started.
pub fn replay(
    rows: &[Row],
    bench: &Bench,
    policy: QueuePolicy,
    settings: &[(String, String)],
    mut progress: impl FnMut(usize),
) -> Result<Vec<ReplayedJob>, String> {
    let mut cluster = Cluster::start(bench, policy, settings)?;
    let empty = Admission::new(cluster.ledger.graph().map_err(|why| why.to_string())?.clone());
    let mut runs: Vec<ReplayedJob> =
        rows.iter().map(|&row| ReplayedJob { row, start: 0, promised: None }).collect();
    let mut arrivals = rows.iter().peekable();
    let mut specs = BTreeMap::new();
    let mut started = 0;
    while started < rows.len() {
        let end = cluster.ends.first().map(|(end, _)| *end);
        let arrival = arrivals.peek().map(|row| Timestamp(row.submit));
        let next = [end, arrival, cluster.wake.take()].into_iter().flatten().min();
        cluster.now = next.ok_or("some jobs can never start on this machine")?;
        cluster.end_jobs()?;
        while let Some(row) = arrivals.next_if(|row| row.submit <= cluster.now.0) {
            let usual =
                specs.entry(row.size).or_insert_with(|| spec(&empty, &cluster.ledger, bench, row.size));
            let spec = Arc::new(Spec { limit: Some(Duration::from_millis(row.limit)), ..usual.clone()? });
            let conditions = Conditions::default();
            let environment = Arc::default();
            cluster.commit(Command::Submit { user: row.user, spec, conditions, environment })?;
        }
        started += cluster.schedule(&mut runs)?;
        progress(started);
    }
    Ok(runs)
}

fn spec(empty: &Admission, ledger: &Ledger, bench: &Bench, size: u32) -> Result<Spec, String> {
    let flags = if bench.is_flat {
        Flags { nodes: Some(size), exclusive: true, ..Flags::default() }
    } else {
        Flags { tasks: Some(size), ..Flags::default() }
    };
    let request = Arc::new(flags.request(empty.graph())?);
    let tasks = vec![flags.task(vec!["job".into()])];
    empty.admit(Spec { request, tasks, urgency: Spec::URGENCY, ..Spec::default() }, ledger.queues())
}

impl Cluster {
    fn start(bench: &Bench, policy: QueuePolicy, settings: &[(String, String)]) -> Result<Self, String> {
        let depth = if policy == QueuePolicy::Fcfs { FCFS_DEPTH } else { usize::MAX };
        let mut ledger = Ledger::simulated(depth);
        let install =
            Entry { at: Timestamp(0), request: None, command: Command::Install(bench.inventory.clone()) };
        ledger.apply(1, &install).0.map_err(|why| why.to_string())?;
        let local = Local::new(&ledger, Plugins::default()).map_err(|why| why.to_string())?;
        let mut cluster = Self { ledger, local, now: Timestamp(0), wake: None, ends: BTreeSet::new() };
        cluster.commit(Command::Configure([settings, &[("policy".into(), policy.to_string())]].concat()))?;
        let join = Some(Join { seen: 0, address: "simulated".into(), node_error: None });
        let nodes: Vec<VertexId> = cluster.ledger.nodes().keys().copied().collect();
        cluster.report(&nodes, Report { join, ..Report::default() }).map(|()| cluster)
    }

    fn commit(&mut self, command: Command) -> Result<(), String> {
        let entry = Entry { at: self.now, request: None, command };
        let (response, events) = self.ledger.apply(self.ledger.index() + 1, &entry);
        self.local.follow(&self.ledger, &events);
        match response.map_err(|why| why.to_string())? {
            Reply::Granted { mut refused } => refused.pop().map_or(Ok(()), |(_, why)| Err(why)),
            _ => Ok(()),
        }
    }

    /// Says the same for each of some nodes. The last speaks first, so that the ledger need not look past the first.
    fn report(&mut self, nodes: &[VertexId], report: Report) -> Result<(), String> {
        let graph = self.ledger.graph().map_err(|why| why.to_string())?.clone();
        nodes.iter().rev().try_for_each(|&node| {
            self.commit(Command::Report { node: graph[node].name(), report: report.clone() })
        })
    }

    fn end_jobs(&mut self) -> Result<(), String> {
        while let Some(&(_, attempt)) = self.ends.first().filter(|(end, _)| *end <= self.now) {
            self.ends.pop_first();
            let nodes = self.ledger.job(attempt.job).map_err(|why| why.to_string())?.nodes.clone();
            for stage in [Stage::Ended, Stage::Cleaned] {
                let progress = Progress { stage, exit_code: Some(0), ..Progress::default() };
                self.report(&nodes, Report { attempts: vec![(attempt, progress)], ..Report::default() })?;
            }
            self.commit(Command::Expire { requests_before: self.now, jobs_before: self.now, keep_jobs: 0 })?;
        }
        Ok(())
    }

    /// One pass, in as many rounds as it takes. Returns how many jobs it started.
    fn schedule(&mut self, runs: &mut [ReplayedJob]) -> Result<usize, String> {
        // Ids count from 1, in order of submission.
        let position = |job: JobId| job.0 as usize - 1;
        let mut started = 0;
        loop {
            let mut decisions = self.local.pass(&self.ledger, self.now)?;
            for Attempt { job, number } in decisions.grants.iter().map(|grant| grant.attempt) {
                runs[position(job)].start = self.now.0;
                self.ends.insert((Timestamp(runs[position(job)].end()), Attempt { job, number }));
            }
            for (job, start) in decisions.pending_reasons.promises() {
                runs[position(job)].promised.get_or_insert(start.0);
            }
            let granted = decisions.grants.len();
            let waiting = decisions.pending_reasons.reasons.len();
            (started, self.wake) = (started + granted, decisions.pending_reasons.wake);
            for command in decisions.take_commands() {
                self.commit(command)?;
            }
            let is_cut_short =
                granted > 0 && (waiting == 0 || self.ledger.settings().policy != QueuePolicy::Fcfs);
            let pending = self.local.queue.pending();
            if !(self.local.queue.note(&self.ledger, decisions.pending_reasons)
                || (is_cut_short && waiting < pending))
            {
                return Ok(started);
            }
        }
    }
}
