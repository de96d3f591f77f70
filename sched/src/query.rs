//! The engine without a cluster, as Fluxion's `resource-query` presents it. The clock stays at zero.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;

use crate::graph::{Form, Graph, Hold, Inventory, VertexId};
use crate::machine::Machine;
use crate::matcher::Policy;
use crate::request::{Jobspec, Shape};
use crate::shard::Change;
use crate::text::{self, ParseError, idset};
use crate::time::{Term, Timestamp, When};

const NOW: Timestamp = Timestamp(0);

#[derive(Debug)]
pub struct Session {
    machine: Machine,
    policy: Policy,
    last_job: u64,
    jobs: BTreeMap<u64, (Vec<Hold>, Term)>,
}

/// A jobspec, compiled for a session's graph.
#[derive(Clone, Debug)]
pub struct Wish {
    shape: Arc<Shape>,
    limit: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Allocate,
    /// If it does not fit now, reserve the earliest time at which it does.
    OrReserve,
}

#[derive(Debug)]
pub struct Match<'a> {
    /// A failed match uses up an id too.
    pub job: u64,
    /// What it got, and when it starts if that is not now.
    pub found: Option<(&'a [Hold], Option<Timestamp>)>,
    pub graph: &'a Graph,
}

impl Session {
    pub fn new(graph: Graph, policy: Policy) -> Self {
        Self { machine: Machine::new(Arc::new(graph)), policy, last_job: 0, jobs: BTreeMap::new() }
    }

    pub fn compile(&self, jobspec: Jobspec) -> Result<Wish, String> {
        let shape = Shape::new(self.machine.graph(), Arc::new(jobspec.request))?;
        Ok(Wish { shape: Arc::new(shape), limit: jobspec.limit })
    }

    /// Whether it would fit on the empty, healthy machine, and if not, why.
    pub fn satisfiable(&self, wish: &Wish) -> Result<(), String> {
        self.machine.satisfy(&wish.shape).map(drop)
    }

    pub fn allocate(&mut self, wish: &Wish, mode: Mode) -> Match<'_> {
        let (machine, until) = (&mut self.machine, NOW.after(wish.limit));
        let now = machine
            .place(&wish.shape, self.policy, When::Now { until })
            .map(|found| (found, Term::held_until(until)));
        let later = || machine.earliest(&wish.shape, self.policy, NOW, wish.limit);
        self.last_job += 1;
        if let Some((placement, term)) = now.or_else(|| (mode == Mode::OrReserve).then(later)?) {
            machine.apply(&Change::Booked(placement.holds.clone(), term));
            self.jobs.insert(self.last_job, (placement.holds, term));
        }
        let found = self.jobs.get(&self.last_job).map(|(holds, term)| (&**holds, term.start));
        Match { job: self.last_job, found, graph: self.machine.graph() }
    }

    pub fn cancel(&mut self, job: u64) -> Result<(), String> {
        let (holds, term) = self.jobs.remove(&job).ok_or_else(|| unknown(job))?;
        self.machine.apply(&Change::Released(holds, term));
        Ok(())
    }

    /// Releases the ranks that an R document names. What has no rank stays with the job.
    pub fn release_ranks(&mut self, job: u64, document: &[u8]) -> Result<(), ParseError> {
        #[derive(Deserialize)]
        struct Document {
            execution: Execution,
        }
        #[derive(Deserialize)]
        struct Execution {
            #[serde(rename = "R_lite")]
            entries: Vec<Entry>,
        }
        #[derive(Deserialize)]
        struct Entry {
            rank: String,
        }
        let document: Document = serde_json::from_str(&text::decode(document)?)?;
        let mut ranks = Vec::new();
        for entry in document.execution.entries.iter().filter(|entry| entry.rank != "-1") {
            ranks.extend(idset::ranges(&entry.rank)?);
        }
        let named = |rank: u64| ranks.iter().any(|range| range.contains(&rank));
        Ok(self.release(
            job,
            |graph, hold| if graph.rank_of(hold.vertex).is_some_and(named) { hold.share } else { 0 },
        )?)
    }

    /// Releases the vertices that a JGF document names.
    pub fn release_vertices(&mut self, job: u64, document: &[u8]) -> Result<(), ParseError> {
        let mut named = BTreeMap::<VertexId, u64>::new();
        for path in Inventory::paths_in(&text::decode(document)?)? {
            let hold =
                self.machine.graph().lookup(&path).ok_or_else(|| format!("the graph has no {path}"))?;
            *named.entry(hold.vertex).or_default() |= hold.share;
        }
        Ok(self.release(job, |graph, hold| match named.get(&hold.vertex) {
            Some(_) if graph[hold.vertex].form == Form::Pool => hold.share,
            share => share.map_or(0, |share| share & hold.share),
        })?)
    }

    /// Releases the part of each of a job's holds that `leaving` gives.
    fn release(&mut self, job: u64, leaving: impl Fn(&Graph, Hold) -> u64) -> Result<(), String> {
        let (holds, term) = self.jobs.get_mut(&job).ok_or_else(|| unknown(job))?;
        let graph = self.machine.graph();
        let (mut released, mut remainders) = (Vec::new(), Vec::new());
        holds.retain_mut(|hold| {
            let left = graph[hold.vertex].without(hold.share, leaving(graph, *hold));
            if left != hold.share {
                released.push(*hold);
                hold.share = left;
                remainders.extend((left != 0).then_some(*hold));
            }
            left != 0
        });
        self.machine.apply(&Change::Released(released, *term));
        self.machine.apply(&Change::Booked(remainders, *term));
        Ok(())
    }

    /// `None` if there is nothing at the path.
    pub fn is_up(&self, path: &str) -> Option<bool> {
        self.machine.graph().lookup(path).map(|hold| self.machine.down(hold.vertex) & hold.share == 0)
    }

    pub fn set_up(&mut self, path: &str, up: bool) -> Option<()> {
        self.machine.apply(&Change::Marked { what: self.machine.graph().lookup(path)?, down: !up });
        Some(())
    }
}

