//! The matcher without a cluster, for `berth query`, which behaves like Fluxion's `resource-query`.
//!
//! A [`Session`] has one graph and the jobs that were matched on it. Its clock stays at zero, so no job ends
//! unless it is canceled.
//!
//! | File | Contents |
//! | --- | --- |
//! | `mod.rs` | The session, and the commands that match, update and cancel jobs |
//! | `jobs.rs` | The table of the session's jobs |
//! | `documents.rs` | JGF and R files that list a job's resources |
//! | `elastic.rs` | Adding and removing resources, and setting properties |
//! | `find.rs` | The `find` command |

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
use crate::matcher::{Level, MatchPolicy, ResourceState, Shape, Target};
use crate::request::PartKind;
use crate::time::{Interval, StartTime, Timestamp};

const NOW: Timestamp = Timestamp(0);
/// The end time that is printed for a job without a time limit. Fluxion's graphs end after a hundred years,
/// and it prints that time for such jobs.
const HORIZON: Timestamp = Timestamp(100 * 365 * 86_400_000);
/// The resource types that a jobspec may name even if the graph has none of them. Such a jobspec is valid,
/// but matches nothing.
const COMMON_TYPES: [&str; 8] = ["cluster", "rack", "node", "storage_node", "socket", "core", "gpu", "ssd"];

/// The state of one `berth query` session: a graph, its bookings and its jobs.
#[derive(Debug)]
pub struct Session {
    machine: ResourceState,
    policy: MatchPolicy,
    /// Whether all sibling slots are or-slots, as in Fluxion's flexible traverser.
    flexible: bool,
    writer: Writer,
    /// The resource types of a second subsystem. A jobspec may name them, but never gets them.
    other_types: Vec<String>,
    next_job: u64,
    jobs: Jobs,
    /// Properties that have been set but are not in the graph yet, each with its resource, name and value.
    /// They wait so that the graph is rebuilt once for many of them.
    pending_properties: Vec<(ResourceUnits, String, String)>,
}

/// A jobspec compiled for a session's graph. It must be compiled again after the graph changes.
#[derive(Clone, Debug)]
pub struct CompiledJobspec {
    shape: Arc<Shape>,
    limit: Option<Duration>,
    /// The name of the file that the jobspec came from.
    source: Arc<str>,
}

/// What a match command does.
#[derive(Clone, Copy, Debug)]
pub struct Mode {
    /// Whether to look for the earliest later start, if the job does not fit now.
    pub later_too: bool,
    /// Whether to book the resources that are found. If so, even a failed match uses up a job id.
    pub keep: bool,
}

