//! The engine without a cluster, as Fluxion's `resource-query` presents it. The clock stays at zero.

mod documents;
mod elastic;
mod find;
mod jobs;
#[cfg(test)]
mod tests;

use std::io;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

pub use self::documents::Listing;
pub use self::jobs::Job;
use self::jobs::Jobs;
use crate::formats::jobspec::Jobspec;
use crate::formats::write::Writer;
use crate::graph::{Graph, ResourceUnits};
use crate::matcher::{MatchPolicy, ResourceState, Shape, Target};
use crate::request::PartKind;
use crate::time::{Interval, StartTime, Timestamp};

const NOW: Timestamp = Timestamp(0);
/// Fluxion's graphs end after a hundred years, and so, as it prints them, do jobs without a limit.
const HORIZON: Timestamp = Timestamp(100 * 365 * 86_400_000);
/// A jobspec that names one of these is valid, even for a graph that has none.
const COMMON_KINDS: [&str; 8] = ["cluster", "rack", "node", "storage_node", "socket", "core", "gpu", "ssd"];

#[derive(Debug)]
pub struct Session {
    machine: ResourceState,
    policy: MatchPolicy,
    flexible: bool,
    writer: Writer,
    /// The kinds of a second subsystem, which a jobspec may name but never gets.
    other_kinds: Vec<String>,
    next_job: u64,
    jobs: Jobs,
    /// Properties that are set but not yet in the graph, which is rebuilt once for many.
    unset: Vec<(ResourceUnits, String, String)>,
}

/// A jobspec, compiled for a session's graph as it is now.
#[derive(Clone, Debug)]
pub struct CompiledJobspec {
    shape: Arc<Shape>,
    limit: Option<Duration>,
    source: Arc<str>,
}

#[derive(Clone, Copy, Debug)]
pub struct Mode {
    /// Whether to look for the earliest time, if it does not fit now.
    pub later_too: bool,
    /// Whether to hold what is found. If so, even a failed match uses up a job id.
    pub keep: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Answer {
    pub job: u64,
    /// When it starts, if it matched.
    pub start: Option<Timestamp>,
}

impl Session {
    pub fn new(graph: Graph, policy: MatchPolicy, flexible: bool, writer: Writer) -> Self {
        let machine = ResourceState::new(Arc::new(graph));
        Self {
            machine,
            policy,
            flexible,
            writer,
            other_kinds: Vec::new(),
            next_job: 1,
            jobs: Jobs::default(),
            unset: Vec::new(),
        }
    }

    pub fn know_kinds_of(&mut self, other: &Graph) {
        self.other_kinds.extend(other.kinds().map(|kind| other.kind_name(kind).to_owned()));
    }

    /// The answer to a jobspec that is not valid. It uses up no id.
    pub fn rejection(&self) -> Answer {
        Answer { job: self.next_job, start: None }
    }

    /// Whether fewer nodes are up, and allowed, than a wish needs. Fluxion then gives no further verdict.
    pub fn lacks_nodes(&self, wish: &CompiledJobspec) -> bool {
        fn nodes(graph: &Graph, shape: &Shape, parts: &[u16]) -> u64 {
            let of = |level: &crate::matcher::Level| match level.target {
                Target::Type(kind) if graph.kind_name(kind) == "node" => level.count.min,
                _ => level.count.min.saturating_mul(nodes(graph, shape, &level.children)),
            };
            parts.iter().map(|&part| of(shape.level(part))).fold(0, u64::saturating_add)
        }
        let graph = self.machine.graph();
        let shape = &wish.shape;
        let usable = graph.nodes().filter(|&node| {
            shape.allows(node) && graph.ancestors(node).all(|above| self.machine.down(above) == 0)
        });
        shape.variants.iter().map(|roots| nodes(graph, shape, roots)).min() > Some(usable.count() as u64)
    }

    pub fn compile(&mut self, jobspec: Jobspec, source: &str) -> Result<CompiledJobspec, String> {
        self.settle()?;
        for part in &jobspec.request.parts {
            if let PartKind::Resource(name) = &part.kind
                && self.machine.graph().kind(name).is_none()
                && !COMMON_KINDS.contains(&&**name)
                && !self.other_kinds.contains(name)
            {
                return Err(self.machine.graph().lacks(name));
            }
        }
        let shape = Shape::new(self.machine.graph(), Arc::new(jobspec.request), self.policy, self.flexible)?;
        Ok(CompiledJobspec { shape: Arc::new(shape), limit: jobspec.limit, source: source.into() })
    }

    /// Whether it would fit on the empty, healthy machine, and if not, why.
    pub fn satisfiable(&self, wish: &CompiledJobspec) -> Result<(), String> {
        self.machine.satisfy(&wish.shape).map(drop)
    }