fn unknown(job: u64) -> String {
    format!("job {job} holds nothing; it never matched, or is canceled already")
}

/// Writes holds in Fluxion's `simple` format: children first, then each vertex that they lie in.
pub fn write_simple(graph: &Graph, holds: &[Hold], out: &mut String) {
    let mut lines: Vec<(VertexId, u64)> = Vec::with_capacity(2 * holds.len());
    for hold in holds {
        lines.push((hold.vertex, hold.share));
        lines.extend(graph.lineage(hold.vertex).skip(1).map(|above| (above, 0)));
    }
    lines.sort_unstable_by_key(|&(vertex, share)| (vertex, std::cmp::Reverse(share)));
    lines.dedup_by_key(|(vertex, _)| *vertex);
    // Ids are in preorder, so a vertex is complete when the next one is not its descendant.
    let mut open: Vec<(VertexId, u64)> = Vec::new();
    for line in lines.into_iter().map(Some).chain([None]) {
        while let Some((vertex, share)) =
            open.pop_if(|(top, _)| line.is_none_or(|(next, _)| graph[next].parent != Some(*top)))
        {
            write_vertex(graph, vertex, share, open.len() + 1, out);
        }
        open.extend(line);
    }
}

fn write_vertex(graph: &Graph, id: VertexId, share: u64, depth: usize, out: &mut String) {
    let vertex = &graph[id];
    let amount = if vertex.form == Form::Pool { share } else { vertex.size };
    let amount = amount as f64 / graph.steps_per_unit(vertex.kind) as f64;
    let (head, tail) = (
        format!("      {}", "---".repeat(depth)),
        format!("[{amount}:{}]\n", if share == 0 { 's' } else { 'x' }),
    );
    for member in vertex.members(share.max(1)) {
        let (stem, number) = vertex.name_parts(member);
        out.push_str(&head);
        out.push_str(stem);
        if let Some(number) = number {
            let _ = write!(out, "{number}");
        }
        out.push_str(&tail);
    }
}