/// The result of a match or an update.
#[derive(Clone, Copy, Debug)]
pub struct Answer {
    pub job: u64,
    /// When the job starts; `None` if it did not match.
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
            other_types: Vec::new(),
            next_job: 1,
            jobs: Jobs::default(),
            pending_properties: Vec::new(),
        }
    }

    /// Lets jobspecs name the resource types of another subsystem's graph.
    pub fn allow_types_of(&mut self, other: &Graph) {
        self.other_types.extend(other.resource_types().map(|kind| other.type_name(kind).to_owned()));
    }

    /// The answer to a jobspec that is not valid. It uses up no job id.
    pub fn rejection(&self) -> Answer {
        Answer { job: self.next_job, start: None }
    }

    /// Whether a jobspec needs more nodes than are up and meet its constraint. In that case Fluxion does not
    /// go on to say whether the jobspec is satisfiable.
    pub fn lacks_nodes(&self, compiled: &CompiledJobspec) -> bool {
        /// The fewest nodes that some sibling levels need together.
        fn nodes(graph: &Graph, shape: &Shape, parts: &[u16]) -> u64 {
            let of_level = |level: &Level| match level.target {
                Target::Type(kind) if graph.type_name(kind) == "node" => level.count.min,
                _ => level.count.min.saturating_mul(nodes(graph, shape, &level.children)),
            };
            parts.iter().map(|&part| of_level(shape.level(part))).fold(0, u64::saturating_add)
        }
        let graph = self.machine.graph();
        let shape = &compiled.shape;
        let usable = graph.nodes().filter(|&node| {
            shape.allows(node) && graph.ancestors(node).all(|above| self.machine.down(above) == 0)
        });
        let fewest_needed = shape.variants.iter().map(|roots| nodes(graph, shape, roots)).min();
        fewest_needed.is_some_and(|needed| needed > usable.count() as u64)
    }

    /// Compiles a jobspec for the session's graph. `source` is the name of its file.
    pub fn compile(&mut self, jobspec: Jobspec, source: &str) -> Result<CompiledJobspec, String> {
        self.apply_pending_properties()?;
        for part in &jobspec.request.parts {
            if let PartKind::Resource(name) = &part.kind
                && self.machine.graph().type_named(name).is_none()
                && !COMMON_TYPES.contains(&&**name)
                && !self.other_types.contains(name)
            {
                return Err(self.machine.graph().unknown_type_message(name));
            }
        }
        let shape = Shape::new(self.machine.graph(), Arc::new(jobspec.request), self.policy, self.flexible)?;
        Ok(CompiledJobspec { shape: Arc::new(shape), limit: jobspec.limit, source: source.into() })
    }

    /// Checks that a jobspec would fit the machine if it were empty and healthy. The error says why it would
    /// not.
    pub fn satisfiable(&self, compiled: &CompiledJobspec) -> Result<(), String> {
        self.machine.satisfy(&compiled.shape).map(drop)
    }

    /// Matches a jobspec, and writes the resources that it found to `out`.
    pub fn place(
        &mut self,
        compiled: &CompiledJobspec,
        mode: Mode,
        out: &mut impl Write,
    ) -> io::Result<Answer> {
        // An `update` may have set the next id back to one that is in use.
        while self.jobs.is_active(self.next_job) {
            self.next_job = self.next_job.wrapping_add(1);
        }
        let machine = &self.machine;
        let until = NOW.after(compiled.limit);
        let job = self.next_job;
        let found = match machine.place(&compiled.shape, self.policy, StartTime::Now { until }) {
            Some(placement) => Some((placement, Interval::allocated_until(until))),
            None if mode.later_too => machine.earliest(&compiled.shape, self.policy, NOW, compiled.limit),
            None => None,
        };
        self.next_job = job.saturating_add(mode.keep.into());
        let Some((placement, interval)) = found else { return Ok(Answer { job, start: None }) };
        self.writer.write_match(
            machine.graph(),
            &compiled.shape.request,
            &placement,
            Interval { end: interval.end.min(HORIZON), ..interval },
            out,
        )?;
        if mode.keep {
            self.book_job(job, placement.resources, interval, compiled.source.clone());
        }
        Ok(Answer { job, start: Some(interval.start.unwrap_or(NOW)) })
    }

    /// Books a job's resources, and adds the job to the table.
    fn book_job(&mut self, id: u64, resources: Vec<ResourceUnits>, interval: Interval, source: Arc<str>) {
        self.machine.book(&resources, interval);
        self.jobs.insert(id, Job { resources: Some(resources), interval, source });
    }

    /// Books resources that were chosen elsewhere as a job with the given id, and writes them to `out`. Later
    /// job ids follow this one. If the resources cannot be booked, the answer has no start and comes with the
    /// reason.
    pub fn update(
        &mut self,
        job: u64,
        listing: &Listing,
        source: &str,
        start: Timestamp,
        limit: Duration,
        out: &mut Vec<u8>,
    ) -> Result<(Answer, Option<String>), String> {
        self.apply_pending_properties()?;
        if self.jobs.is_active(job) {
            return Err(format!("job {job} exists already"));
        }
        self.next_job = job.saturating_add(1);
        let end = start.after(Some(limit));
        let (interval, when) = if start > NOW {
            (Interval { start: Some(start), end }, StartTime::later(start, Some(limit)))
        } else {
            (Interval::allocated_until(end), StartTime::Now { until: end })
        };
        let resources = listing.resources(self.machine.graph(), self.writer.subsystem());
        match resources.and_then(|resources| self.machine.check(&resources, when).map(|()| resources)) {
            Ok(resources) => {
                // A listing that was made in another subsystem has no edges in this subsystem to print.
                if listing.is_rooted(self.machine.graph(), self.writer.subsystem()) {
                    self.writer.write(self.machine.graph(), &resources, Some(interval), out);
                }
                self.book_job(job, resources, interval, source.into());
                Ok((Answer { job, start: Some(start) }, None))
            }
            Err(why) => Ok((Answer { job, start: None }, Some(why))),
        }
    }

    pub fn job(&self, id: u64) -> Result<&Job, String> {
        self.jobs.get(id).ok_or_else(|| unknown_job(id))
    }

    pub fn cancel(&mut self, id: u64) -> Result<(), String> {
        let job = self.jobs.get_mut(id).ok_or_else(|| unknown_job(id))?;
        self.machine.release(&job.resources.take().ok_or_else(|| unknown_job(id))?, job.interval);
        Ok(())
    }

    /// Releases from a job the ranks or the vertices that a listing names. Releasing ranks leaves the job any
    /// resources that have no rank, until it is canceled.
    pub fn release(&mut self, id: u64, listing: &Listing) -> Result<(), String> {
        self.apply_pending_properties()?;
        let graph = self.machine.graph().clone();
        let released_units = listing.released_units(&graph, self.writer.subsystem())?;
        let Some(Job { resources: Some(resources), interval, .. }) = self.jobs.get_mut(id) else {
            return Err(unknown_job(id));
        };
        if interval.start.is_some() {
            return Err(format!("job {id} is only reserved; cancel it whole"));
        }
        let mut released = Vec::new();
        let mut remainders = Vec::new();
        resources.retain_mut(|units| {
            let left = graph[units.vertex].without(units.units, released_units(units.vertex));
            if left != units.units {
                released.push(*units);
                units.units = left;
                if left != 0 {
                    remainders.push(*units);
                }
            }
            left != 0
        });
        if released.is_empty() {
            return Err(format!("job {id} holds none of it"));
        }
        // A booking can only be released whole, so book again what is left of each vertex.
        self.machine.release(&released, *interval);
        self.machine.book(&remainders, *interval);
        if resources.is_empty() {
            self.cancel(id)?;
        }
        Ok(())
    }

    /// Every resource at a path. There may be several, since ranks may share a host name.
    fn lookup(&mut self, path: &str) -> Result<Vec<ResourceUnits>, String> {
        self.apply_pending_properties()?;
        Ok(self.machine.graph().lookup_all(path))
    }

    /// Whether each resource at a path is up.
    pub fn statuses(&mut self, path: &str) -> Result<Vec<bool>, String> {
        let found = self.lookup(path)?;
        Ok(found.iter().map(|units| self.machine.down(units.vertex) & units.units == 0).collect())
    }

    /// Marks the resources at a path as up or as down. Returns whether there is anything at the path.
    pub fn set_up(&mut self, path: &str, up: bool) -> Result<bool, String> {
        let found = self.lookup(path)?;
        for &units in &found {
            self.machine.mark(units, !up);
        }
        Ok(!found.is_empty())
    }

    /// The properties of each resource at a path.
    pub fn properties(&mut self, path: &str) -> Result<Vec<&[(String, String)]>, String> {
        let found = self.lookup(path)?;
        let graph = self.machine.graph();
        Ok(found.iter().map(|units| &*graph[units.vertex].properties).collect())
    }
}

fn unknown_job(job: u64) -> String {
    format!("job {job} holds nothing; it never matched, or is canceled already")
}