    /// Matches, and writes out what was found.
    pub fn place(&mut self, wish: &CompiledJobspec, mode: Mode, out: &mut impl Write) -> io::Result<Answer> {
        // An `update` may have set the ids back.
        while self.jobs.is_active(self.next_job) {
            self.next_job = self.next_job.wrapping_add(1);
        }
        let machine = &self.machine;
        let until = NOW.after(wish.limit);
        let job = self.next_job;
        let now = machine
            .place(&wish.shape, self.policy, StartTime::Now { until })
            .map(|found| (found, Interval::held_until(until)));
        let found = now.or_else(|| {
            mode.later_too.then(|| machine.earliest(&wish.shape, self.policy, NOW, wish.limit))?
        });
        self.next_job = job.saturating_add(mode.keep.into());
        let Some((placement, interval)) = found else { return Ok(Answer { job, start: None }) };
        self.writer.write_match(
            machine.graph(),
            &wish.shape.request,
            &placement,
            Interval { end: interval.end.min(HORIZON), ..interval },
            out,
        )?;
        if mode.keep {
            self.admit(job, placement.resources, interval, wish.source.clone());
        }
        Ok(Answer { job, start: Some(interval.start.unwrap_or(NOW)) })
    }

    fn admit(&mut self, id: u64, resources: Vec<ResourceUnits>, interval: Interval, source: Arc<str>) {
        self.machine.book(&resources, interval);
        self.jobs.insert(id, Job { resources: Some(resources), interval, source });
    }

    /// Books resources that were chosen elsewhere, unless they are taken. Later ids follow this one.
    pub fn update(
        &mut self,
        job: u64,
        listing: &Listing,
        source: &str,
        start: Timestamp,
        limit: Duration,
        out: &mut Vec<u8>,
    ) -> Result<(Answer, Option<String>), String> {
        self.settle()?;
        if self.jobs.is_active(job) {
            return Err(format!("job {job} exists already"));
        }
        self.next_job = job.saturating_add(1);
        let interval = Interval { start: (start > NOW).then_some(start), end: start.after(Some(limit)) };
        let when = if start > NOW {
            StartTime::later(start, Some(limit))
        } else {
            StartTime::Now { until: interval.end }
        };
        let resources = listing.resources(self.machine.graph(), self.writer.subsystem());
        match resources.and_then(|resources| self.machine.check(&resources, when).map(|()| resources)) {
            Ok(resources) => {
                // A listing that was made in another subsystem has no edges in this one to print.
                if listing.is_rooted(self.machine.graph(), self.writer.subsystem()) {
                    self.writer.write(self.machine.graph(), &resources, Some(interval), out);
                }
                self.admit(job, resources, interval, source.into());
                Ok((Answer { job, start: Some(start) }, None))
            }
            Err(why) => Ok((Answer { job, start: None }, Some(why))),
        }
    }

    pub fn job(&self, id: u64) -> Result<&Job, String> {
        self.jobs.get(id).ok_or_else(|| unknown(id))
    }

    pub fn cancel(&mut self, id: u64) -> Result<(), String> {
        let job = self.jobs.get_mut(id).ok_or_else(|| unknown(id))?;
        self.machine.release(&job.resources.take().ok_or_else(|| unknown(id))?, job.interval);
        Ok(())
    }

    /// Releases the ranks or vertices of a listing. What has no rank stays with a job until it is canceled.
    pub fn release(&mut self, id: u64, listing: &Listing) -> Result<(), String> {
        self.settle()?;
        let graph = self.machine.graph().clone();
        let leaving = listing.leaving(&graph, self.writer.subsystem())?;
        let Some(Job { resources: Some(resources), interval, .. }) = self.jobs.get_mut(id) else {
            return Err(unknown(id));
        };
        if interval.start.is_some() {
            return Err(format!("job {id} is only reserved; cancel it whole"));
        }
        let mut released = Vec::new();
        let mut remainders = Vec::new();
        resources.retain_mut(|units| {
            let left = graph[units.vertex].without(units.units, leaving(units.vertex));
            if left != units.units {
                released.push(*units);
                units.units = left;
                remainders.extend((left != 0).then_some(*units));
            }
            left != 0
        });
        if released.is_empty() {
            return Err(format!("job {id} holds none of it"));
        }
        self.machine.release(&released, *interval);
        self.machine.book(&remainders, *interval);
        if resources.is_empty() {
            self.cancel(id)?;
        }
        Ok(())
    }

    /// Everything at a path. Several ranks may share one.
    fn lookup(&mut self, path: &str) -> Result<Vec<ResourceUnits>, String> {
        self.settle()?;
        Ok(self.machine.graph().lookup_all(path))
    }

    /// Whether each resource at a path is up.
    pub fn statuses(&mut self, path: &str) -> Result<Vec<bool>, String> {
        Ok(self
            .lookup(path)?
            .into_iter()
            .map(|units| self.machine.down(units.vertex) & units.units == 0)
            .collect())
    }

    /// Tells whether there is anything at the path.
    pub fn set_up(&mut self, path: &str, up: bool) -> Result<bool, String> {
        Ok(self.lookup(path)?.into_iter().map(|units| self.machine.mark(units, !up)).count() > 0)
    }

    /// The properties of each resource at a path.
    pub fn properties(&mut self, path: &str) -> Result<Vec<&[(String, String)]>, String> {
        Ok(self
            .lookup(path)?
            .into_iter()
            .map(|units| &*self.machine.graph()[units.vertex].properties)
            .collect())
    }
}

fn unknown(job: u64) -> String {
    format!("job {job} holds nothing; it never matched, or is canceled already")
}
