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
use crate::graph::{Graph, Hold};
use crate::matcher::{Machine, Policy, Shape, Target};
use crate::request::What;
use crate::time::{Term, Timestamp, When};

const NOW: Timestamp = Timestamp(0);
/// Fluxion's graphs end after a hundred years, and so, as it prints them, do jobs without a limit.
const HORIZON: Timestamp = Timestamp(100 * 365 * 86_400_000);
/// A jobspec that names one of these is valid, even for a graph that has none.
const COMMON_KINDS: [&str; 8] = ["cluster", "rack", "node", "storage_node", "socket", "core", "gpu", "ssd"];

#[derive(Debug)]
pub struct Session {
    machine: Machine,
    policy: Policy,
    flexible: bool,
    writer: Writer,
    /// The kinds of a second subsystem, which a jobspec may name but never gets.
    other_kinds: Vec<String>,
    next_job: u64,
    jobs: Jobs,
    /// Properties that are set but not yet in the graph, which is rebuilt once for many.
    unset: Vec<(Hold, String, String)>,
}

/// A jobspec, compiled for a session's graph as it is now.
#[derive(Clone, Debug)]
pub struct Wish {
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
    pub fn new(graph: Graph, policy: Policy, flexible: bool, writer: Writer) -> Self {
        let machine = Machine::new(Arc::new(graph));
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
    pub fn lacks_nodes(&self, wish: &Wish) -> bool {
        fn nodes(graph: &Graph, shape: &Shape, parts: &[u16]) -> u64 {
            let of = |level: &crate::matcher::Level| match level.target {
                Target::Kind(kind) if graph.kind_name(kind) == "node" => level.count.min,
                _ => level.count.min.saturating_mul(nodes(graph, shape, &level.children)),
            };
            parts.iter().map(|&part| of(shape.level(part))).fold(0, u64::saturating_add)
        }
        let (graph, shape) = (self.machine.graph(), &wish.shape);
        let usable = graph.nodes().filter(|&node| {
            shape.allows(node) && graph.lineage(node).all(|above| self.machine.down(above) == 0)
        });
        shape.variants.iter().map(|roots| nodes(graph, shape, roots)).min() > Some(usable.count() as u64)
    }

    pub fn compile(&mut self, jobspec: Jobspec, source: &str) -> Result<Wish, String> {
        self.settle()?;
        for part in &jobspec.request.parts {
            if let What::Resource(name) = &part.what
                && self.machine.graph().kind(name).is_none()
                && !COMMON_KINDS.contains(&&**name)
                && !self.other_kinds.contains(name)
            {
                return Err(self.machine.graph().lacks(name));
            }
        }
        let shape = Shape::new(self.machine.graph(), Arc::new(jobspec.request), self.policy, self.flexible)?;
        Ok(Wish { shape: Arc::new(shape), limit: jobspec.limit, source: source.into() })
    }

    /// Whether it would fit on the empty, healthy machine, and if not, why.
    pub fn satisfiable(&self, wish: &Wish) -> Result<(), String> {
        self.machine.satisfy(&wish.shape).map(drop)
    }

    /// Matches, and writes out what was found.
    pub fn place(&mut self, wish: &Wish, mode: Mode, out: &mut impl Write) -> io::Result<Answer> {
        // An `update` may have set the ids back.
        while self.jobs.is_active(self.next_job) {
            self.next_job = self.next_job.wrapping_add(1);
        }
        let (machine, until, job) = (&self.machine, NOW.after(wish.limit), self.next_job);
        let now = machine
            .place(&wish.shape, self.policy, When::Now { until })
            .map(|found| (found, Term::held_until(until)));
        let found = now.or_else(|| {
            mode.later_too.then(|| machine.earliest(&wish.shape, self.policy, NOW, wish.limit))?
        });
        self.next_job = job.saturating_add(mode.keep.into());
        let Some((placement, term)) = found else { return Ok(Answer { job, start: None }) };
        self.writer.write_match(
            machine.graph(),
            &wish.shape.request,
            &placement,
            Term { end: term.end.min(HORIZON), ..term },
            out,
        )?;
        if mode.keep {
            self.admit(job, placement.holds, term, wish.source.clone());
        }
        Ok(Answer { job, start: Some(term.start.unwrap_or(NOW)) })
    }

    fn admit(&mut self, id: u64, holds: Vec<Hold>, term: Term, source: Arc<str>) {
        self.machine.book(&holds, term);
        self.jobs.insert(id, Job { holds: Some(holds), term, source });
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
        let term = Term { start: (start > NOW).then_some(start), end: start.after(Some(limit)) };
        let when = if start > NOW { When::later(start, Some(limit)) } else { When::Now { until: term.end } };
        let holds = listing.holds(self.machine.graph(), self.writer.subsystem());
        match holds.and_then(|holds| self.machine.check(&holds, when).map(|()| holds)) {
            Ok(holds) => {
                // A listing that was made in another subsystem has no edges in this one to print.
                if listing.is_rooted(self.machine.graph(), self.writer.subsystem()) {
                    self.writer.write(self.machine.graph(), &holds, Some(term), out);
                }
                self.admit(job, holds, term, source.into());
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
        self.machine.release(&job.holds.take().ok_or_else(|| unknown(id))?, job.term);
        Ok(())
    }

    /// Releases the ranks or vertices of a listing. What has no rank stays with a job until it is canceled.
    pub fn release(&mut self, id: u64, listing: &Listing) -> Result<(), String> {
        self.settle()?;
        let graph = self.machine.graph().clone();
        let leaving = listing.leaving(&graph, self.writer.subsystem())?;
        let Some(Job { holds: Some(holds), term, .. }) = self.jobs.get_mut(id) else {
            return Err(unknown(id));
        };
        if term.start.is_some() {
            return Err(format!("job {id} is only reserved; cancel it whole"));
        }
        let (mut released, mut remainders) = (Vec::new(), Vec::new());
        holds.retain_mut(|hold| {
            let left = graph[hold.vertex].without(hold.share, leaving(hold.vertex));
            if left != hold.share {
                released.push(*hold);
                hold.share = left;
                remainders.extend((left != 0).then_some(*hold));
            }
            left != 0
        });
        if released.is_empty() {
            return Err(format!("job {id} holds none of it"));
        }
        self.machine.release(&released, *term);
        self.machine.book(&remainders, *term);
        if holds.is_empty() {
            self.cancel(id)?;
        }
        Ok(())
    }

    /// Everything at a path. Several ranks may share one.
    fn lookup(&mut self, path: &str) -> Result<Vec<Hold>, String> {
        self.settle()?;
        Ok(self.machine.graph().lookup_all(path))
    }

    /// Whether each resource at a path is up.
    pub fn statuses(&mut self, path: &str) -> Result<Vec<bool>, String> {
        Ok(self
            .lookup(path)?
            .into_iter()
            .map(|hold| self.machine.down(hold.vertex) & hold.share == 0)
            .collect())
    }

    /// Tells whether there is anything at the path.
    pub fn set_up(&mut self, path: &str, up: bool) -> Result<bool, String> {
        Ok(self.lookup(path)?.into_iter().map(|hold| self.machine.mark(hold, !up)).count() > 0)
    }

    /// The properties of each resource at a path.
    pub fn properties(&mut self, path: &str) -> Result<Vec<&[(String, String)]>, String> {
        Ok(self
            .lookup(path)?
            .into_iter()
            .map(|hold| &*self.machine.graph()[hold.vertex].properties)
            .collect())
    }
}

fn unknown(job: u64) -> String {
    format!("job {job} holds nothing; it never matched, or is canceled already")
}
